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
    settings = uvicorn.Config(app(runner, reviewer_token="reviewer"), log_level="warning")
    server = uvicorn.Server(settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=300)

        def send(path, body=None):
            method, data = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, data, HEADERS)
            response = connection.getresponse()
            text = response.read().decode()
            if response.status >= 300:
                raise AssertionError(f"{path} gave {response.status}: {text:.300}")
            return text

        try:
            yield send
        finally:
            connection.close()
            server.should_exit = True
            thread.join()
