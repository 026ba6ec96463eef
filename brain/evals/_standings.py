"""The figures of a comparison: costs, differences, and which pattern is best."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import attrs

from brain.evals._intervals import Interval, difference_interval
from brain.evals._report import Report


class Difference(NamedTuple):
    """One pattern's score less another's, case by case: its mean, and the 95% interval."""

    mean: float
    interval: Interval


@attrs.frozen(repr=False, eq=False, slots=False)
class Standings:
    reports: dict[str, Report]

    @functools.cached_property
    def cost_unit(self) -> str:
        """`"usd"`; or `"tokens"` if any price is unknown, or if all are free."""
        prices = [(report.usage + report.saved).usd for report in self.reports.values()]
        return "usd" if None not in prices and any(prices) else "tokens"

    @functools.cached_property
    def costs(self) -> dict[str, float]:
        """The mean cost of a run of each, in `cost_unit`. A cached reply counts at its price."""
        return {
            name: getattr(report.usage + report.saved, self.cost_unit) / len(report.results)
            for name, report in self.reports.items()
        }

    @functools.cached_property
    def differences(self) -> dict[str, Difference]:
        """Each one's paired difference from the first."""
        first = next(iter(self.reports))
        return {name: self._difference(name, first) for name in self.reports}

    @functools.cached_property
    def frontier(self) -> list[str]:
        """The names that nothing beats on both score and cost, cheapest first."""
        points = self._points() if self._scored else {}
        unbeaten = [
            name
            for name, own in points.items()
            if not any(p != own and p[0] <= own[0] and p[1] >= own[1] for p in points.values())
        ]
        return sorted(unbeaten, key=lambda name: points[name])

    @functools.cached_property
    def best(self) -> str | None:
        """The cheapest that is not significantly worse than the top scorer.

        It is None if no run has a score, because all of them failed, or the scorer did.
        """
        if not self._scored:
            return None
        points = self._points()
        close = [
            name for name in self._scored if self._difference(name, self._top).interval[1] >= 0
        ]
        return min(close, key=lambda name: (points[name][0], -points[name][1]))

    @functools.cached_property
    def conclusive(self) -> bool:
        """Whether any two differ significantly in score. If not, cost alone has chosen `best`."""
        gaps = (self._difference(*pair) for pair in itertools.combinations(self.reports, 2))
        return any(not low <= 0 <= high for _, (low, high) in gaps)

    @functools.cached_property
    def _scored(self) -> list[str]:
        """With few cases nothing is significantly worse, not even a pattern that never answers."""
        return [
            name for name, each in self.reports.items() if len(each.failures) < len(each.results)
        ]

    @functools.cached_property
    def _top(self) -> str:
        points = self._points()
        return max(self._scored, key=lambda name: (points[name][1], -points[name][0]))

    def _points(self) -> dict[str, tuple[float, float]]:
        """Cost and score, rounded so that the order of a sum decides nothing."""
        return {n: (round(self.costs[n], 12), round(r.mean, 12)) for n, r in self.reports.items()}

    def _difference(self, name: str, other: str) -> Difference:
        if name == other:
            return Difference(0.0, (0.0, 0.0))
        own, base = self.reports[name], self.reports[other]
        interval = difference_interval(own.case_scores, base.case_scores)
        return Difference(own.mean - base.mean, interval)
