"""Any Python value as JSON data, as a copy of its data, or as text for a reader.

There are two copiers. `snapshot` copies only lists, dicts and sets, so a record stays the very
object, as a setting or a tool's argument must. `detached` copies records and tuples too.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import json
import math
import re
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from brain._values.secrets import masked
from brain._values.tracked import TrackedDict, TrackedList, TrackedSet

_MAX_DEPTH = 100
_PLAIN = frozenset({str, int, bool, type(None)})
ATOMS = _PLAIN | {float, bytes}  # the types that hold no other value
_SCALARS = (str, int, float, enum.Enum)
_OTHER_CONTAINERS = frozenset({set, TrackedSet, deque, defaultdict, Counter, OrderedDict})
_CONTAINERS = _OTHER_CONTAINERS | {dict, list, frozenset, TrackedDict, TrackedList}
_NOT_STATE = ("__weakref__", "__orig_class__", "_attrs_cached_hash", "_recipe")
_ARRAYS = (("numpy", "ndarray"), ("pandas", "DataFrame"), ("pandas", "Series"))
_WRITTEN_AS_TEXT = (("decimal", "Decimal"), ("uuid", "UUID"), ("pathlib", "PurePath"))
SURROGATE = "[\ud800-\udfff]"  # compiled on first use, since that takes a millisecond
_readable_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_sorted_json = json.JSONEncoder(sort_keys=True).encode
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+>")


def fields_of(value: object) -> dict[str, Any] | None:
    """The fields of an attrs, dataclass, msgspec or pydantic value; None for anything else."""
    cls = type(value)
    if attrs.has(cls) and not hasattr(cls, "_declared"):  # a declared pattern is no data
        names = [field.name for field in attrs.fields(cls)]
    elif hasattr(cls, "__dataclass_fields__"):
        import dataclasses

        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    elif is_subclass(cls, "msgspec", "Struct"):
        names = list(cls.__struct_fields__)  # type: ignore[attr-defined]
    elif is_subclass(cls, "pydantic", "BaseModel"):
        return dict(loaded_class("pydantic", "BaseModel").__iter__(value))  # it may have its own
    else:
        return None
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def state_of(value: object) -> dict[str, Any]:
    """An object's own attributes, from its slots and its `__dict__`."""
    slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    state = {**slots, **getattr(value, "__dict__", {})}
    return {name: item for name, item in state.items() if name not in _NOT_STATE}


def slots_of(cls: type) -> dict[str, Any]:
    return _slots_in(cls.__mro__)


@functools.lru_cache(1024)
def _slots_in(bases: tuple[type, ...]) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(bases)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name != "__dict__"
    }


def is_subclass(cls: object, module: str, name: str) -> bool:
    """Like `issubclass`, without importing the module: if it is not loaded, the answer is no."""
    base = loaded_class(module, name)
    return base is not None and isinstance(cls, type) and issubclass(cls, base)


def loaded_class(module: str, name: str) -> Any:
    """A library's class, or None if the library is not loaded.

    A module is in `sys.modules` from the start of its import, which another thread may still be at.
    """
    # pydantic itself has the name only once it has been asked for, which imports.
    loaded = sys.modules.get("pydantic.main" if name == "BaseModel" else module)
    return None if loaded is None else getattr(loaded, "__dict__", {}).get(name)


def is_array(value: object) -> bool:
    """Whether it is a numpy array, or a pandas table or column."""
    return any(is_subclass(type(value), *kind) for kind in _ARRAYS)


def to_plain(
    value: object,
    other: Callable[[object], str] = repr,
    *,
    as_declared: bool = False,
    by_alias: bool = False,
    merge_keys: bool = False,
) -> Any:
    """Strict JSON data for `value`. What has no such form becomes the text `other(value)`.

    A record gives all its fields, which is what an approver sees and a resume compares. If
    `as_declared`, it gives the JSON that its class asks for, which may hide or add some. With
    `by_alias` too, a pydantic field has the key that its class reads it from.

    Of two keys that read alike, as 1 and "1" do, the second also names its type. With `merge_keys`
    it replaces the first, which is how a run of 0.2 or earlier has them on record.
    """
    inside: set[int] = set()

    def convert(value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, _SCALARS):
            if isinstance(value, enum.Enum):
                return convert(value.value)
            if isinstance(value, float):
                return float(value) if math.isfinite(value) else str(value)
            return value
        if id(value) in inside or len(inside) > _MAX_DEPTH:
            return "..."
        inside.add(id(value))
        try:
            return convert_container(value)
        finally:
            inside.discard(id(value))

    def convert_container(value: Any) -> Any:
        if type(value) is dict:
            return convert_items(value)
        if type(value) is list:
            return list(map(convert, value))
        if hasattr(type(value), "_as_plain"):
            return value._as_plain()
        mapping = value if isinstance(value, Mapping) else fields_of(value)
        if mapping is not None:
            if as_declared and mapping is not value:
                return convert(_declared(value, dict(mapping), by_alias))
            return convert_items(mapping)
        if isinstance(value, list | tuple):
            return list(map(convert, value))
        if isinstance(value, set | frozenset):
            return sorted((convert(item) for item in value), key=repr)
        if any(is_subclass(type(value), "datetime", kind) for kind in ("date", "time")):
            return value.isoformat()
        if isinstance(value, bytes | bytearray):
            return _decode(value)
        if is_subclass(type(value), "numpy", "generic"):
            return convert(value.item())
        if any(is_subclass(type(value), *kind) for kind in _WRITTEN_AS_TEXT):
            return str(value)
        return other(value)

    def convert_items(mapping: Mapping[Any, Any]) -> dict[str, Any]:
        plain: dict[str, Any] = {}
        for key, item in mapping.items():  # most keys and items need no call
            name = key if type(key) is str else str(convert(key))
            if name in plain and not merge_keys:
                name = _unused(f"{name} ({type(key).__name__})", plain)
            plain[name] = item if type(item) in _PLAIN else convert(item)
        return plain

    return convert(value)


def _unused(name: str, taken: Mapping[str, object]) -> str:
    while name in taken:
        name += f" {len(taken)}"
    return name


def _declared(record: Any, fields: dict[str, Any], by_alias: bool) -> Any:
    if "pydantic" in sys.modules:
        from brain._values.records import written

        fields = written(record, fields, by_alias)
    if (config := getattr(type(record), "__struct_config__", None)) is None:
        return fields
    keys = dict(zip(record.__struct_fields__, record.__struct_encode_fields__, strict=True))
    tag = {} if config.tag is None else {config.tag_field: config.tag}
    data = tag | {keys[name]: item for name, item in fields.items()}
    return list(data.values()) if config.array_like else data


def to_text(value: object, *, by_alias: bool = False) -> str:
    """Text that a model or a person can read: data as JSON, a table as CSV.

    With `by_alias`, as for an answer, a pydantic field has the key that its class reads it from.

    >>> to_text({"city": "Zürich"}), to_text(b"abc"), to_text(None)
    ('{"city": "Zürich"}', 'abc', 'None')
    """
    if type(value) is str:
        return value
    if value is None:
        return "None"
    plain = to_plain(value, _describe, as_declared=True, by_alias=by_alias)
    return plain if isinstance(plain, str) else _readable_json(plain)


def _describe(value: Any) -> str:
    cls = type(value)
    if is_subclass(cls, "pandas", "DataFrame"):  # its own text leaves out rows and columns
        return str(value.to_csv(index=type(value.index).__name__ != "RangeIndex"))
    if is_subclass(cls, "pandas", "Series"):
        return str(value.to_csv())
    if is_subclass(cls, "numpy", "ndarray"):
        return to_text(value.tolist())
    if not any("__str__" in vars(c) or "__repr__" in vars(c) for c in cls.__mro__[:-1]):
        # Its own text would be only an address.
        held = getattr(value, "__dict__", getattr(cls, "__slots__", ()))
        names = [name for name in dir(value) if name in held and not name.startswith("_")]
        value = f"{cls.__name__}({', '.join(f'{n}={getattr(value, n, None)!r}' for n in names)})"
    return _ADDRESS.sub(">", str(value))  # an address would differ in each process


def _decode(data: bytes | bytearray) -> str:
    if b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode()
    return f"<{len(data)} bytes of binary data, hash {digest(data.hex())[:12]}>"


def clip(text: str, limit: int = 140) -> str:
    """`text` on one line of at most `limit` characters."""
    line = " ".join(text[: limit * 8].split())
    return line if len(line) <= limit and len(text) <= limit * 8 else line[: limit - 1] + "…"


def encodable(text: str) -> str:
    """Without lone surrogates, which are no characters: SQLite, providers and MCP refuse them."""
    return text if text.isascii() else re.sub(SURROGATE, "\ufffd", text)


def error_text(error: BaseException) -> str:
    """Its message without secrets. Some exceptions have none."""
    return masked(str(error)) or type(error).__name__


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def digest(*parts: object) -> str:
    """A short fingerprint that is the same in every process. Opaque objects count by type."""
    import hashlib

    data = parts if _is_json(parts) else to_plain(parts, lambda value: type(value).__name__)
    return hashlib.sha256(_sorted_json(data).encode()).hexdigest()[:24]


def _is_json(items: Iterable[object], depth: int = 3) -> bool:
    """Whether these are only texts, whole numbers and short nestings of them, as most parts are."""
    for item in items:
        if (kind := type(item)) not in _PLAIN and not (
            depth and kind in (list, tuple) and _is_json(item, depth - 1)  # type: ignore[arg-type]
        ):
            return False
    return True


def snapshot(value: Any, depth: int = 10, copies: dict[int, Any] | None = None) -> Any:
    """A copy of the lists, dicts and sets in `value`, down to `depth`. All else is shared."""
    if not depth or (cls := type(value)) not in _CONTAINERS:
        return value
    copies = {} if copies is None else copies
    if (made := copies.get(id(value))) is None:
        made = copies[id(value)] = copy.copy(value) if cls not in (dict, list) else value.copy()
        if type(made) in (dict, list):
            for key, item in made.items() if type(made) is dict else enumerate(made):
                if type(item) in _CONTAINERS:
                    made[key] = snapshot(item, depth - 1, copies)
    return made


def is_flat_data(value: Any, depth: int = 4) -> bool:
    """Whether it is only a few levels of lists and dicts, so that `snapshot` copies all of it."""
    if type(value) not in (dict, list):
        return type(value) in ATOMS
    items = value.values() if type(value) is dict else value
    if ATOMS.issuperset(map(type, items)):
        return True
    return depth > 0 and all(is_flat_data(item, depth - 1) for item in items)


def detached(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of the data in `value`. Other objects, such as a DataFrame or a client, are shared."""
    cls = type(value)
    if cls in ATOMS:
        return value
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    made: Any
    if isinstance(value, dict | list | deque):
        made = copies[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in ATOMS:
                made[key] = detached(item, copies)
        return made
    if isinstance(value, set | bytearray):
        return copies.setdefault(id(value), copy.copy(value))
    if cls is tuple or (isinstance(value, tuple) and hasattr(cls, "_fields")):
        made = tuple.__new__(cls, [detached(item, copies) for item in value])
        return copies.setdefault(id(value), made)
    if hasattr(cls, "_is_shared") or (fields := fields_of(value)) is None:
        return value
    made = copies[id(value)] = copy.copy(value)
    for name, item in fields.items():
        if (own := detached(item, copies)) is not item:
            set_field(made, name, own)
    return made


class Lent:
    """A step's value, which the user's code may change, and a copy of it as the step left it.

    A record that is more than data, as one with a lock or a client is, is shared and not copied.
    """

    def __init__(self, value: Any) -> None:
        try:
            self._parts = parts = _parts_of(value)
            live = self._with_holders([key for key, (_, held) in parts.items() if held is None])
            shared = (parts[key][0] for key in live)
            self._copies = {id(p): p for p in shared if type(p) not in (*_CONTAINERS, tuple)}
            self.kept = detached(value, self._copies)
        except Exception:  # it is too deep, or has a record whose class allows no copy
            self.kept, self._parts = snapshot(value), {}

    def again(self) -> Any:
        """The value as the step left it. Each part that is still so is the very object."""
        if not (parts := self._parts):
            return snapshot(self.kept)
        changed = self._with_holders([key for key, each in parts.items() if _has_changed(*each)])
        pairs = ((key, made, parts[key][0]) for key, made in self._copies.items())
        same = {id(made): part for key, made, part in pairs if made is part or key not in changed}
        return detached(self.kept, same)

    def _with_holders(self, todo: list[int]) -> set[int]:
        """The ids of these parts, and of all the parts that they are inside."""
        holders, found = defaultdict(list), set[int]()
        for key, (_, held) in self._parts.items() if todo else ():
            for item in held or ():
                holders[id(item)].append(key)
        while todo:
            if (key := todo.pop()) not in found:
                found.add(key)
                todo += holders[key]
        return found


def _parts_of(value: Any) -> dict[int, tuple[Any, list[Any] | None]]:
    """Each part by its id, with what it holds."""
    todo, parts = [value], {}
    while todo:
        if type(part := todo.pop()) not in ATOMS and id(part) not in parts:
            parts[id(part)] = part, (held := _data_inside(part))
            if held and not ATOMS.issuperset(map(type, held)):
                todo += held
    return parts


def _has_changed(part: Any, held: list[Any] | None) -> bool:
    return held is not None and [*map(id, _data_inside(part) or ())] != [*map(id, held)]


def _data_inside(value: Any) -> list[Any] | None:
    """What a container or a record holds. None if it has an identity, or state beside that."""
    cls: Any = type(value)
    if cls in _CONTAINERS or isinstance(value, tuple):
        return [*value, *value.values()] if isinstance(value, dict) else [*value]
    if isinstance(value, dict | list | deque):  # a user's subclass may act when it is set
        return None
    if (fields := fields_of(value)) is None:  # a date is data, as a value with a hash of its own
        return None if cls.__hash__ in (None, object.__hash__) or callable(value) else []
    has_more = getattr(value, "__dict__", {}).keys() - fields.keys()
    if has_more or getattr(value, "__pydantic_private__", None) or hasattr(cls, "__del__"):
        return None
    return None if cls.__eq__ is object.__eq__ or hasattr(cls, "_is_shared") else [*fields.values()]


def set_field(record: Any, name: str, value: Any) -> None:
    """The record may be frozen."""
    if hasattr(record, "__struct_fields__"):
        from msgspec.structs import force_setattr

        force_setattr(record, name, value)
    elif name in (getattr(record, "__pydantic_extra__", None) or ()):
        record.__pydantic_extra__[name] = value
    else:
        object.__setattr__(record, name, value)


# What a terminal would obey, what HTML or UTF-8 cannot hold, and the marks that reorder the text
# around them. Tabs and line ends stay.
_UNFIT = (
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
    r"|\r(?!\n)"
)


def visible(text: str) -> str:
    r"""`text` with what would be lost or would mislead spelt out, such as NUL as `\x00`."""
    return re.sub(_UNFIT, lambda found: ascii(found[0])[1:-1], text)
