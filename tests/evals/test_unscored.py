"""Runs whose scorer failed, and patterns whose runs all failed."""

import csv
import json
import math
from xml.etree import ElementTree

import pytest

from brain.evals import compare, evaluate, judge
from brain.patterns import Agent
from brain.testing import ScriptedModel

CASES = [(str(number), "right") for number in range(40)]


def solver(right=range(40), unscored=(), failed=(), usd=0.01):
    """It gets the cases in `right` right, and on those in `unscored` it breaks the scorer."""

    def reply(sent):
        number = int(sent[-1].text)
        if number in failed:
            raise RuntimeError("no answer")
        return "outage" if number in unscored else "right" if number in right else "wrong"

    return Agent(model=ScriptedModel(reply, usd=usd))


def scorer(answer, expected):
    if answer == "outage":
        raise RuntimeError("no credit")
    return answer == expected


def grade(sent):
    return json.dumps({"score": int(scorer(sent[-1].text.split()[-2], "right"))})


@pytest.mark.parametrize("scoring", [scorer, judge("Right?", ScriptedModel(grade))])
@pytest.mark.parametrize("order", [("down", "up"), ("up", "down")])
def test_no_pattern_is_best_over_one_that_could_not_be_scored(scoring, order):
    patterns = {"down": solver(unscored=range(40)), "up": solver(range(30))}
    table = compare({name: patterns[name] for name in order}, CASES, scoring)
    down, (gap, interval) = table.reports["down"], table.differences[order[1]]
    assert (table.best, table.frontier, table.conclusive) == (None, ["up"], False)
    assert all(map(math.isnan, [*down.scores, down.mean, *down.interval, gap, *interval]))
    assert str(down).startswith("score unknown on 40 cases, 0 failed, 40 unscored")
    for text in str(table), table._repr_html_():
        assert "No winner." in text and "down could not be scored." in text
        assert "down: 40 unscored, not counted." in text and "no credit" in text
        assert "Best" not in text and "nan" not in text and "scored 0" not in text
    assert "Unscored, so not shown: down" in table.to_svg()
    assert len(ElementTree.fromstring(table.to_svg()).findall("{*}g/{*}title")) == 1


def test_an_unscored_run_is_an_empty_cell_and_null_in_json(tmp_path):
    patterns = {"up": solver(), "down": solver(unscored=[0])}
    table = compare(patterns, CASES[:1], {"first": scorer, "second": scorer})
    table.save(tmp_path / "out.csv")
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        cells = [(row["score"], row["score_second"]) for row in csv.DictReader(file)]
    assert cells == [("1.0", "1.0"), ("", "")]
    assert table.to_frame()["score"].isna().tolist() == [False, True]
    assert "nan" not in json.dumps(table.to_dict(), allow_nan=False)
    down = table.to_dict()["reports"]["down"]
    assert (down["mean"], down["interval"], down["failed"], down["unscored"]) == (None, None, 0, 1)
    assert (down["difference"], down["runs"][0]["score"]) == (
        {"mean": None, "interval": None},
        None,
    )


def test_a_partial_outage_gives_the_figures_of_the_other_cases():
    patterns = {"poor": solver(range(20)), "good": solver(range(38), unscored=range(10))}
    table, rest = compare(patterns, CASES, scorer), compare(patterns, CASES[10:], scorer)
    good, without = table.reports["good"], rest.reports["good"]
    assert (good.mean, good.interval) == (without.mean, without.interval)
    assert table.differences == rest.differences
    assert "Best on 30 of 40 cases: good." in str(table)
    assert "They disagree on 18 of 30 cases" in table._repr_html_()


def test_a_pattern_gains_nothing_when_its_hard_cases_are_unscored():
    patterns = {"lucky": solver(range(20), range(20, 40), usd=0.02), "cheap": solver(range(30))}
    table = compare(patterns, CASES, scorer)
    assert (table.best, table.frontier, table.conclusive) == ("cheap", ["cheap"], False)


def test_one_scored_case_makes_no_pattern_best():
    patterns = {"a": solver(), "b": solver(()), "c": solver(unscored=range(1, 40), usd=0.001)}
    table = compare(patterns, CASES, scorer)
    assert (table.best, table.conclusive) == (None, False)
    assert "No winner. c leads on 1 of 40 cases" in str(table)


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_pattern_does_not_win_by_answers_that_break_the_scorer(repeats):
    patterns = {"good": solver(), "junk": solver(unscored=range(30), usd=0.001), "bad": solver(())}
    table = compare(patterns, CASES, scorer, repeats=repeats)
    assert (table.best, table.to_dict()["best"]) == (None, None)
    for text in str(table), table._repr_html_():
        assert "No winner." in text and "but loses if its unscored answers are wrong." in text


def test_an_outage_that_hits_all_alike_leaves_a_winner():
    cheap = solver(unscored=range(15), usd=0.001)
    assert compare({"a": solver(unscored=range(5, 20)), "b": cheap}, CASES, scorer).best == "b"


def test_patterns_that_share_no_scored_case_have_no_winner():
    table = compare({"a": solver(unscored=[0]), "b": solver(unscored=[1])}, CASES[:2], scorer)
    assert (table.best, table.frontier, table.conclusive) == (None, [], False)
    assert "No case has a score for every pattern." in table._repr_html_()


def test_a_case_counts_once_however_many_of_its_repeats_are_scored():
    model = ScriptedModel(["right", "outage", "wrong", "wrong", "outage", "outage"])
    report = evaluate(Agent(model=model), CASES[:3], scorer, repeats=2, workers=1)
    assert (report.mean, report.interval) == (
        0.5,
        evaluate(solver([0]), CASES[:2], scorer).interval,
    )


@pytest.mark.parametrize("unscored", [range(40), range(39)])
def test_failed_runs_score_0_but_give_no_verdict_where_the_answers_are_unscored(unscored):
    table = compare({"a": solver(), "b": solver(unscored=unscored, failed=range(9))}, CASES, scorer)
    assert (table.reports["b"].scores[:10], table.best) == ([0] * 9 + [math.nan], None)
    assert "b: 9 error, scored 0." in str(table)


@pytest.mark.parametrize("scoring", [scorer, lambda answer, expected: -1])
def test_a_pattern_that_fails_every_case_is_not_on_the_frontier(scoring):
    table = compare({"broken": lambda task: 1 / 0, "good": solver()}, CASES, scoring)
    assert (table.best, table.frontier, table.reports["broken"].mean) == ("good", ["good"], 0)


def test_a_judge_that_is_back_scores_the_stored_answers(tmp_path):
    model, grader = ScriptedModel(["right"]), ScriptedModel([RuntimeError("down"), '{"score": 1}'])
    options = {"model": model, "store": tmp_path / "runs.db", "retry_failed": True}
    reports = [evaluate(Agent(), CASES[:1], judge("?", grader), **options) for _ in range(2)]
    assert [report.scores for report in reports] == [[math.nan], [1]]
