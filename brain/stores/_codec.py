"""Python values as JSON and back, with each text kept once.

JSON data stands for itself, with two exceptions. A string `"@7"` is the eighth in the run's list
of texts; long texts, and any that begin with `@`, are written that way. An object with the key
`"$"` is a value of the kind that this key names.
"""

from __future__ import annotations

import base64
import collections
import datetime
import decimal
import enum
import json
import math
import pathlib
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import msgspec

from brain._runtime.result import PatternResult
from brain._values.attachment import Attachment
from brain._values.depth import is_deeper
from brain._values.plain import SURROGATE, is_subclass, state_of
from brain._values.span import Span
from brain._values.task import Filled, Task, with_attachments
from brain.stores._classes import class_name, find_class, holds_data, rebuilt
from brain.stores._exceptions import parts_of, rebuilt_error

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
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "path": (pathlib.PurePath, str, pathlib.Path),
}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BASES = (dict, list, str, *_COLLECTIONS.values(), *(kind for kind, _, _ in _SCALARS.values()))
_EXACT = {*_BASES, collections.Counter, type(pathlib.Path()), Filled, Task}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}

Notice = Callable[[object, str], None]


def _ignore(value: object, key: str) -> None:
    pass


def dumps(data: Any) -> str:
    try:
        return msgspec.json.encode(data).decode()
    except (UnicodeEncodeError, TypeError):  # a lone surrogate, or a subclass of str
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
        return text.encode("utf-8", "backslashreplace").decode()


def loads(text: str) -> Any:
    if is_deeper(text, _MAX_JSON_DEPTH):
        raise ValueError(f"the JSON is nested more than {_MAX_JSON_DEPTH} levels deep")
    return json.loads(text)


class Codec:
    """The texts and classes of one run. `unstorable(value, key)` hears of each value that is
    about to be written as its repr, and `simplified` of each that comes back as its base class."""

    def __init__(self, unstorable: Notice = _ignore, simplified: Notice = _ignore) -> None:
        self.unstorable, self.simplified = unstorable, simplified
        self.texts: list[str] = []
        self.classes: dict[str, type | None] = {}
        self._numbers: dict[str, str] = {}
        self._written = 0
        self._inside: set[int] = set()
        self.files: dict[str, bytes] = {}  # of attachments, which are kept apart from the JSON
        self.fetch: Callable[[str], bytes] = (
            self.files.__getitem__
        )  # gives those that are in a store
        self._new_files: dict[str, bytes] = {}

    def new_files(self) -> dict[str, bytes]:
        """The attachments that were first met since the last call."""
        files, self._new_files = self._new_files, {}
        return files

    def new_texts(self) -> list[str | list[str]]:
        """The texts added since the last call. JSON would join two lone surrogates that make a
        pair, so a text that has those is written in pieces."""
        texts, self._written = self.texts[self._written :], len(self.texts)
        return [
            t if t.isascii() or not _INSIDE_PAIR.search(t) else _INSIDE_PAIR.split(t) for t in texts
        ]

    def add_texts(self, texts: list[str | list[str]]) -> None:
        for stored in texts:
            text = stored if isinstance(stored, str) else "".join(stored)
            self._numbers[text] = f"@{len(self.texts)}"
            self.texts.append(text)
        self._written = len(self.texts)

    def text(self, text: str) -> str:
        if len(text) < _SHORT and text[:1] != "@" and _is_clean(text):
            return text
        if (number := self._numbers.get(text)) is None:
            number = self._numbers[text] = f"@{len(self.texts)}"
            self.texts.append(text)
        return number

    def encode(self, value: Any, key: str = "") -> Any:
        """`key` says where the value is, for a warning."""
        cls = type(value)
        if cls is str:
            return self.text(value)
        if value is None or cls is bool or (cls is int and value.bit_length() < 64):
            return value
        if cls is float and math.isfinite(value):
            return value
        if id(value) in self._inside or len(self._inside) > _MAX_DEPTH:
            self.unstorable(value, key)
            return "..."
        self._inside.add(id(value))
        try:
            if cls is list:
                return self._encode_list(value, key)
            return (self._encode_dict if cls is dict else self._encode_object)(value, key)
        finally:
            self._inside.discard(id(value))

    def _encode_object(self, value: Any, key: str) -> Any:
        cls = type(value)
        if cls is Task and value.attachments:
            return {"$": "attached", "v": self.encode([str.__str__(value), *value.attachments])}
        if isinstance(value, Attachment):
            if value.data is not None and value._digest not in self.files:
                self.files[value._digest] = self._new_files[value._digest] = value.data
            parts = [value.url or value._digest, value.url is None, value.media_type, value.name]
            return {"$": "attachment", "v": self.encode(parts)}
        if isinstance(value, enum.Enum):
            return {"$": "enum", "class": self._name(cls), "v": self.encode(value.value, key)}
        if is_subclass(cls, "numpy", "generic") and type(value.item()) is not cls:
            return self.encode(value.item(), key)
        if cls is collections.defaultdict and value.default_factory in _FACTORIES.values():
            parts = [value.default_factory.__name__, self._encode_dict(value, key)]
            return {"$": "defaultdict", "v": parts}
        if isinstance(value, _BASES) and cls not in _EXACT and not hasattr(cls, "_fields"):
            self.simplified(value, key)
        if isinstance(value, collections.Counter):
            return {"$": "counter", "v": self._encode_dict(value, key)}
        if isinstance(value, datetime.datetime) and (zone := getattr(value.tzinfo, "key", None)):
            return {"$": "zoned", "v": [self.text(value.isoformat()), self.text(zone)]}
        if isinstance(value, dict):
            return self._encode_dict(value, key)
        if isinstance(value, list):
            return self._encode_list(value, key)
        if isinstance(value, str):
            return self.text(str.__str__(value))
        for kind, (base, write, _) in _SCALARS.items():
            if isinstance(value, base):
                return {"$": kind, "v": self.text(write(value))}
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
        if holds_data(cls):
            return {"$": "object", "class": self._name(cls), "v": self.encode(state_of(value), key)}
        self.unstorable(value, key)
        return self.text(_repr(value))

    def _encode_dict(self, value: dict[Any, Any], key: str) -> Any:
        if "$" not in value and all(type(name) is str and _is_clean(name) for name in value):
            return {name: self.encode(item, f"{key}[{name!r}]") for name, item in value.items()}
        pairs = [[self.encode(k, key), self.encode(v, f"{key}[{k!r}]")] for k, v in value.items()]
        return {"$": "dict", "v": pairs}

    def _encode_list(self, items: list[Any], key: str) -> Any:
        if len(items) > 2 and type(items[0]) is dict:
            names = list(items[0])
            if all(type(item) is dict and list(item) == names for item in items):
                keys = [f"{key}[...][{name!r}]" for name in names]
                rows = [list(map(self.encode, item.values(), keys)) for item in items]
                return {"$": "table", "columns": [self.encode(n, key) for n in names], "v": rows}
        return [self.encode(item, key) for item in items]

    def _name(self, cls: type) -> str:
        self.classes[name := class_name(cls)] = cls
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
        named = self._find(self.decode(data["class"])) if "class" in data else None
        return self._decode_kind(data["$"], self.decode(data["v"]), named, data)

    def _decode_kind(self, kind: str, value: Any, cls: Any, data: dict[str, Any]) -> Any:
        if kind in _SCALARS:
            return _SCALARS[kind][2](value)
        if kind == "tuple" and cls and issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return tuple.__new__(cls, value) if len(cls._fields) == len(value) else tuple(value)
        match kind:
            case "tuple":
                return tuple(value)
            case "set" | "frozenset":
                return _COLLECTIONS[kind](_hashable(item) for item in value)
            case "dict":
                return {_hashable(name): item for name, item in value}
            case "counter":
                return collections.Counter(value)
            case "defaultdict":
                return collections.defaultdict(_FACTORIES[value[0]], value[1])
            case "attachment":
                source, is_file, media_type, name = value
                if is_file and source not in self.files:
                    self.files[source] = self.fetch(source)
                return Attachment._stored(
                    self.files[source] if is_file else source, media_type, name
                )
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
                return rebuilt(cls, value)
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
    return text.isascii() or not SURROGATE.search(text)


def _hashable(value: Any) -> Any:
    """A frozen value whose class is gone is now a dict, which cannot be a key."""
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
