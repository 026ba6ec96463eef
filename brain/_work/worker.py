"""The worker, which hands the runs that are due to threads, and the check before a deploy.

The rule: a worker holds nothing that is not in the store. Whichever process does a run claims it
itself, so any number of workers may pick the same one, and any of them may die.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import functools
import os
import queue
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from brain._fingerprint import fingerprint
from brain._runtime.dispatch import Resumption, go_on
from brain._runtime.events import warn
from brain._runtime.frame import Frame
from brain._runtime.record import BatchRow, NoContextError, identity_of
from brain._runtime.threads import resolved
from brain._values.plain import error_text
from brain._values.secrets import masked
from brain._values.span import Span
from brain._work import executors
from brain.errors import ChangedCodeError, RunBusyError, StoreError, UnknownRunError
from brain.stores import RunInfo, Store
from brain.stores._journal import Journal
from brain.stores._run_tables import Row
from brain.stores._stored_run import StoredRun

WORKERS = 16
MOST_CRASHES = 4  # of its workers, with no step finished, before a run is failed
_POLL = 0.04  # seconds between two looks at an empty queue
_RESCUE = 1.0  # seconds between two looks for dead owners
_REVIEW = 5.0  # and between two looks for what other workers have set aside
_MOST_FAILURES = 3  # of a store or an executor at one run, before it is set aside
_RETRY = 60.0  # seconds for which a run is set aside, if the cause may pass by itself

Context = Callable[[RunInfo], Any]


class Job:
    """How to do one due run. Another process gets a copy.

    Attributes:
        runner: The Runner.
        context: Makes a run's context.
        code: Marks the runs whose record this code does not fit.
        worker: Marks those that fail for another reason, which a restart may mend.
        steps: If the Runner has no name of its own, the names of its steps.
    """

    def __init__(self, runner: Any, context: Context | None) -> None:
        self.runner, self.context, self.steps = runner, context, runner._steps_if_unnamed()
        self.code, self.worker = f"[{fingerprint([runner, context])}]", f"[{os.urandom(6).hex()}]"

    def context_for(self, journal: Journal) -> Any:
        context = context_of(self.runner.store, journal, self.context)
        if journal.origin.client:
            check_remade(self.runner, journal, context)
        return context

    def do(self, row: Row, leaving: threading.Event) -> None:
        journal: Journal = self.runner.store._journal(row.id)
        journal.for_worker(row, leaving)
        try:
            if refusal := journal.opened(lambda _: self._attempt(journal)):
                self.set_aside(row, *refusal)
        except (RunBusyError, UnknownRunError):
            pass  # another worker has it, or it has been deleted

    def _attempt(self, journal: Journal) -> tuple[BaseException, float | None] | None:
        """If the run must be set aside, gives why, and for how long."""
        if journal.final is None and journal.fail_if_deadly(MOST_CRASHES):
            warn("A run kept killing its worker, and has failed", run_id=journal.id)
            return None
        wanted = journal.origin.steps if self.steps and journal.root is None else ()
        if missing := [name for name in wanted if name not in self.steps]:
            return ChangedCodeError(
                f"Run {journal.id!r} was queued for a {journal.row.runner} with the step "
                f"{missing[0]!r}, which this one lacks. Give each Runner a name= of its own."
            ), None
        try:
            context = self.context_for(journal)
        except Exception as error:
            return error, _RETRY
        try:
            (runner := self.runner._runner_of(journal))._adopt(journal, context)
            cause = go_on(runner, journal, Resumption()).exception
        except (StoreError, RunBusyError):
            raise
        except Exception as error:
            return error, None
        is_refused = isinstance(cause, ChangedCodeError) and not journal.is_over
        return (cause, None) if cause and is_refused else None

    def set_aside(self, row: Row, error: BaseException, seconds: float | None) -> None:
        warn("A run was set aside", run_id=row.id, error=error)
        mark = self.code if isinstance(error, ChangedCodeError) else self.worker
        why = masked(error_text(error))
        self.runner.store._tables.set_aside(row, mark, why, seconds)


def context_of(store: Store, run: Any, make: Context | None) -> Any:
    """What the user's function gives for a run that has been read, or None if there is none."""
    return None if make is None else resolved(make(store._info_of(run)))


def check_remade(runner: Any, run: Any, context: Any) -> None:
    """Refuse a context that was made anew for a stored run, if it may be someone else's.

    It must be the one that the run began with, or at least give the tags that that one gave.
    """
    if context is None or run.origin.context in ("", identity_of(context).digest):
        return
    tags = runner._tags_for(context) if callable(runner.tags) else {}
    if not (tags and tags.items() <= runner.store._tables.tags([run.row])[run.row.key].items()):
        raise NoContextError(
            f"Run {run.id!r} began with another context than context= has now made for it, and "
            "their tags do not show that it is the same user's. Give the Runner tags= as a "
            "function of the context, and make the context from the run's tags."
        )


def _do_packed(packed: bytes, row: Row) -> None:
    """In another process. A run there learns from its row that it is to stop."""
    executors.loaded(packed).do(row, threading.Event())


class Worker:
    """Does the due runs of one Runner. `Runner.work` describes the arguments."""

    def __init__(self, job: Job, workers: int | None = None, executor: Any = None) -> None:
        self._job, self._name, self._tables = job, job.runner._run_name, job.runner.store._tables
        capacity = executors.capacity(executor)  # which also checks it
        self._most = workers or capacity or WORKERS
        self._leaving = threading.Event()
        self._is_stopping = False  # a signal handler may not take the lock of an `Event`
        self._submit = self._submitter(executor)
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._at_work: dict[Any, Row] = {}  # by its future
        self._next: deque[Row] = deque()
        self._failures = Counter[str]()
        self._rescued = self._reviewed = float("-inf")

    def _submitter(self, executor: Any) -> Callable[[Row], Any]:
        if executors.is_local(executor):
            submit: Any = executor.submit if executor else executors.in_daemon
            return lambda row: submit(contextvars.Context().run, self._job.do, row, self._leaving)
        submit, packed = executors.sending(executor, executors.packed(self._job))
        return lambda row: submit(functools.partial(_do_packed, row=row), packed)

    def stop(self) -> None:
        """Have `run` return once each run at work has come to its next step."""
        self._is_stopping = True
        self._ended.put(None)

    def run(self, until_idle: bool) -> None:
        self._tables.db.upgrade()  # a store that cannot be opened at all is the caller's error
        try:
            with _on_sigterm(self.stop):
                while not self._is_stopping and self._turn(until_idle):
                    pass
        finally:
            self._leave()

    def _turn(self, until_idle: bool) -> bool:
        """Start what is due, and wait a moment for a run to end. False once it is to return."""
        try:
            self._fill()
            if until_idle and not self._at_work:
                self._fill(is_last_look=True)
                if not self._at_work:
                    return False
            with contextlib.suppress(queue.Empty):
                self._collect(self._ended.get(timeout=_POLL))
                while True:
                    self._collect(self._ended.get_nowait())
        except StoreError as error:
            warn("The worker cannot reach its store, and will try again", error=error)
            self._failures.clear()
            self._next.clear()
            time.sleep(_RESCUE)
        return True

    def _fill(self, is_last_look: bool = False) -> None:
        if is_last_look or time.monotonic() > self._rescued + _RESCUE:
            self._rescued = time.monotonic()
            self._tables.end_dead_leases(self._name)
        if is_last_look or time.monotonic() > self._reviewed + _REVIEW:
            self._reviewed = time.monotonic()
            self._tables.take_up_again(self._name, (self._job.code, self._job.worker))
        if not self._next and len(self._at_work) < self._most:
            ours = {row.key for row in self._at_work.values()}
            due = self._tables.free_and_due(self._name, 3 * self._most)
            self._next.extend(row for row in due if row.key not in ours)
        while self._next and len(self._at_work) < self._most:
            if self._at_work and any(map(_is_suspect, (self._next[0], *self._at_work.values()))):
                return  # it runs alone, so that no other is blamed with it
            row = self._next.popleft()
            self._at_work[future := self._submit(row)] = row
            future.add_done_callback(self._ended.put)

    def _collect(self, future: Any) -> None:
        if (row := self._at_work.pop(future, None)) is None:
            return
        try:
            future.result()
            self._failures.pop(row.key, None)
        except (concurrent.futures.BrokenExecutor, executors.CannotLoadError):
            raise  # every other run would end the same way
        except (Exception, concurrent.futures.CancelledError) as error:
            warn("A run was cut short, and stays due", run_id=row.id, error=error)
            self._failures[row.key] += 1
            if self._failures[row.key] >= _MOST_FAILURES:
                del self._failures[row.key]
                self._job.set_aside(row, error, _RETRY)
        except BaseException as error:  # such as `sys.exit()` in a step, which counts as a crash
            if isinstance(error, KeyboardInterrupt) and future.exception() is not error:
                raise
            warn("A run ended its thread, and stays due", run_id=row.id, error=error)

    def _leave(self) -> None:
        self._leaving.set()
        while started := [future for future in self._at_work if not future.done()]:
            with contextlib.suppress(StoreError):
                taken = self._tables.ask_to_leave([self._at_work[f].key for f in started])
                for future in started:
                    if self._at_work[future].key not in taken:  # its executor has yet to begin it
                        future.cancel()
            with contextlib.suppress(queue.Empty):
                self._ended.get(timeout=_RESCUE / 4)


def _is_suspect(row: Row) -> bool:
    """Whether the last two workers that had the run have died."""
    return bool(row.owner and row.crashes)


@contextlib.contextmanager
def _on_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


# Trying today's code against the records of unfinished runs, as far as they go.
#
# The rule: only bodies that a resume would enter again are entered. No step starts, and nothing is
# written, since the record is not the store's own and memories are drafts.


class Stranded(NamedTuple):
    """A run that this code cannot go on with, and why."""

    id: str
    why: str


def stranded(runner: Any, context: Context | None) -> Iterator[Stranded]:
    tables = runner.store._tables
    for row in tables.unfinished(runner._run_name):
        run, lacks_context = StoredRun(tables, row.id), False
        try:
            if not _is_to_try(run.read(), runner):
                continue
            run.is_dry, run.may_start = True, _is_on_record
            run.batch_row = BatchRow(run.batch_row.batch if run.batch_row else "", is_measured=True)
            (own := runner._runner_of(run))._adopt(run, context_of(runner.store, run, context))
            lacks_context = run.had_context and run.context is None
            run.had_context &= not lacks_context  # its bodies may well do without
            if isinstance(cause := go_on(own, run, Resumption()).exception, ChangedCodeError):
                raise cause
        except UnknownRunError:
            continue  # it was deleted meanwhile
        except Exception as error:
            hint = " It had a context, and check() was given no context=." * lacks_context
            yield Stranded(row.id, masked(error_text(error)) + hint)


def _is_to_try(run: StoredRun, runner: Any) -> bool:
    """A run of an earlier release bears no name, so it goes by that of its pattern."""
    if run.root is None or run.is_over or run.final is not None:
        return False
    return bool(run.row.runner or runner._has_pattern_of(run))


def _is_on_record(parent: Frame, span: Span) -> bool:
    """Whether there is recorded work inside, and entering the span does nothing but replay that."""
    if span.kind == "tool":  # as a rule, a pattern that an agent has called
        return not span._tries and any(entry.kind == "pattern" for entry in span._entries)
    if span.kind == "human":  # only so far as to see that its decision still fits
        return span._is_resumed
    has_steps = any(entry.kind != "spend" for entry in span._entries)  # else it would pay again
    return span.kind == "change" or (span.kind in ("pattern", "choice") and has_steps)
