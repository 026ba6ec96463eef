"""Tells a table's header from a record, and from the first row of a form.

What the file records counts most: a declared header, or bold type. Otherwise the signs are that a
cell is of another kind than those below it, and that it is a word often used to name a column.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from statistics import median

import attrs

SAMPLE = 20  # how many rows show what a column holds
FIGURES = ("number", "date")
_YEAR = re.compile(r"(19|20)\d\d")
_KINDS = re.compile(
    r"(?P<blank>\W*|n/?a|nan|null|none|nil|tb[acd]|unknown|missing|pending|absent|free|#.*[!?A])"
    r"|(?P<date>\d{1,4}([-/.])\d\d?\3\d{1,4}([ T][\d:.+-]+Z?)?)"
    r"|(?P<number>\W*\d[\d\W]*)"  # also a price or a percentage
    r"|(?P<address>\S+(@|://)\S+)"
    r"|(?P<measure>\W*\d.*)"  # 5 kg, 3 May
    r"|(?P<code>\D{,12}\d.{,20})",  # INV-7, Q1
    re.IGNORECASE | re.DOTALL,
)
_WORD = re.compile(r"[A-Z]?[a-z]+(?![^\W\d_A-Z])|[^\W\d_]+")  # also in camelCase and snake_case
# Words that name a column or label a form's field, and that are seldom a value.
_FIELDS = """abbreviation account acronym action actual address age amount answer area artist
assigned assignee attribute author balance body brand budget building by capital category chapter
city class client code color colour column comment company contact content continent cost count
country course currency customer date day deadline definition degree department dept description
detail discount division domain due duration email employee english error event example explanation
feature field french from gender genre german grade group habitat id ingredient input invoice issue
item job key kind label language level link location mail manufacturer material meaning message
method metric mobile model month name nationality note number occupation option order output owner
parameter payment percent period person phone place position postcode price priority product project
prompt property purpose qty quantity quarter question rate rating reason ref reference region remark
requirement response responsibility result revenue role room rule salary score setting sex shift
site size sku source spanish species state status step stock street subject subtotal summary
supplier surname symbol synonym tag target task tax team telephone term text time title to tool
topic total translation type unit url user username value vat vendor version website week weight
word year zip
antwort beschreibung betrag datum frage kunde lieferant ort preis stadt summe wert
montant nom pays prix réponse valeur ville ciudad descripción fecha nombre precio pregunta respuesta
名称 姓名 日期 金额 问题 答案 说明 名前 質問 回答 вопрос ответ название описание"""
_ABOUT_LABELS = ("value", "description", "details", "definition", "meaning")
_FIELD_WORDS = {word + plural for word in _FIELDS.split() for plural in ("", "s")}


@attrs.define
class Line:
    """A row that has text, or the part of it that belongs to one table.

    Attributes:
        cells: The text by column, without empty cells. A merged cell is in its first column.
        ends: The last column of each merged cell, by its first.
        bold: The columns in which it stands out, by bold type or by staying in view.
        declared: The columns that the file says it is the header of.
        apart: Whether blank rows come before it.
    """

    number: int
    cells: dict[int, str]
    ends: dict[int, int] = attrs.Factory(dict)
    bold: Collection[int] = ()
    declared: Collection[int] = ()
    apart: bool = False

    @property
    def is_bold(self) -> bool:
        return all(column in self.bold for column in self.cells)

    @property
    def end(self) -> int:
        """Its last column."""
        return self.covered(max(self.cells))[-1]

    def covered(self, column: int) -> range:
        """The columns of the cell that starts in this one."""
        return range(column, self.ends.get(column, column) + 1)


@lru_cache(4096)
def kind_of(cell: str) -> str:
    """The name of a group of `_KINDS`, or "word". A unit or a link in brackets does not count."""
    match = _KINDS.fullmatch(cell[:80].partition(" (")[0])
    return str(match.lastgroup) if match else "word"


def kind_in(column: int, lines: Sequence[Line]) -> str:
    """The kind of nearly all the values in a column, or "" if they are mixed."""
    kinds = Counter(map(kind_of, _values(column, lines)))
    del kinds["blank"]
    return next((kind for kind, count in kinds.items() if count >= 0.8 * kinds.total()), "")


def _values(column: int, lines: Sequence[Line]) -> list[str]:
    return [line.cells[column] for line in lines if column in line.cells]


def is_field(cell: str) -> bool:
    """Whether it reads like the name of a column or of a form's field, as "Unit price" does."""
    words = _WORD.findall(cell[:80].partition(" (")[0])
    is_usual = 0 < len(words) <= 3 and words[-1].lower() in _FIELD_WORDS
    return is_usual or cell.endswith((":", "："))


def has_numbers(line: Line) -> bool:
    """Years may name columns; other numbers are data."""
    return any(kind_of(c) == "number" and not _YEAR.fullmatch(c) for c in line.cells.values())


def contrasts(line: Line, below: Sequence[Line]) -> set[str]:
    """The cells that are of another kind than the values below them, as a word above numbers."""
    years = [int(cell) for cell in line.cells.values() if _YEAR.fullmatch(cell)]
    in_order = {b - a for a, b in pairwise(years)} in ({1}, {-1}, {5}, {10})
    found = set()
    for column, cell in line.cells.items():
        kind = "year" if in_order and _YEAR.fullmatch(cell) else kind_of(cell)
        under = kind_of(next(iter(_values(column, below)), ""))
        if kind != "blank" and under not in (kind, "word"):
            found |= {cell} if kind_in(column, below) not in (kind, "word", "") else set()
    return found


def likenesses(line: Line, others: Sequence[Line]) -> int:
    """How many cells look like values of their columns: they recur, or are dates among dates."""
    count = 0
    for column, cell in line.cells.items():
        values, kind = _values(column, others), kind_of(cell)
        if _YEAR.fullmatch(cell):
            count += 2 * sum(bool(_YEAR.fullmatch(each)) for each in values) > len(values)
        else:
            count += cell in values or (kind != "word" and kind in map(kind_of, values))
    return count


def is_form(lines: Sequence[Line]) -> bool:
    """Whether labels have their values beside them, so that the first row is no header."""
    first, columns = lines[0], list(lines[0].cells)
    value = first.cells[columns[1]]
    if value.endswith(":") or value.lower() in _ABOUT_LABELS:
        return False
    if is_field(value) and (first.is_bold or contrasts(first, lines[1:])):
        return False

    def has_labels(column: int) -> bool:
        rest = [line for line in lines[1:] if column in line.cells]
        labels = sum(is_field(line.cells[column]) for line in rest)
        is_marked = column in first.bold or first.cells[column].endswith(":")
        return (is_marked and not first.is_bold) or 2 * labels >= max(1, len(rest))

    return all(map(has_labels, columns[::2]))


def is_header(line: Line, below: Sequence[Line], *, expected: bool) -> bool:
    """Whether a row names the columns below it. It is `expected` to at the top of a table."""
    cells, below = list(line.cells.values()), [x for x in below if x.cells != line.cells]
    counts = Counter(column for each in below for column in each.cells)
    columns = {column for column, count in counts.items() if 2 * count >= len(below)}
    covered = {each for column in line.cells for each in line.covered(column)}
    if len(cells) < 2 or not below or 2 * len(covered) < len(columns) or is_form([line, *below]):
        return False
    if (
        below[0].cells.keys() - covered
        and contrasts(below[0], below[1:])
        and not has_numbers(below[0])
    ):
        return False  # a note above the real header
    is_wide = len(columns | set(line.cells)) > 2
    stands_out = line.is_bold and not all(each.is_bold for each in below)
    if stands_out or has_numbers(line):
        return stands_out and (is_wide or not has_numbers(line))
    alike, unlike = likenesses(line, below), len(contrasts(line, below))
    fields = sum(map(is_field, cells[1:]))  # the first cell of a form is such a word too
    if not expected:
        return not alike and min(unlike, len(below)) + fields >= max(2, len(cells) / 2)
    if alike or unlike or fields:
        return unlike + fields > alike
    # Only words. Two columns of them may be a form, unless they look like a list.
    values = _values(max(line.cells), below)
    is_prose = len(values) > 1 and median(map(len, values)) > 2 * len(cells[1]) + 15
    is_long = len(below) >= SAMPLE // 2
    is_from_code = all(cell.islower() and cell.isidentifier() for cell in cells)
    is_even = all(kind_in(column, below) for column in columns)
    is_for_year = bool(_YEAR.fullmatch(cells[1])) and is_field(cells[0])
    is_list = is_even and (is_long or is_from_code or is_for_year)
    return is_prose or is_list or (is_wide and (is_even or is_long or len(cells) % 2 == 1))


def header_size(lines: Sequence[Line]) -> int:
    """How many rows a header at the top of these has: 1, or more if names are in groups."""
    size = 1
    while size + 1 < len(lines) and _is_subheader(*lines[size - 1 : size + 2]):
        size += 1
    return size


def _is_subheader(above: Line, line: Line, below: Line) -> bool:
    """Whether a row continues the header above it.

    The sign is a name above that is followed by empty cells, as a merged cell leaves them, while
    this row names each of those columns.
    """
    named = line.cells.keys() - above.cells.keys()
    groups = [at for at in above.cells if at in line.cells and at + 1 in named]
    if not groups or len(above.cells) < 2 or line.apart or has_numbers(line):
        return False
    is_named = len(groups) > 1 or is_field(above.cells[groups[0]]) or groups[0] in above.ends
    first = min(*above.cells, *line.cells)
    if len({above.cells.get(first), line.cells.get(first)} - {None}) == 1:
        return is_named or not is_form([above, line, below])
    # Either may be a record or a form's field, unless both read like names.
    cells = line.cells.values()
    is_names = contrasts(line, [below]) or 2 * sum(map(is_field, cells)) > len(cells)
    return is_named and bool(is_names) and not any(kind_of(cell) in FIGURES for cell in cells)


def header_rows(rows: Sequence[Sequence[str]], bold: Sequence[Collection[int]]) -> int:
    """How many rows of a table in a document are its header, with any title above that.

    A merged cell is given in each of its columns. `bold` has the bold columns of each row.
    """
    lines = []
    for number, (row, columns) in enumerate(zip(rows[: SAMPLE + 1], bold, strict=False), 1):
        cells = {at: c for at, c in enumerate(row) if c.strip() and (not at or c != row[at - 1])}
        ends = {at: at + 1 for at in cells if row[at] in row[at + 1 : at + 2]}
        lines += [Line(number, cells, ends, columns)] if cells else []
    start = next((at for at, line in enumerate(lines[:3]) if len(line.cells) > 1), None)
    if start is None:  # one column, or titles
        return int(len(lines) > 1 and lines[0].is_bold and not lines[1].is_bold)
    end = start + header_size(lines[start:])
    if end > start + 1 or is_header(lines[start], lines[end:], expected=True):
        return lines[end - 1].number
    return start and lines[start - 1].number
