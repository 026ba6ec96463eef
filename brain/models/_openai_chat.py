"""A model behind the Chat Completions API."""

from __future__ import annotations

from brain._values.messages import Request
from brain.models._chat_format import ChatReader, chat_messages, chat_tools
from brain.models._hosted import HostedModel
from brain.models._schemas import closed, has_descriptions, in_words
from brain.models._wire import Json, OnToken, with_instruction


class OpenAIChat(HostedModel):
    """A model on any server that speaks Chat Completions: most providers, vLLM, llama.cpp.

    >>> OpenAIChat("llama3.2", base_url="http://localhost:11434/v1", temperature=0)
    OpenAIChat('llama3.2', provider='ollama')
    """

    _path = "/chat/completions"

    def _body(self, request: Request, vendor: str) -> Json:
        body: Json = {}
        messages = list(request.messages)
        if request.tools:
            body["tools"] = chat_tools(request.tools)
            if request.must_answer:
                body["tool_choice"] = "none"
        if (schema := request.output) is not None:
            row = self._row
            # Beside tools, most servers refuse a schema, or hold the model to it at once.
            enforced = not request.tools or row.schema_with_tools
            if enforced:
                body["response_format"] = self._response_format(schema)
            unseen = not row.shows_schema and has_descriptions(schema)
            if not enforced or not row.has_json_schema or unseen:
                can_call = bool(request.tools) and not request.must_answer
                messages = with_instruction(messages, in_words(schema, beside_tools=can_call))
        if self.max_tokens is not None:
            body[self._row.max_tokens_field] = self.max_tokens
        if request.on_token and self._row.asks_stream_usage and self.extra.get("stream", True):
            body["stream_options"] = {"include_usage": True}
        return {"messages": chat_messages(messages, vendor, self._row.call_id), **body}

    def _response_format(self, schema: Json) -> Json:
        if not self._row.has_json_schema:
            return {"type": "json_object"}
        strict = closed(schema, strict=True)
        described = {"name": "answer", "schema": strict or schema, "strict": strict is not None}
        return {"type": "json_schema", "json_schema": described}

    def _reader(self, request: Request, vendor: str, on_token: OnToken) -> ChatReader:
        return ChatReader(vendor, on_token)
