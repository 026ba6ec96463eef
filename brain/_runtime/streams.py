"""A run in a thread of its own, for callers that iterate over its events or await it."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator

from brain._runtime.budget import Meter
from brain._runtime.events import Event
from brain._runtime.frame import Scope
from brain._runtime.result import PatternResult
from brain._runtime.threads import GRACE, POLL, AsyncCaller, start_thread, take

Start = Callable[[Scope], PatternResult]
Outcome = PatternResult | BaseException


class _Background:
    """Posts each event, with a flag to set once it was taken, and then the outcome."""

    def __init__(
        self,
        start: Start,
        post: Callable[[tuple[Event, threading.Event] | Outcome], object],
        *,
        events: bool = True,
        caller: AsyncCaller | None = None,
    ) -> None:
        self._start = start if caller is None else functools.partial(caller.do, start)
        self._post, self._caller = post, caller
        self._meter = Meter()
        self._scope = Scope((self._meter,), (self._hear,) if events else ())
        self._first: Event | None = None
        self._thread = start_thread(self._work)

    def _work(self) -> None:
        try:
            outcome: Outcome = self._start(self._scope)
        except BaseException as error:
            outcome = error
        self._post(outcome)

    def _hear(self, event: Event) -> None:
        first = self._first = self._first or event
        if event.kind == "end" and event.span is first.span:
            return  # `last` is sent in its place, once the run is wholly over
        taken = threading.Event()
        with self._scope.waking(taken.set):
            if self._meter.stopped is None:
                self._post((event, taken))
                if event.kind in ("start", "tool_call"):
                    self._wait(taken)

    def _wait(self, taken: threading.Event) -> None:
        """Not while the run's own code is on the caller's loop, which may be waiting for us."""
        while not (self._caller and self._caller.lent) and not taken.wait(POLL):
            pass

    def last(self, outcome: Outcome) -> Event:
        if isinstance(outcome, BaseException):
            raise outcome
        span, first = outcome.trace, self._first
        data = {"kind": "pattern", "answer": outcome.answer, "ok": outcome.ok, "error": span.error}
        path, parent = (first.path, first.parent) if first else ((span.name,), None)
        return Event(
            "end", path, data, result=outcome, run_id=outcome.run_id, span=span, parent=parent
        )

    def cancel(self) -> None:
        self._meter.stop("cancelled", "The caller cancelled the run.")

    def wait(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(GRACE)


def stream(start: Start) -> Generator[Event, None, None]:
    inbox: queue.SimpleQueue[tuple[Event, threading.Event] | Outcome] = queue.SimpleQueue()
    run = _Background(start, inbox.put)
    try:
        while isinstance(item := take(inbox), tuple):
            yield item[0]
            item[1].set()
    finally:
        run.cancel()
        run.wait()
    yield run.last(item)


class Answer:
    """The pieces of a run's answer: as they come where that is safe, and the rest at its end."""

    def __init__(self) -> None:
        self._shown, self._held = list[str](), ""

    def piece(self, event: Event) -> str:
        """What can be shown now, which is often nothing."""
        if not event.is_answer:
            return ""
        # A pattern may strip its answer, so spaces wait for a word, and leading ones for ever.
        text: str = self._held + event.data
        if not self._shown and text[:1].isspace():
            self._held = " "
            return ""
        self._held = text[len(piece := text.rstrip()) :]
        if piece:
            self._shown.append(piece)
        return piece

    def rest(self, result: PatternResult) -> str:
        shown = "".join(self._shown)
        return result.answer[len(shown) :] if result.ok and result.answer.startswith(shown) else ""


def answer_in(events: Generator[Event, None, None]) -> Generator[str, None, PatternResult]:
    answer = Answer()
    with contextlib.closing(events):
        for event in events:
            if piece := answer.piece(event):
                yield piece
    result = event.result
    assert result is not None
    if rest := answer.rest(result):
        yield rest
    return result


async def stream_async(start: Start, *, events: bool = True) -> AsyncGenerator[Event, None]:
    import asyncio

    caller = AsyncCaller()
    inbox: asyncio.Queue[tuple[Event, threading.Event] | Outcome] = asyncio.Queue()

    def post(item: tuple[Event, threading.Event] | Outcome) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            caller.loop.call_soon_threadsafe(inbox.put_nowait, item)

    run = _Background(start, post, events=events, caller=caller)
    try:
        while isinstance(item := await inbox.get(), tuple):
            yield item[0]
            item[1].set()
    except GeneratorExit:  # closed, so the caller's next run must find what this one keeps
        run.cancel()
        await asyncio.to_thread(run.wait)
        raise
    finally:
        run.cancel()
    yield run.last(item)


async def run_async(start: Start) -> PatternResult:
    [last] = [event async for event in stream_async(start, events=False)]
    assert last.result is not None
    return last.result
