"""The time and memory that a row of a batch takes, at two sizes. It needs psutil.

python benchmarks/batch_memory.py                 # about a quarter of an hour
python benchmarks/batch_memory.py --rows 20000

Tasks and answers are 1 kB, the model is instant, and the store is SQLite. docs/reference/batches.md
has the results of one run, on a machine where times vary by a third.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from brain.evals import iter_batch, run_batch
from brain.models import Reply, Request
from brain.patterns import Agent


class Echo:
    """A ScriptedModel would keep every call."""

    def complete(self, request: Request) -> Reply:
        return Reply(request.messages[-1].text)


def measure(function: str, rows: int, has_store: bool) -> tuple[float, float]:
    """The seconds, and the bytes by which the process grew. Tasks and answers have 1 kB."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"model": Echo(), "store": os.path.join(folder, "runs.db") if has_store else None}
        run_batch(Agent(), ["to load what it needs"] * 100, **options)
        before, began = psutil.Process().memory_info().rss, time.perf_counter()
        tasks = (f"{number:>1000}" for number in range(rows))
        results = {"run_batch": run_batch, "iter_batch": iter_batch}[function](
            Agent(), tasks, **options
        )
        for result in results:
            result.raise_for_error()
        return time.perf_counter() - began, psutil.Process().memory_info().rss - before


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=100_000)
    most = parser.parse_args().rows
    print("| function | store | rows | ms a row | MB more | kB a row |\n" + "|---" * 6 + "|")
    for function, has_store in ("run_batch", True), ("iter_batch", True), ("iter_batch", False):
        for rows in (most // 10, most):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, grown = fresh.submit(measure, function, rows, has_store).result()
            print(
                f"| {function} | {'SQLite' if has_store else 'none'} | {rows:,} "
                f"| {1000 * seconds / rows:.2f} | {grown / 1e6:.1f} | {grown / rows / 1e3:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
