"""The HTTP that all routes share: who is admitted, and how bodies, streams and errors travel.

Two rules hold here. A chat client never has a reviewer's rights, or it could approve its own
request. And the message of an unexpected exception reaches neither the client nor the web
server's log, since it may quote private data.
"""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import json
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from brain._values import checks
from brain._values.checks import is_loopback
from brain.display._clients import report_raised
from brain.errors import ConfigError

T = TypeVar("T")
Json = dict[str, Any]
Headers = Mapping[str, str] | None

HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_STREAM_HEADERS = {**HEADERS, "content-type": "text/event-stream", "x-accel-buffering": "no"}
_KEEP_ALIVE_SECONDS = 10.0  # so often, a stream sends a comment, so that no proxy closes it


class Refusal(HTTPException):
    """An error whose message is safe to send. `retry` tells the client whether to try again."""

    def __init__(self, status: int, code: str, message: str, *, retry: bool = False) -> None:
        headers = {"retry-after": "1"} if retry else {"x-should-retry": "false"}
        super().__init__(status, message, headers)
        self.code = code


class Access:
    """Decides who may chat and who may review. Each `admit_` method raises a `Refusal` if not."""

    def __init__(self, token: str | None, reviewer_token: str | None, hosts: Iterable[str]) -> None:
        self._token = _checked_digest("token", token)
        self._reviewer_token = _checked_digest("reviewer_token", reviewer_token)
        if token is not None and token == reviewer_token:
            raise ConfigError(
                "token and reviewer_token are equal, so a client could approve its own request. "
                "Give two different ones."
            )
        listed = [hosts] if isinstance(hosts, str) else hosts
        self._hosts = {_without_port(checks.text("A host", host)) for host in listed}

    def admit_client(self, request: Request) -> None:
        if self._token is None or self._hosts:
            self._check_host(request)
        if self._token is None:
            _check_origin(request)
            if request.client is None or not is_loopback(request.client.host):
                raise Refusal(403, "not_loopback", "With no token, only this machine is served.")
        else:
            _check_token(request, self._token, "token")

    def admit_reviewer(self, request: Request) -> None:
        self._check_host(request)
        _check_origin(request)
        if self._reviewer_token is None:  # with no token, a chat client could review too
            raise Refusal(403, "closed", "Reviewing is off. Give the server a reviewer_token.")
        _check_token(request, self._reviewer_token, "reviewer token")

    def _check_host(self, request: Request) -> None:
        """Guard against DNS rebinding.

        Another site can point its own name at this machine, but a browser then sends that name.
        """
        name = _without_port(request.headers.get("host", ""))
        if not (name in self._hosts or is_loopback(name)):
            message = "This Host is not served. Add it to hosts=, or to --allow-host."
            raise Refusal(403, "wrong_host", message)


def _checked_digest(name: str, token: str | None) -> bytes | None:
    if token is not None and not re.fullmatch("[!-~]+", checks.text(name, token)):
        raise ConfigError(f"{name} must be ASCII with no spaces, and not empty.")
    return None if token is None else _digest(token)


def _digest(token: str) -> bytes:
    """Tokens are compared as hashes, so that the time it takes does not reveal their length."""
    return hashlib.sha256(token.encode()).digest()


def _without_port(host: str) -> str:
    return re.sub(r":\d+$", "", host.lower())


def _check_token(request: Request, wanted: bytes, name: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(_digest(given.strip()), wanted) or scheme.lower() != "bearer":
        refusal = Refusal(401, "invalid_api_key", f"Send the {name} as Authorization: Bearer.")
        refusal.headers = {"www-authenticate": "Bearer"}
        raise refusal


def _check_origin(request: Request) -> None:
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        raise Refusal(403, "wrong_origin", "A page of another origin cannot use this server.")


def json_response(data: Any, status: int = 200, headers: Headers = None) -> Response:
    return Response(json.dumps(data), status, {**HEADERS, **(headers or {})}, "application/json")


def event_text(data: Any, name: str = "") -> str:
    """One server-sent event, which holds `data` as JSON."""
    return (name and f"event: {name}\n") + f"data: {json.dumps(data)}\n\n"


async def send_events(events: AsyncIterable[str], send: Send, headers: Headers) -> None:
    """Send a response that is a stream of server-sent events."""

    async def send_text(text: str, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            await send_text(": working\n\n")

    pairs = [(k.encode(), v.encode()) for k, v in {**_STREAM_HEADERS, **(headers or {})}.items()]
    await send({"type": "http.response.start", "status": 200, "headers": pairs})
    keeping = asyncio.create_task(keep_alive())
    try:
        async for text in events:
            if text:
                await send_text(text)
    finally:
        keeping.cancel()
    await send_text("", is_last=True)


def while_connected(reply: Callable[[Send], Awaitable[Response | None]]) -> ASGIApp:
    """A response that `reply` gives, or sends itself. That is cancelled if the client leaves."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            own.cancel()

        own: Any = asyncio.current_task()
        watching = asyncio.create_task(watch())
        try:
            response = await reply(send)
        except asyncio.CancelledError:
            if not watching.done() or own.uncancel():  # the web server has cancelled it too
                raise
            return
        finally:
            watching.cancel()
        if response is not None:
            await response(scope, receive, send)

    return respond


def error_object(error: HTTPException) -> Json:
    """An error in OpenAI's format, which OpenAI's clients turn into an exception."""
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return {"message": error.detail, "type": kind, "code": getattr(error, "code", None)}


def safe_error(error: BaseException, run_id: str | None) -> HTTPException:
    """What may be sent for any exception. An unexpected one is logged, and gets a fixed text."""
    return error if isinstance(error, HTTPException) else Refusal(*report_raised(error, run_id))


async def error_response(request: Request, error: Exception) -> Response:
    safe = safe_error(error, None)
    return json_response({"error": error_object(safe)}, safe.status_code, safe.headers)


def catch_errors(app: ASGIApp) -> ASGIApp:
    """Middleware that answers an unexpected exception, and does not raise it again.

    Starlette's own handler does raise it again, and the web server would then log its message.
    """

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
            return
        except Exception as error:
            if scope["type"] != "http":
                raise
            response = await error_response(Request(scope), error)
        # Sent outside `except`, so that a failure to send is not chained to the first exception.
        await response(scope, receive, send)

    return call


async def read_json(request: Request, form: type[T], max_bytes: int, advice: str = "") -> T:
    """The body, checked against the type `form`. `advice` is added to the error for a bad one."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":  # an HTML form on another site cannot send this type
        raise Refusal(415, "not_json", "Send JSON, with Content-Type: application/json.")
    too_large = Refusal(413, "too_large", f"The body is over max_body_bytes={max_bytes}.")
    length = request.headers.get("content-length", "")
    if length.isdecimal() and int(length) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > max_bytes:
                raise too_large
        request._body = bytes(body)  # so that a `context` function can read it too
        return msgspec.json.decode(body, type=form)
    except (ValueError, msgspec.DecodeError, RecursionError, ClientDisconnect) as error:
        raise bad_body(error, advice) from None


def converted(body: Any, form: type[T]) -> T:
    """JSON data as the type `form`."""
    try:
        return msgspec.convert(body, form)
    except (msgspec.ValidationError, RecursionError) as error:
        raise bad_body(error) from None


def bad_body(why: object, advice: str = "") -> Refusal:
    said = f"The body is not valid: {str(why)[:300].rstrip('.')}. {advice}"
    return Refusal(400, "bad_request", said.rstrip())
