"""Reading a tool call, or a final answer, that a model wrote as text."""

from __future__ import annotations

import json
import re
from collections.abc import Container
from typing import Any

from brain.authoring import Reply, ToolCall, current_run, to_text
from brain.parsing import parse_json


def _label(words: str) -> re.Pattern[str]:
    return re.compile(
        rf"^[ \t*_#>-]{{0,8}}(?:{words})[ \t*_]{{0,4}}:[*_]{{0,2}}[ \t]*", re.I | re.M
    )


_ACTION, _INPUT = _label("action"), _label("action[ _]input")
_FINAL, _THOUGHT = _label("final[ _]answer"), _label("thought")
_INVENTED = _label("observation|final[ _]answer|thought|action")
_NAMED = re.compile(r"[`*\"']{0,3}([\w.-]{1,128})[`*\"']{0,3}[ \t]*(?:[(\[](.*)[)\]])?", re.S)
_NAME_KEYS = ("tool", "tool_name", "action", "function", "name")
_BEGUN = re.compile(rf'\{{\s{{0,20}}"(?:{"|".join(_NAME_KEYS)})": ?"([\w.-]{{1,128}})"')
_INPUT_KEYS = ("arguments", "args", "action_input", "tool_input", "input", "parameters")
_KEYWORD = re.compile(r"\w++\s*+=")
_LONGEST_KEYWORDS = 200_000  # characters; Python's parser takes some 400 bytes for each


def read_action(reply: Reply, tools: Container[str], *, typed: bool, turn: int) -> Reply:
    """The reply with a written call as a real one. What follows that call is dropped.

    The model cannot know a result before the tool has run, so any observation or final answer
    after the call is invented.
    """
    if reply.tool_calls:
        return reply
    text = _FINAL.split(reply.text, maxsplit=1)[0]  # a call inside the answer is only quoted
    if action := _ACTION.search(text):
        thought = text[: action.start()]
        call = _written_call(_INVENTED.split(text[action.end() :], maxsplit=1)[0], tools)
    else:
        thought = re.split(r"```|<tool_call>|\{", text, maxsplit=1)[0]
        call = _json_call(_INVENTED.split(text[len(thought) :], maxsplit=1)[0], tools, typed)
    if call is None:
        return reply
    thought = _THOUGHT.sub("", thought.replace("```", "")).strip()
    return Reply(thought, [ToolCall(*call, f"{current_run().idempotency_key[:6]}{turn:03}")])


def _written_call(text: str, tools: Container[str]) -> tuple[str, Any] | None:
    head, *rest = _INPUT.split(text, maxsplit=1)
    named = _NAMED.fullmatch(head.strip().removesuffix("```").strip())
    if named is None:
        return _json_call(text, tools, typed=False)
    if not rest and named[1] not in tools:
        return None  # prose, such as "Action: none"
    given = (rest[0] if rest else named[2] or "").strip()
    if len(given) > _LONGEST_KEYWORDS and _KEYWORD.match(given):
        return named[1], f"{{{given}"  # as broken JSON, so that the tool asks for sound JSON
    try:
        data = parse_json(given) if given.startswith(("{", "`")) else _keywords(given)
    except ValueError:
        data = None  # it is one bare argument, or else the tool tells the model what is wrong
    return named[1], data if isinstance(data, dict) else given.removesuffix("```").strip("\"' \n")


def _keywords(text: str) -> dict[str, Any]:
    """Arguments written as in Python: `a=2, b="x"`."""
    import ast

    if text and not _KEYWORD.match(text):
        raise ValueError(text)
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            given = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            # The call is sent back to the model, so `1j`, `...` or a vast number cannot stay.
            return dict(json.loads(to_text(given)))
    except (SyntaxError, RecursionError, MemoryError, TypeError, OverflowError):
        pass
    raise ValueError(text)


def _json_call(text: str, tools: Container[str], typed: bool) -> tuple[str, Any] | None:
    try:
        data = parse_json(text)
    except ValueError:
        begun = _BEGUN.search(text)  # a broken call is still a call, and no answer
        return (begun[1], text[begun.start() :]) if begun and begun[1] in tools else None
    if isinstance(data, dict) and isinstance(data.get("function"), dict):
        data = data["function"]
    if not isinstance(data, dict):
        return None
    name_key = next((key for key in _NAME_KEYS if isinstance(data.get(key), str)), None)
    input_key = next((key for key in _INPUT_KEYS if key in data), None)
    if name_key is None or input_key is None:
        return None
    name, given = data[name_key], data[input_key]
    # An answer may be JSON with such keys too, so an unknown name needs a clearer sign.
    if name not in tools and (typed or (name_key == "name" and input_key != "arguments")):
        return None
    return name, given if isinstance(given, dict | str) else "" if given is None else str(given)


def final_answer(text: str) -> str:
    """The text after a `Final Answer:` label, or all of it if there is none."""
    return _FINAL.split(text, maxsplit=1)[-1].strip()
