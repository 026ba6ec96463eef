"""The wire format of Anthropic's Messages API.

A turn with thinking or search results must be sent back block for block. Its `echo` keeps an
outline of those blocks, which `_blocks` fills in again from the message's text and calls.

Recent models sign their thinking together with all that came before it, and refuse it once any of
that has changed. So the echo also keeps a hash of the prompt that the turn answered, as `"after"`.
The turn's thinking is stale, and is left out, if the prompt before it has another hash.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import attrs

from brain._values.attachment import Attachment
from brain._values.messages import Message, Reply, Request, ToolSpec
from brain._values.plain import digest
from brain._values.usage import NOTHING, Usage
from brain.errors import ConfigError, ContextOverflowError, ModelError
from brain.models._failures import Failure, failure_in, refused
from brain.models._hosted import HostedModel, without_refused_schema
from brain.models._providers import facts_of
from brain.models._schemas import as_one_object, closed, in_words, loose_properties
from brain.models._wire import (
    Json,
    OnToken,
    ReplyReader,
    as_base64,
    as_source,
    cannot_take,
    content_parts,
    echo_for,
    encode,
    kind_of,
    read_arguments,
    read_calls,
    read_count,
    sendable_arguments,
    sendable_id,
    split_text,
)

_MAX_TOKENS = 8192  # for a model whose own maximum is not known
_MAX_PAUSES = 10
_MOST_UNIONS, _MOST_OPTIONAL = 16, 24  # among the properties of an output schema
_LEAST_BUDGET, _BUDGETS = 1024, {"low": 2048, "medium": 8192, "high": 24_576}
_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
_CALL_ID = "[a-zA-Z0-9_-]+"
_LONG_SYSTEM = 1500  # characters. A prompt of under 512 tokens is never cached.
_FIELD_OF_DELTA = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class Anthropic(HostedModel):
    """A model on the Messages API. That needs a `max_tokens`: by default the model's maximum.

    For a model other than Claude, that default is 8,192.

    **Caching.** Claude is asked to cache tools, long instructions, and the turns of a tool loop or
    a conversation, but not a lone task. For a cache that lasts an hour, pass
    `extra={"cache_control": {"type": "ephemeral", "ttl": "1h"}}`.

    **Reasoning.** Claude 4.5 and older think within a budget of 2,048, 8,192 or 24,576 tokens,
    lowered to fit `max_tokens`, and do not think in a tool loop that another model began. Newer
    models take their thinking back only after an unchanged history. So when turns are trimmed, or
    the instructions or tools change, the earlier thinking is left out.

    **Typed output.** The schema is enforced, with its limits moved to the descriptions. A `dict`, a
    recursive type, or one with over 16 union or 24 optional fields goes in the system prompt.

    >>> Anthropic("claude-haiku-4-5", max_tokens=1000)
    Anthropic('claude-haiku-4-5', provider='anthropic')
    """

    _default_provider = "anthropic"
    _path = "/messages"
    _key_header = "x-api-key"
    _headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    _always_refused = ("effort minimal",)

    def complete(self, request: Request) -> Reply:
        """Answer one request. A turn that the provider pauses is sent back until it is whole."""
        reply, pauses = super().complete(request), 0
        try:
            while reply.echo and echo_for(self._vendor(), reply.message, "paused"):
                if (pauses := pauses + 1) > _MAX_PAUSES:
                    raise ModelError(
                        f"The provider paused one turn {pauses} times without ending it."
                    )
                so_far = attrs.evolve(request, messages=(*request.messages, reply.message))
                reply = _continued(reply, super().complete(so_far), self._vendor())
        except ModelError as error:  # the parts that came before it are billed too
            error.usage = reply.usage + (error.usage or NOTHING)
            raise
        return reply

    def _unsupported(self) -> Mapping[str, str]:
        lacks = {"logprobs": "The Messages API has none. Use another provider, or a Vote."}
        has_budget = "adaptive thinking" in self._refused and self.reasoning != "none"
        if has_budget and self._max_tokens() <= _LEAST_BUDGET:
            lacks["reasoning"] = f"It thinks for {_LEAST_BUDGET} tokens or more: raise max_tokens."
        return lacks

    def _body(self, request: Request, vendor: str) -> Json:
        body, schema = self._head(request)
        hashed = any(m.echo for m in request.messages)
        turns, _ = _turns(request.messages, body, vendor, self._refused, hashed=hashed)
        body |= {"max_tokens": self._max_tokens(), "messages": turns}
        if request.tools and request.must_answer:
            body["tool_choice"] = {"type": "none"}
        body |= self._thinking(turns)
        if schema:
            config = body.setdefault("output_config", {})
            config["format"] = {"type": "json_schema", "schema": schema}
        is_marked_by_user = "cache_control" in self.extra
        if self.prompt_cache and "caching" not in self._refused and not is_marked_by_user:
            _mark_for_cache(body)
        return body

    def _head(self, request: Request) -> tuple[Json, Json | None]:
        """The tools and the system prompt; and the output schema, if it can be enforced."""
        head: Json = {}
        tools = list(map(_tool_spec, request.tools))
        if self.web_search and any(tool.name == "web_search" for tool in request.tools):
            raise ConfigError("web_search=True adds a tool named 'web_search'. Rename your own.")
        if tools or self.web_search:
            head["tools"] = [*tools, _SEARCH] if self.web_search else tools
        system = [m.text for m in request.messages if m.role == "system" and m.text.strip()]
        schema = None
        if request.output is not None:
            schema = closed(request.output, strict=False)
            unions, optional = loose_properties(schema or {})
            if unions > _MOST_UNIONS or optional > _MOST_OPTIONAL:
                schema = None
            if not schema or self._row.prefix != "anthropic":  # a compatible server may ignore it
                # Not `may_call`: other words at the last step would void the cache and thinking.
                system.append(in_words(request.output, beside_tools=bool(request.tools)))
        if system:
            head["system"] = "\n\n".join(system)
        return head, schema

    def _max_tokens(self) -> int:
        """The user's `max_tokens`, else a limit that a 400 has stated, else the model's maximum."""
        if self.max_tokens:
            return self.max_tokens
        limits = [int(n.split()[-1]) for n in self._refused if n.startswith("max_tokens over")]
        return min(limits) if limits else facts_of(self.name).max_output or _MAX_TOKENS

    def _thinking(self, turns: list[Json]) -> Json:
        """The fields that ask for `reasoning`: as an effort, or as a budget for older models."""
        if (effort := self._effort()) is None:
            return {}
        if effort == "none":
            off = "between_tools" if "disabled thinking" in self._refused else "disabled"
            return {"thinking": {"type": off}}
        if "adaptive thinking" not in self._refused:
            thinking = {"type": "adaptive", "display": "summarized"}
            return {"thinking": thinking, "output_config": {"effort": effort}}
        if _loop_began_without_thinking(turns):
            return {}
        budget = max(_LEAST_BUDGET, min(_BUDGETS[effort], self._max_tokens() // 2))
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}

    def _settings_named(self, said: str, request: Request) -> Iterator[str]:
        if most := re.search(r"max_tokens: \d+ > (\d+)", said):
            yield f"max_tokens over {most[1]}"
        if "cache_control" in said:
            yield "caching"
        if "bound to a different conversation" in said:
            yield "stale thinking"
        if re.search(r"messages\.\d.*thinking|signature.*thinking|thinking.*signature", said):
            names = (_thinking_up_to(each, self._vendor()) for each in reversed(request.messages))
            if latest := next(filter(None, names), None):
                yield latest
        elif self._effort() == "none":
            if "between_tools" in said:
                yield "disabled thinking"
            if re.search(r"thinking.*(disabled|between_tools)", said):
                yield "effort none"
        elif re.search(r"adaptive|effort parameter", said):
            yield "adaptive thinking"
        yield from super()._settings_named(said, request)

    def _send(self, request: Request, body: Json, vendor: str) -> Reply:
        try:
            reply = super()._send(request, body, vendor)
        except ContextOverflowError as error:  # older models want room for all of `max_tokens`
            sizes = re.search(r"(\d+) \+ \d+ > (\d+)", str(error))
            room = int(sizes[2]) - int(sizes[1]) if sizes else 0
            if self.max_tokens or room <= body.get("thinking", {}).get("budget_tokens", 0):
                raise
            reply = super()._send(request, {**body, "max_tokens": room}, vendor)
        if reply.echo:
            request = without_refused_schema(request, self._refused)
            head, _ = self._head(request)
            _, after = _turns(request.messages, head, vendor, self._refused, hashed=True)
            reply.echo[vendor]["after"] = after
        return reply

    def _reader(self, request: Request, vendor: str, on_token: OnToken) -> _MessagesReader:
        return _MessagesReader(vendor, on_token)


def _tool_spec(tool: ToolSpec) -> Json:
    schema = as_one_object(tool.parameters)
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _turns(
    messages: Sequence[Message], head: Json, vendor: str, refused: Collection[str], *, hashed: bool
) -> tuple[list[Json], str]:
    """The messages as turns, and the hash of the whole prompt, which starts with `head`.

    Roles must alternate, and a user's turn must open with the results of the calls before it.
    Without `hashed`, no hash is made and no thinking is left out, which saves time where no
    message has an echo.
    """
    turns: list[Json] = []
    prompt_hash = hashlib.sha256(encode(head)) if hashed else None
    last_refused = _last_refused(messages, vendor, refused) if hashed else -1
    for index, message in enumerate(messages):
        blocks = [] if message.role == "system" else _blocks(message, vendor)
        if prompt_hash and message.echo:
            has_changed = echo_for(vendor, message, "after") != prompt_hash.hexdigest()
            if index <= last_refused or (has_changed and "stale thinking" in refused):
                blocks = [block for block in blocks if not _is_thinking(block)]
        if not blocks:
            continue
        role = "assistant" if message.role == "assistant" else "user"
        if prompt_hash:
            prompt_hash.update(encode([role, blocks]))
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": blocks})
            continue
        turns[-1]["content"] += blocks
        if message.role == "tool":
            turns[-1]["content"].sort(key=lambda block: block["type"] != "tool_result")
    return turns, prompt_hash.hexdigest() if prompt_hash else ""


def _is_thinking(block: Json) -> bool:
    return block["type"] in ("thinking", "redacted_thinking")


def _thinking_up_to(message: Message, vendor: str) -> str | None:
    """The entry in `_refused` that drops the thinking of this turn and of all before it."""
    thinking = list(filter(_is_thinking, echo_for(vendor, message, "blocks") or ()))
    return f"thinking up to {digest(thinking)}" if thinking else None


def _last_refused(messages: Sequence[Message], vendor: str, refused: Collection[str]) -> int:
    """The index of the last message whose thinking the model has refused, or -1."""
    if not any(name.startswith("thinking up to") for name in refused):
        return -1
    places = (i for i, each in enumerate(messages) if _thinking_up_to(each, vendor) in refused)
    return max(places, default=-1)


def _loop_began_without_thinking(turns: list[Json]) -> bool:
    """Whether the current tool loop began without thinking, as when another model began it.

    Thinking with a budget cannot be turned on in the middle of a loop.
    """
    without = False
    for turn in reversed(turns):
        if turn["role"] == "assistant":
            without = not _is_thinking(turn["content"][0])
        elif turn["content"][0]["type"] != "tool_result":
            break
    return without


def _mark_for_cache(body: Json) -> None:
    """Mark the end of each part that is likely to be sent again. Writing a part costs extra."""
    ends = []
    if len(body.get("system", "")) >= _LONG_SYSTEM:
        body["system"] = [{"type": "text", "text": body["system"]}]
        ends.append(body["system"])
    elif "tools" in body:
        ends.append(body["tools"])
    turns = body["messages"]
    can_call = any("input_schema" in tool for tool in body.get("tools", ()))
    # A `tool_choice` marks a loop's last call, and changing it voids the cache of the turns.
    if (can_call or len(turns) > 1) and "tool_choice" not in body:
        # The provider looks back only 20 blocks from a mark, so the last call's end has one too.
        ends += [turn["content"] for turn in turns if turn["role"] == "user"][-2:]
    for blocks in ends:
        blocks[-1] = {**blocks[-1], "cache_control": {"type": "ephemeral"}}


def _blocks(message: Message, vendor: str) -> list[Json]:
    """One message as content blocks."""
    files = message.attachments
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": sendable_id(message.tool_call_id, _CALL_ID)}
        text = message.text or ("The tool failed." if message.is_error else "")
        content = content_parts(text, files, _attachment_block, "text") if files else text
        return [{**result, "content": content, "is_error": message.is_error}]
    if files:
        return content_parts(message.text, files, _attachment_block, "text")
    if message.role == "user":  # a blank text is refused
        return [{"type": "text", "text": message.text if message.text.strip() else "(empty)"}]
    outline = _outline(message, vendor)
    lengths = [block["text"] for block in outline if block["type"] == "text"]
    texts = split_text(message.text, lengths)
    if texts is None or sum(b["type"] == "tool_use" for b in outline) != len(message.tool_calls):
        # The turn has been edited. Its thinking is still wanted back.
        thinking = [block for block in outline if _is_thinking(block)]
        outline, texts = [*thinking, *_plain_outline(message)], [message.text]
    next_text, next_call, blocks = iter(texts), iter(message.tool_calls), []
    for block in outline:
        if block["type"] == "text":
            block = {**block, "text": next(next_text)}
        elif block["type"] == "tool_use":
            call = next(next_call)
            use = {"id": sendable_id(call.id, _CALL_ID), "name": call.name}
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


def _outline(message: Message, vendor: str) -> list[Json]:
    """A turn's blocks, with each text reduced to its length and each call to its type."""
    return echo_for(vendor, message, "blocks") or _plain_outline(message)


def _plain_outline(message: Message) -> list[Json]:
    calls = [{"type": "tool_use"} for _ in message.tool_calls]
    return [{"type": "text", "text": len(message.text)}, *calls]


class _MessagesReader(ReplyReader):
    def __init__(self, vendor: str, on_token: OnToken) -> None:
        super().__init__(vendor, on_token)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._usage: Json = {}
        self._stop: Json = {}
        self._thinking_at: int | None = None

    def read_body(self, body: Json) -> None:
        self._stop, self._usage = body, body.get("usage") or {}
        self._check_stop()
        for index, block in enumerate(body["content"]):
            self._start(index, block)

    def read_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if field := _FIELD_OF_DELTA.get(delta.get("type")):
                self._pieces.setdefault((event["index"], field), []).append(delta[field])
                if field == "text":
                    self.text.add(delta[field])
                elif field == "thinking":
                    self._add_thinking(event["index"], delta[field])
                elif field == "partial_json":
                    self.argument_characters += len(delta[field])
            elif delta.get("type") == "citations_delta":
                block = self._blocks[event["index"]]
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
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
            self.text.add(block.setdefault("text", ""))
        elif block["type"] == "thinking":
            self._add_thinking(index, block.get("thinking") or "")

    def _add_thinking(self, index: int, piece: str) -> None:
        """Add a piece of a thinking block, with a blank line between two blocks."""
        if piece:
            self.text.add_reasoning("\n\n" if self._thinking_at not in (None, index) else "")
            self.text.add_reasoning(piece)
            self._thinking_at = index

    def _check_stop(self) -> None:
        if self._stop.get("stop_reason") == "refusal":
            raise refused((self._stop.get("stop_details") or {}).get("explanation") or "")
        if self._stop.get("stop_reason") == "schema_enforcement_failed":
            raise Failure(ModelError("The provider could not hold the reply to the output schema."))

    def result(self) -> Reply:
        for (index, field), pieces in self._pieces.items():
            block = self._blocks.setdefault(index, {"type": field})
            if field != "partial_json":
                block[field] = (block.get(field) or "") + "".join(pieces)
            elif any(pieces):
                block["input"] = read_arguments("".join(pieces))
        blocks, reason = list(self._blocks.values()), self._stop.get("stop_reason")
        calls = []
        for block in blocks:
            if block["type"] == "tool_use":
                calls += read_calls(block["name"], block.get("input"), block.get("id"))
        return self._reply(
            calls,
            cut_off=reason in ("max_tokens", "model_context_window_exceeded"),
            echo=self._echo(blocks, paused=reason == "pause_turn"),
            sources=_sources(blocks),
        )

    def _echo(self, blocks: list[Json], *, paused: bool) -> Json | None:
        """The outline of the blocks, or None if the text and the calls can rebuild them."""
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
        if written:
            kinds = usage.get("cache_creation") or {}
            self.hour_writes = read_count(kinds.get("ephemeral_1h_input_tokens"))
        searches = (usage.get("server_tool_use") or {}).get("web_search_requests")
        thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens")
        return Usage(
            input_tokens=read_count(usage.get("input_tokens")) + cached + written,
            output_tokens=read_count(usage.get("output_tokens")),
            usd=None,
            cached_tokens=cached,
            cache_write_tokens=written,
            reasoning_tokens=read_count(thinking),
            web_searches=read_count(searches),
        )


def _continued(first: Reply, rest: Reply, vendor: str) -> Reply:
    """A paused reply and its continuation, as one reply."""
    blocks = [*_outline(first.message, vendor), *_outline(rest.message, vendor)]
    paused = {"paused": True} if echo_for(vendor, rest.message, "paused") else {}
    after = echo_for(vendor, first.message, "after")
    return Reply(
        first.text + rest.text,
        first.tool_calls + rest.tool_calls,
        usage=first.usage + rest.usage,
        cut_off=rest.cut_off,
        echo={vendor: {"blocks": blocks, "after": after, **paused}},
        reasoning="\n\n".join(filter(None, [first.reasoning, rest.reasoning])),
        sources=_sources(blocks),
    )


def _sources(blocks: Iterable[Json]) -> list[Json]:
    """Each page that is cited, once, with the passages that are quoted from it."""
    pages: dict[str, Json] = {}
    for cited in (each for block in blocks for each in block.get("citations") or ()):
        if url := cited.get("url"):
            new = as_source(url, "", url, url=url, title=cited.get("title") or "")
            page = pages.setdefault(url, new)
            if (quote := cited.get("cited_text") or "") not in page["text"]:
                page["text"] = f"{page['text']}\n{quote}".strip()
        else:  # a passage of an attached document
            name = cited.get("document_title") or f"document {cited.get('document_index', 0) + 1}"
            id, text = f"{name}#{len(pages)}", cited.get("cited_text") or ""
            kind, number = cited.get("type"), cited.get("start_page_number")
            pages[id] = as_source(id, text, name, title=name, type=kind, page=number)
    return list(pages.values())
