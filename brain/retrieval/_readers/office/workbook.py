"""What Excel and OpenDocument files record about a sheet, beside the text of its cells."""

from __future__ import annotations

import re
from collections import defaultdict

from brain.retrieval._readers import Outline, linked, tidy
from brain.retrieval._readers.headers import Line
from brain.retrieval._readers.sheets import Declared, Sheet

Cell = tuple[int, int]  # its row, counted from 1, and its column, counted from 0
_CELL = re.compile(r"\$?([A-Z]{1,3})\$?(\d{1,7})$")
_TEXT = r'"((?:[^"]|"")*)"'
_LINK = re.compile(rf"HYPERLINK\(\s*(?:{_TEXT}|[\[.$\w\]]+)\s*(?:[,;]\s*{_TEXT}\s*\)|[,;)])")
PAGE_NUMBER = "\ue001"  # stands for one in a header or footer
_PAGE_OF = re.compile(rf"(?i)(page |seite |página )?{PAGE_NUMBER}( ?\S{{1,3}} ?{PAGE_NUMBER})?")


def position(address: str) -> Cell:
    """The cell at an address such as `C4` or `Prices.$C$4`."""
    letters, row = match.groups() if (match := _CELL.search(address)) else ("A", "1")
    return int(row), sum((ord(c) - 64) * 26**n for n, c in enumerate(reversed(letters))) - 1


def area(address: str) -> tuple[range, range]:
    """The rows and columns of a range such as `B2:D9`."""
    corners = address.split(":")
    (top, left), (bottom, right) = position(corners[0]), position(corners[-1])
    return range(top, bottom + 1), range(left, right + 1)


class Worksheet:
    """Gathers the facts about a sheet, and then reads its rows with them.

    Attributes:
        bold: The columns of each row's bold cells.
        links: The address that a cell leads to.
        tables: Those that the file declares.
        texts: What is on the sheet but not in a cell.
    """

    def __init__(self, name: str, outline: Outline) -> None:
        self.name, self.outline, self.has_picture = name, outline, False
        self.bold: dict[int, set[int]] = defaultdict(set)
        self.links: dict[Cell, str] = {}
        self.tables: list[Declared] = []
        self.texts: list[str] = []
        self._in_view: set[int] = set()
        self._filters: dict[int, range] = {}
        self._labels: dict[Cell, str] = {}
        self._comments: list[tuple[Cell, str, str]] = []

    def keep_in_view(self, row: int) -> None:
        """Note the last of the rows that are frozen, or printed on each page."""
        self._in_view.add(row)

    def filter(self, address: str) -> None:
        """Note a range whose first row has filter buttons."""
        rows, columns = area(address)
        self._filters[rows.start] = columns

    def link_formula(self, cell: Cell, formula: str) -> None:
        """Note the address in a formula that makes a link. One in another cell is read there."""
        if not (match := _LINK.search(formula)):
            if "HYPERLINK(" in formula:
                self.outline.leave_out("the addresses that its formulas put together are not read")
        elif address := (match[1] or "").replace('""', '"'):
            self.links[cell] = "" if address.startswith("#") else address  # a place in the file
            self._labels[cell] = (match[2] or address).replace('""', '"')

    def comment(self, cell: Cell, author: str, text: str) -> None:
        self._comments.append((cell, author.strip(), text.removeprefix(f"{author}:").strip()))

    def chart(self, titles: str) -> None:
        self.texts.append(titles and f"Chart: {titles}")

    def margin(self, text: str) -> None:
        """Note a page's header or footer, without its "Page 1 of 9"."""
        self.texts += (part.strip(" -,|") for part in _PAGE_OF.sub("", text).split("\n"))

    def read(self, lines: list[Line], *, numbered: bool) -> None:
        outline, rows = self.outline, {line.number: line for line in lines}
        outline.place = {"sheet": self.name} if self.name else {}
        for (row, column), label in self._labels.items():  # for formulas with no saved result
            line = rows.setdefault(row, Line(row, {}))
            line.cells = dict(sorted({column: label, **line.cells}.items()))
        sheet = Sheet(outline, numbered=numbered)
        for (row, column), author, text in self._comments:
            about = rows[row].cells.get(column, "")[:80] if row in rows else ""
            whose = (about and f' on "{about}"') + (author and f" by {author}")
            sheet.notes[row, column].append(tidy(f"Comment{whose}: {text}"))
        for (row, column), address in self.links.items():
            if row in rows and column in (cells := rows[row].cells):
                cells[column] = linked(cells[column], address)
        for row, line in rows.items():
            line.bold = set(line.cells) if row in self._in_view else self.bold.get(row, ())
            line.declared = self._filters.get(row, ())
        sheet.read([rows[row] for row in sorted(rows)], self.tables)
        for text in dict.fromkeys(self.texts):
            outline.paragraph(tidy(text))
        if self.has_picture and not rows:
            outline.leave_out(
                f"the pictures on the sheet {self.name!r} are not read; they need OCR"
            )
