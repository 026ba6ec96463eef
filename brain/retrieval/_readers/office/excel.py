"""Reads an Excel file: its cells, what it records of their layout, and what lies over them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from html import unescape
from itertools import islice, product
from typing import Any

from brain.retrieval._readers import Outline, linked
from brain.retrieval._readers.office.content import (
    CONTROLS,
    FIRST_ROW,
    PAGE_NUMBER,
    Content,
    Worksheet,
    area,
    position,
)
from brain.retrieval._readers.office.package import (
    Package,
    attribute,
    parse_xml,
    shift_run,
    text_in,
    value_of,
)

# The cells may be many, so they are searched and edited with regular expressions, and not parsed.
_CELLS = re.compile(rb"<(\w+:|)sheetData>.*</\1sheetData>", re.DOTALL)
_HIDDEN = re.compile(rb'(<(?:\w+:)?(?:row|col)\b[^<>]*?) hidden="(?:1|true)"')
_SHEET_START = re.compile(rb'<(\w+:|)sheetData>(?=\s*<\1row [^<>]*?\br=")')
_MARKER_ROW = (
    rb'\g<0><\1row r="1"><\1c r="A1" t="str"><\1v>%b</\1v></\1c></\1row>' % FIRST_ROW.encode()
)
_UNCOMPUTED = re.compile(
    rb'<c (?![^<>]*t="str")[^<>]*><f\b[^<>]*>(?!HYPERLINK)[^<>]*</f>(?:<v ?/>|<v></v>)?</c>'
)
_STYLED = rb' r="([A-Z]+\d+)"[^<>]*? s="(?:%b)"[^<>/]*>'
_LINK_FORMULA = re.compile(rb' r="([A-Z]+\d+)"[^<>]*>\s*<(?:\w+:)?f\b[^<>]*>([^<>]*)')
_CONTROL = re.compile(rb'ObjectType="(?!Note|Pict|Checkbox)')
_MARGIN_CODE = re.compile(r'&(?:(&)|"[^"]*"|K[\w+-]{6}|\d+|([LCR])|([PN])|[A-Z])')


def read_excel(package: Package, outline: Outline) -> None:
    main = package.main()
    if main.endswith(".bin"):  # an .xlsb, whose parts are not XML
        outline.leave_out("an .xlsb loses all but the text of its visible cells; save it as .xlsx")
        Content(package.convert("xlsx"), outline).read_sheets([])
        return
    sheets, bold = [], b"|".join(_bold_styles(package, main))
    print_titles = {
        each.get("localSheetId"): re.search(r":\$(\d+)", each.text or "")
        for each in package.xml(main).iterfind(".//{*}definedName[@name='_xlnm.Print_Titles']")
    }
    names = package.links(main)
    for index, entry in enumerate(package.xml(main).iterfind("{*}sheets/{*}sheet")):
        name = names.get(attribute(entry, "id"), "")
        if entry.get("state", "visible") != "visible":
            outline.leave_out(f"the sheet {entry.get('name')!r} is hidden")
        elif name in package.parts:
            sheets.append(sheet := Worksheet(entry.get("name", ""), outline))
            if title := print_titles.get(str(index)):
                sheet.in_view.add(int(title[1]))
            _read_cells(package, name, sheet, bold)
            _read_comments(package, name, sheet)
            _read_drawings(package, name, sheet)
            _read_layout(package, name, sheet)
    for run in package.elements(main, "sharedStrings", ".//{*}r"):
        if (shift := value_of(run, "{*}rPr/{*}vertAlign")).endswith("script"):
            shift_run(run, up=shift == "superscript")
    Content(package.convert("xlsx"), outline).read_sheets(sheets)


def _bold_styles(package: Package, main: str) -> Iterator[bytes]:
    """The numbers of the cell styles that have a bold font."""
    for styles in package.elements(main, "styles"):
        marks = (font.find("{*}b") for font in styles.iterfind("{*}fonts//{*}font"))
        is_bold = (b is not None and b.get("val") not in ("0", "false") for b in marks)
        fonts = {str(number) for number, each in enumerate(is_bold) if each}
        for number, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
            if style.get("fontId") in fonts:
                yield b"%d" % number


def _read_cells(package: Package, name: str, sheet: Worksheet, bold: bytes) -> None:
    """Note the bold cells and the links in formulas, and show the hidden rows and columns.

    anydoc drops empty rows and columns before the first cell, so `FIRST_ROW` is put in A1.
    """
    cells = package.parts[name]
    if _UNCOMPUTED.search(cells):
        sheet.outline.leave_out("some formulas have no saved result; open it and save it again")
    for address in re.findall(_STYLED % bold, cells) if bold else ():
        row, column = position(address.decode())
        sheet.bold[row].add(column)
    for address, formula in _LINK_FORMULA.findall(cells) if b"HYPERLINK" in cells else ():
        sheet.link_formula(position(address.decode()), unescape(formula.decode(errors="replace")))
    package.parts[name] = _SHEET_START.sub(_MARKER_ROW, _HIDDEN.sub(rb"\1", cells), count=1)


def _read_layout(package: Package, name: str, sheet: Worksheet) -> None:
    """Note the tables, filters, frozen rows and links, and the pages' headers and footers."""
    root, links = parse_xml(_CELLS.sub(b"", package.parts[name], count=1)), package.links(name)
    for table in package.elements(name, "table"):
        sheet.tables.append((*area(table.get("ref", "")), table.get("headerRowCount") != "0"))
    for each in root.iterfind("{*}autoFilter"):
        sheet.filter(each.get("ref", ""))
    for pane in root.iterfind("{*}sheetViews/{*}sheetView/{*}pane"):
        if pane.get("state", "").startswith("frozen"):
            sheet.in_view.add(int(float(pane.get("ySplit", 0))))
    for link in root.iterfind("{*}hyperlinks/{*}hyperlink"):
        address = links.get(attribute(link, "id"))
        if address and not address.startswith("#"):  # a place in the file
            address += f"#{link.get('location')}" if link.get("location") else ""
            rows, columns = area(link.get("ref", ""))
            for cell in islice(product(rows[:100], columns[:100]), 100):
                sheet.links[cell] = address
    for margin in root.iterfind("{*}headerFooter/*"):
        sheet.margin(_MARGIN_CODE.sub(_decoded, margin.text or ""))


def _decoded(code: re.Match[str]) -> str:
    """The text for a code in a header: an ampersand, a new section, a page number, or a font."""
    return code[1] or ("\n" if code[2] else PAGE_NUMBER if code[3] else "")


def _read_comments(package: Package, name: str, sheet: Worksheet) -> None:
    """A thread is also saved as a plain comment, for older programs. It is read only once."""
    people = package.elements(package.main(), "person", "*")
    names, threads = {each.get("id"): each.get("displayName", "") for each in people}, set()
    for each in package.elements(name, "threadedComment", "{*}threadedComment"):
        threads.add(cell := position(each.get("ref", "")))
        sheet.comment(cell, names.get(each.get("personId"), ""), each.findtext("{*}text", ""))
    for root in package.elements(name, "comments"):
        authors = {str(n): each.text or "" for n, each in enumerate(root.iter("{*}author"))}
        for each in root.iter("{*}comment"):
            if (cell := position(each.get("ref", ""))) not in threads:
                sheet.comment(cell, authors.get(each.get("authorId"), ""), text_in(each))


def _read_drawings(package: Package, name: str, sheet: Worksheet) -> None:
    """Read text boxes, diagrams and the titles of charts, whose figures are in the cells."""
    states = b"".join(package.parts[part] for part in package.related(name, "ctrlProp"))
    for part in package.related(name, "vmlDrawing"):
        # anydoc reads checkboxes, but misses a tick that is recorded only with the other states.
        is_missed = b'checked="Checked"' in states and b"Checked>" not in package.parts[part]
        if is_missed or _CONTROL.search(package.parts[part]):
            sheet.outline.leave_out(CONTROLS)
        if is_missed:
            del package.parts[part]
    for part in package.related(name, "drawing"):
        root, links = package.xml(part), package.links(part)
        sheet.has_picture |= root.find(".//{*}pic") is not None
        for anchor in sorted(root, key=_corner):
            for shape in anchor.iter("{*}sp"):
                if next(shape.iterancestors("{*}Fallback"), None) is None:  # "update your Excel"
                    text = _paragraphs(shape)
                    for link in shape.iter("{*}hlinkClick"):
                        text = linked(text, links.get(attribute(link, "id"), ""))
                    sheet.texts.append(text)
        sheet.texts += map(_paragraphs, package.elements(part, "diagramData"))
        for chart in package.elements(part, "chart"):
            sheet.chart(_paragraphs(chart))


def _corner(anchor: Any) -> list[int]:
    return [int(anchor.findtext(f".//{{*}}from/{{*}}{each}") or 0) for each in ("row", "col")]


def _paragraphs(element: Any) -> str:
    return "\n".join(filter(None, map(text_in, element.iter("{*}p"))))
