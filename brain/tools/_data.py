"""A tool's result for a model's code, which has none of the program's classes."""

from __future__ import annotations

import datetime
import decimal
import json
from typing import Any

from brain._values.depth import check_depth
from brain._values.plain import to_plain, to_text

_KEPT = (str, int, float, bool, type(None), bytes, decimal.Decimal)
_KEPT_TIMES = (datetime.date, datetime.datetime, datetime.timedelta)
_MAX_DEPTH = 50


def as_data(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """A copy in Python's own types. A record becomes a dict, and any other object its text.

    A set becomes a sorted list, since its order would differ from one process to the next.
    """
    if type(value) in _KEPT + _KEPT_TIMES:
        return value
    if id(value) in inside or len(inside) > _MAX_DEPTH:
        return "..."
    inside = (*inside, id(value))
    if isinstance(value, dict):
        return {_key(key): as_data(item, inside) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [as_data(item, inside) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return to_plain(value, to_text, as_declared=True)


def _key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    return to_text(key) if isinstance(data := as_data(key), dict | list) else data


def data_in(text: str, function: object) -> Any:
    """What a text stands for that a hook or a person gave in place of `function`'s result."""
    if getattr(function, "__annotations__", {}).get("return") in (str, "str"):
        return text
    try:
        check_depth(text)
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
