"""A stored run's events, for any process. They are read from its journal, and not kept twice.

The rule: an entry always gives the same events, so each has the same `seq` for every reader.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

import attrs

from brain._runtime.events import Answer, Event, closing, opening
from brain._runtime.record import Record
from brain._runtime.waits import has_event, paused_data, received_data
from brain._values.plain import digest, snapshot
from brain._values.span import DONE, HALTED, HIDDEN, Span
from brain.stores._codec import Codec
from brain.stores._entries import Entries
from brain.stores._run_tables import Tables
from brain.stores._stored_run import StoredRun

_PIECES = 0.1  # seconds of an answer that are committed together
_WITH_START = ("pattern", "model", "tool", "retrieval")
Happening = tuple[Span, str, Any]  # where, the kind of event, and its data


class AnswerKeeper:
    """A listener that stores a run's answer as it is written, so that any process can stream it.

    Each piece is an event of the kind `answer`, with its `text` and where in the answer it goes.
    That is `at` 0 again if a crash has the model write its answer anew.
    """

    def __init__(self, record: Record) -> None:
        self._record, self._answer, self._length = record, Answer(), 0
        self._committed = -math.inf

    def __call__(self, event: Event) -> None:
        if (text := self._answer.piece(event)) and (root := self._record.root):
            self._record.keep_event([root], "answer", {"at": self._length, "text": text})
            self._length += len(text)
            if time.monotonic() > self._committed + _PIECES:
                self._record.write([], commit=True)
                self._committed = time.monotonic()


class Follower:
    """Reads one run's journal as it grows."""

    def __init__(self, tables: Tables, run_id: str, after: int) -> None:
        self._tables, self._after, self._seq = tables, after, 0
        self._row, self.goes_on = tables.get(run_id), True
        self._entries = Entries(Codec(fetch=tables.read_file))

    def read(self) -> list[Event] | None:
        """The events since the last call, or None once the run has ended or waits."""
        return self.news() if self.goes_on else None

    def news(self) -> list[Event]:
        """The events since the last call. `goes_on` then says whether anyone works on the run."""
        self.goes_on, bodies = self._tables.news(self._row, self._entries.count)
        events = []
        with self._tables.reading(self._row.id):
            for entry in map(self._entries.read, bodies):
                for span, kind, data in self._in_entry(entry):
                    self._seq += 1
                    if self._seq > self._after:
                        events.append(self._event(span, kind, data))
        if events and events[-1].kind == "end" and events[-1].parent is None:
            result = StoredRun(self._tables, self._row.id).read().result()
            events[-1] = attrs.evolve(events[-1], result=result)
        return events

    def _in_entry(self, entry: dict[str, Any]) -> Iterator[Happening]:
        """What began, outermost first; what was emitted; and what ended, innermost first."""
        changes = sorted(entry["spans"], key=lambda change: change[0].number)
        for span, old in changes:
            if span.kind in _WITH_START and (old is None or old._state == DONE != span._state):
                yield span, *opening(span)
        for number, kind, data in entry.get("events", ()):
            yield self._entries.spans[number], kind, data
        for span, old in sorted(changes, key=lambda change: -len(self._entries.line(change[0]))):
            if span._state != DONE:
                yield from self._pauses(old, span)
            elif old is None or old._state != DONE:
                yield from _endings(span)

    def _pauses(self, old: Span | None, span: Span) -> Iterator[Happening]:
        if (question := span._question) and (old and old._question) != question:
            yield span, "waiting", snapshot(question)
        elif span._notes.wait and span._state == HALTED and not (old and old._state == HALTED):
            yield span, "paused", paused_data(span)
        else:
            return
        for above in reversed(self._entries.line(span)):
            if above.kind == "tool":
                yield above, *closing(above, is_paused=True)

    def _event(self, at: Span, kind: str, data: Any) -> Event:
        line = self._entries.line(at)
        shown = [span for span in line if span.kind not in HIDDEN]
        parent, span = [None, None, *shown][-2:]
        about: Any = {"run_id": self._row.id, "span": span, "parent": parent, "seq": self._seq}
        if at.kind == "tool":  # as `Frame.place`, which leaves out the outermost Runner
            about["call_id"] = at.call_id or digest([(s.name, s._occurrence) for s in line[1:]])
        return Event(kind, tuple(span.name for span in shown), data, **about)


def _endings(span: Span) -> Iterator[Happening]:
    if span.kind in _WITH_START:
        yield span, *closing(span, is_paused=False)
    elif span.kind == "steering" and span.ok:
        yield span, "steered", span.task
    elif has_event(span):
        yield span, "received", received_data(span)
