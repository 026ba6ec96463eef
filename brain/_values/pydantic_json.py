"""Reading and writing JSON data through pydantic, for a program that has imported it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import typing
from typing import Annotated, Any

from brain._values.records import declared_fields, is_pydantic_field, is_pydantics

_ABOUT_THE_TYPE = ("title", "description", "examples", "discriminator", "json_schema_extra")


def adapter_for(hint: Any) -> Any:
    """Its `TypeAdapter`, or a `TypeError`."""
    from pydantic import Field, PydanticUserError, TypeAdapter
    from pydantic_core import SchemaError

    if typing.get_origin(hint) is Annotated:  # pydantic warns of what only a model's field takes
        hint, *notes = typing.get_args(hint)
        for note in notes:
            if is_pydantic_field(note):
                about = {name: getattr(note, name) for name in _ABOUT_THE_TYPE}
                hint = Annotated[hint, *note.metadata, Field(**about)]
            else:
                hint = Annotated[hint, note]
    try:
        try:
            return TypeAdapter(hint)
        except SchemaError:  # its own regular expressions cannot look ahead
            return TypeAdapter(hint, config={"regex_engine": "python-re"})
    except (PydanticUserError, SchemaError) as error:
        raise TypeError(str(error)) from error


def read(adapter: Any, data: Any) -> Any:
    """`data` as a `TypeAdapter`'s type, or a `ValueError`. It reads what `written` gives."""
    from pydantic import ValidationError

    try:
        validate = functools.partial(adapter.validate_json, json.dumps(data))
    except TypeError:  # Python code gave the objects themselves
        validate = functools.partial(adapter.validate_python, data)
    options = _options()
    try:
        return validate(**{"by_name": True} if "by_name" in options else {})
    except ValidationError as error:
        problems = error.errors()
    if "extra" in options and all(each["type"] == "extra_forbidden" for each in problems):
        with contextlib.suppress(ValidationError):
            value = validate(by_name=True, extra="ignore")
            if _dumped(adapter, value) == data:  # the extra fields were its computed ones
                return value
    places = (".".join(map(str, each["loc"])) for each in problems)
    lines = (
        f"{at}: {p['msg']}" if at else p["msg"] for at, p in zip(places, problems, strict=True)
    )
    raise ValueError("; ".join(lines))


def written(value: Any, fields: dict[str, Any]) -> Any:
    """A record as pydantic writes it. Of another library's, only the fields that use pydantic."""
    cls: Any = type(value)
    if is_pydantics(cls) and (adapter := _adapter(cls)):
        return _dumped(adapter, value)
    own = _field_adapters(cls)
    return {
        name: _dumped(own[name], item) if name in own else item
        for name, item in fields.items()
        if own.get(name, True)
    }


def _dumped(adapter: Any, value: Any) -> Any:
    objects = adapter.dump_python(value, warnings=False)
    try:
        return _in_order(adapter.dump_python(value, mode="json", warnings=False), objects)
    except ValueError:  # it holds something with no JSON form, such as a DataFrame
        return objects


def _in_order(data: Any, objects: Any) -> Any:
    """With sets sorted, so that the text is the same in the process that resumes."""
    if isinstance(data, list) and isinstance(objects, set | frozenset):
        return sorted(data, key=repr)
    if isinstance(data, list) and isinstance(objects, list | tuple) and len(data) == len(objects):
        return list(map(_in_order, data, objects))
    if isinstance(data, dict) and isinstance(objects, dict) and len(data) == len(objects):
        return dict(zip(data, map(_in_order, data.values(), objects.values()), strict=True))
    return data


@functools.lru_cache(maxsize=256)
def _field_adapters(cls: type) -> dict[str, Any]:
    """For each field that uses pydantic. None for one that is excluded."""
    found: dict[str, Any] = {}
    with contextlib.suppress(NameError, TypeError, ValueError):  # its hints cannot be read
        for field in declared_fields(cls):
            notes = getattr(field.hint, "__metadata__", ())
            if any(is_pydantic_field(note) and note.exclude for note in notes):
                found[field.name] = None
            elif _has_notes(field.hint) and (adapter := _adapter.__wrapped__(field.hint)):
                found[field.name] = adapter
    return found


def _has_notes(hint: Any) -> bool:
    is_noted = typing.get_origin(hint) is Annotated and is_pydantics(hint)
    return is_noted or any(map(_has_notes, typing.get_args(hint)))


@functools.lru_cache(maxsize=256)
def _adapter(hint: Any) -> Any:
    with contextlib.suppress(TypeError):
        return adapter_for(hint)
    return None


@functools.cache
def _options() -> Any:
    """Those of validation. Older releases of pydantic lack some."""
    from pydantic import TypeAdapter

    return inspect.signature(TypeAdapter.validate_json).parameters
