"""What the cases prove about a candidate, and in which order the candidates are tested.

Each candidate has a floor: the least that it may gain over the user's pattern. The search cases fix
an order, and the held-out cases then test each candidate against its floor, until one fails. Those
that passed are known to reach their floors, and the last one tested its own lower bound.

To say anything false, the test must overrate the first candidate that is truly below its floor, or
the last one if none is. That is one test at 5%, however many candidates there are. Nothing else in
this package bears on that: the search and the order only decide how much is saved.
"""

from __future__ import annotations

import bisect
import cmath
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import attrs

from brain.evals._tune.candidates import Candidate

_RISK = 0.05  # that a lower bound is too high
_CHEAPER = 0.95  # a smaller saving is not worth any loss of score
# Each step of the order is the safest candidate with this share of the most that looks possible.
_STEPS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 1)
_SPACING = 0.15  # of the points at which `is_mean_above` integrates, on a log scale
_POINTS = [math.exp(_SPACING * n) for n in range(-90, 70)]


def is_mean_above(floor: float, counts: Mapping[float, float], worst: float = -1) -> bool:
    """Gaffke's test at 5%, for values from `worst` up. `counts` says how often each was seen.

    It adds one worst value, since a sample may have missed those. Then it gives each value a random
    exponential weight, and asks whether the weighted mean is above `floor` 95% of the time. That
    holds its level for any distribution and any number of values. For two distinct values it is the
    exact binomial test.
    """
    if floor <= worst:
        return True
    terms = [(value - floor, n) for value, n in [*counts.items(), (worst, 1)]]
    spread = math.sqrt(sum(n * term**2 for term, n in terms))
    margin = sum(n * term for term, n in terms) / spread
    if not 0 < margin < 5:  # too clear to need the integral, by Cantelli's inequality
        return margin > 0
    # Gil-Pelaez's formula gives the chance from the weighted sum's characteristic function.
    logs = (sum(n * cmath.log(1 - 1j * at * term / spread) for term, n in terms) for at in _POINTS)
    return 0.5 - sum(cmath.exp(-log).imag for log in logs) * _SPACING / math.pi <= _RISK


class Standing(NamedTuple):
    """How a candidate compares with the user's pattern, on the same cases.

    Without a scorer, a case scores 1 if the answer agrees with that of the user's pattern.

    Attributes:
        gaps: How often each difference in score occurred.
        span: From the lowest score to the highest.
        cost: As a multiple of the cost of the user's pattern.
        own_share: The share of the cases that it does not hand on to the user's pattern.
        stage: Once it is tested, `"passed"`, `"failed"` or `"too costly"`.
        at_least: What the test has proved it to gain.
    """

    candidate: Candidate
    gaps: Counter[float]
    span: float
    cost: float
    own_share: float
    stage: str = "searched"
    at_least: float = math.nan

    @property
    def gain(self) -> float:
        return sum(gap * n for gap, n in self.gaps.items()) / self.gaps.total()

    def margin(self, floor: float) -> float:
        """By how many standard errors it seems to be above `floor`.

        Half a loss is added, since few cases miss the rare ones. It weighs less for a cascade that
        often hands on, so that of those with no loss so far the most careful comes first.
        """
        cases, loss = self.gaps.total(), self.own_share / 2
        squares = sum(gap**2 * n for gap, n in self.gaps.items()) + loss * self.span**2
        total = self.gain * cases - loss * self.span
        return (total - floor * cases) / math.sqrt(max(1e-9, squares - total**2 / (cases + 1)))

    def proves(self, floor: float, times: float = 1) -> bool:
        """Whether its cases prove a gain above `floor`, or would if there were `times` as many."""
        return is_mean_above(floor, {gap: n * times for gap, n in self.gaps.items()}, -self.span)

    def lower_bound(self) -> float:
        """The most that its cases prove it to gain, to a thousandth of the span."""
        floors = [round(self.span * n / 1000, 9) for n in range(-1000, 1001)]
        return floors[bisect.bisect(floors, False, key=lambda floor: not self.proves(floor)) - 1]


def by_gain(each: Standing) -> tuple[float, float]:
    return -each.gain, each.cost


@attrs.frozen
class Rule:
    """What the user wants of a pick."""

    tolerance: float  # the score that a cheaper one may lose. Infinite if only `max_cost` counts
    max_cost: float | None
    is_free: bool = False  # no call costs money, so a better candidate may use more tokens

    @property
    def limit(self) -> float:
        """The most that a pick may cost, as a multiple of the cost of the user's pattern."""
        return self.max_cost or (math.inf if self.is_free else 1.0)

    def may_afford(self, each: Standing) -> bool:
        """Whether its cost may be within the limit, allowing for chance on few cases."""
        return each.cost <= self.limit * (1 + 2 / math.sqrt(each.gaps.total()))

    def too_costly(self, standings: Iterable[Standing]) -> list[Standing]:
        """The best of those that look clearly better than yours but cost too much, if any does."""
        found = (each for each in standings if each.cost > self.limit and each.margin(0) > 2)
        return sorted(found, key=by_gain)[:1]

    def floor(self, each: Standing) -> float:
        """The least that it must gain."""
        return -self.tolerance if each.cost < _CHEAPER or self.limit < 1 else 0

    def worth(self, each: Standing) -> float:
        """Its saving plus twice its gain. Under `max_cost`, a clear gain outweighs any saving."""
        weight = 100 if self.max_cost and each.margin(0) > 2 else 2
        saving = 1 - each.cost if each.cost < _CHEAPER else 0
        return saving + max(0, each.gain) / each.span * weight

    def is_hopeless(self, each: Standing) -> bool:
        return each.gain < self.floor(each) and each.margin(self.floor(each)) < -3

    def order(self, standings: list[Standing], held_out: int) -> list[Standing]:
        """The candidates to test on so many cases, from the safest to the one worth most."""
        within = [each for each in standings if each.cost <= self.limit]
        if self.tolerance == math.inf:
            return sorted(within, key=by_gain)[:1]
        # The safest first. Of two that look equally safe, the costlier is taken to be the safer.
        safest = [each for each in within if self.worth(each)]
        safest.sort(key=lambda each: (-each.margin(self.floor(each)), -each.cost))
        best = max((s for s in safest if s.gain >= self.floor(s)), key=self.worth, default=None)
        if best is None:
            return safest[:1]
        steps = [next(s for s in safest if self.worth(s) >= n * self.worth(best)) for n in _STEPS]
        # With too few cases even a flawless one fails, and then the best is the one to tell of.
        can_prove_equal = is_mean_above(-self.tolerance, {0: held_out}, -best.span)
        found = {each.candidate: each for each in steps if can_prove_equal or each.gain > 0}
        return [*found.values()] or [best]
