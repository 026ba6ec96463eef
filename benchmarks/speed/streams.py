"""The client's CPU time for a streamed token, read in a `for` loop and in an `async for`.

Ours comes through a tree of five patterns, and each peer's from a lone agent. Both are set against
the same hand-written `requests`. Tokens come as fast as the server can send them, and then 1 ms
apart, when the client sleeps between them as it does with a real model.
"""

import asyncio
import time

from . import contenders, report, server
from .sampling import interleaved, seconds

PACES = {"": (2000, 0), ", 1 ms apart": (200, 1)}  # tokens in a reply, and the gap between them
SIDES = {
    "stream": (["ours", "bare", "langgraph", "agno"], 2.5),
    "astream": (["ours", "bare", "langgraph", "pydantic_ai", "openai_agents", "agno"], 3),
}


def samples(name, url, method):
    is_async = method == "astream" and name != "bare"
    read = getattr(contenders.load(name), "astream" if is_async else "stream")(url)
    loop = asyncio.new_event_loop()
    run = (lambda task: loop.run_until_complete(read(task))) if is_async else read
    while True:
        yield {
            pace: 1e6 * seconds(run, *server.speech(tokens, gap), clock=time.process_time) / tokens
            for pace, (tokens, gap) in PACES.items()
        }


def rows(options):
    found = []
    with server.serving() as url:
        for method, (names, most) in SIDES.items():
            figures = interleaved(samples, names, 2 if options.quick else 9, url, method)
            targets = ("ours", "bare", "≤", most), ("peer", "ours", "≥", 2)
            for pace, micros in figures.items():
                found.append(
                    report.row(f"a token of `{method}`{pace}, µs of CPU", micros, *targets)
                )
    return found
