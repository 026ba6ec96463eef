import time

import pytest

from brain._runtime.frame import Frame
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Fallback,
    PatternChain,
    PatternResult,
    Retry,
    Runner,
    tool,
)
from brain.testing import ScriptedModel
from tests.parts import Ask, Calls, Do, boom, decline, echo_model

both = pytest.mark.parametrize(
    "twice",
    [
        lambda child, **options: Fallback([child, child], **options),
        lambda child, **options: Retry(child, attempts=2, backoff=0, **options),
    ],
    ids=["Fallback", "Retry"],
)


@pytest.fixture
def waits(monkeypatch):
    """Each back-off, on a clock that only they move."""
    slept = []
    monkeypatch.setattr(time, "time", lambda: 1e9 + sum(slept))
    monkeypatch.setattr(Frame, "sleep", lambda self, seconds: slept.append(seconds))
    return slept


def test_fallback_stops_at_the_first_result_that_is_ok_and_accepted():
    spare = Calls()
    cascade = Fallback([boom, decline, str.lower, str.upper, spare.step], lambda r: r.answer == "X")
    result = cascade.run("x")
    assert (result.ok, result.answer, spare) == (True, "X", [])
    assert [row["ok"] for row in result.metadata["fallback_steps"]] == [False, False, True, True]


def test_when_nothing_will_do_the_error_has_every_reason():
    result = Fallback([boom, str.upper], lambda result: False).run("x")
    assert (result.ok, result.stop_reason, result.answer) == (False, "error", "X")
    assert result.error == "Step 0 (boom) raised: boom; Step 1 (upper) was not accepted"


def test_fallback_handles_an_inner_budget():
    cheap = Runner(Ask(2), budget=Budget(model_calls=1))
    assert Fallback([cheap, str.upper], model=echo_model()).run("x").answer == "X"


@both
def test_the_childs_value_and_metadata_are_passed_on_untouched(twice):
    shared = PatternResult("a", metadata={"mine": 1}, value=[1])
    result = twice(Do(lambda task: shared)).run("x")
    assert (result.value, result.metadata["mine"], shared.metadata) == ([1], 1, {"mine": 1})


@both
def test_an_accept_that_raises_keeps_the_work(twice):
    result = twice(str.upper, accept=boom).run("x")
    assert (result.ok, result.answer, len(result.children)) == (False, "X", 1)
    assert isinstance(result.exception, RuntimeError)


@both
def test_an_async_accept_is_awaited(twice):
    async def never(result):
        return False

    assert not twice(str, accept=never).run("x").ok


@both
def test_a_stop_of_the_enclosing_budget_gets_no_second_try(twice):
    tries = Calls()
    pattern = twice(PatternChain([tries.step, Ask(2)]))
    result = Runner(pattern, model=echo_model(), budget=Budget(model_calls=1)).run("x")
    assert (result.stop_reason, tries) == ("budget", ["x"])


@both
def test_a_pause_and_then_a_rejection_get_no_second_try(twice):
    tries = Calls()
    pattern = twice(PatternChain([tries.step, HITL()]))
    paused = pattern.run("x")
    assert (paused.suspended, tries) == (True, ["x"])
    assert (pattern.resume(paused, "reject").stop_reason, tries) == ("rejected", ["x"])


@both
def test_a_rejected_tool_call_in_a_function_gets_no_second_try(twice):
    pay = tool(lambda order: "paid", name="pay", approval=True)
    pattern = twice(lambda task: pay(task))
    assert pattern.resume(pattern.run("x"), "reject").stop_reason == "rejected"


def test_retry_doubles_its_wait_up_to_a_limit_and_not_after_the_last_try(waits):
    result = Retry(boom, attempts=5, backoff=8).run("x")
    assert (result.ok, len(result.children), waits) == (False, 5, [8, 16, 30, 30])


def test_a_resumed_retry_does_not_wait_again(waits, tmp_path):
    model = ScriptedModel([RuntimeError("down"), RuntimeError("down"), "up"])

    def fresh():
        return Runner(Retry(HITL(Agent()), backoff=4), model=model, store=tmp_path / "runs.db")

    assert fresh().resume(fresh().run("x"), "approve").answer == "up"
    assert waits == [4, 8]


def test_a_deadline_cuts_the_wait():
    result = Runner(Retry(boom, backoff=3600), budget=Budget(seconds=0.05)).run("x")
    assert result.stop_reason == "deadline"
