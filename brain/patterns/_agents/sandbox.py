"""Running a model's Python in Monty, an interpreter with no files, environment or network."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import attrs

from brain.authoring import checks, current_run
from brain.errors import ConfigError

MAX_OUTPUT = 1_000_000  # characters that one piece of code may print
MAX_SIZE, MAX_DEPTH = 5_000_000, 50  # of a value that leaves the sandbox
_REPLAY_ALLOWANCE = 10  # work that is done again may meet a slower or busier machine
_POLL = 0.05  # seconds between looks at the clock, and for a cancellation

Answer = dict[str, Any]  # {"return_value": ...}, or {"exc_type": ..., "message": ...}
Caller = Callable[[str, tuple[Any, ...], dict[str, Any]], Answer]


@functools.cache
def _first_process() -> int:
    return os.getpid()


class Stopped(Exception):
    """The code was ended from outside, which it cannot catch. Its variables are not kept."""


@attrs.frozen
class Sandbox:
    """The variables so far, and the limits. No process outlives a call of `run`."""

    functions: tuple[str, ...]
    seconds: float
    megabytes: int
    state: bytes | None = None

    def run(
        self, code: str, now: float, call: Caller, printed: list[str], is_replay: Callable[[], bool]
    ) -> tuple[Sandbox, str | None]:
        """Gives the sandbox that the code leaves, and its traceback if it raised.

        The clock stands at `now`, which is also the random seed, so the same answers from `call`
        lead to the same course. While `is_replay()`, the code is known to have kept to its time.
        """
        monty = checks.import_extra("pydantic_monty", "code")
        if _first_process() != os.getpid():  # Monty's threads are not here, so it would hang
            raise ConfigError(
                "A CodeAgent cannot run in a process that was forked after one had run. Start "
                'processes by "spawn" or "forkserver", or run no CodeAgent before the fork.'
            )
        try:
            with self._session(monty, now) as session, ThreadPoolExecutor(1) as thread:
                worker = _Worker(session.worker_pid, thread, self.seconds, printed)
                inputs = {} if self.state else {name: _named(name) for name in self.functions}
                start = lambda: session.feed_start(code, inputs=inputs, print_callback=worker.print)  # noqa: E731
                error = None
                try:
                    at = worker.advance(start, is_replay())
                    while not isinstance(at, monty.MontyComplete):
                        at = worker.advance(self._answer(at, call), is_replay())
                    if (last := at.output) is not None:
                        worker.print("stdout", f"{_text(last)}\n")
                        worker.check()
                except (monty.MontyRuntimeError, monty.MontySyntaxError) as raised:
                    if isinstance(raised.exception(), MemoryError):
                        raise
                    error = raised.display()
                return attrs.evolve(self, state=session.dump()), error
        except monty.MontyError as failure:
            if isinstance(failure.exception(), MemoryError):
                raise Stopped(f"It needed more than {self.megabytes} MB of memory.") from None
            raise Stopped(f"The sandbox failed: {failure}.") from None

    @contextlib.contextmanager
    def _session(self, monty: Any, now: float) -> Iterator[Any]:
        limits = {
            "max_memory": self.megabytes * 2**20,
            "max_suspensions": 10**9,  # the time and the tool calls are counted here instead
            # For a worker whose parent is killed. Otherwise `_Worker` ends it sooner.
            "max_turn_duration_secs": min(self.seconds * (_REPLAY_ALLOWANCE + 1), 10**9),
        }
        clock = datetime.datetime.fromtimestamp(now, datetime.UTC)
        policy = {"datetime": clock, "random_start": {"seed": now}, "sleep": "call_host"}
        with monty.Monty() as pool, pool.checkout(limits=limits, os_policy=policy) as session:
            if self.state:
                session.load_session(self.state)
            yield session

    def _answer(self, at: Any, call: Caller) -> Callable[[], Any]:
        """How to go on from where the code waits. Monty refuses all that is not a tool."""
        if getattr(at, "is_os_function", True) or at.function_name not in self.functions:
            return at.resume_auto  # type: ignore[no-any-return]
        answer = call(at.function_name, *_bounded((at.args, at.kwargs)))
        return lambda: at.resume(answer)


@attrs.define
class _Worker:
    """Watches the sandbox's process, and kills it at a limit, a deadline or a cancellation."""

    pid: int
    thread: ThreadPoolExecutor
    seconds: float
    printed: list[str]
    spent: float = 0.0
    characters: int = 0

    def print(self, _stream: str, text: str) -> None:
        self.printed += [text[:MAX_OUTPUT]] if self.characters <= MAX_OUTPUT else []
        self.characters += len(text)

    def check(self) -> None:
        current_run().sleep(0)  # raises if the run must stop
        if self.characters > MAX_OUTPUT:
            raise Stopped(f"It printed more than {MAX_OUTPUT:,} characters.")
        if self.spent > self.seconds:
            raise Stopped(f"It ran for more than {self.seconds:g} seconds.")

    def advance(self, go_on: Callable[[], Any], is_replay: bool) -> Any:
        """Run the code to the next place where it waits, or to its end."""
        since, future = time.monotonic(), self.thread.submit(go_on)
        try:
            while True:
                finished, now = wait([future], _POLL).done, time.monotonic()
                self.spent += (now - since) / (_REPLAY_ALLOWANCE if is_replay else 1)
                since = now
                self.check()
                if finished:
                    return future.result()
        finally:
            if not future.done():
                with contextlib.suppress(OSError):  # it has just ended
                    os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def _named(name: str) -> Callable[[], None]:
    """Monty takes only the name of a function, and waits with that name when it is called."""

    def function() -> None: ...

    function.__name__ = name
    return function


def _text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else repr(_bounded(value))
    except ValueError as error:  # a number with thousands of digits
        raise Stopped(f"Its last value cannot be shown: {error}.") from None


def _bounded(value: Any) -> Any:
    """A copy, with objects as dicts. Forty nested `[x, x]` are small, but endless as text."""
    size = 0

    def copy(item: Any, depth: int) -> Any:
        nonlocal size
        size += 10 + (len(item) if isinstance(item, str | bytes) else 0)
        if size > MAX_SIZE or depth > MAX_DEPTH:
            raise Stopped("It gave a value that is too large or too deep to leave the sandbox.")
        item = getattr(item, "attributes", item)
        if isinstance(item, dict):
            return {copy(key, depth + 1): copy(each, depth + 1) for key, each in item.items()}
        kind = next((k for k in (list, tuple, set, frozenset) if isinstance(item, k)), None)
        return item if kind is None else kind(copy(each, depth + 1) for each in item)

    try:
        return copy(value, 0)
    except TypeError:
        raise Stopped("It gave a value that cannot leave the sandbox: use plain keys.") from None
