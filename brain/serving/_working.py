"""The server's worker, which does the runs that are answered, woken, or left by a dead server.

The rule: no run goes on under a context that may be another user's.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from brain._runtime.events import warn
from brain._runtime.threads import AsyncCaller, resolved
from brain._work.executors import in_daemon
from brain._work.worker import Job, Worker, check_remade
from brain.serving._service import Service
from brain.stores._journal import Journal
from brain.stores._run_tables import Row

_RESTART_SECONDS = 5.0


class Working:
    """Keeps a worker going for as long as the server's event loop lasts."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self._stopped: Future[None] | None = None

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """An app that is mounted in another hears of no start-up, so a request starts it too."""

        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                self._start(scope["app"])
            await app(scope, receive, send)

        return call

    @contextlib.asynccontextmanager
    async def lifespan(self, app: Any) -> AsyncIterator[None]:
        """At its end, each run that no request waits for is left due, at its next step."""
        service = self._service
        service.closing.clear()
        task = self._start(app)
        try:
            with _set_by_signals(service.closing):
                yield
        finally:
            service.closing.set()
            task.cancel()
            await asyncio.wait([task])
            if self._stopped is not None:
                await asyncio.wait([asyncio.wrap_future(self._stopped)])
            for thread in [*service.clients.detached, *service.reviewers.detached]:
                await asyncio.to_thread(thread.join)

    def _start(self, app: Any) -> asyncio.Task[None]:
        if self._task is None or self._task.done():
            # In a context of its own, so that it keeps nothing of the request that starts it.
            self._task = asyncio.create_task(self._work(app), context=contextvars.Context())
        return self._task

    async def _work(self, app: Any) -> None:
        while True:
            try:
                # In a thread, since a job begins by reading all the code of its tree.
                job = await asyncio.to_thread(_ServedJob, self._service, app, AsyncCaller())
                worker = Worker(job)
                self._stopped = in_daemon(worker.run, False)
                try:
                    await asyncio.wrap_future(self._stopped)
                finally:
                    worker.stop()
            except Exception as error:
                warn("The server's worker has failed, and will start again", error=error)
            await asyncio.sleep(_RESTART_SECONDS)


class _ServedJob(Job):
    """Does a due run as a request would: its async functions run on the server's loop."""

    def __init__(self, service: Service, app: Any, caller: AsyncCaller) -> None:
        super().__init__(service.runners.as_given, None)
        self._service, self._app, self._caller = service, app, caller

    def do(self, row: Row, leaving: threading.Event) -> None:
        self._caller.do(super().do, row, leaving)

    def context_for(self, journal: Journal) -> Any:
        """If this process lacks the context, the app's function gets a request with no headers."""
        origin, make = journal.origin, self._service.context
        may_get_one = journal.had_context or (origin.is_queued and not origin.client)
        if make is None or journal.context is not None or not may_get_one:
            return None
        empty = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
        request = Request({**empty, "app": self._app})
        request.state.run = self._service.runners.store._info_of(journal)
        check_remade(self.runner, journal, context := resolved(make(request)))
        return context


@contextlib.contextmanager
def _set_by_signals(closing: threading.Event) -> Iterator[None]:
    """A web server that is told to stop waits for its open streams, so they must hear of it."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT) if is_main}
    before = {number: handler for number, handler in handlers.items() if callable(handler)}
    loop = asyncio.get_running_loop()

    def handle(number: Any, frame: Any) -> None:
        loop.call_soon_threadsafe(closing.set)
        before[number](number, frame)

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
