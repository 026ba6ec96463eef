"""Tells a table's header from a record, and from the first row of a form.

A first row is a header unless it has values as the rows below do, or starts a form. A later row
needs a sign: bold type, usual column words, or a word above a column of figures.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise

import attrs

SAMPLE = 20  # how many rows show what a column holds
SHORT_FORM, LONG_FORM = 15, 100  # in rows; a long form is known by its mixed values
FIGURES = ("number", "date", "period", "measure")
COLONS = (":", "：")
_YEAR = re.compile(r"(19|20)\d\d")
_PLAIN_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*")
_KINDS = re.compile(
    r"(?P<blank>\W*|n/?a|nan|null|none|nil|tb[acd]|unknown|missing|pending|absent|free|#.*[!?A])"
    r"|(?P<date>\d{1,4}([-/.])\d\d?\3\d{1,4}([ T][\d:.+-]+Z?)?)"
    r"|(?P<period>\d{1,4}[-–/]\d{1,4})"  # 2024-01, 15-64
    r"|(?P<number>\W*\d[\d\W]*)"  # also a price, a percentage or a time
    r"|(?P<address>\S+(@|://)\S+)"
    r"|(?P<measure>\W*\d[\d\W]*[^\W\d]+[\d\W]*)",  # 5 kg, 3 May 2024
    re.IGNORECASE,
)
_COMPANY = re.compile(r".+ (Ltd|Limited|Inc|LLC|plc|GmbH|AG|SARL|SAS|S\.?[AL]|B\.?V|AB|Oy)\.?")
_WORD = re.compile(r"[A-Z]?[a-z]+(?![^\W\d_A-Z])|[^\W\d_]+")  # also in camelCase and snake_case
# Words that name a column or label a form's field, and that are seldom a value.
_USUAL = """abbreviation account acronym action actual address age amount answer area artist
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
data default first last page shipping town
abteilung antwort beschreibung betrag datum firma frage kunde lieferant menge mitarbeiter nachname
nummer ort preis raum stadt summe umsatz vorname wert
définition montant nom pays prénom prix réponse terme valeur ville
apellido ciudad descripción fecha nombre precio pregunta respuesta
名称 姓名 日期 金额 问题 答案 说明 名前 氏名 部署 質問 回答 вопрос ответ название описание"""
_USUAL_WORDS = {word + plural for word in _USUAL.split() for plural in ("", "s")}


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
    kinds = Counter(map(kind_of, values_in(column, lines[:SAMPLE])))
    del kinds["blank"]
    return next((kind for kind, count in kinds.items() if count >= 0.8 * kinds.total()), "")


def values_in(column: int, lines: Sequence[Line]) -> list[str]:
    return [line.cells[column] for line in lines if column in line.cells]


@lru_cache(4096)
def is_usual(cell: str) -> bool:
    """Whether it is a usual name of a column or field: "Unit price", but not "Acme Company"."""
    words = _WORD.findall(cell[:80].partition(" (")[0])
    if not 0 < len(words) <= 3:
        return False
    is_proper = " " in cell and words[-1].istitle()
    return all(word.lower() in _USUAL_WORDS for word in (words if is_proper else words[-1:]))


def has_labels(column: int, lines: Sequence[Line]) -> bool:
    """Whether half of a column reads like a form's labels. Any table may have totals."""
    cells = [cell for cell in values_in(column, lines) if "total" not in cell.lower()]
    labels = [is_usual(cell) or cell.endswith(COLONS) for cell in cells]
    return any(labels[1:] or labels) and 2 * sum(labels) >= len(labels)


def has_numbers(line: Line) -> bool:
    """Years may name columns; other plain numbers are data."""
    return any(_PLAIN_NUMBER.fullmatch(c) and not _YEAR.fullmatch(c) for c in line.cells.values())


def _in_steps(numbers: list[int]) -> bool:
    return {b - a for a, b in pairwise(numbers)} in ({1}, {-1}, {5}, {10})


def _year_names(line: Line, below: Sequence[Line]) -> list[int]:
    """The columns that are named by a year: one of a series, or above figures of other sizes."""
    years = {at: int(cell) for at, cell in line.cells.items() if _YEAR.fullmatch(cell)}
    if _in_steps(list(years.values())):
        return list(years)
    if not is_usual(next(iter(line.cells.values()))):
        return []
    return [at for at in years if 4 not in map(len, values_in(at, below))]


def _shape(cell: str) -> str:
    """A value's kind, but for a number its sign, such as "%"."""
    if kind_of(cell) != "number":
        return kind_of(cell)
    return "year" if _YEAR.fullmatch(cell) else re.sub(r"[-\d.,]", "", cell)


def is_record(line: Line, below: Sequence[Line]) -> bool:
    """Whether it has plain numbers, or a date, price or address like most of those below it."""
    if has_numbers(line):
        return True
    for at in line.cells.keys() - _year_names(line, below):
        if kind_of(line.cells[at]) not in ("word", "blank", "measure"):
            shapes = list(map(_shape, values_in(at, below[:SAMPLE])))
            if 2 * shapes.count(_shape(line.cells[at])) > len(shapes):
                return True
    return False


def names_figures(line: Line, below: Sequence[Line]) -> bool:
    """Whether it has a word, a month or a year above an even column of figures or addresses."""
    years = _year_names(line, below)
    return any(
        kind_in(at, below) in (*FIGURES, "address")
        if kind_of(cell) == "word"
        else (at in years or kind_of(cell) in ("date", "period")) and kind_in(at, below) == "number"
        for at, cell in line.cells.items()
    )


def has_signs(lines: Sequence[Line]) -> bool:
    """Whether the first row's words show a header: they are usual ones, or are above figures."""
    if len(lines) < 2 or is_record(line := lines[0], below := lines[1:SAMPLE]):
        return False
    first, *rest = map(is_usual, line.cells.values())
    return (first and 2 * sum(rest) >= len(rest) > 0) or names_figures(line, below)


def stands_out(line: Line, below: Sequence[Line]) -> bool:
    """Whether bold type sets it off as a header. A form's first field may be bold too."""
    if not line.is_bold or all(each.is_bold for each in below):
        return False
    if len(line.cells) != 2 or any(x.cells.keys() - line.cells.keys() for x in below):
        return True
    (at, label), (end, value) = line.cells.items()
    is_marked = label.endswith(COLONS) and not value.endswith(COLONS)
    is_mixed = has_labels(at, [line, *below]) and not (is_usual(value) or kind_in(end, below))
    return not (is_marked or is_mixed or has_numbers(line))


def is_form(first: Line, below: Sequence[Line]) -> bool:
    """Whether the rows are labels with their values beside them, in two or four columns."""
    lines, columns, cells = [first, *below], list(first.cells), list(first.cells.values())
    marked = [at in first.bold or first.cells[at].endswith(COLONS) for at in columns]
    labels, values = columns[::2], cells[1::2]
    is_wider = 2 * sum(not x.cells.keys() <= first.cells.keys() for x in below) > len(below)
    if all(marked[::2]) and not any(marked[1::2]):
        return True
    if len(columns) not in (2, 4) or is_wider:
        return False
    texts = [values_in(at, lines) for at in labels]
    has_repeats = any(len(set(each)) < 0.8 * len(each) for each in texts)
    is_letters = all(len(cell) == 1 and cell.isascii() for cell in cells)  # Q, A
    if all(map(is_usual, values)) or is_letters or has_repeats or len(lines) > LONG_FORM:
        return False
    is_spaced = len(below) == 1 and below[0].apart  # two fields, with a blank row between
    has_usual = any(map(is_usual, values))
    is_above_figures = not is_spaced and names_figures(first, below)
    if all(has_labels(at, lines) for at in labels) or any(map(_COMPANY.fullmatch, values)):
        return not (has_usual and is_above_figures)
    has_figures = any(kind_of(cell) == "number" for each in texts for cell in each)
    # Names as a program writes them, above values that are no such names.
    is_from_code = all(map(_is_code, cells)) and (
        len(cells) == 4 or not all(map(_is_code, texts[0]))
    )
    if has_usual or is_above_figures or has_figures or is_from_code:
        return False
    kinds = {kind_of(cell) for at in columns[1::2] for cell in values_in(at, below)} - {"blank"}
    is_mixed = len(kinds) > 2 or not all(kind_in(at, below) for at in columns[1::2])
    is_sentence = len(values) == 1 and values[0].count(" ") > 5
    is_short = len(lines) <= (SHORT_FORM if len(cells) == 2 else 3)  # few forms have four columns
    return is_short or is_mixed or is_sentence


def _is_code(cell: str) -> bool:
    return cell.islower() and cell.isidentifier()


def is_first_header(line: Line, below: Sequence[Line]) -> bool:
    """Whether a table's first row is its header, as it is unless something shows otherwise."""
    if not below or 2 * len(line.cells) + 2 * len(line.ends) < len(below[0].cells):
        return False
    return stands_out(line, below) or not (is_record(line, below) or is_form(line, below))


def header_size(lines: Sequence[Line]) -> int:
    """How many rows a header at the top of these has: 1, or more if names are in groups."""
    size = 1
    while size + 1 < len(lines) and _is_subheader(lines[:size], lines[size:][:SAMPLE]):
        size += 1
    return size


def _is_subheader(header: Sequence[Line], lines: Sequence[Line]) -> bool:
    """Whether the first of `lines` continues the header, by naming each column of a group.

    A group's name is merged, repeated, or followed by an empty cell.
    """
    above, (line, *below), cells = header[-1], lines, lines[0].cells
    if line.apart or (len(header) == 1 and has_numbers(above)):
        return False
    if len(header) > 1 and not any(cells.keys() & each.cells.keys() for each in header):
        return not has_numbers(line)  # the names of the columns on the left, as pandas has them
    groups = [
        at
        for at, name in above.cells.items()
        if at in cells and at + 1 in cells and above.cells.get(at + 1, name) == name
    ]
    is_merged = any(at in above.ends or at + 1 in above.cells for at in groups)
    if is_merged and all(at in line.bold and at not in below[0].bold for at in groups):
        return True
    if not groups or is_record(line, below):
        return False
    first = min(*above.cells, *cells)
    if len({above.cells.get(first), cells.get(first)} - {None}) == 1:
        return True
    # With a first cell of its own, the row may be a record, or a header below a form's field.
    is_group = is_merged or len(groups) > 1 or is_usual(above.cells[groups[0]])
    return is_group and has_signs(lines)


def header_rows(rows: Sequence[Sequence[str]], bold: Sequence[Collection[int]]) -> int:
    """How many rows of a table in a document are its header, with any title above that.

    A merged cell is given in each of its columns. `bold` has the bold columns of the first rows.
    """
    lines = []
    for number, row in enumerate(rows[: LONG_FORM + 1]):
        if cells := {at: cell.strip() for at, cell in enumerate(row) if cell.strip()}:
            lines.append(Line(number + 1, cells, bold=bold[number] if number < len(bold) else ()))
    start = next((n for n, x in enumerate(lines[:3]) if len(set(x.cells.values())) > 1), None)
    if start is None:  # one column, or titles
        return int(len(lines) > 1 and stands_out(lines[0], lines[1:2]))
    end = start + header_size(lines[start:])
    _, *rest = lines[start].cells.values()
    is_series = len(rest) > 2 and _in_steps([int(c[:9]) if c.isdecimal() else 0 for c in rest])
    if end > start + 1 or is_series or is_first_header(lines[start], lines[end:]):
        return lines[end - 1].number
    return start and lines[start - 1].number
