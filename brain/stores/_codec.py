"""Python values as JSON and back.

JSON data stands for itself, with two exceptions. A string `"@7"` is the eighth in the run's list of
texts: long texts, and any that begin with `@`, are written that way, so that each is stored once.
An object with the key `"$"` is a value of the kind that this key names.

A store may have been edited, so reading imports nothing and runs none of the user's code. A stored
class is looked for only among those already loaded, must be of a kind that holds data, and has its
fields set directly, with no `__init__`, validator or other hook.

A value that cannot be kept comes back as an `Unkept`, and never as a text that could pass for it.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import math
import pathlib
import re
import sys
import traceback
import types
import uuid
import zoneinfo
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import msgspec

from brain._runtime.result import PatternResult
from brain._values.attachment import Attachment
from brain._values.checks import is_deeper
from brain._values.messages import Message
from brain._values.plain import SURROGATE, is_subclass, loaded_class, slots_of, snapshot, state_of
from brain._values.secrets import masked, masked_setting
from brain._values.span import Span
from brain._values.task import Filled, Task, with_attachments
from brain._values.tracked import TRACKED
from brain.errors import BrainError
from brain.stores import _arrays
from brain.stores._unkept import Fields, Unkept

_SHORT = 24  # a shorter text is not worth a reference
_MAX_DEPTH = 100
_MAX_JSON_DEPTH = 4 * _MAX_DEPTH + 20  # a level of a value is written as up to four
_INSIDE_PAIR = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")

# Kinds that are written as one string: the class, how it is written, how it is read.
_SCALARS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, float.__repr__, float),  # NaN and the infinities
    "int": (int, hex, lambda text: int(text, 16)),  # one that JSON readers may refuse
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda delta: str(delta // datetime.timedelta.resolution),
        lambda text: int(text) * datetime.timedelta.resolution,
    ),
    "decimal": (decimal.Decimal, decimal.Decimal.__str__, decimal.Decimal),
    "complex": (complex, complex.__repr__, complex),
    "fraction": (
        fractions.Fraction,
        lambda ratio: f"{ratio.numerator:x}/{ratio.denominator:x}",
        lambda text: fractions.Fraction(*(int(part, 16) for part in text.split("/"))),
    ),
    "bytearray": (
        bytearray,
        lambda data: base64.b64encode(data).decode(),
        lambda text: bytearray(base64.b64decode(text)),
    ),
    "uuid": (uuid.UUID, uuid.UUID.__str__, uuid.UUID),
    "path": (pathlib.PurePath, pathlib.PurePath.__str__, pathlib.Path),
}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BASES = (dict, list, str, *_COLLECTIONS.values(), *(kind for kind, _, _ in _SCALARS.values()))
# Classes that count as kept whole when they come back as one of `_BASES`.
_EXACT = {
    *_BASES,
    *TRACKED.values(),
    collections.Counter,
    type(pathlib.Path()),
    Filled,
    Task,
    Fields,
}
# A user's subclass of one of these is rebuilt.
_SUBCLASSED: tuple[Any, ...] = (
    *(dict, collections.OrderedDict, collections.Counter, collections.defaultdict),
    *(list, set, frozenset, tuple, str, bytes, bytearray, int, float, complex, decimal.Decimal),
)
# So is one of these, whose constructors take no copy. The second kind keep their data in slots.
_TIMES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_SLOTTED = (uuid.UUID, fractions.Fraction, pathlib.Path, type(pathlib.PurePath()))
# Methods that make, copy or set up an object, and have no say in what it gives afterwards.
_LIFE_CYCLE = {
    *("__new__", "__init__", "__init_subclass__", "__class_getitem__", "__dict__"),
    *("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__setstate__"),
}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}

Notice = Callable[[object, str, bool], None]

_MAIN = ("__main__", "__mp_main__")

_REQUIRED: Any = object()

_PLAIN = (str, int, float, bool, bytes, type(None))
# Begins the note that holds a stored error's traceback.
_NOTE = "Traceback of the recorded failure (most recent call last):"


def dumps(data: Any) -> str:
    """Compact JSON, which can hold any `str`."""
    try:
        return msgspec.json.encode(data).decode()
    except (UnicodeEncodeError, TypeError):  # a lone surrogate, or a subclass of str
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
        return text.encode("utf-8", "backslashreplace").decode()


def loads(text: str) -> Any:
    """Parse stored JSON, but refuse nesting that is deep enough to overflow the stack."""
    if is_deeper(text, _MAX_JSON_DEPTH):
        raise ValueError(f"the JSON is nested more than {_MAX_JSON_DEPTH} levels deep")
    return json.loads(text)


class _TooDeep(Exception):
    """Leaves the encoding of a value that must not be cut short."""


class Codec:
    """Encodes and decodes the values of one run or turn, and keeps the texts that they share.

    Args:
        notice: Called as `notice(value, key, is_lost)` for a value that will not come back as it
            is. If `is_lost`, only its repr is written. Otherwise it comes back as its base class,
            or with a stand-in for a part.
        fetch: Gives the bytes of a stored attachment, by their digest.
    """

    def __init__(self, notice: Notice = lambda *_: None, fetch: Any = None) -> None:
        self.notice = notice
        self.texts: list[str] = []
        self.classes: dict[str, type | None] = {}
        self._numbers: dict[str, str] = {}  # the reference for each text
        self._written = 0  # how many of the texts are stored already
        self._inside: set[int] = set()  # ids of the values being encoded, to notice a cycle
        self.files: dict[str, bytes] = {}  # attachments by digest, stored apart from the JSON
        self.fetch = fetch
        self._new_files: dict[str, bytes] = {}
        self._must_be_whole = False
        self._as_text = False
        # What could not be kept, by the id of its data. This process can still have it back.
        self._originals: dict[int, tuple[Any, Any]] = {}

    def new_files(self) -> dict[str, bytes]:
        """The attachments that were first met since the last call."""
        files, self._new_files = self._new_files, {}
        return files

    def new_texts(self) -> list[str | list[str]]:
        """The texts that were added since the last call.

        JSON would join two lone surrogates that make a pair, so a text with those is given in
        pieces.
        """
        self._originals.clear()  # the data is on its way to a store
        texts, self._written = self.texts[self._written :], len(self.texts)
        return [
            t if t.isascii() or not _INSIDE_PAIR.search(t) else _INSIDE_PAIR.split(t) for t in texts
        ]

    def add_texts(self, texts: list[str | list[str]]) -> None:
        """Take in stored texts, as `new_texts` gave them."""
        for stored in texts:
            text = stored if isinstance(stored, str) else "".join(stored)
            self._numbers[text] = f"@{len(self.texts)}"
            self.texts.append(text)
        self._written = len(self.texts)

    def text(self, text: str) -> str:
        """A short text as it is, or else a reference to it."""
        if len(text) < _SHORT and text[:1] != "@" and _is_clean(text):
            return text
        if (number := self._numbers.get(text)) is None:
            number = self._numbers[text] = f"@{len(self.texts)}"
            self.texts.append(text)
        return number

    def encode(self, value: Any, key: str = "") -> Any:
        """JSON data for `value`. `key` says where the value is, for a warning."""
        cls = type(value)
        if cls is str:
            return self.text(value)
        if value is None or cls is bool or (cls is int and value.bit_length() < 64):
            return value
        if cls is float and math.isfinite(value):
            return value
        if len(self._inside) > _MAX_DEPTH and self._must_be_whole:
            raise _TooDeep
        if id(value) in self._inside or len(self._inside) > _MAX_DEPTH:
            return self._encode_lost(value, key, "...")
        self._inside.add(id(value))
        try:
            if cls is list:
                return self._encode_list(value, key)
            return (self._encode_dict if cls is dict else self._encode_object)(value, key)
        finally:
            self._inside.discard(id(value))

    def whole(self, value: Any, key: str) -> Any:
        """As `encode`, for a value that code will work with. If it is too deep, none is kept."""
        self._must_be_whole = True
        try:
            return self.encode(value, key)
        except _TooDeep:
            return self._encode_lost(value, key, "...")
        finally:
            self._must_be_whole = False

    def shown(self, value: Any, key: str) -> Any:
        """As `encode`, for a value that is only shown. Any object in it becomes its repr."""
        self._as_text = True
        try:
            return self.encode(value, key)
        finally:
            self._as_text = False

    def _encode_lost(self, value: Any, key: str, text: str) -> Any:
        self.notice(value, key, True)
        return self._stand_in(value, key, text)

    def _stand_in(self, value: Any, key: str, text: str) -> Any:
        """Data that comes back as an `Unkept`, which prints as `text`."""
        if self._as_text:
            return self.text(text)
        data = {"$": "lost", "v": list(map(self.text, [text, key, _class_name(type(value))]))}
        self._originals[id(data)] = data, value
        return data

    def _encode_array(self, value: Any, key: str) -> Any:
        """Data for a value of numpy or pandas. None for any other."""
        if self._as_text or (taken := _arrays.take_apart(value)) is None:
            return None
        about = [_repr(value), key, _class_name(type(value))]
        return {"$": "array", "v": self.encode([about, *taken], key)}

    def _encode_container(self, value: Any, key: str) -> Any:
        """Data for a container that is more than its items. None for any other value."""
        cls = type(value)
        if cls is collections.defaultdict:
            factory = value.default_factory
            if factory in _FACTORIES.values():
                return {"$": "defaultdict", "v": [factory.__name__, self._encode_dict(value, key)]}
            if factory is not None:
                self.notice(value, key, False)
                factory = self._stand_in(factory, f"the default of {key}", _repr(factory))
            return {"$": "defaultdict", "v": [factory, self._encode_dict(value, key)]}
        if cls is collections.OrderedDict:
            return {"$": "ordered", "v": self._encode_dict(value, key)}
        if cls is collections.deque:
            return {"$": "deque", "v": [self._encode_list(list(value), key), value.maxlen]}
        if cls is range:
            return {"$": "range", "v": self.encode([value.start, value.stop, value.step])}
        if _is_native_record(cls):
            items, more = value.__reduce__()[1]
            parts = [self.encode(items, key), self.encode(more, key)]
            return {"$": "subclass", "class": self._name(cls), "v": parts}
        base = _built_in_base(cls)
        return base and self._encode_subclass(value, base, key)

    def _encode_subclass(self, value: Any, base: Any, key: str) -> Any:
        """Data for a value of a user's subclass of `base`. None if `base` reads just the same.

        One that holds more than plain values may be an API's reply, with its client and its key.
        """
        of_base = slots_of(base)
        state = {name: item for name, item in state_of(value).items() if name not in of_base}
        if all(map(_is_plain, state.values())):
            kept = self.encode(state, key)
        elif self._as_text or not _has_own_methods(type(value), base):
            return None
        else:
            kept = {"$": "dict", "v": []}
            for name, item in state.items():
                if _is_harmless(name, item):
                    part = self.encode(item, key)
                else:
                    self.notice(value, key, False)
                    part = self._stand_in(item, f"{key}.{name}", f"<{type(item).__name__}>")
                kept["v"].append([self.encode(name), part])
        if base in (*_TIMES, *_SLOTTED):
            plain = self._encode_scalar(value)
        elif base is collections.defaultdict:
            plain = self.encode(base(value.default_factory, value), key)
        else:
            plain = self.encode(str.__str__(value) if base is str else base(value), key)
        return {"$": "subclass", "class": self._name(type(value)), "v": [plain, kept]}

    def _encode_scalar(self, value: Any) -> Any:
        """Data for one of `_SCALARS`, as that class. None for any other value."""
        if isinstance(value, datetime.datetime) and (zone := getattr(value.tzinfo, "key", None)):
            moment = datetime.datetime.isoformat(value)
            return {"$": "zoned", "v": [self.text(moment), self.text(zone)]}
        for kind, (base, write, _) in _SCALARS.items():
            if isinstance(value, base):
                return {"$": kind, "v": self.text(write(value))}
        return None

    def _encode_object(self, value: Any, key: str) -> Any:
        cls = type(value)
        if cls is Message:  # each turn of a chat has some, so they skip the other tests
            return self._encode_fields(value, key)
        if cls is tuple:
            return {"$": "tuple", "v": self._encode_list(list(value), key)}
        if cls is Unkept:
            if self._as_text:
                return self.text(repr(value))
            if value._stored is None:
                return {"$": "lost", "v": list(map(self.text, value._parts))}
            return {"$": "array", "v": self.encode([value._parts, *value._stored], key)}
        if cls is Task and value.attachments:
            return {"$": "attached", "v": self.encode([str.__str__(value), *value.attachments])}
        if isinstance(value, Attachment):
            if value.data is not None and value._digest not in self.files:
                self.files[value._digest] = self._new_files[value._digest] = value.data
            parts = [value.url or value._digest, value.url is None, value.media_type, value.name]
            return {"$": "attachment", "v": self.encode(parts)}
        if isinstance(value, enum.Enum):
            return {"$": "enum", "class": self._name(cls), "v": self.encode(value.value, key)}
        if data := self._encode_array(value, key) or self._encode_container(value, key):
            return data
        if is_subclass(cls, "numpy", "generic") and type(value.item()) is not cls:
            return self.encode(value.item(), key)
        if isinstance(value, _BASES) and cls not in _EXACT and not hasattr(cls, "_fields"):
            if _changes_its_base(cls) and not self._as_text:
                return self._encode_lost(value, key, _repr(value))
            self.notice(value, key, False)
        if isinstance(value, collections.Counter):
            return {"$": "counter", "v": self._encode_dict(value, key)}
        if isinstance(value, dict):
            return self._encode_dict(value, key)
        if isinstance(value, list):
            return self._encode_list(value, key)
        if isinstance(value, str):
            return self.text(str.__str__(value))
        if data := self._encode_scalar(value):
            return data
        for kind, base in _COLLECTIONS.items():
            if isinstance(value, base):
                named = {"class": self._name(cls)} if hasattr(cls, "_fields") else {}
                return {"$": kind, "v": self._encode_list(list(value), key), **named}  # type: ignore[call-overload]
        if isinstance(value, PatternResult | Span):
            kind = "span" if isinstance(value, Span) else "result"
            return {"$": kind, "v": self.encode(value.to_dict(), key)}
        if isinstance(value, BaseException):
            self._name(cls)
            return {"$": "error", "v": self.encode(parts_of(value), key)}
        if _holds_data(cls):
            return self._encode_fields(value, key)
        return self._encode_lost(value, key, _repr(value))

    def _encode_fields(self, value: Any, key: str) -> Any:
        name = self._name(type(value))
        return {"$": "object", "class": name, "v": self.encode(state_of(value), key)}

    def _encode_dict(self, value: dict[Any, Any], key: str) -> Any:
        if "$" not in value and all(type(name) is str and _is_clean(name) for name in value):
            return {name: self.encode(item, f"{key}[{name!r}]") for name, item in value.items()}
        pairs = [[self.encode(k, key), self.encode(v, f"{key}[{k!r}]")] for k, v in value.items()]
        return {"$": "dict", "v": pairs}

    def _encode_list(self, items: list[Any], key: str) -> Any:
        """Dicts that all have the same keys are written as a table, with the keys once."""
        if len(items) > 2 and type(items[0]) is dict:
            names = list(items[0])
            if all(type(item) is dict and list(item) == names for item in items):
                keys = [f"{key}[...][{name!r}]" for name in names]
                rows = [list(map(self.encode, item.values(), keys)) for item in items]
                return {"$": "table", "columns": [self.encode(n, key) for n in names], "v": rows}
        return [self.encode(item, key) for item in items]

    def _name(self, cls: type) -> str:
        self.classes[name := _class_name(cls)] = cls
        return self.text(name)

    def _find(self, name: str) -> type | None:
        if name not in self.classes:
            self.classes[name] = find_class(name)
        return self.classes[name]

    def decode(self, data: Any) -> Any:
        cls = type(data)
        if cls is str:
            return self.texts[int(data[1:])] if data[:1] == "@" else data
        if cls is list:
            return [self.decode(item) for item in data]
        if cls is not dict:
            return data
        if "$" not in data:
            return {name: self.decode(item) for name, item in data.items()}
        if id(data) in self._originals:
            return self._originals[id(data)][1]
        named = self._find(self.decode(data["class"])) if "class" in data else None
        return self._decode_kind(data["$"], self.decode(data["v"]), named, data)

    def _decode_kind(self, kind: str, value: Any, cls: Any, data: dict[str, Any]) -> Any:
        if kind in _SCALARS:
            return _SCALARS[kind][2](value)
        match kind:
            case "tuple":
                is_named = cls and issubclass(cls, tuple) and hasattr(cls, "_fields")
                fits = is_named and len(cls._fields) == len(value)
                return tuple.__new__(cls if fits else tuple, value)
            case "set" | "frozenset":
                return _COLLECTIONS[kind](_hashable(item) for item in value)
            case "dict":
                return {_hashable(name): item for name, item in value}
            case "counter":
                return collections.Counter(value)
            case "defaultdict":
                factory = _FACTORIES[value[0]] if type(value[0]) is str else value[0]
                return collections.defaultdict(factory, value[1])
            case "ordered":
                return collections.OrderedDict(value)
            case "deque":
                return collections.deque(*value)
            case "range":
                return range(*value)
            case "subclass":
                return _as_subclass(cls, *value)
            case "lost":
                text, where, name = map(str.__str__, value)
                return Unkept(text, where, name, self._find(name))
            case "array":
                (text, where, name), *stored = value
                if _arrays.library(_arrays.KINDS[stored[0]]) is None:
                    return Unkept(text, where, name, None, stored)
                return _arrays.put_together(*stored)
            case "attachment":
                source, is_file, media_type, name = value
                if is_file and source not in self.files:
                    self.files[source] = self.fetch(source)
                data_or_url = self.files[source] if is_file else source
                return Attachment._stored(data_or_url, media_type, name)
            case "attached":
                return with_attachments(value)
            case "zoned":
                return _zoned(datetime.datetime.fromisoformat(value[0]), value[1])
            case "table":
                names = self.decode(data["columns"])
                return [dict(zip(names, row, strict=True)) for row in value]
            case "enum":
                members = cls.__members__.values() if cls and issubclass(cls, enum.Enum) else ()
                return next((member for member in members if member.value == value), value)
            case "object":
                return _rebuilt(cls, self.decode(data["class"]), value)
            case "error":
                return rebuilt_error(value, self._find)
            case "result":
                return PatternResult.from_dict(value)
            case "span":
                return Span.from_dict(value)
        raise ValueError(f"unknown kind {kind!r}")


def _zoned(moment: datetime.datetime, zone: str) -> datetime.datetime:
    try:
        return moment.astimezone(zoneinfo.ZoneInfo(zone))
    except zoneinfo.ZoneInfoNotFoundError:  # the same instant, on a machine that lacks the zone
        return moment


def _is_clean(text: str) -> bool:
    """Whether it has no lone surrogate, which UTF-8 cannot hold."""
    return text.isascii() or not SURROGATE.search(text)


def _hashable(value: Any) -> Any:
    """A value that can be a key. A frozen one whose class is gone was decoded as a dict."""
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def _repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str) -> type | None:
    """The loaded class that has this stored name, if any. Nothing is imported."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    if isinstance(found, type):
        return found
    # It was defined in a function, or in a script that is now imported, or the other way round.
    # Or it is one of ours, and has moved to another module.
    for cls in _all_classes():
        if cls.__qualname__ == qualname and (
            cls.__module__ == module
            or module in _MAIN
            or cls.__module__ in _MAIN
            or (module.startswith("brain.") and cls.__module__.startswith("brain."))
        ):
            return cls
    return None


def _all_classes() -> Iterator[type]:
    """Every loaded class. Among the subclasses of one class, the newest comes first."""
    seen: set[int] = set()
    stack: list[type] = [object]
    while stack:
        if id(cls := stack.pop()) not in seen:
            seen.add(id(cls))
            yield cls
            stack.extend(type.__subclasses__(cls))


def _holds_data(cls: type) -> bool:
    """Whether it is an attrs, dataclass, msgspec or pydantic class, with no finaliser to run."""
    declared = attrs.has(cls) or dataclasses.is_dataclass(cls)
    modelled = is_subclass(cls, "msgspec", "Struct") or is_subclass(cls, "pydantic", "BaseModel")
    return (declared or modelled) and not (hasattr(cls, "__del__") or hasattr(cls, "_declared"))


def _built_in_base(cls: type) -> Any:
    """The built-in type that a user's class adds only Python code to, if any."""
    modules = ("builtins", "collections", "decimal")
    own: Any = [each for each in cls.__mro__[:-1] if each.__module__ in modules]
    is_other = (
        cls.__module__.partition(".")[0] in ("brain", "numpy")
        or hasattr(cls, "_fields")
        or _holds_data(cls)
    )
    if issubclass(cls, (*_TIMES, *_SLOTTED)):
        base = next(each for each in (*_TIMES, *_SLOTTED) if issubclass(cls, each))
        added = (vars(each) for each in cls.__mro__ if not issubclass(base, each))
        is_native = any(isinstance(m.get("__new__"), types.BuiltinFunctionType) for m in added)
        is_own = cls is not base and cls not in _EXACT and not hasattr(cls, "__del__")
        return base if is_own and not (is_native or is_other) else None
    if not own or own[0] is cls or own[0] not in _SUBCLASSED or is_other:
        return None
    if not all(issubclass(own[0], each) for each in own):
        return None
    try:
        return None if hasattr(cls, "__del__") or own[0].__new__(cls) is None else own[0]
    except TypeError:  # it has native code of its own
        return None


def _is_native_record(cls: type) -> bool:
    """Whether it is a tuple with named fields such as `time.struct_time`, and can be made anew."""
    own = vars(cls)
    return "n_sequence_fields" in own and isinstance(own.get("__new__"), types.BuiltinFunctionType)


def _changes_its_base(cls: type) -> bool:
    """Whether the built-in type in its place would give other results, with no error."""
    if cls.__module__.partition(".")[0] == "brain" or "n_sequence_fields" in vars(cls):
        return False
    base = next(each for each in cls.__mro__ if each in (*_EXACT, *_SUBCLASSED, *_SLOTTED))
    added = (vars(each) for each in cls.__mro__ if not issubclass(base, each))
    return any(
        hasattr(member, "__get__") and (hasattr(base, name) or name == "__missing__")
        for members in added
        for name, member in members.items()
        if name not in _LIFE_CYCLE
    )


def _has_own_methods(cls: type, base: type) -> bool:
    added = (vars(each) for each in cls.__mro__ if not issubclass(base, each))
    return any(
        hasattr(member, "__get__") and name not in ("__init__", "__dict__", "__weakref__")
        for members in added
        for name, member in members.items()
    )


def _is_harmless(name: object, value: Any) -> bool:
    """Whether an attribute is a plain value, or a collection of them, with no secret by name."""
    if masked_setting(name, value) is not value:
        return False
    if type(value) is dict:
        return all(_is_plain(list(pair)) and _is_harmless(*pair) for pair in value.items())
    return _is_plain(list(value) if type(value) is set else value)


def _as_subclass(cls: type | None, plain: Any, state: dict[str, Any]) -> Any:
    """An object of `cls` with these items; only the items if the class is gone."""
    if cls and _is_native_record(cls):  # its fields may differ from one system to another
        return cls(plain, {name: item for name, item in state.items() if name in vars(cls)})
    base: Any = cls and _built_in_base(cls)
    if cls is None or not base or not isinstance(plain, base):
        return plain
    if base in _SLOTTED:
        return _filled(object.__new__(cls), state_of(plain) | state)
    value = base.__new__(cls, *(plain.__reduce_ex__(4)[1] if base in _TIMES else [plain]))
    if isinstance(plain, dict):
        for name, item in plain.items():  # an OrderedDict's `__init__` would run the user's code
            base.__setitem__(value, name, item)
        state = state_of(plain) | state if base is collections.defaultdict else state  # its default
    elif isinstance(plain, list | set | bytearray):
        base.__init__(value, plain)
    return _filled(value, state)


def _rebuilt(cls: type | None, stored_name: str, state: dict[str, Any]) -> Any:
    """An object of `cls` with this state; a dict if the class is gone or no longer fits."""
    if cls is not None and _holds_data(cls):
        full = snapshot(_defaults(cls)) | state  # a copy, since a default may be a list
        if not any(item is _REQUIRED for item in full.values()):
            with contextlib.suppress(TypeError, AttributeError):
                return _filled(_blank(cls), full)
    fields = {name: item for name, item in state.items() if not name.startswith("__pydantic")}
    return Fields.of(stored_name, fields | (state.get("__pydantic_extra__") or {}))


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


def parts_of(error: BaseException) -> dict[str, Any]:
    """An exception as data, so that an `except` clause catches it again in a resume.

    Another library's error may hold a request with its headers. So of such an error only plain
    values are kept, with secrets masked.
    """
    ours = isinstance(error, BrainError)
    state = {name: value for name, value in vars(error).items() if ours or _is_plain(value)}
    state.pop("__notes__", None)
    # The library's own errors were masked as they were raised, but for a person's reason.
    message = str(error) if ours else masked(str(error))
    if not ours:
        state = {name: _masked(masked_setting(name, value)) for name, value in state.items()}
    arguments = error.args
    if isinstance(error, OSError) and error.filename is not None:
        arguments = (error.errno, error.strerror, str(error.filename), None, error.filename2)
    whole = all(_is_plain(argument) for argument in arguments)
    notes = [note for note in getattr(error, "__notes__", ()) if str(note).startswith(_NOTE)]
    lines = [
        f"  {module}, line {line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not (module := str(frame.f_globals.get("__name__"))).startswith("brain.")
    ]
    return {
        "class": _class_name(type(error)),
        "classes": [_class_name(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)],
        "partial": not whole or bool(set(vars(error)) - {*state, "__notes__"}),
        "message": message,
        "args": [a if ours else _masked(a) for a in arguments] if whole else [message],
        "state": state,
        "traceback": notes[0] if notes else "\n".join([_NOTE, *lines]),
    }


def rebuilt_error(parts: dict[str, Any], find: Callable[[str], type | None]) -> Exception:
    """An error of the stored class, or else of its nearest loaded base. None of its code runs."""
    error = Exception(parts["message"])
    for name in parts["classes"]:
        cls = find(name)
        if cls is None or not issubclass(cls, Exception) or hasattr(cls, "__del__"):
            continue
        base: Any = next(each for each in cls.__mro__ if each.__module__ == "builtins")
        arguments = parts["args"] if name == parts["class"] else [parts["message"]]
        own_wording = isinstance(cls.__str__, types.FunctionType)
        try:
            if is_subclass(cls, "pydantic_core", "ValidationError"):  # a type of native code
                base = loaded_class("pydantic_core", "ValidationError")
                arguments, cls = ["recorded", []], _with_message(cls, parts["message"])
            elif own_wording and (parts.get("partial") or name != parts["class"]):
                cls = _with_message(cls, parts["message"])
            made = base.__new__(cls, *arguments)
            base.__init__(made, *arguments)
        except TypeError:  # it cannot be made from plain arguments
            continue
        error = made
        break
    vars(error).update(parts["state"])
    error.__notes__ = [parts["traceback"]]
    return error


def _with_message(cls: type, message: str) -> type:
    """A subclass whose text is `message`, for an error whose `__str__` needs what was not kept."""
    return type(
        cls.__name__, (cls,), {"__str__": lambda self: message, "__module__": cls.__module__}
    )


def _masked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_masked, value))
    return masked(value) if type(value) is str else value


def _is_plain(value: object) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in _PLAIN for item in items)  # type: ignore[attr-defined]
