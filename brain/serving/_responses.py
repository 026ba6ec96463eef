"""The routes that serve the pattern as a model of OpenAI's Responses API.

A response is a run, and has its id. So any process can give it back, go on from it or stream it.
The rule: only its sender may, and to anyone else it does not exist.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Literal

import attrs
import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Send

from brain._runtime.events import Answer, Event
from brain._values.plain import digest
from brain.authoring import Message
from brain.memory._timeline import KEPT, Continued
from brain.serving._asking import OPEN, Asking, Sender, not_found, told
from brain.serving._http import (
    Refusal,
    converted,
    json_response,
    read_json,
    safe_error,
    send_events,
    while_connected,
)
from brain.serving._messages import (
    Said,
    check_size,
    message_of,
    naming_ignored,
    task_and_history,
    unsupported,
    unused_fields,
)
from brain.serving._response_format import PREFIX, Reply, Stream, run_of_item, text_of
from brain.serving._service import Service
from brain.stores._following import Follower
from brain.stores._stored_run import StoredRun

_AT_WORK, _WAITING = 0.1, 0.5  # seconds between two looks at a run that is streamed from the store
# What another model has left in a client's history. No tool or reasoning of ours is ever sent out.
_LEFT_OUT = ("reasoning", "function_call", "function_call_output", "web_search_call")


class _Part(msgspec.Struct):
    type: Literal["input_text", "output_text", "refusal", "input_image"]
    text: str = ""
    image_url: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    type: Literal["message"] = "message"
    content: str | list[_Part] | None = None

    def said(self) -> Said:
        content = self.content or []
        parts = [_Part("input_text", content)] if isinstance(content, str) else content
        images = [part.image_url or "" for part in parts if part.type == "input_image"]
        return Said(self.role, [part.text for part in parts if part.text], images)


class _Reference(msgspec.Struct):
    id: str
    type: Literal["item_reference"] | None = None


class _Text(msgspec.Struct):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _Create(msgspec.Struct):
    input: str | list[dict[str, Any]]
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool | None = None
    background: bool | None = None
    text: _Text | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def items(self) -> tuple[list[_Message | _Reference], list[str]]:
        """Its input, and the kinds of what is left out of that."""
        if isinstance(self.input, str):
            return [_Message("user", content=self.input)], []
        check_size(len(self.input))
        left_out = [item["type"] for item in self.input if item.get("type") in _LEFT_OUT]
        kept = (item for item in self.input if item.get("type") not in _LEFT_OUT)
        return [_item(item) for item in kept], left_out


def _item(item: dict[str, Any]) -> _Message | _Reference:
    is_reference = "role" not in item and "id" in item
    return converted(item, _Reference) if is_reference else converted(item, _Message)


class Responses:
    """The handlers of `/v1/responses`."""

    def __init__(self, service: Service) -> None:
        self._service, self._store = service, service.runners.store

    async def create(self, request: Request) -> ASGIApp:
        service = self._service
        service.access.admit_client(request)
        body = await read_json(request, dict[str, Any], service.max_body_bytes)
        ignored, asked = unused_fields(body, _Create.__struct_fields__), converted(body, _Create)
        if asked.text and asked.text.format not in (None, {"type": "text"}):
            raise unsupported("text.format")
        items, left_out = asked.items()
        has_verbosity = bool(asked.text and asked.text.verbosity)
        headers = naming_ignored(ignored + left_out + ["text.verbosity"] * has_verbosity)
        sender = await Sender.of(service, request, asked.user or asked.safety_identifier)
        asking = self._asking(request, sender, asked, items)
        if asked.background:
            await service.clients.detach(asking)
            run = await run_in_threadpool(self._store._stored_run, asking.run_id)
            if asked.stream:
                return self._streamed_from_store(run, -1, headers)
            return self._as_stored(run, headers)

        async def reply(send: Send) -> Response | None:
            if not asked.stream:
                told(result := await service.clients.run(asking))  # a failure is an HTTP error
                own = Reply(asking.run_id, int(time.time()), service.name)
                return json_response(own.ended(result), 200, headers)
            async with contextlib.aclosing(service.clients.stream(asking)) as events:
                first = await anext(events)  # an error before this gets its HTTP status
                own = Reply(asking.run_id, int(time.time()), service.name)
                await send_events(_as_it_runs(own, first, events), send, headers)
            return None

        return while_connected(reply)

    async def retrieve(self, request: Request) -> ASGIApp:
        run, query = await self._own_run(request), request.query_params
        if query.get("stream", "").lower() != "true":
            return self._as_stored(run)
        after = query.get("starting_after")
        if after is not None and not (after.isascii() and after.isdecimal() and len(after) < 16):
            raise Refusal(400, "bad_request", "starting_after must be an event's sequence_number.")
        if int(after or 0) >= Stream.OPENING_EVENTS and not run.origin.is_background:
            message = (
                "Only a response with background=true keeps the pieces of its stream. Leave out "
                "starting_after to stream this one from its start."
            )
            raise Refusal(400, "bad_request", message)
        return self._streamed_from_store(run, int(after or -1))

    async def cancel(self, request: Request) -> Response:
        run = await self._own_run(request)
        await run_in_threadpool(self._store.cancel, run.id)
        run = await run_in_threadpool(self._store._stored_run, run.id)
        return self._as_stored(run)

    def _as_stored(self, run: StoredRun, headers: dict[str, str] | None = None) -> Response:
        return json_response(Reply.of(run, self._service.name).as_stored(run), 200, headers)

    async def _own_run(self, request: Request) -> StoredRun:
        self._service.access.admit_client(request)
        sender = await Sender.of(self._service, request)
        return await run_in_threadpool(self._read, sender, request.path_params["id"])

    def _read(self, sender: Sender, id: str, *, to_go_on: bool = False) -> StoredRun:
        run = sender.own_run(self._service, id)
        if not id.startswith(PREFIX) or (to_go_on and run.origin.client != sender.client):
            raise not_found(id)
        return run

    def _asking(
        self, request: Request, sender: Sender, asked: _Create, items: list[_Message | _Reference]
    ) -> Asking:
        answers, most = dict[str, Said](), self._service.max_body_bytes

        def said(item: _Message | _Reference) -> Said:
            if isinstance(item, _Message):
                return item.said()
            if (id := run_of_item(item.id)) not in answers:
                answers[id] = Said("assistant", [text_of(self._read(sender, id, to_go_on=True))])
            return answers[id]

        def read() -> tuple[Any, Any]:
            id = asked.previous_response_id
            previous = self._read(sender, id, to_go_on=True) if id else None
            # A client sends its instructions with each turn, but the history has them already.
            had = previous.origin.instructions if previous else ""
            has = digest(asked.instructions) if asked.instructions else had
            asking.origin = attrs.evolve(asking.origin, instructions=has)
            opening = [Said("system", [asked.instructions or ""])] * (has != had)
            sent = [*opening, *map(said, items)]
            if sum(len(text) for each in sent for text in each.texts) > most:
                message = f"With the items that it refers to, it is over max_body_bytes={most}."
                raise Refusal(413, "too_large", message)
            task, history = task_and_history(sent)
            return task, _history_after(previous, history) if previous else history

        content = msgspec.json.encode([asked.instructions, asked.previous_response_id, items])
        about = {"reader": sender.reader(), "is_queued": bool(asked.background)}
        asking = Asking(self._service, request, sender, PREFIX, content, read, **about)
        return asking

    def _streamed_from_store(
        self, run: StoredRun, after: int, headers: dict[str, str] | None = None
    ) -> ASGIApp:
        return while_connected(lambda send: send_events(self._followed(run, after), send, headers))

    async def _followed(self, run: StoredRun, after: int) -> AsyncIterator[str]:
        """A stored run's stream. It stays open while a background response waits."""
        reply, tables = Reply.of(run, self._service.name), self._store._tables
        stream, is_open = Stream(reply, after), True
        open_while = OPEN if reply.is_background else ("queued", "running")

        def news() -> tuple[bool, str]:
            is_open = tables.get(run.id).status in open_while  # first, so that no piece is missed
            events = follower.news()
            pieces = (e.data for e in events if e.kind == "answer" and e.parent is None)
            return is_open, "".join(stream.write(each["at"], each["text"]) for each in pieces)

        yield stream.begin()
        try:
            follower = await run_in_threadpool(Follower, tables, run.id, 0)
            while is_open:
                is_open, text = await run_in_threadpool(news)
                yield text
                if is_open and self._service.closing.is_set():
                    return  # its client rejoins it elsewhere
                await asyncio.sleep(is_open * (_AT_WORK if follower.goes_on else _WAITING))
            last = reply.as_stored(await run_in_threadpool(self._store._stored_run, run.id))
        except Exception as error:
            last = reply.failed(safe_error(error, run.id))
        yield stream.end(last)


async def _as_it_runs(
    reply: Reply, event: Event, rest: AsyncGenerator[Event, None]
) -> AsyncIterator[str]:
    """The stream of a run that this request is doing. `event` is the run's first."""
    stream, answer, length = Stream(reply), Answer(), 0
    yield stream.begin()
    try:
        async for event in rest:
            if piece := answer.piece(event):
                yield stream.write(length, piece)
                length += len(piece)
        assert event.result is not None
        last = reply.ended(event.result)
    except Exception as error:
        last = reply.failed(safe_error(error, reply.id))
    yield stream.end(last)


def _history_after(previous: StoredRun, more: list[Message]) -> Any:
    """The history of a run, with its own turn and `more` messages."""
    if previous.row.status in ("queued", "running"):
        message = "The previous response is still in progress. Wait for it to end."
        raise Refusal(409, "busy", message, retry=True)
    turn, earlier = [message_of(previous.task)], previous.kwargs["history"]
    turn += [Message("assistant", text)] if (text := text_of(previous)) else []
    if isinstance(earlier, dict):
        return Continued(earlier[KEPT], [*turn, *more])
    return [*earlier, *turn, *more]
