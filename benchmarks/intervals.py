"""How often the 95% intervals of `brain.evals` hold the true value, in a seeded simulation.

python benchmarks/intervals.py

Each setting has 2,000 trials, with true scores from 0.01 to 0.99.
docs/reference/evals.md has the results.
"""

from __future__ import annotations

import random
from collections.abc import Callable

from brain.evals import Case, Comparison, Report

Draw = Callable[[random.Random], list[float]]  # the scores of one case's runs
Setting = tuple[Draw, float]  # with their true mean


def coin(chance: float) -> Setting:
    return lambda dice: [float(dice.random() < chance)], chance


def beta(a: float, b: float) -> Setting:
    return lambda dice: [dice.betavariate(a, b)], a / (a + b)


def repeated(a: float, b: float) -> Setting:
    """Cases differ in how hard they are, and each is run three times."""

    def draw(dice: random.Random) -> list[float]:
        chance = dice.betavariate(a, b)
        return [float(dice.random() < chance) for _ in range(3)]

    return draw, a / (a + b)


def mostly_whole(right: float, wrong: float) -> Setting:
    """As F1 is: right, wrong, or now and then in between."""
    weights = right, wrong, 1 - right - wrong
    return lambda dice: dice.choices([1, 0, dice.random()], weights), right + weights[2] / 2


def wins(win: float, loss: float) -> Setting:
    weights = win, loss, 1 - win - loss
    return lambda dice: dice.choices([[0, 1], [1, 0], [1, 1]], weights)[0], win - loss


def gains(a: float, b: float) -> Setting:
    def draw(dice: random.Random) -> list[float]:
        base = dice.random() / 2
        return [base, base + dice.betavariate(a, b) / 2]

    return draw, a / (a + b) / 2


SCORES = {
    "right or wrong": [coin(p) for p in (0.01, 0.05, 0.1, 0.3, 0.5, 0.8, 0.95, 0.99)],
    "continuous": [beta(2, 2), beta(0.5, 8), beta(20, 1), beta(0.3, 0.3), beta(40, 20)],
    "like F1": [mostly_whole(0.85, 0.05), mostly_whole(0.02, 0.9), mostly_whole(0.4, 0.3)],
    "3 repeats": [repeated(1, 1), repeated(1.8, 0.2), repeated(0.2, 4), repeated(20, 10)],
}
DIFFERENCES = {
    "paired, right or wrong": [wins(0.05, 0), wins(0.15, 0.01), wins(0.3, 0.3), wins(0.5, 0.05)],
    "paired, continuous": [gains(2, 5), gains(1, 1), gains(1, 8)],
}


def coverage(family: str, cases: int, trials: int, dice: random.Random) -> list[float]:
    """For each setting of the family, the share of intervals that hold its true value."""
    listed, shares = [Case("")] * cases, []
    for draw, truth in (SCORES | DIFFERENCES)[family]:
        held = 0
        for _ in range(trials):
            scores = [score for _ in listed for score in draw(dice)]
            if family in SCORES:
                low, high = Report(listed, [], scores, len(scores) // cases).interval
            else:
                pair = {"a": Report(listed, [], scores[::2]), "b": Report(listed, [], scores[1::2])}
                low, high = Comparison(pair).differences["b"].interval
            held += low <= truth <= high
        shares.append(held / trials)
    return shares


if __name__ == "__main__":
    print("| scores | 20 cases | 100 cases |\n|---|---|---|")
    for family in SCORES | DIFFERENCES:
        found = (coverage(family, cases, 2000, random.Random(0)) for cases in (20, 100))
        print(f"| {family} |", " | ".join(f"{min(s):.0%} to {max(s):.0%}" for s in found), "|")
