"""How checks and reviews, such as `Guard` and `HITL`, apply to what a conversation remembers.

The rule is that text which a check would stop does not come back as an earlier turn.

- Holding keeps unchecked answers from later runs. A turn inside a check is saved at once, so that
  no crash loses it, but its `held_by` lists each check above it. Until all of these holders have
  released it, other runs see only its `replaces`, which is a note, a person's edit, or nothing.
- Screening keeps unchecked turns from the agents inside a check. An earlier turn that never went
  through that check is put through it first, and the verdict is kept with the turn.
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
    NONE,
    NOTES,
    ONLY_MESSAGE,
    KeptTurn,
)
from brain.memory._storage import turns_named
from brain.memory._timeline import rewrite, written_in
from brain.memory._visibility import as_delivered

Change = Callable[[KeptTurn], KeptTurn]
Written = tuple[str, tuple[str, int]]  # a turn's key, with its storage's name and its number

# Each `SemanticMemory` of this process, by the name under which spans refer to it.
MEMORIES: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

_RECHECKED = 32  # so many of the newest turns are always looked at, in case an answer came late

Passes = Callable[[str, bool], bool | None]
"""`passes(text, is_answer)`: whether a text passes the checks, or None if they could not run."""


def holders_at(frame: Frame | None) -> list[str]:
    """The ids of the patterns above this frame that are holding back their children's answers."""
    return [_holder(above) for above in _holders_above(frame)] if frame else []


def hold(frame: Frame) -> list[str]:
    """The `held_by` of a turn that is being saved here. Each holder also gets `_on_interrupt`."""
    for above in _holders_above(frame):
        if _on_interrupt not in above.at_end:
            above.at_end += (_on_interrupt,)
    return holders_at(frame)


def release(frame: Frame) -> None:
    """Take the pattern of `frame` off the holders of all the turns that were saved below it."""
    for turn in written_in(frame.span._everything()):
        _change_turn(frame, turn, functools.partial(_released, frame))


def decide(frame: Frame, answer: str, outcome: str, edit: str | None) -> None:
    """Apply the outcome of a check or a review to the turns that gave `answer`.

    If the pattern has called `hold_turns`, those are all the turns below it. Otherwise it is the
    last turn of the earlier step that gave this answer.

    No turn is deleted, so a retry or a fork that decides otherwise can still release the answer.
    """
    record, has_decided = frame.run.record, frame.count(decide) > 0
    if outcome in ("refused", "rejected"):
        _forget_learnt_in([frame.span, *(_steps_that_gave(frame, answer) if answer else ())])
    if frame.holds_turns:
        turns = written_in(frame.span._everything())
    elif outcome == "passed" and not (has_decided or (record.root and record.root._is_resumed)):
        return  # nothing is held, since this is the first decision here
    else:
        written = (written_in(step._everything()) for step in _steps_that_gave(frame, answer))
        turns = next(filter(None, written), [])[-1:]
    for place, turn in enumerate(turns):
        if outcome == "passed" or (edit is not None and turn is not turns[-1]):
            _change_turn(frame, turn, functools.partial(_released, frame))
        else:  # only the first gets a note: a later one may be a revision that quotes the draft
            note = NOTES.get(outcome) if place == 0 else None
            _change_turn(frame, turn, functools.partial(_held, frame, outcome, edit, note))


def _released(frame: Frame, turn: KeptTurn) -> KeptTurn:
    """The turn without this frame among its holders."""
    held_by = [each for each in turn.held_by if each != _holder(frame)]
    is_needed = held_by or frame.run.record.origin.first_run
    replaces = _released(frame, turn.replaces) if turn.replaces and is_needed else None
    return attrs.evolve(turn, held_by=held_by, replaces=replaces)


def _held(
    frame: Frame, outcome: str, edit: str | None, note: str | None, turn: KeptTurn
) -> KeptTurn:
    """The turn as held by this frame, with the `edit` or else the `note` shown for its answer.

    With neither, nothing of the turn is shown.
    """
    others = [each for each in turn.held_by if each != _holder(frame)]
    held = attrs.evolve(turn, held_by=[*others, _holder(frame)])
    if turn.ended != ANSWERED:
        return turn
    if edit is None and frame.run.record.origin.first_run:  # a fork keeps the original turn
        return held if turn.held_by or turn.replaces else turn
    if (text := note if edit is None else edit) is None:
        return attrs.evolve(held, replaces=None)
    if edit is None and turn.replaces and turn.replaces.ended == outcome:  # noted further in
        return attrs.evolve(held, replaces=_released(frame, turn.replaces))
    instead = _ended_with(turn, text, outcome if edit is None else ANSWERED, edit)
    return attrs.evolve(held, replaces=attrs.evolve(instead, held_by=others))


def _ended_with(turn: KeptTurn, text: str, ended: str, edit: str | None) -> KeptTurn:
    """A copy of the turn with `text` for its answer. Each step's own answer becomes `edit`."""
    return attrs.evolve(
        turn,
        messages=(*turn.messages[:-1], Message("assistant", text, echo=turn.messages[-1].echo)),
        ended=ended,
        versions={k: v and attrs.evolve(v, answer=edit) for k, v in turn.versions.items()},
        summaries=[],
        replaces=None,
    )


def _on_interrupt(error: BaseException | None) -> None:
    """Called as a holder ends. If it was interrupted, show the user's message with a note.

    The answer stays held back, since it was never checked.
    """
    frame = current_frame()
    if frame is None or error is None or isinstance(error, Exception | Pause):
        return
    live = {_holder(frame), *holders_at(frame)}

    def change(turn: KeptTurn) -> KeptTurn:
        if turn.replaces or _holder(frame) not in turn.held_by:
            return turn
        instead = _ended_with(turn, NOTES[INTERRUPTED], INTERRUPTED, None)
        held_by = [each for each in turn.held_by if each not in live]
        instead = attrs.evolve(instead, messages=(turn.messages[0], instead.messages[-1]))
        return attrs.evolve(turn, replaces=attrs.evolve(instead, held_by=held_by))

    for turn in written_in(frame.span._everything())[:1]:  # a later one may quote a draft
        _change_turn(frame, turn, change)


def _forget_learnt_in(steps: Iterable[Span]) -> None:
    """Delete the facts that these steps, and all below them, remembered with `from_answer=True`."""
    for span in (span for step in steps for span in step._everything()):
        for id, name in span._notes.learnt.items():
            if (memory := MEMORIES.get(name)) is not None:
                with using_store():
                    memory.forget(id)


def _steps_that_gave(frame: Frame, answer: str) -> Iterator[Span]:
    """The finished steps before this frame whose answer is `answer`, the latest first."""
    line = frame.line()
    for above, below in reversed(list(itertools.pairwise(line))):
        entries = above.span._entries
        before = [] if above.span.kind == "fork" else entries[: entries.index(below.span)]
        for entry in reversed(before):
            for step in [entry] if entry.kind == "pattern" else entry.patterns():
                if step._state == DONE and step.answer == answer:
                    yield step
                    if not step._entries:  # plain code: look for where its own task came from
                        answer = step.task


def _holders_above(frame: Frame) -> list[Frame]:
    return [above for above in frame.line()[:-1] if above.holds_turns or above.span._notes.withheld]


def _holder(frame: Frame) -> str:
    """The id of a holder, which is the same in a resume and in a fork."""
    return digest(frame.run.record.name, frame.place)


def _change_turn(frame: Frame, written: Written, change: Change) -> None:
    """Change a turn that a span of this run wrote, if its storage is open in this process."""
    key, (name, number) = written
    if (turns := turns_named(frame, name)) is not None:
        with using_store():
            conversation = turns.conversation_of(number)
        rewrite(turns, conversation, key, lambda turn: turn and change(turn))


def screen(frame: Frame, name: str, passes: Passes) -> Callable[[bool], None]:
    """Check the earlier turns, and from here on show those below `frame` only the ones that pass.

    `name` identifies the set of checks. Call the function that this gives with whether the current
    turn's own message has passed them.
    """
    here = delivery_at(frame)
    assert here is not None
    key, timeline = digest(here.key, name)[:12], here.chat.timeline
    holders = set(holders_at(frame))
    unscreened, screened_to = [], 0  # all turns up to this number are known to have been screened
    with using_store():
        for count, turn in enumerate(timeline.newest_first()):
            if turn.number <= screened_to and count >= _RECHECKED:
                break
            screened_to = max(screened_to, turn.verdicts.get(key, (0, 0))[1])
            shown = turn.seen_within(holders) if turn.passed(key) in (None, CHANGED) else None
            if shown and shown.messages and (messages := as_delivered(here, shown)):
                unscreened.append((turn, messages))
    verdicts = {t.key: _screen_turn(frame, t, said, passes) for t, said in reversed(unscreened)}
    known = {name: passed for name, passed in verdicts.items() if passed is not None}
    if known:
        timeline.update({k: functools.partial(_screened, key, v) for k, v in known.items()})
    frame.delivery = attrs.evolve(here, screens=(*here.screens, (key, here)))
    screened_to = timeline.newest.number if timeline.newest and known == verdicts else 0
    span = frame.span
    return lambda passed: span._note(verdicts={**span._notes.verdicts, key: [passed, screened_to]})


def _screen_turn(
    frame: Frame, turn: KeptTurn, messages: tuple[Message, ...], passes: Passes
) -> str | None:
    """How much of a turn passes: `ALL`, `ONLY_MESSAGE` or `NONE`. None if a check could not tell.

    Each message is checked as a task. An answer that was not given here is checked as an answer
    too.
    """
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


def _screened(key: str, passed: str, turn: KeptTurn | None) -> KeptTurn | None:
    """The turn with the verdict of the checks `key` added."""
    return turn and attrs.evolve(turn, screened={**turn.screened, key: passed})
