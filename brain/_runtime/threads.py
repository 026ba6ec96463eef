"""A run's threads: moving work to another or to an event loop, and taking turns in a batch.

The runtime is synchronous. This is how it gives up on slow work, and awaits async functions.

The rule: every wait can be interrupted, and work that was given up on can start nothing more in
the run.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from brain._runtime.budget import Meter
from brain._runtime.frame import CURRENT, Frame, Scope, current_frame, is_built_in
from brain._values.span import HOOKED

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


# Keeping a batch's own code to a few tasks at a time, while many more wait for a model.
#
# A task needs a seat to run. It gives that up while all its threads only wait, and takes one again
# before any of them goes on.
#
# The rule: tasks that wait for a seat never wait for ever. The user's code may have kept a lock
# through its model call, for which the tasks that have the seats are now waiting.


_STUCK = 5.0  # seconds without a free seat, after which a task that may hold a lock goes on anyway
_CALLS_USERS_CODE = ("tool", "once", "choice", "retrieval", "human", *HOOKED)  # kinds of step


class Seats:
    """The seats of one batch. `on_free` is called whenever one is given up.

    Attributes:
        were_stuck: Whether a task has had to go on without one.
        outer_meters: Those of a run that the whole batch is a part of.
    """

    def __init__(self, count: int, on_free: Callable[[], object]) -> None:
        self.free, self.were_stuck = count, False
        self.outer_meters = frame.scope.meters if (frame := current_frame()) else ()
        self._on_free, self._lock = on_free, threading.Lock()
        self._line: deque[threading.Event] = deque()
        self._last_freed, self._patience = time.monotonic(), _STUCK

    def take_if_free(self) -> bool:
        with self._lock:
            self.free -= (is_free := self.free > 0)
        return is_free

    def take(self, in_call: bool, was_stuck: bool) -> bool:
        """Gives whether the task has been stuck, and so is not to wait for a seat again."""
        with self._lock:
            if self.free > 0 or was_stuck:
                self.free -= 1
                return was_stuck
            self._line.append(mine := threading.Event())
        frame, asked = current_frame(), time.monotonic()
        is_awaited = in_call or (frame is not None and _may_hold_lock(frame))
        with off_the_clock():
            while not mine.wait(POLL):
                with self._lock:
                    waited = time.monotonic() - max(asked, self._last_freed)
                    is_stuck = is_awaited and waited > self._patience
                    stop = frame and frame.scope.stopped(in_flight=True)
                    if mine in self._line and (is_stuck or stop):
                        self._line.remove(mine)
                        self.free -= 1
                        if frame and stop:  # it goes on only to record its reply and unwind
                            frame.parent.halt = frame.parent.halt or stop
                        else:
                            self.were_stuck, self._patience = True, 2 * self._patience
                        return not stop
        return False

    def give_up(self) -> None:
        with self._lock:
            self._last_freed = time.monotonic()
            if self._line and self.free == 0:
                return self._line.popleft().set()
            self.free += 1
        self._on_free()
        return None


class Seat:
    """One task's claim to a seat. It takes one at once, if one is free."""

    def __init__(self, seats: Seats) -> None:
        self.seats, self._is_held, self._lock = seats, seats.take_if_free(), threading.Lock()
        self._threads: set[int] = set()  # those that are at work
        self._was_stuck = False

    @contextlib.contextmanager
    def having(self, *, this_thread: bool, in_call: bool = False) -> Iterator[None]:
        """Count this thread as at work, or not, for the length of a block."""
        before = self._count(this_thread, in_call)
        try:
            yield
        finally:
            self._count(before)

    def _count(self, is_at_work: bool, in_call: bool = False) -> bool:
        me = threading.get_ident()
        if (before := me in self._threads) != is_at_work:
            with self._lock:
                self._threads ^= {me}
                if self._threads and not self._is_held:
                    self._was_stuck = self.seats.take(in_call, self._was_stuck)
                elif not self._threads:
                    self.seats.give_up()
                self._is_held = bool(self._threads)
        return before


SEAT: ContextVar[Seat | None] = ContextVar("brain_seat", default=None)
_NO_SEAT = contextlib.nullcontext()


def at_work(*, in_call: bool = False) -> contextlib.AbstractContextManager[None]:
    """In this block, the thread may run the user's code. Others may wait for a call it is in."""
    return seat.having(this_thread=True, in_call=in_call) if (seat := SEAT.get()) else _NO_SEAT


def idle(*, for_other_tasks: bool = False) -> contextlib.AbstractContextManager[None]:
    """In this block, the thread only waits.

    Once tasks have been stuck, code that may hold a lock keeps its seat, but `for_other_tasks`.
    """
    if (seat := SEAT.get()) is None:
        return _NO_SEAT
    frame = current_frame() if seat.seats.were_stuck and not for_other_tasks else None
    return _NO_SEAT if frame and _may_hold_lock(frame) else seat.having(this_thread=False)


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    """A wait that the batch imposes on a task. It uses up none of that task's own `seconds`."""
    if (frame := current_frame()) is None or (seat := SEAT.get()) is None:
        yield
        return
    began = time.perf_counter()
    try:
        with frame.deadlines_paused(but=seat.seats.outer_meters):
            yield
    finally:
        if frame.span.kind == "model":
            frame.span._add_queued(time.perf_counter() - began)


def _may_hold_lock(frame: Frame) -> bool:
    """Whether any of the user's own code is waiting for this step to end."""
    return any(
        above.span.kind in _CALLS_USERS_CODE
        or (above.span.kind == "pattern" and not is_built_in(above.pattern))
        for above in frame.upwards()
    )


# Putting off a pause while other branches still work, so that what is waited for acts on time.
#
# A paused branch goes on only in the run's next attempt, which cannot begin until this one has
# ended. So a branch that waits stays in its thread until every branch beside it waits too.
#
# The rule: it never lingers where a branch that counts as working could be waiting for it, nor
# where that would use up a time limit of its own.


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
