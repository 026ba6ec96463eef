"""What Chat Completions and Responses ask for in the same way.

A model behind OpenAI's Responses API.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from brain._values.attachment import Attachment
from brain._values.messages import Message, Reply, Request, ToolCall
from brain._values.usage import Usage
from brain.models._failures import broken, failure_in, refused
from brain.models._hosted import HostedModel
from brain.models._schemas import closed, in_words
from brain.models._wire import (
    Json,
    OnToken,
    ReplyReader,
    as_url,
    by_url_refused,
    cannot_take,
    content_parts,
    cut_up,
    echo_for,
    encode,
    kind_of,
    pdf_name,
    read_calls,
    read_count,
    read_logprobs,
    read_sources,
    sendable_arguments,
    sendable_id,
)

_SEARCHING = ("openai", "azure", "xai", "openrouter", "openai-compatible")
_OLDER_GPT = re.compile(r"gpt-([34]|5(?!\.[6-9]))|o\d")  # their cache has no settings, and no fee


class OpenAIStyle(HostedModel):
    """A model on one of OpenAI's two formats."""

    def _lacks(self) -> Mapping[str, str]:
        lacks, prefix = {}, self._row.prefix
        if not self._row.has_logprobs:
            lacks["logprobs"] = f"The API of {prefix} gives none. Use another provider."
        elif prefix in ("openai", "azure") and self._effort() not in (None, "none"):
            lacks["logprobs"] = (
                'It gives none while it reasons. Pass reasoning="none", to a model that allows it.'
            )
        if prefix not in _SEARCHING:
            lacks["web_search"] = f"This API of {prefix} has no search. Give the agent a tool."
        return lacks

    def _effort(self) -> str | None:
        if self.reasoning is None and self.logprobs and self._row.prefix in ("openai", "azure"):
            # Newer models reason unless told not to, and then give no logprobs.
            if "effort none" in self._refused:
                return "low"
            return None if "effort" in self._refused or self.name.startswith("gpt-4") else "none"
        return super()._effort()

    def _settings_named(self, said: str, request: Request) -> Iterator[str]:
        if "prompt_cache_options" in said or "cache_control" in said:
            yield "cache options"
        yield from super()._settings_named(said, request)

    def _caching(self, request: Request, vendor: str) -> Json:
        """Most providers cache by themselves. Newer GPT models charge for it unless told not to."""
        if "cache options" in self._refused:
            return {}
        if not self.prompt_cache:
            charges = vendor in ("openai", "azure") and not _OLDER_GPT.match(self.name)
            return {"prompt_cache_options": {"mode": "explicit"}} if charges else {}
        if vendor == "openrouter" and "anthropic/" in self.name:
            # A write costs extra, so only a conversation that is likely to go on is cached.
            goes_on = request.tools or any(turn.role == "assistant" for turn in request.messages)
            return {"cache_control": {"type": "ephemeral"}} if goes_on else {}
        return {}

    def _search_tool(self, vendor: str) -> Json:
        return {"type": "openrouter:web_search" if vendor == "openrouter" else "web_search"}


_IDS = ".{1,64}"
_REASONING_EVENTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class OpenAIResponses(OpenAIStyle):
    """A model on the Responses API, which `"openai:NAME"` uses. The provider stores nothing.

    >>> OpenAIResponses("gpt-6.1-terra", reasoning="low")
    OpenAIResponses('gpt-6.1-terra', provider='openai')
    """

    _path = "/responses"

    def _settings_named(self, said: str, request: Request) -> Iterator[str]:
        if "summar" in said:  # OpenAI shows them only to a verified organization
            yield "reasoning summary"
        if "encrypted content is not" in said:
            yield "encrypted reasoning"
        yield from super()._settings_named(said, request)

    def _body(self, request: Request, vendor: str) -> Json:
        body: Json = {
            "input": [item for message in request.messages for item in _items(message, vendor)],
            "store": False,
            **self._caching(request, vendor),
        }
        include = [] if "encrypted reasoning" in self._refused else ["reasoning.encrypted_content"]
        if self.logprobs:
            include.append("message.output_text.logprobs")
        if include:
            body["include"] = include
        if effort := self._effort():
            body["reasoning"] = {"effort": effort}
            if effort != "none" and "reasoning summary" not in self._refused:
                body["reasoning"]["summary"] = "auto"
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                    "strict": False,  # or the model could never leave an argument to its default
                }
                for tool in request.tools
            ]
            if request.must_answer:
                body["tool_choice"] = "none"
        if self.web_search:
            body["tools"] = [*body.get("tools", ()), self._search_tool(vendor)]
        if request.output is not None:
            strict = closed(request.output, strict=True)
            schema = {"name": "answer", "schema": strict or request.output, "strict": bool(strict)}
            body["text"] = {"format": {"type": "json_schema", **schema}}
            if not self._row.shows_schema:  # a compatible server may ignore the field
                can_call = bool(request.tools) and not request.must_answer
                body["instructions"] = in_words(request.output, beside_tools=can_call)
        if self.max_tokens is not None:
            body["max_output_tokens"] = self.max_tokens
        return body

    def _reader(self, request: Request, vendor: str, on_token: OnToken) -> _ResponsesReader:
        return _ResponsesReader(vendor, on_token, typed=request.output is not None)


def _items(message: Message, vendor: str) -> list[Json]:
    files = message.attachments
    content = content_parts(message.text, files, _part, "input_text") if files else message.text
    if message.role == "tool":
        call_id = sendable_id(message.tool_call_id, _IDS)
        return [{"type": "function_call_output", "call_id": call_id, "output": content}]
    if (outline := echo_for(vendor, message, "items")) and (items := _filled(outline, message)):
        return items
    said = {"type": "message", "role": message.role, "content": content}
    calls = [_call_item(call) for call in message.tool_calls]
    return [said, *calls] if message.text or not calls else calls


def _part(file: Attachment) -> Json:
    kind, url = kind_of(file), as_url(file)
    if kind == "image":
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if kind == "pdf":
        source = {"file_url": url} if file.url else {"filename": pdf_name(file), "file_data": url}
        return {"type": "input_file", **source}
    if file.url:
        raise by_url_refused("The Responses API", file)
    if len(url) > 50 * 2**20:
        raise cannot_take("The Responses API", file, "audio over 50 MB in base64", "Split it.")
    return {"type": "input_audio", "audio_url": url}


def _call_item(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": sendable_id(call.id, _IDS),
        "name": call.name,
        "arguments": encode(sendable_arguments(call.arguments)).decode(),
    }


def _text_parts(item: Json) -> Iterator[Json]:
    parts = item.get("content") or () if item.get("type") == "message" else ()
    return (part for part in parts if part.get("type") == "output_text")


def _outline(item: Json) -> Json:
    """An item without what the reply holds anyway: a text is its length, a call just its id."""
    if item.get("type") == "function_call":
        return {key: value for key, value in item.items() if key not in ("name", "arguments")}
    if item.get("type") == "message":
        parts = [{**part, "text": len(part["text"])} for part in _text_parts(item)]
        return {**item, "content": [p | {"logprobs": []} if "logprobs" in p else p for p in parts]}
    return item


def _filled(outline: list[Json], message: Message) -> list[Json] | None:
    """The items as they came, or None if the turn has been edited since."""
    items = [
        {**i, "content": [*map(dict, i["content"])]} if any(_text_parts(i)) else {**i}
        for i in outline
    ]
    gaps = [part for item in items for part in _text_parts(item) if isinstance(part["text"], int)]
    calls = [item for item in items if item.get("type") == "function_call"]
    texts = cut_up(message.text, [part["text"] for part in gaps])
    if texts is None or len(calls) != len(message.tool_calls):
        return None
    for part, text in zip(gaps, texts, strict=True):
        part["text"] = text
    for item, call in zip(calls, message.tool_calls, strict=True):
        item.update(_call_item(call))
    while items and items[-1].get("type") == "reasoning":  # refused without the item that follows
        items.pop()
    return items


class _ResponsesReader(ReplyReader):
    def __init__(self, vendor: str, on_token: OnToken, *, typed: bool) -> None:
        super().__init__(vendor, on_token)
        self._typed = typed
        self._items: list[Json] = []
        self._response: Json = {}
        self._streamed = self._in_aside = False
        self._logprobs: list[Json] = []

    def read_body(self, body: Json) -> None:
        if "output" not in body and not body.get("error"):
            raise ValueError("it has no output")
        self._end(body)

    def read_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            if not self._in_aside:
                self._streamed = True
                self._speech.add(event["delta"])
                self._logprobs += event.get("logprobs") or ()
        elif kind in _REASONING_EVENTS:
            self.think(event["delta"])
        elif kind == "response.output_item.added":
            self._in_aside = self._is_aside(event["item"])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._end({"status": kind.removeprefix("response."), **event["response"]})
        elif kind == "error" or event.get("error"):
            raise failure_in(event)

    def _is_aside(self, item: Json) -> bool:
        """Remarks on the way are worth showing, but would spoil a typed answer."""
        return self._typed and item.get("phase") == "commentary"

    def _end(self, response: Json) -> None:
        if response.get("error"):
            raise failure_in(response)
        if response.get("status") in ("failed", "cancelled", "in_progress", "queued"):
            raise broken(f"The response ended as {response['status']}.")
        self._response = response
        if len(output := response.get("output") or []) > len(self._items):
            self._items = output
        self.ended = self.finished = True

    def result(self) -> Reply:
        reason = (self._response.get("incomplete_details") or {}).get("reason")
        messages = [item for item in self._items if item.get("type") == "message"]
        parts = [part for item in messages for part in item.get("content") or ()]
        refusals = [part.get("refusal") or "" for part in parts if part.get("type") == "refusal"]
        if refusals or reason == "content_filter":
            raise refused("".join(refusals))
        for item in () if self.thoughts.pieces else self._items:
            if item.get("type") == "reasoning":
                for part in item.get("summary") or item.get("content") or ():
                    self.think(part.get("text") or "")
        if self.thoughts.pieces:
            self._speech.note_reasoning()
        said = [part for item in messages if not self._is_aside(item) for part in _text_parts(item)]
        for part in () if self._streamed else said:
            self._speech.add(part["text"])
        logprobs = self._logprobs or [each for part in said for each in part.get("logprobs") or ()]
        notes = [note for part in said for note in part.get("annotations") or ()]
        calls = [
            call
            for item in self._items
            if item.get("type") == "function_call"
            for call in read_calls(item["name"], item.get("arguments"), item.get("call_id"))
        ]
        outline = [item if self._is_aside(item) else _outline(item) for item in self._items]
        return Reply(
            self._speech.finish(),
            calls,
            usage=self.usage(),
            cut_off=self._response.get("status") == "incomplete",
            echo={self._vendor: {"items": outline}} if outline else None,
            logprobs=read_logprobs(logprobs),
            sources=read_sources([note for note in notes if note.get("type") == "url_citation"]),
        )

    def usage(self) -> Usage:
        usage = self._response.get("usage") or {}
        read = usage.get("input_tokens_details") or {}
        reasoning = (usage.get("output_tokens_details") or {}).get("reasoning_tokens")
        return Usage(
            input_tokens=read_count(usage.get("input_tokens")),
            output_tokens=read_count(usage.get("output_tokens")),
            usd=None,
            cache_write_tokens=read_count(read.get("cache_write_tokens")),
            cached_tokens=read_count(read.get("cached_tokens")),
            reasoning_tokens=read_count(reasoning),
            web_searches=self._searches(),
        )

    def _searches(self) -> int:
        """Opening a page, or looking through one, is an item too, but is not billed."""
        if counted := (self._response.get("tool_usage") or {}).get("web_search"):
            return read_count(counted.get("num_requests"))
        calls = [item for item in self._items if item.get("type") == "web_search_call"]
        return sum((call.get("action") or {}).get("type", "search") == "search" for call in calls)
