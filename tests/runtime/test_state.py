"""The dict that a whole run shares, and the cap on failed tool calls."""

import attrs
import pytest

from brain.patterns import (
    HITL,
    BasePattern,
    Budget,
    PatternChain,
    PatternResult,
    ReActAgent,
    Runner,
    ask_human,
    current_run,
    once,
    tool,
)
from brain.retrieval import retrieve
from brain.testing import ScriptedModel, ToolCall


@pytest.fixture(params=["memory", "store"])
def store(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "store" else None


def note(item: str) -> str:
    current_run().state.setdefault("todo", []).append(item)
    return "noted"


def show(task: str = "") -> str:
    return repr(current_run().state)


def finished(runner, task="x"):
    result = runner.run(task)
    while result.suspended:
        result = runner.resume(result, answers={q["id"]: "approve" for q in result.pending})
    return result


def test_what_finished_steps_changed_is_there_after_a_resume(store):
    def forget(task):
        del current_run().state["todo"]
        current_run().state[1] = {"deep": [task]}

    chain = PatternChain([note, HITL(), note, HITL(), show])
    assert finished(Runner(chain, store=store)).answer == "{'todo': ['x', 'noted']}"
    chain = PatternChain([note, HITL(), ("forget", lambda t: forget(t) or ""), HITL(), show])
    assert finished(Runner(chain, store=store)).answer == "{1: {'deep': ['noted']}}"


def test_a_body_that_runs_again_counts_nothing_twice_and_sees_what_it_saw(store):
    seen = set()

    class Counts(BasePattern):
        def run(self, task, **kwargs):
            todo = current_run().state["todo"] = []
            for n in range(3):
                todo.append(n)
                once(note, "once")
                seen.add(len(todo))
                ask_human(f"Go on after {n}?")
            return PatternResult(repr(todo))

    assert finished(Runner(Counts(), store=store)).answer == "[0, 'once', 1, 'once', 2, 'once']"
    assert seen == {2, 4, 6}


def test_an_agents_list_outlasts_its_pauses_also_beside_a_waiting_call(store):
    asks = tool(note, name="asks", approval=True)
    turns = [[ToolCall("asks", {"item": f"b{n}"}), ToolCall("note", {"item": n})] for n in "12"]
    model = ScriptedModel([ToolCall("note", {"item": "0"}), *turns, ToolCall("show", {}), "ok"])
    result = finished(Runner(ReActAgent([note, asks, show]), model=model, store=store))
    assert result.steps[-2].observation == "{'todo': ['0', '1', 'b1', '2', 'b2']}"


@attrs.define
class Plan:
    steps: list[str]


def test_a_typed_value_that_is_changed_in_place_is_kept_and_runs_share_nothing(store):
    def plan(task):
        current_run().state.setdefault("plan", Plan([])).steps.append(task)
        return task

    runner = Runner(PatternChain([plan, plan, HITL(), show]), store=store)
    assert finished(runner, "a").answer == "{'plan': Plan(steps=['a', 'a'])}"
    assert finished(runner, "b").answer == "{'plan': Plan(steps=['b', 'b'])}"


def broken(n: int) -> str:
    raise OSError("down")


@pytest.mark.parametrize("n", [1, "x"], ids=["raises", "invalid"])
@pytest.mark.parametrize("cap, failures", [(0, 1), (3, 3)])
def test_no_tool_call_starts_once_enough_have_failed(store, n, cap, failures):
    def agent(cap):
        model = ScriptedModel(lambda messages: ToolCall("broken", {"n": n * len(messages)}))
        stubborn = ReActAgent([broken], max_steps=20)
        return Runner(stubborn, model=model, store=store, budget=Budget(tool_errors=cap))

    def failed(result):
        return sum(span.kind == "tool" for span in result.trace.walk())

    result = agent(cap).run("x")
    assert (result.stop_reason, failed(result)) == ("budget", failures)
    assert f"tool_errors={cap}" in result.error
    assert failed(agent(5).resume(result)) == 5


def test_a_rejected_call_is_no_tool_error():
    model = ScriptedModel([ToolCall("asks", {"item": "a"}), ToolCall("note", {"item": "b"}), "ok"])
    agent = ReActAgent([tool(note, name="asks", approval=True), note], model=model)
    runner = Runner(agent, budget=Budget(tool_errors=1))
    assert runner.resume(runner.run("x"), "reject").answer == "ok"


def test_a_change_just_before_a_search_does_not_stop_a_resume(store):
    def search(task):
        found = retrieve(lambda query: ["a passage"], note("search"))
        ask_human("Go on?")
        return found[0]["text"] + show()

    assert finished(Runner(search, store=store)).answer == "a passage{'todo': ['search']}"
