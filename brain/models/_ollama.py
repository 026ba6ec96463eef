"""Noticing that Ollama has cut a prompt.

Ollama drops what does not fit its context and answers as if nothing had happened. It first drops
the oldest messages, and then cuts what is left to the context's size, or to half of it. Only its
count of the prompt's tokens shows that. We lack its tokenizer, so the count is compared with the
fewest tokens that a tokenizer would need, and with its count of the conversation's last prompt.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import attrs

from brain._values.messages import Message, Request
from brain._values.usage import Usage
from brain.errors import ContextOverflowError

_SMALLEST_CONTEXT = 2048  # the default of old versions
_MARKS = r"!-/:-@\[-`{-~"  # ASCII's punctuation
_CJK = "\u3000-\u9fff\uac00-\ud7af\uff00-\uffef"
# The most that tokenizers put in one token: a word with a mark before it, three digits, a few
# Chinese, Japanese or Korean characters, or a run of marks.
_TOKEN = re.compile(
    rf"[{_MARKS}]?[^\s\d{_MARKS}{_CJK}]{{1,16}}|\d{{1,3}}|[{_CJK}]{{1,3}}|[{_MARKS}]+"
)


@attrs.define
class PromptCounts:
    """Checks the counts of one model on one server.

    A few versions of Ollama leave out of the count what their prompt cache had. That shows as a low
    count for a prompt that surely fits. From then on, only a count at a context's limit is a cut.
    """

    _omits_cached: bool = False
    _last: tuple[int, int, int] = (0, 0, 0)  # a whole prompt: its messages, their hash, its count

    def check(self, request: Request, usage: Usage) -> None:
        """Raise `ContextOverflowError` if the count shows that part of the prompt was not read."""
        counted = usage.input_tokens
        if usage.cached_tokens > counted:
            counted += usage.cached_tokens
        if not counted:
            return
        likely, least = _likely_tokens(request.messages), _least_tokens(request.messages)
        fits = likely <= _SMALLEST_CONTEXT
        length, hashed, before = self._last
        if hashed == _hash(request, length):  # it goes on from a prompt whose count is known
            known, added = request.messages[:length], request.messages[length:]
            fits |= 2 * _likely_tokens(added) <= -before % 1024  # a context is a multiple of that
            # Templates leave out the reasoning that came before a user's message.
            if not (any(m.echo for m in known) and any(m.role == "user" for m in added)):
                least = max(least, before + _least_tokens(added))
        self._omits_cached |= fits and counted < least / 2
        is_short = counted < least and not self._omits_cached
        if not fits and (is_short or (_is_at_a_limit(counted) and likely > 1.1 * counted)):
            error = ContextOverflowError(
                f"Ollama read only {counted:,} tokens of about {max(likely, least):,}, so it has "
                "cut the prompt. Start its server with a larger OLLAMA_CONTEXT_LENGTH."
            )
            error.usage = usage
            raise error
        self._last = len(request.messages), _hash(request, len(request.messages)), counted


def _hash(request: Request, length: int) -> int:
    """A hash of all that is in the prompt up to the end of its first `length` messages."""
    messages = ((m.text, len(m.attachments), bool(m.echo)) for m in request.messages[:length])
    return hash((repr(request.tools), repr(request.output), request.must_answer, *messages))


def _likely_tokens(messages: Sequence[Message]) -> int:
    return sum(attrs.evolve(each, attachments=()).estimated_tokens() for each in messages)


def _least_tokens(messages: Sequence[Message]) -> int:
    texts = (f"{m.text} {[call.arguments for call in m.tool_calls] or ''}" for m in messages)
    pieces = sum(len(_TOKEN.findall(text)) for text in texts)
    return int(0.9 * min(pieces, _likely_tokens(messages)))


def _is_at_a_limit(counted: int) -> bool:
    """Whether it is within a few tokens of a power of two, as the sizes of contexts are."""
    limit = 1 << (counted - 5).bit_length()
    return limit >= _SMALLEST_CONTEXT and limit - counted <= 8
