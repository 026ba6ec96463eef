"""One HTTP request over pooled connections, which a watchdog thread can end at any moment.

requests chooses the proxy, the certificates and the pool, once for each URL. Its Session is not
used: it would follow redirects with the key, let `~/.netrc` replace the key, share cookies between
accounts, and make that choice again on every call.

A socket's timeout cannot limit a call, since each byte that arrives starts it again. So a `Watch`
shuts the socket from outside.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from brain._runtime.frame import Scope
from brain._values.checks import is_loopback
from brain._values.plain import error_text
from brain.errors import ConfigError, ModelError, ServerError
from brain.models._failures import Failure

_CONNECT_SECONDS = 10  # the watchdog limits the rest of the call
_NO_RETRIES = urllib3.Retry(False, redirect=False, respect_retry_after_header=False)
_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError, http.client.HTTPException)
_PROXY_VARIABLES: tuple[str, ...] = ("https_proxy", "http_proxy", "all_proxy", "no_proxy")
_PROXY_VARIABLES += tuple(map(str.upper, _PROXY_VARIABLES))
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_READ_BYTES = 65536
_TICK = 0.05  # seconds between the watchdog's rounds
_IDLE_TICKS = 20  # rounds with nothing to watch, after which its thread ends

_sending = threading.local()


@contextlib.contextmanager
def send(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes,
    watch: Watch,
    seconds: float,
    limit: float,
) -> Iterator[Response]:
    """Send a request. Its connection goes back to the pool only if the body is read to its end."""
    _sending.watch = watch
    try:
        pool, target = _route(url, os.getpid(), tuple(map(os.environ.get, _route_variables(url))))
        response = pool.urlopen(
            method,
            target,
            body or None,
            headers,
            retries=_NO_RETRIES,
            redirect=False,
            assert_same_host=False,
            timeout=urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=None),
            preload_content=False,
            decode_content=False,
        )
    except _NETWORK_ERRORS as error:
        raise _failure(error, url, watch) from None
    try:
        yield Response(response, url, watch, limit)
    finally:
        response.close()
        response.release_conn()


class Response:
    """A reply whose body is still to be read."""

    def __init__(self, response: Any, url: str, watch: Watch, limit: float) -> None:
        self.status: int = response.status
        self.headers: Mapping[str, str] = response.headers
        self._raw, self._url, self._watch, self._limit = response, url, watch, limit

    def chunks(self) -> Iterator[bytes]:
        """The body, as it arrives."""
        size = 0
        try:
            for chunk in _decoded(self._raw):
                size += len(chunk)
                if size > self._limit:
                    message = f"The reply is larger than max_reply_bytes={self._limit}."
                    raise Failure(ModelError(message, self.status))
                yield chunk
            if self._watch.fired:  # a socket that was shut reads like the end of a body
                raise TimeoutError
        except _NETWORK_ERRORS as error:
            raise _failure(error, self._url, self._watch) from None


def _decoded(response: Any) -> Iterator[bytes]:
    """A body's pieces. urllib3 reads them only to decompress, as it would double a token's cost."""
    if "content-encoding" in response.headers:
        yield from iter(lambda: response.read1(_READ_BYTES, decode_content=True), b"")
        return
    plain, left = response._original_response, response.length_remaining
    while left != 0 and (chunk := plain.read1(_READ_BYTES)):
        left = None if left is None else left - len(chunk)
        yield chunk
    if left:
        raise urllib3.exceptions.IncompleteRead(response.length_remaining - left, left)
    plain.close()
    response.release_conn()


def _failure(error: BaseException, url: str, watch: Watch) -> Failure:
    """A network error as a `Failure`, with advice on the likely cause."""
    host = urlsplit(url).netloc
    if watch.fired:
        late = ServerError(f"{host} timed out. If it is just slow, raise timeout=.")
        return Failure(late, retry=True, timed_out=True)
    causes = [error]
    while len(causes) < 10 and (cause := causes[-1].__cause__ or causes[-1].__context__):
        causes.append(cause)
    told = next((c for c in reversed(causes) if isinstance(c, _NETWORK_ERRORS)), error)
    reason = error_text(told)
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


@functools.lru_cache(maxsize=32)
def _route(url: str, process: int, _environment: tuple[str | None, ...]) -> tuple[Any, str]:
    """The pool that reaches a URL, and the request target to send through it.

    `_environment` is only part of the cache's key, so that a changed variable takes effect.
    """
    proxies = {} if is_loopback(urlsplit(url).hostname) else requests.utils.get_environ_proxies(url)
    request, adapter, verify = requests.PreparedRequest(), _adapter(process), _ca_bundle(url)
    request.url = url
    pool: Any = adapter.get_connection_with_tls_context(request, verify, proxies)
    adapter.cert_verify(pool, url, verify, None)  # type: ignore[no-untyped-call]
    pool.ConnectionCls = _watched(pool.ConnectionCls)
    return pool, adapter.request_url(request, proxies)


@functools.cache
def _adapter(_process: int) -> HTTPAdapter:
    """The pools of one process. A forked child must not talk through its parent's sockets."""
    return HTTPAdapter(pool_connections=32, pool_maxsize=1024)


def _ca_bundle(url: str) -> str | bool:
    """The certificate authorities that the environment names, or True for the usual ones."""
    for variable in _CA_VARIABLES if url.lower().startswith("https") else ():
        if bundle := os.environ.get(variable):
            if not os.path.exists(bundle):
                raise ConfigError(f"{variable} names {bundle!r}, which does not exist.")
            return bundle
    return True


@functools.lru_cache(maxsize=256)
def _route_variables(url: str) -> tuple[str, ...]:
    """The environment variables that affect how a URL is reached."""
    proxies = () if is_loopback(urlsplit(url).hostname) else _PROXY_VARIABLES
    return (*proxies, *(_CA_VARIABLES if url.lower().startswith("https") else ()))


class _Watched:
    """A mixin that hands a connection to the `Watch` of the thread that is using it."""

    def connect(self) -> None:
        _sending.watch.hold(self)
        super().connect()  # type: ignore[misc]
        _sending.watch.hold(self)
        _keep_alive(self.sock)  # type: ignore[attr-defined]

    def request(self, *args: Any, **kwargs: Any) -> None:
        _sending.watch.hold(self)
        super().request(*args, **kwargs)  # type: ignore[misc]


def _keep_alive(sock: socket.socket) -> None:
    """A model may think for minutes in silence, and routers forget a connection that is idle."""
    with contextlib.suppress(OSError, AttributeError):  # not every system or proxy has these
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket).get("TCP_KEEPALIVE")
        if idle:
            sock.setsockopt(socket.IPPROTO_TCP, idle, 60)


@functools.cache
def _watched(plain: type) -> type:
    return plain if issubclass(plain, _Watched) else type(plain.__name__, (_Watched, plain), {})


class Watch:
    """While entered, shuts an exchange's socket when its time is up or the run is stopped."""

    def __init__(self, seconds: float, scope: Scope | None) -> None:
        self.fired = False
        self._scope = scope
        self._connection: Any = None
        self._socket: Any = None
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        """Set the deadline to this many seconds from now."""
        self._due = time.monotonic() + seconds

    def hold(self, connection: Any) -> None:
        """Watch this connection.

        Its socket is kept too, as a connection forgets that once the server says it will close.
        """
        connection.watch = self
        self._connection, self._socket = connection, connection.sock
        if self.fired:
            raise ConnectionAbortedError("The call was abandoned.")

    def fire(self) -> None:
        """End the exchange. Any thread may call this."""
        self.fired = True
        connection = self._connection
        if connection is not None and connection.watch is self:  # else another call has it
            wrapped = connection.sock or self._socket
            with contextlib.suppress(OSError, TypeError):
                # A TLS socket's own `shutdown` is not safe while another thread reads.
                socket.socket.shutdown(getattr(wrapped, "socket", wrapped), socket.SHUT_RDWR)

    def fire_if_due(self, now: float) -> None:
        scope = self._scope
        if now > self._due or (scope is not None and scope.time_left() == 0):
            self.fire()

    def __enter__(self) -> Watch:
        _watchdog.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _watchdog.watches.discard(self)
        self._connection = self._socket = self._scope = None


class _Watchdog:
    """One thread that checks every `Watch`, and lives only while there are some."""

    def __init__(self) -> None:
        self.watches: set[Watch] = set()
        self._lock = threading.Lock()
        self._running = False

    def add(self, watch: Watch) -> None:
        with self._lock:
            if not self._running:
                threading.Thread(target=self._patrol, name="brain-watchdog", daemon=True).start()
                self._running = True
            self.watches.add(watch)

    def _patrol(self) -> None:
        idle, clock = 0, threading.Event()
        while True:
            clock.wait(_TICK)
            with self._lock:
                watches = list(self.watches)
                idle = 0 if watches else idle + 1
                if idle > _IDLE_TICKS:
                    self._running = False
                    return
            now = time.monotonic()
            for watch in watches:
                watch.fire_if_due(now)


_watchdog = _Watchdog()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Watchdog.__init__(_watchdog))
