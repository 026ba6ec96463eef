"""`diff`: two runs side by side, and the first step at which they differ."""

from __future__ import annotations

import difflib
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from brain._runtime.result import PatternResult
from brain._values.checks import instance
from brain._values.plain import clip, count, to_plain, to_text, visible
from brain._values.span import Span, arguments_text
from brain._views.markup import escape, view

_MOST_ROWS = 200
_NEARBY = 2  # equal steps that are shown on each side of a difference
_COLUMN = 46  # the width of each side in a terminal
_STYLE = """
.bp.bp .df-title { font-size: 17px; font-weight: 600; margin-bottom: 10px; overflow-wrap: anywhere }
.bp.bp .df-row { display: grid; grid-template-columns: 1fr 1fr; column-gap: 10px;
  border-top: 1px solid var(--bp-rule) }
.bp.bp .df-row > div { min-width: 0; padding: 4px 10px; overflow-wrap: anywhere }
.bp.bp .df-soft { color: var(--bp-soft); font-weight: 400 }
.bp.bp .df-name { font-weight: 600 }
.bp.bp .df-text { white-space: pre-wrap; unicode-bidi: isolate }
.bp.bp .df-a { background: color-mix(in srgb, var(--bp-amber) 16%, transparent) }
.bp.bp .df-b { background: color-mix(in srgb, var(--bp-blue) 16%, transparent) }
.bp.bp .df-gap { padding: 4px; text-align: center; color: var(--bp-soft);
  background: var(--bp-wash); border-top: 1px solid var(--bp-rule) }
"""


def diff(a: PatternResult, b: PatternResult) -> Diff:
    """Compare two results step by step. Timings, usage and ids are no difference.

    Steps differ by their kind, their name, what went in and what came out. For a model call, that
    is its system prompt, its last message, its reply and the tool calls in it.

    Print the result, or show it in a notebook, which lists at most 200 steps. Its `first` is the
    pair of spans where the runs part, or None if they are alike. Where only one run has that step,
    the other of the pair is None.

    >>> from brain.patterns import PatternChain
    >>> chain = PatternChain([str.strip, str.upper])
    >>> diff(chain.run("tea"), chain.run("tea")).first is None
    True
    >>> a, b = diff(chain.run("Tea"), PatternChain([str.strip, str.lower]).run("Tea")).first
    >>> a.answer, b.answer
    ('TEA', 'tea')
    """
    for result in (a, b):
        instance("diff() compares two results of run() or store.load()", result, PatternResult)
    return Diff(a, b)


class _Row(NamedTuple):
    """A step of each run. Where only one run has the step, the other side is None."""

    a: Span | None
    b: Span | None
    depth: int
    changed: tuple[str, ...]  # which of their `_compared_fields` differ


class Diff:
    """Two results side by side: print it, or show it in a notebook. `diff` makes it.

    Attributes:
        a: The first result.
        b: The second.
        first: The pair of spans where they part, or None if they are alike. Where one run has a
            step that the other lacks, the other's place in the pair is None.
    """

    def __init__(self, a: PatternResult, b: PatternResult) -> None:
        self.a, self.b = a, b
        self._heads = [f"{clip(r.run_id or '', 40)}: {r.stop_reason}; {r.usage}" for r in (a, b)]
        self._rows = list(_rows(a.trace, b.trace, 0))
        self._first_row = _first_difference(self._rows)
        self.first = self._first_row and (self._first_row.a, self._first_row.b)

    def __repr__(self) -> str:
        heads = _side_by_side(" ", *([head] for head in self._heads), depth=0)
        lines = [self._title(), "", *heads, ""]
        for row in self._shown():
            if isinstance(row, str):
                lines.append(f"  ... {row}")
                continue
            mark = ">" if row is self._first_row else "*" if row.changed else " "
            cells = [[name, *texts] for name, texts in _cells(row, 160)]
            lines += _side_by_side(mark, *cells, depth=row.depth)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        heads = (f'<div class="df-soft">{escape(head)}</div>' for head in self._heads)
        parts = [f'<div class="df-title">{escape(self._title())}</div>']
        parts.append(f'<div class="df-row">{"".join(heads)}</div>')
        return view("".join([*parts, *map(self._html, self._shown())]), _STYLE)

    def _html(self, row: _Row | str) -> str:
        if isinstance(row, str):
            return f'<div class="df-gap">{row}</div>'
        cells, depth = [], min(row.depth, 10)
        indent = f"min({10 + 14 * depth}px, {3 + 1.5 * depth}cqw)"
        for side, (name, texts) in zip("ab", _cells(row, 400), strict=True):
            tone = f"df-{side}" if row.changed and name else "df-soft"
            note = '<span class="df-soft"> · they part here</span>' * (row is self._first_row)
            cells.append(
                f'<div class="{tone}" style="padding-left: {indent}">'
                f'<div class="df-name">{escape(name)}{note * bool(name)}</div>'
                + "".join(f'<div class="df-text">{escape(text)}</div>' for text in texts)
                + "</div>"
            )
        return f'<div class="df-row">{"".join(cells)}</div>'

    def _title(self) -> str:
        if (row := self._first_row) is None:
            return "The runs are alike."
        if row.a and row.b:
            return f"The runs part at {visible(_name(row.a))}."
        only = "first" if row.a else "second"
        return f"The runs part at {visible(_name(row.a or row.b))}, which only the {only} has."

    def _shown(self) -> Iterator[_Row | str]:
        """The rows that differ and those near them, and a note for each stretch left out."""
        changed = [at for at, row in enumerate(self._rows) if row.changed]
        near = {0} | {at + by for at in changed for by in range(-_NEARBY, _NEARBY + 1)}
        kept = sorted(at for at in near if 0 <= at < len(self._rows))
        end = kept[_MOST_ROWS] if len(kept) > _MOST_ROWS else len(self._rows)
        for is_near, places in itertools.groupby(range(end), near.__contains__):
            rows = [self._rows[at] for at in places]
            yield from rows if is_near else [f"{count(len(rows), 'step')} alike"]
        if end < len(self._rows):
            yield f"{count(len(self._rows) - end, 'more step')}, not shown"


def _name(span: Span | None) -> str:
    return "" if span is None else f"{span.kind} {clip(span.name, 60)}".removeprefix("pattern ")


def _compared_fields(span: Span) -> dict[str, str]:
    """The parts of a step that count as a difference, by the labels that are shown."""
    calls = span._reply.tool_calls if span._reply and span.kind == "model" else ()
    said = [span.answer, *(f"calls {c.name}({arguments_text(c.arguments)})" for c in calls)]
    return {
        "name": _name(span) if len(span.name) < 60 else span.name,
        "system": _system_prompt(span),
        "in": span.task,
        "attached": to_text(to_plain(span._notes.attachments or "")),
        "edited to": to_text(span._notes.arguments or ""),
        "out": "\n".join(filter(None, said)),
        "error": "" if span.ok else span.error or "(unfinished)",
    }


def _system_prompt(span: Span) -> str:
    """A model call's system prompt, but not the note that a store puts for turns from memory."""
    texts = [message.text for message in span.messages[:1] if message.role == "system"]
    return "".join(text for text in texts if not text.endswith("from the agent's memory)"))


def _rows(a: Span | None, b: Span | None, depth: int) -> Iterator[_Row]:
    """A row for these two steps, then rows for all the steps below them."""
    left, right = (_compared_fields(span) if span else {} for span in (a, b))
    yield _Row(a, b, depth, tuple(k for k in left or right if left.get(k) != right.get(k)))
    for pair in _paired(a.children if a else [], b.children if b else []):
        yield from _rows(*pair, depth + 1)


def _paired(left: list[Span], right: list[Span]) -> Iterator[tuple[Span | None, Span | None]]:
    """Align equal steps, so that one extra step does not put all the rest out of line."""
    keys = [[(s.kind, s.name, s.task, s.answer) for s in side] for side in (left, right)]
    same = _common_prefix(*keys)
    yield from zip(left[:same], right[:same], strict=True)
    left, right = left[same:], right[same:]
    matcher = difflib.SequenceMatcher(None, keys[0][same:], keys[1][same:])
    for _, i, i_end, j, j_end in matcher.get_opcodes():
        yield from itertools.zip_longest(left[i:i_end], right[j:j_end])


def _common_prefix(one: Sequence[object], other: Sequence[object]) -> int:
    """How many items at the start of the two are the same."""
    unequal = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unequal, min(len(one), len(other)))


def _first_difference(rows: list[_Row]) -> _Row | None:
    """The row where the runs part.

    If a step differs only in its output or error, the cause may be a step below it, which is then
    the one to show.
    """
    found = None
    for row in rows:
        if found is not None and row.depth <= found.depth:
            break
        if row.changed:
            found = row
            if not {"out", "error"}.issuperset(row.changed):
                break
    return found


def _cells(row: _Row, limit: int) -> Iterator[tuple[str, list[str]]]:
    """For each side, the step's name and the fields that differ, or else how it ended."""
    left, right = (_compared_fields(span) if span else {} for span in (row.a, row.b))
    shown = [key for key in row.changed if key != "name"] or ["out", "error"]
    shown = shown if row.a and row.b else ["in", "out", "error"]
    for span, own, other in ((row.a, left, right), (row.b, right, left)):
        room = limit if row.changed else 80
        texts = [f"{k}: {_excerpt(own[k], other.get(k), room)}" for k in shown if own.get(k)]
        yield _name(span), texts


def _excerpt(text: str, other: str | None, limit: int) -> str:
    """Up to `limit` characters of `text`, around the place where it first differs from `other`."""
    alike = _common_prefix(text, other) if other and other != text else 0
    start = max(0, min(alike - limit // 4, len(text) - limit))
    return "…" * (start > 0) + text[start : start + limit] + "…" * (start + limit < len(text))


def _side_by_side(mark: str, left: list[str], right: list[str], *, depth: int) -> Iterator[str]:
    """The lines of one row for a terminal, wrapped into two columns."""

    def wrapped(texts: list[str]) -> Iterator[str]:
        for at, text in enumerate(texts):
            indent = " " * (2 * min(depth, 8) + 2 * (at > 0))
            text = visible(text).replace("\r", "\\r").replace("\n", "\\n").replace("\t", "\\t")
            yield from (indent + line for line in textwrap.wrap(text, _COLUMN - len(indent)))

    pairs = itertools.zip_longest(wrapped(left), wrapped(right), fillvalue="")
    for at, (one, other) in enumerate(pairs):
        yield f"{' ' if at else mark} {one:<{_COLUMN}} | {other}".rstrip()
