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


# What OpenAI and Anthropic both ask, where a price does not say.
_WRITE_TIMES_INPUT, _HOUR_TIMES_WRITE, _SEARCH_USD = 1.25, 1.6, 0.01


@attrs.frozen
class Price:
    """Dollars for a million tokens. Input that is read from a cache costs `cached`, if given.

    Input that is written to a cache costs `cache_write`, by default 1.25 times `input`, or 1.6
    times that if it is kept for an hour. `web_search` is the dollars for one search.

    >>> Price(input=2, output=10).usd(Usage(input_tokens=500_000, output_tokens=100_000))
    2.0
    """

    input: float = attrs.field(validator=_amount)
    output: float = attrs.field(validator=_amount)
    cached: float | None = attrs.field(default=None, validator=attrs.validators.optional(_amount))
    cache_write: float | None = attrs.field(
        default=None, kw_only=True, repr=False, validator=attrs.validators.optional(_amount)
    )
    web_search: float = attrs.field(
        default=_SEARCH_USD, kw_only=True, repr=False, validator=_amount
    )

    def usd(self, usage: Usage, *, hour_writes: int = 0) -> float:
        """The cost of this usage. `hour_writes` of its cache writes are kept for an hour."""
        read = self.input if self.cached is None else self.cached
        write = self.input * _WRITE_TIMES_INPUT if self.cache_write is None else self.cache_write
        rates = self.input, read, write, write * _HOUR_TIMES_WRITE, self.output
        tokens: float = sum(map(operator.mul, _counts(usage, hour_writes), rates))
        return tokens / 1e6 + usage.web_searches * self.web_search


def _counts(usage: Usage, hour_writes: int) -> tuple[int, ...]:
    """The tokens of each price: fresh, read, written, written for an hour, and output."""
    cached = min(usage.cached_tokens, usage.input_tokens)
    written = min(usage.cache_write_tokens, usage.input_tokens - cached)
    hour = min(hour_writes, written)
    return usage.input_tokens - cached - written, cached, written - hour, hour, usage.output_tokens


FREE = Price(0, 0)

# Lists have tiers for long prompts. Up to here a price is expected, and checked, to be flat.
_FLAT_TOKENS = 30_000


@functools.lru_cache(maxsize=256)
def is_listed(catalogue: str, name: str) -> bool:
    return _looked_up(catalogue, name, 1) is not None


def list_price(catalogue: str, name: str, usage: Usage, hour_writes: int) -> float | None:
    """The price for this time of day and a prompt of this length, from the package's own data."""
    usd: float | None
    counts = _counts(usage, hour_writes)
    if usage.tokens <= _FLAT_TOKENS and (rates := _flat_rates(catalogue, name, time.time() // 60)):
        usd = sum(map(operator.mul, counts, rates))
    else:
        usd = _looked_up(catalogue, name, *counts)
    if usd is not None and usage.web_searches:
        usd += usage.web_searches * (_looked_up(catalogue, name, searches=1) or _SEARCH_USD)
    return usd


@functools.lru_cache(maxsize=256)
def _flat_rates(catalogue: str, name: str, _minute: float) -> list[float] | None:
    """Dollars for each kind of token. A look-up for each call would be a fifth of its CPU time."""
    ones = [[int(kind == place) for place in range(5)] for kind in range(5)]
    rates = [_looked_up(catalogue, name, *one) or 0.0 for one in ones]
    most = _looked_up(catalogue, name, *[_FLAT_TOKENS // 5] * 5)
    return rates if most and math.isclose(most, sum(rates) * _FLAT_TOKENS / 5) else None


def _looked_up(
    catalogue: str,
    name: str,
    fresh: int = 0,
    cached: int = 0,
    written: int = 0,
    hour: int = 0,
    output: int = 0,
    searches: int = 0,
) -> float | None:
    import genai_prices

    try:
        tokens = genai_prices.Usage(
            input_tokens=fresh + cached + written + hour,
            output_tokens=output,
            cache_read_tokens=cached,
            cache_write_tokens=written + hour,
            cache_write_1h_tokens=hour,
            web_searches=searches,
        )
        return float(genai_prices.calc_price(tokens, name, provider_id=catalogue).total_price)
    except (LookupError, ValueError):
        return None
