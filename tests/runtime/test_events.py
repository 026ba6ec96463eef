import asyncio
import contextlib
import itertools
import threading

import pytest

from brain.models import OpenAIChat, Price
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Loop,
    Parallel,
    PatternChain,
    ReActAgent,
    Runner,
    Usage,
    Workflow,
    ask_human,
    current_run,
    once,
    tool,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Calls, Do, boom, echo_model


def test_a_stream_has_events_from_every_depth_and_ends_with_the_result():
    inner = Agent(name="inner", model=ScriptedModel(["deep down"]))
    model = ScriptedModel([ToolCall("inner", {"task": "dig"}), "up"])
    events = list(ReActAgent([inner], name="outer", model=model).stream("x"))
    tokens = [(event.path, event.data) for event in events if event.kind == "token"]
    below = ("outer", "inner", "inner")
    assert tokens == [(below, "deep"), (below, " down"), (("outer",), "up")]
    assert [event.data for event in events if event.kind.startswith("tool")] == [
        {"name": "inner", "arguments": {"task": "dig"}},
        {"name": "inner", "result": "deep down", "ok": True},
    ]
    kinds = [event.kind for event in events]
    assert kinds.count("start") == kinds.count("end") == 5
    assert events[-1].result.answer == "up"


def test_a_stream_ends_with_a_pause_that_can_be_resumed():
    review = HITL()
    *_, waiting, last = review.stream("x")
    assert (waiting.kind, waiting.data) == ("waiting", last.result.waiting_for)
    assert review.resume(last.result, "approve").ok


def test_leaving_a_stream_starts_no_further_call():
    model, heard = echo_model(), []
    runner = Runner(Loop(Agent(), max_iterations=50), model=model, on_event=heard.append)
    stream = runner.stream("x")
    next(event for event in stream if event.kind == "token")
    stream.close()
    assert len(model.calls) == 1
    assert heard[-1].result.stop_reason == "cancelled"


def test_a_stream_raises_what_run_would():
    with pytest.raises(RuntimeError, match="boom"):
        list(Do(boom).stream("x"))


def test_a_pattern_can_stream_its_child():
    def relay(task):
        return "|".join(e.data for e in Agent().stream(task) if e.kind == "token")

    result = Runner(Do(relay), model=ScriptedModel(["a b"])).run("x")
    assert (result.answer, result.usage.model_calls) == ("a| b", 1)


def test_async_callers_get_the_same():
    async def main():
        agent = Agent(model=echo_model())
        return await agent.arun("a"), [event async for event in agent.astream("b")]

    result, events = asyncio.run(main())
    assert (result.answer, events[-1].result.answer) == ("<a>", "<b>")


def test_cancelling_arun_cancels_the_run():
    asleep, ended = threading.Event(), threading.Event()
    nap = Do(lambda task: (asleep.set(), current_run().sleep(3600)))

    def listen(event):
        if event.result and event.path == ("Runner",) and event.result.stop_reason == "cancelled":
            ended.set()

    async def main():
        task = asyncio.create_task(Runner(Parallel([nap, nap]), on_event=listen).arun("x"))
        await asyncio.to_thread(asleep.wait, 30)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    assert ended.wait(30)


def test_a_listener_that_raises_is_logged_and_harms_nothing(caplog, capsys):
    heard = []
    pattern = Do(lambda task: current_run().emit("progress", done=1))
    result = Runner(pattern, on_event=[boom, heard.append]).run("secret", run_id="r1")
    assert result.ok
    assert [event.data for event in heard if event.kind == "progress"] == [{"done": 1}]
    record = caplog.records[1]
    assert (record.name, record.run_id, record.path) == ("brain", "r1", "Runner/Do")
    assert "secret" not in caplog.text
    assert capsys.readouterr().out == ""


def test_stream_and_arun_take_the_task_as_run_does():
    flow = Workflow()
    flow.node(lambda n: n + 1, name="output")
    assert list(flow.stream(n=1))[-1].result.answer == "2"
    assert asyncio.run(Do(str.upper).arun(task="a")).answer == "A"


def test_async_steps_and_tools_of_an_async_caller_run_on_its_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def where(task):
            return f"{task} {asyncio.get_running_loop() is loop}"

        async def through_a_tool(task):
            return await tool(where)(task)

        async def blocking(task):  # it holds up the loop, so what it runs cannot use that
            return Parallel([where, where], lambda _: task).run(task).answer

        chain = PatternChain([where, tool(where), through_a_tool, blocking])
        return (await chain.arun("on it:")).answer

    assert asyncio.run(main()) == "on it: True True True"


def test_cancelling_arun_cancels_the_async_step_in_progress():
    async def main():
        began, cancelled = asyncio.Event(), asyncio.Event()

        async def step(task):
            began.set()
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.set()

        running = asyncio.create_task(Runner(step).arun("x"))
        await began.wait()
        running.cancel()
        await asyncio.wait_for(cancelled.wait(), 20)
        return running.cancelled()

    assert asyncio.run(main())


def test_a_run_that_paused_on_the_callers_loop_resumes_without_it():
    calls = Calls()

    async def step(task):
        return once(calls.step, task) + ask_human("Go on?")

    runner = Runner(step)
    paused = asyncio.run(runner.arun("x"))
    assert (runner.resume(paused, "yes").answer, calls) == ("x!yes", ["x"])


def test_a_listener_may_be_async_and_must_not_be_a_class():
    kinds = []

    async def listen(event):
        kinds.append(event.kind)

    Runner(str.upper, on_event=listen).run("x")
    assert kinds == ["start", "start", "end", "end"]
    with pytest.raises(TypeError, match=r"Pass an object: list\(\)"):
        Runner(str.upper, on_event=list)


def test_a_pattern_that_a_listener_runs_is_a_run_of_its_own():
    notes = []
    summarize = Agent(model=echo_model())

    def listen(event):
        if event.kind == "end":
            notes.append(summarize.run("note").answer)

    runner = Runner(Agent(), model=echo_model(), budget=Budget(model_calls=1), on_event=listen)
    assert (runner.run("x").answer, notes) == ("<x>", ["<note>"] * 3)


def test_an_async_step_that_blocks_the_loop_does_not_stall_its_stream():
    async def blocking(task):
        return Parallel([Agent(), Agent()], lambda _: "both").run(task).answer

    async def main():
        runner = Runner(Parallel([blocking, Agent()]), model=echo_model(), max_concurrency=1)
        return [event async for event in runner.astream("x")][-1].result

    assert [child.answer for child in asyncio.run(main()).children[0].children] == ["both", "<x>"]


def cancelled_at(wanted, model, tmp_path):
    """The usage of a stored run whose stream was closed at the first event that is `wanted`."""
    runner = Runner(Agent(), model=model, store=tmp_path / "runs.db")
    with contextlib.closing(runner.stream("Tell me a long story", run_id="r")) as events:
        next(event for event in events if wanted(event))
    return runner.store.load("r").usage


def test_a_call_that_was_cancelled_before_it_was_made_is_not_counted(tmp_path):
    model = ScriptedModel(["Once"], usd=1)
    usage = cancelled_at(lambda event: event.span.kind == "model", model, tmp_path)
    assert (usage, model.calls) == (Usage(), [])


def test_a_reply_that_was_cut_short_is_charged_by_an_estimate(tmp_path):
    class Endless(OpenAIChat):
        def complete(self, request):
            for _ in range(50):
                request.on_token("word")
            current_run().sleep(60)

    tokens = itertools.count(1)
    model = Endless("any", price=Price(input=0, output=1e6))
    usage = cancelled_at(lambda e: e.kind == "token" and next(tokens) == 50, model, tmp_path)
    assert (usage.model_calls, usage.output_tokens, usage.usd) == (1, 50, 50)
    assert usage.input_tokens > 0
