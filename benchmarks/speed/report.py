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
START, END = "<!-- figures -->", "<!-- end of figures -->"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def verdict(ratio, *, at_most=None, at_least=None):
    """The last three cells of a row."""
    met = ratio <= at_most if at_least is None else ratio >= at_least
    target = f"≤ {number(at_most)}" if at_least is None else f"≥ {number(at_least)}"
    return {"ratio": f"{ratio:.2f}", "target": target, "result": "met" if met else MISSED}


def row(work, figures, **cells):
    """A row of the table that sets the contenders side by side."""
    shown = {NAMES[name]: number(figures[name]) if name in figures else "" for name in NAMES}
    return {"work": work, **shown, "ratio": "", "target": "", "result": "", **cells}


def against_peers(work, figures, *, at_least):
    """How many times our figure goes into that of the best peer."""
    ratio = min(figures[name] for name in PEERS if name in figures) / figures["ours"]
    cells = verdict(ratio, at_least=at_least)
    return row(work, figures, **cells | {"target": f"best peer / ours {cells['target']}"})


def against(work, figures, other, *, at_most=None, at_least=None):
    """Ours may be at most so many times the other's figure, or the other's at least so many."""
    first, second = ("ours", other) if at_least is None else (other, "ours")
    cells = verdict(figures[first] / figures[second], at_most=at_most, at_least=at_least)
    target = f"{NAMES[first]} / {NAMES[second]} {cells['target']}"
    return row(work, figures, **cells | {"target": target})


def against_bare(work, figures, **target):
    cells = verdict(figures["ours"] / figures["bare"], **target)
    return row(work, figures, **cells | {"target": f"ours / bare {cells['target']}"})


def tables(rows):
    """Neighbouring rows with the same columns make one table."""
    made = []
    for columns, group in itertools.groupby(rows, key=list):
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


def has_marks(page):
    return page.is_file() and END in page.read_text(encoding="utf-8").partition(START)[2]


def put(text, page):
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    after = rest.partition(END)[2]
    page.write_text(f"{before}{START}\n\n{text}\n\n{END}{after}", encoding="utf-8")
