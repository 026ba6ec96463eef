"""Running candidates for real, with their calls shared, under one total."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import attrs

from brain._values.span import Span
from brain._values.usage import NOTHING, Usage
from brain.authoring._tree import patterns_in
from brain.evals._batch.run import Batch
from brain.evals._batch.series import Series
from brain.evals._case import Case
from brain.evals._evaluate import evaluate_all
from brain.evals._report import Report
from brain.evals._tune.candidates import Candidate, Outcome
from brain.models._cache import Cache
from brain.patterns import PatternResult, Runner
from brain.patterns._debate import conclusion, countable


class TotalUsedUp(Exception):
    """The search ends here, with what it knows."""


@attrs.define
class Trials:
    """`cache` is where calls are kept, or None if the workers have no such place in common."""

    cases: list[Case]
    scorer: Any
    key: Callable[[str], Hashable] | None
    cache: Any
    series: Series
    options: Any
    failures: dict[Candidate, list[str]] = attrs.Factory(dict)

    def outcomes(self, candidate: Candidate, start: int, stop: int) -> list[Outcome]:
        report = self.report(pattern := candidate.pattern, self.cases[start:stop])
        if failures := report.failures:
            self.failures.setdefault(candidate, []).extend(each.error or "" for each in failures)
        places = [self.cache, *(p.cache for p in patterns_in(pattern) if isinstance(p, Runner))]
        caches = [Cache(place) for place in places if place is not None]
        pairs = zip(report.results, report.scores, strict=True)
        return [self._outcome(result, score, caches) for result, score in pairs]

    def report(self, pattern: Any, cases: list[Case]) -> Report:
        return self.reports([Runner(pattern, cache=self.cache)], cases)[0]

    def reports(self, patterns: list[Any], cases: list[Case]) -> list[Report]:
        before = self.series.spent
        reports = evaluate_all(patterns, cases, self.scorer, 1, self._options())
        # A scorer that is a function may call a model too, outside any batch.
        self.series.spent = sum((each.usage + each.judge_usage for each in reports), before)
        self._check_total()
        return reports

    def ask(self, pattern: Any, task: str) -> PatternResult:
        [result] = Batch([pattern], "", True, **self._options(budget=None)).results([(0, task)])
        self._check_total()
        return result

    def _options(self, **others: Any) -> Any:
        return {**self.options, **others, "_series": self.series}

    def _check_total(self) -> None:
        if self.series.ran_out:
            raise TotalUsedUp

    def _outcome(self, result: PatternResult, score: float, caches: list[Cache]) -> Outcome:
        usage = sum(_saved(result.trace, caches), result.usage)
        usd = math.nan if usage.usd is None else usage.usd
        confidence = result.metadata.get("confidence") or 0.0
        return Outcome(score, result.ok, self._mark(result), confidence, usd, usage.tokens)

    def _mark(self, result: PatternResult) -> Hashable:
        """As `Vote` counts it."""
        if not result.ok or self.key is None:
            return (result.ok and conclusion(result.answer)) or None
        try:
            return countable(self.key(result.answer))
        except Exception:
            return None


def _saved(span: Span, caches: list[Cache]) -> Iterator[Usage]:
    """What the calls that came from the cache cost when they were made."""
    if span.cached:
        replies = (cache.original((span.details or {})["sample"]) for cache in caches)
        yield next((reply.usage for reply in replies if reply), NOTHING)
    for entry in span.entries:
        yield from _saved(entry, caches)
