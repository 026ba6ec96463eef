"""Brings an index up to date with files and folders, and reports what it did.

A file is read only if it may have changed. Each is one transaction, and one that cannot be read is
reported while the rest go on.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import attrs

from brain._files.text import UnreadableError
from brain._runtime.events import logger
from brain._values.checks import TooDeepError
from brain._values.plain import clip, encodable
from brain._views import is_watched
from brain.errors import ConfigError, RejectedError
from brain.retrieval import _documents as documents
from brain.retrieval._collection import Collection
from brain.retrieval._database import Database
from brain.retrieval._documents import Document, Passage, checked, json_hash, passages
from brain.retrieval._formats import CustomReader, by_suffix, noting_changes, reader_for
from brain.retrieval._readers import Outline, ReadFailedError
from brain.retrieval._results import FileReport

# Raise this when a reader starts to give other passages, so that stored files are read again.
_READERS_VERSION = 4
_TICK = 0.02  # seconds in which a file system may give two writes the same time
_COARSE_TICK = 2.0  # the same, for one that keeps no fractions of a second
_NOT_DOCUMENTS = {"node_modules", "__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}
_WINDOWS, _WINDOWS_HIDDEN = os.name == "nt", 0x2

# What `metadata=` takes: a dict for all the files, or a function that gives one for a path.
Metadata = Mapping[str, Any] | Callable[[Path], Mapping[str, Any] | None] | None


def add_files(
    collection: Collection, paths: list[Path], metadata: Metadata, read: Any, max_bytes: int
) -> FileReport:
    """The work of `Index.add_files`."""
    if metadata is not None and not callable(metadata):
        metadata = checked(metadata)
    custom, database = by_suffix(read), collection.database
    files: dict[str, File] = {}
    for path, found in [(path, _find(path)) for path in paths]:  # all are checked before any write
        if not path.is_absolute():
            _follow_move(database, path, found, metadata)
        files |= {file.id: file for file in found}
    if database.path:  # the index may be inside the folder
        for ending in ("", "-wal", "-shm", "-journal"):
            files.pop(database.path.as_posix() + ending, None)
    report, newly_partial = FileReport(), {}
    with noting_changes(custom.values()):
        for file in _with_progress(files.values()):
            name, update = encodable(file.source), Update(collection, file, metadata)
            reader = next((custom[end] for end in custom if name.lower().endswith(end)), None)
            try:
                is_new = update.run(reader, max_bytes)
            except UnreadableError as error:
                report.unreadable[name] = str(error)
                if update.was_stored:
                    is_dropped = update.drop_unless_still_right(error)
                    fate = f"its earlier text is {'dropped' if is_dropped else 'kept'}"
                    report.unreadable[name] = f"{str(error).rstrip('.')}; {fate}"
                    report.removed.extend([name] * is_dropped)
                continue
            (report.added if is_new else report.unchanged).append(name)
            if update.stamp.left_out:
                report.partial[name] = update.stamp.left_out
                if update.was_read:
                    newly_partial[name] = update.stamp.left_out
    _warn("Could not read", report.unreadable)
    _warn("Read only in part", newly_partial)
    for folder in filter(Path.is_dir, paths):
        report.removed.extend(_drop_missing(database, folder, files))
    return report


@attrs.frozen
class Stamp:
    """How a file was stored. It is kept as one text, of which older releases wrote fewer parts.

    Attributes:
        times: The file's size, mtime and ctime. Empty if a later write might not change them.
        metadata: The hash of the metadata that the user gave.
        reader: The version of our readers, or the id of the user's function.
        left_out: What was not read, for the report.
    """

    times: tuple[str, ...]
    metadata: str
    reader: str
    left_out: str = attrs.field(eq=False, default="")

    @classmethod
    def parse(cls, text: str) -> Stamp:
        line, _, left_out = text.partition("\n")
        words = line.split()
        times = words[:3] if len(words) > 3 else []
        metadata, reader, *_ = *words[len(times) :], "", ""
        return cls(tuple(times), metadata, reader, left_out)

    def __str__(self) -> str:
        return f"{' '.join([*self.times, self.metadata, self.reader])}\n{self.left_out}"

    @property
    def is_custom(self) -> bool:
        return self.reader.startswith(CustomReader.ID_PREFIX)


class Update:
    """The update of one file.

    Attributes:
        stamp: The stored one, and after `run` the new one.
        was_stored: Whether the index had the file before.
        was_read: Whether `run` gave it to a reader.
    """

    def __init__(self, collection: Collection, file: File, metadata: Metadata) -> None:
        self._collection, self._database = collection, collection.database
        self._file, self._wanted = file, metadata
        stamp, self._digest, self._metadata = self._database.read(documents.file_state, file.id)
        self.stamp, self._seen = Stamp.parse(stamp), (stamp, self._digest)
        self.was_stored, self.was_read = bool(self._digest), False
        # The stored `title` may be the user's or the file's own. The stamp's hash tells which.
        untitled = {name: value for name, value in self._metadata.items() if name != "title"}
        self._given = untitled if json_hash(untitled) == self.stamp.metadata else self._metadata
        self._own_title = "" if "title" in self._given else self._metadata.get("title", "")

    @functools.cached_property
    def about(self) -> dict[str, Any]:
        """The metadata that the user now gives the file."""
        given = self._wanted(Path(self._file.source)) if callable(self._wanted) else self._wanted
        return self._given if given is None else checked(given)

    def run(self, custom: CustomReader | None, max_bytes: int) -> bool:
        """Store the file if it has changed, and say whether it had.

        Three checks are tried, the cheapest first: the stamp, the digest of its content, and the
        passages that it gives.
        """
        file, old, outline = self._file, self.stamp, Outline(max_bytes)
        with _reading():
            if file.fault:
                raise file.fault
            if not stat.S_ISREG((status := file.path.stat()).st_mode):
                raise UnreadableError("it is not a regular file")
            # A file of an unknown type that our reader has read was named by the user back then.
            is_named = file.named or (self.was_stored and not old.is_custom)
            if not (custom or old.is_custom):
                reader_for(file.path, is_named)  # refuse its type before it is opened
        # What the user's function made of a file is kept for as long as the file stays the same.
        reader = custom.id if custom else old.reader if old.is_custom else str(_READERS_VERSION)
        new = Stamp(_times(status), json_hash(self.about), reader, old.left_out)
        if new == old:
            return False
        with _reading():
            outline.check_size(status.st_size)
            if not _times_are_reliable(status):
                new = attrs.evolve(new, times=())
            data = file.path.read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        is_current = (digest, new.reader) == (self._digest, old.reader)
        # Our readers run again for new metadata, since that may uncover the file's own title.
        is_reusable = is_current and (new.metadata == old.metadata or old.is_custom)
        if is_reusable and (kept := self._database.read(self._stored_passages)) is not None:
            return self._store(kept, self._own_title, new, digest)
        self.was_read = True
        with _reading():
            if custom:
                outline = custom.read(file.path, digest, max_bytes)
            else:
                reader_for(file.path, is_named)(data, outline)
                new = attrs.evolve(new, reader=str(_READERS_VERSION))
        found = passages(outline.blocks(), self._collection.passage_size())
        new = attrs.evolve(new, left_out=encodable("; ".join(outline.left_out)))
        return self._store(found, outline.title, new, digest)

    def drop_unless_still_right(self, error: UnreadableError) -> bool:
        """After `run` has failed, drop the file's stored text, and say whether it was dropped.

        If the file is the same and our reader has not refused it, the text stays. It then gets the
        new metadata, since the old may show it to someone who is no longer to see it.
        """
        if isinstance(error, ReadFailedError) and self._is_unchanged():
            with suppress(OSError):  # a metadata function may need the file too
                stamp = attrs.evolve(self.stamp, metadata=json_hash(self.about))
                kept = self._database.read(self._stored_passages)
                if kept is not None and stamp != self.stamp:
                    self._store(kept, self._own_title, stamp, self._digest)
                return False
        self._database.write(documents.forget, self._file.id, self._seen)
        return True

    def _stored_passages(self, db: Connection) -> list[Passage] | None:
        """None if another process has removed or replaced them since this update began."""
        stamp, digest, _ = documents.file_state(db, self._file.id)
        is_same = (digest, Stamp.parse(stamp).reader) == (self._digest, self.stamp.reader)
        return documents.stored_passages(db, self._file.id) if is_same else None

    def _store(self, found: list[Passage], title: str, stamp: Stamp, digest: str) -> bool:
        """Store the passages, and say whether they or the metadata are new."""
        file, self.stamp = self._file, stamp
        about = {"title": title, **self.about} if title else self.about
        # A newer reader often gives the same passages, which need not be embedded again.
        is_known = self.was_stored and json_hash(about) == json_hash(self._metadata)
        if is_known and self._database.read(documents.has_passages, file.id, found):
            self._database.write(documents.restamp, file.id, str(stamp), digest, self._seen)
            return False
        self._collection.put(Document(file.id, file.source, about, found, str(stamp), digest))
        return True

    def _is_unchanged(self) -> bool:
        """Whether the file has the content that was stored, as far as can be seen."""
        old, times = self.stamp, self.stamp.times
        # Older releases hashed the metadata, and from the second on the version, with the content.
        prefixes = {"": json.dumps(self._given, sort_keys=True)}
        prefixes |= {version: f"{old.metadata} {version}" for version in "23"}
        hasher = hashlib.sha256(prefixes.get(old.reader, "").encode())
        try:
            times = _times(self._file.path.stat())
            if old.times and times[0] != old.times[0]:
                return False
            with self._file.path.open("rb") as content:
                return hashlib.file_digest(content, lambda: hasher).hexdigest() == self._digest
        except FileNotFoundError:
            return False
        except OSError:  # a change of permissions alters the ctime, so that is not compared
            return not old.times or times[:2] == old.times[:2]


def _times(status: os.stat_result) -> tuple[str, ...]:
    return str(status.st_size), str(status.st_mtime_ns), str(status.st_ctime_ns)


@contextmanager
def _reading() -> Iterator[None]:
    """Turn any failure but a reader's refusal into a `ReadFailedError` that gives the reason."""
    try:
        yield
    except (UnreadableError, RejectedError):
        raise
    except (ConfigError, TooDeepError) as error:  # the first for a missing extra
        raise ReadFailedError(str(error)) from error
    except Exception as error:  # the parsers raise all kinds
        if isinstance(error, OSError) and error.strerror:
            raise ReadFailedError(error.strerror) from error
        cause = clip(f"{type(error).__name__}: {error}", 200)
        if isinstance(error, OSError | ImportError | MemoryError):
            raise ReadFailedError(f"its reader could not run ({cause})") from error
        raise ReadFailedError(f"it is damaged, or not what its name says ({cause})") from error


def _times_are_reliable(status: os.stat_result) -> bool:
    """Whether a later write is sure to show in the file's times. Waits if that takes a moment."""
    age = time.time() - max(status.st_mtime, status.st_ctime)
    if status.st_mtime_ns % 10**7 == 0 and status.st_ctime_ns % 10**7 == 0:
        return age > _COARSE_TICK
    if abs(age) < _TICK:
        time.sleep(_TICK - age)
    return True


def _follow_move(database: Database, given: Path, files: list[File], metadata: Metadata) -> None:
    """If what a relative path names has moved, as with a project's folder, move its documents too.

    Otherwise their old text would be found for ever. It counts as moved if the place where it was
    is gone, at least half of its files are here, and they are given no other metadata.
    """
    here, tried = {file.id for file in files}, set[str]()
    for file in files:
        below = "" if file.named else f"/{Path(file.source).relative_to(given).as_posix()}"
        for id, stamp in database.read(documents.files_with_source, encodable(file.source)).items():
            old, new = id.removesuffix(below), file.id.removesuffix(below)
            if id == file.id or old in tried or os.path.lexists(old):
                continue
            tried.add(old)
            about = metadata(Path(file.source)) if callable(metadata) else metadata
            stored = [id] if file.named else database.read(documents.files_under, old)
            moved = {each: new + each.removeprefix(old) for each in stored}
            is_same = about is None or json_hash(checked(about)) == Stamp.parse(stamp).metadata
            if is_same and 2 * len(here.intersection(moved.values())) >= len(moved):
                database.write(documents.rename, moved)


def _drop_missing(database: Database, folder: Path, files: dict[str, File]) -> list[str]:
    """Remove the stored files that are gone from a folder, and give their sources."""
    stored = database.read(documents.files_under, folder.resolve().as_posix())
    gone = {id: source for id, source in stored.items() if _is_gone(id)}
    # A file that is still there, but was now found under another name: by a link, or in a
    # file system that ignores case.
    if unseen := stored.keys() - files.keys() - gone.keys():
        found = {os.path.realpath(id).casefold() for id in files}
        gone |= {id: stored[id] for id in unseen if os.path.realpath(id).casefold() in found}
    if gone:
        database.write(lambda db: documents.remove(db, documents.keys_of(db, *gone)))
    return sorted(gone.values())


def _is_gone(path: str) -> bool:
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except OSError as error:  # one that cannot be reached just now may well be there
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def _with_progress(files: Iterable[File]) -> Iterable[File]:
    if not is_watched():
        return files
    from tqdm import tqdm

    return tqdm(files, desc="Indexing", unit="file", file=sys.stderr, leave=False)


def _warn(what: str, reasons: dict[str, str]) -> None:
    """One warning for each reason, so that a folder of photos does not fill the screen."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        # What is in brackets is a parser's message, which may quote the file.
        by_reason.setdefault(re.sub(r" \(.*\)", "", reason), []).append(name)
    for reason, names in by_reason.items():
        more = {"and_more": len(names) - 20} if len(names) > 20 else {}
        logger().warning(what, files=names[:20], **more, reason=reason)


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


def _find(given: Path) -> list[File]:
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
