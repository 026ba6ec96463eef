"""The routes that serve the pattern as a model of OpenAI's Responses API.

A response is a run, and has its id. So any process can give it back, go on from it or stream it.
Two rules hold. Only its sender may, and to anyone else it does not exist. And a stream's events
depend only on the pieces of the answer, so that those which are read from a store have the same
`sequence_number` in every process. A background run stores its text every tenth of a second.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import time
from collections.abc import AsyncIterator
from typing import Any, Literal, NamedTuple

import attrs
import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from brain._runtime.events import Answer, Event
from brain._values.plain import digest
from brain.authoring import Message, PatternResult
from brain.display._clients import status_of
from brain.memory._timeline import KEPT, Continued
from brain.serving._asking import OPEN, Asking, Sender, not_found, reply_text
from brain.serving._http import (
    Headers,
    Json,
    Refusal,
    converted,
    event_text,
    json_response,
    safe_error,
    send_events,
    while_connected,
)
from brain.serving._messages import (
    OpenAIBody,
    Said,
    check_size,
    message_of,
    naming_ignored,
    read_body,
    task_and_history,
    unsupported,
)
from brain.serving._service import Service
from brain.stores._following import Follower
from brain.stores._stored_run import StoredRun

_RESPONSE, _ITEM = "resp_", "msg_"  # how their ids begin
_OPENING_EVENTS = 2  # those that every stream begins with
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
    format: Json | None = None
    verbosity: str | None = None


class _Create(OpenAIBody):
    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    background: bool | None = None
    text: _Text | None = None

    def items(self) -> tuple[list[_Message | _Reference], list[str]]:
        """Its input, and the kinds of what is left out of that."""
        if isinstance(self.input, str):
            return [_Message("user", content=self.input)], []
        check_size(len(self.input))
        left_out = [item["type"] for item in self.input if item.get("type") in _LEFT_OUT]
        kept = (item for item in self.input if item.get("type") not in _LEFT_OUT)
        return [_item(item) for item in kept], left_out


def _item(item: Json) -> _Message | _Reference:
    is_reference = "role" not in item and "id" in item
    return converted(item, _Reference) if is_reference else converted(item, _Message)


async def create(service: Service, request: Request) -> ASGIApp:
    asked, ignored = await read_body(request, _Create, service.max_body_bytes)
    if asked.text and asked.text.format not in (None, {"type": "text"}):
        raise unsupported("text.format")
    items, left_out = asked.items()
    has_verbosity = bool(asked.text and asked.text.verbosity)
    headers = naming_ignored(ignored + left_out + ["text.verbosity"] * has_verbosity)
    sender = await Sender.of(service, request, asked.user or asked.safety_identifier)
    asking = _asking(sender, asked, items)

    def reply() -> _Reply:
        return _Reply(asking.run_id, int(time.time()), service.name)

    def whole(result: PatternResult) -> Json:
        reply_text(result)  # it raises for a failure, which is then an HTTP error
        return reply().ended(result)

    if asked.background:
        await service.clients.detach(asking)
        run = await run_in_threadpool(service.store._stored_run, asking.run_id)
        if asked.stream:
            return while_connected(lambda send: send_events(_followed(service, run), send, headers))
        return _as_stored(service, run, headers)
    if asked.stream:
        return service.clients.stream(asking, lambda *run: _as_it_runs(reply(), *run), headers)
    return service.clients.respond(asking, whole, headers)


async def retrieve(service: Service, request: Request) -> ASGIApp:
    run, query = await _requested_run(service, request), request.query_params
    if query.get("stream", "").lower() != "true":
        return _as_stored(service, run)
    after = query.get("starting_after")
    if after is not None and not (after.isascii() and after.isdecimal() and len(after) < 16):
        raise Refusal(400, "bad_request", "starting_after must be an event's sequence_number.")
    if int(after or 0) >= _OPENING_EVENTS and not run.origin.is_background:
        message = (
            "Only a response with background=true keeps the pieces of its stream. Leave out "
            "starting_after to stream this one from its start."
        )
        raise Refusal(400, "bad_request", message)
    events = _followed(service, run, int(after or -1))
    return while_connected(lambda send: send_events(events, send, None))


async def cancel(service: Service, request: Request) -> Response:
    run = await _requested_run(service, request)
    await run_in_threadpool(service.store.cancel, run.id)
    run.row = await run_in_threadpool(service.store._row, run.id)
    return _as_stored(service, run if run.is_cancelled else await run_in_threadpool(run.read))


def _as_stored(service: Service, run: StoredRun, headers: Headers = None) -> Response:
    return json_response(_Reply.of(run, service.name).as_stored(run), 200, headers)


async def _requested_run(service: Service, request: Request) -> StoredRun:
    sender = await Sender.of(service, request)
    return await run_in_threadpool(_own_response, sender, request.path_params["id"])


def _own_response(sender: Sender, id: str, *, to_go_on: bool = False) -> StoredRun:
    run = sender.own_run(id)
    if not id.startswith(_RESPONSE) or (to_go_on and run.origin.client != sender.client):
        raise not_found(id)
    return run


def _asking(sender: Sender, asked: _Create, items: list[_Message | _Reference]) -> Asking:
    answers, most = dict[str, Said](), sender.service.max_body_bytes

    def said(item: _Message | _Reference) -> Said:
        if isinstance(item, _Message):
            return item.said()
        id = _RESPONSE + item.id.removeprefix(_ITEM).partition(".")[0]
        if id not in answers:
            answers[id] = Said("assistant", [_text_of(_own_response(sender, id, to_go_on=True))])
        return answers[id]

    def read() -> tuple[Any, Any]:
        id = asked.previous_response_id
        previous = _own_response(sender, id, to_go_on=True) if id else None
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
    asking = Asking(sender, _RESPONSE, content, read, **about)
    return asking


async def _followed(service: Service, run: StoredRun, after: int = -1) -> AsyncIterator[str]:
    """A stored run's stream. It stays open while a background response waits."""
    reply, tables = _Reply.of(run, service.name), service.store._tables
    stream, is_open = _Stream(reply, after), True
    open_while = OPEN if reply.is_background else ("queued", "running")

    def news() -> tuple[bool, str]:
        is_open = tables.get(run.id).status in open_while  # first, so that no piece is missed
        pieces = (e.data for e in follower.news() if e.kind == "answer" and e.parent is None)
        return is_open, "".join(stream.write(each["at"], each["text"]) for each in pieces)

    yield stream.begin()
    try:
        follower = await run_in_threadpool(Follower, tables, run.id, 0)
        while is_open:
            is_open, text = await run_in_threadpool(news)
            yield text
            if is_open and service.closing.is_set():
                return  # its client rejoins it elsewhere
            await asyncio.sleep(is_open * (_AT_WORK if follower.goes_on else _WAITING))
        last = reply.as_stored(await run_in_threadpool(service.store._stored_run, run.id))
    except Exception as error:
        last = reply.failed(safe_error(error, run.id))
    yield stream.end(last)


async def _as_it_runs(
    reply: _Reply, event: Event, rest: AsyncIterator[Event]
) -> AsyncIterator[str]:
    """The stream of a run that this request is doing. `event` is the run's first."""
    stream, answer, length = _Stream(reply), Answer(), 0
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
    turn += [Message("assistant", text)] if (text := _text_of(previous)) else []
    if isinstance(earlier, dict):
        return Continued(earlier[KEPT], [*turn, *more])
    return [*earlier, *turn, *more]


class _Reply(NamedTuple):
    """Makes the response objects of one run."""

    id: str
    created: int
    model: str
    is_background: bool = False

    @classmethod
    def of(cls, run: StoredRun, model: str) -> _Reply:
        return cls(run.id, int(run.row.created), model, run.origin.is_background)

    def with_status(self, status: str, **fields: Any) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "status": status}
        about = {"model": self.model, "background": self.is_background, "output": [], "usage": None}
        tools = {"tools": [], "tool_choice": "none", "parallel_tool_calls": False}
        return {**head, **about, **tools, "error": None, "incomplete_details": None, **fields}

    def as_stored(self, run: StoredRun) -> Json:
        """A background response is in progress while it waits. Any other has a note of that."""
        status = "cancelled" if run.is_cancelled else run.row.status
        if status in ("queued", "running") or (status == "suspended" and self.is_background):
            shown = "queued" if status == "queued" and run.root is None else "in_progress"
            return self.with_status(shown, run_status=status)
        return self.with_status(status) if status == "cancelled" else self.ended(run.result())

    def ended(self, result: PatternResult) -> Json:
        about: Json = {"run_status": (status := status_of(result)), "usage": _usage(result)}
        if status == "cancelled":
            return self.with_status(status, **about)
        try:
            about["output"] = [self.message(reply_text(result))]
        except Refusal as refusal:
            return self.failed(refusal) | about
        if status == "blocked":
            about["incomplete_details"] = {"reason": "content_filter"}
        return self.with_status("incomplete" if status == "blocked" else "completed", **about)

    def failed(self, error: HTTPException) -> Json:
        code = "rate_limit_exceeded" if error.status_code == 429 else "server_error"
        failure = {"code": code, "message": error.detail, "should_retry": False}
        return self.with_status("failed", error=failure)

    def message(self, text: str | None, status: str = "completed", index: int = 0) -> Json:
        id = _ITEM + self.id.removeprefix(_RESPONSE) + (f".{index}" if index else "")
        item = {"id": id, "type": "message", "role": "assistant", "status": status}
        return {**item, "content": [] if text is None else [_part(text)]}


def _text_of(run: StoredRun) -> str:
    """What its client is told of a stored run, or "" if that is an error."""
    with contextlib.suppress(Refusal):
        return reply_text(run.result())
    return ""


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(result: PatternResult) -> Json:
    usage = result.usage
    cache = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.tokens,
        "input_tokens_details": cache,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class _Stream:
    """Makes the events of one response, as text, and leaves out those up to the number `after`."""

    def __init__(self, reply: _Reply, after: int = -1) -> None:
        self._reply, self._after, self._number = reply, after, -1
        self._index, self._sent = -1, io.StringIO()  # which message is open, and its text so far
        self._place: Json = {}

    def begin(self) -> str:
        response = self._reply.with_status("in_progress")
        return "".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def write(self, at: int, text: str) -> str:
        """A piece of the answer, and where it goes.

        After a crash a model writes its answer again. What has been sent is not sent twice, but
        once the two differ, the first message is ended as incomplete and another begins.
        """
        opening = self._open() if self._index < 0 else ""
        self._sent.seek(at)
        if not text.startswith(repeated := self._sent.read(len(text))):
            return self._begin_again(self._sent.getvalue()[:at] + text)
        self._sent.write(new := text[len(repeated) :])
        delta = new and self._event("output_text.delta", delta=new, logprobs=[], **self._place)
        return opening + delta

    def end(self, response: Json) -> str:
        """The rest of the stream of a response that has ended so."""
        if response["output"]:
            text = response["output"][0]["content"][0]["text"]
            is_rest = text.startswith(self._sent.getvalue())
            events = self.write(0, text) if is_rest else self._begin_again(text)
            events += self._close("completed")
            response = {**response, "output": [self._reply.message(text, index=self._index)]}
        else:
            events = self._close("incomplete") if self._index >= 0 else ""
        kind = response["status"] if response["status"] in ("completed", "failed") else "incomplete"
        return events + self._event(kind, response=response)

    def _begin_again(self, text: str) -> str:
        return self._close("incomplete") + self._open() + self.write(0, text)

    def _open(self) -> str:
        self._index, self._sent = self._index + 1, io.StringIO(newline="")
        item = self._reply.message(None, "in_progress", self._index)
        self._place = {"item_id": item["id"], "output_index": self._index, "content_index": 0}
        added = self._event("output_item.added", item=item, output_index=self._index)
        return added + self._event("content_part.added", part=_part(""), **self._place)

    def _close(self, status: str) -> str:
        item = self._reply.message(text := self._sent.getvalue(), status, self._index)
        return (
            self._event("output_text.done", text=text, logprobs=[], **self._place)
            + self._event("content_part.done", part=_part(text), **self._place)
            + self._event("output_item.done", item=item, output_index=self._index)
        )

    def _event(self, kind: str, **fields: Any) -> str:
        self._number += 1
        if self._number <= self._after:
            return ""
        data = {"type": f"response.{kind}", "sequence_number": self._number, **fields}
        return event_text(data, data["type"])
