"""Reads an Excel file."""

from __future__ import annotations

import re

from brain.retrieval._readers import Outline
from brain.retrieval._readers.office.content import FIRST_ROW, Content
from brain.retrieval._readers.office.package import (
    Package,
    attribute,
    shift_run,
)

# Sheets may be large, so they are edited with regular expressions and not parsed.
_HIDDEN = re.compile(rb'(<(?:\w+:)?(?:row|col)\b[^<>]*?) hidden="(?:1|true)"')
_SHEET_START = re.compile(rb'<(\w+:|)sheetData>(?=\s*<\1row [^<>]*?\br=")')
_MARKER_ROW = (
    rb'\g<0><\1row r="1"><\1c r="A1" t="str"><\1v>%b</\1v></\1c></\1row>' % FIRST_ROW.encode()
)
_UNCOMPUTED = re.compile(
    rb'<c (?![^<>]*t="str")[^<>]*><f\b[^<>]*>[^<>]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def read_excel(package: Package, outline: Outline) -> None:
    """Read an Excel file, with its sheets' names, its rows' numbers and its hidden rows.

    anydoc drops empty rows at the top, so a row that says `FIRST_ROW` keeps the numbers right.
    """
    main = package.main()
    if main.endswith(".bin"):  # an .xlsb, whose parts are not XML
        outline.leave_out("an .xlsb loses its rows' numbers and what is hidden; save it as .xlsx")
        Content(package.convert("xlsx"), outline).read_sheets("", numbered=False)
        return
    shown = []
    for sheet in package.xml(main).iterfind("{*}sheets/{*}sheet"):
        if sheet.get("state", "visible") == "visible":
            shown.append(sheet.get("name"))
        else:
            outline.leave_out(f"the sheet {sheet.get('name')!r} is hidden")
    for name in package.related(main, "worksheet"):
        cells = package.parts[name]
        if _UNCOMPUTED.search(cells):
            outline.leave_out("some formulas have no saved result; open it and save it again")
        if package.related(name, "comments"):
            outline.leave_out("the comments on its cells are not read")
        package.parts[name] = _SHEET_START.sub(_MARKER_ROW, _HIDDEN.sub(rb"\1", cells), count=1)
    for name in package.related(main, "sharedStrings"):
        for run in package.xml(name).iter("{*}r"):
            if (shift := attribute(run.find("{*}rPr/{*}vertAlign"), "val")).endswith("script"):
                shift_run(run, up=shift == "superscript")
    Content(package.convert("xlsx"), outline).read_sheets("".join(shown[:1]), numbered=True)
