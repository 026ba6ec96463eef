"""Word files: with their comments, headers and footers, exponents and the numbers of headings."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from brain.retrieval._readers.inline import shifted
from brain.retrieval._readers.office.content import Content
from brain.retrieval._readers.office.package import (
    Package,
    attribute,
    convert,
    links_of,
    sibling_tag,
    written,
)
from brain.retrieval._readers.outline import Outline

_MAIN = "word/document.xml"
_SPACE = "{http://www.w3.org/XML/1998/namespace}space"


def read(package: Package, outline: Outline) -> None:
    main = package.main()
    document, margins = package.xml(main), package.related(main, "header", "footer")
    styles = {
        attribute(style, "styleId"): style
        for name in package.related(main, "styles")
        for style in package.xml(name).iter("{*}style")
    }
    for name in (main, *margins, *package.related(main, "footnotes", "endnotes", "comments")):
        _spell_out(package.xml(name), styles)
    for name in package.related(main, "comments"):
        _place_comments(package.xml(name), document)
    titles = set()
    for paragraph in document.iter("{*}p"):
        inherited = list(_lineage(paragraph.find("{*}pPr/{*}pStyle"), styles))
        _number(paragraph, inherited)
        if any(attribute(each.find("{*}name"), "val").lower() == "title" for each in inherited):
            titles.add(_text(paragraph))
    Content(package.convert("docx"), outline).read(titles)
    # Sections often repeat a header, so those that say the same are read once.
    for name in {_text(package.xml(name)): name for name in margins}.values():
        Content(_as_document(package, name), outline).read()


def _lineage(reference: Any, styles: dict[str, Any]) -> Iterator[Any]:
    """A style, then those that it is based on."""
    for _ in range(10):  # they may be based on each other in a ring
        if reference is None or (style := styles.get(attribute(reference, "val"))) is None:
            return
        yield style
        reference = style.find("{*}basedOn")


def _spell_out(part: Any, styles: dict[str, Any]) -> None:
    for hyphen in list(part.iter("{*}noBreakHyphen")):
        hyphen.tag, hyphen.text = sibling_tag(hyphen, "t"), "-"
    for ruby in list(part.iter("{*}ruby")):  # text with its pronunciation above it
        text = "".join(map(_text, ruby.iter("{*}rubyBase")))
        ruby.clear()
        ruby.tag, ruby.text = sibling_tag(ruby, "t"), text
    for run in part.iter("{*}r"):
        looks = (run, *_lineage(run.find("{*}rPr/{*}rStyle"), styles))
        shifts = (attribute(each.find("{*}rPr/{*}vertAlign"), "val") for each in looks)
        if (shift := next(filter(None, shifts), "")) in ("superscript", "subscript"):
            for text in run.iterfind("{*}t"):
                text.text = shifted(text.text or "", up=shift == "superscript")


def _number(paragraph: Any, inherited: list[Any]) -> None:
    """The library overlooks the list level that a style gives, and would count 1.1 as 2."""
    numberings = (style.find("{*}pPr/{*}numPr") for style in inherited)
    numbering = next((each for each in numberings if each is not None), None)
    has_level = numbering is not None and numbering.find("{*}ilvl") is not None
    if has_level and paragraph.find("{*}pPr/{*}numPr") is None:
        paragraph.find("{*}pPr").append(deepcopy(numbering))


def _place_comments(comments: Any, document: Any) -> None:
    """Each becomes a paragraph after the one that it is about."""
    body = document.find("{*}body")
    places = {
        attribute(mark, "id"): paragraph
        for mark in document.iter("{*}commentReference")
        for paragraph in mark.iterancestors("{*}p")
    }
    for comment in reversed(comments.findall("{*}comment")):
        author, said = attribute(comment, "author"), " ".join(map(_text, comment.iter("{*}p")))
        paragraph, run, text = (body.makeelement(sibling_tag(body, tag)) for tag in "prt")
        text.text = f"Comment by {author}: {said}" if author else f"Comment: {said}"
        text.set(_SPACE, "preserve")
        run.append(text)
        paragraph.append(run)
        places.get(attribute(comment, "id"), body[-1]).addnext(paragraph)


def _as_document(package: Package, name: str) -> Any:
    """A header or footer, converted as if it were the body of a file of its own."""
    root = deepcopy(package.xml(name))
    body = root.makeelement(sibling_tag(root, "body"))
    body.extend(list(root))
    root.tag = sibling_tag(root, "document")
    root.append(body)
    links = package.parts.get(links_of(name))
    return convert({_MAIN: written(root), **({links_of(_MAIN): links} if links else {})}, "docx")


def _text(element: Any) -> str:
    return "".join(each.text or "" for each in element.iter("{*}t")).strip()
