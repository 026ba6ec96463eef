"""How one pattern did on some cases."""

from __future__ import annotations

import csv
import functools
import math
import os
import statistics
from typing import Any

import attrs

from brain._runtime.result import PatternResult
from brain._values.plain import count, to_text
from brain._values.usage import NOTHING, Usage
from brain.evals._case import Case, attachments_of
from brain.evals._intervals import Interval, mean_interval

_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@attrs.frozen(repr=False, eq=False, slots=False)
class Report:
    """What `evaluate` gives.

    Attributes:
        cases: The cases, in order.
        results: Each run's result. The `repeats` runs of a case stand together.
        scores: The score of each of those.
        repeats: The runs for each case.
        judge_usage: What the scorer spent. It is not part of `usage`.

    >>> from brain.evals import evaluate
    >>> report = evaluate(str.upper, [("a", "A"), ("b", "C")], "exact")
    >>> report.mean, report.scores
    (0.5, [1.0, 0.0])
    """

    cases: list[Case]
    results: list[PatternResult]
    scores: list[float]
    repeats: int = 1
    judge_usage: Usage = NOTHING
    _unscored: dict[int, PatternResult] = attrs.Factory(dict)  # the scorer's failure, by run

    @functools.cached_property
    def case_scores(self) -> list[float]:
        """Each case's mean over its repeats."""
        starts = range(0, len(self.scores), self.repeats)
        return [statistics.fmean(self.scores[at : at + self.repeats]) for at in starts]

    @property
    def mean(self) -> float:
        """The mean score. A failed run counts as 0."""
        return statistics.fmean(self.scores)

    @functools.cached_property
    def interval(self) -> Interval:
        """The 95% interval of `mean`, as `(low, high)`. Cases are its unit, not runs."""
        return mean_interval(self.case_scores)

    @functools.cached_property
    def usage(self) -> Usage:
        """What all the runs cost, failed and stored ones included."""
        return sum((result.usage for result in self.results), NOTHING)

    @property
    def median_seconds(self) -> float:
        """The median time of a run."""
        return statistics.median(result.trace.seconds for result in self.results)

    @property
    def p95_seconds(self) -> float:
        """The time that 95% of the runs kept within."""
        times = sorted(result.trace.seconds for result in self.results)
        return times[math.ceil(0.95 * len(times)) - 1]

    @property
    def failures(self) -> list[PatternResult]:
        """The runs that gave no answer, and as failed results, those that could not be scored."""
        return [result for result in self._outcomes() if not result.ok]

    def _outcomes(self) -> list[PatternResult]:
        return [self._unscored.get(at, result) for at, result in enumerate(self.results)]

    def to_records(self) -> list[dict[str, Any]]:
        """One flat row for each run, with its case's metadata, ready for `pandas.DataFrame`."""
        rows = []
        for at, result in enumerate(self._outcomes()):
            number, repeat = divmod(at, self.repeats)
            case, usage = self.cases[number], result.usage
            row = {
                "case": number,
                "repeat": repeat,
                "task": str(case.task),
                "expected": case.expected,
                "answer": result.answer,
                "score": self.scores[at],
                "ok": result.ok,
                "stop_reason": result.stop_reason,
                "error": result.error,
                "seconds": result.trace.seconds,
                "model_calls": usage.model_calls,
                "tokens": usage.tokens,
                "usd": usage.usd,
                "run_id": result.run_id,
            }
            if files := attachments_of(case.task):
                row["attachments"] = ", ".join(file.name or file.media_type for file in files)
            own = {f"case_{k}" if k in row else str(k): v for k, v in case.metadata.items()}
            rows.append(row | own)
        return rows

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `to_records()`. Text that a spreadsheet would run as a formula gets a `'` first."""
        write_csv(path, self.to_records())

    def __str__(self) -> str:
        low, high = self.interval
        runs = f" × {self.repeats}" if self.repeats > 1 else ""
        lines = [
            f"score {self.mean:.3f} (95%: {low:.3f} to {high:.3f}) "
            f"on {count(len(self.cases), 'case')}{runs}, {len(self.failures):,} failed",
            f"usage: {self.usage}",
            f"seconds: median {self.median_seconds:.2f}, 95th percentile {self.p95_seconds:.2f}",
        ]
        if self.judge_usage.model_calls:
            lines.append(f"judge: {self.judge_usage}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Report: {str(self).splitlines()[0]}>"


def write_csv(path: str | os.PathLike[str], rows: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    # Excel needs the mark to read UTF-8. With all text in quotes, a `;` in it starts no cell.
    with open(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, names))
        writer.writerows([_cell(row.get(name)) for name in names] for row in rows)


def _cell(value: object) -> object:
    if value is None or (isinstance(value, int | float) and not value < 0):
        return value
    text = to_text(value)
    is_risky = text.lstrip().startswith(_FORMULA) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_risky else text
