"""Reads PDF with pypdf, page by page, with its form values, comments and links."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator
from typing import Any

from brain._files.text import UnreadableError
from brain._values.checks import import_extra
from brain.retrieval._readers import Outline, shifted, tidy
from brain.retrieval._readers.text import read_text

_BROKEN_WORD = re.compile(r"\b([^\W\d_]++)([-\u2010\xad]) *\n *([^\W\d_]+)")
_WORD = re.compile(r"\w+(?:-\w+)*")
_EXPONENT = re.compile(r"[-+−–]?\d+|[-+−–]")


def read_pdf(data: bytes, outline: Outline) -> None:
    pypdf = import_extra("pypdf", "docs")
    document = pypdf.PdfReader(io.BytesIO(data))
    if document.is_encrypted and not document.decrypt(""):
        raise UnreadableError("it needs a password")
    unpacked = extracted = 0
    seen: set[int] = set()
    pages = []
    for page in document.pages:
        for stream in _drawings(page, seen):
            unpacked += len(stream.get_data())
            outline.check_size(unpacked, unpacked=True)
        drawn = tidy(_text_with_exponents(page))
        pages.append((drawn, tidy("\n".join(dict.fromkeys(_annotations(page, drawn))))))
        extracted += sum(map(len, pages[-1]))  # pages may share one stream
        outline.check_size(extracted, unpacked=True)
    words = {w.lower() for drawn, _ in pages for w in _WORD.findall(_BROKEN_WORD.sub(" ", drawn))}
    for number, (drawn, notes) in enumerate(pages, 1):
        outline.place = {"page": number}
        read_text(_BROKEN_WORD.sub(lambda match: _rejoined(match, words), drawn), outline)
        outline.code(notes)
    if not outline.blocks():
        raise UnreadableError("it has no text; if it is a scan, run OCR on it first")
    if empty := [str(number) for number, (drawn, _) in enumerate(pages, 1) if not drawn.strip()]:
        which = f"page {empty[0]} has" if len(empty) == 1 else f"pages {', '.join(empty)} have"
        outline.leave_out(f"{which} no text; if scanned, run OCR on the file first")


def _text_with_exponents(page: Any) -> str:
    """The page's text, with small raised numbers marked, so that 10⁶ is not read as 106."""
    pieces: list[tuple[str, float, float]] = []  # each text, its size and its baseline's height
    rise = shown_rise = 0.0

    def note_operator(operator: bytes, operands: list[Any], *_: Any) -> None:
        nonlocal rise, shown_rise
        if operator == b"Ts" and operands:
            rise = float(operands[0])
        elif operator in (b"Tj", b"TJ"):
            shown_rise = rise

    def note_text(text: str, cm: list[float], tm: list[float], _font: Any, size: float) -> None:
        scale = math.hypot(tm[2], tm[3]) * math.hypot(cm[2], cm[3])
        height = tm[4] * cm[1] + tm[5] * cm[3] + cm[5] + shown_rise * scale
        if text.strip():
            pieces.append((text.strip(), size * scale, height))

    text: str = page.extract_text(visitor_operand_after=note_operator, visitor_text=note_text)
    parts, done, base_size, base_height = [], 0, 0.0, 0.0
    for piece, size, height in pieces:
        # Pieces come in the text's order, but pypdf reports a form's text twice.
        start = done
        while text[start : start + 1].isspace():
            start += 1
        if not text.startswith(piece, start):
            continue
        is_raised = size < 0.9 * base_size and 0.2 < (height - base_height) / base_size < 0.7
        if is_raised and start == done and _EXPONENT.fullmatch(piece):
            parts.append(shifted(piece, up=True))
        else:
            parts.append(text[done:start] + piece)
            base_size, base_height = size, height
        done = start + len(piece)
    return "".join(parts) + text[done:]


def _rejoined(match: re.Match[str], words: set[str]) -> str:
    """Join a word that was hyphenated at the end of a line.

    The document's other `words` tell whether the hyphen belongs to it.
    """
    start, hyphen, end = match.groups()
    whole, compound = start + end, f"{start}-{end}"
    if hyphen == "\xad" or whole.lower() in words:
        return whole
    is_compound = compound.lower() in words or {start.lower(), end.lower()} <= words
    return compound if is_compound or start[-1].isupper() != end[0].isupper() else whole


def _annotations(page: Any, drawn: str) -> Iterator[str]:
    """What lies on top of a page: the values in a form, comments and the addresses of links."""
    for each in _entry(page, "/Annots") or ():
        note = each.get_object()
        if _entry(note, "/Subtype") == "/Widget":
            field = note if "/T" in note else _entry(note, "/Parent")
            value = _entry(field, "/V")
            values = [_string(one) for one in (value if isinstance(value, list) else [value])]
            if any(values) and value != "/Off":
                name = _string(_entry(field, "/TU") or _entry(field, "/T"))
                yield f"{name}: {', '.join(values)}"
        elif address := _string(_entry(_entry(note, "/A"), "/URI")):
            if address not in drawn:
                yield f"Link: {address}"
        elif _entry(note, "/Subtype") != "/Link" and (said := _string(_entry(note, "/Contents"))):
            yield f"Comment: {said}"


def _string(value: Any) -> str:
    """A PDF value as text. A ticked box has a name such as /Yes, and a signature has no text."""
    if isinstance(value, import_extra("pypdf", "docs").generic.NameObject):
        return str(value[1:])
    return value.strip() if isinstance(value, str) else ""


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
    """An entry of a PDF dictionary, or None. Indexing follows a reference, and `get` does not."""
    present = isinstance(dictionary, dict) and name in dictionary
    return dictionary[name] if present else None
