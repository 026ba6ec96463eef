"""Which reader a file gets."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from brain._files.text import UnreadableError
from brain.retrieval._readers import (
    docx,
    html,
    markdown,
    notebook,
    pdf,
    records,
    rst,
    spreadsheet,
    text,
)
from brain.retrieval._readers.outline import Outline, text_of

Reader = Callable[[bytes, Outline], None]


def _decoding(read: Callable[[str, Outline], None]) -> Reader:
    return lambda data, outline: read(text_of(data), outline)


_PLAIN, _CODE = _decoding(text.read), _decoding(text.read_code)
_FORMATS: dict[str, Reader] = {
    "md markdown mdown mkd mdx qmd rmd": _decoding(markdown.read_file),
    "txt text log adoc asciidoc org tex srt vtt": _PLAIN,
    "rst rest": _decoding(rst.read),
    "html htm xhtml": _decoding(html.read),
    "csv tsv": _decoding(spreadsheet.read),
    "jsonl ndjson": _decoding(records.read_lines),
    "json": _decoding(records.read_json),
    "ipynb": _decoding(notebook.read),
    "pdf": pdf.read,
    "docx": docx.read,
    """py pyi pyx js jsx mjs cjs ts tsx vue svelte css scss java kt kts scala groovy gradle c h cc
    cpp cxx hh hpp cu cs fs vb go rs swift m mm rb php pl pm lua r jl dart ex exs erl hs ml clj
    lisp el zig nim f90 sh bash zsh fish ps1 bat sql graphql proto tf cmake mk toml yaml yml ini
    cfg conf xml""": _CODE,
}
_BY_SUFFIX = {f".{suffix}": read for names, read in _FORMATS.items() for suffix in names.split()}
_BY_NAME = {
    **dict.fromkeys(["readme", "license", "licence", "copying", "notice", "authors"], _PLAIN),
    **dict.fromkeys(["changelog", "changes", "contributing", "install", "news", "todo"], _PLAIN),
    **dict.fromkeys(["makefile", "dockerfile"], _CODE),
}


def reader_for(path: Path, named: bool) -> Reader:
    """A file of an unknown type is read as text only if it was `named`: it may be a key."""
    read = _BY_SUFFIX.get(path.suffix.lower()) or _BY_NAME.get(path.name.lower())
    if read is None and not named:
        raise UnreadableError("there is no reader for this type; if it is text, add it by name")
    return read or _PLAIN
