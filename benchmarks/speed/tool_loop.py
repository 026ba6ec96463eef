"""The client's CPU time for a model call, in a tool loop of 10 turns on loopback."""

import time

from . import contenders, report, server
from .sampling import interleaved, seconds

TURNS = 10


def samples(name, url, turns):
    run = contenders.load(name).tool_loop(url, turns)
    times = max(1, 50 // turns)
    while True:
        cpu = seconds(run, *server.question(turns), times=times, clock=time.process_time)
        yield {"ms": 1e3 * cpu / turns}


def rows(options):
    names = ["ours", "bare", "langgraph", "pydantic_ai", "openai_agents", "smolagents", "agno"]
    with server.serving() as url:
        ms = interleaved(samples, names, 2 if options.quick else 9, url, TURNS)["ms"]
    targets = ("ours", "bare", "≤", 1), ("peer", "ours", "≥", 4)
    return [report.row("a call in a tool loop, ms of CPU", ms, *targets)]
