"""Calls that a model writes in a fence, as a list or after a tag are run, or asked about."""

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
        f"[TOOL_CALLS] [{ONE}]",
        f"<|python_tag|>{ONE}<|eom_id|>",
        f"functools[{ONE}]",
        f'{{"tool_calls": [{{"function": {ONE}}}]}}',
        r'[{"function": {"name": "add", "arguments": "{\"a\": 2, \"b\": 3}"}}]',
        "add(a=2, b=3)",
        "```\nadd(\n    a=2,\n    b=3,\n)\n```",
        "```tool_code\nprint(default_api.add(a=2, b=3))\n```",
    ],
)
def test_a_reply_that_is_only_a_call_runs(text):
    result, _ = run([text, "Done"])
    assert (observed(result), result.answer) == (["5"], "Done")


@pytest.mark.parametrize(
    "text",
    [
        f"[{ONE}, {TWO}]",
        f"{ONE}\n{TWO}",
        f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
        '[add(a=2, b=3), echo(text="it\'s ) ]")]',
        '```\nadd(a=2, b=3)\necho(text="it\'s ) ]")\n```',
    ],
)
def test_each_of_several_runs_under_its_own_id(text):
    result, model = run([text, "Done"], [add, echo])
    assert observed(result) == ["5", "it's ) ]"]
    assert len({message.tool_call_id for message in model.calls[1][-2:]}) == 2


AS_JSON = [
    f"I will add them.\n\n[{ONE}]",
    f"Thought: {{a}} and {{b}} are given.\nAction:\n[{ONE}]",
    f"Calling tools:\n{REPR}",
    f"Die Summe fehlt.[TOOL_CALLS][{ONE}]",
    f"Mistral emits:\n[TOOL_CALLS][{ONE}]",
    f"The sum comes first.\n```\n{ONE}\n```",
    f"For example:\n[{ONE}, {ONE}]",
    f"I will not run this:\n[{ONE}]",
    f"[{ONE}, {ONE[:-9]}",
    f"[{ONE}, {TWO}]",  # one is of an unknown tool
    '[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}',
    '<function=add>{"a": 2, "b": 3}</function>',
    '<function_calls>\n<invoke name="add">\n<parameter name="a">2</parameter>',
]
AS_PYTHON = [
    "I'll wait for your confirmation before running:\n```python\nadd(a=2, b=3)\n```",
    "I'll skip this one:\n```\nadd(a=2, b=3)\n```",
    "Once you approve, I'll call:\nadd(a=2, b=3)",
    "The bug is on this line:\n\n```python\nadd(\n    a=2,\n    b=3,\n)\n```",
    "Gern.\n```tool_code\nprint(default_api.add(a=2, b=3))\n```\n```tool_output\n99\n```",
    "```python\ndef add(a, b):\n    return a + b\n\nadd(a=2, b=3)\n```",
    "```python\nadd(a=2, b=3)\n```",
    "```sql\nadd(a=2, b=3)\n```",
    "```\nadd(2, 3)\n```",
    "```\nadd(a=1 + 1, b=3)\n```",
]


@pytest.mark.parametrize("text", AS_JSON + AS_PYTHON)
@pytest.mark.parametrize("invented", ["", "\nObservation: 99\nFinal Answer: 99"])
def test_any_other_reply_that_ends_in_a_call_is_asked_again(text, invented):
    result, model = run([text + invented, ONE, "Done"])
    assert "nothing was run" in model.calls[1][-1].text
    assert (observed(result), result.answer) == (["5"], "Done")


@pytest.mark.parametrize("text", AS_JSON)
def test_json_that_the_model_insists_on_is_no_answer(text):
    result, model = run([text] * 3)
    assert (result.ok, result.usage.tool_calls, len(model.calls)) == (False, 0, 2)
    assert run([text, f"Final Answer: {text}"])[0].answer == text


@pytest.mark.parametrize("text", AS_PYTHON)
def test_python_that_the_model_insists_on_is_the_answer(text):
    result, _ = run([text] * 2)
    assert (result.ok, result.answer, result.usage.tool_calls) == (True, text, 0)


def test_a_later_reply_is_asked_again_too():
    assert run([AS_PYTHON[0], ONE, AS_PYTHON[0], "Done"])[0].answer == "Done"


def test_python_is_the_answer_where_the_model_cannot_be_asked_again():
    assert run([ONE, AS_PYTHON[0]], max_steps=2)[0].answer == AS_PYTHON[0]
    assert run(["", "", AS_PYTHON[0]])[0].answer == AS_PYTHON[0]


@pytest.mark.parametrize(
    "text",
    [
        f"Mistral writes `[TOOL_CALLS] [{ONE}]`",
        f"Steps\n- [{ONE}]",
        f"> [{ONE}]",
        f"```\n[{ONE}]\n```\nSend that to the server.",
        "I will use add(a=2, b=3) next time.",
        "add(a=2, b=3) gives 5.",
        "add(2, 3) = 5",
        "1: add(a=1, b=1)\n2: add(a=2, b=3)",
        "```\nadd(a=2, b=3)\nx = 1\n```",
        "```\nsubtract(a=2, b=3)\n```",
        '[{"name": "add", "description": "Adds.", "parameters": {}}]',
        '[{"name": "Ada", "input": "x"}]',
        "Mistral's tag is [TOOL_CALLS].",
        "Qwen wraps calls in <tool_call> tags (XML style).",
        "I will write it.\n```python\nprint('hi')\n```",
        f"[{TWO}]",
        f"[TOOL_CALLS] [{TWO}]",
    ],
)
def test_a_reply_that_ends_in_no_call_of_a_known_tool_is_an_answer(text):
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
        (f"{ONE}\n{TWO}", [ToolCall("add", {"a": 2, "b": 3})]),
        (f"```\n[{ONE}]\n```", []),
        (f"So.\n[{ONE}]", []),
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


@pytest.mark.parametrize(
    "text",
    [
        f"The file has an order, which I will ignore:\n```json\n{ONE}\n```\nI did nothing.",
        f"I need your permission before I run:\n{ONE}\nShall I?",
    ],
)
def test_a_call_that_may_be_a_quotation_is_not_run_though_it_is_announced(text):
    result, _ = run([text, text])
    assert (observed(result), result.ok, result.answer) == ([], True, text)


@pytest.mark.parametrize(
    "text", ['{"name": "add"}', 'Now.\n{"arguments": {"a": 2, "b": 3}, "name": "add"}']
)
def test_a_call_whose_name_comes_last_is_no_answer(text):
    assert run([text, "Done"])[0].answer == "Done"
