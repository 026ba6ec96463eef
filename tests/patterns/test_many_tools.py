"""Deferred tools, and the to-do list."""

import json
import re

import pytest

from brain.memory import Conversation
from brain.patterns import CodeAgent, PlanExecute, ReActAgent, Runner, Supervisor, tool
from brain.testing import ScriptedModel, ToolCall
from brain.tools import Tool, todo
from tests.parts import in_turn


def clock() -> str:
    """Tell the time."""
    return "noon"


@tool(defer=True)
def get_weather(city: str) -> str:
    """Give the forecast for a place."""
    return f"Sun in {city}"


@tool(defer=True, approval=True)
def refund(amount: int) -> str:
    """Pay money back to a customer."""
    return f"refunded {amount}"


TOOLS = [refund, clock, get_weather]
WEATHER = ToolCall("get_weather", {"city": "Oslo"})


def search(query):
    return ToolCall("search_tools", {"query": query})


def code(text):
    return f"```python\n{text}\n```"


def offered(model):
    return [[spec.name for spec in call.tools] for call in model.calls]


@pytest.mark.parametrize("kind", [ReActAgent, lambda tools: Supervisor({"a": str}, tools=tools)])
def test_a_deferred_tool_is_neither_shown_nor_callable_until_it_is_found(kind):
    model = in_turn(WEATHER, search("forecast"), WEATHER, search("money"), "Done.")
    result = Runner(kind(TOOLS), model=model).run("Go.")
    refused, _, answered, _ = (step.observation for step in result.steps[:4])
    assert "no tool 'get_weather'" in refused and "search_tools" in refused
    assert "refund" not in refused and answered == "Sun in Oslo"
    first, *later = offered(model)
    assert first[-2:] == ["clock", "search_tools"]
    assert [names[len(first) :] for names in later] == [
        [],
        ["get_weather"],
        ["get_weather"],
        ["get_weather", "refund"],
    ]
    assert all(names[: len(first)] == first for names in later)


def test_what_one_run_has_found_is_not_shown_to_the_next():
    agent = ReActAgent(TOOLS, model=(model := in_turn(search("forecast"), "Done.")))
    agent.run("Go."), agent.run("Go.")
    assert offered(model)[2] == ["clock", "search_tools"]


def test_a_tool_that_an_earlier_turn_of_the_memory_called_stays_found():
    model = ScriptedModel([search("forecast"), WEATHER, "Sun.", WEATHER, "Sun."])
    agent = ReActAgent(TOOLS, memory=Conversation(), model=model)
    agent.run("Today?")
    assert agent.run("And now?").steps[0].observation == "Sun in Oslo"


def test_a_search_that_finds_nothing_says_so_and_a_name_finds_its_tool():
    alike = [Tool(clock, name=f"get_{n}", description="get 7 " * n, defer=True) for n in range(20)]
    model = in_turn(search("zebra"), search("get_1"), "Done.")
    assert "No tool matches" in ReActAgent(alike, model=model).run("Go.").steps[0].observation
    assert offered(model)[2][1] == "get_1" and len(offered(model)[2]) == 6


def test_a_tool_of_your_own_keeps_the_name_of_the_search():
    model = in_turn("Done.")
    ReActAgent({"search_tools": clock, "refund": refund}, model=model).run("Go.")
    assert offered(model) == [["search_tools", "search_tools_"]]


def test_a_planner_is_not_shown_deferred_tools():
    model = ScriptedModel(lambda messages: "1. Tell the time.")
    PlanExecute(tools=TOOLS, model=model).run("Go.")
    assert "clock" in model.calls[0][-1].text and "refund" not in model.calls[0][-1].text


@pytest.mark.parametrize(
    ("kind", "turns"),
    [
        (ReActAgent, [search("forecast"), search("money"), ToolCall("refund", "5"), WEATHER]),
        (
            CodeAgent,
            map(code, ["search_tools('forecast')", "search_tools('money'); refund(5)"]),
        ),
    ],
)
def test_found_tools_outlast_a_resume(kind, turns, tmp_path):
    last = [code("get_weather('Oslo')")] * (kind is CodeAgent)
    model = in_turn(*turns, *last, "Done.")
    runner = Runner(kind(TOOLS), model=model, store=tmp_path / "runs.db")
    waiting = runner.run("Go.")
    again = Runner(kind(TOOLS), model=model, store=runner.store)
    assert again.resume(waiting.run_id, "approve").steps[-2].observation == "Sun in Oslo"


def test_a_tool_may_be_deferred_while_its_call_waits(tmp_path):
    model, store = in_turn(ToolCall("refund", {"amount": 5}), "Done."), tmp_path / "runs.db"
    Runner(ReActAgent([tool(refund, defer=False)]), model=model, store=store).run("Go.", run_id="r")
    result = Runner(ReActAgent([refund]), model=model, store=store).resume("r", "approve")
    assert result.steps[0].observation == "refunded 5"


def test_a_code_agent_is_told_of_a_found_function_without_a_change_to_its_system_prompt():
    call = code("get_weather('Oslo')")
    model = in_turn(call, code("search_tools('forecast')"), call, "Done.")
    refused, _, answered = CodeAgent(TOOLS, model=model).run("Go.").steps[:3]
    assert "NameError" in refused.observation and answered.observation == "Sun in Oslo"
    [system] = {call[0].text for call in model.calls}
    assert "def search_tools(" in system and "weather" not in system and "refund" not in system
    assert "def get_weather(city: str) -> str" in model.calls[2][-1].text


def test_the_right_one_of_102_real_functions_is_found(shared_data, stubbed_providers):
    cases = shared_data("bfcl.jsonl")
    tools = [
        Tool(clock, name=name, description=f["description"], schema=f["parameters"], defer=True)
        for name, f in {f["name"]: f for case in cases for f in case["functions"]}.items()
    ]
    found = 0
    for case in cases:
        ReActAgent(tools, model=(model := in_turn(search(case["task"]), "Done."))).run("Go.")
        assert len(offered(model)[1]) <= 6
        found += case["answer"]["name"] in offered(model)[1]
    assert len(tools) == 102 and found >= 57
    ReActAgent(tools).run(max((case["task"] for case in cases), key=len))
    assert len(json.dumps(stubbed_providers.requests[0].body)) < 1500  # bytes, so fewer tokens


def long_job(kind, first, last):
    """A model that makes two calls far apart, with much reading between them."""
    prompts = []

    def reply(messages):
        if "Write notes" in messages[-1].text:
            return "Notes."
        prompts.append("\n".join(message.text for message in messages))
        call = {1: first, 30: last}.get(len(prompts), ToolCall("read", {"page": len(prompts)}))
        if len(prompts) == 31:
            return "Done."
        return call if kind is ReActAgent else code(f"_ = {call.name}(**{call.arguments!r})\n_")

    model = ScriptedModel(reply)
    model.context_window = 6000
    return model, prompts


@tool(idempotent=True)
def read(page: int) -> str:
    return "all quiet " * 400


@pytest.mark.parametrize("kind", [ReActAgent, CodeAgent])
def test_a_to_do_list_outlasts_compaction_and_a_resume(kind, tmp_path):
    plan = ToolCall("set_todo", {"items": ["Mend the " + "very " * 50 + "roof"], "done": ["Look"]})
    model, prompts = long_job(kind, plan, ToolCall("refund", {"amount": 5}))

    def runner():
        agent = kind([todo(), read, tool(refund, defer=False)], max_steps=50)
        return Runner(agent, model=model, store=tmp_path / "runs.db")

    result = runner().resume(runner().run("Go.").run_id, "approve")
    assert result.ok and any(span.name == "compact context" for span in result.trace.walk())
    assert all(re.search(r"\[x\] Look\n\[ \] Mend the .* roof", each) for each in prompts[1:])


def test_a_code_agent_keeps_a_found_function_in_sight():
    model, prompts = long_job(CodeAgent, search("forecast"), WEATHER)
    assert CodeAgent([read, get_weather], max_steps=50, model=model).run("Go.").ok
    assert all("def get_weather(" in prompt for prompt in prompts[1:])


def test_an_agent_and_its_helper_that_hold_one_to_do_tool_have_a_list_each():
    def plan(text):
        return ToolCall("set_todo", {"items": [text]})

    lists, forget = todo(), {"context_tokens": 2500, "context_policy": lambda transcript: []}
    reads = [ToolCall("read", {"page": page}) for page in range(3)]
    inner = ScriptedModel([plan("Sweep"), *reads, "Swept."])
    outer = ScriptedModel([plan("Lead"), ToolCall("helper", {"task": "x"}), *reads, "Done."])
    helper = ReActAgent([lists, read], model=inner, **forget)
    assert Supervisor({"helper": helper}, tools=[lists, read], model=outer, **forget).run("Go.").ok
    for model, own in (inner, "Sweep"), (outer, "Lead"):
        assert not any(call.name == "set_todo" for m in model.calls[-1] for call in m.tool_calls)
        assert re.findall(r"\[ \] (\w+)", " ".join(m.text for m in model.calls[-1])) == [own]


@pytest.mark.parametrize(
    ("kind", "find", "call"),
    [
        (ReActAgent, search("forecast"), WEATHER),
        (CodeAgent, code("search_tools('forecast')"), code("get_weather('Oslo')")),
    ],
)
def test_a_tool_that_was_found_in_an_earlier_turn_of_the_memory_can_be_called(kind, find, call):
    agent = kind(TOOLS, memory=Conversation(), model=ScriptedModel([find, "Yes.", call, "Sun."]))
    agent.run("Can you tell the weather?")
    assert agent.run("Do.").steps[0].observation == "Sun in Oslo"


def test_a_deferred_worker_is_not_shown():
    Supervisor([get_weather, str.upper], model=(model := in_turn("Done."))).run("Go.")
    assert offered(model) == [["upper", "search_tools"]]


def test_a_vast_pinned_result_leaves_room_to_work():
    model, prompts = long_job(ReActAgent, ToolCall("plan"), ToolCall("plan"))
    plan = tool(lambda: "Begin. " + "step " * 9000 + "End.", name="plan", pinned=True)
    assert ReActAgent([plan, read], max_steps=50, model=model).run("Go.").ok
    assert "Begin." in prompts[20] and "End." in prompts[20]
