"""Checks of arguments, functions and input, so that every class words its errors alike."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import itertools
import os
import sys
import types
import typing
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from brain._values.plain import clip
from brain.errors import ConfigError, WrongTypeError

T = TypeVar("T")


EXAMPLE_MODEL = "openai:gpt-6.1-terra"  # the one that errors and help texts suggest


def describe(value: object) -> str:
    """A value and its type, short enough for an error message."""
    return "None" if value is None else f"{type(value).__name__} {clip(repr(value), 60)}"


def wrong_type(rule: str, value: object, advice: str = "") -> WrongTypeError:
    """The error for a value that breaks a rule, such as "limit must be a number"."""
    return WrongTypeError(f"{rule}, got {describe(value)}. {advice}".rstrip())


def instance(rule: str, value: T, types: Any, advice: str = "") -> T:
    """A value of one of these types. `rule` and `advice` are for `wrong_type`."""
    if not isinstance(value, types):
        raise wrong_type(rule, value, advice)
    return value


def iterable(rule: str, value: T, refused: Any = str) -> T:
    """Something to loop over, but none of the `refused` types: a text would give its letters."""
    if isinstance(value, refused) or not isinstance(value, Iterable):
        raise wrong_type(rule, value)
    return value


def whole_number(name: str, value: int, least: int = 1) -> int:
    """An integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(f"{name} must be a whole number", value)
    if value < least:
        raise ConfigError(f"{name} must be at least {least}, got {value}.")
    return int(value)


def optional_cap(name: str, value: int | None) -> int | None:
    """None, or an integer of at least 1."""
    return None if value is None else whole_number(name, value)


def amount(name: str, value: float) -> float:
    """A number of at least 0."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise wrong_type(f"{name} must be a number", value)
    if not value >= 0:
        raise ConfigError(f"{name} must be 0 or more, got {value}.")
    return value


def above_zero(name: str, value: float) -> float:
    """A number of more than 0."""
    if not amount(name, value):
        raise ConfigError(f"{name} must be more than 0.")
    return value


def text(name: str, value: str) -> str:
    """A `str`."""
    return instance(f"{name} must be text", value, str)


def name(name: str, value: str) -> str:
    """A `str` that is not empty."""
    if not text(name, value):
        raise ConfigError(f"{name} is empty. Give a name.")
    return value


def tags(given: Any) -> dict[str, str]:
    """A mapping of texts to texts, as a dict."""
    if isinstance(given, Mapping) and all(isinstance(t, str) for t in (*given, *given.values())):
        return dict(given)
    raise wrong_type("tags must be {name: text}", given)


def function(name: str, value: T, *parameters: str) -> T:
    """An optional function, refused now if it cannot be called with these arguments."""
    if value is not None and not callable(value):
        raise wrong_type(f"{name} must be a function", value)
    if value is not None and (why := misfit(value, len(parameters))):
        raise WrongTypeError(f"{name} is called as {name}({', '.join(parameters)}), but: {why}.")
    return value


def reminder(given: Any) -> tuple[float, Any]:
    """A `remind=`, which is `(seconds, function)`."""
    if not (isinstance(given, tuple | list) and len(given) == 2 and callable(given[1])):
        raise wrong_type("remind must be (seconds, function)", given)
    return amount("remind's time", given[0]), function("remind", given[1], "question")


def misfit(function: Any, arguments: int) -> str | None:
    """Why it cannot be called with so many arguments, if that is known beforehand."""
    try:
        # A decorator may supply some of the arguments of what it wraps.
        inspect.signature(function, follow_wrapped=False).bind(*range(arguments))
    except ValueError:
        pass  # a built-in that does not tell its signature
    except TypeError as error:
        return str(error)
    return None


@functools.lru_cache(64)
def is_loopback(host: str | None) -> bool:
    """Whether a host name or address means this machine."""
    import ipaddress

    try:
        address = ipaddress.ip_address((host or "").strip("[]"))
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_model(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(is_model(item) for item in value)
    has_method = callable(getattr(value, "complete", None)) and not isinstance(value, type)
    return isinstance(value, str) or has_method


def check_model(model: T) -> T:
    if model is not None and not is_model(model):
        names = f'a name such as "local" or "{EXAMPLE_MODEL}"'
        raise wrong_type(f"model= takes {names}, or an object with complete(request)", model)
    return model


def install_hint(extra: str) -> str:
    """The package is not on PyPI, so the line names the place that it was installed from."""
    import json
    from importlib import metadata

    try:
        package = metadata.distribution("brain-patterns")
        origin = json.loads(package.read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {"dir_info": {}}
    if "dir_info" in origin:
        return f'run `pip install ".[{extra}]"` in your clone of brain-patterns'
    url = origin["url"]
    if vcs := origin.get("vcs_info"):  # older pips take git+file: only with a host
        url = f"{vcs['vcs']}+{url.replace('file:///', 'file://localhost/')}@{vcs['commit_id']}"
    return f'run `pip install "brain-patterns[{extra}] @ {url}"`'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of our extras brings."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs the `{extra}` extra ({error}). To get it, {install_hint(extra)}."
        ) from error


def owner(name: str, given: Any) -> Any:
    """Whose memory is meant: None, a text, or a function of the run's context that gives one."""
    if callable(given):
        return function(name, given, "context")
    return given if given is None else text(name, given)


def _max_depth() -> int:
    """One for the whole process, as is the recursion limit that it has to stay within."""
    given = os.environ.get("BRAIN_MAX_JSON_DEPTH", "").strip() or "200"
    if not given.isdecimal() or not int(given):
        raise ConfigError(f"BRAIN_MAX_JSON_DEPTH must be a whole number above 0, got {given!r}.")
    return int(given)


MAX_DEPTH = _max_depth()

_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHER = bytes(set(range(256)) - set(b'[{]}"'))


def is_deeper(source: str | bytes, limit: int) -> bool:
    """Whether the brackets outside a JSON text's strings nest more than `limit` deep.

    Decoders recurse, so deep input must not reach them. It would end in a RecursionError, there or
    in whatever walks the value later, or in a crash where the recursion limit has been raised.
    """
    if len(source) <= limit:
        return False
    data = source.encode(errors="replace") if isinstance(source, str) else source
    if data.count(b"[") + data.count(b"{") <= limit:
        return False
    # Keep only quotes and brackets, with each bracket as the signed byte +1 or -1, and add up.
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_STEPS, _OTHER)
    steps = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return max(itertools.accumulate(memoryview(steps).cast("b")), default=0) > limit


class TooDeepError(ValueError):
    """Its message is a clause, for the error of whoever was reading the JSON."""


def check_depth(source: str | bytes) -> None:
    if is_deeper(source, MAX_DEPTH):
        raise TooDeepError(
            f"the JSON is nested more than {MAX_DEPTH} levels deep; BRAIN_MAX_JSON_DEPTH sets that"
        )


# Looking into a user's function: its name, its hints, and the variables that it holds.


def without_partial(function: Any) -> Any:
    """The function inside any `functools.partial`s, or else the function itself."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(fn: object) -> str:
    """The name of a function, a partial or a callable object."""
    fn = getattr(fn, "func", fn) if not hasattr(fn, "__name__") else fn
    return str(getattr(fn, "__name__", type(fn).__name__))


def hint_of(function: Any, parameter: str | None = None) -> Any:
    """The hint of a parameter, by default the first, or of `"return"`. `Any` if there is none.

    Only this one is evaluated, since the others may name what only a type checker can import.

    Raises:
        NameError: The hint is text, and names something that the function's module does not have.
    """
    if type(function) is types.FunctionType and not hasattr(function, "__wrapped__"):
        code = function.__code__  # reading a signature would be the main cost of the usual step
        parameter = parameter or (code.co_varnames[0] if code.co_argcount else "")
        hint = function.__annotations__.get(parameter, Any)
    else:
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # a built-in function that does not tell it
            return Any
        hints = {name: each.annotation for name, each in signature.parameters.items()}
        hints["return"] = signature.return_annotation
        hint = hints.get(parameter, Any) if parameter else next(iter(hints.values()))
    if hint is inspect.Parameter.empty or hint is Any:
        return Any
    return str if hint == "str" else hint if type(hint) is type else evaluated(hint, function)


def evaluated(hint: Any, function: Any) -> Any:
    """One of a function's hints, with the names in it looked up where the function was written."""
    while (inner := inspect.unwrap(without_partial(function))) is not function:
        function = inner
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = inspect.unwrap(type(function).__call__)
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    names = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    return typing.get_type_hints(holder, names, include_extras=True)["hint"]


def keywords_of(method: Any) -> tuple[frozenset[str], str | None]:
    """The names of a method's parameters, and apart from them that of its `**kwargs`, if any."""
    return _keywords(method.__func__) if inspect.ismethod(method) else _keywords.__wrapped__(method)


@functools.lru_cache(maxsize=1024)
def _keywords(function: Any) -> tuple[frozenset[str], str | None]:
    listed = inspect.signature(function).parameters.values()
    rest = next((each.name for each in listed if each.kind is each.VAR_KEYWORD), None)
    return frozenset(each.name for each in listed if each.name != rest), rest


def closure_of(function: Any) -> dict[str, tuple[types.CellType, Any]]:
    """The cell and value of each variable that a function takes from the one around it."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell, cell.cell_contents
    return found
