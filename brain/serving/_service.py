"""What all routes share: the settings, the served pattern with its store, and threads for runs."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import math
import tempfile
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from typing import Any

import anyio.to_thread
import attrs
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from brain._runtime.budget import Meter
from brain._runtime.events import Event, Start, stream_async
from brain._runtime.frame import Scope
from brain._runtime.threads import AsyncCaller, start_thread
from brain.authoring import ChildLike, PatternResult
from brain.authoring._settings import patterns_in
from brain.display._clients import report_raised
from brain.errors import ConfigError
from brain.memory import Conversation
from brain.patterns import Runner
from brain.serving._http import Access, Refusal
from brain.stores import Store, open_store

RequestFunction = Callable[[Request], Any]


class Runners:
    """The served pattern under a `Runner` that has a store, in two forms.

    Attributes:
        store: The Runner's own store, or else a temporary one that lasts as long as this object.
        as_given: Runs the pattern unchanged. It resumes the runs that another program began.
        chatting: Runs the pattern inside a `Chat`, which takes the history that a client sends.
    """

    def __init__(self, pattern: ChildLike) -> None:
        for each in patterns_in(pattern):  # refuse at start-up, and not at the first request
            memory = getattr(each, "memory", None)
            if isinstance(memory, Conversation) and not callable(memory.id):
                raise ConfigError(
                    f"{each!r} has a Conversation as its memory, which all clients would share. "
                    "Leave it out, since each request brings its own history, or give it "
                    "id=lambda context: ..."
                )
        runner: Any = copy.copy(pattern) if isinstance(pattern, Runner) else Runner(pattern)
        if runner.store is None:
            self._folder = tempfile.TemporaryDirectory(prefix="brain-", ignore_cleanup_errors=True)
            runner.store = open_store(f"{self._folder.name}/runs.db")
        self.store: Store = open_store(runner.store)
        self.as_given: Runner[Any] = runner
        self.chatting: Runner[Any] = runner._in_chat()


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

    def stream(self, start: Start) -> AsyncGenerator[Event, None]:
        """Start a run and give its events. To close the generator stops it, likewise."""
        return stream_async(functools.partial(self._in_slot, start))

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


@attrs.define
class Service:
    """The checked arguments of `app`, and what is made of them.

    Attributes:
        closing: Set once the server is to stop.
        clients: The threads of clients' runs.
        reviewers: Reviewers have their own, so that busy clients cannot lock them out.
    """

    access: Access
    runners: Runners
    name: str
    context: RequestFunction | None
    user: RequestFunction | None
    client_may_answer: Callable[[dict[str, Any]], Any] | None
    max_runs: int
    max_body_bytes: int
    closing: threading.Event = attrs.field(init=False, factory=threading.Event)
    clients: Slots = attrs.field(init=False)
    reviewers: Slots = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.clients, self.reviewers = (Slots(self.max_runs, self.closing) for _ in range(2))


async def call_given(function: Callable[[Any], Any] | None, argument: Any) -> Any:
    """Call one of the functions that `app` was given, if it was, without blocking the loop."""
    if function is None:
        return None
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    given = await run_in_threadpool(function, argument)
    return await given if inspect.isawaitable(given) else given
