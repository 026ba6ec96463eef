"""The table that holds conversations, with one row of JSON for each turn.

A row's `place` is the turn's key. Its `body` has `messages`, `ended`, `texts`, and those other
fields of `KeptTurn` that are not at their default. The column `tokens` is unused, and always 0.
Turns of callers' histories all have the conversation `HISTORY`, and are linked as `_references.py`
describes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from brain._values.attachment import Attachment
from brain._values.plain import digest
from brain._values.turn import KeptTurn, Summary, Version
from brain.stores._codec import pack, unpack
from brain.stores._database import Database, Query, Rows, Schema, from_key, key, reading, select_in
from brain.stores._entries import check_messages, expect, message_row, read_message
from brain.stores._old_formats import complete_old_turn
from brain.stores._references import (
    FILE_TABLES,
    HISTORY,
    LINK_TABLES,
    add_files,
    history_page,
    read_file,
    release_files,
)

SCHEMA = Schema(
    "conversations",
    3,
    (
        "CREATE TABLE brain_turns (number {serial}, conversation TEXT NOT NULL, "
        "place TEXT NOT NULL, tokens BIGINT NOT NULL, body TEXT NOT NULL, "
        "UNIQUE (conversation, place))",
        "CREATE INDEX brain_turns_in_order ON brain_turns (conversation, number, tokens)",
    ),
    (*FILE_TABLES, *LINK_TABLES),
)

_SELECT = "SELECT number, place, body FROM brain_turns WHERE conversation = ?"
_ADD_LINK = "INSERT INTO brain_links VALUES (?, ?) ON CONFLICT DO NOTHING"
_PLAIN_FIELDS = ("untrusted", "screened", "work", "held_by", "is_foreign", "run")

Changes = Mapping[str, Callable[[KeptTurn | None], KeptTurn | None]]


class StoredTurns:
    """The protocol `Turns` of `brain.memory`, in a database. The methods are described there."""

    def __init__(self, db: Database) -> None:
        self._db, self.name, self.database = db, _short_name(db.name), db.location

    def get(self, conversation: str | None, keys: Iterable[str]) -> dict[str, KeptTurn]:
        rows = _select(self._db.query, conversation, keys)
        return {turn.key: turn for turn in self._read(conversation, rows)}

    def newest_first(self, conversation: str, below: int) -> Iterator[KeptTurn]:
        sql = f"{_SELECT} AND number < ? AND place <> 'summary' ORDER BY number DESC LIMIT ?"
        for size in _page_sizes():
            rows = self._db.query(sql, key(conversation), below, size)
            yield from self._read(conversation, rows)
            if len(rows) < size:
                return
            below = rows[-1][0]

    def history(self, last: str) -> Iterator[KeptTurn]:
        self._db.upgrade()  # it needs the table of links, and a turn is about to be added anyway
        for size in _page_sizes() if last else ():
            rows, last = history_page(self._db.query, last, size)
            yield from self._read(None, rows)
            if len(rows) < size:
                return

    def conversation_of(self, number: int) -> str | None:
        rows = self._db.query("SELECT conversation FROM brain_turns WHERE number = ?", number)
        return from_key(rows[0][0]) if rows and rows[0][0] != HISTORY else None

    def update(
        self, conversation: str | None, changes: Changes, links: Iterable[tuple[str, str]] = ()
    ) -> dict[str, KeptTurn]:
        name, links, has_files = _name(conversation), list(links), list[bool]()

        def work(query: Query) -> dict[str, KeptTurn]:
            query("SELECT {lock_turns}", name if conversation is not None else "")
            rows = _select(query, conversation, changes)
            kept = {turn.key: turn for turn in self._read(conversation, rows, query)}
            for place, change in changes.items():
                if (new := change(old := kept.get(place))) is None or new == old:
                    continue
                body, files = pack(**_as_data(new))
                has_files.append(bool(files))
                user = f"conversation {name}" if conversation is not None else f"history {place}"
                add_files(query, user, files)
                query(
                    "INSERT INTO brain_turns (conversation, place, tokens, body) "
                    "VALUES (?, ?, 0, ?) ON CONFLICT (conversation, place) "
                    "DO UPDATE SET body = excluded.body",
                    *(name, key(place), body),
                )
                sql = "SELECT number FROM brain_turns WHERE conversation = ? AND place = ?"
                number = old.number if old else query(sql, name, key(place))[0][0]
                kept[place] = attrs.evolve(new, key=place, number=number)
            for link, earlier in links:
                query(_ADD_LINK, key(link), earlier)
            return kept

        self._db.upgrade()
        kept = self._db.transaction(work)
        if any(has_files):
            self._db.compact()
        return kept

    def clear(self, conversation: str) -> None:
        def work(query: Query) -> None:
            query("SELECT {lock_turns}", key(conversation))
            query("DELETE FROM brain_turns WHERE conversation = ?", key(conversation))
            release_files(query, f"conversation {key(conversation)}")

        self._db.upgrade()
        self._db.transaction(work)
        self._db.compact()

    def _read(
        self, conversation: str | None, rows: Rows, query: Query | None = None
    ) -> Iterator[KeptTurn]:
        fetch = functools.cache(functools.partial(read_file, query or self._db.query))
        what = "A history" if conversation is None else f"The conversation {conversation!r}"
        for number, place, body in rows:
            with reading(what, self._db.name):
                is_light = len(body) < 4000 and '"attachment"' not in body
                read = _cached_turn if is_light else functools.partial(_turn, fetch=fetch)
                turn = read(number, place, body)
            yield turn


def erase_turns(query: Query, keys: list[str]) -> None:
    """Delete these turns, whichever conversation has them, and the summaries that covered them."""
    sql = "SELECT conversation, number FROM brain_turns WHERE conversation <> ? AND place"
    found: dict[str, list[int]] = {}
    for conversation, number in select_in(query, sql, keys, HISTORY):
        found.setdefault(conversation, []).append(number)
    for name, numbers in sorted(found.items()):
        query("SELECT {lock_turns}", name)
        select_in(query, "DELETE FROM brain_turns WHERE number", numbers)
        query("DELETE FROM brain_turns WHERE conversation = ? AND place = 'summary'", name)
        fetch, files = functools.partial(read_file, query), dict[str, bytes]()
        turns = [_turn(number, place, body, fetch) for number, place, body in query(_SELECT, name)]
        if not any(turn.ended for turn in turns):  # only the markers of batches are left
            query("DELETE FROM brain_turns WHERE conversation = ?", name)
        for turn in turns:
            if is_stale := turn.summaries and turn.number > min(numbers):
                turn = attrs.evolve(turn, summaries=[])
            body, own = pack(**_as_data(turn))
            files |= own
            if is_stale:
                query("UPDATE brain_turns SET body = ? WHERE number = ?", body, turn.number)
        release_files(query, f"conversation {name}")
        add_files(query, f"conversation {name}", files)


@functools.lru_cache(64)
def _short_name(database: str) -> str:
    return digest(database)[:16]


def _name(conversation: str | None) -> str:
    return HISTORY if conversation is None else key(conversation)


def _page_sizes() -> Iterator[int]:
    """Small at first, so that a long conversation costs only as much as is used of it."""
    return itertools.chain((2, 32), itertools.repeat(256))


def _select(query: Query, conversation: str | None, keys: Iterable[str]) -> Rows:
    return select_in(query, f"{_SELECT} AND place", list(map(key, keys)), _name(conversation))


def _as_data(turn: KeptTurn) -> dict[str, Any]:
    versions = turn.versions.items()
    data = {name: getattr(turn, name) for name in _PLAIN_FIELDS} | {
        "verdicts": {name: list(verdict) for name, verdict in turn.verdicts.items()},
        "versions": {k: v and [v.text, list(v.attachments), v.answer] for k, v in versions},
        "summaries": [attrs.asdict(each, filter=lambda _, v: bool(v)) for each in turn.summaries],
        "replaces": turn.replaces and _as_data(turn.replaces),
    }
    messages = [message_row(message) for message in turn.messages]
    return {"messages": messages, "ended": turn.ended, **{k: v for k, v in data.items() if v}}


def _turn(number: int, place: str, body: str, fetch: Any = None) -> KeptTurn:
    return _from_data(unpack(body, fetch), key=from_key(place), number=number)


_cached_turn = functools.lru_cache(4096)(_turn)  # each turn of a chat rereads those before it


def _from_data(data: dict[str, Any], **place: Any) -> KeptTurn:
    """A stored turn, with its types checked. `place` has its key and number."""
    messages = tuple(read_message(row)._from_memory() for row in data.pop("messages"))
    check_messages(*messages)
    complete_old_turn(data, messages)
    versions = data.get("versions", {}).items()
    data["versions"] = {k: v and Version(v[0], tuple(v[1]), v[2]) for k, v in versions}
    data["verdicts"] = {k: (bool(a), int(b)) for k, (a, b) in data.get("verdicts", {}).items()}
    data["summaries"] = [Summary(**each) for each in data.get("summaries", ())]
    data["replaces"] = _from_data(data["replaces"]) if "replaces" in data else None
    turn = KeptTurn(messages, **data, **place)
    expect(str, turn.ended, *turn.untrusted, *turn.held_by)
    expect(str, *turn.work.values(), *turn.screened.values())
    for version in filter(None, turn.versions.values()):
        expect(str, version.text, version.answer or "")
        expect(Attachment, *version.attachments)
    for summary in turn.summaries:
        expect(str, summary.text, *summary.changed, *summary.untrusted, *summary.files)
        expect(str, *summary.unsettled.keys())
    return turn
