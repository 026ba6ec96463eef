"""Collecting what a tool yields, so that its work is done within its call."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any

from brain._runtime.awaiting import resolved
from brain._runtime.frame import current_frame
from brain.errors import ToolError

MAX_ITEMS = 100_000


def collected(value: Any, tool: str, *, for_model: bool) -> Any:
    """A generator's items as a list. Python code can read a cursor or a file; a model cannot."""
    items: list[Any] = []
    frame = current_frame()

    def add(item: Any) -> None:
        if frame is not None:
            frame.check(in_flight=True)
        if len(items) == MAX_ITEMS:
            raise ToolError(f"{tool} yielded over {MAX_ITEMS:,} items. Ask for fewer.")
        items.append(item)

    async def add_all() -> None:
        async for item in value:
            add(item)

    if isinstance(value, Iterator if for_model else Generator):
        for item in value:
            add(item)
    elif isinstance(value, AsyncIterator if for_model else AsyncGenerator):
        resolved(add_all())
    else:
        return value
    return items
