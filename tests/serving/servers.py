"""Real servers on loopback: an app in a thread, or `brain serve` in a process."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import openai
import pytest
import uvicorn

from brain.serving import app


def until(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.01)
    return found


class Site:
    http_client = openai.DefaultHttpxClient(trust_env=False)

    def __init__(self, url, reviewer_token=None):
        self.url, self.reviewer_token = url, reviewer_token

    @property
    def link(self):
        return f"{self.url}/#token={self.reviewer_token}"

    def client(self, key="none", **options):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, http_client=self.http_client, **options
        )

    def chat(self, said, *, client=None, **options):
        is_history = isinstance(said, list) and "role" in said[0]
        messages = said if is_history else [{"role": "user", "content": said}]
        create = (client or self.client()).chat.completions.create
        return create(model="any", messages=messages, **options)

    def send(self, path, body=None, token=None, **headers):
        """The status, and the JSON or text."""
        url = urlsplit(self.url)
        headers = {"content-type": "application/json"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        headers |= {"authorization": f"Bearer {token}"} if token else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=30)) as connection:
            connection.request("GET" if body is None else "POST", url.path + path, data, headers)
            response = connection.getresponse()
            text, is_json = response.read().decode(), "json" in response.headers["content-type"]
        return response.status, json.loads(text) if is_json else text

    def review(self, path, body=None, **headers):
        return self.send(path, body, self.reviewer_token, **headers)

    def decide(self, run_id, decision, **headers):
        [question] = self.review(f"/runs/{run_id}")[1]["pending"]
        body = {"answers": {question["id"]: decision}, "by": "ada"}
        return self.review(f"/runs/{run_id}/answers", body, **headers)


@pytest.fixture
def serve():
    servers, threads = [], []

    def start(pattern=None, *, asgi=None, **options):
        options = {"reviewer_token": "boss", **options}
        listener = socket.create_server(("127.0.0.1", 0))
        config = uvicorn.Config(asgi or app(pattern, **options), log_config=None, ws="none")
        servers.append(server := uvicorn.Server(config))
        threads.append(threading.Thread(target=server.run, args=([listener],), daemon=True))
        threads[-1].start()
        return Site(f"http://127.0.0.1:{listener.getsockname()[1]}", options["reviewer_token"])

    yield start
    for server in servers:
        server.should_exit = True
    for thread in threads:  # so that no worker outlives its test
        thread.join(5)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def command(folder, port, *arguments, stderr=None, **environment):
    """It ends by SIGKILL, with its workers."""
    line = [sys.executable, "-c", "from brain.cli import main; main()", "serve", *arguments]
    process = subprocess.Popen(
        [*line, "--port", str(port)],
        cwd=folder,
        env=os.environ | environment,
        stderr=stderr,
        start_new_session=True,
    )

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return site.send("/v1/models")

    try:
        site = Site(f"http://127.0.0.1:{port}")
        site.process = process
        until(is_up, 90)
        yield site
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
