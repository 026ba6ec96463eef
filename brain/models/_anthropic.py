"""A model behind Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import ClassVar

import attrs

from brain._values.attachment import Attachment
from brain._values.messages import Message, Reply, Request
from brain._values.usage import Usage
from brain.errors import ModelError
from brain.models._attachments import as_base64, cannot_take, content_parts, kind_of
from brain.models._failures import Failure, failure_in, refused
from brain.models._hosted import HostedModel
from brain.models._schemas import closed, in_words
from brain.models._wire import (
    Json,
    OnToken,
    ReplyReader,
    cut_up,
    echo_for,
    read_arguments,
    read_call,
    read_count,
    sendable_arguments,
    sendable_id,
)

_MAX_TOKENS = 8192
_MAX_PAUSES = 10
_IDS = "[a-zA-Z0-9_-]+"
_GROWING = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class Anthropic(HostedModel):
    """A model on the Messages API. That needs a `max_tokens`, which is 8192 by default.

    >>> Anthropic("claude-haiku-4-5", max_tokens=1000)
    Anthropic('claude-haiku-4-5', provider='anthropic')
    """

    _home = "anthropic"
    _path = "/messages"
    _key_header = "x-api-key"
    _headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}

    def complete(self, request: Request) -> Reply:
        """Answer one request. A turn that the provider pauses is sent back until it is whole."""
        vendor, reply = self._vendor(), super().complete(request)
        for _ in range(_MAX_PAUSES):
            if not echo_for(vendor, reply.message, "paused"):
                return reply
            so_far = attrs.evolve(request, messages=(*request.messages, reply.message))
            reply = _continued(reply, super().complete(so_far), vendor)
        raise ModelError(f"The provider paused one turn {_MAX_PAUSES} times without ending it.")

    def _body(self, request: Request, vendor: str) -> Json:
        turns = _turns(request.messages, vendor)
        system = [m.text for m in request.messages if m.role == "system" and m.text.strip()]
        body: Json = {"max_tokens": self.max_tokens or _MAX_TOKENS, "messages": turns}
        if request.tools:
            body["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in request.tools
            ]
            if request.must_answer:
                body["tool_choice"] = {"type": "none"}
        if request.output is not None:
            if schema := closed(request.output, strict=False):
                body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
            if not schema or self._row.prefix != "anthropic":  # a compatible server may ignore it
                can_call = bool(request.tools) and not request.must_answer
                system.append(in_words(request.output, beside_tools=can_call))
        if system:
            body["system"] = "\n\n".join(system)
        return body

    def _reader(self, request: Request, vendor: str, on_token: OnToken) -> _MessagesReader:
        return _MessagesReader(vendor, on_token)


def _turns(messages: Iterable[Message], vendor: str) -> list[Json]:
    """Roles alternate, and a user's turn opens with the results of the calls before it."""
    turns: list[Json] = []
    for message in messages:
        if message.role == "system" or not (blocks := _blocks(message, vendor)):
            continue
        role = "assistant" if message.role == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": blocks})
            continue
        turns[-1]["content"] += blocks
        if message.role == "tool":
            turns[-1]["content"].sort(key=lambda block: block["type"] != "tool_result")
    return turns


def _blocks(message: Message, vendor: str) -> list[Json]:
    files = message.attachments
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": sendable_id(message.tool_call_id, _IDS)}
        text = message.text or ("The tool failed." if message.is_error else "")
        content = content_parts(text, files, _attachment_block, "text") if files else text
        return [{**result, "content": content, "is_error": message.is_error}]
    if files:
        return content_parts(message.text, files, _attachment_block, "text")
    if message.role == "user":  # a blank text is refused
        return [{"type": "text", "text": message.text if message.text.strip() else "(empty)"}]
    outline = _outline_of(message, vendor)
    texts = cut_up(message.text, [block["text"] for block in outline if block["type"] == "text"])
    if texts is None or sum(b["type"] == "tool_use" for b in outline) != len(message.tool_calls):
        # The turn has been edited. Its thinking is still wanted back.
        thinking = [block for block in outline if block["type"].endswith("thinking")]
        outline, texts = [*thinking, *_plain_outline(message)], [message.text]
    next_text, next_call, blocks = iter(texts), iter(message.tool_calls), []
    for block in outline:
        if block["type"] == "text":
            block = {**block, "text": next(next_text)}
        elif block["type"] == "tool_use":
            call = next(next_call)
            use = {"id": sendable_id(call.id, _IDS), "name": call.name}
            block = {**block, **use, "input": sendable_arguments(call.arguments)}
        if block["type"] != "text" or block["text"].strip():
            blocks.append(block)
    return blocks


def _attachment_block(file: Attachment) -> Json:
    if (kind := kind_of(file)) == "audio":
        fix = "Put a transcript in the task, or use a model that takes audio."
        raise cannot_take("The Messages API", file, "audio", fix)
    if file.url:
        source = {"type": "url", "url": file.url}
    else:
        source = {"type": "base64", "media_type": file.media_type, "data": as_base64(file)}
    if kind == "image":
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **({"title": file.name} if file.name else {})}


def _outline_of(message: Message, vendor: str) -> list[Json]:
    """A turn's blocks without what the turn holds anyway: a text is its length, a call a mark."""
    return echo_for(vendor, message, "blocks") or _plain_outline(message)


def _plain_outline(message: Message) -> list[Json]:
    calls = [{"type": "tool_use"} for _ in message.tool_calls]
    return [{"type": "text", "text": len(message.text)}, *calls]


def _continued(first: Reply, rest: Reply, vendor: str) -> Reply:
    blocks = [*_outline_of(first.message, vendor), *_outline_of(rest.message, vendor)]
    paused = {"paused": True} if echo_for(vendor, rest.message, "paused") else {}
    return Reply(
        first.text + rest.text,
        first.tool_calls + rest.tool_calls,
        usage=first.usage + rest.usage,
        cut_off=rest.cut_off,
        echo={vendor: {"blocks": blocks, **paused}},
    )


class _MessagesReader(ReplyReader):
    def __init__(self, vendor: str, on_token: OnToken) -> None:
        super().__init__(vendor, on_token)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._usage: Json = {}
        self._stop: Json = {}

    def read_body(self, body: Json) -> None:
        if body.get("error"):
            raise failure_in(body)
        self._stop, self._usage = body, body.get("usage") or {}
        self._check_stop()
        for index, block in enumerate(body["content"]):
            self._start(index, block)

    def read_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if field := _GROWING.get(delta.get("type")):
                self._pieces.setdefault((event["index"], field), []).append(delta[field])
                if field == "text":
                    self._speech.add(delta[field])
        elif kind == "content_block_start":
            self._start(event["index"], event["content_block"])
        elif kind == "message_start":
            self._usage = event["message"].get("usage") or {}
        elif kind == "message_delta":
            self._stop = event.get("delta") or self._stop
            counts = event.get("usage") or {}
            self._usage.update({key: count for key, count in counts.items() if count is not None})
        elif kind == "message_stop":
            self._check_stop()
            self.ended = self.finished = True
        elif kind == "error" or event.get("error"):
            raise failure_in(event)

    def _start(self, index: int, block: Json) -> None:
        if not isinstance(block["type"], str):
            raise TypeError("a block's type is not text")
        self._blocks[index] = block
        if block["type"] == "text":
            self._speech.add(block.setdefault("text", ""))

    def _check_stop(self) -> None:
        if self._stop.get("stop_reason") == "refusal":
            raise refused((self._stop.get("stop_details") or {}).get("explanation") or "")
        if self._stop.get("stop_reason") == "schema_enforcement_failed":
            unusable = ModelError("The provider could not hold the reply to the output schema.")
            raise Failure(unusable)

    def result(self) -> Reply:
        for (index, field), pieces in self._pieces.items():
            block = self._blocks.setdefault(index, {"type": field})
            if field != "partial_json":
                block[field] = (block.get(field) or "") + "".join(pieces)
            elif any(pieces):
                block["input"] = read_arguments("".join(pieces))
        blocks, reason = list(self._blocks.values()), self._stop.get("stop_reason")
        return Reply(
            self._speech.finish(),
            [
                read_call(block["name"], block.get("input"), block.get("id"))
                for block in blocks
                if block["type"] == "tool_use"
            ],
            usage=self.usage(),
            cut_off=reason in ("max_tokens", "model_context_window_exceeded"),
            echo=self._echo(blocks, paused=reason == "pause_turn"),
        )

    def _echo(self, blocks: list[Json], *, paused: bool) -> Json | None:
        if not paused and all(block["type"] in ("text", "tool_use") for block in blocks):
            return None
        outline = []
        for block in blocks:
            if block["type"] == "text":
                block = {**block, "text": len(block["text"])}
            outline.append({"type": "tool_use"} if block["type"] == "tool_use" else block)
        return {self._vendor: {"blocks": outline, **({"paused": True} if paused else {})}}

    def usage(self) -> Usage:
        usage = self._usage
        cached = read_count(usage.get("cache_read_input_tokens"))
        written = read_count(usage.get("cache_creation_input_tokens"))
        thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens")
        return Usage(
            input_tokens=read_count(usage.get("input_tokens")) + cached + written,
            output_tokens=read_count(usage.get("output_tokens")),
            usd=None,
            cached_tokens=cached,
            cache_write_tokens=written,
            reasoning_tokens=read_count(thinking),
        )
