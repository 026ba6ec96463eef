"""An author's view of the run in progress."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

import attrs

from brain._runtime.deliveries import NO_TURNS, NOTES, Delivery, delivery_at
from brain._runtime.frame import Frame, current_frame
from brain._runtime.halts import Pause
from brain._runtime.marks import UNTRUSTED, mark, marks
from brain._runtime.passing import attachments_at, value_behind
from brain._runtime.state import State
from brain._runtime.telling import emit
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.messages import Message
from brain._values.plain import digest
from brain._values.recipe import is_wrapped
from brain._values.usage import Usage
from brain.errors import ConfigError


@attrs.frozen
class Handover:
    """What one step passes to the next beside the task: the question behind it, and its sources.

    In a chain, the task is then a draft answer to `question`, drawn from `sources`. Where
    `sources` is None, the task is a longer brief and `question` is what to look up for it.
    """

    question: str
    sources: list[dict[str, Any]] | None = None


class CurrentRun:
    """The run, as seen from one place in it. Get it from `current_run()`."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    @property
    def id(self) -> str:
        """The run's id."""
        return self._frame.run.id

    @property
    def usage(self) -> Usage:
        """What the whole run has spent so far."""
        return self._frame.run.meter.spent

    @property
    def time_left(self) -> float | None:
        """Seconds until the nearest deadline, or None if there is none."""
        return self._frame.scope.time_left()

    @property
    def context(self) -> Any:
        """The object given to the Runner as `context=`."""
        return self._frame.scope.context

    @property
    def state(self) -> dict[Any, Any]:
        """A dict for the whole run. A change is kept with the step that made it, for a resume."""
        run = self._frame.run
        with run.lock:
            run.state = run.state or State(run.replayed, run.clock)
        return run.state.now()

    @property
    def untrusted(self) -> list[str]:
        """The sources of the untrusted text that the run has read."""
        return marks(self._frame, UNTRUSTED)

    def distrust(self, source: str) -> None:
        """Say that the run has read a stranger's text, other than by an untrusted tool."""
        mark(self._frame, UNTRUSTED, checks.text("source", source))

    @property
    def handover(self) -> Handover | None:
        """The question and sources behind this task, if the step before had sources."""
        return self._frame.handed_over()  # type: ignore[no-any-return]

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """Those that came with this task, or with one above it."""
        return attachments_at(self._frame)

    @property
    def value(self) -> Any:
        """The typed value that this task is the JSON of, or None."""
        frame = next((f for f in reversed(self._frame.line()) if f.span.kind == "pattern"), None)
        return frame and value_behind(frame, frame.span.task, inside=False)

    @property
    def history(self) -> tuple[Message, ...]:
        """The earlier turns of the chat that this is part of, as far as this step may see them.

        Set it to give all below this step just those messages.
        """
        here = delivery_at(self._frame) or NO_TURNS
        return here.messages if here.chat is None else tuple(here.chat.read_by(here).messages)

    @history.setter
    def history(self, messages: Iterable[Message]) -> None:
        frame = self._frame
        if frame.span.details:  # nothing below will read what it was given in this turn
            frame.span._note(NOTES, {})
        frame.delivery, frame.run.has_history = Delivery(messages=tuple(messages)), True

    @property
    def in_chat(self) -> bool:
        """Whether this is part of a chat, though there may be no earlier turn."""
        return delivery_at(self._frame) is not None

    @property
    def store(self) -> Any:
        """The `Store` that the run is kept in, or None."""
        return self._frame.run.record.opened_by

    @property
    def is_waiting(self) -> bool:
        """In a `finally` block, whether the body is being left to wait for a person."""
        return isinstance(self._frame.halt, Pause)

    def answer_follows(self) -> None:
        """Say that the next child or model call gives this pattern's answer, and it is not changed.

        `stream_text` can then show its tokens. It counts only in the pattern's own `run`, since a
        subclass that calls `super().run()` may change the answer.
        """
        run = getattr(type(self._frame.pattern), "run", None)
        written = run._as_written if is_wrapped(run) else run  # type: ignore[union-attr]
        self._frame.answer_follows = getattr(written, "__code__", None) is sys._getframe(1).f_code

    @property
    def idempotency_key(self) -> str:
        """A key for this call of a tool, `once` or pattern. It is the same after a resume."""
        return digest(self.id, self._frame.place)

    def emit(self, kind: str, data: Any = None, /, **fields: Any) -> None:
        """Send an event of your own to the listeners. Its data is `data`, or else the fields."""
        emit(self._frame, kind, fields if data is None and fields else data)

    def sleep(self, seconds: float) -> None:
        """Wait, but no longer than the run lasts: a deadline or a cancellation ends the wait."""
        woken, end = threading.Event(), time.monotonic() + seconds
        with self._frame.scope.waking(woken.set):
            self._frame.check(in_flight=True)
            while (left := end - time.monotonic()) > 0:
                deadline = self.time_left
                woken.wait(left if deadline is None else min(left, deadline + 0.001))
                self._frame.check(in_flight=True)


def current_run() -> CurrentRun:
    """The run that the calling pattern, function step or tool is part of."""
    frame = current_frame()
    if frame is None:
        raise ConfigError(
            "There is no run here. Call current_run() inside a pattern, a function step or a "
            "tool, and start threads with parallel_map() so that they stay in the run."
        )
    return CurrentRun(frame)
