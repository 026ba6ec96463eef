"""Reading a request's JSON within a limit, and answering with JSON or an error."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from brain.display._clients import report_raised

T = TypeVar("T")

HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Refusal(HTTPException):
    """An error whose message is fit for the client. With `retry`, asking again may help."""

    def __init__(self, status: int, code: str, message: str, *, retry: bool = False) -> None:
        headers = {"retry-after": "1"} if retry else {"x-should-retry": "false"}
        super().__init__(status, message, headers)
        self.code = code


def json_response(
    data: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(data), status, {**HEADERS, **(headers or {})}, "application/json")


def error_body(error: HTTPException) -> dict[str, Any]:
    """In OpenAI's form, which its clients turn into exceptions."""
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": error.detail, "type": kind, "code": getattr(error, "code", None)}}


async def error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        error = Refusal(*report_raised(error, getattr(request.state, "run_id", None)))
    return json_response(error_body(error), error.status_code, error.headers)


def catching(app: ASGIApp) -> ASGIApp:
    """Starlette would raise an exception again, and the web server would log its message."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            if scope["type"] != "http":
                raise
            response = await error_response(Request(scope), error)
        else:
            return
        await response(scope, receive, send)  # outside `except`, so no traceback has the message

    return call


async def read_json(request: Request, form: type[T], max_bytes: int, advice: str = "") -> T:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":  # which no form on another site can send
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


def bad_body(why: object, advice: str = "") -> Refusal:
    said = f"The body is not valid: {str(why)[:300].rstrip('.')}. {advice}"
    return Refusal(400, "bad_request", said.rstrip())
