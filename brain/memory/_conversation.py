"""The turns of a chat, kept between runs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from brain._runtime.current import UNTRUSTED, mark, marks
from brain._runtime.deliveries import Delivery
from brain._runtime.dispatch import using_store
from brain._runtime.frame import current_frame
from brain._values import checks
from brain._values.messages import Message
from brain._values.plain import digest
from brain._values.recipe import Remembered
from brain._values.turn import KeptTurn
from brain.errors import ConfigError, WrongTypeError
from brain.memory._history import latest
from brain.memory._holding import hold, holders_at
from brain.memory._kept import seen_from, turns_in
from brain.memory._owners import Owner, owner_name
from brain.memory._summaries import Limit
from brain.memory._timeline import Timeline
from brain.memory._view import View, shown_to, with_work

if TYPE_CHECKING:
    from brain.stores import Store


class Conversation(Remembered):
    """Give it to an `Agent` or `ReActAgent` as `memory=`, and each run sees the earlier ones.

    A turn is a task with all that led to its answer, tool calls included. It is kept once, however
    often the run is resumed.

    Args:
        store: A file, `postgresql://...`, or a store of runs to share. By default, memory.
        id: Whose conversation it is: a text, or a function of the run's context that gives one.
            A run that has a context needs it, and a served run needs the function.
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
        id: Owner = None,
        max_tokens: int | None = None,
    ) -> None:
        self.id = checks.owner("id", id)
        self.max_tokens = checks.optional_cap("max_tokens", max_tokens)
        self._turns = turns_in(store)

    @property
    def messages(self) -> list[Message]:
        """All the messages, oldest first. An interrupted turn's note lists its finished calls."""
        frame, turns = current_frame(), list[tuple[Message, ...]]()
        holders = set(holders_at(frame) if frame else ())
        with using_store():
            for turn in self._timeline().newest_first():
                shown = shown_to(Delivery(), turn, holders) or ()
                work = "\n".join(turn.work.values())
                turns.append((*shown[:-1], with_work(work)) if shown and work else shown)
        return [message for turn in reversed(turns) for message in turn]

    def recent_turns(self) -> list[tuple[Message, ...]]:
        """The newest turns that fit in `max_tokens`, and at least one, oldest first.

        A turn that does not fit whole comes without its tool calls and their results.
        """
        frame, reader = current_frame(), Delivery(limit=Limit(self.max_tokens, None))
        view = View(self._timeline(), reader, holders_at(frame) if frame else ())
        for source in view.untrusted if frame else ():
            mark(frame, UNTRUSTED, source)  # type: ignore[arg-type]
        return view.turns

    def add_turn(self, messages: Iterable[Message]) -> None:
        """Add a user's message and all that answered it. A resume of this call adds nothing."""
        turn = tuple(messages)
        if not all(isinstance(message, Message) for message in turn):
            raise WrongTypeError(f"A turn is a list of Messages, got {checks.describe(turn)}.")
        if not turn:
            raise ConfigError("A turn needs at least one message.")
        add_turn(self._timeline(), turn)

    def sibling(self, id: Owner, store: Store | None = None) -> Conversation:
        """Another conversation that is kept in the same place as this one, or else in `store`."""
        other = Conversation(store, id=id, max_tokens=self.max_tokens)
        if store is None:
            other._turns = self._turns
        return other

    def clear(self) -> None:
        """Forget this conversation. Others in its store stay."""
        with using_store():
            seen_from(current_frame(), self._turns).clear(self._name())

    def _name(self) -> str:
        return owner_name("this Conversation", "id", self.id, may_be_shared=False)

    def _timeline(self, before: str = "") -> Timeline:
        return Timeline(current_frame(), self._turns, self._name(), before)

    def __repr__(self) -> str:
        return f"<Conversation {self.id!r}>" if isinstance(self.id, str) else "<Conversation>"


def add_turn(timeline: Timeline, messages: tuple[Message, ...]) -> None:
    """Its key is the same in a resume, and new for an equal turn that is added later."""
    key, turn = os.urandom(12).hex(), KeptTurn(messages)
    if (frame := current_frame()) is not None:
        record = frame.run.record
        key = digest((record.birth, record.id, frame.place), messages[0].text, messages[-1].text)
        if count := frame.count((timeline.turns.name, timeline.id, key)):
            key = digest(key, count + 1)  # stores already hold the first form
        sources = latest(marks(frame, UNTRUSTED))
        turn = KeptTurn(messages, untrusted=sources, held_by=hold(frame))
    timeline.write(frame, key, lambda old: old or turn)
