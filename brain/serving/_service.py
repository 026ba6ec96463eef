"""The served pattern, and how its runs are done: in threads for requests, and by a worker.

The worker does the runs that are answered, woken, or left by a dead server. The rule: no run goes
on under a context that may be another user's.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import copy
import functools
import inspect
import math
import signal
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import Any

import anyio.to_thread
import attrs
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Send

from brain._runtime.budget import Meter
from brain._runtime.events import Event, Start, stream_async, warn
from brain._runtime.frame import Scope
from brain._runtime.threads import AsyncCaller, resolved, start_thread
from brain._work.executors import in_daemon
from brain._work.worker import Job, Worker, check_remade
from brain.authoring import ChildLike, PatternResult
from brain.authoring._settings import patterns_in
from brain.display._clients import report_raised
from brain.errors import ConfigError
from brain.memory import Conversation
from brain.patterns import Runner
from brain.serving._http import (
    Headers,
    Json,
    Refusal,
    json_response,
    send_events,
    while_connected,
)
from brain.stores import Store, open_store
from brain.stores._journal import Journal
from brain.stores._run_tables import Row

_RESTART_SECONDS = 5.0
# Makes the text of a stream from a run's first event, and the rest of its events.
StreamFormat = Callable[[Event, AsyncIterator[Event]], AsyncIterator[str]]


@attrs.define(slots=False, eq=False)
class Service:
    """The checked arguments of `app`, and what is made of them. All routes share it.

    Attributes:
        runner: A copy of the served Runner. It resumes the runs that another program began.
        chatting: Runs the pattern inside a `Chat`, which takes the history that a client sends.
        store: The Runner's own store, or else a temporary one that lasts as long as this object.
        closing: Set once the server is to stop.
        clients: The threads of clients' runs.
        reviewers: Reviewers have their own, so that busy clients cannot lock them out.
    """

    runner: Runner[Any]
    name: str
    context: Callable[[Request], Any] | None
    user: Callable[[Request], Any] | None
    client_may_answer: Callable[[Json], Any] | None
    max_runs: int
    max_body_bytes: int

    def __attrs_post_init__(self) -> None:
        if self.runner.store is None:
            self._folder = tempfile.TemporaryDirectory(prefix="brain-", ignore_cleanup_errors=True)
            self.runner.store = open_store(f"{self._folder.name}/runs.db")
        self.store: Store = open_store(self.runner.store)
        self.chatting: Runner[Any] = self.runner._in_chat()
        self.created, self.closing = int(time.time()), threading.Event()
        self.clients, self.reviewers = (Slots(self.max_runs, self.closing) for _ in range(2))


def runner_to_serve(pattern: ChildLike) -> Runner[Any]:
    """A Runner that the server may change. What clients would share is refused at start-up."""
    for each in patterns_in(pattern):
        memory = getattr(each, "memory", None)
        if isinstance(memory, Conversation) and not callable(memory.id):
            raise ConfigError(
                f"{each!r} has a Conversation as its memory, which all clients would share. "
                "Leave it out, since each request brings its own history, or give it "
                "id=lambda context: ..."
            )
    return copy.copy(pattern) if isinstance(pattern, Runner) else Runner(pattern)


class Slots:
    """Does runs in threads, and refuses with a 429 while so many are at work.

    Attributes:
        detached: The threads of the runs that no request waits for.
    """

    def __init__(self, most: int, closing: threading.Event) -> None:
        self._most, self._free, self._closing = most, threading.BoundedSemaphore(most), closing
        self._any = anyio.CapacityLimiter(math.inf)  # `_free` is the limit
        self.detached: set[threading.Thread] = set()

    async def run(self, start: Start) -> PatternResult:
        """Do a run. To cancel this stops it, between two effects."""
        scope = Scope((meter := Meter(),))
        work = functools.partial(AsyncCaller().do, self._in_slot, start, scope)
        try:  # in a thread that is used again, since a new one would add a tenth to a request
            return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._any)
        finally:
            meter.stop("cancelled", "The caller cancelled the run.")

    def respond(
        self, start: Start, body: Callable[[PatternResult], Json], headers: Headers
    ) -> ASGIApp:
        """A response that does a run, and sends `body(result)`. A client that leaves stops it."""

        async def reply(send: Send) -> Response:
            return json_response(body(await self.run(start)), 200, headers)

        return while_connected(reply)

    def stream(self, start: Start, write: StreamFormat, headers: Headers) -> ASGIApp:
        """Like `respond`, for a response that is streamed as the run goes."""

        async def reply(send: Send) -> None:
            events = stream_async(functools.partial(self._in_slot, start))
            async with contextlib.aclosing(events):
                # Nothing is sent before the first event, so an early error gets its HTTP status.
                await send_events(write(await anext(events), events), send, headers)

        return while_connected(reply)

    async def detach(self, start: Start) -> None:
        """Start a run that goes on by itself, and return once its thread has it or has ended."""
        begun: Future[None] = Future()
        begun.set_running_or_notify_cancel()

        def on_open(record: Any) -> None:
            record.leave_when(self._closing)
            if not begun.done():
                begun.set_result(None)

        def work() -> None:
            self.detached.add(threading.current_thread())
            try:
                caller.do(self._in_slot, start, Scope(on_open=on_open))
            except Exception as error:
                if not begun.done():
                    begun.set_exception(error)
                elif not isinstance(error, Refusal):
                    report_raised(error, None)
            finally:
                self.detached.discard(threading.current_thread())
                if not begun.done():
                    begun.set_result(None)

        caller = AsyncCaller()
        start_thread(work)
        await asyncio.wrap_future(begun)

    def _in_slot(self, start: Start, scope: Scope) -> PatternResult:
        if not self._free.acquire(blocking=False):
            message = f"The server is at its max_runs={self._most}. Try again soon."
            raise Refusal(429, "too_many_runs", message, retry=True)
        try:
            for meter in scope.meters:
                meter.lets_effects_end = True
            return start(scope)
        finally:
            self._free.release()


async def call_given(function: Callable[[Any], Any] | None, argument: Any) -> Any:
    """Call one of the functions that `app` was given, if it was, without blocking the loop."""
    if function is None:
        return None
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    given = await run_in_threadpool(function, argument)
    return await given if inspect.isawaitable(given) else given


@attrs.define
class Working:
    """Keeps a worker going for as long as the server's event loop lasts."""

    _service: Service
    _task: asyncio.Task[None] | None = None
    _stopped: Future[None] | None = None

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """An app that is mounted in another hears of no start-up, so a request starts it too."""

        async def call(scope: Any, receive: Receive, send: Send) -> None:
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
        super().__init__(service.runner, None)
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
        request.state.run = self._service.store._info_of(journal)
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
