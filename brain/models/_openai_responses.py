"""The wire format of OpenAI's Responses API, and the parts that Chat Completions shares with it.

Nothing is stored at the provider, so each request carries the whole conversation. A turn's `echo`
keeps an outline of its items, encrypted reasoning included, for the next request to send back.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from brain._values.attachment import Attachment
from brain._values.messages import Message, Reply, Request, ToolCall, ToolSpec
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
    echo_for,
    encode,
    kind_of,
    may_call,
    pdf_name,
    read_calls,
    read_count,
    read_logprobs,
    read_sources,
    sendable_arguments,
    sendable_id,
    split_text,
)

# The prompt cache of these models has no settings, and costs nothing extra.
_OLDER_GPT = re.compile(r"gpt-([34]|5(?!\.[6-9]))|o\d")


_CALL_ID = ".{1,64}"
_REASONING_EVENTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class OpenAIStyle(HostedModel):
    """What OpenAI's two formats handle alike: logprobs, prompt caching and web search."""

    _idempotency_keys = True

    def _unsupported(self) -> Mapping[str, str]:
        lacks, prefix = {}, self._row.prefix
        if not self._row.has_logprobs:
            lacks["logprobs"] = f"The API of {prefix} gives none. Use another provider."
        elif prefix in ("openai", "azure") and self._effort() not in (None, "none"):
            lacks["logprobs"] = (
                'It gives none while it reasons. Pass reasoning="none", to a model that allows it.'
            )
        if not self._row.has_web_search:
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
        """The fields that set prompt caching.

        Most providers cache by themselves. Newer GPT models charge for it unless it is turned off.
        """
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


class OpenAIResponses(OpenAIStyle):
    """A model on the Responses API, which `"openai:NAME"` uses. The provider stores nothing.

    An `output=` type is sent as a strict schema. One that strict mode cannot express, such as a
    `dict`, is sent as a loose one. `OpenAIChat` does the same.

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
            # In strict mode the model could never leave an argument to its default.
            specs = map(function_spec, request.tools)
            body["tools"] = [{"type": "function", **spec, "strict": False} for spec in specs]
            if request.must_answer:
                body["tool_choice"] = "none"
        if self.web_search:
            body["tools"] = [*body.get("tools", ()), self._search_tool(vendor)]
        if request.output is not None:
            body["text"] = {"format": {"type": "json_schema", **named_schema(request.output)}}
            if not self._row.shows_schema:  # a compatible server may ignore the field
                body["instructions"] = in_words(request.output, beside_tools=may_call(request))
        if self.max_tokens is not None:
            body["max_output_tokens"] = self.max_tokens
        return body

    def _reader(self, request: Request, vendor: str, on_token: OnToken) -> _ResponsesReader:
        return _ResponsesReader(vendor, on_token, typed=request.output is not None)


def function_spec(tool: ToolSpec) -> Json:
    """A tool as both of OpenAI's formats describe it."""
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def function_call(call: ToolCall) -> Json:
    """A call as both of OpenAI's formats write it, with its arguments as JSON text."""
    return {"name": call.name, "arguments": encode(sendable_arguments(call.arguments)).decode()}


def named_schema(schema: Json) -> Json:
    """An output schema as both of OpenAI's formats take it: in strict mode, if it can be."""
    strict = closed(schema, strict=True)
    return {"name": "answer", "schema": strict or schema, "strict": strict is not None}


def _items(message: Message, vendor: str) -> list[Json]:
    """One message as input items."""
    files = message.attachments
    content = content_parts(message.text, files, _part, "input_text") if files else message.text
    if message.role == "tool":
        call_id = sendable_id(message.tool_call_id, _CALL_ID)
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
    id = sendable_id(call.id, _CALL_ID)
    return {"type": "function_call", "call_id": id, **function_call(call)}


def _text_parts(item: Json) -> Iterator[Json]:
    parts = item.get("content") or () if item.get("type") == "message" else ()
    return (part for part in parts if part.get("type") == "output_text")


def _outline(item: Json) -> Json:
    """An item for the echo, with each text reduced to its length and each call to its id."""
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
    texts = split_text(message.text, [part["text"] for part in gaps])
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
        self._streamed = self._in_remark = False
        self._logprobs: list[Json] = []

    def read_body(self, body: Json) -> None:
        if "output" not in body:
            raise ValueError("it has no output")
        self._end(body)

    def read_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            if not self._in_remark:
                self._streamed = True
                self.text.add(event["delta"])
                self._logprobs += event.get("logprobs") or ()
        elif kind in _REASONING_EVENTS:
            self.text.add_reasoning(event["delta"])
        elif kind == "response.function_call_arguments.delta":
            self.argument_characters += len(event["delta"])
        elif kind == "response.output_item.added":
            self._in_remark = self._is_remark(event["item"])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._end({"status": kind.removeprefix("response."), **event["response"]})
        elif kind == "error" or event.get("error"):
            raise failure_in(event)

    def _is_remark(self, item: Json) -> bool:
        """Whether it is a remark before a typed answer, which must stay out of the JSON."""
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
        for item in () if self.text.reasoning else self._items:
            if item.get("type") == "reasoning":
                for part in item.get("summary") or item.get("content") or ():
                    self.text.add_reasoning(part.get("text") or "")
        if self.text.reasoning:
            self.text.note_reasoning()
        said = [
            part for item in messages if not self._is_remark(item) for part in _text_parts(item)
        ]
        for part in () if self._streamed else said:
            self.text.add(part["text"])
        logprobs = self._logprobs or [each for part in said for each in part.get("logprobs") or ()]
        notes = [note for part in said for note in part.get("annotations") or ()]
        calls = []
        for item in self._items:
            if item.get("type") == "function_call":
                calls += read_calls(item["name"], item.get("arguments"), item.get("call_id"))
        outline = [item if self._is_remark(item) else _outline(item) for item in self._items]
        return self._reply(
            calls,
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
        """The billed searches. Opening or scanning a page is an item too, but is free."""
        if counted := (self._response.get("tool_usage") or {}).get("web_search"):
            return read_count(counted.get("num_requests"))
        calls = [item for item in self._items if item.get("type") == "web_search_call"]
        return sum((call.get("action") or {}).get("type", "search") == "search" for call in calls)
