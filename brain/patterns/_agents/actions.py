"""Reading tool calls, or a final answer, that a model wrote as text."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Container, Iterator
from typing import Any

from brain.authoring import Bookmark, Reply, StepLog, ToolCall, current_run, to_text, tool_names
from brain.errors import OutputError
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
    r"(?i)\b(?:I(?:['’]ll| will| need to| should| must|(?:['’]m| am) going to)|let(?: me|['’]s))\b"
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

# The marks that models' chat templates put before a call, and that a server may leave in the text.
_TAG = re.compile(
    r"(?i)\[TOOL_(?:CALLS?|REQUEST)\]|```tool_(?:code|calls?|use)\b|\bfunctools(?=\[)"
    r"|<[|｜]?(?:tool[_▁]?(?:call|use)|function(?:_call|(?==))|python_(?:tag|start))[^<>\n]{0,140}>"
)
# What may stand before, between and after calls, beside those marks.
_WRAPPING = re.compile(
    rf"(?i)(?:{_TAG.pattern[4:]}|[\s,;]|(?:```|~~~)(?:\w*+(?=\s)|json)?|<[/|][\w|]{{1,30}}>"
    r"|\[(?:END_|/)TOOL_\w++\]|(?<![^\n])(?:action:|# [^\n]*+(?=\n[\w.]++\()))++"
)
_OPENING = re.compile(r"\{|\[(?=\s*+(?:\{|[\w.]++\())|(?<![\w.])([\w.]++)\(")
_BRACKET_OR_STRING = re.compile(
    r"""(?s)([(\[{])|([)\]}])|"(?:\\.|[^"\\])*+"?|(?<!\w)'(?:\\.|[^'\\])*+'?"""
)
_CALL_KEYS = ("tool_calls", "tool_call", "function_call", "functionCall", "function", "calls")
_REPORT_KEYS = {"description", "result", "output", "observation"}  # a manual or a log has these
_QUOTING = re.compile(
    r"(?i)\b(?:sa(?:ys|id)|shows?|shown|reads|wrote|contains?|quot\w+|logs?|looks? like|format"
    r"|syntax|signature|usage|sent|was|were|called|ran|made|used|describe|available|how to)\b.*:\Z"
    r"|\b(?:put|paste|copy|send|use|try|run) (?:this|these|the following)\b|\bme know\b"
    r"|(?:not|n['’]t) (?:run|call|use|execute|make)\b|^to (?:call|use|run)\b"
)
_BROKEN_CALL = re.compile(
    rf"""["'](?:{"|".join(_NAME_KEYS)})["']: ?["']([\w.-]{{1,128}})["'],\s*+"""
    rf"""["'](?:{"|".join(_INPUT_KEYS)})["']"""
)
_IS_JSON = re.compile(r"\[?\s*+\{")
_PREFIX = re.compile(r"^(?:functions|default_api|tools)\.")
_INVENTED = _label("observation|output|result|thought")
_MOST_BLOCKS = 50  # that are judged in one reply, since each is read with all the text before it
_RECORDED = "read written calls"  # the name of a step in the record
NOT_RUN = (
    "It seems to call a tool, but nothing was run. To call one, make a real tool call, or reply "
    'with only {"name": ..., "arguments": {...}}, naming each argument. If it was your answer, '
    'begin it with "Final Answer:".'
)

_Call = tuple[str, Any]  # a tool's name, and the arguments


def read_action(
    reply: Reply, tools: Container[str], *, typed: bool, turn: int
) -> tuple[Reply, bool]:
    """The reply with its written calls as real ones, and whether the model meant to make them.

    The model cannot know a result before the tool has run, so any observation or final answer
    after the call is invented, and is dropped.

    Raises:
        OutputError: It may be meant as a call, but that is unclear, or the call cannot be read.
    """
    if reply.tool_calls:
        return reply, True
    text = _FINAL.split(reply.text, maxsplit=1)[0]  # a call inside the answer is only quoted
    if action := _ACTION.search(text):
        thought, label = text[: action.start()], action[0]
        written = _NEXT_LABEL.split(text[action.end() :], maxsplit=1)[0]
        call = _written_call(written, tools)
    else:
        thought, label = re.split(r"```|<tool_call>|\{", text, maxsplit=1)[0], ""
        written = _NEXT_LABEL.split(text[len(thought) :], maxsplit=1)[0]
        call = _json_call(written, tools, typed)
    calls = [call] if call else []
    meant = not call or _is_meant(thought, label, written)
    is_typed_answer = not isinstance(reply.value, str | None)  # such as a plan that names tools
    if not (call and label) and not is_typed_answer and (block := _block_of_calls(text, tools)):
        before, found, verdict = block
        # The single call stands, unless the block has more calls or a better sign of intent.
        is_settled = call and (verdict == "mentioned" or (meant and len(found) < 2))
        if not is_settled and (verdict == "mentioned" or _may_read_blocks()):
            if verdict == "unclear":
                raise OutputError(NOT_RUN, reply)
            thought, calls, meant = before, found, verdict == "meant"
    if not calls:
        return reply, True
    thought = _THOUGHT.sub("", thought.replace("```", "")).strip()
    key = current_run().idempotency_key  # cut short, since Mistral takes only ids of 9 characters
    starts = [key[:6]] if len(calls) == 1 else [f"{key[:3]}{n:03}" for n in range(len(calls))]
    made = [ToolCall(*call, f"{start}{turn:03}") for call, start in zip(calls, starts, strict=True)]
    return Reply(thought, made), meant


def _may_read_blocks() -> bool:
    """False in a resume of a run that went on from this reply when only single calls were read."""
    if Bookmark().next_step not in (None, _RECORDED):
        return False
    return bool(StepLog(None).call(lambda: True, role=_RECORDED))


def _block_of_calls(text: str, tools: Container[str]) -> tuple[str, list[_Call], str] | None:
    """The text before some adjacent calls in JSON or Python, those calls, and a verdict on them.

    The verdict is "meant", "mentioned" or "unclear". The first block that is more than mentioned
    is given, or else the first.
    """
    mentioned = None
    wrappings = {found.end(): found.start() for found in _WRAPPING.finditer(text)}
    for start, end, calls in itertools.islice(_blocks(text, tools), _MOST_BLOCKS):
        lead = text[: wrappings.get(start, start)]
        verdict = _verdict(lead, text[len(lead) : start], text[start:end], text[end:])
        if not any(name in tools for name, _ in calls):  # it is data, unless it is announced
            if verdict == "meant" and lead and _IS_JSON.match(text, start):
                return lead, calls, "unclear"
        elif verdict != "mentioned":
            is_whole = all(arguments is not None for _, arguments in calls)
            return lead, calls, verdict if is_whole else "unclear"
        else:
            mentioned = mentioned or (lead, calls, verdict)
    if tag := _TAG.search(text):  # it may begin a notation that is not read here
        lead = text[: next((s for e, s in wrappings.items() if e > tag.start()), tag.start())]
        opening, rest = text[len(lead) : tag.end()], text[tag.end() :]
        if re.search("[({<]", rest) and _verdict(lead, opening, rest, "") != "mentioned":
            return lead, [], "unclear"
    return mentioned


def _blocks(text: str, tools: Container[str]) -> Iterator[tuple[int, int, list[_Call]]]:
    """Where each row of adjacent calls starts and ends, and its calls."""
    start, end, calls, at = 0, 0, list[_Call](), 0
    while opened := _OPENING.search(text, at):
        at, gap = opened.end(), _WRAPPING.match(text, end) if calls else None
        if calls and opened.start() != (gap.end() if gap else end):
            yield start, end, calls
            calls = []
        if opened[1] and not (calls or opened[1] == "print" or _tool_name(opened[1], tools)):
            continue
        at = _closing(text, at)
        if found := _calls_in(text[opened.start() : at], tools):
            start, end = start if calls else opened.start(), at
            calls += [(_tool_name(name, tools) or name, given) for name, given in found]
    if calls:
        yield start, end, calls


def _closing(text: str, start: int) -> int:
    """The position after the bracket that closes the one before `start`, or else the text's end."""
    depth = 1
    for token in _BRACKET_OR_STRING.finditer(text, start):
        if not (depth := depth + bool(token[1]) - bool(token[2])):
            return token.end()
    return len(text)


def _tool_name(written: str, tools: Container[str]) -> str | None:
    """The tool that a name stands for. Some models add a prefix, as in `functions.add`."""
    names = written, tool_names([written])[written], _PREFIX.sub("", written)
    return next((name for name in names if name in tools), None)


def _calls_in(source: str, tools: Container[str]) -> list[_Call]:
    """The calls that some JSON or Python consists of. Unreadable arguments are given as None."""
    if not _IS_JSON.match(source):
        return _python_calls(source)
    try:
        return _data_calls(parse_json(source), tools)
    except ValueError:
        return [(name, None) for name in _BROKEN_CALL.findall(source)]


def _data_calls(data: Any, tools: Container[str]) -> list[_Call]:
    if isinstance(data, list):
        found = [_data_calls(item, tools) for item in data]
        return [call for calls in found for call in calls] if all(found) else []
    if not isinstance(data, dict) or data.keys() & _REPORT_KEYS:
        return []
    if inner := [data[key] for key in _CALL_KEYS if isinstance(data.get(key), dict | list)]:
        return _data_calls(inner[0], tools)
    call = _as_call(data, tools, typed=False)
    return [call] if call else []


def _python_calls(source: str) -> list[_Call]:
    """A call, or a list of calls. Gemini puts `print` around each."""
    import ast

    def read(node: ast.expr) -> list[_Call]:
        if not isinstance(node, ast.Call):
            return [call for item in getattr(node, "elts", ()) for call in read(item)]
        name, given = ast.unparse(node.func), None
        if name == "print" and len(node.args) == 1 and isinstance(node.args[0], ast.Call):
            return read(node.args[0])
        if not node.args:
            with contextlib.suppress(ValueError):
                given = _keywords(", ".join(map(ast.unparse, node.keywords)))
        elif len(node.args) == 1 and not node.keywords and isinstance(node.args[0], ast.Dict):
            with contextlib.suppress(ValueError):
                given = parse_json(ast.unparse(node.args[0]))
        elif len(node.args) == 1 and not node.keywords and isinstance(node.args[0], ast.Constant):
            return [(name, to_text(node.args[0].value))]  # for a tool of one parameter
        return [(name, given)]

    if len(source) <= _LONGEST_KEYWORDS:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            return read(ast.parse(source, mode="eval").body)
    return [(source.partition("(")[0].lstrip("[ \n"), None)]


def _verdict(lead: str, opening: str, block: str, rest: str) -> str:
    """Whether calls are the model's next move. `opening` has any fence or tag after the `lead`."""
    rest = _INVENTED.split(rest, maxsplit=1)[0]
    closing = found[0] if (found := _WRAPPING.match(rest)) else ""
    goes_on = bool(rest[len(closing) :].strip(". \n"))
    is_tagged = _TAG.search(opening + block[:1]) and re.match(r"\s*+[\w.]*+\s*+[=({\[<]", block)
    margin = "" if "\n" in opening else lead.rpartition("\n")[2]
    is_inline = margin and not margin.endswith((":", ".", "!"))
    is_quoted = LISTED_OR_QUOTED.match(f"{margin} ") or margin.endswith(("`", '"', "'", "“"))
    is_in_other_code = (lead.count("```") + lead.count("~~~")) % 2
    if is_quoted or is_in_other_code or (is_inline and (goes_on or not is_tagged)):
        return "mentioned"

    sentence = re.split(r"\n|(?<!e\.g)[.!?] ", lead)[-1]
    is_announced = _THOUGHT.match(lead.lstrip()) or _INTENT.search(sentence)
    is_quoting = _QUOTING.search(sentence[-_LONGEST_REMARK:])
    if _ILLUSTRATION.search(sentence):  # "I will fetch a sample." is no illustration
        is_introduced = sentence.endswith(":") or "example" in sentence
        return "unclear" if (is_announced or is_tagged) and not is_introduced else "mentioned"
    if is_quoting and not is_announced:
        return "mentioned"
    if is_tagged:
        return "unclear" if is_quoting or is_inline else "meant"

    is_fenced, is_closed = (re.search("```|~~~", each) for each in (opening, closing))
    if goes_on:
        begins_other_text = "\n" not in closing or (is_fenced and not is_closed)
        return "unclear" if is_announced and not begins_other_text else "mentioned"
    if is_announced:
        return "unclear" if is_quoting else "meant"
    may_be_answer = "```py" in opening or not (is_fenced or block.startswith(("[", "{")))
    return "unclear" if lead or may_be_answer else "meant"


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


def _written_call(text: str, tools: Container[str]) -> _Call | None:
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


def _json_call(text: str, tools: Container[str], typed: bool) -> _Call | None:
    try:
        data = parse_json(text)
    except ValueError:
        begun = _JSON_CALL_START.search(text)  # a broken call is still a call, and no answer
        return (begun[1], text[begun.start() :]) if begun and begun[1] in tools else None
    return _as_call(data, tools, typed)


def _as_call(data: Any, tools: Container[str], typed: bool) -> _Call | None:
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
