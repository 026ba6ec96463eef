"""One POST over pooled connections.

It uses requests' adapter and not its Session, which would follow redirects with the key, let
`~/.netrc` replace the key, share cookies between accounts, and look up proxies on every call.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import ipaddress
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict

from brain.errors import ConfigError, ModelError, ServerError
from brain.models._failures import Failure
from brain.models._watchdog import Watch

_CONNECT_SECONDS = 10
_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError, http.client.HTTPException)
_PROXY_VARIABLES = ("https_proxy", "http_proxy", "all_proxy", "no_proxy")
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_VARIABLES = (*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES), *_CA_VARIABLES)

_sending = threading.local()


class _Watched:
    """Makes a connection known to the watch of the thread that uses it."""

    def connect(self) -> None:
        _sending.watch.hold(self)
        super().connect()  # type: ignore[misc]
        _sending.watch.hold(self)

    def request(self, *args: Any, **kwargs: Any) -> None:
        _sending.watch.hold(self)
        super().request(*args, **kwargs)  # type: ignore[misc]


@functools.cache
def _watched(plain: type) -> type:
    return plain if issubclass(plain, _Watched) else type(plain.__name__, (_Watched, plain), {})


class _Adapter(HTTPAdapter):
    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        pool.ConnectionCls = _watched(pool.ConnectionCls)
        return pool


@functools.cache
def _adapter(_process: int) -> HTTPAdapter:
    """A forked child must not talk through its parent's sockets."""
    return _Adapter(pool_connections=32, pool_maxsize=1024)


@functools.lru_cache(maxsize=256)
def _route(url: str, _environment: tuple[str | None, ...]) -> tuple[dict[str, str], str | bool]:
    """The proxies for a URL, and the certificates to trust."""
    proxies = {} if is_loopback(url) else requests.utils.get_environ_proxies(url)
    for variable in _CA_VARIABLES if url.lower().startswith("https") else ():
        if bundle := os.environ.get(variable):
            if not os.path.exists(bundle):
                raise ConfigError(f"{variable} names {bundle!r}, which does not exist.")
            return proxies, bundle
    return proxies, True


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Response:
    """A reply whose body is still to be read."""

    def __init__(self, response: requests.Response, url: str, watch: Watch, limit: int) -> None:
        self.status: int = response.status_code
        self.headers: Mapping[str, str] = response.headers
        self._raw, self._url, self._watch, self._limit = response.raw, url, watch, limit

    def chunks(self) -> Iterator[bytes]:
        """The body, as it arrives."""
        size = 0
        try:
            while chunk := self._raw.read1(65536, decode_content=True):
                size += len(chunk)
                if size > self._limit:
                    message = f"The reply is larger than max_reply_bytes={self._limit}."
                    raise Failure(ModelError(message, self.status))
                yield chunk
            if self._watch.fired:  # a socket that was shut reads like the end of a body
                raise TimeoutError
        except _NETWORK_ERRORS as error:
            raise _failure(error, self._url, self._watch) from None


@contextlib.contextmanager
def post(
    url: str, headers: Mapping[str, str], body: bytes, watch: Watch, seconds: float, limit: int
) -> Iterator[Response]:
    """Send a request. Its connection goes back to the pool only if the body is read to its end."""
    request = requests.PreparedRequest()
    request.method, request.url, request.body = "POST", url, body
    request.headers = CaseInsensitiveDict({**headers, "Content-Length": str(len(body))})
    proxies, verify = _route(url, tuple(map(os.environ.get, _VARIABLES)))
    _sending.watch = watch
    timeout = min(seconds, _CONNECT_SECONDS), None  # the watch minds the rest
    try:
        response = _adapter(os.getpid()).send(request, True, timeout, verify, None, proxies)
    except _NETWORK_ERRORS as error:
        raise _failure(error, url, watch) from None
    try:
        yield Response(response, url, watch, limit)
    finally:
        response.close()


def _failure(error: BaseException, url: str, watch: Watch) -> Failure:
    host = urlsplit(url).netloc
    if watch.fired:
        late = ServerError(f"{host} timed out. If it is just slow, raise timeout=.")
        return Failure(late, retry=True, timed_out=True)
    causes = [error]
    while len(causes) < 10 and (cause := causes[-1].__cause__ or causes[-1].__context__):
        causes.append(cause)
    told = next((c for c in reversed(causes) if isinstance(c, _NETWORK_ERRORS)), error)
    reason = str(told) or type(told).__name__
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        advice = "To trust your own authority, set REQUESTS_CA_BUNDLE."
        return Failure(ServerError(f"The certificate of {host} is not trusted: {reason}. {advice}"))
    if isinstance(error, ValueError):  # a proxy's URL is wrong, and may hold a password
        return Failure(ServerError(f"Cannot reach {host} ({type(error).__name__}): check proxies."))
    if any(isinstance(cause, urllib3.exceptions.ConnectTimeoutError) for cause in causes):
        advice = "Check the base URL, and that the server is running."
        unreached = ServerError(f"Could not connect to {host}: {reason}. {advice}")
        return Failure(unreached, retry=True, connected=False)
    return Failure(ServerError(f"The connection to {host} broke: {reason}"), retry=True)
