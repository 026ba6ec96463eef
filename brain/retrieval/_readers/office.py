"""Reads Word, PowerPoint, Excel, OpenDocument, RTF and EPUB files, with anydoc.

anydoc converts them all to one kind of document, from which `_Content` fills the outline. But it
passes over some things, such as comments, exponents and where a slide begins. So the function for
each format first writes those into a copy of the file, as plain text.
"""

from __future__ import annotations

import io
import posixpath
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from copy import deepcopy
from html import escape
from itertools import groupby
from typing import Any
from urllib.parse import unquote

from brain._files.text import UnreadableError
from brain._values.checks import import_extra
from brain.retrieval._readers import Outline, linked, ordinal, repeated, shifted, struck, tidy
from brain.retrieval._readers.tables import read_table

_ZIP = b"PK"
_OLE = b"\xd0\xcf\x11\xe0"  # the container of Office's old formats, and of its locked files
_OLD = {
    "doc": "a .doc loses its comments, headers and exponents; save it as .docx",
    "ppt": "a .ppt loses its slides' numbers, charts and exponents; save it as .pptx",
    "xlsx": "an .xls loses its rows' numbers and all that is hidden; save it as .xlsx",
}
# Markers from Unicode's private use area. They are put into a file before anydoc converts it, so
# that a place which anydoc does not report can be found in its output.
_NEW_SLIDE = "\ue000new slide\ue000"
_FIRST_ROW = "\ue000first row\ue000"
_RTF_SHIFT = re.compile(rb"(\\(super|sub)\b(?:\s*\\[a-z]+-?\d*+){0,20}\s+)([-+\d]+)(?=\s*[\\}])")
_HTML_SHIFT = re.compile(rb"<(sup|sub)\b[^<>]*>([^<>&]+)</\1>")


def read_office(data: bytes, outline: Outline) -> None:
    anydoc = import_extra("anydoc", "docs")
    try:
        if data.startswith(_ZIP):
            package = _Package(data, outline)  # first, since it checks the unpacked size
            _read_package(package, anydoc.format_from_bytes(data), outline)
        else:
            _read_unpacked(data, anydoc.format_from_bytes(data), outline)
    except anydoc.EncryptedError:
        raise UnreadableError("it needs a password") from None
    except anydoc.ResourceLimitError as error:
        raise UnreadableError(f"it is over a fixed limit ({error}); split it") from None
    if not outline.blocks():
        raise UnreadableError("; ".join(["it has no text", *outline.left_out]))


def _read_package(package: _Package, format: str | None, outline: Outline) -> None:
    if format == "docx":
        _read_word(package, outline)
    elif format == "pptx":
        _read_powerpoint(package, outline)
    elif format == "xlsx":
        _read_excel(package, outline)
    elif format in ("odt", "odp", "ods"):
        _read_opendocument(package, format, outline)
    elif format == "epub":
        for name, part in package.parts.items():
            if name.lower().endswith(("html", ".htm")):
                package.parts[name] = _HTML_SHIFT.sub(_shifted_html, part)
        _Content(package.convert(format), outline).read()
    else:
        raise UnreadableError("it is a ZIP archive, but not the document that its name says")


def _read_unpacked(data: bytes, format: str | None, outline: Outline) -> None:
    """Read RTF, or one of Office's old binary formats."""
    if format == "rtf":
        data = _RTF_SHIFT.sub(_shifted_rtf, data)
    elif not data.startswith(_OLE):
        raise UnreadableError("it is damaged, or not what its name says; open it and save it again")
    document = import_extra("anydoc", "docs").to_document(data, format or "docx")
    content = _Content(document, outline)
    if format in _OLD:
        outline.leave_out(_OLD[format])
    if format == "xlsx":  # which is anydoc's name for .xls too
        content.read_sheets("", numbered=False)
    else:
        content.read()


def _shifted_html(match: re.Match[bytes]) -> bytes:
    text = shifted(match[2].decode("utf-8", "replace"), up=match[1] == b"sup")
    return text.encode("ascii", "xmlcharrefreplace")


def _shifted_rtf(match: re.Match[bytes]) -> bytes:
    text = shifted(match[3].decode(), up=match[2] == b"super")
    return match[1] + b"{\\uc0%b}" % b"".join(b"\\u%d " % ord(each) for each in text)


_MAIN = "word/document.xml"
_SPACE = "{http://www.w3.org/XML/1998/namespace}space"


def _read_word(package: _Package, outline: Outline) -> None:
    """Read a Word file, with its comments, headers, footers and the numbers of its headings."""
    main = package.main()
    document, margins = package.xml(main), package.related(main, "header", "footer")
    styles = {
        _attribute(style, "styleId"): style
        for name in package.related(main, "styles")
        for style in package.xml(name).iter("{*}style")
    }
    for name in (main, *margins, *package.related(main, "footnotes", "endnotes", "comments")):
        _spell_out_word(package.xml(name), styles)
    for name in package.related(main, "comments"):
        _place_word_comments(package.xml(name), document)
    titles = set()
    for paragraph in document.iter("{*}p"):
        inherited = list(_style_chain(paragraph.find("{*}pPr/{*}pStyle"), styles))
        _number_heading(paragraph, inherited)
        if any(_attribute(each.find("{*}name"), "val").lower() == "title" for each in inherited):
            titles.add(_text_of(paragraph))
    _Content(package.convert("docx"), outline).read(titles)
    # Sections often repeat a header, so those that say the same are read once.
    for name in {_text_of(package.xml(name)): name for name in margins}.values():
        _Content(_as_document(package, name), outline).read()


def _style_chain(reference: Any, styles: dict[str, Any]) -> Iterator[Any]:
    """A style, then those that it is based on."""
    for _ in range(10):  # styles may be based on each other in a circle
        if reference is None or (style := styles.get(_attribute(reference, "val"))) is None:
            return
        yield style
        reference = style.find("{*}basedOn")


def _spell_out_word(part: Any, styles: dict[str, Any]) -> None:
    """Turn non-breaking hyphens, ruby text and exponents into plain text."""
    for hyphen in list(part.iter("{*}noBreakHyphen")):
        hyphen.tag, hyphen.text = _sibling_tag(hyphen, "t"), "-"
    for ruby in list(part.iter("{*}ruby")):  # text with its pronunciation above it
        text = "".join(map(_text_of, ruby.iter("{*}rubyBase")))
        ruby.clear()
        ruby.tag, ruby.text = _sibling_tag(ruby, "t"), text
    for run in part.iter("{*}r"):
        looks = (run, *_style_chain(run.find("{*}rPr/{*}rStyle"), styles))
        shifts = (_attribute(each.find("{*}rPr/{*}vertAlign"), "val") for each in looks)
        if (shift := next(filter(None, shifts), "")) in ("superscript", "subscript"):
            _shift_run(run, up=shift == "superscript")


def _number_heading(paragraph: Any, inherited: list[Any]) -> None:
    """Copy the list level from a paragraph's style onto the paragraph.

    anydoc overlooks a level that comes from a style, and would number 1.1 as 2.
    """
    numberings = (style.find("{*}pPr/{*}numPr") for style in inherited)
    numbering = next((each for each in numberings if each is not None), None)
    has_level = numbering is not None and numbering.find("{*}ilvl") is not None
    if has_level and paragraph.find("{*}pPr/{*}numPr") is None:
        paragraph.find("{*}pPr").append(deepcopy(numbering))


def _place_word_comments(comments: Any, document: Any) -> None:
    """Add each comment as a paragraph after the one that it is about."""
    body = document.find("{*}body")
    places = {
        _attribute(mark, "id"): paragraph
        for mark in document.iter("{*}commentReference")
        for paragraph in mark.iterancestors("{*}p")
    }
    for comment in reversed(comments.findall("{*}comment")):
        author, said = _attribute(comment, "author"), " ".join(map(_text_of, comment.iter("{*}p")))
        paragraph, run, text = (body.makeelement(_sibling_tag(body, tag)) for tag in "prt")
        text.text = f"Comment by {author}: {said}" if author else f"Comment: {said}"
        text.set(_SPACE, "preserve")
        run.append(text)
        paragraph.append(run)
        places.get(_attribute(comment, "id"), body[-1]).addnext(paragraph)


def _as_document(package: _Package, name: str) -> Any:
    """A header or footer, converted as if it were the body of a file of its own."""
    root = deepcopy(package.xml(name))
    body = root.makeelement(_sibling_tag(root, "body"))
    body.extend(list(root))
    root.tag = _sibling_tag(root, "document")
    root.append(body)
    links = {_links_of(_MAIN): own} if (own := package.parts.get(_links_of(name))) else {}
    return _convert({_MAIN: _xml_bytes(root), **links}, "docx")


def _text_of(element: Any) -> str:
    return "".join(each.text or "" for each in element.iter("{*}t")).strip()


_SCHEMAS = "http://schemas.openxmlformats.org"
_XMLNS = f'xmlns="{_SCHEMAS}/presentationml/2006/main" xmlns:a="{_SCHEMAS}/drawingml/2006/main"'
_DIVIDER = "brain-divider"


def _read_powerpoint(package: _Package, outline: Outline) -> None:
    """Read a PowerPoint file, with its slides' numbers and its comments."""
    main = package.main()
    for name in package.related(main, "slide"):
        for part in (name, *package.related(name, "notesSlide")):
            _spell_out_slide(package.xml(part))
        for comments in package.related(name, "comments"):
            for comment in package.xml(comments).iter("{*}cm"):
                said = " ".join(each.text or "" for each in comment.iter("{*}text", "{*}t"))
                box = _parse_xml(_text_box(f"Comment: {said}"))
                package.xml(name).find(".//{*}spTree").append(box)
    _divide_slides(package, main)
    _Content(package.convert("pptx"), outline).read()


def _spell_out_slide(slide: Any) -> None:
    """Turn exponents into plain text."""
    for run in slide.iter("{*}r"):
        if height := float(_attribute(run.find("{*}rPr"), "baseline").rstrip("%") or 0):
            _shift_run(run, up=height > 0)


def _divide_slides(package: _Package, main: str) -> None:
    """Insert a slide that says `_NEW_SLIDE` before each of the real ones."""
    divider = f"<sld {_XMLNS}><cSld><spTree>{_text_box(_NEW_SLIDE)}</spTree></cSld></sld>"
    package.parts[f"{_DIVIDER}.xml"] = divider.encode()
    links = package.xml(_links_of(main))
    kind = f"{_SCHEMAS}/officeDocument/2006/relationships/slide"
    links.append(links.makeelement(links[0].tag, Id=_DIVIDER, Type=kind, Target=f"/{_DIVIDER}.xml"))
    for slide in package.xml(main).findall("{*}sldIdLst/{*}sldId"):
        slide.addprevious(before := deepcopy(slide))
        before.attrib.update({key: _DIVIDER for key in slide.attrib if key.endswith("}id")})


def _text_box(text: str) -> str:
    return f"<sp {_XMLNS}><txBody><a:p><a:r><a:t>{escape(text)}</a:t></a:r></a:p></txBody></sp>"


# Sheets may be large, so they are edited with regular expressions and not parsed.
_HIDDEN = re.compile(rb'(<(?:\w+:)?(?:row|col)\b[^<>]*?) hidden="(?:1|true)"')
_SHEET_START = re.compile(rb'<(\w+:|)sheetData>(?=\s*<\1row [^<>]*?\br=")')
_MARKER_ROW = (
    rb'\g<0><\1row r="1"><\1c r="A1" t="str"><\1v>%b</\1v></\1c></\1row>' % _FIRST_ROW.encode()
)
_UNCOMPUTED = re.compile(
    rb'<c (?![^<>]*t="str")[^<>]*><f\b[^<>]*>[^<>]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def _read_excel(package: _Package, outline: Outline) -> None:
    """Read an Excel file, with its sheets' names, its rows' numbers and its hidden rows.

    anydoc drops empty rows at the top, so a row that says `_FIRST_ROW` keeps the numbers right.
    """
    main = package.main()
    if main.endswith(".bin"):  # an .xlsb, whose parts are not XML
        outline.leave_out("an .xlsb loses its rows' numbers and what is hidden; save it as .xlsx")
        _Content(package.convert("xlsx"), outline).read_sheets("", numbered=False)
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
            if (shift := _attribute(run.find("{*}rPr/{*}vertAlign"), "val")).endswith("script"):
                _shift_run(run, up=shift == "superscript")
    _Content(package.convert("xlsx"), outline).read_sheets("".join(shown[:1]), numbered=True)


_ODF = "urn:oasis:names:tc:opendocument:xmlns:{}:1.0".format
_PARAGRAPH, _SPAN = (f"{{{_ODF('text')}}}{tag}" for tag in ("p", "span"))
_ODF_DIVIDER = (
    f'<page xmlns="{_ODF("drawing")}"><frame><text-box><p xmlns="{_ODF("text")}">{_NEW_SLIDE}</p>'
    "</text-box></frame></page>"
)
_MARGINS = [f"{{*}}{a}{b}" for a in ("header", "footer") for b in ("", "-first", "-left")]


def _read_opendocument(package: _Package, format: str, outline: Outline) -> None:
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
        _Content(package.convert(format), outline).read_sheets(name, numbered=True)
        return
    _place_odf_comments(content)
    for page in content.findall("{*}body/{*}presentation/{*}page"):
        page.addprevious(_parse_xml(_ODF_DIVIDER))
    _Content(package.convert(format), outline).read()
    if format == "odt":
        margins = (margin for each in styles for margin in each.iter(*_MARGINS))
        for text in dict.fromkeys(map(_odf_text, margins)):
            outline.paragraph(text)


def _spell_out_odf(content: Any, styles: list[Any]) -> None:
    """Turn exponents into plain text, and clear the placeholders for slide numbers."""
    positions = {
        _attribute(look.getparent(), "name"): position.split()[0]
        for part in (*styles, content)
        for look in part.iter("{*}text-properties")
        if (position := _attribute(look, "text-position").strip())
    }
    for field in content.iterfind("{*}body/{*}presentation//{*}page-number"):
        field.text = ""  # a stand-in such as "<number>"
    for span in content.iter(_SPAN):
        position = positions.get(_attribute(span, "style-name"), "0%")
        if span.text and position not in ("0", "0%"):
            span.text = shifted(span.text, up=not position.startswith(("sub", "-")))


def _place_odf_comments(content: Any) -> None:
    """Add each comment as a paragraph after the one that it is about, or as a box on its slide."""
    for comment in reversed(list(content.iter("{*}annotation"))):
        author = comment.findtext("{*}creator")
        box = _parse_xml(_ODF_DIVIDER)[0]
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
        _attribute(look.getparent(), "name")
        for look in content.iter("{*}table-properties")
        if _attribute(look, "display") == "false"
    }
    sheets = []
    for sheet in content.findall("{*}body/{*}spreadsheet/{*}table"):
        if _attribute(sheet, "style-name") in hidden:
            outline.leave_out(f"the sheet {_attribute(sheet, 'name')!r} is hidden")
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
            paragraph.text = _FIRST_ROW
            if (count := int(top.get(repeats, 1))) > 1:
                top.set(repeats, str(count - 1))
            else:
                top.getparent().remove(top)
    return _attribute(sheets[0], "name") if sheets else ""


def _odf_text(element: Any) -> str:
    for gap in element.iter("{*}s", "{*}tab", "{*}line-break"):
        gap.text = " "
    return "\n".join("".join(each.itertext()) for each in element.iter(_PARAGRAPH)).strip()


_UPRIGHT = re.compile(r"\\mathrm\{([^{}]*)\}")


class _Content:
    """Fills an outline from anydoc's document, which is alike for all formats."""

    def __init__(self, document: Any, outline: Outline) -> None:
        self._blocks, self._outline = document.blocks, outline
        self._notes = {note.id: note.blocks for note in document.notes}
        self._numbers = {id: number for number, id in enumerate(self._notes, 1)}
        self._cited: list[str] = []

    def read(self, titles: Collection[str] = ()) -> None:
        """Read text or slides. `titles` are the headings that stand above all others."""
        outline = self._outline
        for block in self._flat(self._blocks):
            if block.kind == "table":
                header = max(1, block.table.header_rows)
                outline.cells(self._cells(block.table, across=True), header)
            elif (text := self._text([block])) == _NEW_SLIDE:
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

    def read_sheets(self, name: str, *, numbered: bool) -> None:
        """Read a workbook. `name` is for a single sheet, since anydoc names only several.

        Rows can be `numbered` only if each sheet was given a `_FIRST_ROW`.
        """
        for block in self._blocks:
            if block.kind == "heading":
                name = self._text([block])
                continue
            self._outline.place = {"sheet": name} if name else {}
            if block.kind != "table":
                self._outline.paragraph(self._text([block]))
                continue
            cells = self._cells(block.table, across=False)
            lines = ([cell.replace(_FIRST_ROW, "").strip() for cell in row] for row in cells)
            rows = [(number, row) for number, row in enumerate(lines, 1) if any(row)]
            read_table(rows, self._outline, numbered=numbered)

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

    def _cells(self, table: Any, *, across: bool) -> list[list[str]]:
        """A merged cell's text is repeated in each of its rows and, if `across`, its columns."""
        rows: list[list[str]] = []
        for slots in table.grid:
            fill = across and not _is_banner(slots)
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
            return "\n".join(" | ".join(row) for row in self._cells(block.table, across=True))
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
                return f"[Image: {inline.alt}]" if inline.alt else ""
        return inline.text or ""


def _is_banner(slots: list[Any]) -> bool:
    """Whether one cell fills the whole row."""
    return bool(slots) and slots[0].cell is not None and slots[0].cell.col_span == len(slots)


def _formula(latex: str) -> str:
    plain = _UPRIGHT.sub(lambda match: " " * match[1][:1].isalpha() + match[1], latex)
    return f"${plain.strip()}$"


class _Package:
    """The ZIP archive of XML parts that most office files are, unpacked so that it can be edited.

    Tags are looked up as `{*}name`, since Strict Open XML has namespaces of its own.
    """

    def __init__(self, data: bytes, outline: Outline) -> None:
        self.parts: dict[str, bytes] = {}
        self._trees: dict[str, Any] = {}
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            outline.check_size(sum(part.file_size for part in archive.infolist()), unpacked=True)
            for part in archive.infolist():
                if part.flag_bits & 1:
                    raise UnreadableError("it needs a password")
                if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise UnreadableError("it is packed in an unusual way; save it again")
                with archive.open(part) as file:  # read no more than its declared size
                    self.parts[part.filename] = file.read(part.file_size + 1)

    def xml(self, name: str) -> Any:
        """A part's root element. Changes to it are seen by `convert`."""
        if name not in self._trees:
            self._trees[name] = _parse_xml(self.parts[name])
        return self._trees[name]

    def main(self) -> str:
        """The name of the part that is the document, presentation or workbook."""
        return self.related("", "officeDocument")[0]

    def related(self, name: str, *kinds: str) -> list[str]:
        """The parts of these kinds that a part refers to."""
        links = self.xml(_links_of(name)) if _links_of(name) in self.parts else ()
        targets = (
            posixpath.join("/", posixpath.dirname(name), unquote(link.get("Target", "")))
            for link in links
            if link.get("Type", "").rpartition("/")[2] in kinds
        )
        names = dict.fromkeys(posixpath.normpath(each).lstrip("/") for each in targets)
        return [each for each in names if each in self.parts]

    def convert(self, format: str) -> Any:
        return _convert(self.parts | {k: _xml_bytes(v) for k, v in self._trees.items()}, format)


def _convert(parts: dict[str, bytes], format: str) -> Any:
    """anydoc's document for an archive of these parts."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return import_extra("anydoc", "docs").to_document(packed.getvalue(), format)


def _parse_xml(xml: bytes | str) -> Any:
    etree = import_extra("lxml.etree", "docs")
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True))


def _xml_bytes(root: Any) -> bytes:
    return bytes(import_extra("lxml.etree", "docs").tostring(root, encoding="utf-8"))


def _links_of(name: str) -> str:
    """The name of the part that lists what this part refers to."""
    folder, file = posixpath.split(name)
    return posixpath.join(folder, "_rels", f"{file}.rels")


def _attribute(element: Any, name: str) -> str:
    """An attribute's value in any namespace. Empty if it, or the element, is not there."""
    found = () if element is None else element.items()
    return next((value for key, value in found if key.rpartition("}")[2] == name), "")


def _shift_run(run: Any, *, up: bool) -> None:
    """Rewrite a run of Word, PowerPoint or Excel text as a superscript or a subscript."""
    for text in run.iterfind("{*}t"):
        text.text = shifted(text.text or "", up=up)


def _sibling_tag(element: Any, name: str) -> str:
    """A tag in the element's own namespace."""
    return f"{element.tag.rpartition('}')[0]}}}{name}"
