"""`Report`: how one pattern did on some cases, and the statistics behind its figures.

Its costs and times are meant for comparing patterns, so it also tells what a cache saved, and
leaves out the time spent waiting behind other runs.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from brain._runtime.result import PatternResult
from brain._values.plain import clip, count, visible
from brain._values.span import Span
from brain._values.table import columns_of
from brain._values.usage import NOTHING, Usage, from_row, summed
from brain._views.markup import ROWS, table_html
from brain.evals._cases import Case, attachments_of
from brain.evals._tables import Table, failed_reply


@attrs.frozen(repr=False, eq=False, slots=False)
class Report(Table):
    """What `evaluate` gives.

    Attributes:
        cases: The cases, in order.
        results: Each run's result. The `repeats` runs of a case stand together.
        scores: The score of each of those: 0 if the run failed, and `nan` if the scorer did.
        repeats: The runs for each case.
        judge_usage: What the scorer spent. It is not part of `usage`.
        reasons: A judge's reason for each score, or what `"fields"` found wrong. Else empty text.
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
        """Each case's mean over its scored repeats, or `nan` if it has none."""
        starts = range(0, len(self.scores), self.repeats)
        return [mean_of(self.scores[at : at + self.repeats]) for at in starts]

    @property
    def mean(self) -> float:
        """The mean over the cases that have a score, or `nan`. A failed run counts as 0."""
        return mean_of(self.case_scores)

    @functools.cached_property
    def interval(self) -> Interval:
        """The 95% interval of `mean`, as `(low, high)`. Cases are its unit, not runs."""
        known = [score for score in self.case_scores if not math.isnan(score)]
        return _mean_interval(known) if known else (math.nan, math.nan)

    @functools.cached_property
    def usage(self) -> Usage:
        """What all the runs cost, failed and stored ones included."""
        return sum((result.usage for result in self.results), NOTHING)

    @functools.cached_property
    def saved(self) -> Usage:
        """What the replies that came from a cache cost when they were made. `usage` lacks it."""
        return sum((saved_by_cache(result.trace) for result in self.results), NOTHING)

    @functools.cached_property
    def _seconds(self) -> list[float]:
        return [_working_seconds(result.trace) for result in self.results]

    @property
    def median_seconds(self) -> float:
        """The median time of a run, without waits for the embedded model or `max_concurrency`."""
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

    @property
    def _failed(self) -> list[PatternResult]:
        """The runs that gave no answer."""
        return [result for result in self.results if not result.ok]

    @property
    def _lacks_scores(self) -> bool:
        """Whether the scorer failed too often for a verdict on this pattern.

        That is so if it scored no answer, or fewer than there are unscored runs and failed runs.
        Failed runs need no scorer, so their zeros would then be most of what is left.
        """
        unscored, failed = len(self._unscored), len(self._failed)
        return len(self.results) - unscored - failed < min(unscored, failed or 1)

    def _outcomes(self) -> list[PatternResult]:
        """Each run's result, or a failed copy of it if its scorer failed."""
        return [self._unscored.get(at, result) for at, result in enumerate(self.results)]

    def _other_scorers(self) -> dict[str, Report]:
        """The reports of all scorers but the first, which alone decides."""
        return dict(list(self.by_scorer.items())[1:])

    def _problems(self, before_failed: str = "") -> list[str]:
        """A line on the failed runs, and one for each scorer that failed, each with an error."""
        found = []
        if reasons := Counter(result.stop_reason for result in self._failed).most_common():
            first = next(result for result in self._failed if result.stop_reason == reasons[0][0])
            kinds = ", ".join(f"{n:,} {why}" for why, n in reasons)
            # A failed run can score only by what it retrieved.
            is_zero = all(run.ok or not n for run, n in zip(self.results, self.scores, strict=True))
            found.append((f"{before_failed}{kinds}{', scored 0' * is_zero}", first))
        others = {f"{name}: ": report for name, report in self._other_scorers().items()}
        for scorer, report in {"": self, **others}.items():
            if runs := [*report._unscored.values()]:
                found.append((f"{scorer}{len(runs):,} unscored, not counted", runs[0]))
        return [visible(f"{what}. {clip(run.error or '', 160)}") for what, run in found]

    def _verdict_columns(self) -> dict[str, list[Any]]:
        """The columns that a judge or several scorers add to `to_records()`."""
        columns: dict[str, list[Any]] = {"reason": self.reasons} if any(self.reasons) else {}
        for name, report in self.by_scorer.items():
            columns[f"score_{name}"] = [*map(nan_as_none, report.scores)]
        for name, report in self._other_scorers().items():
            failed = report._unscored
            said = [failed[at].error if at in failed else r for at, r in enumerate(report.reasons)]
            columns |= {f"reason_{name}": said} if any(said) else {}
        return columns

    def to_records(self) -> list[dict[str, Any]]:
        """One flat row for each run, with its case's metadata, ready for `pandas.DataFrame`.

        A row has `case`, `repeat`, `task`, `expected`, `answer`, `score`, `ok`, `stop_reason`,
        `error`, `seconds`, `model_calls`, `tokens`, `usd` and `run_id`. Where there are any, it
        also has a scorer's `reason`, each scorer's `score_NAME` and `reason_NAME`, and
        `attachments`. Metadata with the name of another column becomes `case_NAME`. `to_frame()`
        and `save(path)` add the `reply` of a failed run.

        Where the scorer failed, `score` is None, `ok` is false and `error` says why. For a further
        scorer, `score_NAME` is None and `reason_NAME` says why.
        """
        return self._records(with_reply=False)  # a comparison's `to_dict()` stores these

    def _records(self, *, with_reply: bool = True, most: int | None = None) -> list[dict[str, Any]]:
        rows, verdicts = [], self._verdict_columns()
        for at, result in enumerate(self._outcomes()[:most]):
            number, repeat = divmod(at, self.repeats)
            case, usage = self.cases[number], result.usage
            row = {
                "case": number,
                "repeat": repeat,
                "task": str(case.task),
                "expected": case.expected,
                "answer": result.answer,
                "score": nan_as_none(self.scores[at]),
                **{name: column[at] for name, column in verdicts.items()},
                "ok": result.ok,
                "stop_reason": result.stop_reason,
                "error": result.error,
                **({"reply": failed_reply(result)} if with_reply else {}),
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

    def _repr_html_(self) -> str:
        return table_html(str(self), columns_of(self._records(most=ROWS)), len(self.results))

    def __str__(self) -> str:
        runs = f" × {self.repeats}" if self.repeats > 1 else ""
        unscored = f", {len(self._unscored):,} unscored" if self._unscored else ""
        lines = [
            f"{self._score_text(next(iter(self.by_scorer), 'score'))} "
            f"on {count(len(self.cases), 'case')}{runs}, {len(self._failed):,} failed{unscored}",
            *(report._score_text(name) for name, report in self._other_scorers().items()),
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
        return "\n".join([*lines, *self._problems("failed: ")])

    def _score_text(self, name: str) -> str:
        if math.isnan(self.mean):
            return f"{visible(name)} unknown"
        low, high = self.interval
        return f"{visible(name)} {self.mean:.3f} (95%: {low:.3f} to {high:.3f})"

    def __repr__(self) -> str:
        return f"<Report: {str(self).splitlines()[0]}>"


def mean_of(scores: Iterable[float]) -> float:
    """The mean of the scores that are not `nan`, or `nan` if all are."""
    return statistics.fmean([score for score in scores if not math.isnan(score)] or [math.nan])


def nan_as_none(figure: float) -> float | None:
    """A figure for a table or for JSON, where an unknown one is None."""
    return None if math.isnan(figure) else figure


def saved_by_cache(trace: Span) -> Usage:
    """What the replies that a run got from a cache cost when they were made."""
    rows = (span._notes.saved for span in trace.walk())
    return summed([from_row(row) for row in rows if row])


def _working_seconds(trace: Span) -> float:
    """A run's time, less the time in which it only waited in a model's queue."""
    calls = [
        (span.start, span._notes.queued, span.start + span.seconds)
        for span in trace.walk()
        if not span.children
    ]
    busy = _union_length((start, end) for start, _, end in calls)
    working = _union_length((start + queued, end) for start, queued, end in calls)
    return max(0.0, trace.seconds - (busy - working))


def _union_length(periods: Iterable[tuple[float, float]]) -> float:
    """The length of these periods together, with overlaps counted once."""
    total = reached = 0.0
    for start, end in sorted(periods):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


Interval = tuple[float, float]
_Z = statistics.NormalDist().inv_cdf(0.975)
# With 1 to 3 successes, Wilson's lower bound is too high, so Poisson's 5% bound is used.
_POISSON_BOUNDS = {1: 0.0513, 2: 0.3554, 3: 0.8177}


def _mean_interval(scores: Sequence[float]) -> Interval:
    """The 95% interval of the mean: Wilson's, with these scores' variance in place of a coin's.

    A t interval is far too narrow near 0 and 1, where a small sample often misses the rare scores
    altogether. So that is used only for scores outside the range from 0 to 1.
    """
    if not _are_within_0_and_1(scores):
        return _t_interval(scores)
    count, mean = len(scores), statistics.fmean(scores)
    if len(set(scores)) == 1:  # all alike, but a small share of other scores may have been missed
        missed = _Z**2 / (count + _Z**2)
        return mean * (1 - missed), min(1.0, mean + (1 - mean) * missed)
    padding = _share_tied(scores) / 4  # at most the variance of one coin toss
    squares = sum((score - mean) ** 2 for score in scores)
    # The variance as a share of that of coin tosses with this mean.
    spread = min(1.0, (squares + padding) / (count * mean * (1 - mean) + padding))
    # Blend the normal quantile, which suits coin tosses, with Student's for smoother scores.
    squared = spread * _Z**2 + (1 - spread) * _t_quantile(count - 1) ** 2 * count / (count - 1)
    k = squared * spread / count
    middle, half = mean + k / 2, math.sqrt(k * mean * (1 - mean) + k * k / 4)
    low, high = (middle - half) / (1 + k), (middle + half) / (1 + k)
    if set(scores) == {0, 1}:
        low = min(low, _POISSON_BOUNDS.get(scores.count(1), count) / count)
        high = max(high, 1 - _POISSON_BOUNDS.get(scores.count(0), count) / count)
    return max(0.0, low), min(1.0, high)


def difference_interval(scores: Sequence[float], baseline: Sequence[float]) -> Interval:
    """The 95% interval of the mean difference between paired scores.

    It is a t interval, after adding up to half a win and half a loss, as Agresti and Min do.
    """
    gaps = [score - base for score, base in zip(scores, baseline, strict=True)]
    if not _are_within_0_and_1([*scores, *baseline]):
        return _t_interval(gaps)
    if len(gaps) == 1:
        return -1.0, 1.0
    seen = statistics.fmean(gaps)
    extra = _share_tied(gaps) / 2
    count = len(gaps) + 2 * extra
    mean = sum(gaps) / count
    squares = sum((gap - mean) ** 2 for gap in gaps) + 2 * extra * (1 + mean**2)
    half = _t_quantile(count - 1) * math.sqrt(squares / (count - 1) / count)
    return max(-1.0, min(seen, mean - half)), min(1.0, max(seen, mean + half))


def _are_within_0_and_1(scores: Sequence[float]) -> bool:
    return all(0 <= score <= 1 for score in scores)


def _share_tied(values: Sequence[float]) -> float:
    """The share of the values that equal another.

    Where scores take only a few distinct values, a small sample may have missed a rare one.
    """
    counts = Counter(round(value, 9) for value in values)
    return sum(n for n in counts.values() if n > 1) / len(values)


def _t_interval(values: Sequence[float]) -> Interval:
    if len(values) == 1:
        return -math.inf, math.inf
    mean = statistics.fmean(values)
    half = _t_quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return mean - half, mean + half


def _t_quantile(freedom: float) -> float:
    """Student's 97.5% quantile for these degrees of freedom.

    Fisher's expansion gives it to within 0.2% from 3 degrees on.
    """
    if freedom < 3:
        return 12.706 if freedom < 2 else 4.303
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
