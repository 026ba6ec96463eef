"""Saving a turn that has ended, where a resume, a fork or another sender may have saved one."""

from __future__ import annotations

import functools

import attrs

from brain._runtime.frame import Frame
from brain._values.messages import Message
from brain._values.turn import ANSWERED, FAILED, NOTES, WAITING, KeptTurn, Version
from brain.memory import _history
from brain.memory._timeline import Timeline


def save_in_conversation(frame: Frame, timeline: Timeline, key: str, turn: KeptTurn) -> None:
    timeline.write(frame, key, functools.partial(_in_conversation, frame, turn))


def _in_conversation(frame: Frame, turn: KeptTurn, old: KeptTurn | None) -> KeptTurn | None:
    is_fork = bool(frame.run.record.origin.first_run)
    if old is not None and turn.ended != ANSWERED and (old.ended == ANSWERED or is_fork):
        return None  # only an answer takes the place of another run's turn
    if turn.ended == FAILED:
        turn = attrs.evolve(turn, messages=(), versions={})
    return _in_place_of(old, turn, keeps_old=is_fork)


def save_in_history(frame: Frame, timeline: Timeline, turn: KeptTurn, sent: Message) -> None:
    """Keep it under each form in which a caller who `sent` this message may bring it back.

    Another sender may have the same history, so only one person is shown what they never got.
    """
    record, question = frame.run.record, turn.messages[:1]
    turn = turn if turn.ended == ANSWERED else attrs.evolve(turn, run=record.name)
    is_personal = record.origin.is_personal

    def key_of(messages: tuple[Message, ...]) -> str:
        return _history.key_after(timeline.last, (sent, *messages[1:]))

    keyed = {key_of(turn.messages): turn if is_personal else attrs.evolve(turn, work={})}
    if turn.ended != ANSWERED:  # a caller may keep the message without its note
        bare = attrs.evolve(turn, messages=question, work={})
        keyed[key_of(question)] = turn if is_personal and turn.ended != FAILED else bare
    if is_personal and frame.span.resumed and turn.ended != FAILED:
        earlier = (question, (*question, Message("assistant", NOTES[WAITING])))
        found = timeline.get(map(key_of, earlier)).values()
        keyed |= {each.key: turn for each in found if each.run == record.name}
    for key, each in keyed.items():
        links = (key, timeline.last), (_history.link_of(record), key)
        timeline.write(frame, key, functools.partial(_in_history, each, is_personal), links)


def _in_history(turn: KeptTurn, is_personal: bool, old: KeptTurn | None) -> KeptTurn:
    if old is not None and old.is_foreign and turn.ended == FAILED:  # such as a system prompt
        return attrs.evolve(old, verdicts=old.verdicts | turn.verdicts)
    versions = dict(turn.versions)
    for key, was in old.versions.items() if old and not is_personal else ():
        now = versions.setdefault(key, was)
        if was and now and was.text != now.text:  # a step has added what may be another sender's
            versions[key] = Version("")
        elif was and now and old and old.ended == ANSWERED and was.answer != now.answer:
            versions[key] = attrs.evolve(now, answer=None)
    return _in_place_of(old, attrs.evolve(turn, versions=versions), keeps_old=bool(turn.held_by))


def _in_place_of(old: KeptTurn | None, turn: KeptTurn, *, keeps_old: bool) -> KeptTurn:
    """With `keeps_old`, the old turn is shown for as long as the new one is held back."""
    if old is None:
        return turn
    return attrs.evolve(
        turn,
        untrusted=_history.latest([*old.untrusted, *turn.untrusted]),
        verdicts=old.verdicts | turn.verdicts,
        replaces=attrs.evolve(shown, summaries=[], replaces=None)
        if keeps_old and (shown := old.seen_within())
        else None,
    )
