"""Handing work to a thread, to another process or to a Dask cluster, for batches and workers."""

from __future__ import annotations

import functools
import importlib
import io
import os
import pickle
import types
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from brain._runtime.threads import start_thread
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.plain import is_subclass
from brain.errors import ConfigError
from brain.stores._codec import parts_of, rebuilt_error
from brain.stores._objects import find_class
from brain.tools._tool import Tool, _rebuilt

T = TypeVar("T")
Files = tuple[Attachment, ...]


class CannotLoadError(ConfigError):
    """Another process lacks what the pattern needs."""


def capacity(executor: Any) -> int:
    """How many tasks the executor runs at once, or 0 if it does not tell."""
    if is_dask(executor):
        return sum(executor.nthreads().values())
    rule = "executor must be a concurrent.futures.Executor or a Dask Client"
    checks.instance(rule, executor, Executor | None)
    return int(getattr(executor, "_max_workers", 0))


def is_dask(executor: object) -> bool:
    return is_subclass(type(executor), "distributed", "Client")


def is_local(executor: object) -> bool:
    """Whether the work stays in this process."""
    return executor is None or isinstance(executor, ThreadPoolExecutor)


def in_daemon(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Like a pool's `submit`, with a new daemon thread.

    Python waits for a pool's threads at exit, so Ctrl-C would have to wait for the slowest call.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    start_thread(settle)
    return future


def sending(executor: Any, shared: bytes) -> tuple[Callable[..., Any], Any]:
    """How to submit a task to other processes, and the argument that stands for `shared` there."""
    if not is_dask(executor):
        return executor.submit, shared
    # Without `pure=False`, Dask would merge equal tasks into one.
    submit = functools.partial(executor.submit, pure=False)
    # Send it once, as a task. Unlike scattered data, that is computed again if its worker is lost.
    return submit, submit(bytes, shared)


def packed(job: object) -> bytes:
    """Pickle what holds a pattern, for `loaded`."""
    try:
        return dumps((job, os.urandom(8)))  # so that `loaded` gives no earlier job's objects
    except Exception as error:
        raise ConfigError(
            f"The pattern cannot be sent to another process ({error}). Open connections and make "
            "locks inside its functions, define those at the top of a module, or leave executor= "
            "out to use threads."
        ) from error


@functools.lru_cache(maxsize=2)  # so that a process loads an index, or connects, only once
def loaded(data: bytes) -> Any:
    try:
        return pickle.loads(data)[0]
    except Exception as error:
        raise CannotLoadError(
            f"A worker cannot load the pattern ({type(error).__name__}: {error}). "
            "Give the workers the same modules and files as this process."
        ) from None


def unpack(data: bytes, files: Files) -> Any:
    """Load what `dumps` pickled with the same `files`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Attachment:
            return files[place]

    return Unpickler(io.BytesIO(data)).load() if files else pickle.loads(data)


def dumps(value: object, files: Files = ()) -> bytes:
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
                return error_of, (parts_of(value),)
            if cloudpickle is None:
                return NotImplemented
            # A tool normally pickles by name, but a worker cannot import a script or a notebook.
            if isinstance(value, Tool) and isinstance(value.function, types.FunctionType):
                unimportable = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
                if value.function.__module__ in unimportable:
                    return _rebuilt, (value.function, value._options())
            return super().reducer_override(value)

    return Pickler


def error_of(parts: dict[str, Any]) -> Exception:
    """Rebuild an exception from the parts in which it was pickled."""
    return rebuilt_error(parts, find_class)
