"""A tool's parameters: their JSON schema, and checking a model's arguments against it.

The schema comes from the function's hints, and its descriptions from a docstring in Google, NumPy
or Sphinx style.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from brain import parsing
from brain._values.checks import evaluated
from brain._values.plain import clip, to_plain, to_text
from brain._values.records import is_pydantic_field
from brain._values.shape import Shape, inlined, takes_null
from brain.errors import ConfigError, ToolError

_JSON_TYPES = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
}


class Parameters:
    """The parameters of the tool `name`.

    They are read from `fn`'s signature, with the descriptions in `notes`, unless a JSON `schema` is
    given, which is used as it is.
    """

    def __init__(
        self, name: str, fn: Callable[..., Any], notes: dict[str, str], schema: Any = None
    ) -> None:
        self._name = name
        self._converters: dict[str, Callable[[Any], Any]] = {}
        self._positional: list[inspect.Parameter] = []
        self._fields: dict[str, Any] = {}  # those defaults that are a pydantic Field(...)
        self._defaults: dict[str, Any] = {}
        self.made_anew: list[str] = []  # the parameters whose default a factory makes for each call
        self.schema = self._from_signature(fn, notes) if schema is None else self._given(schema)
        self.names = list(self._converters)
        self.required: list[str] = list(self.schema.get("required", ()))
        self._takes_others = self.schema.get("additionalProperties", True) is not False

    def _from_signature(self, fn: Callable[..., Any], notes: dict[str, str]) -> dict[str, Any]:
        try:
            parameters = inspect.signature(fn).parameters.values()
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"The tool {self._name!r} has no readable signature. Wrap it in a function."
            ) from error
        fixed = fn.keywords if isinstance(fn, functools.partial) else {}  # not the model's to set
        properties, required, takes_others = {}, [], False
        for parameter in parameters:
            name = parameter.name
            takes_others = parameter.kind is parameter.VAR_KEYWORD and not fixed
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(parameter)
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) or name in fixed:
                continue
            properties[name], default = self._property(parameter, fn), parameter.default
            if is_pydantic_field(default):
                self._fields[name] = default
                default = parameter.empty if default.is_required() else _default_of(default)
            if getattr(self._fields.get(name), "default_factory", None):
                self.made_anew.append(name)
            elif default is not parameter.empty:
                self._defaults[name] = default
            if notes.get(name):
                properties[name].setdefault("description", notes[name])
            if default is parameter.empty:
                required.append(name)
            elif default is not None:
                properties[name]["default"] = to_plain(default)
        schema = {"type": "object", "properties": properties, "required": required}
        return inlined({**schema, "additionalProperties": takes_others})

    def _property(self, parameter: inspect.Parameter, fn: Callable[..., Any]) -> dict[str, Any]:
        hint, default = parameter.annotation, parameter.default
        if hint is parameter.empty:
            hint = _type_of(default)
        if hint is parameter.empty and not is_pydantic_field(default):
            self._converters[parameter.name] = to_text
            return {"type": "string"}
        what = f"The parameter {parameter.name!r} of the tool {self._name!r}"
        hint = str if hint is parameter.empty else _evaluated(hint, fn, what)
        shape = Shape(Annotated[hint, default] if is_pydantic_field(default) else hint, what)
        self._converters[parameter.name] = shape.convert
        return dict(shape.schema)

    def _given(self, schema: Any) -> dict[str, Any]:
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise ConfigError(f'The schema of {self._name!r} must be a dict of "type": "object".')
        for name, part in schema.get("properties", {}).items():
            self._converters[name] = Shape(_simple_type(part), name).convert
            if isinstance(part, dict) and "default" in part:
                self._defaults[name] = part["default"]
        return schema

    def with_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments, and after them the default of each that is left out."""
        return arguments | self._defaults | arguments

    def made_defaults(self, names: list[str]) -> dict[str, Any]:
        """A new default for each of these parameters of `made_anew`."""
        return {name: _default_of(self._fields[name]) for name in names}

    def check(self, given: Mapping[str, Any] | str, *, partial: bool = False) -> dict[str, Any]:
        """The arguments converted to their types. A `ToolError` names every problem.

        With `partial`, required arguments may be missing, as in a person's edit.
        """
        arguments, problems, known = {}, [], self.schema.get("properties", {})
        given = self._parsed(given) if isinstance(given, str) else given
        for name, value in given.items():
            convert = self._converters.get(name)
            if convert is None and not self._takes_others:
                problems.append(f"there is no parameter {name!r}")
            elif value is None and name not in self.required and not takes_null(known.get(name)):
                continue  # many models write null for an argument that they mean to leave out
            else:
                try:
                    arguments[name] = value if convert is None else convert(value)
                except ValueError as error:
                    problems.append(f"{name}: {error}")
        if not partial:
            problems += [f"{name!r} is missing" for name in self.required if name not in given]
        if problems:
            raise ToolError(
                f"Bad arguments for {self._name}: {'; '.join(problems)}. "
                f"Its parameters are: {json.dumps(known)}"
            )
        return arguments

    def _parsed(self, text: str) -> dict[str, Any]:
        """Arguments that came as text: a JSON object, or else the value of the only parameter."""
        if not text.strip():
            return {}
        why = ""
        if text.lstrip().startswith(("{", "```")):
            try:
                if isinstance(data := parsing.parse_json(text), dict):
                    return data
            except ValueError as error:
                why = f" ({error})"
        elif (only := self.only()) is not None:
            return {only: text}
        raise ToolError(
            f"The arguments for {self._name} must be one complete JSON object, "
            f"got: {clip(text, 80)}{why}"
        )

    def only(self) -> str | None:
        """The one parameter that a call has to give, if there is just one."""
        names = self.required or self.names
        return names[0] if len(names) == 1 else None

    def spread(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as `args` and `kwargs`."""
        kwargs = {n: _default_of(f) for n, f in self._fields.items() if not f.is_required()}
        kwargs |= arguments
        return [kwargs.pop(each.name, each.default) for each in self._positional], kwargs


def _type_of(default: Any) -> Any:
    """The type that a default implies for a parameter with no hint, or else `Parameter.empty`."""
    cls = type(default.default if is_pydantic_field(default) else default)
    if cls not in (str, object, type, type(None)):
        with contextlib.suppress(ConfigError):
            Shape(cls, "")
            return cls
    return inspect.Parameter.empty


def _default_of(field: Any) -> Any:
    return field.get_default(call_default_factory=True)


def _simple_type(schema: Any) -> Any:
    """The outer type of a property. What lies inside it is for the tool itself to check."""
    if not isinstance(schema, dict):
        return Any
    options = schema.get("enum")
    if options and all(type(option) in (str, int) for option in options):
        return Literal[tuple(options)]
    kind = schema.get("type")
    return _JSON_TYPES.get(kind, Any) if isinstance(kind, str) else Any


def _evaluated(annotation: Any, fn: Any, what: str) -> Any:
    try:
        return evaluated(annotation, fn)
    except NameError as error:
        raise ConfigError(
            f"{what} has a type that cannot be found ({error}). Define it at the top of the "
            "module, before the tool."
        ) from error


_TITLES = (
    "Args|Arguments|Keyword Args|Params|Parameters|Returns?|Yields?|Raises|Examples?|Attributes"
)
# These are compiled on first use, since that would slow the import.
_SECTION = rf"(?m)^(?:({_TITLES})(?::[ \t]*$|[ \t]*\n-{{3,}}$)|(?=:\w+[^:\n]*:|>>> ))"
_SPHINX = r"(?s):param\s+(?:[^:\n]+\s)?(\w+):(.*)"
_ENTRY = r"\*{0,2}(\w+)\s*(?:\(.*?\))?\s*(?::(.*))?"


def read_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """A function's description, and that of each parameter by name."""
    summary, *rest = re.split(_SECTION, inspect.cleandoc(docstring or ""))
    parameters: dict[str, str] = {}
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        if title is None and (match := re.match(_SPHINX, body)):
            parameters[match[1]] = match[2]
        elif title and title.startswith(("Arg", "Keyword", "Param")):
            parameters.update(_entries(body))
    return summary.strip(), {name: " ".join(text.split()) for name, text in parameters.items()}


def _entries(section: str) -> dict[str, str]:
    """The description of each parameter in a section such as `Args:`."""
    lines = [line for line in section.splitlines() if line.strip()]
    indent = len(lines[0]) - len(lines[0].lstrip()) if lines else 0
    entries: dict[str, str] = {}
    name = None
    for line in lines:
        depth = len(line) - len(line.lstrip())
        if depth < indent:
            break
        if depth == indent and (match := re.fullmatch(_ENTRY, line.strip())):
            name = match[1]
            is_type = " : " in line and not indent  # NumPy has the type after the colon
            entries[name] = "" if is_type else match[2] or ""
        elif name is not None:
            entries[name] += f" {line}"
    return entries
