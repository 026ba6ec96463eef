"""Reads Word, PowerPoint, Excel, OpenDocument, RTF and EPUB files, with anydoc.

anydoc converts them all to one kind of document, from which `Content` fills the outline. But it
passes over some things, such as comments, exponents and where a slide begins. So the function for
each format first writes those into a copy of the file, as plain text, or notes them beside it.
"""

from __future__ import annotations

import re
from typing import Any

from brain._files.text import UnreadableError
from brain._values.checks import import_extra
from brain.retrieval._readers import Outline, shifted
from brain.retrieval._readers.office.content import CONTROLS, EMBEDDED, Content
from brain.retrieval._readers.office.excel import read_excel
from brain.retrieval._readers.office.opendocument import read_opendocument
from brain.retrieval._readers.office.package import Package, sibling_tag, text_in
from brain.retrieval._readers.office.powerpoint import read_powerpoint
from brain.retrieval._readers.office.word import read_word

_ZIP = b"PK"
_OLE = b"\xd0\xcf\x11\xe0"  # the container of Office's old formats, and of its locked files
_OLD = {
    "doc": "a .doc loses its comments, headers, boxes, objects and exponents; save it as .docx",
    "ppt": "a .ppt loses its slides' numbers and layout, charts and exponents; save it as .pptx",
    "xlsx": "an .xls loses all but the text of its visible cells; save it as .xlsx",
}
# What anydoc does not read, by the kind of link that leads to it within an Office file.
_UNREAD = {
    b"oleObject|package|aFChunk": EMBEDDED,
    b"control": CONTROLS,
    b"chartEx": "its charts of newer kinds, such as waterfalls, are not read",
    b"video|audio": "its sound and video are not read",
}
_CHART = re.compile(r"/charts/chart\d*\.xml$")
_RTF_MARGIN = re.compile(rb"\{\\(?:header|footer)[lrf]?\b")
_RTF_SHIFT = re.compile(rb"(\\(super|sub)\b(?:\s*\\[a-z]+-?\d*+){0,20}\s+)([-+\d]+)(?=\s*[\\}])")
_HTML_SHIFT = re.compile(rb"<(sup|sub)\b[^<>]*>([^<>&]+)</\1>")


def read_office(data: bytes, outline: Outline) -> None:
    anydoc = import_extra("anydoc", "docs")
    try:
        if data.startswith(_ZIP):
            package = Package(data, outline)  # first, since it checks the unpacked size
            _read_package(package, anydoc.format_from_bytes(data), outline)
        else:
            _read_unpacked(data, anydoc.format_from_bytes(data), outline)
    except anydoc.EncryptedError:
        raise UnreadableError("it needs a password") from None
    except anydoc.ResourceLimitError as error:
        raise UnreadableError(f"it is over a fixed limit ({error}); split it") from None
    if not outline.blocks():
        raise UnreadableError("; ".join(["it has no text", *outline.left_out]))


def _read_package(package: Package, format: str | None, outline: Outline) -> None:
    _name_unread(package, outline)
    for name in package.parts if format in ("docx", "pptx") else ():
        if _CHART.search(name):
            _spell_out_chart(package.xml(name))
    if format == "docx":
        read_word(package, outline)
    elif format == "pptx":
        read_powerpoint(package, outline)
    elif format == "xlsx":
        read_excel(package, outline)
    elif format in ("odt", "odp", "ods"):
        read_opendocument(package, format, outline)
    elif format == "epub":
        for name, part in package.parts.items():
            if name.lower().endswith(("html", ".htm")):
                package.parts[name] = _HTML_SHIFT.sub(_shifted_html, part)
        Content(package.convert(format), outline).read()
    else:
        raise UnreadableError("it is a ZIP archive, but not the document that its name says")


def _name_unread(package: Package, outline: Outline) -> None:
    # A chart links to the workbook that it was drawn from, but holds the figures itself.
    names = (x for x in package.parts if x.endswith(".rels") and "/charts/" not in x)
    links = b"".join(package.parts[name] for name in names)
    for kinds, what in _UNREAD.items():
        if re.search(rb'/relationships/(%b)"' % kinds, links):
            outline.leave_out(what)


def _spell_out_chart(chart: Any) -> None:
    """anydoc reads only a chart's first title, and no points of a scatter chart."""
    for values in chart.iter("{*}xVal", "{*}yVal"):
        values.tag = sibling_tag(values, "cat" if values.tag.endswith("xVal") else "val")
    if words := chart.findall(".//{*}title//{*}t"):
        text = ", ".join(filter(None, map(text_in, chart.iter("{*}title"))))
        for each in words:
            each.text, text = text, ""


def _read_unpacked(data: bytes, format: str | None, outline: Outline) -> None:
    """Read RTF, or one of Office's old binary formats."""
    if format == "rtf":
        data = _RTF_SHIFT.sub(_shifted_rtf, _RTF_MARGIN.sub(b"{", data))
        if b"\\annotation" in data:
            outline.leave_out("its comments are not read; save it as .docx")
        if b"\\objdata" in data:
            outline.leave_out(EMBEDDED)
    elif not data.startswith(_OLE):
        raise UnreadableError("it is damaged, or not what its name says; open it and save it again")
    document = import_extra("anydoc", "docs").to_document(data, format or "docx")
    content = Content(document, outline)
    if format in _OLD:
        outline.leave_out(_OLD[format])
    if format == "xlsx":  # which is anydoc's name for .xls too
        content.read_sheets([])
    else:
        content.read()


def _shifted_html(match: re.Match[bytes]) -> bytes:
    text = shifted(match[2].decode("utf-8", "replace"), up=match[1] == b"sup")
    return text.encode("ascii", "xmlcharrefreplace")


def _shifted_rtf(match: re.Match[bytes]) -> bytes:
    text = shifted(match[3].decode(), up=match[2] == b"super")
    return match[1] + b"{\\uc0%b}" % b"".join(b"\\u%d " % ord(each) for each in text)
