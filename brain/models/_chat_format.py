"""The Chat Completions format, which most providers and the embedded engine speak."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from brain._values.attachment import Attachment
from brain._values.messages import Message, Reply, ToolSpec
from brain._values.usage import Usage
from brain.models._attachments import (
    as_base64,
    as_url,
    attachments_of,
    by_url_refused,
    cannot_take,
    content_parts,
    kind_of,
    pdf_name,
)
from brain.models._failures import broken, failure_in, refused
from brain.models._wire import (
    Json,
    OnToken,
    ReplyReader,
    echo_for,
    encode,
    read_arguments,
    read_call,
    read_count,
    sendable_arguments,
    sendable_id,
)

_MOST_LOOKS = 100  # checks of whether a tool call is complete; each parses it again


def chat_messages(messages: Sequence[Message], vendor: str, ids: str | None = None) -> list[Json]:
    """A tool's result can only be text, so its attachments follow in a user's message."""
    sent = [_message(message, vendor, ids) for message in messages]
    if not attachments_of(messages):
        return sent
    part = functools.partial(_part, vendor)
    turns: list[Json] = []
    from_tools: list[Json] = []
    for message, turn, following in zip(messages, sent, [*messages[1:], None], strict=True):
        turns.append(turn)
        if message.attachments and message.role == "user":
            turn["content"] = content_parts(message.text, message.attachments, part, "text")
        elif message.attachments:
            turn["content"] = message.text or "See the attachments below."
            source = f"From the tool call {turn['tool_call_id']}:"
            from_tools += content_parts(source, message.attachments, part, "text")
        # Nothing may come between the results of one turn's calls.
        if from_tools and (following is None or following.role != "tool"):
            turns.append({"role": "user", "content": from_tools})
            from_tools = []
    return turns


def _part(vendor: str, file: Attachment) -> Json:
    kind = kind_of(file)
    if kind == "pdf" and vendor in ("azure", "ollama"):
        other = "OpenAIResponses" if vendor == "azure" else "another provider"
        fix = f"Attach its pages as images, put its text in the task, or use {other}."
        raise cannot_take(f"The Chat Completions API of {vendor}", file, "PDF", fix)
    if kind == "pdf" and vendor == "mistral":
        return {"type": "document_url", "document_url": as_url(file)}
    takes_url = vendor != "ollama" if kind == "image" else (kind, vendor) == ("pdf", "openrouter")
    if file.url and not takes_url:
        raise by_url_refused(f"The Chat Completions API of {vendor}", file)
    if kind == "audio":
        encoding = "wav" if file.media_type == "audio/wav" else "mp3"
        return {"type": "input_audio", "input_audio": {"data": as_base64(file), "format": encoding}}
    if kind == "image" or vendor == "gemini":  # which refuses a "file"
        return {"type": "image_url", "image_url": {"url": as_url(file)}}
    return {"type": "file", "file": {"filename": pdf_name(file), "file_data": as_url(file)}}


def chat_tools(tools: Iterable[ToolSpec]) -> list[Json]:
    return [
        {
            "type": "function",
            "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
        }
        for t in tools
    ]


def _message(message: Message, vendor: str, ids: str | None) -> Json:
    sent: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        sent["tool_call_id"] = sendable_id(message.tool_call_id, ids)
    if message.tool_calls:
        sent["content"] = message.text or None
        sent["tool_calls"] = [
            {
                "id": sendable_id(call.id, ids),
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": encode(sendable_arguments(call.arguments)).decode(),
                },
            }
            for call in message.tool_calls
        ]
    if message.echo:
        sent.update(echo_for(vendor, message, "message") or {})
        extras = echo_for(vendor, message, "calls") or ()
        for call, extra in zip(sent.get("tool_calls", ()), extras, strict=False):
            if extra:
                call["extra_content"] = extra
    return sent


class _Call:
    def __init__(self) -> None:
        self.id = self.name = ""
        self.arguments: list[str] = []
        self.extra: Any = None
        self.looks = 0


class ChatReader(ReplyReader):
    """A whole message has the shape of one piece of a stream, so one reader serves both."""

    def __init__(self, vendor: str, on_token: OnToken) -> None:
        super().__init__(vendor, on_token)
        self._calls: list[_Call] = []
        self._open: dict[Any, _Call] = {}
        self._reasoning: list[str] = []
        self._details: list[list[Json]] = []
        self._refusal: list[str] = []
        self._extra: Json = {}
        self._usage: Json = {}
        self._finish: str | None = None

    def read_body(self, body: Json) -> None:
        if not body.get("choices") and not body.get("error"):
            raise ValueError("it has no choices")
        self._read(body, whole=True)

    def read_event(self, event: Json) -> None:
        self._read(event, whole=False)

    def read_done(self) -> None:
        self.ended = self.finished = True

    def _read(self, data: Json, *, whole: bool) -> None:
        if data.get("error") or data.get("object") == "error":
            raise failure_in(data)
        self._usage = data.get("usage") or (data.get("x_groq") or {}).get("usage") or self._usage
        for choice in (data.get("choices") or ())[:1]:
            if choice.get("error"):
                raise failure_in(choice)
            if finish := choice.get("finish_reason"):
                self._finish, self.ended = finish, True
                if finish in ("error", "insufficient_system_resource"):
                    raise broken(f"The provider gave up on the reply ({finish}).")
            self._read_part(choice.get("delta") or choice.get("message") or {}, whole=whole)

    def _read_part(self, part: Json, *, whole: bool) -> None:
        if isinstance(content := part.get("content"), list):
            content = "".join(p["text"] for p in content if p.get("type") == "text")
        if content:
            self._speech.add(content)
        if part.get("refusal"):
            self._refusal.append(part["refusal"])
        if part.get("reasoning_content") is not None:
            self._reasoning.append(part["reasoning_content"])
        if part.get("extra_content"):
            self._extra.update(part["extra_content"])
        for detail in part.get("reasoning_details") or ():
            if not whole and self._details and _continues(self._details[-1][0], detail):
                self._details[-1].append(detail)
            else:
                self._details.append([detail])
        for fragment in part.get("tool_calls") or ():
            self._read_call(fragment, whole=whole)

    def _read_call(self, fragment: Json, *, whole: bool) -> None:
        index, function = fragment.get("index"), fragment.get("function") or {}
        call = None if whole else self._open.get(index)
        if call is None or _starts_another(call, fragment.get("id"), function):
            call = self._open[index] = _Call()
            self._calls.append(call)
        call.id = call.id or fragment.get("id") or ""
        call.name = call.name or function.get("name") or ""
        call.extra = fragment.get("extra_content") or call.extra
        if piece := function.get("arguments"):
            call.arguments.append(piece if isinstance(piece, str) else encode(piece).decode())

    def result(self) -> Reply:
        if self._refusal or (self._finish or "").startswith("content_filter"):
            raise refused("".join(self._refusal))
        return Reply(
            self._speech.finish(),
            [read_call(c.name, "".join(c.arguments), c.id) for c in self._calls],
            usage=self.usage(),
            cut_off=self._finish in ("length", "model_length"),
            echo=self._echo(),
        )

    def usage(self) -> Usage:
        return _usage(self._usage)

    def _echo(self) -> Json | None:
        message: Json = {}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._details:
            message["reasoning_details"] = [_joined(pieces) for pieces in self._details]
        if self._extra:
            message["extra_content"] = self._extra
        echo: Json = {"message": message} if message else {}
        if any(call.extra for call in self._calls):
            echo["calls"] = [call.extra for call in self._calls]
        return {self._vendor: echo} if echo else None


def _starts_another(call: _Call, id: str | None, function: Json) -> bool:
    """Some servers give every call the same index, and some give no ids either."""
    name, piece = function.get("name"), function.get("arguments")
    if id and call.id:
        return id != call.id
    if not (name and call.name):
        return False
    if name != call.name:
        return True
    opens = not isinstance(piece, str) or piece.lstrip()[:1] in ("", "{")
    if not (opens and call.arguments) or call.looks == _MOST_LOOKS:
        return False
    if not call.arguments[-1].rstrip().endswith("}"):
        return False
    call.looks += 1
    return isinstance(read_arguments("".join(call.arguments)), dict)


def _continues(first: Json, detail: Json) -> bool:
    same = all(first.get(key) == detail.get(key) for key in ("type", "index"))
    return same and detail.get("type") in ("reasoning.text", "reasoning.summary")


def _joined(pieces: list[Json]) -> Json:
    """A streamed piece of reasoning as it would have come whole, which its signature covers."""
    whole = dict(pieces[0])
    for piece in pieces[1:]:
        whole.update({key: value for key, value in piece.items() if value})
    for key in "text", "summary":
        if len(pieces) > 1 and key in whole:
            whole[key] = "".join(piece.get(key) or "" for piece in pieces)
    return whole


def _usage(usage: Json) -> Usage:
    prompt, said = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    # Gemini and xAI leave reasoning out of the completion, but not out of the total.
    output = max(said, (usage.get("total_tokens") or 0) - prompt)
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    cost: Any = usage.get("cost")  # OpenRouter says what it charged
    charged = isinstance(cost, int | float) and 0 <= cost < math.inf and not usage.get("is_byok")
    return Usage(
        input_tokens=read_count(prompt),
        output_tokens=read_count(output),
        usd=float(cost) if charged else None,
        cached_tokens=read_count(cached or usage.get("prompt_cache_hit_tokens")),
        reasoning_tokens=read_count(reasoning or output - said),
    )
