"""Reads PDF with PDFium, page by page.

`characters` measures the text, `spans` cuts it at its gaps, `layout` puts it in rows, and `tables`
finds the tables among those. `notes` reads forms, comments and links. `document` uses them all.
"""

from __future__ import annotations

from brain._values.checks import import_extra
from brain.retrieval._readers import Outline


def read_pdf(data: bytes, outline: Outline) -> None:
    import_extra("pypdfium2", "docs")
    from brain.retrieval._readers.pdf.document import read_document

    read_document(data, outline)
