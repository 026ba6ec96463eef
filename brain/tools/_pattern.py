"""A pattern as a tool."""

from __future__ import annotations

import inspect

from brain._runtime.dispatch import pattern_name
from brain._runtime.pattern import BasePattern
from brain.tools._names import tool_name
from brain.tools._tool import Tool


class _Delegate:
    def __init__(self, pattern: BasePattern) -> None:
        self.pattern = pattern

    def __call__(self, task: str) -> str:
        """
        Args:
            task: What to do, with all the facts that it needs.
        """
        return self.pattern.run(task).raise_for_error().answer


def pattern_tool(pattern: BasePattern, name: str | None, description: str | None) -> Tool[..., str]:
    # Idempotent, because the pattern's own effects are each guarded where they happen.
    return Tool(
        _Delegate(pattern),
        name=name or tool_name(pattern_name(pattern)),
        description=_describe(pattern) if description is None else description,
        idempotent=True,
    )


def _describe(pattern: BasePattern) -> str:
    instructions = getattr(pattern, "instructions", None)
    if instructions and isinstance(instructions, str):
        return f"Hand a task to an assistant with these instructions: {instructions}"
    summary = inspect.cleandoc(type(pattern).__doc__ or "").partition("\n\n")[0]
    return summary or f"Hand a task to {pattern_name(pattern)}."
