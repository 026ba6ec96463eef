"""What a call costs: at a user's own price, or at the list price that genai-prices knows."""

from __future__ import annotations

import functools
import math
import operator
import time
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

# Lists have tiers for long prompts. Up to here a price is expected, and checked, to be flat.
_FLAT_TOKENS = 30_000


@functools.lru_cache(maxsize=256)
def is_listed(catalogue: str, name: str) -> bool:
    return _looked_up(catalogue, name, 1, 0, 0, 0) is not None


def list_price(catalogue: str, name: str, usage: Usage, cache_writes: int) -> float | None:
    """The price for this time of day and a prompt of this length, from the package's own data."""
    cached = min(usage.cached_tokens, usage.input_tokens)
    written = min(cache_writes, usage.input_tokens - cached)
    counts = usage.input_tokens - cached - written, cached, written, usage.output_tokens
    if usage.tokens <= _FLAT_TOKENS and (rates := _flat_rates(catalogue, name, time.time() // 60)):
        return sum(map(operator.mul, counts, rates))
    return _looked_up(catalogue, name, *counts)


@functools.lru_cache(maxsize=256)
def _flat_rates(catalogue: str, name: str, _minute: float) -> list[float] | None:
    """Dollars for each kind of token. A look-up for each call would be a fifth of its CPU time."""
    ones = [[int(kind == place) for place in range(4)] for kind in range(4)]
    rates = [_looked_up(catalogue, name, *one) or 0.0 for one in ones]
    most = _looked_up(catalogue, name, *[_FLAT_TOKENS // 4] * 4)
    return rates if most and math.isclose(most, sum(rates) * _FLAT_TOKENS / 4) else None


def _looked_up(
    catalogue: str, name: str, fresh: int, cached: int, written: int, output: int
) -> float | None:
    import genai_prices

    try:
        tokens = genai_prices.Usage(
            input_tokens=fresh + cached + written,
            output_tokens=output,
            cache_read_tokens=cached,
            cache_write_tokens=written,
        )
        return float(genai_prices.calc_price(tokens, name, provider_id=catalogue).total_price)
    except (LookupError, ValueError):
        return None
