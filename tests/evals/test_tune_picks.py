"""The pick of `tune` behaves in use as the pattern that it replaces."""

import itertools
import json
import re

import pytest

from brain.authoring import BasePattern, PatternResult, ask_model
from brain.errors import ModelError
from brain.evals import evaluate, run_batch, tune
from brain.models import Reply, Usage
from brain.patterns import HITL, Agent, Chat, Fallback, Guard, PatternChain, Runner, Vote, classify
from brain.stores import open_store
from tests.evals.test_tune import TASKS, built, doubled, large, misses_fives, misses_threes, model

CONFIDENCE_CASCADE = "unsure_of_fours if 0.5 sure, else yours"


def unsure_of_fours(messages):
    is_sure = int(messages[-1].text) % 4
    text = doubled(messages) if is_sure else "wrong"
    return Reply(text, confidence=0.97 if is_sure else 0.3, usage=Usage(usd=0.001))


def redact(task):
    return re.sub(r"\d{8,}", "0", task)


def last_prompt(model):
    return [message.text for message in model.calls[-1]]


@pytest.mark.parametrize("wrap", [lambda tree: tree, Runner])
def test_the_pick_and_its_code_keep_the_model_that_was_given_as_an_option(wrap):
    yours = wrap(Agent("Double it."))
    tuned = tune(yours, TASKS, models=[model(unsure_of_fours)], model=large())
    assert tuned.name == CONFIDENCE_CASCADE
    for pick in tuned.pattern, built(tuned):
        assert pick.run("4").answer == "8"


def test_each_member_of_a_cascade_is_shown_the_whole_conversation():
    big, small = large(), model(unsure_of_fours)
    yours = Runner(Chat(Agent(model=big)))
    tuned = tune(yours, TASKS, models=[small])
    assert tuned.name == CONFIDENCE_CASCADE
    for task in "3", "4", "5", "8":
        tuned.pattern.run(task, conversation="a")
    assert last_prompt(small) == last_prompt(big) == ["3", "6", "4", "8", "5", "10", "8"]
    history = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    tuned.pattern.run("3", history=history)
    assert last_prompt(small) == ["1", "2", "3"]


class Redacting(BasePattern):
    def __init__(self):
        self.agent = Agent()

    def run(self, task, **kwargs):
        return self.agent.run(redact(task))


@pytest.mark.parametrize(
    "core",
    [PatternChain([redact, Agent()]), Redacting(), Guard(Agent(), before=str.isdigit)],
)
def test_an_agent_behind_a_step_of_a_chat_is_put_in_no_vote_or_cascade(core, tmp_path):
    yours = Runner(Chat(core), model=large(), store=tmp_path / "runs.db")
    for _ in "run", "read from the store":
        tuned = tune(yours, TASKS, models=[model(misses_threes), model(misses_fives)])
        assert tuned.pattern is yours
        assert {row["name"] for row in tuned.candidates} == {"misses_threes", "misses_fives"}


def test_each_member_of_a_cascade_is_checked_by_your_guard():
    yours = Guard(Agent(model=large()), after=lambda result: result.answer != "1")
    tuned = tune(yours, TASKS, models=[model(misses_threes)])
    assert tuned.name == "misses_threes, else yours"
    assert [tuned.pattern.run(task).answer for task in "35"] == ["6", "10"]


def test_a_reviewer_is_not_copied_into_the_members_of_a_cascade():
    yours = HITL(Agent(model=large()), reviewer=lambda question: "approve")
    tuned = tune(yours, TASKS, models=[model(unsure_of_fours)])
    assert [row["name"] for row in tuned.candidates] == ["unsure_of_fours"]


@pytest.mark.parametrize("scorer", [None, "exact"])
def test_tuning_leaves_no_question_for_reviewers_and_touches_no_batch(scorer, tmp_path):
    store, big = open_store(tmp_path / "runs.db"), large()
    service = Runner(HITL(Agent(model=big)), store=store)
    cases = [(task, "2") for task in TASKS[:40]]
    evaluate(service, cases[:10], "exact")
    earlier = run_batch(service, TASKS[:20])
    assert tune(service, cases, scorer, models=[model()]).pattern is service
    assert {run.id for run in store.runs(status="suspended")} == {r.run_id for r in earlier}
    assert all(each.suspended for each in run_batch(service, TASKS[:40]))
    calls = len(big.calls)
    tune(service, cases, scorer, models=[model()])
    assert len(big.calls) == calls


@pytest.mark.parametrize("wrap", [Runner, lambda tree: Fallback([tree, lambda task: "Sorry."])])
def test_an_outage_of_your_model_does_not_make_a_worse_one_look_better(wrap):
    calls = itertools.count()

    def often_down(messages):
        return ModelError("503") if 80 <= next(calls) < 160 else doubled(messages)

    yours = wrap(Agent(model=model(often_down, usd=0.02)))
    cases = [(str(n), 2 * n) for n in range(1, 201)]
    tuned = tune(yours, cases, "number", models=[model(misses_fives)])
    assert tuned.pattern is yours and "above" not in tuned.reason


def test_records_with_a_field_called_answer_agree_only_if_all_fields_do():
    def refunding(amount, usd):
        text = json.dumps({"answer": "yes", "refund": amount}, indent=2)
        return model(lambda messages: text, usd, name=str(amount))

    yours = Agent(model=refunding(14, 0.02))
    assert tune(yours, TASKS, models=[refunding(0, 0.001)]).pattern is yours
    assert not Vote([yours, Agent(model=refunding(0, 0.001))], agree=2).run("1").ok


def test_a_model_is_tried_once_for_a_lone_classifier():
    yours = classify({"a": "", "b": ""}, model(lambda messages: "a", 0.02, "large"))
    tuned = tune(yours, TASKS, models=[model(lambda messages: "a", name="small")])
    assert [row["name"] for row in tuned.candidates if "×" not in row["name"]] == ["small"]


class Asking(BasePattern):
    def run(self, task, **kwargs):
        return PatternResult(ask_model(task).text)


def test_an_agent_is_tried_alone_though_its_path_begins_as_a_classifiers_does():
    label = classify({"a": "", "b": ""}, model(lambda messages: "a", 0.02, "labels"))
    yours = PatternChain([str.strip, Asking(model=large()), *[str.strip] * 8, label])
    tuned = tune(yours, TASKS[:20], models=[model(name="small")])
    assert "patterns.1 on small" in [row["name"] for row in tuned.candidates]
