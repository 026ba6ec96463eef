"""Typed output: the schema that a model is given, and reading its reply against it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from brain import parsing
from brain._values.shape import Shape, inlined


class Output:
    """Providers want an object at the root, so any other type is asked for as `{"value": ...}`."""

    def __init__(self, wanted: Any) -> None:
        self._shape = None if isinstance(wanted, dict) else Shape(wanted, "output=")
        self._bare: dict[str, Any] = wanted if self._shape is None else self._shape.schema
        self._wrapped = "properties" not in self._bare
        self.schema = self._bare
        if self._wrapped:
            wrapper = {"type": "object", "properties": {"value": self._bare}, "required": ["value"]}
            self.schema = inlined(wrapper)

    def read(self, text: str) -> Any:
        """The value in a reply, or a `ValueError` that a model can act on."""
        try:
            data = parsing.parse_json(text)
        except ValueError:
            if self._bare.get("type") in ("object", "array"):
                raise
            return self._convert(self._scalar(text))
        if self._wrapped and isinstance(data, dict) and len(data) == 1:
            [(key, inner)] = data.items()
            if key != "value" and self._bare.keys() & {"anyOf", "oneOf"}:
                with contextlib.suppress(ValueError):  # a union's record may have one field
                    return self._convert(data)
            if key == "value" or self._bare.get("type") != "object":
                return self._convert(inner)
        return self._convert(text if self._is_free_text() else data)

    def _is_free_text(self) -> bool:
        return self._bare.get("type") == "string" and "enum" not in self._bare

    def _scalar(self, text: str) -> Any:
        options = {str(option): option for option in self._bare.get("enum", ())}
        if options and (choice := parsing.parse_choice(text, list(options))) is not None:
            return options[choice]
        return text.strip() if self._is_free_text() else text.strip().strip('`"').rstrip(".")

    def _convert(self, data: Any) -> Any:
        return data if self._shape is None else self._shape.convert(data)


def output_for(wanted: Any) -> Output:
    try:
        hash(wanted)
    except TypeError:
        return Output(wanted)
    return _cached(wanted, repr(wanted))  # Literal["a", "b"] equals Literal["b", "a"]


@functools.lru_cache(maxsize=256)
def _cached(wanted: Any, _order: str) -> Output:
    return Output(wanted)
