"""Several patterns on the same cases: which is worth its cost."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import attrs

from brain._values import checks
from brain._values.plain import to_plain
from brain._values.usage import as_dict
from brain.authoring import ChildLike
from brain.errors import ConfigError, WrongTypeError
from brain.evals import _page, _plot, _summary
from brain.evals._batch.run import Options
from brain.evals._evaluate import Scorer, evaluate_all
from brain.evals._report import Report, write_csv
from brain.evals._standings import Standings

FORMAT = 2  # of `Comparison.to_dict()`. It adds several scorers, reasons and a `best` of null


@attrs.frozen(repr=False, eq=False, slots=False)
class Comparison(Standings):
    """What `compare` gives. It prints as a table, and a notebook shows it as a plot.

    Attributes:
        reports: Each pattern's `Report`, by name.

    >>> table = compare({"lower": str.lower, "upper": str.upper}, [("a", "A")] * 20, str.__eq__)
    >>> table.best, table.differences["upper"].mean
    ('upper', 1.0)
    """

    def to_records(self) -> list[dict[str, Any]]:
        """The rows of every report, each with its `pattern`."""
        return [
            {"pattern": name} | {"case_pattern" if k == "pattern" else k: v for k, v in row.items()}
            for name, report in self.reports.items()
            for row in report.to_records()
        ]

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `to_records()`, as `Report.to_csv` does."""
        write_csv(path, self.to_records())

    def to_dict(self) -> dict[str, Any]:
        """JSON data, with a format `version`: the verdict, each pattern's figures, and its runs."""
        reports = {
            name: {
                **{field: getattr(report, field) for field in _FIGURES},
                "usage": as_dict(report.usage),
                "judge_usage": as_dict(report.judge_usage),
                "cost": self.costs[name],
                "difference": self.differences[name]._asdict(),
                "failed": len(report.failures),
                **({"scorers": _by_scorer(report)} if report.by_scorer else {}),
                "runs": report.to_records(),
            }
            for name, report in self.reports.items()
        }
        verdict = {"best": self.best, "frontier": self.frontier, "cost_unit": self.cost_unit}
        # What format 1 can hold is still written in it, for the programs that read only that.
        is_new = any(each.by_scorer or any(each.reasons) for each in self.reports.values())
        version = FORMAT if is_new or self.best is None else 1
        return {"version": version, **verdict, "reports": to_plain(reports)}

    def to_svg(self) -> str:
        """The plot of score against cost, as an SVG document."""
        return _plot.plot(self, alone=True)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one file with the plot, the table, and the cases where the patterns disagree."""
        Path(path).write_text(_page.whole(self), encoding="utf-8")

    def _repr_html_(self) -> str:
        return _page.fragment(self)

    def __repr__(self) -> str:
        return _summary.as_text(self)


_FIGURES = ("mean", "interval", "median_seconds", "p95_seconds")


def _by_scorer(report: Report) -> dict[str, Any]:
    return {
        name: {"mean": each.mean, "interval": each.interval, "failed": len(each.failures)}
        for name, each in report.by_scorer.items()
    }


def compare(
    patterns: Mapping[str, ChildLike],
    cases: Any,
    scorer: Scorer,
    *,
    repeats: int = 1,
    **options: Unpack[Options],
) -> Comparison:
    """Evaluate each of `{name: pattern}` on the same cases. The first is the baseline.

    The other arguments are `evaluate`'s. `total=` caps all the patterns together.
    """
    if not isinstance(patterns, Mapping):
        raise WrongTypeError(f"compare takes {{name: pattern}}, got {checks.describe(patterns)}.")
    if not patterns:
        raise ConfigError("There is nothing to compare. Give {name: pattern} with at least one.")
    names = [checks.text("A pattern's name", name) for name in patterns]
    reports = evaluate_all(list(patterns.values()), cases, scorer, repeats, options)
    return Comparison(dict(zip(names, reports, strict=True)))
