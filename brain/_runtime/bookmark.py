"""Going on from where a long `run` body paused, and not from its top."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from brain._runtime.frame import Frame, current_frame
from brain._runtime.halts import Pause
from brain._runtime.past import Past
from brain.errors import ConfigError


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
        self._frame, mark, past = frame, frame.span.bookmark, frame.past
        untouched = past and not past.reached and len(past.unreached()) == len(frame.span.entries)
        self._is_first = untouched or not frame.counts
        self.state: Any = None
        if self._is_first and mark and _identical(mark.made_by, _made_by(frame)):
            frame.past = Past(frame.span.entries, mark.places)
            frame.counts, frame.conversation = {**mark.counts}, mark.conversation
            frame.counted, frame.at_end = {**mark.counted}, mark.at_end
            frame.span.bookmark, self.state = None, mark.state
            ahead = set(mark.places)
            frame.run.replayed += [e for n, e in enumerate(frame.span.entries) if n not in ahead]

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
        entries, reached = len(frame.span.entries), len(past.reached)
        counted = {**(frame.counted or {})}
        try:
            yield
        except Pause:
            new = range(entries, len(frame.span.entries))
            places = sorted([*past.reached[reached:], *past.unreached(), *new])
            if self._is_first:
                made_by, frame.run.record.bookmarked = _made_by(frame), True
                frame.span.bookmark = _Mark(
                    made_by, state, places, frame.counts, conversation, counted, frame.at_end
                )
            raise


def _made_by(frame: Frame) -> list[object]:
    return [frame.pattern, *getattr(frame.pattern, "__dict__", {}).values()]


def _identical(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
