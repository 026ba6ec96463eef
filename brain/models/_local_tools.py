"""Tool calls for an embedded model whose chat template has none.

The model first chooses a call or none, as JSON, and is then asked for its answer. These are two
prompts, because a small model that sees calls in its conversation makes nothing but calls.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from brain._values.messages import Message, ToolCall, ToolSpec
from brain._values.shape import inlined
from brain.models._wire import Json, read_arguments

CHOOSE = (
    "Pick the function that serves the request, and call it in JSON. "
    'If no function fits, pick "none".'
)
GO_ON = 'If that serves the request, pick "none".'
ANSWER = "Answer from this result: {request}"
_REPAIR = "That reply could not be used."  # how an agent begins to ask for a better one

# Without these, the smallest models often pick none, or a function that does not fit.
_EXAMPLES = (
    """\
Functions:
- translate(text: string, language: string): Translate a text.
- stock_price(ticker: string): The price of a share.

Request: How much is AAPL trading at?""",
    '{"name": "stock_price", "arguments": {"ticker": "AAPL"}}',
    f'stock_price(ticker="AAPL") returned: 212.4\n\n{GO_ON}',
    '{"name": "none"}',
    "Request: Good morning!",
    '{"name": "none"}',
    """\
Functions:
- play_song(title: string): Play music.
- translate(text: string, language: string): Translate a text.
- book_table(guests: integer): Reserve a table.

Request: How do you say 'cat' in French?""",
    '{"name": "translate", "arguments": {"text": "cat", "language": "French"}}',
)


def choosing(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
    """The prompt for the next call."""
    earlier, request, since = _around_request(messages)
    instructions = [message.text for message in messages if message.role == "system"]
    turns = [Message("system", "\n\n".join([*instructions, CHOOSE]))]
    turns += [Message("assistant" if n % 2 else "user", text) for n, text in enumerate(_EXAMPLES)]
    offer = "\n".join(["Functions:", *map(_described, _likeliest_first(tools, request.text))])
    history = [f"{m.role.title()}: {m.text}" for m in _with_results(earlier) if m.role != "system"]
    text = "\n\n".join([offer, *history, f"Request: {request.text}"])
    attached = [each for message in (*earlier, request) for each in message.attachments]
    turns.append(Message("user", text, attachments=attached))
    return _alternating([*turns, *_with_results(since, GO_ON, keep_calls=True)])


def answering(messages: Sequence[Message]) -> list[Message]:
    """The prompt for the answer, with what the tools gave as part of the user's turn."""
    earlier, request, since = _around_request(messages)
    last = max((n + 1 for n, message in enumerate(since) if message.role == "tool"), default=0)
    turns = [*_with_results(earlier), request, *_with_results(since[:last])]
    if last:
        turns.append(Message("user", ANSWER.format(request=request.text)))
    return _alternating([*turns, *since[last:]])


def choice_schema(tools: Sequence[ToolSpec]) -> Json:
    """The schema of a choice: a call of one of the tools, or `{"name": "none"}`."""

    def exactly(**properties: Json) -> Json:
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    calls = [exactly(name={"const": t.name}, arguments=no_extras(t.parameters)) for t in tools]
    return inlined({"anyOf": [*calls, exactly(name={"const": "none"})]})


def no_extras(schema: Json) -> Json:
    """Forbid extra properties, which the engine otherwise lets a model invent."""
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def chosen_call(text: str, messages: Sequence[Message]) -> ToolCall | None:
    """The call in a choice, or None. A small model repeats its last call when it is done."""
    choice = read_arguments(text)
    if isinstance(choice, str) or "arguments" not in choice:
        return None
    made = [(c.name, c.arguments) for m in _around_request(messages)[2] for c in m.tool_calls]
    call = choice["name"], choice["arguments"]
    return None if made[-1:] == [call] else ToolCall(*call)


def _likeliest_first(tools: Sequence[ToolSpec], request: str) -> list[ToolSpec]:
    """A small model leans to the first tool, so let that be the closest to the request in words."""
    asked = _stems(request)
    shared = {tool.name: asked & _stems(_described(tool)) for tool in tools}
    spread = Counter(stem for stems in shared.values() for stem in stems)
    return sorted(tools, key=lambda tool: -sum(1 / spread[stem] for stem in shared[tool.name]))


def _stems(text: str) -> set[str]:
    return {word[:5] for word in re.findall(r"[^\W_]{3,}", text.lower())} - {"the", "and", "for"}


def _around_request(
    messages: Sequence[Message],
) -> tuple[Sequence[Message], Message, Sequence[Message]]:
    """Split at the user's last turn, leaving aside one that follows up on a result or a reply.

    If that were taken for a new request, the model would make its last call again.
    """
    for n in reversed(range(len(messages))):
        follows_up = n > 0 and (
            messages[n - 1].role == "tool" or messages[n].text.startswith(_REPAIR)
        )
        if messages[n].role == "user" and not follows_up:
            return messages[:n], messages[n], messages[n + 1 :]
    return messages, Message("user"), ()


def _with_results(
    messages: Sequence[Message], note: str = "", *, keep_calls: bool = False
) -> list[Message]:
    """The messages with tool results as user's turns. Calls are dropped unless `keep_calls`."""
    turns = []
    calls: dict[str | None, str] = {}
    for message in messages:
        if message.tool_calls:
            calls = {call.id: _written(call) for call in message.tool_calls}
            made = (_json({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
            turns += [Message("assistant", "\n".join(made))] if keep_calls else []
        elif message.role == "tool":
            result = f"{calls.get(message.tool_call_id, 'A function')} returned: {message.text}"
            text = f"{result}\n\n{note}" if note else result
            turns.append(Message("user", text, attachments=message.attachments))
        else:
            turns.append(message)
    return turns


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Join turns in a row by one speaker, which many templates refuse."""
    turns: list[Message] = []
    for message in messages:
        text, attached = message.text, message.attachments
        if turns and turns[-1].role == message.role:
            before = turns.pop()
            text, attached = f"{before.text}\n\n{text}", before.attachments + attached
        turns.append(Message(message.role, text, attachments=attached))
    return turns


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _written(call: ToolCall) -> str:
    if isinstance(call.arguments, str):
        return f"{call.name}({call.arguments})"
    return f"{call.name}({', '.join(f'{k}={_json(v)}' for k, v in call.arguments.items())})"


def _described(tool: ToolSpec) -> str:
    """A tool as a signature, which is half as long as its schema, and easier for a small model."""
    properties = tool.parameters.get("properties", {})
    required = tool.parameters.get("required", ())
    signature = ", ".join(
        f"{name}{'' if name in required else '?'}: {_type(part)}"
        for name, part in properties.items()
    )
    notes = [
        f"\n  {name}: {part['description']}"
        for name, part in properties.items()
        if isinstance(part, dict) and part.get("description")
    ]
    return f"- {tool.name}({signature}): {tool.description}{''.join(notes)}"


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if "enum" in schema:
        return " | ".join(map(_json, schema["enum"]))
    if "anyOf" in schema:
        return " | ".join(map(_type, schema["anyOf"]))
    if "items" in schema:
        return f"list[{_type(schema['items'])}]"
    if "properties" in schema:
        return f"{{{', '.join(f'{n}: {_type(p)}' for n, p in schema['properties'].items())}}}"
    return str(schema.get("type", "any"))
