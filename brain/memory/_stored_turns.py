"""A conversation's turns in SQLite or PostgreSQL: one row of JSON for each."""

from __future__ import annotations

import os

from brain._values.messages import LEAST_TOKENS, Message
from brain.memory._conversation import Turn
from brain.stores import Store
from brain.stores._codec import Codec, dumps, loads
from brain.stores._database import Schema, database, key
from brain.stores._entries import message_row, read_message
from brain.stores._reading import reading
from brain.stores._soundness import check_messages

SCHEMA = Schema(
    "conversations",
    1,
    (
        "CREATE TABLE brain_turns (number {serial}, conversation TEXT NOT NULL, "
        "place TEXT NOT NULL, tokens BIGINT NOT NULL, body TEXT NOT NULL, "
        "UNIQUE (conversation, place))",
        "CREATE INDEX brain_turns_in_order ON brain_turns (conversation, number, tokens)",
    ),
)


class StoredTurns:
    def __init__(self, store: str | os.PathLike[str] | Store, id: str) -> None:
        self._db = database(store._location if isinstance(store, Store) else store, SCHEMA)
        self._id = key(id)

    def add(self, place: str, tokens: int, turn: Turn) -> None:
        codec = Codec()
        messages = codec.encode([message_row(message) for message in turn])
        self._db.query(
            "INSERT INTO brain_turns (conversation, place, tokens, body) VALUES (?, ?, ?, ?) "
            "ON CONFLICT DO NOTHING",
            *(self._id, place, tokens, dumps({"messages": messages, "texts": codec.new_texts()})),
        )

    def newest(self, max_tokens: int | None) -> list[Turn]:
        if max_tokens is None:
            sql = "SELECT body FROM brain_turns WHERE conversation = ? ORDER BY number"
            rows = self._db.query(sql, self._id)
        else:
            rows = self._db.query(
                "SELECT body FROM brain_turns JOIN ("
                " SELECT number, sum(tokens) OVER (ORDER BY number DESC) AS total FROM ("
                "  SELECT number, tokens FROM brain_turns WHERE conversation = ?"
                "  ORDER BY number DESC LIMIT ?) AS latest"
                ") AS summed USING (number) WHERE total <= ? ORDER BY number",
                *(self._id, max_tokens // LEAST_TOKENS, max_tokens),
            )
        with reading(f"The conversation {self._id!r}", self._db.name):
            return [_read_turn(body) for (body,) in rows]

    def clear(self) -> None:
        self._db.query("DELETE FROM brain_turns WHERE conversation = ?", self._id)
        self._db.compact()


def _read_turn(body: str) -> tuple[Message, ...]:
    stored, codec = loads(body), Codec()
    codec.add_texts(stored["texts"])
    turn = tuple(map(read_message, codec.decode(stored["messages"])))
    check_messages(*turn)
    return turn
