"""A type hint as one that msgspec takes. Each part that it cannot read gets a stand-in class."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union

import msgspec

from brain._values import records
from brain._values.plain import is_subclass, to_plain
from brain._values.records import REQUIRED, Field, declared_fields, is_pydantic_field, is_pydantics

Json = dict[str, Any]
_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")
_UNIONS = (Union, types.UnionType)


class _StandIn(type):
    """A class that msgspec and pydantic hand back to us, to be read and described."""

    read: Callable[[Any], Any]
    schema: Callable[[], Json]

    def __instancecheck__(cls, value: object) -> bool:
        return True

    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(lambda data: cls.read(data))

    def __get_pydantic_json_schema__(cls, *_: Any) -> Json:
        return {"stand_in": cls.__name__}  # pydantic refuses a reference that it did not make


class Translation:
    """One hint, with the stand-ins for its parts. Raises `TypeError` if it has no JSON form."""

    def __init__(self, hint: Any) -> None:
        self._stand_ins: dict[str, _StandIn] = {}
        self._records: dict[Any, _StandIn] = {}
        self._definitions: Json = {}
        self._hint = self._translated(hint)

    def read(self, data: Any) -> Any:
        return _read(self._hint, data)

    def schema(self) -> Json:
        for name, stand_in in self._stand_ins.items():
            self._definitions[name] = stand_in.schema()
        return {**self._schema(self._hint), "$defs": self._definitions}

    def _schema(self, hint: Any) -> Json:
        return self._shared(msgspec.json.schema(hint, schema_hook=_custom_schema))

    def _shared(self, schema: Json) -> Json:
        """The schema with its definitions moved to the shared ones, where no two have one name."""
        own = schema.pop("$defs", {})
        names = {name: self._free_name(name) for name in own}

        def linked(node: Any) -> Any:
            if isinstance(node, list):
                return list(map(linked, node))
            if not isinstance(node, dict):
                return node
            node = {key: linked(item) for key, item in node.items()}
            if isinstance(node.get("stand_in"), str):
                node["$ref"] = f"#/$defs/{node.pop('stand_in')}"
            elif (name := str(node.get("$ref")).removeprefix("#/$defs/")) in names:
                node["$ref"] = f"#/$defs/{names[name]}"
            return node

        self._definitions.update({names[name]: linked(part) for name, part in own.items()})
        return dict(linked(schema))

    def _free_name(self, name: str) -> str:
        while name in self._definitions:
            name += "_"
        self._definitions[name] = {}
        return name

    def _stand_in(self, read: Callable[[Any], Any], schema: Callable[[], Json]) -> _StandIn:
        made = _StandIn(self._free_name(f"Part{len(self._stand_ins)}"), (), {})
        made.read, made.schema = read, schema
        self._stand_ins[made.__name__] = made
        return made

    def _translated(self, hint: Any) -> Any:
        hint = _unaliased(hint)
        origin, args = typing.get_origin(hint), typing.get_args(hint)
        if hint is object:
            return Any
        if is_pydantics(hint):
            return self._by_pydantic(hint)
        if origin is Annotated:
            return _with_notes(self._translated(args[0]), _notes(args[1:]))
        if _is_mixed_literal(hint):
            options = to_plain(args, _no_json_form)
            return self._stand_in(functools.partial(_option, args), lambda: {"enum": options})
        if origin in _UNIONS:
            return self._union(list(map(self._translated, args)))
        if fields := declared_fields(hint):
            return self._record(hint, fields) if _needs_help(hint, set()) else hint
        return _with_parts(hint, self._translated)

    def _union(self, options: list[Any]) -> Any:
        whole: Any = Union[tuple(options)]  # noqa: UP007
        if _is_readable(whole):
            return whole
        read = functools.partial(_best_fit, options)
        return self._stand_in(read, lambda: {"anyOf": list(map(self._schema, options))})

    def _record(self, hint: Any, fields: list[Field]) -> _StandIn:
        """It is read as a msgspec class with the translated fields, and then built from that."""
        if hint in self._records:
            return self._records[hint]
        cls = typing.get_origin(hint) or hint

        def read(data: Any) -> Any:
            if type(data) is cls and not isinstance(data, dict):
                return data
            values = zip(fields, msgspec.structs.astuple(_read(copy, data)), strict=True)
            return cls(**{f.argument: value for f, value in values if value is not msgspec.UNSET})

        self._records[hint] = self._stand_in(read, lambda: self._schema(copy))
        config = getattr(cls, "__struct_config__", None)
        kept = ("tag", "tag_field", "array_like", "forbid_unknown_fields") if config else ()
        options: Json = {"array_like": issubclass(cls, tuple)}
        is_made_up = (cls.__doc__ or "").startswith(f"{cls.__name__}(")
        copy = msgspec.defstruct(
            cls.__name__,
            [(f"f{i}", self._translated(f.hint), _default(f)) for i, f in enumerate(fields)],
            namespace={"__doc__": None if is_made_up else cls.__doc__},
            kw_only=True,
            **options | {name: getattr(config, name) for name in kept},
        )
        return self._records[hint]

    def _by_pydantic(self, hint: Any) -> _StandIn:
        import pydantic

        adapter = records.adapter_for(self._for_pydantic(hint))
        try:
            schema = adapter.json_schema()
        except pydantic.PydanticUserError as error:
            raise TypeError(error.message) from error
        read = functools.partial(records.read, adapter)
        return self._stand_in(read, lambda: self._shared(schema))

    def _for_pydantic(self, hint: Any) -> Any:
        """With stand-ins for the records of other libraries, and their notes as pydantic's."""
        import pydantic

        hint = _unaliased(hint)
        if typing.get_origin(hint) is Annotated:
            inner, *notes = typing.get_args(hint)
            if any(getattr(note, "discriminator", None) for note in notes):
                with contextlib.suppress(TypeError):  # it must see the classes themselves
                    records.adapter_for(hint)
                    return hint
                return self._as_one_class(inner)
            foreign = [note for note in notes if not is_pydantics(Annotated[Any, note])]
            own = [pydantic.Field(**_notes(foreign))] if foreign else []
            return Annotated[self._for_pydantic(inner), *own, *notes]
        if is_pydantics(hint) or not declared_fields(hint):
            return _with_parts(hint, self._for_pydantic)
        return self._as_one_class(hint)

    def _as_one_class(self, hint: Any) -> _StandIn:
        whole = self._translated(hint)
        return self._stand_in(functools.partial(_read, whole), lambda: self._schema(whole))


def _read(hint: Any, data: Any) -> Any:
    try:
        return msgspec.convert(data, hint, strict=False, dec_hook=_custom_value)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _custom_value(cls: type, data: Any) -> Any:
    return cls.read(data) if isinstance(cls, _StandIn) else cls(data)


def _custom_schema(cls: type) -> Json:
    if isinstance(cls, _StandIn):
        return {"stand_in": cls.__name__}
    if is_subclass(cls, "pathlib", "PurePath"):
        return {"type": "string"}
    raise NotImplementedError


def _unaliased(hint: Any) -> Any:
    """What a `NewType` or a `type` statement stands for."""
    inner = getattr(hint, "__supertype__", None)
    if type(hint).__name__ == "TypeAliasType" and hint.__name__ not in repr(hint.__value__):
        inner = hint.__value__  # unless it holds itself
    return hint if inner is None else _unaliased(inner)


def _with_parts(hint: Any, change: Callable[[Any], Any]) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if not args or origin is Literal:
        return hint
    kind: Any = Union if origin in _UNIONS else origin
    return kind[tuple(map(change, args))]


def _needs_help(hint: Any, seen: set[Any]) -> bool:
    """Whether it has, at any depth, something of pydantic's or a type that msgspec refuses."""
    hint = _unaliased(hint)
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if is_pydantics(hint) or _is_mixed_literal(hint):
        return True
    if origin in _UNIONS and not _is_readable(hint):
        return True
    if (fields := declared_fields(hint)) and hint not in seen:
        seen.add(hint)
        parts = tuple(field.hint for field in fields)
    return any(_needs_help(part, seen) for part in parts)


def _is_readable(hint: Any) -> bool:
    with contextlib.suppress(TypeError):
        return bool(msgspec.json.Decoder(hint))
    return False


def _is_mixed_literal(hint: Any) -> bool:
    """Whether it is a `Literal` of more than texts or whole numbers, which msgspec cannot take."""
    kinds = set(map(type, typing.get_args(hint))) - {type(None)}
    return typing.get_origin(hint) is Literal and not (kinds <= {str} or kinds <= {int})


def _no_json_form(value: object) -> str:
    raise TypeError(f"{value!r} is no JSON value")


def _option(options: tuple[Any, ...], data: Any) -> Any:
    """The option of a `Literal` that `data` is. 1 or "1" may stand for 1.0, but True may not."""
    forms = [to_plain(data)]
    if isinstance(data, str):
        with contextlib.suppress(ValueError, RecursionError):
            forms.append(json.loads(data.lower()))
    plain = to_plain(options)
    for form in forms:
        alike = (each == form and (type(each) is bool) == (type(form) is bool) for each in plain)
        if equal := list(itertools.compress(options, alike)):
            return min(equal, key=lambda option: type(option) is not type(form))
    raise ValueError(f"Expected one of {json.dumps(plain, ensure_ascii=False)}")


def _default(field: Field) -> Any:
    default = field.default
    if is_pydantic_field(default) and isinstance(default.default, str | int | float | None):
        default = default.default
    if is_pydantic_field(default) and not default.is_required():
        make = functools.partial(default.get_default, call_default_factory=True)
        return msgspec.field(name=field.key, default_factory=make)
    if default is REQUIRED or is_pydantic_field(default):
        return msgspec.field(name=field.key)
    if isinstance(default, str | int | float | None):
        return msgspec.field(name=field.key, default=default)
    return msgspec.field(name=field.key, default_factory=lambda: msgspec.UNSET)  # the class's own


def _notes(notes: Any) -> Json:
    """The limits and the description in `Annotated` notes of any dialect."""
    found: Json = {}
    for note in notes:
        if isinstance(note, str):
            found["description"] = note
        for name in (*_LIMITS, "description"):
            if (value := getattr(note, name, None)) is not None:
                found[name] = value
    return found


def _with_notes(hint: Any, notes: Json) -> Any:
    members = typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else ()
    if len(members) == 2 and members[1] is type(None):  # limits bind to the type beside None
        return Annotated[members[0], msgspec.Meta(**notes)] | None
    return Annotated[hint, msgspec.Meta(**notes)] if notes else hint


def _best_fit(options: list[Any], data: Any) -> Any:
    """`data` as the option of a union that loses least of it. Of equals, the first."""
    fits, problems = [], list[str]()
    for option in options:
        try:
            value = _read(option, data)
        except ValueError as error:
            problems.append(f"({len(problems) + 1}) {error}")
            continue
        if not (lost := _lost(data, to_plain(value, str, as_declared=True))):
            return value
        fits.append((lost, value))
    if not fits:
        raise ValueError(f"It fits none of the allowed types: {'; '.join(problems)}")
    return min(fits, key=lambda fit: fit[0])[1]


def _lost(data: Any, kept: Any) -> float:
    """How many of the items in `data` are not in `kept`. One whose type changed counts a little."""
    if isinstance(data, dict) and isinstance(kept, dict):
        renamed = [item for key, item in kept.items() if key not in data]
        return sum(
            _lost(item, kept[key]) if key in kept else 0.5 if item in renamed else 1
            for key, item in data.items()
        )
    if isinstance(data, list) and isinstance(kept, list):
        return sum(map(_lost, data, kept))
    return 0 if type(data) is type(kept) else 0.01
