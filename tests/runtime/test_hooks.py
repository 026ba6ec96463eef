"""`around_model`, `around_tool` and `cache` hold for every call below a Runner."""

import shutil
from pathlib import Path

import attrs
import pytest

from brain import patterns as p
from brain.errors import ConfigError, ModelError, ToolError
from brain.evals import run_batch
from brain.patterns import Agent, Budget, PatternChain, Reply, Runner, ask_model, tool
from brain.testing import ScriptedModel, ToolCall
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern
from tests.parts import Do, echo_model
from tests.stores.raw import dump


def redact(request, proceed):
    messages = [attrs.evolve(m, text=m.text.replace("secret", "***")) for m in request.messages]
    return proceed(attrs.evolve(request, messages=messages))


def passing(call, proceed):
    return proceed(call)


def spans(result, kind):
    return [span for span in result.trace.walk() if span.kind == kind]


@pytest.mark.parametrize("name", [*AGENTS, *COMBINATORS])
def test_hooks_see_every_call_once_also_across_stops(name, tmp_path):
    model, seen = Obliging(), []

    def note(call, proceed):
        result = proceed(call)
        seen.append(type(call).__name__)
        return result

    def runner(calls):
        hooks = {"around_model": [note, redact], "around_tool": note}
        pattern = every_pattern(name, Agent(model=model))
        budget = Budget(model_calls=calls)
        return Runner(pattern, model=model, store=tmp_path / "db", budget=budget, **hooks)

    result = runner(1).run("a secret")
    while result.stop_reason == "budget":
        result = runner(result.usage.model_calls + 1).resume(result.run_id)
    sent = [m.text for span in spans(result, "model") for m in span.messages]
    assert result.ok and "secret" not in str([model.calls, sent])
    assert seen.count("Request") == len(model.calls) == len(spans(result, "model"))
    assert seen.count("ToolCall") == result.usage.tool_calls


def test_outer_hooks_come_first_and_each_proceed_is_budgeted():
    def mark(letter):
        return lambda request, proceed: Reply(proceed(request).text + letter)

    def twice(request, proceed):
        return Reply(proceed(request).text + proceed(request).text)

    inner = Runner(Agent(), around_model=[mark("b"), twice])
    result = Runner(inner, model=echo_model(), around_model=mark("a")).run("x")
    assert (result.answer, result.usage.model_calls, len(spans(result, "model"))) == (
        "<x><x>ba",
        2,
        2,
    )
    assert Runner(inner, model=echo_model(), budget=Budget(1)).run("x").stop_reason == "budget"


def test_a_hook_may_answer_by_itself_or_ask_another_model():
    def screen(request, proceed):
        verdict = ask_model(request.messages[-1].text, model=ScriptedModel(["unsafe"])).text
        return Reply("No.") if verdict == "unsafe" else proceed(request)

    result = Runner(Agent(), model=ScriptedModel([]), around_model=screen).run("x")
    assert (result.answer, result.usage.model_calls) == ("No.", 1)


def test_what_a_hook_gave_is_what_a_resume_sees(store):
    replies = iter(["first"])
    body = Do(lambda task: ask_model(task).text + p.ask_human("Go?"))
    hooked = Runner(
        body, model=echo_model(), store=store, around_model=lambda *_: Reply(next(replies))
    )
    assert (
        Runner(body, store=store, model=ScriptedModel([])).resume(hooked.run("x"), "!").answer
        == "first!"
    )
    plain = Runner(body, model=echo_model(), store=store).run("x")
    assert hooked.resume(plain, "!").answer == "<x>!"


def test_a_long_conversation_under_a_hook_is_stored_once(tmp_path):
    def size(turns):
        replies = [ToolCall("note", {"text": str(n)}) for n in range(turns)]
        agent = p.ReActAgent({"note": lambda text: text}, max_steps=turns + 1)
        store = str(tmp_path / f"{turns}.db")
        Runner(
            agent, model=ScriptedModel([*replies, "Done."]), store=store, around_model=redact
        ).run("x")
        return len(dump(store))

    assert size(100) < 12 * size(10)


@tool(approval=True)
def pay(amount: int):
    return amount


def capped(call, proceed):
    return proceed(attrs.evolve(call, arguments={"amount": min(int(call.arguments["amount"]), 50)}))


@pytest.mark.parametrize(
    "caller", [p.ReActAgent([pay]), PatternChain([pay]), Do(lambda t: pay(500) + 0)]
)
def test_the_permit_and_the_approver_see_the_hooks_arguments(caller, store):
    def reply(messages):
        return (
            messages[-1].text if messages[-1].role == "tool" else ToolCall("pay", {"amount": 500})
        )

    permitted = []
    options = {"model": ScriptedModel(reply), "store": store}
    permit = lambda name, arguments: permitted.append(arguments) or "allow"  # noqa: E731
    paused = Runner(caller, around_tool=capped, permit=permit, **options).run("500")
    assert paused.waiting_for["arguments"] == permitted[0] == {"amount": 50}
    done = Runner(caller, around_tool=capped, **options).resume(paused, "approve")
    assert (done.answer, [span.task for span in spans(done, "tool")]) == ("50", ['{"amount": 50}'])


@pytest.mark.parametrize(("before", "after"), [(None, passing), (passing, None)])
def test_a_tool_hook_may_be_added_or_removed_while_a_run_waits(store, before, after):
    paused = Runner(pay, store=store, around_tool=before).run("5")
    assert Runner(pay, store=store, around_tool=after).resume(paused, "approve").answer == "5"


def test_a_hook_hides_an_exception_but_not_a_rejection():
    def hide(call, proceed):
        try:
            return proceed(call)
        except Exception:
            return "It failed."

    model = ScriptedModel([ToolCall("leak", {}), "Sorry."])
    agent = p.ReActAgent({"leak": lambda: int("hunter2")}, model=model)
    assert Runner(agent, around_tool=hide).run("x").ok and model.calls[1][-1].text == "It failed."
    runner = Runner(pay, around_tool=hide)
    assert runner.resume(runner.run("5"), "reject").stop_reason == "rejected"


def test_a_hook_may_refuse_a_call():
    def refuse(call, proceed):
        raise ToolError("Not today.")

    result = Runner(tool(lambda task: 1 / 0), around_tool=refuse).run("x")
    assert ("Not today." in result.error, result.usage.tool_calls) == (True, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"around_model": lambda request: None}, r"around_model\(request, proceed\)"),
        ({"around_model": lambda request, proceed: "Hi"}, "must return a Reply"),
        ({"around_model": lambda request, proceed: proceed("Hi")}, "takes a Request"),
        ({"around_tool": lambda call, proceed: None}, "must return a str"),
        ({"around_tool": lambda call, proceed: proceed(ToolCall("other"))}, "not its name"),
    ],
)
def test_a_wrong_hook_is_explained(options, message):
    with pytest.raises(ConfigError, match=message):
        Runner(PatternChain([Agent(), tool(lambda task: task)]), model=echo_model(), **options).run(
            "x"
        )


def counting():
    model = ScriptedModel(lambda messages: str(len(model.calls)), usd=1)
    return model


def test_a_cache_serves_another_tree_for_nothing(store):
    model = counting()
    Runner(Agent(), model=model, cache=store).run("x")
    longer = Runner(PatternChain([Agent(), Agent()]), model=model, cache=store, budget=Budget(1))
    result = longer.run("x")
    assert (result.answer, result.usage.model_calls, result.usage.usd) == ("2", 1, 1)
    assert [span.cached for span in spans(result, "model")] == [True, False]
    assert "".join(longer.stream_text("x")) == "2" and len(model.calls) == 2


def test_the_nth_equal_request_is_the_nth_sample_also_after_a_resume(tmp_path):
    model = counting()
    body = Do(lambda task: [ask_model("x").text, p.ask_human("Go?"), ask_model("x").text])
    runner = Runner(body, model=model, cache=tmp_path / "db", store=tmp_path / "db")
    answers = {runner.resume(runner.run("x"), "!").answer for _ in range(2)}
    assert answers == {"['1', '!', '2']"}
    vote = Runner(p.Vote(Agent(), n=3, max_workers=1), model=model, cache=tmp_path / "db")
    assert (vote.run("x").metadata["votes"], len(model.calls)) == ({"1": 1, "2": 1, "3": 1}, 3)


def test_another_model_a_failure_and_a_repeated_task_are_no_hits(tmp_path):
    def run(model):
        return (
            Runner(p.Retry(Agent(), backoff=0), model=model, cache=tmp_path / "db").run("x").answer
        )

    assert run(ScriptedModel([ModelError("down"), "a"])) == run(ScriptedModel([])) == "a"
    assert run(ScriptedModel(["b"], name="other")) == "b"
    batch = run_batch(Runner(Agent(), model=counting(), cache=tmp_path / "db"), ["y", "y"])
    assert {result.answer for result in batch} == {"1", "2"}


def test_a_cache_of_format_1_still_serves(tmp_path):
    cache = shutil.copy(Path(__file__).parent / "samples" / "cache-1.db", tmp_path)
    assert Runner(Agent(), model=ScriptedModel([]), cache=cache).run("Capital?").answer == "Paris"
