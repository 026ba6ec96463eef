"""Reads OpenDocument text, slides and sheets."""

from __future__ import annotations

from typing import Any

from brain._files.text import UnreadableError
from brain.retrieval._readers import Outline, shifted
from brain.retrieval._readers.office.content import FIRST_ROW, NEW_SLIDE, Content
from brain.retrieval._readers.office.package import (
    Package,
    attribute,
    parse_xml,
)

_ODF = "urn:oasis:names:tc:opendocument:xmlns:{}:1.0".format
_PARAGRAPH, _SPAN = (f"{{{_ODF('text')}}}{tag}" for tag in ("p", "span"))
_ODF_DIVIDER = (
    f'<page xmlns="{_ODF("drawing")}"><frame><text-box><p xmlns="{_ODF("text")}">{NEW_SLIDE}</p>'
    "</text-box></frame></page>"
)
_MARGINS = [f"{{*}}{a}{b}" for a in ("header", "footer") for b in ("", "-first", "-left")]


def read_opendocument(package: Package, format: str, outline: Outline) -> None:
    """Read an OpenDocument file, with the same additions as its counterpart from Office."""
    manifest = package.parts.get("META-INF/manifest.xml", b"")
    if b":encryption-data" in manifest:
        raise UnreadableError("it needs a password")
    if b"opendocument.chart" in manifest and format != "ods":  # whose cells hold the data
        outline.leave_out("its charts are not read")
    content = package.xml("content.xml")
    styles = [package.xml("styles.xml")] if "styles.xml" in package.parts else []
    _spell_out_odf(content, styles)
    if format == "ods":
        name = _prepare_odf_sheets(content, outline)
        Content(package.convert(format), outline).read_sheets(name, numbered=True)
        return
    _place_odf_comments(content)
    for page in content.findall("{*}body/{*}presentation/{*}page"):
        page.addprevious(parse_xml(_ODF_DIVIDER))
    Content(package.convert(format), outline).read()
    if format == "odt":
        margins = (margin for each in styles for margin in each.iter(*_MARGINS))
        for text in dict.fromkeys(map(_odf_text, margins)):
            outline.paragraph(text)


def _spell_out_odf(content: Any, styles: list[Any]) -> None:
    """Turn exponents into plain text, and clear the placeholders for slide numbers."""
    positions = {
        attribute(look.getparent(), "name"): position.split()[0]
        for part in (*styles, content)
        for look in part.iter("{*}text-properties")
        if (position := attribute(look, "text-position").strip())
    }
    for field in content.iterfind("{*}body/{*}presentation//{*}page-number"):
        field.text = ""  # a stand-in such as "<number>"
    for span in content.iter(_SPAN):
        position = positions.get(attribute(span, "style-name"), "0%")
        if span.text and position not in ("0", "0%"):
            span.text = shifted(span.text, up=not position.startswith(("sub", "-")))


def _place_odf_comments(content: Any) -> None:
    """Add each comment as a paragraph after the one that it is about, or as a box on its slide."""
    for comment in reversed(list(content.iter("{*}annotation"))):
        author = comment.findtext("{*}creator")
        box = parse_xml(_ODF_DIVIDER)[0]
        paragraph = box[0][0]
        paragraph.text = f"Comment{f' by {author}' if author else ''}: {_odf_text(comment)}"
        about = next(comment.iterancestors(_PARAGRAPH, "{*}h"), None)
        if about is None:
            comment.addnext(box)
        else:
            about.addnext(paragraph)
        comment.clear(keep_tail=True)  # or anydoc would run it into the sentence


def _prepare_odf_sheets(content: Any, outline: Outline) -> str:
    """Drop hidden sheets, show hidden rows, and mark row 1. Gives the first sheet's name."""
    hidden = {
        attribute(look.getparent(), "name")
        for look in content.iter("{*}table-properties")
        if attribute(look, "display") == "false"
    }
    sheets = []
    for sheet in content.findall("{*}body/{*}spreadsheet/{*}table"):
        if attribute(sheet, "style-name") in hidden:
            outline.leave_out(f"the sheet {attribute(sheet, 'name')!r} is hidden")
            sheet.getparent().remove(sheet)
        else:
            sheets.append(sheet)
    if content.find(".//{*}annotation") is not None:
        outline.leave_out("the comments on its cells are not read")
    for sheet in sheets:
        for row in sheet.iter("{*}table-row", "{*}table-column"):
            row.attrib.pop(f"{{{_ODF('table')}}}visibility", None)
        top = sheet.find(".//{*}table-row")
        if top is not None and not _odf_text(top):
            repeats = f"{{{_ODF('table')}}}number-rows-repeated"
            top.addprevious(first := top.makeelement(top.tag))
            first.append(cell := top.makeelement(f"{{{_ODF('table')}}}table-cell"))
            cell.append(paragraph := top.makeelement(_PARAGRAPH))
            paragraph.text = FIRST_ROW
            if (count := int(top.get(repeats, 1))) > 1:
                top.set(repeats, str(count - 1))
            else:
                top.getparent().remove(top)
    return attribute(sheets[0], "name") if sheets else ""


def _odf_text(element: Any) -> str:
    for gap in element.iter("{*}s", "{*}tab", "{*}line-break"):
        gap.text = " "
    return "\n".join("".join(each.itertext()) for each in element.iter(_PARAGRAPH)).strip()
