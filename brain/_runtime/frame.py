"""Where a run is: the frame of the span in progress, and what the Runners above it put in force.

A `Span` is what a piece of work leaves behind. Its `Frame` is what it needs while it runs, and is
never stored. The current frame is a context variable, which is how plain Python code finds its run.

The rule: every piece of work gets its span from `Frame.next`. That is the one place where a stop is
noticed before new work starts, and where a resume is matched against the record.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import attrs

from brain._runtime.budget import Halt, Meter, Pause, Stop
from brain._runtime.past import Diverged, Past, Position, has_steps
from brain._runtime.record import BatchRow, Origin, Record
from brain._runtime.result import PatternResult
from brain._runtime.state import State
from brain._values.messages import History, Message
from brain._values.plain import digest
from brain._values.span import DONE, HIDDEN, HOOKED, RUNNING, Span
from brain._values.task import Handover, Task
from brain._values.usage import NOTHING
from brain.errors import ChangedCodeError

Permit = Callable[[str, dict[str, Any]], str]

Listener = Callable[[Any], object]  # it is given each `Event`

MAX_DEPTH = 64
MAX_THREADS = 1024
_MAY_SPEND = ("pattern", "model", "tool", "once", "retrieval", *HOOKED)  # kinds of step
_LONGEST_WAIT = 86_400.0  # seconds; a lock cannot wait for ever with a timeout
_HEAP = 64 << 20  # bytes of address space that glibc sets aside for a thread's heap


@attrs.define(eq=False, repr=False)
class Scope:
    """What the Runners above a piece of work have put in force. It is never changed.

    Each tuple runs from the outermost Runner to the innermost.
    """

    meters: tuple[Meter, ...] = ()
    listeners: tuple[Listener, ...] = ()
    permits: tuple[Permit, ...] = ()
    slots: tuple[threading.Semaphore, ...] = ()  # one for each `max_concurrency`
    context: Any = None
    max_depth: int | None = None
    threads: threading.Semaphore | None = None  # counts the worker threads that may yet start
    around_model: tuple[Callable[..., Any], ...] = ()
    around_tool: tuple[Callable[..., Any], ...] = ()
    cache: Any = None  # the innermost Runner's
    batch_row: BatchRow | None = None
    row_number: int = 0  # these two tell apart the runs that a batch makes of one task
    repeat: int = 0
    origin: Origin | None = None  # what a server knows of a run that it starts
    rivals: tuple[str, str] | None = None  # and the `Record.rivals` of that run
    on_open: Callable[[Any], None] | None = None  # a server is given the record, once it owns that
    tries: tuple[Any, ...] = ()  # each `Try` that this work is part of
    throttle: Any = None  # in a batch that finds its providers' limits, its `Throttle`
    waves: Any = None  # in a batch that uses the providers' batch APIs, its `Waves`

    def narrowed(self, inner: Scope) -> Scope:
        """This scope with an inner one added. Limits add up, and of settings the inner wins."""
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
            tries=self.tries + inner.tries,
            throttle=inner.throttle or self.throttle,
            waves=inner.waves or self.waves,
        )

    def stopped(self, in_flight: bool = False, is_acting: bool = False) -> Stop | None:
        """The outermost stop in force.

        A spent budget lets a call that is `in_flight` finish, and a race one that `is_acting`.
        """
        for meter in self.meters:
            if meter.deadline is not None:
                meter.check_clock()
            if meter.stopped is None or (is_acting and meter.lets_effects_end):
                continue
            if not (in_flight and meter.stopped.reason == "budget"):
                return meter.stopped.again()
        return None

    def time_left(self) -> float | None:
        times = (meter.time_left() for meter in self.meters)
        return min((left for left in times if left is not None), default=None)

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
INHERIT: Any = object()  # for a handover: whichever came with the same task from above


def current_frame() -> Frame | None:
    """The frame in progress. A thread or task that has outlived its frame is in no run."""
    frame = CURRENT.get()
    return None if frame is None or (frame.closed and frame.halt is None) else frame


def model_frame() -> Frame | None:
    """The frame of the model call that is being made, if it is part of a run."""
    frame = current_frame()
    return frame if frame and frame.span.kind == "model" else None


def is_built_in(pattern: object) -> bool:
    return type(pattern).__module__.startswith("brain.")


def thread_allowance(most: int) -> threading.Semaphore:
    """Counts the threads that branches may start."""
    return threading.Semaphore(threads_allowed(most))


def threads_allowed(most: int) -> int:
    """`most`, or fewer under `ulimit -v` or `-d`.

    A thread sets aside address space for its stack, and for a heap of its own while the C library
    has more of those to give. Half of such a limit is left for the work itself.
    """
    if sys.platform == "linux":
        import resource

        limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        if room := min((soft // 2 for soft, _ in limits if soft > 0), default=0):
            threading.stack_size(asked := threading.stack_size())  # reading it also resets it
            stack = asked or max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 << 20)
            heaps = int(os.environ.get("MALLOC_ARENA_MAX") or 8 * (os.cpu_count() or 1))
            most = min(most, max(room // (stack + _HEAP), (room - heaps * _HEAP) // stack))
    return most


class Run:
    """One attempt at a run: from `run` or `resume` to the result. All its frames share it."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.id, self.pid = record.id, os.getpid()
        self.lock = threading.Lock()
        self.meter = Meter()
        # These two spare a run that has no attachments, or is in no chat, from looking for any.
        self.has_attachments = self.has_history = False
        self.is_overspent = False  # whether `Meter.check_outside` may refuse a step
        self.replayed: list[Span] = []  # spans whose changes `state` has yet to restore
        # Each of these is made when it is first needed.
        self.state: State | None = None
        self.marks: dict[str, dict[str, None]] | None = None
        self.has_turns: bool | None = None  # whether it has written a turn or a lesson
        self.samples: set[str] | None = None  # the keys of the cached replies that it has used
        self.prompts: set[tuple[str, ...]] | None = None  # those sent to providers' batches
        self.threads: threading.Semaphore | None = None
        self.ledger: Any = None  # the `Ledger` of its effects
        self.takers: dict[str, dict[str, Any]] | None = None  # the waits that have each event
        self.steering: dict[str, dict[str, Any]] | None = None  # the readings of each message
        self.may_start = record.may_start
        self.inbox_read = 0.0  # when a branch that lingers last looked for news
        root = record.root
        self.has_sagas = root is not None and root._notes.has_sagas
        self.meter.start(root.usage if root else NOTHING, 0)
        # The clock goes on from where the last attempt left it.
        self.epoch = time.perf_counter() - (root.start + root.seconds if root else 0)

    def clock(self) -> float:
        return time.perf_counter() - self.epoch


class Frame:
    """The working state of one span."""

    # The defaults live on the class, because a frame is made for every step.

    # What it was given.
    pattern: object = None  # the one whose `run` this is, if it is a pattern's
    function: object = None  # that of a function step, if it is in a try
    given: Task | None = None  # its task, if that is more than text
    handover: Handover | None = INHERIT
    meters: tuple[Meter, ...] = ()  # budgets whose stop becomes this span's failed result
    stops_children: tuple[Meter, ...] = ()  # budgets whose stop becomes a child's failed result
    is_read_by_model = False  # it is a tool call whose result goes straight to a model
    in_place = True  # whether its name is part of `place`
    working: dict[Span, float] | None = None  # of a branch: until when each counts as at work
    woken: dict[Span, float] | None = None  # in a race: when what each goes on from had happened
    answer_from_store: Any = None  # of a call in a provider's batch: it stands in for the server

    # How far its body has come.
    past: Past | None = None  # in a resume, the recorded entries that it has not reached
    counted: dict[object, int] | None = None  # see `count`
    conversation: tuple[History | None, tuple[Message, ...] | None] | None = None  # last sent
    progress: Callable[[], PatternResult] | None = None  # what to show if it is paused or stopped
    answer_follows = False  # what its children or model calls now give is its own answer
    in_base_run = False  # its `run` has called that of a base class, which has not yet returned
    announced = False  # the listeners have heard of its start

    # How it ends.
    halt: Halt | None = None  # once set, this frame can do nothing but unwind
    safe_halts: type[Halt] | tuple[()] = ()  # these leave no doubt about its side effect
    helpers: Meter | None = None  # stops the body's own threads when the body ends
    to_settle: tuple[Callable[[], None], ...] = ()  # each books a call's cost with a budget
    at_end: tuple[Callable[[BaseException | None], None], ...] = ()  # told how its body ended
    ending = False  # its body has returned or raised
    closed = False  # and its span is filled in

    # In a chat. `deliveries.py` explains these.
    delivery: Any = None  # the `Delivery` that says which earlier turns it may see
    handed: str | None = None  # a chat's task, as an object that shows whether it was changed
    places: Callable[[object], str | None] | None = None  # where each part is in its pattern
    screens: tuple[tuple[str, Callable[[str, bool], bool | None]], ...] = ()  # checks of old turns
    holds_turns = False  # its children's turns are not shown to others until it has decided

    def __init__(self, parent: Frame, span: Span) -> None:
        self.parent = parent
        self.span = span
        self.run: Run = parent.run
        self.scope: Scope = parent.scope
        self.depth: int = parent.depth
        self.thread = threading.get_ident()
        self.counts: dict[str, int] = {}  # of its entries, by name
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
        """Prepare to meet the span's recorded entries again, from the first."""
        entries, self.span._bookmark = self.span._entries, None
        self.past = Past(entries, range(len(entries)))
        for entry in entries:
            self.counts[entry.name] = max(self.counts.get(entry.name, 0), entry._occurrence + 1)

    def recorded(self) -> Past | None:
        """Its `past`. A body that has not used its bookmark by now starts from its top."""
        if self.span._bookmark is not None:
            self._recall()
        return self.past

    def _helpers(self) -> Meter:
        """The meter of the work that this body does in threads of its own."""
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

    def upwards(self) -> Iterator[Frame]:
        """This frame and those above it, as far as the outermost pattern's."""
        frame = self
        while frame.span.kind != "run":
            yield frame
            frame = frame.parent

    def line(self) -> list[Frame]:
        """The frames from the outermost pattern's down to this one."""
        return [*self.upwards()][::-1]

    @property
    def in_run(self) -> bool:
        """False for a lone model or tool call, which has no caller to hand a pause to."""
        return self.line()[0].span.kind == "pattern"

    @property
    def in_effect(self) -> bool:
        """Whether this is inside a side effect that is under way, and must not be repeated."""
        return any(f.span._tries and f.span._state == RUNNING for f in self.upwards())

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(frame.span.name for frame in self.line() if frame.span.kind not in HIDDEN)

    @property
    def place(self) -> str:
        """Where this is in the run. It is the same after a resume."""
        return digest([(f.span.name, f.span._occurrence) for f in self.line() if f.in_place])

    def handed_over(self) -> Handover | None:
        """A handover is for one task. It reaches down through patterns that pass that task on."""
        task = None
        for frame in self.upwards():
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
            self.run.threads = self.run.threads or thread_allowance(MAX_THREADS)
        return self.scope.threads or self.run.threads

    def check(self, *, in_flight: bool = False) -> None:
        """Unwind if this work was paused or stopped."""
        if self.halt is None:
            self.halt = self.scope.stopped(in_flight)
        if self.halt is not None:
            raise self.halt

    def sleep(self, seconds: float) -> None:
        """Block, but no longer than this work lasts. Nothing is recorded."""
        woken, end = threading.Event(), time.monotonic() + seconds
        with self.scope.waking(woken.set):
            self.check(in_flight=True)
            while (left := end - time.monotonic()) > 0:
                deadline = self.scope.time_left()
                woken.wait(min(left, _LONGEST_WAIT if deadline is None else deadline + 0.001))
                self.check(in_flight=True)

    @contextlib.contextmanager
    def deadlines_paused(self, but: tuple[Meter, ...] = ()) -> Iterator[None]:
        """The time in this block counts against no `seconds`, `but` these and a batch's total."""

        def count(change: int) -> None:
            with self.run.lock:
                for meter in self.scope.meters:
                    if meter not in but:
                        meter.pause_clock(change)

        count(+1)
        try:
            yield
        finally:
            count(-1)

    def check_while_waiting(self) -> None:
        """As `check`, in a wait for this step's body. An effect that is cut off leaves a doubt."""
        self.halt = self.halt or self.scope.stopped(True, is_acting=self.span._state == RUNNING)
        if self.halt is not None:
            raise self.halt

    def next(
        self,
        kind: str,
        name: str,
        task: str,
        match_key: str | None = None,
        *,
        by_place: bool = False,
    ) -> Span:
        """The span for the next piece of work here. If it is DONE, it is the recorded one.

        Args:
            kind: See `Span`.
            name: The name of the pattern, model or tool.
            task: What goes in.
            match_key: What a resume compares in place of `task`.
            by_place: A resume may match it by its place alone, though its task has changed.
        """
        own_thread = threading.get_ident() == self.thread
        if not own_thread and (stop := self._helpers().stopped) is not None:
            raise stop.again()
        if self.halt is not None or self.scope.stopped() is not None:
            self.check()
        if self.run.state is not None:
            self.run.state.check(self)
        span = Span(kind, name, task, time.perf_counter() - self.run.epoch)
        span._match_key, span._any_order = match_key, by_place or not own_thread
        with self.run.lock:
            if self.span._bookmark is not None:  # as `recorded`, without a call for every step
                self._recall()
            try:
                if self.past and (resumed := self.past.resume(span, by_place, own_thread)):
                    if resumed._state == DONE or resumed.kind == "fork":
                        self.restore([resumed])
                    else:
                        self._admit(resumed)
                    return resumed
            except Diverged as change:
                self.halt = self.diverged(str(change))
                raise self.halt from None
            if self.run.may_start is not None or self.run.is_overspent:
                self._admit(span)
            span._occurrence = self.counts.get(name, 0)
            self.counts[name] = span._occurrence + 1
            self.span._entries.append(span)
        return span

    def _admit(self, span: Span) -> None:
        """Pause or stop here, if this unfinished step may not start."""
        run, allows = self.run, self.run.may_start
        if span.kind in ("fork", "branch"):
            return
        if allows and not allows(self, span):
            self.halt = Pause("It was left to go on later.")
            raise self.halt
        is_new_work = run.is_overspent and span.kind in _MAY_SPEND and not has_steps(span._entries)
        if is_new_work and not any(above.span.kind == "undo" for above in self.upwards()):
            try:
                for meter in self.scope.meters:
                    meter.check_outside()
            except Stop as stop:
                self.halt = stop
                raise

    def replays_spend(self, span: Span) -> bool:
        """Whether an earlier attempt has counted this spend. Call it with the run's lock held.

        Plain code that runs again, after a crash or a failure, has paid again. But a branch is
        entered by every resume, though it had finished.
        """
        if (past := self.recorded()) is None or not (past.had_steps or self.span.kind == "branch"):
            return False
        return past.resume(span, by_place=False, own_thread=False) is not None

    def state(self) -> State:
        with self.run.lock:
            self.run.state = self.run.state or State(self, current_frame)
        return self.run.state

    def restore(self, spans: list[Span]) -> None:
        """Put back what the finished steps in these spans had done to the run's `state`."""
        self.run.replayed += spans
        if self.run.state is not None:
            self.run.state.now(self)

    def error_if_steps_skipped(self, error: BaseException | None = None) -> Stop | None:
        """The stop to raise if the body has ended without reaching all of its recorded work."""
        try:
            if (past := self.recorded()) is not None:
                past.check_all_reached(error)
        except Diverged as change:
            return self.diverged(str(change))
        return None

    def skip_to_bookmark(self) -> Any:
        """Go on from where this body paused, and give its state there. None if it cannot."""
        position: Position | None = self.span._bookmark
        if position is None or not position.is_for(self.pattern):
            return None
        self.past, self.span._bookmark = Past(self.span._entries, position.places), None
        self.counts, self.counted = {**position.counts}, {**position.counted}
        self.conversation, self.at_end = position.conversation, position.at_end
        self.run.replayed += self.past.skipped()
        if position.changes or self.run.state is not None:
            self.state().skip(self, *position.changes or ([],))
        return position.state

    @contextlib.contextmanager
    def bookmark(self, state: Any) -> Iterator[None]:
        """If this block pauses, note on the span where the body stood when the block began."""
        past, conversation = self.past or Past([], ()), self.conversation
        entries, reached = len(self.span._entries), len(past.reached)
        counted = {**(self.counted or {})}
        changes = self.run.state and self.run.state.progress(self)
        try:
            yield
        except Pause:
            new = range(entries, len(self.span._entries))
            places = sorted([*past.reached[reached:], *past.unreached(), *new])
            made_by, self.run.record.bookmarked = Position.identify(self.pattern), True
            frame = self.counts, counted, conversation, self.at_end
            self.span._bookmark = Position(made_by, state, places, changes and changes(), *frame)
            raise

    def diverged(self, change: str) -> Stop:
        """Stop the run, because its code no longer does what is on record."""
        where = f"In {' > '.join(self.path)}" if self.path else "At its start"
        message = (
            f"The code has changed since run {self.run.id!r} began. {where}, {change}. "
            "Resume it with the earlier code, put the change under changed() or Changed, or start "
            "a new run."
        )
        return self.run.meter.stop("error", message, ChangedCodeError(message))

    def skip_recorded_steps(self) -> None:
        """Its body will not run again, so it need not reach the steps that it has on record.

        What it and they had done to the run's `state` is kept.
        """
        if self.past is not None:
            self.past.make_rest_optional()
        unfinished = (span for span in self.span._everything() if span._state != DONE)
        if changes := [change for span in unfinished for change in span._changes]:
            self.run.replayed += self.span._entries
            self.state().skip(self, changes)

    def write(self, *, commit: bool) -> None:
        if self.run.record.store is not None:
            self.run.record.write([frame.span for frame in self.line()], commit=commit)


# Marks: facts that hold for a whole run once any branch has come upon them.
#
# Each is kept on a span, so that a resume finds it again.


UNTRUSTED = "untrusted"  # text from this source has been read
ALWAYS = "always"  # a person has approved every call of this tool
REMINDED = "reminded"  # the reminder for the question with this id has been sent


def marks(frame: Frame, kind: str) -> list[str]:
    """The run's marks of one kind, in the order that they were made."""
    with frame.run.lock:
        return list(_every_mark(frame).get(kind, ()))


def mark(frame: Frame, kind: str, text: str) -> None:
    """Make a fact known to the whole run, and keep it on this frame's span."""
    with frame.run.lock:
        _every_mark(frame).setdefault(kind, {})[text] = None
        if [kind, text] not in (own := frame.span._notes.marks):
            frame.span._note(marks=[*own, [kind, text]])


def _every_mark(frame: Frame) -> dict[str, dict[str, None]]:
    run = frame.run
    if run.marks is None:
        run.marks = {}
        for span in run.record.tree._everything():
            for kind, text in span._notes.marks:
                run.marks.setdefault(kind, {})[text] = None
    return run.marks
