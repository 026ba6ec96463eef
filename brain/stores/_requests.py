"""What a store keeps of provider batches: which requests were sent in which, and how they ended.

A request has a row from when its run pauses at it until that run has recorded the reply. Its body
is not kept, since a resume makes that again.

The rule: a request is sent only by the one who has moved its row into a batch, and that is
committed before the provider hears of it.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from brain._runtime.budget import Amount
from brain.stores._database import Database, Query, Schema, key, select_in
from brain.stores._run_tables import REQUESTS, UNDO_DUE, is_dead

SCHEMA = Schema(
    REQUESTS,
    1,
    (
        # `batch` is empty until it is sent, and `outcome` until that batch has ended. The last
        # three are its likely cost, and the keys of the shared budgets that it draws on, as JSON.
        "CREATE TABLE brain_requests (id TEXT PRIMARY KEY, call TEXT NOT NULL, run TEXT NOT NULL, "
        "model INT NOT NULL, turn INT NOT NULL, refused TEXT NOT NULL, batch TEXT NOT NULL, "
        "outcome TEXT NOT NULL, tokens BIGINT NOT NULL, usd DOUBLE PRECISION NOT NULL, "
        "budgets TEXT NOT NULL)",
        "CREATE INDEX brain_requests_by_call ON brain_requests (call)",
        "CREATE INDEX brain_requests_by_run ON brain_requests (run)",
        "CREATE INDEX brain_requests_by_batch ON brain_requests (batch) WHERE batch <> ''",
        # `remote` is the provider's id. It is empty until the provider is known to have the batch.
        "CREATE TABLE brain_batches (name TEXT PRIMARY KEY, remote TEXT NOT NULL, "
        "size INT NOT NULL, created DOUBLE PRECISION NOT NULL, owner TEXT NOT NULL)",
    ),
)

_LONGEST_SENDING = 7200  # seconds after which a sender on another machine is taken for dead
_IS_WANTED = (
    "EXISTS (SELECT 1 FROM brain_runs r WHERE r.id = run AND status <> 'cancelled' "
    f"AND finished <> {UNDO_DUE} AND (finished = 0 OR owner <> ''))"
)
_IN_BATCH = "batch <> '' AND batch = ?"  # so that the index is used


class Asked(NamedTuple):
    """One request of a model call.

    Attributes:
        call: The id that the call's span has in its `wait` note.
        model: Which of a list of models it is for.
        turn: How many requests the call had made before.
        refused: The settings that the model was known to refuse, as a JSON list.
    """

    id: str
    call: str
    model: int
    turn: int
    refused: str
    batch: str = ""
    outcome: str = ""


class Outline(NamedTuple):
    """Where one request of a run stands, and what it is likely to cost."""

    call: str
    batch: str
    is_answered: bool
    likely: Amount


class Submitted(NamedTuple):
    """One batch that was sent to a provider, or may have been."""

    name: str
    remote: str
    size: int
    created: float
    is_being_sent: bool


class Requests:
    """The statements on those tables."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def of_call(self, call: str) -> list[Asked]:
        sql = "SELECT id, call, model, turn, refused, batch, outcome FROM brain_requests"
        return [Asked(*row) for row in self._db.query(f"{sql} WHERE call = ? ORDER BY turn", call)]

    def of_run(self, run_id: str) -> list[Outline]:
        sql = "SELECT call, batch, outcome <> '', tokens, usd FROM brain_requests WHERE run = ?"
        rows = self._db.query(sql, key(run_id))
        return [
            Outline(call, batch, done, Amount(1, 0, *cost)) for call, batch, done, *cost in rows
        ]

    def drawn_on_budgets(self) -> dict[str, Amount]:
        """For each shared budget, the likely cost of what was sent under it and is not yet read."""
        drawn: dict[str, Amount] = defaultdict(Amount)
        for keys, calls, tokens, usd in self._db.query(
            "SELECT budgets, count(*), sum(tokens), sum(usd) FROM brain_requests "
            f"WHERE batch <> '' AND budgets <> '[]' AND {_IS_WANTED} GROUP BY budgets"
        ):
            for name in json.loads(keys):
                drawn[name] = drawn[name].plus(Amount(calls, 0, int(tokens), usd))
        return drawn

    def add(self, run_id: str, asked: Asked, likely: Amount, budgets: Iterable[str]) -> None:
        sql = "INSERT INTO brain_requests VALUES {rows} ON CONFLICT DO NOTHING"
        cost = int(likely.tokens), likely.usd, json.dumps(sorted(budgets))
        self._db.change_together(sql, (*asked[:2], key(run_id), *asked[2:], *cost))

    def withdraw(self, call: str) -> None:
        """Keep a call's unsent request from ever being sent."""
        self._db.change("DELETE FROM brain_requests WHERE call = ? AND batch = ''", call)

    def forget(self, calls: Sequence[str]) -> None:
        sql = "DELETE FROM brain_requests WHERE call"
        self._db.transaction(lambda query: select_in(query, sql, calls))

    def begin_batch(self, ids: Sequence[str], owner: str) -> tuple[str, set[str]]:
        """Move into a new batch those of the requests that are still wanted, and nobody has sent.

        Gives its name and their ids. With none, there is no batch.
        """
        name = os.urandom(8).hex()
        move = f"UPDATE brain_requests SET batch = ? WHERE batch = '' AND {_IS_WANTED} AND id"

        def work(query: Query) -> set[str]:
            select_in(query, move, ids, name)
            if moved := query(f"SELECT id FROM brain_requests WHERE {_IN_BATCH}", name):
                add = "INSERT INTO brain_batches VALUES (?, '', ?, {now}, ?) ON CONFLICT DO NOTHING"
                query(add, name, len(moved), owner)
            return {id for (id,) in moved}

        return name, self._db.transaction(work)

    def batch(self, name: str) -> Submitted | None:
        """None once it has ended."""
        sql = "SELECT remote, size, created, owner, {now} FROM brain_batches WHERE name = ?"
        for remote, size, created, owner, now in self._db.query(sql, name):
            is_being_sent = not (remote or now > created + _LONGEST_SENDING or is_dead(owner))
            return Submitted(name, remote, size, created, is_being_sent)
        return None

    def unwanted(self) -> list[tuple[str, str]]:
        """The name and the provider's id of each batch that no run waits for, or may retry."""
        return self._db.query(
            "SELECT name, remote FROM brain_batches WHERE remote <> '' AND NOT EXISTS "
            "(SELECT 1 FROM brain_requests WHERE batch <> '' AND batch = name AND "
            f"({_IS_WANTED} OR run IN (SELECT id FROM brain_runs WHERE status = 'failed')))"
        )

    def set_remote(self, name: str, remote: str) -> None:
        self._db.change("UPDATE brain_batches SET remote = ? WHERE name = ?", remote, name)

    def answer(self, name: str, outcomes: Iterable[tuple[str, str]]) -> None:
        """Keep the outcome of each of these requests, by its id."""
        sql = "UPDATE brain_requests SET outcome = ? WHERE id = ? AND batch = ? AND outcome = ''"
        rows = [(outcome, id, name) for id, outcome in outcomes]
        self._db.transaction(lambda query: [query(sql, *row) for row in rows])

    def end_batch(self, name: str, outcome: str | None) -> None:
        """Its requests that have no outcome get this one. With None, they count as never sent."""

        def work(query: Query) -> None:
            column = "outcome" if outcome else "batch"
            sql = f"UPDATE brain_requests SET {column} = ? WHERE {_IN_BATCH} AND outcome = ''"
            query(sql, outcome or "", name)
            query("DELETE FROM brain_batches WHERE name = ?", name)

        self._db.transaction(work)
