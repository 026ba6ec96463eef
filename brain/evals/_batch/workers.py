"""Runs one task of a batch, in a thread, in another process or on a Dask cluster.

A `Job` is a pattern that is set up for the batch. Threads share it. Other processes get a pickled
copy, and send a pickled result back.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import copy
import functools
import importlib
import io
import os
import pickle
import tempfile
import time
import types
from collections.abc import Callable, Mapping
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from brain._runtime.accounts import Account, Amount
from brain._runtime.budget import LIMITS, Budget, Meter, Stop, capped
from brain._runtime.dispatch import pattern_name
from brain._runtime.events import logger
from brain._runtime.frame import Scope, current_frame
from brain._runtime.record import BatchRow
from brain._runtime.result import PatternResult
from brain._runtime.rewinding import reopen_failures
from brain._runtime.threads import GRACE, start_thread
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.plain import is_subclass
from brain._values.span import Span
from brain._values.usage import Usage
from brain.authoring import ChildLike
from brain.authoring._settings import patterns_in
from brain.errors import BrainError, ConfigError, RunBusyError, StoreError, WrongTypeError
from brain.evals._batch.fingerprint import fingerprint
from brain.evals._batch.prompt_files import Watcher, has_instructions_function
from brain.evals._batch.spending import Bill, Total, TotalMeter
from brain.evals._cases import attachments_of
from brain.models._choice import default_name, enclosing_model
from brain.patterns import Runner
from brain.stores._codec import find_class, parts_of, rebuilt_error
from brain.tools._tool import Tool, _rebuilt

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
        prefix: How the ids of its stored runs begin, or "" without a store. It holds the pattern's
            fingerprint.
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
        self.prefix = f"{batch_id or 'batch'}-{fingerprint(runner)}-" if runner.store else ""
        runner.budget = _strictest(runner.budget, budget)
        self.runner: Runner = runner
        self._retry_failed = options.get("retry_failed", False)
        stored = patterns_in(runner) if runner.store else ()
        self.reads_files = any(map(has_instructions_function, stored))
        self._last_files: dict[str, dict[str, str]] = {}

    def run(self, task: Task, meter: TotalMeter) -> PatternResult:
        """Start the task's run, resume it, or give its stored result."""
        run: Any = self.runner.run
        run_id, own, store = task.run_id, Meter(), self.runner.store
        watchers = []
        if store and run_id and self.reads_files:
            watchers.append(Watcher(store, run_id, self._last_files))
        scope = Scope(
            (meter, own, meter.receipt),
            tuple(watchers),
            row_number=task.job,
            repeat=task.repeat,
            batch_row=attrs.evolve(task.row, drafts={}),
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

    def _reopen(self, run_id: str) -> None:
        """If the stored run failed, clear its failures so that those steps run again."""
        store = self.runner.store
        if store and (row := store._tables.find(run_id)) and row.status in ("failed", "stopped"):
            with contextlib.suppress(Stop):  # it was cancelled meanwhile
                store._journal(run_id).opened(
                    lambda record: record.rewrite(reopen_failures(record.tree)), reopen=True
                )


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


def workers_for(
    executor: Any, jobs: list[Job], total: Total, bill: Bill | None
) -> _Threads | _Processes:
    """What runs the tasks on this executor, and fills in `bill`. Both kinds have these methods.

    - `submit(task)` gives a future, or None if the task must wait until another has finished.
    - `collect(task, future)` gives a finished future's result.
    - `close(futures)` ends the batch, and gives up the tasks that are in flight.
    """
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return _Threads(executor, jobs, total, bill)
    return _Processes(executor, jobs, total, bill)


def capacity(executor: Any) -> int:
    """How many tasks the executor runs at once, or 0 if it does not tell."""
    if is_dask(executor):
        return sum(executor.nthreads().values())
    rule = "executor must be a concurrent.futures.Executor or a Dask Client"
    checks.instance(rule, executor, Executor | None)
    return int(getattr(executor, "_max_workers", 0))


def is_dask(executor: object) -> bool:
    return is_subclass(type(executor), "distributed", "Client")


class _Threads:
    """Runs tasks in this process, where they all draw directly on the batch's total."""

    def __init__(
        self, pool: Executor | None, jobs: list[Job], total: Total, bill: Bill | None
    ) -> None:
        self._submit: Callable[..., Future[PatternResult]] = pool.submit if pool else _in_daemon
        self._jobs, self._total, self._bill = jobs, total, bill
        self._account = Account() if capped(total.budget) else None
        self._meters: dict[int, TotalMeter] = {}

    def submit(self, task: Task) -> Future[PatternResult]:
        meter = self._meters[task.number] = TotalMeter(self._total, self._account)
        return self._submit(contextvars.copy_context().run, self._jobs[task.job].run, task, meter)

    def collect(self, task: Task, future: Future[PatternResult]) -> PatternResult:
        meter = self._meters.pop(task.number)
        self._total.used_up = meter.refused or self._total.used_up
        if self._bill is not None:
            self._bill.append((task.number, meter.receipt.spent, meter.receipt.ran))
        return future.result()

    def close(self, futures: list[Future[PatternResult]]) -> None:
        for meter in self._meters.values():
            meter.stop("cancelled", "The batch was interrupted.")
        concurrent.futures.wait([future for future in futures if not future.cancel()], GRACE)


def _in_daemon(work: Callable[..., PatternResult], *arguments: Any) -> Future[PatternResult]:
    """Like a pool's `submit`, with a new daemon thread.

    Python waits for a pool's threads at exit, so Ctrl-C would have to wait for the slowest call.
    """
    future: Future[PatternResult] = Future()
    future.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    start_thread(settle)
    return future


class _Processes:
    """Runs tasks in other processes, which draw on the total through a database.

    Workers on other machines have no database in common unless the batch has a store. There a task
    is sent only once all that it may spend fits beside what those in flight may.
    """

    def __init__(self, executor: Any, jobs: list[Job], total: Total, bill: Bill | None) -> None:
        self._jobs, self._total, self._bill = jobs, total, bill
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._account = self._shared_account(executor) if capped(total.budget) else None
        self._shares: dict[int, Amount] = {}  # with no account: what each task in flight may spend
        self._submit, self._packed = executor.submit, _pack_jobs(jobs, self._account)
        self._send: Callable[[Any], Any] = lambda file: file
        if is_dask(executor):
            # Without `pure=False`, Dask would merge equal tasks into one.
            self._submit = functools.partial(executor.submit, pure=False)
            # Send the jobs once, as a Dask task. Unlike scattered data, that is computed again if
            # its worker is lost.
            self._packed = self._submit(bytes, self._packed)
            # Likewise each attachment, as long as it is among the 32 most recently used.
            self._send = functools.lru_cache(32)(functools.partial(self._submit, copy.copy))
        if self._account is None and any(
            getattr(job.runner.budget, name, None) is None for job in jobs for name in total.left()
        ):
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
            is_local = is_subclass(cluster, "distributed", "LocalCluster")
            if not (is_local or isinstance(executor, ProcessPoolExecutor)):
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
        packed = _pack_task(task)
        # Hidden in a partial, since Dask replaces an argument that equals one of its keys.
        work = functools.partial(_run_packed, packed_task=packed, total=copy.copy(self._total))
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
        if self._bill is not None:
            self._bill.append((task.number, spent, ran))
        return _unpack(data, attachments_of(task.text))  # type: ignore[no-any-return]

    def close(self, futures: list[Any]) -> None:
        for future in futures:
            future.cancel()
        if self._folder is not None:
            self._folder.cleanup()
        elif self._account is not None and not futures:  # tasks on a worker still draw on it
            with contextlib.suppress(StoreError):
                self._account.delete()


Files = tuple[Attachment, ...]


def _pack_jobs(jobs: list[Job], account: Account | None) -> bytes:
    try:
        return _dumps((jobs, account, os.urandom(8)))  # so that `_load_jobs` caches per batch
    except Exception as error:
        raise ConfigError(
            f"The pattern cannot be sent to another process ({error}). Open connections and make "
            "locks inside its functions, define those at the top of a module, or leave executor= "
            "out to use threads."
        ) from error


@functools.lru_cache(maxsize=2)  # so that a worker loads an index, or connects, only once
def _load_jobs(packed: bytes) -> tuple[list[Job], Account | None]:
    try:
        return pickle.loads(packed)[:2]  # type: ignore[no-any-return]
    except Exception as error:
        raise ConfigError(
            f"A worker cannot load the pattern ({type(error).__name__}: {error}). "
            "Give the workers the same modules and files as this process."
        ) from None


def _pack_task(task: Task) -> bytes:
    """Pickle a task without its attachments, which are sent beside it."""
    try:
        return _dumps(task, attachments_of(task.text))
    except Exception as error:
        raise ConfigError(
            f"Task {task.number} cannot be sent to another process ({error}). Give it plain data, "
            "or leave executor= out to use threads."
        ) from error


def _run_packed(
    packed: bytes, *files: Attachment, packed_task: bytes, total: Total
) -> tuple[bytes, str | None, Usage, bool]:
    """Run one task, in a worker process.

    Gives the pickled result, the limit of the total that stopped it if any, what this attempt
    spent, and whether it ran at all or came from the store.
    """
    jobs, account = _load_jobs(packed)
    meter = TotalMeter(total, account)
    task: Task = _unpack(packed_task, files)
    result = jobs[task.job].run(task, meter)
    try:
        _unpack(data := _dumps(result, files), files)
    except Exception:  # the result holds something like a lock, so send its plain data
        plain = PatternResult.from_dict(result.to_dict())
        plain.exception = result.exception and _error({**parts_of(result.exception), "state": {}})
        data = _dumps(plain)
    refused = meter.refused if result.stop_reason == "budget" else None
    return data, refused, meter.receipt.spent, meter.receipt.ran


def _unpack(data: bytes, files: Files) -> Any:
    """Load what `_dumps` pickled with the same `files`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Attachment:
            return files[place]

    return Unpickler(io.BytesIO(data)).load() if files else pickle.loads(data)


def _dumps(value: object, files: Files = ()) -> bytes:
    """Pickle a value. The other side already has `files`, so only their positions are written."""
    pickler, file = _pickler(), io.BytesIO()
    if files:

        def place(_: object, part: object) -> int | None:
            return files.index(part) if isinstance(part, Attachment) and part in files else None

        pickler = type("Pickler", (pickler,), {"persistent_id": place})
    pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


@functools.cache
def _pickler() -> Any:
    """The pickler class: cloudpickle's if it is installed, and else the standard one.

    cloudpickle, which comes with Dask, can also send lambdas and what a notebook has defined.
    """
    try:
        cloudpickle: Any = importlib.import_module("cloudpickle")
    except ImportError:
        cloudpickle = None
    base: Any = cloudpickle.Pickler if cloudpickle else pickle.Pickler

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # Many exceptions do not survive a pickle, and some hold a request with its key.
            if isinstance(value, Exception):
                return _error, (parts_of(value),)
            if cloudpickle is None:
                return NotImplemented
            # A tool normally pickles by name, but a worker cannot import a script or a notebook.
            if isinstance(value, Tool) and isinstance(value.function, types.FunctionType):
                unimportable = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
                if value.function.__module__ in unimportable:
                    return _rebuilt, (value.function, value._options())
            return super().reducer_override(value)

    return Pickler


def _error(parts: dict[str, Any]) -> Exception:
    """Rebuild an exception from the parts in which it was pickled."""
    return rebuilt_error(parts, find_class)
