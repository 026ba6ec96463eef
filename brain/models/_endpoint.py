"""A provider's server: its address and key, and calls that end in a result or a typed error.

The key goes into the request's header and nowhere else: no error, repr or pickle holds it.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import math
import os
import pkgutil
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from brain import __version__
from brain._runtime.frame import current_frame, model_frame
from brain._values import checks
from brain._values.plain import clip
from brain._values.secrets import masked
from brain.errors import AuthError, ConfigError, ModelError, QuotaError, ServerError
from brain.models._failures import (
    FEW_RETRIES,
    LONGEST_WAIT,
    Failure,
    RetryPolicy,
    asked_wait,
    broken,
    failure_in,
)
from brain.models._providers import COMPATIBLE, PromptCounts, Provider
from brain.models._wire import Json, OnToken, Reader, decode, encode

if TYPE_CHECKING:
    from brain.models._http import Response, Watch

T = TypeVar("T")
ApiKey = str | Callable[[], str]

TIMEOUT, MAX_REPLY_BYTES = 600.0, 64 * 2**20
_TRANSFER_SECONDS = 1800.0

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_HEADER_TEXT = re.compile(r"[ -~]*")
# A server may echo an attachment in its error, whole or cut short, with JSON's escapes or without.
_BASE64 = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=\\.]+|[A-Za-z0-9+/\\]{80,}=*")
UNEXPECTED_SHAPE = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_USUAL_HEADERS = {"content-type": "application/json", "user-agent": f"brain-patterns/{__version__}"}
_PUBLIC_HEADERS = (*_USUAL_HEADERS, "anthropic-version", "anthropic-beta")  # not masked


_KEYS_BY_TICKET: weakref.WeakValueDictionary[bytes, Key] = weakref.WeakValueDictionary()


class Endpoint:
    """Sends requests to one server, with retries.

    An address or key that is not given is read from the environment at each call, so a pickled
    model uses those of the process that calls it.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        key_header: str = "authorization",
        headers: Mapping[str, str] | None = None,
        timeout: float = TIMEOUT,
        max_retries: int | None = None,
        requests_per_minute: float | None = None,
        max_reply_bytes: int = MAX_REPLY_BYTES,
        idempotency_keys: bool = False,
    ) -> None:
        if api_key is not None and not (isinstance(api_key, str) or callable(api_key)):
            raise ConfigError(
                f"api_key must be text or a function, got a {type(api_key).__name__}."
            )
        self.provider = provider
        self._base_url = base_url
        self._key = None if api_key is None else Key(api_key)
        self._key_header = key_header
        self._headers = {**_USUAL_HEADERS, **_checked_headers(headers or {})}
        self._idempotency_keys = idempotency_keys
        self._timeout = checks.above_zero("timeout", timeout)
        self._limit = checks.whole_number("max_reply_bytes", max_reply_bytes)
        if max_retries is not None:
            checks.whole_number("max_retries", max_retries, least=0)
        if requests_per_minute is not None:
            checks.above_zero("requests_per_minute", requests_per_minute)
        self._policy = RetryPolicy(max_retries, requests_per_minute)
        self.prompt_counts = PromptCounts()

    def url(self, path: str = "") -> str:
        return joined_url(self._base_url or self.provider.base_url(), path)

    def check(self) -> None:
        """Raise a `ConfigError` now if the address or the key is missing."""
        self.url()
        self._current_key()

    def _current_key(self) -> str:
        variable = self.provider.key_variable
        given = self._key.value() if self._key else None
        key = (os.environ.get(variable, "") if given is None else given).strip()
        if not key and given is None and self.provider.needs_key:
            raise ConfigError(f"There is no key for {self.provider.prefix}. {self._key_advice()}")
        if not _HEADER_TEXT.fullmatch(key):
            source = variable if given is None else "api_key"
            raise ConfigError(f"{source} has a line break or a stray character. Copy it again.")
        return key

    def _key_headers(self, key: str) -> dict[str, str]:
        """Every cloud takes a token that expires as a Bearer token, whatever the wire format."""
        if self._key and self._key.is_function:
            names = {"authorization"}
        elif self.provider.prefix == "azure":  # Claude there wants its own header as well
            names = {"api-key", self._key_header} - {"authorization"}
        else:
            names = {self._key_header}
        return {name: f"Bearer {key}" if name == "authorization" else key for name in names if key}

    def _key_advice(self) -> str:
        variable = self.provider.key_variable
        if self._key is None:
            return f"Set {variable}, or pass api_key=."
        if self._key.is_function:
            return "Check the sign-in that api_key= uses. It must renew a token before it expires."
        if self._key.value() is None:
            return f"An api_key= does not travel to other processes: set {variable} in this one."
        return "Check api_key=."

    def post(
        self,
        path: str,
        body: Json,
        new_reader: Callable[[OnToken], Reader[T]],
        on_token: OnToken = None,
    ) -> T:
        """Send `body`, with retries, and give what a reader makes of the reply."""
        frame, keys = model_frame(), list[str]()
        if frame and frame.answer_from_store:
            stored: Callable[..., T] = frame.answer_from_store
            return self._or_error(lambda: stored(self, path, body, new_reader), keys)
        url, payload, headers = self.url(path), encode(body), self._headers
        if self._idempotency_keys:  # so that the server can tell a retry from a new call
            headers = {"idempotency-key": f"brain-{os.urandom(16).hex()}", **headers}
        show = Callback(on_token) if on_token else None

        def attempt() -> T:
            reader = new_reader(show)
            try:
                read = functools.partial(self._read, reader)
                return self._exchange("POST", url, headers, payload, keys, read, self._limit)
            except Failure as failure:
                reader.timed_out = failure.timed_out
                failure.retry &= not (show and show.was_called)  # text must not be shown twice
                raise

        send = attempt
        if frame and (throttle := frame.scope.throttle):
            model = url, body.get("model")
            send = functools.partial(throttle.send, frame, model, self._timeout, attempt)
        return self._or_error(lambda: self._policy.run(send), keys)

    def request(
        self,
        method: str,
        path: str,
        read: Callable[[Iterator[bytes]], T],
        payload: bytes = b"",
        *,
        query: str = "",
        content_type: str = "application/json",
        is_repeatable: bool = True,
    ) -> T:
        """Any other request than a model call. `read` is given the reply's body, of any size.

        One that is not repeatable is tried again only if the server has surely not acted on it.
        """
        url, headers = self.url(path), self._headers | {"content-type": content_type}
        url += query and ("&" if "?" in url else "?") + query
        keys: list[str] = []

        def read_body(response: Response, watch: Watch) -> T:
            def chunks() -> Iterator[bytes]:
                for chunk in response.chunks():
                    watch.allow(TIMEOUT)
                    yield chunk

            try:
                return read(chunks())
            except UNEXPECTED_SHAPE as error:
                raise broken(f"The reply is not in the expected format ({error!r}).") from None

        def attempt() -> T:
            try:
                return self._exchange(method, url, headers, payload, keys, read_body, None)
            except Failure as failure:
                was_refused = failure.error.status == 429 or not failure.connected
                failure.retry &= is_repeatable or was_refused
                raise

        policy = RetryPolicy(None if is_repeatable else FEW_RETRIES, None)
        return self._or_error(lambda: policy.run(attempt), keys)

    def account(self) -> object:
        """Equal for two endpoints only if they send the same key and headers to the same server."""
        key = self._key._reveal() if self._key and self._key.is_function else self._current_key()
        return self.url(), key, *self._headers.items()

    def _or_error(self, work: Callable[[], T], keys: list[str]) -> T:
        try:
            return work()
        except _CallbackError as carrier:
            error: Exception = carrier.args[0]
        except Failure as failure:
            error = self._final_error(failure, keys)
        raise error  # outside `except`, since the original error's text may hold the key

    def _exchange(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        payload: bytes,
        keys: list[str],
        read: Callable[[Response, Watch], T],
        limit: int | None,
    ) -> T:
        """One attempt. It is ended from outside at the timeout, or when the run is stopped.

        It adds the key that it sends to `keys`. With no `limit` on its reply, it is a transfer of
        files, which the timeout of a model call does not suit.
        """
        from brain.models._http import Watch, send  # imports requests, which is slow

        keys.append(self._current_key())  # a token may have expired since the last attempt
        headers = headers | self._key_headers(keys[-1])
        frame, timeout = current_frame(), self._timeout if limit else _TRANSFER_SECONDS
        watch = Watch(timeout, frame.scope if frame else None)
        left = frame.scope.time_left() if frame else None
        seconds = timeout if left is None else min(timeout, left + 0.01)
        try:
            with watch, frame.scope.waking(watch.fire) if frame else contextlib.nullcontext():
                if frame:
                    frame.check(in_flight=True)
                with send(
                    method, url, headers, payload, watch, seconds, limit or math.inf
                ) as reply:
                    if not 200 <= reply.status < 300:
                        raise _failure_of_status(reply)
                    return read(reply, watch)
        except Failure:
            if frame:
                frame.check(in_flight=True)
            raise

    def _read(self, reader: Reader[T], response: Response, watch: Watch) -> T:
        """Feed the reply to the reader. Some servers send a stream under another content type."""
        kind, chunks = response.headers.get("content-type", "").lower(), response.chunks()
        start = b""
        try:
            if "event-stream" in kind:
                _with_stack_room(self._read_stream, chunks, reader, watch)
            elif (start := b"".join(chunks)).lstrip().startswith((b"data:", b"event:", b":")):
                self._read_stream(iter([start]), reader, watch)
            elif (body := _json_object(start)).get("error"):  # it may come with a 200
                raise failure_in(body)
            else:
                reader.read_body(body)
            return reader.result()
        except UNEXPECTED_SHAPE as error:
            message = f"The reply is not in the expected format ({error}). Check the base URL."
            if start:
                message += f" It is: {start.decode(errors='replace')}"
            raise Failure(ServerError(message, response.status), retry="html" not in kind) from None

    def _read_stream(self, chunks: Iterator[bytes], reader: Reader[T], watch: Watch) -> None:
        for name, data in _sse_events(_until_broken(chunks, reader)):
            watch.allow(self._timeout)
            if name == b"error":
                raise failure_in(_json_or_text(data))
            if data.strip() == b"[DONE]":
                reader.read_done()
            elif name in (b"", b"message") or data.lstrip().startswith((b"{", b"[")):
                reader.read_event(_json_object(data))
            if reader.finished:
                break
        if not reader.ended:
            raise broken("The stream broke off before the end of the reply.")
        # Read the body to its end so that the connection can be reused, but do not wait long.
        watch.allow(0.1)
        for _ in _until_broken(chunks, reader):
            pass

    def _final_error(self, failure: Failure, keys: list[str]) -> ModelError:
        """The error for the caller: it names the provider, and hides keys and attachments."""
        error, words = failure.error, str(failure.error)
        for key in filter(None, keys):  # a dummy key such as "x" is hidden only as a whole word
            hidden = re.escape(key) if len(key) >= 8 else rf"(?<![\w-]){re.escape(key)}(?![\w-])"
            words = re.sub(hidden, "[key]", words)
        given = [value for name, value in self._headers.items() if name not in _PUBLIC_HEADERS]
        given += [value for _, value in parse_qsl(urlsplit(self.url()).query)]
        words = masked(_BASE64.sub("[data]", words), given)
        status = f" (HTTP {error.status})" if error.status else ""
        who = urlsplit(self.url()).netloc if self.provider is COMPATIBLE else self.provider.prefix
        message = f"{who}{status}: {clip(words, 2000)}"
        if isinstance(error, AuthError):
            source = f"The key came from {self.provider.key_variable}."
            from_variable = any(keys) and not (self._key and self._key.is_at_hand())
            message += f" [{source if from_variable else self._key_advice()}]"
        if failure.wait is not None and failure.wait > LONGEST_WAIT:
            message += f" [It asks for a wait of {failure.wait:.0f} seconds.]"
        error.args = (message,)
        return error.with_traceback(None)


@functools.lru_cache(maxsize=256)
def joined_url(base: str, path: str) -> str:
    """Check a base URL, and put a path below it."""
    try:
        parts = urlsplit(base.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if "@" in base.partition("?")[0]:
        raise ConfigError("A base URL cannot hold a user name or a password. Use api_key=.")
    if not usable:
        raise ConfigError(
            f"A base URL looks like 'http://localhost:8000/v1', got {base.partition('?')[0]!r}."
        )
    return parts._replace(path=parts.path.rstrip("/") + path, fragment="").geturl()


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]+", name)):
            raise ConfigError(f"{checks.describe(name)} cannot be the name of a header.")
        if name.lower() in _KEY_HEADERS:
            raise ConfigError(f"Pass the key as api_key=, not in the header {name!r}.")
        if not (isinstance(value, str) and _HEADER_TEXT.fullmatch(value)):
            raise ConfigError(f"The header {name!r} must be one line of ASCII text.")
    return {name.lower(): value for name, value in headers.items()}


class Key:
    """An `api_key=` given in code, which stays out of pickles, reprs and messages.

    A pickle holds a random ticket, by which this process finds the key again. For other processes
    it holds the key's `source`, if it has one: the name of an environment variable that had the
    same text, or the name by which a function is imported. A function is never pickled whole,
    since it may hold a password or its last token.
    """

    def __init__(
        self, given: ApiKey | None, source: str | None = None, is_function: bool = False
    ) -> None:
        # A function, so that neither `vars` nor a debugger prints the value.
        self._reveal: Callable[[], ApiKey | None] = lambda: given
        self._source = source or (None if callable(given) else _variable_holding(given))
        self.is_function = is_function or callable(given)
        self._ticket = os.urandom(16)
        _KEYS_BY_TICKET[self._ticket] = self

    def value(self) -> str | None:
        """A function is called each time. Text is None in a process whose environment lacks it."""
        given = self._reveal()
        if callable(given):
            return _token_from(given)
        if self.is_function:
            return _token_from(_imported(self._source))
        return os.environ.get(self._source) if given is None and self._source else given

    def is_at_hand(self) -> bool:
        """Whether calls use this key, and not the provider's variable."""
        return self.is_function or bool(self.value())

    def __repr__(self) -> str:
        return "Key(...)"

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._source or _import_name(self._reveal())
        return _unpickled_key, (self._ticket, source, self.is_function)


def _unpickled_key(ticket: bytes, source: str | None, is_function: bool) -> Key:
    return _KEYS_BY_TICKET.get(ticket) or Key(None, source, is_function)


def _token_from(function: Callable[[], object]) -> str:
    try:
        token = function()
    except Exception as error:
        message = f"The function in api_key= raised {type(error).__name__}: {error}"
        raise Failure(AuthError(message)) from None
    if not (isinstance(token, str) and token.strip()):
        got = "an empty text" if isinstance(token, str) else f"a {type(token).__name__}"
        raise ConfigError(f"The function in api_key= must return the token as text, got {got}.")
    return token


def _import_name(function: object) -> str | None:
    """`"module:name"`, if this is a function at the top of a module."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    is_found = name and getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if is_found else None


def _imported(name: str | None) -> Any:
    try:
        return pkgutil.resolve_name(name or "")
    except (ImportError, AttributeError, ValueError):
        raise ConfigError(
            f"The function in api_key= did not reach this process, which cannot import "
            f"{name or 'it'}. Define it at the top of a module that the workers can import."
        ) from None


def _variable_holding(value: str | None) -> str | None:
    names = (name for name in os.environ if re.search("KEY|TOKEN|SECRET", name))
    return next((name for name in names if os.environ.get(name) == value), None) if value else None


class Callback:
    """Wraps a user's callback, so that what it raises comes out of `Endpoint.post` unchanged.

    Unwrapped, its `ValueError` would be taken for a malformed reply, and the call retried.
    """

    def __init__(self, function: Callable[[str], None]) -> None:
        self._function = function
        self.was_called = False

    def __call__(self, text: str) -> None:
        self.was_called = True
        try:
            self._function(text)
        except Exception as error:
            raise _CallbackError(error) from None


class _CallbackError(Exception):
    """Carries what a `Callback` raised past the handlers for a malformed reply."""


def _with_stack_room(work: Callable[..., None], *arguments: Any) -> None:
    """Call `work` with room on Python's stack for the calls that it makes.

    CPython keeps that stack in blocks of 16 kB, and maps and unmaps a block each time that calls
    cross from one to the next. At about one depth of nesting in twelve, each token's calls would
    cross, at three to five times the cost. A frame too large for a block gets a larger one.
    """
    work(*arguments)


_with_stack_room.__code__ = _with_stack_room.__code__.replace(co_stacksize=2100)  # of 8 bytes


def _sse_events(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """The name and the data of each server-sent event."""
    name, data = b"", list[bytes]()
    for line in lines_in(chunks):
        if not line:
            if any(data):
                yield name, b"\n".join(data)
            name, data = b"", []
            continue
        field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()


def lines_in(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The lines of a stream, split as bytes, since `str` has line breaks that SSE and JSON lack."""
    begun: list[bytes] = []  # the pieces of a line that has not ended yet
    last_byte = b""
    for chunk in chunks:
        lines = (chunk.removeprefix(b"\n") if last_byte == b"\r" else chunk).splitlines()
        last_byte = chunk[-1:]
        unended = b"" if last_byte in b"\r\n" else lines.pop()
        if begun and lines:
            lines[0] = b"".join([*begun, lines[0]])
            begun.clear()
        if unended:
            begun.append(unended)
        yield from lines
    # Some servers leave out the blank line after their last event.
    yield b"".join(begun)
    yield b""


def _until_broken(chunks: Iterator[bytes], reader: Reader[T]) -> Iterable[bytes]:
    """The chunks, ignoring a connection that breaks once the reply is complete."""
    try:
        for chunk in chunks:  # noqa: UP028 - `yield from` would close `chunks` along with this
            yield chunk
    except Failure:
        if not reader.ended:
            raise


def _failure_of_status(response: Response) -> Failure:
    """The failure for a reply whose status is not 2xx, with its headers' advice on retrying."""
    status, headers = response.status, response.headers
    if 300 <= status < 400:
        target = headers.get("location", "").partition("?")[0]
        message = f"A redirect to {target!r} was not followed. If you trust it, make it base_url."
        return Failure(ModelError(message, status))
    body = bytearray()
    with contextlib.suppress(Failure):  # the status still says most of it
        for chunk in response.chunks():
            body += chunk
            if len(body) > 2**20:
                break
    failure = failure_in(_json_or_text(bytes(body)), status)
    if (wait := asked_wait(headers)) is not None:
        failure.wait = wait
    advice = headers.get("x-should-retry")
    if advice in ("true", "false") and not isinstance(failure.error, AuthError | QuotaError):
        failure.retry = advice == "true"
    return failure


def _json_or_text(data: bytes) -> Any:
    try:
        return decode(data)
    except ValueError:
        return data.decode(errors="replace")


def _json_object(data: bytes) -> Json:
    value = decode(data)
    if isinstance(value, list) and value and "error" in value[0]:
        raise failure_in(value)
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value
