"""What is known about each provider (its prefix, address, key and quirks) and its models.

To add a provider, add a row to `_ROWS`. That is enough for one that keeps to its wire format. A
quirk that no column describes goes in that format's module, where `vendor` is the row's prefix.
"""

from __future__ import annotations

import difflib
import functools
import math
import operator
import os
import re
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import attrs

from brain._values import checks
from brain._values.messages import Message, Request
from brain._values.usage import Usage
from brain.errors import ConfigError, ContextOverflowError


@attrs.frozen(eq=False)
class Provider:
    """One row of the table.

    Attributes:
        prefix: What comes before the colon in a model's name, as in `"groq:NAME"`.
        url: Its usual base URL. None if each user has their own.
        key_variable: The environment variable that holds the key.
        url_variable: The environment variable that overrides `url`.
        format: Its wire format: `"chat"`, `"responses"` or `"messages"`.
        path: Is appended to a URL from the environment, where people usually leave it off.
        needs_key: A call without a key is refused before it is sent.
        catalogue: Its id in genai-prices, which gives its prices and context windows.
        max_tokens_field: Its name for `max_tokens` in Chat Completions.
        has_json_schema: It enforces an output schema, and not merely valid JSON.
        schema_with_tools: Given an output schema, its models can still call a tool.
        shows_schema: The model reads the output schema, and is not merely held to it.
        asks_stream_usage: A request must ask for a stream's token counts, in `stream_options`.
        call_id: A regular expression for the ids of tool calls that it accepts. None for any.
        has_logprobs: It gives the probabilities of a reply's tokens.
        has_web_search: It has a search of its own, on one of OpenAI's formats.
    """

    prefix: str
    url: str | None
    key_variable: str
    url_variable: str
    format: str = "chat"
    path: str = ""
    needs_key: bool = True
    catalogue: str | None = None
    max_tokens_field: str = "max_tokens"
    has_json_schema: bool = True
    schema_with_tools: bool = False
    shows_schema: bool = True
    asks_stream_usage: bool = True
    call_id: str | None = None
    has_logprobs: bool = True
    has_web_search: bool = False

    def __reduce__(self) -> tuple[object, ...]:
        return provider_named, (self.prefix,)

    def base_url(self) -> str:
        """The environment's base URL, or else the usual one."""
        url = os.environ.get(self.url_variable, "").strip().rstrip("/")
        if not url:
            if self.url is None:
                raise ConfigError(f'"{self.prefix}:" needs a server. Set {self.url_variable}.')
            return self.url
        if self.prefix == "azure":
            url = url.removesuffix("/openai")
        return url if url.endswith("/v1") or "?" in url else url + self.path


def _row(prefix: str, url: str | None, **differences: object) -> Provider:
    """A provider whose variables and id in genai-prices follow from its prefix, unless given."""
    stem = prefix.upper().replace("-", "_")
    usual = {"key_variable": f"{stem}_API_KEY", "url_variable": f"{stem}_BASE_URL"}
    return Provider(prefix, url, **{**usual, "catalogue": prefix, **differences})  # type: ignore[arg-type]


_LIKE_OPENAI = {
    "max_tokens_field": "max_completion_tokens",
    "schema_with_tools": True,
    "call_id": ".{1,40}",
    "has_web_search": True,
}
_OWN_SERVER = {"needs_key": False, "catalogue": None, "shows_schema": False}
_ROWS = (
    _row("openai", "https://api.openai.com/v1", format="responses", **_LIKE_OPENAI),
    _row("anthropic", "https://api.anthropic.com/v1", format="messages", path="/v1"),
    _row(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        catalogue="google",
        has_logprobs=False,
    ),
    _row("ollama", "http://localhost:11434/v1", path="/v1", **_OWN_SERVER),
    _row(
        "groq",
        "https://api.groq.com/openai/v1",
        path="/openai/v1",
        asks_stream_usage=False,
        has_logprobs=False,
    ),
    _row(
        "mistral",
        "https://api.mistral.ai/v1",
        asks_stream_usage=False,
        call_id="[a-zA-Z0-9]{9}",
        has_logprobs=False,
    ),
    _row("deepseek", "https://api.deepseek.com", has_json_schema=False),
    _row("openrouter", "https://openrouter.ai/api/v1", has_web_search=True),
    _row("together", "https://api.together.xyz/v1", shows_schema=False),
    _row(
        "xai", "https://api.x.ai/v1", catalogue="x-ai", schema_with_tools=True, has_web_search=True
    ),
    _row(
        "azure",
        None,
        key_variable="AZURE_OPENAI_API_KEY",
        url_variable="AZURE_OPENAI_ENDPOINT",
        format="responses",
        path="/openai/v1",
        **_LIKE_OPENAI,
    ),
    _row("openai-compatible", None, has_web_search=True, **_OWN_SERVER),
)
PROVIDERS = {row.prefix: row for row in _ROWS}
COMPATIBLE = PROVIDERS["openai-compatible"]

_AZURE_HOSTS = (".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com")


def split_name(spec: str) -> tuple[Provider, str]:
    """The provider and its own name for the model, from `"PROVIDER:NAME"`."""
    prefix, colon, name = (part.strip() for part in spec.partition(":"))
    if prefix in PROVIDERS:
        if not name:
            raise ConfigError(f'{spec!r} names no model. Write "{prefix}:NAME".')
        return PROVIDERS[prefix], name
    prefixes = ["local", *PROVIDERS]
    close = difflib.get_close_matches(prefix.lower().partition("/")[0], prefixes, n=1)
    problem = f"Unknown provider {prefix!r}" if colon else f"The model {spec!r} has no provider"
    raise ConfigError(
        f'{problem}. Write PROVIDER:NAME, such as "{close[0] if close else "openai"}:NAME". '
        f"The providers are {', '.join(prefixes)}."
    )


def provider_named(prefix: str) -> Provider:
    if prefix not in PROVIDERS:
        raise ConfigError(f"Unknown provider {prefix!r}. The providers are {', '.join(PROVIDERS)}.")
    return PROVIDERS[prefix]


def is_ollama(vendor: str) -> bool:
    """`vendor` is a prefix, or the host of a server that has none."""
    return vendor in ("ollama", "ollama.com") or vendor.endswith(":11434")


def provider_at(url: str, likely: Provider) -> Provider:
    """The provider whose server is at this URL, or else the generic compatible one.

    This decides which key from the environment is sent, so a provider's key never goes to a
    server that is not its own.
    """
    origin = urlsplit(url)[:2]
    for row in likely, *_ROWS:
        if row.url and urlsplit(row.url)[:2] == origin:
            return row
    if origin[0] == "https" and origin[1].endswith(_AZURE_HOSTS):
        return PROVIDERS["azure"]
    configured = os.environ.get(likely.url_variable, "").strip()
    return likely if urlsplit(configured)[:2] == origin else COMPATIBLE


# Noticing that Ollama has cut a prompt.
#
# Ollama drops what does not fit its context and answers as if nothing had happened. It first drops
# the oldest messages, and then cuts what is left to the context's size, or to half of it. Only its
# count of the prompt's tokens shows that. We lack its tokenizer, so the count is compared with the
# fewest tokens that a tokenizer would need, and with its count of the conversation's last prompt.


_SMALLEST_CONTEXT = 2048  # the default of old versions
_MARKS = r"!-/:-@\[-`{-~"  # ASCII's punctuation
_CJK = "\u3000-\u9fff\uac00-\ud7af\uff00-\uffef"
# The most that tokenizers put in one token: a word with a mark before it, three digits, a few
# Chinese, Japanese or Korean characters, or a run of marks.
_TOKEN = re.compile(
    rf"[{_MARKS}]?[^\s\d{_MARKS}{_CJK}]{{1,16}}|\d{{1,3}}|[{_CJK}]{{1,3}}|[{_MARKS}]+"
)


@attrs.define
class PromptCounts:
    """Checks the counts of one model on one server.

    A few versions of Ollama leave out of the count what their prompt cache had. That shows as a low
    count for a prompt that surely fits. From then on, only a count at a context's limit is a cut.
    """

    _omits_cached: bool = False
    _last: tuple[int, int, int] = (0, 0, 0)  # a whole prompt: its messages, their hash, its count

    def check(self, request: Request, usage: Usage) -> None:
        """Raise `ContextOverflowError` if the count shows that part of the prompt was not read."""
        counted = usage.input_tokens
        if usage.cached_tokens > counted:
            counted += usage.cached_tokens
        if not counted:
            return
        likely, least = _likely_tokens(request.messages), _least_tokens(request.messages)
        fits = likely <= _SMALLEST_CONTEXT
        length, hashed, before = self._last
        if hashed == _hash(request, length):  # it goes on from a prompt whose count is known
            known, added = request.messages[:length], request.messages[length:]
            fits |= 2 * _likely_tokens(added) <= -before % 1024  # a context is a multiple of that
            # Templates leave out the reasoning that came before a user's message.
            if not (any(m.echo for m in known) and any(m.role == "user" for m in added)):
                least = max(least, before + _least_tokens(added))
        self._omits_cached |= fits and counted < least / 2
        is_short = counted < least and not self._omits_cached
        if not fits and (is_short or (_is_at_a_limit(counted) and likely > 1.1 * counted)):
            error = ContextOverflowError(
                f"Ollama read only {counted:,} tokens of about {max(likely, least):,}, so it has "
                "cut the prompt. Start its server with a larger OLLAMA_CONTEXT_LENGTH."
            )
            error.usage = usage
            raise error
        self._last = len(request.messages), _hash(request, len(request.messages)), counted


def _hash(request: Request, length: int) -> int:
    """A hash of all that is in the prompt up to the end of its first `length` messages."""
    messages = ((m.text, len(m.attachments), bool(m.echo)) for m in request.messages[:length])
    return hash((repr(request.tools), repr(request.output), request.must_answer, *messages))


def _likely_tokens(messages: Sequence[Message]) -> int:
    return sum(attrs.evolve(each, attachments=()).estimated_tokens() for each in messages)


def _least_tokens(messages: Sequence[Message]) -> int:
    texts = (f"{m.text} {[call.arguments for call in m.tool_calls] or ''}" for m in messages)
    pieces = sum(len(_TOKEN.findall(text)) for text in texts)
    return int(0.9 * min(pieces, _likely_tokens(messages)))


def _is_at_a_limit(counted: int) -> bool:
    """Whether it is within a few tokens of a power of two, as the sizes of contexts are."""
    limit = 1 << (counted - 5).bit_length()
    return limit >= _SMALLEST_CONTEXT and limit - counted <= 8


# What is known about each hosted model: its price, its limits and the settings that it refuses.
#
# Prices and context windows come from the data inside the genai-prices package, with no network
# call. The rest comes from `_TABLE`. A row there only saves a refused request: a model that has
# none is asked plainly, and `HostedModel` learns from what it refuses.


# What OpenAI and Anthropic both charge. They are the defaults where a price does not say.
_WRITE_TIMES_INPUT, _HOUR_TIMES_WRITE, _SEARCH_USD = 1.25, 1.6, 0.01


@attrs.frozen
class Price:
    """Dollars for a million tokens. Input that is read from a cache costs `cached`, if given.

    Input that is written to a cache costs `cache_write`, by default 1.25 times `input`, or 1.6
    times that if it is kept for an hour. `web_search` is the dollars for one search.

    >>> Price(input=2, output=10).usd(Usage(input_tokens=500_000, output_tokens=100_000))
    2.0
    """

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = attrs.field(default=None, kw_only=True, repr=False)
    web_search: float = attrs.field(default=_SEARCH_USD, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        for name, rate in attrs.asdict(self).items():
            if rate is not None or name not in ("cached", "cache_write"):
                checks.amount(name, rate)

    def usd(self, usage: Usage, *, hour_writes: int = 0) -> float:
        """The cost of this usage. `hour_writes` of its cache writes are kept for an hour."""
        read = self.input if self.cached is None else self.cached
        write = self.input * _WRITE_TIMES_INPUT if self.cache_write is None else self.cache_write
        rates = self.input, read, write, write * _HOUR_TIMES_WRITE, self.output
        tokens: float = sum(map(operator.mul, _token_counts(usage, hour_writes), rates))
        return tokens / 1e6 + usage.web_searches * self.web_search


def _token_counts(usage: Usage, hour_writes: int) -> tuple[int, ...]:
    """The tokens at each rate: uncached, cache read, cache write, hour's cache write, output."""
    cached = min(usage.cached_tokens, usage.input_tokens)
    written = min(usage.cache_write_tokens, usage.input_tokens - cached)
    hour = min(hour_writes, written)
    return usage.input_tokens - cached - written, cached, written - hour, hour, usage.output_tokens


FREE = Price(0, 0)

# Some prices rise for long prompts. Up to this size they are normally the same for each token.
_FLAT_TOKENS = 30_000
_NO_TOKENS = (0, 0, 0, 0, 0)


@functools.lru_cache(maxsize=256)
def listed_model(catalogue: str, name: str) -> Any:
    """genai-prices' entry for a model, which has its `context_window`, or None."""
    found = _look_up(catalogue, name, _NO_TOKENS)
    return found and found.model


def list_price(catalogue: str, name: str, usage: Usage, hour_writes: int) -> float | None:
    """The dollars for this usage at the provider's list price, or None if that is unknown."""
    usd: float | None
    counts = _token_counts(usage, hour_writes)
    if usage.tokens <= _FLAT_TOKENS and (rates := _flat_rates(catalogue, name, time.time() // 60)):
        usd = sum(map(operator.mul, counts, rates))
    else:
        usd = _list_usd(catalogue, name, counts)
    if usd is not None and usage.web_searches:
        usd += usage.web_searches * (_list_usd(catalogue, name, _NO_TOKENS, 1) or _SEARCH_USD)
    return usd


@functools.lru_cache(maxsize=256)
def _flat_rates(catalogue: str, name: str, _minute: float) -> list[float] | None:
    """Dollars for one token of each kind, or None if the price is not flat up to `_FLAT_TOKENS`.

    Looking up each call would take a fifth of its CPU time. `_minute` expires the cached rates,
    since some prices depend on the time of day.
    """
    ones = [[int(kind == place) for place in range(5)] for kind in range(5)]
    rates = [_list_usd(catalogue, name, one) or 0.0 for one in ones]
    most = _list_usd(catalogue, name, [_FLAT_TOKENS // 5] * 5)
    return rates if most and math.isclose(most, sum(rates) * _FLAT_TOKENS / 5) else None


def _list_usd(catalogue: str, name: str, counts: Sequence[int], searches: int = 0) -> float | None:
    found = _look_up(catalogue, name, counts, searches)
    return None if found is None else float(found.total_price)


def _look_up(catalogue: str, name: str, counts: Sequence[int], searches: int = 0) -> Any:
    """genai-prices' calculation for these `_token_counts`, or None if it lacks the model."""
    import genai_prices

    fresh, cached, written, hour, output = counts
    try:
        tokens = genai_prices.Usage(
            input_tokens=fresh + cached + written + hour,
            output_tokens=output,
            cache_read_tokens=cached,
            cache_write_tokens=written + hour,
            cache_write_1h_tokens=hour,
            web_searches=searches,
        )
        return genai_prices.calc_price(tokens, name, provider_id=catalogue)
    except (LookupError, ValueError):
        return None


@attrs.frozen
class Facts:
    """One row of the table.

    Attributes:
        max_output: The most tokens that one reply may have.
        refuses: Settings that get a 400, under the names that `HostedModel` and its
            subclasses give them.
        max_input: The most tokens that a prompt may have, where that is less than the window.
    """

    max_output: int | None = None
    refuses: Sequence[str] = ()
    max_input: int | None = None


_BUDGET_ONLY = ["adaptive thinking"]  # it thinks only when given a budget of tokens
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
    r"gpt-6(-astra|-1-sol|-[23])": Facts(refuses=_ALWAYS_THINKS, max_input=922_000),
    r"gpt-5-([1-3]\b|4-mini|4-nano|6-cyber)": Facts(refuses=["effort minimal"], max_input=272_000),
    r"gpt-(5-\d\b|6)": Facts(refuses=["effort minimal"], max_input=922_000),
    r"gpt-5": Facts(max_input=272_000),
}


@functools.lru_cache(maxsize=256)
def facts_of(name: str) -> Facts:
    """A model's row. It also matches a gateway's spelling, such as `anthropic/claude-haiku-4.5`."""
    plain = re.sub(r".*(/|anthropic\.|openai\.)", "", name.lower()).replace(".", "-")
    return next((row for start, row in _TABLE.items() if re.match(start, plain)), Facts())
