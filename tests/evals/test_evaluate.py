import csv
import math
from fractions import Fraction

import pandas as pd
import pytest

from brain.errors import ConfigError
from brain.evals import Case, evaluate, judge
from brain.patterns import Agent, PatternResult, ask_model
from brain.testing import ScriptedModel


def test_a_failed_run_scores_0_and_is_counted_whatever_its_text():
    report = evaluate(lambda t: PatternResult(t, ok=t == "a"), [("a", "a"), ("b", "b")], "exact")
    assert (report.scores, report.mean, report.failures) == ([1, 0], 0.5, [report.results[1]])
    assert "on 2 cases, 1 failed" in str(report)


@pytest.mark.parametrize("wrong", [lambda: 1 / 0, lambda: None, lambda: "1", lambda: float("nan")])
def test_a_scorer_that_fails_loses_no_answer(wrong):
    report = evaluate(str.upper, ["a", "b"], lambda answer, _: answer == "A" or wrong())
    [failure] = report.failures
    assert (report.scores, failure.answer, report.results[1].ok) == ([1, math.nan], "B", True)
    assert report.to_records()[1]["error"].startswith("The scorer failed: ")


def test_a_function_gets_expected_as_it_was_given_and_may_be_async():
    async def among(answer, expected):
        return expected.index(answer)

    assert evaluate(str, [("c", ["a", "b", "c"])], among).mean == 2


def test_a_scorer_gets_the_type_that_it_hints():
    def halve(task) -> Fraction:
        return Fraction(int(task), 2)

    def same(value: Fraction, expected):
        return value == expected

    def near(number: float, expected):
        return abs(number - expected) < 0.1

    assert evaluate(halve, [("1", 0.5), ("3", 1)], same).scores == [1, 0]
    report = evaluate(str, [("2.05", 2), ("many", 2)], near)
    assert report.scores == [1, math.nan] and "near takes float" in report.failures[0].error


def test_repeats_are_separate_runs_and_more_of_them_reuse_the_first(tmp_path):
    model = ScriptedModel(["x", "y", "x"])
    options = {"model": model, "store": tmp_path / "runs.db", "workers": 1}
    assert evaluate(Agent(), [("a", "x")], "exact", repeats=2, **options).scores == [1, 0]
    report = evaluate(Agent(), [("a", "x")], "exact", repeats=3, **options)
    assert (report.scores, report.usage.model_calls, len(model.calls)) == ([1, 0, 1], 3, 3)
    assert [row["repeat"] for row in report.to_records()] == [0, 1, 2]


def test_repeating_a_fixed_answer_does_not_narrow_the_interval():
    cases = [("a", "a"), ("b", "c")] * 10
    once, often = (evaluate(str, cases, "exact", repeats=n).interval for n in (1, 5))
    assert once == often == pytest.approx((0.2993, 0.7007), abs=1e-4)  # Wilson's, for 10 of 20


def test_seconds_are_the_median_and_95th_percentile_of_the_runs():
    report = evaluate(str, [("a", "a")] * 40, "exact")
    for seconds, result in enumerate(reversed(report.results), 1):
        result.trace.seconds = seconds
    assert (report.median_seconds, report.p95_seconds) == (20.5, 38)


def test_a_judge_is_paid_apart_and_only_once(tmp_path):
    model = ScriptedModel(["Paris", "Rome"], usd=1)
    grader = ScriptedModel(['{"reason": "fine", "score": 0.8}', "Hard to say."], usd=10)
    cases = [("France?", ["Paris", "Lutetia"]), ("Italy?", None)]
    for _ in range(2):
        scorer = judge("Right city.", grader)
        report = evaluate(Agent(), cases, scorer, model=model, store=tmp_path / "s.db", workers=1)
        assert (report.scores, report.usage.usd, report.judge_usage.usd) == ([0.8, math.nan], 2, 20)
        assert "gave no score" in report.failures[0].error
    shown = " ".join(message.text for message in grader.calls[0])
    assert all(text in shown for text in ("Right city.", "France?", "Lutetia"))
    assert len(grader.calls) == 2


@pytest.mark.parametrize("scorer", [judge("Good?"), lambda a, e: float(ask_model(a).text)])
def test_a_scorer_without_a_model_uses_the_evaluations(scorer):
    report = evaluate(Agent(), ["a"], scorer, model=ScriptedModel(["x", "0.5"]))
    assert (report.mean, report.usage.model_calls, report.judge_usage.model_calls) == (0.5, 1, 1)


@pytest.mark.parametrize("shape", [list, iter, pd.DataFrame])
def test_dicts_and_data_frames_are_cases(shape):
    rows = [{"Question": "a", "Answer": 1, "score": "x"}, {"Question": "b", "Answer": None}, {}]
    report = evaluate(str, shape(rows), lambda answer, expected: expected == 1)
    assert report.cases[0] == Case("a", 1, {"score": "x"})
    assert (report.scores, report.cases[1].expected) == ([1, 0], None)
    assert pd.DataFrame(report.to_records()).loc[0, "case_score"] == "x"


@pytest.mark.parametrize("cases", [[], 5, {"task": "a"}, [5], [{"text": "a"}], [{"task": [1]}]])
def test_what_is_no_list_of_cases_is_refused(cases):
    with pytest.raises(ConfigError, match=r"(?i)case"):
        evaluate(str, cases, "exact")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "＝1"])
def test_no_cell_of_our_csv_is_a_formula(text, tmp_path):
    evaluate(str, [Case(text, text, {text: text})], lambda *_: -1).save(tmp_path / "out.csv")
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert [row[name] for name in ("task", "expected", "answer", f"'{text}")] == [f"'{text}"] * 4
    assert row["score"] == "-1.0"


def test_other_text_is_written_as_it_is(tmp_path):
    text = 'Zürich; "東京"\n1-1'
    evaluate(str, [(text, text)], "exact").save(tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").loc[0, ["answer", "score"]].tolist() == [text, 1]
