"""How the cost of `current_run().state` grows with its changes: CPU and stored bytes.

    python benchmarks/state_growth.py

It exits with an error if ten times the changes cost over 15 times the CPU or 12 times the bytes.
"""

import contextlib
import dataclasses
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

from brain.patterns import Loop, Map, Runner, current_run


@dataclasses.dataclass
class Row:
    text: str


def own_key(item):
    current_run().state[item] = {"text": item}
    return item


def append(task):
    current_run().state.setdefault("log", []).append({"text": "a line of the log"})
    return task[:1]


def append_record(task):
    current_run().state.setdefault("log", []).append(Row("a line of the log"))
    return task[:1]


CASES = {
    "a Map, each item with a key": (200, lambda n: Map(own_key, split=str.split)),
    "appends to one list": (100, lambda n: Loop(append, max_iterations=n)),
    "appends of records": (100, lambda n: Loop(append_record, max_iterations=n)),
}


def measure(make, n):
    """The CPU seconds and the stored bytes of one run."""
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(make(n), store=(path := Path(folder, "runs.db")))
        task, began = " ".join(map(str, range(n))), time.process_time()
        runner.run(task).raise_for_error()
        seconds = time.process_time() - began
        runner.store.close()
        with contextlib.closing(sqlite3.connect(path)) as db:
            return seconds, db.execute("SELECT sum(length(body)) FROM brain_entries").fetchone()[0]


def main():
    is_linear = True
    for name, (n, make) in CASES.items():
        small, large = (min(measure(make, size) for _ in range(3)) for size in (n, 10 * n))
        cpu, stored = large[0] / small[0], large[1] / small[1]
        print(
            f"{name}, {10 * n:,}: {large[0]:.2f} s and {large[1] / 1000:,.0f} kB, "
            f"{cpu:.1f} and {stored:.1f} times those of {n}"
        )
        is_linear &= cpu <= 15 and stored <= 12
    sys.exit(0 if is_linear else "The cost grows faster than the changes.")


if __name__ == "__main__":
    main()
