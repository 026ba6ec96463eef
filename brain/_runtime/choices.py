"""Keeping what a callback chose, so that a resume takes the same course."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from brain._runtime.effects import replay
from brain._runtime.frame import current_frame
from brain._runtime.work import Work
from brain._values.plain import snapshot
from brain._values.span import DONE, OPEN
from brain.errors import WrongTypeError

T = TypeVar("T")

_UNSTORABLE = "unstorable"


def choose(name: str, subject: str, decide: Callable[[], T]) -> T:
    """What `decide` gives or raises about the text `subject`; on a resume, what it did before.

    It is no effect: it is committed with the work that follows from it, and asked again if a crash
    comes first. So is one whose value a store cannot keep.
    """
    parent = current_frame()
    if parent is None or parent.run.record.format < 2:
        return decide()
    span = parent.next("choice", name, str.__str__(subject))
    if span.state == DONE and _UNSTORABLE not in (span.details or {}):
        return replay(span)  # type: ignore[no-any-return]
    span.state, span.loose = OPEN, True  # loose, since a callback may be added or removed
    with Work(parent, span) as frame:
        value = decide()
        try:
            span.value = snapshot(frame.run.record.storable(value, name, strict=True))
        except WrongTypeError:
            span._note(_UNSTORABLE, True)
        span.ok = True
    return value
