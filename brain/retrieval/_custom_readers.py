"""Reads files with the functions that a user gives as `read=`, such as OCR."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from brain._files.text import UnreadableError, decode
from brain._runtime.effects import choose
from brain._runtime.sources import source_of
from brain._values import checks
from brain._values.functions import name_of
from brain._values.plain import clip, digest, encodable, error_text
from brain.errors import ConfigError, RejectedError, WrongTypeError
from brain.retrieval._readers import Outline, tidy
from brain.retrieval._readers.pdf import read_pdf
from brain.retrieval._readers.text import read_markdown_file


class CustomReaderError(UnreadableError):
    """The user's function failed, which says nothing against the file."""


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


class CustomReader:
    """A user's function of a path. Its `id` is the same in every process."""

    ID_PREFIX = "custom:"

    def __init__(self, function: Callable[[Path], Any]) -> None:
        self._function = function
        self.id = self.ID_PREFIX + digest(source_of(function), _as_written(function))

    def read(self, path: Path, version: str, max_bytes: int) -> Outline:
        """Read one version of a file.

        In a run this is a step of its own. A resume skips the files that are stored, and must not
        give their model calls to the next file.
        """
        step = f"read {encodable(str(path))}"
        return choose(step, f"{version} {self.id}", lambda: self._read(path, Outline(max_bytes)))

    def _read(self, path: Path, outline: Outline) -> Outline:
        try:
            _read_result(self._function(path), outline)
        except RejectedError:  # a person's no is final
            raise
        except Exception as error:  # a run's stop, pause or cancelling is no `Exception`
            raise CustomReaderError(f"{name_of(self._function)} failed: {_cause(error)}") from error
        return outline


def _read_result(result: Any, outline: Outline) -> None:
    if isinstance(result, bytes):
        outline.check_size(len(result), unpacked=True)
        if result.startswith(b"%PDF-"):
            return read_pdf(result, outline)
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
            empty.append(str(number))
    if not outline.blocks():
        raise UnreadableError("it gave no text")
    if empty:
        which = f"page {empty[0]} has" if len(empty) == 1 else f"pages {', '.join(empty)} have"
        outline.leave_out(f"{which} no text")
    return None


def _cause(error: Exception) -> str:
    """The error in a line. A program that failed says why at the end of its stderr."""
    if isinstance(error, UnreadableError):
        return str(error)
    said = getattr(error, "stderr", None) or ""
    said = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
    return (
        f"{type(error).__name__}: {clip(error_text(error), 300)} {clip(said[-300:], 300)}".strip()
    )


def _as_written(value: Any) -> Any:
    """A function's code and fixed arguments, which `source_of` leaves out."""
    if isinstance(value, functools.partial):
        value = [value.func, value.args, value.keywords]
    elif isinstance(value, CodeType):
        value = [value.co_code, value.co_names, value.co_consts]
    elif callable(value):
        function = inspect.unwrap(value if inspect.isroutine(value) else type(value).__call__)
        parts = "__code__", "__defaults__", "__kwdefaults__"
        value = [getattr(function, part, None) for part in parts]
    if isinstance(value, dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        return sorted(digest(_as_written(item)) for item in items)
    if isinstance(value, list | tuple):
        return [*map(_as_written, value)]
    return value.hex() if isinstance(value, bytes) else source_of(value)
