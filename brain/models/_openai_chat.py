"""A model behind the Chat Completions API."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from brain._runtime.events import warn
from brain._values.messages import Reply, Request
from brain._values.plain import digest
from brain.models._chat_format import ChatReader, chat_messages, chat_tools
from brain.models._openai_responses import OpenAIResponses
from brain.models._openai_style import OpenAIStyle
from brain.models._providers import is_ollama
from brain.models._schemas import closed, has_descriptions, in_words
from brain.models._wire import Json, OnToken, with_instruction

_THINKING_BUDGETS = {"low": 1024, "medium": 8192, "high": 24576}  # Gemini 2.5 has no levels


class OpenAIChat(OpenAIStyle):
    """A model on any server that speaks Chat Completions: most providers, vLLM, llama.cpp.

    >>> OpenAIChat("llama3.2", base_url="http://localhost:11434/v1", temperature=0)
    OpenAIChat('llama3.2', provider='ollama')
    """

    _path = "/chat/completions"

    def _lacks(self) -> Mapping[str, str]:
        lacks = dict(super()._lacks())
        if self._row.prefix != "openrouter" and "search" not in self.name:
            fix = f"Use OpenAIResponses({self.name!r}, provider={self.provider!r})."
            lacks.setdefault("web_search", f"Its Chat Completions API has no search. {fix}")
        return lacks

    def _settings_named(self, said: str, request: Request) -> Iterator[str]:
        if re.search(r"v1/responses|use the responses api", said):
            yield "Chat Completions"  # newer GPT models take tools only on the Responses API
        yield from super()._settings_named(said, request)

    def _whole_body(self, request: Request, vendor: str) -> Json:
        if "Chat Completions" in self._refused:
            return self._on_responses()._whole_body(request, vendor)
        if "gemini" in vendor + self.name:
            request = _with_gemini_names(request)
        return super()._whole_body(request, vendor)

    def _send(self, request: Request, body: Json, vendor: str) -> Reply:
        if "messages" not in body and "input" in body:
            return self._on_responses()._send(request, body, vendor)
        reply = super()._send(request, body, vendor)
        if is_ollama(vendor):
            _warn_if_cut(self.name, request, reply.usage.input_tokens)
        if reply.tool_calls and "gemini" in vendor + self.name:
            own = {_for_gemini(tool.name): tool.name for tool in request.tools}
            calls = [attrs.evolve(c, name=own.get(c.name, c.name)) for c in reply.tool_calls]
            return attrs.evolve(reply, tool_calls=calls)
        return reply

    def _on_responses(self) -> OpenAIResponses:
        """This model on the other format, with the same key, pace and settings."""
        other = OpenAIResponses.__new__(OpenAIResponses)
        vars(other).update(vars(self), extra=dict(self.extra))
        if effort := other.extra.pop("reasoning_effort", None):
            other.extra["reasoning"] = {"effort": effort}
        return other

    def _body(self, request: Request, vendor: str) -> Json:
        body = self._caching(request, vendor)
        if effort := self._effort():
            body |= _reasoning(effort, vendor, self.name)
        if self.logprobs:
            body["logprobs"] = True
        messages = list(request.messages)
        if request.tools:
            body["tools"] = chat_tools(request.tools)
            if request.must_answer:
                body["tool_choice"] = "none"
        if self.web_search and vendor == "openrouter":
            body["tools"] = [*body.get("tools", ()), self._search_tool(vendor)]
        elif self.web_search:
            body["web_search_options"] = {}
        if (schema := request.output) is not None:
            row = self._row
            # Beside tools, most servers refuse a schema, or hold the model to it at once.
            enforced = not request.tools or row.schema_with_tools
            if enforced:
                body["response_format"] = self._response_format(schema)
            unseen = not row.shows_schema and has_descriptions(schema)
            ignored = is_ollama(vendor) and self._in_ollamas_cloud()
            if not enforced or not row.has_json_schema or unseen or ignored:
                can_call = bool(request.tools) and not request.must_answer
                messages = with_instruction(messages, in_words(schema, beside_tools=can_call))
        if self.max_tokens is not None:
            body[self._row.max_tokens_field] = self.max_tokens
        if request.on_token and self._row.asks_stream_usage and self.extra.get("stream", True):
            body["stream_options"] = {"include_usage": True}
        return {"messages": chat_messages(messages, vendor, self._row.call_id), **body}

    def _in_ollamas_cloud(self) -> bool:
        return self.name.endswith("cloud") or "ollama.com" in self._endpoint.url()

    def _response_format(self, schema: Json) -> Json:
        if not self._row.has_json_schema:
            return {"type": "json_object"}
        strict = closed(schema, strict=True)
        described = {"name": "answer", "schema": strict or schema, "strict": strict is not None}
        return {"type": "json_schema", "json_schema": described}

    def _reader(self, request: Request, vendor: str, on_token: OnToken) -> ChatReader:
        reader = ChatReader(vendor, on_token)
        reader.watch_for_lone_tag("opening think tag" in self._refused, self._expect_lone_tag)
        return reader

    def _expect_lone_tag(self) -> None:
        self._refused |= {"opening think tag"}


def _reasoning(effort: str, vendor: str, name: str) -> Json:
    """The fields that ask this vendor for an effort."""
    thinks = effort != "none"
    if vendor == "openrouter":
        return {"reasoning": {"effort": effort}}
    if vendor == "gemini" and effort in _THINKING_BUDGETS:  # only this form shows the thoughts
        level = {"thinking_level": effort}
        config = {"thinking_budget": _THINKING_BUDGETS[effort]} if "-2.5" in name else level
        return {"extra_body": {"google": {"thinking_config": {**config, "include_thoughts": True}}}}
    if vendor == "deepseek":
        switch = {"thinking": {"type": "enabled" if thinks else "disabled"}}
        return {**switch, "reasoning_effort": effort} if thinks else switch
    if vendor == "together" and not thinks:
        return {"reasoning": {"enabled": False}}
    if thinks and vendor == "mistral":  # it has only on and off, as Qwen at Groq has
        effort = "high"
    elif thinks and vendor == "groq" and "qwen3" in name:
        effort = "default"
    return {"reasoning_effort": effort}


def _for_gemini(name: str) -> str:
    """There a tool's name starts with a letter or `_`. The digest keeps it apart from others."""
    return name if re.match("[A-Za-z_]", name) else f"_{name[:58]}_{digest(name)[:4]}"


def _with_gemini_names(request: Request) -> Request:
    def renamed(items: tuple[Any, ...]) -> list[Any]:
        return [attrs.evolve(item, name=_for_gemini(item.name)) for item in items]

    calls = [call for message in request.messages for call in message.tool_calls]
    if all(
        _for_gemini(name) == name
        for name in {i.name for i in calls} | {t.name for t in request.tools}
    ):
        return request
    messages = [attrs.evolve(m, tool_calls=renamed(m.tool_calls)) for m in request.messages]
    return attrs.evolve(request, messages=messages, tools=renamed(request.tools))


def _warn_if_cut(name: str, request: Request, counted: int) -> None:
    """Ollama drops what does not fit its context, and only its count of tokens shows that."""
    sent = sum(attrs.evolve(m, attachments=()).estimated_tokens() for m in request.messages)
    # An estimate is rough. A small gap counts only just below a usual size of the context.
    full = counted > 0.95 * 2 ** (counted - 1).bit_length()
    if sent > 2048 and 0 < counted < sent * (0.9 if full else 0.6):
        warn(
            f"Ollama read {counted:,} tokens of about {sent:,}, so it has likely cut the prompt. "
            "Start its server with a larger OLLAMA_CONTEXT_LENGTH.",
            model=name,
        )
