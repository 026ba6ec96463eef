"""Reading a conversation: `Conversation` for a program, and `EarlierTurns` for an agent in a run.

Both show turns only through `_visibility.py`, so neither gives away what a check holds back.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import attrs

from brain._runtime.deliveries import (
    NO_TURNS,
    Delivery,
    attachments_at,
    deliver,
    delivery_at,
    model_key,
    note_question,
)
from brain._runtime.dispatch import using_store
from brain._runtime.effects import choose
from brain._runtime.frame import UNTRUSTED, Frame, current_frame, mark, marks
from brain._runtime.past import SUMMARISING
from brain._values import checks
from brain._values.messages import Message, ModelLike
from brain._values.plain import digest
from brain._values.recipe import Remembered
from brain._values.turn import KeptTurn
from brain.errors import ConfigError
from brain.memory._moderation import hold, holders_at, screen
from brain.memory._storage import Owner, owner_name, seen_from, turns_in
from brain.memory._timeline import Messages, Timeline, add_if_absent, as_turns, latest_sources
from brain.memory._visibility import Limit, View, interrupted_note, shown_to, summarise
from brain.models._choice import enclosing_model

if TYPE_CHECKING:
    from brain.stores import Store


class Conversation(Remembered):
    """Give it to an `Agent` or `ReActAgent` as `memory=`, and each run sees the earlier ones.

    A turn is a task with all that led to its answer, tool calls included. It is kept once, however
    often the run is resumed. What later turns see of it, here and in a `Chat`, depends on its run:

    - If that waits for a person, the message and a note, which the answer later replaces.
    - If it was rejected, the message and a note that says so.
    - If it was interrupted, as by a closed stream or a budget, the message and a note. Each agent
      also sees its last 50 finished tool calls, up to 2,000 characters of each.
    - If it failed, or a `Guard` stopped it, nothing. If its process was killed, nothing until it
      is resumed.
    - Inside or just before a `HITL` or a `Guard` with `after`, nothing of the answer until that is
      let through. A `HITL` shows a note in its place, and then any edit. If the run is interrupted
      before the check, the message is shown with a note.

    A resume or a fork sees only the turns before its own. A fork's answer replaces that of the
    first run, and a fork that gives none changes nothing.

    The rows of a batch, and the items of a `Map`, see the conversation as it was when the first of
    them read it, and their own turns, which are kept. With a store, a call that has the first task
    of an earlier batch goes on with that batch, and writes nothing for a row that it reuses. A
    `Chat` with no id begins a new conversation for each row.

    A stored run keeps only a count of the messages that came from a conversation. Every later
    release opens a store of conversations, and one of a newer format is refused.

    Args:
        store: A file, `postgresql://...`, or a store of runs to share. By default, memory.
        id: Whose conversation it is: a text, or a function of the run's context that gives one.
            A run that has a context needs it, and a served run needs the function.
        max_tokens: Only the newest turns that fit in this are sent, at an estimated four bytes a
            token, but always the last question and its answer. A turn that does not fit whole is
            sent without its tool calls. All are kept. Without this, the oldest turns are
            summarised if the model's window overflows. With it, more are left out instead.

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
        holders, turns = set(holders_at(current_frame())), list[Messages]()
        with using_store():
            for turn in self._timeline().newest_first():
                shown = shown_to(Delivery(), turn, holders) or ()
                work = "\n".join(turn.work.values())
                turns.append((*shown[:-1], interrupted_note(work)) if shown and work else shown)
        return [message for turn in reversed(turns) for message in turn]

    def recent_turns(self) -> list[tuple[Message, ...]]:
        """The newest turns that fit in `max_tokens`, and at least one, oldest first.

        A turn that does not fit whole comes without its tool calls and their results.
        """
        frame, reader = current_frame(), Delivery(limit=Limit(self.max_tokens, None))
        view = View(self._timeline(), reader, holders_at(frame))
        for source in view.untrusted if frame else ():
            mark(frame, UNTRUSTED, source)  # type: ignore[arg-type]
        return view.turns

    def add_turn(self, messages: Iterable[Message]) -> None:
        """Add a user's message and all that answered it. A resume of this call adds nothing."""
        turn = tuple(messages)
        if not all(isinstance(message, Message) for message in turn):
            raise checks.wrong_type("A turn is a list of Messages", turn)
        if not turn:
            raise ConfigError("A turn needs at least one message.")
        add_turn(self._timeline(), turn)

    def sibling(self, id: Owner, store: Store | None = None) -> Conversation:
        """Another conversation that is kept in the same place as this one, or else in `store`.

        Use it to read one user's conversation outside a run, where `id` is a function.
        """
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
    """Add a whole turn, once.

    In a run its key comes from its place and text, so a resume adds nothing. An equal turn that the
    run adds again is counted, and gets a new key.
    """
    key, turn = os.urandom(12).hex(), KeptTurn(messages)
    if (frame := current_frame()) is not None:
        record = frame.run.record
        key = digest((record.birth, record.id, frame.place), messages[0].text, messages[-1].text)
        if count := frame.count((timeline.turns.name, timeline.id, key)):
            key = digest(key, count + 1)  # the first has no count, as in stored runs
        sources = latest_sources(marks(frame, UNTRUSTED))
        turn = KeptTurn(messages, untrusted=sources, held_by=hold(frame))
    timeline.write(frame, key, add_if_absent(turn))


class EarlierTurns:
    """The turns before this one, as the pattern that asks may see them.

    For an agent of your own that must keep to a model's window. Otherwise, `current_run().history`
    has the same messages. Outside a chat there are none.

    Every agent in a chat, built in or not, is shown the earlier turns by these rules:

    - Behind a step, it sees each message as that reached its place. A step is a function, an agent,
      a line of your own `run`, a workflow's node that writes `input`, or the `run` of a subclass of
      `Chat`. A turn that never came that way, such as one that 0.2 stored, is left out. So is a
      failed message in a caller's history, for the agents that it had not reached.
    - Code changes nothing if it hands on the `task` object, or a `Prompt` filled with it. A
      function gets an exact `str`, unless it or a function that it refers to names `run` or
      `ask_model`.
    - If a later step changed the answer, the agent sees only its own, since either form of
      another's may hold what was removed.
    - If a model got a message only in changed form, its other agents see that form too. Hosted
      models are the same if their name and address are, and others if they are one object.
    - Inside a `Guard`, it sees only turns that passed. Of a turn that the `Guard` has not seen,
      `before` gets each message and `after` an answer from elsewhere, and the verdict is kept. If
      only the answer fails, the message is shown without it.
    - Agents that see the same turns share one summary, which names their last 20 attachments. A
      turn whose answer comes later, or is replaced by a fork's, is shown beside the summary.
    - Its `examples` are marked as such, so that they do not read as this user's words.

    Args:
        text: The task that the model will be given. If a subclass has redacted that, the model is
            shown earlier ones as it left them.
        model: The model that will read them, which also writes their summary. By default the
            nearest pattern's.

    >>> from brain.patterns import Chat
    >>> chat = Chat(lambda task: f"{len(EarlierTurns().turns)} before")
    >>> [chat.run("Hi", conversation="ada").answer for _ in range(2)]
    ['0 before', '1 before']
    """

    _view: View | None = None
    _shortened = 0  # how often `shorten` was called, which names each call in the record
    _sees_own_calls = True  # those that its pattern had made in an interrupted turn

    def __init__(self, text: str | None = None, *, model: ModelLike | None = None) -> None:
        frame = running()
        here = reader = delivery_at(frame) or NO_TURNS
        if here.chat is not None and text is not None:
            reader = here.chat.to_model(frame, deliver(frame, text, model) or NO_TURNS, model)
            note_question(frame, reader, text=str(text), files=list(attachments_at(frame, text)))
        self._begin(reader, model, here)

    def _begin(self, reader: Delivery, model: ModelLike | None, here: Delivery) -> Self:
        """Set it up for `reader`. `here` is the delivery at the pattern that made this object."""
        is_own_child = here.chat and (here.source is None or here.source.key == here.limit.key)
        if model is None and is_own_child and not reader.is_changed:
            model = here.limit.model
        self._reader, self._model, self._is_asking = reader, model, reader is not here
        return self

    @classmethod
    def _at(cls, reader: Delivery, model: ModelLike | None = None) -> EarlierTurns:
        """The earlier turns for a reader whose delivery is known already."""
        return cls.__new__(cls)._begin(reader, model, reader)

    @property
    def turns(self) -> list[Messages]:
        """Oldest first. A summary, or a note that turns are left out, is a turn of one message."""
        if self._reader.chat is None:
            return as_turns(self._reader.messages)
        with self._reader.chat.lock:
            return self._read().turns

    @property
    def messages(self) -> list[Message]:
        """The messages of all the turns, oldest first."""
        return [message for turn in self.turns for message in turn]

    def shorten(self, tokens: int | None = None) -> bool:
        """Summarise the oldest turns until all fit in `tokens`, or by default take less room.

        Says whether that made them shorter. The summary is kept for later turns.
        """
        if self._reader.chat is None or self._reader.limit.prompt is None:
            return False

        def work() -> bool:
            if tokens is not None:
                return view.is_over(tokens) and self._shorten(view, tokens)
            return self._shorten(view, view.tokens) or self._shorten(view, view.tokens, keep=0)

        self._shortened += 1
        with self._reader.chat.lock:
            view = self._read()
            return _recorded(str(self._shortened), work)

    def answered(self, answer: str) -> None:
        """Record the model's answer to `text`.

        In later turns the model is shown this answer, wherever it must not see the chat's final
        one.
        """
        if self._is_asking and self._reader.chat is not None:
            note_question(running(), self._reader, answer=answer)

    def echo(self, name: str) -> Any:
        """The value under `name` in the `echo` of the latest answer that has one, or else None."""
        reader = self._reader
        with using_store():
            if reader.chat is None:
                turns: Any = reversed(self.turns)
            else:
                kept, holders = reader.chat.timeline.newest_first(), set(holders_at(running()))
                turns = (shown_to(reader, turn, holders) for turn in kept)
            echoes = (turn[-1].echo or {} for turn in turns if turn)
            return next((echo[name] for echo in echoes if name in echo), None)

    def _read(self) -> View:
        """This reader's view. It is made once for each place, however many branches read there."""
        if self._view is not None:
            return self._view
        given, frame = self._reader, running()
        reader = given if given.model else given.chat.to_model(frame, given, self._model)
        line = tuple((each.key, each.is_changed, each.step) for each in reader.line())
        place = line, reader.limit.key, *(key for key, _ in reader.screens)
        if (view := reader.chat.views.get(place)) is None:
            # A function has no model, so that of a pattern above it would write the summary. If
            # the function redacts, that model must not see these turns.
            is_function = frame.pattern is None and frame.delivery is given
            is_cautious = is_function and not any(each.is_changed for each in reader.line())
            view = View(reader.chat.timeline, reader, holders_at(frame), is_cautious)
            if reader.limit.prompt and (most := reader.limit.max_tokens) and view.is_over(most):
                self._fit(frame, view, most)
        self._view = reader.chat.views[place] = view
        for source in view.untrusted:
            mark(frame, UNTRUSTED, source)
        if frame.span.kind == "pattern" and self._sees_own_calls:
            frame.span._note(reader=reader.key)
        return view  # type: ignore[no-any-return]

    def _fit(self, frame: Frame, view: View, most: int) -> None:
        """Shorten the view to `most` tokens by a summary, and then by leaving turns out."""
        if frame.run.record.is_before_owners:  # an old run recorded its summary calls in this span
            self._shorten(view, most)
            return
        _recorded("", lambda: self._shorten(view, most))
        if view.is_over(most):
            view.shorten(most, None, keep=1)

    def _shorten(self, view: View, room: int, keep: int = 1) -> bool:
        ask = functools.partial(summarise, prompt=self._reader.limit.prompt, model=self._model)
        return view.shorten(room, ask, keep)


class Readers:
    """What all the readers in one turn share: its timeline, and the views that were made of that.

    It is the `chat` of each `Delivery`. The layers below, which cannot import this package, reach
    the earlier turns through its methods.
    """

    screen = staticmethod(screen)
    read_by = staticmethod(EarlierTurns._at)
    hides_foreign = False  # set if a `Chat` subclass redacts, since it never saw foreign turns

    def __init__(self, timeline: Timeline, chat: Any) -> None:
        self._places: Any = chat._places(at_any_depth=True) if chat else lambda model: None
        self.id, self.timeline = os.urandom(8).hex(), timeline
        self.views: dict[object, View] = {}
        self.lock = threading.RLock()  # so that two branches do not write the same summary

    def to_model(self, frame: Frame, reader: Delivery, model: ModelLike | None) -> Delivery:
        """The delivery as read by `model`, or for None by the model of the nearest pattern."""
        model = enclosing_model(frame) if model is None else model
        return attrs.evolve(reader, model=model_key(model, self._places))

    def asked(
        self, frame: Frame, reader: Delivery, question: Message, model: Any, chosen: ModelLike
    ) -> EarlierTurns:
        """The earlier turns for one call of `ask_model`, whose `question` is recorded.

        `model` is what the caller gave, which may be None, and `chosen` is the model that is asked.
        """
        reader = self.to_model(frame, reader, model)
        note_question(frame, reader, text=question.text, files=list(question.attachments))
        earlier = EarlierTurns._at(reader, chosen)
        earlier._is_asking, earlier._sees_own_calls = True, False
        return earlier


def running() -> Frame:
    """The current frame, which must be in a run."""
    if (frame := current_frame()) is None or not frame.in_run:
        raise ConfigError("A turn belongs to one run. Make it inside the pattern's run().")
    return frame


def _recorded(name: str, shorten: Callable[[], bool]) -> bool:
    """Shorten in a separate span, so that a resume never takes a summary for an agent's reply."""

    def work() -> bool:
        running().delivery = NO_TURNS  # a hook that asks a model meanwhile sees no turns
        return shorten()

    return choose(SUMMARISING, name, work)
