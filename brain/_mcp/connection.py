"""One connection to an MCP server: the SDK's async client, in a thread, for any thread to call."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from concurrent.futures import Future
from typing import Any

import anyio
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError

import brain
from brain._mcp.address import Address
from brain._mcp.content import result_text
from brain._mcp.transports import Http, Stdio
from brain._runtime.events import emit
from brain._runtime.frame import Frame, current_frame
from brain._runtime.threads import POLL, TimedOut
from brain._values.plain import error_text
from brain.errors import ConfigError, ToolError
from brain.tools._call import UnknownOutcome

_UNSURE = "The call may still have taken effect."


class Connection:
    """Opened once and closed once.

    Attributes:
        name: The name that it was given, or else the server's own once it has answered.
        listed: The server's tools.
    """

    def __init__(self, address: Address, name: str | None, max_bytes: int) -> None:
        self.name = name
        self.listed: list[types.Tool] = []
        self._address = address
        self._transport = (Http if address.url else Stdio)(address, max_bytes)
        self._ready: Future[Client] = Future()
        self._loop = self._transport.new_loop()
        self._close_asked = asyncio.Event()
        self._thread = threading.Thread(target=self._work, name="brain-mcp", daemon=True)

    def open(self, timeout: float) -> None:
        try:
            self._thread.start()
            self._wait(self._ready, queue.SimpleQueue(), timeout, current_frame())
        except BaseException as error:
            self._transport.kill()  # it has done no work that it could be left to finish
            self.close()
            if isinstance(error, ConfigError) or not isinstance(error, Exception):
                raise
            if isinstance(error, TimedOut):
                why = f"did not answer within {timeout:g} seconds. Give it more with start_timeout="
            else:
                why = f"did not start: {self._reason(error)}"
            raise self._error(f"{why}. {self._transport.clue()}") from None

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
        frame, inbox = current_frame(), queue.SimpleQueue[Any]()
        if frame is not None:
            frame.check(in_flight=True)

        async def report(progress: float, total: float | None, message: str | None) -> None:
            inbox.put({"progress": progress, "total": total, "message": message})

        listening = frame is not None and frame.scope.listeners
        request = self._ready.result().call_tool(
            tool, arguments, progress_callback=report if listening else None
        )
        try:
            future = asyncio.run_coroutine_threadsafe(request, self._loop)
        except RuntimeError:
            request.close()
            raise self._failed(f"has stopped, so {tool} was not called.") from None
        try:
            result: types.CallToolResult = self._wait(future, inbox, timeout, frame)
        except TimedOut:
            late = f"timed out after {timeout:g} seconds on {tool}. {_UNSURE}"
            raise self._error(late, UnknownOutcome) from None
        except (ConnectionClosedError, _Ended) as error:
            lost = f"did not answer {tool}: {self._reason(error)}. {_UNSURE}"
            raise self._failed(lost, UnknownOutcome) from None
        except Exception as error:
            clue = self._transport.clue() if self._address.url else ""
            kind = UnknownOutcome if self._transport.overflowed(error) else ToolError
            raise self._error(f"failed on {tool}: {self._reason(error)}. {clue}", kind) from None
        finally:
            with contextlib.suppress(RuntimeError):
                future.cancel()  # if it is unanswered, the SDK tells the server to stop
        text = result_text(result)
        if result.is_error:
            raise ToolError(self._address.without_secrets(text) or f"{tool} failed.")
        return text

    def _wait(
        self,
        future: Future[Any],
        inbox: queue.SimpleQueue[Any],
        timeout: float | None,
        frame: Frame | None,
    ) -> Any:
        """The future's result. Progress is passed on here, so that no listener holds up others."""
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
                frame.check(in_flight=True)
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

    def _failed(self, what: str, kind: type[ToolError] = ToolError) -> ToolError:
        """The server's own output goes in a note, which a traceback shows and no model sees."""
        error = self._error(what, kind)
        if clue := self._transport.clue():
            error.add_note(clue)
        return error

    def _work(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._live())
        except Exception as error:  # once it is ready, the calls report the end
            if not self._ready.done():
                self._ready.set_exception(_first(error))
        finally:
            self._transport.kill()

    async def _live(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._hold)
            # Its output may stay open after it has died, if a child of its own has inherited it.
            while not self._close_asked.is_set() and not self._transport.has_exited():
                with anyio.move_on_after(0.5):
                    await self._close_asked.wait()
            tasks.cancel_scope.cancel()

    async def _hold(self) -> None:
        about = types.Implementation(name="brain-patterns", version=brain.__version__)
        async with Client(self._transport.streams(), client_info=about) as client:
            self.listed = await _all_tools(client)
            self.name = self.name or (client.server_info and client.server_info.name) or "mcp"
            self._ready.set_result(client)
            await anyio.sleep_forever()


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


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
