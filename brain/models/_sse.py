"""Reading server-sent events. It splits bytes, since text has line breaks that SSE does not."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator


def events(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """The name and the data of each event."""
    name, data = b"", []
    for line in _lines(chunks):
        field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
        elif not line:
            if any(data):
                yield name, b"\n".join(data)
            name, data = b"", []


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    partial: list[bytes] = []
    after_return = False
    for chunk in chunks:
        pieces = (chunk.removeprefix(b"\n") if after_return else chunk).splitlines(keepends=True)
        after_return = chunk.endswith(b"\r")
        for piece in pieces:
            partial.append(piece)
            if piece.endswith((b"\n", b"\r")):
                yield b"".join(partial).rstrip(b"\r\n")
                partial.clear()
    # Some servers leave out the blank line after their last event.
    yield b"".join(partial)
    yield b""
