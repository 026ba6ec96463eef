"""How an agent's costs grow with its turns, and how much of each prompt a cache could reuse.

python benchmarks/long_agent.py [--result-bytes 20000] [--window 32000]
python benchmarks/long_agent.py --model local:HuggingFaceTB/SmolLM2-360M-Instruct --window 1800

An agent runs 100 and then 1,000 turns on a stub model, which refuses a prompt over its window. CPU
and stored bytes are measured with SQLite, and memory is Python's peak with no store. A prompt's
tokens count as reusable as far as they repeat the start of the prompt before.
"""

import argparse
import contextlib
import random
import sqlite3
import tempfile
import time
import tracemalloc
from pathlib import Path

from brain.errors import ContextOverflowError
from brain.models import Local
from brain.patterns import ReActAgent, Reply, Runner, ToolCall, Usage

WORDS = ["harbour", "ledger", "copper", "window", "signal", "meadow", "engine", "letter"]


class Stub:
    """Calls `fetch` for a number of turns, and refuses a prompt that is over its window."""

    def __init__(self, turns, window):
        self.left, self.context_window = turns, window
        self.before, self.sent, self.reused, self.refused = (), 0, 0, 0

    def complete(self, request):
        sizes = [message.estimated_tokens() for message in request.messages]
        if sum(sizes) > self.context_window:
            self.refused += 1
            raise ContextOverflowError("too long")
        usage = Usage(input_tokens=sum(sizes))
        self.sent += sum(sizes)
        if not request.tools:
            return Reply("Pages were fetched.", usage=usage)
        for old, new, size in zip(self.before, request.messages, sizes, strict=False):
            if old != new:
                break
            self.reused += size
        self.before, self.left = request.messages, self.left - 1
        calls = [ToolCall("fetch", {"page": self.left})] if self.left >= 0 else []
        return Reply("" if calls else "Done", calls, usage=usage)


def fetcher(size):
    text = " ".join(random.Random(0).choices(WORDS, k=size // 7))

    def fetch(page: int) -> str:
        """Fetch a page of the archive."""
        return f"Page {page}: {text}"

    return fetch


def run(turns, options, store=None):
    model = Stub(turns, options.window)
    agent = ReActAgent([fetcher(options.result_bytes)], max_steps=turns + 2)
    Runner(agent, model=model, store=store).run("Read the archive.").raise_for_error()
    return model


def measure(turns, options):
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        model = run(turns, options, Path(folder, "runs.db"))
        seconds = time.process_time() - start
        stored = stored_bytes(Path(folder, "runs.db"))
    tracemalloc.start()
    run(turns, options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{turns:5} turns: {seconds:.2f} s CPU, {peak / 1e6:.1f} MB peak, {stored / 1e6:.1f} MB "
        f"stored, {model.reused / model.sent:.0%} of tokens reusable, {model.refused} refused"
    )
    return seconds, peak, stored


def stored_bytes(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return db.execute(query).fetchone()[0]


def trial(options, turns=7):
    """A small model will not keep calling tools, so the calls are scripted and it does the rest."""
    model, counts, page = Local(options.model.removeprefix("local:"), max_tokens=40), [], 0

    class Steered:
        def complete(self, request):
            nonlocal page
            reply = model.complete(request)
            counts.append(reply.usage.tokens)
            if not request.tools:
                print(f"Summary: {reply.text!r}")
            elif (page := page + 1) <= turns:
                return Reply("", [ToolCall("fetch", {"page": page})], usage=reply.usage)
            return reply

    agent = ReActAgent([fetcher(700)], max_steps=turns + 1, context_tokens=options.window)
    result = Runner(agent, model=Steered()).run("Fetch 7 pages, then name the last one.")
    print(f"{result.stop_reason}: {result.answer or result.error!r}")
    print(f"{len(counts)} calls; the largest had {max(counts)} tokens of {options.window}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--result-bytes", type=int, default=20_000)
    parser.add_argument("--window", type=int, default=32_000)
    parser.add_argument("--model", help="try an embedded model instead of measuring growth")
    options = parser.parse_args()
    if options.model:
        trial(options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            run(20, options, Path(folder, "warm.db"))  # so that imports are not counted
        short, long = measure(100, options), measure(1000, options)
        ratios = zip(("CPU", "memory", "stored"), short, long, strict=True)
        print("10 times the turns:", ", ".join(f"{name} x{b / a:.1f}" for name, a, b in ratios))
