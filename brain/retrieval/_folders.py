"""Finds the files that a path stands for, without the hidden and generated ones."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import attrs

from brain.errors import ConfigError

_NOT_DOCUMENTS = {"node_modules", "__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}
_WINDOWS, _WINDOWS_HIDDEN = os.name == "nt", 0x2


@attrs.frozen
class File:
    """A file to read, or with a `fault`, something that could not be looked at."""

    path: Path  # absolute, so that it is the same from any working folder
    source: str  # as the user would write it
    named: bool = False  # whether the user gave this very file
    fault: OSError | None = None

    @property
    def id(self) -> str:
        return self.path.as_posix()


def find(given: Path) -> list[File]:
    """The file that was given, or all those in the folder, but for hidden and generated ones."""
    if not os.path.exists(given):
        pattern = " Patterns are not expanded: use Path.glob." if "*" in str(given) else ""
        raise ConfigError(
            f"There is no file or folder {str(given)!r}. Check the path; a relative one starts"
            f" at {os.getcwd()!r}.{pattern}"
        )
    if given.is_dir():
        return sorted(_walk(given.resolve(), given), key=lambda file: file.source)
    return [File(given.parent.resolve() / given.name, given.as_posix(), named=True)]


def _walk(root: Path, given: Path) -> Iterator[File]:
    """Each file once. Links come last, so that a file in the folder goes by its own name."""
    waiting, links, seen = deque([root]), deque[Path](), set()
    while waiting or links:
        path = (waiting or links).popleft()
        real = os.path.realpath(path)
        # A link to a folder above would bring in all that lies beside this one.
        if real in seen or (path != root and root.is_relative_to(real)):
            continue
        seen.add(real)
        source = (given / path.relative_to(root)).as_posix()
        if not os.path.isdir(path):
            yield File(path, source)
        elif path == root or not os.path.exists(path / "pyvenv.cfg"):
            try:
                with os.scandir(path) as entries:
                    for entry in sorted(filter(_wanted, entries), key=lambda entry: entry.name):
                        (links if entry.is_symlink() else waiting).append(Path(entry))
            except OSError as error:
                yield File(path, source, fault=error)


def _wanted(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith((".", "~$")) or entry.name in _NOT_DOCUMENTS:  # "~$": Office's locks
        return False
    flags = getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0) if _WINDOWS else 0
    return not flags & _WINDOWS_HIDDEN
