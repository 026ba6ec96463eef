"""Tools that yield."""

import itertools
import threading

import pytest

from brain.patterns import Budget, ReActAgent, Runner, ask_human, tool
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Do


def rows():
    yield from "ab"


async def async_rows():
    for row in "ab":
        yield row


def broken():
    yield "a"
    raise OSError("the feed broke")


def slow():
    while not threading.Event().wait(0.01):
        yield "a"


def told(function):
    model = ScriptedModel([ToolCall("get"), "Done"])
    assert ReActAgent({"get": function}, model=model).run("Go").ok
    return model.calls[1][-1].text


@pytest.mark.parametrize("function", [rows, async_rows])
def test_the_model_gets_what_was_yielded(function):
    assert told(function) == '["a", "b"]'


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (broken, "the feed broke"),
        (lambda: itertools.count(), "yielded over 100,000 items"),
        (tool(slow, timeout=0.05), "timed out"),
    ],
)
def test_a_failure_midway_is_the_calls(function, error):
    assert error in told(function)


def test_a_deadline_ends_a_tool_that_yields_for_ever():
    agent = ReActAgent([slow], model=ScriptedModel([ToolCall("slow")]))
    assert Runner(agent, budget=Budget(seconds=0.1)).run("Go").stop_reason == "deadline"


def test_its_effects_happen_once_and_its_items_are_stored(store):
    sent = []

    @tool
    def send():
        for name in "ab":
            sent.append(name)
            yield name

    def body(task):
        receipts = send()
        ask_human("Go on?")
        return "+".join(receipts)

    Runner(Do(body), store=store).run("Go", run_id="r")
    assert sent == ["a", "b"]
    assert Runner(Do(body), store=store).resume("r", "yes").answer == "a+b"
    assert sent == ["a", "b"]
