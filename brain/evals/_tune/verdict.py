"""What a search found, in words."""

from __future__ import annotations

import math

from brain._values.plain import clip, count
from brain.evals._tune.candidates import Candidate
from brain.evals._tune.rule import Standing
from brain.evals._tune.search import Search
from brain.evals._tune.trials import Trials

_FRONT = 3  # the most that are compared besides yours and the pick


def front(standings: list[Standing]) -> list[Candidate]:
    """Of those that nothing beats on both score and cost: the two ends, and one between."""
    unbeaten: list[Standing] = []
    for each in sorted(standings, key=lambda each: (each.cost, -each.gain)):
        is_beaten_by_yours = each.cost >= 1 and each.gain <= 0
        if not is_beaten_by_yours and (not unbeaten or each.gain > unbeaten[-1].gain):
            unbeaten.append(each)
    places = (round(n * (len(unbeaten) - 1) / (_FRONT - 1)) for n in range(_FRONT))
    return [unbeaten[place].candidate for place in places if unbeaten]


def reason(search: Search, pick: Standing | None, needed: int | None) -> str:
    rule = search.rule
    if not search.tried:
        return "The search ended before anything could be told."
    among = f"{count(len(search.tried), 'candidate')} on {count(search.reached, 'training case')}"
    if pick is None and rule.max_cost and rule.max_cost < 1:
        return f"Of {among}, none costs at most {rule.max_cost:g} times what yours does."
    if pick is None:
        more = f"About {needed:,} cases in all would tell." if needed else "None came close."
        more = more if search.reached == search.count else ""
        return f"Of {among}, none is clearly better, or cheaper and surely as good. {more}".strip()
    if rule.max_cost and (rule.max_cost < 1 or pick.is_better):
        why = f"the best within max_cost={rule.max_cost:g}"
    elif pick.is_better:
        why = "clearly better than yours, and costs no more money"
        why = why if search.unit == "usd" or rule.is_free else why.replace("money", "tokens")
    else:
        why = f"the cheapest that is, with confidence, within {rule.tolerance:g} of yours"
    return f"Of {among}, it is {why}: {_figures(search, pick)}."


def notes(
    search: Search, standings: list[Standing], pick: Standing | None, trials: Trials
) -> list[str]:
    found = []
    if trials.series.ran_out:
        found.append(
            "The total ran out, so this is the best so far, with no held-out comparison. With a "
            "store, the same call under a larger total goes on from here."
        )
    if search.outcomes and search.unit == "tokens":
        why = "No call cost money" if search.rule.is_free else "A price is unknown"
        found.append(f"{why}, so cost is counted in tokens, whichever model they go to.")
    least = pick.gain if pick else 0
    dear = [s for s in standings if s.is_better and s.gain > least and s.cost > search.rule.limit]
    if top := max((s for s in dear if s.cost < math.inf), key=lambda s: s.gain, default=None):
        found.append(
            f"{top.candidate.label} is clearly better than yours but costs more: "
            f"{_figures(search, top)}. max_cost={math.ceil(top.cost * 10.5) / 10:g} allows it."
        )
    return found + [
        f"{candidate.label} had {count(len(errors), 'failure')}: {clip(errors[0], 160)}"
        for candidate, errors in trials.failures.items()
        if not getattr(candidate, "agree", None)  # which is meant to fail where they differ
    ]


def _figures(search: Search, each: Standing) -> str:
    unit = "cost" if search.unit == "usd" else "tokens"
    return f"{each.gain:+z.3f} in score, at {each.cost:.2f} times the {unit}"
