"""One task of a batch, as an ordinary run of a Runner, on whichever worker gets it.

Where a batch's tasks run: threads, any `concurrent.futures` executor, or a Dask cluster.

Jobs on their way to another process, and results on their way back.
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
import time
import types
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import attrs

from brain._runtime.budget import LIMITS, Budget, Meter, Stop
from brain._runtime.dispatch import pattern_name
from brain._runtime.events import logger
from brain._runtime.frame import Scope, current_frame
from brain._runtime.past import reopen_failures
from brain._runtime.record import BatchRow
from brain._runtime.result import PatternResult
from brain._runtime.threads import GRACE, start_thread
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.plain import is_subclass
from brain._values.span import Span
from brain._values.usage import Usage
from brain.errors import BrainError, ConfigError, RunBusyError, WrongTypeError
from brain.evals._batch.fingerprint import fingerprint
from brain.evals._batch.spending import Grant, GrantMeter, SharedMeter, Total
from brain.evals._cases import attachments_of
from brain.models._choice import default_name, enclosing_model
from brain.patterns import Runner
from brain.stores._codec import find_class, parts_of, rebuilt_error
from brain.tools._tool import Tool, _rebuilt

if TYPE_CHECKING:
    from brain._values.messages import ModelLike
    from brain.authoring import ChildLike
    from brain.stores import Store

_BUSY_WAIT = 0.1


class Task(NamedTuple):
    number: int
    job: int
    text: str  # with any value and attachments on it
    run_id: str | None
    repeat: int  # how many of this job's tasks have been equal to it before
    row: BatchRow = BatchRow("")


class Job:
    """A pattern, set up to run many tasks.

    Attributes:
        prefix: How the ids of its stored runs begin. It holds the pattern's fingerprint.
    """

    def __init__(
        self,
        pattern: ChildLike,
        *,
        model: ModelLike | None,
        budget: Budget | None,
        store: str | os.PathLike[str] | Store | None,
        batch_id: str | None,
        retry_failed: bool,
    ) -> None:
        given = Runner(pattern, model=model, budget=budget, store=store)
        # A Runner is not wrapped in another, so that it can resume the batch's runs itself.
        runner: Any = copy.copy(pattern) if isinstance(pattern, Runner) else Runner(pattern)
        if runner.store and given.store and runner.store._location != given.store._location:
            raise ConfigError(
                f"The pattern is a Runner with the store {runner.store!r}, but store= names "
                f"{given.store!r}. Give only one of them."
            )
        runner.store = given.store or runner.store
        if runner.model is None and getattr(runner.pattern, "model", None) is None:
            # The default is settled here, since it is part of the fingerprint.
            runner.model = model or _default_model()
        self.prefix = f"{batch_id or 'batch'}-{fingerprint(runner)}-" if runner.store else ""
        runner.budget = _strictest(runner.budget, budget)
        self.runner: Runner = runner
        self._retry_failed = retry_failed

    def run(self, task: Task, meter: GrantMeter) -> PatternResult:
        """Run a task, go on with it, or give its stored result."""
        run: Any = self.runner.run
        run_id, own = task.run_id, Meter()
        variant = f"{task.job}.{task.repeat} " if task.job or task.repeat else ""
        scope = Scope(
            (meter, own, meter.receipt),
            variant=variant,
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
        store = self.runner.store
        if store and (row := store._tables.find(run_id)) and row.status == "failed":
            with contextlib.suppress(Stop):  # it was cancelled meanwhile
                store._journal(run_id).opened(
                    lambda record: record.rewrite(reopen_failures(record.tree)), reopen=True
                )


def _default_model() -> ModelLike | None:
    frame = current_frame()
    enclosing = None if frame is None else enclosing_model(frame)
    return enclosing or default_name()


def _strictest(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return first or second
    if any(callable(each) or each.key for each in (first, second)):
        raise ConfigError(
            "A shared budget cannot be joined with another. Give one of them to an inner Runner."
        )
    pairs = {n: (getattr(first, n), getattr(second, n)) for n in (*LIMITS, "tool_errors")}
    least = {n: min((x for x in pair if x is not None), default=None) for n, pair in pairs.items()}
    return Budget(**least)


class Workers(Protocol):
    def submit(self, task: Task) -> Any:
        """A future, or None if the task must wait until another has finished."""

    def collect(self, task: Task, future: Any) -> PatternResult | None:
        """The result of a finished future, or None if the task is to be submitted again."""

    def cancel(self, futures: list[Any]) -> None: ...


def workers_for(executor: Any, jobs: list[Job], total: Total) -> Workers:
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return _Threads(executor, jobs, total)
    return _Processes(executor, jobs, total)


def capacity(executor: Any) -> int:
    """How many tasks it runs at once, or 0 if it does not tell."""
    if is_dask(executor):
        return sum(executor.nthreads().values())
    if executor is not None and not isinstance(executor, Executor):
        raise WrongTypeError(
            "executor must be a concurrent.futures.Executor or a Dask Client, got "
            f"{checks.describe(executor)}."
        )
    return int(getattr(executor, "_max_workers", 0))


def is_dask(executor: object) -> bool:
    return is_subclass(type(executor), "distributed", "Client")


class _Threads:
    def __init__(self, pool: Executor | None, jobs: list[Job], total: Total) -> None:
        self._submit = pool.submit if pool else _in_daemon
        self._jobs, self._total = jobs, total
        self._meters: dict[int, SharedMeter] = {}

    def submit(self, task: Task) -> Future[PatternResult]:
        meter = self._meters[task.number] = SharedMeter(self._total)
        work = functools.partial(self._jobs[task.job].run, task, meter)
        return self._submit(functools.partial(contextvars.copy_context().run, work))

    def collect(self, task: Task, future: Future[PatternResult]) -> PatternResult:
        meter = self._meters.pop(task.number)
        self._total.used_up = meter.refused or self._total.used_up
        if self._total.bill:
            self._total.bill.add(task.number, meter.receipt.spent, meter.receipt.ran)
        return future.result()

    def cancel(self, futures: list[Future[PatternResult]]) -> None:
        for meter in self._meters.values():
            meter.stop("cancelled", "The batch was interrupted.")
        concurrent.futures.wait([future for future in futures if not future.cancel()], GRACE)


def _in_daemon(work: Callable[[], PatternResult]) -> Future[PatternResult]:
    """A pool's threads are waited for at exit, so Ctrl-C would wait for the slowest call."""
    future: Future[PatternResult] = Future()
    future.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    start_thread(settle)
    return future


class _Processes:
    def __init__(self, executor: Any, jobs: list[Job], total: Total) -> None:
        self._jobs, self._total = jobs, total
        self._submit, self._packed = executor.submit, _pack_jobs(jobs)
        self._send: Callable[[Any], Any] = lambda file: file
        if is_dask(executor):
            self._submit = functools.partial(executor.submit, pure=False)  # or equal tasks merge
            # Sent once. Unlike scattered data, it is made again if its worker is lost.
            self._packed = self._submit(bytes, self._packed)
            # So is an attachment, while it is among the latest that tasks had.
            self._send = functools.lru_cache(32)(functools.partial(self._submit, copy.copy))
        runners = [job.runner for job in jobs]
        if any(
            runner.store is None and getattr(runner.budget, name, None) is None
            for runner in runners
            for name in total.capped
        ):
            logger().warning(
                "To keep total= across processes, tasks run one at a time. Give a store=, or a "
                "budget= with the same limits, and they run side by side"
            )

    def submit(self, task: Task) -> Any:
        own = self._jobs[task.job].runner.budget
        grant = self._total.grant(task.number, task.run_id, None if callable(own) else own)
        if grant is None:
            return None
        # In a partial, because Dask takes a text that equals one of its keys for that key's data.
        packed = _pack_task(task)
        work = functools.partial(_run_packed, packed_task=packed, grant=grant)
        return self._submit(work, self._packed, *map(self._send, attachments_of(task.text)))

    def collect(self, task: Task, future: Any) -> PatternResult | None:
        try:
            data, refused, spent, ran = future.result()
        except (BrainError, BrokenExecutor):
            raise  # every other task would end the same way
        except Exception as error:
            if isinstance(error, concurrent.futures.CancelledError | ImportError):
                raise
            self._total.settle(task.number, task.run_id, None, None)
            return PatternResult.from_error(error, run_id=task.run_id or "")
        if self._total.bill:
            self._total.bill.add(task.number, spent, ran)
        result: PatternResult = _unpack(data, attachments_of(task.text))
        again = self._total.settle(task.number, task.run_id, result.usage, refused)
        return None if again else result

    def cancel(self, futures: list[Any]) -> None:
        for future in futures:
            future.cancel()


Files = tuple[Attachment, ...]


def _pack_jobs(jobs: list[Job]) -> bytes:
    try:
        return _dumps((jobs, os.urandom(8)))  # each batch gets copies of its own
    except Exception as error:
        raise ConfigError(
            f"The pattern cannot be sent to another process ({error}). Open connections and make "
            "locks inside its functions, define those at the top of a module, or leave executor= "
            "out to use threads."
        ) from error


@functools.lru_cache(maxsize=2)  # so that a worker loads an index, or connects, only once
def _load_jobs(packed: bytes) -> list[Job]:
    try:
        return pickle.loads(packed)[0]  # type: ignore[no-any-return]
    except Exception as error:
        raise ConfigError(
            f"A worker cannot load the pattern ({type(error).__name__}: {error}). "
            "Give the workers the same modules and files as this process."
        ) from None


def _pack_task(task: Task) -> bytes:
    """Without its attachments, which travel beside it."""
    try:
        return _dumps(task, attachments_of(task.text))
    except Exception as error:
        raise ConfigError(
            f"Task {task.number} cannot be sent to another process ({error}). Give it plain data, "
            "or leave executor= out to use threads."
        ) from error


def _run_packed(
    packed: bytes, *files: Attachment, packed_task: bytes, grant: Grant
) -> tuple[bytes, str | None, Usage, bool]:
    """On a worker: run one task. Gives its packed result, what stopped it, and its receipt."""
    jobs, meter = _load_jobs(packed), GrantMeter(grant)
    task: Task = _unpack(packed_task, files)
    result = jobs[task.job].run(task, meter)
    try:
        _unpack(data := _dumps(result, files), files)
    except Exception:  # it holds a lock, say
        plain = PatternResult.from_dict(result.to_dict())
        plain.exception = result.exception and _error({**parts_of(result.exception), "state": {}})
        data = _dumps(plain)
    refused = meter.refused if result.stop_reason == "budget" else None
    return data, refused, meter.receipt.spent, meter.receipt.ran


def _unpack(data: bytes, files: Files) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Attachment:
            return files[place]

    return Unpickler(io.BytesIO(data)).load() if files else pickle.loads(data)


def _dumps(value: object, files: Files = ()) -> bytes:
    """`files` are attachments that the other side has. Only their places are written."""
    pickler, file = _pickler(), io.BytesIO()
    if files:

        def place(_: object, part: object) -> int | None:
            return files.index(part) if isinstance(part, Attachment) and part in files else None

        pickler = type("Pickler", (pickler,), {"persistent_id": place})
    pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


@functools.cache
def _pickler() -> Any:
    """cloudpickle, which Dask brings, also sends lambdas and what a notebook has defined."""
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
            if isinstance(value, Tool) and isinstance(value.function, types.FunctionType):
                unimportable = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
                if value.function.__module__ in unimportable:
                    return _rebuilt, (value.function, value._options())
            return super().reducer_override(value)

    return Pickler


def _error(parts: dict[str, Any]) -> Exception:
    return rebuilt_error(parts, find_class)
