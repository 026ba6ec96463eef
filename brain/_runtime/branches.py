"""Work side by side, in threads that stay in the run."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from brain._runtime.awaiting import resolved
from brain._runtime.frame import current_frame
from brain._runtime.halts import Halt, Pause, Stop
from brain._runtime.room import MAX_THREADS, space_check
from brain._runtime.threads import POLL, start_thread
from brain._runtime.work import Work
from brain._values import checks
from brain.errors import ConfigError

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(
    fn: Callable[[T], R], items: Iterable[T], max_workers: int | None = None
) -> list[R]:
    """Call `fn` on each item, side by side, and give the results in order.

    Every item is tried even if some raise or pause, so finished work is kept; then the earliest
    item's exception is raised. By default all run at once, within the run's `max_threads`.

    >>> parallel_map(str.upper, ["a", "b"])
    ['A', 'B']
    """
    items = list(items)
    workers = min(checks.optional_cap("max_workers", max_workers) or len(items), len(items))
    parent = current_frame()
    if parent is None:
        room = threading.Semaphore(MAX_THREADS)
        return run_all(lambda index: resolved(fn(items[index])), len(items), workers, room)
    with Work(parent, parent.next("fork", "", "")) as fork:
        # Each branch has its place before any starts, so that timing changes nothing.
        spans = [fork.next("branch", str(i), "", by_place=True) for i in range(len(items))]
        if (changed := fork.short_of_record()) is not None:
            raise changed

        def branch(index: int) -> Any:
            with Work(fork, spans[index]) as frame:
                frame.check()
                return resolved(fn(items[index]))

        try:
            results: list[R] = run_all(branch, len(items), workers, fork.thread_room())
        except ConfigError:
            fork.halt = None  # the set-up must be mended before anyone is asked anything
            raise
        except Stop as stop:
            raise (fork.scope.stopped() or stop) from None
    return results


def run_all(
    call: Callable[[int], Any], count: int, workers: int, room: threading.Semaphore
) -> list[Any]:
    """Each fan-out has its own threads: with a shared pool, nested ones would deadlock.

    For the same reason it never waits for `room`. With none, it works in the caller's thread.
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
            work()
        finally:
            room.release()

    threads: list[threading.Thread] = []
    fits = space_check()
    try:
        while todo and len(threads) < workers > 1 and fits() and room.acquire(blocking=False):
            try:
                threads.append(start_thread(work_then_leave))
            except RuntimeError:  # the system has no more threads to give
                room.release()
                break
        if not threads:
            work()
        for thread in threads:
            while thread.is_alive():
                thread.join(POLL)
    finally:
        todo.clear()
    if errors:
        raise errors[min(errors, key=lambda index: (_urgency(errors[index]), index))]
    return results


def _urgency(error: BaseException) -> int:
    if not isinstance(error, Exception | Halt):
        return 0
    kinds = (ConfigError, Stop, Pause, Exception)
    return next(rank for rank, kind in enumerate(kinds, 1) if isinstance(error, kind))
