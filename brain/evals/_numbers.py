"""Finding the number that a reply gives as its answer."""

from __future__ import annotations

import math
import re
import unicodedata
from fractions import Fraction

_END = 5_000  # characters. An answer is at the end of a long reply
_DIGITS = r"(?:\d{1,3}(?:[,' ]\d{3})+(?!\d)|\d{1,40})(?:\.\d{1,40})?|\.\d{1,40}"
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%-])-)?[$€£¥₹]?(?<![\d.])(?<![A-Za-z_^])(?:"
    r"(?:(?P<whole>\d{1,9}) )?(?P<over>\d{1,12})/(?P<under>\d{1,12})(?![\d/]|\.\d)"
    r"|(?P<comma>(?:\d{1,3}(?:\.\d{3})+|(?<!,)\d{1,9}),\d{1,2}|(?<!,)0,\d{1,40})(?!\d|[,.]\d)"
    r"|(?P<dots>\d{1,3}(?:\.\d{3}){2,})(?!\d)"
    rf"|(?P<digits>{_DIGITS})(?:[eE](?P<power>[-+]?\d{{1,2}})(?!\d))?"
    r")(?P<unit> ?%| ?per ?cent\b|(?:[ -]?(?:hundred|thousand|[mb]illion|trillion|lakh|crore)s?\b"
    r"| ?[万萬亿億]){1,3}| ?(?:k|[mbt]n|(?-i:[MB]))\b)?",
    re.IGNORECASE,
)
# From the most to the least certain sign of where the answer is.
_MARKS = (
    re.compile(r"####(?! *\d+[.)] )(?= *[-$€£]*\.?\d)|\\boxed\{", re.MULTILINE),
    re.compile(r"(?i:\banswer\b[*_\" ]*(?:is\b|:|=))|^[*_ ]*A:", re.MULTILINE),
)
CITATION = re.compile(r"\[\d{1,2}(?:, ?\d{1,2})*\]")
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SHORT_SCALES = {
    "hundred": 100,
    "k": 10**3,
    "lakh": 10**5,
    "crore": 10**7,
    "tn": 10**12,
    **dict.fromkeys(["m", "mn"], 10**6),
    **dict.fromkeys(["b", "bn"], 10**9),
    **dict.fromkeys("万萬", 10**4),
    **dict.fromkeys("亿億", 10**8),
}
_CURRENCY = re.compile(
    r"\b(?:USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|AUD|CAD|NZD|HKD|SGD|SEK|NOK|DKK|KRW|BRL|MXN|ZAR|RUB"
    r"|PLN|CZK|HUF|TRY|AED|SAR|ILS|IDR|THB|MYR|NGN|KES|TWD|(?:Rs|Rp|kr)\.?|(?:US|[ACR])\$)"
    r" ?(?=-?\d)",
    re.IGNORECASE,
)
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_SMALL.split())} | {
    word: 10 * n for n, word in enumerate(_TENS.split(), 2)
}
_PRONOUN = re.compile(r"\b(?:no|any|this|that|which|the) one\b", re.IGNORECASE)
_WORD = "|".join([*_WORDS, "hundred", *_SCALES])
_IN_WORDS = re.compile(rf"\b(?:{_WORD})\b(?:(?:[ -]|(?<=[dn]) and )(?:{_WORD})\b)*", re.IGNORECASE)


def readings(text: str) -> list[Fraction]:
    """The values that the final number may stand for: `50%` is 50 or 0.5. Empty if there is none.

    It is the first number after the last `####`, `\\boxed{`, `Answer:` or `A:`, or else the last.
    """
    text = _tidy(text if len(text) <= 2 * _END else f"{text[:_END]}\n{text[-_END:]}")
    for mark in _MARKS:
        for found in reversed(list(mark.finditer(text))[-5:]):
            line = text[found.end() :].lstrip(" \n:*").partition("\n")[0]
            sentence = re.split(r"(?<=[.!?]) |[,;] | \(|because", line, maxsplit=1)[0]
            if first := _NUMBER.search(sentence.rpartition("=")[2]) or _NUMBER.search(line):
                return _values(first)
            if words := _IN_WORDS.match(line):
                return [_from_words(words[0])]
    for candidate in (CITATION.sub(" ", text), text):
        if numbers := list(_NUMBER.finditer(candidate)):
            return _values(numbers[-1])
        if spelled := _IN_WORDS.findall(_PRONOUN.sub(" ", candidate)):
            return [_from_words(spelled[-1])]
    return []


def final_number(answer: str) -> str | None:
    """The number that the scorer `"number"` reads in an answer, as a `key=` for a `Vote`.

    >>> final_number("So it costs $1,200.00."), final_number("Answer: 0.5"), final_number("No.")
    ('1200', '1/2', None)
    """
    return next(map(str, readings(answer)), None)


def same_number(first: list[Fraction], second: list[Fraction]) -> bool:
    """Whole numbers must be equal. Others may differ as floats do, or as 0.333333 does from 1/3."""
    if len(first) > 1 and len(second) > 1:  # both say their unit: 5 million is not 5 billion
        first, second = first[1:], second[1:]
    return any(
        a == b or (max(a.denominator, b.denominator) > 1 and _is_close(a, b))
        for a in first
        for b in second
    )


def _is_close(a: Fraction, b: Fraction) -> bool:
    return math.isclose(a, b, rel_tol=1e-5) and abs(a - b) < Fraction(1, 10**4)


def _tidy(text: str) -> str:
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", re.sub("[²³]", "", text))
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("−–⁄’", "--/'"))
    text = _CURRENCY.sub("$", text)
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    return re.sub(r"\\(?=[$%])|\\[,!]", "", text.replace("{,}", ",")).replace("$-", "-$")


def _values(found: re.Match[str]) -> list[Fraction]:
    if found["over"]:
        if not int(found["under"]):
            return []
        value = int(found["whole"] or 0) + Fraction(int(found["over"]), int(found["under"]))
    elif european := found["comma"] or found["dots"]:
        value = Fraction(european.replace(".", "").replace(",", "."))
    else:
        digits = re.sub("[,' ]", "", found["digits"])[:100]
        value = Fraction(digits) * Fraction(10) ** int(found["power"] or 0)
    value, unit = -value if found["minus"] else value, (found["unit"] or "").lower()
    if "%" in unit or "cent" in unit:
        return [value, value / 100]
    names = [name.removesuffix("s") for name in re.findall(r"[a-z]+|\w", unit)]
    scales = [(_SCALES | _SHORT_SCALES).get(name, 1) for name in names]
    return [value, value * math.prod(scales)] if scales else [value]


def _from_words(words: str) -> Fraction:
    total = part = 0
    for word in re.findall("[a-z]+", words.lower())[:30]:
        if word == "hundred":
            part = (part or 1) * 100
        elif word in _SCALES:
            total, part = total + (part or 1) * _SCALES[word], 0
        else:
            part += _WORDS.get(word, 0)
    return Fraction(total + part)
