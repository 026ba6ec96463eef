"""Embeddings as they are stored: of length 1, in little-endian 32-bit floats."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence
from sqlite3 import Connection

from brain.retrieval._metadata import Filter

WIDTH = 4  # bytes a number


def pack(vector: Sequence[float]) -> bytes:
    length = math.hypot(*vector) or 1.0
    return struct.pack(f"<{len(vector)}f", *(number / length for number in vector))


def unpack(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // WIDTH}f", vector)


def similarities(db: Connection, query: bytes, where: Filter) -> dict[int, float]:
    """The cosine of the query and each allowed passage, by key."""
    rows = db.execute(f"SELECT passage, vector FROM vectors WHERE {where.allows('passage')}")
    found: dict[int, float] = {}
    while batch := rows.fetchmany(512):
        keys, vectors = zip(*batch, strict=True)
        found.update(zip(keys, _cosines(vectors, query), strict=True))
    return found


def _cosines(vectors: Sequence[bytes], query: bytes) -> list[float]:
    try:
        import numpy
    except ImportError:  # much slower, but a provider's embeddings then need no extra
        numbers = unpack(query)
        return [sum(map(operator.mul, unpack(vector), numbers)) for vector in vectors]
    matrix = numpy.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1)
    return list((matrix @ numpy.frombuffer(query, "<f4")).tolist())
