"""Python values as JSON and back.

JSON data stands for itself, with two exceptions. A string `"@7"` is the eighth in the run's list of
texts: long texts, and any that begin with `@`, are written that way, so that each is stored once.
An object with the key `"$"` is a value of the kind that this key names.

Reading imports nothing and runs none of the user's code: `_objects.py` says how.

A value that cannot be kept comes back as an `Unkept`, and never as a text that could pass for it.
"""

from __future__ import annotations

import base64
import datetime
import decimal
import enum
import fractions
import json
import math
import pathlib
import re
import traceback
import types
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import msgspec

from brain._runtime.result import PatternResult
from brain._values.attachment import Attachment
from brain._values.checks import is_deeper
from brain._values.messages import Message
from brain._values.plain import SURROGATE, is_subclass, loaded_class, slots_of, state_of
from brain._values.secrets import masked, masked_setting
from brain._values.span import Span
from brain._values.task import Filled, Task, with_attachments
from brain._values.tracked import TRACKED
from brain.errors import BrainError
from brain.stores import _objects
from brain.stores._objects import SLOTTED, SUBCLASSED, TIMES, Fields, Unkept, class_name

_SHORT = 24  # a shorter text is not worth a reference
_MAX_DEPTH = 100
_MAX_JSON_DEPTH = 4 * _MAX_DEPTH + 20  # a level of a value is written as up to four
_INSIDE_PAIR = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


# Kinds that are written as one string: the class, how it is written, how it is read.
_SCALARS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, float.__repr__, float),  # NaN and the infinities
    "int": (int, hex, lambda text: int(text, 16)),  # one that JSON readers may refuse
    "bytes": (bytes, _base64, base64.b64decode),
    "bytearray": (bytearray, _base64, lambda text: bytearray(base64.b64decode(text))),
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
    "uuid": (uuid.UUID, uuid.UUID.__str__, uuid.UUID),
    "path": (pathlib.PurePath, pathlib.PurePath.__str__, pathlib.Path),
}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BASES = (dict, list, str, *_COLLECTIONS.values(), *(kind for kind, _, _ in _SCALARS.values()))
# Classes that count as kept whole when they come back as one of `_BASES`.
_EXACT = {*_BASES, *TRACKED.values(), Counter, type(pathlib.Path()), Filled, Task, Fields}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}

# How to read each kind that needs nothing but its decoded `v`.
_READERS: dict[str, Callable[[Any], Any]] = {
    **{kind: read for kind, (_, _, read) in _SCALARS.items()},
    "set": lambda items: set(map(_hashable, items)),
    "frozenset": lambda items: frozenset(map(_hashable, items)),
    "dict": lambda pairs: {_hashable(name): item for name, item in pairs},
    "counter": Counter,
    "ordered": OrderedDict,
    "deque": lambda parts: deque(*parts),
    "range": lambda parts: range(*parts),
    "zoned": lambda parts: _zoned(datetime.datetime.fromisoformat(parts[0]), parts[1]),
    "attached": with_attachments,
    "result": PatternResult.from_dict,
    "span": Span.from_dict,
}

Notice = Callable[[object, str, bool], None]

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


def pack(**fields: Any) -> tuple[str, dict[str, bytes]]:
    """JSON that stands alone, since it has its own `texts`, and the attachments that it names."""
    codec = Codec()
    data = {name: codec.encode(value) for name, value in fields.items()}
    return dumps({**data, "texts": codec.new_texts()}), codec.new_files()


def unpack(body: str, fetch: Any) -> Any:
    """The fields that were given to `pack`. `fetch` is as for a `Codec`."""
    stored, codec = loads(body), Codec(fetch=fetch)
    codec.add_texts(stored.pop("texts"))
    return codec.decode(stored)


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
        data = {"$": "lost", "v": list(map(self.text, [text, key, class_name(type(value))]))}
        self._originals[id(data)] = data, value
        return data

    def _encode_array(self, value: Any, key: str) -> Any:
        """Data for a value of numpy or pandas. None for any other."""
        if self._as_text or (taken := _objects.take_array_apart(value)) is None:
            return None
        about = [_repr(value), key, class_name(type(value))]
        return {"$": "array", "v": self.encode([about, *taken], key)}

    def _encode_container(self, value: Any, key: str) -> Any:
        """Data for a container that is more than its items. None for any other value."""
        cls = type(value)
        if cls is defaultdict:
            factory = value.default_factory
            if factory in _FACTORIES.values():
                return {"$": "defaultdict", "v": [factory.__name__, self._encode_dict(value, key)]}
            if factory is not None:
                self.notice(value, key, False)
                factory = self._stand_in(factory, f"the default of {key}", _repr(factory))
            return {"$": "defaultdict", "v": [factory, self._encode_dict(value, key)]}
        if cls is OrderedDict:
            return {"$": "ordered", "v": self._encode_dict(value, key)}
        if cls is deque:
            return {"$": "deque", "v": [self._encode_list(list(value), key), value.maxlen]}
        if cls is range:
            return {"$": "range", "v": self.encode([value.start, value.stop, value.step])}
        if _objects.is_native_record(cls):
            items, more = value.__reduce__()[1]
            parts = [self.encode(items, key), self.encode(more, key)]
            return {"$": "subclass", "class": self._name(cls), "v": parts}
        base = _objects.built_in_base(cls)
        return base and self._encode_subclass(value, base, key)

    def _encode_subclass(self, value: Any, base: Any, key: str) -> Any:
        """Data for a value of a user's subclass of `base`. None if `base` reads just the same.

        One that holds more than plain values may be an API's reply, with its client and its key.
        """
        of_base = slots_of(base)
        state = {name: item for name, item in state_of(value).items() if name not in of_base}
        if all(map(_is_plain, state.values())):
            kept = self.encode(state, key)
        elif self._as_text or not _objects.has_own_methods(type(value), base):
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
        if base in (*TIMES, *SLOTTED):
            plain = self._encode_scalar(value)
        elif base is defaultdict:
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
        """Data for any value that JSON does not have. The first test that fits decides."""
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
            base = next(each for each in cls.__mro__ if each in (*_EXACT, *SUBCLASSED, *SLOTTED))
            if _objects.changes_its_base(cls, base) and not self._as_text:
                return self._encode_lost(value, key, _repr(value))
            self.notice(value, key, False)
        if isinstance(value, Counter):
            return {"$": "counter", "v": self._encode_dict(value, key)}
        if isinstance(value, dict):
            return self._encode_dict(value, key)
        if isinstance(value, list):
            return self._encode_list(value, key)
        if isinstance(value, str):
            return self.text(str.__str__(value))
        if data := self._encode_scalar(value):
            return data
        for kind, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                named = {"class": self._name(cls)} if hasattr(cls, "_fields") else {}
                return {"$": kind, "v": self._encode_list(list(value), key), **named}  # type: ignore[call-overload]
        if isinstance(value, PatternResult | Span):
            kind = "span" if isinstance(value, Span) else "result"
            return {"$": kind, "v": self.encode(value.to_dict(), key)}
        if isinstance(value, BaseException):
            self._name(cls)
            return {"$": "error", "v": self.encode(parts_of(value), key)}
        if _objects.holds_data(cls):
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
        self.classes[name := class_name(cls)] = cls
        return self.text(name)

    def _find(self, name: str) -> type | None:
        if name not in self.classes:
            self.classes[name] = _objects.find_class(name)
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
        kind, value = data["$"], self.decode(data["v"])
        return _READERS[kind](value) if kind in _READERS else self._decode_kind(kind, value, data)

    def _decode_kind(self, kind: str, value: Any, data: dict[str, Any]) -> Any:
        cls: Any = self._find(self.decode(data["class"])) if "class" in data else None
        match kind:
            case "tuple":
                is_named = cls and issubclass(cls, tuple) and hasattr(cls, "_fields")
                fits = is_named and len(cls._fields) == len(value)
                return tuple.__new__(cls if fits else tuple, value)
            case "defaultdict":
                factory = _FACTORIES[value[0]] if type(value[0]) is str else value[0]
                return defaultdict(factory, value[1])
            case "subclass":
                return _objects.as_subclass(cls, *value)
            case "lost":
                text, where, name = map(str.__str__, value)
                return Unkept(text, where, name, self._find(name))
            case "array":
                (text, where, name), *stored = value
                if _objects.library(_objects.ARRAY_KINDS[stored[0]]) is None:
                    return Unkept(text, where, name, None, stored)
                return _objects.put_array_together(*stored)
            case "attachment":
                source, is_file, media_type, name = value
                if is_file and source not in self.files:
                    self.files[source] = self.fetch(source)
                data_or_url = self.files[source] if is_file else source
                return Attachment._stored(data_or_url, media_type, name)
            case "table":
                names = self.decode(data["columns"])
                return [dict(zip(names, row, strict=True)) for row in value]
            case "enum":
                members = cls.__members__.values() if cls and issubclass(cls, enum.Enum) else ()
                return next((member for member in members if member.value == value), value)
            case "object":
                return _objects.as_record(cls, self.decode(data["class"]), value)
            case "error":
                return rebuilt_error(value, self._find)
        raise ValueError(f"unknown kind {kind!r}")


def _zoned(moment: datetime.datetime, zone: str) -> datetime.datetime:
    try:
        return moment.astimezone(zoneinfo.ZoneInfo(zone))
    except zoneinfo.ZoneInfoNotFoundError:  # the same instant, on a machine that lacks the zone
        return moment


def _is_clean(text: str) -> bool:
    """Whether it has no lone surrogate, which UTF-8 cannot hold."""
    return text.isascii() or not re.search(SURROGATE, text)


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


def _is_harmless(name: object, value: Any) -> bool:
    """Whether an attribute is a plain value, or a collection of them, with no secret by name."""
    if masked_setting(name, value) is not value:
        return False
    if type(value) is dict:
        return all(_is_plain(list(pair)) and _is_harmless(*pair) for pair in value.items())
    return _is_plain(list(value) if type(value) is set else value)


def parts_of(error: BaseException) -> dict[str, Any]:
    """An exception as data, so that an `except` clause catches it again in a resume.

    Another library's error may hold a request with its headers. So of such an error only plain
    values are kept, with secrets masked.
    """
    ours = isinstance(error, BrainError)
    state = {name: value for name, value in vars(error).items() if ours or _is_plain(value)}
    state.pop("__notes__", None)
    # Our own errors were masked as they were raised. A person's reason in one is kept as written.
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
        "class": class_name(type(error)),
        "classes": [class_name(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)],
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
