"""Keeping a batch's model calls at their providers' limits, and telling it when to start a task.

`_limit.py` finds each limit, and `_runtime/seats.py` keeps the user's own code to a few tasks.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from brain._runtime.accounts import Amount
from brain._runtime.dispatch import is_built_in
from brain._runtime.frame import Frame, threads_allowed
from brain._runtime.seats import SEAT, Seat, Seats, at_work, idle, off_the_clock
from brain._runtime.threads import POLL
from brain._values.messages import Model
from brain.models._choice import members_of
from brain.models._cost import Forecast
from brain.models._failures import FIRST_BACKOFF, LONGEST_WAIT, USUAL_RETRIES, Failure, longest_wait
from brain.models._limit import USUAL_WIDTH, Limit, Sent

T = TypeVar("T")

_MOST_TASKS = 512  # each has a thread, and a second one if there is a store
_BUSY = (429, 503, 529)


class Throttle:
    """The calls of one batch. `on_room` is called whenever there may be room for another task."""

    def __init__(self, on_room: Callable[[], object]) -> None:
        self._on_room, self._seats = on_room, Seats(USUAL_WIDTH, self._tell_of_room)
        self._most_tasks, self._lock = threads_allowed(2 * _MOST_TASKS) // 2, threading.Lock()
        self._most_calls = _sockets_to_spare()
        self._lines: dict[tuple[str, object], _Line] = {}  # by URL and model
        self._has_limit = False  # until then, calls start as they would with `workers=8`
        self._calls: Counter[object] = Counter()  # those under way, by their task
        self._fan_out = 1  # the most that one task has had at once
        self._waiting = 0  # those that wait for their turn, for a retry or for a budget
        self._is_money_short = False

    def wants_more(self, tasks: int) -> bool:
        """Whether another task should start beside so many, to keep a provider busy."""
        is_wanted = self._has_limit and self._waiting < USUAL_WIDTH + tasks / 8
        has_room = self._seats.free > 0 and tasks < self._most_tasks
        return is_wanted and has_room and not self._is_money_short

    def seated(self, task: Callable[[], T]) -> Callable[[], T]:
        """Give a new task its seat. Call the result in the task's own context."""
        seat = Seat(self._seats)

        def run() -> T:
            SEAT.set(seat)
            with at_work():
                return task()

        return run

    @contextlib.contextmanager
    def calling(
        self, frame: Frame, model: Model, forecast: Forecast | None, is_watched: bool
    ) -> Iterator[None]:
        """Around a model call. The task gives up its seat if all that it does is wait for a server.

        A tool keeps it, since what must not run many times at once is most often a tool.
        """
        keeps_seat = frame.in_effect or (is_watched and self._seats.were_stuck)
        with self._lock:
            self._calls[frame.run] += 1
            self._fan_out = max(self._fan_out, self._calls[frame.run])
            self._waiting += 1
            calls = self._calls.total() if forecast else 0
        try:
            if forecast is not None:
                self._is_money_short = _could_overspend(frame, forecast, calls + USUAL_WIDTH)
            with idle() if _is_hosted(model) and not keeps_seat else contextlib.nullcontext():
                yield
        finally:
            with self._lock:
                self._calls[frame.run] -= 1
                if not self._calls[frame.run]:
                    del self._calls[frame.run]
            self._count(waiting=-1)

    def send(
        self, frame: Frame, model: tuple[str, object], timeout: float, attempt: Callable[[], T]
    ) -> T:
        """Make an attempt once it is its turn. `model` is a URL, and a model's name there.

        A 429 that came because the batch had raised its concurrency is retried here. It uses none
        of the call's retries or its task's time, and does not make it fail over.
        """
        with self._lock:
            line = self._lines.get(model) or self._lines.setdefault(model, _Line())
            # Each server keeps its connections open, also when it is not being called.
            most = self._most_calls // len({url for url, _ in self._lines})
        own = (meter.budget.seconds for meter in frame.scope.meters if not meter.is_total)
        patience = min([timeout, *filter(None, own)]) / 4
        for tries_left in reversed(range(USUAL_RETRIES)):
            sent = line.enter(frame, self._has_limit, USUAL_WIDTH * self._fan_out, most)
            is_our_fault = tries_left and self._has_limit and sent.in_flight > line.limit.usual
            try:
                return self._attempt(line, sent, patience, attempt)
            except Failure as failure:
                pause = _pause_for(failure)
                if not is_our_fault or pause is None or pause > LONGEST_WAIT or failure.timed_out:
                    raise
            with off_the_clock():
                frame.sleep(pause)
        raise AssertionError("The last try raises.")

    def _attempt(self, line: _Line, sent: Sent, patience: float, attempt: Callable[[], T]) -> T:
        error = None
        try:
            self._count(waiting=-1)
            return attempt()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._count(waiting=+1)
            line.leave(sent, error, patience)
            self._has_limit |= line.limit.is_unusual

    def _count(self, waiting: int) -> None:
        with self._lock:
            self._waiting += waiting
        if waiting < 0:
            self._tell_of_room()

    def _tell_of_room(self) -> None:
        if self._has_limit:
            self._on_room()


class _Line:
    """The calls to one model. They start in the order that they came, as its limit allows."""

    def __init__(self) -> None:
        self.limit, self._lock = Limit(), threading.Lock()
        self._waiting: deque[threading.Event] = deque()

    def enter(self, frame: Frame, must_wait: bool, usual: int, most: int) -> Sent:
        with self._lock:
            self.limit.bound(usual, most)
            now = time.monotonic()
            if not (must_wait and (self._waiting or self.limit.wait(now) > 0)):
                return self.limit.start(now)
            self._waiting.append(mine := threading.Event())
        try:
            with off_the_clock():
                while True:
                    frame.check(in_flight=True)
                    with self._lock:
                        mine.clear()
                        now, is_next = time.monotonic(), self._waiting[0] is mine
                        if (wait := self.limit.wait(now) if is_next else POLL) <= 0:
                            return self.limit.start(now)
                    mine.wait(min(wait, POLL))
        finally:
            with self._lock:
                self._waiting.remove(mine)
                self._wake_first()

    def leave(self, sent: Sent, error: BaseException | None, patience: float) -> None:
        with self._lock:
            if error is None:
                self.limit.answer(sent, time.monotonic(), patience)
            elif isinstance(error, Failure) and (pause := _pause_for(error)) is not None:
                error.is_throttled = True
                self.limit.refuse(sent, time.monotonic(), min(pause, longest_wait()))
            else:
                self.limit.fail()
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].set()


def _pause_for(error: BaseException) -> float | None:
    """The seconds to wait, if this error says that the provider has too much to do."""
    if (
        isinstance(error, Failure)
        and error.retry
        and (error.timed_out or error.error.status in _BUSY)
    ):
        return FIRST_BACKOFF if error.wait is None else error.wait
    return None


def _could_overspend(frame: Frame, forecast: Forecast, calls: int) -> bool:
    """Whether so many long replies would use up a budget that the tasks share.

    A budget's own estimate would be too low: it is from finished calls, and short ones end first.
    """
    shared = [m for m in frame.scope.meters if m.account and (m.is_total or m.budget.key)]
    if not shared:
        return False
    worst = Amount(*(calls * part for part in Amount.of(forecast.at_worst())))
    return any(meter.reached_with(worst) for meter in shared)


def _sockets_to_spare() -> int:
    if sys.platform == "win32":
        return _MOST_TASKS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(_MOST_TASKS, files // 4) if files > 0 else _MOST_TASKS


def _is_hosted(model: Model) -> bool:
    """Whether a call only waits for a server, and runs neither the user's code nor the engine."""
    return all(is_built_in(each) and hasattr(each, "_endpoint") for each in members_of(model))
