"""Reads PDF with PDFium, page by page.

`spans` gets the text and its places, `layout` puts it in rows, `tables` finds the tables among
those, and `notes` reads forms, comments and links. They load PDFium, so they are imported late.
"""

from __future__ import annotations

from brain._values.checks import import_extra
from brain.retrieval._readers import Outline


def read_pdf(data: bytes, outline: Outline) -> None:
    import_extra("pypdfium2", "docs")
    from brain.retrieval._readers.pdf.document import read_document

    read_document(data, outline)
