"""Which of several patterns is best, and how to say so.

`Standings` works out the costs, the differences and the winner. The functions below it put those
into words and table cells, which the terminal, the HTML page and the plot all share.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import attrs
from rich.cells import cell_len

from brain._values.plain import clip, count, visible
from brain._values.usage import NOTHING
from brain.evals._score.report import Interval, Report, difference_interval


class Difference(NamedTuple):
    """One pattern's score less another's, case by case: its mean, and the 95% interval."""

    mean: float
    interval: Interval


@attrs.frozen(repr=False, eq=False, slots=False)
class Standings:
    """The figures of a `Comparison`. It is a base class, so that the views need not import that."""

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
        """The patterns of which at least one run has a score. Only these can be best.

        With few cases nothing is significantly worse, not even a pattern that never answers.
        """
        return [
            name for name, each in self.reports.items() if len(each.failures) < len(each.results)
        ]

    @functools.cached_property
    def _best_word(self) -> str:
        """What to call `best`: only "cheapest", if no difference in score is significant."""
        return "best" if self.conclusive or len(self.reports) == 1 else "cheapest"

    @functools.cached_property
    def _top(self) -> str:
        """The pattern with the highest score, and of equals the cheapest."""
        points = self._points()
        return max(self._scored, key=lambda name: (points[name][1], -points[name][0]))

    def _points(self) -> dict[str, tuple[float, float]]:
        """Each one's cost and score, rounded so that floating-point noise breaks no tie."""
        return {n: (round(self.costs[n], 12), round(r.mean, 12)) for n, r in self.reports.items()}

    def _difference(self, name: str, other: str) -> Difference:
        if name == other:
            return Difference(0.0, (0.0, 0.0))
        own, base = self.reports[name], self.reports[other]
        interval = difference_interval(own.case_scores, base.case_scores)
        return Difference(own.mean - base.mean, interval)


def cost_text(cost: float, unit: str) -> str:
    """A cost in `unit`, with at least two significant digits."""
    if unit == "tokens":
        return f"{cost:,.0f}" if cost >= 10 else f"{cost:.2g}"
    places = max(2, 1 - math.floor(math.log10(cost))) if cost else 0
    return f"${cost:,.{places}f}"


def cost_name(table: Standings) -> str:
    return "tokens" if table.cost_unit == "tokens" else "cost"


def table_heading(table: Standings) -> list[str]:
    costs = f"{cost_name(table)}/run"
    first, *others = map(label, next(iter(table.reports.values())).by_scorer or ["score"])
    return ["pattern", first, "95%", "vs first", "95%", costs, "seconds", "failed", *others]


def table_rows(table: Standings) -> dict[str, list[str]]:
    """Each pattern's cells, in the order of `table_heading`, without its name."""
    found = {}
    for at, (name, report) in enumerate(table.reports.items()):
        gap, (low, high) = table.differences[name]
        found[name] = [
            f"{report.mean:.2f}",
            "{:.2f} to {:.2f}".format(*report.interval),
            f"{gap:+z.2f}" if at else "",
            f"{low:+z.2f} to {high:+z.2f}" if at else "",
            cost_text(table.costs[name], table.cost_unit),
            f"{report.median_seconds:.1f}",
            f"{len(report.failures):,}",
            *(f"{other.mean:.2f}" for other in report._other_scorers().values()),
        ]
    return found


def size_text(table: Standings) -> str:
    """Such as "40 cases, 3 runs each"."""
    report = next(iter(table.reports.values()))
    repeats = f", {report.repeats} runs each" if report.repeats > 1 else ""
    return count(len(report.cases), "case") + repeats


def row_tag(table: Standings, name: str) -> str:
    """The word beside a pattern in the table: that for `best`, "frontier" or nothing."""
    return table._best_word if name == table.best else "frontier" * (name in table.frontier)


def headline(table: Standings) -> str:
    if table.best is None:
        return "No winner."
    if table._best_word != "cheapest":
        return f"Best on {size_text(table)}: {label(table.best)}."
    return "The cases cannot tell these apart."


def headline_reason(table: Standings) -> str:
    """What the headline rests on."""
    if table.best is None:
        return "No run has a score."
    if table._best_word == "cheapest":
        answering = " with a score" * (len(table._scored) < len(table.reports))
        return (
            f"No difference is significant on {size_text(table)}. "
            f"None{answering} is cheaper than {label(table.best)}."
        )
    if table.best != table._top:
        top = label(table._top)
        return f"It is the cheapest that is not significantly worse than {top}, the top scorer."
    if table.costs[table.best] > min(table.costs.values()):
        return "It has the top score, and every cheaper one is significantly worse."
    return "It has the top score, and none is cheaper."


def caveats(table: Standings) -> list[str]:
    """What a reader must know before trusting the figures."""
    reports = table.reports.items()
    found = [f"{label(name)}: {text}" for name, report in reports for text in report._problems()]
    if (saved := sum((report.saved for _, report in reports), NOTHING)).model_calls:
        found.append(f"From a cache, so counted in the costs but not in the seconds: {saved}.")
    judged = sum((report.judge_usage for report in table.reports.values()), NOTHING)
    return found + [f"The judge, not counted above: {judged}."] * bool(judged.model_calls)


def label(text: str, limit: int = 60) -> str:
    """A name, shortened and with its control characters made visible."""
    return visible(clip(text, limit))


def table_text(table: Standings) -> str:
    """The table for a terminal, with its columns aligned."""
    lines = [[*table_heading(table), ""]]
    for name, cells in table_rows(table).items():
        lines.append([label(name), *cells, row_tag(table, name)])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = []
    for line in lines:
        gaps = [" " * (room - cell_len(cell)) for cell, room in zip(line, widths, strict=True)]
        middle = [gap + cell for gap, cell in zip(gaps[1:-1], line[1:-1], strict=True)]
        text.append("  ".join([line[0] + gaps[0], *middle, line[-1]]).rstrip())
    return "\n".join(text)
