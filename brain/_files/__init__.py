"""What several packages need for files: safe database connections, and reading text."""

from typing import Any, Self


class Closable:
    """A base for a class that holds a file, and has a `close`. A `with` block then calls that."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self: Any, *_: object) -> None:
        self.close()
