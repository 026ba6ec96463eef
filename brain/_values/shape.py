"""A Python type as a JSON schema, and JSON data as that type."""

from __future__ import annotations

import functools
import json
import operator
import types
import typing
from typing import Annotated, Any, Union

from brain._values.depth import TooDeepError, check_depth
from brain._values.plain import clip, is_subclass, to_text
from brain.errors import ConfigError

_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")


class Shape:
    """One type hint. msgspec does the work; pydantic models validate themselves."""

    def __init__(self, hint: Any, what: str) -> None:
        import msgspec

        try:
            self._hint = _translated(hint)
            self.schema = inlined(msgspec.json.schema(self._hint, schema_hook=_custom_schema))
        except (TypeError, NameError, ValueError) as error:
            raise ConfigError(
                f"{what} has the type {hint!r}, which has no JSON form ({error}). Use str, int, "
                "float, bool, list, dict, Literal, an enum, a TypedDict, or an attrs, dataclass, "
                "msgspec or pydantic class."
            ) from error

    def convert(self, data: Any) -> Any:
        """`data` as this type, with a model's usual slips mended. Else a `ValueError`."""
        import msgspec

        try:
            return msgspec.convert(data, self._hint, strict=False, dec_hook=_custom_value)
        except msgspec.ValidationError as error:
            try:
                return msgspec.convert(
                    _recast(data), self._hint, strict=False, dec_hook=_custom_value
                )
            except TooDeepError:
                raise
            except (msgspec.ValidationError, ValueError, RecursionError):
                raise ValueError(f"{error}; the value was {clip(to_text(data), 80)}") from None


def _recast(data: Any) -> Any:
    """A number where text is wanted, or JSON text where data is."""
    if isinstance(data, str):
        check_depth(data)
        return json.loads(data)
    if isinstance(data, bool) or not isinstance(data, int | float):
        raise ValueError
    return to_text(data)


def _translated(hint: Any) -> Any:
    """The hint with `Annotated` notes of any dialect as msgspec's."""
    import msgspec

    if hint is object:
        return Any
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, (Union[_translated(a)] for a in args))  # noqa: UP007
    if origin in (list, set, frozenset, dict, tuple) and args:
        return origin[tuple(_translated(arg) for arg in args)]
    if origin is not Annotated:
        return hint
    meta: dict[str, Any] = {}
    notes = list(args[1:])
    for note in notes:
        notes.extend(getattr(note, "metadata", ()))  # pydantic's Field holds its limits there
        if isinstance(note, str):
            meta["description"] = note
        for name in (*_LIMITS, "description"):
            if (value := getattr(note, name, None)) is not None:
                meta[name] = value
    inner = _translated(args[0])
    members = typing.get_args(inner) if typing.get_origin(inner) in (Union, types.UnionType) else ()
    if len(members) == 2 and members[1] is type(None):  # limits bind to the type beside None
        return Annotated[members[0], msgspec.Meta(**meta)] | None
    return Annotated[inner, msgspec.Meta(**meta)] if meta else inner


def _custom_schema(cls: type) -> dict[str, Any]:
    if is_subclass(cls, "pydantic", "BaseModel"):
        return inlined(cls.model_json_schema())  # type: ignore[attr-defined]
    if is_subclass(cls, "pathlib", "PurePath"):
        return {"type": "string"}
    raise NotImplementedError


def _custom_value(cls: type, data: Any) -> Any:
    if is_subclass(cls, "pydantic", "BaseModel"):
        return cls.model_validate(data)  # type: ignore[attr-defined]
    return cls(data)


def takes_null(schema: Any) -> bool:
    """Whether a JSON schema names null among its values."""
    if not isinstance(schema, dict):
        return False
    kinds = schema.get("type")
    named = "null" in (kinds if isinstance(kinds, list) else [kinds])
    options = (part for key in ("anyOf", "oneOf") for part in schema.get(key) or ())
    return named or None in (schema.get("enum") or ()) or any(map(takes_null, options))


def inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with references written out, which every provider takes. Cycles keep theirs."""
    definitions = dict(schema.get("$defs", {}))
    kept: dict[str, Any] = {}

    def expand(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        definitions.update(node.get("$defs", {}))
        rest = {key: expand(item, inside) for key, item in node.items() if key != "$defs"}
        name = str(node.get("$ref", "")).removeprefix("#/$defs/")
        if name not in definitions:
            return rest
        if name in inside:
            if name not in kept:
                kept[name] = {}
                kept[name] = expand(definitions[name], (name,))
            return rest
        del rest["$ref"]
        return {**expand(definitions[name], (*inside, name)), **rest}

    expanded: dict[str, Any] = expand(schema, ())
    return {**expanded, "$defs": kept} if kept else expanded
