"""When to send a request: the pace that a model's threads share, and the one retry policy."""

from __future__ import annotations

import email.utils
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from brain._runtime.current import CurrentRun
from brain._runtime.events import logger
from brain._runtime.frame import current_frame
from brain.errors import RateLimitError
from brain.models._failures import Failure

T = TypeVar("T")

USUAL_RETRIES, FEW_RETRIES = 10, 2
FIRST_BACKOFF, LONGEST_BACKOFF, LONGEST_WAIT = 0.25, 5.0, 120.0

# True while a list of models has another to try, which is better than a long wait.
HAS_STAND_IN: ContextVar[bool] = ContextVar("brain_has_stand_in", default=False)

_jitter = random.SystemRandom()  # the user's own seeded sequence stays as it was


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's headers ask for."""
    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        try:
            seconds = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        if not math.isnan(seconds):
            return max(0.0, seconds)
    try:
        date = email.utils.parsedate_tz(headers.get("retry-after", ""))
        return date and max(0.0, email.utils.mktime_tz(date) - time.time())
    except (ValueError, OverflowError):
        return None


def _sleep(seconds: float) -> None:
    if (frame := current_frame()) is None:
        time.sleep(seconds)
    else:
        CurrentRun(frame).sleep(seconds)


def _longest_wait() -> float:
    if not HAS_STAND_IN.get():
        return LONGEST_WAIT
    frame = current_frame()
    left = frame.scope.time_left() if frame else None
    return LONGEST_BACKOFF if left is None else min(LONGEST_BACKOFF, left / 2)


class Policy:
    """Paces and retries the requests of one model."""

    def __init__(self, max_retries: int | None, per_minute: float | None) -> None:
        self._max_retries, self._per_minute = max_retries, per_minute
        self._gap = 60 / per_minute if per_minute else 0.0
        self._lock = threading.Lock()
        self._line: deque[object] = deque()
        self._held_until = self._next_turn = 0.0
        self._has_connected = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._max_retries, self._per_minute)

    def run(self, attempt: Callable[[], T]) -> T:
        """The result of the first attempt that succeeds, or the last one's `Failure`."""
        try:
            return self._paced(attempt)
        except Failure as failure:
            failed = [failure]
        import tenacity  # most calls never need it

        def next_attempt() -> T:
            if failed:
                raise failed.pop()
            return self._paced(attempt)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, Failure) and e.retry),
            wait=self._wait,
            stop=self._gives_up,
            before_sleep=_log,
            sleep=_sleep,
            reraise=True,
        )(next_attempt)

    def _paced(self, attempt: Callable[[], T]) -> T:
        if self._gap or self._held_until > time.monotonic():
            self._wait_for_turn()
        result = attempt()
        self._has_connected = True
        return result

    def _wait_for_turn(self) -> None:
        # Calls queue up and reserve no time slots, so a cancelled call wastes none.
        me = object()
        with self._lock:
            self._line.append(me)
        try:
            while True:
                with self._lock:
                    now, ahead = time.monotonic(), self._line.index(me) if self._gap else 0
                    held, wait = self._held_until - now, self._next_turn - now
                    if not ahead and held <= 0 and wait <= 0:
                        self._next_turn = now + self._gap
                        return
                if held > _longest_wait():
                    raise Failure(RateLimitError("The provider has asked for a pause.", 429))
                if held > 0:  # not all at once, when the pause is over
                    _sleep(held + _jitter.uniform(0, min(held, 1) / 4))
                else:
                    _sleep(min(1.0, max(wait, 0) + ahead * self._gap))
        finally:
            with self._lock:
                self._line.remove(me)

    def _wait(self, state: Any) -> float:
        failure: Failure = state.outcome.exception()
        backoff = min(LONGEST_BACKOFF, FIRST_BACKOFF * 2.0 ** min(state.attempt_number - 1, 16))
        wait = _jitter.uniform(backoff / 2, backoff) if failure.wait is None else failure.wait
        if isinstance(failure.error, RateLimitError) and wait <= LONGEST_WAIT:
            with self._lock:
                self._held_until = max(self._held_until, time.monotonic() + wait)
        return wait

    def _gives_up(self, state: Any) -> bool:
        failure: Failure = state.outcome.exception()
        retries = self._max_retries
        if retries is None:
            likely_wrong_url = not (failure.connected or self._has_connected)
            few = likely_wrong_url or failure.timed_out or HAS_STAND_IN.get()
            retries = FEW_RETRIES if few else USUAL_RETRIES
        return bool(state.attempt_number > retries or state.upcoming_sleep > _longest_wait())


def _log(state: Any) -> None:
    error = state.outcome.exception().error  # its words may quote the prompt or the key
    logger().info(
        "retrying a model call",
        error=type(error).__name__,
        status=error.status,
        attempt=state.attempt_number,
        wait=round(state.upcoming_sleep, 2),
    )
