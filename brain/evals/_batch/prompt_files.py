"""Notices the files that a batch's `instructions` functions read, so an edit gives new answers.

A fingerprint sees that a function opens a file, but not what is in it. Calling the function to find
out would fail if it needs its run, and give another text each time if it reads the clock. So each
stored run is tagged with the files that such a function was seen to open, and their hashes.

A file that the runs themselves write, such as an agent's notes, never counts as edited.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from typing import TYPE_CHECKING, Any

from brain._fingerprint import USERS, origin_of_file
from brain._runtime.events import Event
from brain._runtime.frame import Frame, current_frame
from brain._values.plain import digest

if TYPE_CHECKING:
    from brain.stores import Store

READ, WROTE = "read:", "wrote:"  # how the names of the tags begin
_LARGEST = 1_000_000  # bytes; a larger file is data
_NOT_INSTRUCTIONS = ("importlib._bootstrap_external", "tokenize", __name__)  # these read files too


def has_instructions_function(pattern: object) -> bool:
    return callable(getattr(pattern, "instructions", None))


def current_id(store: Any, run_id: str) -> str:
    """`run_id`, or another if that run's prompts came from a file that has since been edited."""
    while row := store._tables.find(run_id):
        edited = {}
        for name, then in store._tables.tags([row])[row.key].items():
            path = name.removeprefix(READ)
            now = name.startswith(READ) and _hash_of(path)
            # A file that is gone may be an input that was cleared away, or on another machine.
            if now and now != then and not store.runs(tags={WROTE + path: "yes"}, limit=1):
                edited[path] = now
        if not edited:
            break
        run_id += f"-{digest(sorted(edited.items()))[:8]}"
    return run_id


class Watcher:
    """A listener that tags one stored run with the files behind its instructions.

    `last` is shared by the runs of a batch, and has the tags that each agent's instructions last
    gave. A loader with a cache opens a file in one run, and gives its text to all later ones.
    """

    tokens = False

    def __init__(self, store: Store, run_id: str, last: dict[str, dict[str, str]]) -> None:
        self._tables, self._run_id, self._last = store._tables, run_id, last
        self._read: dict[str, dict[str, str]] = {}  # as `last`, for this run
        self._written: set[str] = set()
        self._tags: dict[str, str] = {}
        _watch_files()

    def opened(self, path: str, frame: Frame, *, to_write: bool) -> None:
        if to_write:
            self._written.add(path)
        elif has_instructions_function(frame.pattern):
            own = self._last[frame.span.name] = self._read.setdefault(frame.span.name, {})
            own[READ + path] = _hash_of(path)

    def __call__(self, event: Event) -> None:
        name = event.parent.name if event.parent else ""
        tags = {**(self._read.get(name) or self._last.get(name, {}))}
        read = {tag.removeprefix(READ) for tag in (*tags, *self._tags)}
        tags |= {WROTE + path: "yes" for path in self._written & read}
        new = {name: value for name, value in tags.items() if value and name not in self._tags}
        if new and (row := self._tables.find(self._run_id)):
            self._tables.tag(row, row.owner, new)
            self._tags |= new


@functools.cache
def _watch_files() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this for each file that is opened or renamed, in any thread."""
    if event not in ("open", "os.rename") or (frame := current_frame()) is None:
        return
    watchers = [each for each in frame.scope.listeners if isinstance(each, Watcher)]
    given = arguments[0 if event == "open" else 1]
    if not watchers or sys._getframe(1).f_globals.get("__name__") in _NOT_INSTRUCTIONS:
        return
    with contextlib.suppress(TypeError, OSError):  # it is a descriptor, or the folder is gone
        if origin_of_file(path := os.path.abspath(os.fsdecode(given))) == USERS:
            to_write = event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
            for watcher in watchers:
                watcher.opened(path, frame, to_write=to_write)


def _hash_of(path: str) -> str:
    """Empty if the file is gone, large, or a pipe or a device."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST:
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return ""
