"""The table of providers: each one's prefix, address and key, and how it differs from the rest.

To add a provider, add a row to `_ROWS`. That is enough for one that keeps to its wire format. A
quirk that no column describes goes in that format's module, where `vendor` is the row's prefix.
"""

from __future__ import annotations

import difflib
import os
from urllib.parse import urlsplit

import attrs

from brain.errors import ConfigError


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
