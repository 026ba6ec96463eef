"""The routes of a chat client: the pattern as an OpenAI model.

An OpenAI chat request, read as a task and the history before it.

Which run a request is for, so that a retry repeats no effect.

The `openai` client sends a retry with no key of its own, only with a count in a header. So it looks
just like another user's retry of the same words, unless the request says who is asking.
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

from brain._runtime.events import Event
from brain._runtime.frame import Scope
from brain._runtime.record import Origin, identity_of
from brain._runtime.streams import Answer
from brain._runtime.threads import POLL
from brain._values.attachment import TYPES
from brain._values.plain import digest, to_plain
from brain.authoring import Message, PatternResult
from brain.display._clients import NOTES, report_failed, report_raised, status_of
from brain.errors import ConfigError, RunBusyError
from brain.patterns import Attachment
from brain.serving._http import HEADERS, Refusal, bad_body, error_body, json_response, read_json
from brain.serving._service import Service, Slots, ask
from brain.stores import Store

PATIENCE = 30.0  # seconds that a retry waits for the first try to let go of their run
QUIET = 10.0  # seconds of silence after which a stream shows that it is alive


class Completions:
    def __init__(self, service: Service) -> None:
        self._service, self._slots, self._began = service, Slots(service.max_runs), int(time.time())

    async def models(self, request: Request) -> Response:
        self._service.access.admit_client(request)
        model = {"id": self._service.name, "object": "model", "created": self._began}
        return json_response({"object": "list", "data": [{**model, "owned_by": "brain"}]})

    async def create(self, request: Request) -> ASGIApp:
        service = self._service
        service.access.admit_client(request)
        chat, ignored = read_chat(await read_json(request, dict[str, Any], service.max_body_bytes))
        request.state.run = None
        context, user = await ask(service.context, request), await ask(service.user, request)
        headers = {"x-ignored-fields": ", ".join(ignored)} if ignored else {}

        def start(scope: Scope) -> PatternResult:
            task, history = chat.task_and_history()
            run_id = run_id_for(request, chat, context, user, service.tree.store)
            request.state.run_id = run_id  # for the log, if it raises
            options = {"run_id": run_id, "context": context, "history": history}
            scope = attrs.evolve(scope, origin=origin_of(request, chat, context, user))
            end = time.monotonic() + PATIENCE
            while time.monotonic() < end and scope.stopped() is None:
                with contextlib.suppress(RunBusyError):
                    return service.tree.chatting._watched(task, dict(options))(scope)
                time.sleep(POLL)
            raise Refusal(409, "busy", "This request is still being worked on.", retry=True)

        async def reply(scope: Any, receive: Receive, send: Send) -> None:
            async with contextlib.aclosing(self._slots.run(start, events=bool(chat.stream))) as run:
                first = await anext(run)  # until now, an error can still have its status
                head = {"id": first.run_id, "created": int(time.time()), "model": service.name}
                if chat.stream:
                    chunks, kind = _chunks(head, chat, first, run), "text/event-stream"
                    unbuffered = {**HEADERS, **headers, "x-accel-buffering": "no"}
                    await StreamingResponse(chunks, 200, unbuffered, kind).stream_response(send)
                else:
                    await json_response(_whole(head, first), 200, headers)(scope, receive, send)

        return lambda scope, receive, send: _while_connected(reply(scope, receive, send), receive)


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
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


def _whole(head: dict[str, Any], last: Event) -> dict[str, Any]:
    result = last.result
    assert result is not None
    message = {"role": "assistant", "content": result.answer if result.ok else _note(result)}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(result)}
    data = {"choices": [choice], "usage": _usage(result), "status": status_of(result)}
    return {**head, "object": "chat.completion", **data}


async def _chunks(
    head: dict[str, Any], chat: ChatRequest, event: Event, rest: AsyncGenerator[Event, None]
) -> AsyncIterator[str]:
    def chunk(delta: dict[str, str] | None, finish_reason: str | None = None, **more: Any) -> str:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        data = {"object": "chat.completion.chunk", "choices": [] if delta is None else choices}
        return f"data: {json.dumps({**head, **data, **more})}\n\n"

    yield chunk({"role": "assistant", "content": ""})
    answer, spoke = Answer(), time.monotonic()
    try:
        async for event in rest:
            if (piece := answer.piece(event)) or time.monotonic() - spoke > QUIET:
                yield chunk({"content": piece}) if piece else ": working\n\n"
                spoke = time.monotonic()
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
    """What stands in for the answer. For a failure, it raises."""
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


MAX_MESSAGES = 10_000
MAX_FILES = 100

# Chat programs send these unasked. The tree's own models decide them, and the reply says so.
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


class _Part(msgspec.Struct, tag_field="type"):
    pass


class _Text(_Part, tag="text"):
    text: str


class _Url(msgspec.Struct):
    url: str


class _Image(_Part, tag="image_url"):
    image_url: _Url


class _Said(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text | _Image]
    tool_calls: list[Any] | None = None

    def message(self) -> Message:
        parts = [_Text(self.content)] if isinstance(self.content, str) else self.content
        text = "\n\n".join(part.text for part in parts if isinstance(part, _Text))
        files = [_attachment(part.image_url.url) for part in parts if isinstance(part, _Image)]
        if self.tool_calls or (files and self.role == "assistant"):
            raise bad_body("an assistant's message may have only text")
        # A client's system message must not weigh as much as the tree's own instructions.
        return Message("assistant" if self.role == "assistant" else "user", text, attachments=files)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChatRequest(msgspec.Struct):
    messages: list[_Said]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def task_and_history(self) -> tuple[Any, list[Message]]:
        """It checks each image, which takes too long for the event loop."""
        *history, last = (said.message() for said in self.messages)
        if not (last.text.strip() or last.attachments):
            raise bad_body("the last message is empty")
        return [last.text, *last.attachments] if last.attachments else last.text, history


def read_chat(body: dict[str, Any]) -> tuple[ChatRequest, list[str]]:
    """The request, and the names of those of its fields that have no effect."""
    others = {k: v for k, v in body.items() if k not in ChatRequest.__struct_fields__}
    for name, value in others.items():
        if value and name not in _IGNORED and value not in _DEFAULTS.get(name, ()):
            message = f"This server cannot honour the field {name[:60]!r}. Leave it out."
            raise Refusal(400, "unsupported_parameter", message)
    try:
        chat = msgspec.convert(body, ChatRequest)
    except msgspec.ValidationError as error:
        raise bad_body(error) from None
    if not chat.messages or chat.messages[-1].role != "user":
        raise bad_body("messages must end with one of the user's")
    files = sum(
        isinstance(part, _Image)
        for said in chat.messages
        if isinstance(said.content, list)
        for part in said.content
    )
    if len(chat.messages) > MAX_MESSAGES or files > MAX_FILES:
        raise bad_body(f"it has over {MAX_MESSAGES:,} messages or {MAX_FILES} images")
    return chat, sorted(name for name in _IGNORED if others.get(name) is not None)


def _attachment(url: str) -> Attachment:
    """Only bytes or a web address reach `Attachment`, which would read any other text as a path."""
    try:
        if found := re.match(r"(?i)data:[^,]{0,200};base64,", url):
            return Attachment(base64.b64decode("".join(url[found.end() :].split()), validate=True))
        if re.match("(?i)https?://", url):
            ending = re.split("[?#]", url)[0].rpartition(".")[2].lower()
            # A provider fetches an image and sees its type. It only needs to know that it is one.
            kind = f"image/{ending}"
            return Attachment(url, kind if kind in TYPES else "image/jpeg")
    except (ConfigError, ValueError) as error:
        raise bad_body(f"an image cannot be read. {error}") from None
    raise bad_body("an image's url must be an http(s) address or a base64 data URL")


WINDOW = 3600.0  # seconds. By default that client's last try comes within 20 minutes.


def origin_of(request: Request, chat: ChatRequest, context: Any, user: str | None) -> Origin:
    """Who is asking. `user` is what the app's `user` function gave, if it has one."""
    named, is_sure = chat.user or chat.safety_identifier, identity_of(context).is_sure
    client = digest(user, named, user is None and request.headers.get("authorization"))
    return Origin(
        client=client, is_named=bool(user or named), is_personal=bool(user or named) and is_sure
    )


def run_id_for(
    request: Request, chat: ChatRequest, context: Any, user: str | None, store: Store
) -> str:
    key, (identity, is_sure, _) = request.headers.get("idempotency-key"), identity_of(context)
    if key and not is_sure and user is None:
        message = (
            "This server cannot tell whose Idempotency-Key this is. It needs a user= function, "
            "or a context that is plain data."
        )
        raise Refusal(400, "unknown_user", message)
    if user is None:
        sender = [request.headers.get("authorization"), to_plain(context, lambda part: "")]
    else:
        sender = [user]
    named = chat.user or chat.safety_identifier
    basis = json.dumps([sender, named, key]).encode() + msgspec.json.encode(chat.messages)
    start = f"chatcmpl-{hashlib.sha256(basis).hexdigest()[:32]}"
    # One login may serve several tenants. Release 0.2 did not tell them apart, and its runs go on.
    if user is not None and context is not None and not (key and store._is_before_owners(start)):
        start = f"chatcmpl-{digest(start, identity)}"
    if key:
        return start
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    earlier = store._tables.newest_like(start, WINDOW) if is_retry else None
    if earlier is None:
        return start + os.urandom(8).hex()
    if (user or named) and is_sure:
        return earlier
    message = (
        "This is a retry, and an equal request has already begun, so its effects may have "
        "happened. To make retries safe, send an Idempotency-Key header or the field 'user'."
    )
    raise Refusal(409, "unsafe_retry", message)
