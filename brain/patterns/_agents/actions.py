"""Reading tool calls, or a final answer, that a model wrote as text.

There are three questions to ask of a reply. `first_call` finds a call among prose, and judges
whether it is meant. `only_calls` reads a reply that has nothing but calls. `closing_call` tells
whether a reply ends in something like a call, which is then not to be taken for the answer.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Container, Iterator
from typing import Any, Literal

from brain.authoring import Reply, ToolCall, current_run, to_text
from brain.parsing import parse_json


def _label(words: str) -> re.Pattern[str]:
    return re.compile(
        rf"^[ \t*_#>-]{{0,8}}(?:{words})[ \t*_]{{0,4}}:[*_]{{0,2}}[ \t]*", re.I | re.M
    )


_ACTION, _INPUT = _label("action"), _label("action[ _]input")
_FINAL, _THOUGHT = _label("final[ _]answer"), _label("thought")
_NEXT_LABEL = _label("observation|final[ _]answer|thought|action")
_NAMED = re.compile(r"[`*\"']{0,3}([\w.-]{1,128})[`*\"']{0,3}[ \t]*(?:[(\[](.*)[)\]])?", re.S)
_NAME_KEYS = ("tool", "tool_name", "action", "function", "name")
_JSON_CALL_START = re.compile(rf'\{{\s{{0,20}}"(?:{"|".join(_NAME_KEYS)})": ?"([\w.-]{{1,128}})"')
_INPUT_KEYS = ("arguments", "args", "action_input", "tool_input", "input", "parameters")
_KEYWORD = re.compile(r"\w++\s*+=")
_LONGEST_KEYWORDS = 200_000  # characters; Python's parser takes some 400 bytes for each

LISTED_OR_QUOTED = re.compile(r"\s*+(?:>|[-*+•]\s|\d++[.)]\s)")
_INTENT = re.compile(
    r"(?i)\b(?:I(?:['’]ll| will| need to| should| must|(?:['’]m| am) going to)"
    r"|let(?: me(?! know)|['’]s))\b"
    r"|^\W*+(?:calling|using|running|tool[ _]call)\b"
)
_ILLUSTRATION = re.compile(
    r"(?i)\b(?:example|sample|e\.g|for instance|such as|like this|show you|explain|would|never"
    r"|(?:will|should|must) not|(?:if|when) you|you (?:can|could|should|may|might))\b"
)
_PROSE_AFTER_CODE = re.compile(r"(?:\}|\n```)\s++[^\W\d][^{}`]*+\Z")
_POINTER = re.compile(
    r"(?i)\b(?:above|earlier|previously)\b(?! (?:\d|zero))|\bsee (?:the|my|report|previous)\b"
)
_LONGEST_REMARK = 200  # characters; a longer text has content of its own

# What may surround calls: a bare, json or tool_code fence, and the tags of models' chat templates.
_WRAPPING = re.compile(
    r"(?i)(?:[\s,;]|```(?:json|tool_code)?(?!\w)|\[/?(?:END_)?TOOL_\w++\]|functools(?=\[)"
    r"|</?(?:tool|function)(?:_\w++)?>|<\|\w++\|>)++"
)
_INVENTED = re.compile(_label("observation|output|result").pattern + "|```tool_output", re.I | re.M)
_CALL_START = re.compile(
    rf"""(?m)["'](?:{"|".join(_NAME_KEYS)})["']: ?["'](?P<json>[\w.-]++)["']"""
    rf"""(?=,\s*+["'](?:{"|".join(_INPUT_KEYS)})["']|\s*+\}})"""
    r"""|(?:\[TOOL_CALLS\]|<function=|<invoke name=")(?P<tagged>[\w.-]++)"""
    r"|(?:^|(?<!\d):|[\[(\]>])[ \t]*+(?:\w++\.)?(?P<python>\w++)(?=\()"
)
# Gemini writes `print(default_api.add(a=1))`, and other models `functions.add(a=1)`.
_PYTHON_CALL = re.compile(r"(print\()?(?:default_api\.|functions\.)?(\w++)\((.*)\)(?(1)\))")
_TOKEN = re.compile(r"""(?s)([(\[{])|([)\]}])|([\w`])|"(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?""")


def first_call(
    reply: Reply, tools: Container[str], *, typed: bool, turn: int
) -> tuple[Reply, Literal["meant", "quoted", "mentioned"] | None]:
    """The reply with its written call as a real one, and the model's intent. None for no call.

    A "quoted" call seems meant, but stands between a colon and more prose, as a quotation does.

    The model cannot know a result before the tool has run, so any observation or final answer
    after the call is invented, and is dropped.
    """
    text = _FINAL.split(reply.text, maxsplit=1)[0]  # a call inside the answer is only quoted
    if action := _ACTION.search(text):
        thought, label = text[: action.start()], action[0]
        written = _NEXT_LABEL.split(text[action.end() :], maxsplit=1)[0]
        call = _written_call(written, tools)
    else:
        thought, label = re.split(r"```|<tool_call>|\{", text, maxsplit=1)[0], ""
        written = _NEXT_LABEL.split(text[len(thought) :], maxsplit=1)[0]
        call = _json_call(written, tools, typed)
    if call is None:
        return reply, None
    said = _THOUGHT.sub("", thought.replace("```", "")).strip()
    read = Reply(said, [ToolCall(*call, f"{current_run().idempotency_key[:6]}{turn:03}")])
    if not _is_meant(thought, label, written):
        return read, "mentioned"
    after_colon = thought.rstrip("`~ \n").endswith(":") and not _THOUGHT.match(thought.lstrip())
    is_quoted = after_colon and _PROSE_AFTER_CODE.search(_INVENTED.split(written)[0])
    return read, "quoted" if is_quoted else "meant"


def only_calls(text: str, tools: Container[str], turn: int) -> list[ToolCall]:
    """The calls in a text that has nothing but well-formed calls of known tools, and else none."""
    text = _without_closing(text[_skip_wrapping(text, 0) :])
    is_json = re.match(r"\[?\s*+\{", text)
    try:
        calls = list(_json_calls(text, tools) if is_json else _python_calls(text))
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return []
    key = current_run().idempotency_key[:3]  # Mistral takes only ids of 9 characters
    made = [ToolCall(*call, f"{key}{n:03}{turn:03}") for n, call in enumerate(calls)]
    return made if all(call.name in tools for call in made) else []


def closing_call(text: str, tools: Container[str]) -> str | None:
    """The notation of a known tool's call that ends a reply, or comes before an invented result."""
    for part in _INVENTED.split(_FINAL.split(text, maxsplit=1)[0]):
        if starts := [s for s in _CALL_START.finditer(part) if s[s.lastgroup or 0] in tools]:
            start, notation = starts[-1], starts[-1].lastgroup
            depth, goes_on = int(notation == "json"), False  # a name in JSON is inside a brace
            for token in _TOKEN.finditer(_without_closing(part), start.end()):
                depth += bool(token[1]) - bool(token[2])
                goes_on |= depth <= 0 and bool(token[3])
            is_xml = notation == "tagged" and part.rstrip().endswith(">")
            is_quoted = LISTED_OR_QUOTED.match(part[: start.end()].rpartition("\n")[2])
            if (is_xml or not goes_on) and not is_quoted:
                return notation
    return None


def _skip_wrapping(text: str, at: int) -> int:
    return found.end() if (found := _WRAPPING.match(text, at)) else at


def _without_closing(text: str) -> str:
    return next((text[: w.start()] for w in _WRAPPING.finditer(text) if w.end() == len(text)), text)


def _json_calls(text: str, tools: Container[str]) -> Iterator[tuple[str, Any]]:
    """Each call in a row of JSON objects or lists. Anything else raises `ValueError`."""
    at = 0
    while at < len(text):
        data, end = json.JSONDecoder().raw_decode(text, at)
        data = data.get("tool_calls", data) if isinstance(data, dict) else data
        for item in data if isinstance(data, list) else [data]:
            call = _json_call(json.dumps(item), tools, typed=True)
            if call is None or item.keys() - {*_NAME_KEYS, *_INPUT_KEYS, "id", "type"}:
                raise ValueError(text)
            yield call
        at = _skip_wrapping(text, end)


def _python_calls(text: str) -> Iterator[tuple[str, Any]]:
    """Each call in lines or a list of `tool(a=1)`. Anything else raises `ValueError`."""
    may_be_calls = len(text) <= _LONGEST_KEYWORDS and _CALL_START.match(text)
    for line in ast.parse(text).body if may_be_calls else ():
        value = line.value if isinstance(line, ast.Expr) else line
        for node in value.elts if isinstance(value, ast.List) else [value]:
            if not (call := _PYTHON_CALL.fullmatch(ast.unparse(node))):
                raise ValueError(text)
            yield call[2], _keywords(call[3])


def _is_meant(before: str, label: str, written: str) -> bool:
    """Whether a written call is the model's own next move, and not advice, a quote or a sample."""
    margin = label or before.rpartition("\n")[2]
    if LISTED_OR_QUOTED.match(margin) or margin.endswith(("`", '"', "'", "“")):
        return False
    fences = before.count("```") + before.count("~~~")
    lead = re.sub(r"(?:```|~~~)\w*+", "", before).strip()
    sentence = re.split(r"\n|(?<!e\.g)[.!?] ", lead)[-1]
    tagged = written.startswith("<tool_call>")
    is_code = not tagged and (not label or fences % 2 == 1 or label.startswith(("  ", "\t")))
    introduced = sentence.endswith(":")
    if (is_code or introduced or not label) and _ILLUSTRATION.search(sentence):
        return False
    if _THOUGHT.match(lead) or _INTENT.search(sentence):
        return True
    if not lead:
        return not (is_code and _PROSE_AFTER_CODE.search(written))
    # After other prose, only the full form counts: a bare "Action: restart" is a line of a report.
    has_arguments = _INPUT.search(written) or re.search(r"[(\[{]", written)
    return tagged or bool(has_arguments and not is_code and not introduced)


def _written_call(text: str, tools: Container[str]) -> tuple[str, Any] | None:
    head, *rest = _INPUT.split(text, maxsplit=1)
    named = _NAMED.fullmatch(head.strip().removesuffix("```").strip())
    if named is None:
        return _json_call(text, tools, typed=False)
    if not rest and named[1] not in tools:
        return None  # prose, such as "Action: none"
    given = (rest[0] if rest else named[2] or "").strip()
    if len(given) > _LONGEST_KEYWORDS and _KEYWORD.match(given):
        return named[1], f"{{{given}"  # made broken JSON, so the tool asks for valid JSON
    try:
        data = parse_json(given) if given.startswith(("{", "`")) else _keywords(given)
    except ValueError:
        data = None  # it is one bare argument, or else the tool tells the model what is wrong
    return named[1], data if isinstance(data, dict) else given.removesuffix("```").strip("\"' \n")


def _keywords(text: str) -> dict[str, Any]:
    """Arguments written as in Python: `a=2, b="x"`."""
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
        begun = _JSON_CALL_START.search(text)  # a broken call is still a call, and no answer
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


def final_answer(text: str) -> tuple[str, str]:
    """The thought before a `Final Answer:` label, and the answer after it.

    If what comes before the label is more than a thought, all of the text is the answer.
    """
    if label := _FINAL.search(text):
        before, answer = text[: label.start()].strip(), text[label.end() :].strip()
        if _THOUGHT.match(before):
            is_thought = not re.search(r"(?m)^(?:#++ |\||```)", _THOUGHT.sub("", before))
        else:
            is_thought = "\n" not in before and len(before) <= _LONGEST_REMARK
        is_answer = answer and not points_back(answer) and not LISTED_OR_QUOTED.match(label[0])
        if not before or (is_thought and is_answer):
            return _THOUGHT.sub("", before), answer
    return "", text.strip()


def points_back(answer: str) -> bool:
    """Whether an answer refers to earlier text, as "see above" does, and so needs that text."""
    return len(answer) <= _LONGEST_REMARK and bool(_POINTER.search(answer))
