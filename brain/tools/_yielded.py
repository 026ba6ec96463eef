"""Collecting what a tool yields, so that its work is done within its call."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any

from brain._runtime.awaiting import resolved
from brain._runtime.frame import current_frame
from brain._values.plain import to_text
from brain.errors import ToolError

MAX_ITEMS = 100_000
MAX_CHARS = 50_000_000


def collected(value: Any, tool: str, *, for_model: bool) -> Any:
    """A generator's items as a list. Python code can read a cursor or a file; a model cannot."""
    plain, awaited = (Iterator, AsyncIterator) if for_model else (Generator, AsyncGenerator)
    if not isinstance(value, (plain, awaited)):
        return value
    items: list[Any] = []
    frame, size = current_frame(), 0

    def add(item: Any) -> None:
        nonlocal size
        if frame is not None:
            frame.check(in_flight=True)
        size += len(item if isinstance(item, bytes | bytearray) else to_text(item))
        if len(items) == MAX_ITEMS or size > MAX_CHARS:
            limit = f"{MAX_CHARS:,} characters" if size > MAX_CHARS else f"{MAX_ITEMS:,} items"
            raise ToolError(f"{tool} yielded over {limit}. Ask for less.")
        items.append(item)

    async def add_all(source: AsyncIterator[Any]) -> None:
        async for item in source:
            add(item)

    if isinstance(value, plain):
        for item in value:
            add(item)
    else:
        resolved(add_all(value))
    return items
