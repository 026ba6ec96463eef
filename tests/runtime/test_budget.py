import threading
import time

import pytest

from brain.errors import ConfigError
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Loop,
    Parallel,
    PatternChain,
    ReActAgent,
    Runner,
    ask_model,
    current_run,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Ask, Calls, Do, echo_model


def test_a_run_that_fits_exactly_is_ok():
    assert Runner(Ask(3), model=echo_model(), budget=Budget(model_calls=3)).run("x").ok


def test_a_stopped_run_keeps_its_trace_usage_and_records():
    chain = PatternChain([Ask(), Ask(), Ask()])
    result = Runner(chain, model=echo_model(), budget=Budget(model_calls=2)).run("x")
    assert (result.ok, result.stop_reason, result.usage.model_calls) == (False, "budget", 2)
    assert "model_calls=2" in result.error
    assert [span.kind for span in result.trace.walk()].count("model") == 2
    assert [row["answer"] for row in result.metadata["chain_steps"]] == ["<x>", "<<x>>"]


def test_a_stopped_run_resumes_under_a_larger_budget():
    model, pattern = echo_model(), Parallel([Ask(2)] * 5)
    stopped = Runner(pattern, model=model, budget=Budget(model_calls=3)).run("x")
    again = Runner(pattern, model=model, budget=Budget(model_calls=7)).resume(stopped)
    assert (again.stop_reason, len(model.calls)) == ("budget", 7)
    done = Runner(pattern, model=model).resume(again)
    assert (done.ok, done.usage.model_calls, len(model.calls)) == (True, 10, 10)


@pytest.mark.parametrize("handler", [Exception, BaseException])
def test_no_handler_swallows_a_stop(handler):
    after = Calls()

    def stubborn(task):
        for _ in range(5):
            try:
                ask_model(task)
            except handler:
                continue
        return "all is well"

    chain = PatternChain([Do(stubborn), after.step], stop_on_failure=False)
    result = Runner(chain, model=echo_model(), budget=Budget(model_calls=1)).run("x")
    assert (result.stop_reason, after) == ("budget", [])


def test_an_inner_budget_is_an_ordinary_failure_outside_it():
    inner = Runner(Ask(5), budget=Budget(model_calls=2))
    result = Runner(Parallel([inner, Ask()], min_ok=1), model=echo_model()).run("x")
    assert (result.ok, result.usage.model_calls) == (True, 3)
    assert result.children[0].children[0].stop_reason == "budget"


def test_an_inner_budget_cannot_widen_the_outer():
    inner = Runner(Ask(5), budget=Budget(model_calls=100))
    result = Runner(inner, model=echo_model(), budget=Budget(model_calls=2)).run("x")
    assert (result.stop_reason, result.usage.model_calls) == ("budget", 2)


def test_tokens_and_dollars_overshoot_by_one_call_at_most():
    assert Runner(Ask(9), model=echo_model(), budget=Budget(tokens=5)).run("x").usage.tokens == 6
    priced = Runner(Ask(9), model=echo_model(usd=0.25), budget=Budget(usd=0.6))
    assert priced.run("x").usage.usd == 0.75


def test_a_dollar_cap_refuses_a_model_of_unknown_price():
    model = echo_model()
    with pytest.raises(ConfigError, match="price of the model 'scripted' is unknown"):
        Runner(PatternChain([Agent()]), model=model, budget=Budget(usd=1)).run("x")
    assert model.calls == []


def test_tool_calls_are_capped_within_one_turn():
    calls = Calls()
    model = ScriptedModel([[ToolCall("step", {"task": str(n)}) for n in range(20)]])
    result = Runner(ReActAgent([calls.step]), model=model, budget=Budget(tool_calls=3)).run("x")
    assert (result.stop_reason, len(calls), result.usage.tool_calls) == ("budget", 3, 3)


def test_the_deadline_ends_a_sleep():
    result = Runner(Do(lambda task: current_run().sleep(3600)), budget=Budget(seconds=0.05)).run(
        "x"
    )
    assert result.stop_reason == "deadline"


def test_waiting_for_a_person_is_not_counted():
    def slow_reviewer(question):
        time.sleep(0.6)
        return "approve"

    chain = PatternChain([HITL(reviewer=slow_reviewer), HITL(), str.upper])
    runner = Runner(chain, budget=Budget(seconds=0.5))
    paused = runner.run("x")
    time.sleep(0.6)
    assert runner.resume(paused, "approve").answer == "X"


def test_seconds_add_up_over_resumes():
    nap = Do(lambda task: current_run().sleep(0.3))
    runner = Runner(Loop([nap, HITL()], max_iterations=9), budget=Budget(seconds=0.5))
    assert runner.resume(runner.run("x"), "approve").stop_reason == "deadline"


def test_max_concurrency_holds_through_nested_fan_outs():
    inside, most = [], []

    def reply(messages):
        inside.append(threading.get_ident())
        most.append(len(inside))
        time.sleep(0.005)
        inside.pop()
        return "a"

    pattern = Parallel([Parallel([Agent()] * 4)] * 4)
    assert Runner(pattern, model=ScriptedModel(reply), max_concurrency=2).run("x").ok
    assert max(most) <= 2


@pytest.mark.parametrize("limits", [{"model_calls": -1}, {"usd": "1"}, {"seconds": float("nan")}])
def test_a_senseless_budget_is_refused(limits):
    with pytest.raises(ConfigError, match=next(iter(limits))):
        Budget(**limits)


def test_a_model_made_of_model_calls_does_not_wait_for_itself():
    outer = ScriptedModel(lambda messages: ask_model("inner", model=echo_model()).text)
    assert Runner(Agent(), model=outer, max_concurrency=1).run("x").answer == "<inner>"


def test_an_inner_budgets_advice_works():
    def capped(calls):
        return Runner(Runner(Ask(2), budget=Budget(model_calls=calls)), model=echo_model())

    stopped = capped(1).run("x")
    assert "larger Budget, with retry_failed=True" in stopped.error
    assert capped(2).resume(stopped, retry_failed=True).answer == "<<x>>"
