"""A step that gives 1 kB of new text, in a chain of 100 that is committed to SQLite as it goes."""

import itertools
import random
import string
import tempfile
from pathlib import Path

from . import contenders, report
from .sampling import check, interleaved, seconds

STEPS, SIZE = 100, 1000


def distinct_texts(count):
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(5000)]
    return [" ".join(rng.choices(words, k=SIZE // 8)) + "." for _ in range(count)]


def relay(count):
    """Steps that each need the text of the one before, with the task and the last text."""
    texts = distinct_texts(count)
    following = dict(itertools.pairwise(["start", *texts]))
    return [lambda text: following[text]] * count, "start", texts[-1]


def stored_bytes(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*"))


def samples(name):
    steps, task, answer = relay(STEPS)
    while True:
        with tempfile.TemporaryDirectory() as folder:
            with contenders.load(name).durable(steps, f"{folder}/runs.db") as (run, read_back):
                ms = 1e3 * seconds(run, task, answer) / STEPS
                while_open = stored_bytes(folder) / (STEPS * SIZE)
                check(read_back(), answer)
            closed = stored_bytes(folder) / (STEPS * SIZE)
        yield {"ms": ms, "open": while_open, "closed": closed}


def rows(options):
    found = interleaved(samples, ["ours", "bare", "langgraph"], 3 if options.quick else 15)
    targets = ("ours", "bare", "≤", 1.3), ("peer", "ours", "≥", 5)
    size = report.verdict(found["closed"]["ours"], at_most=2)
    return [
        report.row("a durable step of 1 kB, ms", found["ms"], *targets),
        report.row("bytes stored per byte of text", found["closed"]) | size,
        report.row("the same while open, with the write-ahead log", found["open"]),
    ]
