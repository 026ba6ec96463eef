import json
import threading

import pytest

from brain.patterns import Index, PatternChain, PlanExecute, RAGAgent
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Calls, boom, echo_model


def first_line(task):
    return f"did {task.splitlines()[0]}"


def planned(plan, executor=first_line, **options):
    return PlanExecute(lambda task: plan, executor, model=echo_model(), **options).run("the goal")


@pytest.fixture
def index():
    index = Index()
    index.add("The Aare flows through Bern.", id="river")
    index.add("Emmental cheese has holes.", id="cheese")
    return index


def test_each_step_of_a_plain_list_gets_the_results_before_it():
    briefs = []
    result = planned("1. A\n2. B", lambda task: briefs.append(task) or first_line(task))
    assert result.metadata["plan"] == ["A", "B"]
    assert "the goal" in briefs[0] and "did A" in briefs[1]
    assert all(text in result.answer for text in ("the goal", "did A", "did B"))


@pytest.mark.parametrize(
    "plan",
    [
        [{"task": "A", "needs": []}, {"task": "B", "needs": [2, 9]}, {"task": "C", "needs": [1]}],
        [{"task": "A", "after": []}, {"task": "B", "after": []}, {"task": "C", "after": [0]}],
        [{"id": "x", "step": t, "depends_on": d} for t, d in [("A", [])]]
        + [{"step": "B", "depends_on": []}, {"step": "C", "depends_on": ["x"]}],
    ],
)
def test_independent_steps_run_side_by_side_and_get_only_what_they_need(plan):
    together, briefs = threading.Barrier(2, timeout=30), {}

    def executor(task):
        briefs[task[0]] = task
        if task[0] != "C":
            together.wait()
        return first_line(task)

    assert planned(json.dumps({"steps": plan}), executor).ok
    assert "did A" in briefs["C"] and "did B" not in briefs["C"]


@pytest.mark.parametrize("plan", ["", "[]", '{"steps": []}'])
def test_with_no_steps_the_task_is_done_in_one(plan):
    result = planned(plan)
    assert (result.answer, result.metadata["plan"]) == ("did the goal", ["the goal"])


def test_with_500_steps_the_cap_holds_and_the_result_says_so():
    calls = Calls()
    result = planned(json.dumps([f"s{n}" for n in range(500)]), calls.step, max_steps=3)
    assert (result.ok, result.stop_reason, len(calls)) == (False, "max_steps", 0)
    assert result.metadata["steps_left_out"] == 497


def fails_at_b(task):
    return boom(task) if task.startswith("B") else first_line(task)


def test_a_failed_step_stops_the_plan_unless_told_otherwise():
    assert "boom" in planned("- A\n- B\n- C", fails_at_b).error
    answer = planned("- A\n- B\n- C", fails_at_b, stop_on_error=False).answer
    assert "This step failed: boom" in answer and "did C" in answer


def test_a_replan_knows_what_was_done_and_what_failed():
    model = ScriptedModel(["- A\n- B\n- C", "- D", "All done"])
    result = PlanExecute(executor=fails_at_b, max_replans=1, model=model).run("the goal")
    assert "did A" in model.calls[1][-1].text and "boom" in model.calls[1][-1].text
    assert (result.answer, result.metadata["plan"]) == ("All done", ["A", "D"])


def test_the_default_executor_has_the_tools_and_a_parser_can_be_given():
    calls = Calls()
    model = ScriptedModel(["only;", ToolCall("step", {"task": "t"}), "stepped", "Done"])
    pattern = PlanExecute(tools=[calls.step], plan_parser=lambda t: t.split(";"), model=model)
    assert (pattern.run("x").metadata["plan"], calls) == (["only"], ["t"])


def test_a_parser_that_raises_gives_a_failed_result():
    result = PlanExecute(lambda task: "no number", plan_parser=int).run("x")
    assert not result.ok and "plan_parser raised ValueError" in result.error


def test_a_rag_executor_retrieves_for_each_step(index):
    pattern = PlanExecute(
        lambda task: "1. Which river is in Bern?\n2. Which cheese has holes?",
        RAGAgent(index, top_k=1),
        model=echo_model(),
    )
    result = pattern.run("Tell me of the Aare, which flows through Bern, and of a cheese")
    searches = [span for span in result.trace.walk() if span.kind == "retrieval"]
    assert [span.answer for span in searches] == ["river", "cheese"]
    assert [source["id"] for source in result.metadata["sources"]] == ["river", "cheese"]


def test_a_plans_answer_can_go_on_to_rag(index):
    model = ScriptedModel(["- Pick a topic", "Cheese", "Which cheese has holes?", "Emmental [1]"])
    result = PatternChain([PlanExecute(), RAGAgent(index)], model=model).run("Quiz me")
    assert (result.answer, result.metadata["sources"][0]["id"]) == ("Emmental [1]", "cheese")


def test_an_empty_new_plan_does_not_undo_a_failure():
    model = ScriptedModel(["- Pay", '{"steps": []}', "Paid."])
    result = PlanExecute(executor=boom, max_replans=1, model=model).run("Pay the bill")
    assert (result.ok, result.metadata["plan"]) == (False, ["Pay"])
