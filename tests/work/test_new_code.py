"""New code under waiting runs."""

import pytest

from brain.errors import ChangedCodeError, ConfigError
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Changed,
    Chat,
    CodeAgent,
    Debate,
    Fallback,
    Guard,
    Loop,
    Parallel,
    PatternChain,
    Race,
    ReActAgent,
    Retry,
    Runner,
    Saga,
    Swarm,
    Vote,
    ask_human,
    changed,
    current_run,
    tool,
    wait_for,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Calls, Do, boom, echo_model
from tests.stores.raw import dump
from tests.work.parts import DAY, info, nap, paid, started, worked


def a(task):
    return task + "a"


def b(task):
    return task + "b"


def app(store, *steps, **options):
    return Runner(PatternChain(steps), store=store, name="app", **options)


def names(result):
    return [row["pattern"] for row in result.metadata["chain_steps"]]


@pytest.mark.parametrize(
    ("steps", "old_names", "new_answer"),
    [
        ([a, Changed("added", b)], ["a"], "xab"),
        ([Changed("first", b), Changed("second", b), a], ["a"], "xbba"),
        ([Changed("renamed", b, old=a)], ["a"], "xb"),
        ([Changed("retried", Retry(a), old=a)], ["a"], "xa"),
        ([Changed("removed", None, old=a)], ["a"], "x"),
        ([Changed("again", None, old=Changed("renamed", b, old=a))], ["a"], "x"),
    ],
)
def test_a_waiting_run_keeps_its_course_and_a_new_one_takes_the_new(
    store, steps, old_names, new_answer
):
    app(store, a, HITL(), HITL()).run("x", run_id="r")
    new = app(store, *steps, HITL(), HITL(), Changed("last", str.upper))
    assert new.check() == []
    new.resume("r", "approve")
    result = new.resume("r", "approve")
    assert (result.answer, names(result)) == ("XA", [*old_names, "HITL", "HITL", "upper"])
    assert new.run("x").waiting_for["draft"] == new_answer


def test_changed_keeps_its_answer_at_each_place(store):
    def body(task, is_new=True):
        return " ".join(f"{is_new and changed('x')}:{wait_for('go')}" for _ in range(3))

    old = started(Do(lambda task: body(task, False)), store)
    old.send("r", "go", 1)
    worked(old)
    new = Runner(Do(body), store=store, name="app")
    for value in 2, 3:
        new.send("r", "go", value)
        worked(new)
    assert new.store.load("r").answer == "False:1 False:2 True:3"


def test_a_change_can_be_taken_out_once_no_run_needs_the_old(store):
    app(store, Changed("added", b), HITL()).run("x", run_id="r")
    assert app(store, b, HITL()).resume("r", "approve").answer == "xb"


@pytest.mark.parametrize(
    "around",
    [
        lambda *more: Loop([*more, paid], max_iterations=1),
        lambda *more: Parallel([*more, paid]),
        lambda *more: Fallback([*more, paid]),
        lambda *more: Race([*more, paid]),
        lambda *more: Vote([*more, paid]),
        lambda *more: Debate([*more, paid, a], rounds=1),
        lambda *more: Do(lambda task: [each.run(task) for each in (*more, Do(paid))][-1]),
        lambda *more: Guard(Changed("wrapped", boom, old=paid) if more else paid, after=bool),
    ],
)
def test_a_step_can_be_added_to_any_pattern(store, around):
    started(around(), store)
    new = Runner(around(Changed("added", Do(boom))), store=store, name="app")
    new.send("r", "paid", 1)
    assert new.check() == []
    assert "x paid 1" in worked(new).answer


def test_a_try_that_new_code_has_moved_keeps_its_effects(store):
    undone = []
    work = PatternChain([tool(Calls().step, undo=lambda result, task: undone.append(1)), paid])
    started(Saga(Fallback([work])), store)
    new = Runner(Saga(Fallback([Changed("added", boom), work])), store=store, name="app")
    new.send("r", "paid", 1)
    assert (worked(new).answer, undone) == ("x! paid 1", [])


def test_a_member_of_a_team_needs_no_change():
    with pytest.raises(ConfigError, match="without Changed"):
        Swarm([Agent(name="a"), Changed("added", Agent(name="b"))])


def test_code_that_does_not_fit_leaves_the_run_waiting_with_its_decision(store):
    old, new = app(store, a, HITL()), app(store, a, b, HITL())
    old.run("x", run_id="r")
    assert isinstance(new.resume("r", "approve").exception, ChangedCodeError)
    assert info(old).status == "suspended" and "reaches the pattern step 'b'" in info(old).set_aside
    assert (worked(old).answer, info(old).set_aside) == ("xa", "")


def test_a_worker_sets_aside_what_its_code_does_not_fit_until_other_code_comes(store):
    entered = []

    def new():
        return Runner(
            Do(lambda task: entered.append(1) or wait_for("other")), store=store, name="app"
        )

    old = started(Do(paid), store)
    old.send("r", "paid", 1)
    for _ in range(2):
        result = worked(new())
        assert result.suspended and "wait_for('other')" in result.error
        assert (entered, old.store.due(), info(old).status) == ([1], [], "suspended")
    assert worked(old).answer == "x paid 1"


def test_check_names_the_runs_that_do_not_fit_and_touches_nothing(store):
    calls, model, heard = Calls(), echo_model(), []
    options = {"model": model, "on_event": heard.append, "budget": Budget(tokens=999, key="k")}

    def chat(*steps):
        agent = ReActAgent([PatternChain([*steps, HITL()], name="inner")], model=calling)
        pattern = Chat(PatternChain([HITL(), tool(calls.step), Agent(), agent, tool(calls.step)]))
        return Runner(pattern, store=store, tags={"a": "b"}, **options)

    calling = ScriptedModel(lambda messages: ToolCall("inner", {"task": "y"}))
    old = chat(a)
    old.start("x", run_id="queued", conversation="q")
    for name in "early", "deep", "answered":
        question = old.run("x", run_id=name, conversation=name).waiting_for
    old.resume("deep", "approve")
    old.answer("answered", {question["id"]: "approve"})
    before = dump(store, every_table=True), [*calls], len(model.calls), len(heard)
    assert old.check() == []
    [(id, why)] = chat(b).check()
    assert id == "deep" and "reaches the pattern step 'b'" in why
    assert before == (dump(store, every_table=True), calls, len(model.calls), len(heard))


def test_check_is_given_each_context(store):
    runner = Runner(Do(lambda task: current_run().context["user"] + paid(task)), store=store)
    runner.run("x", context={"user": "ada"})
    assert "given no context=" in runner.check()[0].why
    assert runner.check(context=lambda run: {"user": "ada"}) == []


def look_up(city: str) -> str:
    return f"{city} is sunny"


@pytest.mark.parametrize("together", [False, True])
def test_a_tool_whose_call_has_finished_can_be_removed(store, together):
    send = tool(Calls().step, approval=True)
    calls = [ToolCall("look_up", {"city": "Rome"}), ToolCall("step", {"task": "go"})]
    model = ScriptedModel([*([calls] if together else calls), "Done."])
    app(store, ReActAgent([look_up, send], model=model)).run("x", run_id="r")
    assert app(store, ReActAgent([send], model=model)).resume("r", "approve").answer == "Done."
    assert [m.text for m in model.calls[-1] if m.role == "tool"] == ["Rome is sunny", "go!"]


def test_a_tool_that_a_models_code_has_called_can_be_removed(store):
    send = tool(sent := Calls().step, approval=True)
    scripts = ["a = look_up('Rome')", "b = look_up('Oslo')\nprint(step(a + b))"]
    model = ScriptedModel([*(f"```python\n{code}\n```" for code in scripts), "Done."])
    app(store, CodeAgent([look_up, send], model=model)).run("x", run_id="r")
    assert app(store, CodeAgent([send], model=model)).resume("r", "approve").answer == "Done."
    assert sent.__self__ == ["Rome is sunnyOslo is sunny"]


@pytest.mark.parametrize(
    ("question", "draft", "stands"),
    [
        ("Shall we pay Ann 40 francs?", "d", True),
        ("Shall we pay Ann 40 francs?", "other", False),
        ("Shal we pay Ann 90 francs?", "d", False),
        ("Shal we pay Bob 40 francs?", "d", False),
        ("Shal we pay Dan 40 francs?", "d", False),
        ("Shal we pay Anna 40 francs?", "d", False),
        ("Shal we pay Ann 40 frnacs!", "d", True),
        ("Shal we not pay Ann 40 francs?", "d", False),
    ],
)
def test_a_typo_in_an_answered_question_can_be_mended(store, question, draft, stands):
    def asking(*shown):
        return app(store, Do(lambda task: ask_human(*shown) + ask_human("Sure?")))

    old = asking("Shal we pay Ann 40 francs?", "d")
    old.resume(old.run("x", run_id="r"), "yes")
    assert asking(question, draft).resume("r", "!").ok == stands


def test_a_sleep_keeps_its_end_though_an_earlier_one_was_removed(store, clock):
    def closing(*first):
        def body(task):
            for seconds in first:
                current_run().sleep(seconds)
            tool(a)(task)
            return nap(task)

        return Runner(Do(body), store=store, name="app")

    closing(0.01).start("x", run_id="r")
    worked(closing(0.01))
    assert closing().resume("r").suspended
    clock.shift(DAY)
    assert worked(closing()).answer == "slept"


def test_an_old_worker_does_not_pass_over_a_sleep_that_a_change_has_added(store, clock):
    def shipping(is_new):
        body = Do(lambda task: (is_new and changed("cool off") and nap(task)) or tool(a)(task))
        return Runner(body, store=store, name="app")

    shipping(True).start("x", run_id="r")
    worked(shipping(True))
    clock.shift(DAY)
    assert "where the record has a sleep" in worked(shipping(False)).error
    assert worked(shipping(True)).answer == "slept"


def test_a_changed_child_keeps_its_name_as_a_tool():
    assert list(ReActAgent([Changed("louder", b, old=a)]).tools) == ["a"]


def test_check_sees_a_decision_that_no_longer_fits_and_runs_nothing_after_one(store):
    after = Calls()

    def asking(*choices):
        return app(store, Do(lambda task: ask_human("Go?", choices=choices) and after.step(task)))

    old = asking("yes", "no")
    old.answer("r", {old.run("x", run_id="r").waiting_for["id"]: "yes"})
    assert "no longer among the choices" in asking("ship", "hold").check()[0].why
    assert (old.check(), after) == ([], [])


def test_a_body_starts_and_sends_once_however_often_it_is_resumed_or_checked(store):
    child = Runner(PatternChain([paid, paid]), store=store, name="child")
    body = Do(lambda task: child.send(child.start(task), "paid", 1) or paid(task))
    runner = started(body, store)
    before = dump(store, every_table=True)
    assert (runner.check(), dump(store, every_table=True)) == ([], before)
    runner.send("r", "paid", 2)
    assert worked(runner).ok
    [_, only] = runner.store.runs()
    assert len(runner.store.audit(only.id)) == 1
