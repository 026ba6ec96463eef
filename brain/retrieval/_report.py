"""What came of adding files."""

from __future__ import annotations

import attrs

from brain._values.plain import visible


@attrs.frozen
class FileReport:
    """What `Index.add_files` did. Files are named by the path through which they were reached.

    Attributes:
        added: The files that were new or had changed.
        unchanged: Those that the index already had.
        removed: Those that were dropped because they are gone from their folder.
        unreadable: The reason for each file that could not be read.
        partial: What was left out of each file that was read only in part, such as scanned pages.

    >>> print(FileReport(added=["a.md"], unreadable={"b.pdf": "it needs a password"}))
    1 added, 0 unchanged, 0 removed, 1 unreadable
    b.pdf: it needs a password
    """

    added: list[str] = attrs.field(factory=list)
    unchanged: list[str] = attrs.field(factory=list)
    removed: list[str] = attrs.field(factory=list)
    unreadable: dict[str, str] = attrs.field(factory=dict)
    partial: dict[str, str] = attrs.field(factory=dict)

    def __str__(self) -> str:
        groups = attrs.asdict(self).items()
        counts = (f"{len(files)} {name}" for name, files in groups if files or name != "partial")
        reasons = (f"{file}: {why}" for file, why in (self.unreadable | self.partial).items())
        return visible("\n".join([", ".join(counts), *reasons]))
