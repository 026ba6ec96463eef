"""The search behind `tune`: a race on the search cases, and then the test on the held-out ones.

In the race, candidates run on more and more cases, and those that cannot win drop out. `Search`
decides what to run, and `Trials` runs it. A candidate is always set against the user's own pattern
on the same cases.
"""

from __future__ import annotations

import bisect
import cmath
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from brain.evals._tune.candidates import (
    NO_ANSWER,
    Candidate,
    Combination,
    Outcome,
    Variant,
    voters_of,
)
from brain.evals._tune.trials import Trials

# What the cases prove about a candidate, and in which order the candidates are tested.
#
# Each candidate has a floor: the least that it may gain over the user's pattern. The search cases
# fix an order, and the held-out cases then test each candidate against its floor, until one fails.
# Those that passed are known to reach their floors, and the last one tested its own lower bound.
#
# To say anything false, the test must overrate the first candidate that is truly below its floor,
# or the last one if none is. That is one test at 5%, however many candidates there are. Nothing
# else in this package bears on that: the search and the order only decide how much is saved.


_RISK = 0.05  # that a lower bound is too high
_CHEAPER = 0.95  # a smaller saving is not worth any loss of score
# Each step of the order is the safest candidate with this share of the most that looks possible.
_STEPS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 1)
_SPACING = 0.15  # of the points at which `is_mean_above` integrates, on a log scale
_POINTS = [math.exp(_SPACING * n) for n in range(-90, 70)]


def is_mean_above(floor: float, counts: Mapping[float, float], worst: float = -1) -> bool:
    """Gaffke's test at 5%, for values from `worst` up. `counts` says how often each was seen.

    It adds one worst value, since a sample may have missed those. Then it gives each value a random
    exponential weight, and asks whether the weighted mean is above `floor` 95% of the time. That
    holds its level for any distribution and any number of values. For two distinct values it is the
    exact binomial test.
    """
    if floor <= worst:
        return True
    terms = [(value - floor, n) for value, n in [*counts.items(), (worst, 1)]]
    spread = math.sqrt(sum(n * term**2 for term, n in terms))
    margin = sum(n * term for term, n in terms) / spread
    if not 0 < margin < 5:  # too clear to need the integral, by Cantelli's inequality
        return margin > 0
    # Gil-Pelaez's formula gives the chance from the weighted sum's characteristic function.
    logs = (sum(n * cmath.log(1 - 1j * at * term / spread) for term, n in terms) for at in _POINTS)
    return 0.5 - sum(cmath.exp(-log).imag for log in logs) * _SPACING / math.pi <= _RISK


class Standing(NamedTuple):
    """How a candidate compares with the user's pattern, on the same cases.

    Without a scorer, a case scores 1 if the answer agrees with that of the user's pattern.

    Attributes:
        gaps: How often each difference in score occurred.
        span: From the lowest score to the highest.
        cost: As a multiple of the cost of the user's pattern.
        own_share: The share of the cases that it does not hand on to the user's pattern.
        stage: Once it is tested, `"passed"`, `"failed"` or `"too costly"`.
        at_least: What the test has proved it to gain.
    """

    candidate: Candidate
    gaps: Counter[float]
    span: float
    cost: float
    own_share: float
    stage: str = "searched"
    at_least: float = math.nan

    @property
    def gain(self) -> float:
        return sum(gap * n for gap, n in self.gaps.items()) / self.gaps.total()

    def margin(self, floor: float) -> float:
        """By how many standard errors it seems to be above `floor`.

        Half a loss is added, since few cases miss the rare ones. It weighs less for a cascade that
        often hands on, so that of those with no loss so far the most careful comes first.
        """
        cases, loss = self.gaps.total(), self.own_share / 2
        squares = sum(gap**2 * n for gap, n in self.gaps.items()) + loss * self.span**2
        total = self.gain * cases - loss * self.span
        return (total - floor * cases) / math.sqrt(max(1e-9, squares - total**2 / (cases + 1)))

    def proves(self, floor: float, times: float = 1) -> bool:
        """Whether its cases prove a gain above `floor`, or would if there were `times` as many."""
        return is_mean_above(floor, {gap: n * times for gap, n in self.gaps.items()}, -self.span)

    def lower_bound(self) -> float:
        """The most that its cases prove it to gain, to a thousandth of the span."""
        floors = [round(self.span * n / 1000, 9) for n in range(-1000, 1001)]
        return floors[bisect.bisect(floors, False, key=lambda floor: not self.proves(floor)) - 1]


def by_gain(each: Standing) -> tuple[float, float]:
    return -each.gain, each.cost


@attrs.frozen
class Rule:
    """What the user wants of a pick."""

    tolerance: float  # the score that a cheaper one may lose. Infinite if only `max_cost` counts
    max_cost: float | None
    is_free: bool = False  # no call costs money, so a better candidate may use more tokens

    @property
    def limit(self) -> float:
        """The most that a pick may cost, as a multiple of the cost of the user's pattern."""
        return self.max_cost or (math.inf if self.is_free else 1.0)

    def may_afford(self, each: Standing) -> bool:
        """Whether its cost may be within the limit, allowing for chance on few cases."""
        return each.cost <= self.limit * (1 + 2 / math.sqrt(each.gaps.total()))

    def too_costly(self, standings: Iterable[Standing]) -> list[Standing]:
        """The best of those that look clearly better than yours but cost too much, if any does."""
        found = (each for each in standings if each.cost > self.limit and each.margin(0) > 2)
        return sorted(found, key=by_gain)[:1]

    def floor(self, each: Standing) -> float:
        """The least that it must gain."""
        return -self.tolerance if each.cost < _CHEAPER or self.limit < 1 else 0

    def worth(self, each: Standing) -> float:
        """Its saving plus twice its gain. Under `max_cost`, a clear gain outweighs any saving."""
        weight = 100 if self.max_cost and each.margin(0) > 2 else 2
        saving = 1 - each.cost if each.cost < _CHEAPER else 0
        return saving + max(0, each.gain) / each.span * weight

    def is_hopeless(self, each: Standing) -> bool:
        return each.gain < self.floor(each) and each.margin(self.floor(each)) < -3

    def order(self, standings: list[Standing], held_out: int) -> list[Standing]:
        """The candidates to test on so many cases, from the safest to the one worth most."""
        within = [each for each in standings if each.cost <= self.limit]
        if self.tolerance == math.inf:
            return sorted(within, key=by_gain)[:1]
        # The safest first. Of two that look equally safe, the costlier is taken to be the safer.
        safest = [each for each in within if self.worth(each)]
        safest.sort(key=lambda each: (-each.margin(self.floor(each)), -each.cost))
        best = max((s for s in safest if s.gain >= self.floor(s)), key=self.worth, default=None)
        if best is None:
            return safest[:1]
        steps = [next(s for s in safest if self.worth(s) >= n * self.worth(best)) for n in _STEPS]
        # With too few cases even a flawless one fails, and then the best is the one to tell of.
        can_prove_equal = is_mean_above(-self.tolerance, {0: held_out}, -best.span)
        found = {each.candidate: each for each in steps if can_prove_equal or each.gain > 0}
        return [*found.values()] or [best]


# What may be spent, in evaluations of the user's pattern on all the cases: in all, and of that on
# the test. The first is under 8, since the next round's cost is only an estimate.
_MOST_SPENT, _KEPT_FOR_TEST = 7.5, 2.5
_CONFIDENCES = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_MOST_VOTERS = 7  # of the combinations of more, the one that looks best has too often been lucky
_FEWEST_TO_LOSE = 10  # cases, before a candidate is dropped for its answers


@attrs.define
class Search:
    """The state of the race and of the test.

    Attributes:
        cases: The places of the search cases among those of `trials`. The held-out ones follow.
        rule: What the user wants.
        caps: The limits of the budget of one run, by their names.
        survivors: The candidates that have run on all the search cases.
        standings: The latest on the search cases, of every candidate that was run or predicted.
        tested: The standings on the held-out cases, in the order of the test.
    """

    trials: Trials
    cases: range
    rule: Rule
    caps: dict[str, float]
    survivors: list[Candidate] = attrs.Factory(list)
    standings: dict[Candidate, Standing] = attrs.Factory(dict)
    tested: list[Standing] = attrs.Factory(list)
    is_yours_tested: bool = False
    _outcomes: dict[Candidate, list[Outcome]] = attrs.Factory(dict)  # on the search cases

    def begin(self) -> bool:
        """Start at a case that the user's pattern answers, if any. A failure shows no true cost."""
        yours = self.trials.tree.yours
        while self.cases:
            self._outcomes[yours] = self.trials.outcomes(yours, self.cases[:1])
            if any(run.ok for run in self._outcomes[yours]):
                break
            self.cases = self.cases[1:]
        return bool(self.cases)

    def race(self, entrants: list[Candidate], share: float) -> None:
        """Race these, on this `share` of what may still be spent. Those that last survive."""
        size, yours, outcomes = len(self.cases), self.trials.tree.yours, self._outcomes
        is_first, reserve = len(outcomes) == 1, _KEPT_FOR_TEST * len(self.trials.cases)
        reserve += max(0, self._allowance() - reserve) * (1 - share)
        # Each round takes the entrants that are left up to the next of these numbers of cases.
        stops = sorted({0, 1, min(4, size), size // 4, size // 2, size})
        for start, stop in itertools.pairwise(stops):
            if start:  # a round may spend half of what is left, and the last one all of it
                room = (self._allowance() - reserve) / (stop - start) / (1 + (stop < size))
                entrants = self._admitted(entrants, room)
            for each in [yours] * (is_first and start > 0) + entrants:
                found = self.trials.outcomes(each, self.cases[start:stop])
                outcomes.setdefault(each, []).extend(found)
            self.rule = attrs.evolve(self.rule, is_free=self.trials.dollars == 0)
            entrants = [each for each in entrants if self._may_win(self._update(each))]
        self.survivors += entrants

    def test(self) -> None:
        """Test the candidates in their order on the held-out cases, until one fails."""
        everyone, rule = [*map(self._update, [*self.survivors, *self._combinations()])], self.rule
        held_out = range(self.cases.stop, len(self.trials.cases))
        allowance = max(self._allowance(), len(held_out))  # one that is cheaper is always tested
        order = rule.order(everyone, len(held_out)) or rule.too_costly(everyone)
        # If the test would cost too much, thin out its middle, and keep the safest and the best.
        while (cost := sum(each.cost for each in order)) * len(held_out) > allowance and order[1:]:
            del order[(len(order) - 1) // 2]
        # Where no pick is in sight, a few cases are enough to show the user how things stand.
        most = len(self.cases) if all(map(rule.is_hopeless, order)) else len(held_out)
        held_out = held_out[: max(2, int(min(most, allowance / (cost or 1e-9))))]
        yours, runs = self.trials.outcomes(self.trials.tree.yours, held_out), []
        self.is_yours_tested = any(run.ok for run in yours)
        for each in order if self.is_yours_tested else ():
            runs.append(self.trials.outcomes(each.candidate, held_out, is_tested=True))
            # All are judged again, since these runs may have shown a wider range of scores.
            self.tested = list(self._verdicts(order, runs, yours))
            if self.tested[-1].stage == "failed":
                return

    def _verdicts(
        self, order: list[Standing], runs: list[list[Outcome]], yours: list[Outcome]
    ) -> Iterator[Standing]:
        """The held-out standings of those that have `runs`, up to the first that fails."""
        for before, given in zip(order, runs, strict=False):
            now = self._standing(before.candidate, given, given, yours)
            floor = self.rule.floor(before)
            if not now.proves(floor):
                yield now._replace(stage="failed", at_least=now.lower_bound())
                return
            # Only the last in the order may claim more than its floor. See the note on floors.
            bound = max(floor, now.lower_bound()) if before is order[-1] else floor
            fits = now.cost <= self.rule.limit and (now.cost < 1 or bound >= 0)
            yield now._replace(stage="passed" if fits else "too costly", at_least=bound)

    def _allowance(self) -> float:
        """What candidates may still cost, in runs of the user's pattern."""
        trials, cost_of = self.trials, operator.attrgetter(self.trials.unit)
        yours, count = self._outcomes[trials.tree.yours], len(trials.cases)
        spent = cost_of(trials.paid) / (sum(map(cost_of, yours)) / len(yours) or math.inf)
        to_come = count - len(yours)  # the runs that the user's pattern has yet to make
        return float(_MOST_SPENT * count * max(1, self.rule.max_cost or 1) - spent - to_come)

    def _admitted(self, entrants: list[Candidate], room: float) -> list[Candidate]:
        """The best that together fit in `room`. If none does, one that costs no more than yours."""
        admitted: list[Candidate] = []
        for each in self._least_beaten(entrants):
            if each.cost <= (room if admitted else max(1, room)):
                admitted.append(each.candidate)
                room -= each.cost
        return admitted

    def _least_beaten(self, candidates: Iterable[Candidate]) -> list[Standing]:
        """Their standings, by how many others score more for no more cost, and then by cost."""
        found = [self.standings[each] for each in candidates]

        def rank(each: Standing) -> tuple[int, float]:
            return sum(o.gain > each.gain and o.cost <= each.cost for o in found), each.cost

        return sorted(found, key=rank)

    def _may_win(self, each: Standing) -> bool:
        """Whether it may yet be picked, alone or as a voter.

        With a scorer, a setting that costs more stays in, so that the user hears what it would buy.
        """
        candidate, outcomes = each.candidate, self._outcomes[each.candidate]
        is_setting = isinstance(candidate, Variant) and not candidate.swaps_model
        may_cost_more = is_setting and not (self.rule.max_cost or self.trials.is_agreement)
        if not (may_cost_more or self.rule.may_afford(each)):
            return False
        once = self._outcomes[voters_of(candidate)[0]]
        if outcomes is not once and [run.choice for run in outcomes] == [r.choice for r in once]:
            return False  # asking several times has changed no answer
        has_scored = any(r.score > self.trials.lowest or (r.ok and not each.gain) for r in outcomes)
        is_useful = has_scored and not (is_setting and self.rule.is_hopeless(each))
        return is_useful or len(outcomes) < min(_FEWEST_TO_LOSE, len(self.cases))

    def _combinations(self) -> Iterator[Candidate]:
        """The votes and cascades that can be made of the survivors."""
        yours, limit = self.trials.tree.yours, self.rule.limit
        swaps = [each for each in self.survivors if isinstance(each, Variant) and each.swaps_model]
        swaps = swaps if self.trials.tree.can_combine else []
        for each, least in itertools.product(swaps, _CONFIDENCES):
            if any(run.confidence if least else not run.ok for run in self._outcomes[each]):
                yield Combination((each,), agree=1, confidence=least)
        voters = self._least_beaten(swaps)[:_MOST_VOTERS]
        voters += [self._update(yours)] if swaps and limit > 1 else []
        voters.sort(key=lambda each: each.cost)
        for size, agree in (2, 2), (3, 2), (3, 3), (3, None):
            for first, second, *third in itertools.combinations(voters, size):
                # The two cheapest are always asked, and the better of them breaks a tie.
                group = (*sorted([first, second], key=by_gain), *third)
                chosen: Any = tuple(each.candidate for each in group)
                if first.cost + second.cost < limit and not (agree and yours in chosen):
                    yield Combination(chosen, agree)

    def _update(self, candidate: Candidate) -> Standing:
        """Work out and keep its standing on the search cases so far, real or predicted."""
        yours = self._outcomes[self.trials.tree.yours]
        given = paid = self._outcomes.get(candidate, [])
        if not given and isinstance(candidate, Combination):
            runs = [*map(candidate.predict, yours, *(self._outcomes[v] for v in candidate.voters))]
            given = [answer if self._is_within_caps(asked) else NO_ANSWER for answer, asked in runs]
            paid = [each for _, asked in runs for each in asked]
        self.standings[candidate] = self._standing(candidate, given, paid, yours[: len(given)])
        return self.standings[candidate]

    def _is_within_caps(self, asked: tuple[Outcome, ...]) -> bool:
        return not any(sum(getattr(o, n, 0) for o in asked) > most for n, most in self.caps.items())

    def _standing(
        self, candidate: Candidate, given: list[Outcome], paid: list[Outcome], yours: list[Outcome]
    ) -> Standing:
        """`given` has the answer that it gave to each case, and `paid` all that it asked for."""
        low, high, gaps = self.trials.lowest, self.trials.highest, Counter[float]()
        pairs = Counter((own.score, your.score) for own, your in zip(given, yours, strict=True))
        for (own, your), n in pairs.items():
            # `max` and `min` pass over a NaN in second place. So where the scorer failed, the
            # candidate gets the lowest score and yours the highest.
            share = (min(high, max(low, own)) - max(low, min(high, your))) / (high - low)
            # Rounded down, so that there are few distinct gaps and no bound is too high.
            gaps[math.floor(round(share * 1000, 6)) / 1000 * (high - low)] += n
        cost, base = (sum(map(operator.attrgetter(self.trials.unit), o)) for o in (paid, yours))
        ratio = round(cost / base, 9) if base else math.inf if cost else 1.0
        own_share = sum(map(operator.is_not, given, yours)) / len(given)
        return Standing(candidate, gaps, high - low, ratio, own_share)
