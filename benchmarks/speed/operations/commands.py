"""The commands, each in a process of its own. Any model that they reach is a stub on loopback."""

import contextlib
import json
import os
import runpy
import shlex
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from brain.patterns import HITL

from .. import server
from ..durable import distinct_texts
from ..interfaces import chat
from ..sampling import check
from ..site import connected
from .cases import Change, case, has_status, labelled, stored, tree

APP = """
from brain.patterns import Agent, PatternChain
from brain.testing import ScriptedModel

model = ScriptedModel(lambda messages: "Yes [1].", usd=0.002, name="large")
agent = Agent(model=model)
"""
QUESTIONS = """
from brain.patterns import HITL

asks = HITL(agent)
asks_last = PatternChain([chain, asks])
"""


def arguments(line):
    return [Path(sys.executable).with_name("brain"), *shlex.split(line)]


def output_of(line, env=None, status=0):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ended = subprocess.run(arguments(line), env=env, text=True, check=False, **streams)
    if ended.returncode != status:
        raise AssertionError(f"brain {line} exited with {ended.returncode}: {ended.stdout[-500:]}")
    return ended.stdout


def command(line, sign, prepare):
    def work(size):
        Path("app.py").write_text(APP)
        prepare(size)
        with server.serving() as url:
            env = os.environ | {"OPENAI_COMPATIBLE_BASE_URL": url, "BRAIN_CACHE_DIR": "cache"}
            yield lambda: sign in output_of(line.format(size=size), env)

    return work


def write_cases(count):
    Path("cases.csv").write_text("task,expected\n" + "\n".join(map(",".join, labelled(count))))


def write_documents(count):
    Path("docs").mkdir()
    for number, text in enumerate(distinct_texts(count)):
        Path(f"docs/{number}.md").write_text(f"# Count {number}\n\n{text}")


def write_tree(calls):
    Path("app.py").write_text(f"{APP}\nchain = PatternChain([agent] * {calls})")


def runner_of(name, calls=1):
    """A stored Runner of the pattern that the commands know as `app.py:NAME`."""
    write_tree(calls)
    Path("app.py").write_text(Path("app.py").read_text() + QUESTIONS)
    return stored(0, runpy.run_path("app.py")[name])


def store_two(calls):
    stored(2, tree(calls))


ASK = "'Count to 0.' --docs docs --model openai-compatible:small"
COMPARE = "app.py:agent --cases cases.csv --scorer f1"
TUNE = f"""{COMPARE} --space 'instructions=["Be brief."]'"""
DOCTOR = "openai-compatible:{size}-words"
for name, line, sign, prepare, *sizes in [
    ("run", "app.py:chain Go", "Yes", write_tree, "calls", 2, 1000),
    ("ask", ASK, "Counted to 0", write_documents, "files", 2, 1000),
    ("runs list", "--store runs.db", "Task", stored, "runs", 10, 1000),
    ("runs show", "0 --store runs.db", "Yes", lambda n: stored(1, tree(n)), "calls", 4, 1000),
    ("runs diff", "0 1 --store runs.db", "Yes", store_two, "calls", 4, 1000),
    ("compare", COMPARE, "Best on", write_cases, "cases", 20, 2000),
    ("tune", TUNE, "Pick:", write_cases, "cases", 20, 2000),
    # Its status is 0 only if all other checks pass. The stub streams as many words as are named.
    ("doctor", DOCTOR, "image         ok", lambda _: None, "streamed words", 10, 2000),
]:
    case(f"`brain {name}`", *sizes)(command(f"{name} {line}", sign, prepare))


@case("`brain patterns`", "installed patterns", 2, 1000)
def patterns(count):
    (package := Path("plugins/plugin-1.dist-info")).mkdir(parents=True)
    (package / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    points = "".join(f"plugin{number} = plugin:agent\n" for number in range(count))
    (package / "entry_points.txt").write_text(f"[brain.patterns]\n{points}")
    path = os.pathsep.join(filter(None, ["plugins", os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path}
    yield lambda: output_of("patterns", env).count("From plugin:agent") == count


def on_waiting_run(line, is_made):
    """A command that changes the run `{id}`, which has made its calls and waits for a person."""

    def work(calls):
        runner = runner_of("asks_last", calls)

        def suspend():
            result = runner.run("Go")
            check(result.suspended, True)
            return result.run_id

        yield Change(
            suspend,
            lambda id: succeeds(f"runs {line.format(id=id)} --store runs.db"),
            lambda id: is_made(runner, id),
        )

    return work


def succeeds(line):
    output_of(line)  # which raises for any other exit status than 0
    return True


def is_now(status):
    return lambda runner, id: has_status(runner, id, status)


def last_event_is(event):
    return lambda runner, id: runner.store.audit(id)[-1]["event"] == event


for name, line, is_made in [
    ("resume", "app.py:asks_last --decision approve", is_now("done")),
    ("send", "paid 40", last_event_is("sent")),
    ("steer", "'Be brief.'", last_event_is("steering")),
    ("cancel", "", is_now("cancelled")),
    ("delete", "", lambda runner, _: runner.store.runs() == []),
]:
    case(f"`brain runs {name}`", "calls", 4, 1000)(on_waiting_run(f"{name} {{id}} {line}", is_made))


@case("`brain runs fork`", "calls", 4, 1000)
def fork(calls):
    runner = runner_of("chain", calls)
    first = runner.run("Go", run_id="0").trace.children[0].number
    line = f"runs fork 0 app.py:chain --at {first} --store runs.db --new-id"
    yield Change(
        uuid.uuid4,
        lambda id: "Yes" in output_of(f"{line} {id}"),
        lambda id: has_status(runner, str(id), "done"),
    )


@case("`brain runs start`", "runs", 10, 1000)
def start(runs):
    Path("app.py").write_text(APP)
    runner = stored(runs)
    yield Change(
        lambda: str(uuid.uuid4()),
        lambda id: id in output_of(f"runs start app.py:agent Go --store runs.db --run-id {id}"),
        lambda id: has_status(runner, id, "queued"),
    )


@case("`brain runs check`", "waiting runs", 10, 1000)
def check_runs(runs):
    """One run is of other code, since a check that read nothing would find no fault either."""
    stored(runs - 1, runner_of("asks").pattern)
    stored(0, HITL(str.upper)).run("Go", run_id="misfit")

    def listed():
        rows = output_of("runs check app.py:asks --store runs.db", status=1).splitlines()
        return [row.split()[0] for row in rows]

    yield lambda: listed() == ["misfit"]


@case("`brain runs erase`", "runs", 10, 1000)
def erase(runs):
    yield Change(
        lambda: stored(runs),
        lambda _: f"Erased {runs:,} runs" in output_of("runs erase --tag user=a --store runs.db"),
        lambda runner: runner.store.runs() == [],
    )


@case("`brain work`", "queued runs", 10, 1000)
def work(runs):
    runner = runner_of("agent")
    yield Change(
        lambda: {runner.start(f"Task {number}") for number in range(runs)},
        lambda _: succeeds("work app.py:agent --store runs.db --until-idle"),
        lambda ids: ids <= {run.id for run in runner.store.runs("done")},
    )


@contextlib.contextmanager
def started(line):
    """A command that serves until it is stopped. It is killed, so its shutdown is not timed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(arguments(line), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@case("`brain serve`, to its first answer", "calls", 2, 1000)
def serve(calls):
    write_tree(calls)

    def ask():
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = free.getsockname()
        with started(f"serve app.py:chain --port {address[1]}") as process:
            wait_until_listening(process)
            with connected(address) as send:
                return '"content": "Yes' in send("/v1/chat/completions", chat("Go"))

    yield ask


def wait_until_listening(process):
    """It looks at the process and not at the port, which another program may have taken."""
    said = next((line for line in process.stdout if line.startswith("Chat at")), "")
    sockets = psutil.Process(process.pid).net_connections
    while said and process.poll() is None:
        if any(each.status == psutil.CONN_LISTEN for each in sockets()):
            return
        time.sleep(0.02)
    raise AssertionError(f"brain serve ended before it listened. {process.stdout.read()}")


@case("`brain mcp`, to its first answer", "calls", 2, 1000)
def mcp(calls):
    write_tree(calls)
    client = {"name": "benchmark", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}

    def ask():
        with started("mcp app.py:chain --name chain") as process:

            def send(method, **more):
                message = {"jsonrpc": "2.0", "method": method, **more}
                print(json.dumps(message), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())["result"] if "id" in more else None

            send("initialize", id=1, params=hello)
            send("notifications/initialized")
            reply = send("tools/call", id=2, params={"name": "chain", "arguments": {"task": "Go"}})
            return reply["content"][0]["text"] == "Yes [1]."

    yield ask
