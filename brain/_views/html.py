"""A result as HTML: its answer and totals, then its run as a tree with a timeline."""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from brain._values.checks import describe
from brain._values.messages import Reply
from brain._values.plain import clip, count
from brain._values.span import Result, route_of
from brain._values.usage import NOTHING, Usage
from brain._views import answer, panels
from brain._views.html_style import STYLE
from brain._views.markup import line, page, view
from brain._views.outline import (
    DEEPEST,
    Row,
    by_urgency,
    chosen,
    first_attachments,
    outline,
    status_of,
)
from brain._views.passages import Passage, Piece, fitted
from brain._views.thumbnails import Thumbnails
from brain.errors import WrongTypeError

ROOM = 1_700_000  # bytes, which leaves plenty of 2 MB for the stylesheet and the notes
MOST_ROWS = 1_200
MOST_ITEMS = 400  # of one list in a row, such as a call's messages
MOST_OPEN = 10  # failures and questions whose details are open at first
_KINDS = ("model", "tool", "retrieval", "human")
_TROUBLE = {"failed": "failed", "waiting": "waiting for a person", "stopped": "stopped"}


def to_html(result: Result) -> str:
    """A fragment of under 2 MB. Texts are cut first, then lists, and only then more rows."""
    rows = outline(result) if result.trace.name or result.trace.entries else []
    most_rows, most_items, thumbnails = MOST_ROWS, MOST_ITEMS, Thumbnails()
    while True:
        shown = chosen(rows, most_rows)
        pieces = [*_head(result, rows, most_items), *_Tree(rows, shown, most_items).pieces()]
        if (fit := fitted(thumbnails.drawn(pieces), ROOM)) is not None:
            break
        if most_items > 8:
            most_items //= 7
        else:
            most_rows = len(shown) // 2
    body, cut = fit
    return view(f'<div class="bp-card">{body}{_foot(rows, shown, cut)}</div>', STYLE)


def save_html(result: Result, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WrongTypeError(f'save_html() takes a path such as "run.html", got {describe(path)}.')
    title = f"{result.trace.name or 'Result'}: {result.stop_reason}"
    content = page(title, to_html(result)).encode()
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file


def _head(result: Result, rows: list[Row], most: int) -> Iterator[Piece]:
    """It shows nothing that a Guard has withheld, though the trace may hold that."""
    yield (
        '<div class="bp-head"><div class="bp-top">'
        f'<span class="bp-badge bp-{status_of(result)}">{line(str(result.stop_reason), 40)}</span> '
        f'<span class="bp-title">{line(result.trace.name, 80)}</span> '
        f'<span class="bp-totals">{" · ".join(_totals(result, timed=bool(rows)))}</span></div>'
    )
    if not result.ok and result.error is not None and (error := panels.readable(result.error)):
        yield from ('<div class="bp-answer">', Passage(error, panels.URGENT), "</div>")
    yield from answer.with_sources(result, most)
    placed = {id(row.question) for row in rows}
    questions = [question for question in result.pending if id(question) not in placed]
    question_fields = functools.partial(panels.question_fields, waiting=True, most=most)
    fields = list(panels.attached("attached", first_attachments(result.trace), most))
    fields += panels.first_and_last(questions, most, "question", question_fields)
    if not rows:
        fields += panels.result_fields(result, most)
        if result.exception is not None:
            fields.append(panels.traceback_field(result.exception))
    elif files := list(panels.attached("value", result.value, most)):
        fields += files
    elif result.value is not None and (value := panels.readable(result.value)) != result.answer:
        fields.append(("value", [Passage(value)]))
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
    found = Counter[str](row.status for row in rows)
    trouble = [f"{found[status]:,} {words}" for status, words in _TROUBLE.items() if found[status]]
    return f" ({', '.join(trouble) or 'all ok'})"


class _Tree:
    def __init__(self, rows: list[Row], shown: set[Row], most_items: int) -> None:
        self._rows, self._shown, self._most_items = rows, shown, most_items
        self._causes = {row for row in by_urgency(rows)[:MOST_OPEN] if row.cause}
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
        explained = row in self._causes
        # What a Guard has withheld takes a click to see.
        opened = (explained or row in self._trunk) and not row.span._withheld
        attributes = ' class="bp-parent"' * bool(row.children) + " open" * (
            opened or row.trouble_below
        )
        yield f"<details{attributes}>{self._summary(row)}"
        panel = panels.panel(panels.fields_of(row, self._most_items))
        if not row.children:
            yield from panel
        else:
            yield f'<details class="bp-own"{" open" * explained}><summary>details</summary>'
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
        rows = [row for sibling in siblings for row in sibling.walk()]
        names = Counter(row.span.name for row in siblings)
        listed = [f"{clip(name, 30)} × {number:,}" for name, number in names.most_common(3)]
        listed += ["…"] * (len(names) > 3)
        # A row that is listed flat has siblings that its own usage already counts.
        top = min(row.depth for row in siblings)
        usage = sum((row.span.usage for row in siblings if row.depth == top), NOTHING)
        start, end = min(row.span.start for row in siblings), max(map(_end, siblings))
        return (
            '<div class="bp-row bp-fold bp-pattern"><span class="bp-gist">'
            f"{count(len(rows), 'span')} left out{_outcomes(rows)}: {line(', '.join(listed))}"
            f"</span>{self._figures(start, end, usage)}</div>"
        )

    def _figures(self, start: float, end: float, usage: Usage) -> str:
        scale = 100 / self._seconds if self._seconds > 0 else 0
        place = f"left:{(start - self._start) * scale:.1f}%;width:{(end - start) * scale:.1f}%"
        cost = "–" if usage.usd is None else _dollars(usage.usd) if usage.usd else ""
        cells = _cells(_duration(end - start), _tokens(usage.tokens), cost)
        return f'<span class="bp-lane"><span class="bp-bar" style="{place}"></span></span>{cells}'


def _trunk(row: Row) -> Iterator[Row]:
    """The root, and each only child of it down to where the run first branches."""
    yield row
    while len(row.children) == 1 and row.children[0].children:
        yield (row := row.children[0])


def _end(row: Row) -> float:
    return row.span.start + row.span.seconds


def _route(row: Row) -> str:
    own, *below = (
        each.span.value if each.span.kind == "pattern" else None for each in (row, *row.children)
    )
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
    if isinstance(span.value, Reply) and span.value.tool_calls:
        return "calls " + ", ".join(clip(call.name) for call in span.value.tool_calls[:20])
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
