"""The search behind `tune`: a race on the search cases, and then the test on the held-out ones.

In the race, candidates run on more and more cases, and those that cannot win drop out. `Search`
decides what to run, and `Trials` runs it. A candidate is always set against the user's own pattern
on the same cases.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from brain.evals._tune.candidates import Candidate, Combination, Outcome, Variant, voters_of
from brain.evals._tune.rule import Rule, Standing
from brain.evals._tune.trials import Trials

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
        survivors: The candidates that have run on all the search cases.
        standings: The latest on the search cases, of every candidate that was run or predicted.
        tested: The standings on the held-out cases, in the order of the test.
    """

    trials: Trials
    cases: range
    rule: Rule
    survivors: list[Candidate] = attrs.Factory(list)
    standings: dict[Candidate, Standing] = attrs.Factory(dict)
    tested: list[Standing] = attrs.Factory(list)
    _outcomes: dict[Candidate, list[Outcome]] = attrs.Factory(dict)  # on the search cases

    def race(self, entrants: list[Candidate], share: float) -> None:
        """Race these, on this `share` of what may still be spent. Those that last survive."""
        size, yours, outcomes = len(self.cases), self.trials.tree.yours, self._outcomes
        first, reserve = [yours] * (yours not in outcomes), _KEPT_FOR_TEST * len(self.trials.cases)
        reserve += max(0, self._allowance() - reserve) * (1 - share)
        stops = sorted({0, 1, min(4, size), size // 4, size // 2, size})
        for start, stop in itertools.pairwise(stops):
            if outcomes.keys() >= {*entrants}:
                # A round may spend half of what is left, and the last one all of it.
                room = (self._allowance() - reserve) / (stop - start) / (1 + (stop < size))
                entrants = self._admitted(entrants, room)
            for each in first + entrants:
                if new := self.trials.outcomes(each, self.cases[start:stop]):
                    outcomes.setdefault(each, []).extend(new)
            self.rule = attrs.evolve(self.rule, is_free=self.trials.dollars == 0)
            entrants = [e for e in entrants if e not in outcomes or self._may_win(self._judged(e))]
        self.survivors += [each for each in entrants if each in outcomes]

    def test(self) -> None:
        """Test the candidates in their order on the held-out cases, until one fails."""
        everyone, rule = [*map(self._judged, [*self.survivors, *self._combinations()])], self.rule
        held_out = range(self.cases.stop, len(self.trials.cases))
        # If none can be picked, the best is still tested, so that the user hears what it does.
        order = rule.order(everyone, len(held_out)) or sorted(everyone, key=by_gain)[:1]
        while len(order) > 1 and self._cost_of(order) * len(held_out) > self._allowance():
            del order[(len(order) - 1) // 2]
        if all(map(rule.is_hopeless, order)):
            held_out = held_out[: len(self.cases)]
        yours = self.trials.outcomes(self.trials.tree.yours, held_out)
        for before in order if yours else ():
            own, floor = self.trials.outcomes(before.candidate, held_out), rule.floor(before)
            now = self._standing(before.candidate, own, own, yours)
            if not now.proves(floor):
                self.tested.append(now._replace(stage="failed", at_least=now.lower_bound()))
                return
            bound = max(floor, now.lower_bound()) if before is order[-1] else floor
            fits = (
                before.cost <= rule.limit and rule.may_afford(now) and (now.cost < 1 or bound >= 0)
            )
            self.tested.append(
                now._replace(stage="passed" if fits else "too costly", at_least=bound)
            )

    def _allowance(self) -> float:
        """What candidates may still cost, in runs of the user's pattern."""
        trials, cost_of = self.trials, operator.attrgetter(self.trials.unit)
        yours, count = self._outcomes.get(trials.tree.yours, []), len(trials.cases)
        paid = cost_of(trials.series.spent - trials.judged) or 0
        spent = paid * len(yours) / (sum(map(cost_of, yours)) or math.inf) + count - len(yours)
        return float(_MOST_SPENT * count * max(1, self.rule.max_cost or 1) - spent)

    def _cost_of(self, order: list[Standing]) -> float:
        """The most that running these costs. Combinations share the calls of their voters."""
        ran = {each.candidate for each in order}
        parts = {part for c in ran for part in ([c] if c in self._outcomes else voters_of(c))}
        return sum(self.standings[part].cost for part in parts)

    def _admitted(self, entrants: list[Candidate], room: float) -> list[Candidate]:
        """The best of them, and of the next best each that still fits in `room`."""
        admitted: list[Candidate] = []
        for each in self._least_beaten(entrants):
            if each.cost <= room or not admitted:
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

        A setting that costs more stays in, so that the user hears what it would buy.
        """
        candidate, own = each.candidate, self._outcomes[each.candidate]
        is_setting = isinstance(candidate, Variant) and not candidate.swaps_model
        if not (self.rule.may_afford(each) or (is_setting and self.rule.max_cost is None)):
            return False
        once = self._outcomes[voters_of(candidate)[0]]
        if own is not once and [run.choice for run in own] == [run.choice for run in once]:
            return False  # asking several times has changed no answer
        is_voter = not is_setting and any(run.score > self.trials.lowest for run in own)
        is_useful = any(run.ok for run in own) and (is_voter or not self.rule.is_hopeless(each))
        return is_useful or len(own) < min(_FEWEST_TO_LOSE, len(self.cases))

    def _combinations(self) -> Iterator[Candidate]:
        """The votes and cascades that can be made of the survivors."""
        yours, limit = self.trials.tree.yours, self.rule.limit
        swaps = [each for each in self.survivors if isinstance(each, Variant) and each.swaps_model]
        for each, least in itertools.product(swaps, _CONFIDENCES):
            if any(run.confidence if least else not run.ok for run in self._outcomes[each]):
                yield Combination((each,), agree=1, confidence=least)
        voters = self._least_beaten(swaps)[:_MOST_VOTERS]
        voters += [self._judged(yours)] if swaps and limit > 1 else []
        voters.sort(key=lambda each: each.cost)
        for size, agree in (2, 2), (3, 2), (3, 3), (3, None):
            for first, second, *third in itertools.combinations(voters, size):
                # The two cheapest are always asked, and the better of them breaks a tie.
                group = (*sorted([first, second], key=by_gain), *third)
                chosen: Any = tuple(each.candidate for each in group)
                if first.cost + second.cost < limit and not (agree and yours in chosen):
                    yield Combination(chosen, agree)

    def _judged(self, candidate: Candidate) -> Standing:
        """Its standing on the search cases that it has had, real or predicted. It is also kept."""
        yours = self._outcomes[self.trials.tree.yours]
        own = asked = self._outcomes.get(candidate, [])
        if not own and isinstance(candidate, Combination):
            runs = [*map(candidate.predict, yours, *(self._outcomes[v] for v in candidate.voters))]
            own, asked = [run[0] for run in runs], [each for run in runs for each in run[1]]
        self.standings[candidate] = self._standing(candidate, own, asked, yours[: len(own)])
        return self.standings[candidate]

    def _standing(
        self, candidate: Candidate, own: list[Outcome], asked: list[Outcome], yours: list[Outcome]
    ) -> Standing:
        """Where the scorer failed, the candidate gets the lowest score and yours the highest."""
        low, high, gaps = self.trials.lowest, self.trials.highest, Counter[float]()
        pairs = Counter((mine.score, your.score) for mine, your in zip(own, yours, strict=True))
        for (mine, your), n in pairs.items():
            share = (max(low, mine) - min(high, your)) / (high - low)  # these pass over a NaN
            # Rounded down, so that there are few distinct gaps and no bound is too high.
            gaps[math.floor(round(share * 1000, 6)) / 1000 * (high - low)] += n
        cost, base = (sum(map(operator.attrgetter(self.trials.unit), o)) for o in (asked, yours))
        ratio = round(cost / base, 9) if base else math.inf if cost else 1.0
        own_share = sum(map(operator.is_not, own, yours)) / len(own)
        return Standing(candidate, gaps, high - low, ratio, own_share)


def by_gain(each: Standing) -> tuple[float, float]:
    return -each.gain, each.cost
