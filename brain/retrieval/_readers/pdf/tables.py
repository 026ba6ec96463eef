"""Finds the tables among a PDF's rows, with their columns and their headers.

Cells are divided by tabs, so that an empty one keeps its place. A row counts as a header only if it
names columns of figures or has a font of its own, since a wrong name is worse than none.
"""

from __future__ import annotations

import functools
import re
from bisect import bisect, bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, pairwise, takewhile
from statistics import median

import attrs

from brain.retrieval._readers.pdf.layout import Row, is_figure
from brain.retrieval._readers.pdf.spans import Span

Font = Callable[[Span], object]  # gives something that is equal for spans in one font

_TALLEST_HEADER = 4  # rows
_SAMPLE = 12  # how many rows show what a table's columns hold
_MARGIN_LINES = 8  # how many lines, such as page numbers, may lie between a table's two pages
_NUMBERING = re.compile(r"(?i)[\d\W]|\b(?:page|of)\b")
_YEAR = re.compile(r"(?<![\d$€£])(?:19|20)\d\d(?![.,]?\d)")


@attrs.define
class Table:
    """A table, or its part on one page. `header` may then come from the page before."""

    header: list[Row]
    rows: list[Row]

    @functools.cached_property
    def columns(self) -> _Columns:
        return _Columns(self.header, self.rows)

    def lines(self) -> list[str]:
        """The header's lines, then the rows'."""
        columns = self.columns
        groups = [columns.texts(row, spread=True) for row in self.header[:-1]]
        names = [columns.texts(row, is_cell=bool) for row in self.header[-1:]]
        rows = *groups, *names, *map(columns.texts, self.rows)
        return ["\t".join(row).rstrip("\t") for row in rows]


class _Columns:
    """The strips of the page that a table's cells stand in, from left to right."""

    def __init__(self, header: list[Row], rows: list[Row]) -> None:
        self.lefts: list[float] = []
        self.rights: list[float] = []
        # The fullest rows have no merged cells, but a length that comes only once may be a mistake.
        times = Counter(map(len, rows))
        for row in sorted(rows, key=lambda row: (times[len(row)] < 2 < len(rows) / 4, -len(row))):
            self._add(row)
        if header:
            names = max(header, key=len)
            self._widen_for(names)
            self._add(names)

    def _add(self, row: Row) -> None:
        for cell in row:
            under = self.under(cell)
            if not under:
                self.lefts.insert(under.start, cell.left)
                self.rights.insert(under.start, cell.right)
            elif len(under) == 1:
                self._widen(under.start, cell)

    def _widen_for(self, names: Row) -> None:
        """Give a column the name beside it: one set left may be clear of figures set right."""
        unnamed = set(range(len(names) < len(self.lefts), len(self.lefts)))
        unnamed.difference_update(*map(self.under, names))
        for cell, after in zip(names, [*names[1:], None], strict=True):
            under = self.under(cell)
            beside = [at for at in (under.start - 1, under.start) if at in unnamed]
            beside = [at for at in beside if not after or after.left > self.rights[at]]
            if beside and not under:
                self._widen(beside[0], cell)
                unnamed.remove(beside[0])

    def _widen(self, at: int, cell: Span) -> None:
        if cell.left < self.lefts[at]:
            self.lefts[at] = cell.left
        if cell.right > self.rights[at]:
            self.rights[at] = cell.right

    def under(self, cell: Span) -> range:
        """The columns that a cell overlaps."""
        return range(bisect_left(self.rights, cell.left), bisect(self.lefts, cell.right))

    def cells_of(self, rows: list[Row]) -> dict[int, list[Span]]:
        """The cells of these rows, by the column in which each starts."""
        columns: dict[int, list[Span]] = {}
        for cell in chain.from_iterable(rows):
            columns.setdefault(self.under(cell).start, []).append(cell)
        return columns

    def texts(
        self, row: Row, *, spread: bool = False, is_cell: Callable[[str], object] = is_figure
    ) -> list[str]:
        """Each column's text.

        With `spread`, a span is repeated in all the columns that it overlaps. Otherwise it may be
        cells that all but touch, and gives each further column a word for which `is_cell` holds.
        """
        texts = [""] * len(self.lefts)
        for cell in row:
            under = self.under(cell) or [min(self.under(cell).start, len(texts) - 1)]
            if len(under) == 1 and not texts[under[0]]:
                texts[under[0]] = cell.text
                continue
            pieces = cell.text.rsplit(" ", len(under) - 1)
            if spread or len(pieces) < len(under) or not all(map(is_cell, pieces[1:])):
                pieces = [cell.text] * (len(under) if spread else 1)
            for at, piece in zip(under, pieces, strict=False):
                texts[at] = f"{texts[at]} {piece}" if texts[at] else piece
        return texts


def parts_of(rows: Iterable[Row], font: Font, before: list[Table | str]) -> list[Table | str]:
    """A page's tables and the text between them. `before` is the same for the page before."""
    parts: list[Table | str] = []
    for run in _runs(rows):
        above = None  # the table that these rows may go on with, below a subtitle
        for group in _groups(run, font):
            if len(group[0]) == 1:
                parts += (cell.text for (cell,) in group)
                continue
            height = _header_height(group, font)
            header = group[:height] or _inherited_header(group, above or _running_on(parts, before))
            table = Table(header, group[height:])
            above = table if _lines_up(table) else None
            parts += [above] if above else map(_as_line, group)
    return parts


def _lines_up(table: Table) -> bool:
    """Whether rows have columns, and are not lines with wide gaps or the labels of a drawing."""
    columns, rows = table.columns, table.rows
    if len(columns.lefts) * len(rows) > 20 * sum(map(len, rows)):
        return False
    places = ([columns.under(cell) for cell in row] for row in rows if len(row) > 1)
    fitting = (len({at for at in row if len(at) == 1}) == len(row) for row in places)
    return bool(table.header) or sum(fitting) > max(1, len(rows) / 3)


def _as_line(row: Row) -> str:
    text = row[0].text
    for a, b in pairwise(row):
        gap = "\t" if _is_figure(a) and _is_figure(b) else " "
        text += ("\n" if a.depth or b.depth else gap) + b.text
    return text


def _runs(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Runs of text, and runs of table rows. Between such rows, a narrow line is a row too."""
    runs = [list(run) for _, run in groupby(rows, lambda row: len(row) > 1)]
    table: list[Row] = []
    for run, below in zip(runs, [*runs[1:], None], strict=False):
        if len(run[0]) > 1:
            table += run
        elif table and below and all(len(_Columns([], below[:1]).under(c)) < 2 for (c,) in run):
            table += (
                [attrs.evolve(cell, text=line, y=cell.y + min(at, 1) * cell.depth, depth=0)]
                for (cell,) in run
                for at, line in enumerate(cell.text.split("\n"))
            )
        else:
            yield from filter(None, (table, run))
            table = []
    if table:
        yield table


def _groups(rows: list[Row], font: Font) -> Iterator[list[Row]]:
    """Cut rows where another table may start: below a gap, or at a header among the figures.

    Lone cells at the cut, such as the next table's title, are a group of their own.
    """
    full = [at for at, row in enumerate(rows) if len(row) > 1]
    gaps = [_top(b) - _bottom(a) for a, b in pairwise(rows)] if full else []
    start, usual = 0, median(gaps or [0])
    has_amounts = [any(map(_is_amount, row[1:])) for row in rows]
    for last, at in pairwise(full):
        extra = (max(gaps[last:at]) - usual) / rows[at][0].size
        # A header may stand a little apart from its rows.
        may_lead = last == start and has_amounts[at] and len(rows[last]) >= len(rows[at]) - 1
        is_apart = extra > (2 if may_lead else 1)
        # Several narrower lines that start at the left, as addresses do, are no groups of columns.
        is_tall = last > start or any(cell.depth > 2 * cell.size for cell in rows[last])
        is_narrower = len(rows[last]) < len(rows[at]) and rows[last][0].left < rows[at][0].right
        is_address = is_tall and is_narrower and not any(map(_is_figure, rows[at]))
        may_be_header = not has_amounts[at] and (has_amounts[last] or is_address or at > last + 1)
        if may_be_header and at == last + 1 and any(map(_is_figure, rows[at])):
            may_be_header = _stands_out(rows[at], rows[last], font)  # amounts may look like years
        if (
            is_apart
            or _top(rows[at]) < _top(rows[last])  # the page's next column
            or (may_be_header and _header_height(rows[at : at + _SAMPLE], font, least=2))
        ):
            yield from filter(None, (rows[start : last + 1], rows[last + 1 : at]))
            start = at
    yield rows[start:]


def _top(row: Row) -> float:
    return min(cell.y for cell in row)


def _bottom(row: Row) -> float:
    return max(cell.y + cell.depth for cell in row)


def _is_figure(cell: Span) -> bool:
    return bool(is_figure(cell.text))


def _is_amount(cell: Span) -> bool:
    return _is_figure(cell) and not _YEAR.search(cell.text)


def _header_height(rows: list[Row], font: Font, least: int = 1) -> int:
    """How many rows are the header. In the body's font, they must name `least` figures."""
    if any(cell.start < 0 for row in rows[:2] for cell in row):  # a form's values name nothing
        return 0
    for is_value in (_is_amount, _is_figure):  # years may name amounts, and words may name dates
        if height := _names_above(is_value, rows[:_SAMPLE], font, least):
            return height
    top = list(takewhile(lambda row: not any(map(_is_amount, row[1:])), rows[:2]))
    heights = range(1, len(top) + 1)
    return next((n for n in heights if _is_in_own_font(top[:n], rows[n : n + 3], font)), 0)


def _names_above(is_value: Callable[[Span], bool], rows: list[Row], font: Font, least: int) -> int:
    """How many rows at the top have no values of this kind, and name all the columns that do."""
    top = list(takewhile(lambda row: not any(map(is_value, row)), rows))
    if not top or not (body := rows[len(top) :]):
        return 0
    fonts = list(map(font, top[0]))
    is_field = len(set(fonts)) > 1 and fonts == list(map(font, body[0]))
    if is_field or top[0][0].text[-1] == body[0][0].text[-1] == ":":  # a label and its value
        return 0
    columns = _Columns(top, body)
    values = _columns_of(is_value, columns, body)
    named = [columns.texts(row, spread=True) for row in top[:_TALLEST_HEADER]]
    named = list(takewhile(lambda names: any(names[at] for at in values), named))
    full = [" ".join(names[at] for names in named).strip() for at in values]
    is_one_year = sum(bool(is_figure(name)) for name in full) == 1  # which may be an amount
    is_plain = len(set(full)) >= least and not is_one_year
    return len(named) if all(full) and (is_plain or _stands_out(top[0], body[0], font)) else 0


def _columns_of(is_value: Callable[[Span], bool], columns: _Columns, rows: list[Row]) -> list[int]:
    """The columns in which nearly all cells are values of this kind."""
    filled = columns.cells_of(rows).items()
    return [at for at, cells in filled if sum(map(is_value, cells)) >= 0.8 * len(cells)]


def _stands_out(row: Row, other: Row, font: Font) -> bool:
    return set(map(font, row)).isdisjoint(map(font, other[1:]))


def _is_in_own_font(header: list[Row], body: list[Row], font: Font) -> bool:
    """Whether the header's cells share a font that the rows' values do not have."""
    is_even = len({font(cell) for row in header for cell in row}) == 1
    return len(body) > 1 and is_even and all(_stands_out(header[0], row, font) for row in body)


def _running_on(parts: list[Table | str], before: list[Table | str]) -> Table | None:
    """The last table of the page before, if only the pages' heads and feet have come since."""
    tables = [(at, part) for at, part in enumerate(before) if isinstance(part, Table)]
    if not tables or len(parts) > _MARGIN_LINES or any(isinstance(p, Table) for p in parts):
        return None
    at, table = tables[-1]
    head, foot = ("\n".join(map(str, each)).splitlines() for each in (parts, before[at + 1 :]))
    text = "\n".join(part for part in before if isinstance(part, str))
    known = {"", *(_NUMBERING.sub("", line) for line in text.split("\n"))}
    is_head = all(_NUMBERING.sub("", line) in known or "contin" in line.lower() for line in head)
    return table if is_head and len(head + foot) <= _MARGIN_LINES else None


def _inherited_header(rows: list[Row], part: Table | None) -> list[Row]:
    """The header of the table's earlier `part`, if the rows have its columns and kinds of value."""
    if not part or not part.header:
        return []
    width = len(part.columns.lefts)
    own = _Columns([], rows).lefts
    # Facing pages may have different margins.
    may_shift = len(own) == width
    for shift in (0, own[0] - _Columns([], part.rows).lefts[0])[: 1 + may_shift]:
        header, above = (_shifted(each, shift) for each in (part.header, part.rows))
        both = _Columns(header, above + rows)
        are_apart = all(len(both.under(cell)) == 1 for cell in max(rows, key=len))
        old, new = (set(_columns_of(_is_figure, both, each)) for each in (above, rows))
        old_cells, new_cells = (both.cells_of(each).keys() for each in (above, rows))
        if len(both.lefts) == width and are_apart and not (old ^ new) & old_cells & new_cells:
            return header
    return []


def _shifted(rows: list[Row], by: float) -> list[Row]:
    if not by:
        return rows
    return [[attrs.evolve(c, left=c.left + by, right=c.right + by) for c in row] for row in rows]
