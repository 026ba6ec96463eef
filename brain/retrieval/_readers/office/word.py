"""Reads a Word file."""

from __future__ import annotations

from copy import deepcopy
from itertools import islice
from typing import Any

from brain.retrieval._readers import Outline, comment_line
from brain.retrieval._readers.office.content import (
    HEADER_ROW,
    PAGE_AREA,
    PICTURES,
    Content,
    mark_row,
)
from brain.retrieval._readers.office.package import (
    CENTIMETRE,
    Package,
    attribute,
    convert,
    links_of,
    shift_run,
    sibling_tag,
    style_chain,
    text_in,
    value_of,
    xml_bytes,
)

_MAIN = "word/document.xml"
_OFF = ("0", "false", "off")
_SPACE = "{http://www.w3.org/XML/1998/namespace}space"


def read_word(package: Package, outline: Outline) -> None:
    """Read a Word file, with its comments, headers, footers and the numbers of its headings."""
    main = package.main()
    document, margins = package.xml(main), package.related(main, "header", "footer")
    styles = {attribute(x, "styleId"): x for x in package.elements(main, "styles", ".//{*}style")}
    for name in (main, *margins, *package.related(main, "footnotes", "endnotes", "comments")):
        _spell_out_word(package.xml(name), styles)
    for comments in package.elements(main, "comments"):
        _place_comments(comments, document)
    for size in document.iterfind(".//{*}pic/{*}spPr/{*}xfrm/{*}ext"):
        if int(size.get("cx", 0)) * int(size.get("cy", 0)) >= PAGE_AREA * CENTIMETRE**2:
            outline.leave_out(PICTURES)
    titles = set()
    for paragraph in document.iter("{*}p"):
        inherited = list(style_chain(value_of(paragraph, "{*}pPr/{*}pStyle"), styles))
        _number_heading(paragraph, inherited)
        if any(value_of(each, "{*}name").lower() == "title" for each in inherited):
            titles.add(text_in(paragraph))
    _mark_header_rows(document, styles)
    Content(package.convert("docx"), outline).read(titles)
    # Sections often repeat a header, so those that say the same are read once.
    for name in {text_in(package.xml(name)): name for name in margins}.values():
        Content(_as_document(package, name), outline).read_part()


def _spell_out_word(part: Any, styles: dict[str, Any]) -> None:
    """Turn non-breaking hyphens, ruby text, form fields, WordArt and exponents into plain text."""
    for hyphen in list(part.iter("{*}noBreakHyphen")):
        hyphen.tag, hyphen.text = sibling_tag(hyphen, "t"), "-"
    for ruby in list(part.iter("{*}ruby")):  # text with its pronunciation above it
        text = "".join(map(text_in, ruby.iter("{*}rubyBase")))
        ruby.clear()
        ruby.tag, ruby.text = sibling_tag(ruby, "t"), text
    for each in list(part.iter("{*}checkBox", "{*}ddList", "{*}textpath")):
        for run in islice(each.iterancestors("{*}r"), 1):
            run.addprevious(_run(run, _shown(each)))
    for run in part.iter("{*}r"):
        looks = (run, *style_chain(value_of(run, "{*}rPr/{*}rStyle"), styles))
        shifts = (value_of(each, "{*}rPr/{*}vertAlign") for each in looks)
        if (shift := next(filter(None, shifts), "")) in ("superscript", "subscript"):
            shift_run(run, up=shift == "superscript")


def _mark_header_rows(document: Any, styles: dict[str, Any]) -> None:
    for mark in document.iterfind(".//{*}trPr/{*}tblHeader"):
        if attribute(mark, "val") not in _OFF:
            mark_row(mark.getparent().getparent(), HEADER_ROW)
    for table in document.iter("{*}tbl"):
        looks = style_chain(value_of(table, "{*}tblPr/{*}tblStyle"), styles)
        is_styled = any(attribute(part, "type") == "firstRow" for look in looks for part in look)
        if is_styled and attribute(table.find("{*}tblPr/{*}tblLook"), "firstRow") not in _OFF:
            mark_row(table.find("{*}tr"), HEADER_ROW)


def _shown(element: Any) -> str:
    """What a form's checkbox or drop-down list shows, or a piece of WordArt."""
    states = (element.find(f"{{*}}{tag}") for tag in ("checked", "result", "default"))
    state = next((attribute(each, "val") or "1" for each in states if each is not None), "0")
    if element.tag.endswith("checkBox"):
        return "[ ] " if state in _OFF else "[x] "
    choices = [attribute(each, "val") for each in element.iterfind("{*}listEntry")]
    return element.get("string") or {str(n): x for n, x in enumerate(choices)}.get(state, "")


def _run(sibling: Any, text: str) -> Any:
    run, words = (sibling.makeelement(sibling_tag(sibling, tag)) for tag in "rt")
    words.text = text
    words.set(_SPACE, "preserve")
    run.append(words)
    return run


def _number_heading(paragraph: Any, inherited: list[Any]) -> None:
    """Copy the list level from a paragraph's style onto the paragraph.

    anydoc overlooks a level that comes from a style, and would number 1.1 as 2.
    """
    numberings = (style.find("{*}pPr/{*}numPr") for style in inherited)
    numbering = next((each for each in numberings if each is not None), None)
    has_level = numbering is not None and numbering.find("{*}ilvl") is not None
    if has_level and paragraph.find("{*}pPr/{*}numPr") is None:
        paragraph.find("{*}pPr").append(deepcopy(numbering))


def _place_comments(comments: Any, document: Any) -> None:
    """Add each comment as a paragraph after the one that it is about."""
    body = document.find("{*}body")
    places = {
        attribute(mark, "id"): paragraph
        for mark in document.iter("{*}commentReference")
        for paragraph in mark.iterancestors("{*}p")
    }
    for comment in reversed(comments.findall("{*}comment")):
        author, said = attribute(comment, "author"), " ".join(map(text_in, comment.iter("{*}p")))
        paragraph = body.makeelement(sibling_tag(body, "p"))
        paragraph.append(_run(body, comment_line(said, author)))
        places.get(attribute(comment, "id"), body[-1]).addnext(paragraph)


def _as_document(package: Package, name: str) -> Any:
    """A header or footer, converted as if it were the body of a file of its own."""
    root = deepcopy(package.xml(name))
    body = root.makeelement(sibling_tag(root, "body"))
    body.extend(list(root))
    root.tag = sibling_tag(root, "document")
    root.append(body)
    links = {links_of(_MAIN): own} if (own := package.parts.get(links_of(name))) else {}
    return convert({_MAIN: xml_bytes(root), **links}, "docx")
