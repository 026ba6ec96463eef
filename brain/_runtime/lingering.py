"""Putting off a pause while other branches still work, so that what is waited for acts on time.

A paused branch goes on only in the run's next attempt, which cannot begin until this one has
ended. So a branch that waits stays in its thread until every branch beside it waits too.

The rule: it never lingers where a branch that counts as working could be waiting for it, nor
where that would use up a time limit of its own.
"""

from __future__ import annotations

import math
import time

from brain._runtime.frame import Frame
from brain._runtime.threads import GRACE, POLL


class Lingering:
    """One wait, in the branches around it. `Frame.working` says which beside those are at work."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._is_stored = frame, False
        self._around = [above for above in frame.upwards() if above.working is not None]
        self._branches: list[Frame] = []  # those in which it may linger, the innermost first
        limits = {meter for meter in frame.scope.meters if meter.is_timed}
        for above in frame.upwards():
            is_branch = above.span.kind == "branch"
            # Another try may wait for an undoing, and an item for a pool's thread.
            if above.span.kind == "undo" or (is_branch and above.working is None):
                break
            if is_branch and limits.issubset(above.scope.meters):
                self._branches.append(above)

    def others_work(self) -> bool:
        """Whether any branch beside this one does, with this one still counted as at work."""
        return any(map(_has_sibling_at_work, self._branches))

    def rest(self) -> Frame | None:
        """Count its branches as idle, as far as the first with a sibling at work. Gives that."""
        for branch in self._around:
            (branch.working or {}).pop(branch.span, None)
            if _has_sibling_at_work(branch):
                return branch
        return None

    def end(self) -> None:
        """The wait is over, so its branches are at work again."""
        for branch in self._around:
            assert branch.working is not None
            branch.working[branch.span] = math.inf

    def goes_on(self, until: float) -> bool:
        """Wait a moment and look for news, or give False if it is time to pause."""
        frame, run = self._frame, self._frame.run
        if not self._branches or self.rest() not in self._branches:
            return False
        try:
            if not self._is_stored:  # so that others see the question, and a crash keeps the time
                self._is_stored = True
                frame.write(commit=True)
            frame.sleep(min(POLL, until - time.time()))
            if time.monotonic() > run.inbox_read + POLL / 2:  # one look serves all who linger
                run.inbox_read = time.monotonic()
                run.record.read_inbox()
        except BaseException:
            self.end()
            raise
        return True

    def wait_for_turn(self, happened: float) -> None:
        """In a race that was resumed late, let go first the rivals that were woken before this."""
        for branch in self._branches if happened <= time.time() else ():
            if branch.woken:
                branch.woken[branch.span] = max(happened, branch.woken.get(branch.span, 0))
                let_earlier_lead(branch)


def let_earlier_lead(branch: Frame) -> None:
    """Wait while a rival that was woken earlier works, for as long as it was earlier.

    So a race that is resumed late has the winner that it would have had on time.
    """
    woken, working, began = branch.woken, branch.working, time.monotonic()
    assert woken is not None and working is not None
    own = woken.get(branch.span, -math.inf)
    while (first := min(woken.copy().values(), default=own)) < own and not branch.scope.stopped():
        if time.monotonic() > began + max(own - first, GRACE):
            break
        working.pop(branch.span, None)
        time.sleep(0.002)
    working[branch.span] = math.inf


def _has_sibling_at_work(branch: Frame) -> bool:
    now, working = time.monotonic(), {**(branch.working or {})}
    return any(until > now for span, until in working.items() if span is not branch.span)
