"""Every feature through every interface that runs a task, on a short task and on a long one.

The model answers at once in this process, so the figure is our own CPU time for a task. An
interface that needs a store is set against `run` with a store, and any other against plain `run`.
"""

import asyncio
import contextlib
import itertools
import json
import random
import statistics
import string
import sys
import tempfile
import time

from brain.evals import run_batch

from . import features, report
from .sampling import check, process
from .site import served

SIZES = {"short": (50, 20), "long": (100_000, 3)}  # characters in a task, and tasks in a round
_NUMBERS = itertools.count()

# An interface yields a function that does a list of tasks, and says of each whether it went well.


def run(runner):
    yield lambda tasks: [runner.run(task).ok for task in tasks]


def stream(runner):
    yield lambda tasks: [[*runner.stream(task)][-1].result.ok for task in tasks]


def stream_text(runner):
    yield lambda tasks: [bool("".join(runner.stream_text(task))) for task in tasks]


def arun(runner):
    async def do(tasks):
        return [(await runner.arun(task)).ok for task in tasks]

    with asyncio.Runner() as loop:
        yield lambda tasks: loop.run(do(tasks))


def astream(runner):
    async def do(tasks):
        return [[event async for event in runner.astream(task)][-1].result.ok for task in tasks]

    with asyncio.Runner() as loop:
        yield lambda tasks: loop.run(do(tasks))


def batch(runner):
    yield lambda tasks: [result.ok for result in run_batch(runner, tasks, progress=False)]


def worker(runner):
    def do(tasks):
        ids = [runner.start(task) for task in tasks]
        runner.work(until_idle=True)
        done = {run.id for run in runner.store.runs("done")}
        return [id in done for id in ids]

    yield do


def route(path, body_for, sign_of_success):
    def interface(runner):
        with served(runner) as send:
            yield lambda tasks: [sign_of_success in send(path, body_for(task)) for task in tasks]

    return interface


def chat(task, **more):
    return {"model": "brain", "messages": [{"role": "user", "content": task}], **more}


def response(task, **more):
    return {"model": "brain", "input": task, **more}


def ag_ui(task):
    id = str(next(_NUMBERS))
    return {"threadId": id, "runId": id, "messages": [{"id": id, "role": "user", "content": task}]}


WITHOUT_STORE = {
    "`run`": run,
    "`stream`": stream,
    "`stream_text`": stream_text,
    "`arun`": arun,
    "`astream`": astream,
    "`run_batch`": batch,
}
WITH_STORE = {
    "`run` with a store": run,
    "`start`, then `work`": worker,
    "Chat Completions": route("/v1/chat/completions", chat, '"stop"'),
    "the same, streamed": route("/v1/chat/completions", lambda t: chat(t, stream=True), '"stop"'),
    "Responses": route("/v1/responses", response, '"completed"'),
    "Responses, streamed": route(
        "/v1/responses", lambda t: response(t, stream=True), "response.completed"
    ),
    "AG-UI": route("/ag-ui", ag_ui, "RUN_FINISHED"),
}


def prose(characters, seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(500)]
    return " ".join(rng.choices(words, k=characters // 7)) + "."


def milliseconds(do, characters, count, rounds):
    """The median CPU time for a task. No task is given twice, so no cache or server knows it."""
    taken, text = [], prose(characters, next(_NUMBERS))
    for _ in range(rounds):
        tasks = [f"{text} {next(_NUMBERS)}" for _ in range(count)]
        start = time.process_time()
        went_well = do(tasks)
        taken.append(1e3 * (time.process_time() - start) / count)
        check(went_well, [True] * count)
    return statistics.median(taken)


def timed(feature, rounds):
    """`{interface: {size: ms}}`."""
    found = {}
    for name, interface in (WITHOUT_STORE | WITH_STORE).items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            runner = features.runner(feature, "runs.db" if name in WITH_STORE else None)
            with contextlib.contextmanager(interface)(runner) as do:
                do([f"Warm up {next(_NUMBERS)}"])
                found[name] = {size: milliseconds(do, *of, rounds) for size, of in SIZES.items()}
    return found


def row(interface, figures):
    """The median over the features, and the feature that this interface slows the most."""
    base = next(iter(WITH_STORE if interface in WITH_STORE else WITHOUT_STORE))
    cells = {"interface": interface}
    for size in SIZES:
        ms = {feature: each[interface][size] for feature, each in figures.items()}
        more = {feature: ms[feature] - figures[feature][base][size] for feature in ms}
        worst = max(ms, key=(ms if interface == base else more).get)
        cells[f"{size} task, ms"] = report.number(statistics.median(ms.values()))
        cells[f"worst on a {size} one"] = f"{worst}, {report.number(ms[worst])}"
    return cells


def rows(options):
    figures = {}
    for feature in features.NAMES:
        with process() as pool:
            figures[feature] = pool.submit(timed, feature, 1 if options.quick else 3).result()
        if options.each:
            rounded = {k: [round(ms, 2) for ms in v.values()] for k, v in figures[feature].items()}
            print(feature, json.dumps(rounded), file=sys.stderr)
    return [row(interface, figures) for interface in WITHOUT_STORE | WITH_STORE]
