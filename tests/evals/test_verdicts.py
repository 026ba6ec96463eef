import json
from pathlib import Path

import pytest

from brain._fingerprint import fingerprint
from brain.errors import ConfigError
from brain.evals import compare, evaluate, judge
from brain.patterns import Agent, PatternResult, RAGAgent
from brain.testing import ScriptedModel

CASES = [("a", "A")] * 20
RIVALS = {"lower": str.lower, "upper": str.upper}


def critic():
    def grade(sent):
        loud = "<answer>\nA" in sent[-1].text
        return json.dumps({"reason": "Loud." if loud else "<b>Quiet</b>.", "score": int(loud)})

    return judge("Is it loud?", ScriptedModel(grade))


def broken(sent):
    raise RuntimeError("no credit")


def by_class(result: PatternResult, case):
    return result.value == case.metadata["primes"]


def by_generic(result: PatternResult[list[int]], case):
    return by_class(result, case)


def by_text(result: "patterns.PatternResult", case):  # noqa: F821
    return by_class(result, case)


@pytest.mark.parametrize("scorer", [by_class, by_generic, by_text])
def test_a_scorer_hinted_so_gets_the_result_and_the_case(scorer):
    agent = Agent(output=list[int], model=ScriptedModel(lambda sent: "[2, 3]"))
    cases = [{"task": "Two", "primes": [2, 3]}, {"task": "One", "primes": [2]}]
    assert evaluate(agent, cases, scorer).scores == [1, 0]


def test_the_first_of_several_scorers_decides_and_all_are_shown(tmp_path):
    scorers = {"quiet": lambda answer, _: answer.islower(), "<i>loud": critic()}
    table = compare(RIVALS, CASES, scorers)
    lower = table.reports["lower"]
    assert (table.best, lower.mean, lower.by_scorer["<i>loud"].mean) == ("lower", 1, 0)
    assert lower.judge_usage.model_calls == 20
    assert "<i>loud 0.000" in str(lower) and "<b>Quiet</b>." in str(lower)
    heading, _, upper = str(table).splitlines()[:3]
    assert (heading.split()[-1], upper.split()[-1]) == ("<i>loud", "1.00")
    row = table.to_records()[0]
    assert (row["score_quiet"], row["score_<i>loud"]) == (1, 0)
    assert row["reason_<i>loud"] == "<b>Quiet</b>."
    page = table._repr_html_()
    assert "&lt;b&gt;Quiet" in page and "<b>Quiet" not in page and "<i>" not in page


def test_format_3_is_as_its_sample_and_has_every_field_of_the_earlier_ones():
    def fields(data, path=""):
        items = (
            data.items() if type(data) is dict else enumerate(data) if type(data) is list else ()
        )
        return {path}.union(*(fields(item, f"{path}/{name}") for name, item in items))

    samples = Path(__file__).parent / "samples"
    first, second, third = (
        json.loads((samples / f"comparison-{n}.json").read_text()) for n in (1, 2, 3)
    )
    scorers = {"loud": critic(), "exact": "exact", "down": lambda answer, expected: 1 / 0}
    data = json.loads(json.dumps(compare({"a": str.upper}, CASES[:1], scorers).to_dict()))
    assert data["version"] == third["version"] == 3
    assert fields(first) < fields(second) < fields(third) == fields(data)
    assert data["reports"]["a"]["scorers"]["down"] == third["reports"]["a"]["scorers"]["down"]


def test_a_judge_sees_the_passages_only_if_asked_and_its_reasons_are_kept(tmp_path):
    rag = RAGAgent(
        lambda query: ["Refunds take five days."], model=ScriptedModel(lambda _: "5 [1]")
    )
    model = ScriptedModel(lambda sent: '{"reason": "Supported.", "score": 1}')
    for sources in False, True, True:
        scorer = judge("Supported?", model, sources=sources)
        report = evaluate(rag, ["Refunds?"], scorer, store=tmp_path / "runs.db")
        assert report.reasons == [report.to_records()[0]["reason"]] == ["Supported."]
    assert ["[1] Refunds take five days." in sent[-1].text for sent in model.calls] == [False, True]


def test_the_verdicts_that_the_release_stored_are_still_found():
    assert fingerprint(judge("Good?", "local")) == "2d7cd246037ab255"


def test_a_judge_that_always_fails_names_no_winner_and_the_reason():
    table = compare(RIVALS, CASES[:2], judge("Good?", ScriptedModel(broken)))
    assert (table.best, table.frontier, table.to_dict()["best"]) == (None, [], None)
    for text in str(table), table._repr_html_():
        assert "No winner" in text and "no credit" in text and "Best" not in text
    assert "no credit" in str(table.reports["lower"])


def test_a_later_scorer_that_fails_is_told_of_and_decides_nothing():
    table = compare(RIVALS, CASES, {"same": str.__eq__, "tone": judge("?", ScriptedModel(broken))})
    assert table.best == "upper" and not table.reports["upper"].failures
    assert "upper: tone: 20 unscored, not counted." in str(table)
    assert "no credit" in table.to_records()[0]["reason_tone"]


def test_without_a_significant_difference_the_cases_cannot_tell():
    few, many = compare(RIVALS, CASES[:1], str.__eq__), compare(RIVALS, CASES, str.__eq__)
    assert (few.conclusive, many.conclusive) == (False, True)
    for text in str(few), few._repr_html_(), few.to_svg():
        assert "The cases cannot tell" in text and "Best" not in text and ">best<" not in text


@pytest.mark.parametrize("scorers", [{}, {1: "exact"}, {"a": "exact", "b": "bleu"}])
def test_wrong_scorers_are_refused_before_any_call(scorers):
    model = ScriptedModel([])
    with pytest.raises(ConfigError):
        evaluate(Agent(model=model), CASES, scorers)
    assert not model.calls
