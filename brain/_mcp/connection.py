"""One connection to an MCP server, over a child process or streamable HTTP.

The SDK's client is async, so it runs in a thread of its own, and any thread may call it. What a
tool returns is turned into text and attachments for a model.

No error shows a secret from the server's address, and no child process outlives the connection.
"""

from __future__ import annotations

import asyncio
import base64
import collections
import contextlib
import functools
import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any

import anyio
import httpx2
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, types
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

import brain
from brain._mcp import Address
from brain._runtime.events import emit
from brain._runtime.frame import Frame, current_frame
from brain._runtime.threads import POLL, TimedOut
from brain._values.attachment import Attachment
from brain._values.plain import error_text
from brain._values.task import Task
from brain.errors import ConfigError, ToolError
from brain.tools._call import UnknownOutcome, data_in

_MAY_HAVE_RUN = "The call may still have taken effect."


class Connection:
    """The link to one server. It is opened once and closed once, but its session may be replaced.

    Attributes:
        name: The name that it was given, or else the server's own once it has answered.
        listed: The server's tools.
    """

    _tasks: TaskGroup
    _session: _Session

    def __init__(self, address: Address, name: str | None, max_bytes: int) -> None:
        self.name = name
        self.listed: list[types.Tool] = []
        self._address = address
        self._transport = (Http if address.url else Stdio)(address, max_bytes)
        self._ready: Future[None] = Future()
        self._loop = self._transport.new_loop()
        self._close_asked, self._replacing_session = asyncio.Event(), asyncio.Lock()
        self._thread = threading.Thread(target=self._work, name="brain-mcp", daemon=True)

    def open(self, timeout: float) -> None:
        try:
            self._thread.start()
            self._wait(self._ready, queue.SimpleQueue(), timeout, current_frame())
        except BaseException as error:
            self._transport.kill()  # at once, since it has no work to finish
            self.close()
            if isinstance(error, ConfigError) or not isinstance(error, Exception):
                raise
            if isinstance(error, TimedOut):
                why = f"did not answer within {timeout:g} seconds. Give it more with start_timeout="
            else:
                why = f"did not start: {self._reason(error)}"
            raise self._error(f"{why}. {self._transport.diagnosis()}") from None

    def close(self) -> None:
        """Returns once the server's processes are gone. A further Ctrl-C ends them at once."""
        try:
            with contextlib.suppress(RuntimeError):  # the loop has ended already
                self._loop.call_soon_threadsafe(self._close_asked.set)
            while self._thread.is_alive():
                self._thread.join(POLL)
        finally:
            self._transport.kill()

    def call(self, tool: str, arguments: dict[str, Any], timeout: float | None) -> str:
        """Call a tool. If it may have run without answering, the error is an `UnknownOutcome`."""
        frame, inbox = current_frame(), queue.SimpleQueue[Any]()
        if frame is not None:
            frame.check(in_flight=True)

        async def report(progress: float, total: float | None, message: str | None) -> None:
            inbox.put({"progress": progress, "total": total, "message": message})

        listening = frame is not None and frame.scope.listeners
        self._ready.result()
        request = self._send(tool, arguments, report if listening else None)
        try:
            future = asyncio.run_coroutine_threadsafe(request, self._loop)
        except RuntimeError:
            request.close()
            raise self._error_with_output(f"has stopped, so {tool} was not called.") from None
        try:
            result: types.CallToolResult = self._wait(future, inbox, timeout, frame)
        except TimedOut:
            late = f"timed out after {timeout:g} seconds on {tool}. {_MAY_HAVE_RUN}"
            raise self._error(late, UnknownOutcome) from None
        except (ConnectionClosedError, _Ended) as error:
            lost = f"did not answer {tool}: {self._reason(error)}. {_MAY_HAVE_RUN}"
            raise self._error_with_output(lost, UnknownOutcome) from None
        except Exception as error:
            hint = self._transport.diagnosis() if self._address.url else ""
            kind = UnknownOutcome if self._transport.overflowed(error) else ToolError
            raise self._error(f"failed on {tool}: {self._reason(error)}. {hint}", kind) from None
        finally:
            with contextlib.suppress(RuntimeError):
                future.cancel()  # if it is unanswered, the SDK tells the server to stop
        text = result_text(result)
        if result.is_error:
            raise ToolError(self._address.without_secrets(text) or f"{tool} failed.")
        return text

    async def _send(self, tool: str, arguments: dict[str, Any], report: Any) -> Any:
        """A server that has forgotten the session refuses a call unread, so it can go again."""
        with contextlib.suppress(SessionNotFoundError):
            return await (await self._live_session()).call(tool, arguments, report)
        return await (await self._live_session()).call(tool, arguments, report)

    async def _live_session(self) -> _Session:
        async with self._replacing_session:
            if self._session.is_forgotten:
                try:
                    self._session = await self._tasks.start(self._keep_session)
                except Exception as error:
                    raise ToolError(
                        "it has ended the session, and a new one did not start "
                        f"({self._reason(_first_cause(error))}), so the tool was not called"
                    ) from None
            return self._session

    def _wait(
        self,
        future: Future[Any],
        inbox: queue.SimpleQueue[Any],
        timeout: float | None,
        frame: Frame | None,
    ) -> Any:
        """The future's result, unless time runs out, the run is stopped or the connection ends.

        Progress is emitted here, on the caller's thread, so that a slow listener delays no others.
        """
        end = float("inf") if timeout is None else time.monotonic() + timeout
        future.add_done_callback(lambda _: inbox.put(None))
        while True:
            ended = not self._thread.is_alive()
            with contextlib.suppress(queue.Empty):
                progress = inbox.get(timeout=max(0, min(POLL, end - time.monotonic())))
                if progress is None:
                    break
                if frame is not None:
                    emit(frame, "progress", progress)
            if future.done():
                continue
            if frame is not None:
                frame.check_while_waiting()
            if ended:
                raise _Ended
            if time.monotonic() >= end:
                raise TimedOut
        if future.cancelled():
            raise _Ended
        return future.result()

    def _reason(self, error: BaseException) -> str:
        if self._transport.overflowed(error):
            return f"its reply is larger than max_reply_bytes={self._transport.max_bytes}"
        if isinstance(error, ConnectionClosedError | _Ended):
            cause = f" ({error.__cause__})" if str(error.__cause__ or "") else ""
            return f"the connection was lost{cause}"
        return error_text(error).rstrip(".")

    def _error(self, what: str, kind: type[ToolError] = ToolError) -> ToolError:
        text = f"The MCP server {self.name or repr(self._address)!r} {what}".strip()
        return kind(self._address.without_secrets(text))

    def _error_with_output(self, what: str, kind: type[ToolError] = ToolError) -> ToolError:
        """The server's own output goes in a note, which a traceback shows and no model sees."""
        error = self._error(what, kind)
        if diagnosis := self._transport.diagnosis():
            error.add_note(diagnosis)
        return error

    def _work(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._run_until_closed())
        except Exception as error:  # once it is ready, the calls report the end
            if not self._ready.done():
                self._ready.set_exception(_first_cause(error))
        finally:
            self._transport.kill()

    async def _run_until_closed(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._begin)
            # Its output may stay open after it has died, if a child of its own has inherited it.
            while not self._close_asked.is_set() and not self._transport.has_exited():
                with anyio.move_on_after(0.5):
                    await self._close_asked.wait()
            self._tasks.cancel_scope.cancel()

    async def _begin(self) -> None:
        self._session = await self._tasks.start(self._keep_session)
        self.listed, about = self._session.tools, self._session.client.server_info
        self.name = self.name or (about and about.name) or "mcp"
        self._ready.set_result(None)

    async def _keep_session(self, task_status: TaskStatus[_Session]) -> None:
        about = types.Implementation(name="brain-patterns", version=brain.__version__)
        async with Client(self._transport.streams(), client_info=about) as client:
            session = _Session(client, await _all_tools(client))
            task_status.started(session)
            await session.finished.wait()


class _Session:
    """One session. If the server forgets it, it stays open for the calls that are under way."""

    def __init__(self, client: Client, tools: list[types.Tool]) -> None:
        self.client, self.tools = client, tools
        self.is_forgotten, self.finished = False, asyncio.Event()
        self._calls_under_way = 0

    async def call(self, tool: str, arguments: dict[str, Any], report: Any) -> Any:
        # After calling an unlisted tool the SDK lists the tools. A 404 for that request would look
        # like one for the call, which would then be made twice.
        if all(each.name != tool for each in self.tools):
            raise ToolError("it no longer has that tool. Connect again for its current tools")
        self._calls_under_way += 1
        try:
            return await self.client.call_tool(tool, arguments, progress_callback=report)
        except SessionNotFoundError:
            self.is_forgotten = True
            raise
        finally:
            self._calls_under_way -= 1
            if self.is_forgotten and not self._calls_under_way:
                self.finished.set()


class _Ended(Exception):
    """The connection's thread is gone."""


async def _all_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: dict[str, types.Tool] = {}
    cursor: str | None = None
    seen: set[str | None] = set()  # the last page gives None again, and a broken server any other
    while cursor not in seen:
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools.update((tool.name, tool) for tool in page.tools)
        cursor = page.next_cursor or None
    return list(tools.values())


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class Transport:
    """A way to reach a server: the SDK's streams, and the means to end it and explain a failure."""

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

    def diagnosis(self) -> str:
        """What is known of why the server failed, for a person to read."""
        return ""


class Http(Transport):
    """A server at a URL."""

    _status = 200

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=self.address.headers,
                timeout=httpx2.Timeout(30, read=None, pool=None),  # each call keeps its own time
                event_hooks={"response": [self._note_status, self._cap_size]},
            ) as client,
            streamable_http_client(
                self.address.url,
                http_client=client,
                max_sse_event_size=self.max_bytes,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":  # the SDK's errors leave the status out
            self._status = response.status_code

    async def _cap_size(self, response: httpx2.Response) -> None:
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

    def diagnosis(self) -> str:
        fix = " Check headers=." if self._status in (401, 403) else ""
        fix = " Check the URL, which often ends in /mcp." if self._status in (404, 405) else fix
        return f"It answered HTTP {self._status}.{fix}" if self._status >= 400 else ""


class Stdio(Transport):
    """A server that is a child process. The last lines of its stderr are kept for errors."""

    _process: asyncio.SubprocessTransport | None = None
    _reader: threading.Thread | None = None
    _killed = False
    _line_bytes = 0  # of the message that is arriving

    def __init__(self, address: Address, max_bytes: int) -> None:
        super().__init__(address, max_bytes)
        self._last_lines: collections.deque[str] = collections.deque(maxlen=10)

    def new_loop(self) -> asyncio.AbstractEventLoop:
        """A loop that notes the process as it starts it, since the SDK does not expose that."""
        if sys.platform == "win32":  # there the SDK's job object ends all descendants
            return super().new_loop()
        stdio = self

        class Loop(asyncio.SelectorEventLoop):
            async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
                stdio._process, protocol = await super().subprocess_exec(*args, **kwargs)
                receive = protocol.pipe_data_received
                protocol.pipe_data_received = functools.partial(stdio._limit_line, receive)
                return stdio._process, protocol

        return Loop()

    def _limit_line(self, receive: Callable[[int, bytes], None], pipe: int, data: bytes) -> None:
        """Pass on the server's output, or kill the server if a message is over the limit.

        No single call can be failed instead, since it is not known which one the message answers.
        """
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
        self._reader = threading.Thread(target=self._read_stderr, args=(reading,), daemon=True)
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

    def _read_stderr(self, descriptor: int) -> None:
        with open(descriptor, encoding="utf-8", errors="replace") as stderr:
            while line := stderr.readline(10_000):
                if line := self.address.without_secrets(line.rstrip()):
                    self._last_lines.append(line[:500])

    def has_exited(self) -> bool:
        return self._process is not None and self._process.get_returncode() is not None

    def kill(self) -> None:
        # The SDK ends the process group only if the server itself does not go.
        if sys.platform != "win32" and self._process is not None and not self._killed:
            self._killed = True  # only once, as another process may get its id later
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.get_pid(), signal.SIGKILL)

    def diagnosis(self) -> str:
        if self._reader is not None:
            self._reader.join(0.5)
        status = self._process and self._process.get_returncode()
        lines = "".join(f"\n  {line}" for line in self._last_lines.copy())
        exited = f"It exited with status {status}. " if status and status > 0 else ""
        return f"{exited}{lines and f'Its last output:{lines}'}".strip()


def result_text(result: types.CallToolResult) -> str:
    """The text, which has any images, PDFs and audio as `.attachments`. An error has none."""
    read = [_read_block(block, attach=not result.is_error) for block in result.content]
    parts = [text for text, _ in read]
    texts = [block.text for block in result.content if block.type == "text"]
    if (data := result.structured_content) is not None and not _repeats(texts, data):
        parts.append(json.dumps(data, ensure_ascii=False))
    text, files = "\n".join(filter(None, parts)), [file for _, file in read if file]
    return Task(text).carrying(attachments=tuple(files)) if files else text


def _repeats(texts: list[str], data: Any) -> bool:
    """Whether the texts already say what the structured content does, as with most servers.

    SDKs wrap a value that is no object as `{"result": ...}`.
    """
    values = [data_in(text, function=None) for text in texts]
    said = [*texts, *values, texts, values] if texts else []
    return any(data in (each, {"result": each}) for each in said)


def _read_block(block: types.ContentBlock, *, attach: bool) -> tuple[str, Attachment | None]:
    """A content block as text, and as an attachment if it is a file that models take."""
    if block.type == "text":
        return block.text, None
    if block.type == "resource_link":
        about = f": {block.description}" if block.description else ""
        return f"[link to {block.name} at {block.uri}{about}]", None
    if block.type != "resource":
        what, name, mime_type, data = str(block.type), None, block.mime_type or None, block.data
    elif hasattr(resource := block.resource, "text"):
        return f"[resource {resource.uri}]\n{resource.text}", None
    else:
        what, name = f"resource {resource.uri}", str(resource.uri).rpartition("/")[2][:200] or None
        mime_type, data = resource.mime_type, resource.blob
    file = _attachment(data, name) if attach else None
    size, fate = len(data.rstrip("=")) * 3 // 4, "attached" if file else "not shown"
    return f"[{what}: {mime_type or 'binary'}, {size} bytes, {fate}]", file


def _attachment(data: str, name: str | None) -> Attachment | None:
    try:
        return Attachment(base64.b64decode(data), name=name)
    except (ValueError, ConfigError):  # it is damaged, too large or of another type
        return None
