"""A result's answer as Markdown, and under it the passages that it cites."""

from __future__ import annotations

import functools
import html
import re
from collections.abc import Iterator
from typing import Any

import attrs

from brain._values.plain import count
from brain._values.span import Result, unknown_citations
from brain._views import markdown
from brain._views.markup import line, size
from brain._views.panels import URGENT, place_of, readable
from brain._views.passages import Passage, Piece

_MOST_MARKDOWN = 30_000  # characters; a longer answer is shown as it was written
_MOST_HTML = 400_000  # bytes, since a short table can stand for very many cells
_CITATION = re.compile(r"\[[0-9]{1,4}(?:\s*[,;]\s*[0-9]{1,4})*\]")
_JSON = re.compile(r'[{[][\s{[]*"')
_NUMBER = re.compile("[0-9]+")


@attrs.frozen
class _Formatted(Passage):
    """A text that is shown as `formatted` if there is room for all of it."""

    formatted: str = ""

    def markup(self, share: int) -> str:
        return self.formatted if self.fits(share) else super().markup(share)


def with_sources(result: Result, most: int) -> Iterator[Piece]:
    if result.answer is None or not (text := readable(result.answer)):
        return
    sources = [s if isinstance(s, dict) else {"text": s} for s in _listed(result, "sources")]
    yield from ('<div class="bp-answer">', _answer(result, text, sources[:most]), "</div>")
    if warning := unknown_citations(result):
        yield f'<div class="bp-warning bp-failed">{line(warning, 200)}</div>'
    if not sources:
        return
    written = set(_NUMBER.findall(" ".join(_CITATION.findall(text))))
    yield '<div class="bp-sources">'
    for number, source in enumerate(sources[:most], 1):
        is_cited = number in _listed(result, "cited")
        mark = "cited" if str(number) in written else "closest to the answer"
        yield (
            f'<details{" open" * is_cited}><summary class="bp-row bp-retrieval">'
            f'<span class="bp-kind">[{number}]</span> '
            f'<span class="bp-place">{_place(source)}</span>'
            + f' <span class="bp-badge">{mark}</span>' * is_cited
            + "</summary>"
        )
        yield from (Passage(readable(source.get("text") or "")), "</details>")
    if len(sources) > most:
        yield f'<div class="bp-note">… {count(len(sources) - most, "source")} left out</div>'
    yield "</div>"


def _listed(result: Result, key: str) -> list[Any]:
    """A user's own pattern may keep anything under these names."""
    return found if isinstance(found := result.metadata.get(key), list) else []


def _place(source: dict[str, Any]) -> str:
    return " · ".join(line(part, 200) for part in place_of(source))


def _answer(result: Result, text: str, sources: list[dict[str, Any]]) -> Passage:
    is_data = not isinstance(result.value, str | None) or _JSON.match(text)
    if not is_data and len(text) <= _MOST_MARKDOWN:
        prose = functools.partial(_with_marks, marks=_marks(result, sources))
        formatted = f'<div class="bp-prose">{markdown.to_html(text, prose)}</div>'
        if size(formatted) <= _MOST_HTML:
            return _Formatted(text, URGENT, formatted)
    return Passage(text, URGENT)


def _marks(result: Result, sources: list[dict[str, Any]]) -> dict[str, str]:
    """The HTML for each number that may be cited. A pointer on it shows its passage."""
    if "cited" not in result.metadata:  # the sources were not numbered for this answer
        return {}
    tips = {
        str(number): ("retrieval", f"{_place(each)}\n{line(readable(each.get('text')), 300)}")
        for number, each in enumerate(sources, 1)
    }
    for number in _listed(result, "unknown_citations"):
        tips[str(number)] = "failed", "No such passage was sent."
    return {
        number: f'<span class="bp-cite bp-{hue}" title="{tip}">{number}</span>'
        for number, (hue, tip) in tips.items()
    }


def _with_marks(text: str, marks: dict[str, str]) -> str:
    def marked(citation: re.Match[str]) -> str:
        return _NUMBER.sub(lambda number: marks.get(number[0], number[0]), citation[0])

    return _CITATION.sub(marked, html.escape(text))
