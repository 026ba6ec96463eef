"""Reading Word documents, with python-docx."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from brain._files.text import UnreadableError
from brain._values.checks import import_extra
from brain.retrieval._documents import tidy
from brain.retrieval._readers.outline import Outline

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_FALLBACK = "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"
_UNSEEN = {f"{_W}del", f"{_W}moveFrom", f"{_W}pPr", _FALLBACK}
_MARKS = {f"{_W}tab": "\t", f"{_W}br": "\n", f"{_W}cr": "\n", f"{_W}noBreakHyphen": "-"}
_HEADING = re.compile(r"heading (\d)|title", re.IGNORECASE)
_NOTES = ("/footnotes", "/endnotes", "/header", "/footer")


def read(data: bytes, outline: Outline) -> None:
    docx = import_extra("docx", "docs")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise UnreadableError("it needs a password, or is an old .doc; save it as a plain .docx")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        outline.check_size(sum(part.file_size for part in archive.infolist()), unpacked=True)
        if broken := archive.testzip():  # which also finds a part that lies about its size
            raise UnreadableError(f"it is damaged, in its part {broken}")
    document = docx.Document(io.BytesIO(data))
    levels = {style.style_id: _level(style) for style in document.styles}
    _read_blocks(document.element.body, levels, outline)
    for link in document.part.rels.values():
        if link.reltype.endswith(_NOTES) and not link.is_external:
            outline.leave_headings()
            _read_blocks(docx.oxml.parse_xml(link.target_part.blob), {}, outline)


def _level(style: Any) -> int | None:
    """The heading level of a style, or of the one that it is based on."""
    for _ in range(10):  # styles may be based on each other in a ring
        if style is None or (style.name or "").lower() == "toc heading":
            break
        if heading := _HEADING.fullmatch(style.name or ""):
            return int(heading[1] or 0)
        style = getattr(style, "base_style", None)
    return None


def _read_blocks(parent: Any, levels: dict[str, int | None], outline: Outline) -> None:
    """Walks the XML, since the library's `text` leaves out insertions, fields and text boxes."""
    for block in _nearest(parent, "p", "tbl"):
        if block.tag == f"{_W}tbl":
            rows = _nearest(block, "tr")
            outline.cells([_text(cell) for cell in _nearest(row, "tc")] for row in rows)
            continue
        style = block.find(f"{_W}pPr/{_W}pStyle")
        level = None if style is None else levels.get(style.get(f"{_W}val"))
        if level is None:
            outline.paragraph(_text(block))
        else:
            outline.heading(level, _text(block))


def _nearest(parent: Any, *names: str) -> Iterator[Any]:
    for child in parent:
        if child.tag in [_W + name for name in names]:
            yield child
        elif child.tag not in _UNSEEN:
            yield from _nearest(child, *names)


def _text(element: Any) -> str:
    return tidy("".join(_runs(element)))


def _runs(element: Any) -> Iterator[str]:
    for child in element:
        if str(child.tag).endswith("}t"):  # of a run or an equation
            yield child.text or ""
        elif child.tag in _MARKS:
            yield _MARKS[child.tag]
        elif child.tag == f"{_W}p":
            yield from ("\n", *_runs(child), "\n")
        elif child.tag not in _UNSEEN:
            yield from _runs(child)
