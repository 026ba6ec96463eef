"""Makes the samples. It must run on the `brain` of commit ba20e01, the first release:

    mkdir release && git archive ba20e01 brain | tar x -C release
    PYTHONPATH=release:. python -P tests/released/make.py

A sample that exists is left alone. Each Python adds its own file of batches, because the release
finds a batch by the compiled code of the user's functions.
"""

import contextlib
import hashlib
import json
import logging.handlers
import lzma
import socket
import sqlite3
import sys
import tempfile
from pathlib import Path
from types import CodeType

from brain.evals import run_batch
from brain.memory import Conversation
from brain.patterns import Agent, Runner
from tests.released import trees

SAMPLES = Path(__file__).with_name("samples")
NAMES = [*trees.TREES, *trees.TALKERS]
TASKS = ["rice", "milk", "rice"]  # of a batch. Its first run is finished, and the others wait.


def batches_file():
    """Pythons that compile the trees alike share a file."""

    def compiled(code):
        inner = [compiled(each) for each in code.co_consts if isinstance(each, CodeType)]
        return code.co_code, code.co_exceptiontable, inner

    code = compile(Path(trees.__file__).read_text("utf-8"), "trees", "exec")
    digest = hashlib.sha256(repr(compiled(code)).encode()).hexdigest()[:6]
    return SAMPLES / f"batches-{sys.version_info.major}.{sys.version_info.minor}-{digest}.db.xz"


@contextlib.contextmanager
def noted_calls():
    """Gives a list that holds, once the block ends, its model and tool calls, sorted."""
    calls, log = [], logging.getLogger("released")
    handler = logging.handlers.BufferingHandler(sys.maxsize)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield calls
    finally:
        log.removeHandler(handler)
    calls += sorted(record.getMessage() for record in handler.buffer)


def runner_for(name, store, conversation):
    return Runner(trees.build(name, store, conversation), model=trees.Model(), store=store)


def batch(name, store):
    pattern = trees.build(name, store, name)
    apart = name if name in trees.FIRST_DECISIONS else None  # another name has the same tree
    return run_batch(pattern, TASKS, model=trees.Model(), store=store, batch_id=apart, workers=1)


def decision(name, answered):
    return "approve" if answered else trees.FIRST_DECISIONS.get(name, "approve")


def answer(name, runner, result, answered=0, until=50):
    """Answer one question at a time, until the run ends or `until` have been answered."""
    while result.suspended and answered < until:
        answers = {result.waiting_for["id"]: decision(name, answered)}
        result, answered = runner.resume(result.run_id, answers=answers), answered + 1
    return result


def outcome(result, calls):
    """How a run ended, with the calls that were made since it was stored."""
    return {
        "answer": result.answer,
        "stop_reason": result.stop_reason,
        "calls": ", ".join(calls),
        "usage": f"{result.usage.model_calls} model calls, {result.usage.tool_calls} tool calls",
    }


def turns(store, conversation):
    return [m.text for m in Conversation(store, id=conversation).messages if m.role == "user"]


def pack(store, sample):
    with contextlib.closing(sqlite3.connect(store)) as db:
        db.execute("VACUUM")  # freed space still names the process that owned a run
        data = db.serialize()
    for private in (socket.gethostname() + "/", str(Path.cwd()), sys.prefix, str(store.parent)):
        assert private.encode() not in data, private
    sample.write_bytes(lzma.compress(data))


def write(name, rows):
    lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
    (SAMPLES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make_runs(store):
    """A run of each tree for each of its pauses, and how the release then finishes it."""
    rows, paused = {}, {}
    for name in NAMES:
        for answered in range(50):
            run_id = f"{name} {answered}"
            if name in trees.TALKERS:
                Agent(memory=Conversation(store, id=run_id), model=trees.Model()).run("Hello")
            runner = runner_for(name, store, run_id)
            result = answer(name, runner, runner.run("rice", run_id=run_id), until=answered)
            if not result.suspended:
                assert answered, f"{name} never paused: {result}"
                runner.store.delete(run_id)
                break
            paused[run_id] = name, runner, result, answered
    pack(store, SAMPLES / "runs.db.xz")
    for run_id, (name, runner, result, answered) in paused.items():
        with noted_calls() as calls:
            ended = answer(name, runner, result, answered)
        rows[run_id] = {
            "questions": [question["id"] for question in result.pending],
            "outcome": outcome(ended, calls),
            "turns": turns(store, run_id),
        }
    write("runs.json", rows)


def make_batches(store):
    rows, waiting = {}, {}
    for name in NAMES:
        first, waiting[name], _ = batch(name, store)
        rows[name] = {"finished": answer(name, runner_for(name, store, name), first).answer}
    pack(store, batches_file())
    for name, paused in waiting.items():
        with noted_calls() as calls:
            ended = answer(name, runner_for(name, store, name), paused)
        rows[name]["outcome"] = outcome(ended, calls)
    write("batches.json", rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if not (SAMPLES / "runs.db.xz").exists():
            make_runs(Path(folder, "runs.db"))
        if not batches_file().exists():
            make_batches(Path(folder, "batches.db"))
