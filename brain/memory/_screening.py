"""Putting earlier turns through the checks that they have not been through."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from brain._runtime.deliveries import NO_TURNS, delivery_at
from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame
from brain._values.messages import Message
from brain._values.plain import digest, to_text
from brain._values.task import Task
from brain._values.turn import ALL, CHANGED, NONE, NOTES, ONLY_MESSAGE, KeptTurn
from brain.memory._holding import holders_at
from brain.memory._view import as_delivered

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
    verdicts = {turn.key: _verdict(frame, turn, said, passes) for turn, said in unscreened[::-1]}
    known = {name: passed for name, passed in verdicts.items() if passed is not None}
    if known:
        timeline.update({k: functools.partial(_with, key, passed) for k, passed in known.items()})
    frame.delivery = attrs.evolve(here, screens=(*here.screens, (key, here)))
    screened_to = timeline.newest.number if timeline.newest and known == verdicts else 0
    return lambda passed: frame.span._note_in(VERDICTS, key, [passed, screened_to])


def _with(key: str, passed: str, turn: KeptTurn | None) -> KeptTurn | None:
    return turn and attrs.evolve(turn, screened={**turn.screened, key: passed})


def _verdict(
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
