"""The fields of a user's record class, and reading and writing those that use pydantic.

pydantic is used only if the user's program has imported it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
import sys
import typing
from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

import attrs

REQUIRED: Any = inspect.Parameter.empty

# Kinds and keys of the nodes in pydantic's core schemas.
_PLAIN_KINDS = {
    *("str", "int", "float", "bool", "none", "literal", "enum", "date", "datetime", "time"),
    *("decimal", "uuid", "list", "dict", "nullable", "union", "tagged-union", "default"),
    *("model", "model-fields", "model-field", "definitions", "definition-ref", "function-after"),
    *("no-info", "with-info"),
}
_CHANGES_OUTPUT = {"validation_alias", "serialization_alias", "serialization"}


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
        defaults = {name: _dict_default(cls, name, hints[name]) for name in hints}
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


def _dict_default(cls: Any, name: str, hint: Any) -> Any:
    """`REQUIRED`, or `...` for a key of a TypedDict that may be left out."""
    mark = typing.get_origin(hint)  # a TypedDict cannot see the marks in hints that are text
    is_optional = mark is not typing.Required and name in cls.__optional_keys__
    return ... if is_optional or mark is typing.NotRequired else REQUIRED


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
    cls = getattr(sys.modules.get("pydantic.fields"), "FieldInfo", None)  # it may be half loaded
    return cls is not None and isinstance(value, cls)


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
    raise ValueError("; ".join(map(_problem_text, problems)))


def _problem_text(problem: Any) -> str:
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg']}" if place else str(problem["msg"])


def written(value: Any, fields: dict[str, Any], by_alias: bool) -> Any:
    """A record as pydantic writes it. Of another library's, only the fields that use pydantic."""
    cls: Any = type(value)
    if is_pydantics(cls) and (adapter := _adapter(cls)):
        if _has_only_plain_parts(cls):
            # A field may hold another type than its own, and an older pydantic cannot tell of that.
            with contextlib.suppress(ValueError, TypeError):
                return adapter.dump_python(value, mode="json", warnings="error")
        return _dumped(adapter, value, by_alias)
    own = _field_adapters(cls)
    return {
        name: _dumped(own[name], item, by_alias) if name in own else item
        for name, item in fields.items()
        if own.get(name, True)
    }


@functools.lru_cache(maxsize=256)
def _has_only_plain_parts(cls: type) -> bool:
    """Whether its schema shows that no key needs renaming and no set sorting, which is slow."""

    def is_plain(node: Any) -> bool:
        if isinstance(node, list | tuple):
            return all(map(is_plain, node))
        if not isinstance(node, dict):
            return True
        is_other_kind = isinstance(kind := node.get("type"), str) and kind not in _PLAIN_KINDS
        is_open = node.get("extra_fields_behavior", node.get("extra_behavior")) == "allow"
        if is_other_kind or is_open or not _CHANGES_OUTPUT.isdisjoint(node):
            return False
        return all(map(is_plain, node.values()))

    return is_plain(_adapter(cls).core_schema)


def _dumped(adapter: Any, value: Any, by_alias: bool = False) -> Any:
    options = {"warnings": False, "by_alias": True} if by_alias else {"warnings": False}
    data = value
    with contextlib.suppress(TypeError):  # a set of models cannot become a set of dicts
        data = adapter.dump_python(value, **options)
    with contextlib.suppress(ValueError):  # it may hold what has no JSON form, such as a DataFrame
        data = _in_order(adapter.dump_python(value, mode="json", **options), data)
    return _with_input_keys(data, value) if by_alias else data


def _with_input_keys(data: Any, value: Any) -> Any:
    """What pydantic wrote by alias, with the keys that it reads, since those may differ."""
    cls = type(value)
    if getattr(cls, "__pydantic_root_model__", False):
        return _with_input_keys(data, value.root)
    if isinstance(data, list | tuple) and isinstance(value, Collection) and len(data) == len(value):
        return list(map(_with_input_keys, data, value))
    if not isinstance(data, dict):
        return data
    if dataclasses.is_dataclass(cls) and not is_pydantics(cls):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(cls)}
    if isinstance(value, dict) and len(data) == len(value):
        items = (value.get(key, item) for key, item in zip(data, value.values(), strict=True))
        return dict(zip(data, map(_with_input_keys, data.values(), items), strict=True))
    fields = getattr(cls, "__pydantic_fields__", None) or getattr(cls, "model_fields", {})
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    names = {field.serialization_alias or name: name for name, field in fields.items()}
    # A class that forbids extra keys would refuse its own computed fields.
    computed = getattr(getattr(cls, "__pydantic_decorators__", None), "computed_fields", {})
    refused = {each.info.alias or name for name, each in computed.items()}
    result: dict[str, Any] = {}
    for key, item in data.items():
        path = [name := names.get(key, key)]
        if key in names and config.get("validate_by_alias", True):
            alias = fields[name].validation_alias or name
            alias = getattr(alias, "choices", [alias])[0]
            path = getattr(alias, "path", [alias])
        if key not in refused or config.get("extra") != "forbid":
            _put(result, path, _with_input_keys(item, getattr(value, str(name), None)))
    return result


def _put(node: Any, path: list[Any], item: Any) -> Any:
    """`node` with `item` at a path of keys and list indexes. Missing parts of it are made."""
    if not path:
        return item
    key, *rest = path
    if isinstance(key, int):
        node = node or []
        node += [None] * (max(key + 1, -key) - len(node))
    else:
        node = {} if node is None else node
        node.setdefault(key, None)
    node[key] = _put(node[key], rest, item)
    return node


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
