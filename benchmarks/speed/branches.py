"""512 branches that each block for half a second: the time above that wait."""

import functools
import time

from . import contenders, report
from .sampling import interleaved, seconds

BRANCHES, WAIT = 512, 0.5


def wait(number, task):
    time.sleep(WAIT)
    return f"{task} {number}"


def samples(name):
    run = contenders.load(name).branches([functools.partial(wait, n) for n in range(BRANCHES)])
    answers = [f"branch {n}" for n in range(BRANCHES)]
    while True:
        yield {"ms": 1e3 * (seconds(run, "branch", answers) - WAIT)}


def rows(options):
    ms = interleaved(samples, ["ours", "bare", "langgraph"], 2 if options.quick else 7)["ms"]
    work = f"{BRANCHES} waiting branches, ms above the wait"
    return [report.row(work, ms, ("ours", "bare", "≤", 1), ("peer", "ours", "≥", 1))]
