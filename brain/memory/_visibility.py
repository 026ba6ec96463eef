"""What one reader is shown of the earlier turns.

A reader is an agent or a model call at one place in the tree, described by a `Delivery`. Two rules
hold:

- It is shown no more of a turn than reached its place then. An agent behind a step that redacts
  sees the redacted version, and sees nothing of a turn that never came through that step.
- It is shown no more than fits. The oldest turns are replaced by a summary, which is reused only
  for readers who would have been shown the same turns.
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
from brain.memory._timeline import Messages, Timeline, latest_sources
from brain.models._ask import ask_model

Summariser = Callable[[str, list[Message], int], str]  # see `summarise`

_SUMMARY = "(A summary of our conversation so far: {})"
_FILES = "(Files that were attached then, and are no longer shown: {}.)"
_LEFT_OUT = "(Some earlier messages of this conversation are left out.)"
_NO_ANSWER = "(The answer to this is left out.)"
_WORK = "{}\nThese calls had been made:\n{}"
_TOKENS_PER_CALL = 2000  # one call summarises this much, or the reader's limit if that is more
_MOST_FILES = 20
_MOST_UNSETTLED = 50  # turns that a summary watches. For older ones, `rewrite` marks the summary.

SUMMARISE = """\
{turns}

Summarise this conversation in at most {words} words, for whoever goes on with it. Keep its names, \
numbers, decisions and open requests."""

_PROMPT = Prompt(SUMMARISE, "turns", "words")
_MOST_WORDS = 2000
_LEAST_CHARACTERS = 200  # if even so few overflow a model's window, splitting will not help


class View:
    """The earlier turns for one reader: the newest summary that it may see, and the turns since.

    Args:
        timeline: The turns.
        reader: Where in the tree they are read.
        holders: The checks that the reader is inside. It does see the turns that these hold back.
        is_cautious: Whether the model that would write a summary might be one that a step keeps
            text from. Then, if any step changed a message, old turns are left out and not
            summarised.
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
        self._summary, self._last_covered = Summary(""), KeptTurn()
        # Each turn after the summary, oldest first, with what `shown_to` gave for it.
        self._rows: deque[tuple[KeptTurn, Messages | None]] = deque()
        self._has_gaps, self._is_storable = False, True
        with using_store():
            self._load()

    @property
    def turns(self) -> list[Messages]:
        """Oldest first, after one message with the summary and a note of any turns left out."""
        summary, shown = self._summary, [messages for _, messages in self._rows]
        notes = [_SUMMARY.format(summary.text)] if summary.text else []
        if summary.files:
            notes.append(_FILES.format(", ".join(summary.files)))
        if self._has_gaps or summary.has_gaps or None in shown:
            notes.append(_LEFT_OUT)
        first = [(Message("user", "\n".join(notes))._from_memory(),)] if notes else []
        return [*first, *filter(None, shown)]

    @property
    def untrusted(self) -> list[str]:
        """The latest sources of untrusted text in what is shown."""
        return self._untrusted_with(self._rows)

    def _untrusted_with(self, rows: Iterable[tuple[KeptTurn, Messages | None]]) -> list[str]:
        own = (source for turn, shown in rows if shown for source in turn.untrusted)
        return latest_sources([*self._summary.untrusted, *own])

    @property
    def tokens(self) -> int:
        """The estimated size of the turns that are shown in full."""
        return sum(_tokens(shown) for _, shown in self._rows if shown)

    def is_over(self, room: int) -> bool:
        """Whether it needs more than `room` tokens. The summary counts for at most half of them."""
        return self.tokens + min(len(self._summary.text) // 4, room // 2) > room

    def shorten(self, room: int, summarise: Summariser | None, keep: int) -> bool:
        """Summarise the oldest turns until the rest fit in half of `room`. Says whether any went.

        Half, so that it is seldom needed. The last `keep` turns always stay. If there is no
        `summarise`, or it fails, the turns are left out instead.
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
                self._adopt_summary(piece, text)
            else:  # summarise no later piece, so that the next try can cover this one
                summarise, self._has_gaps = None, True
        return went

    def _load(self) -> None:
        """Read turns from the newest back, until a usable summary or the limit is reached."""
        limit, size, has_versions = self._reader.limit, 0, False
        room = limit.max_tokens if limit.prompt is None and limit.max_tokens else math.inf
        for turn in self._timeline.newest_first():
            if summary := next(filter(self._may_use, reversed(turn.summaries)), None):
                self._summary, self._last_covered = summary, turn
                # Turns that have changed since the summary was written are shown beside it.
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
        """Whether other readers see less of the turn, so that a summary of it must not be saved."""
        return self._timeline.is_own(turn) or turn.seen_within(self._holders) != turn.seen_within()

    def _state(self, turn: KeptTurn) -> str:
        """How a turn stands. A summary notes this, to notice when one of its turns changes."""
        if (shown := turn.seen_within()) is None:
            return "held"
        is_screened = all(turn.passed(key) for key in self._screens)
        return shown.ended if is_screened or not shown.messages else "unscreened"

    def _may_use(self, summary: Summary) -> bool:
        """Whether this reader would have been shown the same turns as the summary's writer was.

        It must be behind the same checks, and get its text from the summary's reader with no step
        in between that changed any of those turns.
        """
        for each in self._reader.line() if summary.screens == self._screens else ():
            if each.key == summary.reader:
                return True
            if each.key in summary.changed or each.step in summary.changed:
                break
        return False

    def _adopt_summary(self, piece: Sequence[tuple[KeptTurn, Messages | None]], text: str) -> None:
        """Make `text` the summary up to the end of `piece`, and save it if others may use it."""
        old, turns = self._summary, [turn for turn, _ in piece]
        changed = {*old.changed, *(k for t in turns for k, own in t.versions.items() if own)}
        line = list(self._reader.line())
        # Save it for the place furthest up that sees the same text, so that most can share it.
        places = (at for at in line if {at.key, at.step} & changed or at.key == old.reader)
        reader = next(places, line[-1])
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
        self._last_covered = max(self._last_covered, *turns, key=lambda turn: turn.number)
        self._is_storable &= not any(shown and self._is_private(t) for t, shown in piece)

        def keep(turn: KeptTurn | None) -> KeptTurn | None:
            others = [each for each in turn.summaries if not self._may_use(each)] if turn else []
            return turn and attrs.evolve(turn, summaries=[*others, summary])

        is_next = not self._rows or self._rows[0][0].number > self._last_covered.number
        if self._is_storable and is_next and not self._has_gaps:
            self._timeline.update({self._last_covered.key: keep})


def shown_to(reader: Delivery, kept: KeptTurn, holders: set[str]) -> Messages | None:
    """The messages of a turn that this reader may see.

    None means that the turn is left out, and the model is told so. An empty tuple means that it is
    skipped in silence, because it is held back or has failed.
    """
    if (turn := kept.seen_within(holders)) is None or not turn.messages:
        return ()
    if turn.ended == FAILED and reader.key not in turn.versions:  # a step may have refused it
        return ()
    passed = {kept.passed(key) for key, _ in reader.screens} if reader.screens else ()
    if None in passed or NONE in passed or not (messages := as_delivered(reader, turn)):
        return None
    if turn.ended == INTERRUPTED and (work := turn.work.get(reader.key)):
        return (messages[0], interrupted_note(work))
    if ONLY_MESSAGE in passed or CHANGED in passed:
        return (messages[0], Message("assistant", _NO_ANSWER)._from_memory())
    return messages


def as_delivered(reader: Delivery, turn: KeptTurn) -> Messages | None:
    """The turn in the form in which it reached the reader's place, before any screening.

    It follows the reader's text back to the nearest place for which the turn has a version. None if
    it first meets a step that changes the text, since the turn never went through that step.
    """
    if turn.is_foreign and reader.chat.hides_foreign:
        return None
    for each in reader.line():
        if (key := each.key if each.key in turn.versions else each.step) in turn.versions:
            if (version := turn.versions[key]) is None:
                break
            is_from_elsewhere = each.model and each is not reader
            if is_from_elsewhere and any(name not in turn.verdicts for name, _ in reader.screens):
                return None  # the reader's checks saw the original, and not this version
            return None if version.is_hidden else _as_messages(version, turn, key == reader.key)
        if each.is_changed:
            return None
    return turn.messages


def _as_messages(version: Version, turn: KeptTurn, is_own: bool) -> Messages:
    """A version as a question and an answer. `is_own` says whether it is of the reader's place."""
    question = Message("user", version.text, attachments=version.attachments)._from_memory()
    if (last := turn.messages[-1]).role != "assistant":
        return (question,)
    answer = version.answer if turn.ended == ANSWERED else last.text
    # If another agent's answer was changed before it reached the user, either form of it may hold
    # what this reader must not see.
    if answer is None or not (is_own or answer == last.text):
        answer = _NO_ANSWER
    return question, Message("assistant", answer, echo=last.echo)._from_memory()


def interrupted_note(work: str) -> Message:
    """What is shown as the answer of an interrupted turn: a note, and its finished tool calls."""
    return Message("assistant", _WORK.format(NOTES[INTERRUPTED], work))._from_memory()


def _tokens(messages: Messages) -> int:
    return sum(map(Message.estimated_tokens, messages))


@attrs.frozen
class Limit:
    """How much of a conversation is sent, and what is done with the rest.

    Attributes:
        max_tokens: Past this, the oldest turns are summarised.
        prompt: Asks for the summary. If it is None, those turns are left out instead.
        model: The `Chat`'s own model. It writes the summary for the `Chat`'s direct child.
        key: The key of the delivery at the `Chat` that set this limit.
    """

    max_tokens: int | None = None
    prompt: Prompt | None = _PROMPT
    model: ModelLike | None = None
    key: str = ""


def summarise(
    before: str, messages: Iterable[Message], room: int, prompt: Prompt, model: ModelLike | None
) -> str:
    """Summarise the earlier summary `before` and the messages, in about half of `room` tokens.

    Text that overflows the model's window is summarised in halves. Gives "" if the model fails.
    """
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


def _transcript_line(message: Message) -> str:
    calls = (f"[called {call.name}({to_text(call.arguments)})]" for call in message.tool_calls)
    files = (f"[attached: {name}]" for name in file_names(message))
    return " ".join([f"{message.role}:", *filter(None, [message.text, *calls, *files])])


def file_names(message: Message) -> list[str]:
    return [each.name or each.media_type for each in message.attachments]
