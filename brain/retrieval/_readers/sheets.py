"""Finds the tables on a sheet or in a CSV file, and gives each value the name of its column.

Each row becomes a passage of `name: value` lines, so that it makes sense without the others. A
wrong name is worse than none, so a row that is not clearly below a header has its values alone.
"""

from __future__ import annotations

import heapq
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import attrs

from brain._files.text import Row, find_delimiter, read_rows, unfenced
from brain.retrieval._readers import Outline, repeated
from brain.retrieval._readers.headers import (
    COLONS,
    FIGURES,
    LONG_FORM,
    SAMPLE,
    SHORT_FORM,
    Line,
    has_labels,
    has_numbers,
    has_signs,
    header_size,
    is_first_header,
    is_form,
    is_record,
    is_usual,
    kind_in,
    kind_of,
    names_figures,
    stands_out,
    values_in,
)

Declared = tuple[range, range, bool]  # a table's rows and columns, and if it has a header


def read_csv(text: str, outline: Outline) -> None:
    text = unfenced(text)
    delimiter, _ = find_delimiter(text, _regularity)
    rows = read_rows(text, delimiter)
    Sheet(outline).read([Line(n, {at: c for at, c in enumerate(row) if c}) for n, row in rows])


def _regularity(top: list[Row]) -> tuple[int, int]:
    """Scores a delimiter: how many rows have the commonest width, and if the first is split."""
    widths = [len(row) for _, row in top]
    split = Counter(width for width in widths if width > 1)
    if not split or (widths[0] == 1 and 2 * split.total() <= len(widths)):
        return 0, 0
    return max(split.values()), widths[0] > 1


@attrs.define
class _Table:
    """A header's names by column, and the rows below it. Rows with no header have no names.

    Attributes:
        columns: Those that have a name or a value.
        least_end: The last column of its shortest record.
        has_bold: Whether any of its records is bold, other than a total.
    """

    names: dict[int, str] = attrs.Factory(dict)
    header: list[Line] = attrs.Factory(list)
    columns: set[int] = attrs.Factory(set)
    records: list[Line] = attrs.Factory(list)
    least_end: int = -1
    has_bold: bool = False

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
        return cls(names, header, set(names))

    def add(self, line: Line) -> None:
        end = next(reversed(line.cells))
        if end < self.least_end or not self.records:
            self.least_end = end
        self.records.append(line)
        self.columns.update(line.cells)
        if line.bold and line.is_bold:
            self.has_bold |= "total" not in line.cells[min(line.cells)].lower()

    def may_end_at(self, line: Line) -> bool:
        """A quick test that most records fail: whether a row with no gap may be a header."""
        cells = line.cells
        is_resized = not self.columns.issuperset(cells) or next(reversed(cells)) < self.least_end
        if is_resized or line.declared or (self.header and cells == self.header[0].cells):
            return True
        return (bool(line.bold) and line.is_bold) or all(map(is_usual, cells.values()))

    def next_header(self, lines: list[Line], *, is_apart: bool) -> list[Line]:
        """The rows at the top of `lines` that are the header of a new table, if any are."""
        line, size = lines[0], header_size(lines)
        header, below = lines[:size], _block(lines[size - 1 :])
        is_repeated = self.header and line.cells == self.header[0].cells  # as on each printed page
        if is_repeated or any(at in line.declared for at in line.cells):
            return header
        is_wider = bool(below) and bool(line.cells.keys() & below[0].cells.keys() - self.columns)
        if not self.names and (not self.records or (is_wider and len(self.records) <= SHORT_FORM)):
            return header if size > 1 or is_first_header(line, below) else []
        if not (below and self.records) or is_record(line, below) or _recurs(line, self.records):
            return []
        end = header[-1].covered(max(header[-1].cells))[-1]
        is_note = all(end < max(x.cells) == self.least_end for x in below)  # its records go on
        is_bold = stands_out(line, below) and not (self.has_bold or is_note)
        if size == 1 and (not is_bold or self.records[-1].is_bold) and is_form(line, below):
            return []
        is_narrower = len(below) > 1 and all(max(x.cells) < self.least_end for x in (line, *below))
        if is_apart or is_wider or is_narrower:
            return header if is_bold or has_signs([header[-1], *below]) else []
        # With no gap it takes two signs, since a record may well have one.
        is_worded = all(map(is_usual, line.cells.values()))
        return header if is_bold + is_worded + names_figures(line, below) > 1 else []

    def ends_at(self, lines: list[Line]) -> bool:
        """Whether a lone cell above `lines` is the title of a new table, and not a short record."""
        above, below = ({len(x.cells) for x in each} for each in (self.records[-5:], lines[:3]))
        is_even = len(above) == len(below) == 1 and 1 not in below
        return is_even and has_signs(lines) and bool(self.next_header(lines, is_apart=True))

    def goes_on(self, lines: list[Line]) -> bool:
        """Whether the rows after a gap are clearly more of its records."""
        line, records = lines[0], self.records[-SAMPLE:]
        if not records:
            return True
        first, *rest = line.cells
        is_narrower = all(max(x.cells) < self.least_end for x in lines)
        is_labels = len(rest) == 1 and has_labels(first, lines) and not has_labels(first, records)
        is_wider = all(x.cells.keys() - self.columns for x in lines)
        if is_labels or is_wider or (is_narrower and (len(rest) == 1 or len(lines) > 2)):
            return False
        kinds = [(kind_of(line.cells[at]), kind_in(at, records)) for at in line.cells]
        alike = sum(kind == column != "word" for kind, column in kinds)
        unlike = sum(column not in (kind, "") for kind, column in kinds[1:] if kind != "blank")
        if (is_known := _recurs(line, records)) or alike or unlike:
            # A year may be a name, unless the table has other figures that are as long.
            sizes = {len(c) for at in line.cells for c in values_in(at, records) if c.isdigit()}
            return is_known or (alike >= unlike and (is_record(line, records) or 4 in sizes))
        # Only words. A new header would have rows below it, and would not look like a record.
        return len(lines) == 1 or (self.has_bold and line.is_bold) or _recurs(line, lines[1:])

    def names_for(self, line: Line) -> dict[int, str]:
        """Its names, but none for a note, or for a label such as "Total" in some other column."""
        if len(line.cells) >= len(self.names):
            return self.names
        (at, label), (end, value) = min(line.cells.items()), max(line.cells.items())
        if at == end:
            is_misplaced = kind_of(label) == "word" and kind_in(at, self.records) in FIGURES
            is_note = at <= min(self.names) and (": " in label or len(label) > 80)
            return {} if is_misplaced or is_note else self.names
        if len(line.cells) == 2 and is_usual(label) and kind_of(value) == "word":
            is_misplaced = any(kind_in(each, self.records) in FIGURES for each in line.cells)
            is_field = end < self.least_end and (is_misplaced or label.endswith(COLONS))
            return {} if is_field else self.names  # as in "Approved by, Ana"
        is_inside = at > min(self.names) and kind_of(value) == "number" and kind_of(label) == "word"
        is_label = is_inside and (is_usual(label) or kind_in(at, self.records) in FIGURES)
        if is_label or (at in line.ends and is_usual(label)):
            return {k: name for k, name in self.names.items() if k not in line.covered(at)}
        return self.names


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
        declared = reversed(list(_take_declared(lines, tables)))
        # Some programs leave a blank line after each row of a CSV file.
        step = 2 if {b.number - a.number for a, b in pairwise(lines[: 2 * SAMPLE])} == {2} else 1
        bands = ((band, None) for band in _bands([x for x in lines if x.cells], step) if band)
        for band, sizes in heapq.merge(bands, declared, key=lambda each: each[0][0].number):
            if sizes is None:
                for part in self._side_by_side(band, step):
                    columns = (at for x in part[:SAMPLE] if len(x.cells) > 1 for at in x.cells)
                    above = (self._above[at] for at in columns if at in self._above)
                    self._read_stack(part, next(above, _Table()))
            else:
                self._read_declared(band, *sizes)
        for each in self._tables:  # a name with no value below it would be lost
            for line in each.header:
                cells = {k: v for k, v in line.cells.items() if each.names.get(k) not in self._used}
                self._add(Line(line.number, cells), {})
            self._used.update(each.names.values())
        for (row, _), notes in self.notes.items():
            self._outline.place = {**self._place, "row": row}
            self._outline.paragraph("\n".join(notes))
        self._outline.place = self._place

    def _read_declared(self, lines: list[Line], header: int, size: int) -> None:
        """Read a table of `size` rows that the file declares, and the rows added below it."""
        self._tables.append(table := _Table.below(lines[:header]))
        for line in lines[header:size]:
            self._add(line, table.names)
            table.add(line)
        self._read_stack(lines[size:], table)

    def _side_by_side(self, band: list[Line], step: int) -> list[list[Line]]:
        """Cut rows at the blank columns that lie between tables, and not inside one."""
        used: set[int] = set()
        for line in band:
            if len(line.cells) > 1:
                used.update(line.cells, *map(line.covered, line.ends))
        if not (cuts := [b for a, b in pairwise(sorted(used)) if b > a + 1]):
            return [band]
        parts, kept = _cut(band, cuts, step), []
        for cut, (left, right) in zip(cuts, pairwise(parts), strict=True):
            above = self._above.get(cut)
            is_shared = above is not None and min(above.names, default=cut) < cut
            kept += [cut] if _are_separate(left, right, is_shared=is_shared) else []
        return _cut(band, kept, step) if kept else [band]

    def _read_stack(self, lines: list[Line], table: _Table) -> None:
        """Read rows in which one table or form may follow another, starting below `table`."""
        at, after_title = 0, False
        while at < len(lines):
            line, is_apart = lines[at], lines[at].apart or after_title
            at += 1
            if len(line.cells) == 1 and not line.declared:
                is_set_off = is_apart or line.is_bold or bool(line.ends)
                is_figure = not line.apart and kind_of(*line.cells.values()) == "number"
                after_title = not is_figure and (
                    is_set_off or table.ends_at(lines[at : at + SAMPLE])
                )
                self._add(line, {} if after_title else table.names_for(line))
                continue
            after_title = False
            if is_apart or table.may_end_at(line):
                ahead = lines[at - 1 : at + LONG_FORM]
                if header := table.next_header(ahead, is_apart=is_apart):
                    table = self._start(header, line)
                    at += len(header) - 1
                    continue
                rows = [line, *_block(ahead)] if ahead[1:] and not ahead[1].apart else [line]
                if is_apart and table.names and not table.goes_on(rows):
                    if len(rows) == 1 and not has_signs(ahead):  # a note: it may go on
                        self._add(line, {})
                        continue
                    table = self._start([], line)
                elif not table.columns:
                    table = self._start([], line)
            self._add(line, table.names_for(line))
            table.add(line)

    def _start(self, header: list[Line], first: Line) -> _Table:
        """Start a table at the row `first`, with or without a header."""
        self._tables.append(table := _Table.below(header))
        self._above |= dict.fromkeys([*table.names, *first.cells], table)
        return table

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


def _recurs(line: Line, others: list[Line]) -> bool:
    """Whether a word of the row is also a value in its column, as a header's seldom is."""
    cells = {cell for each in others[-SAMPLE:] for cell in each.cells.items()}
    return any(kind_of(cell) == "word" for _, cell in cells & line.cells.items())


def _block(lines: list[Line]) -> list[Line]:
    """The rows that would be the records of the first: up to a gap, or another table's header."""
    block: list[Line] = []
    width = len(lines[0].cells)
    for at, line in enumerate(lines[1:], 1):
        is_wider = len(line.cells) > width and has_signs(lines[at:])
        if (line.apart and block) or line.declared or is_wider:
            break
        block += [line] if len(line.cells) > 1 else []
        width = max(width, len(line.cells))
    return block


def _take_declared(
    lines: list[Line], tables: Iterable[Declared]
) -> Iterator[tuple[list[Line], tuple[int, int]]]:
    """Take each declared table's cells out of `lines`, from the last table to the first.

    Gives its rows and those added right below it, with the sizes of its header and of itself.
    """
    numbers = [line.number for line in lines]
    for rows, columns, has_header in sorted(tables, key=lambda x: (-x[0].start, -x[1].start)):
        table: list[Line] = []
        for line in lines[bisect(numbers, rows.start - 1) :]:
            inside = [at for at in line.cells if at in columns]
            is_added = inside and table and line.number == table[-1].number + 1
            if line.number not in rows and (not is_added or columns.stop in line.cells):
                break
            if inside:
                table.append(attrs.evolve(line, cells={at: line.cells.pop(at) for at in inside}))
        if table:
            header = has_header and table[0].number == rows.start and len(table) > 1
            yield table, (header, sum(line.number in rows for line in table))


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
    extra = {line.number for line in wide_right[1:]} - {line.number for line in left}
    if not wide_left or not wide_right:  # notes, or the labels of the rows unless many have none
        return len(extra) > 2
    top = wide_right[0]
    if is_shared and not has_signs(wide_right):
        return False
    beside = [line for line in wide_left if line.number >= top.number]
    is_lower = top.number > wide_left[0].number and not has_numbers(top)
    if extra or not beside or (is_lower and not has_signs(beside)):
        return True
    # Level with the left side, it is a table of its own if it ends sooner, or repeats a name.
    end = next((at for at, line in enumerate(right) if at and line.apart), len(right))
    is_shorter = end < 0.9 * len(beside) and (end == len(right) or has_signs(right[end:]))
    is_repeated = not has_numbers(top) and {*top.cells.values()} & {*beside[0].cells.values()}
    return bool(is_shorter or is_repeated) and kind_in(min(top.cells), right[1:]) not in FIGURES
