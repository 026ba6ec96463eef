"""An agent that pauses at every turn goes on from that turn."""

import sys

import pytest

from brain.patterns import ReActAgent, Reply, Runner, once, tool
from brain.testing import ScriptedModel, ToolCall


class Payer:
    """A model whose own work does not grow with the conversation."""

    def __init__(self, turns):
        self.turns, self.requests, self.paid = turns, [], []
        self.agent = ReActAgent([tool(self.pay, approval=True)], max_steps=turns + 1, model=self)

    def pay(self, amount: int):
        self.paid.append(amount)
        return "paid"

    def complete(self, request):
        self.requests.append(request.messages)
        turn = len(request.messages) // 2 - 1
        calls = [ToolCall("pay", {"amount": turn}, f"c{turn}")] if turn < self.turns else []
        return Reply("Done.", calls)


def approve_all(runner_for):
    result = runner_for().run("Pay")
    while result.suspended:
        result = runner_for().resume(result, "approve")
    return result


@pytest.mark.parametrize("stored", [False, True])
def test_ten_times_the_pauses_take_about_ten_times_the_python_calls(tmp_path, stored):
    def calls(turns):
        runner, made = Runner(Payer(turns).agent, store=tmp_path / "db" if stored else None), []
        sys.setprofile(lambda frame, event, argument: event == "call" and made.append(None))
        try:
            assert approve_all(lambda: runner).ok
        finally:
            sys.setprofile(None)
        return len(made)

    calls(1)
    assert calls(100) < 12 * calls(10)


def test_the_run_is_as_if_every_resume_had_begun_at_the_top(store):
    quick, slow = Payer(5), Payer(5)
    first = approve_all(lambda: Runner(quick.agent, store=store))
    fresh = lambda: ReActAgent(slow.agent.tools, max_steps=6, model=slow)  # noqa: E731
    second = approve_all(lambda: Runner(fresh(), store=store))
    assert (first, first.usage, quick.requests) == (second, second.usage, slow.requests)
    assert quick.paid == slow.paid == [0, 1, 2, 3, 4]
    assert Runner(str, store=store).store.load(first.run_id) == first


def test_instructions_that_were_changed_meanwhile_are_used():
    payer = Payer(1)
    paused = payer.agent.run("Pay")
    payer.agent.instructions = "Be brief."
    assert payer.agent.resume(paused, "approve").ok
    assert payer.requests[-1][0].text.startswith("Be brief.")


def test_a_subclass_may_work_before_and_between_runs_of_its_base():
    class Both(ReActAgent):
        def run(self, task, **kwargs):
            first = super().run(task)
            return super().run(once(str.upper, first.answer))

    call, paid = ToolCall("pay", {"task": "5"}), []
    model = ScriptedModel([call, "one", call, "two"])
    agent = Both([tool(lambda task: paid.append(task), name="pay", approval=True)], model=model)
    assert (approve_all(lambda: agent).answer, paid) == ("two", ["5", "5"])
