"""`evaluate` and `compare`: running patterns on cases, and scoring their answers.

All the answers come first, in one batch. Then each scorer grades those of the runs that succeeded.
A run that failed scores 0, except by `"retrieved"`, which needs no answer. One whose scorer failed
is unscored: its score is `nan`, and no figure counts it.
"""

from __future__ import annotations

import inspect
import math
import os
import re
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Unpack

import attrs

from brain._runtime import result as outcome
from brain._runtime.frame import Scope
from brain._runtime.record import BatchRow
from brain._runtime.threads import resolved
from brain._values import checks
from brain._values.messages import Message
from brain._values.plain import to_plain, to_text
from brain._values.task import Task, as_task, tags_of, with_tags
from brain._values.usage import NOTHING, as_dict
from brain._views.markup import page
from brain.authoring import ChildLike, argument_for
from brain.errors import ConfigError
from brain.evals._batch.run import Batch, Options
from brain.evals._batch.spending import Series
from brain.evals._cases import Case, as_cases
from brain.evals._score.page import comparison_html, plot
from brain.evals._score.report import Interval, Report, nan_as_none
from brain.evals._score.scorers import NAMED, Graded, Judge, named_scorer, reason_in
from brain.evals._score.standings import Standings, caveats, headline, headline_reason, table_text
from brain.evals._tables import Table
from brain.models._choice import as_model
from brain.patterns import PatternResult, Runner

OneScorer = str | Callable[[Any, Any], Any]
Scorer = OneScorer | Mapping[str, OneScorer]
Answered = list[tuple[Case, PatternResult]]
Grader = Callable[[Answered], list[PatternResult]]

_FORMAT = 3  # of `Comparison.to_dict()`


def evaluate(
    pattern: ChildLike, cases: Any, scorer: Scorer, *, repeats: int = 1, **options: Unpack[Options]
) -> Report:
    """Run a pattern on each case and score its answers. A failed run scores 0.

    If the scorer fails, that run is unscored, and is left out of the mean and its interval.

    The named scorers take the best match where `expected` is a list. They refuse a case that they
    cannot score before anything is spent.

    - `"exact"`, `"contains"` and `"f1"` compare words, apart from case, punctuation, English
      articles and citations such as `[1]`. A minus, a differing currency sign and an answer made
      only of signs do count. Chinese, Japanese, Korean and Thai go by characters.
    - For `"exact"`, two records, as values or as JSON, need the same keys in any order, and such a
      match under each. A list of records also matches an `expected` that is the same list.
    - `"number"` compares what `final_number` reads. `50%` is 50 or 0.5, unless both have a unit.
    - `"fields"` compares the result's `value`, or the JSON in its text, with a dict, a typed value
      or JSON text. An answer with neither scores 0. Only the expected fields count, and each nested
      field counts as one. Text may differ in case and spacing, but not in punctuation. A number or
      a date also matches text of the same value. A list must be in order, and a set need not. An
      empty field may be missing. `report.reasons` names the wrong ones.
    - `"retrieved"` applies `"contains"` to passages, even if the run then failed: the `sources` of
      every pattern in the run, what `index.as_tool()` or your own `retrieve` found, and any tool's
      result that is numbered `[1] ...`. With `format=`, only what the model was shown counts.

    Args:
        pattern: A pattern, or anything else that can be a child.
        cases: `Case`s, dicts, `(task, expected)` pairs, a DataFrame, or the path of a file.
        scorer: One of those names, `judge(rubric)`, or `f(answer, expected)`, which gets `expected`
            as it was given, and gives a number or a bool. If its first parameter is hinted
            `PatternResult`, it gets `(result, case)`; if as another type than text, it gets that
            value. Or a dict of several by name, of which the first decides.
        repeats: How many separate runs each case gets.
        **options: As for `run_batch`.

    >>> evaluate(lambda task: "It is $1,200.", [("The price?", 1200)], "number").mean
    1.0
    """
    return evaluate_all([pattern], cases, scorer, repeats, options)[0]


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
    checks.instance("compare takes {name: pattern}", patterns, Mapping)
    if not patterns:
        raise ConfigError("There is nothing to compare. Give {name: pattern} with at least one.")
    names = [checks.text("A pattern's name", name) for name in patterns]
    reports = evaluate_all(list(patterns.values()), cases, scorer, repeats, options)
    return Comparison(dict(zip(names, reports, strict=True)))


@attrs.frozen(repr=False, eq=False, slots=False)
class Comparison(Standings, Table):
    """What `compare` gives. It prints as a table, and a notebook shows it as a plot.

    Where the scorer failed, `best`, `frontier` and `conclusive` rest on the cases that have a score
    for every pattern. A whole pattern is unscored if the scorer failed on all its answers, or if
    its scored answers are fewer than its unscored runs and fewer than its failed runs, whose zeros
    would then outweigh them. It is left out of the plot and the frontier, and there is no `best`.

    Attributes:
        reports: Each pattern's `Report`, by name.

    >>> table = compare({"lower": str.lower, "upper": str.upper}, [("a", "A")] * 20, str.__eq__)
    >>> table.best, table.differences["upper"].mean
    ('upper', 1.0)
    """

    def to_records(self) -> list[dict[str, Any]]:
        """The rows of every report, each with its `pattern`."""
        return self._records(with_reply=False)

    def _records(self, *, with_reply: bool = True) -> list[dict[str, Any]]:
        return [
            {"pattern": name} | {"case_pattern" if k == "pattern" else k: v for k, v in row.items()}
            for name, report in self.reports.items()
            for row in report._records(with_reply=with_reply)
        ]

    def to_dict(self) -> dict[str, Any]:
        """JSON data, whose `version` is 3: the verdict, each pattern's figures, and its runs.

        Each pattern and each scorer has the counts `failed` and `unscored`. An unknown score, mean
        or interval is None.
        """
        reports = {name: self._figures(name) for name in self.reports}
        verdict = {"best": self.best, "frontier": self.frontier, "cost_unit": self.cost_unit}
        return {"version": _FORMAT, **verdict, "reports": to_plain(reports)}

    def _figures(self, name: str) -> dict[str, Any]:
        report = self.reports[name]
        scorers = {scorer: _score_figures(each) for scorer, each in report.by_scorer.items()}
        return {
            **_score_figures(report),
            "median_seconds": report.median_seconds,
            "p95_seconds": report.p95_seconds,
            "usage": as_dict(report.usage),
            "judge_usage": as_dict(report.judge_usage),
            "cost": self.costs[name],
            "difference": _estimate(*self.differences[name]),
            **({"scorers": scorers} if scorers else {}),
            "runs": report.to_records(),
        }

    def to_svg(self) -> str:
        """The plot of score against cost, as an SVG document.

        It uses the reader's fonts. Each line of text is fitted to an estimated width, so a very
        wide or narrow font looks a little squeezed or stretched.
        """
        return plot(self, alone=True)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one file with the plot, the table, and the cases where the patterns disagree.

        The page has no script, and uses no network.
        """
        title = f"Comparison of {', '.join(self.reports)}"
        Path(path).write_text(page(title, comparison_html(self, most=500)), encoding="utf-8")

    def _repr_html_(self) -> str:
        return comparison_html(self, most=20)

    def __repr__(self) -> str:
        verdict = f"{headline(self)} {headline_reason(self)}"
        return "\n".join([table_text(self), "", verdict, *caveats(self)])


def evaluate_all(
    patterns: list[ChildLike],
    given: Any,
    scorer: Scorer,
    repeats: int,
    options: Options,
    series: Series | None = None,
) -> list[Report]:
    """A report for each pattern. `given` is the cases, in any form that `evaluate` takes.

    The patterns run in one batch, case by case, so that a total that runs out is fair to each.
    """
    cases, count = as_cases(given), len(patterns)
    runs = [case for case in cases for _ in range(checks.whole_number("repeats", repeats))]
    batch = Batch(patterns, options, is_measured=True, series=series)
    scorers = _by_name(scorer)
    graders = {name: grader(each, cases, batch) for name, each in scorers.items()}
    # The patterns take turns to go first, since a later one may gain from a cached prompt.
    order = [((at + turn) % count, at) for at in range(len(runs)) for turn in range(count)]
    finished = batch.results([(job, runs[at].task) for job, at in order])
    results = dict(zip(order, finished, strict=True))
    places = range(len(runs))
    reports: list[dict[str, Report]] = [{} for _ in patterns]
    for name, grade in graders.items():
        answered = [key for key in order if results[key].ok or scorers[name] == "retrieved"]
        graded = grade([(runs[at], results[job, at]) for job, at in answered])
        verdicts = dict(zip(answered, graded, strict=True))
        for job, by_scorer in enumerate(reports):
            own = [results[job, at] for at in places]
            by_scorer[name] = report_of(cases, own, [verdicts.get((job, at)) for at in places])
    return [_joined(each) if isinstance(scorer, Mapping) else each[""] for each in reports]


def _by_name(scorer: Scorer) -> Mapping[str, OneScorer]:
    """The scorers by their names. A single one has the name ""."""
    if not isinstance(scorer, Mapping):
        return {"": scorer}
    if not scorer:
        raise ConfigError("The dict of scorers is empty. Give {name: scorer} with at least one.")
    return {checks.text("A scorer's name", name): each for name, each in scorer.items()}


def _joined(by_scorer: dict[str, Report]) -> Report:
    """The first scorer's report, with all of them under `by_scorer`."""
    spent = sum((report.judge_usage for report in by_scorer.values()), NOTHING)
    return attrs.evolve(next(iter(by_scorer.values())), judge_usage=spent, by_scorer=by_scorer)


def report_of(
    cases: list[Case], results: list[PatternResult], verdicts: list[PatternResult | None]
) -> Report:
    """One pattern's report by one scorer. A verdict is None where the run itself failed."""
    scores, reasons, unscored = [0.0] * len(results), [""] * len(results), {}
    for at, verdict in enumerate(verdicts):
        if verdict is not None and verdict.ok:
            scores[at], reasons[at] = float(verdict.value), reason_in(verdict.answer)
        elif verdict is not None:
            scores[at], error = math.nan, f"The scorer failed: {verdict.error}"
            unscored[at] = attrs.evolve(
                results[at], ok=False, stop_reason="error", error=error, exception=verdict.exception
            )
    spent = sum((verdict.usage for verdict in verdicts if verdict), NOTHING)
    repeats = len(results) // len(cases)
    return Report(cases, results, scores, repeats, spent, unscored, reasons=reasons)


def grader(scorer: OneScorer, cases: list[Case], batch: Batch) -> Grader:
    """A function that grades the answers of `batch`, under that batch's options.

    Each verdict is a result whose value is the score.
    """
    if isinstance(scorer, Judge):
        if scorer.model is not None and batch.options.get("executor") is None:
            as_model(scorer.model)  # a missing key is found before the answers are paid for
        # The budgets are meant for the pattern. A judge needs none: it makes one call an answer.
        uncapped: Options = {**batch.options, "budget": None, "total": None}
        judging = Batch([scorer], uncapped, label="judging", is_measured=True, series=batch.series)
        return lambda answered: judging.results([(0, _question(scorer, *run)) for run in answered])
    score: Callable[..., Any] = named_scorer(scorer, cases) if isinstance(scorer, str) else scorer
    if checks.misfit(score, 2):
        kinds = f"{', '.join(NAMED)}, judge(rubric), or a function f(answer, expected)"
        raise checks.wrong_type(f"A scorer is one of {kinds}", scorer)
    takes_result = _takes_result(score)

    def verdict(case: Case, result: PatternResult) -> PatternResult:
        def scoring(answer: str) -> PatternResult:
            given = outcome.copy(result) if takes_result else argument_for(score, answer)
            value = resolved(score(given, case if takes_result else case.expected))
            if isinstance(value, Graded):
                return PatternResult(to_text({"reason": value.reason}), value=value.score)
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise ValueError(f"it gave {checks.describe(value)}, not a number")
            return PatternResult(value=float(value))

        # The scorer runs as a pattern, so that any model calls that it makes are counted.
        task = Task(result.answer).carrying(value=result.value)
        measured = Scope(batch_row=BatchRow("scoring", is_measured=True, is_scoring=True))
        return Runner(scoring, model=batch.options.get("model"))._starter(task, {})(measured)

    return lambda answered: [verdict(case, result) for case, result in answered]


def _question(judge: Judge, case: Case, result: PatternResult) -> str:
    """The judge's task. Of a case from a store, it has only what the run's first model was asked.

    A step may have kept a part of a user's text from models, and the judge is a model too.
    """
    task = case.task
    if (tags := tags_of(task)) is not None:
        calls = (span.messages for span in result.trace.walk() if span.kind == "model")
        asked = next((sent[-1] for sent in calls if sent), Message("user", ""))
        task = with_tags(as_task(asked.text, asked.attachments or None), tags)
    return judge.question(result, case.expected, task)


def _takes_result(scorer: Callable[..., Any]) -> bool:
    """Whether its first parameter is hinted `PatternResult`."""
    try:
        hint = next(iter(inspect.signature(scorer).parameters.values())).annotation
    except ValueError:  # a built-in function without a signature
        return False
    if isinstance(hint, str):  # the name may be imported for type checkers alone
        return bool(re.match(r"""['"]?(\w+\.)*PatternResult\b""", hint))
    return (typing.get_origin(hint) or hint) is PatternResult


def _score_figures(report: Report) -> dict[str, Any]:
    counts = {"failed": len(report._failed), "unscored": len(report._unscored)}
    return _estimate(report.mean, report.interval) | counts


def _estimate(mean: float, interval: Interval) -> dict[str, Any]:
    """A mean and its interval as JSON data. Both are null if there are no scores to go by."""
    return {"mean": nan_as_none(mean), "interval": None if math.isnan(mean) else interval}
