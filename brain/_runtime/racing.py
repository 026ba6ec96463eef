"""Work side by side, of which only the first to succeed is wanted."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

from brain._runtime.branches import run_all
from brain._runtime.budget import Meter
from brain._runtime.effects import replay
from brain._runtime.frame import Frame
from brain._runtime.halts import Pause, Stop
from brain._runtime.scope import Scope
from brain._runtime.threads import GRACE, start_thread, take
from brain._runtime.work import Work
from brain._values.span import DONE, RUNNING, Span


def race(parent: Frame, wins: Callable[[int], bool], count: int) -> tuple[int | None, list[Span]]:
    """The first number for which `wins` holds, if any, and each one's branch.

    The others are then cancelled, as they are if one raises. A resume has the same winner.
    """
    span = parent.next("choice", "race", "")
    if span.state != DONE:
        span.loose = True  # as every choice is
        with Work(parent, span) as frame, Work(frame, frame.next("fork", "", "")) as fork:
            span.value, span.ok = _Race(fork, wins, count).winner(), True
    return replay(span), span.entries[0].entries


class _Race:
    def __init__(self, fork: Frame, wins: Callable[[int], bool], count: int) -> None:
        self._fork, self._wins, self._over = fork, wins, Meter()
        self._spans = [fork.next("branch", str(i), "", by_place=True) for i in range(count)]
        self._ends: queue.SimpleQueue[int | BaseException | None] = queue.SimpleQueue()
        self._pause: Pause | None = None
        if (changed := fork.short_of_record()) is not None:
            raise changed

    def winner(self) -> int | None:
        # After a crash, those that had finished come first, in the order that they did.
        firsts = {i: span.entries[0] for i, span in enumerate(self._spans) if span.entries}
        ended = {i: s.start + s.seconds for i, s in firsts.items() if s.state == DONE}
        for index in sorted(ended, key=ended.__getitem__):
            self._branch(index)
        rest = [i for i in range(len(self._spans)) if i not in ended]

        def work() -> None:
            run_all(lambda n: self._branch(rest[n]), len(rest), len(rest), self._fork.thread_room())
            self._ends.put(None)

        thread = start_thread(work)
        end = take(self._ends)
        self._wait_for_losers(thread)
        if isinstance(end, BaseException):
            self._fork.halt = None
            raise end
        if end is None and self._pause is not None:
            raise self._pause
        self._fork.halt = None  # a loser's question needs no answer
        return end

    def _branch(self, index: int) -> None:
        frame = Work(self._fork, self._spans[index])
        frame.scope = frame.scope.narrowed(Scope((self._over,)))
        frame.meters = frame.stops_children = (self._over,)
        try:
            with frame:
                if not self._wins(index):
                    return
            self._ends.put(index)
        except Pause as pause:
            self._pause = pause
            return
        except BaseException as error:
            self._ends.put(error)
            if isinstance(error, Stop):  # it holds for the others too, who can go on later
                return
        with self._fork.run.lock:  # a call is either counted by now, or never made
            self._over.stop("cancelled", "Another was first in the race.")

    def _wait_for_losers(self, thread: threading.Thread) -> None:
        """An effect under way is seen to its end. Other work that will not stop is left behind."""
        patience = time.monotonic() + GRACE
        while thread.is_alive() and (
            self._over.stopped is None
            or time.monotonic() < patience
            or any(s.tries and s.state == RUNNING for s in self._fork.span._everything())
        ):
            thread.join(0.01)
        self._fork.helpers = self._over  # so that the calls still in flight are in its usage
