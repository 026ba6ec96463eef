"""Where a batch's tasks run: threads, any `concurrent.futures` executor, or a Dask cluster."""

from __future__ import annotations

import concurrent.futures
import contextvars
import copy
import functools
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any, Protocol

from brain._runtime.events import logger
from brain._runtime.result import PatternResult
from brain._runtime.threads import GRACE, start_thread
from brain._values import checks
from brain._values.plain import is_subclass
from brain.errors import BrainError, WrongTypeError
from brain.evals._batch.job import Job, Task
from brain.evals._batch.total import SharedMeter, Total
from brain.evals._case import attachments_of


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
    if _is_dask(executor):
        return sum(executor.nthreads().values())
    if executor is not None and not isinstance(executor, Executor):
        raise WrongTypeError(
            "executor must be a concurrent.futures.Executor or a Dask Client, got "
            f"{checks.describe(executor)}."
        )
    return int(getattr(executor, "_max_workers", 0))


def _is_dask(executor: object) -> bool:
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
        from brain.evals._batch import shipping as _shipping

        self._shipping, self._jobs, self._total = _shipping, jobs, total
        self._submit, self._packed = executor.submit, _shipping.pack_jobs(jobs)
        self._send: Callable[[Any], Any] = lambda file: file
        if _is_dask(executor):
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
        packed = self._shipping.pack_task(task)
        work = functools.partial(self._shipping.work, packed_task=packed, grant=grant)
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
        result: PatternResult = self._shipping.unpack(data, attachments_of(task.text))
        again = self._total.settle(task.number, task.run_id, result.usage, refused)
        return None if again else result

    def cancel(self, futures: list[Any]) -> None:
        for future in futures:
            future.cancel()
