"""Reads what lies on top of a PDF's page: the values in a form, comments and links."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

import pypdfium2.raw as pdfium

from brain.retrieval._readers import Outline, comment_line
from brain.retrieval._readers.pdf.spans import Span, turned

_BOXES = (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICES = (pdfium.FPDF_FORMFIELD_COMBOBOX, pdfium.FPDF_FORMFIELD_LISTBOX)
_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW


def notes_of(page: Any, form: Any, spans: list[Span], angle: int, outline: Outline) -> list[str]:
    """A line for each field, comment and link.

    A field's value is also added to `spans` where it is printed, since many fields have a name such
    as "Text7" and only the label beside them says what they are.
    """
    notes = []
    for note in _annotations(page):
        kind = pdfium.FPDFAnnot_GetSubtype(note)
        if kind == pdfium.FPDF_ANNOT_WIDGET:
            name, value, printed = _field(form, note)
            notes.append(value and f"{name}: {value}")
            if printed and not pdfium.FPDFAnnot_GetFlags(note) & _UNSEEN:
                spans += _printed(note, " ".join(printed.split()), angle)
        elif kind == pdfium.FPDF_ANNOT_LINK:
            action = pdfium.FPDFLink_GetAction(pdfium.FPDFAnnot_GetLink(note))
            address = _text(pdfium.FPDFAction_GetURIPath, page.pdf, action, encoding="utf-8")
            if address and not any(address in span.text for span in spans):
                notes.append(f"Link: {address}")
        elif said := _text(pdfium.FPDFAnnot_GetStringValue, note, b"Contents"):
            notes.append(comment_line(said))
        if kind == pdfium.FPDF_ANNOT_FILEATTACHMENT:
            outline.leave_out_attachment(attachment_name(pdfium.FPDFAnnot_GetFileAttachment(note)))
    return list(dict.fromkeys(filter(None, notes)))


def attachment_name(attachment: Any) -> str:
    return _text(pdfium.FPDFAttachment_GetName, attachment)


def _annotations(page: Any) -> Iterator[Any]:
    for number in range(pdfium.FPDFPage_GetAnnotCount(page)):
        if note := pdfium.FPDFPage_GetAnnot(page, number):
            try:
                yield note
            finally:
                pdfium.FPDFPage_CloseAnnot(note)


def _field(form: Any, note: Any) -> tuple[str, str, str]:
    """A field's name, its value, and what it shows."""
    kind = pdfium.FPDFAnnot_GetFormFieldType(form, note)
    if kind < 0:  # it is missing from the form's list of fields
        label, name, value = (
            _text(pdfium.FPDFAnnot_GetStringValue, note, key) for key in (b"TU", b"T", b"V")
        )
        return label or name, "" if value == "Off" else value, ""
    name = _text(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, note)
    name = name or _text(pdfium.FPDFAnnot_GetFormFieldName, form, note)
    value = _text(pdfium.FPDFAnnot_GetFormFieldValue, form, note)
    if kind in _BOXES:
        states = (_text(pdfium.FPDFAnnot_GetStringValue, note, key) for key in (b"AS", b"V"))
        state = next((each for each in states if each not in ("", "Off")), "")
        return name, state and (state if value == "Off" else value), "[x]" if state else "[ ]"
    if kind in _CHOICES:  # whose value is a code, and not what the form shows
        options = range(pdfium.FPDFAnnot_GetOptionCount(form, note))
        chosen = (at for at in options if pdfium.FPDFAnnot_IsOptionSelected(form, note, at))
        labels = (_text(pdfium.FPDFAnnot_GetOptionLabel, form, note, at) for at in chosen)
        value = ", ".join(labels) or value
    return name, value, value


def _printed(note: Any, text: str, angle: int) -> list[Span]:
    """The text as a span in the field's top line, if the field has a place."""
    pdfium.FPDFAnnot_GetRect(note, box := pdfium.FS_RECTF())
    (x0, y0), (x1, y1) = turned(angle, box.left, box.top), turned(angle, box.right, box.bottom)
    left, width, height = min(x0, x1), min(abs(x1 - x0), 5 * len(text)), min(abs(y1 - y0), 20)
    return [Span(text, left, left + width, min(y0, y1) + height / 2 + 3, 13)] if height else []


def _text(function: Any, *arguments: Any, encoding: str = "utf-16-le") -> str:
    """What one of PDFium's functions writes to a buffer, once it has said how long that is."""
    size = function(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    function(*arguments, ctypes.cast(buffer, function.argtypes[-2]), size)
    return buffer.raw.decode(encoding, "replace").rstrip("\0").strip()
