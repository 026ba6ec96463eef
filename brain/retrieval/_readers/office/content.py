"""Fills an outline from anydoc's document, which is alike for all formats."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any

from brain.retrieval._readers import Outline, linked, ordinal, repeated, struck, tidy
from brain.retrieval._readers.headers import SAMPLE, Line, header_rows
from brain.retrieval._readers.office.workbook import Worksheet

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
    """Fills an outline from anydoc's document, which is alike for all formats."""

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
        rows = self._cells(table)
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
        """The rows of a sheet that have text. A merged cell is repeated in each of its rows."""
        merged: dict[tuple[int, int], str] = {}
        for row, slots in enumerate(table.grid):
            line = Line(row + 1, {})
            for column, slot in enumerate(slots):
                if (cell := slot.cell) is not None:
                    text = self._text(cell.blocks).replace(FIRST_ROW, "").strip()
                    if cell.row_span > 1:
                        merged[row, column] = repeated(text)
                elif slot.origin_col == column:
                    text = merged.get((slot.origin_row, column), "")
                else:
                    text, line.ends[slot.origin_col] = "", column
                if text:
                    line.cells[column] = text
            self._outline.count_unpacked(len(slots) + sum(map(len, line.cells.values())))
            if line.cells:
                yield line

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

    def _cells(self, table: Any) -> list[list[str]]:
        """A merged cell's text is repeated in each of its rows and columns."""
        rows: list[list[str]] = []
        for slots in table.grid:
            fill = not _is_banner(slots)
            rows.append(row := [])
            for column, slot in enumerate(slots):
                if (cell := slot.cell) is not None:
                    row.append(self._text(cell.blocks))
                elif slot.origin_col == column or fill:
                    row.append(repeated(rows[slot.origin_row][slot.origin_col]))
                else:
                    row.append("")
            self._outline.count_unpacked(len(row) + sum(map(len, row)))
        return rows

    def _text(self, blocks: Iterable[Any]) -> str:
        return tidy("\n".join(filter(None, map(self._block, blocks)))).strip("\n").rstrip()

    def _block(self, block: Any) -> str:
        if block.kind == "list":
            return "\n".join(self._items(block.list))
        if block.kind == "table":
            return "\n".join(" | ".join(row) for row in self._cells(block.table))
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
