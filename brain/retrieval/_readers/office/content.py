"""Fills an outline from anydoc's document, which is alike for all formats.

That has only the text of a sheet's cells. A `Worksheet` holds what else the file says about them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any

from brain.retrieval._readers import Outline, comment_line, linked, ordinal, repeated, struck, tidy
from brain.retrieval._readers.headers import SAMPLE, Line, header_rows
from brain.retrieval._readers.sheets import Declared, Sheet

# Markers from Unicode's private use area. They are put into a file before anydoc converts it, so
# that a place which anydoc does not report can be found in its output.
NEW_SLIDE = "\ue000new slide\ue000"
FIRST_ROW = "\ue000first row\ue000"
HEADER_ROW = "\ue000header row\ue000"  # repeated on each page, or set off by its table's style
PICTURES = "the pictures that fill its pages are not read; they need OCR"
EMBEDDED = "the files that are embedded in it are not read"
CONTROLS = "its form controls are not read"
PAGE_AREA = 300  # in cm²: a picture of half a page or more is likely a scan
_UPRIGHT = re.compile(r"\\mathrm\{([^{}]*)\}")


class Content:
    """One of anydoc's documents, and the outline that it is read into."""

    def __init__(self, document: Any, outline: Outline) -> None:
        self._blocks, self._outline = document.blocks, outline
        self._notes = {note.id: note.blocks for note in document.notes}
        self._numbers = {id: number for number, id in enumerate(self._notes, 1)}
        self._cited: list[str] = []
        self._has_pictures = self._has_text = False

    def read(self, titles: Collection[str] = ()) -> None:
        """Read text or slides. `titles` are the headings that stand above all others."""
        self.read_part(titles)
        if self._has_pictures and not self._has_text:
            self._outline.leave_out(PICTURES)

    def read_part(self, titles: Collection[str] = ()) -> None:
        """Read what may well be only a logo, such as a page's header."""
        outline = self._outline
        for block in self._flat(self._blocks):
            if block.kind == "table":
                self._read_table(block.table)
            elif (text := self._text([block]).replace(HEADER_ROW, "")) == NEW_SLIDE:
                outline.leave_headings()
                outline.place = {"slide": outline.place.get("slide", 0) + 1}
            elif block.kind == "heading":
                outline.heading(0 if text in titles else block.level, text)
            elif block.kind in ("list", "code_block"):
                outline.code(text)
            else:
                outline.paragraph(text)
            self._add_notes(self._cited)
        outline.leave_headings()
        self._add_notes(list(self._notes))

    def _read_table(self, table: Any) -> None:
        """Read a table. anydoc's own count of header rows is a guess, which takes in forms."""
        rows = [row for _, row in self._grid(table)]
        declared = sum(1 for _ in takewhile(lambda row: HEADER_ROW in "".join(row), rows))
        bold = [{at for at, x in enumerate(row) if _is_bold(x)} for row in table.grid[: SAMPLE + 1]]
        rows = [[cell.replace(HEADER_ROW, "") for cell in row] for row in rows]
        self._outline.cells(rows, max(declared, header_rows(rows, bold)))

    def read_sheets(self, sheets: list[Worksheet]) -> None:
        """Read a workbook. Without `sheets`, as for the old formats, its rows have no numbers."""
        name = sheets[0].name if sheets else ""  # anydoc names only several
        lines: dict[str, list[Line]] = {}
        for block in self._blocks:
            if block.kind == "heading":
                name = self._text([block])
            elif block.kind == "table":
                lines.setdefault(" ".join(name.split()), []).extend(self._lines(block.table))
        for sheet in sheets:
            sheet.read(lines.pop(" ".join(tidy(sheet.name).split()), []), numbered=True)
        for name, rest in lines.items():
            Worksheet(name, self._outline).read(rest, numbered=False)

    def _lines(self, table: Any) -> Iterator[Line]:
        """The rows of a sheet that have text."""
        for number, (slots, cells) in enumerate(self._grid(table, is_sheet=True), 1):
            if filled := {at: cell for at, cell in enumerate(cells) if cell}:
                covered = ((x.origin_col, at) for at, x in enumerate(slots) if x.cell is None)
                yield Line(number, filled, {first: at for first, at in covered if first != at})

    def _flat(self, blocks: Iterable[Any]) -> Iterator[Any]:
        """The blocks, with quotes and layout tables replaced by the blocks inside them."""
        for block in blocks:
            if block.kind == "block_quote":
                yield from self._flat(block.blocks)
            elif block.kind == "table" and block.table.kind == "layout":
                cells = (slot.cell for row in block.table.grid for slot in row if slot.cell)
                yield from self._flat(each for cell in cells for each in cell.blocks)
            else:
                yield block

    def _add_notes(self, ids: list[str]) -> None:
        """Add these footnotes as paragraphs, each only once."""
        for id in ids:  # a note may cite another, which joins the list
            if id in self._notes:
                text = self._text(self._notes.pop(id))
                self._outline.paragraph(text and f"[^{self._numbers[id]}]: {text}")
        self._cited = []

    def _grid(self, table: Any, *, is_sheet: bool = False) -> Iterator[tuple[Any, list[str]]]:
        """Each row's slots and their texts. A merged cell is repeated in each of its rows.

        It is repeated in its columns too, unless it is on a sheet or fills the whole row.
        """
        rows: list[list[str]] = []
        for slots in table.grid:
            is_spread = not (is_sheet or _is_banner(slots))
            rows.append(row := [])
            for column, slot in enumerate(slots):
                if (cell := slot.cell) is not None:
                    text = self._text(cell.blocks)
                    row.append(text.replace(FIRST_ROW, "").strip() if is_sheet else text)
                elif is_spread or slot.origin_col == column:
                    row.append(repeated(rows[slot.origin_row][slot.origin_col]))
                else:
                    row.append("")
            self._outline.count_unpacked(len(row) + sum(map(len, row)))
            yield slots, row

    def _text(self, blocks: Iterable[Any]) -> str:
        return tidy("\n".join(filter(None, map(self._block, blocks)))).strip("\n").rstrip()

    def _block(self, block: Any) -> str:
        if block.kind == "list":
            return "\n".join(self._items(block.list))
        if block.kind == "table":
            return "\n".join(" | ".join(row) for _, row in self._grid(block.table))
        if block.kind == "math":
            return _formula(block.text)
        return block.text or self._text(block.blocks or ()) or self._line(block.content or ())

    def _items(self, items: Any) -> Iterator[str]:
        for number, item in enumerate(items.items, items.start):
            mark = "-" if items.marker == "bullet" else f"{ordinal(number, items.marker)}."
            if text := self._text(item.blocks):
                yield f"{item.marker_label or mark} {text}".replace("\n", "\n  ")

    def _line(self, inlines: Iterable[Any]) -> str:
        runs = groupby(inlines, lambda inline: bool(inline.style and inline.style.strike))
        texts = ((strike, "".join(map(self._inline, run))) for strike, run in runs)
        return "".join(struck(text) if strike else text for strike, text in texts)

    def _inline(self, inline: Any) -> str:
        match inline.kind:
            case "link":
                text = self._line(inline.content)
                return linked(text, inline.target.value if inline.target.kind == "external" else "")
            case "note_ref" if inline.note_id in self._numbers:
                self._cited.append(inline.note_id)
                return f"[^{self._numbers[inline.note_id]}]"
            case "math":
                return _formula(inline.text)
            case "line_break":
                return "\n"
            case "checkbox":
                return "[x] " if inline.checked else "[ ] "
            case "image":
                self._has_pictures = True
                return f"[Image: {inline.alt}]" if inline.alt else ""
        self._has_text = self._has_text or bool((inline.text or "").strip())
        return inline.text or ""


def _is_banner(slots: list[Any]) -> bool:
    """Whether one cell fills the whole row."""
    return bool(slots) and slots[0].cell is not None and slots[0].cell.col_span == len(slots)


def mark_row(row: Any, marker: str, tag: str = "{*}t") -> None:
    """Put a marker before the text of a table's row, which is in elements of this `tag`."""
    if row is not None and (text := row.find(f".//{tag}")) is not None:
        text.text = marker + (text.text or "")


def _is_bold(slot: Any) -> bool:
    blocks = slot.cell.blocks if slot.cell else ()
    runs = [run for block in blocks for run in block.content or () if (run.text or "").strip()]
    is_heading = any(block.kind == "heading" for block in blocks)
    return is_heading or (bool(runs) and all(run.style and run.style.bold for run in runs))


def _formula(latex: str) -> str:
    plain = _UPRIGHT.sub(lambda match: " " * match[1][:1].isalpha() + match[1], latex)
    return f"${plain.strip()}$"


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
        in_view: The last of the rows that are frozen, and of those printed on each page.
    """

    def __init__(self, name: str, outline: Outline) -> None:
        self.name, self.outline, self.has_picture = name, outline, False
        self.bold: dict[int, set[int]] = defaultdict(set)
        self.links: dict[Cell, str] = {}
        self.tables: list[Declared] = []
        self.texts: list[str] = []
        self.in_view: set[int] = set()
        self._filters: dict[int, range] = {}
        self._labels: dict[Cell, str] = {}
        self._comments: list[tuple[Cell, str, str]] = []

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
            sheet.notes[row, column].append(tidy(comment_line(text, author, about)))
        for (row, column), address in self.links.items():
            if row in rows and column in (cells := rows[row].cells):
                cells[column] = linked(cells[column], address)
        for row, line in rows.items():
            line.bold = set(line.cells) if row in self.in_view else self.bold.get(row, ())
            line.declared = self._filters.get(row, ())
        sheet.read([rows[row] for row in sorted(rows)], self.tables)
        for text in dict.fromkeys(self.texts):
            outline.paragraph(tidy(text))
        if self.has_picture and not rows:
            pictures = f"the pictures on the sheet {self.name!r}"
            outline.leave_out(f"{pictures} are not read; they need OCR")
