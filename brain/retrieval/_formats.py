"""Chooses a file's reader: one of ours, or a function that the user gave as `read=`, such as OCR.

To add a format, write a reader in `_readers` and list it in `_FORMATS`.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from brain._files.text import UnreadableError, decode
from brain._runtime.call_keys import source_of, values_held
from brain._runtime.effects import choose
from brain._values import checks
from brain._values.checks import name_of, without_partial
from brain._values.plain import clip, digest, encodable, error_text
from brain.errors import ConfigError, RejectedError, WrongTypeError
from brain.retrieval._readers import Outline, ReadFailedError, text_of, tidy
from brain.retrieval._readers.html import read_html
from brain.retrieval._readers.mail import read_mail, read_mailbox
from brain.retrieval._readers.office import read_office
from brain.retrieval._readers.sheets import read_csv
from brain.retrieval._readers.text import (
    read_code,
    read_json,
    read_json_lines,
    read_markdown_file,
    read_notebook,
    read_rst,
    read_text,
)

Reader = Callable[[bytes, Outline], None]


def _read_pdf(data: bytes, outline: Outline) -> None:
    checks.import_extra("pypdfium2", "docs")
    from brain.retrieval._readers.pdf import read_pdf

    read_pdf(data, outline)


def _decoding(read: Callable[[str, Outline], None]) -> Reader:
    """Make a reader of bytes from a reader of text."""
    return lambda data, outline: read(text_of(data), outline)


def _read_plain(data: bytes, outline: Outline) -> None:
    """Read plain text, unless it is one of the formats that would pass for text."""
    if data.startswith(b"{\\rtf"):
        read_office(data, outline)
    elif data.startswith(b"%PDF-"):
        _read_pdf(data, outline)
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
    "pdf": _read_pdf,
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
_WITHOUT_SUFFIX: dict[str, Reader] = {
    "readme license licence copying notice authors": _read_plain,
    "changelog changes contributing install news todo": _read_plain,
    "makefile dockerfile": _CODE,
}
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
_BY_SUFFIX = {f".{suffix}": read for names, read in _FORMATS.items() for suffix in names.split()}
_BY_NAME = {name: read for names, read in _WITHOUT_SUFFIX.items() for name in names.split()}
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


# A value that a user's reader changes, such as a counter or a cache, must not change its id. So
# this keeps the value's digest from before the change, which is what a new process would find, by
# the reader's code and the value's name. An attribute that the reader added has an empty digest.
_BEFORE_CHANGE: dict[tuple[str, str], str] = {}


def by_suffix(read: Any) -> dict[str, CustomReader]:
    """The checked `read=`, by suffix in lower case. A longer one, such as ".md.gz", comes first."""
    example = 'as in read={".pdf": ocr}'
    checks.instance(f"read must be a dict of functions, {example}", read, Mapping | None)
    readers: dict[str, CustomReader] = {}
    for suffix, function in (read or {}).items():
        if not (isinstance(suffix, str) and re.fullmatch(r"(\.[^\s.,*/]+)+", suffix)):
            raise ConfigError(
                f"Each key of read is one suffix with its dot, {example}: {suffix!r}."
            )
        name = f"read[{suffix!r}]"
        checks.instance(f"{name} must be a function", function, Callable)
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise WrongTypeError(f"{name} is async. Give a plain function that calls asyncio.run.")
        reader = CustomReader(checks.function(name, function, "path"))
        if readers.setdefault(suffix.lower(), reader).id != reader.id:
            raise ConfigError(f"read has {suffix.lower()!r} twice. One key covers any letter case.")
    return dict(sorted(readers.items(), key=lambda item: -len(item[0])))


@contextmanager
def noting_changes(readers: Iterable[CustomReader]) -> Iterator[None]:
    """Keep what the readers change within this block from changing their ids."""
    try:
        yield
    finally:
        for reader in readers:
            for key, _ in reader.settings.items() ^ reader.settings_now().items():
                _BEFORE_CHANGE[key] = reader.settings.get(key, "")


class CustomReader:
    """A user's function of a path. Its `id` is the same in every process."""

    ID_PREFIX = "custom:"

    def __init__(self, function: Callable[[Path], Any]) -> None:
        self._function = function
        self._code = digest(_as_written(_code_of(without_partial(function))))
        self.settings = self.settings_now()
        self.id = self.ID_PREFIX + digest(sorted(self.settings.items()))

    def settings_now(self) -> dict[tuple[str, str], str]:
        """A digest of each value that the function holds."""
        held = {(self._code, str(name)): v for name, v in values_held(self._function).items()}
        now = {key: digest(_as_written(v)) for key, v in held.items() if key not in _BEFORE_CHANGE}
        return now | {key: before for key in held if (before := _BEFORE_CHANGE.get(key))}

    def read(self, path: Path, version: str, max_bytes: int) -> Outline:
        """Read one version of a file.

        In a run this is a step of its own. A resume skips the files that are stored, and must not
        give their model calls to the next file.
        """
        step = f"read {encodable(str(path))}"
        read = choose(step, f"{version} {self.id}", lambda: self._read(path, Outline(max_bytes)))
        if isinstance(read, str):
            raise ReadFailedError(read)
        return read

    def _read(self, path: Path, outline: Outline) -> Outline | str:
        """The outline, or why there is none: a recorded error would lose its type in a store."""
        try:
            _read_result(self._function(path), outline)
        except RejectedError:  # a person's no is final
            raise
        except Exception as error:  # a run's stop, pause or cancelling is no `Exception`
            return f"{name_of(self._function)} failed: {_cause(error)}"
        return outline


def _read_result(result: Any, outline: Outline) -> None:
    if hasattr(result, "read"):  # an open file, whose lines would pass for pages
        with closing(result) as file:
            result = file.read()
    if isinstance(result, bytes):
        outline.check_size(len(result), unpacked=True)
        if result.startswith(b"%PDF-"):
            return _read_pdf(result, outline)
        result = decode(result)
    has_pages = not isinstance(result, str) or "\f" in result
    if isinstance(result, str):
        result = result.removesuffix("\f").split("\f")  # some programs end each page with one
    if not isinstance(result, Sequence | Iterator):
        raise UnreadableError(f"it gave {checks.describe(result)}, not text, pages or bytes")
    empty = []
    for number, page in enumerate(result, 1):
        if not isinstance(page, str):
            raise UnreadableError(f"it gave {checks.describe(page)} for page {number}, not text")
        outline.count_unpacked(len(page) or 1)
        outline.place = {"page": number} if has_pages else {}
        read_markdown_file(tidy(page).replace("\f", "\n"), outline)
        if not page.strip():
            empty.append(number)
    if not outline.blocks():
        raise UnreadableError("it gave no text")
    outline.leave_out_pages(empty, "no text")
    return None


def _cause(error: Exception) -> str:
    """The error in a line. A program that failed says why at the end of its stderr."""
    if isinstance(error, UnreadableError):
        return str(error)
    said = getattr(error, "stderr", None) or ""
    said = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
    message = clip(error_text(error), 300)
    return f"{type(error).__name__}: {message} {clip(said[-300:], 300)}".strip()


def _code_of(function: Any) -> CodeType | None:
    routine = function if inspect.isroutine(function) else function.__call__
    return getattr(inspect.unwrap(getattr(function, "__wrapped__", routine)), "__code__", None)


def _as_written(value: Any, depth: int = 10) -> Any:
    """A value with its code and its items, which `source_of` leaves out."""
    if isinstance(value, functools.partial):
        value = [value.func, value.args, value.keywords]
    elif isinstance(value, CodeType):
        value = [value.co_code, value.co_names, value.co_consts]
    elif callable(value):
        value = [_code_of(value), source_of(value)]
    if depth and isinstance(value, dict | set | frozenset):
        items = list(value.items() if isinstance(value, dict) else value)
        return sorted(digest(_as_written(item, depth - 1)) for item in items)
    if depth and isinstance(value, list | tuple):
        return [_as_written(item, depth - 1) for item in value]
    return digest(value.hex()) if isinstance(value, bytes) else source_of(value)
