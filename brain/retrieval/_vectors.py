"""Embeddings as they are stored: of length 1, in little-endian 32-bit floats."""

from __future__ import annotations

import heapq
import math
import operator
import struct
from collections.abc import Sequence
from sqlite3 import Connection
from typing import TYPE_CHECKING, Protocol

from brain.retrieval._metadata import Filter

if TYPE_CHECKING:
    from brain.retrieval._matrix import Matrix

WIDTH = 4  # bytes a number


def pack(vector: Sequence[float]) -> bytes:
    length = math.hypot(*vector) or 1.0
    return struct.pack(f"<{len(vector)}f", *(number / length for number in vector))


def unpack(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // WIDTH}f", vector)


class Similarities(Protocol):
    """The cosines of a query and the passages that a filter allows."""

    def best(self, count: int) -> list[int]:
        """The keys of the nearest, nearest first. Of equals, the older comes first."""

    def of(self, key: int) -> float: ...


class Vectors:
    """Compares queries with one index's vectors, inside a transaction of its database."""

    def __init__(self) -> None:
        self._matrix: Matrix | None = None

    def similarities(self, db: Connection, query: bytes, where: Filter) -> Similarities:
        try:
            import numpy  # noqa: F401
        except ImportError:  # much slower, but a provider's embeddings then need no extra
            return _WithoutNumpy(db, query, where)
        from brain.retrieval._matrix import Matrix

        if self._matrix is None or not self._matrix.catch_up(db):
            self._matrix = None  # first, so that there are never two in memory
            self._matrix = Matrix(db, len(query) // WIDTH)
        return self._matrix.similarities(db, query, where)


class _WithoutNumpy:
    def __init__(self, db: Connection, query: bytes, where: Filter) -> None:
        numbers = unpack(query)
        rows = db.execute(f"SELECT passage, vector FROM vectors WHERE {where.allows('passage')}")
        self._cosines = {key: sum(map(operator.mul, unpack(each), numbers)) for key, each in rows}

    def best(self, count: int) -> list[int]:
        return heapq.nlargest(count, self._cosines, key=self.of)

    def of(self, key: int) -> float:
        return float(self._cosines[key])
