"""All else that users call: views, stores, routes, measurements and commands, small and large.

A case sets up work of a given size, and yields a function that does it and says whether it went
well. The figure is CPU time, which for a command includes the start of its process.
"""

import contextlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from brain.evals import compare, diff, evaluate, load_cases, run_batch, tune
from brain.patterns import (
    HITL,
    Agent,
    Chat,
    Index,
    Parallel,
    PatternChain,
    PatternResult,
    Runner,
    replace,
)
from brain.testing import ScriptedModel

from . import report, server
from .durable import distinct_texts
from .interfaces import chat
from .sampling import check, process
from .site import served

APP = """
from brain.patterns import Agent, PatternChain
from brain.testing import ScriptedModel

model = ScriptedModel(lambda messages: "Yes [1].", usd=0.002, name="large")
agent = Agent(model=model)
"""
CASES = {}


def case(name, unit, small, large):
    def add(function):
        CASES[name] = contextlib.contextmanager(function), unit, small, large
        return function

    return add


def agent(usd=0.002):
    return Agent(model=ScriptedModel(lambda messages: "Yes [1].", usd=usd, name=f"at {usd}"))


def tree(calls):
    return PatternChain([Parallel([agent(), agent()]) for _ in range(calls // 2)])


def labelled(count):
    return [(f"Is {number} a number?", "Yes [1].") for number in range(count)]


def stored(runs, pattern=None):
    runner = Runner(pattern or agent(), store="runs.db", tags={"user": "a"})
    for number in range(runs):
        runner.run(f"Task {number}", run_id=str(number))
    return runner


def on_each(table, unit, small, large, make):
    """A case for each `{name: f(thing)}`, where `make(size)` gives the thing."""
    for name, use in table.items():

        def work(size, use=use):
            thing = make(size)
            yield lambda: use(thing)

        case(name, unit, small, large)(work)


on_each(
    {
        "a result in a notebook": lambda result: "Yes" in result._repr_html_(),
        "`save_html`": lambda result: result.save_html("run.html").exists(),
        "`explain`": lambda result: "Yes" in result.explain(),
        "`to_dict` and back": lambda result: PatternResult.from_dict(result.to_dict()).ok,
        "`to_records`": lambda result: result.to_records()[0]["ok"],
        "`diff`": lambda result: bool(str(diff(result, result))),
    },
    *("calls", 4, 2000, lambda calls: tree(calls).run("Go")),
)
on_each(
    {
        "a pattern in a notebook": lambda pattern: "Parallel" in pattern._repr_html_(),
        "`to_mermaid`": lambda pattern: "Agent" in pattern.to_mermaid(),
        "`str(pattern)`": lambda pattern: "Agent" in str(pattern),
        "`replace`": lambda pattern: replace(pattern, {"name": "other"}).name == "other",
    },
    *("agents", 4, 400, tree),
)
on_each(
    {
        "`store.load`": lambda runner: runner.store.load("0").ok,
        "`follow`": lambda runner: [*runner.follow("0")][-1].result.ok,
        "`fork`": lambda runner: runner.fork("0", runner.store.load("0").trace.children[0]).ok,
    },
    *("calls", 4, 1000, lambda calls: stored(1, tree(calls))),
)
on_each(
    {
        "`store.runs`": lambda runner: runner.store.runs()[0].status == "done",
        "`store.to_frame`": lambda runner: len(runner.store.to_frame()) > 0,
        "`load_cases(store)`": lambda runner: len(load_cases(runner.store)) > 0,
    },
    *("runs", 10, 1000, stored),
)
on_each(
    {"`runner.check`": lambda runner: runner.check() == []},
    *("waiting runs", 10, 1000, lambda runs: stored(runs, HITL(agent()))),
)
on_each(
    {
        "`evaluate`": lambda cases: evaluate(agent(), cases, "exact", progress=False).mean == 1,
        "`compare`": lambda cases: bool(
            compare({"a": agent(), "b": agent(0.001)}, cases, "f1", progress=False).best
        ),
        "`tune`": lambda cases: bool(
            tune(agent(), cases, "exact", models=[agent(0.001).model], progress=False).name
        ),
    },
    *("cases", 20, 2000, labelled),
)
on_each(
    {
        "a report in a notebook": lambda found: "100" in found._repr_html_(),
        "a report as xlsx": lambda found: found.save("a.xlsx") or Path("a.xlsx").exists(),
    },
    *("cases", 20, 2000, lambda n: evaluate(agent(), labelled(n), "exact", progress=False)),
)
on_each(
    {
        "a batch in a notebook": lambda results: "Yes" in results._repr_html_(),
        "a batch's `to_frame`": lambda results: len(results.to_frame()) == len(results),
    },
    *("rows", 20, 2000, lambda n: run_batch(agent(), distinct_texts(n), progress=False)),
)


@case("`Index.search`", "texts", 10, 5000)
def search(count):
    texts, index = distinct_texts(count), Index()
    for number, text in enumerate(texts):
        index.add(text, id=str(number))
    yield lambda: index.search(texts[0][:80])[0].id == "0"


@case("a turn of a stored `Chat`", "earlier turns", 2, 500)
def turn(turns):
    runner = Runner(Chat(agent()), store="runs.db")
    for number in range(turns):
        runner.run(f"Turn {number}", conversation="a")
    yield lambda: runner.run("And now?", conversation="a").ok


@case("Chat Completions with a history", "earlier turns", 2, 500)
def history(turns):
    messages = []
    with served(stored(0)) as send:

        def ask():
            messages.append({"role": "user", "content": f"Turn {len(messages)}"})
            reply = json.loads(send("/v1/chat/completions", chat("") | {"messages": messages}))
            messages.append({"role": "assistant", "content": "Yes [1]."})
            return reply["choices"][0]["message"]["content"] == "Yes [1]."

        for _ in range(turns):
            ask()
        yield ask


def page(path, sign, make):
    def work(size):
        with served(make(size)) as send:
            yield lambda: sign in send(path)

    return work


case("`GET /runs`", "waiting runs", 10, 1000)(
    page("/runs", "Task", lambda runs: stored(runs, HITL(agent())))
)
case("`GET /runs/ID`", "calls", 4, 1000)(page("/runs/0", "Yes", lambda n: stored(1, tree(n))))


def command(line, sign, prepare):
    def work(size):
        Path("app.py").write_text(APP)
        prepare(size)
        arguments = [Path(sys.executable).with_name("brain"), *shlex.split(line)]
        with server.serving() as url:
            env = os.environ | {"OPENAI_COMPATIBLE_BASE_URL": url, "BRAIN_CACHE_DIR": "cache"}
            yield lambda: sign in output_of(arguments, env)

    return work


def output_of(arguments, env):
    return subprocess.check_output(arguments, env=env, text=True, stderr=subprocess.STDOUT)


def write_cases(count):
    Path("cases.csv").write_text("task,expected\n" + "\n".join(map(",".join, labelled(count))))


def write_documents(count):
    Path("docs").mkdir()
    for number, text in enumerate(distinct_texts(count)):
        Path(f"docs/{number}.md").write_text(f"# Count {number}\n\n{text}")


def write_tree(calls):
    Path("app.py").write_text(f"{APP}\nchain = PatternChain([agent] * {calls})")


ASK = "'Count to 0.' --docs docs --model openai-compatible:small"
COMPARE = "app.py:agent --cases cases.csv --scorer f1"
TUNE = f"""{COMPARE} --space 'instructions=["Be brief."]'"""
for name, line, sign, prepare, *sizes in [
    ("run", "app.py:chain Go", "Yes", write_tree, "calls", 2, 1000),
    ("ask", ASK, "Counted to 0", write_documents, "files", 2, 1000),
    ("runs list", "--store runs.db", "Task", stored, "runs", 10, 1000),
    ("runs show", "0 --store runs.db", "Yes", lambda n: stored(1, tree(n)), "calls", 4, 1000),
    ("compare", COMPARE, "Best on", write_cases, "cases", 20, 2000),
    ("tune", TUNE, "Pick:", write_cases, "cases", 20, 2000),
]:
    case(f"`brain {name}`", *sizes)(command(f"{name} {line}", sign, prepare))


def cpu_seconds():
    """Of this process, and of its children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def milliseconds(name, size, rounds):
    taken = []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        CASES[name][0](size) as work,
    ):
        for _ in range(rounds + 1):
            start = cpu_seconds()
            check(work(), True)
            taken.append(1e3 * (cpu_seconds() - start))
    return statistics.median(taken[1:])  # the first is a warm-up


def rows(options):
    found = []
    for name, (_, unit, *sizes) in CASES.items():
        with process() as pool:
            rounds = 1 if options.quick else 3
            small, large = (pool.submit(milliseconds, name, n, rounds).result() for n in sizes)
        cells = {"small, ms": report.number(small), "large, ms": report.number(large)}
        found.append({"operation": name, "sizes": f"{sizes[0]} and {sizes[1]:,} {unit}", **cells})
    return found
