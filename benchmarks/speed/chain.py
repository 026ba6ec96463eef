"""A step in a chain of 100 functions."""

from . import contenders, report
from .sampling import interleaved, seconds

STEPS = 100


def increment(text):
    return str(int(text) + 1)


def samples(name):
    run = contenders.load(name).chain([increment] * STEPS)
    while True:
        yield {"µs": 1e6 * seconds(run, "0", str(STEPS), times=5) / STEPS}


def rows(options):
    names = ["ours", "bare", "langchain", "langgraph", "agno", "pocketflow"]
    micros = interleaved(samples, names, 3 if options.quick else 21)["µs"]
    work = f"a step in a chain of {STEPS}, µs"
    targets = ("peer", "ours", "≥", 2), ("ours", "pocketflow", "≤", 2)
    return [report.row(work, micros, ("langchain", "ours", "≥", 25), *targets)]
