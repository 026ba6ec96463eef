"""100,000 runs of many kinds in one process, which must hold no more at the end than early on."""

import contextlib
import gc
import itertools
import sys
import tempfile
import time

import psutil

from brain.models import OpenAIChat, Reply
from brain.patterns import HITL, Agent, Budget, Loop, Parallel, PatternChain, ReActAgent, Runner
from brain.stores import open_store

from . import report, server
from .growth import Counter
from .sampling import check, process

# One object kept in every hundredth run would be 900 blocks.
ALLOWED = {"memory blocks": 500, "resident kB": 4000, "threads": 0, "sockets": 0, "files": 0}


class Echo:
    """A model that keeps nothing, where `ScriptedModel` keeps every call."""

    def complete(self, request):
        text = request.messages[-1].text
        if request.on_token:
            request.on_token(text)
        return Reply(text)


def fail(task):
    raise RuntimeError(task)


def kinds(url, store, path):
    """A hundred functions of a task, each of which makes one run and checks how it ends."""
    chain = PatternChain([str.upper, Agent(model=Echo()), str.lower])
    fan = Parallel([str.upper, str.lower], synthesizer=lambda _: "both")
    tools = ReActAgent([server.add], model=Counter(2))
    pause = Runner(HITL(str.lower))
    spend = Runner(Loop(Agent()), model=Echo(), budget=Budget(model_calls=1))
    broken = PatternChain([str.lower, fail])
    remote = ReActAgent([server.add], model=OpenAIChat(server.MODEL, base_url=url, api_key="none"))
    kept, kept_pause = Runner(chain, store=store), Runner(HITL(), store=store)
    count, counted = server.question(2)

    def leave_early(task):
        with contextlib.closing(chain.stream(task)) as events:
            check(next(events).kind, "start")

    shares = [
        (30, lambda task: check(chain.run(task).answer, task)),
        (8, lambda task: check(fan.run(task).answer, "both")),
        (12, lambda task: check(tools.run(task).answer, "The sum is 1.")),
        (13, lambda task: check(pause.run(task).stop_reason, "suspended")),
        (13, lambda task: check(spend.run(task).stop_reason, "budget")),
        (14, lambda task: check(broken.run(task).stop_reason, "error")),
        (3, lambda task: check([*chain.stream(task)][-1].result.answer, task)),
        (2, leave_early),
        (1, lambda task: check(remote.run(f"{count} {task}").answer, counted)),
        (1, lambda task: check([*remote.stream(f"{count} {task}")][-1].result.answer, counted)),
        (1, lambda task: check(kept.run(task).answer, task)),
        (1, lambda task: check(kept_pause.run(task, run_id=task).stop_reason, "suspended")),
        (1, lambda task: check(Runner(chain, store=path).run(task).answer, task)),  # never closed
    ]
    return [run for share, run in shares for _ in range(share)]


def held():
    time.sleep(1)  # for the threads of the last runs to end
    gc.collect()
    me = psutil.Process()
    return {
        "memory blocks": sys.getallocatedblocks(),
        "resident kB": me.memory_info().rss // 1000,
        "threads": me.num_threads(),
        "sockets": len(me.net_connections("all")),
        "files": len(me.open_files()),
    }


def soak(url, total):
    """What the process holds after a tenth of the runs, and after all."""
    with tempfile.TemporaryDirectory() as folder, open_store(f"{folder}/shared.db") as store:
        runs, readings = itertools.cycle(kinds(url, store, f"{folder}/own.db")), []
        held()  # its own caches fill now
        for number in range(1, total + 1):
            next(runs)(f"task {number}")
            if number in (total // 10, total):
                readings.append(held())
    return readings


def rows(options):
    total = 5000 if options.quick else 100_000
    with server.serving() as url, process() as pool:
        early, late = pool.submit(soak, url, total).result()
    return [
        {
            "held in a soak": name,
            f"after {total // 10:,} runs": f"{early[name]:,}",
            f"after {total:,}": f"{late[name]:,}",
            "growth": f"{late[name] - early[name]:,}",
            "target": f"≤ {allowed:,}",
            "result": "met" if late[name] - early[name] <= allowed else report.MISSED,
        }
        for name, allowed in ALLOWED.items()
    ]
