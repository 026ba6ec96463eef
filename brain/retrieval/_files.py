"""Brings an index up to date with files: finds them, picks their readers, and stores changes.

Each file is one transaction, and one that cannot be read is reported while the rest go on. To add a
format, write a reader in `_readers` and list it in `_FORMATS`.
"""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from brain._files.text import UnreadableError
from brain._runtime.events import logger
from brain._values.checks import TooDeepError
from brain._values.plain import clip, encodable
from brain._views import is_watched
from brain.errors import ConfigError
from brain.retrieval import _documents as documents
from brain.retrieval._collection import Collection
from brain.retrieval._documents import Document, checked, json_hash
from brain.retrieval._passages import passages
from brain.retrieval._readers import Outline, text_of
from brain.retrieval._readers.html import read_html
from brain.retrieval._readers.mail import read_mail, read_mailbox
from brain.retrieval._readers.office import read_office
from brain.retrieval._readers.pdf import read_pdf
from brain.retrieval._readers.tables import read_csv, read_json, read_json_lines
from brain.retrieval._readers.text import (
    read_code,
    read_markdown_file,
    read_notebook,
    read_rst,
    read_text,
)
from brain.retrieval._results import FileReport

_TICK = 0.02  # seconds in which a file system may give two writes the same time
_COARSE_TICK = 2.0  # the same, for one that keeps no fractions of a second

# What `metadata=` takes: a dict for all the files, or a function that gives one for a path.
Metadata = Mapping[str, Any] | Callable[[Path], Mapping[str, Any] | None] | None


def add_files(
    collection: Collection, paths: list[Path], metadata: Metadata, read: Any, max_bytes: int
) -> FileReport:
    if metadata is not None and not callable(metadata):
        metadata = checked(metadata)
    found = [(path, _find(path)) for path in paths]
    for path, its_files in found:
        if not path.is_absolute():
            _follow_move(collection, path, its_files, metadata)
    files = {file.id: file for _, its_files in found for file in its_files}
    if own := collection.database.path:  # the index may be inside the folder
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


def _follow_move(
    collection: Collection, given: Path, files: list[_File], metadata: Metadata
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
            is_same = about is None or json_hash(checked(about)) in stamp
            if is_same and 2 * len(here.intersection(moved.values())) >= len(moved):
                database.write(documents.rename, moved)


def _update(collection: Collection, file: _File, metadata: Metadata, outline: Outline) -> bool:
    """Store the file if it has changed, and say whether it had.

    Three checks are tried, the cheapest first: the stamp (the file's size and times), the digest of
    its content, and the passages that it gives. The stamp and the digest also cover the metadata
    and the readers' version.
    """
    database = collection.database
    old_stamp, old_digest, old_metadata = database.read(documents.file_state, file.id)
    with _reading():
        if file.fault:
            raise file.fault
        status = file.path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("it is not a regular file")
        read = _reader_for(file.path, file.named)
    given = metadata(Path(file.source)) if callable(metadata) else metadata
    about = _given_before(old_metadata, old_stamp) if given is None else checked(given)
    settings = f"{json_hash(about)} {_READERS_VERSION}"
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {settings}"
    if stamp == old_stamp:
        return False
    with _reading():
        outline.check_size(status.st_size)
        if not _times_are_reliable(status):
            stamp = settings  # which never matches, so that the content is compared next time
        data = file.path.read_bytes()
        digest = hashlib.sha256(settings.encode() + data).hexdigest()
        if digest != old_digest:
            read(data, outline)
    if digest != old_digest:
        about = {"title": outline.title, **about} if outline.title else about
        found = passages(outline.blocks(), collection.passage_size())
        # A newer reader often gives the same passages, which need not be embedded again.
        is_known = old_digest and json_hash(about) == json_hash(old_metadata)
        if not (is_known and database.read(documents.has_passages, file.id, found)):
            collection.put(Document(file.id, file.source, about, found, stamp, digest))
            return True
    database.write(documents.restamp, file.id, stamp, digest, old_digest)
    return False


def _given_before(stored: dict[str, Any], stamp: str) -> dict[str, Any]:
    """The metadata that the user gave when the file was stored.

    The stored `title` may be the user's or the file's own. The hash in the stamp tells which.
    """
    untitled = {name: value for name, value in stored.items() if name != "title"}
    return untitled if json_hash(untitled) in stamp else stored


@contextmanager
def _reading() -> Iterator[None]:
    """Turn any failure to read a file into an `UnreadableError`, with a reason for the report."""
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


def _times_are_reliable(status: os.stat_result) -> bool:
    """Whether a later write is sure to show in the file's times. Waits if that takes a moment."""
    age = time.time() - max(status.st_mtime, status.st_ctime)
    if status.st_mtime_ns % 10**7 == 0 and status.st_ctime_ns % 10**7 == 0:
        return age > _COARSE_TICK
    if abs(age) < _TICK:
        time.sleep(_TICK - age)
    return True


def _drop_missing(collection: Collection, folder: Path, files: dict[str, _File]) -> list[str]:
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


def _with_progress(files: list[_File]) -> Iterable[_File]:
    if not is_watched():
        return files
    from tqdm import tqdm

    return tqdm(files, desc="Indexing", unit="file", file=sys.stderr, leave=False)


def _warn(what: str, reasons: dict[str, str]) -> None:
    """One warning for each reason, so that a folder of photos does not fill the screen."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        # What follows in brackets is a parser's message, which may quote the file.
        by_reason.setdefault(reason.partition(" (")[0], []).append(name)
    for reason, names in by_reason.items():
        more = {"and_more": len(names) - 20} if len(names) > 20 else {}
        logger().warning(what, files=names[:20], **more, reason=reason)


_NOT_DOCUMENTS = {"node_modules", "__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}
_WINDOWS, _WINDOWS_HIDDEN = os.name == "nt", 0x2


@attrs.frozen
class _File:
    """A file to read, or with a `fault`, something that could not be looked at."""

    path: Path  # absolute, so that it is the same from any working folder
    source: str  # as the user would write it
    named: bool = False  # whether the user gave this very file
    fault: OSError | None = None

    @property
    def id(self) -> str:
        return self.path.as_posix()


def _find(given: Path) -> list[_File]:
    """The file that was given, or all those in the folder, but for hidden and generated ones."""
    if not os.path.exists(given):
        pattern = " Patterns are not expanded: use Path.glob." if "*" in str(given) else ""
        raise ConfigError(
            f"There is no file or folder {str(given)!r}. Check the path; a relative one starts"
            f" at {os.getcwd()!r}.{pattern}"
        )
    if given.is_dir():
        return sorted(_walk(given.resolve(), given), key=lambda file: file.source)
    return [_File(given.parent.resolve() / given.name, given.as_posix(), named=True)]


def _walk(root: Path, given: Path) -> Iterator[_File]:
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
            yield _File(path, source)
        elif path == root or not os.path.exists(path / "pyvenv.cfg"):
            try:
                with os.scandir(path) as entries:
                    for entry in sorted(filter(_wanted, entries), key=lambda entry: entry.name):
                        (links if entry.is_symlink() else waiting).append(Path(entry))
            except OSError as error:
                yield _File(path, source, fault=error)


def _wanted(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith((".", "~$")) or entry.name in _NOT_DOCUMENTS:  # "~$": Office's locks
        return False
    flags = getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0) if _WINDOWS else 0
    return not flags & _WINDOWS_HIDDEN


Reader = Callable[[bytes, Outline], None]
# Raise this when a reader starts to give other passages, so that stored files are read again.
_READERS_VERSION = 3


def _decoding(read: Callable[[str, Outline], None]) -> Reader:
    """Make a reader of bytes from a reader of text."""
    return lambda data, outline: read(text_of(data), outline)


def _read_plain(data: bytes, outline: Outline) -> None:
    """Read plain text, unless it is one of the formats that would pass for text."""
    if data.startswith(b"{\\rtf"):
        read_office(data, outline)
    elif data.startswith(b"%PDF-"):
        read_pdf(data, outline)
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
    "pdf": read_pdf,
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
_BY_SUFFIX = {f".{suffix}": read for names, read in _FORMATS.items() for suffix in names.split()}
_WITHOUT_SUFFIX: dict[str, Reader] = {
    "readme license licence copying notice authors": _read_plain,
    "changelog changes contributing install news todo": _read_plain,
    "makefile dockerfile": _CODE,
}
_BY_NAME = {name: read for names, read in _WITHOUT_SUFFIX.items() for name in names.split()}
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
    "png jpg jpeg gif tif tiff bmp webp heic": ("an image", "if it is a scan, run OCR on it first"),
}
_REFUSED = {
    f".{suffix}": f"there is no reader for .{suffix} ({kind}); {advice}"
    for names, (kind, advice) in _NO_READER.items()
    for suffix in names.split()
}


def _reader_for(path: Path, named: bool) -> Reader:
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
