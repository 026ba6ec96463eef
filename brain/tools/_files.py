"""`files`: the tools for a folder, and how they change a file and take that back.

A change is a patch, which is stored with the call before the file is touched:

    path     the file, below the root
    at       the byte at which its two versions begin to differ
    parts    the bytes there, before and after
    digests  of the whole file, before and after. The first is None for a new file
    folders  those above it that the run has made, innermost first
    draft    the name under which it is written, before it takes the file's place

The rule: a patch is applied, in either direction, only to the very version that it was made for. So
it is safe to apply again after a crash, and never overwrites what someone else has written.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from brain._values import checks
from brain.errors import ToolError
from brain.tools._folder import Folder, Text, check_size, explained, with_plain_ends
from brain.tools._planned import Planned
from brain.tools._tool import Tool, kit

Patch = dict[str, Any]

_BEFORE, _AFTER = 0, 1
_LOCKS = [threading.Lock() for _ in range(64)]  # a file always has the same one of these


def files(root: str | os.PathLike[str], *, write: bool = False) -> list[Tool[..., Any]]:
    """Tools with which an agent lists, searches and reads a folder. No path or link leaves it.

    They are `list_files`, `search_files` and `read_file`. With `write` there are also `write_file`
    and `edit_file`, whose calls a `Saga` can undo.

    - `search_files` finds plain text, in either case, and skips binary files. `read_file` gives an
      image as an attachment. `edit_file` replaces a text that occurs exactly once.
    - A model gets pages of 16,000 characters. Code, a `CodeAgent`'s too, gets all.
    - Links to folders, `.git`, `node_modules`, caches and virtual environments are listed, but not
      entered unless `path` is inside one.
    - The model is told if a file is binary, over 10 MB or read-only. Nothing in `.git` can be
      written, since git runs what it finds there.
    - The model sees each line end as a line feed. A file keeps its line ends, encoding, byte order
      mark and mode, but not its hard links. A new or plain ASCII file is UTF-8. An older encoding
      is guessed, which may go wrong in a short file, but bytes outside an edit always stay.
    - A turn that writes runs its calls in order. Threads take turns at a file, and so do processes,
      except on Windows.
    - An undo also removes the files and folders that were made.
    - If another try has made the same edit, the model is told if the file has changed since.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as root:
    ...     list_files, search_files, read_file, write_file, edit_file = files(root, write=True)
    ...     print(write_file("notes.txt", "Buy tea."), search_files("tea"))
    Wrote notes.txt. notes.txt:1: Buy tea.
    """
    folder = Folder(root)
    reading = folder.list_files, folder.search_files, folder.read_file
    tools: list[Tool[..., Any]] = [Tool(each, idempotent=True) for each in reading]
    if checks.instance("write must be True or False", write, bool):
        writing: Any = {"write_file": _Write(folder), "edit_file": _Edit(folder)}
        tools += [Tool(f, name=n, undo=_Undo(folder), sequential=True) for n, f in writing.items()]
    return kit(f"files({os.fspath(root)!r}{', write=True' * write})", tools)


@attrs.frozen
class _Change(Planned):
    folder: Folder

    def _change(self, path: str, new_text: Callable[[Text | None], str]) -> None:
        """Give a file the text that `new_text` makes of the one that it has."""
        with _locked(self.folder, real := self.folder.inside(path)):
            patch, *later = self.plans_so_far() or [{}]
            if later:  # this call was interrupted, and another has changed the file since
                _remove_draft(real, patch)
                if later[0]["digests"][_BEFORE] == patch["digests"][_AFTER]:
                    return
            if later or not patch:
                patch = _patch(self.folder, path, new_text)
                patch = self.keep(str(real), patch | {"folders": self._folders_for(real)})
            if not _apply(self.folder, patch, _AFTER):
                raise ToolError(f"{path} was changed by someone else meanwhile. Read it again.")

    def _folders_for(self, real: Path) -> list[str]:
        """The run's own folders above a new file. The last undo in each removes it."""
        root = self.folder.root
        plans = () if real.exists() else self.plans_of_run()

        def is_own(folder: str) -> bool:
            return not (root / folder).exists() or any(
                folder in p["folders"] and target == str(root / p["path"]) for target, p in plans
            )

        return list(filter(is_own, (up.as_posix() for up in real.relative_to(root).parents)))

    def as_reused(self, patch: Patch, result: str) -> str:
        if self._is_at(patch, _AFTER):
            return result
        return f"An earlier try made this change, and {patch['path']} has changed since. Read it."

    def _is_at(self, patch: Patch, side: int) -> bool:
        with contextlib.suppress(ToolError):
            return bool(_digest(self.folder.bytes_of(patch["path"])) == patch["digests"][side])
        return False


class _Write(_Change):
    def __call__(self, path: str, text: str) -> str:
        """Make a text file, with any folders above it, or replace all the text of one."""
        self._change(path, lambda file: text if file is None else _with_ends_of(file.raw, text))
        return f"Wrote {path}."

    def is_due_again(self, patch: Patch) -> bool:
        return not self._is_at(patch, _AFTER)


class _Edit(_Change):
    def __call__(self, path: str, old: str, new: str) -> str:
        """Replace one part of a text file.

        Args:
            old: The exact text that is there, with its indentation. It must occur only once.
            new: The text to put in its place.
        """
        self._change(path, lambda file: _edited(file, path, with_plain_ends(old), new))
        return f"Edited {path}."

    def is_due_again(self, patch: Patch) -> bool:
        return self._is_at(patch, _BEFORE)  # in any other version, it might be made twice


@attrs.frozen
class _Undo:
    folder: Folder

    def __call__(self, patch: Patch, /, **arguments: Any) -> None:
        with _locked(self.folder, self.folder.inside(path := patch["path"])):
            if not _apply(self.folder, patch, _BEFORE):
                raise ToolError(f"{path} has been changed since, so it was left as it is.")
            _remove_empty(self.folder, patch["folders"])


@contextlib.contextmanager
def _locked(folder: Folder, real: Path) -> Iterator[None]:
    """Keep other threads from a file, and where the system can, other processes from its root."""
    with _LOCKS[hash(real) % len(_LOCKS)], contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # some network drives have no locks
                held.callback(os.close, root := os.open(folder.root, os.O_RDONLY))
                fcntl.flock(root, fcntl.LOCK_EX)
                held.callback(fcntl.flock, root, fcntl.LOCK_UN)  # a forked child may have it open
        yield


def _edited(file: Text | None, path: str, old: str, new: str) -> str:
    if file is None:
        raise ToolError(f"There is no file {path}.")
    text = file.shown
    if not old or (start := text.find(old)) < 0:
        raise ToolError(f"The old text is not in {path}. Read the file, and copy the text exactly.")
    if (again := text.find(old, start + 1)) >= 0:
        lines = " and ".join(str(text.count("\n", 0, at) + 1) for at in (start, again))
        raise ToolError(
            f"The old text is in {path} more than once, as at lines {lines}. "
            "Give more of the text around it."
        )
    lines_as_saved = io.StringIO(file.raw, newline="").readlines()

    def as_saved(at: int) -> int:
        """A place in the text, where a line end is one character, as a place in the file."""
        column = at - text.rfind("\n", 0, at) - 1
        return sum(map(len, lines_as_saved[: text.count("\n", 0, at)])) + column

    first, last = as_saved(start), as_saved(start + len(old))
    return file.raw[:first] + _with_ends_of(file.raw, new, first) + file.raw[last:]


def _with_ends_of(saved: str, text: str, near: int = 0) -> str:
    """`text` with the line ends that a file has at a place."""
    ends = re.compile(r"\r\n?|\n")
    found = ends.search(saved, near) or ends.search(saved)
    return with_plain_ends(text).replace("\n", found[0]) if found else text


def _patch(folder: Folder, path: str, new_text: Callable[[Text | None], str]) -> Patch:
    real, before = folder.inside(path), folder.bytes_of(path)
    name = real.relative_to(folder.root)
    if ".git" in map(str.lower, name.parts):  # git would run a hook or a command set there
        raise ToolError(f"{path} is git's own, and cannot be changed.")
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Those are made along with a file in them.")
    if before is not None and not (real.stat().st_mode & stat.S_IWUSR and os.access(real, os.W_OK)):
        raise ToolError(f"{path} is read-only.")
    file = Text() if before is None else Text.of(before, path)
    if _encoded(file, file.raw, path) != (before or b""):
        raise ToolError(
            f"{path} cannot be changed, since {file.encoding} would not keep its bytes."
        )
    after = _encoded(file, new_text(None if before is None else file), path)
    check_size(len(after), path)
    old = before or b""
    at = _shared_start(old, after)
    shared_end = _shared_start(old[at:][::-1], after[at:][::-1])
    return {
        "path": name.as_posix(),
        "at": at,
        "parts": [each[at : len(each) - shared_end] for each in (old, after)],
        "digests": [_digest(before), _digest(after)],
        "draft": f".brain-{os.urandom(8).hex()}",
    }


def _encoded(file: Text, text: str, path: str) -> bytes:
    try:
        text = file.mark + text.removeprefix(file.mark)
        return text.encode(file.encoding, "surrogateescape")
    except UnicodeEncodeError as error:
        lacking = error.object[error.start]
        raise ToolError(f"{path} is saved as {file.encoding}, which has no {lacking!r}.") from None


def _shared_start(one: bytes, other: bytes) -> int:
    """How many bytes two texts begin with alike. As numbers, they are compared without a loop."""
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return size - (difference.bit_length() + 7) // 8


def _digest(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


def _apply(folder: Folder, patch: Patch, side: int) -> bool:
    """Make the file as it is on one side of a patch. False if it is as on neither side."""
    path, at, digests, parts = patch["path"], patch["at"], patch["digests"], patch["parts"]
    if digests[_BEFORE] == digests[_AFTER]:
        return True
    if (real := folder.inside(path)) != folder.root / path:  # a link has taken its place
        return False
    draft = _remove_draft(real, patch)
    if (digest := _digest(now := folder.bytes_of(path))) != digests[1 - side]:
        return bool(digest == digests[side])
    with explained(f"{path} cannot be written"):
        if digests[side] is None:
            real.unlink()
            return True
        now = now or b""
        try:
            _replace(real, draft, now[:at] + parts[side] + now[at + len(parts[1 - side]) :])
        except OSError:
            _remove_empty(folder, patch["folders"])
            raise
    return True


def _remove_draft(real: Path, patch: Patch) -> Path:
    """Remove the draft that a crash may have left, and give its path."""
    draft = real.with_name(patch["draft"])
    with contextlib.suppress(OSError):
        draft.unlink()
    return draft


def _replace(real: Path, draft: Path, data: bytes) -> None:
    """Write a file so that a reader, or a crash, finds the old one or the new one whole."""
    real.parent.mkdir(parents=True, exist_ok=True)
    old = real.stat() if real.exists() else None
    mode = 0o666 if old is None else 0o600  # a private file's text is private in the draft too
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old is not None:
            with contextlib.suppress(OSError, AttributeError):  # as far as the system lets us
                os.chown(draft, old.st_uid, old.st_gid)
            shutil.copystat(real, draft)
            os.utime(draft)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _remove_empty(folder: Folder, paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            (folder.root / path).rmdir()
