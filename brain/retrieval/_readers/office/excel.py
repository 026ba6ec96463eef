"""Excel files: with the name of each sheet, the numbers of rows, and rows that a filter hides."""

from __future__ import annotations

import re

from brain.retrieval._readers.inline import shifted
from brain.retrieval._readers.office.content import FIRST_ROW, Content
from brain.retrieval._readers.office.package import Package, attribute
from brain.retrieval._readers.outline import Outline

# Sheets may be large, so they are changed as text.
_HIDDEN = re.compile(rb'(<(?:\w+:)?(?:row|col)\b[^<>]*?) hidden="(?:1|true)"')
_TOP = re.compile(rb'<(\w+:|)sheetData>(?=\s*<\1row [^<>]*?\br=")')
_ROW = rb'\g<0><\1row r="1"><\1c r="A1" t="str"><\1v>%b</\1v></\1c></\1row>' % FIRST_ROW.encode()
_UNCOMPUTED = re.compile(
    rb'<c (?![^<>]*t="str")[^<>]*><f\b[^<>]*>[^<>]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def read(package: Package, outline: Outline) -> None:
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
        package.parts[name] = _TOP.sub(_ROW, _HIDDEN.sub(rb"\1", cells), count=1)
    for name in package.related(main, "sharedStrings"):
        for run in package.xml(name).iter("{*}r"):
            if (shift := attribute(run.find("{*}rPr/{*}vertAlign"), "val")).endswith("script"):
                for text in run.iterfind("{*}t"):
                    text.text = shifted(text.text or "", up=shift == "superscript")
    Content(package.convert("xlsx"), outline).read_sheets("".join(shown[:1]), numbered=True)
