"""What the wire formats share: JSON, tool calls, and reading a reply."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import attrs
import msgspec

from brain._values.depth import check_depth
from brain._values.messages import Message, Reply, ToolCall
from brain._values.plain import digest, encodable
from brain._values.usage import Usage
from brain.models._speech import Speech

Json = dict[str, Any]
OnToken = Callable[[str], None] | None
T = TypeVar("T")

_MOST_JOINED = 100


def encode(data: Any) -> bytes:
    """JSON in UTF-8. A lone surrogate is no character, and providers refuse even its escape."""
    try:
        return msgspec.json.encode(data)
    except (UnicodeEncodeError, TypeError):  # the json module also takes subclasses of str
        return encodable(json.dumps(data, ensure_ascii=False)).encode()


def decode(data: bytes | str) -> Any:
    """The value of a JSON text, or a `ValueError`."""
    check_depth(data)
    try:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):  # it refuses NaN, a BOM and lone surrogates
            text = data if isinstance(data, str) else data.decode("utf-8-sig", "replace")
            return json.loads(text, strict=False)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def read_arguments(given: Any) -> Json | str:
    """A call's arguments as an object, or else as the model wrote them."""
    if isinstance(given, dict):
        return given
    text = given if isinstance(given, str) else json.dumps(given)
    if text.strip() in ("", "null"):
        return {}
    try:
        value = decode(text)
    except ValueError:
        return text
    return value if isinstance(value, dict) else text


def read_call(name: Any, arguments: Any, id: Any) -> ToolCall:
    if not isinstance(name, str):
        raise TypeError("a tool's name is not text")
    return ToolCall(name, read_arguments(arguments), str(id or ""))


def read_calls(name: Any, arguments: Any, id: Any) -> list[ToolCall]:
    """Some servers join the arguments of several calls to one tool, as `{...}{...}`."""
    call = read_call(name, arguments, id)
    if not isinstance(call.arguments, str):
        return [call]
    rest = call.arguments.strip()
    found: list[Json] = []
    with contextlib.suppress(ValueError, RecursionError):
        check_depth(rest)
        while rest.startswith("{") and len(found) < _MOST_JOINED:
            value, end = json.JSONDecoder(strict=False).raw_decode(rest)
            found.append(value)
            rest = rest[end:].lstrip(", \t\r\n")
    if not found or (len(found) == 1 and "{" not in rest):
        return [call]
    # An empty or a repeated object is the server's stutter, and not one more call.
    distinct = [value for i, value in enumerate(found) if value and value not in found[:i]]
    if "{" in rest:  # no tool takes this, so the model is told
        distinct.append(sendable_arguments(rest))
    return [
        ToolCall(name, value, f"{call.id}_{i}" if i and call.id else call.id)
        for i, value in enumerate(distinct or [{}])
    ]


def read_count(given: Any) -> int:
    """A number of tokens. One below zero would add to a budget, and a vast one has no price."""
    if not 0 <= (count := int(given or 0)) < 2**53:
        raise ValueError("a count of tokens is out of range")
    return count


def read_logprobs(entries: list[Json]) -> list[tuple[str, float]]:
    """llama.cpp writes null for a token that had no chance, where OpenAI writes -9999."""
    return [(e["token"], -9999.0 if e["logprob"] is None else e["logprob"]) for e in entries]


def read_sources(citations: list[Json]) -> list[Json]:
    """Each cited page once, in the form of `metadata["sources"]`."""
    pages: dict[str, Json] = {}
    for cited in citations:
        if url := cited.get("url"):
            title = cited.get("title") or ""
            page = {"id": url, "text": cited.get("content") or title, "source": url, "score": None}
            pages.setdefault(url, {**page, "metadata": {"url": url, "title": title}})
    return checked_sources(pages)


def checked_sources(pages: dict[str, Json]) -> list[Json]:
    for page in pages.values():
        if not all(isinstance(part, str) for part in (page["source"], page["text"])):
            raise TypeError("a citation is not text")
    return list(pages.values())


def sendable_arguments(arguments: Json | str) -> Json:
    """Many servers refuse a whole conversation for one call whose arguments are not an object."""
    return arguments if isinstance(arguments, dict) else {"invalid_arguments": arguments}


def sendable_id(id: str | None, accepted: str | None) -> str:
    """A call's id, or a stand-in where it was made by a provider with other rules."""
    id = id or ""
    return id if accepted is None or re.fullmatch(accepted, id) else digest(id)[:9]


def echo_for(vendor: str, message: Message, part: str) -> Any:
    """What this vendor gave with the turn, in this format."""
    return (message.echo.get(vendor) or {}).get(part) if message.echo else None


def with_instruction(messages: Iterable[Message], instruction: str) -> list[Message]:
    """Add to the opening system message, since many chat templates allow only one."""
    turns = list(messages)
    if turns and turns[0].role == "system":
        return [attrs.evolve(turns[0], text=f"{turns[0].text}\n\n{instruction}"), *turns[1:]]
    return [Message("system", instruction), *turns]


def cut_up(text: str, lengths: list[int]) -> list[str] | None:
    """A reply's text in the parts that it came in, or None if it has been edited since."""
    if sum(lengths) != len(text):
        return None
    start, parts = 0, []
    for length in lengths:
        parts.append(text[start : start + length])
        start += length
    return parts


class Reader(Generic[T]):
    """Builds one result from a whole body, or from the events of a stream.

    Attributes:
        ended: The stream has shown that the reply is whole.
        finished: Nothing more of use will come.
    """

    ended = finished = False

    def read_body(self, body: Json) -> None:
        raise NotImplementedError

    def read_event(self, event: Json) -> None:
        raise ValueError("it is a stream")

    def read_done(self) -> None:
        """Take note of a stream's `[DONE]`."""
        self.finished = True

    def result(self) -> T:
        raise NotImplementedError


class Thoughts:
    """Keeps the pieces of a model's reasoning, and shows each one to `on_piece`."""

    on_piece: OnToken = None

    def __init__(self) -> None:
        self.pieces: list[str] = []

    def add(self, piece: str) -> None:
        if not isinstance(piece, str):
            raise TypeError("a piece of the reasoning is not text")
        if piece:
            self.pieces.append(piece)
            if self.on_piece is not None:
                self.on_piece(piece)


class ReplyReader(Reader[Reply]):
    """Builds a reply. What it gives to `think` becomes the reply's `reasoning`.

    `hour_writes` are those of the cache writes that are kept for an hour, which costs more.
    """

    hour_writes = 0

    def __init__(self, vendor: str, on_token: OnToken) -> None:
        self._vendor = vendor
        self.thoughts = Thoughts()
        self.think = self.thoughts.add
        self._speech = Speech(on_token, self.think)

    def usage(self) -> Usage:
        """What the provider has counted so far."""
        raise NotImplementedError
