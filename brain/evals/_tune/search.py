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
from brain.evals._tune.rule import Rule, Standing, is_mean_above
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
        given_rule: The rule from the user's arguments. `rule` fits it to the scores and prices.
        survivors: The candidates that have run on all the search cases.
        standings: The latest on the search cases, of every candidate that was run or predicted.
        tested: The standings on the held-out cases, in the order of the test.
        proved: For each that passed the test, what it is known to gain.
    """

    trials: Trials
    cases: range
    given_rule: Rule
    survivors: list[Candidate] = attrs.Factory(list)
    standings: dict[Candidate, Standing] = attrs.Factory(dict)
    tested: dict[Candidate, Standing] = attrs.Factory(dict)
    proved: dict[Candidate, float] = attrs.Factory(dict)
    _outcomes: dict[Candidate, list[Outcome]] = attrs.Factory(dict)  # on the search cases

    @property
    def rule(self) -> Rule:
        tolerance, trials = self.given_rule.tolerance, self.trials
        return Rule(tolerance / trials.span, self.given_rule.max_cost, is_free=trials.dollars == 0)

    def race(self, entrants: list[Candidate], share: float) -> None:
        """Race these, on this `share` of what may still be spent. Those that last survive."""
        size, yours, outcomes = len(self.cases), self.trials.tree.yours, self._outcomes
        is_first, reserve = yours not in outcomes, _KEPT_FOR_TEST * len(self.trials.cases)
        reserve += max(0, self._allowance() - reserve) * (1 - share)
        stops = sorted({0, 1, min(4, size), size // 4, size // 2, size})
        for start, stop in itertools.pairwise(stops):
            # A round may spend half of what is left, and the last one all of it.
            room = (self._allowance() - reserve) / (stop - start) / (1 + (stop < size))
            entrants = (
                self._admitted(entrants, room) if outcomes.keys() >= {*entrants} else entrants
            )
            for each in (yours, *entrants):
                is_due = each is not yours or is_first
                if is_due and (new := self.trials.outcomes(each, self.cases[start:stop])):
                    outcomes.setdefault(each, []).extend(new)
            entrants = [e for e in entrants if e not in outcomes or self._may_win(self._judged(e))]
        self.survivors += [each for each in entrants if each in outcomes]

    def test(self) -> None:
        """Test the candidates in their order on the held-out cases, until one fails."""
        everyone = list(map(self._judged, [*self.survivors, *self._combinations()]))
        held_out = range(self.cases.stop, len(self.trials.cases))
        # If none can be picked, the best is still tested, so that the user hears what it does.
        order = self.rule.order(everyone, len(held_out)) or sorted(everyone, key=by_gain)[:1]
        while len(order) > 1 and self._cost_of(order) * len(held_out) > self._allowance():
            del order[(len(order) - 1) // 2]
        if all(map(self.rule.is_hopeless, order)):
            held_out = held_out[: len(self.cases)]
        yours = self.trials.outcomes(self.trials.tree.yours, held_out)
        for each in order if yours else ():
            own = self.trials.outcomes(each.candidate, held_out)
            now = self.tested[each.candidate] = self._standing(each.candidate, own, own, yours)
            if (floor := self.rule.floor(each)) > -1 and not is_mean_above(floor, now.gaps):
                return
            self.proved[each.candidate] = max(floor, now.lower_bound() if each is order[-1] else -1)

    def pick(self) -> Standing | None:
        """Of those that passed and cost what they seemed to, the one worth most. Or None."""
        fit = (
            each
            for candidate, gain in self.proved.items()
            if self.standings[candidate].cost <= self.rule.limit
            and self._is_affordable(each := self.tested[candidate])
            and (each.cost < 1 or gain >= 0)
        )
        return max(fit, key=self.rule.worth, default=None)

    def _allowance(self) -> float:
        """What candidates may still cost, in runs of the user's pattern."""
        trials, cost_of = self.trials, operator.attrgetter(self.trials.unit)
        yours, count = self._outcomes.get(trials.tree.yours, []), len(trials.cases)
        paid = cost_of(trials.series.spent - trials.judged) or 0
        spent = paid * len(yours) / (sum(map(cost_of, yours)) or math.inf) + count - len(yours)
        return float(_MOST_SPENT * count * max(1, self.given_rule.max_cost or 1) - spent)

    def _cost_of(self, order: list[Standing]) -> float:
        """The most that running these costs, since they share the calls of their variants."""
        used = {
            (v, getattr(s.candidate, "n", 1) or 1) for s in order for v in voters_of(s.candidate)
        }
        return sum(n * self.standings.get(each, order[0]).cost for each, n in used)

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
        beaten = {
            s.candidate: sum(o.gain > s.gain and o.cost <= s.cost for o in found) for s in found
        }
        return sorted(found, key=lambda each: (beaten[each.candidate], each.cost))

    def _is_affordable(self, each: Standing) -> bool:
        """Whether its cost may be within the limit, allowing for chance on few cases."""
        return each.cost <= self.rule.limit * (1 + 2 / math.sqrt(each.cases))

    def _may_win(self, each: Standing) -> bool:
        """Whether it may yet be picked, alone or as a voter.

        A setting that costs more stays in, so that the user hears what it would buy.
        """
        is_setting = isinstance(each.candidate, Variant) and not each.candidate.swaps_model
        if not (self._is_affordable(each) or (is_setting and self.given_rule.max_cost is None)):
            return False
        own = self._outcomes[each.candidate]
        is_voter = not is_setting and any(run.score > self.trials.lowest for run in own)
        is_useful = any(run.ok for run in own) and (is_voter or not self.rule.is_hopeless(each))
        if isinstance(each.candidate, Combination):  # asking again must change some answer
            once = self._outcomes[each.candidate.voters[0]]
            is_useful &= any(a.choice != b.choice for a, b in zip(own, once, strict=False))
        return is_useful or each.cases < min(_FEWEST_TO_LOSE, len(self.cases))

    def _combinations(self) -> Iterator[Candidate]:
        """The votes and cascades that can be made of the survivors."""
        yours = self.trials.tree.yours
        swaps = [each for each in self.survivors if isinstance(each, Variant) and each.swaps_model]
        for each in swaps:
            for least in _CONFIDENCES:
                if any(run.confidence if least else not run.ok for run in self._outcomes[each]):
                    yield Combination((each,), agree=1, confidence=least)
        voters = self._least_beaten(swaps)[:_MOST_VOTERS]
        voters += [self._judged(yours)] if swaps and self.given_rule.limit > 1 else []
        voters.sort(key=lambda each: each.cost)
        for group in (*itertools.combinations(voters, 2), *itertools.combinations(voters, 3)):
            # The two cheapest are always asked, and the better of them breaks a tie.
            chosen: Any = tuple(s.candidate for s in (*sorted(group[:2], key=by_gain), *group[2:]))
            for agree in (2, 3, None) if len(group) == 3 else (2,):
                if group[0].cost + group[1].cost < self.rule.limit and not (
                    agree and yours in chosen
                ):
                    yield Combination(chosen, agree)

    def _judged(self, candidate: Candidate) -> Standing:
        """Its standing on the search cases that it has had, real or predicted. It is also kept."""
        yours = self._outcomes[self.trials.tree.yours]
        own = asked = self._outcomes.get(candidate, [])
        if not own and isinstance(candidate, Combination):
            runs = list(
                map(candidate.predict, yours, *(self._outcomes[v] for v in candidate.voters))
            )
            own, asked = [run[0] for run in runs], [each for run in runs for each in run[1]]
        self.standings[candidate] = self._standing(candidate, own, asked, yours[: len(own)])
        return self.standings[candidate]

    def _standing(
        self, candidate: Candidate, own: list[Outcome], asked: list[Outcome], yours: list[Outcome]
    ) -> Standing:
        """Where the scorer failed, the candidate gets the lowest score and yours the highest."""
        trials, gaps = self.trials, Counter[float]()
        pairs = Counter((mine.score, your.score) for mine, your in zip(own, yours, strict=True))
        for (mine, your), n in pairs.items():
            gap = max(trials.lowest, mine) - min(trials.highest, your)  # these pass over a NaN
            # Rounded down, so that there are few distinct gaps and no bound is too high.
            gaps[math.floor(round(gap / trials.span * 1000, 6)) / 1000] += n
        cost, yours_cost = (sum(map(operator.attrgetter(trials.unit), o)) for o in (asked, yours))
        ratio = round(cost / yours_cost, 9) if yours_cost else math.inf if cost else 1.0
        return Standing(candidate, gaps, ratio, sum(map(operator.is_not, own, yours)) / len(own))


def by_gain(each: Standing) -> tuple[float, float]:
    return -each.gain, each.cost
