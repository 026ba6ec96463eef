"""No framework: the least that each piece of work can cost."""

import contextlib
import functools
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import requests

from ..server import KEY, MODEL, add

PROPERTIES = {"a": {"type": "integer"}, "b": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["a", "b"]}
ADD = {"name": "add", "description": "Add two numbers.", "parameters": PARAMETERS}


def chain(steps):
    return lambda task: functools.reduce(lambda text, step: step(text), steps, task)


def _session():
    session = requests.Session()
    session.trust_env = False
    session.headers["Authorization"] = f"Bearer {KEY}"
    return session


def tool_loop(url, turns):
    session, tools = _session(), [{"type": "function", "function": ADD}]

    def run(task):
        messages = [{"role": "user", "content": task}]
        for _ in range(turns):
            body = {"model": MODEL, "messages": messages, "tools": tools}
            reply = session.post(f"{url}/chat/completions", json=body, timeout=60).json()
            messages.append(message := reply["choices"][0]["message"])
            for call in message.get("tool_calls", ()):
                result = add(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return message["content"]

    return run


def branches(functions):
    def run(task):
        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(lambda function: function(task), functions))

    return run


@contextlib.contextmanager
def durable(steps, path):
    def run(text):
        for step in steps:
            db.execute("INSERT INTO steps VALUES (?)", (text := step(text),))
        return text

    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE steps(t)")
        yield run, lambda: db.execute("SELECT t FROM steps ORDER BY rowid DESC").fetchone()[0]


def stream(url):
    session = _session()

    def tokens(task):
        body = {"model": MODEL, "messages": [{"role": "user", "content": task}], "stream": True}
        with session.post(f"{url}/chat/completions", json=body, stream=True, timeout=60) as reply:
            for line in reply.iter_lines():
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        yield choice["delta"].get("content") or ""

    return lambda task: "".join(tokens(task))


def typed(url, cls):
    session, schema = _session(), {"name": cls.__name__, "schema": cls.model_json_schema()}
    shape = {"type": "json_schema", "json_schema": schema}

    def run(task):
        messages = [{"role": "user", "content": task}]
        body = {"model": MODEL, "messages": messages, "response_format": shape}
        reply = session.post(f"{url}/chat/completions", json=body, timeout=60).json()
        return cls.model_validate_json(reply["choices"][0]["message"]["content"])

    return run
