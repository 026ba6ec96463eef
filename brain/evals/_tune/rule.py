"""Which candidate the evidence supports, and which are worth more of it."""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs

from brain.evals._tune.candidates import Ballot, Candidate

# Standard errors. The best of many candidates looks better than it is, so a gain needs more, and
# so does a plain vote: there are hundreds of them, and none has the user's pattern behind it.
_SURE, _VERY_SURE = 1.64, 2.33
_CHEAPER = 0.95  # a smaller saving is not worth any risk


class Standing(NamedTuple):
    """A candidate against the user's pattern, on the same cases."""

    candidate: Candidate
    gain: float  # the mean difference in score
    variance: float  # of that difference, from case to case
    span: float  # from the lowest score to the highest
    cases: int
    cost: float  # as a multiple

    def error(self, cases: float | None = None) -> float:
        """With half a win and half a loss added, since a sample may have missed the rare ones."""
        cases = cases or self.cases
        return math.sqrt((self.variance + self.span**2 / cases) / cases)

    @property
    def is_better(self) -> bool:
        return self.gain > _VERY_SURE * self.error()


@attrs.frozen
class Rule:
    tolerance: float
    max_cost: float | None
    is_free: bool = False  # no call costs money, so a better candidate may use more tokens

    @property
    def limit(self) -> float:
        """The most that a pick may cost."""
        return self.max_cost or (math.inf if self.is_free else 1.0)

    def pick(self, standings: list[Standing]) -> Standing | None:
        """None stands for the user's own pattern."""
        within = [each for each in standings if each.cost <= self.limit + 1e-9]
        better = [each for each in within if each.is_better]
        if self.max_cost and (choice := within if self.max_cost < 1 else better):
            return max(choice, key=lambda each: (each.gain - each.error(), -each.cost))
        if better:  # the cheapest of those that cannot be told from the top one
            top = max(better, key=lambda each: each.gain)
            fit = [each for each in better if each.gain >= top.gain - _SURE * top.error()]
        else:
            fit = [each for each in within if self._is_as_good(each)]
        return min(fit, key=lambda each: (each.cost, -each.gain), default=None)

    def cases_needed(self, standings: list[Standing]) -> int | None:
        """The fewest that would settle for some candidate, if it went on as it has so far."""
        within = [each for each in standings if each.cost <= self.limit + 1e-9]
        # A cheaper one is taken to be no more than equal, since a lead may be luck.
        hopes = [each._replace(gain=min(each.gain, 0)) for each in within if each.cost < _CHEAPER]
        cases = float(max((each.cases for each in within), default=1))
        while (cases := cases * 1.1) < 1e6:
            if any(self._is_as_good(each, cases) for each in hopes) or any(
                each.gain > _VERY_SURE * each.error(cases) for each in within
            ):
                return math.ceil(cases)
        return None

    def by_promise(self, standings: list[Standing]) -> list[Standing]:
        """Those that may yet be picked: the front of cost and promise, then the next front."""
        floor = -self.tolerance
        if self.max_cost:
            within = [each.gain - each.error() for each in standings if each.cost <= self.limit]
            floor = max(within, default=-math.inf)
        hopeful = [each for each in standings if each.gain + _VERY_SURE * each.error() >= floor]
        bests: list[float] = []  # the most promise so far in each front
        ranked = []
        for each in sorted(hopeful, key=lambda each: (each.cost, -self._promise(each))):
            promise = self._promise(each)
            front = next((n for n, best in enumerate(bests) if promise > best), len(bests))
            bests[front : front + 1] = [promise]
            ranked.append(((front, -promise), each))
        return [each for _, each in sorted(ranked, key=lambda pair: pair[0])]

    def _promise(self, each: Standing) -> float:
        return each.gain if self.max_cost else (each.gain + self.tolerance) / each.error()

    def _is_as_good(self, each: Standing, cases: float | None = None) -> bool:
        errors = _VERY_SURE if isinstance(each.candidate, Ballot) else _SURE
        return each.cost < _CHEAPER and each.gain - errors * each.error(cases) >= -self.tolerance
