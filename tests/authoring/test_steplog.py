"""What `StepLog` does for every pattern: failures, rejections, and keywords."""

import re

import pytest

from brain import patterns as p
from brain.authoring import BasePattern, Child, PatternResult, StepLog
from brain.errors import ConfigError, ModelError
from brain.evals import run_batch
from brain.patterns import (
    HITL,
    Agent,
    Handover,
    Loop,
    PatternChain,
    Retry,
    Runner,
    current_run,
    register,
    tool,
)
from brain.testing import ScriptedModel
from tests.parts import Do, boom, echo_model


class Relay(BasePattern):
    def __init__(self, first, second, enough=None):
        self.first, self.second, self.enough = Child(first), Child(second), enough

    def run(self, task, **kwargs):
        steps = StepLog("relay_steps", **kwargs)
        draft = steps.need(self.first, task)
        if self.enough and steps.call(self.enough, draft.answer, answer=draft.answer):
            return steps.finish(draft, "condition")
        return steps.finish(steps.need(self.second, draft.answer))

    def draw_flow(self, pen):
        return pen.chain(pen.child(self.first).saying("draft"), pen.child(self.second))


def test_a_failure_of_a_child_or_a_callback_ends_the_pattern():
    assert str(Relay(str.upper, boom).run("x")) == "error: Step 1 (boom) raised: boom"
    failed = Relay(str.upper, str, boom).run("x")
    assert (failed.error, failed.answer) == ("boom raised RuntimeError: boom", "X")


def test_a_subclass_gets_the_failed_result_of_its_base():
    class Forgiving(p.Loop):
        def run(self, task, **kwargs):
            return PatternResult(f"Sorry: {super().run(task).error}")

    assert Forgiving(boom).run("x").answer == "Sorry: Step 0 (boom) raised: boom"


def test_a_users_pattern_draws_its_own_flow():
    assert '-->|"draft"|' in p.Loop(Relay(str.upper, str.strip)).to_mermaid()


def flow(check):
    return p.Workflow(invariants=check).add_node("a", lambda state: {})


CALLBACKS = {
    "before": lambda f: p.Guard(str, before=f),
    "after, warn": lambda f: p.Guard(str, after=f, on_violation="warn"),
    "invariant": flow,
    "accept": lambda f: p.Fallback([str, str], f),
    "Vote key": lambda f: p.Vote(str, key=f),
    "Vote score": lambda f: p.Vote(str, score=f),
    "Debate key": lambda f: p.Debate([str, str], key=f),
    "until": lambda f: p.Loop(str, f),
    "route_fn": lambda f: p.PatternRouter({"a": str}, f, "a"),
    "transform_fn": lambda f: p.PatternChain([str, str], f),
    "split": lambda f: p.Map(str, f),
    "approved": lambda f: p.Critique(str, str, approved=f),
    "evaluator": lambda f: p.ReflexionAgent(str, evaluator=f),
    "plan_parser": lambda f: p.PlanExecute(str, str, plan_parser=f),
    "solved": lambda f: p.TreeOfThoughts(lambda *_: ["a"], lambda *_: 1, solved=f),
    "a user's": lambda f: Relay(str, str, f),
}
ASKING = {
    "raises": lambda *_: HITL().run("x").raise_for_error().answer,
    "gives the result": lambda *_: HITL().run("x"),
    "calls a tool": lambda *_: tool(str.upper, name="up", approval=True, schema={}).invoke({}),
}


def rejecting(pattern):
    runner = Runner(Retry(pattern, backoff=0), model=echo_model())
    return runner.resume(runner.run("x"), "reject")


@pytest.mark.parametrize("ask", ASKING)
@pytest.mark.parametrize("name", CALLBACKS)
def test_a_rejection_inside_a_callback_is_final(name, ask):
    assert rejecting(CALLBACKS[name](ASKING[ask])).stop_reason == "rejected"


@pytest.mark.parametrize("name", ["before", "after, warn", "invariant", "accept"])
def test_so_is_one_that_a_check_turns_into_false(name):
    assert rejecting(CALLBACKS[name](lambda _: HITL().run("x").ok)).stop_reason == "rejected"


def test_a_route_function_may_take_a_no_as_its_answer():
    assert rejecting(p.PatternRouter({True: boom, False: str}, lambda t: HITL().run(t).ok)).ok


@pytest.mark.parametrize(
    ("pattern", "keyword", "way"),
    [
        (p.RAGAgent(lambda query: []), "where", "RAGAgent(index, where=...)"),
        (Agent(), "memory", "Agent(memory=...)"),
        (Agent(), "context", "Runner(pattern).run(task, context=...)"),
        (Runner(p.Loop([Agent(), str])), "deadline", "Budget(seconds=...)"),
        (p.ReActAgent([Do(str)]), "max_steps", "ReActAgent(max_steps=...)"),
        (Runner(Agent()), "runid", "run_id=..."),
        (p.Chat(Agent()), "conversaton", "conversation=..."),
        (p.PatternChain(["writer"]), "tone", "whose run() takes it"),
    ],
)
def test_a_keyword_that_nothing_can_use_is_refused(pattern, keyword, way):
    model = echo_model()
    with pytest.raises(ConfigError, match=rf"run\({keyword}=.*{re.escape(way)}"):
        p.replace(pattern, {"model": model}).run("x", **{keyword: 1})
    assert model.calls == []


def test_so_is_one_that_a_step_passes():
    with pytest.raises(ConfigError, match=r"Agent\(memory="):
        Runner(lambda task: Agent().run(task, memory=[]), model=echo_model()).run("x")


@pytest.mark.parametrize(
    "keyword", [{"permit": lambda name, given: "deny"}, {"where": {"team": "a"}}, {"runid": "r"}]
)
def test_so_is_a_setting_that_a_subclass_would_swallow(keyword):
    rag = p.RAGAgent(lambda query, where=None: [])
    with pytest.raises(ConfigError, match="sets nothing"):
        Runner(p.PatternChain([Do(str), rag])).run("x", **keyword)
    with pytest.raises(ConfigError, match="sets nothing"):
        Do(lambda task: rag.run(task, **keyword)).run("x")


def test_a_setting_that_a_subclass_names_is_its_own():
    class Own(p.BasePattern):
        def run(self, task, model=None):
            return p.PatternResult(model)

    assert Runner(Own()).run("x", model="openai:gpt").answer == "openai:gpt"


@pytest.mark.parametrize("child", [Do(str), p.Workflow().add_node("a", lambda state: {})])
def test_a_keyword_that_something_may_use_is_not(child, caplog):
    Runner(p.Fallback([str, child])).run("x", where=1, context=2, run_id="r")
    assert caplog.text == ""


def test_a_default_that_is_no_route_is_warned_of_when_it_is_built(caplog):
    p.PatternRouter({"a": str}, str, default="a"), p.PatternRouter({"a": str}, str, default=str)
    assert caplog.text == ""
    p.PatternRouter({"a": str}, str, default="typo")
    assert "default='typo' is no route" in caplog.text


def test_a_key_that_cannot_be_counted_fails_a_debate():
    assert "unhashable" in p.Debate([str, str], key=str.split).run("x").error


def test_a_judge_that_is_down_is_told_of(caplog):
    result = p.ReflexionAgent(model=ScriptedModel(["Paris", ModelError("down")])).run("x")
    assert (result.ok, result.answer, result.stop_reason) == (True, "Paris", "error")
    assert "judge failed" in result.explain() and "down" in result.error
    assert "ModelError" in caplog.text


@pytest.mark.parametrize("wrap", [str, Runner, lambda name: p.PatternRouter({"x": name}, str)])
def test_a_name_that_is_registered_again_gets_new_answers(tmp_path, monkeypatch, wrap):
    monkeypatch.setattr("brain.authoring._child._named", {})
    for step, answer in (str.upper, "X"), (str.lower, "x"):
        register("mine", lambda step=step: p.PatternChain([step]))
        assert run_batch(wrap("mine"), ["x"], store=tmp_path / "runs.db")[0].answer == answer


def by_hand(children):
    def body(task):
        steps = StepLog("own_steps")
        for child in children:
            result = steps.need(child, task)
            task = steps.hand_on(result)
        return steps.finish(result)

    return Do(body)


def finder_and_watcher():
    """A step that gives `sources`, and one that adds the handover it gets to `seen`."""
    seen, sources = [], [{"text": "Ada was born in 1815."}]

    def finds(task):
        return PatternResult("1815", metadata={"sources": sources})

    def looks(task):
        seen.append(current_run().handover)
        return task

    return finds, looks, seen, sources


@pytest.mark.parametrize("combine", [PatternChain, lambda c: Loop(c, max_iterations=1), by_hand])
def test_sources_are_handed_to_the_next_step_and_no_further(combine):
    finds, looks, seen, sources = finder_and_watcher()
    result = combine([finds, looks, looks]).run("When?")
    assert seen == [Handover("When?", sources), None]
    assert result.metadata["sources"] == sources


def test_a_loop_gives_its_own_handover_to_each_step_that_gets_its_task():
    finds, looks, seen, sources = finder_and_watcher()
    PatternChain([finds, Loop([looks, looks, lambda t: t + "!", looks], max_iterations=1)]).run("?")
    assert seen == [Handover("?", sources), Handover("?", sources), None]
