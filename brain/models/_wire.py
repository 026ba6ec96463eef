"""What the wire formats share: JSON, tool calls, and reading a reply.

A reply's text as it arrives, parted from the reasoning that some models put before it.

What the wire formats share about attachments: their encoding, and who takes which.
"""

from __future__ import annotations

import base64
import contextlib
import io
import json
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import attrs
import msgspec

from brain._values.attachment import Attachment
from brain._values.depth import check_depth
from brain._values.messages import Message, Reply, ToolCall
from brain._values.plain import digest, encodable
from brain._values.usage import Usage
from brain.errors import ContextOverflowError, ModelError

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


_END = "</think>"
_TAGS = {"<think>": _END, "<thought>": "</thought>"}


class Speech:
    """Collects a reply's text and shows it. Reasoning in tags at its start goes to `on_thought`.

    Some chat templates write `<think>` themselves, so that the reply has only the closing tag.

    Attributes:
        waits: Such a lone tag is expected, so no text is shown before it or the end of the reply.
        on_lone_tag: Is called if one comes.
    """

    waits = False
    on_lone_tag: Callable[[], None] | None = None

    def __init__(self, on_token: Callable[[str], None] | None, on_thought: Callable[[str], None]):
        self._on_token, self._on_thought = on_token, on_thought
        self._pieces: list[str] = []
        self._held = ""  # what may turn out to be part of a tag
        self._closing = ""  # the tag that ends the block which is open
        self._speaking = self._has_thought = self._after_block = False

    def add(self, piece: str) -> None:
        if not isinstance(piece, str):
            raise TypeError("a piece of the text is not text")
        if not self._speaking:
            piece = self._past_thinking(piece)
        if not piece:
            return
        self._pieces.append(piece)
        if self.waits:
            if _END in "".join(self._pieces[-len(_END) :]):
                self._settle()
        elif self._on_token is not None:
            self._on_token(piece)

    def note_reasoning(self) -> None:
        """The reasoning has come in another way, so a lone tag is just text."""
        self._has_thought = True
        self.waits = self.waits and bool(self._pieces)

    def finish(self) -> str:
        if self.waits or not self._has_thought:
            self._settle()
        held, self._held, self._speaking = self._held, "", True
        if held:
            (self._on_thought if self._closing else self.add)(held)
        return "".join(self._pieces)

    def _settle(self) -> None:
        """Take out what came before a lone closing tag, and show what has waited."""
        text, waited, self.waits = "".join(self._pieces), self.waits, False
        thought, tag, rest = text.partition(_END)
        if tag and not self._has_thought and not _is_mention(thought, rest):
            self._has_thought = self._after_block = True
            if self.on_lone_tag is not None:
                self.on_lone_tag()
            self._on_thought(thought)
            text = rest.lstrip()
            self._pieces, self._speaking = [text], bool(text)
        if waited and text and self._on_token is not None:
            self._on_token(text)

    def _past_thinking(self, piece: str) -> str:
        if piece[:1].isalnum() and not (self._held or self._closing):  # the usual start
            self._speaking = True
            return piece
        text, self._held = self._held + piece, ""
        while True:
            if self._closing:
                thought, closed, rest = text.partition(self._closing)
                if not closed:
                    thought, self._held = text[: -len(self._closing)], text[-len(self._closing) :]
                self._on_thought(thought)
                if not closed:
                    return ""
                self._closing, text = "", rest
                self._after_block = True
            start = text.lstrip()
            if not start.startswith(tuple(_TAGS)):
                break
            name, _, text = start.partition(">")
            self._closing = _TAGS[f"{name}>"]
            self.note_reasoning()
        if self._after_block:
            text = start
        if start[:1] in ("", "<") and len(text) < 256 and any(t.startswith(start) for t in _TAGS):
            self._held = text
            return ""
        self._speaking = True
        return text


def _is_mention(before: str, after: str) -> bool:
    """Whether a closing tag is part of the answer: of a pair, of JSON, of code or of a sentence."""
    return bool(
        "<think>" in before
        or before.lstrip().startswith(('{"', '["', "{\n", "[{", "[\n"))
        or before.count("```") % 2
        or before.rpartition("\n")[2].count("`") % 2
        or (before.endswith(('"', "'")) and after.startswith(before[-1]))
        or (before.endswith(" ") and re.match(r" [a-z]|[.,;:)]", after))
    )


# An agent sends each attachment again on every turn.
_ENCODED: weakref.WeakKeyDictionary[Attachment, str] = weakref.WeakKeyDictionary()
_MOST_ENCODED = 64
_MB = 2**20  # the larger reading of a stated limit, so that we refuse nothing that would pass
# In one request: images, MB of attachments in base64, and MB of PDFs.
_LIMITS = {"openai": (1500, 512, 50), "anthropic": (600, 32, 32)}
_MEDIA_WORDS = re.compile(r"image|audio|pdf|document|\bfile|media|vision|modal", re.IGNORECASE)


def kind_of(file: Attachment) -> str:
    """`"image"`, `"audio"` or `"pdf"`."""
    return "pdf" if file.media_type == "application/pdf" else file.media_type.partition("/")[0]


def as_base64(file: Attachment) -> str:
    if (text := _ENCODED.get(file)) is None:
        if len(_ENCODED) >= _MOST_ENCODED:  # a batch may keep thousands of attachments alive
            _ENCODED.clear()
        text = _ENCODED[file] = base64.b64encode(file.data or b"").decode()
    return text


def as_url(file: Attachment) -> str:
    return file.url or f"data:{file.media_type};base64,{as_base64(file)}"


def pdf_name(file: Attachment) -> str:
    """A provider may go by the ending."""
    name = file.name or "document"
    return name if name.lower().endswith(".pdf") else f"{name}.pdf"


def content_parts(
    text: str, files: Sequence[Attachment], part: Callable[[Attachment], Json], text_type: str
) -> list[Json]:
    """A text and its attachments. Several are each named, so that the text can refer to one."""
    parts = [{"type": text_type, "text": text}] if text.strip() else []
    for file in files:
        if file.name and len(files) > 1:
            parts.append({"type": text_type, "text": f"{file.name}:"})
        parts.append(part(file))
    return parts


def attachments_of(messages: Sequence[Message]) -> list[Attachment]:
    files: list[Attachment] = []
    for message in messages:
        if message.attachments:
            if message.role not in ("user", "tool"):
                raise ModelError(
                    f"A message by the {message.role} cannot have attachments, and one has "
                    f"{message.attachments[0]!r}. Put it in a user's message."
                )
            files += message.attachments
    return files


def cannot_take(who: str, file: Attachment, what: str, fix: str) -> ModelError:
    return ModelError(f"{who} takes no {what}, so {file!r} was not sent. {fix}")


def by_url_refused(who: str, file: Attachment) -> ModelError:
    fix = "Download it, and attach the file."
    return cannot_take(who, file, f"{file.media_type} by URL", fix)


def check_limits(files: Sequence[Attachment], provider: str) -> None:
    """Raise a `ModelError` for what is over a limit that the provider states."""
    if provider not in _LIMITS:
        return
    images = [file for file in files if kind_of(file) == "image"]
    for image in images if provider == "anthropic" else ():
        _check_anthropic_image(image, among_many=len(images) > 20)
    amounts = {
        "images": len(images),
        "MB of attachments in base64": sum(len(file.data or b"") for file in files) * 4 / 3 / _MB,
        "MB of PDFs": sum(len(file.data or b"") for file in files if kind_of(file) == "pdf") / _MB,
    }
    for (what, amount), most in zip(amounts.items(), _LIMITS[provider], strict=True):
        if amount > most:
            raise ContextOverflowError(
                f"{provider} takes {most} {what} in a request, and this one has "
                f"{round(amount, 1):g}, earlier turns included. Send fewer or smaller ones."
            )


def _check_anthropic_image(file: Attachment, *, among_many: bool) -> None:
    from PIL import Image

    if file.data is None:
        return
    side = 2000 if among_many else 8000
    with Image.open(io.BytesIO(file.data)) as image:  # reads only the header
        if len(file.data) > 10 * _MB or max(image.size) > side:
            what = f"image over 10 MB or {side} pixels a side"
            what += " in a request with over 20 images" if among_many else ""
            raise cannot_take("anthropic", file, what, "Scale it down.")


def explain_refusal(error: ModelError, files: Sequence[Attachment]) -> None:
    """Add the likely cause to a provider's own words, which seldom name the file or the fix."""
    if error.status == 413 or (
        error.status in (400, 404, 415, 422, 500) and _MEDIA_WORDS.search(str(error))
    ):
        named = ", ".join(map(repr, files[-3:])) + (" and more" if len(files) > 3 else "")
        advice = "If this model cannot take that, choose one that can, or convert or shrink it."
        error.args = (f"{error} [The request had {named}. {advice}]",)
