"""Reads OpenDocument text, slides and sheets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from brain._files.text import UnreadableError
from brain.retrieval._readers import Outline, comment_line, linked, shifted
from brain.retrieval._readers.office.content import (
    CONTROLS,
    EMBEDDED,
    HEADER_ROW,
    NEW_SLIDE,
    PAGE_AREA,
    PAGE_NUMBER,
    PICTURES,
    Content,
    Worksheet,
    area,
    mark_row,
)
from brain.retrieval._readers.office.package import (
    Package,
    attribute,
    parse_xml,
    style_chain,
)
from brain.retrieval._readers.office.slides import Box, arrange, name_pictures

_ODF = "urn:oasis:names:tc:opendocument:xmlns:{}:1.0".format
_PARAGRAPH, _SPAN = (f"{{{_ODF('text')}}}{tag}" for tag in ("p", "span"))
_ODF_DIVIDER = (
    f'<page xmlns="{_ODF("drawing")}"><frame><text-box><p xmlns="{_ODF("text")}">{NEW_SLIDE}</p>'
    "</text-box></frame></page>"
)
_TABLE, _DRAWING = f"{{{_ODF('table')}}}", f"{{{_ODF('drawing')}}}"
_LENGTH = re.compile(r"(-?[\d.]+)(cm|mm|in|pt)")
_CENTIMETRES = {"cm": 1, "mm": 0.1, "in": 2.54, "pt": 2.54 / 72}
_FIELDS = ("{*}page-number", "{*}page-count", "{*}sheet-name", "{*}date", "{*}time", "{*}title")
_EMBEDDED_TAGS = [_DRAWING + tag for tag in ("object", "object-ole", "plugin", "control")]
_MARGINS = [f"{{*}}{a}{b}" for a in ("header", "footer") for b in ("", "-first", "-left")]


def read_opendocument(package: Package, format: str, outline: Outline) -> None:
    """Read an OpenDocument file, with the same additions as its counterpart from Office."""
    manifest = package.parts.get("META-INF/manifest.xml", b"")
    if b":encryption-data" in manifest:
        raise UnreadableError("it needs a password")
    content = package.xml("content.xml")
    styles = [package.xml("styles.xml")] if "styles.xml" in package.parts else []
    _spell_out_odf(content, styles)
    _name_objects(package, content, outline, charts=format != "ods")
    if format == "ods":
        sheets = list(_sheets(package, [*styles, content], outline))
        Content(package.convert(format), outline).read_sheets(sheets)
        return
    slides = []
    for page in content.findall("{*}body/{*}presentation/{*}page"):
        slides.append(list(_boxes(page)))
        arrange(slides[-1], page)
        page.extend(page.findall("{*}annotation"))
        page.addprevious(parse_xml(_ODF_DIVIDER))
    name_pictures(slides, outline)
    _place_odf_comments(content)
    for row in content.iterfind(".//{*}table-header-rows/{*}table-row"):
        mark_row(row, HEADER_ROW, _PARAGRAPH)
    for table in content.iterfind(".//{*}frame/{*}table"):
        if attribute(table, "use-first-row-styles") == "true":
            mark_row(table.find("{*}table-row"), HEADER_ROW, _PARAGRAPH)
    for frame in content.iterfind("{*}body/{*}text//{*}image/.."):
        if _length(frame, "width") * _length(frame, "height") >= PAGE_AREA:
            outline.leave_out(PICTURES)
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
        box = parse_xml(_ODF_DIVIDER)[0]
        paragraph = box[0][0]
        paragraph.text = comment_line(_odf_text(comment), comment.findtext("{*}creator", ""))
        about = next(comment.iterancestors(_PARAGRAPH, "{*}h"), None)
        if about is None:
            comment.addnext(box)
        else:
            about.addnext(paragraph)
        comment.clear(keep_tail=True)  # or anydoc would run it into the sentence


def _name_objects(package: Package, content: Any, outline: Outline, *, charts: bool) -> None:
    """Name what is embedded, but for formulas, which anydoc reads."""
    for each in content.iter(*_EMBEDDED_TAGS):
        part = package.parts.get(_content_of(each), b"")
        if each.tag.endswith("control"):
            outline.leave_out(CONTROLS)
        elif b":chart " in part:
            if charts:
                outline.leave_out("its charts are not read")
        elif b"<math" not in part[:1000] and each.find("{*}math") is None:
            outline.leave_out(EMBEDDED)


def _content_of(embedded: Any) -> str:
    return f"{attribute(embedded, 'href').removeprefix('./').rstrip('/')}/content.xml"


def _boxes(group: Any) -> Iterator[Box]:
    """The shapes on a slide. Those in groups have their places on the slide too."""
    for shape in group.iterchildren(f"{_DRAWING}*"):
        if shape.tag in (f"{_DRAWING}g", f"{_DRAWING}a"):
            yield from _boxes(shape)
            continue
        turned = _lengths(attribute(shape, "transform"))  # as in "rotate(0.3) translate(2cm 5cm)"
        left, top = turned if len(turned) == 2 else (_length(shape, "x"), _length(shape, "y"))
        kind, size = attribute(shape, "class"), (_length(shape, "width"), _length(shape, "height"))
        text = _odf_text(shape) or "chart" * (shape.find("{*}object") is not None)
        text = "" if kind in ("page-number", "date-time", "footer") else text
        is_picture = shape.find("{*}image") is not None
        yield Box(shape, left, top, *size, text, kind == "title", is_picture)


def _lengths(text: str) -> list[float]:
    return [float(number) * _CENTIMETRES[unit] for number, unit in _LENGTH.findall(text)]


def _length(shape: Any, name: str) -> float:
    return sum(_lengths(attribute(shape, name)))


def _sheets(package: Package, parts: list[Any], outline: Outline) -> Iterator[Worksheet]:
    """The facts about each sheet. Hidden sheets are dropped, and hidden rows are shown."""
    styles = {attribute(x, "name"): x for part in parts for x in part.iter("{*}style")}
    pages = {attribute(x, "name"): x for x in parts[0].iter("{*}master-page")}
    bold = {name for name in styles if _is_bold(name, styles)}
    for table in parts[-1].findall("{*}body/{*}spreadsheet/{*}table"):
        sheet = Worksheet(attribute(table, "name"), outline)
        style = styles.get(attribute(table, "style-name"))
        if style is not None and attribute(style.find("{*}table-properties"), "display") == "false":
            outline.leave_out(f"the sheet {sheet.name!r} is hidden")
            table.getparent().remove(table)
            continue
        _read_cells(table, sheet, bold)
        _read_shapes(package, table, sheet)
        _read_ranges(package, parts[-1], sheet)
        for margin in pages.get(attribute(style, "master-page-name"), ()):
            for field in margin.iter(*_FIELDS):
                field.text = PAGE_NUMBER if "}page-" in field.tag else ""
            sheet.margin("" if attribute(margin, "display") == "false" else _odf_text(margin))
        yield sheet


def _is_bold(name: str, styles: dict[str, Any]) -> bool:
    looks = (style.find("{*}text-properties") for style in style_chain(name, styles))
    weights = (attribute(look, "font-weight") for look in looks)
    return next(filter(None, weights), "") in ("bold", "600", "700", "800", "900")


def _read_cells(table: Any, sheet: Worksheet, bold: set[str]) -> None:
    """Note the bold cells, the comments and the links in formulas."""
    across, down = f"{_TABLE}number-columns-repeated", f"{_TABLE}number-rows-repeated"
    defaults: list[str] = []  # the style of each column
    for each in table.iter("{*}table-column"):
        each.attrib.pop(f"{_TABLE}visibility", None)
        defaults += [attribute(each, "default-cell-style-name")] * min(int(each.get(across, 1)), 99)
    number = 1
    for row in table.iter("{*}table-row"):
        row.attrib.pop(f"{_TABLE}visibility", None)
        if row.getparent().tag.endswith("header-rows") and row.getnext() is None:
            sheet.in_view.add(number)
        column = 0
        for cell in row:
            if (cell.get(f"{_TABLE}style-name") or "".join(defaults[column : column + 1])) in bold:
                sheet.bold[number].update(range(column, column + int(cell.get(across, 1)))[:99])
            if formula := cell.get(f"{_TABLE}formula"):
                sheet.link_formula((number, column), formula)
            if len(cell) and (note := cell[0]).tag.endswith("}annotation"):
                sheet.comment((number, column), note.findtext("{*}creator", ""), _odf_text(note))
                cell.remove(note)
            column += int(cell.get(across, 1))
        number += int(row.get(down, 1))


def _read_shapes(package: Package, table: Any, sheet: Worksheet) -> None:
    """Read text boxes and the titles of charts, whose figures are in the cells."""
    for shape in table.findall(f".//{_DRAWING}*"):
        if _content_of(shape) in package.parts:
            sheet.chart("\n".join(map(_odf_text, package.xml(_content_of(shape)).iter("{*}title"))))
        elif shape.tag.endswith("}image"):
            sheet.has_picture |= "ObjectReplacements" not in attribute(shape, "href")
        elif shape.find(_PARAGRAPH) is not None or shape.find("{*}list") is not None:
            text = _odf_text(shape)
            for link in (*shape.iter("{*}a"), *shape.iterancestors("{*}a")):
                text = linked(text, attribute(link, "href"))
            sheet.texts.append(text)
            shape.clear(keep_tail=True)  # or it might also be read as part of a cell


def _read_ranges(package: Package, content: Any, sheet: Worksheet) -> None:
    """Note the sheet's tables, filters and frozen rows."""
    for each in content.iterfind("{*}body/*/{*}database-ranges/*"):
        address = attribute(each, "target-range-address").replace("''", "'")
        if address.lstrip("$'").startswith((f"{sheet.name}.", f"{sheet.name}'.")):
            if not attribute(each, "name").startswith("__Anonymous"):
                sheet.tables.append((*area(address), attribute(each, "contains-header") != "false"))
            elif attribute(each, "display-filter-buttons") == "true":
                sheet.filter(address)
    views = package.xml("settings.xml") if "settings.xml" in package.parts else None
    for view in () if views is None else views.iter("{*}config-item-map-entry"):
        settings = {attribute(each, "name"): each.text for each in view}
        if attribute(view, "name") == sheet.name and settings.get("VerticalSplitMode") == "2":
            sheet.in_view.add(int(settings.get("VerticalSplitPosition") or 0))


def _odf_text(element: Any) -> str:
    for gap in element.iter("{*}s", "{*}tab", "{*}line-break"):
        gap.text = " "
    return "\n".join("".join(each.itertext()) for each in element.iter(_PARAGRAPH)).strip()
