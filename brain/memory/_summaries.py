"""Asking a model for the summary of a conversation's oldest turns."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from brain._runtime.events import warn
from brain._values.messages import Message, ModelLike
from brain._values.plain import to_text
from brain._values.task import Prompt
from brain.errors import ContextOverflowError, ModelError, OutputError
from brain.models._ask import ask_model

SUMMARISE = """\
{turns}

Summarise this conversation in at most {words} words, for whoever goes on with it. Keep its names, \
numbers, decisions and open requests."""

_PROMPT = Prompt(SUMMARISE, "turns", "words")
_MOST_WORDS = 2000
_LEAST_PIECE = 200  # characters; if a model cannot read so few, it has another fault


@attrs.frozen
class Limit:
    """How much of a conversation is sent.

    Attributes:
        max_tokens: Past this, the oldest turns are summarised.
        prompt: Asks for the summary. If it is None, those turns are left out instead.
        model: The chat's own. It writes the summary for the chat's direct child.
        key: That of the chat's delivery.
    """

    max_tokens: int | None = None
    prompt: Prompt | None = _PROMPT
    model: ModelLike | None = None
    key: str = ""


def summarise(
    before: str, messages: Iterable[Message], room: int, prompt: Prompt, model: ModelLike | None
) -> str:
    """`before` and the messages in half of `room` tokens, or "" if no whole reply came."""
    words = min(max(room // 4, 20), _MOST_WORDS)

    def ask(before: str, text: str) -> str:
        asked = prompt.fill(turns=f"{before}\n{text}".strip(), words=str(words))
        try:
            summary = ask_model([Message("user", asked)], model=model).text.strip()
        except ContextOverflowError:
            if len(text) < _LEAST_PIECE:
                raise
            half = text.find("\n", len(text) // 2, len(text) * 3 // 4) + 1 or len(text) // 2
            return ask(ask(before, text[:half]), text[half:])
        if not summary:
            raise OutputError("The summary was empty.")
        return summary

    try:
        summary = ask(before, "\n".join(map(_line, messages)))
        return ask("", summary) if len(summary) > 8 * words else summary
    except ModelError as error:
        warn("The summary failed, so the oldest turns are left out this time", error=error)
        return ""


def file_names(message: Message) -> list[str]:
    return [each.name or each.media_type for each in message.attachments]


def _line(message: Message) -> str:
    calls = (f"[called {call.name}({to_text(call.arguments)})]" for call in message.tool_calls)
    files = (f"[attached: {name}]" for name in file_names(message))
    return " ".join([f"{message.role}:", *filter(None, [message.text, *calls, *files])])
