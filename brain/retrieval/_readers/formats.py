"""Which reader a file gets."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from brain._files.text import UnreadableError
from brain.retrieval._readers import (
    html,
    mail,
    markdown,
    notebook,
    pdf,
    records,
    rst,
    spreadsheet,
    text,
)
from brain.retrieval._readers.office import reader as office
from brain.retrieval._readers.outline import Outline, text_of

Reader = Callable[[bytes, Outline], None]
VERSION = 2  # raise it when a reader gives other passages, so that stored files are read again


def _decoding(read: Callable[[str, Outline], None]) -> Reader:
    return lambda data, outline: read(text_of(data), outline)


def _read_plain(data: bytes, outline: Outline) -> None:
    """Some formats would pass for text, whatever the file is called."""
    if data.startswith(b"{\\rtf"):
        office.read(data, outline)
    elif data.startswith(b"%PDF-"):
        pdf.read(data, outline)
    elif data.startswith(b"%!PS"):
        raise UnreadableError(_REFUSED[".ps"])
    else:
        text.read(text_of(data), outline)


_CODE = _decoding(text.read_code)
_FORMATS: dict[str, Reader] = {
    "md markdown mdown mkd mdx qmd rmd": _decoding(markdown.read_file),
    "txt text log adoc asciidoc org tex srt vtt": _read_plain,
    "rst rest": _decoding(rst.read),
    "html htm xhtml": _decoding(html.read),
    "csv tsv": _decoding(spreadsheet.read),
    "jsonl ndjson": _decoding(records.read_lines),
    "json": _decoding(records.read_json),
    "ipynb": _decoding(notebook.read),
    "pdf": pdf.read,
    "doc docx docm dotx odt ott rtf epub": office.read,
    "ppt pps pptx pptm ppsx ppsm potx odp otp": office.read,
    "xls xlsx xlsm xlsb xltx ods ots": office.read,
    "eml mht mhtml": mail.read,
    "mbox": mail.read_mailbox,
    """py pyi pyx js jsx mjs cjs ts tsx vue svelte css scss java kt kts scala groovy gradle c h cc
    cpp cxx hh hpp cu cs fs vb go rs swift m mm rb php pl pm lua r jl dart ex exs erl hs ml clj
    lisp el zig nim f90 sh bash zsh fish ps1 bat sql graphql proto tf cmake mk toml yaml yml ini
    cfg conf xml""": _CODE,
}
_BY_SUFFIX = {f".{suffix}": read for names, read in _FORMATS.items() for suffix in names.split()}
_BY_NAME = {
    **dict.fromkeys(["readme", "license", "licence", "copying", "notice", "authors"], _read_plain),
    **dict.fromkeys(
        ["changelog", "changes", "contributing", "install", "news", "todo"], _read_plain
    ),
    **dict.fromkeys(["makefile", "dockerfile"], _CODE),
}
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
    "png jpg jpeg gif tif tiff bmp webp heic": ("an image", "if it is a scan, run OCR on it first"),
}
_REFUSED = {
    f".{suffix}": f"there is no reader for .{suffix} ({kind}); {advice}"
    for names, (kind, advice) in _NO_READER.items()
    for suffix in names.split()
}


def reader_for(path: Path, named: bool) -> Reader:
    """A file of an unknown type is read as text only if it was `named`: it may be a key."""
    if reason := _REFUSED.get(path.suffix.lower()):
        raise UnreadableError(reason)
    read = _BY_SUFFIX.get(path.suffix.lower()) or _BY_NAME.get(path.name.lower())
    if read is None and not named:
        raise UnreadableError("there is no reader for this type; if it is text, add it by name")
    return read or _read_plain
