"""What the wire formats share: JSON, a reply's text as it arrives, and tool calls."""

from __future__ import annotations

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

Json = dict[str, Any]
OnToken = Callable[[str], None] | None
T = TypeVar("T")

_OPEN, _CLOSE = "<think>", "</think>"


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


def read_count(given: Any) -> int:
    """A number of tokens. One below zero would add to a budget, and a vast one has no price."""
    if not 0 <= (count := int(given or 0)) < 2**53:
        raise ValueError("a count of tokens is out of range")
    return count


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


class Speech:
    """Collects a reply's text and shows it, without the `<think>` block that it may open with."""

    def __init__(
        self, on_token: OnToken, on_thought: Callable[[str], None] = lambda _: None
    ) -> None:
        self._on_token, self._on_thought = on_token, on_thought
        self._pieces: list[str] = []
        self._held = ""
        self._state = "opening"

    def add(self, piece: str) -> None:
        if not isinstance(piece, str):
            raise TypeError("a piece of the text is not text")
        if self._state != "speaking":
            piece = self._past_thinking(piece)
        if piece:
            self._pieces.append(piece)
            if self._on_token is not None:
                self._on_token(piece)

    def finish(self) -> str:
        if self._state == "thinking":
            self._on_thought(self._held)
        held = self._held if self._state == "opening" else ""
        self._state, self._held = "speaking", ""
        self.add(held)
        return "".join(self._pieces)

    def _past_thinking(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        if self._state == "opening":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._state, text = "thinking", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start) and len(text) < 256:
                self._held = text
                return ""
        if self._state == "thinking":
            thought, closed, rest = text.partition(_CLOSE)
            if not closed:
                self._on_thought(text[: -len(_CLOSE)])
                self._held = text[-len(_CLOSE) :]
                return ""
            self._on_thought(thought)
            self._state, text = "pausing", rest
        if self._state == "pausing":
            text = text.lstrip()
        if text:
            self._state = "speaking"
        return text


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


class ReplyReader(Reader[Reply]):
    """Builds a reply. What it gives to `think` becomes the reply's `reasoning`.

    Attributes:
        hour_writes: Those of the cache writes that are kept for an hour, which costs more.
        on_reasoning: Is shown each piece of the reasoning.
    """

    hour_writes = 0
    on_reasoning: OnToken = None

    def __init__(self, vendor: str, on_token: OnToken) -> None:
        self._vendor = vendor
        self.thoughts: list[str] = []
        self._speech = Speech(on_token, self.think)

    def think(self, piece: str) -> None:
        """Keep and show the next piece of the model's reasoning."""
        if not isinstance(piece, str):
            raise TypeError("a piece of the reasoning is not text")
        if piece:
            self.thoughts.append(piece)
            if self.on_reasoning is not None:
                self.on_reasoning(piece)

    def usage(self) -> Usage:
        """What the provider has counted so far."""
        raise NotImplementedError
