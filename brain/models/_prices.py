"""What a call costs: at a user's own price, or at the list price that genai-prices knows."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from brain._values import checks
from brain._values.usage import Usage


def _amount(_price: object, field: attrs.Attribute[Any], value: float) -> None:
    checks.amount(field.name, value)


@attrs.frozen
class Price:
    """Dollars for a million tokens. Input that is read from a cache costs `cached`, if given.

    >>> Price(input=2, output=10).usd(Usage(input_tokens=500_000, output_tokens=100_000))
    2.0
    """

    input: float = attrs.field(validator=_amount)
    output: float = attrs.field(validator=_amount)
    cached: float | None = attrs.field(default=None, validator=attrs.validators.optional(_amount))

    def usd(self, usage: Usage) -> float:
        """The cost of these tokens."""
        cached = min(usage.cached_tokens, usage.input_tokens)
        return (
            (usage.input_tokens - cached) * self.input
            + cached * (self.input if self.cached is None else self.cached)
            + usage.output_tokens * self.output
        ) / 1e6


FREE = Price(0, 0)


@functools.lru_cache(maxsize=256)
def is_listed(catalogue: str, name: str) -> bool:
    return list_price(catalogue, name, Usage(input_tokens=1), 0) is not None


def list_price(catalogue: str, name: str, usage: Usage, cache_writes: int) -> float | None:
    """The price for today and for a prompt of this length, from the package's own data."""
    import genai_prices

    try:
        tokens = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=min(usage.cached_tokens, usage.input_tokens),
            cache_write_tokens=cache_writes,
        )
        return float(genai_prices.calc_price(tokens, name, provider_id=catalogue).total_price)
    except (LookupError, ValueError):
        return None
