"""Retrieved passages: which to send, how they are shown, and whether they bear an answer out."""

from __future__ import annotations

import itertools
import re
from typing import Any

from brain.authoring import Message, PatternResult
from brain.retrieval import STOP_WORDS

Sources = list[dict[str, Any]]

_FEW = 1500  # characters; passages this short in all distract no model
_MOSTLY = 0.5  # of an answer's words; the rest may be its own way to put things
_CITATION = re.compile(r"\[(\d{1,4}(?:\s*[,;]\s*\d{1,4})*)\]")
_SUBSCRIPT = re.compile(r"\b\w+\[\d+\]")
_STRING_OR_BRACKET = re.compile(r'("(?:\\.|[^"\\])*"?)|[][]')
_YEARS = 1000  # from here up, a number in brackets is no citation
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af"  # compared by pairs of characters
_WORD = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_NAME_OR_NUMBER = re.compile(r"(?<=[a-z,] )[A-Z]\w+|\d+")
_NUMBERING = re.compile(r"(?im)^ *\d{1,2}[.)] (?=\S)|\b(?:passage|source|document)s? \d+")
# From the start of a line or sentence to a colon, as in "User:" or "Here is the question:".
_LABEL = re.compile(r'(?<![^\n.!?:。？：])[^\n.!?:。？："]*(?::(?![\w/:])|：)')
_LABEL_WORDS = (
    "answer assistant message query question rephrased rewrite rewritten standalone user "
    "domanda frage pergunta pregunta pytanie vraag вопрос 问题 問題 質問 질문"
)
_WRAPPED = re.compile(  # in a list, in bold, or in one pair of quotes
    r"""(?:\d\. |[->#]+ |[*` ])*"""
    r"""(?:["'“‘«「](?![^"'“‘«「]*["'”’»」] )(.*)["'”’»」]\.?|(.*?))[*`]*$"""
)
# What an answer says about its sources, and so cannot have from them.
_FRAMING = (
    "according actually answer based correct document fact given however instead mention no not "
    "passage provided rather said say source state stated text yes"
)


def numbered(sources: Sources) -> str:
    """The passages as a model sees them: the best last, where a small model looks and cites."""
    shown = [f"[{i}] {_headed(source)}" for i, source in enumerate(sources, 1)]
    return "\n\n".join(reversed(shown))


def _headed(source: Any) -> str:
    """A passage often names its subject only in its heading."""
    if not isinstance(source, dict) or "text" not in source:
        return str(source)  # a user's own pattern may list its sources in any form
    about: Any = source.get("metadata")
    names = ("heading_path", "heading", "sheet") if isinstance(about, dict) else ()
    heading = next((about[name] for name in names if about.get(name)), None)
    return f"{heading}\n{source['text']}" if heading else str(source["text"])


def strongest(sources: Sources, query: str, cutoff: float) -> Sources:
    """Without the hits that score under `cutoff` times the best, which mislead a small model.

    A weak hit stays if it is the first to cover another part of the question.
    """
    scores = [source["score"] for source in sources]
    comparable = all(score is not None and score > 0 for score in scores) and all(
        first >= second for first, second in itertools.pairwise(scores)
    )
    if not comparable or sum(len(source["text"]) for source in sources) <= _FEW:
        return sources
    kept, open_words = [], _words(query)
    for source in sources:
        covered = open_words & _words(_headed(source))
        if source["score"] >= cutoff * scores[0] or len(covered) >= 2:
            kept.append(source)
            open_words -= covered
    return kept


def citations(answer: str, sources: Sources) -> list[int]:
    """The numbers of the passages that an answer cites, as `[1]` or `[1, 2]`."""
    return [number for number in _marked(answer) if 1 <= number <= len(sources)]


def _marked(answer: str) -> list[int]:
    marks = " ".join(_CITATION.findall(_CODE.sub("", answer)))
    return sorted(set(map(int, re.findall(r"\d+", marks))))


def citing(result: PatternResult, question: str, sources: Sources) -> dict[str, list[int]]:
    """The metadata `cited`, and `unknown_citations` if it cites passages that were not sent."""
    answer = result.answer
    if not isinstance(result.value, str | None) or answer.startswith('{"'):
        answer = _STRING_OR_BRACKET.sub(lambda found: found[1] or " ", answer)  # lists cite nothing
    sent = numbered(sources)
    # What is copied from a passage, such as argv[0], is no citation.
    own = _SUBSCRIPT.sub(lambda found: "" if found[0] in sent else found[0], answer)
    unknown = [n for n in _marked(own) if not 1 <= n <= len(sources) and n < _YEARS]
    numbers = citations(own, sources)
    # A small model often gives the wrong number. An answer that gives none cites nothing.
    meant = closest_uncited(answer, question, sources, numbers) if numbers else None
    found = {"cited": [meant] if meant else numbers}
    return found | {"unknown_citations": unknown} if unknown else found


def closest_uncited(answer: str, question: str, sources: Sources, cited: list[int]) -> int | None:
    """The number of the passage that shares the most words with an answer, for a reader to check.

    None unless it has over twice as many as those that are cited. It may say the opposite.
    """
    said = _words(_CITATION.sub("", answer))
    new = said - _words(question) - _words(_FRAMING)
    passages = [_words(_headed(source)) for source in sources]
    shared = [(len(new & words), len(said & words)) for words in passages]
    closest = max(shared, default=(0, 0))
    if cited and 2 * sum(shared[number - 1][0] for number in cited) >= closest[0]:
        return None
    return shared.index(closest) + 1 if any(closest) else None


def as_well_supported(revision: str, draft: str, question: str, sources: Sources) -> bool:
    """Whether the sources bear a revision out no less than the draft.

    It goes by words alone. So it sees an invented name, number or wording, but cannot choose
    between two answers that are both made of the sources' words.
    """
    asked, known = _words(question), _words(numbered(sources))

    def weigh(answer: str) -> tuple[int, int, float]:
        """Its invented names and numbers, and the count and share of its words that they have."""
        answer = _NUMBERING.sub("", _CITATION.sub("", answer))
        new = _words(answer) - asked - _words(_FRAMING)
        invented = (_words(" ".join(_NAME_OR_NUMBER.findall(answer))) & new) - known
        return len(invented), len(new & known), len(new & known) / len(new) if new else _MOSTLY

    if is_empty(revision, question):
        return False
    invented, count, share = weigh(revision)
    draft_invented, draft_count, draft_share = weigh(draft)
    if invented != draft_invented:
        return invented < draft_invented
    return share >= min(draft_share, _MOSTLY) or count >= max(draft_count, 1)


def bare_question(reply: str, task: str, earlier: list[Message]) -> str:
    """A model's rewriting of `task`, without labels, quotes, remarks and the user's old words."""
    own, label_words = _words(task), _words(_LABEL_WORDS)
    subject = own.union(*(_words(message.text) for message in earlier))
    asked = "\n".join(message.text for message in earlier if message.role == "user")

    def is_label(words: set[str]) -> bool:
        return bool(words & label_words) and not (words - label_words) & subject

    text = _LABEL.sub(lambda label: "\n" if is_label(_words(label[0])) else label[0], reply)
    lines = [_WRAPPED.sub(r"\1\2", line.strip()).strip() for line in text.splitlines()]
    lines = [line for line in dict.fromkeys(lines) if line == task or line not in asked]
    if any(line != task and line.endswith(("?", "？")) and _words(line) & own for line in lines):
        lines = [line for line in lines if line != task]  # its echo would share the most words

    def fitness(line: str) -> tuple[int, ...]:
        words = _words(line)
        return len(words & own), bool(words & subject), line.endswith(("?", "？")), line != task

    best = max(map(fitness, lines), default=())
    return " ".join(line for line in lines if fitness(line) == best)


def as_asked(rewritten: str, task: str, before: str) -> str:
    """A model's rewriting of a follow-up, if it kept the follow-up's words and took no other turn.

    A small model often answers the question or repeats the one before. Then both are searched for.
    """
    own, new = _words(task), _words(rewritten)
    is_faithful = 2 * len(own & new) >= len(own) and new & (own | _words(before))
    is_complete = new - own or len(own) > 2
    return rewritten if is_faithful and is_complete and len(rewritten) < 500 else f"{before} {task}"


def is_empty(answer: str, question: str) -> bool:
    """Whether it says nothing, or only asks the question back, as a small model may."""
    said = _CITATION.sub("", answer).strip()
    return not said or (said.endswith(("?", "？")) and _words(said) <= _words(question))


def _words(text: str) -> set[str]:
    """The words that carry meaning, cut short so that most forms of a word are equal."""
    found: set[str] = set()
    for unspaced, word in _WORD.findall(text.casefold()):
        if unspaced:
            found.update(unspaced[i : i + 2] for i in range(max(1, len(unspaced) - 1)))
        elif word not in STOP_WORDS:
            found.add(word.removesuffix("s")[:6] if word.isalpha() else word)
    return found
