"""How one pattern did on some cases."""

from __future__ import annotations

import csv
import functools
import math
import os
import statistics
from collections import Counter
from typing import Any

import attrs

from brain._runtime.result import PatternResult
from brain._values.plain import clip, count, to_text, visible
from brain._values.usage import NOTHING, Usage
from brain.evals import _alone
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
        reasons: A judge's reason for each score. It is empty text where there is none.
        by_scorer: For a dict of scorers, a `Report` for each. `scores` are those of the first.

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
    reasons: list[str] = attrs.field(
        default=attrs.Factory(lambda self: [""] * len(self.scores), takes_self=True), kw_only=True
    )
    by_scorer: dict[str, Report] = attrs.field(factory=dict, kw_only=True)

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

    @functools.cached_property
    def saved(self) -> Usage:
        """What the replies that came from a cache cost when they were made. `usage` lacks it."""
        return sum((_alone.saved(result.trace) for result in self.results), NOTHING)

    @functools.cached_property
    def _seconds(self) -> list[float]:
        return [_alone.seconds(result.trace) for result in self.results]

    @property
    def median_seconds(self) -> float:
        """The median time of a run, without its waits in a model's queue."""
        return statistics.median(self._seconds)

    @property
    def p95_seconds(self) -> float:
        """The time that 95% of the runs kept within."""
        times = sorted(self._seconds)
        return times[math.ceil(0.95 * len(times)) - 1]

    @property
    def failures(self) -> list[PatternResult]:
        """The runs that gave no answer, and as failed results, those that could not be scored."""
        return [result for result in self._outcomes() if not result.ok]

    def _outcomes(self) -> list[PatternResult]:
        return [self._unscored.get(at, result) for at, result in enumerate(self.results)]

    def _others(self) -> dict[str, Report]:
        """The reports of the scorers that do not decide."""
        return dict(list(self.by_scorer.items())[1:])

    def _problems(self) -> list[str]:
        """Why runs have no score: the kinds of failure, and an error of the commonest kind."""
        found = []
        unscored = {f"{n}: ": list(r._unscored.values()) for n, r in self._others().items()}
        for scorer, failures in {"": self.failures, **unscored}.items():
            if reasons := Counter(result.stop_reason for result in failures).most_common():
                first = next(result for result in failures if result.stop_reason == reasons[0][0])
                kinds = ", ".join(f"{n:,} {why}" for why, n in reasons)
                found.append(visible(f"{scorer}{kinds}, scored 0. {clip(first.error or '', 160)}"))
        return found

    def _verdict_columns(self) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"reason": self.reasons} if any(self.reasons) else {}
        for name, report in self.by_scorer.items():
            columns[f"score_{name}"] = report.scores
        for name, report in self._others().items():
            failed = report._unscored
            said = [failed[at].error if at in failed else r for at, r in enumerate(report.reasons)]
            columns |= {f"reason_{name}": said} if any(said) else {}
        return columns

    def to_records(self) -> list[dict[str, Any]]:
        """One flat row for each run, with its case's metadata, ready for `pandas.DataFrame`."""
        rows, verdicts = [], self._verdict_columns()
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
                **{name: column[at] for name, column in verdicts.items()},
                "ok": result.ok,
                "stop_reason": result.stop_reason,
                "error": result.error,
                "seconds": self._seconds[at],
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
        runs = f" × {self.repeats}" if self.repeats > 1 else ""
        lines = [
            f"{self._score_text(next(iter(self.by_scorer), 'score'))} "
            f"on {count(len(self.cases), 'case')}{runs}, {len(self.failures):,} failed",
            *(report._score_text(name) for name, report in self._others().items()),
            f"usage: {self.usage}",
            f"seconds: median {self.median_seconds:.2f}, 95th percentile {self.p95_seconds:.2f}",
        ]
        if self.saved.model_calls:
            lines.append(f"saved by a cache: {self.saved}")
        if self.judge_usage.model_calls:
            lines.append(f"judge: {self.judge_usage}")
        for name, report in (self.by_scorer or {"score": self}).items():
            judged = [pair for pair in zip(report.scores, report.reasons, strict=True) if pair[1]]
            if judged:
                score, reason = min(judged)
                lines.append(visible(f"lowest {name}, {score:.2f}: {clip(reason, 160)}"))
        return "\n".join([*lines, *(f"failed: {problem}" for problem in self._problems())])

    def _score_text(self, name: str) -> str:
        low, high = self.interval
        return f"{visible(name)} {self.mean:.3f} (95%: {low:.3f} to {high:.3f})"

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
