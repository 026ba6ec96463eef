"""Listing, searching and reading a folder for a model, in pages.

Only a model gets pages. Code, which would take a page for the whole, gets all.

The rule: every path goes through `Folder.inside`, so no path or link leads out of the root.
"""

from __future__ import annotations

import codecs
import contextlib
import fnmatch
import io
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import attrs

from brain._files.text import UnreadableError, encoding_of
from brain._runtime.frame import current_frame
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.plain import encodable
from brain.errors import ConfigError, ToolError
from brain.tools._planned import note_read

MAX_BYTES = 10_000_000  # of a file that is read or changed
PAGE = 16_000  # characters, so that no agent cuts a page by default
_LONGEST_SIDE = 8000  # pixels of an image; some providers take no more
_NOT_ENTERED = {".git", ".hg", ".svn", "node_modules", "__pycache__"}
# These codecs keep a byte order mark as a character, so a file is written back as it was read.
_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


@attrs.frozen
class Text:
    """A text file.

    Attributes:
        raw: Its text, with its own line ends, and a stand-in for each byte that is no character.
        encoding: The codec that it is saved in.
        mark: Its byte order mark, or "".
    """

    raw: str = ""
    encoding: str = "utf-8"
    mark: str = ""

    @classmethod
    def of(cls, data: bytes, path: str) -> Text:
        try:
            marked = (codec for mark, codec in _BY_MARK.items() if data.startswith(mark))
            is_ascii = data.isascii() and b"\0" not in data  # what is added to it is then UTF-8
            encoding = next(marked, None) or ("utf-8" if is_ascii else encoding_of(data))
            text = data.decode(encoding, "surrogateescape")
        except (UnreadableError, UnicodeError):
            raise ToolError(f"{path} is a binary file of {len(data):,} bytes, not text.") from None
        return cls(text.removeprefix("\ufeff"), encoding, "\ufeff" * text.startswith("\ufeff"))

    @property
    def shown(self) -> str:
        """As a model sees it."""
        return encodable(with_plain_ends(self.raw))


def with_plain_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _existing_folder(given: str | os.PathLike[str]) -> Path:
    checks.instance("A folder must be text or a Path", given, str | os.PathLike)
    if not os.path.isdir(path := os.path.expanduser(given)):
        raise ConfigError(
            f"There is no folder {os.fspath(given)!r}. Check the path; a relative one starts at "
            f"{os.getcwd()!r}."
        )
    return Path(os.path.realpath(path))


@attrs.frozen
class Folder:
    """A folder that a model may look into. Models read the docstrings of its three tools."""

    root: Path = attrs.field(converter=_existing_folder)

    def list_files(self, path: str = ".", glob: str = "*", start: int = 1) -> str:
        """List the files in a folder and below it.

        Args:
            path: The folder. Every path is relative to the top one.
            glob: Only the files that match this, such as *.py.
            start: The entry to begin at.
        """
        entries = (n + note for n, note in self.walk(path, glob) if not note or _is_for_model())
        return _page(entries, start, "There are no more such files.")

    def search_files(self, text: str, path: str = ".", glob: str = "*", start: int = 1) -> str:
        """Find the lines of text files that contain a text, in upper or lower case.

        Args:
            text: Plain text on one line, and not a regular expression.
            path: The file or folder to search.
            glob: Only the files that match this, such as *.py.
            start: The match to begin at.
        """
        if not text or "\n" in text:
            raise ToolError("text must be on one line, and not empty.")
        names = (name for name, note in self.walk(path, glob) if not note)
        nothing = "No more lines have that text. It is not a regular expression."
        return _page(self._matches(names, text), start, nothing)

    def read_file(self, path: str, line: int = 1, column: int = 1) -> str | list[str | Attachment]:
        """Read a text file, or look at an image.

        Args:
            line: The line to begin at.
            column: The character of that line to begin at.
        """
        if (data := self.bytes_of(path)) is None:
            raise ToolError(f"There is no file {path}.")
        note_read(str(self.inside(path)))
        if image := _as_image(data, path):
            return [f"{path} is this image.", image]
        text = Text.of(data, path).shown
        lines = text.split("\n")
        if not 1 <= line <= len(lines) or not 1 <= column <= len(lines[line - 1]) + 1:
            count = len(lines) - (not lines[-1])
            raise ToolError(f"There is no line {line}, column {column}. It has {count:,} lines.")
        start = sum(map(len, lines[: line - 1])) + line - 1 + column - 1
        if not _is_for_model():
            return text[start:]
        if len(text) - start <= PAGE:
            return text[start:] or "(There is no more text in this file.)"
        end = text.rfind("\n", start, start + PAGE) + 1 or start + PAGE
        line, column = text.count("\n", 0, end) + 1, end - text.rfind("\n", 0, end)
        place = f"line={line}" + f", column={column}" * (column > 1)
        return f"{text[start:end]}\n[There is more at {place}.]"

    def inside(self, path: str) -> Path:
        """Where a path really leads, after all its links. A `ToolError` if that is outside."""
        try:
            real = Path(os.path.realpath(given := self.root / path))
            # After a loop of links, `realpath` leaves any links in the rest of the path.
            is_resolved = real == given or os.path.realpath(real) == str(real)
        except ValueError:
            raise ToolError(f"{path!r} is not a valid path.") from None
        if not (is_resolved and real.is_relative_to(self.root)):
            raise ToolError(f"{path} leads outside the folder. Use a path inside it.")
        return real

    def bytes_of(self, path: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        real = self.inside(path)
        with explained(f"{path} cannot be read"), contextlib.suppress(FileNotFoundError):
            about = real.stat()
            if not stat.S_ISREG(about.st_mode):  # to open a pipe would wait for ever
                what = "a folder" if stat.S_ISDIR(about.st_mode) else "a device, pipe or socket"
                raise ToolError(f"{path} is {what}, not a file.")
            check_size(about.st_size, path)
            return real.read_bytes()
        return None

    def walk(self, path: str, glob: str = "*") -> Iterator[tuple[str, str]]:
        """Each file at or below `path`, and with a note each folder that is left out."""
        if not os.path.exists(top := self.inside(path)):
            raise ToolError(f"There is no file or folder {path}.")
        frame, waiting, below, matches = current_frame(), [top], len(top.parts), _matcher(glob)
        while waiting:
            if frame is not None:
                frame.check(in_flight=True)
            name = (entry := waiting.pop()).relative_to(self.root).as_posix()
            if not os.path.isdir(entry):
                forms = entry.name, name, f"/{name}", "/".join(entry.parts[below:])
                if any(map(matches, forms)):
                    yield name, ""
                continue
            try:
                if entry is top or not _is_left_out(entry):
                    waiting += sorted(entry.iterdir(), reverse=True)
                elif glob == "*":
                    yield name, "/ (not entered)"
            except OSError as error:
                yield name, f"/ ({error.strerror})"

    def _matches(self, paths: Iterable[str], sought: str) -> Iterator[str]:
        """Each line that has the text, and then one about the files that could not be read."""
        problems = []
        for path in paths:
            try:
                data = self.bytes_of(path) or b""
            except ToolError as error:
                problems.append(str(error))
            else:
                yield from _lines_with(sought, data, path)
        if problems:
            more = f" And {len(problems) - 5:,} more." * (len(problems) > 5)
            yield f"(Not searched: {' '.join(problems[:5])}{more})"


def _lines_with(sought: str, data: bytes, path: str) -> Iterator[str]:
    # Most files need no decoding: ASCII is the same in every encoding, but for zero bytes.
    if sought.isascii() and sought.lower().encode() not in data.replace(b"\0", b"").lower():
        return
    find = re.compile(re.escape(sought), re.IGNORECASE).search
    with contextlib.suppress(ToolError):  # it is binary
        for number, line in enumerate(Text.of(data, path).shown.split("\n"), 1):
            if match := find(line):
                first = max(0, match.start() - 100)
                place = f"{number}:{first + 1}" if first else number
                yield f"{path}:{place}: {line[first : first + 300]}"


def _matcher(glob: str) -> Callable[[str], object]:
    """As people write globs: `{a,b}` is either, and `[id]` may be a folder's name."""
    globs = [glob.removeprefix("./").replace("**/", "*")]
    if either := re.search(r"\{([^{}]*)\}", globs[0]):
        globs = [globs[0].replace(either[0], part) for part in either[1].split(",")]
    globs += [each.replace("[", "[[]") for each in globs]
    return re.compile("|".join(map(fnmatch.translate, globs))).match


def _is_for_model() -> bool:
    return (frame := current_frame()) is not None and frame.is_read_by_model


def _is_left_out(folder: Path) -> bool:
    """Whether it is a link, or holds what a tool has made: a history, a cache or packages."""
    marks = (os.path.exists(folder / name) for name in ("pyvenv.cfg", "CACHEDIR.TAG"))
    return folder.name in _NOT_ENTERED or folder.is_symlink() or any(marks)


def check_size(size: int, path: str) -> None:
    if size > MAX_BYTES:
        raise ToolError(f"{path} is too large: {size:,} bytes, where the most is {MAX_BYTES:,}.")


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Give the system's reason for a failure, without the absolute path that its error has."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{what}: {error.strerror}.") from None


def _page(lines: Iterable[str], start: int, if_none: str) -> str:
    if start < 1:
        raise ToolError("start must be 1 or more.")
    rest, shown, size = map(encodable, islice(lines, start - 1, None)), list[str](), 0
    if not _is_for_model():
        return "\n".join(rest)
    for line in rest:
        if (size := size + len(line) + 1) > PAGE:
            shown.append(f"[There is more at start={start + len(shown)}.]")
            break
        shown.append(line)
    return "\n".join(shown) or if_none


def _as_image(data: bytes, path: str) -> Attachment | None:
    try:
        file = Attachment(data, name=os.path.basename(path))
    except ConfigError:
        return None
    if not file.media_type.startswith("image/"):
        return None
    from PIL import Image

    with Image.open(io.BytesIO(data)) as image:
        if max(image.size) > _LONGEST_SIDE:
            raise ToolError(f"{path} is an image of over {_LONGEST_SIDE} pixels a side: too large.")
    return file
