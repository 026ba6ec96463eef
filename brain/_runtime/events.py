"""What a run tells those who watch it.

Log events: structlog, through the standard logger `brain`, loaded on first use.

Telling a run's listeners what happens.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import attrs

from brain._runtime.frame import CURRENT, Frame, current_frame
from brain._runtime.result import PatternResult
from brain._runtime.threads import resolved
from brain._values.plain import visible
from brain._values.span import HIDDEN, Span
from brain.errors import ModelError


@attrs.frozen
class Event:
    """Something that happened in a run.

    | kind | when | data |
    |---|---|---|
    | `start` | a pattern, model call or retrieval begins | `kind`, `task` |
    | `end` | it ends | `kind`, `answer`, `ok`, `error` |
    | `token` | a model gives a piece of text | that text |
    | `reasoning` | a model gives a piece of its reasoning | that text |
    | `tool_call` | a tool is asked for | `name`, `arguments` |
    | `tool_result` | it ends | `name`, `result`, `ok` |
    | `waiting` | a question is left for a person | the question |

    Attributes:
        kind: One of the above, or one of your own from `current_run().emit`.
        path: The names from the outermost pattern down to where it happened.
        data: See above.
        result: On a pattern's `end`, its result. So the last event has the run's.
        run_id: The id of the run.
        span: The piece of work that it belongs to. It tells apart branches of one name.
        parent: The span above that one.
        is_answer: For a token, whether it goes unchanged to the answer of the whole run.
    """

    kind: str
    path: tuple[str, ...]
    data: Any = None
    result: PatternResult | None = attrs.field(default=None, kw_only=True, repr=False)
    run_id: str = attrs.field(default="", kw_only=True, repr=False)
    span: Span | None = attrs.field(default=None, kw_only=True, repr=False)
    parent: Span | None = attrs.field(default=None, kw_only=True, repr=False)
    is_answer: bool = attrs.field(default=False, kw_only=True, repr=False)


Listener = Callable[[Event], object]


def opening(span: Span) -> tuple[str, dict[str, Any]]:
    if span.kind == "tool":
        import json

        return "tool_call", {"name": span.name, "arguments": json.loads(span.task)}
    return "start", {"kind": span.kind, "task": span.task}


def closing(span: Span) -> tuple[str, dict[str, Any]]:
    if span.kind == "tool":
        result = span.answer if span.ok else span.error
        return "tool_result", {"name": span.name, "result": result, "ok": span.ok}
    return "end", {"kind": span.kind, "answer": span.answer, "ok": span.ok, "error": span.error}


@functools.cache
def logger() -> Any:
    import logging

    import structlog

    return structlog.wrap_logger(
        logging.getLogger("brain"),
        wrapper_class=structlog.stdlib.BoundLogger,
        processors=[structlog.stdlib.filter_by_level, _add_place, _name_errors, _render],
    )


def warn(message: str, **fields: Any) -> None:
    """Log a warning, with these fields and the place in the run.

    A field that is an exception is logged by its type and origin. Its message is left out, since
    that may quote a task or an answer.
    """
    logger().warning(message, **fields)


def log_listeners() -> tuple[Listener, ...]:
    """What logs each piece of work as it ends, if anyone has asked for debug logs."""
    logging = sys.modules.get("logging")
    return (
        (_LogEnds(),) if logging and logging.getLogger("brain").isEnabledFor(logging.DEBUG) else ()
    )


class _LogEnds:
    tokens = False

    def __call__(self, event: Event) -> None:
        if event.kind in ("end", "tool_result") and (span := event.span) is not None:
            seconds, tokens = round(span.seconds, 6), span.usage.tokens
            log = logger().bind(run_id=event.run_id, path="/".join(event.path))
            log.debug("ended", kind=span.kind, ok=span.ok, seconds=seconds, tokens=tokens)


def _add_place(_logger: Any, _level: str, event: Any) -> Any:
    frame = current_frame()
    return {"run_id": frame.run.id, "path": "/".join(frame.path), **event} if frame else event


def _name_errors(_logger: Any, _level: str, event: Any) -> Any:
    return {k: _named(v) if isinstance(v, BaseException) else v for k, v in event.items()}


def _named(error: BaseException) -> str:
    import traceback

    name = type(error).__name__
    if isinstance(error, ModelError) and error.status:
        return f"{name} (HTTP {error.status})"
    for frame, line in [*traceback.walk_tb(error.__traceback__)][-1:]:
        name += f" in {frame.f_globals.get('__name__')}, line {line}"
    return name


def _render(_logger: Any, _level: str, event: Any) -> Any:
    """The fields go in the message for people, and on the log record for handlers."""
    message = event.pop("event")
    fields = " ".join(f"{key}={value!r}" for key, value in event.items())
    extra = {key: value for key, value in event.items() if key not in ("name", "module", "args")}
    return (visible(f"{message} {fields}".rstrip()),), {"extra": extra}


def announce(frame: Frame) -> None:
    """Tell the listeners that this span begins. They then hear of its end too."""
    if frame.scope.listeners:
        frame.announced = True
        emit(frame, *opening(frame.span))
        frame.check(in_flight=True)  # whoever heard it may have cancelled the run


def emit(frame: Frame, kind: str, data: Any, result: PatternResult | None = None) -> None:
    shown = [above.span for above in frame.line() if above.span.kind not in HIDDEN]
    is_piece = kind == "token" or (kind == "reasoning" and frame.span.kind == "model")
    path = tuple(span.name for span in (shown[:-1] if is_piece else shown))
    parent, span = [None, None, *shown][-2:]
    is_answer = kind == "token" and all(above.answer_follows for above in frame.line()[:-1])
    about: Any = {"run_id": frame.run.id, "span": span, "parent": parent, "is_answer": is_answer}
    event = Event(kind, path, data, result=result, **about)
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
