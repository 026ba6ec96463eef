"""An HTTP server that forgets its sessions, as one does when it restarts."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from brain.errors import ToolError
from brain.tools import MCP, toolbox
from tests.tools.mcp_parts import eventually


class Forgetful(ThreadingHTTPServer):
    """Speaks a version of the protocol that has sessions."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.sessions, self.begun, self.closed, self.ran = set(), [], [], []
        self.tools, self.is_down, self.refuses_calls = ["echo"], False, False
        self.may_answer = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, session = self.server, self.headers["mcp-session-id"]
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        method = asked["method"]
        if session is None and (method != "initialize" or server.is_down):
            return self.send(503 if server.is_down else 400)
        if session is None:
            server.begun.append(session := f"s{len(server.begun)}")
            server.sessions.add(session)
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "old", "version": "1"}}
            return self.answer(asked, {"protocolVersion": "2025-06-18", **about}, session)
        if session not in server.sessions or (method == "tools/call" and server.refuses_calls):
            return self.send(404)
        if method == "tools/list":
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in server.tools]
            return self.answer(asked, {"tools": tools}, session)
        if method != "tools/call":
            return self.send(202)
        server.ran.append(text := asked["params"]["arguments"]["text"])
        if text == "slow":
            server.may_answer.wait(30)
        if text == "crash":
            return server.sessions.clear()
        return self.answer(asked, {"content": [{"type": "text", "text": text}]}, session)

    def do_GET(self):
        self.send(405)

    def do_DELETE(self):
        self.server.closed.append(session := self.headers["mcp-session-id"])
        self.send(200 if session in self.server.sessions else 404)

    def answer(self, asked, result, session):
        body = json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}).encode()
        self.send(200, body, {"content-type": "application/json", "mcp-session-id": session})

    def send(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"content-length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Forgetful() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def echo(server):
    with MCP(server.url) as client:
        yield lambda text: toolbox(client.tools)["echo"].invoke({"text": text})


def test_a_forgotten_session_is_replaced_each_time(server, echo):
    for text in "abc":
        assert echo(text) == text
        server.sessions.clear()
    assert (server.ran, len(server.begun)) == (list("abc"), 3)
    eventually(lambda: sorted(server.closed) == ["s0", "s1"])


def test_calls_side_by_side_share_one_new_session(server, echo):
    server.sessions.clear()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, "abcdefgh")) == list("abcdefgh")
    assert (sorted(server.ran), len(server.begun)) == (list("abcdefgh"), 2)


def test_a_call_under_way_in_the_old_session_still_gets_its_answer(server, echo):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(echo, "slow")
        eventually(lambda: server.ran)
        server.sessions.clear()
        assert echo("a") == "a"
        server.may_answer.set()
        assert slow.result() == "slow"
    assert server.ran == ["slow", "a"]


def test_a_call_that_may_have_run_is_not_sent_again(server, echo):
    with pytest.raises(ToolError, match="may still have taken effect"):
        echo("crash")
    assert (echo("a"), server.ran) == ("a", ["crash", "a"])


def test_a_new_session_that_is_refused_is_tried_again_by_the_next_call(server, echo):
    server.sessions.clear()
    server.is_down = True
    with pytest.raises(ToolError, match=r"new one did not start.*not called.*HTTP 503"):
        echo("a")
    server.is_down = False
    assert (echo("b"), server.ran) == ("b", ["b"])


def test_a_call_begins_only_one_new_session(server, echo):
    server.refuses_calls = True
    with pytest.raises(ToolError, match="HTTP 404"):
        echo("a")
    assert len(server.begun) == 2


def test_a_tool_that_the_new_session_lacks_is_not_called(server, echo):
    server.sessions.clear()
    server.tools = ["other"]
    with pytest.raises(ToolError, match="no longer has that tool"):
        echo("a")
    assert server.ran == []
