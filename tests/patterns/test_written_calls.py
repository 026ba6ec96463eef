"""Calls that a model writes in a fence, as a list or after a tag are never taken for its answer."""

import dataclasses

import pytest

from brain.patterns import BasePattern, ReActAgent, Runner, ask_model, tool
from brain.testing import ScriptedModel, ToolCall
from tests.patterns.test_react import add, run

ONE = '{"name": "add", "arguments": {"a": 2, "b": 3}}'
TWO = '{"name": "echo", "arguments": {"text": "it\'s ) ]"}}'
REPR = (
    "[{'id': 'c', 'type': 'function', 'function': {'name': 'add', 'arguments': {'a': 2, 'b': 3}}}]"
)


def echo(text: str) -> str:
    return text


def observed(result):
    return [step.observation for step in result.steps if step.action]


@pytest.mark.parametrize(
    "text",
    [
        f"[{ONE}]",
        f"```\n{ONE}\n```",
        f"```json\n[\n  {ONE}\n]\n```",
        f"I will add them.\n\n[{ONE}]",
        f"Thought: {{a}} and {{b}} are given.\nAction:\n[{ONE}]",
        f"Calling tools:\n{REPR}",
        f"The sum is needed.\nCalling tools: {REPR}",
        f"[TOOL_CALLS] [{ONE}]",
        f"Die Summe fehlt.[TOOL_CALLS][{ONE}]",
        f"<|python_tag|>{ONE}<|eom_id|>",
        f"functools[{ONE}]",
        f'{{"tool_calls": [{{"function": {ONE}}}]}}',
        r'[{"function": {"name": "add", "arguments": "{\"a\": 2, \"b\": 3}"}}]',
        "I will add.\nadd(a=2, b=3)",
        "```\nadd(a=2, b=3)\n```",
        '```\nadd({"a": 2, "b": 3})\n```',
        "Action:\n```\nadd(a=2, b=3)\n```",
        "Let me add.\n```python\n# the sum\nadd(\n    a=2,\n    b=3,\n)\n```",
        "Gern.\n```tool_code\nprint(default_api.add(a=2, b=3))\n```\n```tool_output\n99\n```",
    ],
)
@pytest.mark.parametrize("invented", ["", "\nObservation: 99\nFinal Answer: 99"])
def test_it_runs(text, invented):
    result, model = run([text + invented, "Done"])
    assert (observed(result), result.answer) == (["5"], "Done")
    assert not any("99" in message.text for message in model.calls[1])


@pytest.mark.parametrize(
    "text",
    [
        f"[{ONE}, {TWO}]",
        f"I will do both: [{ONE}, {TWO}]",
        f"{ONE}\n{TWO}",
        f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
        '[add(a=2, b=3), echo(text="it\'s ) ]")]',
        '```\nadd(a=2, b=3)\necho("it\'s ) ]")\n```',
    ],
)
def test_each_of_several_runs_under_its_own_id(text):
    result, model = run([text, "Done"], [add, echo])
    assert observed(result) == ["5", "it's ) ]"]
    assert len({message.tool_call_id for message in model.calls[1][-2:]}) == 2


def test_the_model_is_told_of_an_unknown_tool_in_a_list():
    result, _ = run([f"[{ONE}, {TWO}]", "Done"])
    assert observed(result)[0] == "5" and "no tool 'echo'" in observed(result)[1]


@pytest.mark.parametrize(
    "text",
    [
        f"Die Summe fehlt.\n[{ONE}]",
        f"The sum comes first.\n```\n{ONE}\n```",
        f"I will add.\n[{ONE}]\nThe sum is 99.",
        f"[{ONE}, {ONE[:-9]}",
        "```\nadd(2, 3)\n```",
        "add(a=2, b=3)",
        f"To answer your question, here is the call:\n[{ONE}]",
        f"I will fetch a sample.\n[{ONE}]",
        f"Calling tools:\n[{TWO}]",
        f"[TOOL_CALLS] [{TWO}]",
        f"Sure thing[TOOL_CALLS][{ONE}]",
        "```\nadd(a=1 + 1, b=3)\n```",
        "```python\nadd(a=2, b=3)\n```",
        "```tool_code\ntotal = add(a=2, b=3)\nprint(total)\n```",
        '[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}',
        '<function=add>{"a": 2, "b": 3}</function>',
        '<function_calls>\n<invoke name="add">\n<parameter name="a">2</parameter>',
    ],
)
def test_what_is_unclear_or_unreadable_is_asked_again(text):
    result, model = run([text, ONE, "Done"])
    assert "nothing was run" in model.calls[1][-1].text
    assert (observed(result), result.answer) == (["5"], "Done")
    assert not run([text] * 3)[0].ok


@pytest.mark.parametrize(
    "text",
    [
        f"For example:\n[{ONE}, {ONE}]",
        f"The log shows:\n```\n[{ONE}]\n```",
        f"You can call it so:\n[TOOL_CALLS] [{ONE}]",
        f"Mistral writes `[TOOL_CALLS] [{ONE}]`",
        f"I will not run this:\n[{ONE}]",
        f"Steps\n- [{ONE}]",
        f"> [{ONE}]",
        f"```\n[{ONE}]\n```\nSend that to the server.",
        "I will use add(a=2, b=3) next time.",
        "add(a=2, b=3) gives 5.",
        "The signature is:\n```\nadd(a, b)\n```",
        "```python\ndef add(a, b):\n    return a + b\n\nadd(a=2, b=3)\n```",
        "```\nadd(a=2, b=3)\nx = 1\n```",
        "```\nsubtract(a=2, b=3)\n```",
        '[{"name": "add", "description": "Adds.", "parameters": {}}]',
        '[{"name": "Ada", "input": "x"}]',
        "Mistral's tag is [TOOL_CALLS].",
        "Qwen puts <tool_call> before a call (as JSON).",
        "I will write it.\n```python\nprint('hi')\n```",
        f"[{TWO}]",
    ],
)
def test_what_only_quotes_a_call_is_an_answer(text):
    result, _ = run([text])
    assert (result.answer, result.usage.tool_calls) == (text, 0)


def test_a_final_answer_and_a_typed_one_may_be_a_list_of_calls():
    @dataclasses.dataclass
    class Planned:
        name: str
        arguments: dict

    assert run([f"Final Answer: [{ONE}]"])[0].answer == f"[{ONE}]"
    assert run([f"[{ONE}]"], output=list[Planned])[0].value == [Planned("add", {"a": 2, "b": 3})]
    assert observed(run([f"[{ONE}]", "5"], output=int)[0]) == ["5"]


@pytest.mark.parametrize("parallel", [True, False])
def test_a_pause_among_several_resumes(store, parallel):
    model = ScriptedModel([f"So.\n[{ONE}]", f"[{ONE}, {TWO}]", "Done"])

    def runner():
        agent = ReActAgent([add, tool(echo, approval=True)], parallel_tools=parallel)
        return Runner(agent, model=model, store=store)

    done = runner().resume(runner().run("x").run_id, "approve")
    assert (observed(done), done.usage.tool_calls, done.answer) == (["5", "it's ) ]"], 2, "Done")


@pytest.mark.parametrize(
    ("text", "made"),
    [
        (f"I will do both: [{ONE}, {TWO}]", [ToolCall("add", {"a": 2, "b": 3})]),
        (f"```\n[{ONE}]\n```", []),
    ],
)
def test_a_run_that_read_less_of_a_reply_resumes_as_it_began(store, text, made):
    asking = tool(echo, approval=True)

    class Earlier(BasePattern):
        """Records what an earlier release did: it made the first call, or asked again."""

        def run(self, task, **kwargs):
            ask_model(task)
            for call in made:
                tool(add).respond(call)
            asking.respond(ask_model(task).tool_calls[0])

    model = ScriptedModel([text, ToolCall("echo", {"text": "hi"}), "5"])
    Runner(Earlier(name="ops"), model=model, store=store).run("x", run_id="r")
    agent = ReActAgent([add, asking], name="ops", output=int)
    done = Runner(agent, model=model, store=store).resume("r", "approve")
    assert (done.value, done.usage.tool_calls) == (5, len(made) + 1)
