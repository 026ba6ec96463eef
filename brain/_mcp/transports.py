"""The two ways to an MCP server: a child process, and streamable HTTP."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from brain._mcp.address import Address
from brain.errors import ConfigError


class Transport:
    """What a connection needs beyond the SDK's streams."""

    def __init__(self, address: Address, max_bytes: int) -> None:
        self.address, self.max_bytes = address, max_bytes

    def new_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def streams(self) -> contextlib.AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    def has_exited(self) -> bool:
        return False

    def kill(self) -> None:
        """End whatever is left of the server, at once."""

    def overflowed(self, error: BaseException) -> bool:
        """Whether a reply's size is what lies behind this error."""
        raise NotImplementedError

    def clue(self) -> str:
        """What is known of why the server failed, for a person to read."""
        return ""


class Http(Transport):
    _status = 200

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=self.address.headers,
                timeout=httpx2.Timeout(30, read=None, pool=None),  # each call keeps its own time
                event_hooks={"response": [self._note, self._cap]},
            ) as client,
            streamable_http_client(
                self.address.url,
                http_client=client,
                max_sse_event_size=self.max_bytes,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    async def _note(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":  # the SDK's errors leave the status out
            self._status = response.status_code

    async def _cap(self, response: httpx2.Response) -> None:
        """The SDK caps the events of a stream, but reads any other body whole."""
        uncapped = response.aiter_bytes

        async def capped() -> AsyncIterator[bytes]:
            size = 0
            async with contextlib.aclosing(uncapped()) as chunks:
                async for chunk in chunks:
                    if (size := size + len(chunk)) > self.max_bytes:
                        raise httpx2.StreamError(f"It exceeded the {self.max_bytes} byte limit.")
                    yield chunk

        if "event-stream" not in response.headers.get("content-type", "").lower():
            response.aiter_bytes = capped  # type: ignore[method-assign, assignment]

    def overflowed(self, error: BaseException) -> bool:
        return f"exceeded the {self.max_bytes} byte limit" in str(error)

    def clue(self) -> str:
        fix = " Check headers=." if self._status in (401, 403) else ""
        fix = " Check the URL, which often ends in /mcp." if self._status in (404, 405) else fix
        return f"It answered HTTP {self._status}.{fix}" if self._status >= 400 else ""


class Stdio(Transport):
    _process: asyncio.SubprocessTransport | None = None
    _reader: threading.Thread | None = None
    _killed = False
    _line_bytes = 0  # of the message that is arriving

    def __init__(self, address: Address, max_bytes: int) -> None:
        super().__init__(address, max_bytes)
        self._last_lines: collections.deque[str] = collections.deque(maxlen=10)

    def new_loop(self) -> asyncio.AbstractEventLoop:
        """The SDK keeps the process to itself, so it is noted as the loop starts it."""
        if sys.platform == "win32":  # there the SDK's job object ends all descendants
            return super().new_loop()
        stdio = self

        class Loop(asyncio.SelectorEventLoop):
            async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
                stdio._process, protocol = await super().subprocess_exec(*args, **kwargs)
                receive = protocol.pipe_data_received
                protocol.pipe_data_received = functools.partial(stdio._count, receive)
                return stdio._process, protocol

        return Loop()

    def _count(self, receive: Callable[[int, bytes], None], pipe: int, data: bytes) -> None:
        """A line that is too long ends the server, since it is not known which call it answers."""
        for number, piece in enumerate(data.split(b"\n")):
            if self._line_bytes <= self.max_bytes:
                self._line_bytes = len(piece) + (0 if number else self._line_bytes)
        if self._line_bytes > self.max_bytes:
            self.kill()
        else:
            receive(pipe, data)

    def overflowed(self, error: BaseException) -> bool:
        return self._line_bytes > self.max_bytes

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        (program, *args), cwd = self.address.command, self.address.cwd
        if cwd is not None and not os.path.isdir(cwd):
            raise ConfigError(f"The MCP server's cwd={cwd!r} is not a folder.")
        server = StdioServerParameters(command=program, args=args, env=self.address.env, cwd=cwd)
        # A pipe of our own, since a notebook's stderr is not a file that a process can be given.
        reading, writing = os.pipe()
        self._reader = threading.Thread(target=self._read, args=(reading,), daemon=True)
        self._reader.start()
        async with contextlib.AsyncExitStack() as stack:
            try:
                with open(writing, "w") as stderr:
                    streams = await stack.enter_async_context(stdio_client(server, stderr))
            except OSError as error:
                raise ConfigError(
                    f"The MCP server {program!r} cannot be started: {error.strerror or error}. "
                    "Check that the command's first item is a program on the PATH."
                ) from None
            yield streams

    def _read(self, descriptor: int) -> None:
        with open(descriptor, encoding="utf-8", errors="replace") as stderr:
            while line := stderr.readline(10_000):
                if line := self.address.without_secrets(line.rstrip()):
                    self._last_lines.append(line[:500])

    def has_exited(self) -> bool:
        return self._process is not None and self._process.get_returncode() is not None

    def kill(self) -> None:
        # The SDK ends the process group only if the server itself does not go.
        if sys.platform != "win32" and self._process is not None and not self._killed:
            self._killed = True  # later, its id may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.get_pid(), signal.SIGKILL)

    def clue(self) -> str:
        if self._reader is not None:
            self._reader.join(0.5)
        status = self._process and self._process.get_returncode()
        lines = "".join(f"\n  {line}" for line in self._last_lines.copy())
        exited = f"It exited with status {status}. " if status and status > 0 else ""
        return f"{exited}{lines and f'Its last output:{lines}'}".strip()
