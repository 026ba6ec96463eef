"""The search behind `tune`: a race in which candidates run on more and more of the cases.

After each round, those that cannot win drop out. `Rule` says what the evidence supports, `Search`
holds the race, and `Trials` does the real runs. A candidate is always judged against the user's own
pattern on the same cases, and in doubt the user's pattern stays.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import attrs

from brain.evals._batch.run import Batch, Options
from brain.evals._batch.spending import Series
from brain.evals._cases import Case
from brain.evals._score.evaluate import evaluate_all
from brain.evals._score.report import Report, saved_by_cache
from brain.evals._tune.candidates import (
    Ballot,
    Candidate,
    Cascade,
    Outcome,
    Variant,
    parts_of,
    parts_to_run,
)
from brain.patterns import PatternResult, Runner
from brain.patterns._debate import conclusion, countable

# The margins, in standard errors, for 95% and 99% confidence. The best of many candidates looks
# better than it is, so a claim to be better needs the wider one. So does a vote on its own: there
# are hundreds of those, and none has the user's pattern to fall back on.
_SURE, _VERY_SURE = 1.64, 2.33
_CHEAPER = 0.95  # a smaller saving is not worth any risk


class Standing(NamedTuple):
    """How a candidate compares with the user's pattern, on the same cases."""

    candidate: Candidate
    gain: float  # the mean difference in score
    variance: float  # of that difference, from case to case
    span: float  # from the lowest score to the highest
    cases: int
    cost: float  # as a multiple of the cost of the user's pattern

    def error(self, cases: float | None = None) -> float:
        """The standard error of `gain`, or what it would be with this many `cases`.

        Half a win and half a loss are added, since a sample may have missed the rare ones.
        """
        cases = cases or self.cases
        return math.sqrt((self.variance + self.span**2 / cases) / cases)

    @property
    def is_better(self) -> bool:
        return self.gain > _VERY_SURE * self.error()


@attrs.frozen
class Rule:
    """Decides which candidate the evidence supports, and which are worth running further."""

    tolerance: float
    max_cost: float | None
    is_free: bool = False  # no call costs money, so a better candidate may use more tokens

    @property
    def limit(self) -> float:
        """The most that a pick may cost, as a multiple of the cost of the user's pattern."""
        return self.max_cost or (math.inf if self.is_free else 1.0)

    def pick(self, standings: list[Standing]) -> Standing | None:
        """The candidate to recommend, or None to keep the user's own pattern."""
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
        """The fewest cases with which some candidate would be picked, if it went on as so far."""
        within = [each for each in standings if each.cost <= self.limit + 1e-9]
        # A cheaper one is taken to be no more than equal, since a lead may be luck.
        cheaper = [each._replace(gain=min(each.gain, 0)) for each in within if each.cost < _CHEAPER]
        cases = float(max((each.cases for each in within), default=1))
        while (cases := cases * 1.1) < 1e6:
            is_any_better = any(each.gain > _VERY_SURE * each.error(cases) for each in within)
            if is_any_better or any(self._is_as_good(each, cases) for each in cheaper):
                return math.ceil(cases)
        return None

    def by_promise(self, standings: list[Standing]) -> list[Standing]:
        """Those that may yet be picked, in the order in which they deserve more cases.

        First come those that nothing beats on both cost and promise, then those that only these
        beat, and so on.
        """
        floor = -self.tolerance
        if self.max_cost:
            within = [each.gain - each.error() for each in standings if each.cost <= self.limit]
            floor = max(within, default=-math.inf)
        hopeful = [each for each in standings if each.gain + _VERY_SURE * each.error() >= floor]
        bests: list[float] = []  # the highest promise so far in each Pareto front
        ranked = []
        for each in sorted(hopeful, key=lambda each: (each.cost, -self._promise(each))):
            promise = self._promise(each)
            front = next((n for n, best in enumerate(bests) if promise > best), len(bests))
            bests[front : front + 1] = [promise]
            ranked.append(((front, -promise), each))
        return [each for _, each in sorted(ranked, key=lambda pair: pair[0])]

    def _promise(self, each: Standing) -> float:
        """With `max_cost`, its gain. Otherwise how surely it is within the tolerance."""
        return each.gain if self.max_cost else (each.gain + self.tolerance) / each.error()

    def _is_as_good(self, each: Standing, cases: float | None = None) -> bool:
        """Whether it is cheaper and, with confidence, within the tolerance."""
        errors = _VERY_SURE if isinstance(each.candidate, Ballot) else _SURE
        return each.cost < _CHEAPER and each.gain - errors * each.error(cases) >= -self.tolerance


# For each round: the share of the cases that is reached, and what all its candidates may cost
# together, as a multiple of the cost of the user's pattern.
_ROUNDS = ((1 / 8, math.inf), (1 / 4, 7.0), (1 / 2, 4.5), (1, 3.0))
_PROBES = (1, 4)  # the cases of two first rounds, which only drop models that cost far too much
_CONFIDENCES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_MOST_VOTERS, _MOST_FINALISTS = 20, 5


@attrs.define
class Search:
    """The state of the race.

    Attributes:
        count: The number of training cases.
        run: `run(candidate, start, stop)` gives the candidate's outcomes on those cases.
        given_rule: The rule from the user's arguments. `rule` adds whether the calls are free.
        key: What a vote counts of an answer.
        outcomes: Those of each candidate that was really run, from the first case on.
        survivors: The candidates that have been run on the first `reached` cases.
        tried: Every candidate that was judged, whether it was run or predicted.
    """

    yours: Variant
    count: int
    run: Callable[[Candidate, int, int], list[Outcome]]
    given_rule: Rule
    key: Callable[[str], Hashable] | None
    outcomes: dict[Candidate, list[Outcome]] = attrs.Factory(dict)
    survivors: list[Candidate] = attrs.Factory(list)
    reached: int = 0
    tried: set[Candidate] = attrs.Factory(set)
    _trusts_predictions: bool = True  # until too many predicted picks fail when run
    _dollars: float = 0.0  # the cost of all the outcomes, so NaN if any price is unknown

    @property
    def unit(self) -> str:
        """What cost is counted in: dollars, or tokens if any price is unknown or all are free."""
        return "usd" if self._dollars > 0 else "tokens"

    @property
    def rule(self) -> Rule:
        return attrs.evolve(self.given_rule, is_free=self._dollars == 0)

    def race(self, entrants: list[Candidate], scale: float = 1.0) -> None:
        """Race these. Those that last join `survivors`. `scale` multiplies a round's allowance."""
        earlier, standings = list(self.survivors), list[Standing]()
        rounds = [(max(10, math.ceil(share * self.count)), room) for share, room in _ROUNDS]
        for size, room in [*((size, math.inf) for size in _PROBES), *rounds]:
            if room < math.inf:
                entrants = self._admitted(standings, entrants, room * scale)
            for each in (self.yours, *entrants):
                self._run_up_to(each, size)
            alone = self._standings(entrants, size)
            entrants = [each.candidate for each in alone if self._is_affordable(each)]
            if size not in _PROBES:  # one that never answers is cheap, but no candidate
                entrants = [e for e in entrants if any(run.ok for run in self.outcomes[e])]
            if size >= self.reached:
                self.survivors, self.reached = earlier + entrants, size
            if size not in _PROBES and size < self.count:
                standings = self._with_combinations(earlier + entrants, size)
            elif size == self.count:
                return

    def standings(self) -> list[Standing]:
        """The standings of the survivors, and of the votes and cascades made from them."""
        is_past_probes = self.reached > max(_PROBES)
        found = self._with_combinations(self.survivors, self.reached) if is_past_probes else []
        return [s for s in found if self._trusts_predictions or s.candidate in self.outcomes]

    def leaders(self) -> list[Standing]:
        """The variants that lasted, the best first."""
        variants: list[Candidate] = [each for each in self.survivors if isinstance(each, Variant)]
        return sorted(self._standings(variants, self.reached), key=lambda s: (-s.gain, s.cost))

    def confirm(self) -> None:
        """Really run the pick, if it was only predicted. That may change the pick."""
        for _ in range(_MOST_FINALISTS):
            pick = self.rule.pick(self.standings())
            if pick is None or pick.candidate in self.outcomes:
                return
            self._run_up_to(pick.candidate, self.count)
        self._trusts_predictions = False

    def _run_up_to(self, candidate: Candidate, size: int) -> None:
        """Run it on those of the first `size` cases that it has not had yet."""
        known = self.outcomes.get(candidate, [])
        if len(known) < size:
            new = self.run(candidate, len(known), size)
            self.outcomes[candidate] = known + new
            self._dollars += sum(each.usd for each in new)

    def _is_affordable(self, each: Standing) -> bool:
        """Whether its cost may be within the limit, allowing for chance on few cases.

        A setting that costs more stays in, so that the user hears what it would buy.
        """
        is_setting = isinstance(each.candidate, Variant) and not each.candidate.swaps_model
        if is_setting and self.given_rule.max_cost is None:
            return True
        return each.cost <= self.rule.limit * (1 + 2 / math.sqrt(each.cases))

    def _admitted(
        self, standings: list[Standing], entrants: list[Candidate], room: float
    ) -> list[Candidate]:
        """The entrants for the next round: those that the most promising candidates need.

        Together they may cost `room` times the user's pattern, but the first two always fit.
        """
        rule, admitted = self.rule, set[Candidate]()
        costs = {each.candidate: each.cost for each in standings if each.candidate in entrants}
        room *= max(1, rule.max_cost or 1)
        for each in rule.by_promise(standings):
            more = admitted | (costs.keys() & parts_to_run(each.candidate))
            if len(more) <= 2 or math.fsum(costs[member] for member in more) <= room:
                admitted = more
        return [each for each in entrants if each in admitted]

    def _with_combinations(self, members: list[Candidate], size: int) -> list[Standing]:
        """The standings of `members`, and of the affordable combinations of them."""
        alone = self._standings(members, size)
        joined = self._standings(list(self._combinations(alone)), size)
        self.tried.update(each.candidate for each in alone + joined)
        return alone + [each for each in joined if self._is_affordable(each)]

    def _combinations(self, alone: list[Standing]) -> Iterator[Candidate]:
        """The votes and cascades that can be made from these candidates."""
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
        yours, cost_of = self.outcomes[self.yours][:size], operator.attrgetter(self.unit)
        scores = {each.score for outcomes in self.outcomes.values() for each in outcomes}
        span = max(1.0, max(scores) - min(scores))
        your_cost = math.fsum(map(cost_of, yours))
        found = []
        for candidate in candidates:
            outcomes = self._outcomes_of(candidate, size)
            gaps = [own.score - your.score for own, your in zip(outcomes, yours, strict=True)]
            gain = sum(gaps) / size
            variance = sum((gap - gain) ** 2 for gap in gaps) / max(1, size - 1)
            cost = math.fsum(map(cost_of, outcomes))
            ratio = cost / your_cost if your_cost else math.inf if cost else 1.0
            found.append(Standing(candidate, gain, variance, span, size, ratio))
        return found

    def _outcomes_of(self, candidate: Candidate, size: int) -> list[Outcome]:
        """Its outcomes on the first `size` cases: real ones if it was run, else predicted."""
        if isinstance(candidate, Variant) or candidate in self.outcomes:
            return self.outcomes[candidate][:size]
        parts = [self._outcomes_of(part, size) for part in parts_of(candidate)]
        return list(map(candidate.outcome, *parts))


class TotalUsedUp(Exception):
    """`total=` has run out, so the search ends with what it knows."""


@attrs.define
class Trials:
    """Really runs candidates, under one total.

    They share a cache, so a model call that several of them make is paid for once.

    Attributes:
        cases: The training cases.
        cache: Where calls are kept, or None if the workers have no such place in common.
        failures: Each candidate's errors, for the notes of the result.
    """

    cases: list[Case]
    scorer: Any
    key: Callable[[str], Hashable] | None
    cache: Any
    series: Series
    options: Options
    failures: dict[Candidate, list[str]] = attrs.Factory(dict)

    def outcomes(self, candidate: Candidate, start: int, stop: int) -> list[Outcome]:
        report = self.report(candidate.pattern, self.cases[start:stop])
        if failures := report.failures:
            self.failures.setdefault(candidate, []).extend(each.error or "" for each in failures)
        return list(map(self._outcome, report.results, report.scores))

    def report(self, pattern: Any, cases: list[Case]) -> Report:
        """Evaluate one pattern, with the shared cache."""
        return self.reports([Runner(pattern, cache=self.cache)], cases)[0]

    def reports(self, patterns: list[Any], cases: list[Case]) -> list[Report]:
        """Evaluate patterns as they are. Raises `TotalUsedUp` if the total stopped a run."""
        before = self.series.spent
        reports = evaluate_all(patterns, cases, self.scorer, 1, self.options, self.series)
        # Count again from the reports, since a scorer function may call a model outside any batch.
        self.series.spent = sum((each.usage + each.judge_usage for each in reports), before)
        if self.series.ran_out:
            raise TotalUsedUp
        return reports

    def ask(self, pattern: Any, task: str) -> PatternResult:
        """Run another pattern on one task. It counts towards the total, but has no `budget=`."""
        options: Options = {**self.options, "budget": None}
        batch = Batch([pattern], options, is_measured=True, series=self.series)
        [result] = batch.results([(0, task)])
        if self.series.ran_out:
            raise TotalUsedUp
        return result

    def _outcome(self, result: PatternResult, score: float) -> Outcome:
        usage = result.usage + saved_by_cache(result.trace)
        usd = math.nan if usage.usd is None else usage.usd
        confidence = result.metadata.get("confidence") or 0.0
        return Outcome(score, result.ok, self._choice(result), confidence, usd, usage.tokens)

    def _choice(self, result: PatternResult) -> Hashable:
        """What a `Vote` would count this answer as, or None if it would not count it."""
        if not result.ok or self.key is None:
            return (result.ok and conclusion(result.answer)) or None
        try:
            return countable(self.key(result.answer))
        except Exception:
            return None
