"""PowerPoint files: with the number of each slide, its comments and exponents."""

from __future__ import annotations

from copy import deepcopy
from html import escape
from typing import Any

from brain.retrieval._readers.inline import shifted
from brain.retrieval._readers.office.content import NEW_SLIDE, Content
from brain.retrieval._readers.office.package import Package, attribute, links_of, parse
from brain.retrieval._readers.outline import Outline

_SCHEMAS = "http://schemas.openxmlformats.org"
_NAMES = f'xmlns="{_SCHEMAS}/presentationml/2006/main" xmlns:a="{_SCHEMAS}/drawingml/2006/main"'
_DIVIDER = "brain-divider"


def read(package: Package, outline: Outline) -> None:
    main = package.main()
    for name in package.related(main, "slide"):
        for part in (name, *package.related(name, "notesSlide")):
            _spell_out(package.xml(part))
        for comments in package.related(name, "comments"):
            for comment in package.xml(comments).iter("{*}cm"):
                said = " ".join(each.text or "" for each in comment.iter("{*}text", "{*}t"))
                package.xml(name).find(".//{*}spTree").append(parse(_shape(f"Comment: {said}")))
    _divide(package, main)
    Content(package.convert("pptx"), outline).read()


def _spell_out(slide: Any) -> None:
    for run in slide.iter("{*}r"):
        if height := float(attribute(run.find("{*}rPr"), "baseline").rstrip("%") or 0):
            for text in run.iterfind("{*}t"):
                text.text = shifted(text.text or "", up=height > 0)


def _divide(package: Package, main: str) -> None:
    """Shows a slide that says `NEW_SLIDE` before each of the real ones."""
    divider = f"<sld {_NAMES}><cSld><spTree>{_shape(NEW_SLIDE)}</spTree></cSld></sld>"
    package.parts[f"{_DIVIDER}.xml"] = divider.encode()
    links = package.xml(links_of(main))
    kind = f"{_SCHEMAS}/officeDocument/2006/relationships/slide"
    links.append(links.makeelement(links[0].tag, Id=_DIVIDER, Type=kind, Target=f"/{_DIVIDER}.xml"))
    for slide in package.xml(main).findall("{*}sldIdLst/{*}sldId"):
        slide.addprevious(before := deepcopy(slide))
        before.attrib.update({key: _DIVIDER for key in slide.attrib if key.endswith("}id")})


def _shape(text: str) -> str:
    return f"<sp {_NAMES}><txBody><a:p><a:r><a:t>{escape(text)}</a:t></a:r></a:p></txBody></sp>"
