"""Taking samples in turns, with each contender in a process of its own.

In one process, every contender would pay to collect garbage among the others' modules.
"""

import contextlib
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def interleaved(samples, sides, rounds, *arguments):
    """`{measure: {side: median}}`, where `samples(side, *arguments)` yields `{measure: figure}`.

    Each side's first sample is a warm-up. The order of the sides rotates.
    """
    taken = {side: [] for side in sides}
    with contextlib.ExitStack() as stack:
        pools = {side: stack.enter_context(process()) for side in sides}
        for round in range(rounds + 1):
            first = round % len(sides)
            for side in sides[first:] + sides[:first]:
                taken[side].append(pools[side].submit(_next, samples, side, *arguments).result())
    return {
        measure: {side: statistics.median(s[measure] for s in taken[side][1:]) for side in sides}
        for measure in taken[sides[0]][0]
    }


def _next(samples, *arguments):
    return next(_started(samples, *arguments))


@functools.cache
def _started(samples, *arguments):
    return samples(*arguments)


def seconds(run, task, answer, *, times=1, clock=time.perf_counter):
    """The mean time of `run(task)`, which must give `answer`."""
    start = clock()
    answers = [run(task) for _ in range(times)]
    took = clock() - start
    check(answers, [answer] * times)
    return took / times


def check(got, wanted):
    if got != wanted:
        raise AssertionError(f"Wanted {wanted!r:.300}, but got {got!r:.300}.")
