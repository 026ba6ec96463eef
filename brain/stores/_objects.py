"""Rebuilding a user's objects and arrays from stored data, and the stand-ins where that fails.

A store may have been edited, so nothing here imports a module or runs the user's code. A stored
class is looked for only among those already loaded, must be of a kind that holds data, and has its
fields set directly, with no `__init__`, validator or other hook.

Most values that could not be kept are never needed again, so a run that has one is stored, shown
and resumed as any other. Code that does use one gets an error, which leaves the run where it was.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import datetime
import decimal
import fractions
import pathlib
import re
import sys
import types
import uuid
import zoneinfo
from collections.abc import Iterator, Mapping
from datetime import timezone
from typing import Any, NoReturn

import attrs
import msgspec

from brain._runtime.frame import current_frame
from brain._values.plain import is_subclass, loaded_class, slots_of, snapshot, state_of
from brain.errors import ConfigError

# A user's subclass of one of these is rebuilt.
SUBCLASSED: tuple[Any, ...] = (
    *(dict, collections.OrderedDict, collections.Counter, collections.defaultdict),
    *(list, set, frozenset, tuple, str, bytes, bytearray, int, float, complex, decimal.Decimal),
)
# So is one of these, whose constructors take no copy. The second kind keep their data in slots.
TIMES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
SLOTTED = (uuid.UUID, fractions.Fraction, pathlib.Path, type(pathlib.PurePath()))
# Methods that make, copy or set up an object, and have no say in what it gives afterwards.
_LIFE_CYCLE = {
    *("__new__", "__init__", "__init_subclass__", "__class_getitem__", "__dict__"),
    *("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__setstate__"),
}
_MAIN = ("__main__", "__mp_main__")
_REQUIRED: Any = object()  # the default of a field that has none

_FIX = (
    "Pass on data that a store keeps, such as a path or an id, or give the object as the "
    "Runner's context=."
)
_SEEN_THROUGH = (str, bytes, int, float, list, tuple, set, frozenset, Mapping, BaseException, type)


class Unkept:
    """Outside a run it prints as the value did, and equals that text. It can do nothing else.

    Args:
        text: The value's repr.
        where: Where the value was.
        name: The stored name of its class.
        cls: That class, if it is loaded.
        stored: For a value that is kept, but whose library is not loaded: its kind and its parts.
    """

    _is_shared = True  # `detached` leaves it as it is

    def __init__(self, text: str, where: str, name: str, cls: Any, stored: Any = None) -> None:
        self._parts, self._cls, self._stored = [text, where, name], cls, stored

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that it reaches the code that has a hint or a test for its class, and fails there."""
        return Unkept if self._cls is None or issubclass(self._cls, _SEEN_THROUGH) else self._cls

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        _, where, name = self._parts
        module, _, kind = name.partition(":")
        if self._stored is not None:
            raise ConfigError(
                f"The store has {where}, of type {kind}, but loading imports nothing. Import "
                f"{module.partition('.')[0]} before the run is resumed or loaded."
            )
        why = "is nested too deeply, or holds itself" if kind in ("list", "dict") else "is not data"
        raise ConfigError(
            f"The store kept only the repr of {where}, of type {kind}, since it {why}. {_FIX}"
        )

    def __repr__(self) -> str:
        return self._parts[0]

    def __str__(self) -> str:
        return self._refuse() if current_frame() else repr(self)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: object) -> bool:
        return self is other or str(self) == other

    def __hash__(self) -> int:
        return hash(repr(self))

    def __bool__(self) -> bool:
        return bool(str(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # libraries look for such names on any object
            raise AttributeError(name)
        self._refuse()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Unkept, (*self._parts, None, self._stored)


_USES = "len iter contains getitem setitem delitem call enter exit int float lt le gt ge neg"
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or"
for _name in (*_USES.split(), *_OPERATORS.split(), *(f"r{each}" for each in _OPERATORS.split())):
    setattr(Unkept, f"__{_name}__", Unkept._refuse)


class Fields(dict[str, Any]):
    """The fields of a record whose class is not loaded, or has changed too much to hold them."""

    _class_name = ""

    def __getattr__(self, name: str) -> Any:
        if name not in self or name.startswith("_") or not current_frame():
            raise AttributeError(name)
        raise ConfigError(
            f"A stored {self._class_name} came back as a dict, so it has no .{name}. Import its "
            "class before the run is resumed, and give any field that it has gained a default."
        )


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str) -> type | None:
    """The loaded class that has this stored name, if any. Nothing is imported."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    if isinstance(found, type):
        return found
    namesakes = (cls for cls in _all_classes() if cls.__qualname__ == qualname)
    return next((cls for cls in namesakes if _may_be_one_module(module, cls.__module__)), None)


def _may_be_one_module(stored: str, loaded: str) -> bool:
    """A script may since have been imported, or the other way round, and our own classes move."""
    are_ours = stored.startswith("brain.") and loaded.startswith("brain.")
    return stored == loaded or stored in _MAIN or loaded in _MAIN or are_ours


def _all_classes() -> Iterator[type]:
    """Every loaded class. Among the subclasses of one class, the newest comes first."""
    seen: set[int] = set()
    stack: list[type] = [object]
    while stack:
        if id(cls := stack.pop()) not in seen:
            seen.add(id(cls))
            yield cls
            stack.extend(type.__subclasses__(cls))


def holds_data(cls: type) -> bool:
    """Whether it is an attrs, dataclass, msgspec or pydantic class, with no finaliser to run."""
    declared = attrs.has(cls) or dataclasses.is_dataclass(cls)
    modelled = is_subclass(cls, "msgspec", "Struct") or is_subclass(cls, "pydantic", "BaseModel")
    return (declared or modelled) and not (hasattr(cls, "__del__") or hasattr(cls, "_declared"))


def built_in_base(cls: type) -> Any:
    """The built-in type that a user's class adds only Python code to, if any."""
    is_ours = cls.__module__.partition(".")[0] in ("brain", "numpy")
    if is_ours or hasattr(cls, "_fields") or hasattr(cls, "__del__") or holds_data(cls):
        return None
    if base := next((each for each in (*TIMES, *SLOTTED) if issubclass(cls, each)), None):
        makers = (member for name, member in _added_members(cls, base) if name == "__new__")
        is_native = any(isinstance(maker, types.BuiltinFunctionType) for maker in makers)
        return None if is_native or cls in (base, type(pathlib.Path())) else base
    modules = ("builtins", "collections", "decimal")
    bases: Any = [each for each in cls.__mro__[:-1] if each.__module__ in modules]
    if not bases or bases[0] is cls or bases[0] not in SUBCLASSED:
        return None
    try:
        bases[0].__new__(cls)
    except TypeError:  # it has native code of its own
        return None
    return bases[0] if all(issubclass(bases[0], each) for each in bases) else None


def is_native_record(cls: type) -> bool:
    """Whether it is a tuple with named fields such as `time.struct_time`, and can be made anew."""
    own = vars(cls)
    return "n_sequence_fields" in own and isinstance(own.get("__new__"), types.BuiltinFunctionType)


def changes_its_base(cls: type, base: type) -> bool:
    """Whether the built-in type in its place would give other results, with no error."""
    if cls.__module__.partition(".")[0] == "brain" or "n_sequence_fields" in vars(cls):
        return False
    names = _added_methods(cls, base) - _LIFE_CYCLE
    return any(hasattr(base, name) or name == "__missing__" for name in names)


def has_own_methods(cls: type, base: type) -> bool:
    return bool(_added_methods(cls, base) - {"__init__", "__dict__", "__weakref__"})


def _added_methods(cls: type, base: type) -> set[str]:
    return {name for name, member in _added_members(cls, base) if hasattr(member, "__get__")}


def _added_members(cls: type, base: type) -> list[tuple[str, Any]]:
    """All that is defined by those ancestors of `cls`, itself included, which `base` lacks."""
    added = (each for each in cls.__mro__ if not issubclass(base, each))
    return [item for each in added for item in vars(each).items()]


def as_subclass(cls: type | None, plain: Any, state: dict[str, Any]) -> Any:
    """An object of `cls` with these items; only the items if the class is gone."""
    if cls and is_native_record(cls):  # its fields may differ from one system to another
        return cls(plain, {name: item for name, item in state.items() if name in vars(cls)})
    base: Any = cls and built_in_base(cls)
    if cls is None or not base or not isinstance(plain, base):
        return plain
    if base in SLOTTED:
        return _filled(object.__new__(cls), state_of(plain) | state)
    value = base.__new__(cls, *(plain.__reduce_ex__(4)[1] if base in TIMES else [plain]))
    if isinstance(plain, dict):
        for name, item in plain.items():  # an OrderedDict's `__init__` would run the user's code
            base.__setitem__(value, name, item)
        state = state_of(plain) | state if base is collections.defaultdict else state  # its default
    elif isinstance(plain, list | set | bytearray):
        base.__init__(value, plain)
    return _filled(value, state)


def as_record(cls: type | None, stored_name: str, state: dict[str, Any]) -> Any:
    """An object of `cls` with this state; a dict if the class is gone or no longer fits."""
    if cls is not None and holds_data(cls):
        full = snapshot(_defaults(cls)) | state  # a copy, since a default may be a list
        if not any(item is _REQUIRED for item in full.values()):
            with contextlib.suppress(TypeError, AttributeError):
                return _filled(_blank(cls), full)
    own = {name: item for name, item in state.items() if not name.startswith("__pydantic")}
    fields = Fields(own | (state.get("__pydantic_extra__") or {}))
    fields._class_name = stored_name
    return fields


def _filled(value: Any, state: dict[str, Any]) -> Any:
    slots = slots_of(type(value))
    for name, item in state.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif hasattr(value, "__dict__"):
            vars(value)[name] = item
    if "_attrs_cached_hash" in slots:
        slots["_attrs_cached_hash"].__set__(value, None)
    return value


def _blank(cls: Any) -> Any:
    """An instance of `cls`, made without running any of the user's code."""
    if not is_subclass(cls, "msgspec", "Struct"):
        return object.__new__(cls)
    # A Struct is made only by calling its class, so a subclass skips its `__post_init__`.
    maker = cls
    if hasattr(cls, "__post_init__"):
        maker = type(cls)("_Blank", (cls,), {"__post_init__": lambda self: None})
    value = maker(**dict.fromkeys(cls.__struct_fields__))
    vars(object)["__class__"].__set__(value, cls)
    return value


def _defaults(cls: Any) -> dict[str, Any]:
    """Each field's default, in case the class has gained fields since the value was stored.

    A field is `_REQUIRED` if it has none, or only a factory that might run the user's code.
    """

    def pick(default: Any, factory: Any, *missing: Any) -> Any:
        if any(factory is kind for kind in (list, dict, set, tuple)):
            return factory()
        return _REQUIRED if callable(factory) or any(default is m for m in missing) else default

    if attrs.has(cls):
        return {
            f.name: pick(f.default, getattr(f.default, "factory", None), attrs.NOTHING)
            for f in attrs.fields(cls)
            if f.init
        }
    if dataclasses.is_dataclass(cls):
        fields = [f for f in dataclasses.fields(cls) if f.init]
        return {f.name: pick(f.default, f.default_factory, dataclasses.MISSING) for f in fields}
    if is_subclass(cls, "msgspec", "Struct"):
        names, given = cls.__struct_fields__, cls.__struct_defaults__
        padded = [msgspec.NODEFAULT] * (len(names) - len(given)) + list(given)
        return {
            name: pick(default, getattr(default, "factory", None), msgspec.NODEFAULT)
            for name, default in zip(names, padded, strict=True)
        }
    return {
        name: _REQUIRED if f.is_required() else pick(f.default, f.default_factory)
        for name, f in cls.model_fields.items()
    }


# numpy's arrays and pandas' tables as plain values and back, exactly or not at all.
#
# Neither library is imported here: a program that has such a value has loaded them.


# Each kind is named after its class, and comes with the library that has it.
ARRAY_KINDS = {
    **dict.fromkeys(("ndarray", "datetime64", "timedelta64"), "numpy"),
    **dict.fromkeys(("DataFrame", "Series", "Timestamp", "Timedelta", "missing"), "pandas"),
}
_MISSING = ("NA", "NaT")
_NULLABLE = re.compile(r"str|string|boolean|(U?Int|Float)\d+")  # pandas' types with missing items


class NotExact(Exception):
    """It has a part that would not come back as it is."""


def library(name: str) -> Any:
    """The module, once any other thread has finished importing it. None if none has begun."""
    return __import__(name) if sys.modules.get(name) else None


def take_array_apart(value: Any) -> tuple[str, Any] | None:
    """Its kind and its parts. None if it is of no kind here, or cannot be kept exactly."""
    kind = type(value).__name__
    for name in _MISSING:
        if kind == f"{name}Type" and value is loaded_class("pandas", name):
            return "missing", name
    if kind not in ARRAY_KINDS or type(value) is not loaded_class(ARRAY_KINDS[kind], kind):
        return None
    try:
        return kind, _parts(kind, value)
    except NotExact:
        return None


def _parts(kind: str, value: Any) -> Any:
    if ARRAY_KINDS[kind] == "numpy":
        if value.dtype.kind in "VT":  # it has fields, or its texts are kept elsewhere
            raise NotExact
        items = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
        return [value.dtype.str, list(value.shape), items]
    if kind == "Series":
        return [_index_parts(value.index), _column_parts(value), value.name, value.attrs]
    if kind == "DataFrame":
        columns = [_column_parts(column) for _, column in value.items()]
        return [_index_parts(value.index), columns, _index_parts(value.columns), value.attrs]
    return _column_parts(library("pandas").Series([value]))


def _index_parts(index: Any) -> list[Any]:
    kind = type(index).__name__
    if kind == "RangeIndex":
        return ["range", list(index.names), [index.start, index.stop, index.step]]
    if kind == "MultiIndex":
        return [
            "levels",
            list(index.names),
            [list(map(_index_parts, index.levels)), [*index.codes]],
        ]
    step = index.freqstr if kind in ("DatetimeIndex", "TimedeltaIndex") else None
    is_plain = step and step[-1] != "C" and index.freq == type(index)([], freq=step).freq
    return ["items", list(index.names), [_column_parts(index), step if is_plain else None]]


def _column_parts(column: Any) -> list[Any]:
    dtype, array = column.dtype, column.array
    kind = type(dtype).__name__
    if isinstance(dtype, library("numpy").dtype):
        return ["numpy", column.to_numpy()]
    if kind == "CategoricalDtype":
        return ["category", array.codes, _index_parts(dtype.categories), dtype.ordered]
    if kind == "DatetimeTZDtype":
        offset = dtype.tz.utcoffset(None)  # a zone that has summer time has no one offset
        zone = getattr(dtype.tz, "key", None) or getattr(dtype.tz, "zone", None) or offset
        if zone is not None:
            return ["zoned", array.tz_convert(None).to_numpy(), zone]
    if kind == "IntervalDtype":
        return ["interval", _index_parts(array.left), _index_parts(array.right), array.closed]
    if kind == "PeriodDtype":
        return ["period", array.asi8, str(dtype)]
    if _NULLABLE.fullmatch(str(dtype)):
        return ["nullable", array.to_numpy(object, na_value=None).tolist(), str(dtype)]
    raise NotExact


def put_array_together(kind: str, parts: Any) -> Any:
    """The value that `take_array_apart` gave these for. Its library must be loaded."""
    if ARRAY_KINDS[kind] == "numpy":
        numpy, (dtype, shape, items) = library("numpy"), parts
        if isinstance(items, list):
            return numpy.fromiter(items, object, len(items)).reshape(shape)
        array = numpy.frombuffer(items, dtype).reshape(shape).copy()
        return array if kind == "ndarray" else array[()]
    pandas = library("pandas")
    if kind == "missing":
        return getattr(pandas, _MISSING[_MISSING.index(parts)])
    if kind not in ("Series", "DataFrame"):
        return _column(parts).iloc[0]
    index, items, names, attributes = parts
    if kind == "Series":
        value = _column(items)
        value.name = names
    else:
        rows = pandas.RangeIndex(len(_index(index)))
        value = pandas.DataFrame(dict(enumerate(map(_column, items))), index=rows)
        value.columns = _index(names)
    value.index, value.attrs = _index(index), attributes
    return value


def _index(parts: list[Any]) -> Any:
    pandas, (kind, names, rest) = library("pandas"), parts
    if kind == "range":
        return pandas.RangeIndex(*rest, name=names[0])
    if kind == "levels":
        return pandas.MultiIndex(list(map(_index, rest[0])), rest[1], names=names)
    column, step = _column(rest[0]), rest[1]
    index = pandas.Index(column, dtype=column.dtype, name=names[0], tupleize_cols=False)
    return type(index)(index, freq=step) if step else index


def _column(parts: list[Any]) -> Any:
    """A `Series` with these items."""
    pandas, (kind, items, *rest) = library("pandas"), parts
    if kind == "category":
        items = pandas.Categorical.from_codes(items, _index(rest[0]), rest[1])
    elif kind == "zoned":
        zone = zoneinfo.ZoneInfo(rest[0]) if isinstance(rest[0], str) else timezone(rest[0])
        items = pandas.array(items).tz_localize("UTC").tz_convert(zone)
    elif kind == "interval":
        items = pandas.arrays.IntervalArray.from_arrays(_index(items), _index(rest[0]), rest[1])
    elif kind == "period":
        items = pandas.arrays.PeriodArray(items, pandas.PeriodDtype(rest[0]))
    elif kind == "nullable" and _NULLABLE.fullmatch(rest[0]):
        items = pandas.array(items, rest[0])
    return pandas.Series(items, dtype=items.dtype)
