"""A turn in progress: the one way by which a chat, a memory, a history or a server keeps one."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from brain._runtime.budget import Pause
from brain._runtime.current import UNTRUSTED, mark, marks
from brain._runtime.deliveries import Delivery, attachments_at, delivery_at
from brain._runtime.effects import once
from brain._runtime.frame import Frame
from brain._runtime.record import OwnerError
from brain._runtime.result import PatternResult
from brain._values import checks
from brain._values.messages import Message, ModelLike
from brain._values.plain import digest
from brain._values.task import Prompt
from brain._values.turn import (
    ANSWERED,
    FAILED,
    INTERRUPTED,
    NOTES,
    REJECTED,
    WAITING,
    KeptTurn,
)
from brain.errors import ConfigError
from brain.memory import _history, _traces
from brain.memory._conversation import Conversation, add_turn
from brain.memory._earlier import EarlierTurns, Readers, running
from brain.memory._holding import hold
from brain.memory._kept import HeldTurns, seen_from, turns_in
from brain.memory._owners import UNNAMED, Owner, owner_name
from brain.memory._saving import save_in_conversation, save_in_history
from brain.memory._screening import screen
from brain.memory._summaries import SUMMARISE, Limit
from brain.memory._timeline import Timeline, batch_at


class Turn:
    """One turn of a `Conversation`, for a pattern of your own. Make it inside `run`.

    If the pattern waits for a person, is interrupted or is turned down before `answer`, the turn is
    kept with a note that says so. A resume or a fork fills in the same turn.

    Args:
        conversation: Where it is kept.
        task: The user's message. The attachments of the pattern's task go with it.

    Attributes:
        earlier: The turns before it.
        task: The message, for the children of a turn from `Turn.of_chat`.

    >>> from brain.patterns import BasePattern, Message, PatternResult
    >>> class Count(BasePattern):
    ...     memory = Conversation()
    ...     def run(self, task, **kwargs):
    ...         turn = Turn(self.memory, task)
    ...         turn.answer([Message("assistant", count := str(len(turn.earlier.turns)))])
    ...         return PatternResult(count)
    >>> [Count().run("Hi").answer for _ in range(2)]
    ['0', '1']
    """

    SUMMARY_PROMPT = SUMMARISE

    def __init__(self, conversation: Conversation, task: str) -> None:
        frame = self._begin(task)
        limit = Limit(conversation.max_tokens)
        if conversation.max_tokens or frame.run.record.is_before_owners:
            limit = attrs.evolve(limit, prompt=None)
        self._open(frame, conversation._timeline(self._key), limit)

    @classmethod
    def of_chat(
        cls,
        conversations: Conversation,
        task: str,
        *,
        id: Owner = None,
        history: Any = None,
        keywords: Mapping[str, Any],
        summary_prompt: Prompt,
        model: ModelLike | None = None,
    ) -> Turn:
        """A turn whose earlier ones are shown to all below this pattern. Give those `turn.task`.

        Args:
            conversations: Any conversation in the place where they are kept. Past its `max_tokens`,
                the oldest turns are summarised.
            task: The user's message.
            id: Which conversation it is.
            history: Or the earlier messages. With neither, it is part of the chat around it.
            keywords: Those that the children are given. A history is recognised under the same.
            summary_prompt: With `{turns}` and `{words}`.
            model: Writes the summaries for this pattern's own child.
        """
        if id is not None and history is not None:
            raise ConfigError("Give a Chat's run either conversation= or history=, not both.")
        self = cls.__new__(cls)
        frame, limit = self._begin(task), Limit(conversations.max_tokens, summary_prompt, model)
        record, outer = frame.run.record, delivery_at(frame)
        if id is None and history is None and outer is not None:
            if limit.max_tokens and outer.chat is not None:
                frame.delivery = attrs.evolve(outer, limit=attrs.evolve(limit, key=outer.key))
            return self
        id, keywords = checks.owner("conversation", id), {**record.kwargs, **keywords}
        self._open(frame, self._find(frame, conversations, id, history, keywords), limit)
        frame.run.has_history, self._is_chat = True, True
        if record.is_before_owners:  # it showed all below it the same messages
            frame.delivery = Delivery(messages=tuple(self.earlier.messages))
            return self
        frame.span._note(_traces.IS_CHAT, True)
        if history is not None and history is record.kwargs.get("history"):
            # A subclass may have redacted the message. The caller's history has it as it was sent.
            is_changed = task is not frame.handed if frame.handed else task != frame.span.task
            self._delivery.chat.hides_foreign = is_changed
        frame.delivery, self.task = self._delivery, self._delivery.named(task)
        for name, passes in (s for above in frame.line()[:-1] for s in above.screens):
            screen(frame, name, passes)(True)
        return self

    def answer(self, messages: Iterable[Message]) -> list[Message]:
        """Keep the turn with all that answered its message, and give it whole."""
        return self._end(ANSWERED, tuple(messages))

    def end(self, result: PatternResult) -> list[Message]:
        """Keep the turn as a child's result ends it, and give its messages: none if it failed."""
        if not result.ok:
            return self._end(REJECTED if result.stop_reason == "rejected" else FAILED)
        return self.answer(
            [Message("assistant", result.answer, echo=_traces.echo_in(result) or None)]
        )

    def _begin(self, task: str) -> Frame:
        frame = running()
        self.task, self._is_chat, self._has_ended = task, False, False
        self._timeline: Timeline | None = None  # if it is only part of the chat around it
        self._question = Message("user", task, attachments=attachments_at(frame))
        self._key = digest(frame.run.record.name, frame.place, frame.count(Turn))
        return frame

    def _open(self, frame: Frame, timeline: Timeline, limit: Limit) -> None:
        self._timeline = timeline
        self._delivery = Delivery(Readers(timeline, frame.pattern), limit=limit)
        self.earlier = EarlierTurns._at(self._delivery)
        for source in timeline.newest.untrusted if timeline.newest else ():
            mark(frame, UNTRUSTED, source)
        frame.at_end += (self._keep_unfinished,)

    def _find(
        self,
        frame: Frame,
        place: Conversation,
        id: Owner,
        history: Any,
        keywords: Mapping[str, Any],
    ) -> Timeline:
        record, turns = frame.run.record, place._turns
        if record.is_before_owners:
            recorded = frame.past and frame.past.first_unreached()
            if history is None or (recorded and recorded.kind == "once"):
                self._key = once(uuid.uuid4).hex
                unnamed = Timeline(frame, turns, UNNAMED, self._key)
                if id is None or unnamed.get([self._key]):  # no id reached a workflow's node
                    return unnamed
        if id is not None:
            name = owner_name("this conversation", "conversation", id, may_be_shared=False)
            return Timeline(frame, turns, name, self._key)
        if history is None:
            if batch_at(frame) is None:
                raise OwnerError(
                    "A Chat needs to know whose message this is. Write run(task, conversation=id), "
                    "or run(task, history=messages) if you keep those yourself. The command "
                    "`brain run` takes --conversation."
                )
            return Timeline(frame, HeldTurns(), UNNAMED)  # each row is a new conversation
        _check_history_is_for(frame, history)
        turns = turns if record.opened_by is None else turns_in(record.opened_by)
        last = _history.recognise(
            seen_from(frame, turns), history, record, frame.scope.context, keywords
        )
        return Timeline(frame, turns, None, last=last)

    def _keep_unfinished(self, error: BaseException | None) -> None:
        result = running().span.value
        if isinstance(error, Pause):
            self._end(WAITING)
        elif self._has_ended or isinstance(error, ConfigError):
            return
        elif error is None or isinstance(error, Exception):
            is_rejected = isinstance(result, PatternResult) and result.stop_reason == "rejected"
            self._end(REJECTED if is_rejected else FAILED)
        else:
            self._end(INTERRUPTED)

    def _end(self, ended: str, answers: tuple[Message, ...] = ()) -> list[Message]:
        if self._has_ended:
            return []
        frame, self._has_ended = running(), ended not in (WAITING, INTERRUPTED)
        span, sources = frame.span, _history.latest(marks(frame, UNTRUSTED))
        messages = [self._question, *(answers or [Message("assistant", NOTES[ended])])]
        if sources:  # so that they come back with a history, wherever it is kept
            echo = {**(messages[-1].echo or {}), UNTRUSTED: sources}
            messages[-1] = attrs.evolve(messages[-1], echo=echo)
        turn = KeptTurn(
            tuple(messages),
            ended,
            sources,
            _traces.versions_in(span, self._question, messages[-1].text) if self._is_chat else {},
            _traces.verdicts_in(span) if self._is_chat else {},
            work=_traces.work_in(span) if ended == INTERRUPTED else {},
            held_by=hold(frame) if ended == ANSWERED else [],
        )
        if (timeline := self._timeline) is None:
            pass
        elif timeline.id is None:
            for text in dict.fromkeys([self._question.text, span.task]):
                save_in_history(frame, timeline, turn, attrs.evolve(self._question, text=text))
        elif self._is_chat or not frame.run.record.is_before_owners:
            save_in_conversation(frame, timeline, self._key, turn)
        elif ended == ANSWERED:  # under the key that it may have been added with already
            add_turn(timeline, turn.messages)
        return [] if ended == FAILED else messages


def _check_history_is_for(frame: Frame, history: Any) -> None:
    """The caller of a run has the messages as they were before any step changed them."""
    record, task = frame.run.record, frame.span.task
    if history is not record.kwargs.get("history") or record.is_before_owners:
        return
    before = (entry for above in frame.line() for entry in above.span.entries)
    steps = (entry for entry in before if entry.kind == "pattern" and entry.ok)
    if record.task not in task or any(step.answer == task for step in steps):
        raise ConfigError(
            "history= has reached a Chat that is behind another step, which never saw those "
            "messages. Put the Chat around the whole tree."
        )
