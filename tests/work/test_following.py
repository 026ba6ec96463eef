"""`follow`, and the events of a tool that waits."""

import asyncio
import json
import threading

import pytest

from brain.errors import UnknownRunError
from brain.patterns import HITL, Parallel, PatternChain, ReActAgent, Runner, current_run, tool
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Ask, Calls, Do, boom, echo_model
from tests.work.parts import paid, started, worked


def told(events):
    return [(e.kind, e.path, e.data, e.call_id) for e in events if e.kind != "token"]


def clerk(store, **options):
    model = ScriptedModel([ToolCall("step", {"task": "a"}, "call-7"), "Done."])
    return Runner(
        ReActAgent([tool(Calls().step, approval=True)]), model=model, store=store, **options
    )


def test_a_finished_run_is_followed_as_it_was_streamed(store):
    noting = Do(lambda task: current_run().emit("progress", done=1) or task)
    pattern = PatternChain([noting, Ask(), tool(Calls().step), boom])
    runner = Runner(pattern, model=echo_model(), store=store)
    live = list(runner.stream("x", run_id="r"))
    followed = list(runner.follow("r"))
    assert told(followed) == told(live) and followed[-1].result.error == live[-1].result.error
    assert [event.seq for event in followed] == list(range(1, len(followed) + 1))
    assert told(runner.follow("r", after=3)) == told(followed[3:])
    assert json.loads(json.dumps(followed[3].to_dict()))["data"] == {"done": 1}


def test_a_tool_that_waits_has_an_event_of_its_own_and_keeps_its_id(store):
    heard = []
    runner = clerk(store, on_event=heard.append)
    result = runner.resume(runner.run("x", run_id="r"), "approve")

    def of_tool(events):
        return [(event.kind, event.call_id) for event in events if event.kind.startswith("tool")]

    call, waiting, end = ((f"tool_{kind}", "call-7") for kind in ("call", "waiting", "result"))
    assert of_tool(heard) == [call, waiting, call, end]
    assert of_tool(runner.follow("r")) == [call, waiting, end]
    for each in result, runner.store.load("r"):
        assert [span.call_id for span in each.trace.walk() if span.kind == "tool"] == ["call-7"]


def test_following_ends_at_a_wait_and_goes_on_from_there(store):
    runner = started(Do(lambda task: current_run().emit("hello") or paid(task)), store)
    first = list(runner.follow("r"))
    assert [event.kind for event in first] == ["start", "start", "hello", "paused"]
    runner.send("r", "paid", 1)
    threading.Timer(0.2, worked, [runner]).start()
    rest = list(runner.follow("r", after=first[-1].seq))
    assert [event.kind for event in rest] == ["received", "end", "end"]
    assert rest[-1].result.answer == "x paid 1"


def test_events_come_while_the_run_still_works(store):
    seen = threading.Event()
    slow = Do(lambda task: current_run().emit("begun") or seen.wait(30))
    runner = Runner(Parallel([slow]), store=store)
    runner.start("x", run_id="r")
    threading.Thread(target=worked, args=[runner]).start()
    for event in Runner(str.upper, store=store).follow("r"):
        if event.kind == "begun":
            seen.set()
    assert "True" in event.result.answer


def test_async_callers_can_follow_and_stream_a_resume(store):
    runner = Runner(HITL(), store=store)
    runner.run("x", run_id="r")

    async def kinds(events):
        return [event.kind async for event in events]

    assert asyncio.run(kinds(runner.afollow("r")))[-1] == "waiting"
    assert asyncio.run(kinds(runner.astream_resume("r", "approve")))[-1] == "end"
    assert runner.store.load("r").ok


def test_an_unknown_run_is_refused_at_once(store):
    with pytest.raises(UnknownRunError):
        Runner(str.upper, store=store).follow("r")
