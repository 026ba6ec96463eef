"""numpy's arrays and pandas' tables as plain values and back, exactly or not at all.

Neither library is imported here: a program that has such a value has loaded them.
"""

from __future__ import annotations

import re
import sys
import zoneinfo
from datetime import timezone
from typing import Any

from brain._values.plain import loaded_class

# Each kind is named after its class, and comes with the library that has it.
KINDS = {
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


def take_apart(value: Any) -> tuple[str, Any] | None:
    """Its kind and its parts. None if it is of no kind here, or cannot be kept exactly."""
    kind = type(value).__name__
    for name in _MISSING:
        if kind == f"{name}Type" and value is loaded_class("pandas", name):
            return "missing", name
    if kind not in KINDS or type(value) is not loaded_class(KINDS[kind], kind):
        return None
    try:
        return kind, _parts(kind, value)
    except NotExact:
        return None


def _parts(kind: str, value: Any) -> Any:
    if KINDS[kind] == "numpy":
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


def put_together(kind: str, parts: Any) -> Any:
    """The value that `take_apart` gave these for. Its library must be loaded."""
    if KINDS[kind] == "numpy":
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
