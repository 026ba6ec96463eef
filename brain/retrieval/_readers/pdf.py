"""Reading PDF, page by page, with pypdf."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

from brain._files.text import UnreadableError
from brain._values.checks import import_extra
from brain.retrieval._documents import tidy
from brain.retrieval._readers import text
from brain.retrieval._readers.outline import Outline


def read(data: bytes, outline: Outline) -> None:
    pypdf = import_extra("pypdf", "docs")
    document = pypdf.PdfReader(io.BytesIO(data))
    if document.is_encrypted and not document.decrypt(""):
        raise UnreadableError("it needs a password")
    unpacked = extracted = 0
    seen: set[int] = set()
    for number, page in enumerate(document.pages, 1):
        for stream in _drawings(page, seen):
            unpacked += len(stream.get_data())
            outline.check_size(unpacked, unpacked=True)
        found = tidy(page.extract_text())
        extracted += len(found)  # pages may share one stream
        outline.check_size(extracted, unpacked=True)
        outline.place = {"page": number}
        text.read(found, outline)
    if not outline.blocks():
        raise UnreadableError("it has no text; if it is a scan, run OCR on it first")


def _drawings(owner: Any, seen: set[int]) -> Iterator[Any]:
    """The streams that draw a page and the forms on it, each once. Images are never unpacked."""
    contents = _entry(owner, "/Contents")
    forms = _entry(_entry(owner, "/Resources"), "/XObject")
    drawn = [each.get_object() for each in forms.values()] if isinstance(forms, dict) else []
    streams = [each.get_object() for each in contents] if isinstance(contents, list) else [contents]
    for stream in streams + [each for each in drawn if _entry(each, "/Subtype") == "/Form"]:
        if hasattr(stream, "get_data") and id(stream) not in seen:
            seen.add(id(stream))
            yield stream
            yield from _drawings(stream, seen)


def _entry(dictionary: Any, name: str) -> Any:
    """Indexing follows a reference, which `get` does not."""
    present = isinstance(dictionary, dict) and name in dictionary
    return dictionary[name] if present else None
