"""The routes that serve the pattern as a model of OpenAI's Chat Completions API."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Send

from brain._runtime.events import Answer, Event
from brain.authoring import PatternResult
from brain.display._clients import status_of
from brain.serving._asking import Asking, Sender, told
from brain.serving._http import (
    converted,
    error_body,
    event_text,
    json_response,
    read_json,
    safe_error,
    send_events,
    while_connected,
)
from brain.serving._messages import (
    Said,
    check_size,
    naming_ignored,
    task_and_history,
    unused_fields,
)
from brain.serving._service import Service


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Url(msgspec.Struct):
    url: str


class _Image(msgspec.Struct, tag="image_url"):
    image_url: _Url


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Image] | None = None
    tool_calls: list[Any] | None = None

    def said(self) -> Said:
        if isinstance(self.content, str):
            return Said(self.role, (self.content,))
        parts = self.content or []
        texts = [part.text for part in parts if isinstance(part, _Text)]
        return Said(self.role, texts, [p.image_url.url for p in parts if isinstance(p, _Image)])


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Chat(msgspec.Struct):
    messages: list[_Message]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def task_and_history(self) -> tuple[Any, Any]:
        """A tool's result is left out, but at the end it stays, for the request to be refused."""
        kept = [each for each in self.messages[:-1] if each.role != "tool"] + self.messages[-1:]
        return task_and_history([message.said() for message in kept])


class Completions:
    """The handlers of `/v1/models` and `/v1/chat/completions`."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._model = {"object": "model", "created": int(time.time()), "owned_by": "brain"}

    async def models(self, request: Request) -> Response:
        self._service.access.admit_client(request)
        return json_response(
            {"object": "list", "data": [{"id": self._service.name, **self._model}]}
        )

    async def model(self, request: Request) -> Response:
        """Any name will do, as in a chat."""
        self._service.access.admit_client(request)
        return json_response({"id": request.path_params["id"], **self._model})

    async def create(self, request: Request) -> ASGIApp:
        service = self._service
        service.access.admit_client(request)
        body = await read_json(request, dict[str, Any], service.max_body_bytes)
        ignored, chat = unused_fields(body, _Chat.__struct_fields__), converted(body, _Chat)
        check_size(len(chat.messages))
        has_calls = any(each.tool_calls or each.role == "tool" for each in chat.messages)
        headers = naming_ignored(ignored + ["tool_calls"] * has_calls)
        sender = await Sender.of(service, request, chat.user or chat.safety_identifier)
        content = msgspec.json.encode(chat.messages)
        asking = Asking(service, request, sender, "chatcmpl-", content, chat.task_and_history)

        def head() -> dict[str, Any]:
            return {"id": asking.run_id, "created": int(time.time()), "model": service.name}

        async def reply(send: Send) -> Response | None:
            if not chat.stream:
                result = await service.clients.run(asking)
                return json_response(_completion(head(), result), 200, headers)
            async with contextlib.aclosing(service.clients.stream(asking)) as events:
                # Nothing is sent before the first event, so an early error gets its HTTP status.
                first = await anext(events)
                await send_events(_chunks(head(), chat, first, events), send, headers)
            return None

        return while_connected(reply)


def _completion(head: dict[str, Any], result: PatternResult) -> dict[str, Any]:
    """The body of a response that is not streamed. `head` has its id, time and model."""
    message = {"role": "assistant", "content": told(result)}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(result)}
    data = {"choices": [choice], "usage": _usage(result), "status": status_of(result)}
    return {**head, "object": "chat.completion", **data}


async def _chunks(
    head: dict[str, Any], chat: _Chat, event: Event, rest: AsyncGenerator[Event, None]
) -> AsyncIterator[str]:
    """The server-sent events of a streamed response. `event` is the run's first."""

    def chunk(delta: dict[str, str] | None, finish_reason: str | None = None, **more: Any) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        choices = [] if delta is None else [choice]
        return event_text({**head, "object": "chat.completion.chunk", "choices": choices, **more})

    yield chunk({"role": "assistant", "content": ""})
    answer = Answer()
    try:
        async for event in rest:
            if piece := answer.piece(event):
                yield chunk({"content": piece})
        result = event.result
        assert result is not None
        if text := answer.rest(result) if result.ok else told(result):
            yield chunk({"content": text})
    except Exception as error:
        failure = error_body(safe_error(error, head["id"]))["error"]
        yield event_text({"error": {**failure, "should_retry": False}})
        return
    yield chunk({}, _finish_reason(result), status=status_of(result))
    if chat.stream_options and chat.stream_options.include_usage:
        yield chunk(None, usage=_usage(result))
    yield "data: [DONE]\n\n"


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
