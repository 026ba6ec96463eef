"""The turns of a chat, kept between runs."""

from __future__ import annotations

import collections
import itertools
import math
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import attrs

from brain._runtime.attempt import using_store
from brain._runtime.frame import current_frame
from brain._runtime.marks import UNTRUSTED, mark, marks
from brain._values import checks
from brain._values.messages import Message
from brain._values.plain import digest
from brain._values.recipe import Remembered
from brain.errors import ConfigError, WrongTypeError

if TYPE_CHECKING:
    from brain.memory._stored_turns import StoredTurns
    from brain.stores import Store

Turn = tuple[Message, ...]
SUMMARY = "summary"  # under this key are the summary, and the key of the last turn that it covers
_SUMMARY = "(A summary of our conversation so far: {})"


class Conversation(Remembered):
    """Give it to an `Agent` or `ReActAgent` as `memory=`, and each run sees the earlier ones.

    A turn is a task with all that led to its answer, tool calls included. It is added when the
    agent has its answer, and only once, however often the run is resumed.

    Args:
        store: A file, `postgresql://...`, or a store of runs to share. By default, memory.
        id: Which of the store's conversations this is.
        max_tokens: Only the newest turns that fit in this are sent, at an estimated four bytes a
            token, but always the last question and its answer. All are kept.

    >>> from brain.patterns import Agent
    >>> from brain.testing import ScriptedModel
    >>> chat = Conversation()
    >>> _ = Agent(memory=chat, model=ScriptedModel(["Hello, Ada."])).run("I am Ada.")
    >>> [message.text for message in chat.messages]
    ['I am Ada.', 'Hello, Ada.']
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        id: str = "default",
        max_tokens: int | None = None,
    ) -> None:
        self.id = checks.text("id", id)
        self.max_tokens = checks.optional_cap("max_tokens", max_tokens)
        self._turns: _HeldTurns | StoredTurns = _HeldTurns()
        if store is not None:
            from brain.memory._stored_turns import StoredTurns

            self._turns = StoredTurns(store, id)

    @property
    def messages(self) -> list[Message]:
        """All the messages, oldest first."""
        with using_store():
            return [m for _, turn in [*self._turns.newest_first()][::-1] for m in turn]

    def recent_turns(self) -> list[Turn]:
        """The newest turns that fit in `max_tokens`, and at least one, oldest first.

        A turn that does not fit whole comes without its tool calls and their results.
        """
        turns: list[Turn] = []
        room = self.max_tokens or math.inf
        with using_store():
            for _, whole in self._turns.newest_first():
                talk = tuple(m for m in whole if m.role != "tool" and not m.tool_calls)
                turn = whole if _tokens(whole) <= room else talk
                room -= _tokens(turn)
                if room < 0 and turns:
                    break
                turns.append(tuple(message._from_memory() for message in turn))
                _read(whole)
        return turns[::-1]

    def add_turn(self, messages: Iterable[Message]) -> None:
        """Add a user's message and all that answered it. A resume of this call adds nothing."""
        turn = tuple(messages)
        if not all(isinstance(message, Message) for message in turn):
            raise WrongTypeError(f"A turn is a list of Messages, got {checks.describe(turn)}.")
        if not turn:
            raise ConfigError("A turn needs at least one message.")
        with using_store():
            self._turns.add(self._key(turn), _tokens(turn), _stamped(turn))

    def set_turn(self, key: str, messages: Iterable[Message]) -> list[Message]:
        """Add a turn under `key`, or change that one in its place. No messages remove it.

        Gives the turn as it is kept.
        """
        turn = _stamped(tuple(messages))
        with using_store():
            self._turns.set(key, _tokens(turn), turn)
        return list(turn)

    def history(
        self, summarise: Callable[[str, list[Message]], str], *, before: str = ""
    ) -> list[Message]:
        """The messages before the turn `before`. Past `max_tokens`, the oldest as a summary.

        `summarise(summary, messages)` gives the new summary, which is kept. The turns are then
        halved, so that it is seldom called.
        """
        with using_store():
            stored = self._turns.get(SUMMARY) if self.max_tokens else ()
            summary, last = (stored[0].text, stored[1].text) if stored else ("", None)
            newest = itertools.takewhile(lambda pair: pair[0] != last, self._turns.newest_first())
            if self._turns.get(before):
                newest = itertools.dropwhile(lambda pair: pair[0] != before, newest)  # type: ignore[assignment]
            turns = collections.deque(reversed([pair for pair in newest if pair[0] != before]))
        _read((*stored, *(message for _, turn in turns for message in turn)))
        room, size = self.max_tokens or math.inf, sum(_tokens(turn) for _, turn in turns)
        is_over, is_working = size + len(summary) // 4 > room, True
        while is_over and len(turns) > 1 and size > room / 2:
            old: list[Message] = []  # in pieces, since all may be more than a model can read
            while len(turns) > 1 and size > room / 2 and _tokens(tuple(old)) < max(room, 2000):
                last, turn = turns.popleft()
                old, size = [*old, *turn], size - _tokens(turn)
            # After a failure no more is summarised, so that the next try covers what was left out.
            if is_working := is_working and bool(new := summarise(summary, old)):
                summary = new
                self.set_turn(SUMMARY, [Message("user", summary), Message("user", last or "")])
        opening = [Message("user", _SUMMARY.format(summary))] if summary else []
        return [m._from_memory() for m in (*opening, *(m for _, turn in turns for m in turn))]

    def sibling(self, id: str, store: Store | None = None) -> Conversation:
        """Another conversation that is kept in the same place as this one, or else in `store`."""
        other = Conversation(id=id, max_tokens=self.max_tokens)
        if store is None:
            other._turns = self._turns.sibling(id)
        else:
            from brain.memory._stored_turns import StoredTurns

            other._turns = StoredTurns(store, id)
        return other

    def _key(self, turn: Turn) -> str:
        """A name for this addition: the same in a resume, and new for an equal turn added later."""
        if (frame := current_frame()) is None:
            return os.urandom(12).hex()
        place = frame.run.record.birth, frame.run.id, frame.place
        key = digest(place, turn[0].text, turn[-1].text)
        with frame.run.lock:
            added = frame.turns_added = frame.turns_added or {}
            count = added[self._turns.address, key] = added.get((self._turns.address, key), 0) + 1
        return key if count == 1 else digest(key, count)  # stores already hold the first form

    def clear(self) -> None:
        """Forget this conversation. Others in its store stay."""
        with using_store():
            self._turns.clear()

    def __repr__(self) -> str:
        return f"<Conversation {self.id!r}>"


def _tokens(turn: Turn) -> int:
    return sum(map(Message.estimated_tokens, turn))


def _stamped(turn: Turn) -> Turn:
    """The turn, with the sources of any untrusted text that its run had read."""
    frame = current_frame()
    if not (frame and turn and (sources := marks(frame, UNTRUSTED))):
        return turn
    echo = {**(turn[-1].echo or {}), UNTRUSTED: sources[-5:]}
    return (*turn[:-1], attrs.evolve(turn[-1], echo=echo))


def _read(messages: Turn) -> None:
    """What was untrusted for an earlier turn is so for this run."""
    sources = dict.fromkeys(s for m in messages if m.echo for s in m.echo.get(UNTRUSTED, ()))
    if sources and (frame := current_frame()):
        for source in list(sources)[-5:]:
            mark(frame, UNTRUSTED, source)


class _HeldTurns:
    def __init__(self, siblings: dict[str, _HeldTurns] | None = None) -> None:
        self._turns: dict[str, Turn] = {}
        self._siblings = {} if siblings is None else siblings

    @property
    def address(self) -> object:
        return self

    def sibling(self, id: str) -> _HeldTurns:
        return self._siblings.setdefault(id, _HeldTurns(self._siblings))

    def add(self, key: str, tokens: int, turn: Turn) -> None:
        self._turns.setdefault(key, turn)

    def set(self, key: str, tokens: int, turn: Turn) -> None:
        if turn:
            self._turns[key] = turn
        else:
            self._turns.pop(key, None)

    def get(self, key: str) -> Turn:
        return self._turns.get(key, ())

    def newest_first(self) -> Iterable[tuple[str, Turn]]:
        return (pair for pair in reversed(self._turns.copy().items()) if pair[0] != SUMMARY)

    def clear(self) -> None:
        self._turns.clear()
