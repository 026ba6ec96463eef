"""A reply's text as it arrives, parted from the reasoning that some models put before it."""

from __future__ import annotations

import re
from collections.abc import Callable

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
