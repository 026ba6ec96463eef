"""Recognising a history that a caller keeps.

Each of its turns is named by a digest of the owner, the turns before it, and its own messages. So
a caller finds only turns whose whole text it has already.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from brain._runtime.current import UNTRUSTED
from brain._runtime.dispatch import using_store
from brain._runtime.record import Record, identity_of
from brain._values import checks
from brain._values.messages import Message, as_message
from brain._values.plain import digest
from brain._values.turn import INTERRUPTED, KeptTurn
from brain.errors import ConfigError, WrongTypeError
from brain.memory._kept import Change, Turns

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
    given = as_turns(_messages(history))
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
        changes[key], sources = _unless_kept(turn), turn.untrusted
    links = zip([*keys[1:], link_of(record)], keys, strict=True)
    return keys[0] in turns.update(None, changes, links) or known is None


def _cut_short(turns: Turns, earlier: str, messages: Messages) -> KeptTurn | None:
    """The interrupted turn of which a client has kept the answer's first words, if there is one."""
    found = turns.get(None, [key_after(earlier, messages[:1])]).values()
    return next((turn for turn in found if turn.ended == INTERRUPTED), None)


def _unless_kept(turn: KeptTurn) -> Change:
    return lambda old: old or turn


def _known(turns: Turns, keys: list[str]) -> tuple[int, KeptTurn | None]:
    """How many of the turns are kept, and the last of those. As a rule, that is all of them."""
    for some in (keys[1:][-1:], keys[1:-1]):
        if found := turns.get(None, some):
            count = max(n for n, key in enumerate(keys) if key in found)
            return count, found[keys[count]]
    return 0, None


def _messages(history: Any) -> list[Message]:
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
