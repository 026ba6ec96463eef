"""Putting off a pause while other branches still work, so that what is waited for acts on time.

A paused branch goes on only in the run's next attempt, which cannot begin until this one has
ended. So a branch that waits stays in its thread until every branch beside it waits too.

The rule: it never lingers where a branch that counts as working could be waiting for it.
"""

from __future__ import annotations

import math
import time

from brain._runtime.frame import Frame
from brain._runtime.threads import POLL


class Lingering:
    """One wait, in the branches around it. `Frame.working` says which beside those are at work."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._is_stored = frame, False
        self._branches: list[Frame] = []  # the innermost first
        for above in frame.upwards():
            span = above.span
            # Another try may wait for a call or an undoing, and an item for a pool's thread.
            is_call = span.kind in ("tool", "once") and span._notes.effect is not None
            if is_call or span.kind == "undo" or (span.kind == "branch" and above.working is None):
                break
            self._branches += [above] if span.kind == "branch" else []

    def others_work(self) -> bool:
        """Whether any branch beside this one does, with this one still counted as at work."""
        return any(_at_work(branch) for branch in self._branches)

    def goes_on(self, until: float) -> bool:
        """Wait a moment and look for news, or give False if it is time to pause."""
        frame, run = self._frame, self._frame.run
        for branch in self._branches:
            (branch.working or {}).pop(branch.span, None)
            if _at_work(branch):
                break
        else:
            return False
        if not self._is_stored:  # so that others see the question, and a crash keeps the time
            self._is_stored = True
            frame.write(commit=True)
        frame.sleep(min(POLL, until - time.time()))
        if time.monotonic() > run.inbox_read + POLL / 2:  # one look serves all who linger
            run.inbox_read = time.monotonic()
            run.record.read_inbox()
        return True

    def end(self) -> None:
        """The wait is over, so its branches are at work again."""
        for branch in self._branches:
            assert branch.working is not None
            branch.working[branch.span] = math.inf


def _at_work(branch: Frame) -> bool:
    others = (
        until for span, until in {**(branch.working or {})}.items() if span is not branch.span
    )
    return any(until > time.monotonic() for until in others)
