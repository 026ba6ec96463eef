"""The parts of a result that are plain data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import attrs

from brain._values.plain import clip, to_text
from brain._values.span import Span
from brain._values.usage import Usage


@attrs.define
class Step:
    """One move of an agent: what it thought, did and saw, or the text that it gave.

    >>> Step(0, action="add", action_input={"a": 1, "b": 2}, observation="3").action
    'add'
    """

    index: int
    thought: str = ""
    action: str | None = None
    action_input: Any = None
    observation: str | None = None
    text: str = ""


class Result(Protocol):
    """What a view reads of a `PatternResult`."""

    answer: str
    ok: bool
    error: str | None
    metadata: dict[str, Any]
    stop_reason: str
    value: Any
    exception: BaseException | None
    usage: Usage
    trace: Span
    pending: list[dict[str, Any]]


def route_of(result: Result, children: Iterable[Result] = ()) -> str | None:
    """The route that a router took. None if the result only passes on that of one of `children`."""
    rows = result.metadata.get("router_steps")
    if rows is None or any(child.metadata.get("router_steps") == rows for child in children):
        return None
    return clip(to_text(result.metadata["route"]), 60) if "route" in result.metadata else None


def unknown_citations(result: Result) -> str | None:
    """A warning, if the answer cites passages that the model was not sent."""
    if not isinstance(numbers := result.metadata.get("unknown_citations"), list) or not numbers:
        return None
    marks = clip(", ".join(f"[{number}]" for number in numbers), 100)
    return f"The answer cites {marks}, but no such passage was sent."
