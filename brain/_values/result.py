"""The parts of a result that are plain data."""

from __future__ import annotations

from typing import Any, Protocol

import attrs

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
