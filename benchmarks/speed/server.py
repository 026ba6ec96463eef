"""A Chat Completions server on loopback, in its own process.

Its model counts with a tool, streams words, or gives an invoice as JSON. It counts on from the tool
results that it is sent, so only a client that sends them all is answered. It also passes the checks
of `brain doctor`.
"""

import contextlib
import functools
import json
import multiprocessing
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL, KEY = "gpt-4o-mini", "none"
_HEAD = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": MODEL}
_USAGE = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}


def add(a: int, b: int) -> str:
    """Add two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return f"The sum is {a + b}."


@functools.wraps(add)
async def async_add(a: int, b: int) -> str:
    """For the async libraries, which would hand a plain function to a thread."""
    return add(a, b)


def question(turns):
    """The task that takes this many model calls, and its answer."""
    return f"Count to {turns - 1}.", f"Counted to {turns - 1}."


def speech(words, gap_ms):
    """The task that is answered in this many tokens, so long apart, and its answer."""
    return f"Say {words} words, {gap_ms} ms apart.", "".join(_words(words))


def _words(count):
    return ["Words", *(f" w{number}" for number in range(1, count))]


def invoice(lines):
    """The task that is answered by an invoice of this many lines, and that as plain data."""
    items = [{"name": f"Item {n}", "quantity": n, "price": n + 0.5} for n in range(lines)]
    return f"Bill {lines} lines.", {"customer": "A shop", "paid": False, "lines": items}


# The answers to `brain doctor`, each by a part of the request. The first that matches is given.
_WEATHER = {"name": "weather", "arguments": '{"city": "Oslo"}'}
_CHECKUP = {
    "its continent": {"content": '{"city": "Paris", "continent": "Europe"}'},
    "capital of France": {"content": "Paris"},
    "17 degrees": {"content": "It is 17 degrees."},
    "weather in Oslo": {
        "content": None,
        "tool_calls": [{"index": 0, "id": "call_0", "type": "function", "function": _WEATHER}],
    },
    "data:image/png": {"content": "Red"},
    "called Biscuit": {"content": "OK, Biscuit."},
}


def _message(body):
    if asked := re.search(r"Bill (\d+) lines", body):
        return {"content": json.dumps(invoice(int(asked[1]))[1])}
    if not (asked := re.search(r"Count to (\d+)", body)):
        return next(message for part, message in _CHECKUP.items() if part in body)
    goal = int(asked[1])
    sums = [int(found) for found in re.findall(r"The sum is (\d+)", body)]
    if sums != list(range(1, len(sums) + 1)):
        return {"content": f"Tool results are missing: {sums}."}
    if len(sums) < goal:
        name, arguments = "add", {"a": len(sums), "b": 1}
    elif '"final_answer"' in body:  # smolagents answers through a tool
        name, arguments = "final_answer", {"answer": f"Counted to {goal}."}
    else:
        return {"content": f"Counted to {goal}."}
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"call_{len(sums)}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # headers and body leave together

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if asked := re.search(r"Say (\d+) words, ([\d.]+) ms", body):
            self._speak(_words(int(asked[1])), float(asked[2]) / 1000)
        elif "Count from one to ten" in body:  # `brain doctor`, of a model such as "20-words"
            self._speak(_words(int(re.search(r"(\d+)-words", body)[1])), 0)
        else:
            self._answer(body)

    def _answer(self, body):
        streamed = re.search(r'"stream": ?true', body)
        message = {"role": "assistant", **_message(body)}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        choice = {"index": 0, "delta" if streamed else "message": message, "finish_reason": reason}
        reply = json.dumps({**_HEAD, "choices": [choice], "usage": _USAGE})
        data = (f"data: {reply}\n\ndata: [DONE]\n\n" if streamed else reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _speak(self, words, gap):
        """Stream as OpenAI does: each event is sent by itself, in an HTTP chunk of its own."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        head = _HEAD | {"object": "chat.completion.chunk"}
        deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in words), {}]
        choices = [
            {
                "index": 0,
                "delta": delta,
                "logprobs": None,
                "finish_reason": None if delta else "stop",
            }
            for delta in deltas
        ]
        events = [head | {"choices": [choice], "usage": None} for choice in choices]
        events.append(head | {"choices": [], "usage": _USAGE})
        for text in [*map(json.dumps, events), "[DONE]"]:
            data = f"data: {text}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.flush()
            if gap:
                time.sleep(gap)
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        """A client may hang up. Any other fault shows as its wrong answer."""


def _serve(pipe):
    server = _Server(("127.0.0.1", 0), _Handler)
    pipe.send(server.server_port)
    server.serve_forever()


@contextlib.contextmanager
def serving():
    """Gives the base URL."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        yield f"http://127.0.0.1:{ours.recv()}/v1"
    finally:
        process.terminate()
        process.join()
