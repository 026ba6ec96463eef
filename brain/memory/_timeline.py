"""The order of turns: which come before the current one, and how a new one joins them.

The rule is that a turn sees the same earlier turns however often it is run. A resume or a fork sees
none that came later, and a row of a batch sees none of another row.

Earlier turns come from one of two places:

- A conversation, which has an id. Its turns are ordered by their numbers.
- A history, which the caller keeps and passes as `history=`. What we know about its turns, such as
  summaries and verdicts, is kept under keys that are hashes of the owner, the turns before, and the
  turn's own messages. So a caller can find only turns whose whole text it has already.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from brain._runtime.dispatch import using_store
from brain._runtime.frame import UNTRUSTED, Frame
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
    PAUSED,
    WAITING,
    KeptTurn,
    Version,
)
from brain.errors import ConfigError
from brain.memory._storage import FIRST_DRAFT, NO_END, Change, Links, Turns, seen_from

_OLD_SUMMARY = "summary"  # the key of the one summary in a conversation of format 2

KEPT = "kept"  # a stored run has {KEPT: the key of its last turn} in place of its history
_CLIENT = "a history that the client wrote"  # its name as an untrusted source
_MOST_SOURCES = 5

Messages = tuple[Message, ...]


@attrs.frozen
class Continued:
    """A history that goes on from a kept one, whose last turn has the key `last`."""

    last: str
    messages: list[Message]


class Timeline:
    """The turns that come before one turn, in a conversation or a history.

    Args:
        frame: Where in a run they are read. None outside a run.
        turns: Their storage.
        id: The conversation, or None for a history.
        before: The key of the current turn. If an earlier attempt began or saved that turn, the
            timeline ends where it did for that attempt.
        last: For a history, the key of its last turn.

    Attributes:
        newest: The last turn when the timeline was opened. Turns that are added later are not in
            it.
    """

    def __init__(
        self, frame: Frame | None, turns: Turns, id: str | None, before: str = "", last: str = ""
    ) -> None:
        self.turns, self.id, self.last = seen_from(frame, turns), id, last
        # The timeline is the turns numbered under `_below`, and in a batch the row's `_own`.
        self._below, self._own = NO_END, list[KeptTurn]()
        turn = digest(id, before)[:12]
        if id is not None:
            found = self.get([before, _OLD_SUMMARY])
            if frame is not None and (old := found.get(_OLD_SUMMARY)) and old.messages:
                from brain.stores._old_formats import move_old_summary

                self.update(move_old_summary(old))
            began = frame.span._notes.began if frame else {}
            self._below = min(
                began.get(turn, NO_END), found[before].number if before in found else NO_END
            )
            if frame is not None and (batch := batch_at(frame)):
                self._isolate_batch_row(frame, batch)
        with using_store():
            self.newest = next((turn for turn in self.newest_first() if turn.ended), None)
        end = self.newest.number + 1 if self.newest else 0
        self._below = min(self._below, end)
        if frame is not None and before:
            frame.span._note(began={**frame.span._notes.began, turn: end})

    def newest_first(self) -> Iterator[KeptTurn]:
        """The turns, read lazily, so iterate inside `using_store`."""
        if self.id is None:
            return self.turns.history(self.last if self._below else "")
        return itertools.chain(self._own, self.turns.newest_first(self.id, self._below))

    def is_own(self, turn: KeptTurn) -> bool:
        """Whether this row of a batch wrote the turn, so that the other rows must not see it."""
        return any(turn.key == own.key for own in self._own)

    def get(self, keys: Iterable[str]) -> dict[str, KeptTurn]:
        with using_store():
            return self.turns.get(self.id, keys)

    def update(self, changes: Mapping[str, Change]) -> dict[str, KeptTurn]:
        """Change what is known about turns, such as summaries. For their text, use `write`."""
        with using_store():
            kept = self.turns.update(self.id, changes)
        self._own = [kept.get(turn.key, turn) for turn in self._own]
        return kept

    def write(self, frame: Frame | None, key: str, change: Change, links: Links = ()) -> None:
        """Add or change a turn, and record that on the span, so that a later check can find it."""
        if frame is not None:  # a history is found by its links, and needs no more
            kind = "history" if self.id is None else "turn"
            frame.run.record.note_use(getattr(self.turns, "database", None), kind, key)
        turn = rewrite(self.turns, self.id, key, change, links)
        if frame is not None and turn is not None:
            span = next((f for f in frame.upwards() if f.span.kind != "branch"), frame).span
            with frame.run.lock:
                span._note(turns={**span._notes.turns, key: [self.turns.name, turn.number]})
                frame.run.has_turns = True

    def _isolate_batch_row(self, frame: Frame, batch: str) -> None:
        """Limit the timeline to the turns from before the batch, and those that this row wrote.

        The first row to get here saves an empty turn as a marker, and all rows read only below it.
        An evaluation may save nothing, so its cases share that number in memory.
        """
        if (row := frame.scope.batch_row) and row.is_measured:
            with using_store():
                real = next(iter(self.turns.newest_first(self.id or "", FIRST_DRAFT)), None)
            after_real = real.number + 1 if real else 0
            start = row.starts.setdefault((self.turns.name, self.id), after_real)
        else:
            key, mark = f"start of {batch}", KeptTurn(ended="")
            start = (self.get([key]) or self.update({key: add_if_absent(mark)}))[key].number
        own = self.get(key for key, _ in written_in(_spans_of_row(frame))).values()
        own_before = (turn for turn in own if start <= turn.number < self._below)
        self._own = sorted(own_before, key=lambda turn: -turn.number)
        self._below = min(self._below, start)


def rewrite(
    turns: Turns, id: str | None, key: str, change: Change, links: Links = ()
) -> KeptTurn | None:
    """Add or change a turn, and mark as out of date what was derived from its old text.

    Checks that had passed it must look again, and a summary that covers it stops standing for it.
    """
    before: list[KeptTurn | None] = []

    def apply(old: KeptTurn | None) -> KeptTurn | None:
        before.append(old)
        new = change(old)
        if new is None or old is None:
            return new
        screened, was, now = old.screened, old.seen_within(), new.seen_within()
        if (was and was.messages) != (now and now.messages):
            screened = {k: CHANGED if v != NONE else v for k, v in screened.items()}
        return attrs.evolve(new, summaries=old.summaries, screened=screened)

    def mark_changed(turn: KeptTurn | None) -> KeptTurn | None:
        summaries = turn.summaries if turn else []
        summaries = [attrs.evolve(s, unsettled={**s.unsettled, key: ""}) for s in summaries]
        return turn and attrs.evolve(turn, summaries=summaries)

    with using_store():
        turn, old = turns.update(id, {key: apply}, links).get(key), before[-1]
        if id is not None and old and old != turn:
            later = turns.newest_first(id, NO_END)
            later = itertools.takewhile(lambda each: each.number >= old.number, later)
            if covering := [each.key for each in later if each.summaries]:
                turns.update(id, dict.fromkeys(covering, mark_changed))
    return turn


def add_if_absent(turn: KeptTurn) -> Change:
    """The change that adds `turn`, unless there is one with its key already."""
    return lambda old: old or turn


def written_in(spans: Iterable[Span]) -> list[tuple[str, Any]]:
    """The turns that these spans wrote, each as `(key, [name of its storage, number])`."""
    return [each for span in spans for each in span._notes.turns.items()]


def batch_at(frame: Frame) -> str | None:
    """The name of the outermost batch or `Map` that this frame is in a row of, if any."""
    rows = (above.scope.batch_row for above in frame.line())
    return next((row.batch for row in rows if row), None)


def _spans_of_row(frame: Frame) -> Iterator[Span]:
    """The spans of this frame's row, without the other rows of any batch inside it."""
    line = [above for above in frame.line() if above.scope.batch_row]
    for above, below in itertools.zip_longest(line, line[1:]):
        yield above.span
        if below is None or below.scope.batch_row == above.scope.batch_row:
            beside = (each for each in above.span._entries if not below or each is not below.span)
            yield from itertools.chain.from_iterable(entry._everything() for entry in beside)


def merged_in_conversation(frame: Frame, turn: KeptTurn, old: KeptTurn | None) -> KeptTurn | None:
    """What to keep when `turn` has ended, where a resume or a fork may have left an `old` one.

    None leaves the old one as it is. A failed turn keeps its position, and none of its text.
    """
    is_fork = bool(frame.run.record.origin.first_run)
    if old is not None and turn.ended != ANSWERED and (old.ended == ANSWERED or is_fork):
        return None  # only an answer may replace an answer, or the turn that was forked
    if turn.ended == FAILED:
        turn = attrs.evolve(turn, messages=(), versions={})
    return _in_place_of(old, turn, keeps_old=is_fork)


def save_in_history(frame: Frame, timeline: Timeline, turn: KeptTurn, sent: Message) -> None:
    """Save a turn under each key that it could have when the caller sends its history back.

    `sent` is the message as the caller has it. Two senders may have identical histories, and so the
    same keys. What the caller was never given, such as the tool calls of an interrupted turn or a
    late answer, is therefore kept for it only if the sender is known to be one person.
    """
    record, question = frame.run.record, turn.messages[:1]
    turn = turn if turn.ended == ANSWERED else attrs.evolve(turn, run=record.name)
    is_personal = record.origin.is_personal

    def key_of(messages: tuple[Message, ...]) -> str:
        return _key_after(timeline.last, (sent, *messages[1:]))

    keyed = {key_of(turn.messages): turn if is_personal else attrs.evolve(turn, work={})}
    if turn.ended != ANSWERED:  # a caller may keep its message and drop our note
        bare = attrs.evolve(turn, messages=question, work={})
        keyed[key_of(question)] = turn if is_personal and turn.ended != FAILED else bare
    # A late answer also replaces what this run saved while it was waiting.
    if is_personal and frame.span._is_resumed and turn.ended != FAILED:
        notes = (Message("assistant", NOTES[each]) for each in (WAITING, PAUSED))
        earlier = [question, *((*question, note) for note in notes)]
        found = timeline.get(map(key_of, earlier)).values()
        keyed |= {each.key: turn for each in found if each.run == record.name}
    for key, each in keyed.items():
        links = (key, timeline.last), (run_link(record), key)
        timeline.write(frame, key, functools.partial(_merged_in_history, each, is_personal), links)


def _merged_in_history(turn: KeptTurn, is_personal: bool, old: KeptTurn | None) -> KeptTurn:
    """What to keep for a turn of a history, where an `old` one may have the same key.

    Unless the sender is known to be one person, the old turn may be another sender's. So where the
    two differ in what a step was given or answered, neither form is shown.
    """
    if old is not None and old.is_foreign and turn.ended == FAILED:  # such as a system prompt
        return attrs.evolve(old, verdicts=old.verdicts | turn.verdicts)
    versions = dict(turn.versions)
    for key, was in old.versions.items() if old and not is_personal else ():
        now = versions.setdefault(key, was)
        if was and now and was.text != now.text:  # a step added what may be private to a sender
            versions[key] = Version("")  # hidden
        elif was and now and old and old.ended == ANSWERED and was.answer != now.answer:
            versions[key] = attrs.evolve(now, answer=None)
    return _in_place_of(old, attrs.evolve(turn, versions=versions), keeps_old=bool(turn.held_by))


def _in_place_of(old: KeptTurn | None, turn: KeptTurn, *, keeps_old: bool) -> KeptTurn:
    """`turn`, with the untrusted sources and verdicts of the `old` one that it replaces.

    With `keeps_old`, the old turn is shown for as long as the new one is held back.
    """
    if old is None:
        return turn
    shown = old.seen_within() if keeps_old else None
    return attrs.evolve(
        turn,
        untrusted=latest_sources([*old.untrusted, *turn.untrusted]),
        verdicts=old.verdicts | turn.verdicts,
        replaces=shown and attrs.evolve(shown, summaries=[], replaces=None),
    )


def recognise(
    turns: Turns, history: Any, record: Record, context: Any, keywords: Mapping[str, Any]
) -> str:
    """Match a caller's history with the turns that are kept, and give the key of its last turn.

    Turns that are not kept yet are added. If `history` is a stored run's `{KEPT: key}`, it has been
    recognised before.
    """
    if isinstance(history, Mapping) and list(history) == [KEPT]:
        return checks.text("A kept history", history[KEPT])
    if isinstance(history, Continued):
        start, history = history.last, history.messages
    else:
        start = _owner_hash(record, context, keywords)
    given = as_turns(_checked_history(history))
    keys = list(itertools.accumulate(given, _key_after, initial=start))
    with using_store():
        count, known = _known_turns(turns, keys)
        if given and not _add_history(turns, record, keys[count:], given[count:], known):
            _add_history(turns, record, keys, given, None)  # the known turns were deleted meanwhile
    return keys[-1]


def _owner_hash(record: Record, context: Any, keywords: Mapping[str, Any]) -> str:
    """The hash that a history's keys start from, which keeps apart equal histories of two users.

    It covers the client, the context and the keywords, since a step may have copied from any of
    them into what is kept with a turn. If one of them holds nothing that identifies it, and no user
    is named, the history belongs to this run alone.
    """
    others = {name: value for name, value in keywords.items() if name != "history"}
    parts = [identity_of(each, by_all_numbers=True) for each in (context, *others.values())]
    is_unknown = any(each.is_blank for each in parts) and not record.origin.is_named
    named = dict(zip(("", *others), (each.digest for each in parts), strict=True))
    return digest(record.origin.client, named, is_unknown and record.id)


def _key_after(earlier: str, turn: Sequence[Message]) -> str:
    """The key of a turn in a history, from the key before it and what was said in it.

    Outer white space and empty answers do not count, since a client may drop them.
    """
    said = [
        (m.role, m.text.strip(), m.tool_calls, m.tool_call_id, [f._digest for f in m.attachments])
        for m in turn
        if m.role != "assistant" or m.tool_calls or m.text.strip()
    ]
    import hashlib  # every agent imports this module, and loading OpenSSL is slow

    return hashlib.sha256(ascii((earlier, said)).encode()).hexdigest()[:32]


def run_link(record: Record) -> str:
    """The name under which a run links to a history, which is kept for as long as the run is."""
    return f"run {record.id}"


def _known_turns(turns: Turns, keys: list[str]) -> tuple[int, KeptTurn | None]:
    """How many of a history's turns are kept already, and the last of those.

    Usually all are, so the last key is tried first. `keys[0]` is the owner's hash, and not a
    turn's.
    """
    for some in (keys[1:][-1:], keys[1:-1]):
        if found := turns.get(None, some):
            count = max(n for n, key in enumerate(keys) if key in found)
            return count, found[keys[count]]
    return 0, None


def _add_history(
    turns: Turns, record: Record, keys: list[str], given: list[Messages], known: KeptTurn | None
) -> bool:
    """Add the turns `given` after the `known` one. False if that has been deleted meanwhile.

    `keys` has the key of `known`, and then one for each new turn. A new turn is marked as foreign,
    which means that it did not happen here, so no step or check has seen it.
    """
    sources = known.untrusted if known else []
    changes: dict[str, Change] = {keys[0]: lambda old: None}  # only to see that it still exists
    for earlier, key, messages in zip(keys, keys[1:], given, strict=False):
        turn = _interrupted_turn(turns, earlier, messages) if len(changes) == 1 else None
        if turn is None or not record.origin.is_personal:
            own = (s for m in messages if m.echo for s in m.echo.get(UNTRUSTED, ()))
            sources = latest_sources([*sources, *own, *([_CLIENT] if record.origin.client else [])])
            turn = KeptTurn(messages, untrusted=sources, is_foreign=True)
        changes[key], sources = add_if_absent(turn), turn.untrusted
    links = zip([*keys[1:], run_link(record)], keys, strict=True)
    return keys[0] in turns.update(None, changes, links) or known is None


def _interrupted_turn(turns: Turns, earlier: str, messages: Messages) -> KeptTurn | None:
    """The interrupted turn with this message, if any. Its client may have kept half an answer."""
    found = turns.get(None, [_key_after(earlier, messages[:1])]).values()
    return next((turn for turn in found if turn.ended == INTERRUPTED), None)


def _checked_history(history: Any) -> list[Message]:
    """A caller's history as `Message`s. Each tool call must be followed by its result."""
    checks.iterable("history must be a list of messages", history, refused=str | Mapping)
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


def as_turns(messages: Sequence[Message]) -> list[tuple[Message, ...]]:
    """The messages, split before each one of the user's."""
    starts = [n for n, message in enumerate(messages) if message.role == "user" or not n]
    return [tuple(messages[a:b]) for a, b in itertools.pairwise([*starts, len(messages)])]


def latest_sources(sources: Iterable[str]) -> list[str]:
    """The last few untrusted sources, without repeats."""
    return list(dict.fromkeys(sources))[-_MOST_SOURCES:]
