"""Tools for a model whose chat template has none: a prompt, and a schema for its choice."""

from __future__ import annotations

import json
from collections.abc import Sequence

from brain._values.messages import Message, ToolCall, ToolSpec
from brain._values.shape import inlined
from brain.models._wire import Json, read_arguments, with_instruction

_NO_TOOL = "none"

CHOOSE = """\
You can call these functions:
{tools}

Reply with one function call, as JSON: {{"name": ..., "arguments": {{...}}}}. \
If no function is needed, reply {{"name": "{no_tool}"}}."""


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def choosing(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
    listed = "\n".join(
        _json({"name": t.name, "description": t.description, "parameters": t.parameters})
        for t in tools
    )
    turns = []
    for message in messages:
        if message.tool_calls:
            calls = (_json({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
            turns.append(Message("assistant", "\n".join(calls)))
        elif message.role == "tool":
            turns.append(Message("user", f"Result: {message.text}"))
        else:
            turns.append(message)
    return with_instruction(turns, CHOOSE.format(tools=listed, no_tool=_NO_TOOL))


def choice_schema(tools: Sequence[ToolSpec]) -> Json:
    def exactly(**properties: Json) -> Json:
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    calls = [exactly(name={"const": t.name}, arguments=t.parameters) for t in tools]
    return inlined({"anyOf": [*calls, exactly(name={"const": _NO_TOOL})]})


def chosen_call(text: str, messages: Sequence[Message]) -> ToolCall | None:
    choice = read_arguments(text)
    if isinstance(choice, str) or "arguments" not in choice:
        return None
    return ToolCall(choice["name"], choice["arguments"])


def answering(messages: Sequence[Message]) -> list[Message]:
    return [
        Message("user", f"Result: {m.text}") if m.role == "tool" else Message(m.role, m.text)
        for m in messages
    ]
