"""Moving a frame's work to another thread or to an event loop, and waiting for it.

The runtime is synchronous. This is how it gives up on slow work, and awaits async functions.

The rule: every wait can be interrupted, and work that was given up on can start nothing more in
the run.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from brain._runtime.budget import Meter
from brain._runtime.frame import CURRENT, Scope, current_frame

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
R = TypeVar("R")

POLL = 0.1  # on Windows, Ctrl-C does not interrupt a wait that has no timeout
GRACE = 0.5  # seconds for cancelled work to unwind before its caller goes on


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """A daemon, so that work abandoned at Ctrl-C or a timeout does not keep the process alive."""
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(work,), name="brain", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:  # Ctrl-C inside `start` can surface as an error about its lock
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    return thread


def take(inbox: queue.SimpleQueue[T]) -> T:
    """The next item, waited for in a way that Ctrl-C interrupts."""
    while True:
        try:
            return inbox.get(timeout=POLL)
        except queue.Empty:
            continue


class LoopInbox(Generic[T]):
    """A queue from any threads to one asyncio task. It wakes the loop only if that task waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._items: collections.deque[T] = collections.deque()
        self._waiters: list[asyncio.Future[None]] = []

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._waiters:
            # Another thread may have taken the waiter, or the loop may have closed.
            with contextlib.suppress(IndexError, RuntimeError):
                self._loop.call_soon_threadsafe(_wake, self._waiters.pop())

    async def get(self) -> T:
        while not self._items:
            self._waiters[:] = [waiter := self._loop.create_future()]
            if not self._items:  # again, since a thread that put one just now saw no waiter
                await waiter
        return self._items.popleft()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.cancelled():
        waiter.set_result(None)


class StandIn:
    """Lets another thread go on with the current frame's work, and be given up on by itself."""

    def __init__(self, is_timed: bool = False) -> None:
        self._frame = frame = current_frame()
        self._copy, self._meter = copy.copy(frame), Meter()
        self._meter.is_timed = is_timed
        if self._copy is not None:
            self._copy.scope = self._copy.scope.narrowed(Scope((self._meter,)))

    def take_over(self) -> None:
        """Called in the other thread."""
        if self._copy is not None:
            self._copy.thread = threading.get_ident()
            CURRENT.set(self._copy)

    def hand_back(self) -> None:
        if self._frame is not None and self._copy is not None:
            self._copy.stop_helpers()
            self._frame.halt, self._copy.closed = self._frame.halt or self._copy.halt, True

    def abandon(self) -> None:
        self._meter.stop("cancelled", "This work was given up on.")


class TimedOut(Exception):
    """`in_thread` gave up waiting."""


def within(seconds: float | None, work: Callable[[], R], what: str = "The work") -> R:
    """Do `work` in this run, or raise `TimeoutError` after so long. Its thread cannot be killed."""
    try:
        return work() if seconds is None else in_thread(work, seconds)
    except TimedOut:
        raise TimeoutError(f"{what} timed out after {seconds:g} seconds.") from None


def in_thread(fn: Callable[[], R], timeout: float | None = None) -> R:
    """Go on with the current frame's work in another thread, and wait for it.

    A thread cannot be killed. One that is given up on runs to its end, but can start nothing
    more in the run.
    """
    stand_in, outcome = StandIn(is_timed=timeout is not None), dict[str, Any]()

    def work() -> None:
        stand_in.take_over()
        try:
            outcome["value"] = fn()
        except BaseException as error:
            outcome["error"] = error

    end = float("inf") if timeout is None else time.monotonic() + timeout
    thread = start_thread(work)
    while not outcome:
        if (left := end - time.monotonic()) <= 0:
            stand_in.abandon()
            raise TimedOut
        thread.join(min(POLL, left))
    stand_in.hand_back()
    if "error" in outcome:
        raise outcome["error"]
    return outcome["value"]  # type: ignore[no-any-return]


_CALLER: ContextVar[AsyncCaller | None] = ContextVar("brain_async_caller", default=None)


def resolved(value: Any) -> Any:
    """`value`, awaited if it came from an async function. Works inside a running loop too."""
    if type(value) is str or not isinstance(value, Awaitable):
        return value
    if (caller := _CALLER.get()) is not None and not caller.loop.is_closed():
        return caller.wait_for(value)
    import asyncio

    async def wait() -> Any:
        return await value

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return in_thread(lambda: asyncio.run(wait()))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(wait())


class AsyncCaller:
    """An asyncio task that awaits a run, which goes on in another thread.

    The run's async functions are sent back to this task's loop, since the caller's connections and
    queues work on no other.

    Attributes:
        lent: The run's work that is on that loop now. Any of it may be blocking the loop.
    """

    def __init__(self) -> None:
        import asyncio

        self.loop = asyncio.get_running_loop()
        self.lent: set[object] = set()

    def do(self, work: Callable[..., R], *arguments: Any) -> R:
        """Called in the other thread, which has a context of its own."""
        _CALLER.set(self)
        return work(*arguments)

    def wait_for(self, awaitable: Awaitable[R]) -> R:
        """It is cancelled if the run is stopped meanwhile."""
        import asyncio
        import concurrent.futures

        frame, stand_in = current_frame(), StandIn()

        async def wait() -> R:
            _CALLER.set(None)  # synchronous work in there blocks the loop, so cannot wait for it
            stand_in.take_over()
            return await awaitable

        self.lent.add(stand_in)
        future = asyncio.run_coroutine_threadsafe(wait(), self.loop)
        try:
            while not (concurrent.futures.wait([future], POLL).done or future.done()):
                if frame is not None:
                    frame.check_while_waiting()
                if self.loop.is_closed():
                    future.cancel()
        except BaseException:
            stand_in.abandon()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                future.cancel()
            raise
        finally:
            self.lent.discard(stand_in)
        stand_in.hand_back()
        if future.cancelled() and frame is not None:  # as when the loop shuts down
            raise frame.run.meter.stop("cancelled", "The caller cancelled the run.")
        return future.result()
