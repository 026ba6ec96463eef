"""What one reader is shown of the earlier turns: no more than reached it, and no more than fits.

Asking a model for the summary of a conversation's oldest turns.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import attrs

from brain._runtime.deliveries import Delivery
from brain._runtime.dispatch import using_store
from brain._runtime.events import warn
from brain._values.messages import Message, ModelLike
from brain._values.plain import to_text
from brain._values.task import Prompt
from brain._values.turn import (
    ANSWERED,
    CHANGED,
    FAILED,
    INTERRUPTED,
    NONE,
    NOTES,
    ONLY_MESSAGE,
    REJECTED,
    KeptTurn,
    Summary,
    Version,
)
from brain.errors import ContextOverflowError, ModelError, OutputError
from brain.memory._timeline import Messages, Timeline, latest
from brain.models._ask import ask_model

Summariser = Callable[[str, list[Message], int], str]

_SUMMARY = "(A summary of our conversation so far: {})"
_FILES = "(Files that were attached then, and are no longer shown: {}.)"
_LEFT_OUT = "(Some earlier messages of this conversation are left out.)"
_NO_ANSWER = "(The answer to this is left out.)"
_WORK = "{}\nThese calls had been made:\n{}"
_TOKENS_PER_CALL = 2000  # tokens that are summarised in one call
_MOST_FILES = 20
_MOST_UNSETTLED = 50  # that a summary watches. Whoever changes an older one tells the summary.


class View:
    """The newest summary that this reader may see, and the turns after it.

    Args:
        timeline: The turns.
        reader: Where in the tree they are read.
        holders: The checks that the reader is inside. It sees the turns that they hold.
        is_cautious: Leave the oldest turns out, and not for a summary, if any step was given less.
    """

    def __init__(
        self,
        timeline: Timeline,
        reader: Delivery,
        holders: Iterable[str],
        is_cautious: bool = False,
    ) -> None:
        self._is_cautious = is_cautious
        self._timeline, self._reader, self._holders = timeline, reader, set(holders)
        self._screens = [key for key, _ in reader.screens]
        self._summary, self._covered = Summary(""), KeptTurn()  # and the turn that keeps it
        self._rows: deque[tuple[KeptTurn, Messages | None]] = deque()
        self._has_gaps, self._is_storable = False, True
        with using_store():
            self._load()

    @property
    def turns(self) -> list[Messages]:
        """Oldest first. Before them is a message with the summary, and a note of any gaps."""
        summary, shown = self._summary, [messages for _, messages in self._rows]
        has_gaps = self._has_gaps or summary.has_gaps or None in shown
        notes = [
            summary.text and _SUMMARY.format(summary.text),
            summary.files and _FILES.format(", ".join(summary.files)),
            has_gaps and _LEFT_OUT,
        ]
        opening = "\n".join(note for note in notes if isinstance(note, str) and note)
        first = [(Message("user", opening)._from_memory(),)] if opening else []
        return [*first, *filter(None, shown)]

    @property
    def untrusted(self) -> list[str]:
        return self._untrusted_with(self._rows)

    def _untrusted_with(self, rows: Iterable[tuple[KeptTurn, Messages | None]]) -> list[str]:
        own = (source for turn, shown in rows if shown for source in turn.untrusted)
        return latest([*self._summary.untrusted, *own])

    @property
    def tokens(self) -> int:
        """Of the turns that are not summarised."""
        return sum(_tokens(shown) for _, shown in self._rows if shown)

    def is_over(self, room: int) -> bool:
        return self.tokens + min(len(self._summary.text) // 4, room // 2) > room

    def shorten(self, room: int, summarise: Summariser | None, keep: int) -> bool:
        """Summarise the oldest turns until the rest fill half of `room`, so that it is seldom done.

        The last `keep` turns stay. Says whether any went.
        """
        size, left = self.tokens, sum(bool(shown) for _, shown in self._rows) - keep
        went = left > 0 and size > room / 2
        while left > 0 and size > room / 2:
            piece, start = [], size  # in pieces, since all may be more than a model can read
            while left > 0 and size > room / 2 and start - size < max(room, _TOKENS_PER_CALL):
                piece.append(row := self._rows.popleft())
                size, left = size - _tokens(row[1] or ()), left - bool(row[1])
            messages = [message for _, shown in piece for message in shown or ()]
            if summarise and (text := summarise(self._summary.text, messages, room)):
                self._cover(piece, text)
            else:  # no more is summarised now, so that the next try covers what was left out
                summarise, self._has_gaps = None, True
        return went

    def _load(self) -> None:
        limit, size, has_versions = self._reader.limit, 0, False
        room = limit.max_tokens if limit.prompt is None and limit.max_tokens else math.inf
        for turn in self._timeline.newest_first():
            if summary := next(filter(self._may_use, reversed(turn.summaries)), None):
                self._summary, self._covered = summary, turn
                now = self._timeline.get(summary.unsettled).values()
                changed = (t for t in now if self._state(t) != summary.unsettled[t.key])
                for each in sorted(changed, key=lambda each: -each.number):
                    self._rows.appendleft((each, shown_to(self._reader, each, self._holders)))
                return
            shown = shown_to(self._reader, turn, self._holders)
            if shown and room != math.inf:
                talk = tuple(m for m in shown if m.role != "tool" and not m.tool_calls)
                shown = shown if _tokens(shown) <= room else talk
                if (room := room - _tokens(shown)) < 0 and any(row[1] for row in self._rows):
                    return
            self._rows.appendleft((turn, shown))
            if self._is_cautious and limit.max_tokens:
                size += _tokens(shown or ())
                has_versions |= any(turn.versions.values())
                if size > limit.max_tokens and has_versions:
                    self.shorten(limit.max_tokens, None, keep=1)
                    self._has_gaps = True
                    return

    def _is_private(self, turn: KeptTurn) -> bool:
        """Whether others must not see it as this reader does, and so no summary of that either."""
        return self._timeline.is_own(turn) or turn.seen_within(self._holders) != turn.seen_within()

    def _state(self, turn: KeptTurn) -> str:
        if (shown := turn.seen_within()) is None:
            return "held"
        is_screened = all(turn.passed(key) for key in self._screens)
        return shown.ended if is_screened or not shown.messages else "unscreened"

    def _may_use(self, summary: Summary) -> bool:
        """Whether this reader would have been shown the same turns as the one that made it."""
        for each in self._reader.line() if summary.screens == self._screens else ():
            if each.key == summary.reader:
                return True
            if each.key in summary.changed or each.step in summary.changed:
                break
        return False

    def _cover(self, piece: Sequence[tuple[KeptTurn, Messages | None]], text: str) -> None:
        old, turns = self._summary, [turn for turn, _ in piece]
        changed = {*old.changed, *(k for t in turns for k, own in t.versions.items() if own)}
        line = list(self._reader.line())
        reader = next(
            (d for d in line if {d.key, d.step} & changed or d.key == old.reader), line[-1]
        )
        states = old.unsettled | {turn.key: self._state(turn) for turn in turns}
        unsettled = [(k, v) for k, v in states.items() if v not in (ANSWERED, REJECTED, FAILED, "")]
        files = (name for _, shown in piece for m in shown or () for name in file_names(m))
        self._summary = summary = Summary(
            text,
            reader.key,
            self._screens,
            sorted(changed),
            dict(unsettled[-_MOST_UNSETTLED:]),
            self._untrusted_with(piece),
            [*old.files, *files][-_MOST_FILES:],
            old.has_gaps or any(shown is None for _, shown in piece),
        )
        self._covered = max(self._covered, *turns, key=lambda turn: turn.number)
        self._is_storable &= not any(shown and self._is_private(t) for t, shown in piece)

        def keep(turn: KeptTurn | None) -> KeptTurn | None:
            others = [each for each in turn.summaries if not self._may_use(each)] if turn else []
            return turn and attrs.evolve(turn, summaries=[*others, summary])

        is_next = not self._rows or self._rows[0][0].number > self._covered.number
        if self._is_storable and is_next and not self._has_gaps:
            self._timeline.update({self._covered.key: keep})


def shown_to(reader: Delivery, kept: KeptTurn, holders: set[str]) -> Messages | None:
    """A turn as a reader may see it. None if it is left out, and empty if it is for nobody."""
    if (turn := kept.seen_within(holders)) is None or not turn.messages:
        return ()
    if turn.ended == FAILED and reader.key not in turn.versions:  # a step may have refused it
        return ()
    passed = {kept.passed(key) for key, _ in reader.screens} if reader.screens else ()
    if None in passed or NONE in passed or not (messages := as_delivered(reader, turn)):
        return None
    if turn.ended == INTERRUPTED and (work := turn.work.get(reader.key)):
        return (messages[0], with_work(work))
    if ONLY_MESSAGE in passed or CHANGED in passed:
        return (messages[0], Message("assistant", _NO_ANSWER)._from_memory())
    return messages


def as_delivered(reader: Delivery, turn: KeptTurn) -> Messages | None:
    """The turn as it reached this place, or would have. None if a step stands in between."""
    if turn.is_foreign and reader.chat.hides_foreign:
        return None
    for each in reader.line():
        if (key := each.key if each.key in turn.versions else each.step) in turn.versions:
            if (version := turn.versions[key]) is None:
                break
            is_from_elsewhere = each.model and each is not reader
            if is_from_elsewhere and any(name not in turn.verdicts for name, _ in reader.screens):
                return None  # the checks here have seen only the text that it was made of
            return None if version.is_hidden else _messages(version, turn, key == reader.key)
        if each.is_changed:
            return None
    return turn.messages


def _messages(version: Version, turn: KeptTurn, is_own: bool) -> Messages:
    question = Message("user", version.text, attachments=version.attachments)._from_memory()
    if (last := turn.messages[-1]).role != "assistant":
        return (question,)
    answer = version.answer if turn.ended == ANSWERED else last.text
    # If another's answer was changed on its way out, either form may hold what must not be shown.
    if answer is None or not (is_own or answer == last.text):
        answer = _NO_ANSWER
    return question, Message("assistant", answer, echo=last.echo)._from_memory()


def with_work(work: str) -> Message:
    return Message("assistant", _WORK.format(NOTES[INTERRUPTED], work))._from_memory()


def _tokens(messages: Messages) -> int:
    return sum(map(Message.estimated_tokens, messages))


SUMMARISE = """\
{turns}

Summarise this conversation in at most {words} words, for whoever goes on with it. Keep its names, \
numbers, decisions and open requests."""

_PROMPT = Prompt(SUMMARISE, "turns", "words")
_MOST_WORDS = 2000
_LEAST_CHARACTERS = 200  # characters; if a model cannot read so few, it has another fault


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
            if len(text) < _LEAST_CHARACTERS:
                raise
            half = text.find("\n", len(text) // 2, len(text) * 3 // 4) + 1 or len(text) // 2
            return ask(ask(before, text[:half]), text[half:])
        if not summary:
            raise OutputError("The summary was empty.")
        return summary

    try:
        summary = ask(before, "\n".join(map(_transcript_line, messages)))
        return ask("", summary) if len(summary) > 8 * words else summary
    except ModelError as error:
        warn("The summary failed, so the oldest turns are left out this time", error=error)
        return ""


def file_names(message: Message) -> list[str]:
    return [each.name or each.media_type for each in message.attachments]


def _transcript_line(message: Message) -> str:
    calls = (f"[called {call.name}({to_text(call.arguments)})]" for call in message.tool_calls)
    files = (f"[attached: {name}]" for name in file_names(message))
    return " ".join([f"{message.role}:", *filter(None, [message.text, *calls, *files])])
