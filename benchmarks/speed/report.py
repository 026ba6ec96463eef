"""Rows of figures, their verdicts, and the Markdown that shows them."""

import datetime
import itertools
import os
import platform
import re
import sqlite3
from importlib import metadata
from pathlib import Path

import psutil

from .contenders import NAMES, PEERS

MISSED = "**missed**"
_DOCS = Path(__file__).parents[2] / "docs"
PAGES = (_DOCS / "reference/performance.md", _DOCS / "contributing/benchmarks.md")
_MARKS = r"(?s)(?P<start><!-- figures: (?P<workloads>[a-z_ ]+) -->).*?<!-- end of figures -->"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def verdict(ratio, *, at_most=None, at_least=None):
    """The last two cells of a row."""
    met = ratio <= at_most if at_least is None else ratio >= at_least
    target = f"≤ {number(at_most)}" if at_least is None else f"≥ {number(at_least)}"
    return {"target": target, "result": "met" if met else MISSED}


def row(work, figures, *targets):
    """A row of the table that sets the contenders side by side.

    A target is `("ours", "bare", "≤", 2)` for "ours is at most twice the bare figure". In it,
    `"peer"` stands for the peer with the lowest figure.
    """
    peers = [figures[name] for name in PEERS if name in figures]
    known = figures | ({"peer": min(peers)} if peers else {})

    def ratio(first, second):
        return known[first] / known[second] if {first, second} <= known.keys() else None

    def is_met(first, second, sign, limit):
        return ratio(first, second) <= limit if sign == "≤" else ratio(first, second) >= limit

    cells = {NAMES[name]: figures.get(name) for name in NAMES}
    cells |= {"ours/bare": ratio("ours", "bare"), "peer/ours": ratio("peer", "ours")}
    return {
        "work": work,
        **{column: "" if figure is None else number(figure) for column, figure in cells.items()},
        "target": ", ".join("{}/{} {} {}".format(*target) for target in targets),
        "result": ", ".join("met" if is_met(*target) else MISSED for target in targets),
    }


def tables(rows, leave_out=()):
    """Neighbouring rows with the same columns make one table."""
    made = []
    shown = ({name: cell for name, cell in each.items() if name not in leave_out} for each in rows)
    for columns, group in itertools.groupby(shown, key=list):
        lines = [columns, ["---"] * len(columns), *(each.values() for each in group)]
        made.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(made)


def setting(quick):
    """The hardware and the versions."""
    requirements = (Path(__file__).parents[1] / "requirements.txt").read_text(encoding="utf-8")
    names = ["brain-patterns", "requests", *re.findall(r"^([\w-]+).*==", requirements, re.M)]
    installed = {each.name.lower().replace("_", "-"): each for each in metadata.distributions()}
    versions = [f"{name} {installed[name].version}" for name in names if name in installed]
    return (
        f"{'A quick run, so rough, on' if quick else 'Measured on'} {datetime.date.today()}: "
        f"{_processor()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB, "
        f"{platform.system()} {platform.machine()}, "
        f"{psutil.cpu_percent(interval=1):.0f}% busy beforehand.\n"
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"{', '.join(versions)}."
    )


def _processor():
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return named[1] if named else platform.processor() or "an unknown processor"


def write_pages(rows_of, setting):
    """Put the figures between the manual's marks. Each pair names the workloads that it shows."""

    def filled(marks):
        rows = [each for name in marks["workloads"].split() for each in rows_of.get(name, ())]
        text = tables(rows, ("target", "result")) if marks["workloads"] != "machine" else setting
        return f"{marks['start']}\n\n{text}\n\n<!-- end of figures -->"

    for page in PAGES:
        page.write_text(re.sub(_MARKS, filled, page.read_text(encoding="utf-8")), encoding="utf-8")
