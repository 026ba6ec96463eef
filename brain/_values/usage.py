"""What work has cost."""

from __future__ import annotations

import operator

import attrs

from brain._values.plain import count


@attrs.frozen
class Usage:
    """Calls, tokens and dollars. `usd` is None once any price is unknown.

    `cached_tokens` is the part of `input_tokens` that was read from a cache, and
    `reasoning_tokens` the part of `output_tokens` that was spent on thinking.

    >>> (Usage(input_tokens=7, usd=0.5) + Usage(output_tokens=3, usd=None)).tokens
    10
    """

    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0.0
    cached_tokens: int = attrs.field(default=0, repr=False)
    reasoning_tokens: int = attrs.field(default=0, repr=False)

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        if other is NOTHING:
            return self
        if self is NOTHING:
            return other
        return Usage(
            self.model_calls + other.model_calls,
            self.tool_calls + other.tool_calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.usd is None or other.usd is None else self.usd + other.usd,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )

    def __str__(self) -> str:
        parts = [count(self.model_calls, "model call")]
        if self.tool_calls:
            parts.append(count(self.tool_calls, "tool call"))
        parts.append(f"{self.input_tokens:,} tokens in, {self.output_tokens:,} out")
        parts.append("price unknown" if self.usd is None else f"${self.usd:.4f}")
        return ", ".join(parts)


def summed(parts: list[Usage]) -> Usage:
    """As `sum`, without making a `Usage` for each part."""
    if len(parts := [part for part in parts if part is not NOTHING]) < 4:
        return sum(parts, NOTHING)
    columns = zip(*map(_FIELDS, parts), strict=True)
    return Usage(*[None if None in column else sum(column) for column in columns])  # type: ignore[arg-type]


_FIELDS = operator.attrgetter(*attrs.fields_dict(Usage))
NOTHING = Usage()
MODEL_CALL = Usage(model_calls=1)
TOOL_CALL = Usage(tool_calls=1)
