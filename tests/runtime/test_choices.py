"""What a callback chose stays chosen while a run waits."""

import itertools

import pytest

from brain import patterns as p
from brain.errors import ModelError
from brain.patterns import HITL, Agent, PatternChain, Runner, ask_model
from brain.testing import ScriptedModel
from tests.parts import Calls, boom, echo_model


def first_then(first, later):
    """A callback that reads something which changes after its first call."""
    values = itertools.chain([first], itertools.repeat(later))
    return lambda *arguments: next(values)


def workflow():
    flow = p.Workflow(invariants=lambda state: "review" in state or next(fresh))
    fresh = itertools.chain([True], itertools.repeat(False))
    return flow.add_node("a", lambda state: {}).add_node("review", HITL()).add_edge("a", "review")


def second(step):
    """Waits for a person the second time that it runs."""
    return p.PatternRouter({0: step, 1: HITL(step)}, first_then(0, 1))


STEERED = {
    "route_fn": lambda: p.PatternRouter({"a": HITL(), "b": boom}, first_then("a", "b")),
    "transform_fn": lambda: PatternChain([str, HITL(str.upper)], first_then("a", "b")),
    "until": lambda: p.Loop(second(str), first_then(False, True)),
    "accept": lambda: p.Fallback([str, HITL()], first_then(False, True)),
    "before": lambda: p.Guard(HITL(), before=first_then(True, False)),
    "split": lambda: p.Map(HITL(str.upper), first_then(["a"], ["b", "c"])),
    "approved": lambda: p.Critique(second(str), str, approved=first_then(False, True)),
    "Vote key": lambda: p.Vote([str, str, HITL()], key=first_then("a", "b")),
    "Debate key": lambda: p.Debate([second(str), str], key=first_then("a", "b")),
    "evaluator": lambda: p.ReflexionAgent(second(str), evaluator=first_then((0, "No."), 1)),
    "plan_parser": lambda: p.PlanExecute(str, HITL(str), plan_parser=first_then(["a"], [])),
    "solved": lambda: p.TreeOfThoughts(
        second(lambda task: "- a"), lambda *_: 1, solved=first_then(False, True)
    ),
    "invariant": workflow,
}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("name", STEERED)
def test_a_callback_that_would_now_choose_otherwise_is_not_asked(name, stored, tmp_path):
    runner = Runner(STEERED[name](), model=echo_model(), store=tmp_path / "db" if stored else None)
    paused = runner.run("x")
    assert paused.suspended
    assert runner.resume(paused).pending == paused.pending
    assert runner.resume(paused, "approve").ok


def test_a_route_function_that_raised_keeps_the_default_route():
    labels = iter([None, "b"])
    routes = {"a": HITL(), "b": boom}
    router = p.PatternRouter(routes, lambda task: next(labels).lower(), default="a")
    assert router.resume(router.run("x"), "approve").metadata["route"] == "a"


def test_a_label_that_no_store_can_keep_is_asked_for_again(tmp_path):
    runner = Runner(p.PatternRouter({int: HITL()}, lambda task: int), store=tmp_path / "db")
    assert runner.resume(runner.run("x"), "approve").answer == "x"


def test_a_callback_may_be_added_or_removed_while_a_run_waits(tmp_path):
    def guarded(**checks):
        return Runner(p.Guard(HITL(), **checks), store=tmp_path / "db")

    assert guarded().resume(guarded(before=bool).run("x"), "approve").ok
    assert guarded(before=bool).resume(guarded().run("x"), "approve").ok


def test_a_callbacks_model_call_is_in_the_trace_and_is_made_once(tmp_path):
    model = ScriptedModel(["a"])
    router = p.PatternRouter({"a": HITL()}, lambda task: ask_model(task).text)
    runner = Runner(router, model=model, store=tmp_path / "db")
    done = runner.resume(runner.run("x"), "approve")
    assert [span.kind for span in done.trace.children[0].children] == ["model", "pattern"]


def test_retry_failed_asks_again_the_callback_that_the_run_ended_on(store):
    calls, verdicts = Calls(), iter([None, "yes"])
    runner = Runner(p.Loop(calls.step, lambda *_: next(verdicts).upper()), store=store)
    assert runner.resume(runner.run("x"), retry_failed=True).answer == "x!"
    assert calls == ["x"]


@pytest.mark.parametrize("n", [3, 4, 5, 8])
def test_a_vote_whose_voters_all_failed_can_be_retried(store, n):
    model = ScriptedModel([ModelError("down")] * n + ["4"] * n)
    runner = Runner(PatternChain([p.Vote(Agent(), n=n), HITL()]), model=model, store=store)
    paused = runner.resume(runner.run("2 + 2?"), retry_failed=True)
    assert runner.resume(paused, "approve").answer == "4"
