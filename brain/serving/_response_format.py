"""A run in the form of OpenAI's Responses API: as a response, and as the events of its stream.

The rule: a stream's events depend only on the pieces of the answer, so that those which are read
from a store have the same `sequence_number` in every process.
"""

from __future__ import annotations

import contextlib
import io
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from brain.authoring import PatternResult
from brain.display._clients import status_of
from brain.serving._asking import told
from brain.serving._http import Refusal, event_text
from brain.stores._stored_run import StoredRun

PREFIX, _ITEM = "resp_", "msg_"
Json = dict[str, Any]


class Reply(NamedTuple):
    """Makes the response objects of one run."""

    id: str
    created: int
    model: str
    is_background: bool = False

    @classmethod
    def of(cls, run: StoredRun, model: str) -> Reply:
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
            about["output"] = [self.message(told(result))]
        except Refusal as refusal:
            return self.failed(refusal) | about
        if status == "blocked":
            about["incomplete_details"] = {"reason": "content_filter"}
        return self.with_status("incomplete" if status == "blocked" else "completed", **about)

    def failed(self, error: HTTPException) -> Json:
        code = "rate_limit_exceeded" if error.status_code == 429 else "server_error"
        told = {"code": code, "message": error.detail, "should_retry": False}
        return self.with_status("failed", error=told)

    def message(self, text: str | None, status: str = "completed", index: int = 0) -> Json:
        id = _ITEM + self.id.removeprefix(PREFIX) + (f".{index}" if index else "")
        item = {"id": id, "type": "message", "role": "assistant", "status": status}
        return {**item, "content": [] if text is None else [_part(text)]}


def run_of_item(id: str) -> str:
    """The id of the run that a message of this id came from."""
    return PREFIX + id.removeprefix(_ITEM).partition(".")[0]


def text_of(run: StoredRun) -> str:
    """What its client is told of a stored run, or "" if that is an error."""
    with contextlib.suppress(Refusal):
        return told(run.result())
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


class Stream:
    """Makes the events of one response, as text, and leaves out those up to the number `after`."""

    OPENING_EVENTS = 2

    def __init__(self, reply: Reply, after: int = -1) -> None:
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
