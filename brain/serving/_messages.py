"""An OpenAI chat request, read as a task and the history before it."""

from __future__ import annotations

import base64
import re
from typing import Any, Literal

import msgspec

from brain._values.attachment import TYPES
from brain.authoring import Message
from brain.errors import ConfigError
from brain.patterns import Attachment
from brain.serving._http import Refusal, bad_body

MAX_MESSAGES = 10_000
MAX_FILES = 100

# Chat programs send these unasked. The tree's own models decide them, and the reply says so.
_IGNORED = {
    *("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "max_tokens"),
    *("max_completion_tokens", "reasoning_effort", "verbosity", "service_tier", "store"),
    *("metadata", "prompt_cache_key", "parallel_tool_calls"),
}
# Any other field is refused, unless it asks for what happens anyway.
_DEFAULTS: dict[str, list[Any]] = {
    "n": [1],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


class _Part(msgspec.Struct, tag_field="type"):
    pass


class _Text(_Part, tag="text"):
    text: str


class _Url(msgspec.Struct):
    url: str


class _Image(_Part, tag="image_url"):
    image_url: _Url


class _Said(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text | _Image]
    tool_calls: list[Any] | None = None

    def message(self) -> Message:
        parts = [_Text(self.content)] if isinstance(self.content, str) else self.content
        text = "\n\n".join(part.text for part in parts if isinstance(part, _Text))
        files = [_attachment(part.image_url.url) for part in parts if isinstance(part, _Image)]
        if self.tool_calls or (files and self.role == "assistant"):
            raise bad_body("an assistant's message may have only text")
        # A client's system message must not weigh as much as the tree's own instructions.
        return Message("assistant" if self.role == "assistant" else "user", text, attachments=files)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChatRequest(msgspec.Struct):
    messages: list[_Said]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def task_and_history(self) -> tuple[Any, list[Message]]:
        """It checks each image, which takes too long for the event loop."""
        *history, last = (said.message() for said in self.messages)
        if not (last.text.strip() or last.attachments):
            raise bad_body("the last message is empty")
        return [last.text, *last.attachments] if last.attachments else last.text, history


def read_chat(body: dict[str, Any]) -> tuple[ChatRequest, list[str]]:
    """The request, and the names of those of its fields that have no effect."""
    others = {k: v for k, v in body.items() if k not in ChatRequest.__struct_fields__}
    for name, value in others.items():
        if value and name not in _IGNORED and value not in _DEFAULTS.get(name, ()):
            message = f"This server cannot honour the field {name[:60]!r}. Leave it out."
            raise Refusal(400, "unsupported_parameter", message)
    try:
        chat = msgspec.convert(body, ChatRequest)
    except msgspec.ValidationError as error:
        raise bad_body(error) from None
    if not chat.messages or chat.messages[-1].role != "user":
        raise bad_body("messages must end with one of the user's")
    files = sum(
        isinstance(part, _Image)
        for said in chat.messages
        if isinstance(said.content, list)
        for part in said.content
    )
    if len(chat.messages) > MAX_MESSAGES or files > MAX_FILES:
        raise bad_body(f"it has over {MAX_MESSAGES:,} messages or {MAX_FILES} images")
    return chat, sorted(name for name in _IGNORED if others.get(name) is not None)


def _attachment(url: str) -> Attachment:
    """Only bytes or a web address reach `Attachment`, which would read any other text as a path."""
    try:
        if found := re.match(r"(?i)data:[^,]{0,200};base64,", url):
            return Attachment(base64.b64decode("".join(url[found.end() :].split()), validate=True))
        if re.match("(?i)https?://", url):
            ending = re.split("[?#]", url)[0].rpartition(".")[2].lower()
            # A provider fetches an image and sees its type. It only needs to know that it is one.
            kind = f"image/{ending}"
            return Attachment(url, kind if kind in TYPES else "image/jpeg")
    except (ConfigError, ValueError) as error:
        raise bad_body(f"an image cannot be read. {error}") from None
    raise bad_body("an image's url must be an http(s) address or a base64 data URL")
