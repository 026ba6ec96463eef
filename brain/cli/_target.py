"""The patterns that a command line can name: loading a TARGET, and listing the built-in ones."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from brain import patterns
from brain._values import checks
from brain.authoring._child import descriptions
from brain.cli._terminal import show, show_table
from brain.errors import ConfigError, WrongTypeError
from brain.patterns import BasePattern, Child, Runner

_FORMS = "module:object, file.py:object, a registered name, or names joined by >, | or <->"


def load_target(target: str) -> BasePattern:
    """The pattern for `module:object`, `file.py:object`, a registered name or a `quick` expression.

    The object is a pattern, a function of the task, or a class or function that makes a pattern
    from no arguments.
    """
    target = target.strip()
    place, colon, name = target.rpartition(":")
    if not target or target.endswith(".py") or (colon and not (place and name)):
        raise ConfigError(f"The target {target!r} names no pattern. Write {_FORMS}.")
    if not colon:
        return patterns.quick(target) if re.search("[>|]", target) else patterns.resolve(target)
    return _as_pattern(load_object(target), target)


def load_object(target: str) -> Any:
    """Whatever `module:object` or `file.py:object` names."""
    place, _, name = target.rpartition(":")
    if not (place and name):
        raise ConfigError(f"{target!r} names nothing. Write module:object or file.py:object.")
    _make_importable(Path.cwd())
    found: Any = _imported(place)
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigError(f"{place} has no {name!r}.{_suggestion(found)}")
        found = getattr(found, part)
    return found


def as_runner(pattern: BasePattern, model: str | None) -> Runner:
    """A new Runner for the pattern, whose settings the command line may change.

    A pattern that is a Runner is copied and not wrapped, since one with a store must be outermost.
    """
    if not isinstance(pattern, Runner):
        return Runner(pattern, model=model)
    runner: Any = copy.copy(pattern)
    runner.model = runner.model if model is None else model
    return runner  # type: ignore[no-any-return]


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _imported(place: str) -> ModuleType:
    """Import a module by its name or its file's path. Any failure becomes a `ConfigError`."""
    is_file = place.endswith(".py") or "/" in place or os.sep in place
    try:
        return _from_file(Path(place)) if is_file else importlib.import_module(place)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no module {place!r}, installed or in {Path.cwd()}."
            ) from None
        raise ConfigError(f"Importing {place} raised {_described(error)}") from error


def _from_file(given: Path) -> ModuleType:
    path = given.expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    _make_importable(path.parent)
    # A store records the module of each value's class. So the module is named after its file, as
    # an ordinary import would name it, unless another module has that name.
    name = re.sub(r"\W", "_", path.stem)
    while _file_of_module(name) not in (None, path):
        name += "_"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ConfigError(f"{given} is not a Python file. Its name must end in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _file_of_module(name: str) -> Path | None:
    """The file that this module name already means, if any."""
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    spec = importlib.util.find_spec(name)
    return None if spec is None else Path(spec.origin or "").resolve()


def _described(error: BaseException) -> str:
    """An error from an import, with the line of top-level code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    top_level = [frame for frame in frames if frame.name == "<module>"]
    where = f" ({top_level[-1].filename}, line {top_level[-1].lineno})" if top_level else ""
    return f"{type(error).__name__}: {error}{where}"


def _suggestion(owner: object) -> str:
    members = getattr(owner, "__dict__", {}).items()
    names = [name for name, value in members if isinstance(value, BasePattern)]
    return f" Its patterns are: {', '.join(names)}." if names else ""


def _as_pattern(found: Any, target: str) -> BasePattern:
    if isinstance(found, BasePattern):
        return found
    if not callable(found):
        raise WrongTypeError(f"{target} is {checks.describe(found)}, not a pattern or a function.")
    if not _needs_arguments(found):
        made = found()
        if not isinstance(made, BasePattern):
            raise WrongTypeError(f"{target}() gave {checks.describe(made)}, not a pattern.")
        return made
    if isinstance(found, type):
        raise ConfigError(f"The class {target} needs arguments. Make one, and name that instead.")
    return Runner(found, name=Child(found).name)


def _needs_arguments(function: Any) -> bool:
    try:
        signature = inspect.signature(function)
        signature.bind()
    except (TypeError, ValueError):
        return True
    return "task" in signature.parameters  # a function of the task, even with a default


@click.command("patterns", short_help="List the patterns.")
def list_patterns() -> None:
    """List the names that `brain run` takes, and the classes to build with."""
    show_table(("name", "for `brain run NAME`"), descriptions().items())
    show()
    exported = {name: getattr(patterns, name) for name in sorted(patterns.__all__)}
    show_table(
        ("class", "in brain.patterns"),
        (
            (name, (inspect.getdoc(cls) or "").partition("\n\n")[0])
            for name, cls in exported.items()
            if isinstance(cls, type) and issubclass(cls, BasePattern) and cls is not BasePattern
        ),
    )
