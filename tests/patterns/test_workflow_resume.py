"""A workflow that is paused, stopped or interrupted goes on where it was."""

import dataclasses
import threading

import pytest

from brain.patterns import END, HITL, Agent, Budget, Runner, Workflow, ask_human
from tests.parts import Do, echo_model


@dataclasses.dataclass
class Order:
    items: list


@pytest.fixture(params=["memory", "file"])
def store(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "file" else None


def shop(calls, choice):
    flow = Workflow(reducers={"log": "append"})

    @flow.node
    def order(input):
        calls.append("order")
        return Order([input, (1, 2)])

    @flow.route(after="order", to=["review", "note", "other"])
    def pick():
        calls.append("pick")
        return choice

    def note(state):
        calls.append("note")
        state["order"].items.append("meddled")
        return {"log": state["user"]}

    flow.add_node("review", HITL(Agent()), timeout=30).add_node("note", note)
    flow.add_node("other", pytest.fail).add_edge("note", "output")

    @flow.node
    def output(order, review, log):
        return f"{order} {review} {log}"

    return flow


def test_fresh_objects_resume_with_the_same_state_and_choices_and_repeat_nothing(store):
    calls, model = [], echo_model()
    paused = Runner(shop(calls, ["review", "note"]), model=model, store=store).run("tea", user="u")
    assert paused.suspended
    done = Runner(shop(calls, "other"), model=model, store=store).resume(paused, "approve")
    assert done.answer == "Order(items=['tea', (1, 2)]) <tea> ['u']"
    assert (calls, len(model.calls)) == (["order", "pick", "note"], 1)


def test_each_lap_of_a_cycle_asks_its_own_question(store):
    def build():
        flow = Workflow(reducers={"said": "append"})
        flow.add_node("ask", lambda state: {"said": ask_human("More?")})
        flow.add_conditional_edge("ask", lambda s: END if "no" in s["said"] else "ask", ["ask"])
        return Runner(flow, store=store)

    result = build().run("")
    for word in ("a", "b", "no"):
        result = build().resume(result, word)
    assert result.value["said"] == ["a", "b", "no"]


def test_a_budget_stop_passes_through_and_resumes_under_a_larger_one(store):
    model = echo_model()
    flow = Workflow().add_node("a", Agent()).add_node("b", Agent(), input="a").add_edge("a", "b")
    stopped = Runner(flow, model=model, store=store, budget=Budget(model_calls=1)).run("x")
    assert stopped.stop_reason == "budget"
    assert [row["pattern"] for row in stopped.metadata["workflow_steps"]] == ["a"]
    assert Runner(flow, model=model, store=store).resume(stopped).answer == "<<x>>"
    assert len(model.calls) == 2


@pytest.mark.parametrize("victim", ["b", "route"])
def test_a_node_or_route_that_was_interrupted_just_runs_again(tmp_path, victim):
    calls = []

    def note(name, value):
        calls.append(name)
        if name == victim and calls.count(name) == 1:
            raise KeyboardInterrupt
        return value

    flow = Workflow().add_node("a", lambda s: note("a", {"x": 1}))
    flow.add_node("b", lambda s: note("b", {"y": s["x"] + 1}))
    flow.add_conditional_edge("a", lambda s: note("route", "b"), ["b"])
    with pytest.raises(KeyboardInterrupt):
        Runner(flow, store=tmp_path / "runs.db").run("", run_id="r")
    assert Runner(flow, store=tmp_path / "runs.db").resume("r").answer == "2"
    assert sorted(calls) == sorted(["a", "route", "b", victim])


def test_a_timeout_stays_on_record(store):
    release, calls = threading.Event(), []
    slow = Do(lambda task: calls.append(task) or release.wait(10))
    flow = Workflow().add_node("slow", slow, timeout=0.05).add_node("review", HITL())
    runner = Runner(flow.set_entry("slow", "review"), store=store)
    paused = runner.run("x")
    release.set()
    assert "'slow' timed out" in runner.resume(paused, "approve").error
    assert len(calls) <= 1


def test_retry_failed_runs_only_the_node_that_failed(store):
    outcomes, calls = [1, 0], []
    flow = Workflow().add_node("good", calls.append).set_entry("good", "flaky")
    runner = Runner(flow.add_node("flaky", lambda s: {"x": 1 // outcomes.pop()}), store=store)
    assert runner.resume(runner.run(""), retry_failed=True).value["x"] == 1
    assert len(calls) == 1
