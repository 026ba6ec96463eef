"""Reading the score that a reply gives, as a share of its scale.

A reply may hold many numbers. Each is ranked by how surely it is the score, going by the words
around it, and the last of the highest rank counts.
"""

from __future__ import annotations

import enum
import re
from typing import Any, overload

from brain.parsing._json import CUT_OFF, best_of, literals_in
from brain.parsing._text import head_and_tail, key_name, prose, without_reasoning

_KEYS = (
    *("finalscore", "overallscore", "totalscore", "overallrating", "finalrating", "overall"),
    *("score", "rating", "grade", "total", "分数", "评分", "得分"),
)
_SCALE_KEYS = ("maxscore", "max", "maximum", "outof", "scale")
_USUAL_TOPS = ("5", "10", "100")
_NUMERALS = "zero one two three four five six seven eight nine ten"

# A number, and the number at the top of a scale.
_N = r"(?:\d{1,3}(?:,\d{3})++|\d++(?:[.,]\d++)?+|\.\d++)(?:e-?\d{1,3})?+"
_TOP = r"(\d{1,4}+(?:\.0++)?+)(?![.,]?\d)"
# A scale that is stated apart from the score: "0-10", "a 5-point scale", "out of 100".
_SCALE = (
    rf"(?<![\w.,/-])[01](?:\.0++)?+(?: ?\([a-z ]{{1,20}}\))?(?: ?(?:-|to|\.\.) ?| and ){_TOP}"
    rf"(?! ?/)%?|\[0, ?{_TOP}\]|(?<![\w.]){_TOP}[- ](?:point|star) scale"
    rf"|\bscale of (?![01]\b){_TOP}"
    rf"|(?<![\d)] )(?<!stars )(?<!star )(?<!points )(?<!\d \()\b(?:out of|max(?:imum)?:?) {_TOP}"
    rf"|\(/{_TOP}\)|满分:? ?{_TOP}分?"
)
# "where 10 is best", "1 = poor"
_LEGEND = r"(?:\b(?:where|with|and)|[(,]) ?\d{1,3}(?:\.\d)? ?(?:=|is\b|being|means)[a-z ]{0,30}"
# The sum in "Overall: (8 + 6) / 2 = 7"
_CALCULATION = r"(?<=: )[(\d][\d.() ]{0,12}\+[\d.()+/ ]{1,80}= ?"
# A number that may be the score, with its own scale if it has one: "7", "7/10", "70%", "4 stars".
_MENTION = (
    rf"(?<![A-Za-z\d_.,/$])(?<![A-Za-z\d]-)(?P<value>[-+]?{_N})(?:-{_N})?+(?![A-Za-z]|[.:-]\d)"
    rf"(?:(?P<percent> ?(?:%|per ?cent))|(?: stars?| points?)?"
    rf"(?: ?/ ?| \(?out of (?:a possible )?| of (?=(?:5|10|100)\b))(?P<top>{_N})"
    r"|(?P<stars>[ -]stars?\b))?+(?!/\d)"
)
_NOUN = r"(?:score|rating|grade|puntuación|punktzahl|bewertung|nota|评分|分数|得分|スコア|оценка)"
# What may stand between a label or a verb and its number.
_LINK = (
    r"(?: ?\([^()\n]{0,30}\))?(?: (?:for|of) [a-z ]{1,25}(?=:| is))?"
    r"(?:[\s:=|\"'\[({~>$—为是-]|\b(?:is|of|was|be|would|at|an?|about|around)\b)*+\Z"
)
_OVERALL = (
    rf"(?:总分|\b(?:overall|final|total|average|revised)(?:(?:[ _][a-z]+)??[ _]?{_NOUN}"
    r"| quality| assessment| evaluation| verdict)|\boverall)"
)
# These may label the score, or a number in the work that is judged.
_FIGURE = r"\b(?:(?:final|revised)(?: answer)?|total|average)"
_LABEL = rf"(?:(?P<overall>{_OVERALL})|(?P<figure>{_FIGURE})|{_NOUN})(?P<link>{_LINK})"
_VERB = (
    r"\b(?:giv(?:e|ing)|rated?|scor(?:es?|ed)|grade|assign|award|gets?|earns?|deserves?|say)"
    r"(?: (?:it|this|that|the|your|them)(?: [a-z]+){0,2})?"
    r"(?: as)?(?: an?(?: solid| strong| perfect)?)?"
)
# Words which show that a number is not the score that is being given.
_HYPOTHETICAL = (
    r"\b(?:if(?! i\b)|once|unless|for example|example(?=:)|e\.g|previous|earlier|threshold"
    r"|minimum|passing|could (?:get|earn|score|reach))\b"
)
# What follows a number that is a count and no score, as in "3 errors".
_COUNTS = (
    r" (?!(?:because|since|as|for|on|overall|points?|stars?|due|given|but|and|though|based|with"
    r"|is|seems|out|in|from|here|at)\b)[a-z]"
)


class _Rank(enum.IntEnum):
    """How surely a number is the score."""

    NONE = 0
    LOOSE = 1  # "Clarity: 8/10", "A solid 7/10"
    LEADING = 2  # "0.8 - mostly right"
    STATED = 3  # "I give it 7"
    ALONE = 4  # on a line of its own
    LABELLED = 5  # "Score: 7"
    OVERALL = 6  # "Final score: 7"


@overload
def parse_score(text: str, default: float = 0.0) -> float: ...
@overload
def parse_score(text: str, default: None) -> float | None: ...
def parse_score(text: str, default: float | None = 0.0) -> float | None:
    """The score in a reply, from 0 to 1, or `default` if it gives none.

    With no stated scale, a score up to 1 is itself, up to 10 is tenths, and above that is a
    percentage.

    A score on a stated scale is divided by its top, and kept within 0 to 1. Pass `default=None` to
    tell a missing score from 0.

    A JSON field wins, then an overall score, a labelled one, a number on its own line, and one in a
    sentence. Among equals, the last counts. Differing marks for parts, with none for the whole, are
    no score.

    >>> parse_score("Clarity: 9/10. Facts: 5/10. **Overall: 7/10**")
    0.7
    >>> parse_score("It misses 2 of the 3 facts.", default=None) is None
    True
    """
    text = without_reasoning(text)
    best = best_of(literals_in(text), text)
    scale = None
    if best and best.problem == CUT_OFF:
        text = text.rstrip("0123456789./")  # a last "1" may be the start of "10"
    elif best and (field := _field(best.value)):
        around = prose(head_and_tail(f"{text[: best.start]}\n{text[best.end :]}"))
        text, scale = field[0], field[1] or _scale(around.lower())
    score = _in_prose(text, scale)
    return default if score is None else score


def _field(data: Any) -> tuple[str, float | None] | None:
    """The score's field as a line of text, and the scale that the object gives it."""
    if isinstance(data, list) and len(data) == 1:
        return _field(data[0])
    if not isinstance(data, dict):
        return None
    fields = {key_name(key): value for key, value in data.items()}
    key = next((key for key in _KEYS if key in fields), "value" if "value" in fields else None)
    if key is None:
        inner = [field for value in data.values() if (field := _field(value))]
        return inner[0] if len(inner) == 1 else ("", None) if inner else None
    if isinstance(value := fields[key], dict):
        return _field(value)
    stated = next((str(fields[name])[:40] for name in _SCALE_KEYS if name in fields), "")
    return f"score: {value}", _scale(stated) or _scale(f"out of {stated}")


def _scale(text: str) -> float | None:
    """The top of the first scale that the text states."""
    return next(filter(None, map(_top, re.finditer(_SCALE, text))), None)


def _top(found: re.Match[str]) -> float | None:
    """The top of a scale; None for a range that is not one, as in "steps 1-3"."""
    before = found.string[max(0, found.start() - 40) : found.start()]
    before = re.split(r"\n|[.!?] ", before)[-1]
    after = found.string[found.end() : found.end() + 12]
    top = float(found[found.lastindex or 0])
    if re.search(r"\b(?:step|line|item|point|paragraph|section|page|question)s? \Z", before):
        return None
    named = re.search(r"scale|scor|rat[ei]|grade|满分", before + found[0] + after)
    usual = top in (1, 5, 10, 100) and not re.match(_COUNTS, after)
    return top if top and (named or usual) else None


def _in_prose(text: str, scale: float | None) -> float | None:
    text = _in_digits(prose(head_and_tail(text)).lower())
    scales = [_scale(line) for line in text.split("\n")]
    general = next(filter(None, scales), None)
    # A scale becomes "~", so that its numbers are not taken for scores.
    text = re.sub(_SCALE, lambda found: "~" if _top(found) else found[0], text)
    text = re.sub(_CALCULATION, "", re.sub(_LEGEND, "", text))
    ranked: dict[_Rank, list[float]] = {}
    for mention in re.finditer(_MENTION, text):
        own = scale or scales[text.count("\n", 0, mention.start())]
        if (share := _fraction(mention, own, general)) is not None and (rank := _rank(mention)):
            ranked.setdefault(rank, []).append(share)
    if not ranked:
        return None
    rank = max(ranked)
    if rank <= _Rank.LEADING and len(set(ranked[rank])) > 1:
        return None  # only parts were scored, not the whole
    return ranked[rank][-1]


def _in_digits(text: str) -> str:
    """The text with scores in words, LaTeX or stars as digits: "★★★☆☆" becomes "3/5"."""
    words = _NUMERALS.split()
    numeral = "|".join(words)
    text = re.sub(
        rf"\b(?:{numeral})(?= out of| stars?\b)|(?:(?<=out of )|(?<=score: ))(?:{numeral})\b(?! o)",
        lambda found: str(words.index(found[0])),
        text,
    )
    text = re.sub(r"\\d?frac\{([\d.]{1,9})\}\{(\d{1,9})\}", r"\1/\2", text)
    return re.sub(
        r"[★⭐]++☆*+(?! ?\(?\d)",
        lambda found: f"{len(found[0].rstrip('☆'))}/{max(5, len(found[0]))}",
        text,
    )


def _fraction(mention: re.Match[str], scale: float | None, general: float | None) -> float | None:
    """A number's share of its own scale, or of its line's `scale`, or of the `general` one."""
    value = _number(mention["value"])
    # A scale from another line may be for something else, so it counts only where it fits.
    if not scale and general and value <= general and not 0 < value < 1:
        scale = general
    if mention["top"]:
        top = _number(mention["top"])
    elif mention["percent"]:
        top = 100
    else:
        top = scale or (5 if mention["stars"] else 1 if value <= 1 else 10 if value <= 10 else 100)
    if not 0 < top < 1e12 or abs(value) > 1e12:
        return None
    return round(min(1.0, max(0.0, value / top)), 12)


def _number(digits: str) -> float:
    thousands = re.fullmatch(r"[1-9]\d{0,2}(?:,\d{3})++", digits)
    return float(digits.replace(",", "" if thousands or digits.count(",") > 1 else "."))


def _rank(mention: re.Match[str]) -> _Rank:
    text, (start, end) = mention.string, mention.span()
    before, after = text[max(0, start - 100) : start], text[end : end + 40]
    line, rest = before.rpartition("\n")[2], after.partition("\n")[0]
    sentence = re.split(r"(?<!e\.g)[.!?;] |\bso (?=i\b)", line)[-1]
    opens = not line.strip("\"'[({$= ")
    scaled = mention["top"] or mention["percent"] or mention["stars"]
    if opens and not scaled and re.match(r"[.)] \S", rest) and mention["value"].isdigit():
        return _Rank.NONE  # the number of a list's item
    if re.search(_HYPOTHETICAL, sentence) or re.match(r" (?:if|once|when|means|[+x]) ", rest):
        return _Rank.NONE
    counts = re.match(_COUNTS, rest)
    if label := re.search(_LABEL, before):
        tagged = re.search(r"[:=|\n]", label["link"])
        plural = re.match(r" (?:of|(?!this\b)[a-z]+s)\b", rest) and mention[0].isdigit()
        if counts and (plural or not tagged):
            return _Rank.NONE
        if label["overall"]:
            return _Rank.OVERALL
        if label["figure"]:
            return _figure_rank(mention, label["figure"], tagged=bool(tagged))
        owner = re.search(r"([a-z]+)[ _]\Z", before[: label.start()])
        if owner and owner[1] not in ("the", "my", "a", "its", "your", "this"):
            return _Rank.LOOSE
        return _Rank.LABELLED if tagged else _Rank.STATED
    if counts:
        heads = start == 0 and re.match(r"\d+/10+ (?!of\b)|0\.\d", text)
        return _Rank.LEADING if heads else _Rank.NONE
    if re.search(r"\b(?:on|since|until|by|dated) \Z", line) and mention["top"] not in _USUAL_TOPS:
        return _Rank.NONE  # a date
    whole = re.search(r"\boverall\b", sentence) or rest.startswith(" overall")
    if re.search(_VERB + _LINK, sentence):
        part = re.match(r" for [a-z]+", rest)
        return _Rank.OVERALL if whole else _Rank.LOOSE if part else _Rank.STATED
    if opens and not rest.removeprefix(" points").strip("\"'])}$.!分 "):
        return _Rank.ALONE
    if opens and start == len(line) and re.match(r" ?[-—,.:;(]| (?:because|since|as)\b", rest):
        return _Rank.LEADING
    fraction = re.fullmatch(r"[01]?[.,]\d+", mention["value"])
    closes = re.search(r"(?:[:~.!|—-]|~\)?,|\b(?:a|an|solid|it's|is))[ (]*\Z", line)
    if mention["top"] or mention["stars"] or (closes and (scaled or fraction or "~" in line)):
        return _Rank.OVERALL if whole else _Rank.LOOSE
    return _Rank.NONE


def _figure_rank(mention: re.Match[str], label: str, *, tagged: bool) -> _Rank:
    """A total is the score if it has a score's scale, or sums up marks that have."""
    earlier = mention.string[: mention.start()]
    if mention["top"] in _USUAL_TOPS or (mention["top"] and tagged and "answer" not in label):
        return _Rank.OVERALL if tagged else _Rank.STATED
    scored_parts = rf"\d ?/ ?10+\b|{_NOUN}: ?\d.*\n.*{_NOUN}: ?\d"
    if "answer" not in label and re.search(scored_parts, earlier):
        return _Rank.LABELLED if tagged else _Rank.STATED
    return _Rank.STATED if tagged else _Rank.NONE
