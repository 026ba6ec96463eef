"""A copy of a value's data, which its receiver may change."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

from brain._values.plain import fields_of

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


def detached(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of the data in `value`. Other objects, such as a DataFrame or a client, are shared."""
    cls = type(value)
    if cls in _ATOMS:
        return value
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    made: Any
    if isinstance(value, dict | list | deque):
        made = copies[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _ATOMS:
                made[key] = detached(item, copies)
        return made
    if isinstance(value, set | bytearray):
        return copy.copy(value)
    if cls is tuple or (isinstance(value, tuple) and hasattr(cls, "_fields")):
        return tuple.__new__(cls, [detached(item, copies) for item in value])
    if hasattr(cls, "_is_shared") or (fields := fields_of(value)) is None:
        return value
    made = copies[id(value)] = copy.copy(value)
    for name, item in fields.items():
        if (own := detached(item, copies)) is not item:
            _set_field(made, name, own)
    return made


def _set_field(record: Any, name: str, value: Any) -> None:
    """The record may be frozen."""
    if hasattr(record, "__struct_fields__"):
        from msgspec.structs import force_setattr

        force_setattr(record, name, value)
    else:
        object.__setattr__(record, name, value)
