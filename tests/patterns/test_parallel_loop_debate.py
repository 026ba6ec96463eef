import threading

from brain.patterns import HITL, Agent, Debate, Loop, Parallel, PatternRouter
from brain.testing import ScriptedModel
from tests.parts import Calls, boom, decline, echo_model

REJECT = HITL(reviewer=lambda question: "reject")


def test_the_synthesizer_gets_the_request_and_every_answer():
    synthesizer = Calls()
    result = Parallel({"a": str.upper, "b": str.title}, synthesizer.step).run("the request")
    assert all(text in synthesizer[0] for text in ("the request", "THE REQUEST", "The Request"))
    assert [row["pattern"] for row in result.metadata["parallel_steps"]] == ["a", "b", "step"]


def test_every_failed_branch_is_named_and_finished_ones_are_kept():
    result = Parallel([boom, str.upper, decline]).run("x")
    assert result.error == "Step 0 (boom) raised: boom; Step 2 (decline) failed: no luck"
    assert (result.ok, result.children[1].answer) == (False, "X")


def test_min_ok_outvotes_a_failure_but_no_rejection():
    assert Parallel([boom, str.upper], min_ok=1).run("x").answer == "## upper\nX"
    assert Parallel([boom, REJECT, str.upper], min_ok=1).run("x").stop_reason == "rejected"
    assert Parallel([boom, REJECT, str.upper]).run("x").stop_reason == "rejected"


def test_one_agent_as_two_branches_shares_no_messages():
    together = threading.Barrier(2, timeout=30)
    model = ScriptedModel(lambda messages: f"reply {together.wait()}")
    agent = Agent("Be brief.", model=model)
    assert Parallel([agent, agent]).run("x").ok
    assert [[m.text for m in call] for call in model.calls] == [["Be brief.", "x"]] * 2


def test_a_loop_at_its_cap_is_ok_and_says_so():
    result = Loop([Calls("a").step, Calls("b").step], max_iterations=2).run("")
    assert (result.ok, result.answer, result.stop_reason) == (True, "abab", "max_iterations")
    assert [row["round"] for row in result.metadata["loop_steps"]] == [1, 1, 2, 2]


def test_inner_loop_ending_does_not_end_outer_loop():
    inner = Loop(Calls().step, lambda text, round: round == 2)
    result = Loop(inner, max_iterations=3).run("")
    assert (result.answer, result.stop_reason) == ("!!!!!!", "max_iterations")


def test_a_condition_that_raises_fails_the_loop_and_keeps_the_work():
    result = Loop(str.upper, lambda text, round: 1 / 0).run("a")
    assert (result.ok, result.answer) == (False, "A")
    assert "in round 1, until raised ZeroDivisionError" in result.error


def test_debaters_answer_apart_then_see_the_others():
    first, second = ScriptedModel(["red", "Answer: Blue."]), ScriptedModel(["blue", "blue"])
    result = Debate([Agent(model=first), Agent(model=second)], rounds=5).run("Colour?")
    assert first.calls[0][-1].text == "Colour?"
    assert all(text in first.calls[1][-1].text for text in ("Colour?", "red", "blue"))
    assert (result.stop_reason, result.usage.model_calls) == ("condition", 4)
    assert [row["round"] for row in result.metadata["debate_steps"]] == [1, 1, 2, 2]


def test_without_agreement_the_judge_or_the_earliest_wins():
    debaters = [lambda task: "yes", lambda task: "no"]
    result = Debate(debaters).run("Well?")
    assert (result.ok, result.answer, result.stop_reason) == (True, "yes", "max_rounds")
    verdict = Debate(debaters, Agent(), model=echo_model()).run("Well?").answer
    assert all(text in verdict for text in ("Well?", "\nyes", "\nno"))


def test_a_debater_that_fails_is_named():
    assert Debate([str.upper, boom]).run("x").error == "Step 1 (boom) raised: boom"


def test_async_conditions_and_routes_are_awaited():
    async def until(text, round):
        return round == 2

    async def route(task):
        return "loop"

    assert PatternRouter({"loop": Loop(Calls().step, until)}, route).run("").answer == "!!"
