"""The table of file formats. To add one, write a reader in `_readers` and list it in `_FORMATS`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from brain._files.text import UnreadableError
from brain.retrieval._readers import Outline, text_of
from brain.retrieval._readers.html import read_html
from brain.retrieval._readers.mail import read_mail, read_mailbox
from brain.retrieval._readers.office import read_office
from brain.retrieval._readers.pdf import read_pdf
from brain.retrieval._readers.tables import read_csv, read_json, read_json_lines
from brain.retrieval._readers.text import (
    read_code,
    read_markdown_file,
    read_notebook,
    read_rst,
    read_text,
)

Reader = Callable[[bytes, Outline], None]


def _decoding(read: Callable[[str, Outline], None]) -> Reader:
    """Make a reader of bytes from a reader of text."""
    return lambda data, outline: read(text_of(data), outline)


def _read_plain(data: bytes, outline: Outline) -> None:
    """Read plain text, unless it is one of the formats that would pass for text."""
    if data.startswith(b"{\\rtf"):
        read_office(data, outline)
    elif data.startswith(b"%PDF-"):
        read_pdf(data, outline)
    elif data.startswith(b"%!PS"):
        raise UnreadableError(_REFUSED[".ps"])
    else:
        read_text(text_of(data), outline)


_CODE = _decoding(read_code)
_FORMATS: dict[str, Reader] = {
    "md markdown mdown mkd mdx qmd rmd": _decoding(read_markdown_file),
    "txt text log adoc asciidoc org tex srt vtt": _read_plain,
    "rst rest": _decoding(read_rst),
    "html htm xhtml": _decoding(read_html),
    "csv tsv": _decoding(read_csv),
    "jsonl ndjson": _decoding(read_json_lines),
    "json": _decoding(read_json),
    "ipynb": _decoding(read_notebook),
    "pdf": read_pdf,
    "doc docx docm dotx odt ott rtf epub": read_office,
    "ppt pps pptx pptm ppsx ppsm potx odp otp": read_office,
    "xls xlsx xlsm xlsb xltx ods ots": read_office,
    "eml mht mhtml": read_mail,
    "mbox": read_mailbox,
    """py pyi pyx js jsx mjs cjs ts tsx vue svelte css scss java kt kts scala groovy gradle c h cc
    cpp cxx hh hpp cu cs fs vb go rs swift m mm rb php pl pm lua r jl dart ex exs erl hs ml clj
    lisp el zig nim f90 sh bash zsh fish ps1 bat sql graphql proto tf cmake mk toml yaml yml ini
    cfg conf xml""": _CODE,
}
_BY_SUFFIX = {f".{suffix}": read for names, read in _FORMATS.items() for suffix in names.split()}
_WITHOUT_SUFFIX: dict[str, Reader] = {
    "readme license licence copying notice authors": _read_plain,
    "changelog changes contributing install news todo": _read_plain,
    "makefile dockerfile": _CODE,
}
_BY_NAME = {name: read for names, read in _WITHOUT_SUFFIX.items() for name in names.split()}
# Known formats that are refused: what each is, and what to do about it.
_NO_READER = {
    "msg oft pst ost": ("Outlook mail", "save the messages as .eml"),
    "emlx": ("Apple Mail", "save the message as .eml"),
    "pages numbers": ("Apple iWork", "export it to Word, Excel or PDF"),
    "fodt fods fodp": ("flat OpenDocument", "save it as .odt, .ods or .odp"),
    "ps eps": ("PostScript", "convert it to PDF"),
    "one": ("OneNote", "export it to Word or PDF"),
    "odg vsd vsdx": ("a drawing", "export it to PDF"),
    "xps oxps djvu wpd": ("a page format", "convert it to PDF"),
    "mobi azw azw3": ("a Kindle book", "convert it to EPUB"),
    "zip tar gz tgz bz2 xz 7z rar": ("an archive", "unpack it first"),
    "png jpg jpeg gif tif tiff bmp webp heic": ("an image", "if it is a scan, pass OCR as read="),
}
_REFUSED = {
    f".{suffix}": f"there is no reader for .{suffix} ({kind}); {advice}"
    for names, (kind, advice) in _NO_READER.items()
    for suffix in names.split()
}


def reader_for(path: Path, named: bool) -> Reader:
    """The reader for this file, by its suffix or name.

    An unknown type is read as text only if the user `named` the file, since it might be a secret
    such as a private key.
    """
    if reason := _REFUSED.get(path.suffix.lower()):
        raise UnreadableError(reason)
    read = _BY_SUFFIX.get(path.suffix.lower()) or _BY_NAME.get(path.name.lower())
    if read is None and not named:
        raise UnreadableError("there is no reader for this type; if it is text, add it by name")
    return read or _read_plain
