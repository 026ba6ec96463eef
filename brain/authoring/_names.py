"""Patterns by name: those of `register`, and those of installed packages."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from brain._runtime.calls import Runnable
from brain._values import checks
from brain.errors import ConfigError, UnknownPatternError, WrongTypeError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "brain.patterns"

Entry = tuple[Callable[[], Any], str]  # a factory and its description

_named: dict[str, Entry] = {}


class Named(str):
    """A registered name that was given as a child, with the pattern that it stood for then."""

    pattern: Any


def register(name: str, factory: Callable[[], Runnable], description: str = "") -> None:
    """Give a pattern a name, which then stands wherever a child does. It replaces an earlier one.

    Args:
        name: The name.
        factory: A class, or a function of no arguments, that makes a new pattern for each use.
        description: What the pattern is for, in a line.
    """
    if not checks.text("name", name) or name != name.strip() or re.search("[>|]", name):
        raise ConfigError(
            f"A pattern cannot be named {name!r}. Give a name with no > or |, nor spaces around it."
        )
    if not callable(factory):
        raise WrongTypeError(
            f"factory must make the pattern, got {checks.describe(factory)}. "
            "Pass its class, or `lambda: pattern`."
        )
    _named[name] = factory, checks.text("description", description)


def named(name: str) -> Named:
    """The name, with a new pattern for it."""
    entry = _named.get(name) or _installed().get(name)
    if entry is None:
        raise UnknownPatternError(
            f"No pattern is named {name!r}. Known: {list(descriptions())}. Add one with register()."
        )
    found = Named(name)
    found.pattern = entry[0]()
    if not isinstance(found.pattern, Runnable):
        raise WrongTypeError(
            f"The factory of {name!r} must return a pattern, got {checks.describe(found.pattern)}."
        )
    return found


def is_built_in(name: str) -> bool:
    factory: Any = _named.get(name, [None])[0]
    return getattr(getattr(factory, "func", None), "__module__", "") == "brain.patterns._registry"


def descriptions() -> dict[str, str]:
    """Every known name, sorted, with its description. No package is imported for this."""
    return {name: about for name, (_, about) in sorted((_installed() | _named).items())}


@functools.cache
def _installed() -> dict[str, Entry]:
    from importlib import metadata  # slow to import, and the built-in names do without it

    return {
        point.name: (functools.partial(_load, point), f"From {point.value}.")
        for point in metadata.entry_points(group=GROUP)
    }


def _load(point: EntryPoint) -> Any:
    try:
        found = point.load()
    except Exception as error:
        raise ConfigError(
            f"The pattern {point.name!r} could not be loaded from {point.value}: {error}. "
            "Mend or uninstall the package that provides it."
        ) from error
    return found() if callable(found) else found
