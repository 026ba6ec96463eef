import threading

from brain.patterns import Agent, Map
from brain.testing import ScriptedModel
from tests.parts import boom, echo_model


def test_parts_run_side_by_side_and_keep_their_order():
    second_done = threading.Event()

    def work(part):
        assert second_done.wait(10) if part == "a" else not second_done.set()
        return part.upper()

    assert Map(work, str.split).run("a b").answer == "A\n\nB"


def test_a_function_reduces_the_list_and_a_pattern_a_prompt():
    assert Map(str.upper, str.split, repr).run("a b").answer == "['A', 'B']"
    answer = Map(str.upper, str.split, Agent(model=echo_model())).run("a b").answer
    assert "## Part 1\nA\n\n## Part 2\nB" in answer


def test_typed_values_are_listed():
    agent = Agent(output=list[int], model=ScriptedModel(["[1]", "[2]"]))
    assert Map(agent, str.split, max_workers=1).run("a b").value == [[1], [2]]


def test_a_failed_part_fails_the_whole_and_the_others_are_kept():
    result = Map(lambda part: str(6 // int(part)), str.split, "+".join).run("2 0 3")
    assert not result.ok and result.error.startswith("Step 1 (<lambda>) raised")
    assert [child.answer for child in result.children] == ["3", "", "2"]


def test_no_parts_cost_no_call():
    result = Map(Agent(), str.split, Agent(), model=ScriptedModel([])).run(" ")
    assert (result.ok, result.answer, result.usage.model_calls) == (True, "", 0)


def test_a_split_or_reduce_that_raises_is_a_failed_result():
    assert Map(str, boom).run("x").error == "Map: split raised RuntimeError: boom"
    result = Map(str.upper, str.split, boom).run("x")
    assert (result.ok, result.children[0].answer) == (False, "X")


def test_a_reducer_may_give_a_value():
    result = Map(str.upper, str.split, len).run("a b c")
    assert (result.answer, result.value) == ("3", 3)
