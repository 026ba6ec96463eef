"""What work has cost."""

from __future__ import annotations

import functools
import operator
from typing import Any

import attrs

from brain._values.plain import count

# The default of `usd`. It adds up as 0, but by identity it can be told from a price of 0.
UNSTATED = float("0")


@attrs.frozen
class Usage:
    """Calls, tokens and dollars. `usd` is None once any price is unknown.

    `cached_tokens` is the part of `input_tokens` that was read from a cache, and
    `cache_write_tokens` the part that was written to one. `reasoning_tokens` is the part of
    `output_tokens` that was spent on thinking. `web_searches` counts the provider's own searches.

    A model that leaves `usd` out of its reply has not said that the call was free: its price is
    then unknown, unless it has `usd_for`.

    >>> (Usage(input_tokens=7, usd=0.5) + Usage(output_tokens=3, usd=None)).tokens
    10
    """

    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = UNSTATED
    cached_tokens: int = attrs.field(default=0, repr=False)
    reasoning_tokens: int = attrs.field(default=0, repr=False)
    cache_write_tokens: int = attrs.field(default=0, kw_only=True, repr=False)
    web_searches: int = attrs.field(default=0, kw_only=True, repr=False)

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        if other is NOTHING:
            return self
        if self is NOTHING:
            return other
        usd = self.usd
        if other.usd is not UNSTATED:
            usd = None if usd is None or other.usd is None else usd + other.usd
        return Usage(
            self.model_calls + other.model_calls,
            self.tool_calls + other.tool_calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            usd,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            web_searches=self.web_searches + other.web_searches,
        )

    def __sub__(self, other: Usage) -> Usage:
        pairs = zip(_FIELDS(self), _FIELDS(other), strict=True)
        return from_row([None if a is None else a - (b or 0) for a, b in pairs])

    def __reduce__(self) -> tuple[Any, ...]:
        stated = {k: v for k, v in zip(_NAMES, _FIELDS(self), strict=True) if v is not UNSTATED}
        return functools.partial(Usage, **stated), ()

    def __str__(self) -> str:
        parts = [count(self.model_calls, "model call")]
        if self.tool_calls:
            parts.append(count(self.tool_calls, "tool call"))
        if self.web_searches:
            parts.append(f"{self.web_searches:,} web search{'es' * (self.web_searches != 1)}")
        parts.append(f"{self.input_tokens:,} tokens in, {self.output_tokens:,} out")
        parts.append("price unknown" if self.usd is None else f"${self.usd:.4f}")
        return ", ".join(parts)


def summed(parts: list[Usage]) -> Usage:
    """As `sum`, without making a `Usage` for each part."""
    if len(parts := [part for part in parts if part is not NOTHING]) < 4:
        return sum(parts, NOTHING)
    columns = zip(*map(_FIELDS, parts), strict=True)
    return from_row([None if None in column else sum(column) for column in columns])


def as_row(usage: Usage) -> list[Any]:
    """The fields in order. The last two are left out if both are 0, as 0.1.0 has neither."""
    row = list(_FIELDS(usage))
    return row if usage.cache_write_tokens or usage.web_searches else row[:-2]


def as_dict(usage: Usage) -> dict[str, Any]:
    return dict(zip(_NAMES, as_row(usage), strict=False))


def from_row(row: list[Any]) -> Usage:
    return Usage(**dict(zip(_NAMES, row, strict=False)))


_NAMES = tuple(attrs.fields_dict(Usage))
_FIELDS = operator.attrgetter(*_NAMES)
NOTHING = Usage()
MODEL_CALL = Usage(model_calls=1)
TOOL_CALL = Usage(tool_calls=1)
