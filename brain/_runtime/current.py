"""An author's view of the run in progress.

Facts that hold for the whole run once any branch has come upon them.

They are `details["marks"]` of the span that found them, so they are there after a resume.

Going on from where a long `run` body paused, and not from its top.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import attrs

from brain._runtime.budget import Pause
from brain._runtime.deliveries import (
    NO_TURNS,
    Delivery,
    attachments_at,
    delivery_at,
    value_behind,
)
from brain._runtime.events import emit
from brain._runtime.frame import Frame, current_frame
from brain._runtime.past import Past
from brain._runtime.state import State
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.messages import Message
from brain._values.plain import digest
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
        frame.span._note(delivered={})  # nothing below will read what it was given in this turn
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

        `stream_text` can then show its tokens. It has no effect inside `super().run()`, since the
        subclass may change the answer.
        """
        self._frame.answer_follows = self._frame.pattern is not None and not self._frame.in_base_run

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


UNTRUSTED = "untrusted"  # text from this source has been read
ALWAYS = "always"  # a person has approved every call of this tool


def marks(frame: Frame, kind: str) -> list[str]:
    """Those of one kind, in the order that they were made."""
    with frame.run.lock:
        return list(_all(frame).get(kind, ()))


def mark(frame: Frame, kind: str, text: str) -> None:
    with frame.run.lock:
        _all(frame).setdefault(kind, {})[text] = None
        if [kind, text] not in (own := frame.span._notes.marks):
            frame.span._note(marks=[*own, [kind, text]])


def _all(frame: Frame) -> dict[str, dict[str, None]]:
    run = frame.run
    if run.marks is None:
        run.marks = {}
        for span in run.record.tree._everything():
            for kind, text in span._notes.marks:
                run.marks.setdefault(kind, {})[text] = None
    return run.marks


class _Mark(NamedTuple):
    made_by: list[object]  # the pattern, and the values of its attributes
    state: Any
    places: list[int]  # of the entries that the state does not stand for
    counts: dict[str, int]
    conversation: Any
    counted: dict[object, int]
    at_end: Any


class Bookmark:
    """Saves a body that pauses again and again from going through all its earlier turns each time.

    Make it first of all in `run`. It only saves time: in another process, or after a change to the
    pattern, the body starts from its top as usual.

    Attributes:
        state: What was given to `at` where the body paused, or else None.
    """

    def __init__(self) -> None:
        if (frame := current_frame()) is None:
            raise ConfigError("A Bookmark belongs to one run. Make it inside the pattern's run().")
        self._frame, mark, past = frame, frame.span._bookmark, frame.past
        untouched = past and not past.reached and len(past.unreached()) == len(frame.span._entries)
        self._is_first = untouched or not frame.counts
        self.state: Any = None
        if self._is_first and mark and _identical(mark.made_by, _made_by(frame)):
            frame.past = Past(frame.span._entries, mark.places)
            frame.counts, frame.conversation = {**mark.counts}, mark.conversation
            frame.counted, frame.at_end = {**mark.counted}, mark.at_end
            frame.span._bookmark, self.state = None, mark.state
            ahead = set(mark.places)
            frame.run.replayed += [e for n, e in enumerate(frame.span._entries) if n not in ahead]

    @property
    def next_step(self) -> str | None:
        """In a resume, the name of the next step on record that the body has not reached."""
        first = self._frame.past.first_unreached() if self._frame.past else None
        return None if first is None else first.name

    @contextlib.contextmanager
    def at(self, state: Any) -> Iterator[None]:
        """`state` stands for all that came before this block, which must leave it unchanged."""
        frame = self._frame
        past, conversation = frame.past or Past([], ()), frame.conversation
        entries, reached = len(frame.span._entries), len(past.reached)
        counted = {**(frame.counted or {})}
        try:
            yield
        except Pause:
            new = range(entries, len(frame.span._entries))
            places = sorted([*past.reached[reached:], *past.unreached(), *new])
            if self._is_first:
                made_by, frame.run.record.bookmarked = _made_by(frame), True
                frame.span._bookmark = _Mark(
                    made_by, state, places, frame.counts, conversation, counted, frame.at_end
                )
            raise


def _made_by(frame: Frame) -> list[object]:
    return [frame.pattern, *getattr(frame.pattern, "__dict__", {}).values()]


def _identical(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
