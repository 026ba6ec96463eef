"""What a run tells those who watch it: as calls of listeners, as a stream, or in the log.

To add a kind of event, call `emit` where it happens, and list it in the table of `Event`.

The rule: watching does not change a run. A listener that raises is logged and passed over, and a
pattern that a listener runs does not join the run. Only closing a stream cancels it.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import sys
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

import attrs

from brain._runtime.budget import Meter
from brain._runtime.frame import CURRENT, Frame, Scope, current_frame
from brain._runtime.result import PatternResult
from brain._runtime.threads import GRACE, POLL, AsyncCaller, LoopInbox, resolved, start_thread, take
from brain._values.plain import to_plain, visible
from brain._values.span import HIDDEN, Span
from brain.errors import ModelError, PatternError

_FOLLOW = 0.05  # seconds between two looks at a run that another process is doing


@attrs.frozen(slots=False)  # which is three times as quick to make, and each token needs one
class Event:
    """Something that happened in a run.

    | kind | when | data |
    |---|---|---|
    | `start` | a pattern, model call or retrieval begins | `kind`, `task` |
    | `end` | it ends | `kind`, `answer`, `ok`, `error` |
    | `token` | a model gives a piece of text | that text |
    | `reasoning` | a model gives a piece of its reasoning | that text |
    | `tool_call` | a tool is asked for | `name`, `arguments` |
    | `tool_result` | it ends | `name`, `result`, `ok` |
    | `tool_waiting` | or it pauses, as for approval | `name`, `arguments` |
    | `waiting` | a question is left for a person | the question |
    | `paused` | work is left to wait for an event or a time | the event's `name`, `until` |
    | `received` | `wait_for` takes an event | `name`, `value` |
    | `steered` | an agent reads a message from `Runner.steer` | its text |
    | `answer` | in `follow`, a background response has more text | `at`, `text` |

    Attributes:
        kind: One of the above, or one of your own from `current_run().emit`.
        path: The names from the outermost pattern down to where it happened.
        data: See above.
        result: On a pattern's `end`, its result. So the last event has the run's.
        run_id: The id of the run.
        span: The piece of work that it belongs to. It tells apart branches of one name.
        parent: The span above that one.
        is_answer: For a token, whether it goes unchanged to the answer of the whole run.
        call_id: For a tool's events, the id of the call. It is the same after a resume.
        seq: In `Runner.follow`, its number in the run, from 1.
    """

    kind: str
    path: tuple[str, ...]
    data: Any = None
    result: PatternResult | None = attrs.field(default=None, kw_only=True, repr=False)
    run_id: str = attrs.field(default="", kw_only=True, repr=False)
    span: Span | None = attrs.field(default=None, kw_only=True, repr=False)
    parent: Span | None = attrs.field(default=None, kw_only=True, repr=False)
    is_answer: bool = attrs.field(default=False, kw_only=True, repr=False)
    call_id: str = attrs.field(default="", kw_only=True, repr=False)
    seq: int = attrs.field(default=0, kw_only=True, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """JSON data, without the spans and the result."""
        names = ("seq", "kind", "run_id", "path", "data", "call_id")
        return {name: to_plain(getattr(self, name)) for name in names}


Listener = Callable[[Event], object]


def announce(frame: Frame) -> None:
    """Tell the listeners that this span begins. They then hear of its end too."""
    if frame.scope.listeners:
        frame.announced = True
        emit(frame, *opening(frame.span))
        frame.check(in_flight=True)  # whoever heard it may have cancelled the run


def emit(frame: Frame, kind: str, data: Any, result: PatternResult | None = None) -> None:
    """Tell the listeners of one event."""
    emitter(frame, kind, result)(data)


def emitter(frame: Frame, kind: str, result: PatternResult | None = None) -> Callable[[Any], None]:
    """A function that emits an event for the data that it is given, as for each token of a call."""
    line = frame.line()
    shown = [above.span for above in line if above.span.kind not in HIDDEN]
    is_piece = kind == "token" or (kind == "reasoning" and frame.span.kind == "model")
    path = tuple([span.name for span in (shown[:-1] if is_piece else shown)])
    parent, span = [None, None, *shown][-2:]
    is_answer = kind == "token" and all(above.answer_follows for above in line[:-1])
    call_id = (frame.span.call_id or frame.place) if frame.span.kind == "tool" else ""

    def tell_listeners(data: Any) -> None:
        event = Event(
            kind,
            path,
            data,
            result=result,
            run_id=frame.run.id,
            span=span,
            parent=parent,
            is_answer=is_answer,
            call_id=call_id,
        )
        for listener in frame.scope.listeners:
            token = CURRENT.set(None)  # a pattern that a listener runs must not join the run
            try:
                if (heard := listener(event)) is not None:
                    resolved(heard)
            except Exception as error:
                CURRENT.set(frame)
                # Not its repr, which may show the events that it has gathered.
                name = getattr(listener, "__qualname__", type(listener).__name__)
                logger().warning("A listener raised", listener=name, error=error)
            finally:
                CURRENT.reset(token)

    return tell_listeners


def opening(span: Span) -> tuple[str, dict[str, Any]]:
    if span.kind == "tool":
        import json

        return "tool_call", {"name": span.name, "arguments": json.loads(span.task)}
    return "start", {"kind": span.kind, "task": span.task}


def closing(span: Span, is_paused: bool) -> tuple[str, dict[str, Any]]:
    if span.kind == "tool" and is_paused:
        return "tool_waiting", opening(span)[1]
    if span.kind == "tool":
        result = span.answer if span.ok else span.error
        return "tool_result", {"name": span.name, "result": result, "ok": span.ok}
    return "end", {"kind": span.kind, "answer": span.answer, "ok": span.ok, "error": span.error}


Start = Callable[[Scope], PatternResult]
Outcome = PatternResult | BaseException
Posted = Event | threading.Event | Outcome


class _Background:
    """A run in a thread of its own.

    It posts each event, and at last the outcome. Before new work it also posts a flag, and waits
    for the reader to come to that and set it.
    """

    def __init__(
        self,
        start: Start,
        post: Callable[[Posted], object],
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
        if self._meter.stopped is None:
            self._post(event)
            if event.kind in ("start", "tool_call"):
                self._wait_for_reader()

    def _wait_for_reader(self) -> None:
        """Wait, unless the run has work on the reader's loop, which may be waiting for us."""
        reached = threading.Event()
        with self._scope.waking(reached.set):
            if self._meter.stopped is None:
                self._post(reached)
                while not (self._caller and self._caller.lent) and not reached.wait(POLL):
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
    inbox: queue.SimpleQueue[Posted] = queue.SimpleQueue()
    run = _Background(start, inbox.put)
    try:
        while True:
            if isinstance(item := take(inbox), Event):
                yield item
            elif isinstance(item, threading.Event):
                item.set()
            else:
                break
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
        # A pattern may strip its answer. So spaces are held back until a word follows, and an
        # answer that begins with a space is given whole at the end.
        text: str = self._held + event.data
        if not self._shown and text[:1].isspace():
            self._held = " "
            return ""
        self._held = text[len(piece := text.rstrip()) :]
        if piece:
            self._shown.append(piece)
        return piece

    def went_past(self, result: PatternResult) -> bool:
        """Whether text was shown after the answer's end, as when `RAGAgent` cuts off repeats."""
        shown = "".join(self._shown)
        return result.ok and len(shown) > len(result.answer) and shown.startswith(result.answer)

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
    if answer.went_past(result):
        raise PatternError("The stream went on past the answer. Show `.result.answer`.", result)
    if rest := answer.rest(result):
        yield rest
    return result


async def stream_async(start: Start, *, events: bool = True) -> AsyncGenerator[Event, None]:
    import asyncio

    caller = AsyncCaller()
    inbox: LoopInbox[Posted] = LoopInbox(caller.loop)
    run = _Background(start, inbox.put, events=events, caller=caller)
    try:
        while True:
            if isinstance(item := await inbox.get(), Event):
                yield item
            elif isinstance(item, threading.Event):
                item.set()
            else:
                break
    except GeneratorExit:  # closed, so the caller's next run must find what this one keeps
        run.cancel()
        await asyncio.to_thread(run.wait)
        raise
    finally:
        run.cancel()
    yield run.last(item)


async def polled_async(read: Callable[[], list[Event] | None]) -> AsyncGenerator[Event, None]:
    """`polled`, which holds no thread while it waits."""
    import asyncio

    while (events := await asyncio.to_thread(read)) is not None:
        for event in events:
            yield event
        await asyncio.sleep(0 if events else _FOLLOW)


def polled(read: Callable[[], list[Event] | None]) -> Generator[Event, None, None]:
    """The events of each call of `read`, until that gives None."""
    while (events := read()) is not None:
        yield from events
        time.sleep(0 if events else _FOLLOW)


async def run_async(start: Start) -> PatternResult:
    [last] = [event async for event in stream_async(start, events=False)]
    assert last.result is not None
    return last.result


@functools.cache
def logger() -> Any:
    import logging

    import structlog

    return structlog.wrap_logger(
        logging.getLogger("brain"),
        wrapper_class=structlog.stdlib.BoundLogger,
        processors=[structlog.stdlib.filter_by_level, _add_place, _name_errors, _render],
    )


def warn(message: str, **fields: Any) -> None:
    """Log a warning, with these fields and the place in the run.

    A field that is an exception is logged by its type and origin. Its message is left out, since
    that may quote a task or an answer.
    """
    logger().warning(message, **fields)


def log_listeners() -> tuple[Listener, ...]:
    """What logs each piece of work as it ends, if anyone has asked for debug logs."""
    logging: Any = sys.modules.get("logging")
    if not hasattr(logging, "NullHandler"):  # it is not loaded, or another thread is still at that
        return ()
    return (_LogEnds(),) if logging.getLogger("brain").isEnabledFor(logging.DEBUG) else ()


class _LogEnds:
    tokens = False

    def __call__(self, event: Event) -> None:
        if event.kind in ("end", "tool_result") and (span := event.span) is not None:
            seconds, tokens = round(span.seconds, 6), span.usage.tokens
            log = logger().bind(run_id=event.run_id, path="/".join(event.path))
            log.debug("ended", kind=span.kind, ok=span.ok, seconds=seconds, tokens=tokens)


def _add_place(_logger: Any, _level: str, event: Any) -> Any:
    frame = current_frame()
    return {"run_id": frame.run.id, "path": "/".join(frame.path), **event} if frame else event


def _name_errors(_logger: Any, _level: str, event: Any) -> Any:
    return {k: _named(v) if isinstance(v, BaseException) else v for k, v in event.items()}


def _named(error: BaseException) -> str:
    import traceback

    name = type(error).__name__
    if isinstance(error, ModelError) and error.status:
        return f"{name} (HTTP {error.status})"
    for frame, line in [*traceback.walk_tb(error.__traceback__)][-1:]:
        name += f" in {frame.f_globals.get('__name__')}, line {line}"
    return name


def _render(_logger: Any, _level: str, event: Any) -> Any:
    """The fields go in the message for people, and on the log record for handlers."""
    message = event.pop("event")
    fields = " ".join(f"{key}={value!r}" for key, value in event.items())
    extra = {key: value for key, value in event.items() if key not in ("name", "module", "args")}
    return (visible(f"{message} {fields}".rstrip()),), {"extra": extra}
