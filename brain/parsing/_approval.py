"""Reading a reviewer's verdict. Whatever is in doubt is not an approval."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from brain.parsing._json import literals_in
from brain.parsing._literal import CUT_OFF, TOO_DEEP
from brain.parsing._text import key_name, prose, without_reasoning

MAX_LENGTH = 200_000

_YES_KEYS = r"(?:is)?(?:approved?|approval|accept(?:ed|able)?|pass(?:ed)?|lgtm)"
_NO_KEYS = r"(?:is)?rejected|reject|revise|(?:needs|requires)(?:revisions?|changes|work)"
_LABELS = "verdict|decision|status|result|conclusion|recommendation|answer|outcome|review|结论"

_APPROVE = r"(?:approved?|accept(?:ed)?|lgtm|looks good to me|批准|通过|已批准|审核通过)"
_LABEL = (
    rf"(?:(?:my|the|final|overall|review|approval) ){{0,2}}(?:{_LABELS}|overall|approval)"
    r"(?: ?[:=|—-]| is:?) ?"
)
_WORK = r"(?:this|it|(?:the|this|your) (?!rest\b|remain|other\b)(?:\w++ )?\w++)"
_STATEMENT = (
    rf"(?:(?:yes|ok|okay|so|therefore|overall|great|good|looks good),? )?(?:"
    rf"(?P<label>{_LABEL})[\"'\[]?(?:{_APPROVE}|pass(?:ed)?)"
    rf"|(?:approved?|accept(?:ed)?|approval)[\"']? ?[:=?] ?[\"']?(?:true|yes|granted)"
    rf"|(?:i|we) (?:hereby |fully |therefore )?(?:approve|accept)(?: (?:of )?{_WORK})??"
    rf"|(?:{_WORK} is(?: \w++ and(?: is)?)?|it's) (?:now |hereby )?(?:approved|accepted)"
    rf"|{_APPROVE}|pass(?:ed)?(?=\W*+$))"
    r"(?: as[ -](?:is|written)| for (?:publication|release|merge))?"
    r"(?P<rest>(?:[^\w\s'/-]| [^\w\s]| with \(fine\)|'(?!\w)|$).*)"
)
# Negations that are praise.
_PRAISE = (
    r"\b(?:no|nothing|without|(?:do|does|did|could)(?: not|n't) (?:see|find|need|require)) ?"
    r"(?:(?:any|further|more|other|major|real|factual|remaining|additional|else|need|to|for) ){0,3}"
    r"(?:changes?|issues?|errors?|problems?|concerns?|edits?|revisions?|revise|fix(?:es)?|add"
    r"|mistakes?|corrections?|notes?|comments?|objections?|improvements?|missing|wrong)\b"
    r"(?: (?:is|are))?(?: (?:needed|required|necessary))?|\bwell done\b"
)
_RESERVATION = (
    r"\?|n't\b|^\W*+(?:0|n|n/?a)\b|^ ?[:=]$"
    r"|[✗✘❌👎]|[不未但]|\b(?:not?|nope|never|false|null|none|cannot|if|once"
    r"|when|unless|until|after|provided|providing|assuming|pending|subject to|conditional(?:ly)?"
    r"|condition|as long as|but|however|except|though|although|only|or|otherwise|partial(?:ly)?"
    r"|maybe|means|fix|needs?|must|should|lacks?|missing|wrong|incorrect"
    r"|with (?:\w++ )?(?:changes|revisions|edits|reservations|conditions))\b"
)
_REJECTION = (
    r"(?m)(?:\b(?:not|never|cannot|unable to|no|refuse to|before)\b|n't\b)(?:[\w ']{0,25}?[ _-]|\n)"
    r"(?:approv|accept|lgtm|ready\b|pass\b)|\b(?:un|dis)(?:approv|accept)|不通过|未通过|不批准|拒绝"
    r"|(?:^|[:.!,/|—-] ?|\b(?:i|is|or) )[^\w\n]{0,4}(?:reject(?:ed)?|revise|denied|declined)\b"
    r"|(?:^|: ?)fail(?:ed)?\b(?! \w)"
    r"|\b(?:needs?|requires?|requests?|requesting)[ _](?:\w++ )?"
    r"(?:revision|change|work|improve|fix)"
    r"|\b(?:changes|revisions?)[ _](?:are |is )?(?:requested|required|needed)"
    r"|\b(?:must|needs? to|has to|should) be (?:fixed|corrected|revised|addressed|rewritten)"
    r"|\bmust (?:fix|correct|revise)\b"
    r"|\b(?:approved?|accept(?:ed)?|approval)\W{1,5}(?:false|no(?! \w)|denied|withheld|pending)\b"
    rf"|\b(?:verdict|decision):\s(?!\W*+(?:{_APPROVE}|pass|i approve|i accept))"
)
# How a sentence after the approval takes it back.
_RETRACTION = (
    r"(?m)(?:^|[.!] )\W{0,4}(?:but|however|wait|actually|on second|just kidding|provided|once"
    r"|only|unless|except|assuming|as long as|subject to|pending|(?:please )?fix|otherwise|or\b"
    r"|if (?!you (?:have|need|want|like))|(?:no|not|false)\W*+$|(?:it|this) is(?: not|n't))"
    r"|\b(?:should|must) be\b|\bwithh[eo]ld|\b(?:is|are) (?:wrong|incorrect|missing|false)\b"
)


def parse_approval(text: str) -> bool:
    """Whether a reply approves, plainly and with no condition.

    >>> parse_approval("The totals add up.\\n\\n**Verdict:** APPROVED")
    True
    >>> parse_approval("Approved, once the total is fixed.")
    False
    """
    text = without_reasoning(text)
    if len(text) > MAX_LENGTH:
        return False
    verdicts: list[bool] = []
    words, at = [], 0
    for literal in literals_in(text):
        if literal.problem in (CUT_OFF, TOO_DEEP):
            return False
        if isinstance(literal.value, dict) or (literal.problem and text[literal.start] == "{"):
            lead = prose(text[at : literal.start]).lower().rpartition("\n")[2]
            own = not _is_quoting(lead)
            verdicts += [verdict for verdict in _in_data(literal.value) if own or not verdict]
            if literal.problem and re.search(r"(?i)approv", text[literal.start : literal.end]):
                return False
            words.append(text[at : literal.start])
            at = literal.end
    said = _plain("\n".join([*words, text[at:]]))
    if re.search(_REJECTION, said):
        return False
    if verdicts:
        return all(verdicts) and not re.search(_RETRACTION, _plain(text[at:]))
    return _in_prose(said)


def _plain(text: str) -> str:
    text = re.sub(r"(?s)~~[^~]*+~~", "struck out", text)
    text = re.sub(r"^APPROVED (?=[A-Z][a-z])", "APPROVED, ", prose(text))
    return re.sub(_PRAISE, "(fine)", text.lower())


def _in_data(data: Any) -> Iterator[bool]:
    """The verdicts of an object, or of the one object that it wraps."""
    if not isinstance(data, dict):
        return
    for name, value in data.items():
        key = key_name(name)
        if isinstance(value, dict):
            speaks = len(data) == 1 or re.fullmatch(f"(?:final)?(?:{_LABELS})", key)
            yield from _in_data(value) if speaks else ()
        elif re.fullmatch(_YES_KEYS, key):
            yield value in (True, 1) or _says_yes(value, "true", "yes")
        elif re.fullmatch(_NO_KEYS, key):
            yield from [False] if value else ()
        elif re.fullmatch(r"(?:final)?(?:verdict|decision)", key):
            yield _says_yes(value)
        elif re.fullmatch(_LABELS, key) and isinstance(value, str):
            if re.search(_REJECTION, _plain(value)) or value.lower() == "pending":
                yield False
            elif _says_yes(value):
                yield True


def _says_yes(value: Any, *words: str) -> bool:
    if not isinstance(value, str):
        return False
    said = _plain(value)
    return said in words or (not re.search(_REJECTION, said) and _in_prose(said))


def _in_prose(text: str) -> bool:
    """Whether an approval opens or closes the text, or is labelled as its verdict."""
    text = re.sub(rf"(?m)^({_LABELS}|final verdict):?\n", r"\1: ", text)
    sentences = [s for s in re.split(r"(?<=[.!])[ \n]|\n", text) if re.search(r"\w", s)]
    for index, sentence in enumerate(sentences):
        bare = re.sub(r"^[^\w>✗✘❌👎☐]++", "", sentence)
        found = re.fullmatch(_STATEMENT, bare) or _closing_clause(bare)
        if not found or re.match(r"(?:- )?\[ \]", sentence):
            continue
        lead = sentences[index - 1] if index else "."
        if re.search(r"(?::|\b(?:with|say|word|is))$", lead) and _is_quoting(lead):
            continue
        if re.search(_RESERVATION, found["rest"]):
            return False
        if found["label"] or index == 0 or index >= len(sentences) - 2:
            return not re.search(_RETRACTION, "\n".join([found["rest"], *sentences[index + 1 :]]))
    return False


def _closing_clause(sentence: str) -> re.Match[str] | None:
    """The approval in "Clear and correct, so I approve"."""
    *reasons, clause = re.split(r", (?:and )?| - | ?— ?|; ", sentence)
    lead = " ".join(reasons)
    if not reasons or re.search(_RESERVATION, lead) or _is_quoting(lead):
        return None
    return re.fullmatch(_STATEMENT, clause)


def _is_quoting(lead: str) -> bool:
    """Whether what comes after these words is an instruction, or somebody else's."""
    return bool(
        re.search(
            r"\b(?:repl(?:y|ies)|respond|says?|said|writes?|wrote|reads|contains?|ends|return"
            r"|output|example|word|format|options|one of|either|if|would|will|once|when)\b",
            lead,
        )
    )
