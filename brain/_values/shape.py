"""A Python type as a JSON schema, and JSON data as that type."""

from __future__ import annotations

import json
from typing import Any

from brain._values.checks import TooDeepError, check_depth
from brain._values.plain import clip, to_text
from brain.errors import ConfigError


class Shape:
    """One type hint. msgspec does the work, and pydantic that of the parts which use it."""

    def __init__(self, hint: Any, what: str) -> None:
        from brain._values.translation import Translation

        try:
            self._type = Translation(hint)
            self.schema = inlined(self._type.schema())
        except (TypeError, NameError, ValueError, NotImplementedError) as error:
            raise ConfigError(
                f"{what} has the type {hint!r}, which has no JSON form ({error}). Use str, int, "
                "float, bool, list, dict, Literal, an enum, a TypedDict, or an attrs, dataclass, "
                "msgspec or pydantic class."
            ) from error

    def convert(self, data: Any) -> Any:
        """`data` as this type, with a model's usual slips mended. Else a `ValueError`."""
        try:
            return self._type.read(data)
        except ValueError as error:
            try:
                return self._type.read(_recast(data))
            except TooDeepError:
                raise
            except (ValueError, RecursionError):
                raise ValueError(f"{error}; the value was {clip(to_text(data), 80)}") from None


def _recast(data: Any) -> Any:
    """A number where text is wanted, or JSON text where data is."""
    if isinstance(data, str):
        check_depth(data)
        return json.loads(data)
    if isinstance(data, bool) or not isinstance(data, int | float):
        raise ValueError
    return to_text(data)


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
