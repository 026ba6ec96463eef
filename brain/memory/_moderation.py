"""Keeping an answer that was withheld or turned down out of the conversations that a run wrote to.

A chat or an agent with a memory may be inside a check, or before one. Its turn is written at once,
so that no crash loses it, but it is not shown until each check above it has let the answer go.

Putting earlier turns through the checks that they have not been through.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from brain._runtime.budget import Pause
from brain._runtime.deliveries import NO_TURNS, delivery_at
from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame, current_frame
from brain._values.messages import Message
from brain._values.plain import digest, to_text
from brain._values.span import DONE, Span
from brain._values.task import Task
from brain._values.turn import (
    ALL,
    ANSWERED,
    CHANGED,
    INTERRUPTED,
    LEARNT,
    NONE,
    NOTES,
    ONLY_MESSAGE,
    KeptTurn,
)
from brain.memory._storage import named
from brain.memory._timeline import rewrite, written_in
from brain.memory._visibility import as_delivered

Change = Callable[[KeptTurn], KeptTurn]
Written = tuple[str, tuple[str, int]]  # a turn's key, with its place and number

# Each `SemanticMemory` of this process, by the name that a span has for it.
MEMORIES: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def holders_at(frame: Frame) -> list[str]:
    """The patterns above this frame that hold back their children's answers for now."""
    return [_holder(above) for above in _holding(frame)]


def hold(frame: Frame) -> list[str]:
    """`holders_at`, for a turn that is being written. If one is interrupted, the turn says so."""
    for above in _holding(frame):
        if _keep_message not in above.at_end:
            above.at_end += (_keep_message,)
    return holders_at(frame)


def release(frame: Frame) -> None:
    """The pattern of `frame` no longer holds back its children's answers."""
    for turn in written_in(frame.span._everything()):
        _change(frame, turn, functools.partial(_released, frame))


def decide(frame: Frame, answer: str, outcome: str, edit: str | None) -> None:
    """Apply a decision to the turns that this pattern holds, or else to those behind `answer`.

    Nothing is deleted, so a retry or a fork that decides otherwise can let the answer go after all.
    """
    record, has_decided = frame.run.record, frame.count(decide) > 0
    if outcome in ("refused", "rejected"):
        _forget_learnt_in([frame.span, *_givers(frame, answer)])
    if frame.holds_turns:
        turns = written_in(frame.span._everything())
    elif outcome == "passed" and not (has_decided or (record.root and record.root.resumed)):
        return  # it cannot have decided otherwise before
    else:
        written = (written_in(step._everything()) for step in _givers(frame, answer))
        turns = next(filter(None, written), [])[-1:]
    for place, turn in enumerate(turns):
        if outcome == "passed" or (edit is not None and turn is not turns[-1]):
            _change(frame, turn, functools.partial(_released, frame))
        else:  # a later turn may be for a revision, whose message quotes the draft
            note = NOTES.get(outcome) if place == 0 else None
            _change(frame, turn, functools.partial(_held, frame, outcome, edit, note))


def _forget_learnt_in(steps: Iterable[Span]) -> None:
    """Delete what these steps, and all below them, have remembered `from_answer`."""
    for span in (span for step in steps for span in step._everything()):
        for id, name in (span.details or {}).get(LEARNT, {}).items():
            if (memory := MEMORIES.get(name)) is not None:
                with using_store():
                    memory.forget(id)


def _keep_message(error: BaseException | None) -> None:
    """A holder has been interrupted. The answer stays held back, but the user's message is kept."""
    frame = current_frame()
    if frame is None or error is None or isinstance(error, Exception | Pause):
        return
    live = {_holder(frame), *holders_at(frame)}

    def change(turn: KeptTurn) -> KeptTurn:
        if turn.replaces or _holder(frame) not in turn.held_by:
            return turn
        instead = _ended_with(turn, NOTES[INTERRUPTED], INTERRUPTED, None)
        held_by = [each for each in turn.held_by if each not in live]
        messages = turn.messages[0], instead.messages[-1]
        return attrs.evolve(
            turn, replaces=attrs.evolve(instead, messages=messages, held_by=held_by)
        )

    for turn in written_in(frame.span._everything())[:1]:  # a later one may quote a draft
        _change(frame, turn, change)


def _released(frame: Frame, turn: KeptTurn) -> KeptTurn:
    held_by = [each for each in turn.held_by if each != _holder(frame)]
    is_needed = held_by or frame.run.record.origin.first_run
    replaces = _released(frame, turn.replaces) if turn.replaces and is_needed else None
    return attrs.evolve(turn, held_by=held_by, replaces=replaces)


def _held(
    frame: Frame, outcome: str, edit: str | None, note: str | None, turn: KeptTurn
) -> KeptTurn:
    others = [each for each in turn.held_by if each != _holder(frame)]
    held = attrs.evolve(turn, held_by=[*others, _holder(frame)])
    if turn.ended != ANSWERED:
        return turn
    if edit is None and frame.run.record.origin.first_run:  # the first run's turn stands
        return held if turn.held_by or turn.replaces else turn
    if (text := note if edit is None else edit) is None:
        return attrs.evolve(held, replaces=None)
    instead = _ended_with(turn, text, outcome if edit is None else ANSWERED, edit)
    return attrs.evolve(held, replaces=attrs.evolve(instead, held_by=others))


def _ended_with(turn: KeptTurn, text: str, ended: str, edit: str | None) -> KeptTurn:
    return attrs.evolve(
        turn,
        messages=(*turn.messages[:-1], Message("assistant", text, echo=turn.messages[-1].echo)),
        ended=ended,
        versions={k: v and attrs.evolve(v, answer=edit) for k, v in turn.versions.items()},
        summaries=[],
        replaces=None,
    )


def _givers(frame: Frame, answer: str) -> Iterator[Span]:
    """The steps before this one that gave this answer, the latest first."""
    line = frame.line()
    for above, below in reversed(list(itertools.pairwise(line))):
        entries = above.span.entries
        before = [] if above.span.kind == "fork" else entries[: entries.index(below.span)]
        for entry in reversed(before):
            for step in [entry] if entry.kind == "pattern" else entry.patterns():
                if step.state == DONE and step.answer == answer:
                    yield step
                    if not step.entries:  # plain code, which has only reworded its task
                        answer = step.task


def _holding(frame: Frame) -> list[Frame]:
    return [above for above in frame.line()[:-1] if above.holds_turns or above.span._withheld]


def _holder(frame: Frame) -> str:
    return digest(frame.run.record.name, frame.place)


def _change(frame: Frame, written: Written, change: Change) -> None:
    key, (name, number) = written
    if (turns := named(frame, name)) is not None:
        with using_store():
            conversation = turns.conversation_of(number)
        rewrite(turns, conversation, key, lambda turn: turn and change(turn))


VERDICTS = "verdicts"  # in a span's details: what its checks made of this turn's message
_RECENT = 32  # so many turns are looked at again each time, in case an answer has come late

Passes = Callable[[str, bool], bool | None]
"""Whether a text passes, as a task or as an answer. None if that could not be found out."""


def screen(frame: Frame, name: str, passes: Passes) -> Callable[[bool], None]:
    """Show those below `frame` only turns that pass. Gives a function to tell of this turn's."""
    here = delivery_at(frame)
    assert here is not None
    key, timeline = digest(here.key, name)[:12], here.chat.timeline
    holders = set(holders_at(frame))
    unscreened, screened_to = [], 0
    with using_store():
        for count, turn in enumerate(timeline.newest_first()):
            if turn.number <= screened_to and count >= _RECENT:
                break
            screened_to = max(screened_to, turn.verdicts.get(key, (0, 0))[1])
            shown = turn.seen_within(holders) if turn.passed(key) in (None, CHANGED) else None
            if shown and shown.messages and (messages := as_delivered(here, shown)):
                unscreened.append((turn, messages))
    verdicts = {
        turn.key: _screen_turn(frame, turn, said, passes) for turn, said in unscreened[::-1]
    }
    known = {name: passed for name, passed in verdicts.items() if passed is not None}
    if known:
        timeline.update({k: functools.partial(_with, key, passed) for k, passed in known.items()})
    frame.delivery = attrs.evolve(here, screens=(*here.screens, (key, here)))
    screened_to = timeline.newest.number if timeline.newest and known == verdicts else 0
    return lambda passed: frame.span._note_in(VERDICTS, key, [passed, screened_to])


def _with(key: str, passed: str, turn: KeptTurn | None) -> KeptTurn | None:
    return turn and attrs.evolve(turn, screened={**turn.screened, key: passed})


def _screen_turn(
    frame: Frame, turn: KeptTurn, messages: tuple[Message, ...], passes: Passes
) -> str | None:
    """Each message is checked as a task, and a foreign answer as an answer too."""
    before = frame.delivery, frame.given
    try:
        for place, message in enumerate(messages):
            frame.delivery, frame.given = NO_TURNS, Task()  # a check sees just this message
            frame.given.attachments, frame.given.alone = message.attachments, True
            frame.run.has_attachments |= bool(message.attachments)
            is_answer = message.role == "assistant" and not message.tool_calls
            if is_answer and message.text in NOTES.values():
                continue
            text = "\n".join([message.text, *(to_text(c.arguments) for c in message.tool_calls)])
            for as_answer in (False, True) if is_answer and turn.is_foreign else (False,):
                if not (passed := passes(text, as_answer)):
                    return None if passed is None else ONLY_MESSAGE if place else NONE
        return ALL
    finally:
        frame.delivery, frame.given = before
