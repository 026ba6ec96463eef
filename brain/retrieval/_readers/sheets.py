"""Finds the tables on a sheet or in a CSV file, and gives each value the name of its column.

Each row becomes a passage of `name: value` lines, so that it makes sense without the others. A
wrong name is worse than none, so a row that is not clearly below a header has its values alone.
"""

from __future__ import annotations

import heapq
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Literal

import attrs

from brain.retrieval._readers import Outline, repeated
from brain.retrieval._readers.headers import (
    FIGURES,
    SAMPLE,
    Line,
    contrasts,
    has_numbers,
    header_size,
    is_field,
    is_form,
    is_header,
    kind_in,
    kind_of,
    likenesses,
)

Declared = tuple[range, range, bool]  # a table's rows and columns, and if it has a header
_UNLIKE = [{"word", "number"}, {"word", "date"}, {"number", "date"}, {"code", "number"}]
_PLAIN = ("word", "")  # the kinds of column that any word may stand in
_NAMES = ("word", "code")  # the kinds of cell that are seldom a stray value among figures
_Role = Literal["header", "record", "unclear"]
_LONG = 200  # in a table of this many rows, an odd one is a record and not a new header


@attrs.define
class _Table:
    """A header's names by column, and its latest records. Rows with no header have one too."""

    names: dict[int, str] = attrs.Factory(dict)
    header: list[Line] = attrs.Factory(list)
    records: list[Line] = attrs.Factory(list)
    size: int = 0

    @classmethod
    def below(cls, header: list[Line]) -> _Table:
        """The names from several header rows are joined, as in `Sales / 2024`."""
        names: dict[int, str] = {}
        for line in header:
            parts = {at: cell for start, cell in line.cells.items() for at in line.covered(start)}
            group = ""
            for at in range(min([*names, *parts]), max([*names, *parts]) + 1):
                group = names.get(at) or (group if at in parts else "")
                if name := " / ".join(dict.fromkeys(filter(None, (group, parts.get(at))))):
                    names[at] = " ".join(name.split())
        return cls(names, header)

    def is_outside(self, column: int) -> bool:
        return column not in self.names and all(column not in each.cells for each in self.records)

    def takes(self, lines: Sequence[Line]) -> bool:
        """Whether rows that stand apart, such as a subtotal, have this table's kinds of values."""
        if not self.records:
            return True
        kinds = {at: kind_in(at, self.records) for at in self.names}
        misfits = sum(
            self.is_outside(at) or {kinds.get(at), kind_of(cell)} in _UNLIKE
            for line in lines
            for at, cell in list(line.cells.items())[1:]
        )
        is_narrower = max(x.end for x in lines) < min(x.end for x in self.records)
        is_sparse = len(lines) < 3 and len(lines[0].cells) > 2
        return (is_sparse or not is_narrower) and 3 * misfits < len(lines)

    def role_of(self, line: Line, below: Sequence[Line], *, is_apart: bool) -> _Role:
        """What a row of words is, below this table. Two signs make it the header of another."""
        cells, records = line.cells.values(), self.records
        near, shape = [*records[-3:], *below[:3]], line.cells.keys()
        if not below or likenesses(line, [*records, *below]) > sum(map(is_field, cells)):
            return "record"
        fields = sum(
            is_field(cell) and not any(is_field(each.cells.get(at, "")) for each in near)
            for at, cell in line.cells.items()
        )
        if not (line.apart or fields) and any(line.end < below[0].end == x.end for x in records):
            return "record"  # a note among the records
        kinds = {at: kind_in(at, records) for at in shape if not self.is_outside(at)}
        signs = (2 * fields > len(cells)) + (line.is_bold and not all(x.is_bold for x in near))
        if self.size > _LONG and not (signs or is_apart or len(kinds) < len(shape)):
            return "record"
        if is_apart or all(kinds.values()):
            # A remark in place of a figure, such as "sold out", lacks the others' capitals.
            unlike = (c for c in contrasts(line, below) if is_apart or kind_of(c) in _NAMES)
            signs += sum(not cell.islower() or "".join(cells).islower() for cell in unlike)
        if all(shape != each.cells.keys() for each in records):  # another width
            alike = sum(1 for _ in takewhile(lambda each: each.cells.keys() == shape, below))
            signs += alike >= (1 if signs or len(kinds) < len(shape) else 4)
        if signs + is_apart > 1:
            return "unclear" if is_form([line, *below]) else "header"
        changes = (kind_in(at, below) not in (k, "") for at, k in kinds.items() if k not in _PLAIN)
        if len(below) > 1 and any(changes):
            return "unclear"
        # It is a record if nothing speaks against that, or if the table is seen to go on.
        is_words = is_apart and {kind_in(at, records) for at in self.names} - {""} == {"word"}
        is_unlike_header = line.apart and not fields and any(map(is_field, self.names.values()))
        if not signs and (not is_words or is_unlike_header):
            return "record"
        words = {cell for x in records for cell in x.cells.items() if kind_of(cell[1]) == "word"}
        recurs = not fields and any(cell in words for x in below for cell in x.cells.items())
        has_sentence = any(cell.count(" ") > 4 for cell in cells)
        is_plainer = self.header[-1].is_bold and not line.is_bold
        return "record" if recurs or has_sentence or is_plainer or self.size > _LONG else "unclear"

    def add(self, line: Line) -> None:
        self.size += 1
        if not _is_labelled(line, self):
            self.records.append(line)
            del self.records[:-SAMPLE]


class Sheet:
    """Reads the rows of one sheet into an outline.

    Attributes:
        notes: What is said about a cell, by row and column. It follows the cell's row.
    """

    def __init__(self, outline: Outline, *, numbered: bool = True) -> None:
        self.notes: dict[tuple[int, int], list[str]] = defaultdict(list)
        self._outline, self._place, self._numbered = outline, outline.place, numbered
        self._tables: list[_Table] = []
        self._used: set[str | None] = set()  # the names that some value was given
        self._above: dict[int, _Table] = {}  # the latest table in each column

    def read(self, lines: list[Line], tables: Iterable[Declared] = ()) -> None:
        """Read the rows, of which some may be in `tables` that the file declares."""
        declared = list(self._take_declared(lines, tables))
        # Some programs leave a blank line after each row of a CSV file.
        step = 2 if {b.number - a.number for a, b in pairwise(lines[: 2 * SAMPLE])} == {2} else 1
        bands = ((band, None) for band in _bands([x for x in lines if x.cells], step) if band)
        for band, names in heapq.merge(bands, declared, key=lambda each: each[0][0].number):
            if names is None:
                for part in self._side_by_side(band, step):
                    self._read_stack(part)
            else:
                for line in band:
                    self._add(line, names)
        for each in self._tables:  # a name with no value below it would be lost
            for line in each.header:
                cells = {k: v for k, v in line.cells.items() if each.names.get(k) not in self._used}
                self._add(Line(line.number, cells), {})
            self._used.update(each.names.values())
        for (row, _), notes in self.notes.items():
            self._outline.place = {**self._place, "row": row}
            self._outline.paragraph("\n".join(notes))
        self._outline.place = self._place

    def _take_declared(
        self, lines: list[Line], tables: Iterable[Declared]
    ) -> Iterator[tuple[list[Line], dict[int, str]]]:
        """The records and names of each declared table. Its cells are taken out of `lines`."""
        numbers = [line.number for line in lines]
        for rows, columns, has_header in sorted(tables, key=lambda table: table[0].start):
            inside = lines[bisect(numbers, rows.start - 1) : bisect(numbers, rows.stop - 1)]
            taken = ((x, {at: x.cells.pop(at) for at in columns if at in x.cells}) for x in inside)
            if table := [attrs.evolve(line, cells=cells) for line, cells in taken if cells]:
                size = has_header and table[0].number == rows.start and len(table) > 1
                self._tables.append(_Table.below(table[:size]))
                yield table[size:], self._tables[-1].names

    def _side_by_side(self, band: list[Line], step: int) -> list[list[Line]]:
        """Cut rows at the blank columns that lie between tables, and not inside one."""
        wide = [line for line in band if len(line.cells) > 1]
        used = {at for line in wide for at in line.cells}
        used.update(at for line in wide for start in line.ends for at in line.covered(start))
        if not (cuts := [b for a, b in pairwise(sorted(used)) if b > a + 1]):
            return [band]
        parts, kept = _cut(band, cuts, step), []
        for cut, (left, right) in zip(cuts, pairwise(parts), strict=True):
            above = self._above.get(cut)
            is_shared = above is not None and min(above.names, default=cut) < cut
            kept += [cut] if _are_separate(left, right, is_shared=is_shared) else []
        return _cut(band, kept, step) if kept else [band]

    def _read_stack(self, lines: list[Line]) -> None:
        """Read rows in which one table or form may follow another, with or without a gap."""
        columns = (at for line in lines[:SAMPLE] if len(line.cells) > 1 for at in line.cells)
        table = next((self._above[at] for at in columns if at in self._above), _Table())
        at, fits, after_title = 0, True, False
        while at < len(lines):
            line, ahead = lines[at], lines[at + 1 : at + 2 * SAMPLE]
            is_apart = line.apart or after_title
            at += 1
            if len(line.cells) == 1 and not line.declared:
                after_title = is_apart or line.is_bold or bool(line.ends) or _is_title(ahead)
                is_value = fits and not line.apart and _is_value(line, table, is_title=after_title)
                self._add(line, table.names if is_value else {})
                continue
            after_title = False
            role = _role(table, line, ahead, is_apart=is_apart)
            if role != "record":
                header = [line, *ahead[: header_size([line, *ahead]) - 1]] * (role == "header")
                table, fits = _Table.below(header), True
                at += len(header[1:])
                self._tables.append(table)
            if role != "record" or not table.names:
                self._above |= dict.fromkeys([*table.names, *line.cells], table)
            if role == "header":
                continue
            if is_apart and table.names:
                fits = table.takes([line, *takewhile(lambda each: not each.apart, ahead)])
            if fits and (not _is_labelled(line, table) or table.takes([line])):
                self._add(line, _names_for(line, table))
                table.add(line)
            else:
                self._add(line, {})

    def _add(self, line: Line, names: dict[int, str]) -> None:
        """Add a row as a passage. A merged cell is given under each name that it covers."""
        texts = []
        for at, cell in line.cells.items():
            if at in line.ends and repeated(cell):
                covered = dict.fromkeys(filter(None, map(names.get, line.covered(at))))
                texts += [f"{name}: {cell}" for name in covered] or [cell]
                self._used.update(covered)
                self._outline.count_unpacked(len(cell) * len(covered))
            else:
                texts.append(f"{names[at]}: {cell}" if at in names else cell)
        self._used.update(map(names.get, line.cells))
        if self.notes:
            texts += (note for at in line.cells for note in self.notes.pop((line.number, at), ()))
        self._outline.place = {**self._place, "row": line.number} if self._numbered else self._place
        self._outline.code("\n".join(texts))


def _role(table: _Table, line: Line, ahead: list[Line], *, is_apart: bool) -> _Role:
    """Whether a row starts a table, or goes on with what is above it."""
    is_repeated = table.header and line.cells == table.header[0].cells  # as on each printed page
    if is_repeated or any(at in line.declared for at in line.cells):
        return "header"
    if has_numbers(line) and (table.names or not line.is_bold):
        return "record"
    if table.size > _LONG and not (is_apart or line.bold or any(map(has_numbers, ahead[:1]))):
        return "record"
    if (is_apart or not table.names) and header_size([line, *ahead]) > 1:
        return "header"
    below = _records(ahead, may_be_apart=is_apart or not table.size)
    if table.names:
        return table.role_of(line, below, is_apart=is_apart) if table.size or is_apart else "record"
    # Below rows without names, a header is expected where they widen, or after a gap if it differs.
    is_wider = any(map(table.is_outside, line.cells))
    differs = is_apart and (contrasts(line, below) or any(map(is_field, line.cells.values())))
    is_expected = bool(differs or (is_wider and table.size < SAMPLE))
    return "header" if is_header(line, below, expected=is_expected) else "record"


def _records(ahead: list[Line], *, may_be_apart: bool) -> list[Line]:
    """The rows that would be the first records of a header, up to the next gap."""
    lines = [x for at, x in enumerate(ahead) if len(x.cells) > 1 or (at and x.apart)][:SAMPLE]
    stop = next((at for at, x in enumerate(lines) if x.apart and (at or not may_be_apart)), None)
    return lines[:stop]


def _is_title(ahead: list[Line]) -> bool:
    """Whether a cell that is alone in its row is a title, going by the rows after it."""
    below = _records(ahead[1:], may_be_apart=False)
    return bool(below) and not has_numbers(ahead[0]) and bool(contrasts(ahead[0], below))


def _is_value(line: Line, table: _Table, *, is_title: bool) -> bool:
    """Whether a cell that is alone in its row belongs to its column, and is no title or note."""
    ((at, cell),) = line.cells.items()
    may_lack_partner = len(table.names) == 2 and len(cell) < 30 and ":" not in cell
    is_inside = at > min(table.names, default=0) and kind_in(at, table.records) not in FIGURES
    return kind_of(cell) in FIGURES or (not is_title and (may_lack_partner or is_inside))


def _is_labelled(line: Line, table: _Table) -> bool:
    """Whether a row is a label with its values, such as a total, and not a whole record."""
    if len(line.cells) >= len(table.names):
        return False
    at, cell = next(iter(line.cells.items()))
    return is_field(cell) or (kind_of(cell) == "word" and kind_in(at, table.records) in FIGURES)


def _names_for(line: Line, table: _Table) -> dict[int, str]:
    """The table's names, but not for a label that is merged or in a column of figures."""
    first = next(iter(line.cells))
    if _is_labelled(line, table) and (
        first in line.ends or kind_in(first, table.records) in FIGURES
    ):
        return {at: name for at, name in table.names.items() if at not in line.covered(first)}
    return table.names


def _bands(lines: list[Line], step: int) -> Iterator[list[Line]]:
    """The runs of rows between blank ones. A title or a header stays with the run after it."""
    band: list[Line] = []
    rows = 0  # that have several cells
    for line in _with_gaps(lines, step):
        if line.apart and rows > 1 + (len(band) < SAMPLE and not any(map(has_numbers, band))):
            yield band
            band, rows = [], 0
        band.append(line)
        rows += len(line.cells) > 1
    yield band


def _with_gaps(lines: Iterable[Line], step: int) -> Iterator[Line]:
    last = -step
    for line in lines:
        line.apart, last = line.number > last + step, line.number
        yield line


def _cut(lines: list[Line], cuts: list[int], step: int) -> list[list[Line]]:
    """The rows in parts, with a new part at each of the columns `cuts`."""
    parts: list[list[Line]] = [[] for _ in range(len(cuts) + 1)]
    for line in lines:
        for at, cell in line.cells.items():
            part = parts[bisect(cuts, at)]
            if not part or part[-1].number != line.number:
                part.append(Line(line.number, {}, line.ends, line.bold, line.declared))
            part[-1].cells[at] = cell
    return [list(_with_gaps(part, step)) for part in parts]


def _are_separate(left: list[Line], right: list[Line], *, is_shared: bool) -> bool:
    """Whether a blank column is between two tables. `is_shared` if a header above covers both."""
    wide_left, wide_right = ([x for x in part if len(x.cells) > 1] for part in (left, right))
    rows_left, rows_right = ({x.number for x in part} for part in (left, right))
    heads = {x.number for x in _tops(right) if not has_numbers(x)}
    if not wide_right or (is_shared and not heads):
        return False
    if not wide_left:  # the labels of the rows, unless many have none
        return len(rows_right - rows_left) > 2
    if not heads <= {x.number for x in _tops(left)}:
        return True
    tops = wide_left[:SAMPLE], wide_right[:SAMPLE]
    if len({x.number for x in wide_right[1:]} - rows_left) or any(map(is_form, tops)):
        return not is_shared
    if kind_in(min(wide_right[0].cells), tops[1][1:]) in FIGURES:
        return False
    # The right side starts with words, which may be the names of its own records.
    is_shorter = wide_right[-1].number < wide_left[-1].number
    is_repeated = any(cell in tops[0][0].cells.values() for cell in tops[1][0].cells.values())
    return is_shorter or is_repeated or all(any(map(has_numbers, top)) for top in tops)


def _tops(lines: list[Line]) -> Iterator[Line]:
    """The rows that may start a table: after a gap, or wider than the row before."""
    width = 1
    for line in lines:
        if len(line.cells) > (1 if line.apart else width):
            yield line
        width = len(line.cells)
