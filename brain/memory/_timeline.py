"""Which turns of a conversation come before one place in a run, and writing that place's own."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame
from brain._values.plain import digest
from brain._values.span import Span
from brain._values.turn import CHANGED, FAILED, NONE, WRITTEN, KeptTurn, Summary
from brain.memory._kept import FIRST_DRAFT, NO_END, Change, Links, Turns, seen_from

_BEGAN = "began"  # in a span's details: the number below which each of its turns reads
_OLD_SUMMARY = "summary"  # the key under which conversation format 2 has its one summary


class Timeline:
    """The turns of the conversation `id`, or else those of a caller's history that ends in `last`.

    It ends before the turn `before` if that is kept already, or where it ended when that turn
    began. So a resume or a fork sees no later turn. In a batch it ends where the batch began, and
    then has only this row's own turns.

    Attributes:
        newest: Its last turn when it was opened. What others add after that is not part of it.
    """

    def __init__(
        self, frame: Frame | None, turns: Turns, id: str | None, before: str = "", last: str = ""
    ) -> None:
        self.turns, self.id, self.last = seen_from(frame, turns), id, last
        self._below, self._own = NO_END, list[KeptTurn]()
        turn = digest(id, before)[:12]
        if id is not None:
            found = self.get([before, _OLD_SUMMARY])
            if frame is not None and (old := found.get(_OLD_SUMMARY)) and old.messages:
                self._move_summary(old)
            began = (frame.span.details or {}).get(_BEGAN, {}) if frame else {}
            self._below = min(
                began.get(turn, NO_END), found[before].number if before in found else NO_END
            )
            if frame is not None and (batch := batch_at(frame)):
                self._keep_apart(frame, batch)
        with using_store():
            self.newest = next((turn for turn in self.newest_first() if turn.ended), None)
        end = self.newest.number + 1 if self.newest else 0
        self._below = min(self._below, end)
        if frame is not None and before:
            frame.span._note_in(_BEGAN, turn, end)

    def newest_first(self) -> Iterator[KeptTurn]:
        """Read it inside `using_store`."""
        if self.id is None:
            return self.turns.history(self.last)
        return itertools.chain(self._own, self.turns.newest_first(self.id, self._below))

    def is_own(self, turn: KeptTurn) -> bool:
        """Whether it is of this row of a batch, so that the other rows must not see it."""
        return any(turn.key == own.key for own in self._own)

    def get(self, keys: Iterable[str]) -> dict[str, KeptTurn]:
        with using_store():
            return self.turns.get(self.id, keys)

    def update(self, changes: Mapping[str, Change], links: Links = ()) -> dict[str, KeptTurn]:
        with using_store():
            kept = self.turns.update(self.id, changes, links)
        self._own = [kept.get(turn.key, turn) for turn in self._own]
        return kept

    def write(self, frame: Frame | None, key: str, change: Change, links: Links = ()) -> None:
        """Add or change a turn, and note it on the span, where a later check can find it."""
        turn = rewrite(self.turns, self.id, key, change, links)
        if frame is not None and turn is not None:
            span = next((f for f in frame.line()[::-1] if f.span.kind != "branch"), frame).span
            with frame.run.lock:
                span._note_in(WRITTEN, key, [self.turns.name, turn.number])
                frame.run.has_turns = True

    def _keep_apart(self, frame: Frame, batch: str) -> None:
        """The first row to come leaves a mark, at which all rows stop reading."""
        if (row := frame.scope.batch_row) and row.is_measured:  # it may write no mark
            with using_store():
                real = next(iter(self.turns.newest_first(self.id or "", FIRST_DRAFT)), None)
            start = row.starts.setdefault(
                (self.turns.name, self.id), real.number + 1 if real else 0
            )
        else:
            key, mark = f"start of {batch}", KeptTurn(ended="")
            start = (self.get([key]) or self.update({key: lambda old: old or mark}))[key].number
        own = self.get(key for key, _ in written_in(_own_spans(frame))).values()
        own_before = (turn for turn in own if start <= turn.number < self._below)
        self._own = sorted(own_before, key=lambda turn: -turn.number)
        self._below = min(self._below, start)

    def _move_summary(self, old: KeptTurn) -> None:
        text, last = (message.text for message in old.messages)
        summary = Summary(text, untrusted=old.untrusted)
        self.update(
            {
                last: lambda turn: turn and attrs.evolve(turn, summaries=[summary]),
                _OLD_SUMMARY: lambda _: KeptTurn(ended=FAILED),
            }
        )


def rewrite(
    turns: Turns, id: str | None, key: str, change: Change, links: Links = ()
) -> KeptTurn | None:
    """Add or change a turn. If a summary stands for it, that no longer counts for this turn."""
    before: list[KeptTurn | None] = []

    def noted(old: KeptTurn | None) -> KeptTurn | None:
        before.append(old)
        new = change(old)
        if new is None or old is None:
            return new
        screened, was, now = old.screened, old.seen_within(), new.seen_within()
        if (was and was.messages) != (now and now.messages):
            screened = {k: CHANGED if v != NONE else v for k, v in screened.items()}
        return attrs.evolve(new, summaries=old.summaries, screened=screened)

    def unsettle(turn: KeptTurn | None) -> KeptTurn | None:
        summaries = turn.summaries if turn else []
        summaries = [attrs.evolve(s, unsettled={**s.unsettled, key: ""}) for s in summaries]
        return turn and attrs.evolve(turn, summaries=summaries)

    with using_store():
        turn, old = turns.update(id, {key: noted}, links).get(key), before[-1]
        if id is not None and old and old != turn:
            later = turns.newest_first(id, NO_END)
            later = itertools.takewhile(lambda each: each.number >= old.number, later)
            if covering := [each.key for each in later if each.summaries]:
                turns.update(id, dict.fromkeys(covering, unsettle))
    return turn


def written_in(spans: Iterable[Span]) -> Iterator[tuple[str, Any]]:
    """The key of each turn that these spans wrote, with its place and number."""
    for span in spans:
        yield from span.details.get(WRITTEN, {}).items() if span.details else ()


def batch_at(frame: Frame) -> str | None:
    """The outermost batch or `Map` that this work is a row of."""
    rows = (above.scope.batch_row for above in frame.line())
    return next((row.batch for row in rows if row), None)


def _own_spans(frame: Frame) -> Iterator[Span]:
    """Those of this row, without those of the other rows of any batch inside it."""
    line = [above for above in frame.line() if above.scope.batch_row]
    for above, below in itertools.zip_longest(line, line[1:]):
        yield above.span
        if below is None or below.scope.batch_row == above.scope.batch_row:
            beside = (entry for entry in above.span.entries if not below or entry is not below.span)
            yield from itertools.chain.from_iterable(entry._everything() for entry in beside)
