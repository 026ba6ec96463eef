"""Reading what earlier releases stored. Nothing here is needed for data in the current formats.

Whatever a release has stored must open for ever, and is not rewritten just by being opened.

| data          | format | how it differs from the next one                                      |
|---------------|--------|-----------------------------------------------------------------------|
| runs          | 1      | no `format` in the first entry; no tables of tags or attachments      |
| runs          | 2      | no `origin`; a chat made a random key for its turn, through `once`    |
| runs          | 3      | no queue, inbox or uses; decisions are entries of the journal         |
| runs          | 4      | nothing says which runs need a person; no actions in the inbox        |
| conversations | 1      | no tables of attachments                                              |
| conversations | 2      | a turn is only its messages; the one summary has a row of its own     |

The first write adds the missing tables (`Database.upgrade`). A paused run of format 1 or 2 must
also go on by the rules under which it began, or it would not match its record. That is behaviour
and not reading, so it stays with the code that it changes: search for `is_before_owners` and
`record.format`.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from brain._runtime.effects import once
from brain._runtime.frame import UNTRUSTED, Frame
from brain._values.messages import Message
from brain._values.span import DONE, Change, Span
from brain._values.turn import ANSWERED, FAILED, NOTES, WAITING, KeptTurn, Summary
from brain.stores._database import Database


def has_tags(db: Database) -> bool:
    """Whether the table of tags exists. A store of runs in format 1 has none."""
    return not db.is_before(2)


def has_queue(db: Database) -> bool:
    """Whether runs have the columns of the queue, and an inbox. Format 4 added those."""
    return not db.is_before(4)


def has_needs(db: Database) -> bool:
    """Whether a run's row says what it needs a person for. Format 5 added that."""
    return not db.is_before(5)


def old_turn_key(frame: Frame, has_history: bool) -> str | None:
    """The key of a chat's turn in a run of format 1 or 2, replayed from the run's record.

    None if the chat was given a history and recorded no key.
    """
    recorded = frame.past and frame.past.first_unreached()
    has_key = not has_history or (recorded and recorded.kind == "once")
    return once(uuid.uuid4).hex if has_key else None


def mark_old_sagas(tree: Span) -> None:
    """In format 2, only its name shows that an unfinished span is a Saga."""
    for span in tree._everything():
        if (span.kind, span.name) == ("pattern", "Saga") and span._state != DONE:
            span._note(owes_undo=True)
            tree._entries[0]._note(has_sagas=True)


def move_old_changes(span: Span) -> None:
    """In format 2, a span's note had each key of the state that differed when the span ended."""
    at, pairs, removed = span._notes.state or (0, (), ())
    items = [*((key, [value]) for key, value in pairs), *((key, []) for key in removed)]
    span._changes = [Change(at, repr(at), (key,), item, is_whole=True) for key, item in items]
    span._note(state=None)


def complete_old_turn(data: dict[str, Any], messages: Sequence[Message]) -> None:
    """Add to a turn of format 1 or 2 the fields that it kept only inside its messages."""
    if "ended" not in data and messages:
        data["ended"] = WAITING if messages[-1].text == NOTES[WAITING] else ANSWERED
        data["untrusted"] = [s for m in messages if m.echo for s in m.echo.get(UNTRUSTED, ())]


def move_old_summary(row: KeptTurn) -> dict[str, Callable[[Any], KeptTurn | None]]:
    """The changes that move a summary of format 2 to the last turn that it covers.

    Its `row` has two messages: the summary and that turn's key. The row is left empty.
    """
    text, last = (message.text for message in row.messages)
    summary = Summary(text, untrusted=row.untrusted)
    return {
        last: lambda turn: turn and attrs.evolve(turn, summaries=[summary]),
        row.key: lambda _: KeptTurn(ended=FAILED),
    }
