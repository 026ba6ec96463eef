"""Reading the steps of a plan, from a list in Markdown or in JSON."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from brain.parsing._json import best_of, literals_in
from brain.parsing._text import key_name, without_reasoning

MAX_LENGTH = 1_000_000

_PLAN_KEYS = ("steps", "plan", "tasks", "subtasks", "actions", "todo", "todos", "步骤")
_STEP_KEYS = (
    *("task", "description", "instruction", "step", "action", "text", "content", "question"),
    *("query", "goal", "title", "name"),
)
# What begins an item of a list. The group that matched last is its kind, one of `_KINDS`.
_MARKER = (
    r"(?P<heading>#{1,6} ++)?(?P<bold>\*\*|__)?(?:"
    r"(?P<step>(?:[-*] )?(?:\*\*)?(?i:step|task|步骤) ?#?\d{1,4}+(?!\.\d)(?:\*\*)?"
    r"(?: ?[:.)：、–—-]|$| (?=[A-Z]))|第[\d一二三四五六七八九十]{1,3}步[:：、，]?)"
    r"|(?P<part>\d{1,3}(?:\.\d{1,2}){1,3}\.? (?=[A-Z]))"
    r"|(?P<number>\d{1,3}(?:[.．:](?!\d)|[)）、]| [-–—] |\ufe0f?\u20e3)"
    r"|[(（\[]\d{1,3}[)）\]]|[①-⑳])"
    r"|(?P<letter>\(?(?:[A-Za-z]|[ivx]{2,4}|[IVX]{2,4})[.)] )"
    r"|(?P<bullet>(?:[-*+–—](?:\s|$)|[•◦▪‣·●])(?: *+\[[ xX]\])?|\[[ xX]\]))"
)
_KINDS = ("step", "number", "part", "letter", "bullet")
# A heading over a list that is not the plan, such as "Notes:".
_ASIDE = (
    r"(?i)\W*+(?:\w++ ){0,2}(?:notes?|assumptions?|risks?|tips?|caveats?|considerations?|sources"
    r"|references|requirements|constraints|facts|tools|materials|outcomes?)[*_:： ]*+$"
)
# A line that is no step, such as "Sure, here it is".
_CHATTER = (
    r"(?i)(?:sure|certainly|of course|okay|ok)\b[,.!]|here(?: is| are|['’]s)\b|let me know"
    r"|(?:i )?hope th|good luck|feel free|would you like|(?:i['’]m |i am )?sorry"
    r"|i (?:cannot|can['’]t|am unable)\b|no (?:\w++ )?(?:steps|plan)\b|(?:plan|none|n/a)\W*+$"
)


class _Line(NamedTuple):
    indent: int
    kind: str  # one of _KINDS, or "heading", "text", "code", "blank"
    text: str


def parse_plan(text: str) -> list[str]:
    """The steps in a reply, in order; none if it has no plan or its JSON is cut off.

    Steps come from JSON, a numbered, lettered or bulleted list, `Step 1:` headings, a numbered
    table, or plain lines. Nested items and wrapped lines join their step. Greetings, and lists
    under headings such as `Notes:`, are left out.

    >>> parse_plan("Here is the plan:\\n1. **Find** the capital\\n2. Count its people\\n\\nEnjoy!")
    ['Find the capital', 'Count its people']
    """
    text = without_reasoning(text)
    if len(text) > MAX_LENGTH:
        return []
    literals = [
        literal
        for literal in literals_in(text)
        if not _is_in_sentence(text[max(0, literal.start - 200) : literal.start])
    ]
    best = best_of(literals, text)
    if best is None:
        return _steps_in_lines(_lines(text))
    steps = _steps_in_json(best.value)
    named = isinstance(best.value, dict) and any(key_name(k) in _PLAN_KEYS for k in best.value)
    if named and steps:
        return steps
    # JSON under a step is that step's detail.
    if any(line.kind in _KINDS for line in _lines(text[: best.start])):
        return _steps_in_lines(_lines(text))
    after = _lines(text[best.end :])
    if any(line.kind in (("step", "number") if steps else _KINDS) for line in after):
        return _steps_in_lines(after)
    return steps


def _is_in_sentence(before: str) -> bool:
    """Whether the JSON after this text is part of a step, as in "Sort [3, 1, 2]"."""
    line = before.rpartition("\n")[2].strip()
    introduces = re.search(r"(?i)(?:[:：=>!.`]|\b(?:json|is|are))\**$", line)
    return bool(line) and bool(re.match(_MARKER, line) or not introduces)


def _steps_in_json(data: Any) -> list[str]:
    if isinstance(data, str):
        return _steps_in_lines(_lines(data))
    if isinstance(data, list):
        return [step for item in data for step in _steps_in_item(item) if step]
    if not isinstance(data, dict):
        return []
    fields = {key_name(key): value for key, value in data.items()}
    for key in _PLAN_KEYS:
        if isinstance(fields.get(key), (list, dict)):
            return _steps_in_json(fields[key])
    if fields and all(re.fullmatch(r"(?:step|task)?\d+", key) for key in fields):
        return _steps_in_json(list(data.values()))
    nested = [value for value in data.values() if isinstance(value, (list, dict))]
    if any(key in fields for key in ("task", "step", "action")) and not any(nested):
        return _steps_in_item(data)
    if len(nested) == 1:
        return _steps_in_json(nested[0])
    return next((_steps_in_json(fields[key]) for key in _PLAN_KEYS if key in fields), [])


def _steps_in_item(item: Any) -> list[str]:
    """The step that an item of a JSON list describes, or the steps nested in it."""
    if isinstance(item, str):
        line = _line(item)
        return [line.text if line.kind in ("step", "number", "bullet") else item.strip()]
    if not isinstance(item, dict):
        return _steps_in_json(item)
    fields = {key_name(key): value for key, value in item.items()}
    texts = {k: v for k, v in fields.items() if isinstance(v, str) and not _is_number(v)}
    key = next((key for key in _STEP_KEYS if key in texts), None)
    if key is None and any(isinstance(fields.get(key), list) for key in _PLAN_KEYS):
        return _steps_in_json(item)
    return _steps_in_item(texts[key] if key else "; ".join(texts.values()))


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"(?i)(?:step ?)?\d*+", text.strip()))


def _lines(text: str) -> list[_Line]:
    rows = text.splitlines()
    if len(rows) == 1:
        rows = _inline_items(rows[0])
    lines: list[_Line] = []
    fenced = code = listed = False
    for row in rows:
        if row.lstrip().startswith("```"):
            fenced = not fenced
            code = fenced and listed  # a fence before any step holds the plan itself
            lines.append(_Line(0, "blank", ""))
        elif code and row.strip():
            lines.append(_Line(0, "code", row.strip()))
        elif row or (lines and lines[-1].kind != "blank"):
            lines.append(_line(row))
            listed = listed or lines[-1].kind in _KINDS
    return lines


def _inline_items(row: str) -> list[str]:
    """The rows of "1. This 2. That", which counts up from 1 within a line."""
    starts: list[int] = []
    for found in re.finditer(r"(?<!\S)(?:(?i:step) (\d{1,3})[:.]|\(?(\d{1,3})[.)]) ", row):
        if int(found[1] or found[2]) == len(starts) + 1:
            starts.append(found.start())
    if len(starts) < 2 or row[: starts[0]].rstrip()[-1:] not in ("", ":"):
        return [row]
    return [row[a:b].rstrip(" ,;") for a, b in zip(starts, [*starts[1:], len(row)], strict=True)]


def _line(row: str) -> _Line:
    row = row.expandtabs(4).rstrip()
    text = row.lstrip()
    indent = len(row) - len(text)
    if not text.strip("-*_=|: ") or re.fullmatch(r"</?\w+>", text):
        return _Line(0, "blank", "")
    if cells := re.match(r"\| *+\d{1,3}\.? *+\|", text):
        return _Line(0, "number", "; ".join(map(str.strip, text[cells.end() : -1].split("|"))))
    if marker := re.match(_MARKER, text):
        rest = text[marker.end() :].strip()
        if marker["bold"] or marker[0].count("**") == 1:
            rest = rest.replace(marker["bold"] or "**", "", 1)
        rest = re.sub(r"(?i)^step \d++[:.] *+", "", _unbolded(rest))
        return _Line(indent, marker.lastgroup or "", rest)
    heading = re.match(r"#++ |\*\*[^*]++\*\*:?$", text) or text.endswith((":", "："))
    return _Line(indent, "heading" if heading else "text", _unbolded(text.lstrip("# ")))


def _unbolded(text: str) -> str:
    return re.sub(r"(?<![\w*)])\*\*(?=\S)([^*]++)\*\*", r"\1", text).strip()


def _steps_in_lines(lines: list[_Line]) -> list[str]:
    """The items of the outermost list, each joined with its sub-items and wrapped lines.

    If there is no list, each line of text is a step.
    """
    lines = _without_asides(lines)
    items = [line for line in lines if line.kind in _KINDS]
    if not items:
        plain = [line.text for line in lines if line.kind == "text"]
        return [text for text in plain if text and not re.match(_CHATTER, text)]
    margin = max(min(item.indent for item in items) + 1, items[0].indent)
    outer = [item.kind for item in items if item.indent <= margin]
    kind = outer[0] if outer[0] == "letter" else min(outer, key=_KINDS.index)
    steps: list[list[str]] = []
    attached = gap = False
    last = max(index for index, line in enumerate(lines) if line.kind == kind)
    for index, line in enumerate(lines):
        if line.kind == kind and line.indent <= margin + (kind != "bullet"):
            steps.append([line.text] if line.text else [])
            attached = True
        elif line.kind != "blank" and attached:
            parts = steps[-1]
            belongs = line.indent > margin or line.kind in (*_KINDS, "code") or not parts
            goes_on = kind == "step" or line.text[:1].islower() or index < last
            wraps = not gap and line.kind == "text" and goes_on
            attached = belongs or (wraps and not re.match(_CHATTER, line.text))
            if attached and line.text:
                parts.append(_separator(parts, line) + line.text)
        gap = line.kind == "blank"
    return ["".join(parts) for parts in steps if parts]


def _separator(parts: list[str], line: _Line) -> str:
    """What joins a further line to the parts of a step so far."""
    if not parts:
        return ""
    if line.kind == "code":
        return "\n"
    if line.kind not in _KINDS or parts[-1].endswith((":", ".", ";", ",", "：", "。")):
        return " "
    return ": " if len(parts) == 1 else "; "


def _without_asides(lines: list[_Line]) -> list[_Line]:
    """Without the lists under "Notes:" and the like, or a draft before "Revised plan:"."""
    kept: list[_Line] = []
    aside = False
    for line in lines:
        if line.kind == "heading" and not line.indent:
            aside = bool(re.match(_ASIDE, line.text))
            if re.search(r"(?i)\b(?:revised|final|updated|corrected) plan\b", line.text):
                kept = []
        elif line.kind == "step":
            aside = False
        if not aside or line.kind == "heading":
            kept.append(line)
    return kept
