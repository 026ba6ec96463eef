"""The routes of a chat client: the pattern as an OpenAI model."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from typing import Any

import attrs
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Send

from brain._runtime.events import Event
from brain._runtime.frame import Scope
from brain._runtime.streams import Answer
from brain._runtime.threads import POLL
from brain.authoring import PatternResult
from brain.display._clients import NOTES, report_failed, report_raised, status_of
from brain.errors import RunBusyError
from brain.serving._http import HEADERS, Refusal, error_body, json_response, read_json
from brain.serving._messages import ChatRequest, read_chat
from brain.serving._retries import origin_of, run_id_for
from brain.serving._service import Service, Slots, ask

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
