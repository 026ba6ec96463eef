"""Runs the tasks of a batch in threads, in other processes or on a Dask cluster.

A `Job` is a pattern that is set up for the batch, and a `Flight` decides when its next task starts.
Threads share the job. Other processes get a pickled copy, and send a pickled result back.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import copy
import functools
import os
import queue
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
)
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from brain._fingerprint import fingerprint
from brain._runtime.budget import LIMITS, Account, Amount, Budget, Meter, Stop, capped
from brain._runtime.dispatch import pattern_name
from brain._runtime.events import logger
from brain._runtime.frame import Scope, current_frame
from brain._runtime.ledger import reopen_failures
from brain._runtime.record import BatchRow
from brain._runtime.result import PatternResult
from brain._runtime.threads import GRACE, take
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.plain import is_subclass
from brain._values.span import Span
from brain._values.task import tags_of
from brain._values.usage import Usage
from brain._work.executors import (
    dumps,
    error_of,
    in_daemon,
    is_dask,
    is_local,
    loaded,
    packed,
    sending,
    unpack,
)
from brain.authoring import ChildLike
from brain.authoring._settings import patterns_in
from brain.errors import BrainError, ConfigError, RunBusyError, StoreError, WrongTypeError
from brain.evals._batch.prompt_files import READ, WROTE, Watcher, has_instructions_function
from brain.evals._batch.spending import Tally, Total, TotalMeter
from brain.evals._cases import attachments_of
from brain.models._choice import default_name, enclosing_model, stand_in_label
from brain.models._throttle import USUAL_WIDTH, Throttle
from brain.patterns import Runner
from brain.stores._codec import parts_of

if TYPE_CHECKING:
    from brain.stores._shared_budget import StoredAccount

_BUSY_WAIT = 0.1  # seconds between tries at a run that another process has claimed


class Task(NamedTuple):
    """One item of a batch."""

    number: int  # its position in the batch
    job: int  # the position of its pattern
    text: str  # which carries any typed value and attachments
    run_id: str | None  # None without a store
    repeat: int  # how many earlier tasks of this job were equal to it
    row: BatchRow = BatchRow("")


class Job:
    """A pattern, set up with a batch's options to run many tasks.

    Attributes:
        runner: What runs the pattern, with the batch's model, budget and store.
    """

    def __init__(self, pattern: ChildLike, options: Mapping[str, Any]) -> None:
        model, budget, batch_id = map(options.get, ("model", "budget", "batch_id"))
        if batch_id is not None:
            batch_id = checks.text("batch_id", batch_id)
        # This Runner only checks the options.
        given = Runner(pattern, model=model, budget=budget, store=options.get("store"))
        # A Runner is not wrapped in another, so that it can resume the batch's runs itself.
        runner: Any = copy.copy(pattern) if isinstance(pattern, Runner) else Runner(pattern)
        if runner.store and given.store and runner.store._location != given.store._location:
            raise ConfigError(
                f"The pattern is a Runner with the store {runner.store!r}, but store= names "
                f"{given.store!r}. Give only one of them."
            )
        runner.store = given.store or runner.store
        if runner.model is None and getattr(runner.pattern, "model", None) is None:
            # Settle the default model now, since it is part of the fingerprint.
            frame = current_frame()
            runner.model = model or (frame and enclosing_model(frame)) or default_name()
        self._prefix = f"{batch_id or 'batch'}-{fingerprint(runner)}-" if runner.store else ""
        runner.budget = _strictest(runner.budget, budget)
        if runner.cache is None and options.get("cache") is not None:
            runner.cache = options["cache"]
        for name in ("tags", "budget"):
            if callable(function := getattr(runner, name)):
                setattr(runner, name, functools.partial(_call_with_context, name, function))
        self.runner: Runner = runner
        # A task from a store brings its user's tags, so no function of a context must find them.
        self._for_stored_tasks = runner
        if callable(runner.tags):
            self._for_stored_tasks = copy.copy(runner)
            self._for_stored_tasks.tags = None
        self._retry_failed = options.get("retry_failed", False)
        stored = patterns_in(runner) if runner.store else ()
        self.reads_files = any(map(has_instructions_function, stored))
        self._last_files: dict[str, dict[str, str]] = {}

    @property
    def prefix(self) -> str:
        """How its stored runs' ids begin, with the pattern's fingerprint. "" without a store."""
        return self._prefix and stand_in_label() + self._prefix

    def run(self, task: Task, meter: TotalMeter, shared: Scope = Scope()) -> PatternResult:  # noqa: B008
        """Start the task's run, resume it, or give its stored result.

        `shared` has what the threads of one batch have in common.
        """
        tags = tags_of(task.text)
        run: Any = (self.runner if tags is None else self._for_stored_tasks).run
        run_id, own, store = task.run_id, Meter(), self.runner.store
        watchers = []
        if store and run_id and self.reads_files:
            watchers.append(Watcher(store, run_id, self._last_files))
        scope = attrs.evolve(
            shared,
            meters=(meter, own, meter.receipt),
            listeners=tuple(watchers),
            row_number=task.job,
            repeat=task.repeat,
            batch_row=attrs.evolve(task.row, drafts={}),
            on_open=functools.partial(_tag_run, tags) if store and tags else None,
        )
        while True:
            try:
                if self._retry_failed and run_id is not None:
                    self._reopen(run_id)
                return run.call(task.text, (), {"run_id": run_id}, scope)  # type: ignore[no-any-return]
            except WrongTypeError as error:  # such as a step that gave None for this one task
                trace = Span("pattern", pattern_name(self.runner), str(task.text), error=str(error))
                about: Any = {"usage": own.spent, "trace": trace, "run_id": run_id or ""}
                return PatternResult(ok=False, error=str(error), exception=error, **about)
            except RunBusyError:
                # Another process has the run. It will finish it, or die and lose its claim.
                if (stop := scope.stopped(in_flight=True)) is not None:
                    why: Any = {"error": str(stop), "stop_reason": stop.reason, "run_id": run_id}
                    return PatternResult(ok=False, **why)
                time.sleep(_BUSY_WAIT)

    def may_have_seen_examples(self, run_id: str) -> bool:
        """Whether `run_batch` stored this run, and its model was shown earlier turns.

        One of those may have been the task itself with its answer, so no measurement can use it.
        """
        run = self.runner.store and self.runner.store._read(run_id)
        if not run or (run.batch_row and run.batch_row.is_measured):
            return False
        return any(sum(m.role == "user" for m in span.messages) > 1 for span in run.tree.walk())

    def _reopen(self, run_id: str) -> None:
        """If the stored run failed, clear its failures so that those steps run again."""
        store = self.runner.store
        if store and (row := store._tables.find(run_id)) and row.status in ("failed", "stopped"):
            with contextlib.suppress(Stop):  # it was cancelled meanwhile
                store._journal(run_id).opened(
                    lambda record: record.rewrite(reopen_failures(record.tree)), reopen=True
                )


def _tag_run(tags: Mapping[str, str], record: Any) -> None:
    """Give a run its task's tags, except those by which an earlier batch watched prompt files."""
    record.tag({name: text for name, text in tags.items() if not name.startswith((READ, WROTE))})


def _call_with_context(name: str, function: Callable[[Any], Any], context: Any) -> Any:
    """Call a Runner's `tags` or `budget` function, and explain a failure with no context."""
    try:
        return function(context)
    except Exception as error:
        if context is not None:
            raise
        raise ConfigError(
            f"The Runner's {name}= is a function of the context, but the runs of a batch or a "
            f"measurement have none, and it raised {error!r}. Give a Runner without that "
            "function, or let the function take None."
        ) from error


def _strictest(first: Any, second: Any) -> Any:
    """One budget with the lower of each limit. Either may be None."""
    if first is None or second is None:
        return first or second
    if any(callable(each) or each.key for each in (first, second)):
        raise ConfigError(
            "A shared budget cannot be joined with another. Give one of them to an inner Runner."
        )
    pairs = {n: (getattr(first, n), getattr(second, n)) for n in (*LIMITS, "tool_errors")}
    least = {n: min((x for x in pair if x is not None), default=None) for n, pair in pairs.items()}
    return Budget(**least)


class Flight:
    """Keeps `width` tasks in flight, or with None as many as their models' providers take.

    Its workers are `_Threads` or `_Processes`, which have the same methods:

    - `submit(task)` gives a future, or None if the task must wait until another has finished.
    - `collect(task, future)` gives a finished future's result, and charges it to the tally.
    - `close(futures)` ends the batch, and gives up the tasks that are in flight.
    """

    def __init__(
        self, jobs: list[Job], tally: Tally, executor: Any, width: int | None, waves: object
    ) -> None:
        self._tally, self._width = tally, width
        self._in_flight: dict[Any, Task] = {}
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()  # a finished future, or None
        self._throttle = None if width else Throttle(self._may_have_room)
        self._workers = (
            _Threads(executor, jobs, tally, Scope(throttle=self._throttle, waves=waves))
            if is_local(executor)
            else _Processes(executor, jobs, tally)
        )

    def attempts(self, tasks: Iterator[Task]) -> Iterator[tuple[Task, PatternResult]]:
        """Run each task, and yield it with its result when that comes."""
        put_off = None  # a task that waits for a share of the total
        while True:
            # Yield finished results before reading on, since the next task may be slow to come.
            while self._news.empty() and self._has_room():
                if (task := put_off or next(tasks, None)) is None:
                    if not self._in_flight:
                        return
                    break
                if (future := self._workers.submit(task)) is None:
                    put_off = task
                    break
                self._in_flight[future], put_off = task, None
                future.add_done_callback(self._news.put)
            if (future := take(self._news)) is not None:
                task = self._in_flight.pop(future)
                yield task, self._workers.collect(task, future)

    def _has_room(self) -> bool:
        """Whether another task may start.

        The batch widens only while the total is likely to pay for all its tasks to their end.
        """
        tasks = len(self._in_flight)
        if tasks < (self._width or USUAL_WIDTH):
            return True
        is_wanted = self._throttle is not None and self._throttle.wants_more(tasks)
        return is_wanted and self._tally.can_pay_for(tasks + 1)

    def _may_have_room(self) -> None:
        if self._news.empty():
            self._news.put(None)

    def close(self) -> None:
        """Give up the tasks that are in flight."""
        self._workers.close(list(self._in_flight))


class _Threads:
    """Runs tasks in this process, where they all draw directly on the batch's total."""

    def __init__(self, pool: Executor | None, jobs: list[Job], tally: Tally, shared: Scope) -> None:
        self._submit: Callable[..., Future[PatternResult]] = pool.submit if pool else in_daemon
        self._jobs, self._tally, self._total, self._shared = jobs, tally, tally.total, shared
        self._account = Account() if capped(self._total.budget) else None
        self._meters: dict[int, TotalMeter] = {}

    def submit(self, task: Task) -> Future[PatternResult]:
        meter = self._meters[task.number] = TotalMeter(self._total, self._account)
        work = functools.partial(self._jobs[task.job].run, task, meter, self._shared)
        if (throttle := self._shared.throttle) is not None:
            work = throttle.seated(work)
        return self._submit(contextvars.copy_context().run, work)

    def collect(self, task: Task, future: Future[PatternResult]) -> PatternResult:
        meter = self._meters.pop(task.number)
        if self._shared.waves is None:  # in waves, the others must read replies that are paid for
            self._total.used_up = meter.refused or self._total.used_up
        self._tally.charge(task.number, meter.receipt.spent, meter.receipt.ran)
        return future.result()

    def close(self, futures: list[Future[PatternResult]]) -> None:
        for meter in self._meters.values():
            meter.stop("cancelled", "The batch was interrupted.")
        concurrent.futures.wait([future for future in futures if not future.cancel()], GRACE)


class _Processes:
    """Runs tasks in other processes, which draw on the total through a database.

    Workers on other machines have no database in common unless the batch has a store. There a task
    is sent only once all that it may spend fits beside what those in flight may.
    """

    def __init__(self, executor: Any, jobs: list[Job], tally: Tally) -> None:
        if stand_in_label():
            raise ConfigError(
                "override() holds only in this process, so the executor's workers would call the "
                "real models. Leave executor= out in this test, or give a ThreadPoolExecutor."
            )
        self._jobs, self._tally, self._total = jobs, tally, tally.total
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._account = self._shared_account(executor) if capped(self._total.budget) else None
        self._shares: dict[int, Amount] = {}  # with no account: what each task in flight may spend
        self._submit, self._packed = sending(executor, packed((jobs, self._account)))
        self._send: Callable[[Any], Any] = lambda file: file
        if is_dask(executor):
            # Send each attachment once, as long as it is among the 32 most recently used.
            self._send = functools.lru_cache(32)(functools.partial(self._submit, copy.copy))
        own = (getattr(job.runner.budget, n, None) for job in jobs for n in self._total.left())
        if self._account is None and None in own:
            logger().warning(
                "To keep total= across machines, tasks run one at a time. Give a store=, or a "
                "budget= with the same limits, and they run side by side"
            )

    def _shared_account(self, executor: Any) -> StoredAccount | None:
        """A new account in the batch's store, or else in a file if the workers can open that."""
        from brain.stores import open_store
        from brain.stores._shared_budget import StoredAccount

        stores = [job.runner.store for job in self._jobs]
        if (store := stores[0]) is None or len({s and s._location for s in stores}) > 1:
            cluster = type(getattr(executor, "cluster", None))
            is_here = is_subclass(cluster, "distributed", "LocalCluster")
            if not (is_here or isinstance(executor, ProcessPoolExecutor)):
                return None
            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            store = open_store(os.path.join(self._folder.name, "total.db"))
        return StoredAccount(store._tables.db, f"batch {os.urandom(12).hex()}")

    def _set_share_aside(self, task: Task) -> bool:
        """Whether the most that the task may spend fits beside the shares of those in flight."""
        left, own = self._total.left(), self._jobs[task.job].runner.budget
        most = capped(own) if isinstance(own, Budget) else {}
        share = Amount(**{name: min(left[name], most.get(name, left[name])) for name in left})
        needed = functools.reduce(Amount.plus, self._shares.values(), share)
        if fits := all(getattr(needed, name) <= left[name] for name in left):
            self._shares[task.number] = share
        return fits

    def submit(self, task: Task) -> Any:
        if self._account is None and not self._set_share_aside(task):
            return None
        # Hidden in a partial, since Dask replaces an argument that equals one of its keys.
        work = functools.partial(
            _run_packed, packed_task=_pack_task(task), total=copy.copy(self._total)
        )
        return self._submit(work, self._packed, *map(self._send, attachments_of(task.text)))

    def collect(self, task: Task, future: Any) -> PatternResult:
        total, share = self._total, self._shares.pop(task.number, None)
        try:
            data, refused, spent, ran = future.result()
        except (BrainError, BrokenExecutor):
            raise  # every other task would end the same way
        except Exception as error:
            if isinstance(error, concurrent.futures.CancelledError | ImportError):
                raise
            total.before = total.before.plus(share or Amount())  # a lost worker may have spent it
            return PatternResult.from_error(error, run_id=task.run_id or "")
        if share is not None:
            total.before = total.before.plus(Amount.of(spent))
        total.used_up = refused or total.used_up
        self._tally.charge(task.number, spent, ran)
        return unpack(data, attachments_of(task.text))  # type: ignore[no-any-return]

    def close(self, futures: list[Any]) -> None:
        for future in futures:
            future.cancel()
        if self._folder is not None:
            self._folder.cleanup()
        elif self._account is not None and not futures:  # tasks on a worker still draw on it
            with contextlib.suppress(StoreError):
                self._account.delete()


def _pack_task(task: Task) -> bytes:
    """Pickle a task without its attachments, which are sent beside it."""
    try:
        return dumps(task, attachments_of(task.text))
    except Exception as error:
        raise ConfigError(
            f"Task {task.number} cannot be sent to another process ({error}). Give it plain data, "
            "or leave executor= out to use threads."
        ) from error


def _run_packed(
    packed_jobs: bytes, *files: Attachment, packed_task: bytes, total: Total
) -> tuple[bytes, str | None, Usage, bool]:
    """Run one task, in a worker process.

    Gives the pickled result, the limit of the total that ran out if any, what this attempt
    spent, and whether it ran at all or came from the store.
    """
    jobs, account = loaded(packed_jobs)
    meter = TotalMeter(total, account)
    task: Task = unpack(packed_task, files)
    result = jobs[task.job].run(task, meter)
    try:
        unpack(data := dumps(result, files), files)
    except Exception:  # the result holds something like a lock, so send its plain data
        plain = PatternResult.from_dict(result.to_dict())
        plain.exception = result.exception and error_of({**parts_of(result.exception), "state": {}})
        data = dumps(plain)
    refused = meter.refused if result.stop_reason == "budget" else meter.used_up
    return data, refused, meter.receipt.spent, meter.receipt.ran
