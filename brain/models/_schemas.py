"""Fitting a JSON schema to the subset that providers can enforce.

A constraint that they lack moves into the description, and a schema that cannot be fitted goes in
the prompt. Either is safe, since `ask_model` checks each reply against the whole type.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import attrs

from brain._values.messages import Reply
from brain._values.shape import takes_null
from brain.models._wire import Json, decode

_KEPT = frozenset({"type", "description", "title", "enum", "const", "required", "$ref"})
_KEPT_IF_STRICT = _KEPT | {"pattern", "minItems", "maxItems", "multipleOf"}
_KEPT_IF_STRICT |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_DROPPED = {"additionalProperties", "$schema", "$id", "discriminator"}
_UNSUPPORTED = {"allOf", "not", "if", "prefixItems", "patternProperties", "definitions"}
_UNIONS = ("anyOf", "oneOf", "allOf")


class _Unenforceable(Exception):
    """A part of the schema has no equivalent in the providers' subset."""


def in_words(schema: Json, *, beside_tools: bool = False) -> str:
    """An instruction, for where a schema cannot be enforced or would rule out tool calls."""
    when = "When you need no more tools, give your final answer" if beside_tools else "Answer"
    return f"{when} as JSON alone, fitting this schema: {json.dumps(schema, ensure_ascii=False)}"


def has_descriptions(schema: Json) -> bool:
    return '"description": "' in json.dumps(schema)


def closed(schema: Json, *, strict: bool) -> Json | None:
    """The schema with no object open to extra properties, or None if that changes its meaning.

    If `strict`, as OpenAI asks, every property is required too, so an optional one may be null.
    Calls with equal schemas share the result, so do not change it.
    """
    return _closed_from_text(json.dumps(schema), strict)


@functools.lru_cache(maxsize=256)
def _closed_from_text(schema: str, strict: bool) -> Json | None:
    try:
        return _closed(json.loads(schema), strict)
    except _Unenforceable:
        return None


def _closed(node: Any, strict: bool) -> Json:
    if not isinstance(node, dict) or node.keys() & _UNSUPPORTED:
        raise _Unenforceable
    if "$ref" in node:
        if not strict:  # references are left only in recursive schemas, which Anthropic refuses
            raise _Unenforceable
        return {"$ref": node["$ref"]}
    kept = _KEPT_IF_STRICT if strict else _KEPT
    result: Json = {}
    limits = []
    for key, value in node.items():
        if key in ("properties", "$defs"):
            result[key] = {name: _closed(part, strict) for name, part in value.items()}
        elif key in ("anyOf", "oneOf"):
            result["anyOf"] = [_closed(part, strict) for part in value]
        elif key == "items":
            result[key] = _closed(value, strict)
        elif key in kept:
            result[key] = value
        elif key not in _DROPPED:
            limits.append(f"{key}: {json.dumps(value, ensure_ascii=False)}")
    if limits:
        result["description"] = f"{node.get('description', '')} ({', '.join(limits)})".lstrip()
    if "type" not in node and "anyOf" not in result:
        result["type"] = _implied_type(node)
    types = _types(result)
    if "array" in types and "items" not in node:
        raise _Unenforceable
    if "object" in types:
        _close_object(node, result, strict)
    return result


def _close_object(node: Json, result: Json, strict: bool) -> None:
    if "properties" not in node or node.get("additionalProperties", False) is not False:
        raise _Unenforceable  # a mapping, whose keys are the model's to choose
    result["additionalProperties"] = False
    if strict:
        properties = result["properties"]
        for name in properties.keys() - set(node.get("required", ())):
            if not takes_null(properties[name]):
                properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
        result["required"] = list(properties)


def _implied_type(node: Json) -> str | list[str]:
    if "properties" in node:
        return "object"
    names = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
    values = [node["const"]] if "const" in node else node.get("enum", ())
    if not values or any(type(value) not in names for value in values):
        raise _Unenforceable
    types = sorted({names[type(value)] for value in values})
    return types if len(types) > 1 else types[0]


def loose_properties(node: Json) -> tuple[int, int]:
    """How many properties of a closed schema have several types, and how many are optional."""
    properties = node.get("properties", {})
    unions = sum("anyOf" in part or len(_types(part)) > 1 for part in properties.values())
    optional = len(properties.keys() - set(node.get("required", ())))
    for part in *properties.values(), *_options(node), *filter(None, [node.get("items")]):
        more_unions, more_optional = loose_properties(part)
        unions, optional = unions + more_unions, optional + more_optional
    return unions, optional


def as_one_object(schema: Json) -> Json:
    """A tool's schema as one object, since Anthropic refuses a union at the top.

    It has the properties of every branch, and its description states the union.
    """
    unions = {key: schema[key] for key in (*_UNIONS, "$ref") if key in schema}
    if not unions:
        return schema if schema.get("type") == "object" else {**schema, "type": "object"}
    forms, required = _gathered(schema, schema, depth=8)
    rule = f"The arguments must also fit: {json.dumps(unions, ensure_ascii=False)}"
    return {
        **{key: value for key, value in schema.items() if key not in unions},
        "type": "object",
        "properties": {
            n: each[0] if len(each) == 1 else {"anyOf": each} for n, each in forms.items()
        },
        "required": sorted(required),
        "description": f"{schema.get('description', '')} {rule}".lstrip(),
    }


def _gathered(node: Any, root: Json, depth: int) -> tuple[dict[str, list[Json]], set[str]]:
    """The forms that each property has in any branch, and the names that are always required."""
    if not isinstance(node, dict) or not depth:
        return {}, set()
    forms = {name: [form] for name, form in node.get("properties", {}).items()}
    required = set(node.get("required", ()))
    groups = {key: node[key] for key in _UNIONS if node.get(key)}
    if "$ref" in node:
        known = {**root.get("definitions", {}), **root.get("$defs", {})}
        groups["$ref"] = [known.get(node["$ref"].split("/")[-1])]
    for key, branches in groups.items():
        found = [_gathered(branch, root, depth - 1) for branch in branches]
        combine = set.union if key == "allOf" else set.intersection
        required |= combine(*(names for _, names in found))
        for name, more in (item for branch_forms, _ in found for item in branch_forms.items()):
            known_forms = forms.setdefault(name, [])
            known_forms += [form for form in more if form not in known_forms]
    return forms, required


def _types(node: Json) -> list[str]:
    types = node.get("type", [])
    return [types] if isinstance(types, str) else list(types)


def _options(node: Json) -> list[Json]:
    return [part for key in ("anyOf", "oneOf") for part in node.get(key, ())]


def without_forced_nulls(reply: Reply, schema: Json) -> Reply:
    """Leave out the optional properties that a strict schema had the model give as null."""
    if "null" not in reply.text or closed(schema, strict=True) is None:
        return reply
    try:
        value = decode(reply.text)
        pruned = _pruned(value, schema, schema)
    except (ValueError, RecursionError):
        return reply
    if pruned == value:
        return reply
    return attrs.evolve(reply, text=json.dumps(pruned, ensure_ascii=False))


def _pruned(value: Any, node: Json, root: Json) -> Any:
    """The value without the nulls of optional properties whose own schema allows no null."""
    shapes = _shapes(node, root)
    if isinstance(value, list):
        items = {"anyOf": [shape["items"] for shape in shapes if "items" in shape]}
        return [_pruned(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    fitting = [shape for shape in shapes if _could_be(value, shape)]
    if not fitting:
        return value
    shape = min(fitting, key=lambda shape: len(shape["properties"]))
    properties, required = shape["properties"], shape.get("required", ())
    return {
        name: _pruned(item, properties[name], root)
        for name, item in value.items()
        if item is not None or name in required or takes_null(properties[name])
    }


def _shapes(node: Json, root: Json) -> list[Json]:
    """The plain schemas that a reference or a union stands for."""
    if reference := node.get("$ref"):
        node = root if reference == "#" else root.get("$defs", {}).get(reference.split("/")[-1], {})
    return [shape for part in _options(node) for shape in _shapes(part, root)] or [node]


def _could_be(value: Json, shape: Json) -> bool:
    """Whether an object fits this branch of a union, going by its keys and tags."""
    properties = shape.get("properties")
    if properties is None or not value.keys() <= properties.keys():
        return False
    tags = {
        n: p.get("enum") or [p["const"]] for n, p in properties.items() if {"enum", "const"} & {*p}
    }
    return all(value.get(name) is None or value[name] in tag for name, tag in tags.items())
