"""What the routes share: the pattern with its store, and the limits on running it."""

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

from brain._runtime import streams
from brain._runtime.events import Event
from brain._runtime.frame import Scope
from brain.authoring import ChildLike, PatternResult
from brain.authoring._tree import patterns_in
from brain.errors import ConfigError
from brain.memory import Conversation
from brain.patterns import Chat, Runner
from brain.serving._http import Access, Refusal
from brain.stores import Store, open_store

OfRequest = Callable[[Request], Any]


class Tree:
    """A pattern under a Runner with a store: as it was given, and with a `Chat` on top."""

    def __init__(self, pattern: ChildLike) -> None:
        for each in patterns_in(pattern):
            memory = getattr(each, "memory", None)
            if isinstance(memory, Conversation) and not callable(memory.id):  # tell of it early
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
        below = patterns_in(runner.pattern)
        if not (below and isinstance(below[0], Chat)):
            runner = copy.copy(runner)
            runner.pattern = Chat(runner.pattern)
        self.chatting: Runner[Any] = runner


class Slots:
    """Runs work in threads, but no more than so many at once."""

    def __init__(self, most: int) -> None:
        self._most, self._free = most, threading.Semaphore(most)

    def run(self, start: streams.Start, *, events: bool) -> AsyncGenerator[Event, None]:
        """Closing the events cancels the run. Its slot is free once its thread has ended."""

        def work(scope: Scope) -> PatternResult:
            if not self._free.acquire(blocking=False):
                message = f"The server is at its max_runs={self._most}. Try again soon."
                raise Refusal(429, "too_many_runs", message, retry=True)
            try:
                return start(scope)
            finally:
                self._free.release()

        return streams.stream_async(work, events=events)


@attrs.frozen
class Service:
    tree: Tree
    access: Access
    name: str
    context: OfRequest | None
    user: OfRequest | None
    max_runs: int
    max_body_bytes: int


async def ask(function: OfRequest | None, request: Request) -> Any:
    """What one of the user's functions, async or not, makes of a request."""
    if function is None:
        return None
    if inspect.iscoroutinefunction(function):
        return await function(request)
    given = await run_in_threadpool(function, request)
    return await given if inspect.isawaitable(given) else given
