"""A loopback server that stands in for a provider, in any of the three wire formats.

`StubServer()` answers every request plausibly. `StubServer(script)` gives the scripted answers:
a list, whose last one repeats, or a function of the request. An answer is a `Say`, which is put
in whichever format was asked for, a text, which is short for one, or a `Raw`.
"""

import contextlib
import hashlib
import json
import re
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from brain.models._providers import PROVIDERS

SSE = "text/event-stream"


@dataclass
class Say:
    """A model's turn. `calls` holds (name, arguments) pairs. It counts 10 tokens in and 5 out."""

    text: str = ""
    calls: list = field(default_factory=list)
    cut_off: bool = False


@dataclass
class Raw:
    """Exactly this response. `body` is bytes, text, JSON data, or an iterator of bytes.

    `status=None` drops the connection, or writes the iterator with no HTTP around it. `then` is
    what follows an iterator's last piece: "end", "drop" or "hang".
    """

    body: object = b""
    status: int | None = 200
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)
    then: str = "end"


@dataclass
class Seen:
    """A request that arrived."""

    path: str
    headers: dict
    body: dict
    port: int
    time: float

    @property
    def api(self):
        """ "completions", "responses", "messages" or "embeddings"."""
        return self.path.partition("?")[0].rpartition("/")[2]


def sse(*events):
    """The bytes of a stream with these events: JSON data, or text as it is."""
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
        lines.append(f"data: {data}\n\n")
    return "".join(lines).encode()


class StubServer:
    """Use it in a `with`. `url` is its base URL, and `requests` holds what it was sent."""

    def __init__(self, script=None, *, tls=None):
        self.requests = []
        self.hung_up = threading.Event()  # a client has left a response unfinished
        self._script = plausible if script is None else script
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.stub = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.origin = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def environment(self):
        """The variables that send every provider's name here."""
        keys = {row.key_variable: "stub-key" for row in PROVIDERS.values()}
        return keys | {row.url_variable: self.url for row in PROVIDERS.values()}

    def answer(self, seen):
        with self._lock:
            number = len(self.requests)
            self.requests.append(seen)
        script = self._script
        answer = script(seen) if callable(script) else script[min(number, len(script) - 1)]
        answer = Say(answer) if isinstance(answer, str) else answer
        return rendered(answer, seen) if isinstance(answer, Say) else answer


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def server_bind(self):
        self.socket.bind(self.server_address)  # without the usual look-up of the host's name
        self.server_port = self.socket.getsockname()[1]
        self.connections = set()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        except OSError:
            self.server.stub.hung_up.set()
        finally:
            self.server.connections.discard(self.connection)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = Seen(self.path, headers, body, self.client_address[1], time.monotonic())
        raw = self.server.stub.answer(seen)
        if raw.status is None:
            for piece in raw.body:
                self.wfile.write(piece)
        else:
            self._respond(raw)
        if raw.then == "hang":
            self.rfile.read(1)
            self.server.stub.hung_up.set()
        self.close_connection |= raw.status is None or raw.then != "end"

    def _respond(self, raw):
        body = json.dumps(raw.body) if isinstance(raw.body, dict | list) else raw.body
        body = body.encode() if isinstance(body, str) else body
        whole = isinstance(body, bytes) and raw.then == "end"
        framing = {"Content-Length": len(body)} if whole else {"Transfer-Encoding": "chunked"}
        self.send_response(raw.status)
        for name, value in {"Content-Type": raw.content_type, **framing, **raw.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if whole:
            self.wfile.write(body)
            return
        for piece in filter(None, [body] if isinstance(body, bytes) else body):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        if raw.then == "end":
            self.wfile.write(b"0\r\n\r\n")


def plausible(seen):
    """Call the first tool once, if there is one; then answer, in the schema that was asked for."""
    body = seen.body
    if seen.api == "embeddings":
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        return Raw({"data": [{"index": i, "embedding": _vector(t)} for i, t in enumerate(texts)]})
    turns = json.dumps(body.get("messages") or body.get("input"))
    has_result = re.search(r'"(tool_call_id|function_call_output|tool_result)"', turns)
    may_call = body.get("tool_choice") not in ("none", {"type": "none"})
    if body.get("tools") and may_call and not has_result:
        tool = body["tools"][0].get("function", body["tools"][0])
        schema = tool.get("parameters") or tool.get("input_schema") or {"type": "object"}
        return Say(calls=[(tool["name"], example(schema))])
    schema = _output_schema(body)
    return Say(json.dumps(example(schema)) if schema else "This is a stub's answer.")


def _output_schema(body):
    for outer, inner in [
        ("response_format", "json_schema"),
        ("text", "format"),
        ("output_config", "format"),
    ]:
        if schema := body.get(outer, {}).get(inner, {}).get("schema"):
            return schema
    system = body.get("system") or (body.get("messages") or [{}])[0].get("content")
    _, found, rest = str(system).rpartition("fitting this schema: ")
    return json.loads(rest) if found else None


def example(schema):
    """A small value that fits a JSON schema."""
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return example(next((o for o in options if "$ref" not in o), options[0]))
    kind = schema.get("type", "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        return {name: example(schema["properties"][name]) for name in schema.get("required", ())}
    if kind == "array":
        items = schema.get("items") or {}
        if "prefixItems" in schema or "$ref" in items:
            return [example(item) for item in schema.get("prefixItems", ())]
        return [example(items)] * max(1, schema.get("minItems", 1))
    if kind in ("integer", "number"):
        return schema.get("maximum", max(1, schema.get("minimum", 1)))
    return {"string": "example", "boolean": True, "null": None}[kind]


def _vector(text):
    """Texts that share words lie close together."""
    vector = [0.01] * 32
    for word in re.findall(r"\w+", text.lower()):
        vector[hashlib.sha256(word.encode()).digest()[0] % 32] += 1
    return vector


def rendered(say, seen):
    """A turn in the format of the request, streamed if that was asked for."""
    render = {"completions": _chat, "responses": _responses, "messages": _messages}[seen.api]
    turn = len(seen.body.get("messages") or seen.body.get("input"))
    calls = [
        (f"call{turn:03}{i:02}", name, given if isinstance(given, str) else json.dumps(given))
        for i, (name, given) in enumerate(say.calls)
    ]
    body, events = render(say, calls, re.findall(r"\s*\S+|\s+", say.text))
    return Raw(sse(*events), content_type=SSE) if seen.body.get("stream") else Raw(body)


def _chat(say, calls, words):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    finish = "length" if say.cut_off else "tool_calls" if calls else "stop"
    listed = [
        {"index": i, "id": id, "type": "function", "function": {"name": name, "arguments": text}}
        for i, (id, name, text) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": say.text or None, "tool_calls": listed or None}
    deltas = [{"content": word} for word in words] + [{"tool_calls": [call]} for call in listed]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}]
    events += [{"choices": [], "usage": usage}, "[DONE]"]
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return {"choices": [choice], "usage": usage}, events


def _responses(say, calls, words):
    part = {"type": "output_text", "text": say.text, "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    items = [{**message, "content": [part]}] if say.text else []
    items += [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": text}
        for id, name, text in calls
    ]
    body = {
        "status": "incomplete" if say.cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if say.cut_off else None,
        "output": items,
        "usage": {"input_tokens": 10, "output_tokens": 5},
    }
    events = [{"type": "response.output_text.delta", "delta": word} for word in words]
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    return body, [*events, {"type": f"response.{body['status']}", "response": body}]


def _messages(say, calls, words):
    stop = {"stop_reason": "max_tokens" if say.cut_off else "tool_use" if calls else "end_turn"}
    blocks = []
    if say.text:
        deltas = [{"type": "text_delta", "text": word} for word in words]
        blocks.append(({"type": "text", "text": ""}, deltas, {"text": say.text}))
    for id, name, text in calls:
        whole = {}
        with contextlib.suppress(ValueError):
            whole = {"input": json.loads(text)}
        start = {"type": "tool_use", "id": id, "name": name, "input": {}}
        blocks.append((start, [{"type": "input_json_delta", "partial_json": text}], whole))
    usage = {"input_tokens": 10, "output_tokens": 5}
    events = [{"type": "message_start", "message": {"usage": {**usage, "output_tokens": 1}}}]
    for index, (start, deltas, _) in enumerate(blocks):
        events += [{"type": "content_block_start", "index": index, "content_block": start}]
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events += [{"type": "content_block_stop", "index": index}]
    events += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}]
    content = [start | whole for start, _, whole in blocks]
    body = {"type": "message", "role": "assistant", "content": content, "usage": usage, **stop}
    return body, [*events, {"type": "message_stop"}]
