"""The route that serves the pattern over AG-UI, the protocol of agent front ends.

A client gets the answer, and the names of steps and tools. The rule: it sees and answers a question
only if the app says that it may, and then cannot allow more than that question asks.
"""

from __future__ import annotations

import datetime
import functools
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp

from brain._runtime.dispatch import Resumption
from brain._runtime.events import Answer, Event, Start
from brain._runtime.ledger import outcome_questions
from brain._runtime.people import checked
from brain._runtime.record import has_expired
from brain._runtime.result import open_waits
from brain._values.plain import digest, snapshot, to_plain
from brain.authoring import PatternResult
from brain.errors import ConfigError
from brain.serving._asking import Asking, Sender, attempted, may_be_retried, not_found, reply_text
from brain.serving._http import Json, Refusal, bad_body, event_text, read_json, safe_error
from brain.serving._messages import (
    Said,
    TextPart,
    check_size,
    naming_ignored,
    said_in,
    task_and_history,
)
from brain.serving._service import Service, call_given
from brain.stores._stored_run import StoredRun

_SPOKEN = ("system", "developer", "user", "assistant")
_WRAPPERS = 2  # the Runner and the Chat around the pattern, which are no steps of its own


class _Source(msgspec.Struct):
    type: Literal["data", "url"]
    value: str


class _Image(msgspec.Struct, tag="image"):
    source: _Source

    @property
    def url(self) -> str:
        return ("data:;base64," if self.source.type == "data" else "") + self.source.value


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "activity", "reasoning"]
    content: str | list[TextPart | _Image] | Json | None = None

    def said(self) -> Said:
        if isinstance(self.content, dict):
            raise bad_body(f"the content of a message of the {self.role} must be text or a list")
        return said_in(self.role, self.content)


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Input(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[_Message]
    resume: list[_Resume] | None = None
    tools: Any = None
    state: Any = None
    context: Any = None
    forwarded_props: Any = None

    def said(self) -> list[Said]:
        """A client sends back the tool calls that it was told of, which say nothing.

        With `resume`, it also has what had been answered before the pause.
        """
        check_size(max(len(self.messages), len(self.resume or ())))
        sent = [each.said() for each in self.messages if each.role in _SPOKEN]
        while self.resume and sent and sent[-1].role == "assistant":
            sent.pop()
        return [each for each in sent if each.role != "assistant" or any(each.texts)]

    def ignored(self) -> list[str]:
        fields = {"tools": self.tools, "state": self.state, "context": self.context}
        return [k for k, v in (fields | {"forwardedProps": self.forwarded_props}).items() if v]


async def run(service: Service, request: Request) -> ASGIApp:
    given = await read_json(request, _Input, service.max_body_bytes)
    sent, sender = given.said(), await Sender.of(service, request)
    content = msgspec.json.encode([given.thread_id, sent])
    users = [each for each in sent if each.role == "user"]
    about = {"reader": sender.reader(given.thread_id), "user_messages": len(users)}
    start: Start = Asking(sender, "agui-", content, lambda: task_and_history(sent), **about)
    if given.resume and (paused := await run_in_threadpool(_interrupted_run, sender, given)):
        said = await _resumption(sender, given, paused)
        if not _has_moved_on(paused, users):
            start = _resuming(sender, paused.id, said)
        elif said.answers:
            await service.clients.detach(_resuming(sender, paused.id, said))
    write = functools.partial(_events, service, given, await request.body())
    return service.clients.stream(start, write, naming_ignored(given.ignored()))


def _resuming(sender: Sender, run_id: str, said: Resumption) -> Start:
    resume = functools.partial(sender.service.chatting._resume, run_id, said, sender.context)
    return lambda scope: attempted(resume, scope, lambda: run_id)


def _interrupted_run(sender: Sender, given: _Input) -> StoredRun | None:
    """The run that `resume` is about. A client may give up on one that is gone."""
    entries = given.resume or ()
    if len(ids := {each.interrupt_id.partition(":")[0] for each in entries}) > 1:
        raise bad_body("resume must answer the interrupts of one run")
    try:
        return sender.own_run(ids.pop(), given.thread_id)
    except Refusal:
        if any(each.status == "resolved" for each in entries):
            raise
        return None


async def _resumption(sender: Sender, given: _Input, run: StoredRun) -> Resumption:
    """The client's decisions on the run's open questions."""
    entries = {each.interrupt_id: each for each in given.resume or ()}
    is_open = {each["id"] for each in run.pending()}
    own = await _answerable(sender.service, run.result())
    answers: Json = {}
    for interrupt, entry in entries.items():
        id = interrupt.partition(":")[2]
        if id in own and not has_expired(own[id], time.time()):
            answers |= _decision(own[id], entry)
        elif id in is_open and id not in own and entry.status == "resolved":
            message = "This is for a reviewer to decide. To look again, send it as cancelled."
            raise Refusal(403, "not_yours_to_answer", message)
        elif id and id not in is_open and id not in run.decisions:
            raise not_found(interrupt)
    by = "the client" if sender.user is None else f"the client ({sender.user})"
    return Resumption(answers=answers, by=by, retry_failed=may_be_retried(run))


async def _answerable(service: Service, result: PatternResult) -> dict[str, Json]:
    """The open questions that the client may answer. What became of an effect is never one."""
    outcomes, may_answer = outcome_questions(open_waits(result.trace)), service.client_may_answer
    asked = [each for each in result.pending if each["id"] not in outcomes]
    return {each["id"]: each for each in asked if await call_given(may_answer, snapshot(each))}


async def _events(
    service: Service, given: _Input, body: bytes, event: Event, rest: AsyncIterator[Event]
) -> AsyncIterator[str]:
    """The stream of one request. `event` is the run's first."""
    ids = {"threadId": given.thread_id, "runId": given.run_id}
    stream = _Stream(digest(event.run_id, given.run_id))
    yield _event("RUN_STARTED", **ids)
    try:
        async for event in rest:
            yield "".join(stream.write(event))
        result = event.result
        assert result is not None
        outcome: Json = {"type": "success"}
        if result.suspended:
            outcome = {"type": "interrupt", "interrupts": await _interrupts(service, result)}
        yield "".join(stream.end(result, body))
    except Exception as error:
        failure = safe_error(error, event.run_id)
        yield _event("RUN_ERROR", message=failure.detail, code=getattr(failure, "code", "error"))
    else:
        yield _event("RUN_FINISHED", **ids, outcome=outcome, metadata={"run": result.run_id})


async def _interrupts(service: Service, result: PatternResult) -> list[Json]:
    own = await _answerable(service, result)
    closed = {"reason": "review", "message": reply_text(result)}
    interrupts = [
        {"id": f"{result.run_id}:{id}", **(_opened(own[id]) if id in own else closed)}
        for id in (question["id"] for question in result.pending)
    ]
    return interrupts or [{"id": f"{result.run_id}:", "reason": "waiting"}]


def _has_moved_on(run: StoredRun, users: list[Said]) -> bool:
    """Whether the user has written another message since the one that began this run."""
    is_other = bool(users) and "\n\n".join(users[-1].texts).strip() != run.task.strip()
    return is_other or len(users) > run.origin.user_messages


def _choices(question: Json) -> Json | None:
    """The app has seen only this call, so its client may neither change it nor allow later ones."""
    return {"approve": None, "reject": None} if "tool" in question else question.get("choices")


def _opened(question: Json) -> Json:
    """An interrupt that shows its question."""
    choices = _choices(question)
    shown = {"reason": "confirmation" if choices else "input_required"}
    shown["message"] = question["question"]
    if "expires_at" in question:
        expires = datetime.datetime.fromtimestamp(min(question["expires_at"], 2e11), datetime.UTC)
        shown["expiresAt"] = expires.isoformat()
    return {**shown, "metadata": {"draft": to_plain(question["draft"]), "choices": choices}}


def _decision(question: Json, entry: _Resume) -> Json:
    """The decision by its question's id. To cancel is to reject, where that is a choice."""
    choices, payload = _choices(question), entry.payload
    if entry.status == "cancelled":
        return {question["id"]: "reject"} if (choices or {}).get("reject", "") is None else {}
    approved = payload.get("approved") if isinstance(payload, dict) else payload
    if choices and isinstance(approved, bool):
        if isinstance(payload, dict) and len(payload) > 1:
            raise bad_body("a payload with approved can have nothing else")
        payload = "approve" if approved else "reject"
    if payload is None or (isinstance(payload, str) and not payload.strip()):
        raise bad_body("a resolved interrupt needs a payload")
    try:
        return {question["id"]: checked({**question, "choices": choices}, payload)}
    except ConfigError as error:
        raise bad_body(error) from None


def _event(kind: str, **fields: Any) -> str:
    return event_text({"type": kind, **fields})


class _Stream:
    """Turns a run's events into those of AG-UI."""

    def __init__(self, message_id: str) -> None:
        self._answer, self._message, self._has_spoken = Answer(), {"messageId": message_id}, False
        self._steps = Counter[str]()  # a client allows only one step of a name at a time

    def write(self, event: Event) -> Iterator[str]:
        if piece := self._answer.piece(event):
            yield from self._say(piece)
        elif (span := event.span) is None or event.parent is None:
            return
        elif span.kind == "tool" and event.kind in ("tool_call", "tool_result"):
            call = {"toolCallId": digest(event.run_id, event.call_id, round(span.start * 1e6))}
            if event.kind == "tool_result":  # without one, a client would call the tool itself
                yield _event("TOOL_CALL_RESULT", **call, messageId=digest(call), content="")
            elif not span._is_resumed:
                yield _event("TOOL_CALL_START", **call, toolCallName=span.name)
                yield _event("TOOL_CALL_ARGS", **call, delta="{}")
                yield _event("TOOL_CALL_END", **call)
        elif span.kind == "pattern" and len(event.path) > _WRAPPERS:
            before = self._steps[span.name]
            self._steps[span.name] += {"start": 1, "end": -1}.get(event.kind, 0)
            if bool(before) != bool(self._steps[span.name]):
                yield _event("STEP_FINISHED" if before else "STEP_STARTED", stepName=span.name)

    def end(self, result: PatternResult, body: bytes) -> Iterator[str]:
        """The last events. `body` is that of the request."""
        rest = self._answer.rest(result) if result.ok or result.suspended else reply_text(result)
        if rest:
            yield from self._say(rest)
        if self._has_spoken:
            yield _event("TEXT_MESSAGE_END", **self._message)
        if self._answer.went_past(result):  # only a snapshot can take back what a client shows
            answer = {
                "id": self._message["messageId"],
                "role": "assistant",
                "content": result.answer,
            }
            sent = json.loads(body.decode(errors="replace"))["messages"]
            yield _event("MESSAGES_SNAPSHOT", messages=[*sent, answer])
        for name in +self._steps:
            yield _event("STEP_FINISHED", stepName=name)

    def _say(self, text: str) -> Iterator[str]:
        if not self._has_spoken:
            self._has_spoken = True
            yield _event("TEXT_MESSAGE_START", **self._message, role="assistant")
        yield _event("TEXT_MESSAGE_CONTENT", **self._message, delta=text)
