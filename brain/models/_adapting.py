"""Reading from a 400 which setting a model refuses, where a request can do without it.

A refused setting has a name, such as `"temperature"` or `"effort none"`. A model keeps those names,
and writes each later request without what they stand for.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

import attrs

from brain._values.messages import Request
from brain._values.plain import digest
from brain.models._schemas import in_words
from brain.models._wire import with_instruction

# For each value of `reasoning=`, the efforts to ask for, nearest first.
EFFORTS = {
    "none": ("none", "minimal", "low"),
    "low": ("low", "medium", "high"),
    "medium": ("medium", "high"),
    "high": ("high", "medium"),
}
_EFFORT = re.compile(r"effort|thinking.level|support (thinking|reasoning)|['\"`]reasoning['\"`]")
_SCHEMA = re.compile(
    r"response.?(format|schema)|json.schema|(output_config|text)\.format|output.format"
    r"|structured.output|grammar|schemas? (is too|contains?)|output_config: extra"
)
_NO_SUCH_FIELD = re.compile(
    r"(unsupported|unknown|unrecognized) (parameter|field|request|name)|extra inputs|unavailable"
    r"|not support(ed (with|by|for|on) this model| (the )?\W?(effort|thinking|reasoning|parameter"
    r"|response.format|structured|output.format|json.schema))"
)


def nearest_effort(reasoning: str | None, refused: Collection[str]) -> str | None:
    """The effort to ask for. None leaves it to the model."""
    if reasoning is None or "effort" in refused:
        return None
    return next((each for each in EFFORTS[reasoning] if f"effort {each}" not in refused), None)


def settings_named(said: str, request: Request, effort: str | None) -> Iterator[str]:
    """The settings, of those that every format has, that an error in lower case may be about."""
    wholly = _NO_SUCH_FIELD.search(said) and not re.search("unsupported value|invalid schema", said)
    if "temperature" in said and not re.search(
        r"range|maximum|minimum|between|(less|gr\w+) than", said
    ):
        yield "temperature"
    if effort and _EFFORT.search(said):
        yield "effort" if wholly else f"effort {effort}"
    if request.output is not None and _SCHEMA.search(said):
        yield "schema" if wholly else f"schema {digest(request.output)}"


def without_refused_schema(request: Request, refused: Collection[str]) -> Request:
    """A schema that the provider will not enforce goes in the prompt. The caller checks replies."""
    schema = request.output
    if schema is None or not any(name.startswith("schema") for name in refused):
        return request
    if "schema" not in refused and f"schema {digest(schema)}" not in refused:
        return request
    words = in_words(schema, beside_tools=bool(request.tools) and not request.must_answer)
    return attrs.evolve(request, output=None, messages=with_instruction(request.messages, words))
