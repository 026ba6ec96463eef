"""How the cost of a chat grows with its turns: model calls, stored bytes and CPU.

    python benchmarks/long_chat.py

The server is a process of its own on loopback, and the model is a stub. It exits with an error if
a served chat of 1,000 turns makes over 1.2 calls a turn, or stores over 12 times the bytes of 100.

It compares 1,000 turns with 100, served and with `conversation=`, for an agent alone and for one
behind a guard and a redactor. It also times one request of 10,000 new messages.
docs/reference/memory.md has the results.
"""

import contextlib
import http.client
import json
import multiprocessing
import socket
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import psutil
import uvicorn

from brain.patterns import Agent, Chat, Guard, PatternChain, Reply, Runner
from brain.serving import app
from brain.stores import open_store

MAX_TOKENS = 1000
TREES = {
    "an agent": Agent,
    "a guard, a redactor and an agent": lambda: Guard(
        PatternChain([str.strip, Agent()]), before=bool, after=bool
    ),
}


class Stub:
    def complete(self, request):
        words = 120 if "Summarise" in request.messages[-1].text else 25
        return Reply(f"Reply to {request.messages[-1].text[:14]}: " + "word " * words)


def message(number):
    return f"Message {number:05}, which asks about the order, its delivery, and the price of it."


def runner(tree, store, max_tokens=MAX_TOKENS):
    return Runner(Chat(TREES[tree](), max_tokens=max_tokens), model=Stub(), store=store)


def serve(tree, store, listener, max_tokens):
    served = app(runner(tree, store, max_tokens))
    uvicorn.Server(uvicorn.Config(served, log_level="warning")).run([listener])


@contextlib.contextmanager
def server(tree, store, max_tokens=MAX_TOKENS):
    """Gives a function that posts messages, and one that tells the server's CPU time."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.Process(target=serve, args=(tree, store, listener, max_tokens))
        process.start()
        connection = http.client.HTTPConnection(*listener.getsockname())

        def post(messages):
            headers = {"content-type": "application/json"}
            body = json.dumps({"messages": messages})
            connection.request("POST", "/v1/chat/completions", body, headers)
            return json.load(connection.getresponse())["choices"][0]["message"]

        try:
            post([{"role": "user", "content": "Warm up."}])
            yield post, lambda: sum(psutil.Process(process.pid).cpu_times()[:2])
        finally:
            process.terminate()
            process.join()


def served_chat(tree, store, turns):
    history = []
    with server(tree, store) as (post, cpu):
        began = cpu()
        for number in range(turns):
            history.append({"role": "user", "content": message(number)})
            history.append(post(history))
        return cpu() - began


def stored_chat(tree, store, turns):
    chat = runner(tree, store)
    chat.run("Warm up.", conversation="other")
    began = time.process_time()
    for number in range(turns):
        chat.run(message(number), conversation="ada").raise_for_error()
    return time.process_time() - began


def measure(chat, tree, turns):
    """Model calls a turn, stored bytes, and seconds of CPU."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = chat(tree, store := Path(folder, "runs.db"), turns)
        with open_store(store) as runs, contextlib.closing(sqlite3.connect(store)) as db:
            calls = sum(run.usage.model_calls for run in runs.runs()[1:])
            return calls / turns, len(db.serialize()), seconds


def first_request(tree, count):
    """The CPU time for one request whose history the server has never seen, and sends whole."""
    roles = ["assistant", "user"] * (count // 2)
    history = [{"role": role, "content": message(n)} for n, role in enumerate(roles)]
    with (
        tempfile.TemporaryDirectory() as folder,
        server(tree, Path(folder, "runs.db"), max_tokens=None) as (post, cpu),
    ):
        began = cpu()
        post(history)
        return cpu() - began


def main():
    is_met = True
    for tree in TREES:
        print(f"{tree}, 1,000 turns against 100:")
        for name, chat in ("served", served_chat), ("conversation=", stored_chat):
            (_, few, short), (calls, many, long) = (measure(chat, tree, n) for n in (100, 1000))
            print(f"  {name}: {calls:.2f} calls a turn, {many / few:.1f} times the bytes,", end="")
            print(f" {long / short:.1f} times the CPU ({long:.1f} ms a turn)")
            is_met &= calls <= 1.2 and many / few <= 12
        short, long = (first_request(tree, count) for count in (1000, 10_000))
        print(
            f"  a request of 10,000 new messages: {long / short:.1f} times the CPU of 1,000", end=""
        )
        print(f" ({long:.2f} s)")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
