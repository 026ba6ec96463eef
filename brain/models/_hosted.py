"""The base class of models behind an HTTP API: their settings, their prices, and adapting to a 400.

Models differ in the settings that they take, and no table of that stays up to date. So when a 400
names a setting that the request can do without, the call is made again without it. The model
object keeps the setting's name, such as `"temperature"` or `"effort none"`, in `_refused`, and
leaves it out of later requests.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

import attrs

from brain._runtime.budget import Amount, Halt
from brain._runtime.events import warn
from brain._runtime.frame import Frame, model_frame
from brain._runtime.spending import charge
from brain._values import checks
from brain._values.messages import Reply, Request, prompt_tokens
from brain._values.plain import digest
from brain._values.recipe import Remembered
from brain._values.usage import Usage, summed
from brain.errors import ConfigError, ModelError, WrongTypeError
from brain.models._endpoint import (
    MAX_REPLY_BYTES,
    TIMEOUT,
    UNEXPECTED_SHAPE,
    ApiKey,
    Callback,
    Endpoint,
    joined_url,
)
from brain.models._providers import (
    COMPATIBLE,
    FREE,
    Price,
    facts_of,
    is_ollama,
    list_price,
    listed_model,
    provider_at,
    provider_named,
)
from brain.models._schemas import in_words, without_forced_nulls
from brain.models._wire import (
    Json,
    OnToken,
    ReplyReader,
    attachments_of,
    check_limits,
    decode,
    encode,
    explain_refusal,
    may_call,
    with_instruction,
)

_MOST_TRIES = 8  # of one call, each leaving out one more refused setting
# A longer reply may take over ten minutes, and Anthropic's own client will not wait for it whole.
_MOST_UNSTREAMED = 21_333
_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
STREAM_FIELDS = ("stream", "stream_options")

# For each value of `reasoning=`, the efforts to ask for, nearest first.
_EFFORTS = {
    "none": ("none", "minimal", "low"),
    "low": ("low", "medium", "high"),
    "medium": ("medium", "high"),
    "high": ("high", "medium"),
}

# What the message of a 400 says, in lower case.
_BAD_VALUE = re.compile(r"unsupported value|invalid schema|thinking.level \w+ is not")
_OUT_OF_RANGE = re.compile(r"range|maximum|minimum|between|(less|gr\w+) than")
_EFFORT = re.compile(
    r"effort|thinking.(level|budget)|support (thinking|reasoning)|['\"`]reasoning['\"`]"
    r"|(thinking|reasoning) (is mandatory|is required|cannot be)|budget \d+ is invalid"
)
_SCHEMA = re.compile(
    r"response.?(format|schema)|json.schema|(output_config|text)\.format|output.format"
    r"|structured.output|grammar|schemas? (is too|contains?)|output_config: extra"
)
_NO_SUCH_FIELD = re.compile(
    r"(unsupported|unknown|unrecognized) (parameter|field|request|name)|extra inputs|unavailable"
    r"|not support(ed (with|by|for|on) this model| (the )?\W?(effort|thinking|reasoning|parameter"
    r"|response.format|structured|output.format|json.schema))"
)


class HostedModel(Remembered):
    """A model on one wire format.

    A subclass sets `_path`, writes the request in `_body`, and returns a reader of the reply from
    `_reader`. It may also override `_unsupported`, `_settings_named` and `_effort`.
    """

    _default_provider: ClassVar[str] = "openai"
    _path: ClassVar[str]
    _key_header: ClassVar[str] = "authorization"
    _headers: ClassVar[Mapping[str, str]] = {}
    _idempotency_keys: ClassVar[bool] = False
    _always_refused: ClassVar[Collection[str]] = ()  # by every model on this format

    _window: int | None = None  # a `context_window` that the user has set

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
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
        reasoning: Literal["none", "low", "medium", "high"] | None = None,
        prompt_cache: bool = True,
        logprobs: bool = False,
        web_search: bool = False,
    ) -> None:
        """Set up a model. Nothing is sent, and no key is needed, until it is called.

        **Long replies.** One that may exceed 21,333 tokens, as Claude's may by default, is fetched
        as a stream, so that `timeout` does not end it while it is being written.
        `extra={"stream": False}` turns that off, and so does a 400 that refuses the stream.

        **Retries.** On OpenAI's formats, a call and its retries share a random `Idempotency-Key`,
        unless `headers` has one. An error is not retried if it has the header
        `x-should-retry: false`, or `"should_retry": false` in its body.

        **Reasoning** in `<think>` or `<thought>` tags is taken out of the answer, as is what
        precedes a lone `</think>`. A stream cannot foresee a lone tag, so a model's first stream
        shows that reasoning as tokens, and later ones wait for the tag. DeepSeek-R1, QwQ and Qwen3
        Thinking wait from the first. Mistral, and Qwen before 3.8 at Groq, have no levels of
        effort, only on and off.

        Args:
            name: The provider's name for the model.
            base_url: Usually ends in `/v1`. By default the provider's.
            api_key: By default the provider's variable. A server that is not the provider's is
                never sent that one. A function is asked for a Bearer token before each attempt.
                Another process gets it only if it can import it: a lambda, a method or a closure is
                never pickled, since it may hold a password.
            timeout: Seconds to wait for a whole reply, or for the next event of a stream.
            max_retries: By default 10. It is 2 after a timeout, for a server that has never been
                reached, and where a list has another model to turn to.
            temperature: Sent only if given, and if the model takes one.
            max_tokens: The longest reply.
            extra: More fields for each request. None as a value takes a field out.
            price: By default the list price, where that is known.
            requests_per_minute: Spaces out the requests of all threads that share this object.
            provider: A prefix such as `"groq"`, for its address, key, prices and quirks. By
                default it is told from `base_url`.
            headers: More HTTP headers. They are pickled with the model, so keep secrets out.
            max_reply_bytes: A larger reply is an error.
            reasoning: How hard it thinks. By default the provider decides. A model that lacks
                this effort is asked for the nearest one.
            prompt_cache: Ask the provider to cache the start of a prompt that will be sent again.
            logprobs: Fill in each reply's `logprobs` and `confidence`.
            web_search: Let the model use the provider's own search, and cite `sources`.
        """
        if not checks.text("name", name).strip():
            raise ConfigError(f"{type(self).__name__} needs the name of a model.")
        checks.instance("price must be a Price(input, output)", price, Price | None)
        if headers is not None and not isinstance(headers, Mapping):
            raise WrongTypeError(f"headers must be a dict, got a {type(headers).__name__}.")
        check_reasoning(reasoning)
        switches = {"prompt_cache": prompt_cache, "logprobs": logprobs, "web_search": web_search}
        for setting, value in switches.items():
            checks.instance(f"{setting} must be True or False", value, bool)
        row = provider_named(provider or self._default_provider)
        if base_url is not None:
            base_url = joined_url(checks.text("base_url", base_url), "")
            row = row if provider else provider_at(base_url, row)
        self.name = name
        # An unknown server is most often a gateway to the format's own vendor.
        self.provider = self._default_provider if row is COMPATIBLE and not provider else row.prefix
        self.temperature = temperature and checks.amount("temperature", temperature)
        self.max_tokens = checks.optional_cap("max_tokens", max_tokens)
        self.extra = _as_json({} if extra is None else extra)
        self.price = price
        self.reasoning, self.prompt_cache = reasoning, prompt_cache
        self.logprobs, self.web_search = logprobs, web_search
        self._refused = frozenset([*facts_of(name).refuses, *self._always_refused])
        self._row = row
        self._endpoint = Endpoint(
            row,
            base_url=base_url,
            api_key=api_key,
            key_header=self._key_header,
            headers={**self._headers, **(headers or {})},
            idempotency_keys=self._idempotency_keys,
            timeout=timeout,
            max_retries=max_retries,
            requests_per_minute=requests_per_minute,
            max_reply_bytes=max_reply_bytes,
        )
        for setting, why in self._unsupported().items():
            if value := getattr(self, setting):
                raise ConfigError(f"{self!r} cannot have {setting}={value!r}. {why}")
        if temperature is not None and "temperature" in self._refused:
            warn("the model takes no temperature, so none is sent", model=name)
        if reasoning and (effort := self._effort()) != reasoning:
            warn("the model lacks this effort", model=name, reasoning=reasoning, nearest=effort)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, provider={self.provider!r})"

    @property
    def priced(self) -> bool:
        """Whether the cost of a call is known, as a budget in dollars needs."""
        return self._fixed_price() is not None or self._catalogue() is not None

    @property
    def context_window(self) -> int | None:
        """The most tokens that a prompt and its reply may have, if that is known or was set.

        Some models cap the prompt below their window. Then it is that cap, plus `max_tokens`.
        """
        if self._window:
            return self._window
        catalogue, cap = self._catalogue(), facts_of(self.name).max_input
        listed = listed_model(catalogue, self.name).context_window if catalogue else None
        return min(filter(None, [listed, cap and cap + (self.max_tokens or 0)]), default=None)

    @context_window.setter
    def context_window(self, tokens: int | None) -> None:
        self._window = tokens

    def usd_for(self, usage: Usage) -> float | None:
        """What these tokens cost, if that is known."""
        return self._usd(attrs.evolve(usage, usd=None), 0)

    def complete(self, request: Request) -> Reply:
        """Answer one request, or raise a `ModelError`. Many threads may call this at once."""
        vendor = self._vendor()
        if files := attachments_of(request.messages):
            check_limits(files, vendor)
        body, learned = self._whole_body(request, vendor), set[str]()
        for tries_left in reversed(range(_MOST_TRIES)):
            try:
                reply = self._send(request, body, vendor)
                break
            except ModelError as error:
                if type(error) is ModelError and error.status in (400, 422):
                    if tries_left and (adapted := self._adapted(request, body, error, learned)):
                        body = adapted
                        continue
                    self._refused -= learned  # leaving them out did not help
                if files:
                    explain_refusal(error, files)
                raise
        return reply if request.output is None else without_forced_nulls(reply, request.output)

    def _whole_body(self, request: Request, vendor: str) -> Json:
        """The format's `_body`, with the fields that all formats share and the user's `extra`.

        It never asks for a stream: `_send` adds that.
        """
        request = without_refused_schema(request, self._refused)
        body = {"model": self.name, **self._body(request, vendor)}
        if self.temperature is not None and "temperature" not in self._refused:
            body["temperature"] = self.temperature
        return _merged(body, self.extra | dict.fromkeys(STREAM_FIELDS)) if self.extra else body

    def _streams(self, request: Request, body: Json) -> bool:
        """Whether to ask for a stream: someone is watching, or the reply may take too long."""
        is_wanted = request.on_token or (_is_long(body) and "stream" not in self._refused)
        return bool(self.extra.get("stream", is_wanted))

    def _stream_fields(self) -> Json:
        return {"stream": True}

    def _adapted(
        self, request: Request, body: Json, error: ModelError, learned: set[str]
    ) -> Json | None:
        """The body without a setting that the error names, or None if there is no such body."""
        vendor = self._vendor()
        if (adapted := self._whole_body(request, vendor)) != body:
            return adapted  # another thread has learned it meanwhile
        said = str(error).lower()
        can_do_without = _is_long(body) and not (request.on_token or "stream" in self.extra)
        if can_do_without and "stream" not in learned and re.search(r"\bstream", said):
            self._refused |= {"stream"}
            learned.add("stream")
            warn("a setting was refused: trying without", model=self.name, setting="stream")
            return body
        for setting in self._settings_named(said, request):
            if setting not in self._refused:
                self._refused |= {setting}
                if (adapted := self._whole_body(request, vendor)) != body:
                    learned.add(setting)
                    warn("a setting was refused: trying without", model=self.name, setting=setting)
                    return adapted
                self._refused -= {setting}  # it was not sent, or the user's `extra` sends it
        return None

    def _send(self, request: Request, body: Json, vendor: str) -> Reply:
        """Post one body, and put the price on the reply, or on the error if that was billed."""
        readers: list[ReplyReader] = []
        lost: list[Usage] = []
        if self._streams(request, body):
            body = body | self._stream_fields()
        if self.extra:
            body = _merged(body, {k: v for k, v in self.extra.items() if k in STREAM_FIELDS})

        def new_reader(on_token: OnToken) -> ReplyReader:
            # A retry. The run pays for the lost attempt, and the reply keeps its own counts.
            if readers and readers[-1].was_cut_short() and (frame := model_frame()):
                lost.append(self._usage_of_failed(request, readers.pop()))
                charge(frame, lost[-1])
                _check_budgets(frame, summed(lost))
            readers.append(self._reader(request, vendor, on_token))
            if request.on_reasoning is not None:
                readers[-1].text.on_reasoning = Callback(request.on_reasoning)
            return readers[-1]

        try:
            reply = self._endpoint.post(self._path, body, new_reader, request.on_token)
        except ModelError as error:  # a refusal is billed too
            if readers and (usage := self._usage_of_failed(request, readers[-1])).tokens:
                error.usage = usage
            raise
        except Halt:  # `ask_model` counts a stopped call's prompt, but only the text that it saw
            unseen = readers[-1].characters() // 4 if readers and not request.on_token else 0
            if unseen and (frame := model_frame()):
                usage = Usage(output_tokens=unseen)
                charge(frame, attrs.evolve(usage, usd=self.usd_for(usage) or 0.0))
            raise
        # The reply is frozen, but nobody else has it yet, and copying it would slow every call.
        if (usd := self._usd(reply.usage, readers[-1].hour_writes)) != reply.usage.usd:
            object.__setattr__(reply, "usage", attrs.evolve(reply.usage, usd=usd))
        object.__setattr__(reply, "model", self.name)
        if is_ollama(vendor) and not self._in_ollamas_cloud():  # which refuses a long prompt itself
            self._endpoint.prompt_counts.check(request, reply.usage)
        return reply

    def _usage_of_failed(self, request: Request, reader: ReplyReader) -> Usage:
        """What an attempt cost that gave no reply.

        A provider bills a reply that was cut short, but gives its counts only at the end. So those
        are estimated, from the prompt and from what had arrived.
        """
        try:
            usage = reader.usage()
        except UNEXPECTED_SHAPE:
            usage = Usage(usd=None)
        if reader.was_cut_short():
            usage = attrs.evolve(
                usage,
                input_tokens=usage.input_tokens or prompt_tokens(request),
                output_tokens=max(usage.output_tokens, reader.characters() // 4),
            )
            if frame := model_frame():
                frame.span._note(estimated=True)
        return attrs.evolve(usage, usd=self._usd(usage, reader.hour_writes))

    def _unsupported(self) -> Mapping[str, str]:
        """The arguments that this format or provider cannot honour, each with why and the fix."""
        return {}

    def _effort(self) -> str | None:
        """The effort to ask for: `reasoning`, or the nearest that the model has not refused.

        None leaves it to the model.
        """
        if self.reasoning is None or "effort" in self._refused:
            return None
        efforts = _EFFORTS[self.reasoning]
        return next((each for each in efforts if f"effort {each}" not in self._refused), None)

    def _settings_named(self, said: str, request: Request) -> Iterator[str]:
        """The settings that a 400 may be about, the likeliest first. `said` is in lower case.

        A format may add names of its own. Its `_body` then looks for them in `self._refused`.
        """
        # The error may be about a field as such, or only about the value that it was given.
        lacks_field = _NO_SUCH_FIELD.search(said) and not _BAD_VALUE.search(said)
        if "temperature" in said and not _OUT_OF_RANGE.search(said):
            yield "temperature"
        if (effort := self._effort()) and _EFFORT.search(said):
            yield "effort" if lacks_field else f"effort {effort}"
        if request.output is not None and _SCHEMA.search(said):
            yield "schema" if lacks_field else f"schema {digest(request.output)}"

    def _body(self, request: Request, vendor: str) -> Json:
        """The request in this format, without the model's name, temperature and `stream`."""
        raise NotImplementedError

    def _reader(self, request: Request, vendor: str, on_token: OnToken) -> ReplyReader:
        """A new reader, for the reply to one attempt."""
        raise NotImplementedError

    def _vendor(self) -> str:
        """Who serves this model: the provider's prefix, or the host of an unknown server.

        Formats choose their quirks by it. It is also the key in a message's `echo`, so that signed
        reasoning goes back only to the vendor that signed it.
        """
        row = self._row
        return urlsplit(self._endpoint.url()).netloc if row is COMPATIBLE else row.prefix

    def _fixed_price(self) -> Price | None:
        """The user's price, or no charge for an Ollama that is not in its cloud."""
        if self.price is None and self._row.prefix == "ollama":
            return None if self._in_ollamas_cloud() else FREE
        return self.price

    def _in_ollamas_cloud(self) -> bool:
        host = f".{urlsplit(self._endpoint.url()).hostname}"
        return self.name.endswith("cloud") or host.endswith(".ollama.com")

    def _catalogue(self) -> str | None:
        """The provider's id in genai-prices, if that lists this model."""
        catalogue = provider_named(self.provider).catalogue
        return catalogue if catalogue and listed_model(catalogue, self.name) else None

    def _usd(self, usage: Usage, hour_writes: int) -> float | None:
        """The cost: at a fixed price, else as the provider reported it, else at the list price."""
        price = self._fixed_price()
        if not usage.tokens:  # the server did not count, which does not make the call free
            return 0.0 if price == FREE else usage.usd
        if price is not None:
            return price.usd(usage, hour_writes=hour_writes)
        if usage.usd is None and (catalogue := self._catalogue()):
            return list_price(catalogue, self.name, usage, hour_writes)
        return usage.usd


def _check_budgets(frame: Frame, lost: Usage) -> None:
    """Stop before another attempt if the lost ones, which are not booked yet, use up a budget."""
    for meter in frame.scope.meters:
        if name := meter.reached_with(Amount.of(lost)):
            raise meter.refuse(name)


def _is_long(body: Json) -> bool:
    """Whether the reply may take so long that only a stream is sure to bring it."""
    limits = map(body.get, _MAX_TOKENS_FIELDS)
    return any(type(limit) is int and limit > _MOST_UNSTREAMED for limit in limits)


def _as_json(extra: Mapping[str, Any]) -> Json:
    checks.instance("extra must be a dict", extra, Mapping)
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


def check_reasoning(reasoning: str | None) -> None:
    if reasoning not in (None, *_EFFORTS):
        raise ConfigError(f"reasoning must be one of {list(_EFFORTS)}, got {reasoning!r}.")


def without_refused_schema(request: Request, refused: Collection[str]) -> Request:
    """Move an output schema that the provider refused into the prompt.

    That is safe, since `ask_model` checks each reply against the type.
    """
    schema = request.output
    if schema is None or not refused or {"schema", f"schema {digest(schema)}"}.isdisjoint(refused):
        return request
    words = in_words(schema, beside_tools=may_call(request))
    return attrs.evolve(request, output=None, messages=with_instruction(request.messages, words))
