"""What happens around every call of a pattern's `run`.

`pattern.run` gives a `BoundRun`. Called inside a run, that makes a child span (`run_span`). Called
outside any, it starts a run (`attempt`). This is how a plain subclass is traced, budgeted and
resumed with no code for it.

The rule: a pause or a stop unwinds the stack as an exception, and only the outermost call turns it
into a result.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import attrs

from brain._runtime import people as decisions
from brain._runtime import result as outcome
from brain._runtime.budget import Halt, Stop
from brain._runtime.deliveries import hand_to, text_for
from brain._runtime.events import announce, log_listeners
from brain._runtime.frame import (
    CURRENT,
    INHERIT,
    MAX_DEPTH,
    Frame,
    Scope,
    current_frame,
    is_built_in,
)
from brain._runtime.ledger import reopen_failures
from brain._runtime.record import CANCELLED, Record
from brain._runtime.result import PatternResult
from brain._runtime.spending import notice_used_up
from brain._runtime.threads import in_thread
from brain._runtime.work import Work
from brain._values.checks import describe, wrong_type
from brain._values.messages import Value
from brain._values.plain import digest
from brain._values.recipe import Remembered
from brain._values.span import DONE, Span
from brain._values.task import Filled, Task, read_task
from brain.errors import (
    ConfigError,
    PatternError,
    RejectedError,
    StoreError,
    WrongTypeError,
)

_SHALLOW = 16  # levels of nesting that surely fit on the stack


class Ended(PatternError):
    """Ends the `run` that it is raised in, which then gives `.result`."""


def pattern_name(pattern: object) -> str:
    name = getattr(pattern, "name", None)
    return name if name and isinstance(name, str) else type(pattern).__name__


def checked_task(name: str, given: object) -> str:
    if (task := read_task(given)) is None:
        fix = "Convert it to a str, or give an attrs, dataclass, msgspec or pydantic value."
        if isinstance(given, PatternResult):
            fix = "Pass its .answer."
        elif isinstance(given, os.PathLike | bytes | list | tuple):
            fix = 'For a file, write ["What is this?", Attachment(file)].'
        shown = type(given).__name__ if isinstance(given, bytes | list | tuple) else describe(given)
        raise WrongTypeError(f"The task for {name} must be text, got {shown}. {fix}")
    return task


def checked_result(name: str, result: object) -> PatternResult:
    if not isinstance(result, PatternResult):
        fix = "Return PatternResult(answer=...)."
        if hasattr(result, "__await__"):
            getattr(result, "close", lambda: None)()
            fix = "Write run() as a plain function; async callers use `await pattern.arun(...)`."
        raise wrong_type(f"{name}.run() must return a PatternResult", result, fix)
    if not isinstance(result.answer, str):
        advice = "Give other data as PatternResult(value=...)."
        raise wrong_type(f"The answer of {name} must be text", result.answer, advice)
    return result


NO_TASK: Any = object()


class Runnable(Remembered):
    """All that the runtime knows of a pattern."""

    _is_shared = True  # `detached` leaves it as it is
    _stands_for: Any = None  # only `Changed` has this method. It gives the child to run instead

    if TYPE_CHECKING:

        def run(self, task: str, **kwargs: Any) -> PatternResult: ...
        def as_tool(self, name: str | None = None, description: str | None = None) -> Any: ...

    else:
        # The span is made on lookup, and not in the method, so that `super().run()` makes none.
        def __getattribute__(self, name):
            found = object.__getattribute__(self, name)
            return BoundRun(self, found) if name == "run" else found

    def _begin_run(self, call: Call) -> PatternResult:
        """Be the outermost pattern of a new run. Only a Runner does this differently."""
        if call.kwargs:
            self._check_keywords(call.kwargs)
        return attempt(Record(None, call.task, call.kwargs), call)

    def _own_scope(self, parent: Frame, kwargs: dict[str, Any]) -> Scope | None:
        """What this pattern puts in force for its subtree. Only a Runner has any."""
        return None

    def _undo_abandoned(self, frame: Frame, error: BaseException | None) -> BaseException | None:
        """Called as its body ends, in a run that has a Saga. Gives the error to go on with."""
        return error

    def _use_store(self, store: Any) -> None:
        """Called when a Runner that has a store is put around this pattern, at any depth."""

    def _check_keywords(self, kwargs: dict[str, Any], handed_on: bool = False) -> None:
        """Refuse keywords of `run` that would be ignored. `handed_on` if a pattern gave them."""


class Giving(Protocol[Value]):
    """For a type checker: a pattern, by the type of value that its `run` gives."""

    _is_shared: bool

    def run(self, *args: Any, **kwargs: Any) -> PatternResult[Value]: ...


class BoundRun:
    """`pattern.run`: the method, joined to the current run."""

    __slots__ = ("__wrapped__", "_origin", "_pattern")

    def __init__(self, pattern: Runnable, method: Callable[..., Any]) -> None:
        self._pattern = pattern
        self.__wrapped__ = method
        # So that `pool.submit(child.run, task)` stays in the run, though its thread has no context.
        self._origin = current_frame()

    def __call__(self, /, task: str = NO_TASK, *args: Any, **kwargs: Any) -> PatternResult:
        return self.call(self._find_task(kwargs) if task is NO_TASK else task, args, kwargs)

    def call(
        self, task: str, args: tuple[Any, ...], kwargs: dict[str, Any], scope: Scope | None = None
    ) -> PatternResult:
        parent = current_frame() or self._frame_of_sender()
        call = Call(self._pattern, self.__wrapped__, task, args, kwargs, scope)
        if parent is not None:
            record = parent.run.record
            if (own := kwargs.keys() - record.kwargs.keys()) and not record.is_before_owners:
                given = {name: kwargs[name] for name in own}
                self._pattern._check_keywords(given, handed_on=parent.pattern is not None)
            try:
                if self._pattern._stands_for is not None:
                    return self.__wrapped__(task, *args, **kwargs)  # type: ignore[no-any-return]
                return call(parent)
            except Stop as stop:
                if parent.helpers is None or parent.helpers.stopped is None:
                    raise
                return PatternResult(ok=False, error=str(stop), stop_reason=stop.reason)
        call.task = checked_task(pattern_name(self._pattern), task)
        try:
            return self._pattern._begin_run(call)
        except ConfigError as error:
            error.__traceback__ = _users_frames(error.__traceback__)
            raise

    def _frame_of_sender(self) -> Frame | None:
        """The frame in which this method was looked up, if another thread now calls it."""
        origin = self._origin
        if origin is None or (origin.run.pid != os.getpid() and origin.run.record.store):
            return None
        return None if origin.closed and origin.thread == threading.get_ident() else origin

    def _find_task(self, kwargs: dict[str, Any]) -> Any:
        """The first parameter may have a default, or another name than `task`."""
        first = next(iter(inspect.signature(self.__wrapped__).parameters.values()), None)
        if first is not None and (first.name in kwargs or first.default is not first.empty):
            return kwargs.pop(first.name, first.default)
        raise WrongTypeError(f'{pattern_name(self._pattern)}.run() needs a task: run("...").')

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__wrapped__.__doc__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundRun) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._pattern, "run")

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


@attrs.define(eq=False, repr=False)
class Call:
    """One call of a pattern's `run`, ready to be made below any frame."""

    pattern: Runnable
    method: Callable[..., Any]
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: Scope | None = None

    def __call__(self, parent: Frame) -> PatternResult:
        return result_of(self.span(parent, pattern_name(self.pattern)), parent)

    def span(self, parent: Frame, name: str, handover: Any = INHERIT) -> Span:
        scope = own = self.pattern._own_scope(parent, self.kwargs)
        if self.scope is not None:
            scope = self.scope if own is None else self.scope.narrowed(own)
        return run_span(
            parent,
            self.pattern,
            name,
            lambda task: self.method(task, *self.args, **self.kwargs),
            self.task,
            scope,
            handover,
            # The outermost Runner is how a run was started, not a part of what it does.
            in_place=own is None or parent.span.kind != "run",
        )


def method_of(pattern: Runnable) -> Callable[..., Any]:
    """The pattern's `run` as its author wrote it."""
    return object.__getattribute__(pattern, "run")  # type: ignore[no-any-return]


def run_span(
    parent: Frame,
    pattern: object,
    name: str,
    body: Callable[[str], object],
    task: str,
    scope: Scope | None,
    handover: Any,
    in_place: bool = True,
    target: object = None,
) -> Span:
    """Run `body` as a child of `parent`, unless it is on record, and give its finished span.

    A failure of the body is left in the span. For a function step `pattern` is None, and `target`
    is the function. `scope` is what to put in force for it, beyond what already is.
    """
    match_key = given = None
    as_handed = task
    if type(task) is not str:
        task = checked_task(name, task)
        given = task if isinstance(task, Task) else None
        match_key = digest(task.fields) if isinstance(task, Filled) else None
        task = str.__str__(task)
    span = parent.next("pattern", name, task, match_key)
    if span._state == DONE:
        return span
    frame = Work(parent, span)
    frame.pattern, frame.handover = pattern, handover
    if given is not None:
        frame.given = given
        if given.attachments:
            frame.run.has_attachments = True
            span._note(attachments=list(given.attachments))
    if scope is not None:
        _enter_scope(frame, scope)
    if frame.scope.tries:
        frame.function = target
    try:
        with frame:
            if pattern is not None and in_place:
                _check_depth(frame)
            frame.in_place = in_place
            if frame.scope.listeners:
                announce(frame)
            if scope is not None:
                notice_used_up(frame, scope.meters)
            task = span.task
            if frame.run.has_history:
                task = hand_to(frame, target if pattern is None else pattern, as_handed)
                if frame.run.record.origin.client and not is_built_in(pattern):
                    span._note(own_code=True)
            elif pattern is not None and getattr(pattern, "_begins_chat", False):
                task = frame.handed = Task(task)
            try:
                if span._is_resumed and frame.run.has_sagas:
                    _stop_if_given_up(frame)
                if frame.depth > _SHALLOW and _stack_is_short():
                    result = in_thread(functools.partial(body, task))
                else:
                    result = body(task)
            except Ended as ended:
                result = ended.result
            except BaseException as error:
                if pattern is None and isinstance(error, RejectedError):  # of the step's tool call
                    result = PatternResult.from_error(error)
                elif (ending := _undo_abandoned(frame, error)) and ending is not error:
                    raise ending from None
                else:
                    raise
            # A function step makes its own result. A pattern's may be a child's, or shared.
            span._result = result if pattern is None else outcome.copy(checked_result(name, result))
            if frame.delivery is not None:
                span._result.answer = text_for(None, span._result.answer)
            if frame.run.has_sagas:
                _undo_abandoned(frame, None)
    except Exception as error:
        if span.exception is not error:
            raise
    return span


def _undo_abandoned(frame: Frame, error: BaseException | None) -> BaseException | None:
    if frame.run.has_sagas and isinstance(frame.pattern, Runnable):
        return frame.pattern._undo_abandoned(frame, error)
    return error


def _stop_if_given_up(frame: Frame) -> None:
    """Work whose calls have been undone, or are to be, must not go on as if they stood."""
    meter = frame.meters[0] if frame.meters else None
    if frame.parent.span.kind == "run" and frame.run.record.is_cancelled:
        raise Stop(meter, "cancelled", CANCELLED)
    for entry in frame.span._entries:
        if stop := (entry._notes.plan or {}).get("stop"):
            raise Stop(meter, stop[0], stop[1])


def _check_depth(frame: Frame) -> None:
    frame.depth += 1
    if frame.depth > (limit := frame.scope.max_depth or MAX_DEPTH):
        raise ConfigError(
            f"Patterns are nested more than {limit} deep, at {frame.span.name}. Look for a pattern "
            "that runs itself without end, or raise Runner(max_depth=)."
        )


def _stack_is_short() -> bool:
    """Deep nesting can reach Python's recursion limit before ours. A new thread has a new stack."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        return False
    return True


def result_of(span: Span, caller: Frame) -> PatternResult:
    """What a direct call of `run` gives: the result, or the exception."""
    if span.exception is not None:
        raise span.exception
    if caller.span.kind == "run":
        return outcome.copy(span._result)
    return outcome.for_users_code(caller.run.record.lend, {}, span._result)


def _enter_scope(frame: Frame, scope: Scope) -> None:
    """Put a Runner's scope in force. Its budgets start from what earlier attempts have spent."""
    span = frame.span
    timed = any(meter.budget.seconds is not None for meter in scope.meters)
    waited = sum(map(_waited, span._entries)) if timed else 0.0
    if timed and span._is_resumed:
        span._note(idle=span._notes.idle + max(0.0, frame.run.clock() - span.start - span.seconds))
    for meter in scope.meters:
        meter.start(span.usage, frame.run.clock() - span.start - waited - span._notes.idle)
        if meter.budget.tool_errors is not None:
            meter.tool_errors = sum(each._is_tool_error for each in span._everything())
    if scope.tries:  # a try keeps its id, though new code may have put another child before it
        span._note(try_id=span._notes.try_id or scope.tries[-1].id)
        scope = attrs.evolve(scope, tries=(scope.tries[-1]._replace(id=span._notes.try_id),))
    frame.scope = frame.scope.narrowed(scope)
    if frame.parent.span.kind != "run":  # the outermost Runner's stop leaves the run open
        frame.meters = scope.meters
        for meter in scope.meters:
            meter.is_inner = True


def _waited(span: Span) -> float:
    return span._notes.waited + sum(_waited(entry) for entry in span._entries)


_IN_PROGRESS: set[Frame] = set()


def any_in_progress() -> bool:
    """Whether this process is working on a run, in any thread."""
    return bool(_IN_PROGRESS)


def _after_fork() -> None:
    """A stored run has one writer, so a process that is forked inside one takes no part in it."""
    if (frame := current_frame()) is None:
        _IN_PROGRESS.clear()
    elif frame.run.record.store is not None:
        CURRENT.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def using_store() -> Iterator[None]:
    """A store's failure in here stops the run. If it only failed a child, that might be retried."""
    try:
        yield
    except StoreError as error:
        if isinstance(error, ConfigError) or not (frame := current_frame()) or not frame.in_run:
            raise
        raise frame.run.meter.stop("error", str(error), error) from None


def attempt(record: Record, call: Callable[[Frame], PatternResult]) -> PatternResult:
    """Run the outermost pattern, by `call`, against what `record` has of it."""
    if record.final is not None:
        return record.final
    if record.root is not None and record.root._state == DONE and record.root.exception is None:
        record.end(record.root._result, None)  # its process may have died before storing that
        return _resumable(outcome.copy(record.root._result), record)
    record.check_context()
    frame, outside = Frame.outermost(record, log_listeners() + record.listeners), CURRENT.get()
    try:
        try:
            _IN_PROGRESS.add(frame)
            record.wakes = {}
            record.begin(frame.run.meter)
            result = call(frame)
        except Halt as halt:
            if isinstance(halt.cause, StoreError):
                raise halt.cause from None
            result = _result_of_halt(frame, halt)
            if record.is_cancelled:  # its earlier questions need no answer
                result.pending = record.pending()
                result.error = (
                    outcome.waiting_text(result.pending) if result.pending else result.error
                )
    except BaseException as error:
        if not isinstance(error, Exception):  # Ctrl-C may have come where no frame could see it
            frame.run.meter.stop("cancelled", "The run was interrupted.")
        record.end(None, error)
        if isinstance(error, KeyboardInterrupt):
            _name_run_in(error, record)
        raise
    finally:
        try:
            CURRENT.set(outside)
            _IN_PROGRESS.discard(frame)
        finally:
            _IN_PROGRESS.discard(frame)  # again, in case Ctrl-C cut that short
    record.end(result, None)
    return _resumable(result, record)


def record_of(paused: object) -> Record:
    if not isinstance(paused, PatternResult):
        advice = "To resume by id, use a Runner."
        raise wrong_type("resume() takes the result that run() gave", paused, advice)
    if not isinstance(paused._record, Record):
        raise ConfigError(
            f"This result ({paused.stop_reason}) holds no run to go on with. Pass the unfinished "
            "result that the outermost run() gave, not a copy or a child's. A stored run is "
            "resumed by a Runner with that store=."
        )
    return paused._record


class Resumption(NamedTuple):
    """What a caller says on resuming a run. `Runner.resume` describes each part."""

    decision: Any = None
    answers: Mapping[str, Any] | None = None
    by: str | None = None
    retry_failed: bool = False


def go_on(
    pattern: Runnable, record: Record, said: Resumption, scope: Scope | None = None
) -> PatternResult:
    """Take the decisions, then make another attempt at a run that the caller owns."""
    if record.final is not None:
        return record.final
    if said.retry_failed or not record.is_over:
        record.check_context()
    # If a store fails here, the attempt stops on that at once.
    with contextlib.suppress(Stop):
        if not record.is_cancelled or record.pending():
            decisions.apply(record, said.decision, said.answers, said.by)
        if said.retry_failed:
            record.rewrite(reopen_failures(record.tree))
    return attempt(record, Call(pattern, method_of(pattern), record.task, (), record.kwargs, scope))


def _name_run_in(interrupt: KeyboardInterrupt, record: Record) -> None:
    """Name the run. A notebook shows that line in place of the traceback."""
    line = f"Run {record.id!r} was interrupted."
    if record.store is not None:
        line += f" Its finished steps are kept. Go on with runner.resume({record.id!r})."
        interrupt.add_note(line)
    vars(interrupt)["_render_traceback_"] = [line].copy


def _result_of_halt(frame: Frame, halt: Halt) -> PatternResult:
    root = frame.run.record.root
    if root is not None and root._result is not None and root._state != DONE:
        return outcome.copy(root._result)
    return PatternResult(  # stopped before the pattern began, or before its end was kept
        ok=False,
        error=str(halt),
        stop_reason=halt.reason,
        exception=halt.cause,
        usage=frame.run.meter.spent,
        run_id=frame.run.id,
    )


def _resumable(result: PatternResult, record: Record) -> PatternResult:
    """With no store, the result itself holds the record that `resume` needs."""
    if record.store is None and (record.decisions or not result.ok):
        result._record = record
    return result


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A wrong set-up is explained by its message. The frames of the library would only bury it."""
    entries = []
    while traceback is not None:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith("brain."):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
