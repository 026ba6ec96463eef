"""Bringing an index up to date with files. Each file is one transaction."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from brain._files.text import UnreadableError
from brain._runtime.events import logger
from brain._values.depth import TooDeepError
from brain._values.notebook import is_watched
from brain._values.plain import clip, encodable
from brain.errors import ConfigError
from brain.retrieval import _documents as documents
from brain.retrieval import _passage_size
from brain.retrieval._collection import Collection
from brain.retrieval._documents import Document
from brain.retrieval._folders import File, find
from brain.retrieval._metadata import checked
from brain.retrieval._passages import passages
from brain.retrieval._readers.formats import VERSION, reader_for
from brain.retrieval._readers.outline import Outline
from brain.retrieval._report import FileReport

_TICK = 0.02  # seconds in which a file system may give two writes the same time
_COARSE_TICK = 2.0  # and one that keeps no fractions of a second

Metadata = Mapping[str, Any] | None


def add_files(
    collection: Collection,
    paths: list[Path],
    metadata: Metadata | Callable[[Path], Metadata],
    max_bytes: int,
) -> FileReport:
    if metadata is not None and not callable(metadata):
        metadata = checked(metadata)
    files = {file.id: file for path in paths for file in find(path)}
    if own := collection.database.path:
        for ending in ("", "-wal", "-shm", "-journal"):
            files.pop(own.as_posix() + ending, None)
    report = FileReport()
    for file in _with_progress(list(files.values())):
        name = encodable(file.source)
        outline = Outline(max_bytes)
        try:
            changed = _update(collection, file, metadata, outline)
        except UnreadableError as error:
            report.unreadable[name] = str(error)
        else:
            (report.added if changed else report.unchanged).append(name)
            if outline.left_out:
                report.partial[name] = "; ".join(outline.left_out)
    for folder in filter(Path.is_dir, paths):
        report.removed.extend(_drop_missing(collection, folder, files))
    _warn("Could not read", report.unreadable)
    _warn("Read only in part", report.partial)
    return report


def _update(
    collection: Collection,
    file: File,
    metadata: Metadata | Callable[[Path], Metadata],
    outline: Outline,
) -> bool:
    """Whether the file had to be stored."""
    database = collection.database
    old_stamp, old_digest, old_metadata = database.read(documents.file_state, file.id)
    with _reading():
        if file.fault:
            raise file.fault
        status = file.path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("it is not a regular file")
        read = reader_for(file.path, file.named)
    given = metadata(Path(file.source)) if callable(metadata) else metadata
    about = _given_before(old_metadata, old_stamp) if given is None else checked(given)
    settings = f"{_hash(about)} {VERSION}"
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {settings}"
    if stamp == old_stamp:
        return False
    with _reading():
        outline.check_size(status.st_size)
        if not _settled(status):
            stamp = settings
        data = file.path.read_bytes()
        digest = hashlib.sha256(settings.encode() + data).hexdigest()
        if digest != old_digest:
            read(data, outline)
    if digest != old_digest:
        about = {"title": outline.title, **about} if outline.title else about
        found = passages(outline.blocks(), database.read(_passage_size.stored))
        # A newer reader often gives the same passages, which need not be embedded again.
        is_known = old_digest and _hash(about) == _hash(old_metadata)
        if not (is_known and database.read(documents.has_passages, file.id, found)):
            collection.put(Document(file.id, file.source, about, found, stamp, digest))
            return True
    database.write(documents.restamp, file.id, stamp, digest, old_digest)
    return False


def _given_before(stored: dict[str, Any], stamp: str) -> dict[str, Any]:
    """The metadata that the user gave. Its hash, in the stamp, tells whose the title is."""
    untitled = {name: value for name, value in stored.items() if name != "title"}
    return untitled if _hash(untitled) in stamp else stored


def _hash(metadata: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(metadata, sort_keys=True).encode()).hexdigest()


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnreadableError:
        raise
    except (ConfigError, TooDeepError) as error:  # the first for a missing extra
        raise UnreadableError(str(error)) from error
    except Exception as error:  # the parsers raise all kinds
        if isinstance(error, OSError) and error.strerror:
            raise UnreadableError(error.strerror) from error
        cause = clip(f"{type(error).__name__}: {error}", 200)
        raise UnreadableError(f"it is damaged, or not what its name says ({cause})") from error


def _settled(status: os.stat_result) -> bool:
    """Whether a later write is sure to show in the file's times. Waits if that takes a moment."""
    age = time.time() - max(status.st_mtime, status.st_ctime)
    if status.st_mtime_ns % 10**7 == 0 and status.st_ctime_ns % 10**7 == 0:
        return age > _COARSE_TICK
    if abs(age) < _TICK:
        time.sleep(_TICK - age)
    return True


def _drop_missing(collection: Collection, folder: Path, files: dict[str, File]) -> list[str]:
    stored = collection.database.read(documents.files_under, folder.resolve().as_posix())
    gone = {id: source for id, source in stored.items() if _is_gone(id)}
    # A file that is still there, but was now found under another name: by a link, or in a
    # file system that ignores case.
    if unseen := stored.keys() - files.keys() - gone.keys():
        found = {os.path.realpath(id).casefold() for id in files}
        gone |= {id: stored[id] for id in unseen if os.path.realpath(id).casefold() in found}
    if gone:
        collection.database.write(
            lambda db: documents.remove(
                db, [key for id in gone for key in documents.keys_of(db, id)]
            )
        )
    return sorted(gone.values())


def _is_gone(path: str) -> bool:
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:  # out of reach is not deleted
        return False


def _with_progress(files: list[File]) -> Iterator[File]:
    if not is_watched():
        yield from files
        return
    from tqdm import tqdm

    yield from tqdm(files, desc="Indexing", unit="file", file=sys.stderr, leave=False)


def _warn(what: str, reasons: dict[str, str]) -> None:
    """One warning for each reason, so that a folder of photos does not fill the screen."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        # What follows in brackets is a parser's message, which may quote the file.
        by_reason.setdefault(reason.partition(" (")[0], []).append(name)
    for reason, names in by_reason.items():
        more = {"and_more": len(names) - 20} if len(names) > 20 else {}
        logger().warning(what, files=names[:20], **more, reason=reason)
