"""Running patterns on cases, and scoring their answers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Unpack

import attrs

from brain._runtime.awaiting import resolved
from brain._values import checks
from brain._values.usage import NOTHING
from brain.authoring import ChildLike
from brain.errors import WrongTypeError
from brain.evals import _scorers
from brain.evals._batch import Batch, Options
from brain.evals._case import Case
from brain.evals._judge import Judge
from brain.evals._loading import as_cases
from brain.evals._report import Report
from brain.models._choice import as_model
from brain.patterns import PatternResult, Runner

Scorer = str | Callable[[str, Any], Any]
Answered = list[tuple[Case, str]]


def evaluate(
    pattern: ChildLike, cases: Any, scorer: Scorer, *, repeats: int = 1, **options: Unpack[Options]
) -> Report:
    """Run a pattern on each case and score its answers. A failed run scores 0.

    Args:
        pattern: A pattern, or anything else that can be a child.
        cases: `Case`s, dicts, `(task, expected)` pairs, a DataFrame, or the path of a file.
        scorer: `"exact"`, `"contains"`, `"f1"`, `"number"`, `judge(rubric)`, or
            `f(answer, expected)`, which gives a number or a bool.
        repeats: How many separate runs each case gets.
        **options: As for `run_batch`.

    >>> evaluate(lambda task: "It is $1,200.", [("The price?", 1200)], "number").mean
    1.0
    """
    return evaluate_all([pattern], cases, scorer, repeats, options)[0]


def evaluate_all(
    patterns: list[ChildLike], given: Any, scorer: Scorer, repeats: int, options: Options
) -> list[Report]:
    """All run in one batch, case by case, so that a total that runs out is fair to each."""
    cases, count = as_cases(given), len(patterns)
    runs = [case for case in cases for _ in range(checks.whole_number("repeats", repeats))]
    batch = Batch(patterns, **options)
    grade = _grader(scorer, cases, options)
    # They take turns to go first, since a later one may gain from a cached prompt.
    order = [((at + turn) % count, at) for at in range(len(runs)) for turn in range(count)]
    finished = batch.results([(job, runs[at].task) for job, at in order])
    results = dict(zip(order, finished, strict=True))
    answered = [key for key in order if results[key].ok]
    graded = grade([(runs[at], results[job, at].answer) for job, at in answered])
    verdicts = dict(zip(answered, graded, strict=True))
    places = range(len(runs))
    return [
        _report(
            cases, [results[job, at] for at in places], [verdicts.get((job, at)) for at in places]
        )
        for job in range(count)
    ]


def _report(
    cases: list[Case], results: list[PatternResult], verdicts: list[PatternResult | None]
) -> Report:
    unscored = {
        at: attrs.evolve(
            results[at],
            ok=False,
            stop_reason="error",
            error=f"The scorer failed: {verdict.error}",
            exception=verdict.exception,
        )
        for at, verdict in enumerate(verdicts)
        if verdict is not None and not verdict.ok
    }
    scores = [float(verdict.value) if verdict and verdict.ok else 0.0 for verdict in verdicts]
    spent = sum((verdict.usage for verdict in verdicts if verdict), NOTHING)
    return Report(cases, results, scores, len(results) // len(cases), spent, unscored)


def _grader(
    scorer: Scorer, cases: list[Case], options: Options
) -> Callable[[Answered], list[PatternResult]]:
    """A function that gives a verdict on each answer: a result whose value is the score."""
    if isinstance(scorer, Judge):
        if scorer.model is not None and options.get("executor") is None:
            as_model(scorer.model)  # a missing key is found before the answers are paid for
        # The budgets are the pattern's. A judge makes one call for each answer.
        uncapped: Options = {**options, "budget": None, "total": None}
        batch = Batch([scorer], "judging", **uncapped)
        return lambda answered: batch.results(
            [(0, scorer.question(answer, case.expected, case.task)) for case, answer in answered]
        )
    score = _scorers.named(scorer, cases) if isinstance(scorer, str) else _checked(scorer)

    def verdict(case: Case, answer: str) -> PatternResult:
        def scoring(answer: str) -> PatternResult:
            return PatternResult(value=_as_score(resolved(score(answer, case.expected))))

        # As a run, so that any model calls of the scorer are counted.
        return Runner(scoring, model=options.get("model")).run(answer)

    return lambda answered: [verdict(case, answer) for case, answer in answered]


def _checked(scorer: Any) -> Callable[[str, Any], Any]:
    if checks.misfit(scorer, 2):
        raise WrongTypeError(
            f"A scorer is one of {', '.join(_scorers.NAMED)}, judge(rubric), or a function "
            f"f(answer, expected), got {checks.describe(scorer)}."
        )
    return scorer  # type: ignore[no-any-return]


def _as_score(value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"it gave {checks.describe(value)}, not a number")
    return float(value)
