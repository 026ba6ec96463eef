"""The `Runner`: what a run may use, and where it is kept.

It is a pattern, but the only one that may use the runtime directly, so it stands above the others.
"""

from __future__ import annotations

import copy
import datetime
import os
import threading
import weakref
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import attrs

from brain._runtime import people
from brain._runtime.budget import Budget, Meter
from brain._runtime.dispatch import (
    Call,
    Resumption,
    attempt,
    checked_task,
    go_on,
    pattern_name,
    record_of,
)
from brain._runtime.effects import once
from brain._runtime.events import (
    Event,
    Listener,
    polled,
    polled_async,
    run_async,
    stream,
    stream_async,
)
from brain._runtime.frame import Frame, Permit, Scope, current_frame, thread_allowance
from brain._runtime.ledger import check_inherited
from brain._runtime.record import STEERING, Record, exclusively, identity_of
from brain._runtime.waits import with_unread
from brain._values.checks import name as checked_name
from brain._values.checks import name_of
from brain._values.checks import tags as as_tags
from brain._values.messages import Reply, Request, ToolCall
from brain._values.plain import digest
from brain._values.span import Span
from brain.authoring import (
    Child,
    ChildLike,
    Converted,
    DeclaredPattern,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    StepLog,
    Value,
    checks,
    current_run,
    declared,
    setting,
)
from brain.authoring._pattern import checked_model
from brain.errors import (
    BrainError,
    ConfigError,
    StoreError,
    UnknownRunError,
    WrongTypeError,
)

if TYPE_CHECKING:
    from brain._work.worker import Stranded
    from brain.stores import RunInfo, Store
    from brain.stores._following import Follower
    from brain.stores._journal import Journal

    Place = str | os.PathLike[str] | Store

F = TypeVar("F")
Several = Converted[F | Iterable[F] | None, list[F]]
Tags = Mapping[str, str] | Callable[[Any], Mapping[str, str]]
AroundModel = Callable[[Request, Callable[[Request], Reply]], Any]
AroundTool = Callable[[ToolCall, Callable[[ToolCall], str]], Any]


def _checked_child(given: ChildLike) -> Any:
    return Child.listed([given])[0]


def _budget(given: Any) -> Any:
    return checks.function("budget", given, "context") if callable(given) else _fixed_budget(given)


def _fixed_budget(given: Any) -> Any:
    return checks.instance("budget must be a Budget(...)", given, Budget | None)


def _tags(given: Any) -> Any:
    return checks.function("tags", given, "context") if callable(given) else as_tags(given or {})


def _listeners(given: Any) -> list[Listener]:
    for each in given if isinstance(given, list | tuple) else [given]:
        if isinstance(each, type):
            name = each.__name__
            raise WrongTypeError(f"on_event got the class {name}. Pass an object: {name}().")
    return checks.functions("on_event", given, "event")


def _as_store(given: Place) -> Store:
    from brain.stores import Store

    return given if isinstance(given, Store) else Store(given)


@declared
class Runner(DeclaredPattern, Generic[Value]):
    """Run a pattern with a model, a budget, listeners and permissions for all below it.

    A Runner is a pattern, so it nests. An inner one narrows the budget or changes the model for
    its subtree; when its budget runs out, that is an ordinary failed result.

    Args:
        pattern: What to run.
        model: The model for every call below that names none.
        budget: The most that may be spent, over all threads and resumes. Or a function of the run's
            context that gives it, such as one for each tenant.
        store: Where the run is kept, so that any process can go on with it: a path,
            `sqlite:///path`, `postgresql://...` or what `open_store` gives.
        on_event: A function of an `Event`, or a list of them. It is called from any thread.
        permit: `f(tool_name, arguments)` gives `"allow"`, `"deny"` or `"ask"` for each tool call.
            If it raises, the call is denied. Of nested ones, the strictest wins.
        around_model: `f(request, proceed)` gives the `Reply` for each model call, as a rule by
            `proceed(request)`. Or a list of them. Those of outer Runners come first.
        around_tool: Likewise, `f(call, proceed)` gives the text for each tool call.
        cache: A path or URL, as for `store`, where replies are kept by their request.
        tags: `{name: text}`, by which the store finds the run. Or a function of its context.
        max_concurrency: The most model calls in flight at once, in each run.
        max_depth: How deep patterns may nest. By default 64.
        max_threads: The most threads for branches, in each run; more wait their turn. By default
            1,024.
        name: Its stored runs bear this name, and its workers take only those. By default its
            pattern's.

    >>> from brain.patterns import Agent, Budget, Loop
    >>> from brain.testing import ScriptedModel
    >>> model = ScriptedModel(["a", "b", "c"])
    >>> runner = Runner(Loop(Agent()), model=model, budget=Budget(model_calls=2))
    >>> result = runner.run("Go")
    >>> result.stop_reason, result.usage.model_calls
    ('budget', 2)
    """

    pattern: Converted[ChildLike[Value], Any] = setting(_checked_child)
    _: KW_ONLY
    model: ModelLike | None = setting(checked_model, default=None)
    budget: Budget | Callable[[Any], Budget | None] | None = setting(_budget, default=None)
    store: Converted[Place | None, Store | None] = setting(_as_store, default=None, optional=True)
    on_event: Several[Listener] = setting(_listeners, default=None)
    permit: Permit | None = setting(checks.function, "tool_name", "arguments", default=None)
    around_model: Several[AroundModel] = setting(
        checks.functions, "request", "proceed", default=None
    )
    around_tool: Several[AroundTool] = setting(checks.functions, "call", "proceed", default=None)
    cache: Place | None = None
    tags: Converted[Tags | None, Tags] = setting(_tags, default=None)
    max_concurrency: int | None = setting(checks.optional_cap, default=None)
    max_depth: int | None = setting(checks.optional_cap, default=None)
    max_threads: int | None = setting(checks.optional_cap, default=None)

    def settings_changed(self, names: Collection[str]) -> None:
        self._unfinished: _Unfinished = vars(self).get("_unfinished") or _Unfinished()
        if "cache" in names:
            self._cache = None if self.cache is None else _opened_cache(self.cache)
        if self.store is not None:
            from brain.authoring._settings import patterns_in

            for each in patterns_in(self.pattern):
                each._use_store(self.store)

    def run(
        self, /, task: str | Any, *, run_id: str | None = None, context: Any = None, **kwargs: Any
    ) -> PatternResult[Value]:
        """Run the pattern.

        Ctrl-C is as safe as a crash. For a stored run, the `KeyboardInterrupt` has a note that
        names the run and says how to go on.

        Args:
            task: What to do.
            run_id: A name for the run. By default a random one. If the store has this run already,
                it goes on, or gives its result; with another task, keyword or context, that is an
                error.
            context: Any object, for `current_run().context`. No store or model ever sees it.
            **kwargs: These go on to the pattern.
        """
        steps = StepLog(None, **kwargs)
        current_run().answer_follows()
        return steps.pass_on(steps.run(self.pattern, task))

    def resume(
        self,
        run_id_or_paused: str | PatternResult,
        decision: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        by: str | None = None,
        context: Any = None,
        retry_failed: bool = False,
    ) -> PatternResult[Value]:
        """Go on with a run that was paused or stopped. Finished work is not done again.

        Args:
            run_id_or_paused: The run's id, or its last result.
            decision: The answer to its one open question.
            answers: `{question_id: decision}`, for some or all of the open questions. An id covers
                its question's run, place, text and draft.
            by: Who decided.
            context: As for `run`. This process remembers it, and another must be given it again.
            retry_failed: Also try again the failures that the run ended on.

        Raises:
            ValueError: A decision is not valid. Nothing was changed, and the run still waits.
            RunBusyError: Someone else is working on this run.
        """
        said = Resumption(decision, answers, by, retry_failed)
        return self._resume(run_id_or_paused, said, context)

    async def aresume(
        self,
        run_id_or_paused: str | PatternResult[Any],
        decision: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        by: str | None = None,
        context: Any = None,
        retry_failed: bool = False,
    ) -> PatternResult[Value]:
        """`resume` in a thread, for async callers. Async tools run on the caller's loop."""
        said = Resumption(decision, answers, by, retry_failed)
        return await run_async(lambda scope: self._resume(run_id_or_paused, said, context, scope))

    def stream_resume(
        self,
        run_id_or_paused: str | PatternResult[Any],
        decision: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        by: str | None = None,
        context: Any = None,
        retry_failed: bool = False,
    ) -> Generator[Event, None, None]:
        """`resume`, as a stream of the events of the work that is left. The last has `.result`."""
        said = Resumption(decision, answers, by, retry_failed)
        return stream(lambda scope: self._resume(run_id_or_paused, said, context, scope))

    def astream_resume(
        self,
        run_id_or_paused: str | PatternResult[Any],
        decision: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        by: str | None = None,
        context: Any = None,
        retry_failed: bool = False,
    ) -> AsyncIterator[Event]:
        """`stream_resume`, for `async for`."""
        said = Resumption(decision, answers, by, retry_failed)
        return stream_async(lambda scope: self._resume(run_id_or_paused, said, context, scope))

    def start(
        self,
        /,
        task: str | Any,
        *,
        run_id: str | None = None,
        context: Any = None,
        at: datetime.datetime | float | None = None,
        **kwargs: Any,
    ) -> str:
        """Store a run for a worker to do, and give its id at once.

        Args:
            task: What to do.
            run_id: As for `run`. If the store has this run already, nothing new is started.
            context: What its `tags` are made of. No store keeps it, so the worker makes it again.
            at: Not before this `datetime` or Unix time.
            **kwargs: These go on to the pattern.
        """
        store, due = self._store_for("start"), None if at is None else unix_time(at)
        call = Call(self, self.run, checked_task(pattern_name(self), task), (), kwargs)
        new = self._new_record(_checked_id("run_id", run_id), context, call)
        new.origin = attrs.evolve(new.origin, is_queued=True, steps=self._steps_if_unnamed())
        journal = store._journal(new.id, self._run_name)
        journal.storable(getattr(new.task, "value", None), "the task", strict=True)
        for name, value in new.kwargs.items():
            journal.storable(value, f"{name}=", strict=True)
        has_tags = context is not None or not callable(self.tags)
        tags = self._tags_for(context) if has_tags else {}

        def start(runner: str, task: str, run_id: str | None, keywords: object) -> str:
            journal.enqueue(new, due, tags)
            return new.id

        return as_effect(start, self._run_name, new.task, run_id, kwargs)

    def work(
        self,
        *,
        context: Callable[[RunInfo], Any] | None = None,
        workers: int | None = None,
        executor: Any = None,
        until_idle: bool = False,
    ) -> None:
        """Do the runs of this Runner's name as they fall due, until SIGTERM or Ctrl-C.

        Those are the queued, the answered, the woken, and those that a dead worker has left. One
        that this code cannot go on with is set aside, with the reason.

        On either signal, each run finishes its step and is queued again. After SIGTERM it then
        returns, and after Ctrl-C it raises the interrupt.

        Args:
            context: `f(run_info)` makes each run's context.
            workers: The most runs at once. By default 16, or as many as the executor takes.
            executor: A `concurrent.futures.Executor` or a Dask `Client`. By default, threads.
            until_idle: Return when no run is due.
        """
        from brain._work.worker import Job, Worker

        self._store_for("work")
        checks.function("context", context, "run_info")
        workers = checks.optional_cap("workers", workers)
        Worker(Job(self, context), workers, executor).run(until_idle)

    def send(self, run_id: str | PatternResult[Any], name: str, value: Any = None) -> None:
        """Give a run a value for its `wait_for(name)`, now or later. A worker then goes on with it.

        Without a store, it reaches a run that this Runner holds, and you call `resume`.

        Raises:
            UnknownRunError: There is no such run.
            ValueError: The run is over or has had 1,000 events, or no store can keep the value.
        """
        self._send(run_id, checked_name("An event's name", name), value)

    def steer(self, run_id: str | PatternResult[Any], text: str) -> None:
        """Tell a run's outermost agent something, which it reads before its next turn.

        Any thread may call this, and with a store any process. If the run ends with no agent left
        to read the text, its result has that in `metadata["unread_steering"]`.

        Raises:
            UnknownRunError: There is no such run.
            ValueError: The run is over, or has had 1,000 events and messages.
        """
        if not checks.text("text", text).strip():
            raise ConfigError("text is empty. Give what the agent is to be told.")
        self._send(run_id, STEERING, str.__str__(text))

    def _send(self, run_id: str | PatternResult[Any], name: str, value: Any) -> None:
        def send(id: str, name: str, value: Any) -> None:
            if self.store is None:
                self._in_memory(run_id).send(name, value)
            else:
                self.store._send(id, name, value, self._run_name)

        as_effect(send, _stored_id(run_id), name, value)

    def answer(
        self, run_id: str | PatternResult[Any], answers: Any, *, by: str | None = None
    ) -> None:
        """Record decisions as `resume` does, and leave the work to a worker.

        Args:
            run_id: The run.
            answers: `{question_id: decision}`.
            by: Who decided.
        """
        rule = 'answers must be {question_id: decision}, such as {run.pending[0]["id"]: "approve"}'
        checks.instance(rule, answers, Mapping)
        run = self._store_for("answer")._stored_run(_stored_id(run_id), self._run_name)
        if not is_dry():
            people.apply(run, None, answers, by)

    def follow(
        self, run_id: str | PatternResult[Any], after: int = 0
    ) -> Generator[Event, None, None]:
        """A stored run's events, past and live and from any process, until it ends or waits.

        If the run has ended, the last event has `.result`. A call may be seen to begin only as it
        ends. Events of your own come within a second.

        Args:
            run_id: The run.
            after: Only the events whose `seq` is higher.
        """
        return polled(self._follower(run_id, after).read)

    def afollow(self, run_id: str | PatternResult[Any], after: int = 0) -> AsyncIterator[Event]:
        """`follow`, for `async for`."""
        return polled_async(self._follower(run_id, after).read)

    def _follower(self, run_id: str | PatternResult[Any], after: int) -> Follower:
        from brain.stores._following import Follower

        tables = self._store_for("follow")._tables
        return Follower(tables, _stored_id(run_id), checks.whole_number("after", after, 0))

    def check(self, *, context: Callable[[RunInfo], Any] | None = None) -> list[Stranded]:
        """The unfinished runs that this code cannot go on with, each as `(id, why)`.

        It calls no model or tool, and writes nothing. `context` is as for `work`.
        """
        from brain._work.worker import stranded

        self._store_for("check")
        return list(stranded(self, checks.function("context", context, "run_info")))

    def fork(
        self,
        run_id: str | PatternResult[Any],
        at: Span | int,
        new_id: str | None = None,
        *,
        context: Any = None,
    ) -> PatternResult[Value]:
        """Make a new run that keeps all that had finished before `at`, and do the rest again.

        That makes the later effects again. The first run is not changed, and the new one undoes
        none of its calls.

        Args:
            run_id: A run in this Runner's store, or its result.
            at: A span of its trace.
            new_id: A name for the new run. By default a random one.
            context: As for `resume`.
        """
        new = self._store_for("fork")._rewound(
            _stored_id(run_id), at, _checked_id("new_id", new_id)
        )
        new.use_context(context)
        new.check_context()

        def work(record: Record) -> PatternResult:
            self._adopt(record, new.context)
            return go_on(self, record, Resumption())

        return self._journal(new.id).attempted(work, start=new)

    def _store_for(self, method: str) -> Store:
        if self.store is None:
            raise ConfigError(f"{method}() works on stored runs. Give the Runner a store=.")
        return self.store

    def _journal(self, run_id: str) -> Journal:
        return self._store_for("resume")._journal(run_id, self._run_name)

    @property
    def _run_name(self) -> str:
        return self.name or self._pattern_name

    @property
    def _pattern_name(self) -> str:
        return vars(self).get("_served_name") or Child(self.pattern).name

    def _steps_if_unnamed(self) -> list[str]:
        """What tells its runs from another Runner's, if its name is only that of a built-in."""
        child = Child(self.pattern)
        cls = type(child.target)
        if self._run_name != cls.__name__ or not cls.__module__.startswith("brain."):
            return []
        return sorted(names_of_steps(child.target))

    def _in_chat(self) -> Runner[Any]:
        """This Runner as a server runs it: with a `Chat` around its pattern, for the history."""
        from brain.authoring._settings import patterns_in
        from brain.patterns._chat import Chat

        if any(isinstance(outermost, Chat) for outermost in patterns_in(self.pattern)[:1]):
            return self
        runner: Any = copy.copy(self)
        vars(runner)["_served_name"], runner.pattern = self._pattern_name, Chat(self.pattern)
        return runner  # type: ignore[no-any-return]

    def _has_pattern_of(self, record: Record) -> bool:
        """Whether a run has begun with a pattern of the same name as this Runner's."""
        begun = record.root.patterns() if record.root else []
        return bool(begun) and begun[0].name == self._pattern_name

    def _runner_of(self, record: Record) -> Runner[Any]:
        """The Runner with which to go on with a run, which a server may have begun."""
        was_served = record.is_before_owners and record.id.startswith("chatcmpl-")
        is_chat = (record.origin.client or was_served) and "history" in record.kwargs
        return self._in_chat() if is_chat else self

    def _in_memory(self, given: Any) -> Record:
        return self._unfinished.find(given) if isinstance(given, str) else record_of(given)

    def _tags_for(self, context: Any) -> Mapping[str, str]:
        return as_tags(self.tags(context)) if callable(self.tags) else self.tags

    def _resume(
        self, given: Any, said: Resumption, context: Any, scope: Scope | None = None
    ) -> PatternResult[Any]:
        def work(record: Record) -> PatternResult:
            self._adopt(record, context, scope)
            return go_on(self, record, said, scope)

        if self.store is not None:
            return self._journal(_stored_id(given)).attempted(work, reopen=said.retry_failed)
        return self._unfinished.work_on(self._in_memory(given), work)

    def draw_flow(self, pen: Pen) -> Part:
        return pen.child(self.pattern)

    def _begin_run(self, call: Call) -> PatternResult:
        run_id = _checked_id("run_id", call.kwargs.pop("run_id", None))
        context = call.kwargs.pop("context", None)
        new = self._new_record(run_id, context, call)

        def work(record: Record) -> PatternResult:
            if record.origin is not new.origin:
                record.check_same(new)
            self._adopt(record, context, call.scope)
            if record.store is not None:  # it may have kept no more than the repr of a keyword
                history = {k: v for k, v in record.kwargs.items() if k == "history"}
                call.kwargs = record.kwargs = record.kwargs | call.kwargs | history
            return attempt(record, call)

        if self.store is not None:
            return self._journal(new.id).attempted(work, start=new)
        return self._unfinished.work_on(new, work)

    def _new_record(self, run_id: str | None, context: Any, call: Call) -> Record:
        new = Record(run_id, call.task, call.kwargs)
        new.use_context(context)
        if call.scope is not None:  # they belong to the run, and so hold for a resume too
            new.origin, new.batch_row = call.scope.origin or new.origin, call.scope.batch_row
            new.rivals, call.scope = call.scope.rivals, attrs.evolve(call.scope, batch_row=None)
        if call.kwargs and not new.origin.client:  # a server gives only the history, to a Chat
            self._check_new_keywords(new)
        if self.store is not None and call.kwargs:
            self._make_storable(new, self.store)
        if self.store is not None or new.named:  # else no later call can find it
            new.origin = attrs.evolve(
                new.origin,
                keywords=digest(call.kwargs) if call.kwargs else "",
                context="" if context is None else identity_of(context).digest,
            )
        return new

    def _check_new_keywords(self, new: Record) -> None:
        try:
            self._check_keywords(new.kwargs)
        except ConfigError:
            if not (self.store and new.named and self.store._is_before_owners(new.id)):
                raise

    def _make_storable(self, new: Record, store: Store) -> None:
        """Put a chat's keywords in a form that a store can keep."""
        id, history = new.kwargs.get("conversation"), new.kwargs.get("history")
        if not callable(id) and history is None:
            return
        from brain.authoring._keywords import users_of
        from brain.memory._storage import name_from, turns_in
        from brain.memory._timeline import KEPT, recognise
        from brain.patterns._chat import Chat

        if callable(id):
            new.kwargs["conversation"] = name_from(id, new.context, "conversation")
        # Stored with each of its runs, a history would grow as its square.
        if history is None or new.batch_row:
            return
        users = [self.pattern] if type(self.pattern) is Chat else users_of(self, "history")
        if users and all(type(each) is Chat for each in users):
            last = recognise(turns_in(store), history, new, new.context, new.kwargs)
            new.kwargs["history"] = {KEPT: last}

    def _adopt(self, record: Record, context: Any, scope: Scope | None = None) -> None:
        """Make this Runner the outermost pattern of a run, whatever started it."""
        if record.root is not None and not record.under_runner:
            inner = record.root
            outer = Span("pattern", "", inner.task, seconds=inner.seconds, usage=inner.usage)
            outer._entries, record.tree._entries = [inner], [outer]
        if record.root is not None:
            record.root.name = pattern_name(self)
        if record.origin.first_run and self.store is not None:
            check_inherited(record, self.store._read)
        record.under_runner, record.opened_by = True, self.store
        record.use_context(context)
        if scope is not None and scope.on_open is not None:
            scope.on_open(record)

    def _own_scope(self, parent: Frame, kwargs: dict[str, Any]) -> Scope:
        if self.store is not None and self.store._location != parent.run.record.store:
            raise ConfigError(
                f"A run is kept in one store, but an inner Runner names another: {self.store!r}. "
                "Give store= to the outermost Runner alone."
            )
        record: Any = parent.run.record
        if record.is_dry:
            return Scope(context=kwargs.get("context"), max_depth=self.max_depth)
        context = parent.scope.context if kwargs.get("context") is None else kwargs["context"]
        budget = _fixed_budget(self.budget(context)) if callable(self.budget) else self.budget
        tags = self._tags_for(context)
        if record.store is None and (tags or (budget and budget.key)):
            what = "tags=" if tags else "Budget(key=)"
            raise ConfigError(f"{what} is kept in a store. Give the outermost Runner a store=.")
        if tags:
            try:
                record.tag(tags)
            except StoreError as error:
                raise parent.run.meter.stop("error", str(error), error) from None
        return Scope(
            (_meter(budget, parent),) if budget else (),
            tuple(self.on_event),
            (self.permit,) if self.permit else (),
            (threading.Semaphore(self.max_concurrency),) if self.max_concurrency else (),
            kwargs.get("context"),
            self.max_depth,
            thread_allowance(self.max_threads) if self.max_threads else None,
            around_model=tuple(self.around_model),
            around_tool=tuple(self.around_tool),
            cache=self._cache,
        )


def _meter(budget: Budget, parent: Frame) -> Meter:
    if budget.key is None:
        return Meter(budget)
    from brain.stores._shared_budget import shared_meter

    return shared_meter(budget, parent)


def _opened_cache(place: Place) -> object:
    from brain.models._cache import Cache

    return Cache(place)


def _checked_id(name: str, run_id: str | None) -> str | None:
    if run_id is not None and not checks.text(name, run_id):
        raise ConfigError(f"{name} is empty. Give a name, or leave it out for a random one.")
    return run_id


def _stored_id(given: str | PatternResult) -> str:
    return checks.text("run_id", given.run_id if isinstance(given, PatternResult) else given)


class _Unfinished:
    """Finds runs by id where there is no store.

    A run that the caller named is held while it waits. Any other lives only as long
    as its result does, so that a Runner in a server does not fill up.
    """

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()
        self._waiting: dict[str, Record] = {}
        self._owners: dict[str, object] = {}

    def work_on(self, given: Record, work: Callable[[Record], PatternResult]) -> PatternResult:
        """A new record gives way to a waiting one with its id."""

        def noted() -> PatternResult:
            record = self._waiting.get(given.id, given) if given.root is None else given
            self._known[record.id] = record
            result = record.owned(lambda: work(record))
            if (result.pending or result.suspended) and record.named:
                self._waiting[record.id] = record
            else:
                self._waiting.pop(record.id, None)
            if result._record is None:
                del self._known[record.id]
            return with_unread(result, record)

        return exclusively(self._owners, given.id, noted)

    def find(self, run_id: str) -> Record:
        if (record := self._known.get(run_id)) is None:
            raise UnknownRunError(
                f"This Runner has no unfinished run {run_id!r}. Pass the paused result, or keep "
                "runs with Runner(store=...)."
            )
        return record

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unfinished, ()


# What `Runner.start` and `send` work out before they store anything.


T = TypeVar("T")


def names_of_steps(pattern: Any) -> Iterator[str]:
    """The names of a pattern's own children, tools and callbacks, old and new."""
    from brain.authoring._settings import parts, runnables

    for value in parts(pattern).values():
        given = value.values() if isinstance(value, Mapping) else value
        for each in given if isinstance(value, list | tuple | Mapping) else [value]:
            for step in list(runnables(each)) or filter(callable, [each]):
                if getattr(step, "_stands_for", None):  # a `Changed`
                    yield from names_of_steps(step)
                else:
                    yield pattern_name(step) if hasattr(step, "as_tool") else name_of(step)


def as_effect(request: Callable[..., T], *arguments: Any) -> T:
    """Make a request of another run. Inside a run it is recorded, as by `once`.

    A refusal there is a failure of that step, and not a wrong set-up of the whole run.
    """
    if current_frame() is None:
        return request(*arguments)

    def made(*given: Any) -> T:
        try:
            return request(*given)
        except WrongTypeError:
            raise
        except ConfigError as error:
            raise BrainError(str(error)) from error

    made.__name__ = request.__name__
    return once(made, *arguments)


def is_dry() -> bool:
    """Whether this is called from a body that `check` has entered."""
    return (frame := current_frame()) is not None and frame.run.record.is_dry


def unix_time(at: datetime.datetime | float) -> float:
    if isinstance(at, datetime.datetime):
        return max(at.timestamp(), 1.0)
    if type(at) not in (int, float) or not 10**9 < at < 10**11:
        raise ConfigError(
            f"at= must be a datetime or a Unix time in seconds, got {at!r}. "
            "Add a delay to time.time()."
        )
    return at
