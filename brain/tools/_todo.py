"""`todo`: a to-do list for an agent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from brain.tools._tool import Tool, kit


def todo() -> list[Tool[..., Any]]:
    """The tool `set_todo`, with which an agent keeps a to-do list.

    The list is the result of the agent's latest call, which is pinned in its prompt. So each run of
    each agent has its own, and neither shortening the context nor a resume loses it. Up to 4,000
    characters are kept.

    >>> [set_todo] = todo()
    >>> print(set_todo(["Fix it"], done=["Find the bug"]))
    [x] Find the bug
    [ ] Fix it
    """
    return kit("todo()", [Tool(set_todo, idempotent=True, pinned=True)])


def set_todo(items: list[str], done: Sequence[str] = ()) -> str:
    """Replace your to-do list. Write one for a task of many steps, and keep it up to date.

    Args:
        items: All that is left to do, in order.
        done: What is finished.
    """
    lines = [*(f"[x] {item}" for item in done), *(f"[ ] {item}" for item in items)]
    return "\n".join(lines) or "The list is empty."
