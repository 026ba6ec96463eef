"""Work side by side, in threads that stay in the run: `parallel_map`, and races.

The rule: timing never changes the record. Each branch has its span before any starts, and a race's
winner is recorded, so a resume finds the same tree whichever thread is first.
"""

from __future__ import annotations

import contextvars
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from brain._runtime.budget import Halt, Meter, Pause, Stop
from brain._runtime.effects import replay
from brain._runtime.frame import MAX_THREADS, Frame, Scope, current_frame, thread_allowance
from brain._runtime.threads import (
    GRACE,
    POLL,
    at_work,
    idle,
    let_earlier_lead,
    resolved,
    start_thread,
    take,
)
from brain._runtime.waits import give_back_events, woken_at
from brain._runtime.work import Work
from brain._values import checks
from brain._values.span import DONE, RUNNING, Span, branches_of
from brain.errors import ConfigError

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(
    fn: Callable[[T], R], items: Iterable[T], max_workers: int | None = None
) -> list[R]:
    """Call `fn` on each item, side by side, and give the results in order.

    Every item is tried even if some raise or pause, so finished work is kept; then the earliest
    item's exception is raised. By default all run at once, within the run's `max_threads`.

    Python does not carry a run into threads that you start yourself. `pool.map(child.run, tasks)`
    and `pool.submit(child.run, task)` stay in the run, but a function of your own in such a thread
    is outside it, and so outside its budget and approvals. These threads stay inside.

    >>> parallel_map(str.upper, ["a", "b"])
    ['A', 'B']
    """
    items = list(items)
    workers = min(checks.optional_cap("max_workers", max_workers) or len(items), len(items))
    parent = current_frame()
    if parent is None:
        room = thread_allowance(MAX_THREADS)
        return run_all(lambda index: resolved(fn(items[index])), len(items), workers, room)
    with Work(parent, parent.next("fork", "", "")) as fork:
        spans = _open_branches(fork, len(items))
        working = _about_to_work(spans) if workers == len(items) else None

        def branch(index: int) -> Any:
            try:
                with Work(fork, spans[index]) as frame:
                    if working is not None:
                        frame.working, working[frame.span] = working, math.inf
                    frame.check()
                    return resolved(fn(items[index]))
            finally:
                (working or {}).pop(spans[index], None)

        try:
            results: list[R] = run_all(branch, len(items), workers, fork.thread_room())
        except ConfigError:
            fork.halt = None  # the set-up must be mended before anyone is asked anything
            raise
        except Stop as stop:
            raise (fork.scope.stopped() or stop) from None
    return results


def _open_branches(fork: Frame, count: int) -> list[Span]:
    """Give each branch its span before any starts, so that timing changes nothing."""
    spans = [fork.next("branch", str(i), "", by_place=True) for i in range(count)]
    if (changed := fork.error_if_steps_skipped()) is not None:
        raise changed
    return spans


def _about_to_work(branches: Iterable[Span]) -> dict[Span, float]:
    """For `Frame.working`. They count as at work only for a moment, since one may get no thread."""
    return dict.fromkeys(branches, time.monotonic() + GRACE)


def run_all(
    call: Callable[[int], Any], count: int, workers: int, room: threading.Semaphore
) -> list[Any]:
    """Call `call(0)` to `call(count - 1)` in up to `workers` threads, and give the results.

    It starts threads of its own, since nested calls would deadlock on a shared pool. For the same
    reason it never waits for `room`: with none, it works in the caller's thread.
    """
    results: list[Any] = [None] * count
    errors: dict[int, BaseException] = {}
    todo = list(reversed(range(count)))
    context = contextvars.copy_context()

    def work() -> None:
        while True:
            try:
                index = todo.pop()
            except IndexError:
                return
            try:
                results[index] = context.copy().run(call, index)
            except BaseException as error:
                errors[index] = error
                if _urgency(error) == 0:
                    todo.clear()

    def work_then_leave() -> None:
        try:
            with at_work():
                work()
        finally:
            room.release()

    threads: list[threading.Thread] = []
    try:
        while todo and len(threads) < workers > 1 and room.acquire(blocking=False):
            try:
                threads.append(start_thread(work_then_leave))
            except RuntimeError:  # the system has no more threads to give
                room.release()
                break
        if not threads:
            work()
        else:
            with idle():
                for thread in threads:
                    while thread.is_alive():
                        thread.join(POLL)
    finally:
        todo.clear()
    if errors:
        raise errors[min(errors, key=lambda index: (_urgency(errors[index]), index))]
    return results


def _urgency(error: BaseException) -> int:
    """Of several branches' exceptions, the lowest is raised. Ctrl-C is 0."""
    if not isinstance(error, Exception | Halt):
        return 0
    kinds = (ConfigError, Stop, Pause, Exception)
    return next(rank for rank, kind in enumerate(kinds, 1) if isinstance(error, kind))


def race(parent: Frame, wins: Callable[[int], bool], count: int) -> tuple[int | None, list[Span]]:
    """The first number for which `wins` holds, if any, and each one's branch.

    The others are then cancelled, as they are if one raises. A resume has the same winner.
    """
    span = parent.next("choice", "race", "")
    if span._state != DONE:
        span._any_order = True  # like every choice
        with Work(parent, span) as frame, Work(frame, frame.next("fork", "", "")) as fork:
            span._returned, span.ok = _Race(fork, wins, count).winner(), True
            if frame.run.takers is not None or span._is_resumed:
                give_back_events(frame, branches_of(span, won=False))
    # A crash may have kept a branch out of the record, and it then comes after the others there.
    branches = sorted(span._entries[0]._entries, key=lambda branch: int(branch.name))
    return replay(parent, span), branches


def _is_acting(span: Span) -> bool:
    """Whether it is an effect or an undoing under way. A tool that is in a pattern is neither."""
    is_in_pattern = any(e.kind == "pattern" and e._state != DONE for e in span._entries)
    return span._state == RUNNING and bool(span._tries or not is_in_pattern)


class _Race:
    """Runs the branches of one race, and stops the others once one has won or raised."""

    def __init__(self, fork: Frame, wins: Callable[[int], bool], count: int) -> None:
        self._fork, self._wins, self._over = fork, wins, Meter()
        self._over.lets_effects_end = True
        self._spans = _open_branches(fork, count)
        self._ends: queue.SimpleQueue[int | BaseException | None] = queue.SimpleQueue()
        self._pause: Pause | None = None
        self._working: dict[Span, float] = {}  # see `Frame.working`
        self._woken: dict[Span, float] = {}  # see `Frame.woken`

    def winner(self) -> int | None:
        # After a crash, those that had finished come first, in the order that they did.
        firsts = {i: child for i, span in enumerate(self._spans) for child in span.patterns()[:1]}
        ended = {i: s.start + s.seconds for i, s in firsts.items() if s._state == DONE}
        for index in sorted(ended, key=ended.__getitem__):
            self._branch(index)
        rest = [i for i in range(len(self._spans)) if i not in ended]
        times = {i: woken_at(self._fork, self._spans[i]) for i in rest}
        rest.sort(key=times.__getitem__)  # in case there is no thread for each
        self._woken |= {self._spans[i]: times[i] for i in rest if times[i] < math.inf}
        self._working |= _about_to_work(self._spans[i] for i in rest)

        def work() -> None:
            run_all(lambda n: self._branch(rest[n]), len(rest), len(rest), self._fork.thread_room())
            self._ends.put(None)

        thread = start_thread(work)
        with idle():
            end = take(self._ends)
        self._wait_for_losers(thread)
        if end is None and self._pause is not None:
            raise self._pause
        self._fork.halt = None  # a loser's question needs no answer
        if isinstance(end, BaseException):
            raise end
        return end

    def _branch(self, index: int) -> None:
        try:
            self._compete(index)
        finally:
            self._working.pop(self._spans[index], None)
            self._woken.pop(self._spans[index], None)

    def _compete(self, index: int) -> None:
        frame = Work(self._fork, self._spans[index])
        frame.scope = frame.scope.narrowed(Scope((self._over,)))
        frame.meters = frame.stops_children = (self._over,)
        frame.working, frame.woken = self._working, self._woken
        let_earlier_lead(frame)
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
            or any(map(_is_acting, self._fork.span._everything()))
        ):
            thread.join(0.01)
        self._fork.helpers = self._over  # so that the calls still in flight are in its usage
