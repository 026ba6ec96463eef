"""What a command line can name (a TARGET, a store, a context), and the options that do so."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import click
from click import option

from brain import patterns
from brain._values import checks
from brain.authoring._child import descriptions
from brain.cli._terminal import show, show_table
from brain.errors import ConfigError, WrongTypeError
from brain.patterns import BasePattern, Child, Runner
from brain.stores import RunInfo, Store, open_store

Decorator = Callable[[Any], Any]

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
            message = f"There is no module {place!r}, installed or in {Path.cwd()}."
            raise ConfigError(message) from None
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


def option_group(*options: Decorator) -> Decorator:
    """Several click options as one decorator, for the commands that share them."""
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(options), command)


def count_option(name: str, help: str, **more: Any) -> Decorator:
    return option(name, metavar="N", type=click.IntRange(1), help=help, **more)


def output_file_option(name: str, help: str) -> Decorator:
    """An option for a file to write. Its folder is checked at once, before a run costs money."""

    def check(_context: object, _parameter: object, path: Path | None) -> Path | None:
        if path is not None and not path.resolve().parent.is_dir():
            raise click.BadParameter(f"There is no folder {path.resolve().parent}.")
        return path

    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return option(name, metavar="FILE", type=kind, callback=check, help=help)


def existing_store(place: str) -> Store:
    """Open a store, but do not create one at a mistyped path."""
    path = place.removeprefix("sqlite:///")
    if "://" not in path and not os.path.exists(os.path.expanduser(path)):
        raise click.BadParameter(f"There is no store at {path}.", param_hint="'--store'")
    return open_store(place)


def load_runner(target: str, store: Store | None, model: str | None) -> Runner:
    """A Runner for TARGET, with this store and model if they are given, and else its own."""
    with redirect_stdout(sys.stderr):
        runner = as_runner(load_target(target), model or None)
    runner.store = store or runner.store
    return runner


def stored_runner(
    target: str, store: str | None, model: str | None = None, *, may_create: bool = False
) -> Runner:
    """Like `load_runner`, for a command that needs a store."""
    opened = None if store is None else Store(store) if may_create else existing_store(store)
    runner = load_runner(target, opened, model)
    if runner.store is None:
        raise click.UsageError(f"{target} is no Runner with a store. Give --store.")
    return runner


class ContextOption:
    """What `--context` gave: JSON, an object, or a function that makes one from a `RunInfo`."""

    def __init__(self, text: str | None) -> None:
        self.text, self._given = text, None
        if text is not None and text.lstrip().startswith(("{", "[", '"')):
            self._given = from_json(text, "--context")
        elif text is not None:
            with redirect_stdout(sys.stderr):
                self._given = load_object(text)

    def for_new_run(self) -> Any:
        if callable(self._given):
            raise click.UsageError("A new run has no RunInfo yet. Give --context as JSON.")
        return self._given

    def for_stored_run(self, info: RunInfo) -> Any:
        return self._given(info) if callable(self._given) else self._given


context_option = option(
    "--context",
    metavar="CONTEXT",
    callback=lambda _context, _parameter, text: ContextOption(text),
    help="As JSON, or as module:function of a stored run's RunInfo.",
)
_ABOUT_MODEL = (
    f"For every call that names none, such as {checks.EXAMPLE_MODEL}. By default BRAIN_MODEL."
)
model_option = option("--model", metavar="MODEL", help=_ABOUT_MODEL)
output_options = option_group(
    option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    output_file_option("--html", "Also save the result as a page."),
)
store_option = option(
    "--store",
    metavar="PATH_OR_URL",
    required=True,
    callback=lambda _context, _parameter, place: existing_store(place),
    help="Where the runs are.",
)
own_store_option = option(
    "--store", metavar="PATH_OR_URL", help="Where the runs are. By default in TARGET's own store."
)


def from_json(text: str, option: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"It is not JSON: {error}.", param_hint=option) from None


@click.command("patterns", short_help="List the patterns.")
def list_patterns() -> None:
    """List the names that `brain run` takes, and the classes to build with."""
    show_table(("name", "for `brain run NAME`"), descriptions().items())
    show()
    exported = {name: getattr(patterns, name) for name in sorted(patterns.__all__)}
    rows = [
        (name, (inspect.getdoc(cls) or "").partition("\n\n")[0])
        for name, cls in exported.items()
        if isinstance(cls, type) and issubclass(cls, BasePattern) and cls is not BasePattern
    ]
    show_table(("class", "in brain.patterns"), rows)
