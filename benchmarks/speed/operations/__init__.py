"""All else that users call: views, stores, routes, measurements and commands, small and large.

The figure is CPU time, which for a command includes the start of its process.
"""

import contextlib
import importlib
import os
import statistics
import tempfile
import time

from .. import report
from ..sampling import check, process
from .cases import CASES, Change

for part in "library", "routes", "commands":  # each adds its cases, in the order of the table
    importlib.import_module(f".{part}", __name__)


def cpu_seconds():
    """Of this process, and of its children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def milliseconds(name, size, rounds):
    taken = []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        CASES[name][0](size) as work,
    ):
        for _ in range(rounds + 1):
            change = work if isinstance(work, Change) else Change.of_nothing(work)
            target = change.prepare()
            start = cpu_seconds()
            check(change.do(target), True)
            taken.append(1e3 * (cpu_seconds() - start))
            check(change.is_made(target), True)
    return statistics.median(taken[1:])  # the first is a warm-up


def rows(options):
    found = []
    for name, (_, unit, *sizes) in CASES.items():
        with process() as pool:
            rounds = 1 if options.quick else 3
            small, large = (pool.submit(milliseconds, name, n, rounds).result() for n in sizes)
        cells = {"small, ms": report.number(small), "large, ms": report.number(large)}
        found.append({"operation": name, "sizes": f"{sizes[0]} and {sizes[1]:,} {unit}", **cells})
    return found
