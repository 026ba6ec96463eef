"""Reading one bracketed value, in JSON or in the near-JSON that models write.

Only notation is mended. Nothing is ever closed, completed or left out, which is why a repair
library is not used: those turn half a value into a whole one.
"""

from __future__ import annotations

import json
import math
import re
from typing import Any, NamedTuple

from brain._values.depth import MAX_DEPTH, is_deeper

CUT_OFF = "The JSON is cut off: it ends before its brackets close. Send the whole value."
TOO_DEEP = "The JSON is nested more than {} levels deep (max_depth). Send a flatter value."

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


def strict_json(source: str, max_depth: int = MAX_DEPTH) -> Any:
    """The value of valid JSON whose numbers are finite and whose depth is within the limit."""
    if is_deeper(source, max_depth):
        raise ValueError(TOO_DEEP.format(max_depth))
    try:
        return json.loads(source, strict=False, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested deeper than Python's recursion limit allows.") from None


def read_literal(text: str, start: int, max_depth: int) -> Literal:
    """The value that opens at `start`. A faulty one is still read to its closing bracket, so
    that nothing inside it is taken for the answer."""
    next_token = re.compile(_TOKEN).match
    pieces: list[str] = []
    at, depth, flat = start, 0, True
    while (token := next_token(text, at)) and token.lastgroup != "gap":
        at, last = token.end(), pieces[-1] if pieces else ""
        if mark := token["mark"]:
            piece = _MARKS.get(mark, mark)
            depth += (mark in "{[") - (mark in "}]")
            flat = flat and mark != "{" and depth <= 1
            if depth > max_depth:
                return Literal(start, len(text), problem=TOO_DEEP)
            if piece in "}]" and last == ",":
                pieces.pop()
            elif piece == ":" and last[0] not in '"{}[],:':
                pieces[-1] = json.dumps(last)
        elif token["quote"]:
            flat = False
            piece, at = _string(text, at, token["quote"], is_value=last == ":")
        elif token["numbers"]:
            piece = token["numbers"]
        elif re.fullmatch(_NUMBER, word := token["word"]):
            piece = re.sub(r"^(-?)\.", r"\g<1>0.", word.lstrip("+")).rstrip(".")
        elif flat and word.lower() not in _WORDS:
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
        return Literal(start, end, strict_json(" ".join(pieces), max_depth))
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
