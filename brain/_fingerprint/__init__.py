"""A hash of all that decides a pattern's answers, which is the same in every process."""

from __future__ import annotations

import collections
import contextlib
import dis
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
from types import CodeType
from typing import Any, NamedTuple

import brain
from brain._fingerprint import settings as _settings
from brain._values import checks
from brain._values.checks import closure_of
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
            owner = None if value.__name__ in MUTATORS else value.__self__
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
        reading, space = _read_code(code), function.__globals__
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


# Reads the user's compiled code to learn which names it uses, and which it changes as it runs.
#
# A batch's fingerprint hashes the code and the values that it uses. It must leave out the values
# that the code changes, such as counters, logs and caches, or each run would change the hash.
#
# Compiled code is what really runs. Source text may be missing, as in a notebook or for a lambda,
# or may have been edited since it was loaded.


MUTATORS = frozenset(
    {
        *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "subtract"),
        *("pop", "popleft", "popitem", "remove", "discard", "clear"),
    }
)
_CONTAINERS = (list, dict, set, collections.deque)
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
Chain = tuple[str, ...]  # a variable and its attributes, such as `self.stats.calls`


class Reading(NamedTuple):
    """What `read` found in a function, including the functions that are nested in it."""

    digest: str
    globals: frozenset[str]
    attributes: frozenset[str]
    assigned: frozenset[Chain]  # by `a.b = ...`, or by `a = ...` after `global` or `nonlocal`
    filled: frozenset[Chain]  # by `a.b.append(...)`, `a.b[k] = ...` and the like


@functools.lru_cache(maxsize=4096)
def _read_code(code: CodeType) -> Reading:
    """Hash a function's code, and list the names that it uses and changes.

    Comments, line numbers and the file's name make no difference to the hash.
    """
    found: dict[str, set[Any]] = {name: set() for name in Reading._fields[1:]}
    # The last chain loaded at each source position. `a.b[k] = v` begins where `a.b` does, so the
    # position tells which container is stored into, whatever was loaded for `k` in between.
    last_at: dict[tuple[Any, Any], Chain] = {}
    chain: Chain = ()
    before = ""
    for step in dis.get_instructions(code):
        does, name = step.opname, step.argval
        at = (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
        if does in ("LOAD_GLOBAL", "LOAD_NAME"):
            found["globals"].add(name)
        if any(load in does for load in _VARIABLES):
            chain = last_at[at] = (name[-1] if isinstance(name, tuple) else name,)
        elif does in ("LOAD_ATTR", "LOAD_METHOD"):
            found["attributes"].add(name)
            if chain and name in MUTATORS:
                found["filled"].add(chain)
            chain = last_at[at] = (*chain, name) if chain else ()
            if chain and before == "COPY":  # `a.b += 1`
                found["assigned"].add(chain)
        elif does not in ("EXTENDED_ARG", "COPY"):
            if does == "STORE_GLOBAL" or (does == "STORE_DEREF" and name in code.co_freevars):
                found["assigned"].add((name,))
            elif does == "STORE_ATTR" and chain:
                found["assigned"].add((*chain, name))
            elif does in ("STORE_SUBSCR", "DELETE_SUBSCR") and at[1] and last_at.get(at):
                found["filled"].add(last_at[at])
            chain = ()
        before = does
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for field, names in found.items():
                names |= getattr(_read_code(inner), field)
    parts = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames
    digest = hashlib.sha256(ascii((parts, _constant(code.co_consts))).encode()).hexdigest()
    return Reading(digest, *map(frozenset, found.values()))


def _constant(value: object) -> str:
    """A constant of the code, as text that is the same in every process."""
    if isinstance(value, CodeType):
        return _read_code(value).digest
    if isinstance(value, tuple):
        return ascii([_constant(item) for item in value])
    if isinstance(value, frozenset):  # whose order differs between processes
        return ascii(sorted(map(_constant, value)))
    return ascii(value)


class Changes:
    """The variables, attributes and containers that the user's code changes during a run.

    In doubt, a value is not listed and so stays in the fingerprint: to run a task again costs
    less than to reuse a wrong result.

    Attributes:
        called: The methods that a run may call. Changes made by other methods count as set-up.
        places: Variables and attributes that are assigned to, as `(id(owner), name)`.
        containers: Lists, dicts and sets that are filled, by their ids.
    """

    def __init__(self) -> None:
        self.called = {"run", "complete", "__call__"}
        self.places: dict[tuple[int, str], object] = {}
        self.containers: dict[int, object] = {}
        self._methods: set[tuple[type, Reading]] = set()

    def count(self) -> int:
        """How much is known so far. It only grows, so an equal count means that nothing is new."""
        return sum(map(len, vars(self).values()))

    def note(
        self, reading: Reading, variables: Mapping[str, tuple[object, Any]], cls: type | None
    ) -> None:
        """Record what one function changes.

        `variables` gives the owner and the value of each global or closure variable that it uses.
        `cls` is its class, if it is a method.
        """
        self.called |= reading.attributes
        if cls is not None:
            self._methods.add((cls, reading))
        self._follow(reading, variables)

    def note_instance(self, instance: object) -> None:
        """Record what the methods seen so far change on this object, through `self`."""
        for cls, reading in self._methods:
            if cls in type(instance).__mro__:
                self._follow(reading, {"self": (None, instance)})

    def _follow(self, reading: Reading, variables: Mapping[str, tuple[object, Any]]) -> None:
        for chain in reading.assigned | reading.filled:
            if chain[0] not in variables:
                continue
            owner, value = variables[chain[0]]
            for name in chain[1:]:
                owner, value = value, _attribute(value, name)
            if chain in reading.assigned:
                self.places[id(owner), chain[-1]] = owner
            elif isinstance(value, _CONTAINERS):
                self.containers[id(value)] = value


def _attribute(owner: object, name: str) -> object:
    """Read an attribute or a slot without running a property."""
    found = inspect.getattr_static(owner, name, None)
    return getattr(owner, name, None) if isinstance(found, types.MemberDescriptorType) else found
