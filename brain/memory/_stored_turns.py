"""A conversation's turns in SQLite or PostgreSQL: one row of JSON for each."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterator

from brain._values.messages import Message
from brain.stores import Store, _attachments
from brain.stores._codec import Codec, dumps, loads
from brain.stores._database import Query, Schema, from_key, key
from brain.stores._entries import message_row, read_message
from brain.stores._reading import reading
from brain.stores._store import database
from brain.stores._validation import check_messages

SCHEMA = Schema(
    "conversations",
    2,
    (
        "CREATE TABLE brain_turns (number {serial}, conversation TEXT NOT NULL, "
        "place TEXT NOT NULL, tokens BIGINT NOT NULL, body TEXT NOT NULL, "
        "UNIQUE (conversation, place))",
        "CREATE INDEX brain_turns_in_order ON brain_turns (conversation, number, tokens)",
    ),
    _attachments.STATEMENTS,
)


class StoredTurns:
    def __init__(self, store: str | os.PathLike[str] | Store, id: str) -> None:
        self._db = store._beside(SCHEMA) if isinstance(store, Store) else database(store, SCHEMA)
        self._id = key(id)

    @property
    def address(self) -> object:
        """Equal for all objects that open the same conversation."""
        return self._db.name, self._id

    def sibling(self, id: str) -> StoredTurns:
        other = copy.copy(self)
        other._id = key(id)
        return other

    def set(self, place: str, tokens: int, turn: tuple[Message, ...]) -> None:
        if turn:
            self.add(
                place, tokens, turn, "UPDATE SET tokens = excluded.tokens, body = excluded.body"
            )
        elif self.get(place):
            sql = "DELETE FROM brain_turns WHERE conversation = ? AND place = ?"
            self._db.change(sql, self._id, key(place))

    def get(self, place: str) -> tuple[Message, ...]:
        sql = "SELECT body FROM brain_turns WHERE conversation = ? AND place = ?"
        rows = self._db.query(sql, self._id, key(place))
        with reading(f"The conversation {self._id!r}", self._db.name):
            return (
                _read_turn(rows[0][0], functools.partial(_attachments.fetch, self._db))
                if rows
                else ()
            )

    def add(
        self, place: str, tokens: int, turn: tuple[Message, ...], if_there: str = "NOTHING"
    ) -> None:
        codec = Codec()
        messages = codec.encode([message_row(message) for message in turn])
        body, files = dumps({"messages": messages, "texts": codec.new_texts()}), codec.new_files()

        def work(query: Query) -> None:
            _attachments.keep(query, f"conversation {self._id}", files)
            query(
                "INSERT INTO brain_turns (conversation, place, tokens, body) VALUES (?, ?, ?, ?) "
                f"ON CONFLICT (conversation, place) DO {if_there}",
                *(self._id, key(place), tokens, body),
            )

        self._db.upgrade()
        self._db.transaction(work)
        if files:
            self._db.compact()

    def newest_first(self) -> Iterator[tuple[str, tuple[Message, ...]]]:
        """Read in pages, so that a long conversation costs only as much as is used of it."""
        below, fetch = 2**63 - 1, functools.cache(functools.partial(_attachments.fetch, self._db))
        while rows := self._db.query(
            "SELECT number, place, body FROM brain_turns WHERE conversation = ? AND number < ? "
            "AND place <> 'summary' ORDER BY number DESC LIMIT 100",
            *(self._id, below),
        ):
            below = rows[-1][0]
            for _, place, body in rows:
                with reading(f"The conversation {self._id!r}", self._db.name):
                    turn = _read_turn(body, fetch)
                yield from_key(place), turn

    def clear(self) -> None:
        def work(query: Query) -> None:
            query("SELECT {lock_files}")
            query("DELETE FROM brain_turns WHERE conversation = ?", self._id)
            _attachments.let_go(query, f"conversation {self._id}")

        self._db.upgrade()
        self._db.transaction(work)
        self._db.compact()


def _read_turn(body: str, fetch: Callable[[str], bytes]) -> tuple[Message, ...]:
    stored, codec = loads(body), Codec()
    codec.fetch = fetch
    codec.add_texts(stored["texts"])
    turn = tuple(map(read_message, codec.decode(stored["messages"])))
    check_messages(*turn)
    return turn
