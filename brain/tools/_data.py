"""A tool's result as data, for code that a model has written."""

from __future__ import annotations

import contextlib
import enum
import json
import sys
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from brain._values.checks import check_depth
from brain._values.plain import to_plain, to_text

# The types that a model's code gets as they are.
_PLAIN = (str, int, float, bool, type(None), bytes, Decimal, date, datetime, timedelta)
_MAX_DEPTH = 50


def as_data(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """A result in Python's own types, for a model's code, which has none of the program's classes.

    A record becomes a dict, and any other object its text. A set becomes a sorted list, since its
    order would differ from one process to the next.
    """
    if type(value) in _PLAIN:
        return value
    if id(value) in inside or len(inside) > _MAX_DEPTH:
        return "..."
    inside = (*inside, id(value))
    if isinstance(value, dict):
        return {_key(key): as_data(item, inside) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [as_data(item, inside) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return _with_types(to_plain(value, to_text, as_declared=True), value)


def _with_types(data: Any, value: Any) -> Any:
    """The JSON `data` of a value, with the numbers, dates and keys that became text put back.

    It starts from the JSON, so that what a record's class hides or rewrites stays so.
    """
    value = value.value if isinstance(value, enum.Enum) else value
    if getattr(type(value), "__pydantic_root_model__", False):
        return _with_types(data, value.root)
    if isinstance(data, str):
        return value if type(value) in _PLAIN and data in _texts_of(value) else data
    if isinstance(data, list) and isinstance(value, set | frozenset):
        items = {text: item for item in value for text in _texts_of(item)}
        return [_with_types(item, items.get(str(item))) for item in data]
    if isinstance(data, list) and isinstance(value, list | tuple) and len(data) == len(value):
        typed = map(_with_types, data, value)
        return list(typed) if isinstance(value, list) else tuple(typed)
    if isinstance(data, dict) and isinstance(value, Mapping):
        keys = {text: key for key in value for text in _texts_of(key)}
        pairs = ((keys.get(text, text), item) for text, item in data.items())
        return {_key(key): _with_types(item, value.get(key)) for key, item in pairs}
    if isinstance(data, dict):
        names = _names_by_key(type(value))
        return {k: _with_types(v, getattr(value, names.get(k) or k, None)) for k, v in data.items()}
    return data


def _texts_of(value: Any) -> set[str]:
    """How we write a single value in JSON, and how pydantic does."""
    texts = {str(to_plain(value, to_text))}
    if type(value) is not str and "pydantic" in sys.modules:
        from pydantic_core import to_jsonable_python

        with contextlib.suppress(ValueError, TypeError):
            texts.update(to_jsonable_python({value: 0}))
    return texts


def _names_by_key(cls: Any) -> dict[str, str]:
    """The name of each field that a msgspec or pydantic class may write under another."""
    if hasattr(cls, "__struct_fields__"):
        return dict(zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True))
    fields = getattr(cls, "__pydantic_fields__", {})
    return {
        f.serialization_alias: n for n, f in fields.items() if f.serialization_alias not in fields
    }


def _key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    return to_text(key) if isinstance(data := as_data(key), dict | list) else data


def data_in(text: str, function: object) -> Any:
    """The data for a text that a hook or a person gave in place of `function`'s result."""
    if getattr(function, "__annotations__", {}).get("return") in (str, "str"):
        return text
    try:
        check_depth(text)
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
