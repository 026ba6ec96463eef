"""A pattern as a tool."""

from __future__ import annotations

import inspect
from typing import Any

from brain._runtime.calls import Runnable
from brain._runtime.dispatch import pattern_name
from brain.tools._names import tool_name
from brain.tools._tool import Tool


class _Delegate:
    def __init__(self, pattern: Runnable) -> None:
        self.pattern = pattern

    def __call__(self, task: str) -> str:
        """
        Args:
            task: What to do, with all the facts that it needs.
        """
        return self.pattern.run(task).raise_for_error().answer


def pattern_in(value: object) -> Runnable | None:
    """The pattern that a tool was made of, if it is such a tool."""
    is_one = isinstance(value, Tool) and isinstance(value.function, _Delegate)
    return value.function.pattern if is_one else None  # type: ignore[attr-defined]


def with_pattern(tool: Tool[..., Any], pattern: Runnable) -> Tool[..., str]:
    """The same tool of another pattern. What came from the old pattern comes from the new."""
    usual = pattern_in(tool).as_tool()._options()  # type: ignore[union-attr]
    chosen = {name: value for name, value in tool._options().items() if value != usual[name]}
    return Tool(_Delegate(pattern), **pattern.as_tool()._options() | chosen)


def pattern_tool(pattern: Runnable, name: str | None, description: str | None) -> Tool[..., str]:
    # Idempotent, because the pattern's own effects are each guarded where they happen.
    return Tool(
        _Delegate(pattern),
        name=name or tool_name(pattern_name(pattern)),
        description=_describe(pattern) if description is None else description,
        idempotent=True,
    )


def _describe(pattern: Runnable) -> str:
    instructions = getattr(pattern, "instructions", None)
    if instructions and isinstance(instructions, str):
        return f"Hand a task to an assistant with these instructions: {instructions}"
    summary = inspect.cleandoc(type(pattern).__doc__ or "").partition("\n\n")[0]
    return summary or f"Hand a task to {pattern_name(pattern)}."
