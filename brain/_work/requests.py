"""What `Runner.start` and `send` work out before they store anything."""

from __future__ import annotations

import datetime
import os
from collections.abc import Iterator, Mapping
from typing import Any

from brain._runtime.dispatch import pattern_name
from brain._runtime.frame import current_frame
from brain._values.functions import name_of
from brain._values.plain import digest
from brain.errors import ConfigError


def names_of_steps(pattern: Any) -> Iterator[str]:
    """The names of a pattern's own children, tools and callbacks, old and new."""
    from brain.authoring._settings import parts, runnables

    for value in parts(pattern).values():
        given = value.values() if isinstance(value, Mapping) else value
        for each in given if isinstance(value, list | tuple | Mapping) else [value]:
            for step in [*runnables(each)] or [each] * callable(each):
                is_changed = getattr(step, "_stands_for", None)
                yield from names_of_steps(step) if is_changed else [_name_of_step(step)]


def _name_of_step(step: Any) -> str:
    return pattern_name(step) if hasattr(step, "as_tool") else name_of(step)


def id_of_request(*parts: object) -> str:
    """A random id. Inside a run, one that is the same when a resume comes here again."""
    if (frame := current_frame()) is None:
        return os.urandom(12).hex()
    request, record = digest(*parts), frame.run.record
    return digest(record.id, record.birth, frame.place, request, frame.count(request))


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
