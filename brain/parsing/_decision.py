"""Reading a decision from a reply: which option it picks, or whether it approves.

Both read JSON first and then prose. Neither guesses: an unclear choice is None, and an approval
that is in doubt is not one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from brain.parsing._json import CUT_OFF, TOO_DEEP, best_of, literals_in
from brain.parsing._text import head_and_tail, key_name, prose, without_reasoning

# Choices

_CHOICE_LABELS = (
    "answer|choice|route|category|label|class|classification|decision|selection|selected|option"
    "|intent|verdict|winner|department|destination|team|agent|next|result|output|value|type|name"
    "|类别|分类|答案|选择"
)
# Keys of JSON fields that discuss the options, and do not pick one.
_COMMENTS = r"reason|expla|rational|thought|analys|option|candidat|alternat|reject|note|not"
_CHOICE_LABEL = (
    rf"(?i)(?:^|[.!] )[-\"{{ ]*+(?P<kind>(?:[a-z]++[ _]){{0,2}})(?:{_CHOICE_LABELS})"
    r"(?:\"? ?[:=]| is\b:?| -)\s?"
)
# Each option that a text names is replaced by one private-use character, so that the patterns
# below can speak of "an option".
_FIRST_MARK = 0xF0000
_OPTION = "[\U000f0000-\U000ffffd]"
# An option that is ruled out, as in "not billing" or "billing is wrong".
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

    Options match as whole words, the longest first. Case is ignored, and a space, `_` and `-` are
    alike. Misspellings and synonyms do not match.

    A JSON field wins, then a label such as `Category:`, an option on its own line, one that opens
    the reply, and the only one that is mentioned without being denied.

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
        if (said := _choice_in_json(best.value, names)) is not None:
            return said if said in names else _choice_in_prose(said, names)
        text = f"{text[: best.start]}\n{text[best.end :]}"
    return _choice_in_prose(text, names)


def _choice_in_json(data: dict[str, Any], names: list[str]) -> str | None:
    """What an object gives as its choice, if it has a field for that."""
    fields = {key_name(key): value for key, value in data.items()}
    values = [v for label in _CHOICE_LABELS.split("|") for key, v in fields.items() if key == label]
    if not values or (len(values) > 1 and not any(value in names for value in values[:1])):
        values = [value for key, value in fields.items() if not re.search(_COMMENTS, key)]
        exact = [value for value in values if isinstance(value, str) and value in names]
        values = exact or [key for key, v in data.items() if v is True and key in names] or values
        if len(values) > 1:
            inner = [_choice_in_json(value, names) for value in values if isinstance(value, dict)]
            texts = [value for value in [*values, *inner] if isinstance(value, str)]
            return " or ".join(texts) or None
    if not values:
        return None
    return _choice_in_json(values[0], names) if isinstance(values[0], dict) else str(values[0])


def _choice_in_prose(text: str, names: list[str]) -> str | None:
    """The option that prose picks.

    A final answer counts first, then a labelled one, then an option alone on its line. Failing
    those, it is the only option that is named and not ruled out.
    """
    text = re.sub(_OPTION, " ", prose(head_and_tail(text)))
    marked = _marked(text, names)
    lines = marked.split("\n")
    labelled = [
        (label["kind"].lower(), marked[label.end() : label.end() + 200].partition("\n")[0])
        for label in re.finditer(f"(?m){_CHOICE_LABEL}", marked)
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
    """The indexes of the options that a marked text names and does not rule out."""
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
    """A regular expression for an option's name as a whole word, with any separator inside it."""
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


# Approvals

_LONGEST_REVIEW = 200_000

_YES_KEYS = r"(?:is)?(?:approved?|approval|accept(?:ed|able)?|pass(?:ed)?|lgtm)"
_NO_KEYS = r"(?:is)?rejected|reject|revise|(?:needs|requires)(?:revisions?|changes|work)"
_VERDICT_LABELS = (
    "verdict|decision|status|result|conclusion|recommendation|answer|outcome|review|结论"
)

_APPROVE = r"(?:approved?|accept(?:ed)?|lgtm|looks good to me|批准|通过|已批准|审核通过)"
_VERDICT_LABEL = (
    rf"(?:(?:my|the|final|overall|review|approval) ){{0,2}}(?:{_VERDICT_LABELS}|overall|approval)"
    r"(?: ?[:=|—-]| is:?) ?"
)
_WORK = r"(?:this|it|(?:the|this|your) (?!rest\b|remain|other\b)(?:\w++ )?\w++)"
# A sentence that approves. `rest` is what follows the approval within it.
_STATEMENT = (
    rf"(?:(?:yes|ok|okay|so|therefore|overall|great|good|looks good),? )?(?:"
    rf"(?P<label>{_VERDICT_LABEL})[\"'\[]?(?:{_APPROVE}|pass(?:ed)?)"
    rf"|(?:approved?|accept(?:ed)?|approval)[\"']? ?[:=?] ?[\"']?(?:true|yes|granted)"
    rf"|(?:i|we) (?:hereby |fully |therefore )?(?:approve|accept)(?: (?:of )?{_WORK})??"
    rf"|(?:{_WORK} is(?: \w++ and(?: is)?)?|it's) (?:now |hereby )?(?:approved|accepted)"
    rf"|{_APPROVE}|pass(?:ed)?(?=\W*+$))"
    r"(?: as[ -](?:is|written)| for (?:publication|release|merge))?"
    r"(?P<rest>(?:[^\w\s'/-]| [^\w\s]| with \(fine\)|'(?!\w)|$).*)"
)
# Negations that are praise, as in "no changes needed".
_PRAISE = (
    r"\b(?:no|nothing|without|(?:do|does|did|could)(?: not|n't) (?:see|find|need|require)) ?"
    r"(?:(?:any|further|more|other|major|real|factual|remaining|additional|else|need|to|for) ){0,3}"
    r"(?:changes?|issues?|errors?|problems?|concerns?|edits?|revisions?|revise|fix(?:es)?|add"
    r"|mistakes?|corrections?|notes?|comments?|objections?|improvements?|missing|wrong)\b"
    r"(?: (?:is|are))?(?: (?:needed|required|necessary))?|\bwell done\b"
)
# What makes an approval conditional, when it is in the same sentence.
_RESERVATION = (
    r"\?|n't\b|^\W*+(?:0|n|n/?a)\b|^ ?[:=]$"
    r"|[✗✘❌👎]|[不未但]|\b(?:not?|nope|never|false|null|none|cannot|if|once"
    r"|when|unless|until|after|provided|providing|assuming|pending|subject to|conditional(?:ly)?"
    r"|condition|as long as|but|however|except|though|although|only|or|otherwise|partial(?:ly)?"
    r"|maybe|means|fix|needs?|must|should|lacks?|missing|wrong|incorrect"
    r"|with (?:\w++ )?(?:changes|revisions|edits|reservations|conditions))\b"
)
# What rules out an approval, wherever it is in the reply.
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
# Words which show that what follows is an instruction or somebody else's words, and no verdict.
_QUOTING = (
    r"\b(?:repl(?:y|ies)|respond|says?|said|writes?|wrote|reads|contains?|ends|return"
    r"|output|example|word|format|options|one of|either|if|would|will|once|when)\b"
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

    An approval is `APPROVED`, `ACCEPT`, `LGTM`, `PASS` or a statement such as "I approve", at the
    start or the end of the reply or labelled as its verdict. It may also be a JSON field such as
    `"approved": true`.

    A negation, a condition, a question, a quotation, a contrary verdict or cut-off JSON gives
    False. So does a bare "yes", or praise with no verdict.

    >>> parse_approval("The totals add up.\\n\\n**Verdict:** APPROVED")
    True
    >>> parse_approval("Approved, once the total is fixed.")
    False
    """
    text = without_reasoning(text)
    if len(text) > _LONGEST_REVIEW:
        return False
    verdicts: list[bool] = []
    words, at = [], 0
    for literal in literals_in(text):
        if literal.problem in (CUT_OFF, TOO_DEEP):
            return False
        if isinstance(literal.value, dict) or (literal.problem and text[literal.start] == "{"):
            lead = prose(text[at : literal.start]).lower().rpartition("\n")[2]
            is_own = not re.search(_QUOTING, lead)
            verdicts += [
                verdict for verdict in _verdicts_in_json(literal.value) if is_own or not verdict
            ]
            if literal.problem and re.search(r"(?i)approv", text[literal.start : literal.end]):
                return False
            words.append(text[at : literal.start])
            at = literal.end
    said = _normalised("\n".join([*words, text[at:]]))
    if re.search(_REJECTION, said):
        return False
    if verdicts:
        return all(verdicts) and not re.search(_RETRACTION, _normalised(text[at:]))
    return _approves_in_prose(said)


def _normalised(text: str) -> str:
    """Lower-case prose, without struck-out text, and with praising negations as `(fine)`."""
    text = re.sub(r"(?s)~~[^~]*+~~", "struck out", text)
    text = re.sub(r"^APPROVED (?=[A-Z][a-z])", "APPROVED, ", prose(text))
    return re.sub(_PRAISE, "(fine)", text.lower())


def _verdicts_in_json(data: Any) -> Iterator[bool]:
    """The verdicts of an object, or of the one object that it wraps."""
    if not isinstance(data, dict):
        return
    for name, value in data.items():
        key = key_name(name)
        if isinstance(value, dict):
            speaks = len(data) == 1 or re.fullmatch(f"(?:final)?(?:{_VERDICT_LABELS})", key)
            yield from _verdicts_in_json(value) if speaks else ()
        elif re.fullmatch(_YES_KEYS, key):
            yield value in (True, 1) or _says_yes(value, "true", "yes")
        elif re.fullmatch(_NO_KEYS, key):
            yield from [False] if value else ()
        elif re.fullmatch(r"(?:final)?(?:verdict|decision)", key):
            yield _says_yes(value)
        elif re.fullmatch(_VERDICT_LABELS, key) and isinstance(value, str):
            if re.search(_REJECTION, _normalised(value)) or value.lower() == "pending":
                yield False
            elif _says_yes(value):
                yield True


def _says_yes(value: Any, *words: str) -> bool:
    if not isinstance(value, str):
        return False
    said = _normalised(value)
    return said in words or (not re.search(_REJECTION, said) and _approves_in_prose(said))


def _approves_in_prose(text: str) -> bool:
    """Whether an approval opens or closes the text, or is labelled as its verdict."""
    text = re.sub(rf"(?m)^({_VERDICT_LABELS}|final verdict):?\n", r"\1: ", text)
    sentences = [s for s in re.split(r"(?<=[.!])[ \n]|\n", text) if re.search(r"\w", s)]
    for index, sentence in enumerate(sentences):
        bare = re.sub(r"^[^\w>✗✘❌👎☐]++", "", sentence)
        found = re.fullmatch(_STATEMENT, bare) or _closing_clause(bare)
        if not found or re.match(r"(?:- )?\[ \]", sentence):
            continue
        lead = sentences[index - 1] if index else "."
        if re.search(r"(?::|\b(?:with|say|word|is))$", lead) and re.search(_QUOTING, lead):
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
    if not reasons or re.search(_RESERVATION, lead) or re.search(_QUOTING, lead):
        return None
    return re.fullmatch(_STATEMENT, clause)
