"""Reads a PDF with PDFium, page by page, and names what could not be read.

`spans` measures a page's text and cuts it at its gaps, `layout` puts the spans in rows, and
`tables` finds the tables among those. `notes` reads forms, comments and links.
"""

from __future__ import annotations

import base64
import ctypes
import functools
import io
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from brain._files.text import UnreadableError
from brain.retrieval._readers import Outline, tidy
from brain.retrieval._readers.pdf.layout import rows_of
from brain.retrieval._readers.pdf.notes import attachment_name, notes_of
from brain.retrieval._readers.pdf.spans import (
    SYLLABIC,
    Span,
    characters,
    is_from_ocr,
    is_right_to_left,
    join_syllables,
    spans_by_direction,
)
from brain.retrieval._readers.pdf.tables import Table, parts_of

_PDFIUM = threading.Lock()  # it crashes if two threads use it at once
if hasattr(os, "register_at_fork"):  # or a child could inherit the lock, and wait for ever
    os.register_at_fork(
        before=_PDFIUM.acquire, after_in_parent=_PDFIUM.release, after_in_child=_PDFIUM.release
    )
_LITTLE_TEXT = 300  # characters. A scan may have this much in a stamp or a page number
# What may be wrong with a page, as it reads after "page 3 has" in the report.
_EMPTY = "no text; if scanned, read the file with OCR"
_PICTURE = "a large picture and little text; if scanned, read the file with OCR"
_UNKNOWN_LETTERS = "a font that does not say what its letters are; read the file with OCR"
_DAMAGED = "damage, and cannot be read"


def read_pdf(data: bytes, outline: Outline) -> None:
    pages: list[tuple[list[Table | str], list[str]]] = []
    faults: dict[str, list[int]] = {}
    with _PDFIUM, _opened(data, outline) as (document, form):
        parts: list[Table | str] = []
        for number in range(len(document)):
            try:
                with closing(document[number]) as page:
                    parts, notes, fault = _read_page(page, form, parts, outline)
            except pypdfium2.PdfiumError:
                parts, notes, fault = [], [], _DAMAGED
            pages.append((parts, notes))
            if fault:
                faults.setdefault(fault, []).append(number + 1)
    _fill(outline, pages)
    if not outline.blocks():
        raise UnreadableError("; ".join([f"it has {_EMPTY}", *outline.left_out]))
    for fault, numbers in faults.items():
        outline.leave_out_pages(numbers, fault)


@contextmanager
def _opened(data: bytes, outline: Outline) -> Iterator[tuple[Any, Any]]:
    """The document and its form."""
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise UnreadableError("it needs a password") from None
        raise
    with document:
        if pdfium.FPDF_GetSecurityHandlerRevision(document) >= 0:
            document.save(plain := io.BytesIO(), flags=pdfium.FPDF_REMOVE_SECURITY)
            data = plain.getvalue()
        _check_unpacked_size(data, outline)
        for number in range(pdfium.FPDFDoc_GetAttachmentCount(document)):
            attachment = pdfium.FPDFDoc_GetAttachment(document, number)
            outline.leave_out_attachment(attachment_name(attachment))
        if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
            outline.leave_out("its XFA form is not read; print it to a new PDF")
        settings = pdfium.FPDF_FORMFILLINFO(version=2)
        form = pdfium.FPDFDOC_InitFormFillEnvironment(document, settings)
        try:
            yield document, form
        finally:
            pdfium.FPDFDOC_ExitFormFillEnvironment(form)


_STREAM = re.compile(rb">>\s*stream\r?\n?")
_NOT_DRAWING = re.compile(rb"/Subtype\s*/Image\b|/EmbeddedFile\b|/Length1\b")  # the last is a font
_DEFLATED = re.compile(rb"/Fl(?:ateDecode)?\b")
_STEP = 1 << 20


def _check_unpacked_size(data: bytes, outline: Outline) -> None:
    """Raise if what draws the pages unpacks to more than the limit, since PDFium has none."""
    size = end = 0
    while match := _STREAM.search(data, end):
        about = data[max(data.rfind(b"obj", end, match.start()), end) : match.start()]
        end = data.find(b"endstream", match.end()) % (len(data) + 1)
        if _NOT_DRAWING.search(about):
            continue
        content = data[match.end() : end]
        try:
            if b"/ASCII85" in about:
                content = base64.a85decode(content.partition(b"~")[0])
            for _ in _DEFLATED.findall(about):
                unpacker, pieces = zlib.decompressobj(), []
                while piece := unpacker.decompress(content, _STEP):
                    pieces.append(piece)
                    content, size = unpacker.unconsumed_tail, size + len(piece)
                    outline.check_size(size, unpacked=True)
                content = b"".join(pieces)
        except (ValueError, zlib.error):  # PDFium reads what it can, and says nothing
            outline.leave_out("it is damaged in part, so some of its text may be missing")


def _read_page(
    page: Any, form: Any, before: list[Table | str], outline: Outline
) -> tuple[list[Table | str], list[str], str]:
    """A page's tables and text, its notes, and what is wrong with it."""
    text, letters = _text_page(page)
    with closing(text):
        outline.count_unpacked(text.count_chars())  # pages may share what draws them
        found = spans_by_direction(text.raw, letters)
        sizes = {angle: sum(len(span.text) for span in spans) for angle, spans in found.items()}
        directions = sorted(sizes, key=sizes.__getitem__, reverse=True) or [0]
        main = found.setdefault(directions[0], [])
        fault = _fault(page, text, main, sum(sizes.values()))
        notes = notes_of(page, form, main, directions[0], outline)
        if is_right_to_left("".join(span.text for span in main)):
            for span in main:
                span.left, span.right = -span.right, -span.left
        font = functools.partial(_font, text)
        parts = parts_of(rows_of(main), font, before)
        for angle in directions[1:]:  # first, so that a table that runs on stays last
            parts = parts_of(rows_of(found[angle]), font, []) + parts
    return parts, notes, fault


def _text_page(page: Any) -> tuple[Any, str]:
    """PDFium's text page, and its characters."""
    text = page.get_textpage()
    if SYLLABIC.search(letters := characters(text.raw)):
        text.close()
        join_syllables(page)
        text = page.get_textpage()
        letters = characters(text.raw)
    return text, letters


def _font(text: Any, span: Span) -> bytes:
    name = ctypes.create_string_buffer(200)
    pdfium.FPDFText_GetFontInfo(text, span.start, name, len(name), None)
    return name.value


def _fault(page: Any, text: Any, spans: list[Span], size: int) -> str:
    if not size:
        return _EMPTY
    sample = spans[:: len(spans) // 10 + 1]
    if 2 * sum(pdfium.FPDFText_HasUnicodeMapError(text, s.start) > 0 for s in sample) > len(sample):
        return _UNKNOWN_LETTERS
    if size < _LITTLE_TEXT and not is_from_ocr(text):
        for picture in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]):
            left, bottom, right, top = picture.get_bounds()
            if (right - left) * (top - bottom) > 0.5 * page.get_width() * page.get_height():
                return _PICTURE
    return ""


def _fill(outline: Outline, pages: list[tuple[list[Table | str], list[str]]]) -> None:
    """Add the pages' parts. It comes last, since joining a broken word takes all the words."""
    texts = (part for parts, _ in pages for part in parts if isinstance(part, str))
    unbroken = _unbroken("\n".join(texts))
    for number, (parts, notes) in enumerate(pages, 1):
        outline.place = {"page": number}
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                outline.paragraph(unbroken(tidy("\n".join(map(str, run)))))
                continue
            for table in run:
                assert isinstance(table, Table)
                lines = [unbroken(tidy(line)).replace("\n", " ") for line in table.lines()]
                outline.table(lines, len(table.header))
        outline.code(tidy("\n".join(notes)))


_BREAK = re.compile(r"([-\u2010\xad]) *\n *([^\W\d_]+)")  # a hyphen, and the rest of its word
_LAST_WORD = re.compile(r"\b[^\W\d_]+\Z")
_WORD = re.compile(r"\w+(?:-\w+)*")


def _unbroken(document: str) -> Callable[[str], str]:
    """A function that joins the words that were hyphenated at the end of a line.

    The document's other words tell whether the hyphen belongs to one.
    """
    whole_words, breaks = _BREAK.subn("_", document)  # so that neither half counts as a word
    words = set(_WORD.findall(" ".join(set(whole_words.split())).lower())) if breaks else set()

    def rejoined(match: re.Match[str]) -> str:
        before = _LAST_WORD.search(match.string, max(match.start() - 50, 0), match.start())
        if not before:
            return match[0]
        start, (hyphen, end) = before[0], match.groups()
        if hyphen == "\xad" or (start + end).lower() in words:
            return end
        is_compound = f"{start}-{end}".lower() in words or {start.lower(), end.lower()} <= words
        return f"-{end}" if is_compound or start[-1].isupper() != end[0].isupper() else end

    return functools.partial(_BREAK.sub, rejoined)
