"""What all routes share: the served pattern with its store, the settings, and the run limit."""

from __future__ import annotations

import copy
import inspect
import tempfile
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any

import attrs
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from brain._runtime.events import Event, Start, stream_async
from brain._runtime.frame import Scope
from brain.authoring import ChildLike, PatternResult
from brain.authoring._settings import patterns_in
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
    """Runs work in threads, but no more than so many at once."""

    def __init__(self, most: int) -> None:
        self._most, self._free = most, threading.Semaphore(most)

    def run(self, start: Start, *, events: bool) -> AsyncGenerator[Event, None]:
        """Start a run in a thread and give its events, or refuse with a 429 if no slot is free.

        Closing the generator cancels the run. Its slot is freed only when its thread has ended.
        """

        def work(scope: Scope) -> PatternResult:
            if not self._free.acquire(blocking=False):
                message = f"The server is at its max_runs={self._most}. Try again soon."
                raise Refusal(429, "too_many_runs", message, retry=True)
            try:
                return start(scope)
            finally:
                self._free.release()

        return stream_async(work, events=events)


@attrs.frozen
class Service:
    """The checked arguments of `app`."""

    access: Access
    runners: Runners
    name: str
    context: RequestFunction | None
    user: RequestFunction | None
    max_runs: int
    max_body_bytes: int


async def call_on_request(function: RequestFunction | None, request: Request) -> Any:
    """Call the app's `context` or `user` function, if it has one, without blocking the loop."""
    if function is None:
        return None
    if inspect.iscoroutinefunction(function):
        return await function(request)
    given = await run_in_threadpool(function, request)
    return await given if inspect.isawaitable(given) else given
