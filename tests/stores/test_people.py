"""People in the loop, with a fresh Runner for each resume."""

import random

import pytest

from brain.errors import ChangedCodeError
from brain.patterns import (
    HITL,
    Budget,
    Loop,
    Parallel,
    PatternChain,
    ReActAgent,
    Runner,
    ask_human,
    ask_model,
    current_run,
    once,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.nestings import nesting
from tests.parts import Ask, Calls, Do, echo_model


@pytest.mark.parametrize("seed", range(12))
def test_pausing_random_leaves_changes_nothing(store, seed):
    def attempt(pausing):
        effects, model = [], echo_model()

        def leaf(name):
            def body(task):
                once(lambda: effects.append(current_run().idempotency_key))
                text = ask_model(task[-20:]).text
                if name in pausing:
                    assert ask_human("Go on?", text) == f"yes {text}"
                return ask_model(name + text).text

            return Do(body, name)

        def fresh():
            return Runner(nesting(seed, leaf)[0], model=model, store=store)

        result, pauses = fresh().run("x"), 0
        while result.suspended:
            some = rng.sample(result.pending, rng.randint(1, len(result.pending)))
            answers = {question["id"]: f"yes {question['draft']}" for question in some}
            result, pauses = fresh().resume(result.run_id, answers=answers), pauses + 1
        assert result.ok and bool(pauses) == bool(pausing) and len(effects) == len(set(effects))
        spans = [(span.name, span.answer) for span in result.trace.walk() if span.kind != "human"]
        return spans, result.usage, len(model.calls), len(effects)

    rng, names = random.Random(seed), nesting(seed, Do)[1]
    assert attempt(rng.sample(names, min(3, len(names)))) == attempt([])


def paying(store, *calls, approval=True, permit=None):
    paid = []

    @tool(approval=approval)
    def pay(amount: int, to: str = "shop"):
        paid.append((amount, to))
        return "paid"

    def reply(messages):
        results = [message.text for message in messages if message.role == "tool"]
        return " | ".join(results) or [ToolCall("pay", arguments) for arguments in calls]

    return Runner(ReActAgent([pay]), model=ScriptedModel(reply), store=store, permit=permit), paid


def test_two_tools_that_wait_each_get_their_own_answer(store):
    runner, paid = paying(store, {"amount": 10}, {"amount": "10"}, {"amount": 99, "to": "ada"})
    first, second, third = runner.run("x", run_id="r").pending
    assert (third["question"], third["draft"]) == (
        "Allow pay(amount=99, to='ada')?",
        {"amount": 99, "to": "ada"},
    )
    with pytest.raises(ValueError, match="3 open questions"):
        runner.resume("r", "approve")
    with pytest.raises(ValueError, match="not a decision"):
        runner.resume("r", answers={first["id"]: "approve", second["id"]: "maybe"})
    edit = {"decision": "edit", "arguments": {"amount": "5"}}
    assert runner.resume("r", answers={third["id"]: edit}).pending == [first, second]
    assert paid == [(5, "ada")]
    reject = {"decision": "reject", "text": "twice"}
    done = runner.resume("r", answers={second["id"]: reject, first["id"]: "approve"})
    assert done.answer == (
        "paid | Error: A person rejected this call of pay: twice | "
        '(A person changed the arguments to {"to": "ada", "amount": 5}.)\npaid'
    )
    assert (paid, done.usage.tool_calls) == ([(5, "ada"), (10, "shop")], 2)


def test_an_edit_that_does_not_fit_is_asked_about_again(store):
    runner, paid = paying(store, {"amount": 10})
    again = runner.resume(runner.run("x"), {"decision": "edit", "arguments": {"amount": "lots"}})
    assert "The edit was not used" in again.waiting_for["question"] and paid == []
    assert runner.resume(again, "approve").ok and paid == [(10, "shop")]


def test_siblings_finish_and_are_kept_while_one_waits(store):
    calls = Calls()
    pattern = Parallel([Loop(HITL(), max_iterations=2), calls.step], max_workers=1)
    paused = Runner(pattern, store=store).run("x", run_id="r")
    assert (paused.suspended, calls) == (True, ["x"])
    Runner(pattern, store=store).resume("r", "approve")
    assert Runner(pattern, store=store).resume("r", "approve").ok and calls == ["x"]


def test_a_pattern_used_as_a_tool_can_pause(store):
    calls = Calls()
    inner = PatternChain([tool(calls.step), HITL()], name="inner")
    model = ScriptedModel([ToolCall("inner", {"task": "t"}), "done"])
    runner = Runner(ReActAgent([inner]), model=model, store=store, budget=Budget(tool_calls=2))
    result = runner.resume(runner.run("x"), "approve")
    assert (result.answer, calls, result.usage.tool_calls) == ("done", ["t"], 2)


@pytest.mark.parametrize("through_tool", [False, True])
def test_a_decision_binds_to_what_was_shown(store, through_tool):
    paid = Calls()

    def runner(amount):
        def body(task):
            if through_tool:
                return tool(paid.step, approval=True)(amount)
            ask_human(f"Pay {amount}?")
            return once(paid.step, amount)

        return Runner(Do(body), store=store)

    runner("10").run("x", run_id="r")
    again = runner("9999").resume("r", "approve")
    assert "9999" in again.waiting_for["question"] and paid == []
    assert runner("9999").resume("r", "approve").answer == "9999!"


@pytest.mark.parametrize("decided_before", [False, True])
def test_a_decision_must_be_among_the_choices_of_the_running_code(store, decided_before):
    paid = Calls()

    def runner(choices):
        def body(task):
            decision = ask_human("Pay?", choices=choices)
            ask_human("Are you sure?", reviewer=(lambda _: "yes") if choices else None)
            return once(paid.step, decision["decision"])

        return Runner(Do(body), store=store)

    runner(None).run("x", run_id="r")
    if decided_before:
        assert runner(None).resume("r", "all").suspended
    stopped = runner(["half", "none"]).resume("r", None if decided_before else "all")
    assert isinstance(stopped.exception, ChangedCodeError) and paid == []
    assert "the decision 'all' is no longer among the choices" in stopped.error
    assert runner(["all", "none"]).resume("r").answer == "all!"


@pytest.mark.parametrize("handler", [Exception, BaseException])
def test_no_handler_loses_a_pause(store, handler):
    model = echo_model()

    def careless(task):
        for step in (HITL().run, ask_model):
            try:
                step(task)
            except handler:
                continue
        return "done anyway"

    runner = Runner(Do(careless), model=model, store=store)
    assert runner.run("x", run_id="r").suspended and model.calls == []
    assert runner.resume("r", "approve").ok


def test_an_approval_sent_twice_does_not_reach_the_next_question(store):
    calls = Calls()
    runner = Runner(PatternChain([HITL(), tool(calls.step), HITL()]), store=store)
    answers = {runner.run("x", run_id="r").waiting_for["id"]: "approve"}
    second = runner.resume("r", answers=answers).pending
    assert (runner.resume("r", answers=answers).pending, calls) == (second, ["x"])
    with pytest.raises(ValueError, match="already decided"):
        runner.resume("r", answers=dict.fromkeys(answers, "reject"))
    with pytest.raises(ValueError, match="no open question 'nope'"):
        runner.resume("r", answers={"nope": "approve"})
    assert open_store(store).runs("suspended")[0].pending == second


@pytest.mark.parametrize(
    "permit", [lambda name, arguments: "deny", lambda *_: 1 / 0, lambda *_: True]
)
def test_a_permit_that_denies_raises_or_is_unclear_denies(store, permit):
    runner, paid = paying(store, {"amount": 1}, permit=permit)
    assert "denied" in runner.run("x", run_id="r").answer and paid == []
    assert [event["outcome"] for event in open_store(store).audit("r")] == ["denied"]


def test_a_permit_sees_checked_arguments_and_also_an_edit(store):
    def permit(name, arguments):
        return (
            "allow" if arguments["amount"] < 10 else "ask" if arguments["amount"] < 99 else "deny"
        )

    runner, paid = paying(store, {"amount": "5"}, {"amount": "50"}, approval=False, permit=permit)
    done = runner.resume(runner.run("x"), {"decision": "edit", "arguments": {"amount": 500}})
    assert "denied" in done.answer and paid == [(5, "shop")]


def test_a_rejection_holds_even_if_the_resuming_runner_would_not_ask(store):
    paying(store, {"amount": 1}, approval=False, permit=lambda *_: "ask")[0].run("x", run_id="r")
    runner, paid = paying(store, {"amount": 1}, approval=False)
    assert runner.resume("r").suspended
    assert "rejected" in runner.resume("r", "reject").answer and paid == []


@pytest.mark.parametrize(
    ("outer", "inner", "reason"),
    [("allow", "ask", "suspended"), ("ask", "allow", "suspended"), ("deny", "ask", "error")],
)
def test_the_strictest_permit_wins(outer, inner, reason):
    nested = Runner(tool(Calls().step), permit=lambda *_: inner)
    assert Runner(nested, permit=lambda *_: outer).run("x").stop_reason == reason


def test_rejecting_a_tool_that_is_a_step_rejects_the_run(store):
    runner = Runner(PatternChain([tool(Calls().step, approval=True), Ask()]), store=store)
    assert runner.resume(runner.run("x"), "reject").stop_reason == "rejected"


def test_an_edit_can_clear_an_argument(store):
    @tool(approval=True)
    def mail(to: str, cc: str | None = "boss", copies: int = 1):
        return f"{to} {cc} {copies}"

    def reply(messages):
        call = ToolCall("mail", {"to": "ada", "cc": "all", "copies": 9})
        return messages[-1].text if messages[-1].role == "tool" else call

    runner = Runner(ReActAgent([mail]), model=ScriptedModel(reply), store=store)
    edit = {"decision": "edit", "arguments": {"cc": None, "copies": None}}
    assert runner.resume(runner.run("Go"), edit).answer.endswith("\nada None 1")


def test_a_reply_to_changed_code_is_not_given_to_the_earlier_code(store):
    def named(name):
        def reply(messages):
            return messages[-1].text if messages[-1].role == "tool" else ToolCall("pay")

        pay = tool(lambda: "Paid.", name=name, approval=True)
        return Runner(ReActAgent([pay]), model=ScriptedModel(reply), store=store)

    assert named("pay").run("Go", run_id="r").suspended
    assert "code has changed" in named("pay2").resume("r", "approve").error
    assert named("pay").resume("r").answer == "Paid."


@pytest.mark.parametrize("value", [{"id": 1}, None, "text"])
def test_an_effect_is_reported_as_done_with_any_value(store, value):
    def interrupt():
        raise KeyboardInterrupt

    runner = Runner(Do(lambda task: repr(once(interrupt))), store=store)
    with pytest.raises(KeyboardInterrupt):
        runner.run("Go", run_id="r")
    assert runner.resume("r").suspended
    assert runner.resume("r", {"decision": "done", "text": value}).answer == repr(value)


def test_choices_may_be_a_list_and_nothing_unclear(store):
    def asking(choices):
        return Runner(lambda task: ask_human("Go?", choices=choices)["decision"], store=store)

    paused = asking(["ok", "no"]).run("x")
    with pytest.raises(ValueError, match='Give one of: "ok", "no"'):
        asking(["ok", "no"]).resume(paused, "o")
    assert asking(["ok", "no"]).resume(paused, "no").answer == "no"
    for wrong in "ok", [], {"ok": 1}:
        with pytest.raises(TypeError, match="choices must be like"):
            asking(wrong).run("x")
