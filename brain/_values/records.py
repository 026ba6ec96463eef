"""What a record's class declares: its fields, their hints, and which of those use pydantic."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import typing
from typing import Annotated, Any, NamedTuple

import attrs

REQUIRED: Any = inspect.Parameter.empty


class Field(NamedTuple):
    name: str
    argument: str  # what the constructor calls it
    key: str  # what JSON calls it
    hint: Any
    default: Any


def declared_fields(hint: Any) -> list[Field]:
    """Those that an attrs, dataclass, msgspec, NamedTuple or TypedDict class is built from."""
    cls: Any = typing.get_origin(hint) or hint
    is_dict = hasattr(cls, "__required_keys__")
    marks = ("__attrs_attrs__", "__dataclass_fields__", "__struct_fields__", "_field_defaults")
    if not isinstance(cls, type) or not (is_dict or any(hasattr(cls, mark) for mark in marks)):
        return []
    hints = typing.get_type_hints(cls, include_extras=True)
    given = dict(zip(getattr(cls, "__parameters__", ()), typing.get_args(hint), strict=False))
    arguments = {f.name: f.alias for f in attrs.fields(cls)} if attrs.has(cls) else {}
    if is_dict:
        defaults = {
            name: ... if _is_optional(cls, name, hints[name]) else REQUIRED for name in hints
        }
    else:
        defaults = {name: each.default for name, each in inspect.signature(cls).parameters.items()}
    names = getattr(cls, "__struct_fields__", ())  # msgspec's may be renamed
    keys = dict(zip(names, getattr(cls, "__struct_encode_fields__", ()), strict=True))
    fields = []
    for name in {**hints, **arguments}:
        if (argument := arguments.get(name) or name) in defaults:
            own, default = _filled(hints.get(name, Any), given), defaults[argument]
            own = Annotated[own, default] if is_pydantic_field(default) else own
            fields.append(Field(name, argument, keys.get(name, name), own, default))
    return fields


def _is_optional(cls: Any, name: str, hint: Any) -> bool:
    mark = typing.get_origin(hint)  # a TypedDict cannot see the marks in hints that are text
    return mark is typing.NotRequired or (
        mark is not typing.Required and name in cls.__optional_keys__
    )


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    """A field's type alone, with a generic class's variables filled in."""
    if isinstance(hint, dataclasses.InitVar):
        hint = hint.type
    if typing.get_origin(hint) in (typing.Required, typing.NotRequired, typing.Final):
        [hint] = typing.get_args(hint)
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    variables = typing.get_origin(hint) and getattr(hint, "__parameters__", ())
    return hint[tuple(given.get(each, each) for each in variables)] if variables else hint


def is_pydantic_field(value: object) -> bool:
    fields = sys.modules.get("pydantic.fields")
    return fields is not None and isinstance(value, fields.FieldInfo)


def is_pydantics(hint: Any) -> bool:
    """Whether it is a class of pydantic's, or has a note of pydantic's. Not so its parts."""
    if "pydantic" not in sys.modules:
        return False
    origin = typing.get_origin(hint)
    for each in hint.__metadata__ if origin is Annotated else [origin or hint]:
        cls = each if isinstance(each, type) else type(each)
        marks = ("__get_pydantic_core_schema__", "__pydantic_validator__", "__pydantic_config__")
        package = cls.__module__.partition(".")[0]
        if package in ("pydantic", "annotated_types") or any(hasattr(cls, m) for m in marks):
            return True
    return False
