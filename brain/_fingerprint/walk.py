"""A hash of all that decides a pattern's answers, which is the same in every process."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import brain
from brain._fingerprint import bytecode as _bytecode
from brain._fingerprint import settings as _settings
from brain._fingerprint.bytecode import Changes
from brain._values import checks
from brain._values.functions import closure_of
from brain._values.recipe import is_wrapped
from brain.authoring._child import Named
from brain.errors import ConfigError

OURS, STANDARD, INSTALLED, USERS = "ours", "standard", "installed", "users"
_SPECIAL = {"__init__", "__post_init__", "__call__", "__getitem__", "__getattr__", "__str__"}
_KEY = re.compile(r"(api.?key|secret.?key|authorization|(access|auth|api).?token)$", re.IGNORECASE)
_SCALARS = (str, int, float, bool, bytes, type(None))
_FOREIGN_DEPTH = 3  # objects of other packages, one inside another


def fingerprint(value: object) -> str:
    """It covers classes, settings, and functions with the variables and functions that they use.

    What that code itself changes as it runs, such as a counter or a log, is left out. So are the
    keys of models. Any other key counts, since it may stand for an account with its own data.
    """
    changes = Changes()
    try:
        while True:  # a walk may learn of a change only after it has passed the thing changed
            known = changes.count()
            digest = (walk := _Walk(changes)).of(value)
            # A second walk, so that a pattern with no such key keeps the hash of earlier releases.
            if walk.has_keys:
                with_keys = (walk := _KeyWalk(changes)).of(value)
                digest = with_keys if walk.has_keys else digest
            if changes.count() == known:
                return digest[:16]
    except RecursionError:
        raise ConfigError(
            "The pattern holds data that is nested too deeply to tell whether stored results are "
            "its own. Leave that data out in the __getstate__ of the class that holds it."
        ) from None


class _Walk:
    """Hashes a value without its keys, and notes whether it has any."""

    def __init__(self, changes: Changes) -> None:
        self.has_keys = False
        self._changes = changes
        self._seen: dict[tuple[int, bool, int], tuple[str, object]] = {}
        self._running = True  # false inside a method that no run calls
        self._inside: type | None = None  # whose methods are being walked
        self._foreign = 0

    def of(self, value: object) -> str:
        if type(value) in _SCALARS or type(value) is Named:
            return hex(value) if type(value) is int else ascii(value)
        if id(value) in self._changes.containers:
            return "changes"
        key = id(value), self._running, self._foreign
        if key not in self._seen:
            self._seen[key] = "cycle", value  # held, so that its id is not used again
            text = ascii(self._parts(value))
            self._seen[key] = hashlib.sha256(text.encode()).hexdigest(), value
        return self._seen[key][0]

    def _each(self, values: Iterable[object]) -> list[str]:
        return list(map(self.of, list(values)))

    def _named(self, named: Mapping[str, object]) -> list[tuple[str, str]]:
        return [(name, self._entry(name, named[name])) for name in sorted(named, key=str)]

    def _entry(self, name: object, value: object) -> str:
        is_key = isinstance(name, str) and isinstance(value, str | None) and _KEY.search(name)
        return self._key(value) if is_key else self.of(value)

    def _key(self, key: object) -> str:
        self.has_keys |= bool(key)
        return "key"

    def _parts(self, value: Any) -> object:
        if is_wrapped(value):
            value = value._as_written
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return self._each([value.__func__, value.__self__])
        if isinstance(value, types.BuiltinFunctionType):
            owner = None if value.__name__ in _bytecode.MUTATORS else value.__self__
            return value.__qualname__, self.of(owner)
        if isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType):
            return value.__qualname__
        if isinstance(value, types.ModuleType):
            return value.__name__
        if (origin := typing.get_origin(value)) is not None:
            return self._each([origin, *typing.get_args(value)])
        if isinstance(value, type):
            return self._class(value)
        parts = self.of(type(value)), self._content(value), self._state(value)
        key = self._key(_settings.keys_inside(value))
        return parts if key == "key" else (*parts, key)

    def _content(self, value: Any) -> object:
        if isinstance(value, enum.Enum):
            return value.name, self.of(value.value)
        if isinstance(value, dict | types.MappingProxyType | collections.ChainMap):
            return [(self.of(key), self._entry(key, item)) for key, item in list(value.items())]
        if isinstance(value, list | tuple | collections.deque):
            return self._each(value)
        if isinstance(value, set | frozenset):
            return sorted(self._each(value))
        plain = next((cls for cls in (str, int, float, bytes) if isinstance(value, cls)), None)
        return plain and plain.__repr__(value)

    def _state(self, value: Any) -> object:
        cls = type(value)
        origin = _origin_of(cls)
        if isinstance(value, enum.Enum):
            return None
        if origin == STANDARD and cls is not types.SimpleNamespace:
            return self.of(_settings.of_standard(value))
        if origin == INSTALLED and not _is_part(cls):
            if self._foreign >= _FOREIGN_DEPTH:
                return None
            self._foreign += 1
            state = _settings.of_installed(value)
            digest = self._named(state) if isinstance(state, dict) else self.of(state)
            self._foreign -= 1
            return digest
        if origin == OURS:
            return self._named(_settings.of_ours(value))
        self._changes.note_instance(value)
        state = _settings.of_ours(value)
        chosen = getattr(cls.__getstate__, "__code__", None)
        if chosen is not None and origin_of_file(chosen.co_filename) == USERS:
            with contextlib.suppress(Exception):  # it may refuse to be pickled
                if not isinstance(state := value.__getstate__(), dict):
                    return self.of(state)
                state = _settings.as_first_released(value, {**state})
        return self._named(self._unchanging(state, value))

    def _unchanging(self, state: dict[str, Any], owner: object) -> dict[str, Any]:
        return {
            name: part
            for name, part in state.items()
            if (id(owner), name) not in self._changes.places
            and not isinstance(getattr(type(owner), str(name), None), functools.cached_property)
        }

    def _class(self, cls: type) -> object:
        origin = _origin_of(cls)
        if origin != USERS and not (origin == INSTALLED and _is_part(cls)):
            return cls.__module__.partition(".")[0], cls.__qualname__
        members = {
            name: member
            for name, member in vars(cls).items()
            if (name in _SPECIAL or not (name.startswith("_") and name.endswith("_")))
            and not getattr(member, "__dict__", {}).get("_is_added")  # by `Remembered`
        }
        methods = {n: m for n, m in members.items() if callable(m) or hasattr(m, "__get__")}
        data = {name: member for name, member in members.items() if name not in methods}
        parts, running, outer, self._inside = [], self._running, self._inside, cls
        for name in sorted(methods):
            self._running = running and name in self._changes.called
            parts.append((name, self.of(methods[name])))
        self._running, self._inside = running, outer
        about = self._each([cls.__bases__, _fields(cls)])
        return cls.__name__, parts, about, self._named(self._unchanging(data, cls))

    def _function(self, function: types.FunctionType) -> object:
        code, cells = function.__code__, closure_of(function)
        origin = origin_of_file(code.co_filename)
        defaults = self._each([function.__defaults__, function.__kwdefaults__])
        if origin in (OURS, STANDARD):
            held = {name: value for name, (_, value) in cells.items()}
            wrapped = self.of(getattr(function, "__wrapped__", None))
            return code.co_qualname, defaults, self._named(held) if origin == OURS else wrapped
        reading, space = _bytecode.read(code), function.__globals__
        names = [name for name in reading.globals if name in space and not name.startswith("__")]
        if origin == INSTALLED:  # or else a whole package would be walked
            names = [name for name in names if isinstance(space[name], str)]
        used = {name: (_home(function), space[name]) for name in names} | cells
        if self._running and origin == USERS:
            self._changes.note(reading, used, self._inside)
        changed = self._changes.places
        kept = {name: v for name, (owner, v) in used.items() if (id(owner), name) not in changed}
        for name, module in list(kept.items()):
            if isinstance(module, types.ModuleType) and _origin_of(module) == USERS:
                inside = {a: vars(module)[a] for a in reading.attributes & vars(module).keys()}
                inside = self._unchanging(inside, module)
                kept |= {f"{name}.{attribute}": part for attribute, part in inside.items()}
        return function.__name__, reading.digest, defaults, self._named(kept)


class _KeyWalk(_Walk):
    """Hashes a value with its keys, but for those of its models."""

    def _key(self, key: object) -> str:
        return super()._key(key) + (ascii(key) if key else "")

    def _entry(self, name: object, value: object) -> str:
        is_model = name == "embedder" or (name == "model" and checks.is_model(value))
        return self._without_keys(value) if is_model else super()._entry(name, value)

    def _parts(self, value: Any) -> object:
        return self._without_keys(value) if _takes_requests(value) else super()._parts(value)

    def _without_keys(self, value: object) -> str:
        return _Walk(self._changes).of(value)


def _takes_requests(value: object) -> bool:
    """Whether it has a model's `complete(request)`. A shop's client may have `complete(order)`."""
    method = getattr(type(value), "complete", None)
    parameters = list(inspect.signature(method).parameters) if inspect.isfunction(method) else []
    return parameters[1:2] == ["request"]


def _home(function: types.FunctionType) -> object:
    """What owns its globals: their module, by which other code may name them too."""
    module, space = sys.modules.get(function.__module__), function.__globals__
    return module if getattr(module, "__dict__", None) is space else space


def _fields(cls: type) -> object:
    """What a model is shown of a class that is an output type."""
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except Exception:
        hints = vars(cls).get("__annotations__", {})
    own = {name: hints.get(name) for name in getattr(cls, "__annotations__", ())}
    doc = cls.__doc__ if not str(cls.__doc__).startswith(f"{cls.__name__}(") else None
    return own, doc, vars(cls).get("__pydantic_fields__")


def _is_part(cls: type) -> bool:
    """A pattern or a model counts with its code, even if it comes from an installed package."""
    return hasattr(cls, "as_tool") or hasattr(cls, "complete")


def _origin_of(thing: type | types.ModuleType) -> str:
    name = thing.__module__ if isinstance(thing, type) else thing.__name__
    if file := getattr(sys.modules.get(name), "__file__", None):
        return USERS if name in ("__main__", "__mp_main__") else origin_of_file(file)
    return STANDARD if str(name).partition(".")[0] in sys.stdlib_module_names else USERS


@functools.lru_cache(maxsize=4096)
def origin_of_file(file: str) -> str:
    if file.startswith(os.path.dirname(brain.__file__) + os.sep):
        return OURS
    if re.search(r"[\\/](site|dist)-packages[\\/]", file):
        return INSTALLED
    standard = sysconfig.get_path("stdlib"), os.path.join(sys.base_prefix, "DLLs"), "<frozen "
    return STANDARD if file.startswith((*standard, "<attrs ")) else USERS
