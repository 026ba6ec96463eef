"""What `Runner.start` and `send` work out before they store anything."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from brain._runtime.dispatch import pattern_name
from brain._runtime.effects import once
from brain._runtime.frame import current_frame
from brain._values.functions import name_of
from brain.errors import BrainError, ConfigError, WrongTypeError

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
