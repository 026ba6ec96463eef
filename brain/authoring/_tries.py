"""The tries of one call of a combinator's `run`, as the ledger of effects knows them."""

from __future__ import annotations

import itertools

from brain._runtime.frame import Frame, Scope
from brain._runtime.ledger import Try
from brain._values.plain import digest
from brain._values.span import Span
from brain.authoring._child import Child
from brain.tools._tool import Tool


def _targets(child: Child) -> list[object]:
    """What it runs, and for a `Changed` all that it may stand for."""
    inside = filter(None, (child.target.new, child.target.old)) if child._is_changed else ()
    return [child.target, *(target for each in inside for target in _targets(each))]


class Tries:
    """Gives each try its id, and tells the ledger which are abandoned.

    Args:
        frame: The combinator's.
        children: Those whose runs are tries.
        shares: Whether a try takes the results of the others' calls.
    """

    def __init__(self, frame: Frame, children: list[Child], shares: bool) -> None:
        self._frame, self._shares = frame, shares
        self._children = children
        self._id = digest(frame.place, frame.count(Tries))[:12]
        self._numbers = itertools.count()
        self._answered: set[object] = set()  # the tools that have given an ok result
        if self._id in frame.span._notes.chosen:  # after `retry_failed`, it may choose otherwise
            self._note_choice(None)

    def scope_for(self, child: Child, task: str) -> Scope | None:
        """What makes this run of a child the next try. None if it is no try."""
        for place, own in enumerate(self._children):
            if child.target in _targets(own):  # not by `is`: a method is made anew for each lookup
                id = f"{self._id} {place} {next(self._numbers)}"
                return Scope(tries=(Try(id, self._shares, str(task), self._frame.span.task),))
        return None

    def ended(self, span: Span) -> None:
        run = self._frame.run
        with run.lock:
            if run.ledger is not None and span._notes.try_id and not span.ok:
                run.ledger.failed_tries.add(span._notes.try_id)

    def only_replayed(self, child: Child, span: Span) -> bool:
        """Whether this try of a tool had no way to differ from the one before it."""
        if not (isinstance(child.target, Tool) and span.ok and span._notes.try_id):
            return False
        is_again = child.target in self._answered
        self._answered.add(child.target)
        return is_again and all(call.reused for call in span._entries)

    def choose(self, winner: Span | None) -> None:
        self._note_choice("" if winner is None else winner._notes.try_id)

    def _note_choice(self, try_id: str | None) -> None:
        span, run = self._frame.span, self._frame.run
        own = {} if try_id is None else {self._id: try_id}
        with run.lock:
            span._note(chosen={k: v for k, v in span._notes.chosen.items() if k != self._id} | own)
            if run.ledger is not None:
                run.ledger.chosen.pop(self._id, None)
                run.ledger.chosen.update(own)
