"""Reading which of some options a reply picks."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from brain.parsing._json import best_of, literals_in
from brain.parsing._literal import CUT_OFF
from brain.parsing._text import head_and_tail, key_name, prose, without_reasoning

_LABELS = (
    "answer|choice|route|category|label|class|classification|decision|selection|selected|option"
    "|intent|verdict|winner|department|destination|team|agent|next|result|output|value|type|name"
    "|类别|分类|答案|选择"
)
_COMMENTS = r"reason|expla|rational|thought|analys|option|candidat|alternat|reject|note|not"
_LABEL = (
    rf"(?i)(?:^|[.!] )[-\"{{ ]*+(?P<kind>(?:[a-z]++[ _]){{0,2}})(?:{_LABELS})"
    r"(?:\"? ?[:=]| is\b:?| -)\s?"
)
# Each option that a text names is replaced by one private-use character, so that the patterns
# below can speak of "an option".
_FIRST_MARK = 0xF0000
_OPTION = "[\U000f0000-\U000ffffd]"
_DENIED = (
    r"(?i)(?:\b(?:not|no|never|neither|nor|than|instead of|except|unlike|unrelated to"
    rf"|nothing|rules? out)\b|n't\b|\bnon-?|不是|不属于)"
    rf"(?:(?!\b(?:but|so|because|doubt|only)\b)[^,.;:!?\n—\U000f0000-\U000ffffd-]){{0,30}}{_OPTION}"
    rf"(?: n?or {_OPTION})*+"
    rf"|{_OPTION}(?:\W{{0,2}} (?:is|does|would|do)(?: not|n't)\b| is (?:wrong|incorrect)"
    r"|[?:] (?:no|false)\b)"
)
_PICK = (
    rf"(?i)\bi(?:'d| would| will)? (?:choose|pick|select|go with) [\"']?({_OPTION})"
    rf"(?![\"']?(?:,? or | and |, |/)[\"']?{_OPTION})"
)
# A pick that is none of the options, as in "Category: other".
_OTHER_PICK = r"(?im)^(?:final )?(?:answer|choice|route|category|label|class): ?\w++\.?$"
_UNSURE = r"(?i)\b(?:not sure|unsure|unclear|none of|(?:cannot|can't) (?:tell|decide|determine))"


def parse_choice(text: str, options: Iterable[str]) -> str | None:
    """The option that a reply picks, spelled as in `options`, or None if that is unclear.

    >>> parse_choice("Not billing: this is for Tech Support.", ["billing", "tech_support"])
    'tech_support'
    """
    if isinstance(options, str):
        raise TypeError(f"options must be a list of texts, got the single text {options!r}.")
    names = list(dict.fromkeys(options))
    text = without_reasoning(text)
    if text in names:
        return text or None
    best = best_of(literals_in(text), text)
    if best and best.problem == CUT_OFF:
        text = re.sub(r"^[\w +#-]*+", "", text[::-1])[::-1]  # "tech" may have been "tech_support"
    elif best and isinstance(best.value, dict):
        if (said := _field(best.value, names)) is not None:
            return said if said in names else _in_prose(said, names)
        text = f"{text[: best.start]}\n{text[best.end :]}"
    return _in_prose(text, names)


def _field(data: dict[str, Any], names: list[str]) -> str | None:
    """What an object gives as its choice, if it has a field for that."""
    fields = {key_name(key): value for key, value in data.items()}
    values = [v for label in _LABELS.split("|") for key, v in fields.items() if key == label]
    if not values or (len(values) > 1 and not any(value in names for value in values[:1])):
        values = [value for key, value in fields.items() if not re.search(_COMMENTS, key)]
        exact = [value for value in values if isinstance(value, str) and value in names]
        values = exact or [key for key, v in data.items() if v is True and key in names] or values
        if len(values) > 1:
            inner = [_field(value, names) for value in values if isinstance(value, dict)]
            texts = [value for value in [*values, *inner] if isinstance(value, str)]
            return " or ".join(texts) or None
    if not values:
        return None
    return _field(values[0], names) if isinstance(values[0], dict) else str(values[0])


def _in_prose(text: str, names: list[str]) -> str | None:
    text = re.sub(_OPTION, " ", prose(head_and_tail(text)))
    marked = _marked(text, names)
    lines = marked.split("\n")
    labelled = [
        (label["kind"].lower(), marked[label.end() : label.end() + 200].partition("\n")[0])
        for label in re.finditer(f"(?m){_LABEL}", marked)
        if not re.search(r"(?i)wrong|other|second|alternat|possible|not|previous", label["kind"])
    ]
    labelled += [("", said) for said in re.findall(_PICK, marked)]
    final = [said for kind, said in labelled if "final" in kind][-1:]
    alone = [line for line in lines if re.fullmatch(rf"[^\w-]{{0,4}}{_OPTION}[^\w?]{{0,4}}", line)]
    for said in (
        [_opening(said) or said for said in final],
        [_opening(said) or said for _, said in labelled],
        alone,
    ):
        if picked := _picked("\n".join(said)):
            return names[picked.pop()] if len(picked) == 1 else None
    declines = any(re.match(r"(?i)none|n/a", said) for _, said in labelled)
    if declines or re.search(_UNSURE, marked) or re.search(_OTHER_PICK, marked):
        return None
    # Several lines that each open with an option are the list of options, said again.
    openings = [opening for line in lines if (opening := _opening(line))]
    leads = len(openings) == 1 and _opening(lines[0])
    picked = _picked(leads or marked)
    return names[picked.pop()] if len(picked) == 1 else None


def _opening(line: str) -> str | None:
    """The option that a line opens with, unless another option is offered after it."""
    found = re.match(
        rf"[\"'(\[ ]*+({_OPTION})[\"'\]]?+(?:$|[.:!)]| ?[—(]| - |,? (?:because|since|as)\b|,"
        r"| is (?:the )?(?:best|right|correct)\b)"
        rf"(?! ?(?:(?:or|and|maybe|possibly|perhaps) )*+[\"']?(?!\1){_OPTION}"
        r"| ?(?:no|false)\W*+$)",
        line,
    )
    return found[1] if found else None


def _picked(marked: str) -> set[int]:
    return {ord(mark) - _FIRST_MARK for mark in re.findall(_OPTION, re.sub(_DENIED, " ", marked))}


def _marked(text: str, names: list[str]) -> str:
    """The text with a mark for each whole option. The longest wins: "c++" is not also "c"."""
    spellings = {index: prose(name) for index, name in enumerate(names)}
    order = sorted((i for i in spellings if spellings[i]), key=lambda i: -len(spellings[i]))
    if not order:
        return text
    folded = [spelling.lower() for spelling in spellings.values()]
    patterns = [_pattern(spellings[i], folded.count(folded[i]) > 1) for i in order]
    return re.sub(
        "|".join(f"({pattern})" for pattern in patterns),
        lambda found: chr(_FIRST_MARK + order[(found.lastindex or 1) - 1]),
        text,
    )


def _pattern(name: str, exact_case: bool) -> str:
    body = "[ _-]?".join(map(re.escape, re.split(r"(?<=\w)[ _-](?=\w)", name)))
    # Chinese and Japanese have no spaces, so only alphabets and digits join on to a word.
    letter = r"[0-9A-Za-z_\u00c0-\u052f]"
    left = rf"(?<!{letter})(?<!\w')" if re.match(letter, name) else ""
    right = rf"(?!{letter}|[+#]|'t)" if re.match(letter, name[-1]) else ""
    if name.isdigit():
        left, right = left + r"(?<!\d[.,])", right + r"(?![.,]\d)"
    elif name.lower() in ("a", "i", "no"):  # before another word, it is ordinary English
        right += r"(?!'| (?!(?:is|because|since|as|or|and|wins|seems|has|was|vs)\b)[a-z])"
    return f"{left}{body if exact_case else f'(?i:{body})'}{right}"
