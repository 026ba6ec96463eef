"""What the Runners above a piece of work have put in force.

The span in progress. All work in a run starts with `Frame.next`, and is done in a `Work`.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import attrs

from brain._runtime.budget import Halt, Meter, Stop
from brain._runtime.past import Diverged, Past
from brain._runtime.record import BatchRow, Origin, Record
from brain._runtime.result import PatternResult
from brain._runtime.state import State
from brain._values.messages import History, Message
from brain._values.plain import digest
from brain._values.span import DONE, HIDDEN, Span
from brain._values.task import Task
from brain._values.usage import NOTHING, Usage
from brain.errors import ChangedCodeError

Permit = Callable[[str, dict[str, Any]], str]

Listener = Callable[[Any], object]  # it is given each `Event`

MAX_DEPTH = 64
MAX_THREADS = 1024


@attrs.define(eq=False, repr=False)
class Scope:
    """Never changed. Each tuple runs from the outermost to the innermost."""

    meters: tuple[Meter, ...] = ()
    listeners: tuple[Listener, ...] = ()
    permits: tuple[Permit, ...] = ()
    slots: tuple[threading.Semaphore, ...] = ()
    context: Any = None
    max_depth: int | None = None
    threads: threading.Semaphore | None = None  # one for each worker thread that may yet start
    around_model: tuple[Callable[..., Any], ...] = ()
    around_tool: tuple[Callable[..., Any], ...] = ()
    cache: Any = None  # the innermost
    batch_row: BatchRow | None = None  # likewise
    row_number: int = 0  # these two tell apart the runs that a batch makes of one task
    repeat: int = 0
    origin: Origin | None = None  # what a server knows of a run that it starts

    def narrowed(self, inner: Scope) -> Scope:
        return Scope(
            self.meters + inner.meters,
            self.listeners + tuple(new for new in inner.listeners if new not in self.listeners),
            self.permits + inner.permits,
            self.slots + inner.slots,
            self.context if inner.context is None else inner.context,
            inner.max_depth or self.max_depth,
            inner.threads or self.threads,
            self.around_model + inner.around_model,
            self.around_tool + inner.around_tool,
            inner.cache or self.cache,
            inner.batch_row or self.batch_row,
            inner.row_number or self.row_number,
            inner.repeat or self.repeat,
        )

    def stopped(self, in_flight: bool = False) -> Stop | None:
        """The outermost stop. A spent budget does not concern a call that is `in_flight`."""
        for meter in self.meters:
            if meter.deadline is not None:
                meter.check_clock()
            if meter.stopped is not None and not (in_flight and meter.stopped.reason == "budget"):
                return meter.stopped.again()
        return None

    def time_left(self) -> float | None:
        times = (meter.time_left() for meter in self.meters)
        return min((left for left in times if left is not None), default=None)

    def shared_locks(self) -> contextlib.AbstractContextManager[object]:
        """Hold the meters that other runs add to as well."""
        if not (locks := [m.shared_lock for m in self.meters if m.shared_lock is not None]):
            return contextlib.nullcontext()
        with contextlib.ExitStack() as held:
            for lock in locks:
                held.enter_context(lock)
            return held.pop_all()

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """Have `wake` called, from any thread, if this work is cancelled meanwhile."""
        for meter in self.meters:
            meter.wakers.add(wake)
        try:
            yield
        finally:
            for meter in self.meters:
                meter.wakers.discard(wake)


CURRENT: ContextVar[Frame | None] = ContextVar("brain_frame", default=None)
INHERIT: Any = object()


def current_frame() -> Frame | None:
    """The frame in progress. A context that has outlived its frame is in no run."""
    frame = CURRENT.get()
    return None if frame is None or (frame.closed and frame.halt is None) else frame


class Run:
    """One attempt at a run: from `run` or `resume` to the result."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.id, self.pid = record.id, os.getpid()
        self.lock = threading.Lock()
        self.has_attachments = self.has_history = False
        self.has_turns: bool | None = None  # found out when it is first needed
        self.samples: set[str] | None = None  # the cached replies that it has used
        self.replayed: list[Span] = []  # the finished spans that `state` has not yet looked at
        self.state: State | None = None  # made when it is first used
        self.marks: dict[str, dict[str, None]] | None = None  # likewise
        self.meter = Meter()
        self.threads: threading.Semaphore | None = None
        root = record.root
        self.meter.start(root.usage if root else NOTHING, 0)
        # The clock goes on from where the last attempt left it.
        self.epoch = time.perf_counter() - (root.start + root.seconds if root else 0)

    def clock(self) -> float:
        return time.perf_counter() - self.epoch

    def replay(self, span: Span) -> None:
        """A resume has come to `span`. Finished branches count before any other goes on."""
        if span._state == DONE:
            self.replayed.append(span)
        elif span.kind == "fork":
            self.replayed += [b for b in span._entries if all(e._state == DONE for e in b._entries)]
        if self.state is not None:
            self.state.now()


class Frame:
    """The working state of one span."""

    # Defaults live on the class, because a frame is made for every step.
    past: Past | None = None
    halt: Halt | None = None  # once set, this frame can do nothing but unwind
    ending = False  # its body has returned or raised
    closed = False  # and its span is settled
    helpers: Meter | None = None  # stops what the body's own threads are still doing by then
    announced = False
    pattern: object = None
    to_settle: tuple[tuple[Callable[[Usage], None], Usage], ...] = ()  # with its cost before
    delivery: Any = None  # in a chat, the `Delivery` that says which earlier turns it may see
    handed: str | None = None  # a chat's task, as an object that no work on it can give back
    places: dict[int, str] | None = None  # where each part is in its pattern, by the part's id
    screens: tuple[Any, ...] = ()  # checks for the history of a chat that begins below it
    holds_turns = False  # its children's turns are not shown to others until it has decided
    at_end: tuple[Callable[[BaseException | None], None], ...] = ()  # told how its body ended
    answer_follows = False  # what its children or model calls now give is its own answer
    in_base_run = False  # its `run` has called that of a base class, which has not yet returned
    given: Task | None = None  # its task, if that is more than text
    meters: tuple[Meter, ...] = ()  # those whose stop ends here, as an ordinary result
    stops_children: tuple[Meter, ...] = ()  # those whose stop ends so in each of its children
    handover: Any = INHERIT
    progress: Callable[[], PatternResult] | None = None  # what to show if the span is halted
    conversation: tuple[History | None, tuple[Message, ...] | None] | None = None
    counted: dict[object, int] | None = None  # see `count`
    safe_halts: type[Halt] | tuple[()] = ()  # after these, its effect is just entered again
    in_place = True  # whether its name is part of `place`

    def __init__(self, parent: Frame, span: Span) -> None:
        self.parent = parent
        self.span = span
        self.run: Run = parent.run
        self.scope: Scope = parent.scope
        self.depth: int = parent.depth
        self.thread = threading.get_ident()
        self.counts: dict[str, int] = {}
        if span._entries and span._bookmark is None:
            self._recall()
        if self.thread != parent.thread and span.kind != "branch":
            self.scope = self.scope.narrowed(Scope((parent._helpers(),)))

    @classmethod
    def outermost(cls, record: Record, listeners: tuple[Listener, ...]) -> Frame:
        self = cls.__new__(cls)
        self.run, self.depth = Run(record), 0
        self.scope = Scope(
            (self.run.meter,), listeners, context=record.context, batch_row=record.batch_row
        )
        cls.__init__(self, self, record.tree)
        del self.parent  # a cycle would hold the store's connection until a collection
        return self

    def _recall(self) -> None:
        entries, self.span._bookmark = self.span._entries, None
        self.past = Past(entries, range(len(entries)))
        for entry in entries:
            self.counts[entry.name] = max(self.counts.get(entry.name, 0), entry._occurrence + 1)

    def _helpers(self) -> Meter:
        with self.run.lock:
            self.helpers = self.helpers or Meter()
        if self.ending:
            self.stop_helpers()
        return self.helpers

    def stop_helpers(self) -> None:
        self.ending = True
        if self.helpers is not None:
            why = f"{self.span.name} had returned without waiting for this work, so it was stopped."
            with self.run.lock:  # a call is either counted by now, or never made
                self.helpers.stop("cancelled", why)

    def line(self) -> list[Frame]:
        """The frames from the outermost pattern's down to this one."""
        frames, frame = [], self
        while frame.span.kind != "run":
            frames.append(frame)
            frame = frame.parent
        return frames[::-1]

    @property
    def in_run(self) -> bool:
        """False for a lone model or tool call, which has no caller to hand a pause to."""
        return self.line()[0].span.kind == "pattern"

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(frame.span.name for frame in self.line() if frame.span.kind not in HIDDEN)

    @property
    def place(self) -> str:
        """Where this is in the run. It is the same after a resume."""
        return digest([(f.span.name, f.span._occurrence) for f in self.line() if f.in_place])

    def handed_over(self) -> Any:
        """A handover is for one task. It reaches down through patterns that pass that task on."""
        task = None
        for frame in reversed(self.line()):
            if frame.span.kind == "pattern":
                if task is not None and frame.span.task != task:
                    break
                task = frame.span.task
                if frame.handover is not INHERIT:
                    return frame.handover
        return None

    def count(self, what: object) -> int:
        """How often this body has counted `what` before. A resume counts the same."""
        with self.run.lock:
            counted = self.counted = self.counted or {}
            counted[what] = counted.get(what, 0) + 1
            return counted[what] - 1

    def thread_room(self) -> threading.Semaphore:
        with self.run.lock:
            self.run.threads = self.run.threads or threading.Semaphore(MAX_THREADS)
        return self.scope.threads or self.run.threads

    def check(self, *, in_flight: bool = False) -> None:
        """Unwind if this work was paused or stopped."""
        if self.halt is None:
            self.halt = self.scope.stopped(in_flight)
        if self.halt is not None:
            raise self.halt

    def next(
        self, kind: str, name: str, task: str, basis: str | None = None, *, by_place: bool = False
    ) -> Span:
        """The span for the next piece of work here. If it is DONE, it is the recorded one."""
        own_thread = threading.get_ident() == self.thread
        if not own_thread and (stop := self._helpers().stopped) is not None:
            raise stop.again()
        if self.halt is not None or self.scope.stopped() is not None:
            self.check()
        span = Span(kind, name, task, time.perf_counter() - self.run.epoch)
        span._match_key, span._any_order = basis, by_place or not own_thread
        with self.run.lock:
            if self.span._bookmark is not None:  # the body has made no use of it
                self._recall()
            try:
                if self.past and (resumed := self.past.resume(span, by_place, own_thread)):
                    self.run.replay(resumed)
                    return resumed
            except Diverged as change:
                self.halt = self.diverged(str(change))
                raise self.halt from None
            span._occurrence = self.counts.get(name, 0)
            self.counts[name] = span._occurrence + 1
            self.span._entries.append(span)
        return span

    def short_of_record(self, error: BaseException | None = None) -> Stop | None:
        """The stop that is due if recorded work is left that can no longer be reached."""
        if self.span._bookmark is not None:
            self._recall()
        try:
            if self.past is not None:
                self.past.check_all_reached(error)
        except Diverged as change:
            return self.diverged(str(change))
        return None

    def diverged(self, change: str) -> Stop:
        """Stop the run, because its code no longer does what is on record."""
        where = f"In {' > '.join(self.path)}" if self.path else "At its start"
        message = (
            f"The code has changed since run {self.run.id!r} began. {where}, {change}. "
            "Resume it with the earlier code, or start a new run."
        )
        return self.run.meter.stop("error", message, ChangedCodeError(message))

    def reserve(self, call: Usage) -> None:
        """Count a call before it is made, or stop if a budget has no room for it."""
        for meter in self.scope.meters:
            if meter.budget.key is not None:
                self.check()
                self.to_settle += ((meter.hold(self, call), self.span._own_usage),)
        with self.run.lock, self.scope.shared_locks():
            self.check()
            for meter in self.scope.meters:
                if (refusal := meter.refusal(call)) is not None:
                    raise meter.stop("budget", refusal)
            self._spend(call)

    def charge(self, cost: Usage) -> None:
        with self.run.lock, self.scope.shared_locks():
            self._spend(cost)

    def _spend(self, cost: Usage) -> None:
        self.span._own_usage += cost
        for meter in self.scope.meters:
            meter.spent += cost

    def write(self, *, commit: bool) -> None:
        if self.run.record.store is not None:
            self.run.record.write([frame.span for frame in self.line()], commit=commit)
