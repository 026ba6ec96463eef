"""Which of several patterns is best, and how to say so.

`Standings` works out the costs, the differences and the winner. The functions below it put those
into words and table cells, which the terminal, the HTML page and the plot all share.

Where a scorer failed, patterns are compared only on cases for which each has a score, since the
cases that one of them lacks may be the hard ones.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import attrs
from rich.cells import cell_len

from brain._values.plain import clip, count, visible
from brain._values.usage import NOTHING
from brain.evals._score.report import Interval, Report, difference_interval, mean_of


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
        """Each one's paired difference from the first, on the cases where both have a score."""
        first = next(iter(self.reports))
        return {n: self._difference(n, first, self._cases_scored([n, first])) for n in self.reports}

    @functools.cached_property
    def frontier(self) -> list[str]:
        """The names that nothing beats on both score and cost, cheapest first.

        A pattern whose runs all failed is never among them.
        """
        points = self._points()
        unbeaten = [
            name
            for name, own in points.items()
            if not any(p != own and p[0] <= own[0] and p[1] >= own[1] for p in points.values())
        ]
        return sorted(unbeaten, key=lambda name: points[name])

    @functools.cached_property
    def best(self) -> str | None:
        """The cheapest that is not significantly worse than the top scorer.

        That is, their paired interval includes 0. It is None if all runs failed, if any pattern is
        unscored, or if it would be significantly worse than another were every unscored answer
        wrong.
        """
        name = self._leader
        return None if name is None or self._loses_if_unscored_are_wrong(name) else name

    @functools.cached_property
    def _leader(self) -> str | None:
        """The pattern that is best on the cases which all have a score for."""
        if self._unscored or not (points := self._points()):
            return None
        close = [n for n in points if self._difference(n, self._top, self._shared).interval[1] >= 0]
        return min(close, key=lambda name: (points[name][0], -points[name][1]))

    def _loses_if_unscored_are_wrong(self, name: str) -> bool:
        """Whether it is significantly worse than another, if all unscored runs count as wrong.

        A scorer may fail on just the bad answers, as `int(answer)` does. An outage that hits all
        patterns alike makes none of them worse.
        """
        if not self.reports[name]._unscored:
            return False
        worst = min(0, *(s for r in self.reports.values() for s in r.scores if not math.isnan(s)))
        filled = {
            other: attrs.evolve(r, scores=[worst if math.isnan(s) else s for s in r.scores])
            for other, r in self.reports.items()
        }
        own = filled.pop(name).case_scores
        return any(difference_interval(own, r.case_scores)[1] < 0 for r in filled.values())

    @functools.cached_property
    def conclusive(self) -> bool:
        """Whether any two differ significantly in score. If not, cost alone has chosen `best`."""
        pairs = itertools.combinations(self._scored, 2)
        gaps = (self._difference(*pair, self._shared) for pair in pairs)
        return any(low > 0 or high < 0 for _, (low, high) in gaps)

    @functools.cached_property
    def _unscored(self) -> list[str]:
        """The patterns that cannot be compared, because the scorer failed on their answers."""
        return [name for name, report in self.reports.items() if report._lacks_scores]

    @functools.cached_property
    def _scored(self) -> list[str]:
        return [name for name in self.reports if name not in self._unscored]

    @functools.cached_property
    def _shared(self) -> list[int]:
        """The places of the cases that `best`, `frontier` and `conclusive` rest on."""
        return self._cases_scored(self._scored)

    def _cases_scored(self, names: list[str]) -> list[int]:
        """The places of the cases for which each of these patterns has a score."""
        by_case = zip(*(self.reports[name].case_scores for name in names), strict=True)
        return [at for at, scores in enumerate(by_case) if not any(map(math.isnan, scores))]

    @functools.cached_property
    def _best_word(self) -> str:
        """What to call `best`: only "cheapest", if no difference in score is significant."""
        return "best" if self.conclusive or len(self.reports) == 1 else "cheapest"

    @functools.cached_property
    def _top(self) -> str:
        """The pattern with the highest score, and of equals the cheapest."""
        points = self._points()
        return max(points, key=lambda name: (points[name][1], -points[name][0]))

    def _points(self) -> dict[str, tuple[float, float]]:
        """The cost and score of each that may be best or on the frontier.

        A pattern that never answers may not, though it is cheap, and with few cases is not even
        significantly worse. The figures are rounded, so that floating-point noise breaks no tie.
        """
        return {
            name: (round(self.costs[name], 12), round(mean_of(self._on(name, self._shared)), 12))
            for name in self._scored
            if self._shared and any(result.ok for result in self.reports[name].results)
        }

    def _on(self, name: str, cases: Iterable[int]) -> list[float]:
        """A pattern's scores on these cases."""
        return [self.reports[name].case_scores[at] for at in cases]

    def _difference(self, name: str, other: str, cases: list[int]) -> Difference:
        if not cases:
            return Difference(math.nan, (math.nan, math.nan))
        if name == other:
            return Difference(0.0, (0.0, 0.0))
        own, base = self._on(name, cases), self._on(other, cases)
        return Difference(mean_of(own) - mean_of(base), difference_interval(own, base))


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
    """Each pattern's cells, in the order of `table_heading`, without its name.

    A figure that is unknown, because the scorer failed, is an empty cell.
    """
    found = {}
    for at, (name, report) in enumerate(table.reports.items()):
        gap, (low, high) = table.differences[name]
        cells = [
            f"{report.mean:.2f}",
            "{:.2f} to {:.2f}".format(*report.interval),
            f"{gap:+z.2f}" if at else "",
            f"{low:+z.2f} to {high:+z.2f}" if at else "",
            cost_text(table.costs[name], table.cost_unit),
            f"{report.median_seconds:.1f}",
            f"{len(report._failed):,}",
            *(f"{other.mean:.2f}" for other in report._other_scorers().values()),
        ]
        found[name] = ["" if "nan" in cell else cell for cell in cells]
    return found


def size_text(table: Standings) -> str:
    """Such as "40 cases, 3 runs each", or "38 of 40 cases" if the others lack a score."""
    report = next(iter(table.reports.values()))
    repeats = f", {report.repeats} runs each" if report.repeats > 1 else ""
    shared = f"{len(table._shared):,} of " * (0 < len(table._shared) < len(report.cases))
    return shared + count(len(report.cases), "case") + repeats


def row_tag(table: Standings, name: str) -> str:
    """The word beside a pattern in the table: that for `best`, "frontier", "unscored" or none."""
    if name == table.best:
        return table._best_word
    return "unscored" if name in table._unscored else "frontier" * (name in table.frontier)


def headline(table: Standings) -> str:
    if table.best is None:
        return "No winner."
    if table._best_word != "cheapest":
        return f"Best on {size_text(table)}: {label(table.best)}."
    return "The cases cannot tell these apart."


def headline_reason(table: Standings) -> str:
    """What the headline rests on."""
    if table._unscored:
        return f"{', '.join(map(label, table._unscored))} could not be scored."
    if table.best is None and table._leader is not None:
        leader = label(table._leader)
        return f"{leader} leads on {size_text(table)}, but loses if its unscored answers are wrong."
    if table.best is None:
        return "Every run failed." if table._shared else "No case has a score for every pattern."
    if table._best_word == "cheapest":
        answering = " that answers" * (len(table._points()) < len(table.reports))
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
