"""Telling a run's listeners what happens."""

from __future__ import annotations

from typing import Any

from brain._runtime import events
from brain._runtime.awaiting import resolved
from brain._runtime.frame import CURRENT, Frame
from brain._runtime.log import logger
from brain._runtime.result import PatternResult
from brain._values.span import HIDDEN


def announce(frame: Frame) -> None:
    """Tell the listeners that this span begins. They then hear of its end too."""
    if frame.scope.listeners:
        frame.announced = True
        emit(frame, *events.opening(frame.span))
        frame.check(in_flight=True)  # whoever heard it may have cancelled the run


def emit(frame: Frame, kind: str, data: Any, result: PatternResult | None = None) -> None:
    shown = [above.span for above in frame.line() if above.span.kind not in HIDDEN]
    is_piece = kind == "token" or (kind == "reasoning" and frame.span.kind == "model")
    path = tuple(span.name for span in (shown[:-1] if is_piece else shown))
    parent, span = [None, None, *shown][-2:]
    is_answer = kind == "token" and all(above.answer_follows for above in frame.line()[:-1])
    about: Any = {"run_id": frame.run.id, "span": span, "parent": parent, "is_answer": is_answer}
    event = events.Event(kind, path, data, result=result, **about)
    for listener in frame.scope.listeners:
        token = CURRENT.set(None)  # a pattern that a listener runs must not join the run
        try:
            if (heard := listener(event)) is not None:
                resolved(heard)
        except Exception as error:
            CURRENT.set(frame)
            # Not its repr, which may show the events that it has gathered.
            name = getattr(listener, "__qualname__", type(listener).__name__)
            logger().warning("A listener raised", listener=name, error=error)
        finally:
            CURRENT.reset(token)
