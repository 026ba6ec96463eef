"""`brain patterns`: the catalogue."""

from __future__ import annotations

import inspect

import click

import brain.patterns
from brain.authoring._child import descriptions
from brain.cli._terminal import show, show_table
from brain.patterns import BasePattern


@click.command(short_help="List the patterns.")
def patterns() -> None:
    """List the names that `brain run` takes, and the classes to build with."""
    show_table(("name", "for `brain run NAME`"), descriptions().items())
    show()
    exported = {name: getattr(brain.patterns, name) for name in sorted(brain.patterns.__all__)}
    show_table(
        ("class", "in brain.patterns"),
        (
            (name, (inspect.getdoc(cls) or "").partition("\n\n")[0])
            for name, cls in exported.items()
            if isinstance(cls, type) and issubclass(cls, BasePattern) and cls is not BasePattern
        ),
    )
