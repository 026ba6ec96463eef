"""Keeping a batch's model calls at their providers' limits, and telling it when to start a task.

A `Limit` finds each one, and the runtime's `Seats` keep the user's own code to a few tasks.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from brain._runtime.budget import Amount
from brain._runtime.frame import Frame, is_built_in, threads_allowed
from brain._runtime.threads import POLL, SEAT, Seat, Seats, at_work, idle, off_the_clock
from brain._values.messages import Model
from brain.models._choice import members_of
from brain.models._cost import Forecast
from brain.models._failures import FIRST_BACKOFF, LONGEST_WAIT, USUAL_RETRIES, Failure, longest_wait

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
            try:
                return self._attempt(line, sent, patience, attempt)
            except Failure as failure:
                pause = _pause_for(failure)
                is_our_fault = tries_left and line.limit.was_widened_during(sent)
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


# Finding how many calls at once a provider takes, from how it answers.
#
# A limit on requests or on tokens is a limit on calls at once too, if their starts are evenly
# spaced. So there is one number to find, the width. It grows fourfold with each round of replies,
# until a 429 comes or all replies get slower. "429" here stands for any sign of too much: see
# `_throttle.py`. The width is then cut, and grows again, slowly at first.
#
# This module only does the sums. It reads no clock, and waits for nothing.


USUAL_WIDTH = 8
_SAMPLE = 16  # replies by which their speed is judged
_INSTANT = 0.025  # seconds. Calls that are quicker than this are limited by our own CPU
_IN_A_ROW = 6  # 429s after which all calls wait
_HALF_LIFE, _LONGEST_HOLD = 30.0, 4.0  # seconds
_CALM_CALLS, _CALM_SECONDS = 30, 2.0  # both pass before a width that was cut has grown by 7%


class Sent(NamedTuple):
    """One request: when it was sent, its number, and how many were in flight with it."""

    at: float
    number: int
    in_flight: int


class Limit:
    """What is known of one model's limit. All times are seconds on one clock.

    Attributes:
        width: The most calls in flight. Below 1, it only spaces them.
        usual: How many there would be with `workers=8`.
        most: How many there may ever be.
    """

    def __init__(self) -> None:
        self.width: float = USUAL_WIDTH
        self.usual = self.most = USUAL_WIDTH
        self._in_flight = self._peak = 0
        self._sent = self._answered = 0
        self._last_extra = 0  # the number of the last request that `workers=8` would have held back
        self._first_start = self._next_start = 0.0
        self._latency = self._usual_latency = 0.0  # lately, and just after the width was cut
        self._recent: deque[float] = deque(maxlen=_SAMPLE)
        self._refused: list[Sent] = []  # the last that got a 429
        self._sure_rate = self._best_rate = 0.0  # requests a second that the provider has taken
        self._pause = self._shut_at = 0.0
        self._cut_to = self._cut_at = 0.0
        self._sent_before_cut = self._most_taken = 0
        # Whether the provider limits a rate. If so, a few slow replies need not hold up new calls.
        self._is_a_rate = False

    @property
    def is_unusual(self) -> bool:
        """Whether the width has grown, or a 429 has come."""
        return self.width > self.usual or bool(self._refused)

    def was_widened_during(self, sent: Sent) -> bool:
        """Whether more calls than usual were in flight beside it. Later ones may overtake it."""
        return self._last_extra >= sent.number

    def bound(self, usual: int, most: int) -> None:
        """Set `usual` and `most`, and move the width to suit them."""
        if usual > self.usual and not self._refused:
            self.width = max(self.width, usual)
        self.usual, self.most = usual, max(usual, most)
        self.width = min(self.width, self.most)

    def wait(self, now: float) -> float:
        """The seconds until another call may start. Infinity if one must end first."""
        is_full = self._in_flight >= self.width * (1.25 if self._is_a_rate else 1)
        return math.inf if is_full else self._next_start - now

    def start(self, now: float) -> Sent:
        self._first_start = self._first_start if self._sent else now
        self._in_flight, self._sent = self._in_flight + 1, self._sent + 1
        self._peak = max(self._peak, self._in_flight)
        if self._in_flight > self.usual and self.is_unusual:
            self._last_extra = self._sent
        gap = (self._latency if self._refused else self._usual_latency) / self.width
        gap *= self.is_unusual
        # A call that starts a little late does not delay the next.
        self._next_start = min(max(self._next_start, now - max(gap, 0.02)), now) + gap
        return Sent(now, self._sent, self._in_flight)

    def fail(self) -> None:
        """A call ended with an error that says nothing of the limit."""
        self._in_flight -= 1

    def answer(self, sent: Sent, now: float, patience: float) -> None:
        """A call was answered. None should be made to take longer than `patience`."""
        self._most_taken = max(self._most_taken, sent.in_flight)
        seconds, known = now - sent.at, len(self._recent)
        self._in_flight, self._answered = self._in_flight - 1, self._answered + 1
        self._latency += (seconds - self._latency) / min(self._answered, 2 * _SAMPLE)
        if sent.number > self._sent_before_cut or self._refused:
            self._recent.append(seconds)
        if len(self._recent) < USUAL_WIDTH:
            return
        if known < _SAMPLE:
            self._usual_latency = statistics.fmean(self._recent)
        # Replies differ in length, but in a queue even the shortest is slow.
        if min(self._recent) > 1.5 * self._usual_latency and self.width > self.usual:
            served_at_once = sent.in_flight * self._usual_latency / seconds
            self._cut(now, max(self.usual, min(served_at_once, self.width)))
            self._recent.clear()
        elif self._latency > _INSTANT or self._refused:
            wider = 7 * self._peak if known < USUAL_WIDTH else self.width + 3
            # Were all calls in flight in one queue, the last would still be answered in time.
            in_time = patience * self._answered / (now - self._first_start)
            ceilings = in_time, 8 * self._peak, self.most, self._regrown(now)
            self.width = max(self.width, min(wider, *ceilings))

    def _regrown(self, now: float) -> float:
        """How far the width may have grown since it was cut."""
        calls, seconds = self._sent - self._sent_before_cut, now - self._cut_at
        calm = min(
            calls / _CALM_CALLS, seconds / max(_CALM_SECONDS, self._latency, 2 * self._pause)
        )
        return self._cut_to * (1 + 0.05 * (calm + calm**3 / 2)) if self._cut_to else math.inf

    def refuse(self, sent: Sent, now: float, pause: float) -> None:
        """A call got a 429. If those before it did too, all wait for the `pause` that it asks."""
        self._in_flight -= 1
        self._is_a_rate = sent.in_flight < 0.97 * self._most_taken - 1
        was_shut = self._is_shut()
        self._refused = sorted([*self._refused, sent])[-_SAMPLE:]
        self._learn_rate(now, max(pause, 1))
        self._pause, is_shut = pause, self._is_shut()
        # The longer a refused call has to wait, the more a further 429 is worth avoiding.
        gentlest = 0.9 * self.width if pause <= _CALM_SECONDS else 0.25 * self.width
        narrower = 0.96 * min(self.width, max(self._in_flight, gentlest))
        sure = 0.9 * self._sure_rate * self._latency
        least = 0.5 / max(pause, 1) * self._latency or 1
        if is_shut:
            self._shut_at = self._shut_at if was_shut else now
            pause = max(pause, min((now - self._shut_at) / 2, _LONGEST_HOLD))
            self._next_start = max(self._next_start, now + pause)
            if self._answered and self.width <= USUAL_WIDTH:  # quick calls may be far too many
                narrower = self.width / 3
        elif len(self._refused) < _SAMPLE:  # too few to tell a limit from chance
            least = max(least, self.usual)
        if sent.number > self._sent_before_cut and not (was_shut and is_shut):
            self._cut(now, max(sure, min(self.width, max(narrower, least))))

    def _learn_rate(self, now: float, window: float) -> None:
        """Note the rate of requests that the provider took between 429s, as a floor for the width.

        So 429s that come at any rate cannot cut the width to nothing. If over a sixth of requests
        are refused, the limit may have fallen, and the floor decays. Once it has halved without
        helping, it goes back to the best rate. If most are refused, the best rate decays too.
        """
        first, last, refused = self._refused[0], self._refused[-1], len(self._refused)
        taken = last.number - first.number + 1 - refused
        rate = taken / (last.at - first.at + window)
        fading = 0.5 ** ((now - self._cut_at) / _HALF_LIFE)
        self._best_rate = max(rate, self._best_rate * (fading if taken < refused else 1))
        faded = self._sure_rate * (fading if taken < 5 * refused else 1)
        self._sure_rate = max(rate, faded if faded > self._best_rate / 2 else self._best_rate)

    def _is_shut(self) -> bool:
        """Whether the last few requests were all refused."""
        last = self._refused[-_IN_A_ROW:]
        return len(last) == _IN_A_ROW and last[-1].number - last[0].number < _IN_A_ROW

    def _cut(self, now: float, width: float) -> None:
        self.width, self._cut_at, self._sent_before_cut, self._peak = width, now, self._sent, 0
        # The first calls all start at once, so a 429 for one of them says little of the limit.
        self._cut_to = width if self._answered else 0
