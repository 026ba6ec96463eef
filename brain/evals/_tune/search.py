"""Which candidate the evidence supports, and which are worth more of it.

A race: candidates run on more and more cases, and those that cannot win drop out.

Running candidates for real, with their calls shared, under one total.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import attrs

from brain._values.span import Span
from brain._values.usage import NOTHING, Usage
from brain.authoring._tree import patterns_in
from brain.evals._batch.run import Batch
from brain.evals._batch.spending import Series
from brain.evals._cases import Case
from brain.evals._score.evaluate import evaluate_all
from brain.evals._score.report import Report
from brain.evals._tune.candidates import (
    Ballot,
    Candidate,
    Cascade,
    Outcome,
    Variant,
    members_of,
    parts_of,
)
from brain.models._cache import Cache
from brain.patterns import PatternResult, Runner
from brain.patterns._debate import conclusion, countable

# Standard errors. The best of many candidates looks better than it is, so a gain needs more, and
# so does a plain vote: there are hundreds of them, and none has the user's pattern behind it.
_SURE, _VERY_SURE = 1.64, 2.33
_CHEAPER = 0.95  # a smaller saving is not worth any risk


class Standing(NamedTuple):
    """A candidate against the user's pattern, on the same cases."""

    candidate: Candidate
    gain: float  # the mean difference in score
    variance: float  # of that difference, from case to case
    span: float  # from the lowest score to the highest
    cases: int
    cost: float  # as a multiple

    def error(self, cases: float | None = None) -> float:
        """With half a win and half a loss added, since a sample may have missed the rare ones."""
        cases = cases or self.cases
        return math.sqrt((self.variance + self.span**2 / cases) / cases)

    @property
    def is_better(self) -> bool:
        return self.gain > _VERY_SURE * self.error()


@attrs.frozen
class Rule:
    tolerance: float
    max_cost: float | None
    is_free: bool = False  # no call costs money, so a better candidate may use more tokens

    @property
    def limit(self) -> float:
        """The most that a pick may cost."""
        return self.max_cost or (math.inf if self.is_free else 1.0)

    def pick(self, standings: list[Standing]) -> Standing | None:
        """None stands for the user's own pattern."""
        within = [each for each in standings if each.cost <= self.limit + 1e-9]
        better = [each for each in within if each.is_better]
        if self.max_cost and (choice := within if self.max_cost < 1 else better):
            return max(choice, key=lambda each: (each.gain - each.error(), -each.cost))
        if better:  # the cheapest of those that cannot be told from the top one
            top = max(better, key=lambda each: each.gain)
            fit = [each for each in better if each.gain >= top.gain - _SURE * top.error()]
        else:
            fit = [each for each in within if self._is_as_good(each)]
        return min(fit, key=lambda each: (each.cost, -each.gain), default=None)

    def cases_needed(self, standings: list[Standing]) -> int | None:
        """The fewest that would settle for some candidate, if it went on as it has so far."""
        within = [each for each in standings if each.cost <= self.limit + 1e-9]
        # A cheaper one is taken to be no more than equal, since a lead may be luck.
        hopes = [each._replace(gain=min(each.gain, 0)) for each in within if each.cost < _CHEAPER]
        cases = float(max((each.cases for each in within), default=1))
        while (cases := cases * 1.1) < 1e6:
            if any(self._is_as_good(each, cases) for each in hopes) or any(
                each.gain > _VERY_SURE * each.error(cases) for each in within
            ):
                return math.ceil(cases)
        return None

    def by_promise(self, standings: list[Standing]) -> list[Standing]:
        """Those that may yet be picked: the front of cost and promise, then the next front."""
        floor = -self.tolerance
        if self.max_cost:
            within = [each.gain - each.error() for each in standings if each.cost <= self.limit]
            floor = max(within, default=-math.inf)
        hopeful = [each for each in standings if each.gain + _VERY_SURE * each.error() >= floor]
        bests: list[float] = []  # the most promise so far in each front
        ranked = []
        for each in sorted(hopeful, key=lambda each: (each.cost, -self._promise(each))):
            promise = self._promise(each)
            front = next((n for n, best in enumerate(bests) if promise > best), len(bests))
            bests[front : front + 1] = [promise]
            ranked.append(((front, -promise), each))
        return [each for _, each in sorted(ranked, key=lambda pair: pair[0])]

    def _promise(self, each: Standing) -> float:
        return each.gain if self.max_cost else (each.gain + self.tolerance) / each.error()

    def _is_as_good(self, each: Standing, cases: float | None = None) -> bool:
        errors = _VERY_SURE if isinstance(each.candidate, Ballot) else _SURE
        return each.cost < _CHEAPER and each.gain - errors * each.error(cases) >= -self.tolerance


# A share of the cases, and what those who run on it may cost together, as a multiple of the user's.
_ROUNDS = ((1 / 8, math.inf), (1 / 4, 7.0), (1 / 2, 4.5), (1, 3.0))
_PROBES = (1, 4)  # cases, which are enough to find a model far too costly
_CONFIDENCES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_MOST_VOTERS, _MOST_FINALISTS = 20, 5


@attrs.define
class Search:
    """`run(candidate, start, stop)` gives its outcomes on those of the `count` cases."""

    yours: Variant
    count: int
    run: Callable[[Candidate, int, int], list[Outcome]]
    given_rule: Rule
    key: Callable[[str], Hashable] | None
    outcomes: dict[Candidate, list[Outcome]] = attrs.Factory(dict)
    members: list[Candidate] = attrs.Factory(list)  # those that have been run to `reached`
    reached: int = 0
    tried: set[Candidate] = attrs.Factory(set)
    _trusts_sums: bool = True  # until too many that were worked out did otherwise when run
    _dollars: float = 0.0  # of all the outcomes, so NaN if any price is unknown

    @property
    def unit(self) -> str:
        """Dollars; or tokens, if any price is unknown or all are free."""
        return "usd" if self._dollars > 0 else "tokens"

    @property
    def rule(self) -> Rule:
        return attrs.evolve(self.given_rule, is_free=self._dollars == 0)

    def race(self, entrants: list[Candidate], thrift: float = 1.0) -> None:
        """Those that last to the end join `members`. `thrift` scales what a round may cost."""
        settled, standings = list(self.members), list[Standing]()
        rounds = [(max(10, math.ceil(share * self.count)), room) for share, room in _ROUNDS]
        for size, room in [*((size, math.inf) for size in _PROBES), *rounds]:
            if room < math.inf:
                entrants = self._admitted(standings, entrants, room * thrift)
            for each in (self.yours, *entrants):
                self._extend(each, size)
            alone = self._standings(entrants, size)
            entrants = [each.candidate for each in alone if self._is_affordable(each)]
            if size not in _PROBES:  # one that never answers is cheap, but no candidate
                entrants = [e for e in entrants if any(run.ok for run in self.outcomes[e])]
            if size >= self.reached:
                self.members, self.reached = settled + entrants, size
            if size not in _PROBES and size < self.count:
                standings = self._field(settled + entrants, size)
            elif size == self.count:
                return

    def standings(self) -> list[Standing]:
        field = self._field(self.members, self.reached) if self.reached > max(_PROBES) else []
        return [each for each in field if self._trusts_sums or each.candidate in self.outcomes]

    def leaders(self) -> list[Standing]:
        """The variants that lasted, the best first."""
        variants: list[Candidate] = [each for each in self.members if isinstance(each, Variant)]
        return sorted(self._standings(variants, self.reached), key=lambda s: (-s.gain, s.cost))

    def confirm(self) -> None:
        """Run the pick for real, if it was only worked out. That may change the pick."""
        for _ in range(_MOST_FINALISTS):
            pick = self.rule.pick(self.standings())
            if pick is None or pick.candidate in self.outcomes:
                return
            self._extend(pick.candidate, self.count)
        self._trusts_sums = False

    def _extend(self, candidate: Candidate, size: int) -> None:
        known = self.outcomes.get(candidate, [])
        if len(known) < size:
            new = self.run(candidate, len(known), size)
            self.outcomes[candidate] = known + new
            self._dollars += sum(each.usd for each in new)

    def _is_affordable(self, each: Standing) -> bool:
        """A setting that costs more stays in, so that the user hears what it would buy."""
        is_setting = isinstance(each.candidate, Variant) and not each.candidate.swaps_model
        if is_setting and self.given_rule.max_cost is None:
            return True
        return each.cost <= self.rule.limit * (1 + 2 / math.sqrt(each.cases))

    def _admitted(
        self, standings: list[Standing], entrants: list[Candidate], room: float
    ) -> list[Candidate]:
        """The entrants that the most promising candidates need. The first two always fit."""
        rule, admitted = self.rule, set[Candidate]()
        costs = {each.candidate: each.cost for each in standings if each.candidate in entrants}
        room *= max(1, rule.max_cost or 1)
        for each in rule.by_promise(standings):
            more = admitted | (costs.keys() & members_of(each.candidate))
            if len(more) <= 2 or math.fsum(costs[member] for member in more) <= room:
                admitted = more
        return [each for each in entrants if each in admitted]

    def _field(self, members: list[Candidate], size: int) -> list[Standing]:
        alone = self._standings(members, size)
        joined = self._standings(list(self._combinations(alone)), size)
        self.tried.update(each.candidate for each in alone + joined)
        return alone + [each for each in joined if self._is_affordable(each)]

    def _combinations(self, alone: list[Standing]) -> Iterator[Candidate]:
        voters: list[tuple[float, float, Variant]] = []
        for candidate, gain, *_, cost in alone:
            if isinstance(candidate, Ballot) and candidate.agree:
                yield Cascade(candidate, self.yours)
            elif isinstance(candidate, Variant) and candidate.swaps_model:
                voters.append((cost, gain, candidate))
                if not all(each.ok for each in self.outcomes[candidate]):
                    yield Cascade(candidate, self.yours)
                if any(each.confidence for each in self.outcomes[candidate]):
                    yield from (Cascade(candidate, self.yours, least) for least in _CONFIDENCES)
        voters = sorted(voters, key=lambda voter: -voter[1])[:_MOST_VOTERS]
        if (self.given_rule.max_cost or 0) > 1:
            voters.append((1.0, 0.0, self.yours))
        voters.sort(key=lambda voter: voter[0])
        for group in (*itertools.combinations(voters, 2), *itertools.combinations(voters, 3)):
            # The two cheapest are always asked, and the better of them breaks a tie.
            pair = sorted(group[:2], key=lambda voter: -voter[1])
            chosen = tuple(voter[2] for voter in (*pair, *group[2:]))
            if self.yours not in chosen:
                yield Cascade(Ballot(chosen, self.key, agree=2), self.yours)
            if len(chosen) == 3:
                yield Ballot(chosen, self.key)

    def _standings(self, candidates: list[Candidate], size: int) -> list[Standing]:
        yours, place = self.outcomes[self.yours][:size], Outcome._fields.index(self.unit)
        scores = {each.score for outcomes in self.outcomes.values() for each in outcomes}
        span = max(1.0, max(scores) - min(scores))
        your_cost = math.fsum(each[place] for each in yours)  # type: ignore[misc]
        found = []
        for candidate in candidates:
            outcomes = self._outcomes_of(candidate, size)
            gaps = [own.score - your.score for own, your in zip(outcomes, yours, strict=True)]
            gain = sum(gaps) / size
            variance = sum((gap - gain) ** 2 for gap in gaps) / max(1, size - 1)
            cost = math.fsum(each[place] for each in outcomes)  # type: ignore[misc]
            ratio = cost / your_cost if your_cost else math.inf if cost else 1.0
            found.append(Standing(candidate, gain, variance, span, size, ratio))
        return found

    def _outcomes_of(self, candidate: Candidate, size: int) -> list[Outcome]:
        if isinstance(candidate, Variant) or candidate in self.outcomes:
            return self.outcomes[candidate][:size]
        parts = [self._outcomes_of(part, size) for part in parts_of(candidate)]
        return list(map(candidate.outcome, *parts))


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
