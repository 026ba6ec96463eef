"""What differs from one model to the next.

The window comes from genai-prices, and the rest from the table here. A row only saves a refused
request: a model that has none is asked plainly, and `_adapting` learns from what it refuses.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import attrs


@attrs.frozen
class Facts:
    """One row of the table.

    Attributes:
        max_output: The most tokens that one reply may have.
        refuses: Settings that get a 400, under the names that `_adapting` and the
            formats give them.
    """

    max_output: int | None = None
    refuses: Sequence[str] = ()


_BUDGET_ONLY = ["adaptive thinking"]
_ALWAYS_THINKS = ["temperature", "effort none", "effort minimal"]
_RECENT_CLAUDE = ["temperature", "stale thinking"]

# The first pattern that matches the start of a name counts.
_TABLE = {
    r"claude-3-[57]-sonnet|claude-3-5-haiku": Facts(8192, _BUDGET_ONLY),
    r"claude-3": Facts(4096, _BUDGET_ONLY),
    r"claude-opus-4(-[01]|-2\d{7}|@|$)": Facts(32_000, _BUDGET_ONLY),
    r"claude-\w+-4(-[015]|-2\d{7}|@|$)": Facts(64_000, _BUDGET_ONLY),
    r"claude-\w+-4-6": Facts(128_000),
    r"claude-(fable|mythos|opus-5-5)": Facts(128_000, [*_RECENT_CLAUDE, *_ALWAYS_THINKS]),
    r"claude-\w+-(4-[78]|5(-2\d{7}|@|$))": Facts(128_000, ["temperature"]),
    r"claude-sonnet-5-5": Facts(128_000, [*_RECENT_CLAUDE, "disabled thinking"]),
    r"claude-": Facts(128_000, _RECENT_CLAUDE),
    r"deepseek-r1|qwq|qwen3.*-thinking": Facts(refuses=["opening think tag"]),
    r"gpt-6(-astra|-1-sol|-[23])": Facts(refuses=_ALWAYS_THINKS),
    r"gpt-(5-\d\b|6)": Facts(refuses=["effort minimal"]),
}


@functools.lru_cache(maxsize=256)
def facts_of(name: str) -> Facts:
    """Gateways write a name in their own way, as in `anthropic/claude-haiku-4.5`."""
    plain = re.sub(r".*(/|anthropic\.)", "", name.lower()).replace(".", "-")
    return next((row for start, row in _TABLE.items() if re.match(start, plain)), Facts())


@functools.lru_cache(maxsize=256)
def context_window(catalogue: str, name: str) -> int | None:
    import genai_prices

    try:
        listed = genai_prices.calc_price(genai_prices.Usage(), name, provider_id=catalogue)
    except (LookupError, ValueError):
        return None
    return listed.model.context_window
