"""Puts a page's spans in reading order, as rows of cells. A paragraph is a row of one cell.

A PDF says only where text is drawn. The order of drawing is right for columns of prose, but tears
tables and forms whose columns or values were drawn apart. Position alone would run columns of prose
together. So the page is read in the order of drawing, and a later run of text joins an earlier one
only if the two line up as a table does.
"""

from __future__ import annotations

import math
import re
from bisect import bisect, insort
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from operator import attrgetter, itemgetter

from brain.retrieval._readers.pdf.spans import Span

Row = list[Span]

# A number, an amount, a date, what stands in for one, or a box to tick.
is_figure = re.compile(
    r"(?:[A-Z]{3} ?)?\W*+\d[\d\W⁰-₉¹²³]*+(?:\w{1,3}\W*)?|[-–—]+|[nN]/?[aA]|\[[x ]\]"
).fullmatch
_TALLEST_CELL = 20  # lines. Taller prose is a column of the page
_LOOK_BACK = 8  # how many earlier flows a run is compared with
_SAME_LINE = 0.35  # how far apart two baselines of one row may be, as a share of its height
_LEFT, _RIGHT, _TOP = attrgetter("left"), attrgetter("right"), attrgetter("top")


class _Stack:
    """Spans that were drawn one below the other: a paragraph, a wrapped cell, or a column."""

    def __init__(self, lines: list[Span], margin: float = -math.inf) -> None:
        self.lines = lines
        self.margin = margin  # the right of the cell before it, if it is a later cell of a row
        self.is_late = False  # whether it was drawn after the rows that it belongs to
        self.left, self.right = min(map(_LEFT, lines)), max(map(_RIGHT, lines))
        self.top, self.bottom = _top(lines[0]), lines[-1].y

    @cached_property
    def is_prose(self) -> bool:
        """Whether it is text that wraps at a margin, and not a list of entries."""
        full = 0.7 * (width := self.right - self.left)
        wrapped = sum(line.right - line.left > full for line in self.lines[:-1])
        continued = sum(_goes_on(line.text) for line in self.lines[1:])
        least = max(len(self.lines) - 1, 2) / 3
        return width > 7 * self.lines[0].size and min(wrapped, continued) >= least


def _goes_on(text: str) -> bool:
    """Whether the text may continue a sentence."""
    first = text.lstrip("(")[:1]
    return first.isalpha() and not first.isupper()


def _is_short(span: Span) -> bool:
    return span.text.count(" ") < 3 and span.right - span.left < 10 * span.size


class _Flow:
    """Stacks that are read from the top down: a page, or a column of one."""

    def __init__(self) -> None:
        self.stacks: list[_Stack] = []
        self.lines: list[tuple[float, Span, _Stack]] = []  # by their baselines

    def add(self, run: list[_Stack]) -> None:
        for stack in run:
            stack.is_late = bool(self.stacks)
            for line in stack.lines:
                insort(self.lines, (line.y, line, stack), key=itemgetter(0))
        self.stacks += run

    def fit(self, run: list[_Stack]) -> bool | None:
        """Whether the run makes a table with the lines beside it. None if there are none."""
        verdicts = [fits for stack in run for fits in self._fits(stack)]
        return sum(verdicts) >= 0.7 * len(verdicts) if verdicts else None

    def _fits(self, stack: _Stack) -> Iterator[bool]:
        """For each of its lines that has one beside it, whether the two are cells of one row."""
        beside = self._between(stack.top, stack.bottom + 0.6 * stack.lines[-1].size)
        is_one_row = beside and beside[-1][0] - beside[0][0] < 1
        if is_one_row and len(stack.lines) > 1 and not any(each[2].is_prose for each in beside):
            yield from [True] * len(stack.lines)  # a spreadsheet draws its wrapped cells last
            return
        for line in stack.lines:
            if near := self._between(_top(line), line.y + 0.6 * line.size):
                y, other, its_stack = min(near, key=lambda each: abs(each[0] - line.y))
                if stack.is_prose or its_stack.is_prose:
                    yield abs(y - line.y) < 1 and bool(is_figure(line.text))
                else:
                    is_level = abs(y - line.y) < _SAME_LINE * line.size
                    yield is_level and (_is_short(line) or _is_short(other))

    def _between(self, top: float, bottom: float) -> list[tuple[float, Span, _Stack]]:
        start, end = (bisect(self.lines, y, key=itemgetter(0)) for y in (top, bottom))
        return self.lines[start : min(end, start + 100)]


def rows_of(spans: list[Span]) -> Iterator[Row]:
    """The rows of a page, from its spans in the order that they were drawn."""
    flows: list[_Flow] = []
    for run in _runs(_stacks(spans)):
        recent = flows[-_LOOK_BACK:]
        fits = [flow.fit(run) for flow in recent]
        if fits.count(None) == len(fits):  # beside nothing, as a title that was drawn last
            fits = [flow.lines[-1][0] > run[0].top for flow in recent]
        if True not in fits:
            flows.append(_Flow())
        (recent[fits.index(True)] if True in fits else flows[-1]).add(run)
    for flow in flows:
        for band in _overlapping(flow.stacks, "top", "bottom"):
            yield from _rows(band)


def _stacks(spans: list[Span]) -> list[_Stack]:
    stacks: list[_Stack] = []
    lines, margin = spans[:1], -math.inf
    for last, span in pairwise(spans):
        is_below = 0.5 * last.size < span.y - last.y < 2.1 * last.size
        is_next_line = is_below and margin < span.left < last.right and last.left < span.right
        is_entry = span.start < 0 or last.text[-1] == span.text[-1] == ":"  # as in a form
        if is_next_line and not (is_entry or (is_figure(span.text) and is_figure(last.text))):
            # The lines of a cell are evenly spaced, and closer than the rows of its table.
            wider = span.y - 2 * last.y + lines[-2].y if len(lines) > 1 else 0
            if wider < -1:
                stacks.append(_Stack(lines[:-1], margin))
                lines = [last]
            if wider < 1:
                lines.append(span)
                continue
        is_next_cell = last.right < span.left and _top(span) < last.y
        if is_next_cell and margin == -math.inf and (at := _first_cell(lines, span, stacks[-1:])):
            stacks.append(_Stack(lines[:at]))
            del lines[:at]
        stacks.append(_Stack(lines, margin))
        lines, margin = [span], last.right if is_next_cell else -math.inf
    return [*stacks, _Stack(lines, margin)] if lines else []


def _first_cell(lines: list[Span], second: Span, before: list[_Stack]) -> int:
    """Where a row's first cell starts, among lines that may also hold the text above the row."""
    at = next((at for at, line in enumerate(lines) if line.y > _top(second)), len(lines) - 1)
    while at and (upper := lines[at - 1]).right < second.left:
        lower, step = lines[at], lines[at].y - upper.y
        is_centred = lower.y - second.y > _SAME_LINE * lower.size
        is_even = at + 1 < len(lines) and abs(lines[at + 1].y - lower.y - step) < 0.2
        is_full = upper.right > (upper.left + second.left) / 2 and _goes_on(lower.text)
        rows = (lines[0].y - row.bottom for row in before if row.margin > -math.inf)
        is_close = any(0.3 < each - step < 0.8 * upper.size for each in rows)
        if not (is_centred or is_even or is_full or (is_close and upper.left == lower.left)):
            break
        at -= 1
    return at


def _top(span: Span) -> float:
    return span.y - 0.6 * span.size


def _runs(stacks: list[_Stack]) -> Iterator[list[_Stack]]:
    """Cut where the drawing goes back up the page, other than to the next cell of a row."""
    run: list[_Stack] = []
    above = top = bottom = -math.inf  # the end of the row above, and the extent of this one
    for stack in stacks:
        if stack.top > bottom:
            above, top = bottom, stack.top
        elif (
            stack.bottom < top
            or _is_page_column(run[-1])
            or (stack.top < above and (run[-1].margin == -math.inf or _is_page_column(stack)))
        ):
            yield run
            run, above, top, bottom = [], -math.inf, stack.top, stack.bottom
        bottom = max(bottom, stack.bottom)
        run.append(stack)
    if run:
        yield run


def _is_page_column(stack: _Stack) -> bool:
    return len(stack.lines) > _TALLEST_CELL and stack.is_prose


def _overlapping(stacks: Iterable[_Stack], start: str, end: str) -> list[list[_Stack]]:
    """Groups of stacks that overlap between these two edges, in order."""
    groups: list[list[_Stack]] = []
    reach = -math.inf
    for stack in sorted(stacks, key=attrgetter(start)):
        if getattr(stack, start) > reach:
            groups.append([])
        groups[-1].append(stack)
        reach = max(reach, getattr(stack, end))
    return groups


def _rows(band: list[_Stack]) -> list[Row]:
    """Stacks that stand side by side: one row of wrapped cells, or else a row for each line."""
    columns = _overlapping(band, "left", "right")
    if len(columns[0]) == 2 < len(band) == len(columns) + 1:  # a first cell that was cut in two
        upper, lower = sorted(columns[0], key=_TOP)
        if upper.left == lower.left and not is_figure(upper.lines[0].text):
            band = [_Stack(upper.lines + lower.lines), *(stack for (stack,) in columns[1:])]
            columns = [[stack] for stack in band]
    if len(columns) == len(band) and not _are_lists(band):
        return [[_as_cell(stack) for (stack,) in columns]]
    figures = {round(stack.bottom) for stack in band if is_figure(stack.lines[-1].text)}
    whole = {
        stack
        for stack in band
        if stack.is_prose and any(round(line.y) not in figures for line in stack.lines[1:])
    }
    # Prose at either side is a column of the page.
    left, right = (side if whole.issuperset(side) else [] for side in (columns[0], columns[-1]))
    if len(columns) > 1 and (left or right):
        rest = [stack for column in columns[bool(left) : -1 if right else None] for stack in column]
        inner = [row for each in _overlapping(rest, "top", "bottom") for row in _rows(each)]
        before, after = ([[_as_cell(each)] for each in sorted(s, key=_TOP)] for s in (left, right))
        return before + inner + after
    cells = [c for stack in band for c in ([_as_cell(stack)] if stack in whole else stack.lines)]
    rows: list[Row] = []
    for cell in sorted(cells, key=attrgetter("y")):
        if not rows or cell.y - rows[-1][0].y > _SAME_LINE * cell.size:
            rows.append([])
        rows[-1].append(cell)
    return [sorted(row, key=_LEFT) for row in rows]


def _are_lists(band: list[_Stack]) -> bool:
    """Whether stacks side by side are the columns of a table or a form, and not wrapped cells."""
    if len({stack.is_late for stack in band}) > 1:
        return any(len(stack.lines) > 1 and not stack.is_late for stack in band)
    heights = {len(stack.lines) for stack in band}
    has_entries = any(all(map(_is_short, stack.lines)) for stack in band)
    return len(band) > 1 and len(heights) == 1 and min(heights) > 2 and has_entries


def _as_cell(stack: _Stack) -> Span:
    first = stack.lines[0]
    if len(stack.lines) == 1:
        return first
    # Code is known by letters that all have one width, and keeps its indents.
    letters = [(line.right - line.left) / len(line.text) or 1 for line in stack.lines]
    alike = sum(abs(each - letters[0]) < 0.02 for each in letters)
    step = letters[0] if alike > max(2, len(letters) / 2) else math.inf
    indents = (min(round((line.left - stack.left) / step), 40) for line in stack.lines)
    text = "\n".join(" " * n + line.text for n, line in zip(indents, stack.lines, strict=True))
    depth = stack.bottom - first.y
    return Span(text, stack.left, stack.right, first.y, first.size, first.start, depth)
