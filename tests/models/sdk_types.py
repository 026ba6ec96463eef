"""Checks a request against the types that the official SDKs declare, unknown fields included."""

import collections.abc
import functools
import importlib
import json
import types
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

TYPES = {
    "completions": ("openai.types.chat.completion_create_params", "CompletionCreateParams"),
    "responses": ("openai.types.responses.response_create_params", "ResponseCreateParams"),
    "messages": ("anthropic.types.message_create_params", "MessageCreateParams"),
    "embeddings": ("openai.types.embedding_create_params", "EmbeddingCreateParams"),
}


def check_request(seen):
    module, name = TYPES[seen.api]
    _check(
        _without_vendor_fields(seen.body), getattr(importlib.import_module(module), name), "body"
    )


@functools.cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def _without_vendor_fields(body):
    """Gemini and DeepSeek each demand a field that OpenAI's types lack."""
    own = ("extra_content", "reasoning_content")
    return json.loads(
        json.dumps(body), object_hook=lambda d: {k: v for k, v in d.items() if k not in own}
    )


def _check(value, kind, place):
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        _check(value, arguments[0], place)
    elif origin in (Union, types.UnionType):
        problems = []
        for option in arguments:
            try:
                return _check(value, option, place)
            except ValueError as problem:
                problems.append(str(problem))
        raise ValueError("; ".join(dict.fromkeys(problems)))
    elif is_typeddict(kind) and isinstance(value, dict):
        fields = _fields(kind)
        required = {name for name, hint in fields.items() if get_origin(hint) is Required}
        if wrong := (value.keys() - fields.keys()) | (required - value.keys()):
            raise ValueError(f"{place} has unknown or missing fields: {sorted(wrong)}")
        for name, item in value.items():
            _check(item, fields[name], f"{place}.{name}")
    elif isinstance(value, list) and _is_list(origin):
        for index, item in enumerate(value):
            _check(item, arguments[0], f"{place}[{index}]")
    elif not _is_plainly(value, origin, arguments):
        raise ValueError(f"{place} is not {getattr(kind, '__name__', kind)}")
    return None


def _is_list(origin):
    named = getattr(origin, "__name__", "") == "SequenceNotStr"
    return named or origin in (list, collections.abc.Iterable, collections.abc.Sequence)


def _is_plainly(value, origin, arguments):
    if origin is Literal:
        return value in arguments
    return origin in (Any, object, type(value)) or (origin is float and type(value) is int)
