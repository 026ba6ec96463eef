"""Opens the ZIP archive that most office files are, so that its XML can be read and edited."""

from __future__ import annotations

import io
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from brain._files.text import UnreadableError
from brain._values.checks import import_extra
from brain.retrieval._readers import Outline, shifted

CENTIMETRE = 360_000  # in Office's unit of length


class Package:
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
            self._trees[name] = parse_xml(self.parts[name])
        return self._trees[name]

    def main(self) -> str:
        """The name of the part that is the document, presentation or workbook."""
        return self.related("", "officeDocument")[0]

    def links(self, name: str, *kinds: str) -> dict[str, str]:
        """The parts and outside addresses that a part refers to, by id: all, or these kinds."""
        found = {}
        for link in self.xml(links_of(name)) if links_of(name) in self.parts else ():
            if not kinds or link.get("Type", "").rpartition("/")[2] in kinds:
                target = link.get("Target", "")
                if link.get("TargetMode") != "External":
                    path = posixpath.join("/", posixpath.dirname(name), unquote(target))
                    target = posixpath.normpath(path).lstrip("/")
                found[link.get("Id", "")] = target
        return found

    def related(self, name: str, *kinds: str) -> list[str]:
        """The parts of these kinds that a part refers to."""
        return [x for x in dict.fromkeys(self.links(name, *kinds).values()) if x in self.parts]

    def elements(self, name: str, kind: str, path: str = ".") -> Iterator[Any]:
        """What `path` finds in the parts of this kind that a part refers to. By default, roots."""
        for part in self.related(name, kind):
            yield from self.xml(part).iterfind(path)

    def convert(self, format: str) -> Any:
        return convert(self.parts | {k: xml_bytes(v) for k, v in self._trees.items()}, format)


def convert(parts: dict[str, bytes], format: str) -> Any:
    """anydoc's document for an archive of these parts."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return import_extra("anydoc", "docs").to_document(packed.getvalue(), format)


def parse_xml(xml: bytes | str) -> Any:
    etree = import_extra("lxml.etree", "docs")
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True))


def xml_bytes(root: Any) -> bytes:
    return bytes(import_extra("lxml.etree", "docs").tostring(root, encoding="utf-8"))


def links_of(name: str) -> str:
    """The name of the part that lists what this part refers to."""
    folder, file = posixpath.split(name)
    return posixpath.join(folder, "_rels", f"{file}.rels")


def attribute(element: Any, name: str) -> str:
    """An attribute's value in any namespace. Empty if it, or the element, is not there."""
    found = () if element is None else element.items()
    return next((value for key, value in found if key.rpartition("}")[2] == name), "")


def value_of(element: Any, path: str) -> str:
    """The `val` of the element at `path`, which is how Word and Excel write most settings."""
    return attribute(element.find(path), "val")


def style_chain(name: str, styles: dict[str, Any]) -> Iterator[Any]:
    """A style of Word or OpenDocument, and then those that it is based on."""
    for _ in range(10):  # styles may be based on each other in a circle
        if not name or (style := styles.get(name)) is None:
            return
        yield style
        name = value_of(style, "{*}basedOn") or attribute(style, "parent-style-name")


def shift_run(run: Any, *, up: bool) -> None:
    """Rewrite a run of Word, PowerPoint or Excel text as a superscript or a subscript."""
    for text in run.iterfind("{*}t"):
        text.text = shifted(text.text or "", up=up)


def sibling_tag(element: Any, name: str) -> str:
    """A tag in the element's own namespace."""
    return f"{element.tag.rpartition('}')[0]}}}{name}"


def text_in(element: Any) -> str:
    """The text of a paragraph or a comment of Word, PowerPoint or Excel."""
    pieces = element.iter("{*}t", "{*}br")
    return "".join("\n" if x.tag.endswith("br") else x.text or "" for x in pieces).strip()
