"""Jobs on their way to another process, and results on their way back."""

from __future__ import annotations

import functools
import importlib
import io
import os
import pickle
import types
from typing import Any

from brain._runtime.result import PatternResult
from brain._values.attachment import Attachment
from brain._values.usage import Usage
from brain.errors import ConfigError
from brain.evals._batch.job import Job, Task
from brain.evals._batch.total import Grant, GrantMeter
from brain.evals._case import attachments_of
from brain.stores._codec import find_class, parts_of, rebuilt_error
from brain.tools._tool import Tool, _rebuilt

Files = tuple[Attachment, ...]


def pack_jobs(jobs: list[Job]) -> bytes:
    try:
        return _dumps((jobs, os.urandom(8)))  # each batch gets copies of its own
    except Exception as error:
        raise ConfigError(
            f"The pattern cannot be sent to another process ({error}). Open connections and make "
            "locks inside its functions, define those at the top of a module, or leave executor= "
            "out to use threads."
        ) from error


@functools.lru_cache(maxsize=2)  # so that a worker loads an index, or connects, only once
def _jobs(packed: bytes) -> list[Job]:
    try:
        return pickle.loads(packed)[0]  # type: ignore[no-any-return]
    except Exception as error:
        raise ConfigError(
            f"A worker cannot load the pattern ({type(error).__name__}: {error}). "
            "Give the workers the same modules and files as this process."
        ) from None


def pack_task(task: Task) -> bytes:
    """Without its attachments, which travel beside it."""
    try:
        return _dumps(task, attachments_of(task.text))
    except Exception as error:
        raise ConfigError(
            f"Task {task.number} cannot be sent to another process ({error}). Give it plain data, "
            "or leave executor= out to use threads."
        ) from error


def work(
    packed: bytes, *files: Attachment, packed_task: bytes, grant: Grant
) -> tuple[bytes, str | None, Usage, bool]:
    """On a worker: run one task. Gives its packed result, what stopped it, and its receipt."""
    jobs, meter = _jobs(packed), GrantMeter(grant)
    task: Task = unpack(packed_task, files)
    result = jobs[task.job].run(task, meter)
    try:
        unpack(data := _dumps(result, files), files)
    except Exception:  # it holds a lock, say
        plain = PatternResult.from_dict(result.to_dict())
        plain.exception = result.exception and _error({**parts_of(result.exception), "state": {}})
        data = _dumps(plain)
    refused = meter.refused if result.stop_reason == "budget" else None
    return data, refused, meter.receipt.spent, meter.receipt.ran


def unpack(data: bytes, files: Files) -> Any:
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
