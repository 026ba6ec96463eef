"""Seeded simulations, at the size where intervals are hardest. benchmarks/intervals.py has more."""

import random

import pytest

from benchmarks.intervals import DIFFERENCES, SCORES, coverage
from brain.evals import Case, Report


@pytest.mark.parametrize("family", [*SCORES, *DIFFERENCES])
def test_intervals_cover_the_truth_about_95_percent_of_the_time(family):
    shares = coverage(family, cases=20, trials=300, dice=random.Random(1))
    assert min(shares) >= 0.89
    assert 0.92 <= sum(shares) / len(shares) <= 0.99


def interval(scores):
    return Report([Case("")] * len(scores), [], scores).interval


def test_all_right_or_all_wrong_leaves_doubt():
    assert interval([1.0] * 20) == pytest.approx((0.8389, 1), abs=1e-4)
    assert interval([0.0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_scores_on_another_scale_get_a_t_interval():
    assert interval([1, 2, 3, 4, 5]) == pytest.approx((1.037, 4.963), abs=2e-3)


def test_an_interval_holds_its_mean_and_stays_between_0_and_1():
    dice = random.Random(2)
    for _ in range(2000):
        pool = [0, 1, 1e-300, 1 - 1e-16, 0.1, dice.random()]
        scores = dice.choices(dice.sample(pool, 2), k=dice.randint(1, 6))
        low, high = interval(scores)
        assert 0 <= low <= Report([], [], scores).mean <= high <= 1
