"""The texts in a result's view: the answer with its sources, and the panel that each row opens.

A panel is a list of labelled fields, such as a prompt, a reply or a traceback. Nothing here gives
finished HTML. It gives *pieces*: markup, attachments, and `LongText`s. `fit_into` then shortens all
the long texts of a view together, so that the whole stays within its size.
"""

from __future__ import annotations

import functools
import html
import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from brain._values.attachment import Attachment
from brain._values.messages import Message, ToolCall
from brain._values.plain import count, to_text
from brain._values.secrets import masked
from brain._values.span import Result, Span, unknown_citations
from brain._views.markup import escape, line, size
from brain._views.outline import DEEPEST, Row

T = TypeVar("T")

_SHORTEST, _LONGEST = 120, 200_000  # the range of the limit on a long text, in characters
URGENT = 8  # the weight of an answer, an error or an open question; other texts have 1
_PLACES = ("slide", "sheet", "page", "row")  # keys of a source's metadata that locate it in a file
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


@attrs.frozen
class LongText:
    """A text that loses its middle if it is longer than `limit * weight` characters.

    If there is room for all of it and it has a `formatted` form, that is shown.
    """

    text: str
    weight: int = 1
    formatted: str = ""

    def markup(self, limit: int) -> str:
        # HTML drops the first newline in a `pre`. This one protects any that the text starts with.
        if self.fits(limit):
            return self.formatted or f"<pre>\n{escape(self.text)}</pre>"
        keep = self.kept_length(limit)
        head, tail = keep * 2 // 3, keep // 3
        note = f"{count(len(self.text) - head - tail, 'character')} left out"
        start, end = escape(self.text[:head]), escape(self.text[-tail:])
        return f'<pre>\n{start}<span class="bp-cut">… {note} …</span>{end}</pre>'

    def fits(self, limit: int) -> bool:
        """Whether it is shown whole. A small excess is, as the note of a cut takes room too."""
        return len(self.text) <= self.kept_length(limit) + _SHORTEST

    def kept_length(self, limit: int) -> int:
        return min(len(self.text), limit * self.weight, _LONGEST)


Piece = str | LongText | Attachment  # a `str` is markup that is already escaped
Field = tuple[str, list[Piece]]  # a label, and what is shown beside it


def fit_into(pieces: Sequence[str | LongText], room: int) -> tuple[str, int] | None:
    """Join the pieces in at most `room` bytes, with the limit on long texts as high as fits.

    Returns the markup and the number of texts that were cut, or None if no limit is low enough.
    """
    long_texts = [piece for piece in pieces if isinstance(piece, LongText)]
    room -= sum(size(piece) for piece in pieces if isinstance(piece, str))
    limit, rendered = _SHORTEST, [text.markup(_SHORTEST) for text in long_texts]
    if sum(map(size, rendered)) > room:
        return None
    trial, characters = _LONGEST, float(room)
    while trial > _SHORTEST:
        # Escaping is slow, so a limit is tried only if its count of characters might fit.
        if (kept := sum(text.kept_length(trial) for text in long_texts)) <= characters:
            longer = [text.markup(trial) for text in long_texts]
            if (used := sum(map(size, longer))) <= room:
                limit, rendered = trial, longer
                break
            characters = kept * room / used
        trial = trial * 3 // 4
    each = iter(rendered)
    markup = "".join(piece if isinstance(piece, str) else next(each) for piece in pieces)
    return markup, sum(not text.fits(limit) for text in long_texts)


def panel(fields: Iterable[Field]) -> list[Piece]:
    """The fields as a grid, with the labels on the left."""
    pieces: list[Piece] = []
    for key, content in fields:
        pieces += [f'<div class="bp-key">{line(key, 30)}</div><div>', *content, "</div>"]
    return ['<div class="bp-panel">', *pieces, "</div>"] if pieces else []


def fields_of(row: Row, most: int) -> Iterator[Field]:
    """The fields of a row's panel. Each list, such as the messages, shows at most `most` items."""
    span = row.span
    if span.kind == "model":
        yield from _model_fields(span, most)
    elif span.kind == "tool":
        yield _field("arguments", span.task)
        yield from _if_any("edited to", span._notes.arguments)
        yield from _if_any("result", span.answer)
        if span.reused:
            yield _note("reused", "Another try had made this call, so the tool did not run.")
        yield from attached("", span._returned, most)
    elif span.kind == "retrieval":
        yield _field("query", span.task)
        if isinstance(span._returned, list) and span._returned:
            yield from _source_fields(span._returned, most)
        elif span.ok:
            yield _field("sources", span.answer) if span.answer else _note("sources", "None found.")
    elif span.kind == "human":
        asked = row.question or span._question or {"question": span.task}
        yield from question_fields(asked, waiting=row.status == "waiting", most=most)
        yield from _if_any("decision", span.answer)
    elif span.kind == "wait":
        yield from _if_any("event", span.answer or ("timed out" if span.ok else None))
    elif span.kind == "steering":
        yield _field("message", span.task)
    else:
        yield _field("task", span.task)
        yield from _if_any("answer", span.answer)
        if span._result is not None:
            yield from result_fields(span._result, most)
    if row.status != "waiting":
        yield from _error_fields(row)
    if row.depth > DEEPEST:
        yield _note("depth", f"{row.depth:,} levels down. Spans this deep are listed flat.")


def readable(value: object) -> str:
    """A value as text. It never raises, even if the value's own `__str__` does."""
    try:
        return to_text(value)
    except Exception as error:
        return f"<{type(value).__name__}, which raised {type(error).__name__} when shown>"


def _field(key: str, value: object, weight: int = 1) -> Field:
    return key, [LongText(readable(value), weight)]


def _if_any(key: str, value: object, weight: int = 1) -> Iterator[Field]:
    """One field, or none if the value is None or its text is empty."""
    if value is not None and (text := readable(value)):
        yield _field(key, text, weight)


def _note(key: str, text: str) -> Field:
    return key, [f'<div class="bp-note">{line(text, 200)}</div>']


def attached(key: str, value: object, most: int) -> Iterator[Field]:
    """A field for `value` if it is an attachment, or for the attachments in it if it is a list."""
    parts = value if isinstance(value, list | tuple) else [value]
    if files := [part for part in parts if isinstance(part, Attachment)]:
        yield key, [*files[:most]]
        if len(files) > most:
            yield _note("", f"… {count(len(files) - most, 'attachment')} left out")


def first_and_last(
    items: Sequence[T], most: int, noun: str, fields: Callable[[T], Iterable[Field]]
) -> Iterator[Field]:
    """The fields of at most `most` items. If there are more, a note replaces the middle ones."""
    extra, half = len(items) - most, most // 2
    for item in items[:half] if extra > 0 else items:
        yield from fields(item)
    if extra > 0:
        yield _note("", f"… {count(extra, noun)} left out …")
        for item in items[half + extra :]:
            yield from fields(item)


def result_fields(result: Result, most: int) -> Iterator[Field]:
    yield from list(attached("value", result.value, most)) or _if_any("value", result.value)
    if result.stop_reason not in ("done", "error", "suspended"):
        yield _note("ended", str(result.stop_reason))
    # A pattern's list of steps would only repeat the rows below it.
    metadata = {k: v for k, v in result.metadata.items() if not str(k).endswith("_steps")}
    yield from _if_any("metadata", metadata or None)


def question_fields(question: dict[str, Any], *, waiting: bool, most: int) -> Iterator[Field]:
    weight = URGENT if waiting else 1
    yield from _if_any("question", question.get("question"), weight)
    yield from _if_any("draft", question.get("draft"), weight)
    yield from attached("attached", question.get("attachments"), most)
    if waiting:
        yield from _if_any("choices", ", ".join(map(str, question.get("choices") or ())))
        yield from _if_any("id", question.get("id"))


def _model_fields(span: Span, most: int) -> Iterator[Field]:
    def message(sent: Message) -> Iterator[Field]:
        role = "tool error" if sent.is_error else sent.role
        if sent.text or not sent.tool_calls:
            yield _field(role, sent.text)
        yield from attached("", sent.attachments, most)
        yield from calls(role, sent.tool_calls)

    def calls(key: str, made: Sequence[ToolCall]) -> Iterator[Field]:
        texts = [f"{call.name}({readable(call.arguments)})" for call in made]
        return first_and_last(texts, min(most, 50), "tool call", lambda text: [_field(key, text)])

    if span._sent is None:
        yield _note("", "Only the prompt's last message was kept.")
        yield _field("prompt", span.task)
    else:
        if span._sent.base is not None:
            yield _note("earlier", "All that the call before it sent, and then:")
        yield from first_and_last(span._sent.added, most, "message", message)
    yield from _if_any("reasoning", span.reasoning)
    yield from _if_any("reply", span.answer)
    if reply := span._reply:
        yield from calls("calls", reply.tool_calls)
        yield from _source_fields(reply.sources, most)
        if reply.confidence is not None:
            yield _note("confidence", f"{reply.confidence:.2f}")
        if reply.model not in ("", span.name):
            yield _note("answered by", reply.model)
    if (usage := span.usage).tokens:
        cached = f" ({usage.cached_tokens:,} cached)" * bool(usage.cached_tokens)
        thought = f" ({usage.reasoning_tokens:,} reasoning)" * bool(usage.reasoning_tokens)
        tokens = f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out{thought}"
        yield _note("tokens", tokens)


def place_of(source: dict[str, Any]) -> list[str]:
    """Where to find a passage: its file, its place in that, and its heading."""
    about = given if isinstance(given := source.get("metadata"), dict) else {}
    parts = [f"{key} {readable(about[key])}" for key in _PLACES if about.get(key) is not None]
    facts = [source.get("source") or source.get("id"), *parts, about.get("heading")]
    return [readable(fact) for fact in facts if fact]


def _source_fields(sources: Sequence[dict[str, Any]], most: int) -> Iterator[Field]:
    def source(numbered: tuple[int, dict[str, Any]]) -> Iterator[Field]:
        number, found = numbered
        score = found.get("score")
        facts = place_of(found) + ([] if score is None else [f"score {score:.3g}"])
        caption = " · ".join(line(fact, 200) for fact in facts)
        text = LongText(readable(found.get("text")))
        yield f"source {number}", [f'<div class="bp-caption">{caption}</div>', text]

    return first_and_last(list(enumerate(sources, 1)), most, "source", source)


def _error_fields(row: Row) -> Iterator[Field]:
    span = row.span
    error = (span._result or span).exception
    weight = URGENT if row.cause else 1
    yield from _if_any("stopped" if row.status == "stopped" else "error", span.error, weight)
    # A traceback is shown only where the error was raised, and not on each span that it passed.
    if error is not None and not any(error is child.span.exception for child in row.children):
        yield traceback_field(error, weight)


def traceback_field(error: BaseException, weight: int = URGENT) -> Field:
    """An error's traceback, without secrets and without this library's own frames."""
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_PACKAGE)]
        link = link.__cause__ or link.__context__
    return _field("traceback", masked("".join(report.format()).rstrip()), weight)


_MOST_MARKDOWN = 30_000  # characters; a longer answer is shown as it was written
_MOST_HTML = 400_000  # bytes, since a short Markdown table can expand to very many cells
_CITATION = re.compile(r"\[[0-9]{1,4}(?:\s*[,;]\s*[0-9]{1,4})*\]")
_JSON = re.compile(r'[{[][\s{[]*"')
_NUMBER = re.compile("[0-9]+")


def answer_with_sources(result: Result, most: int) -> Iterator[Piece]:
    """The answer, and under it at most `most` sources. Those that it cites start open."""
    if result.answer is None or not (text := readable(result.answer)):
        return
    sources = [s if isinstance(s, dict) else {"text": s} for s in _metadata_list(result, "sources")]
    yield from ('<div class="bp-answer">', _answer(result, text, sources[:most]), "</div>")
    if warning := unknown_citations(result):
        yield f'<div class="bp-warning bp-failed">{line(warning, 200)}</div>'
    if not sources:
        return
    written = set(_NUMBER.findall(" ".join(_CITATION.findall(text))))
    yield '<div class="bp-sources">'
    for number, source in enumerate(sources[:most], 1):
        is_cited = number in _metadata_list(result, "cited")
        mark = "cited" if str(number) in written else "closest to the answer"
        yield (
            f'<details{" open" * is_cited}><summary class="bp-row bp-retrieval">'
            f'<span class="bp-kind">[{number}]</span> '
            f'<span class="bp-place">{_place(source)}</span>'
            + f' <span class="bp-badge">{mark}</span>' * is_cited
            + "</summary>"
        )
        yield from (LongText(readable(source.get("text") or "")), "</details>")
    if len(sources) > most:
        yield f'<div class="bp-note">… {count(len(sources) - most, "source")} left out</div>'
    yield "</div>"


def _metadata_list(result: Result, key: str) -> list[Any]:
    """The list under a key of the metadata. A user's pattern may keep something else there."""
    return found if isinstance(found := result.metadata.get(key), list) else []


def _place(source: dict[str, Any]) -> str:
    return " · ".join(line(part, 200) for part in place_of(source))


def _answer(result: Result, text: str, sources: list[dict[str, Any]]) -> LongText:
    """The answer rendered as Markdown, unless it is data or too long."""
    is_data = not isinstance(result.value, str | None) or _JSON.match(text)
    if not is_data and len(text) <= _MOST_MARKDOWN:
        from brain._views import markdown  # it loads a parser

        prose = functools.partial(_with_marks, marks=_citation_marks(result, sources))
        formatted = f'<div class="bp-prose">{markdown.to_html(text, prose)}</div>'
        if size(formatted) <= _MOST_HTML:
            return LongText(text, URGENT, formatted)
    return LongText(text, URGENT)


def _citation_marks(result: Result, sources: list[dict[str, Any]]) -> dict[str, str]:
    """The HTML for each number that the answer may cite. Its tooltip shows the passage."""
    if "cited" not in result.metadata:  # the sources were not numbered for this answer
        return {}
    tips = {
        str(number): ("retrieval", f"{_place(each)}\n{line(readable(each.get('text')), 300)}")
        for number, each in enumerate(sources, 1)
    }
    for number in _metadata_list(result, "unknown_citations"):
        tips[str(number)] = "failed", "No such passage was sent."
    return {
        number: f'<span class="bp-cite bp-{hue}" title="{tip}">{number}</span>'
        for number, (hue, tip) in tips.items()
    }


def _with_marks(text: str, marks: dict[str, str]) -> str:
    """Escape a text, and replace each number in a citation such as `[1, 2]` with its mark."""

    def marked(citation: re.Match[str]) -> str:
        return _NUMBER.sub(lambda number: marks.get(number[0], number[0]), citation[0])

    return _CITATION.sub(marked, html.escape(text))
