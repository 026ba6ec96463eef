"""An error's text holds no password, query value or header value, wherever it goes."""

import threading
import urllib.error
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests

from brain import patterns as p
from brain.errors import ModelError
from brain.models import OpenAIChat
from brain.testing import ScriptedModel, ToolCall
from tests.serving.servers import free_port

KEY = "hunter2-hunter2"


class Refuser(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(400)
        self.end_headers()
        self.wfile.write(f"No account has {self.headers['x-key']}".encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def get(url, **options):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, **options).raise_for_status()


def throw(error):
    raise error


class Worded(Exception):
    def __init__(self, url):
        super().__init__()
        self.url, self.api_key = url, KEY

    def __str__(self):
        return f"Cannot get {self.url}"


FAULTS = {
    "a query": lambda url: get(f"{url}/?api_key={KEY}"),
    "any name in a query": lambda url: get(f"{url}/?q=rain&appid={KEY}"),
    "a password": lambda url: get(url.replace("//", f"//me:{KEY}@")),
    "no connection": lambda url: get(f"http://127.0.0.1:{free_port()}/?appid={KEY}"),
    "a bad header": lambda url: get(url, headers={"x-key": f"{KEY}\n"}),
    "headers as a dict": lambda url: throw(ValueError("Refused", {"X-Key": KEY})),
    "a header as a line": lambda url: throw(OSError(f"curl -H 'Authorization: Basic {KEY}'")),
    "any scheme": lambda url: throw(OSError(f"Sent Authorization: ApiKey {KEY}")),
    "a cookie": lambda url: throw(OSError(f"Sent Cookie: a=1; session={KEY}")),
    "headers as pairs": lambda url: throw(ValueError([(b"x-api-key", KEY.encode())])),
    "headers as JSON": lambda url: throw(ValueError(f'{{"x-api-key":"{KEY}"}}')),
    "a password that starts as a port": lambda url: throw(OSError(f"postgresql://u:12/{KEY}@h")),
    "an attribute": lambda url: throw(
        urllib.error.HTTPError(f"{url}?k={KEY}", 403, "No", {}, None)
    ),
    "its own wording": lambda url: throw(Worded(f"{url}?k={KEY}")),
}


def as_tool(fail, model):
    return p.ReActAgent([p.tool(fail, name="fetch")], model=model)


def caught(fail):
    def step(task):
        try:
            fail(task)
        except Exception as error:
            return p.PatternResult(ok=False, error=f"It failed: {error}")

    return step


PLACES = {
    "tool": as_tool,
    "step": lambda fail, model: p.PatternChain([fail]),
    "its own result": lambda fail, model: p.PatternChain([caught(fail)]),
    "check": lambda fail, model: p.Guard(str.strip, before=fail),
    "route_fn": lambda fail, model: p.PatternRouter({"a": str.strip}, fail),
    "node": lambda fail, model: p.Retry(p.Parallel([fail, fail]), attempts=2, backoff=0),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_key_in_an_error_reaches_nothing(fault, place, url, tmp_path, caplog):
    def fail(task: str):
        FAULTS[fault](url)

    model, events = ScriptedModel([ToolCall("fetch", {"task": "x"}), "Sorry."]), []
    runner = p.Runner(PLACES[place](fail, model), store=tmp_path / "db", on_event=events.append)
    result = runner.run("Weather?")
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    shown = result.to_dict(), result.explain(), result._repr_html_(), events, model.calls
    assert "hunter2" not in f"{shown} {stored} {caplog.text}"
    assert "***" in f"{shown} {stored}" or fault == "an attribute"


def test_code_that_catches_a_tools_error_reads_the_same_after_a_resume(url, tmp_path):
    @p.tool
    def fetch():
        FAULTS["a query"](url)

    def step(task):
        try:
            fetch()
        except requests.HTTPError as error:
            return p.HITL(str.strip).run(str(error))

    runner = p.Runner(step, store=tmp_path / "db")
    answer = runner.resume(runner.run("x").run_id, "approve").answer
    assert answer == f"403 Client Error: Forbidden for url: {url}/?api_key=***"


def test_a_header_that_a_provider_repeats_is_masked(url):
    model = OpenAIChat("m", base_url=url, headers={"x-key": KEY})
    result = p.Agent(model=model).run("Hi")
    assert isinstance(result.exception, ModelError)
    assert str(result.exception).endswith("No account has ***")


def test_code_that_catches_an_error_can_read_its_other_details():
    @p.tool
    def fetch():
        raise ValueError({"status": 403, "sent": [{"X-Key": KEY}], "url": f"http://h/?k={KEY}"})

    def step(task):
        try:
            fetch()
        except ValueError as error:
            return p.PatternResult("Caught.", metadata=error.args[0])

    details = p.Runner(step).run("x").metadata
    assert (details["status"], details["sent"]) == (403, [{"X-Key": "***"}])
    assert details["url"] == "http://h/?k=***"


@pytest.mark.parametrize(
    "text",
    [
        "Unexpected token: }",
        "Missing key: name",
        "Is a=b? Then c & d=e",
        "At 10:30@home",
        "Bad x-axis: must be a number",
        "Invalid password: too short",
        "missing primary-key: id",
        "No page at https://shop:8080/people/@ada",
    ],
)
def test_other_errors_stay_as_they_are(text):
    assert p.PatternChain([lambda task: throw(ValueError(text))]).run("x").error.endswith(text)


def test_a_persons_reason_reaches_the_model_as_written():
    model = ScriptedModel([ToolCall("strip", {"task": "x"}), "Sorry."])
    tool = p.tool(lambda task: task, name="strip", approval=True)
    runner, why = p.Runner(p.ReActAgent([tool], model=model)), "See https://shop/?order=7"
    runner.resume(runner.run("x"), {"decision": "reject", "text": why})
    assert model.calls[-1][-1].text.endswith(why)
