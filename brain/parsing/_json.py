"""Finding the JSON in a reply, among prose, fences, examples and citations."""

from __future__ import annotations

import re
from typing import Any

from brain._values.depth import MAX_DEPTH
from brain.parsing._literal import CUT_OFF, TOO_DEEP, Literal, read_literal, strict_json
from brain.parsing._text import without_reasoning

MAX_LITERALS = 10_000

_OPENING = (
    r"""\{\s*+(?:["'“‘}]|[\w$-]++\s*+[:：]|/[/*]|#\s|\w*+\Z)"""
    r"""|\[\s*+(?:["'“‘{\[\](]|[-+.]?\d|(?i:true|false|null|none)\b|/[/*]|#\s|\Z)"""
)
_EXAMPLE = r"(?i)\b(?:example|e\.g\.|schema|template|form(?:at)?|input|draft|like|such as)\W*\Z"
_ANSWER = r"(?i)\b(?:answer|final|correct(?:ed|ion)|fixed|actually|result|output)\b[^.{}]*\Z"


def parse_json(text: str, *, max_depth: int = MAX_DEPTH) -> Any:
    """The JSON value in a reply. Raises `ValueError` if there is none, or if it is cut off.

    So it does if the value is nested more than `max_depth` levels deep.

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
    try:
        value = strict_json(whole.lower() if whole in ("True", "False") else whole, max_depth)
    except ValueError:
        pass
    else:
        return [Literal(0, len(text), value)]
    found: list[Literal] = []
    opening, at = re.compile(_OPENING), 0
    while opened := opening.search(text, at):
        if len(found) == MAX_LITERALS:
            problem = f"The reply holds over {MAX_LITERALS:,} bracketed values. Send one."
            return [Literal(0, len(text), problem=problem)]
        found.append(read_literal(text, opened.start(), max_depth))
        at = found[-1].end
    return [literal for literal in found if not _is_notation(literal, text)]


def best_of(literals: list[Literal], text: str) -> Literal | None:
    """The one most likely to be the reply's answer. In a tie, the first."""
    if literals and literals[-1].problem in (CUT_OFF, TOO_DEEP):
        return literals[-1]  # what came before may have been no more than an example
    return max(literals, key=lambda literal: _likelihood(literal, text), default=None)


def _likelihood(literal: Literal, text: str) -> tuple[bool, bool, bool, bool, bool, bool]:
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
