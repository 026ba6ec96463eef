"""The routes that serve the pattern as a model of OpenAI's Chat Completions API."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from brain._runtime.events import Answer, Event
from brain.authoring import PatternResult
from brain.display._clients import status_of
from brain.serving._asking import Asking, Sender, reply_text
from brain.serving._http import Json, error_object, event_text, json_response, safe_error
from brain.serving._messages import (
    OpenAIBody,
    TextPart,
    check_size,
    naming_ignored,
    read_body,
    said_in,
    task_and_history,
)
from brain.serving._service import Service


class _Url(msgspec.Struct):
    url: str


class _Image(msgspec.Struct, tag="image_url"):
    image_url: _Url

    @property
    def url(self) -> str:
        return self.image_url.url


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | _Image] | None = None
    tool_calls: list[Any] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Chat(OpenAIBody):
    messages: list[_Message]
    stream_options: _StreamOptions | None = None

    def task_and_history(self) -> tuple[Any, Any]:
        """A tool's result is left out, but at the end it stays, for the request to be refused."""
        kept = [each for each in self.messages[:-1] if each.role != "tool"] + self.messages[-1:]
        return task_and_history([said_in(each.role, each.content) for each in kept])


async def models(service: Service, request: Request) -> Response:
    """The list of one model, or the model of an id. Any id will do, as in a chat."""
    id = request.path_params.get("id", service.name)
    model = {"id": id, "object": "model", "created": service.created, "owned_by": "brain"}
    is_one = "id" in request.path_params
    return json_response(model if is_one else {"object": "list", "data": [model]})


async def create(service: Service, request: Request) -> ASGIApp:
    chat, ignored = await read_body(request, _Chat, service.max_body_bytes)
    check_size(len(chat.messages))
    has_calls = any(each.tool_calls or each.role == "tool" for each in chat.messages)
    headers = naming_ignored(ignored + ["tool_calls"] * has_calls)
    sender = await Sender.of(service, request, chat.user or chat.safety_identifier)
    asking = Asking(sender, "chatcmpl-", msgspec.json.encode(chat.messages), chat.task_and_history)

    def head() -> Json:
        return {"id": asking.run_id, "created": int(time.time()), "model": service.name}

    if chat.stream:
        return service.clients.stream(asking, lambda *run: _chunks(head(), chat, *run), headers)
    return service.clients.respond(asking, lambda result: _completion(head(), result), headers)


def _completion(head: Json, result: PatternResult) -> Json:
    """The body of a response that is not streamed. `head` has its id, time and model."""
    message = {"role": "assistant", "content": reply_text(result)}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(result)}
    data = {"choices": [choice], "usage": _usage(result), "status": status_of(result)}
    return {**head, "object": "chat.completion", **data}


async def _chunks(
    head: Json, chat: _Chat, event: Event, rest: AsyncIterator[Event]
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
        if text := answer.rest(result) if result.ok else reply_text(result):
            yield chunk({"content": text})
    except Exception as error:
        failure = error_object(safe_error(error, head["id"]))
        yield event_text({"error": {**failure, "should_retry": False}})
        return
    finish_reason = "length" if answer.went_past(result) else _finish_reason(result)
    yield chunk({}, finish_reason, status=status_of(result))
    if chat.stream_options and chat.stream_options.include_usage:
        yield chunk(None, usage=_usage(result))
    yield "data: [DONE]\n\n"


def _finish_reason(result: PatternResult) -> str:
    return "content_filter" if status_of(result) == "blocked" else "stop"


def _usage(result: PatternResult) -> Json:
    usage = result.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
