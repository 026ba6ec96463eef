"""Brings an index up to date with files and folders, and reports what it did.

Each file is one transaction, and one that cannot be read is reported while the rest go on.
"""

from __future__ import annotations

import os
import re
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from brain._files.text import UnreadableError
from brain._runtime.events import logger
from brain._values.plain import encodable
from brain._views import is_watched
from brain.retrieval import _documents as documents
from brain.retrieval._collection import Collection
from brain.retrieval._custom_readers import CustomReader, by_suffix, noting_changes
from brain.retrieval._documents import checked, json_hash
from brain.retrieval._folders import File, find
from brain.retrieval._results import FileReport
from brain.retrieval._updates import Metadata, Stamp, Update


def add_files(
    collection: Collection, paths: list[Path], metadata: Metadata, read: Any, max_bytes: int
) -> FileReport:
    if metadata is not None and not callable(metadata):
        metadata = checked(metadata)
    custom = by_suffix(read)
    found = [(path, find(path)) for path in paths]
    for path, its_files in found:
        if not path.is_absolute():
            _follow_move(collection, path, its_files, metadata)
    files = {file.id: file for _, its_files in found for file in its_files}
    if own := collection.database.path:  # the index may be inside the folder
        for ending in ("", "-wal", "-shm", "-journal"):
            files.pop(own.as_posix() + ending, None)
    with noting_changes(custom.values()):
        report = _update_all(collection, list(files.values()), metadata, custom, max_bytes)
    for folder in filter(Path.is_dir, paths):
        report.removed.extend(_drop_missing(collection, folder, files))
    return report


def _update_all(
    collection: Collection,
    files: list[File],
    metadata: Metadata,
    custom: dict[str, CustomReader],
    max_bytes: int,
) -> FileReport:
    report, newly_partial = FileReport(), {}
    for file in _with_progress(files):
        name = encodable(file.source)
        reader = next((custom[end] for end in custom if name.lower().endswith(end)), None)
        update = Update(collection, file, metadata)
        try:
            changed = update.run(reader, max_bytes)
        except UnreadableError as error:
            report.unreadable[name] = str(error)
            if update.was_stored:
                is_dropped = update.drop_unless_still_right(error)
                fate = "dropped" if is_dropped else "kept"
                report.unreadable[name] = f"{str(error).rstrip('.')}; its earlier text is {fate}"
                report.removed.extend([name] * is_dropped)
        else:
            (report.added if changed else report.unchanged).append(name)
            if update.stamp.left_out:
                report.partial[name] = update.stamp.left_out
                if update.was_read:
                    newly_partial[name] = update.stamp.left_out
    _warn("Could not read", report.unreadable)
    _warn("Read only in part", newly_partial)
    return report


def _follow_move(
    collection: Collection, given: Path, files: list[File], metadata: Metadata
) -> None:
    """If what a relative path names has moved, as with a project's folder, move its documents too.

    Or else their old text would be found for ever. It counts as moved if the place where it was
    is gone, at least half of its files are here, and they are given no other metadata.
    """
    database, here = collection.database, {file.id for file in files}
    tried: set[str] = set()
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


def _drop_missing(collection: Collection, folder: Path, files: dict[str, File]) -> list[str]:
    """Remove the stored files that are gone from a folder, and give their sources."""
    stored = collection.database.read(documents.files_under, folder.resolve().as_posix())
    gone = {id: source for id, source in stored.items() if _is_gone(id)}
    # A file that is still there, but was now found under another name: by a link, or in a
    # file system that ignores case.
    if unseen := stored.keys() - files.keys() - gone.keys():
        found = {os.path.realpath(id).casefold() for id in files}
        gone |= {id: stored[id] for id in unseen if os.path.realpath(id).casefold() in found}
    if gone:
        collection.database.write(lambda db: documents.remove(db, documents.keys_of(db, *gone)))
    return sorted(gone.values())


def _is_gone(path: str) -> bool:
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:  # it cannot be reached just now, which does not mean that it was deleted
        return False


def _with_progress(files: list[File]) -> Iterable[File]:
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
