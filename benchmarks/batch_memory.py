"""The memory of a process as tasks go through `iter_batch`. It needs psutil.

python benchmarks/batch_memory.py
python benchmarks/batch_memory.py --store runs.db
"""

from __future__ import annotations

import argparse

import psutil

from brain.evals import iter_batch
from brain.models import Reply, Request
from brain.patterns import Agent


class Echo:
    """A ScriptedModel would keep every call."""

    def complete(self, request: Request) -> Reply:
        return Reply(request.messages[-1].text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--store")
    given = parser.parse_args()
    tasks = (f"{number:>1000}" for number in range(given.tasks))
    results = iter_batch(Agent(), tasks, model=Echo(), store=given.store)
    marks = {given.tasks // part for part in (100, 10, 2, 1)}
    for done, result in enumerate(results, 1):
        result.raise_for_error()
        if done in marks:
            print(
                f"{done:>9,} tasks: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True
            )


if __name__ == "__main__":
    main()
