"""A result as HTML: its answer and totals, then its trace as a tree with a timeline.

A view needs no script and no other file, and stays under 2 MB however large the run was. Whatever
is left out to meet that limit is counted in a note.
"""

from __future__ import annotations

import base64
import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from brain._values.attachment import Attachment, thumbnail
from brain._values.checks import instance
from brain._values.plain import clip, count
from brain._values.span import Result, route_of
from brain._values.usage import NOTHING, Usage
from brain._views import panels
from brain._views.markup import line, page, view
from brain._views.outline import (
    DEEPEST,
    Row,
    by_urgency,
    outline,
    rows_to_show,
    status_of,
)
from brain._views.panels import LongText, Piece, fit_into

_ROOM = 1_700_000  # bytes, which leaves plenty of 2 MB for the stylesheet and the notes
_MOST_ROWS = 1_200
_MOST_ITEMS = 400  # of one list in a row, such as a call's messages
_MOST_OPEN = 10  # failures and questions whose details are open at first
_KINDS = ("model", "tool", "retrieval", "human", "wait", "steering")
_TROUBLE = {"failed": "failed", "waiting": "waiting for a person", "stopped": "stopped"}


def to_html(result: Result) -> str:
    """The result as an HTML fragment of under 2 MB.

    To fit, it first shortens long texts, then lists, and only then leaves out more rows.
    """
    rows = outline(result) if result.trace.name or result.trace._entries else []
    most_rows, most_items, thumbnails = _MOST_ROWS, _MOST_ITEMS, _Thumbnails()
    while True:
        shown = rows_to_show(rows, most_rows)
        pieces = [*_head(result, rows, most_items), *_Tree(rows, shown, most_items).pieces()]
        if (fit := fit_into(thumbnails.replace_attachments(pieces), _ROOM)) is not None:
            break
        if most_items > 8:
            most_items //= 7
        else:
            most_rows = len(shown) // 2
    body, cut = fit
    return view(f'<div class="bp-card">{body}{_foot(rows, shown, cut)}</div>', _STYLE)


def save_html(result: Result, path: str | os.PathLike[str]) -> Path:
    instance('save_html() takes a path such as "run.html"', path, str | os.PathLike)
    title = f"{result.trace.name or 'Result'}: {result.stop_reason}"
    content = page(title, to_html(result)).encode()
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file


def _head(result: Result, rows: list[Row], most: int) -> Iterator[Piece]:
    """The part above the tree: the outcome, totals, answer, and questions that have no row.

    It takes no answer from the trace, which may hold one that a `Guard` has withheld.
    """
    yield (
        '<div class="bp-head"><div class="bp-top">'
        f'<span class="bp-badge bp-{status_of(result)}">{line(str(result.stop_reason), 40)}</span> '
        f'<span class="bp-title">{line(result.trace.name, 80)}</span> '
        f'<span class="bp-totals">{" · ".join(_totals(result, timed=bool(rows)))}</span></div>'
    )
    if not result.ok and result.error is not None and (error := panels.readable(result.error)):
        yield from ('<div class="bp-answer">', LongText(error, panels.URGENT), "</div>")
    yield from panels.answer_with_sources(result, most)
    placed = {id(row.question) for row in rows}
    questions = [question for question in result.pending if id(question) not in placed]
    question_fields = functools.partial(panels.question_fields, waiting=True, most=most)
    fields = list(panels.attached("attached", result.trace._notes.attachments, most))
    fields += panels.first_and_last(questions, most, "question", question_fields)
    if not rows:
        fields += panels.result_fields(result, most)
        if result.exception is not None:
            fields.append(panels.traceback_field(result.exception))
    elif files := list(panels.attached("value", result.value, most)):
        fields += files
    elif result.value is not None and (value := panels.readable(result.value)) != result.answer:
        fields.append(("value", [LongText(value)]))
    yield from panels.panel(fields)
    yield "</div>"


def _totals(result: Result, *, timed: bool) -> Iterator[str]:
    usage = result.usage
    if timed:
        yield _duration(result.trace.seconds)
    amounts = usage.model_calls, usage.tool_calls, usage.tokens
    for amount, noun in zip(amounts, ("model call", "tool call", "token"), strict=True):
        if amount:
            yield count(amount, noun)
    if usage.usd is None or usage.usd or usage.model_calls:
        yield "price unknown" if usage.usd is None else _dollars(usage.usd)


def _foot(rows: list[Row], shown: set[Row], cut: int) -> str:
    """The note under the tree, which says what was left out."""
    notes = []
    if folded := [row for row in rows if row not in shown]:
        notes.append(f"{len(folded):,} of {len(rows):,} spans are left out{_outcomes(folded)}.")
    if cut:
        notes.append(f"The middle of {count(cut, 'long text')} is left out.")
    if notes:
        notes.append("The result's trace has everything.")
    if any(row.depth > DEEPEST for row in rows):
        notes.append(f"Spans more than {DEEPEST} levels down are listed flat.")
    return f'<div class="bp-foot bp-note">{" ".join(notes)}</div>' if notes else ""


def _outcomes(rows: list[Row]) -> str:
    """How hidden rows ended, such as " (2 failed)"."""
    found = Counter[str](row.status for row in rows)
    has_question = any(row.question for row in rows)
    wording = _TROUBLE if has_question else {**_TROUBLE, "waiting": "waiting"}
    trouble = [f"{found[status]:,} {words}" for status, words in wording.items() if found[status]]
    return f" ({', '.join(trouble) or 'all ok'})"


class _Tree:
    """The trace as nested `details` elements, which a reader can open and close without script."""

    def __init__(self, rows: list[Row], shown: set[Row], most_items: int) -> None:
        self._rows, self._shown, self._most_items = rows, shown, most_items
        self._causes = {row for row in by_urgency(rows)[:_MOST_OPEN] if row.cause}
        self._trunk = set(_trunk(rows[0])) if rows else set()
        self._start = min((row.span.start for row in rows), default=0.0)
        self._seconds = max((_end(row) for row in rows), default=0.0) - self._start

    def pieces(self) -> Iterator[Piece]:
        if self._rows:
            yield (
                '<div class="bp-tree"><div class="bp-row bp-columns">'
                '<span class="bp-gist">trace</span> <span class="bp-lane">timeline</span>'
                f"{_cells('time', 'tokens', 'cost')}</div>"
            )
            yield from self._row(self._rows[0])
            yield "</div>"

    def _row(self, row: Row) -> Iterator[Piece]:
        shows_details = row in self._causes
        # A row whose output a `Guard` has withheld starts closed.
        opened = (shows_details or row in self._trunk) and not row.span._notes.withheld
        css_class = ' class="bp-parent"' if row.children else ""
        yield f"<details{css_class}{' open' * (opened or row.trouble_below)}>{self._summary(row)}"
        panel = panels.panel(panels.fields_of(row, self._most_items))
        if not row.children:
            yield from panel
        else:
            yield f'<details class="bp-own"{" open" * shows_details}><summary>details</summary>'
            yield from panel
            yield '</details><div class="bp-below">'
            for is_shown, siblings in itertools.groupby(row.children, self._shown.__contains__):
                if is_shown:
                    yield from itertools.chain.from_iterable(map(self._row, siblings))
                else:
                    yield self._fold(list(siblings))
            yield "</div>"
        yield "</details>"

    def _summary(self, row: Row) -> str:
        span = row.span
        kind = span.kind if span.kind in _KINDS else "pattern"
        label = f'<span class="bp-kind bp-{kind}">{kind}</span> ' * (kind != "pattern")
        badge = f'<span class="bp-badge">{row.status}</span> ' * (row.status != "ok")
        return (
            f'<summary class="bp-row bp-{kind if row.status == "ok" else row.status}">{label}'
            f'<span class="bp-name">{line(span.name, 60)}</span> {_route(row)}{badge}'
            f'<span class="bp-gist">{line(_preview(row), 100)}</span>'
            f"{self._figures(span.start, _end(row), span.usage)}</summary>"
        )

    def _fold(self, siblings: list[Row]) -> str:
        """One line that sums up neighbouring rows which are not shown."""
        rows = [row for sibling in siblings for row in sibling.walk()]
        names = Counter(row.span.name for row in siblings)
        listed = [f"{clip(name, 30)} × {number:,}" for name, number in names.most_common(3)]
        listed += ["…"] * (len(names) > 3)
        # Below `DEEPEST`, a span's descendants are listed as its siblings. Count their usage once.
        top = min(row.depth for row in siblings)
        usage = sum((row.span.usage for row in siblings if row.depth == top), NOTHING)
        start, end = min(row.span.start for row in siblings), max(map(_end, siblings))
        return (
            '<div class="bp-row bp-fold bp-pattern"><span class="bp-gist">'
            f"{count(len(rows), 'span')} left out{_outcomes(rows)}: {line(', '.join(listed))}"
            f"</span>{self._figures(start, end, usage)}</div>"
        )

    def _figures(self, start: float, end: float, usage: Usage) -> str:
        """The right-hand columns of a row: its bar on the timeline, time, tokens and cost."""
        scale = 100 / self._seconds if self._seconds > 0 else 0
        place = f"left:{(start - self._start) * scale:.1f}%;width:{(end - start) * scale:.1f}%"
        cost = "–" if usage.usd is None else _dollars(usage.usd) if usage.usd else ""
        cells = _cells(_duration(end - start), _tokens(usage.tokens), cost)
        return f'<span class="bp-lane"><span class="bp-bar" style="{place}"></span></span>{cells}'


def _trunk(row: Row) -> Iterator[Row]:
    """The rows from the root down to where the run first branches. They start open."""
    yield row
    while len(row.children) == 1 and row.children[0].children:
        yield (row := row.children[0])


def _end(row: Row) -> float:
    return row.span.start + row.span.seconds


def _route(row: Row) -> str:
    """For a router's row, a label with the route that it took."""
    own, *below = (each.span._result for each in (row, *row.children))
    route = None if own is None else route_of(own, filter(None, below))
    return "" if route is None else f'<span class="bp-route">route: {line(route)}</span> '


def _preview(row: Row) -> str:
    """The few words beside a row's name. A row that failed because its child did has none."""
    span = row.span
    if row.status != "ok":
        return str(span.task if row.question else span.error or "") if row.cause else ""
    if span.kind == "tool":
        return f"{clip(span.task, 50)} → {clip(span.answer)}"
    if span.kind == "retrieval":
        return span.task
    if span._reply and span._reply.tool_calls:
        return "calls " + ", ".join(clip(call.name) for call in span._reply.tool_calls[:20])
    return panels.readable(span.answer)


def _cells(*texts: str) -> str:
    return "".join(f' <span class="bp-n">{text}</span>' for text in texts)


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return "&lt;1 ms" if seconds < 0.001 else f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:.1f} h"


def _tokens(number: int) -> str:
    return "" if not number else f"{number:,}" if number < 1e6 else f"{number / 1e6:,.1f}M"


def _dollars(usd: float) -> str:
    if 0 < usd < 0.00005:
        return "&lt;$0.0001"
    return f"${usd:.4f}" if usd < 1 else f"${usd:,.2f}"


_THUMBNAIL_BYTES = 500_000  # for all the thumbnails of a view
_MOST_THUMBNAILS = 60  # images to decode, which takes time
_THUMBNAIL_PIXELS = (288, 192)  # twice the size that is shown, for sharp screens


class _Thumbnails:
    """Draws attachments: a thumbnail for an image, and a label for any file.

    Each thumbnail is a CSS rule, so that it is embedded once however often it is shown.
    """

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}  # by CSS class; empty if unreadable or too large

    def replace_attachments(self, pieces: Iterable[Piece]) -> list[str | LongText]:
        """The pieces with markup in place of each attachment."""
        done = [self._markup(each) if isinstance(each, Attachment) else each for each in pieces]
        rules = "".join(self._rules.values())
        return [f"<style>{rules}</style>", *done] if rules else done

    def _markup(self, file: Attachment) -> str:
        key = f"bp-{file._digest[:16]}"
        if file.data and file.media_type.startswith("image/") and key not in self._rules:
            self._add(key, file.data)
        picture = f'<span class="bp-picture {key}"></span>' if self._rules.get(key) else ""
        kind = file.media_type.rpartition("/")[2].upper().replace("MPEG", "MP3")
        size = "by URL" if file.data is None else f"{max(1, round(len(file.data) / 1000)):,} kB"
        return (
            f'<span class="bp-file">{picture}<span class="bp-caption">{line(file.name or "", 60)}'
            f'</span> <span class="bp-note">{line(kind, 20)}, {size}</span></span>'
        )

    def _add(self, key: str, data: bytes) -> None:
        if len(self._rules) < _MOST_THUMBNAILS:
            text = base64.b64encode(thumbnail(data, _THUMBNAIL_PIXELS, "webp") or b"").decode()
            rule = f".bp.bp.bp .{key} {{ background-image: url(data:image/webp;base64,{text}) }}"
            fits = len(rule) + sum(map(len, self._rules.values())) <= _THUMBNAIL_BYTES
            self._rules[key] = rule if text and fits else ""


# `&` stands for the view, so that no rule reaches the page around it.
_STYLE = """
& .bp-card { border: 1px solid var(--bp-rule); border-radius: 8px }
& .bp-pattern { --bp-hue: var(--bp-grey) }
& .bp-model { --bp-hue: var(--bp-blue) }
& .bp-tool { --bp-hue: var(--bp-teal) }
& .bp-retrieval { --bp-hue: var(--bp-violet) }
& .bp-human, & .bp-wait, & .bp-steering { --bp-hue: var(--bp-green) }
& .bp-ok { --bp-hue: var(--bp-green) }
& .bp-failed { --bp-hue: var(--bp-red) }
& .bp-waiting, & .bp-stopped { --bp-hue: var(--bp-amber) }

& .bp-head { padding: 12px 16px 14px }
& .bp-top { display: flex; flex-wrap: wrap; align-items: baseline; gap: 2px 10px }
& .bp-title { font-weight: 600; unicode-bidi: isolate; overflow-wrap: anywhere }
& .bp-totals { margin-left: auto; color: var(--bp-soft); font-size: 12px }
& .bp-badge {
  padding: 0 8px; border-radius: 10px; font-size: 11.5px; line-height: 19px; font-weight: 600;
  color: color-mix(in srgb, var(--bp-hue) 58%, currentColor); white-space: nowrap;
  background: color-mix(in srgb, var(--bp-hue) 15%, transparent); unicode-bidi: isolate;
}
& pre {
  all: revert; margin: 0; font: 12px/1.55 var(--bp-mono); white-space: pre-wrap;
  overflow-wrap: anywhere; max-height: 22em; overflow: auto; unicode-bidi: plaintext;
}
& .bp-answer pre { font: inherit; font-size: 14.5px; margin-top: 10px; max-height: 30em }
& .bp-prose {
  font-size: 14.5px; margin-top: 10px; max-height: 30em; overflow: auto; overflow-wrap: anywhere;
}
& .bp-prose :where(:not(span)) { all: revert; unicode-bidi: plaintext }
& .bp-prose :is(p, ul, ol, pre, table, blockquote, hr) { margin: 0 0 8px }
& .bp-prose :is(h1, h2, h3, h4, h5, h6) { margin: 12px 0 4px; font-size: 1em; font-weight: 600 }
& .bp-prose :is(h1, h2) { font-size: 1.12em }
& .bp-prose > :first-child { margin-top: 0 }
& .bp-prose > :last-child, & .bp-prose li > :is(ul, ol) { margin-bottom: 0 }
& .bp-prose a { color: color-mix(in srgb, var(--bp-blue) 65%, currentColor) }
& .bp-prose code { font: 12.5px/1.55 var(--bp-mono) }
& .bp-prose pre { padding: 8px 12px; white-space: pre-wrap }
& .bp-prose :is(pre, :not(pre) > code) { border-radius: 5px; background: var(--bp-wash) }
& .bp-prose blockquote { padding-left: 12px; border-left: 3px solid var(--bp-rule) }
& .bp-prose table { border-collapse: collapse; font: inherit; color: inherit }
& .bp-prose :is(th, td) { padding: 3px 10px; border: 1px solid var(--bp-rule) }
& .bp-cite, & .bp-warning { color: color-mix(in srgb, var(--bp-hue) 58%, currentColor) }
& .bp-cite { font-weight: 600; cursor: help; text-decoration: underline dotted }
& .bp-cite.bp-failed { text-decoration: underline wavy }
& .bp-warning { margin-top: 8px; font-weight: 500 }
& .bp-sources { margin: 8px 0 0 -6px }
& .bp-sources .bp-row { padding-right: 6px }
& .bp-sources pre {
  font: inherit; max-height: 12em; margin: 0 0 6px 21px; padding: 6px 12px; border-radius: 6px;
  background: var(--bp-wash);
}
& .bp-place, & .bp-route { overflow: hidden; text-overflow: ellipsis; unicode-bidi: isolate }
& .bp-note, & .bp-cut { color: var(--bp-soft); font-size: 12px }
& .bp-cut { display: block; margin: 4px 0; font-style: italic }
& .bp-foot { padding: 7px 16px; border-top: 1px solid var(--bp-rule) }

& .bp-tree {
  padding: 2px 8px 8px; border-top: 1px solid var(--bp-rule);
  max-height: var(--bp-height, 720px); overflow-y: auto;
}
& details { position: relative }
& .bp-row {
  display: flex; align-items: center; gap: 7px; height: 25px; padding: 0 54px 0 6px;
  border-radius: 5px; white-space: nowrap; list-style: none; font-size: 12.5px;
  line-height: 21px;
}
& summary { cursor: pointer }
& summary::-webkit-details-marker { display: none }
& summary:hover { background: var(--bp-wash) }
& summary:focus-visible { outline: 2px solid var(--bp-blue); outline-offset: -2px }
& summary.bp-row::before {
  content: ""; flex: none; width: 4px; height: 4px; margin: 0 2px 0 1px; opacity: .55;
  border: solid; border-width: 0 1.5px 1.5px 0; transform: rotate(-45deg);
}
& [open] > summary.bp-row::before { transform: rotate(45deg) }
& .bp-columns { color: var(--bp-soft); font-size: 11px; height: 28px }
& .bp-columns > span { font-size: inherit; color: inherit }
& .bp-below { margin-left: 10px; padding-left: 4px; border-left: 1px solid var(--bp-rule) }
& .bp-kind { color: color-mix(in srgb, var(--bp-hue) 58%, currentColor) }
& .bp-name, & .bp-gist { overflow: hidden; text-overflow: ellipsis; unicode-bidi: isolate }
& .bp-name { font-weight: 500; min-width: 1em }
& .bp-gist { flex: 1 1 0; width: 0; color: var(--bp-soft); margin-right: 8px }
& .bp-parent[open] > summary > .bp-gist { visibility: hidden }
& .bp-lane { flex: none; width: clamp(70px, 18cqw, 190px); position: relative }
& .bp-bar {
  position: absolute; top: -3px; height: 6px; min-width: 2px; border-radius: 2px;
  background: var(--bp-hue); opacity: .85;
}
& .bp-pattern > .bp-lane > .bp-bar { opacity: .45 }
& .bp-n {
  flex: none; width: 58px; text-align: right; color: var(--bp-soft);
  font-variant-numeric: tabular-nums;
}
& .bp-fold { padding-left: 21px; font-style: italic }
& .bp-fold > .bp-n { font-style: normal }
& .bp-own { position: static }
& .bp-own > summary {
  position: absolute; top: 4px; right: 3px; padding: 0 5px; border-radius: 4px; list-style: none;
  font-size: 10.5px; line-height: 17px; color: var(--bp-soft);
}
& .bp-own > summary:hover, & .bp-own[open] > summary { background: var(--bp-rule) }

& .bp-panel {
  display: grid; grid-template-columns: 72px minmax(0, 1fr); gap: 6px 12px; padding: 9px 12px;
  margin: 2px 4px 6px 21px; border-radius: 6px; background: var(--bp-wash);
}
& .bp-head .bp-panel { margin: 10px 0 0 }
& .bp-key { color: var(--bp-soft); font-size: 11.5px; line-height: 18.6px; overflow-wrap: anywhere }
& .bp-caption { font-size: 12px; font-weight: 500; unicode-bidi: isolate; overflow-wrap: anywhere }
& .bp-file {
  display: inline-block; vertical-align: top; max-width: 100%; margin: 3px 6px 3px 0;
  padding: 3px 8px; border: 1px solid var(--bp-rule); border-radius: 6px;
}
& .bp-picture {
  display: block; width: 144px; height: 96px; margin: 5px auto 3px; print-color-adjust: exact;
  background-size: contain; background-position: center; background-repeat: no-repeat;
  background-color: color-mix(in srgb, var(--bp-grey) 30%, transparent); border-radius: 3px;
}

@container bp (width < 560px) {
  & .bp-head { padding: 10px 12px 12px }
  & .bp-totals { margin-left: 0 }
  & .bp-prose table { display: block; overflow-x: auto; overflow-wrap: normal }
  & .bp-tree { padding: 2px 4px 8px }
  & .bp-tree .bp-row { flex-wrap: wrap; row-gap: 0; height: auto; padding: 2px 6px }
  & .bp-tree .bp-row::after { content: ""; width: 100% }
  & .bp-tree .bp-parent > .bp-row { padding-right: 54px }
  & .bp-parent > .bp-row > .bp-n:last-child { margin-right: -48px }
  & .bp-name, & .bp-route { max-width: 55% }
  & .bp-lane { order: 1; width: calc(70cqw - 170px); margin-left: auto }
  & .bp-n { order: 1; width: 52px; font-size: 11.5px; line-height: 17px }
  & .bp-fold > .bp-gist { white-space: normal }
  & .bp-below { margin-left: 4px; padding-left: 1px }
  & .bp-panel { grid-template-columns: minmax(0, 1fr); gap: 0; margin-left: 6px }
  & .bp-key:not(:first-child) { margin-top: 6px }
}
""".replace("&", ".bp.bp.bp")  # two classes would lose to JupyterLab's rules for `pre`
