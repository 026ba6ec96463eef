"""Reads a PowerPoint file."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from functools import cache, partial
from html import escape
from typing import Any

import attrs

from brain.retrieval._readers import Outline, comment_line
from brain.retrieval._readers.office.content import HEADER_ROW, NEW_SLIDE, Content, mark_row
from brain.retrieval._readers.office.package import (
    CENTIMETRE,
    Package,
    attribute,
    links_of,
    parse_xml,
    shift_run,
    text_in,
)
from brain.retrieval._readers.office.slides import Box, arrange, name_pictures

_SCHEMAS = "http://schemas.openxmlformats.org"
_XMLNS = f'xmlns="{_SCHEMAS}/presentationml/2006/main" xmlns:a="{_SCHEMAS}/drawingml/2006/main"'
_DIVIDER = "brain-divider"


def read_powerpoint(package: Package, outline: Outline) -> None:
    """Read a PowerPoint file, with its slides' numbers and its comments."""
    main = package.main()
    names = package.links(main, "slide")
    slides: list[list[Box]] = []
    placeholders = cache(partial(_placeholders, package))  # many slides share a layout
    for entry in package.xml(main).iterfind("{*}sldIdLst/{*}sldId"):
        name = next((names.get(v, "") for k, v in entry.items() if k.endswith("}id")), "")
        tree = package.xml(name).find(".//{*}spTree") if name in package.parts else None
        if tree is None:
            slides.append([])
            continue
        slides.append(list(_boxes(tree, placeholders(*package.related(name, "slideLayout")))))
        arrange(slides[-1], tree)
        for part in (name, *package.related(name, "notesSlide")):
            _spell_out_slide(package.xml(part))
        for comment in package.elements(name, "comments", ".//{*}cm"):
            said = " ".join(each.text or "" for each in comment.iter("{*}text", "{*}t"))
            tree.append(parse_xml(_text_box(comment_line(said))))
    name_pictures(slides, outline)
    _divide_slides(package, main)
    Content(package.convert("pptx"), outline).read()


_Place = tuple[float, float, float, float]  # left, top, width and height
_NOWHERE: _Place = (0, 0, 0, 0)


def _placeholders(package: Package, *layouts: str) -> dict[str, _Place]:
    """Where a slide's layout puts its placeholders, by index, and its master does, by type."""
    masters = [master for each in layouts for master in package.related(each, "slideMaster")]
    places: dict[str, _Place] = {}
    for name in (*masters, *layouts):
        for shape in package.xml(name).iter("{*}sp"):
            if (mark := shape.find("*/{*}nvPr/{*}ph")) is not None:
                kind = mark.get("type", "body")
                if place := _place(shape.find("*/{*}xfrm")) or places.get(kind):
                    places[kind if name in masters else mark.get("idx", "0")] = place
    return places


def _place(transform: Any, corner: str = "off", size: str = "ext") -> _Place | None:
    if transform is None:
        return None
    at, extent = transform.find(f"{{*}}{corner}"), transform.find(f"{{*}}{size}")
    pairs = (at, "x"), (at, "y"), (extent, "cx"), (extent, "cy")
    left, top, width, height = (float(attribute(*pair) or 0) / CENTIMETRE for pair in pairs)
    return left, top, width, height


def _boxes(group: Any, placeholders: dict[str, _Place]) -> Iterator[Box]:
    """The shapes in a group and in its inner groups, with their places as the group sees them."""
    tags = "sp", "pic", "graphicFrame", "AlternateContent", "grpSp"
    for shape in group.iterchildren(*(f"{{*}}{tag}" for tag in tags)):
        if shape.tag.endswith("grpSp"):
            yield from _grouped_boxes(shape, placeholders)
            continue
        mark = shape.find(".//{*}nvPr/{*}ph")
        kind = attribute(mark, "type")
        inherited = placeholders.get(attribute(mark, "idx") or "0") or placeholders.get(kind)
        place = _place(shape.find(".//{*}xfrm")) or (None if mark is None else inherited)
        text = text_in(shape) or "chart" * shape.tag.endswith("Frame")  # whose text is elsewhere
        text = "" if kind in ("sldNum", "dt", "ftr") else text
        is_picture = shape.find(".//{*}blip") is not None
        yield Box(shape, *(place or _NOWHERE), text, kind in ("title", "ctrTitle"), is_picture)


def _grouped_boxes(group: Any, placeholders: dict[str, _Place]) -> Iterator[Box]:
    """The shapes in a group, moved, stretched and flipped as it is."""
    transform = group.find("{*}grpSpPr/{*}xfrm")
    left, top, width, height = _place(transform) or _NOWHERE
    x, y, across, down = _place(transform, "chOff", "chExt") or _NOWHERE
    wider, taller = width / across if across else 1, height / down if down else 1
    for box in _boxes(group, placeholders):
        dx, dy = (box.left - x) * wider, (box.top - y) * taller
        w, h = box.width * wider, box.height * taller
        dx = width - dx - w if attribute(transform, "flipH") in ("1", "true") else dx
        dy = height - dy - h if attribute(transform, "flipV") in ("1", "true") else dy
        yield attrs.evolve(box, left=left + dx, top=top + dy, width=w, height=h)


def _spell_out_slide(slide: Any) -> None:
    """Turn exponents into plain text, and mark the tables' header rows."""
    for run in slide.iter("{*}r"):
        if height := float(attribute(run.find("{*}rPr"), "baseline").rstrip("%") or 0):
            shift_run(run, up=height > 0)
    for table in slide.iter("{*}tbl"):
        if attribute(table.find("{*}tblPr"), "firstRow") in ("1", "true"):
            mark_row(table.find("{*}tr"), HEADER_ROW)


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
