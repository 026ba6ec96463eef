"""Log events: structlog, through the standard logger `brain`, loaded on first use."""

from __future__ import annotations

import functools
import sys
from typing import Any

from brain._runtime.events import Event, Listener
from brain._runtime.frame import current_frame
from brain._values.visible import visible
from brain.errors import ModelError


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
