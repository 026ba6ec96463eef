"""Which turns of a conversation come before one place in a run, and writing that place's own.

Recognising a history that a caller keeps.

Each of its turns is named by a digest of the owner, the turns before it, and its own messages. So
a caller finds only turns whose whole text it has already.

Saving a turn that has ended, where a resume, a fork or another sender may have saved one.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from brain._runtime.current import UNTRUSTED
from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame
from brain._runtime.record import Record, identity_of
from brain._values import checks
from brain._values.messages import Message, as_message
from brain._values.plain import digest
from brain._values.span import Span
from brain._values.turn import (
    ANSWERED,
    CHANGED,
    FAILED,
    INTERRUPTED,
    NONE,
    NOTES,
    WAITING,
    WRITTEN,
    KeptTurn,
    Version,
)
from brain.errors import ConfigError, WrongTypeError
from brain.memory._storage import FIRST_DRAFT, NO_END, Change, Links, Turns, seen_from

_BEGAN = "began"  # in a span's details: the number below which each of its turns reads
_OLD_SUMMARY = "summary"  # the key under which conversation format 2 has its one summary


class Timeline:
    """The turns of the conversation `id`, or else those of a caller's history that ends in `last`.

    It ends before the turn `before` if that is kept already, or where it ended when that turn
    began. So a resume or a fork sees no later turn. In a batch it ends where the batch began, and
    then has only this row's own turns.

    Attributes:
        newest: Its last turn when it was opened. What others add after that is not part of it.
    """

    def __init__(
        self, frame: Frame | None, turns: Turns, id: str | None, before: str = "", last: str = ""
    ) -> None:
        self.turns, self.id, self.last = seen_from(frame, turns), id, last
        self._below, self._own = NO_END, list[KeptTurn]()
        turn = digest(id, before)[:12]
        if id is not None:
            found = self.get([before, _OLD_SUMMARY])
            if frame is not None and (old := found.get(_OLD_SUMMARY)) and old.messages:
                from brain.stores._old_formats import move_old_summary

                self.update(move_old_summary(old))
            began = (frame.span.details or {}).get(_BEGAN, {}) if frame else {}
            self._below = min(
                began.get(turn, NO_END), found[before].number if before in found else NO_END
            )
            if frame is not None and (batch := batch_at(frame)):
                self._keep_apart(frame, batch)
        with using_store():
            self.newest = next((turn for turn in self.newest_first() if turn.ended), None)
        end = self.newest.number + 1 if self.newest else 0
        self._below = min(self._below, end)
        if frame is not None and before:
            frame.span._note_in(_BEGAN, turn, end)

    def newest_first(self) -> Iterator[KeptTurn]:
        """Read it inside `using_store`."""
        if self.id is None:
            return self.turns.history(self.last)
        return itertools.chain(self._own, self.turns.newest_first(self.id, self._below))

    def is_own(self, turn: KeptTurn) -> bool:
        """Whether it is of this row of a batch, so that the other rows must not see it."""
        return any(turn.key == own.key for own in self._own)

    def get(self, keys: Iterable[str]) -> dict[str, KeptTurn]:
        with using_store():
            return self.turns.get(self.id, keys)

    def update(self, changes: Mapping[str, Change]) -> dict[str, KeptTurn]:
        with using_store():
            kept = self.turns.update(self.id, changes)
        self._own = [kept.get(turn.key, turn) for turn in self._own]
        return kept

    def write(self, frame: Frame | None, key: str, change: Change, links: Links = ()) -> None:
        """Add or change a turn, and note it on the span, where a later check can find it."""
        turn = rewrite(self.turns, self.id, key, change, links)
        if frame is not None and turn is not None:
            span = next((f for f in frame.line()[::-1] if f.span.kind != "branch"), frame).span
            with frame.run.lock:
                span._note_in(WRITTEN, key, [self.turns.name, turn.number])
                frame.run.has_turns = True

    def _keep_apart(self, frame: Frame, batch: str) -> None:
        """The first row to come leaves a mark, at which all rows stop reading."""
        if (row := frame.scope.batch_row) and row.is_measured:  # it may write no mark
            with using_store():
                real = next(iter(self.turns.newest_first(self.id or "", FIRST_DRAFT)), None)
            start = row.starts.setdefault(
                (self.turns.name, self.id), real.number + 1 if real else 0
            )
        else:
            key, mark = f"start of {batch}", KeptTurn(ended="")
            start = (self.get([key]) or self.update({key: unless_kept(mark)}))[key].number
        own = self.get(key for key, _ in written_in(_own_spans(frame))).values()
        own_before = (turn for turn in own if start <= turn.number < self._below)
        self._own = sorted(own_before, key=lambda turn: -turn.number)
        self._below = min(self._below, start)


def rewrite(
    turns: Turns, id: str | None, key: str, change: Change, links: Links = ()
) -> KeptTurn | None:
    """Add or change a turn. If a summary stands for it, that no longer counts for this turn."""
    before: list[KeptTurn | None] = []

    def noted(old: KeptTurn | None) -> KeptTurn | None:
        before.append(old)
        new = change(old)
        if new is None or old is None:
            return new
        screened, was, now = old.screened, old.seen_within(), new.seen_within()
        if (was and was.messages) != (now and now.messages):
            screened = {k: CHANGED if v != NONE else v for k, v in screened.items()}
        return attrs.evolve(new, summaries=old.summaries, screened=screened)

    def unsettle(turn: KeptTurn | None) -> KeptTurn | None:
        summaries = turn.summaries if turn else []
        summaries = [attrs.evolve(s, unsettled={**s.unsettled, key: ""}) for s in summaries]
        return turn and attrs.evolve(turn, summaries=summaries)

    with using_store():
        turn, old = turns.update(id, {key: noted}, links).get(key), before[-1]
        if id is not None and old and old != turn:
            later = turns.newest_first(id, NO_END)
            later = itertools.takewhile(lambda each: each.number >= old.number, later)
            if covering := [each.key for each in later if each.summaries]:
                turns.update(id, dict.fromkeys(covering, unsettle))
    return turn


def unless_kept(turn: KeptTurn) -> Change:
    """The change that adds `turn`, but leaves alone one that has its key already."""
    return lambda old: old or turn


def written_in(spans: Iterable[Span]) -> list[tuple[str, Any]]:
    """The key of each turn that these spans wrote, with its place and number."""
    return [each for span in spans for each in (span.details or {}).get(WRITTEN, {}).items()]


def batch_at(frame: Frame) -> str | None:
    """The outermost batch or `Map` that this work is a row of."""
    rows = (above.scope.batch_row for above in frame.line())
    return next((row.batch for row in rows if row), None)


def _own_spans(frame: Frame) -> Iterator[Span]:
    """Those of this row, without those of the other rows of any batch inside it."""
    line = [above for above in frame.line() if above.scope.batch_row]
    for above, below in itertools.zip_longest(line, line[1:]):
        yield above.span
        if below is None or below.scope.batch_row == above.scope.batch_row:
            beside = (entry for entry in above.span.entries if not below or entry is not below.span)
            yield from itertools.chain.from_iterable(entry._everything() for entry in beside)


KEPT = "kept"  # a stored run has {KEPT: the key of its last turn} in place of its history
CLIENT = "a history that the client wrote"  # as an untrusted source
MOST_SOURCES = 5

Messages = tuple[Message, ...]


def recognise(
    turns: Turns, history: Any, record: Record, context: Any, keywords: Mapping[str, Any]
) -> str:
    """The key of a history's last turn. Those of its turns that are not kept yet are added."""
    if isinstance(history, Mapping) and list(history) == [KEPT]:
        return checks.text("A kept history", history[KEPT])
    given = as_turns(_checked_history(history))
    keys = list(itertools.accumulate(given, key_after, initial=_owner(record, context, keywords)))
    with using_store():
        count, known = _known(turns, keys)
        if given and not _add(turns, record, keys[count:], given[count:], known):
            _add(turns, record, keys, given, None)  # its runs were deleted meanwhile
    return keys[-1]


def key_after(earlier: str, turn: Sequence[Message]) -> str:
    said = [
        (m.role, m.text.strip(), m.tool_calls, m.tool_call_id, [f._digest for f in m.attachments])
        for m in turn
        if m.role != "assistant" or m.tool_calls or m.text.strip()
    ]
    return hashlib.sha256(ascii((earlier, said)).encode()).hexdigest()[:32]


def link_of(record: Record) -> str:
    return f"run {record.id}"


def as_turns(messages: Sequence[Message]) -> list[tuple[Message, ...]]:
    starts = [n for n, message in enumerate(messages) if message.role == "user" or not n]
    return [tuple(messages[a:b]) for a, b in itertools.pairwise([*starts, len(messages)])]


def latest(sources: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(sources))[-MOST_SOURCES:]


def _owner(record: Record, context: Any, keywords: Mapping[str, Any]) -> str:
    """All else that a turn's steps may have read, and so may have put in what they were given."""
    others = {name: value for name, value in keywords.items() if name != "history"}
    parts = [identity_of(each, by_all_numbers=True) for each in (context, *others.values())]
    is_unknown = any(each.is_blank for each in parts) and not record.origin.is_named
    named = dict(zip(("", *others), (each.digest for each in parts), strict=True))
    return digest(record.origin.client, named, is_unknown and record.id)


def _add(
    turns: Turns, record: Record, keys: list[str], given: list[Messages], known: KeptTurn | None
) -> bool:
    """Add turns after the `known` one, whose key is the first. False if that is gone."""
    sources = known.untrusted if known else []
    changes: dict[str, Change] = {keys[0]: lambda old: None}
    for earlier, key, messages in zip(keys, keys[1:], given, strict=False):
        turn = _cut_short(turns, earlier, messages) if len(changes) == 1 else None
        if turn is None or not record.origin.is_personal:
            own = (s for m in messages if m.echo for s in m.echo.get(UNTRUSTED, ()))
            sources = latest([*sources, *own, *([CLIENT] if record.origin.client else [])])
            turn = KeptTurn(messages, untrusted=sources, is_foreign=True)
        changes[key], sources = unless_kept(turn), turn.untrusted
    links = zip([*keys[1:], link_of(record)], keys, strict=True)
    return keys[0] in turns.update(None, changes, links) or known is None


def _cut_short(turns: Turns, earlier: str, messages: Messages) -> KeptTurn | None:
    """The interrupted turn of which a client has kept the answer's first words, if there is one."""
    found = turns.get(None, [key_after(earlier, messages[:1])]).values()
    return next((turn for turn in found if turn.ended == INTERRUPTED), None)


def _known(turns: Turns, keys: list[str]) -> tuple[int, KeptTurn | None]:
    """How many of the turns are kept, and the last of those. As a rule, that is all of them."""
    for some in (keys[1:][-1:], keys[1:-1]):
        if found := turns.get(None, some):
            count = max(n for n, key in enumerate(keys) if key in found)
            return count, found[keys[count]]
    return 0, None


def _checked_history(history: Any) -> list[Message]:
    if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
        raise WrongTypeError(f"history must be a list of messages, got {checks.describe(history)}.")
    messages = [as_message(each, "history") for each in history]
    unanswered: set[str | None] = set()
    for message in (*messages, Message("user")):
        if message.role == "tool" and message.tool_call_id in unanswered:
            unanswered.remove(message.tool_call_id)
        elif message.role == "tool" or unanswered:
            raise ConfigError(
                "In history, a tool call lacks its result, or a result its call. Each result must "
                "follow its call, and have that one's id as its tool_call_id."
            )
        else:
            unanswered = {call.id for call in message.tool_calls}
    return messages


def merged_in_conversation(frame: Frame, turn: KeptTurn, old: KeptTurn | None) -> KeptTurn | None:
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
        return key_after(timeline.last, (sent, *messages[1:]))

    keyed = {key_of(turn.messages): turn if is_personal else attrs.evolve(turn, work={})}
    if turn.ended != ANSWERED:  # a caller may keep the message without its note
        bare = attrs.evolve(turn, messages=question, work={})
        keyed[key_of(question)] = turn if is_personal and turn.ended != FAILED else bare
    if is_personal and frame.span.resumed and turn.ended != FAILED:
        earlier = (question, (*question, Message("assistant", NOTES[WAITING])))
        found = timeline.get(map(key_of, earlier)).values()
        keyed |= {each.key: turn for each in found if each.run == record.name}
    for key, each in keyed.items():
        links = (key, timeline.last), (link_of(record), key)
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
        untrusted=latest([*old.untrusted, *turn.untrusted]),
        verdicts=old.verdicts | turn.verdicts,
        replaces=attrs.evolve(shown, summaries=[], replaces=None)
        if keeps_old and (shown := old.seen_within())
        else None,
    )
