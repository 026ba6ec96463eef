"""Printing text that a model or a document wrote, on any terminal."""

from __future__ import annotations

import re
import sys

import click

_ESCAPES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c\n]*(?:\x07|\x1b\\|\x9c)"  # titles, links
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]"  # what is left can start no sequence
)


def show(text: str = "", *, err: bool = False) -> None:
    """Print a line with no escape codes. What the stream cannot encode is written as `\\uXXXX`."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "utf-8"
    safe = _ESCAPES.sub("", text).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(safe, err=err)
