"""Reads a PowerPoint file."""

from __future__ import annotations

from copy import deepcopy
from html import escape
from typing import Any

from brain.retrieval._readers import Outline
from brain.retrieval._readers.office.content import NEW_SLIDE, Content
from brain.retrieval._readers.office.package import (
    Package,
    attribute,
    links_of,
    parse_xml,
    shift_run,
)

_SCHEMAS = "http://schemas.openxmlformats.org"
_XMLNS = f'xmlns="{_SCHEMAS}/presentationml/2006/main" xmlns:a="{_SCHEMAS}/drawingml/2006/main"'
_DIVIDER = "brain-divider"


def read_powerpoint(package: Package, outline: Outline) -> None:
    """Read a PowerPoint file, with its slides' numbers and its comments."""
    main = package.main()
    for name in package.related(main, "slide"):
        for part in (name, *package.related(name, "notesSlide")):
            _spell_out_slide(package.xml(part))
        for comments in package.related(name, "comments"):
            for comment in package.xml(comments).iter("{*}cm"):
                said = " ".join(each.text or "" for each in comment.iter("{*}text", "{*}t"))
                box = parse_xml(_text_box(f"Comment: {said}"))
                package.xml(name).find(".//{*}spTree").append(box)
    _divide_slides(package, main)
    Content(package.convert("pptx"), outline).read()


def _spell_out_slide(slide: Any) -> None:
    """Turn exponents into plain text."""
    for run in slide.iter("{*}r"):
        if height := float(attribute(run.find("{*}rPr"), "baseline").rstrip("%") or 0):
            shift_run(run, up=height > 0)


def _divide_slides(package: Package, main: str) -> None:
    """Insert a slide that says `NEW_SLIDE` before each of the real ones."""
    divider = f"<sld {_XMLNS}><cSld><spTree>{_text_box(NEW_SLIDE)}</spTree></cSld></sld>"
    package.parts[f"{_DIVIDER}.xml"] = divider.encode()
    links = package.xml(links_of(main))
    kind = f"{_SCHEMAS}/officeDocument/2006/relationships/slide"
    links.append(links.makeelement(links[0].tag, Id=_DIVIDER, Type=kind, Target=f"/{_DIVIDER}.xml"))
    for slide in package.xml(main).findall("{*}sldIdLst/{*}sldId"):
        slide.addprevious(before := deepcopy(slide))
        before.attrib.update({key: _DIVIDER for key in slide.attrib if key.endswith("}id")})


def _text_box(text: str) -> str:
    return f"<sp {_XMLNS}><txBody><a:p><a:r><a:t>{escape(text)}</a:t></a:r></a:p></txBody></sp>"
