"""The real runs of `tune`: a candidate on some of the cases, scored or set against your answers."""

from __future__ import annotations

import functools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import attrs

from brain._runtime.threads import resolved
from brain._values.usage import NOTHING, Usage
from brain.authoring import argument_for
from brain.evals._batch.run import Batch, Options
from brain.evals._batch.spending import Series
from brain.evals._cases import Case, task_key
from brain.evals._score.evaluate import evaluate_all, grader, report_of
from brain.evals._score.report import Report, saved_by_cache
from brain.evals._tune.candidates import Candidate, Outcome, Tree, was_handed_on
from brain.patterns import PatternResult
from brain.patterns._debate import conclusion, countable
from brain.stores import open_store


class TotalUsedUp(Exception):
    """`total=` has run out, so the search ends with what it knows."""


@attrs.define
class Trials:
    """Really runs candidates, under one total and with one cache.

    Attributes:
        cases: All of them: those to learn from, those to search on, and the held-out ones.
        scorer: With `is_agreement`, None or a judge of whether two answers agree.
        is_agreement: Whether the right answers are those of the user's pattern. A case to which
            that gives none is left out.
        key: What a vote counts of an answer.
        reports: Each candidate's latest.
        failures: Each candidate's errors, for the notes of the result.
        paid: What the outcomes cost, without replies from the cache.
        judge_usage: What the scorer has spent.
        unpriced: The first candidate whose price was unknown.
        dollars: The cost of all the outcomes, so NaN if any price is unknown.
        lowest: The lowest score that was seen, or 0. `highest` is the highest, or 1.
    """

    tree: Tree
    cases: list[Case]
    scorer: Any
    is_agreement: bool
    key: Callable[[Any], Hashable] | None
    series: Series
    options: Options
    reports: dict[Candidate, Report] = attrs.Factory(dict)
    failures: dict[Candidate, list[str]] = attrs.Factory(dict)
    paid: Usage = NOTHING
    judge_usage: Usage = NOTHING
    unpriced: str = ""
    dollars: float = 0.0
    lowest: float = 0.0
    highest: float = 1.0
    _key_error: str = "Its answer has no key."
    _answered: dict[range, list[tuple[Case, PatternResult]]] = attrs.Factory(dict)  # by yours

    @property
    def unit(self) -> str:
        """What cost is counted in: dollars, or tokens if any price is unknown or all are free."""
        return "usd" if self.dollars > 0 else "tokens"

    def outcomes(
        self, candidate: Candidate, places: range, is_tested: bool = False
    ) -> list[Outcome]:
        """How it does on the cases at these places. The user's pattern must have had them first."""
        report, found = self.report(candidate, places, is_tested), []
        for result, score in zip(report.results, report.scores, strict=True):
            usage = result.usage + saved_by_cache(result.trace)
            self.paid += result.usage
            self.dollars += (usd := math.nan if usage.usd is None else usage.usd)
            self.unpriced = self.unpriced or candidate.label * (usage.usd is None)
            self.lowest, self.highest = min(self.lowest, score), max(self.highest, score)
            score, choice = score if result.ok else -math.inf, self._choice(result)
            if candidate is self.tree.yours:
                self.tree.learn_from(result)
                score = math.inf if _had_outage(result) else score
            confidence = result.metadata.get("confidence") or 0.0
            costs = usd, usage.tokens, usage.model_calls
            found.append(Outcome(score, result.ok, choice, confidence, *costs))
        return found

    def report(self, candidate: Candidate, places: range, is_tested: bool = False) -> Report:
        """Evaluate it. Raises `TotalUsedUp` if the total stopped a run.

        A case never gets the replies of an equal one at an earlier place. A candidate that
        `is_tested` gets none of another's either, since a cached reply cannot fail, takes no time
        and counts towards no budget.
        """
        pattern, cases = self.tree.pattern(candidate, self.key), [self.cases[n] for n in places]
        own_repeats = zlib.crc32(ascii(candidate.label).encode()) if is_tested else 0
        self.series.earlier = Counter(dict.fromkeys(self.keys, own_repeats))
        self.series.earlier.update(self.keys[: places.start])
        errors, before = self.failures.setdefault(candidate, []), self.series.spent
        if self.is_agreement:
            report = self._agreement(candidate, pattern, places)
        else:
            [report] = evaluate_all([pattern], cases, self.scorer, 1, self.options, self.series)
            # Count again, since a scorer function may call a model outside any batch.
            self.series.spent = before + report.usage + report.judge_usage
            self._cancel_questions(report.results)
        self.judge_usage += report.judge_usage
        self._check_total()
        errors += (each.error or "" for each in report.failures)
        self.reports[candidate] = report
        return report

    def run(self, pattern: Any, tasks: list[str], **options: Any) -> list[PatternResult]:
        """Run a pattern without scoring it. `options` replace the user's."""
        results = self._batch(pattern, options).results([(0, task) for task in tasks])
        self._cancel_questions(results)
        self._check_total()
        return results

    def _cancel_questions(self, results: Iterable[PatternResult]) -> None:
        """End the runs that wait for a person, who would take them for real ones."""
        waiting = [each.run_id for each in results if each.pending]
        if waiting and (place := self.options.get("store")):
            store = open_store(place)
            for run_id in waiting:
                store.cancel(run_id)

    def _batch(self, pattern: Any, options: Any) -> Batch:
        return Batch([pattern], self.options | options, is_measured=True, series=self.series)

    def _check_total(self) -> None:
        if self.series.ran_out:
            raise TotalUsedUp

    @functools.cached_property
    def keys(self) -> list[str]:
        return [task_key(case.task) for case in self.cases]

    def _agreement(self, candidate: Candidate, pattern: Any, places: range) -> Report:
        """A report in which an answer scores 1 if it agrees with yours, and else 0."""
        answered = self._answered.setdefault(places, [])
        if is_yours := candidate is self.tree.yours:
            runs = self.run(pattern, [self.cases[n].task for n in places])
            for case, result in zip((self.cases[n] for n in places), runs, strict=True):
                if result.ok if self.scorer else self._choice(result) is not None:
                    answered.append((attrs.evolve(case, expected=result.answer), result))
                else:
                    self.failures[candidate].append(result.error or self._key_error)
        if not answered:
            return Report([], [], [])
        cases, yours = map(list, zip(*answered, strict=True))
        results = yours if is_yours else self.run(pattern, [case.task for case in cases])
        read = (lambda result: result.ok and result.answer) if self.scorer else self._choice
        same = [
            was_handed_on(candidate, own) or read(own) == read(your)
            for own, your in zip(results, yours, strict=True)
        ]
        verdicts: list[Any] = [PatternResult(value=each) for each in same]
        if self.scorer:  # only an answer that differs from yours needs the judge
            other = [n for n, each in enumerate(results) if each.ok and not same[n]]
            grade = grader(self.scorer, cases, self._batch(pattern, {}))
            for n, said in zip(other, grade([(cases[n], results[n]) for n in other]), strict=True):
                verdicts[n] = attrs.evolve(said, value=said.ok and said.value > 0.5)
        report = report_of(cases, results, verdicts)
        return attrs.evolve(report, by_scorer={"agreement": report})  # which names its column

    def _choice(self, result: PatternResult) -> Hashable:
        """What a `Vote` would count this answer as, or None if it would not count it."""
        if not result.ok or self.key is None:
            return (result.ok and conclusion(result.answer)) or None
        try:
            return countable(resolved(self.key(argument_for(self.key, result.answer))))
        except Exception as error:
            self._key_error = f"The key raised {error!r}."
            return None


def _had_outage(result: PatternResult) -> bool:
    """Whether a model gave no reply. Yours then gets the top score, so that none looks better."""
    calls = (span for span in result.trace.walk() if span.kind == "model")
    return any(span.error and not span.usage.output_tokens for span in calls)
