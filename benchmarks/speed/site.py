"""A pattern served on loopback from a thread of this process, so that its CPU time is counted."""

import contextlib
import http.client
import json
import socket
import threading

import uvicorn

from brain.serving import app

HEADERS = {"content-type": "application/json", "authorization": "Bearer reviewer"}


@contextlib.contextmanager
def served(runner):
    """Gives `send(path, body=None)`, which gives the text of the reply."""
    site = app(runner, reviewer_token="reviewer")
    # The one connection is idle while a case prepares its next round, which may take seconds.
    settings = uvicorn.Config(site, log_level="warning", timeout_keep_alive=300)
    server = uvicorn.Server(settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with connected(listener.getsockname()) as send:
                yield send
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def connected(address):
    """Gives that `send` for the server at this address."""
    connection = http.client.HTTPConnection(*address, timeout=300)

    def send(path, body=None):
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, HEADERS)
        response = connection.getresponse()
        text = response.read().decode()
        if response.status >= 300:
            raise AssertionError(f"{path} gave {response.status}: {text:.300}")
        return text

    with contextlib.closing(connection):
        yield send
