"""Finding how many calls at once a provider takes, from how it answers.

A limit on requests or on tokens is a limit on calls at once too, if their starts are evenly spaced.
So there is one number to find, the width. It grows fourfold with each round of replies, until a
429 comes or all replies get slower. "429" here stands for any sign of too much: see `_throttle.py`.
The width is then cut, and grows again, slowly at first.

This module only does the sums. It reads no clock, and waits for nothing.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from typing import NamedTuple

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
