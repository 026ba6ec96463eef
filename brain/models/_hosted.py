"""What the models behind an HTTP API share: their arguments, and pricing a reply."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import urlsplit

import attrs

from brain._values import checks
from brain._values.messages import Reply, Request
from brain._values.recipe import Remembered
from brain._values.usage import Usage
from brain.errors import ConfigError, ModelError, WrongTypeError
from brain.models._attachments import attachments_of, check_limits, explain_refusal
from brain.models._endpoint import MAX_REPLY_BYTES, TIMEOUT, UNEXPECTED_SHAPE, Endpoint, joined_url
from brain.models._prices import FREE, Price, is_listed, list_price
from brain.models._providers import COMPATIBLE, provider_at, provider_named
from brain.models._schemas import without_forced_nulls
from brain.models._wire import Json, OnToken, ReplyReader, decode, encode


class HostedModel(Remembered):
    """A wire format. A subclass writes the request's body, and has a reader for the reply."""

    _home: ClassVar[str] = "openai"
    _path: ClassVar[str]
    _key_header: ClassVar[str] = "authorization"
    _headers: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = TIMEOUT,
        max_retries: int | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        extra: Mapping[str, Any] | None = None,
        price: Price | None = None,
        requests_per_minute: float | None = None,
        provider: str | None = None,
        headers: Mapping[str, str] | None = None,
        max_reply_bytes: int = MAX_REPLY_BYTES,
    ) -> None:
        """Set up a model. Nothing is sent, and no key is needed, until it is called.

        Args:
            name: The provider's name for the model.
            base_url: Usually ends in `/v1`. By default the provider's.
            api_key: By default the provider's variable. A server that is not the provider's is
                never sent that one.
            timeout: Seconds to wait for a whole reply, or for the next event of a stream.
            max_retries: By default 10. It is 2 after a timeout, for a server that has never been
                reached, and where a list has another model to turn to.
            temperature: Sent only if given.
            max_tokens: The longest reply.
            extra: More fields for each request. None as a value takes a field out.
            price: By default the list price, where that is known.
            requests_per_minute: Spaces out the requests of all threads that share this object.
            provider: A prefix such as `"groq"`, for its address, key, prices and quirks. By
                default it is told from `base_url`.
            headers: More HTTP headers. They are pickled with the model, so keep secrets out.
            max_reply_bytes: A larger reply is an error.
        """
        if not checks.text("name", name).strip():
            raise ConfigError(f"{type(self).__name__} needs the name of a model.")
        if price is not None and not isinstance(price, Price):
            raise WrongTypeError(
                f"price must be a Price(input, output), got {checks.describe(price)}."
            )
        if headers is not None and not isinstance(headers, Mapping):
            raise WrongTypeError(f"headers must be a dict, got a {type(headers).__name__}.")
        row = provider_named(provider or self._home)
        if base_url is not None:
            base_url = joined_url(checks.text("base_url", base_url), "")
            row = row if provider else provider_at(base_url, row)
        self.name = name
        # An unknown server is most often a gateway to the format's own vendor.
        self.provider = self._home if row is COMPATIBLE and not provider else row.prefix
        self.temperature = temperature and checks.amount("temperature", temperature)
        self.max_tokens = (
            None if max_tokens is None else checks.whole_number("max_tokens", max_tokens)
        )
        self.extra = _as_json({} if extra is None else extra)
        self.price = price
        self._row = row
        self._endpoint = Endpoint(
            row,
            base_url=base_url,
            api_key=api_key,
            key_header=self._key_header,
            headers={**self._headers, **(headers or {})},
            timeout=timeout,
            max_retries=max_retries,
            requests_per_minute=requests_per_minute,
            max_reply_bytes=max_reply_bytes,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, provider={self.provider!r})"

    @property
    def priced(self) -> bool:
        """Whether the cost of a call is known, as a budget in dollars needs."""
        return self._fixed_price() is not None or self._catalogue() is not None

    def usd_for(self, usage: Usage) -> float | None:
        """What these tokens cost, if that is known."""
        return self._usd(attrs.evolve(usage, usd=None), 0)

    def complete(self, request: Request) -> Reply:
        """Answer one request, or raise a `ModelError`. Many threads may call this at once."""
        vendor = self._vendor()
        if files := attachments_of(request.messages):
            check_limits(files, vendor)
        body = {"model": self.name, **self._body(request, vendor)}
        if self.temperature is not None:
            body["temperature"] = self.temperature
        if request.on_token is not None:
            body["stream"] = True
        if self.extra:
            body = _merged(body, self.extra)
        readers = []

        def new_reader(on_token: OnToken) -> ReplyReader:
            readers.append(self._reader(request, vendor, on_token))
            return readers[-1]

        try:
            reply = self._endpoint.post(self._path, body, new_reader, request.on_token)
        except ModelError as error:  # a refusal is billed too
            with contextlib.suppress(*UNEXPECTED_SHAPE):
                if readers and (usage := readers[-1].usage()).tokens:
                    error.usage = attrs.evolve(
                        usage, usd=self._usd(usage, readers[-1].cache_writes)
                    )
            if files:
                explain_refusal(error, files)
            raise
        if request.output is not None:
            reply = without_forced_nulls(reply, request.output)
        usd = self._usd(reply.usage, readers[-1].cache_writes)
        if usd == reply.usage.usd:
            return reply
        return attrs.evolve(reply, usage=attrs.evolve(reply.usage, usd=usd))

    def _body(self, request: Request, vendor: str) -> Json:
        raise NotImplementedError

    def _reader(self, request: Request, vendor: str, on_token: OnToken) -> ReplyReader:
        raise NotImplementedError

    def _vendor(self) -> str:
        """Whose signed reasoning this model can take back."""
        row = self._row
        return urlsplit(self._endpoint.url()).netloc if row is COMPATIBLE else row.prefix

    def _fixed_price(self) -> Price | None:
        if self.price is None and self._row.prefix == "ollama":
            host = urlsplit(self._endpoint.url()).hostname or ""
            return None if self.name.endswith("cloud") or host.endswith("ollama.com") else FREE
        return self.price

    def _catalogue(self) -> str | None:
        catalogue = provider_named(self.provider).catalogue
        return catalogue if catalogue and is_listed(catalogue, self.name) else None

    def _usd(self, usage: Usage, cache_writes: int) -> float | None:
        price = self._fixed_price()
        if not usage.tokens:  # the server did not count, which does not make the call free
            return 0.0 if price == FREE else usage.usd
        if price is not None:
            return price.usd(usage)
        if usage.usd is None and (catalogue := self._catalogue()):
            return list_price(catalogue, self.name, usage, cache_writes)
        return usage.usd


def _as_json(extra: Mapping[str, Any]) -> Json:
    if not isinstance(extra, Mapping):
        raise WrongTypeError(f"extra must be a dict, got {checks.describe(extra)}.")
    try:
        return dict(decode(encode(dict(extra))))
    except (TypeError, ValueError) as error:
        raise WrongTypeError(f"extra must hold only JSON data: {error}") from None


def _merged(body: Json, extra: Json) -> Json:
    """Objects and lists are joined, so that `extra` can add to `text` or to `tools`."""
    merged = dict(body)
    for key, value in extra.items():
        ours = merged.get(key)
        if value is None:
            merged.pop(key, None)
        elif isinstance(ours, dict) and isinstance(value, dict):
            merged[key] = {**ours, **value}
        elif isinstance(ours, list) and isinstance(value, list):
            merged[key] = [*ours, *(item for item in value if item not in ours)]
        else:
            merged[key] = value
    return merged
