"""What ten times the work costs in time, memory and stored bytes.

A case sets up work of a given size, and yields a function that does it and checks the answer.
"""

import contextlib
import gc
import tempfile
import time
import tracemalloc

from brain.models import Reply, ToolCall
from brain.patterns import HITL, Index, PatternChain, ReActAgent, Runner
from brain.stores import open_store

from . import report, server, tool_loop
from .chain import increment
from .contenders import ours
from .durable import distinct_texts, relay, stored_bytes
from .sampling import check, interleaved

LIMIT = 12


class Counter:
    """A model whose own cost does not grow with the conversation."""

    def __init__(self, turns):
        self.last = f"The sum is {turns - 1}."

    def complete(self, request):
        if request.messages[-1].text == self.last:
            return Reply(self.last)
        turn = len(request.messages) // 2 - 1
        return Reply("", [ToolCall("add", {"a": turn, "b": 1}, id=f"call_{turn}")])


def steps(count, path):
    run = ours.chain([increment] * count)
    yield lambda: check(run("0"), str(count))


def stored_steps(count, path):
    functions, task, answer = relay(count)
    with ours.durable(functions, path) as (run, _):
        yield lambda: check(run(task), answer)


def branches(count, path):
    run = ours.branches([increment] * count)
    yield lambda: check(run("0"), ["1"] * count)


def turns(count, path, store=None):
    model = Counter(count)
    runner = Runner(ReActAgent([server.add], max_steps=count + 1), model=model, store=store)
    yield lambda: check(runner.run("Count.").answer, model.last)


def stored_turns(count, path):
    with open_store(path) as store:
        yield from turns(count, path, store)


def documents(count, path):
    texts = distinct_texts(count)

    def work():
        for number, text in enumerate(texts):
            index.add(text, id=str(number))
        check(index.search(texts[-1][:80])[0].id, str(count - 1))

    with Index(path) as index:
        yield work


def stored_runs(count, path):
    texts = distinct_texts(count)

    def work():
        for text in texts:
            check(runner.run(text).answer, text.upper())
        check(len(store.runs("done")), count)

    with open_store(path) as store:
        runner = Runner(str.upper, store=store)
        yield work


def resumed_steps(count, path):
    functions, task, answer = relay(count)
    chain = PatternChain([*functions, HITL()])
    with open_store(path) as store:
        check(Runner(chain, store=store).run(task, run_id="run").stop_reason, "suspended")
    with open_store(path) as store:
        yield lambda: check(Runner(chain, store=store).resume("run", "approve").answer, answer)


CASES = {
    steps: 200,
    stored_steps: 100,
    branches: 100,
    turns: 50,
    stored_turns: 50,
    documents: 100,
    stored_runs: 50,
    resumed_steps: 100,
}


def elapsed(work):
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def peak_memory(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e3


def measured(measure, case, count):
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.contextmanager(case)(count, f"{folder}/data.db") as work:
            gc.collect()
            figure = measure(work)
        return figure, stored_bytes(folder) / 1e3


def samples(count, case):
    measured(elapsed, case, 2)  # so that no import counts as memory
    memory, _ = measured(peak_memory, case, count)
    while True:
        ms, stored = measured(elapsed, case, count)
        yield {"ms": ms, "kB of memory": memory, "kB stored": stored}


def row(work, small, large, limit=LIMIT):
    cells = {"small": report.number(small), "large": report.number(large)}
    cells["ratio"] = report.number(large / small)
    return {"ten times the": work, **cells, **report.verdict(large / small, at_most=limit)}


def http_samples(side, url):
    name, count = side
    return ({"ms": sample["ms"] * count} for sample in tool_loop.samples(name, url, count))


def over_http(rounds, count=20):
    """Every call sends the whole conversation, so the limit rises as far as a bare loop's cost."""
    sides = [(name, size) for name in ("ours", "bare") for size in (count, 10 * count)]
    with server.serving() as url:
        ms = interleaved(http_samples, sides, rounds, url)["ms"]
    small, large, bare_small, bare_large = ms.values()
    limit = LIMIT * max(1, bare_large / bare_small / 10)
    return row(f"turns over HTTP (from {count}), ms of CPU", small, large, limit)


def rows(options):
    rounds, made = 1 if options.quick else 9, []
    for case, count in CASES.items():
        name = f"{case.__name__.replace('_', ' ')} (from {count})"
        for measure, by_size in interleaved(samples, [count, 10 * count], rounds, case).items():
            if by_size[count]:
                made.append(row(f"{name}, {measure}", *by_size.values()))
    return [*made, over_http(rounds)]
