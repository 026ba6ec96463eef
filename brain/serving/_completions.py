"""The routes for chat clients, which serve the pattern as a model of OpenAI's chat API.

A request is parsed into a task and its history, matched to a run, and answered whole or as a
stream. The rule is that a retried request never repeats an effect: it continues the run of its
first try, or is refused if that run might be someone else's.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from typing import Any, Literal

import attrs
import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Send

from brain._runtime.events import Answer, Event
from brain._runtime.frame import Scope
from brain._runtime.record import Origin, identity_of
from brain._runtime.threads import POLL
from brain._values.attachment import TYPES
from brain._values.plain import digest, to_plain
from brain.authoring import Message, PatternResult
from brain.display._clients import NOTES, report_failed, report_raised, status_of
from brain.errors import ConfigError, RunBusyError
from brain.patterns import Attachment
from brain.serving._http import HEADERS, Refusal, bad_body, error_body, json_response, read_json
from brain.serving._service import Service, Slots, call_on_request
from brain.stores import Store

_BUSY_SECONDS = 30.0  # how long a retry waits for its first try to release the run
_KEEP_ALIVE_SECONDS = 10.0  # a stream that has been silent for this long sends a comment
# How far back a retry's first try is looked for. By default, `openai` retries within 20 minutes.
_RETRY_SECONDS = 3600.0
_MAX_MESSAGES = 10_000
_MAX_FILES = 100

# Chat programs send these fields by default, but here the pattern's own models decide such things.
# The response names the ones that were ignored in a header.
_IGNORED = {
    *("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "max_tokens"),
    *("max_completion_tokens", "reasoning_effort", "verbosity", "service_tier", "store"),
    *("metadata", "prompt_cache_key", "parallel_tool_calls"),
}
# Any other field is refused, unless it asks for what happens anyway.
_DEFAULTS: dict[str, list[Any]] = {
    "n": [1],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


class Completions:
    """The handlers of `/v1/models` and `/v1/chat/completions`."""

    def __init__(self, service: Service) -> None:
        self._service, self._slots, self._began = service, Slots(service.max_runs), int(time.time())

    async def models(self, request: Request) -> Response:
        self._service.access.admit_client(request)
        model = {"id": self._service.name, "object": "model", "created": self._began}
        return json_response({"object": "list", "data": [{**model, "owned_by": "brain"}]})

    async def create(self, request: Request) -> ASGIApp:
        """Answer a chat request. It returns an ASGI app, in order to notice a disconnect."""
        service = self._service
        service.access.admit_client(request)
        chat, ignored = _parse(await read_json(request, dict[str, Any], service.max_body_bytes))
        request.state.run = None  # tells the `context` function that this is no resume
        context = await call_on_request(service.context, request)
        user = await call_on_request(service.user, request)
        headers = {"x-ignored-fields": ", ".join(ignored)} if ignored else {}

        def start(scope: Scope) -> PatternResult:
            task, history = chat.task_and_history()
            run_id, origin = _find_run(request, chat, context, user, service.runners.store)
            request.state.run_id = run_id  # for the log, if it raises
            options = {"run_id": run_id, "context": context, "history": history}
            scope = attrs.evolve(scope, origin=origin)
            end = time.monotonic() + _BUSY_SECONDS
            while time.monotonic() < end and scope.stopped() is None:
                with contextlib.suppress(RunBusyError):
                    return service.runners.chatting._starter(task, dict(options))(scope)
                time.sleep(POLL)
            raise Refusal(409, "busy", "This request is still being worked on.", retry=True)

        async def reply(scope: Any, receive: Receive, send: Send) -> None:
            async with contextlib.aclosing(self._slots.run(start, events=bool(chat.stream))) as run:
                # Nothing is sent before the first event, so an early error gets its HTTP status.
                first = await anext(run)
                head = {"id": first.run_id, "created": int(time.time()), "model": service.name}
                if chat.stream:
                    chunks, kind = _chunks(head, chat, first, run), "text/event-stream"
                    unbuffered = {**HEADERS, **headers, "x-accel-buffering": "no"}
                    await StreamingResponse(chunks, 200, unbuffered, kind).stream_response(send)
                else:
                    response = json_response(_completion(head, first), 200, headers)
                    await response(scope, receive, send)

        return lambda scope, receive, send: _while_connected(reply(scope, receive, send), receive)


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Await `work`, but cancel it if the client disconnects."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        watching.cancel()


def _completion(head: dict[str, Any], last: Event) -> dict[str, Any]:
    """The body of a response that is not streamed. `head` has its id, time and model."""
    result = last.result
    assert result is not None
    message = {"role": "assistant", "content": result.answer if result.ok else _note(result)}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(result)}
    data = {"choices": [choice], "usage": _usage(result), "status": status_of(result)}
    return {**head, "object": "chat.completion", **data}


async def _chunks(
    head: dict[str, Any], chat: _ChatRequest, event: Event, rest: AsyncGenerator[Event, None]
) -> AsyncIterator[str]:
    """The server-sent events of a streamed response. `event` is the run's first."""

    def chunk(delta: dict[str, str] | None, finish_reason: str | None = None, **more: Any) -> str:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        data = {"object": "chat.completion.chunk", "choices": [] if delta is None else choices}
        return f"data: {json.dumps({**head, **data, **more})}\n\n"

    yield chunk({"role": "assistant", "content": ""})
    answer, last_sent = Answer(), time.monotonic()
    try:
        async for event in rest:
            if (piece := answer.piece(event)) or time.monotonic() - last_sent > _KEEP_ALIVE_SECONDS:
                yield chunk({"content": piece}) if piece else ": working\n\n"
                last_sent = time.monotonic()
        result = event.result
        assert result is not None
        if text := answer.rest(result) if result.ok else _note(result):
            yield chunk({"content": text})
    except Exception as error:
        told = error if isinstance(error, Refusal) else Refusal(*report_raised(error, head["id"]))
        yield f"data: {json.dumps(error_body(told))}\n\n"
        return
    yield chunk({}, _finish_reason(result), status=status_of(result))
    if chat.stream_options and chat.stream_options.include_usage:
        yield chunk(None, usage=_usage(result))
    yield "data: [DONE]\n\n"


def _note(result: PatternResult) -> str:
    """The text to send for a run that waits, or was rejected or blocked. Any other raises."""
    if note := NOTES.get(status_of(result)):
        return note
    raise Refusal(*report_failed(result))


def _finish_reason(result: PatternResult) -> str:
    return "content_filter" if status_of(result) == "blocked" else "stop"


def _usage(result: PatternResult) -> dict[str, Any]:
    usage = result.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Url(msgspec.Struct):
    url: str


class _Image(msgspec.Struct, tag="image_url"):
    image_url: _Url


class _ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text | _Image]
    tool_calls: list[Any] | None = None

    @property
    def parts(self) -> list[_Text | _Image]:
        return [_Text(self.content)] if isinstance(self.content, str) else self.content

    def message(self) -> Message:
        text = "\n\n".join(part.text for part in self.parts if isinstance(part, _Text))
        files = [_attachment(part.image_url.url) for part in self.parts if isinstance(part, _Image)]
        if self.tool_calls or (files and self.role == "assistant"):
            raise bad_body("an assistant's message may have only text")
        # A client's system message must not weigh as much as the pattern's own instructions.
        return Message("assistant" if self.role == "assistant" else "user", text, attachments=files)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _ChatRequest(msgspec.Struct):
    messages: list[_ChatMessage]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def task_and_history(self) -> tuple[Any, list[Message]]:
        """Call this in a thread: it checks each image, which would block the event loop."""
        *history, last = (said.message() for said in self.messages)
        if not (last.text.strip() or last.attachments):
            raise bad_body("the last message is empty")
        return [last.text, *last.attachments] if last.attachments else last.text, history


def _parse(body: dict[str, Any]) -> tuple[_ChatRequest, list[str]]:
    """The request, and the names of those of its fields that have no effect."""
    others = {k: v for k, v in body.items() if k not in _ChatRequest.__struct_fields__}
    for name, value in others.items():
        if value and name not in _IGNORED and value not in _DEFAULTS.get(name, ()):
            message = f"This server cannot honour the field {name[:60]!r}. Leave it out."
            raise Refusal(400, "unsupported_parameter", message)
    try:
        chat = msgspec.convert(body, _ChatRequest)
    except msgspec.ValidationError as error:
        raise bad_body(error) from None
    if not chat.messages or chat.messages[-1].role != "user":
        raise bad_body("messages must end with one of the user's")
    files = sum(isinstance(part, _Image) for said in chat.messages for part in said.parts)
    if len(chat.messages) > _MAX_MESSAGES or files > _MAX_FILES:
        raise bad_body(f"it has over {_MAX_MESSAGES:,} messages or {_MAX_FILES} images")
    return chat, sorted(name for name in _IGNORED if others.get(name) is not None)


def _attachment(url: str) -> Attachment:
    """The image at a data URL or a web address.

    Anything else is refused, since `Attachment` would take it as the path of a file on the server.
    """
    try:
        if found := re.match(r"(?i)data:[^,]{0,200};base64,", url):
            return Attachment(base64.b64decode("".join(url[found.end() :].split()), validate=True))
        if re.match("(?i)https?://", url):
            ending = re.split("[?#]", url)[0].rpartition(".")[2].lower()
            # The provider fetches the image and finds its real type, so a guess does no harm.
            kind = f"image/{ending}"
            return Attachment(url, kind if kind in TYPES else "image/jpeg")
    except (ConfigError, ValueError) as error:
        raise bad_body(f"an image cannot be read. {error}") from None
    raise bad_body("an image's url must be an http(s) address or a base64 data URL")


def _find_run(
    request: Request, chat: _ChatRequest, context: Any, user: str | None, store: Store
) -> tuple[str, Origin]:
    """The id of the run that a request starts or continues, and the record of who sent it.

    An id starts with a hash of the sender and the messages. With an `Idempotency-Key`, that is the
    whole id, so a retry gets the same one. Without a key the id has a random ending, and a retry is
    matched to the newest run with the same start.

    The `openai` client sends no key, and marks a retry only with a count in a header. That looks
    just like another user's retry of the same words, so it is refused unless the user is named.

    Stored runs are found by these hashes, so what goes into them must not change.

    Args:
        user: What the app's `user` function returned, or None if it has none.
    """
    key, token = request.headers.get("idempotency-key"), request.headers.get("authorization")
    identity, is_sure, _ = identity_of(context)
    if key and not is_sure and user is None:
        message = (
            "This server cannot tell whose Idempotency-Key this is. It needs a user= function, "
            "or a context that is plain data."
        )
        raise Refusal(400, "unknown_user", message)
    named = chat.user or chat.safety_identifier
    client, is_named = digest(user, named, user is None and token), bool(user or named)
    origin = Origin(client=client, is_named=is_named, is_personal=is_named and is_sure)

    sender = [token, to_plain(context, lambda part: "")] if user is None else [user]
    hashed = json.dumps([sender, named, key]).encode() + msgspec.json.encode(chat.messages)
    start = f"chatcmpl-{hashlib.sha256(hashed).hexdigest()[:32]}"
    # One login may serve several tenants, so the context counts too. Release 0.2 left it out, and a
    # run that it stored keeps that id.
    if user is not None and context is not None and not (key and store._is_before_owners(start)):
        start = f"chatcmpl-{digest(start, identity)}"
    if key:
        return start, origin
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    earlier = store._tables.newest_like(start, _RETRY_SECONDS) if is_retry else None
    if earlier is None or origin.is_personal:
        return earlier or start + os.urandom(8).hex(), origin
    message = (
        "This is a retry, and an equal request has already begun, so its effects may have "
        "happened. To make retries safe, send an Idempotency-Key header or the field 'user'."
    )
    raise Refusal(409, "unsafe_retry", message)
