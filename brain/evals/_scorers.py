"""The scorers that have names."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

from brain._values.plain import clip, to_text
from brain.errors import ConfigError
from brain.evals._case import Case, is_blank
from brain.evals._numbers import CITATION, readings, same_number

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_INSIDE_NUMBER = re.compile(
    r"(?<=\d)[.,](?=\d)|(?<![\w.])\.(?=\d)|(?<![\w-])-(?=\.?\d|[a-z]\b|[\\√π∞])|(?<=[a-z])#"
)
_MONEY_SIGN = "[$¢-¥\u20a0-\u20c0]"
_OWED = re.compile(rf"(?<![\w-])-([a-z]{{0,2}}{_MONEY_SIGN}) ?(?=\.?\d)")  # -$5 is $-5
_HALF_OPEN = re.compile(r"(\[)[^][()]*(\))|(\()[^][()]*(\])")  # as in the interval [0, 1)
_PUNCTUATION = {"Pc", "Pd", "Ps", "Pe", "Pi", "Pf", "Po", "Sc"}
_ARTICLES = ("a", "an", "the")
_LETTER_A = re.compile(r"\w A\b|\w a\W*$|\b[Aa][).\]]")  # no article: "Vitamin A", "(A)"
_OPENING_A = re.compile(r"(?:^|(?<=[.!?] ))A (?!(?:is|was|and|or|because|seems)\b)(?=[a-z])", re.M)
_GROUPING = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def _words(text: str, right: str) -> list[str]:
    """Without case, punctuation or English articles. Chinese and the like go by characters."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-").replace("`", " ")
    if not any(map(str.isalnum, right)):  # the signs are all that there is to compare
        return list("".join(text.split()).rstrip(".") or text.strip())
    text = _OWED.sub(r"\1 -", _GROUPING.sub("", text))
    kept = {found.start() for found in _INSIDE_NUMBER.finditer(text)}
    kept |= {at for found in _HALF_OPEN.finditer(text) for at in (found.start(), found.end() - 1)}
    if money := re.findall(_MONEY_SIGN, unicodedata.normalize("NFKC", right)):  # €5 is not $5
        kept |= {found.start() for found in re.finditer(_MONEY_SIGN, text) if found[0] not in money}
    bare = "".join(
        " " if at not in kept and unicodedata.category(sign) in _PUNCTUATION else sign
        for at, sign in enumerate(text)
    )
    words = _WORD.findall(bare) or text.split()
    articles = _ARTICLES[1:] if _LETTER_A.search(right) else _ARTICLES
    return [word for word in words if word not in articles] or words


def _said(answer: str, right: str) -> list[str]:
    """The citation `[1]` is not the answer 1."""
    if CITATION.search(right):
        return _words(answer, right)
    return _words(CITATION.sub(" ", answer).rstrip(" .") or answer, right)


def _exact(answer: str, right: str) -> float:
    return float(_said(answer, right) == _words(right, right))


def _contains(answer: str, right: str) -> float:
    option = re.fullmatch(r"\W*(a|an|the)\W*", right, re.IGNORECASE)
    if option:  # the option A must be told from the article
        marked = rf"\b{option[1]}\b|(?i:\b{option[1]}(?:[)\]]|\W*$))"
        return float(bool(re.search(marked, _OPENING_A.sub("", answer))))
    return float(f" {' '.join(_words(right, right))} " in f" {' '.join(_said(answer, right))} ")


def _f1(answer: str, right: str) -> float:
    said, wanted = Counter(_said(answer, right)), Counter(_words(right, right))
    size = said.total() + wanted.total()
    return 2 * (said & wanted).total() / size if size else 1.0


def _number(answer: str, right: str) -> float:
    return float(same_number(readings(answer), readings(right)))


NAMED = {"exact": _exact, "contains": _contains, "f1": _f1, "number": _number}


def right_answers(expected: Any) -> list[str]:
    listed = expected if isinstance(expected, list | tuple | set | frozenset) else [expected]
    # A column of whole numbers becomes floats in a DataFrame that has a gap in it.
    whole = (int(e) if isinstance(e, float) and e.is_integer() else e for e in listed)
    return [to_text(each).strip() for each in whole if not is_blank(each)]


def named(name: str, cases: list[Case]) -> Callable[[str, Any], float]:
    """The scorer, once it is sure that it can score these cases: before anything is spent."""
    if name not in NAMED:
        raise ConfigError(
            f"There is no scorer {name!r}. Use {', '.join(NAMED)}, judge(rubric), or a function "
            "f(answer, expected)."
        )
    for number, case in enumerate(cases):
        rights = right_answers(case.expected)
        if not rights or (name == "number" and not any(map(readings, rights))):
            what = f"expects {clip(rights[0], 40)!r}, no number" if rights else "has no answer"
            raise ConfigError(
                f"Case {number} ({clip(case.task, 60)!r}) {what}, so {name!r} cannot score it. "
                "Fill that in, name the column of right answers with expected= in load_cases, or "
                "use another scorer."
            )
    score = NAMED[name]
    return lambda answer, expected: max(score(answer, right) for right in right_answers(expected))
