"""A client's messages and settings, whichever format they came in.

The rule: nothing that a client sends weighs as much as the pattern's own instructions, and what
has no effect here is named or refused.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from starlette.requests import Request

from brain._values.attachment import TYPES
from brain.authoring import Message
from brain.errors import ConfigError
from brain.patterns import Attachment
from brain.serving._http import Json, Refusal, bad_body, converted, read_json

_MAX_MESSAGES = 10_000
_MAX_FILES = 100
_SYSTEM = ("system", "developer")

# Chat programs send these fields by default, but here the pattern's own models decide such things.
_IGNORED = {
    *("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "max_tokens"),
    *("max_completion_tokens", "max_output_tokens", "reasoning", "reasoning_effort", "verbosity"),
    *("service_tier", "store", "metadata", "include", "truncation", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("tools", "parallel_tool_calls", "max_tool_calls"),
}
# Any other field is refused, unless it asks for what happens anyway.
_DEFAULTS: dict[str, list[Any]] = {
    "n": [1],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


class Said(NamedTuple):
    """A message as it was sent. Each of its `images` is a web address or a data URL."""

    role: str
    texts: Sequence[str]
    images: Sequence[str] = ()


class TextPart(msgspec.Struct, tag="text"):
    text: str


def said_in(role: str, content: str | Sequence[Any] | None) -> Said:
    """A message whose content is text, or a list of `TextPart`s and of images with a `url`."""
    parts: Sequence[Any] = [TextPart(content)] if isinstance(content, str) else content or ()
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    return Said(role, texts, [part.url for part in parts if not isinstance(part, TextPart)])


class OpenAIBody(msgspec.Struct, kw_only=True):
    """The fields that both of OpenAI's APIs have."""

    model: str | None = None
    stream: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None


Body = TypeVar("Body", bound=OpenAIBody)


async def read_body(request: Request, form: type[Body], max_bytes: int) -> tuple[Body, list[str]]:
    """The body, and the names of its fields that have no effect. One that must have one raises."""
    body = await read_json(request, Json, max_bytes)
    others = {name: value for name, value in body.items() if name not in form.__struct_fields__}
    for name, value in others.items():
        if value and name not in _IGNORED and value not in _DEFAULTS.get(name, ()):
            raise unsupported(name)
    ignored = [name for name in _IGNORED.intersection(others) if others[name] not in (None, [])]
    return converted(body, form), ignored


def unsupported(field: str) -> Refusal:
    message = f"This server cannot honour the field {field[:60]!r}. Leave it out."
    return Refusal(400, "unsupported_parameter", message)


def naming_ignored(names: Iterable[str]) -> dict[str, str]:
    """The header that tells a client what had no effect."""
    return {"x-ignored-fields": listed} if (listed := ", ".join(sorted({*names}))) else {}


def check_size(messages: int, images: int = 0) -> None:
    if messages > _MAX_MESSAGES or images > _MAX_FILES:
        raise bad_body(f"it has over {_MAX_MESSAGES:,} messages or {_MAX_FILES} images")


def task_and_history(sent: Sequence[Said]) -> tuple[Any, list[Message]]:
    """Call this in a thread: it checks each image, which would block the event loop."""
    check_size(len(sent), sum(len(each.images) for each in sent))
    sent = _with_late_instructions_first(sent)
    if not sent or sent[-1].role != "user":
        raise bad_body("the messages must end with one whose role is user")
    *earlier, last = map(_message, sent)
    if not (last.text.strip() or last.attachments):
        raise bad_body("the last message is empty")
    history = [message for message in earlier if message.text or message.attachments]
    return [last.text, *last.attachments] if last.attachments else last.text, history


def _with_late_instructions_first(sent: Sequence[Said]) -> list[Said]:
    """Some clients put a system message after the user's, where it would split the turn."""
    late: list[Said] = []
    rest: list[Said] = []
    for said in reversed(sent):
        is_late = said.role in _SYSTEM and (not rest or rest[-1].role == "assistant")
        (late if is_late else rest).append(said)
    once_each = {(*said.texts, *said.images): said for said in reversed(late)}
    return [*once_each.values(), *reversed(rest)]


def _message(said: Said) -> Message:
    if said.images and said.role == "assistant":
        raise bad_body("an assistant's message may have only text")
    role: Any = "assistant" if said.role == "assistant" else "user"
    files = [_attachment(url) for url in said.images] if said.images else ()
    return Message(role, "\n\n".join(said.texts), attachments=files)


def _attachment(url: str) -> Attachment:
    """The image at a data URL or a web address.

    Anything else is refused, since `Attachment` would take it as the path of a file on the server.
    """
    try:
        if found := re.match(r"(?i)data:[^,]{0,200};base64,", url):
            return Attachment(base64.b64decode("".join(url[found.end() :].split()), validate=True))
        if re.match("(?i)https?://", url):
            ending = re.split("[?#]", url)[0].rpartition(".")[2].lower()
            # The provider fetches the image and finds its real type, so a guess does no harm.
            kind = f"image/{ending}"
            return Attachment(url, kind if kind in TYPES else "image/jpeg")
    except (ConfigError, ValueError) as error:
        raise bad_body(f"an image cannot be read. {error}") from None
    raise bad_body("an image's url must be an http(s) address or a base64 data URL")


def message_of(task: str) -> Message:
    """A run's task, as the user's message that it was made from."""
    return Message("user", task, attachments=getattr(task, "attachments", ()))
