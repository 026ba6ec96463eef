"""Printing text that a model or a document wrote."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

import click

from brain.display._terminal import encodable_for, printable


def show(text: str = "", *, err: bool = False) -> None:
    """Print a line with its control characters spelt out."""
    click.echo(printable(text, sys.stderr if err else sys.stdout), err=err)


def show_answer(answer: str) -> None:
    """Control characters are spelt out at a terminal, and kept in a file or a pipe."""
    if sys.stdout.isatty():
        show(answer)
    else:
        click.echo(encodable_for(sys.stdout, answer), color=True)  # or click strips escape codes


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table at a terminal. In a pipe, a line of tab-separated cells for each row."""
    cleaned = [[" ".join(printable(cell, sys.stdout).split()) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        for row in cleaned:
            click.echo("\t".join(row))
        return
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in cleaned:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)
