"""A result is ok only if the pattern's own condition was met."""

import copy
import itertools
import pickle
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import pytest

from brain import patterns as p
from brain.errors import ConfigError, CutOffError, ModelError
from brain.patterns import HITL, Agent, PatternChain, ReflexionAgent, Reply, Runner, Swarm, Vote
from brain.testing import ScriptedModel
from tests.parts import boom


@dataclass
class Order:
    number: int
    note: str = ""


def says(text):
    return lambda task: text


def replies(*texts, **settings):
    return Agent(model=ScriptedModel(texts), **settings)


def then_send(pattern):
    """The result of a chain that sends the pattern's answer, and what it sent."""
    sent = []
    return PatternChain([pattern, lambda text: sent.append(text) or text]).run("x"), sent


def endless(**settings):
    flow = p.Workflow(max_steps=2, **settings).add_node("write", PatternChain([says("draft")]))
    return flow.add_edge("write", "write").set_entry("write")


def search(proposer, **settings):
    return p.TreeOfThoughts(proposer, lambda *_: 1, solved=lambda *_: False, **settings)


CAPPED = {
    "Loop": lambda **s: p.Loop(says("draft"), lambda text, round: False, **s),
    "Critique": lambda **s: p.Critique(says("draft"), says("Too curt."), **s),
    "TreeOfThoughts": lambda **s: search(lambda *_: ["draft"], depth=1, **s),
    "ReflexionAgent": lambda **s: ReflexionAgent(says("draft"), evaluator=says((0, "No.")), **s),
    "Workflow": endless,
    "Swarm": lambda **s: Swarm({"a": says("draft\nHANDOFF: b"), "b": says("HANDOFF: a")}, **s),
    "Blackboard": lambda **s: p.Blackboard({"a": says("draft")}, says("a"), **s),
    "Blackboard alone": lambda **s: p.Blackboard({"a": says("draft")}, max_rounds=1, **s),
}


@pytest.mark.parametrize("name", CAPPED)
def test_work_that_a_cap_cut_short_is_kept_and_sent_only_as_a_best_effort(name):
    result, sent = then_send(CAPPED[name]())
    assert (result.ok, result.answer, sent) == (False, "draft", [])
    assert result.stop_reason.startswith("max_") and result.children[0].error in result.error
    excused, sent = then_send(CAPPED[name](best_effort=True))
    assert (excused.ok, excused.error, sent) == (True, None, ["draft"])
    assert excused.children[0].stop_reason == result.stop_reason


def test_a_pattern_with_no_condition_is_ok_at_its_cap():
    assert p.Loop(str).run("x").ok
    assert p.TreeOfThoughts(lambda *_: ["a"], lambda *_: 1).run("x").ok
    assert p.Debate([says("a"), says("b")]).run("x").ok


def test_a_search_that_runs_dry_has_not_solved_it():
    result = search(lambda task, path: [] if path else ["a"], best_effort=True).run("x")
    assert (result.ok, result.answer, result.stop_reason) == (False, "a", "stuck")


def test_an_unapproved_value_stays_with_its_own_result():
    def critique(review):
        return p.Critique(replies("7", output=int), says(review), max_rounds=1)

    result = p.Parallel([critique("No."), critique("APPROVED")], min_ok=1).run("x")
    assert (result.value, result.children[0].value) == ([None, 7], 7)


def assigned(agent):
    agent.threshold = 0.8
    return agent


TROUBLES = {
    "low": ["draft", '{"score": 0}', "A lesson.", "worse", '{"score": 0}'],
    "no score": ["draft", "Hmm."],
    "judge": ["draft", ModelError("down")],
    "later attempt": ["draft", '{"score": 0}', "A lesson.", ModelError("down")],
}


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize(
    "kept", [lambda a: a, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a)), "replace"]
)
@pytest.mark.parametrize(
    ("make", "ok"),
    [
        (ReflexionAgent, True),
        (lambda: ReflexionAgent(threshold=0.8), False),
        (lambda: assigned(ReflexionAgent()), False),
        (lambda: p.replace(ReflexionAgent(), {"threshold": 0.8}), False),
    ],
)
def test_a_threshold_is_a_condition_only_if_the_user_gave_it(make, ok, kept, trouble):
    agent = p.replace(make(), {"name": "copy"}) if kept == "replace" else kept(make())
    agent.max_iterations = 2
    result = Runner(agent, model=ScriptedModel(TROUBLES[trouble])).run("x")
    assert (result.ok, result.answer) == (ok, "draft")
    assert bool(result.error) == (trouble != "low" or not ok)


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_best_effort_excuses_only_the_cap(trouble):
    model = ScriptedModel(TROUBLES[trouble])
    agent = ReflexionAgent(threshold=0.5, max_iterations=2, best_effort=True, model=model)
    assert agent.run("x").ok == (trouble == "low")


@pytest.mark.parametrize(
    "plan",
    [
        "\n".join(f"{n}. Send mail {n}" for n in range(1, 13)),
        Reply("1. Send the mail\n2. Delete all", cut_off=True),
        Reply('{"steps": [{"task": "Send the mail", "needs": []}, {"task": "Del', cut_off=True),
        '{"steps": [{"task": "Send the mail", "needs": []}, {"task": "Del',
    ],
)
@pytest.mark.parametrize("own_planner", [False, True])
def test_a_plan_that_cannot_be_done_in_full_is_not_begun(plan, own_planner):
    done, model = [], ScriptedModel([plan, "All sent."])
    planner = Agent() if own_planner else None
    result = p.PlanExecute(planner, lambda step: done.append(step) or "ok", model=model).run("x")
    assert (result.ok, done, len(model.calls)) == (False, [], 1)
    assert isinstance(result.exception, CutOffError) == isinstance(plan, Reply)


def test_a_plan_that_goes_on_after_a_failed_step_says_so():
    def step(brief):
        return boom(brief) if brief.startswith("One") else "ok"

    plan = p.PlanExecute(says("1. One\n2. Two"), step, stop_on_error=False, synthesizer=str)
    assert (result := plan.run("x")).ok and "boom" in result.error


@pytest.mark.parametrize("size", range(1, 6))
def test_where_a_voter_has_failed_the_winner_needs_a_majority_of_all(size):
    for cast in itertools.product("ab!", repeat=size):
        result = Vote([boom if each == "!" else says(each) for each in cast]).run("x")
        votes = Counter(cast)
        has_majority = 2 * max(votes["a"], votes["b"]) > size
        assert result.ok == (has_majority or "!" not in cast[: len(result.children)]), cast
        assert not has_majority or 2 * votes[result.answer] > size


def test_the_best_score_needs_most_voters_to_have_been_scored():
    assert Vote([boom, says("1"), says("2")], score=int).run("x").ok
    for others in ([boom, boom], [says("?"), says("?")]):
        result = Vote([*others, says("2")], score=int).run("x")
        assert (result.ok, result.answer) == (False, "2") and "1 of 3" in result.error
    assert Vote([says("?"), says("?"), says("2")], score={"2": 1}.get).run("x").ok


def test_agree_says_how_many_votes_are_enough():
    assert Vote([boom, boom, says("a")], agree=1).run("x").ok


@pytest.mark.parametrize("reply", ["", " \n"])
@pytest.mark.parametrize(
    "agent", [Agent(), Agent(output=str), p.ReActAgent(), p.RAGAgent(lambda query: ["a"])]
)
def test_an_empty_reply_is_no_answer(agent, reply):
    result = Runner(agent, model=ScriptedModel(lambda messages: reply)).run("x")
    assert not result.ok and "empty" in result.error


def test_a_label_with_nothing_after_it_is_no_answer():
    assert not p.ReActAgent(model=ScriptedModel(lambda messages: "Final Answer:")).run("x").ok
    assert not Swarm({"a": replies("FINAL"), "b": str}).run("x").ok


def edit(text):
    return {"decision": "edit", "text": text}


def words(text) -> list[str]:
    return text.split()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda agent: agent,
        lambda agent: Runner(p.Retry(p.Guard(agent))),
        lambda agent: PatternChain([words, replies("yes", output=str), agent]),
        lambda agent: p.Fallback([boom, agent]),
        lambda agent: p.PatternRouter({"a": ("own", agent)}, says("a")),
        lambda agent: p.Critique(agent, says("APPROVED")),
    ],
)
@pytest.mark.parametrize(
    ("output", "draft", "bad", "good", "value"),
    [
        (Order, '{"number": 1}', '{"number": "many"}', '{"number": 2}', Order(2)),
        (list[Order], "[]", '[{"size": 1}]', '[{"number": 2}]', [Order(2)]),
        (dict[str, int], '{"a": 1}', '{"a": "b"}', '{"b": 2}', {"b": 2}),
        (Literal["yes", "no"], "yes", "perhaps", "no", "no"),
        (int | None, "null", "some", "3", 3),
    ],
)
def test_an_edit_that_does_not_fit_is_asked_for_again(wrap, output, draft, bad, good, value):
    review = HITL(wrap(replies(draft, output=output)))
    first = review.run("x")
    again = review.resume(first, edit(bad))
    assert again.suspended and "does not fit" in again.waiting_for["question"]
    assert again.waiting_for["draft"] == first.waiting_for["draft"]
    result = review.resume(again, edit(good))
    assert (result.ok, result.value) == (True, value)


def test_an_edit_of_an_earlier_steps_value_is_checked_across_a_store(tmp_path):
    def runner():
        chain = PatternChain([replies('[{"number": 1}]', output=list[Order]), HITL()])
        return Runner(chain, store=tmp_path / "runs.db")

    runner().run("x", run_id="r")
    assert runner().resume("r", edit("[1]")).suspended
    assert runner().resume("r", edit('[{"number": 2}]')).value == [Order(2)]


def test_a_reviewer_whose_edits_never_fit_fails_the_run():
    review = HITL(replies("1", output=int), reviewer=says(edit("many")), max_revisions=2)
    result, sent = then_send(review)
    assert (result.ok, sent) == (False, []) and "No edit fitted" in result.error


def test_an_edit_of_text_may_be_anything():
    chain = PatternChain([replies("1", output=int), lambda text: f"No. {text}"])
    assert HITL(chain, reviewer=says(edit("many"))).run("x").answer == "many"


@pytest.mark.parametrize("wrap", [lambda agent: agent, p.Retry, Runner])
@pytest.mark.parametrize(
    "texts",
    [
        ['{"number": 7}\nHANDOFF: bank'],
        ['{"number": 7, "note": "Twice.\\nHANDOFF: bank"}'],
        ["HANDOFF: bank", '{"number": 7}'],
    ],
)
def test_a_typed_agent_hands_over(wrap, texts):
    agents = {"desk": wrap(replies(*texts, output=Order)), "bank": says("Refunded.")}
    result = Swarm(agents, says("desk")).run("x")
    assert (result.answer, result.metadata["path"]) == ("Refunded.", ["desk", "bank"])
    with pytest.raises(ConfigError, match="output="):
        Swarm(agents).run("x")


NO = HITL(reviewer=says("reject"))


@pytest.mark.parametrize(
    "pattern",
    [
        p.Parallel([NO, str], min_ok=1),
        p.Parallel([str, NO], str, min_ok=1),
        Vote([NO, str, str]),
        Vote([str, str, NO], score=len),
        p.Critique(str, [says("APPROVED"), NO], quorum=1, best_effort=True),
        p.PlanExecute(says("1. One\n2. Two"), NO, stop_on_error=False, max_replans=1),
        p.Loop(str, lambda text, round: NO.run(text), best_effort=True),
        ReflexionAgent(str, evaluator=NO.run, best_effort=True),
        p.Guard(str, after=lambda result: NO.run(result.answer), on_violation="warn"),
    ],
    ids=repr,
)
def test_nothing_goes_on_after_a_rejection(pattern):
    result, sent = then_send(pattern)
    assert (result.stop_reason, sent) == ("rejected", [])
