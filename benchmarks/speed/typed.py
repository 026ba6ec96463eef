"""The client's CPU time for a model call whose reply is read as a pydantic class."""

import time

import pydantic

from . import contenders, report, server
from .sampling import interleaved, seconds

LINES = (3, 100)


class Line(pydantic.BaseModel):
    name: str
    quantity: int
    price: float


class Invoice(pydantic.BaseModel):
    customer: str
    paid: bool
    lines: list[Line]


def samples(name, url):
    run = contenders.load(name).typed(url, Invoice)
    cases = {lines: server.invoice(lines) for lines in LINES}
    while True:
        yield {
            lines: 1e3 * seconds(run, task, Invoice(**data), times=20, clock=time.process_time)
            for lines, (task, data) in cases.items()
        }


def rows(options):
    names = ["ours", "bare", "langgraph", "pydantic_ai", "openai_agents", "agno"]
    with server.serving() as url:
        figures = interleaved(samples, names, 2 if options.quick else 9, url)
    targets = ("ours", "bare", "≤", 1.3), ("peer", "ours", "≥", 2)
    return [
        report.row(f"a typed reply of {lines} records, ms of CPU", ms, *targets)
        for lines, ms in figures.items()
    ]
