"""What serving costs: CPU for a request, memory for 200 streams, and time for a page of runs.

    python benchmarks/serving.py [cpu] [streams] [pages]

Each server is a process of its own on loopback, and the model is a stub.
"""

import contextlib
import http.client
import itertools
import json
import multiprocessing
import socket
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.routing import Route

from brain.patterns import HITL, Agent, Chat, Runner
from brain.serving import app
from brain.testing import ScriptedModel

CHAT = "/v1/chat/completions"
CLIENTS, WORDS = 200, 100
NUMBERS = itertools.count()


def hello():
    return {"model": "brain", "messages": [{"role": "user", "content": f"Hello {next(NUMBERS)}"}]}


def agent(store):
    return Runner(Agent(model=ScriptedModel(lambda messages: "Hello to you.")), store=store)


def served(store):
    return app(agent(store), reviewer_token="boss")


def bare(store, keeps_turns=False):
    runner = agent(store)
    if keeps_turns:
        runner.pattern = Chat(runner.pattern)

    async def route(request):
        *history, last = (await request.json())["messages"]
        given = {"history": history} if keeps_turns else {}
        result = await run_in_threadpool(runner.run, last["content"], **given)
        return JSONResponse({"answer": result.answer})

    return Starlette(routes=[Route(CHAT, route, methods=["POST"])])


def crowded(store):
    everyone = threading.Barrier(CLIENTS, timeout=60)

    def reply(messages):
        everyone.wait()  # so that all the runs are under way at once
        return "word " * WORDS

    return app(Runner(Agent(model=ScriptedModel(reply)), store=store))


def listen(make, store, listener):
    uvicorn.Server(uvicorn.Config(make(store), log_level="warning")).run([listener])


@contextlib.contextmanager
def server(make, store):
    """Its process, and a function that connects to it."""
    with socket.create_server(("127.0.0.1", 0), backlog=CLIENTS) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        spawn = multiprocessing.get_context("spawn")
        process = spawn.Process(target=listen, args=(make, store, listener))
        process.start()
        address = listener.getsockname()
        try:
            yield psutil.Process(process.pid), lambda: http.client.HTTPConnection(*address, 120)
        finally:
            process.kill()
            process.join()


def send(connection, path, body=None):
    method, data = ("POST", json.dumps(body)) if body else ("GET", None)
    headers = {"content-type": "application/json", "authorization": "Bearer boss"}
    connection.request(method, path, data, headers)
    response = connection.getresponse()
    text = response.read().decode()
    assert response.status == 200, text
    return text


def cpu(folder, rounds=20, requests=100):
    kinds = {
        "served": (served, folder / "served.db"),
        "bare, with a store": (bare, folder / "bare.db"),
        "bare, with a store and a Chat": (partial(bare, keeps_turns=True), folder / "chat.db"),
        "bare, with none": (bare, None),
    }
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(server(*kind)) for name, kind in kinds.items()}
        spent = dict.fromkeys(kinds, 0.0)
        for round in range(rounds + 1):  # the first warms up
            for name, (process, connect) in servers.items():
                connection, before = connect(), sum(process.cpu_times()[:2])
                for _ in range(requests):
                    send(connection, CHAT, hello())
                spent[name] += (sum(process.cpu_times()[:2]) - before) * bool(round)
    for name, seconds in spent.items():
        each, ratio = 1000 * seconds / rounds / requests, spent["served"] / seconds
        print(f"{name}: {each:.2f} ms of CPU a request; served takes {ratio:.2f} times that")


def streams(folder):
    def listen_to_one(_):
        text = send(connect(), CHAT, hello() | {"stream": True})
        return text.count("word") == WORDS and text.endswith("[DONE]\n\n")

    with server(crowded, folder / "streams.db") as (process, connect):
        with ThreadPoolExecutor(CLIENTS) as pool:
            replies, peak = [pool.submit(listen_to_one, n) for n in range(CLIENTS)], 0
            while not all(reply.done() for reply in replies):
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.02)
        whole = sum(reply.result() for reply in replies)
    print(f"{whole} of {CLIENTS} streams were whole, in at most {peak / 1e6:.0f} MB")


def filled(path, size):
    """Its 50 oldest runs wait. The rest are copies of one that is done, and of one that failed."""
    waiting = Runner(HITL(), store=path, tags={"tenant": "acme"})
    for _ in range(50):
        waiting.run("Hello")
    agent(path).run("Hello")
    Runner(int, store=path).run("Hello")
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        [_, _, *names] = [row[1] for row in db.execute("PRAGMA table_info(brain_runs)")]
        copies = [(number, 51 + (number % 100 == 0)) for number in range(53, size + 1)]
        row = f"SELECT ?1, 'copy-' || ?1, {', '.join(names)} FROM brain_runs WHERE number = ?2"
        db.executemany(f"INSERT INTO brain_runs {row}", copies)
        entries = "SELECT ?1, position, body FROM brain_entries WHERE run = ?2"
        db.executemany(f"INSERT INTO brain_entries {entries}", copies)
    return path


def pages(folder):
    inbox = "/runs?needs=any&order=oldest"
    with contextlib.ExitStack() as stack:
        stores = [filled(folder / f"{size}.db", size) for size in (1_000, 100_000)]
        connections = [stack.enter_context(server(served, path))[1]() for path in stores]
        others = "/runs", "/runs?status=suspended", "/runs?before=copy-500"
        for path in (inbox, f"{inbox}&tag.tenant=acme", f"{inbox}&search=hello", *others):
            times = [[], []]
            for _ in range(40):
                for connection, taken in zip(connections, times, strict=True):
                    began = time.perf_counter()
                    text = send(connection, path)
                    taken.append(time.perf_counter() - began)
                    assert len(json.loads(text)["runs"]) == 50
            few, many = map(statistics.median, times)
            print(f"{path}: {1000 * few:.1f} ms from 1,000; {many / few:.2f} times from 100,000")


if __name__ == "__main__":
    measures = {each.__name__: each for each in (cpu, streams, pages)}
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](Path(folder))
