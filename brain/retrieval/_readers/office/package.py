"""The ZIP archive of XML parts that most office files are, open for changes."""

from __future__ import annotations

import io
import posixpath
import zipfile
from typing import Any
from urllib.parse import unquote

from brain._files.text import UnreadableError
from brain._values.checks import import_extra
from brain.retrieval._readers.outline import Outline


class Package:
    """Tags are sought as `{*}name`, since Strict Open XML has namespaces of its own."""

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
                with archive.open(part) as file:  # never more than it says that it has
                    self.parts[part.filename] = file.read(part.file_size + 1)

    def xml(self, name: str) -> Any:
        """A part's root element. Changes to it are seen by `convert`."""
        if name not in self._trees:
            self._trees[name] = parse(self.parts[name])
        return self._trees[name]

    def main(self) -> str:
        """The name of the part that is the document, presentation or workbook."""
        return self.related("", "officeDocument")[0]

    def related(self, name: str, *kinds: str) -> list[str]:
        """The parts of these kinds that a part refers to."""
        links = self.xml(links_of(name)) if links_of(name) in self.parts else ()
        targets = (
            posixpath.join("/", posixpath.dirname(name), unquote(link.get("Target", "")))
            for link in links
            if link.get("Type", "").rpartition("/")[2] in kinds
        )
        names = dict.fromkeys(posixpath.normpath(each).lstrip("/") for each in targets)
        return [each for each in names if each in self.parts]

    def convert(self, format: str) -> Any:
        return convert(self.parts | {k: written(v) for k, v in self._trees.items()}, format)


def convert(parts: dict[str, bytes], format: str) -> Any:
    """The library's document for a package of these parts."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return import_extra("anydoc", "docs").to_document(packed.getvalue(), format)


def parse(xml: bytes | str) -> Any:
    etree = import_extra("lxml.etree", "docs")
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True))


def written(root: Any) -> bytes:
    return bytes(import_extra("lxml.etree", "docs").tostring(root, encoding="utf-8"))


def links_of(name: str) -> str:
    folder, file = posixpath.split(name)
    return posixpath.join(folder, "_rels", f"{file}.rels")


def attribute(element: Any, name: str) -> str:
    """Its value in whichever namespace; empty if it, or the element, is not there."""
    found = () if element is None else element.items()
    return next((value for key, value in found if key.rpartition("}")[2] == name), "")


def sibling_tag(element: Any, name: str) -> str:
    """A tag in the element's own namespace."""
    return f"{element.tag.rpartition('}')[0]}}}{name}"
