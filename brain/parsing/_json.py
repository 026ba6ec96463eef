"""Finding the JSON in a reply, among prose, fences, examples and citations.

Each bracketed stretch of the reply is read as a `Literal`, and the likeliest is the answer.

The near-JSON that models write is accepted, but only its notation is mended. Nothing is ever
closed, completed or left out, which is why a repair library is not used: those turn half a value
into a whole one.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
from typing import Any, NamedTuple

from brain._values.checks import MAX_DEPTH, is_deeper
from brain.parsing._text import without_reasoning

MAX_LITERALS = 10_000


CUT_OFF = "The JSON is cut off: it ends before its brackets close. Send the whole value."
TOO_DEEP = "The JSON is nested more than {} levels deep (max_depth). Send a flatter value."

_OPENING = (
    r"""\{\s*+(?:["'“‘}]|[\w$-]++\s*+[:：]|/[/*]|#\s|\w*+\Z)"""
    r"""|\[\s*+(?:["'“‘{\[\](]|[-+.]?\d|(?i:true|false|null|none)\b|/[/*]|#\s|\Z)"""
)
# Words just before a value which show that it is an example, or that it is the answer.
_EXAMPLE = r"(?i)\b(?:example|e\.g\.|schema|template|form(?:at)?|input|draft|like|such as)\W*\Z"
_ANSWER = r"(?i)\b(?:answer|final|correct(?:ed|ion)|fixed|actually|result|output)\b[^.{}]*\Z"

_TOKEN = (
    r"(?s)(?P<gap>(?:\s++|//[^\n]*+|#[^\n]*+|/\*.*?(?:\*/|\Z))*+)"
    r"""(?:(?P<mark>[{}\[\](),:，：])|(?P<quote>\"\"\"|'''|["'“‘])"""
    r"|(?P<numbers>[0-9]++(?:, ?[0-9]++(?=,))++)"  # one token, for speed on a long list
    r"""|(?P<word>[^\s{}\[\](),:，："/]++|/)|\Z)"""
)
_NUMBER = r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
_MARKS = {"(": "[", ")": "]", "，": ",", "：": ":"}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = {"'": "'", '"': '\\"'}


class Literal(NamedTuple):
    """A stretch of the reply, with its value or with the problem that kept it from having one."""

    start: int
    end: int
    value: Any = None
    problem: str = ""


def parse_json(text: str, *, max_depth: int = MAX_DEPTH) -> Any:
    """The JSON value in a reply. Raises `ValueError` if there is none, or if it is cut off.

    It also raises one if the value is nested more than `max_depth` levels deep.

    Notation is mended: single and typographic quotes, bare keys, Python's literals and tuples,
    comments, trailing commas, a comma missing at a line's end, and raw line breaks in strings.
    Content is never guessed, so `NaN`, infinities, `...` and bare words as values are errors. So is
    cut-off JSON, even if a complete value stands inside it or before it.

    Among several values, one that is introduced as the answer wins, then one in a fence, then one
    on its own lines, then the first. Citations and examples come last. A bare number or string
    counts only if it is the whole reply.

    >>> parse_json("See [1]. Here it is: {'ok': True, 'sizes': [1, 2,]}")
    {'ok': True, 'sizes': [1, 2]}
    """
    if isinstance(max_depth, bool) or not isinstance(max_depth, int) or max_depth < 1:
        # Not a ValueError, which callers take to mean that the reply is at fault.
        raise TypeError(f"max_depth must be a whole number above 0, got {max_depth!r}.")
    text = without_reasoning(text)
    best = best_of(literals_in(text, max_depth), text)
    if best is None:
        raise ValueError("The reply holds no JSON. Send one JSON value.")
    if best.problem:
        raise ValueError(TOO_DEEP.format(max_depth) if best.problem == TOO_DEEP else best.problem)
    return best.value


def literals_in(text: str, max_depth: int = MAX_DEPTH) -> list[Literal]:
    """Each outermost part of the text that starts like JSON, valid or not, in order."""
    whole = text
    if text.startswith("```") and text.endswith("```"):
        whole = re.sub(r"^`++(?i:json\w?|\w++(?=\r?\n))?", "", text).rstrip("`").strip()
    with contextlib.suppress(ValueError):
        value = _strict_json(whole.lower() if whole in ("True", "False") else whole, max_depth)
        return [Literal(0, len(text), value)]
    found: list[Literal] = []
    opening, at = re.compile(_OPENING), 0
    while opened := opening.search(text, at):
        if len(found) == MAX_LITERALS:
            problem = f"The reply holds over {MAX_LITERALS:,} bracketed values. Send one."
            return [Literal(0, len(text), problem=problem)]
        found.append(_read_literal(text, opened.start(), max_depth))
        at = found[-1].end
    return [literal for literal in found if not _is_notation(literal, text)]


def best_of(literals: list[Literal], text: str) -> Literal | None:
    """The one most likely to be the reply's answer. In a tie, the first."""
    if len(literals) == 1:
        return literals[0]
    if literals and literals[-1].problem in (CUT_OFF, TOO_DEEP):
        return literals[-1]  # what came before may have been no more than an example
    return max(literals, key=lambda literal: _likelihood(literal, text), default=None)


def _likelihood(literal: Literal, text: str) -> tuple[bool, bool, bool, bool, bool, bool]:
    """A sort key: the signs that a literal is the answer, the weightiest first."""
    before, after = _around(literal, text)
    alone = not before.rpartition("\n")[2].strip() and not after.partition("\n")[0].strip()
    fence = re.search(r"(?i)```(?:json\w?)?\s*\Z", before)
    lead = before[: fence.start()] if fence else before
    deliberate = alone or bool(fence) or not _may_be_punctuation(literal, text)
    example = bool(re.search(_EXAMPLE, lead))
    # A valid value beats a broken one, unless the valid one is a citation or an example.
    valid = not literal.problem
    return deliberate, not example, valid, bool(re.search(_ANSWER, lead)), bool(fence), alone


def _may_be_punctuation(literal: Literal, text: str) -> bool:
    """Whether it could as well be a citation, an interval or an empty pair of brackets."""
    source = text[literal.start : literal.end]
    return literal.value == {} or not re.search(r"""[{"'“‘]""", source)


def _is_notation(literal: Literal, text: str) -> bool:
    """Whether it is an index, a link, a check box or a citation."""
    if text[literal.start] != "[" or not _may_be_punctuation(literal, text):
        return False
    before, after = _around(literal, text)
    if after.startswith("(") or re.search(r"(?<!json)(?<=[A-Za-z0-9_\]])\Z", before):
        return literal.problem not in (CUT_OFF, TOO_DEEP)
    if not re.fullmatch(r"\[(?:\d{1,3}| )\]", text[literal.start : literal.end]):
        return False
    if re.search(r"(?i)(?:[:=`]|\b(?:is|are|json))\s*\Z", before):
        return False
    return bool(before.rpartition("\n")[2].strip() or after.partition("\n")[0].strip())


def _around(literal: Literal, text: str) -> tuple[str, str]:
    return text[max(0, literal.start - 60) : literal.start], text[literal.end : literal.end + 20]


def _strict_json(source: str, max_depth: int = MAX_DEPTH) -> Any:
    """The value of valid JSON whose numbers are finite and whose depth is within the limit."""
    if is_deeper(source, max_depth):
        raise ValueError(TOO_DEEP.format(max_depth))
    try:
        return json.loads(source, strict=False, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested deeper than Python's recursion limit allows.") from None


def _read_literal(text: str, start: int, max_depth: int) -> Literal:
    """The value that opens at `start`, rewritten token by token as strict JSON and decoded.

    A faulty one is still read to its closing bracket, so that nothing inside it is taken for the
    answer.
    """
    next_token = re.compile(_TOKEN).match
    pieces: list[str] = []
    at, depth, may_be_prose = start, 0, True
    while (token := next_token(text, at)) and token.lastgroup != "gap":
        at, last = token.end(), pieces[-1] if pieces else ""
        if mark := token["mark"]:
            piece = _MARKS.get(mark, mark)
            depth += (mark in "{[") - (mark in "}]")
            may_be_prose = may_be_prose and mark != "{" and depth <= 1
            if depth > max_depth:
                return Literal(start, len(text), problem=TOO_DEEP)
            if piece in "}]" and last == ",":
                pieces.pop()
            elif piece == ":" and last[0] not in '"{}[],:':
                pieces[-1] = json.dumps(last)
        elif token["quote"]:
            may_be_prose = False
            piece, at = _string(text, at, token["quote"], is_value=last == ":")
        elif token["numbers"]:
            piece = token["numbers"]
        elif re.fullmatch(_NUMBER, word := token["word"]):
            piece = re.sub(r"^(-?)\.", r"\g<1>0.", word.lstrip("+")).rstrip(".")
        elif may_be_prose and word.lower() not in _WORDS:
            return Literal(start, at, problem="The reply holds no JSON.")  # as in "[1 of 3]"
        else:
            piece = word if text.startswith(":", at) else _WORDS.get(word.lower(), word)
        if "\n" in token["gap"] and piece[0] in '"{[' and last[-1] not in "{[,:":
            pieces.append(",")
        pieces.append(piece)
        if depth == 0:
            return _decoded(pieces, start, at, max_depth)
    return Literal(start, len(text), problem=CUT_OFF)


def _decoded(pieces: list[str], start: int, end: int, max_depth: int) -> Literal:
    try:
        return Literal(start, end, _strict_json(" ".join(pieces), max_depth))
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return Literal(start, end, problem=f"The JSON is not valid: {error.msg} near {near!r}.")
    except ValueError as error:
        return Literal(start, end, problem=f"The JSON is not valid: {error}")


def _string(text: str, start: int, quote: str, is_value: bool) -> tuple[str, int]:
    """The string that begins at `start`, in JSON's notation, and the position after it."""
    closer = {"“": '[”"]', "‘": "’"}.get(quote, quote)
    # In an object's value, a quote followed by more words was left unescaped, and ends nothing.
    follows = r"""(?=[ \t]*+(?:[,}\]\r\n，#]|/[/*]|\Z)|[ \t]++["'])""" if is_value else ""
    for found in re.compile(rf"(?s)\\.|({closer}){follows}").finditer(text, start):
        if found[1]:
            body = text[start : found.start()]
            if _missed_its_end(body, quote):
                return "?", found.end()  # invalid JSON, so that decoding fails
            body = re.sub(r'(?s)\\(u[0-9a-fA-F]{4}|.)|"', _escape, body)
            return f'"{body}"', found.end()
    return '""', len(text)


def _missed_its_end(body: str, quote: str) -> bool:
    """Whether its unescaped quotes show that the string ran on into the next key."""
    bare = re.sub(r"(?s)\\.", "", body)
    return f"{quote}:" in bare or (quote == '"' and bare.count(quote) % 2 == 1)


def _escape(found: re.Match[str]) -> str:
    escaped = found[1] or '"'
    if len(escaped) > 1 or escaped in "\\/bfnrt":
        return found[0]
    return _ESCAPES.get(escaped, "\\" + found[0])  # the backslash of \d or \( is meant


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:20]} is not a finite number. Send a number or null.")
    return value
