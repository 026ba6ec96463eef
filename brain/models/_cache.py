"""Replies that are kept by their request, for every run and process that opens the same file."""

from __future__ import annotations

import os
from typing import Any

import attrs

from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame
from brain._values.messages import Model, Reply, Request
from brain._values.plain import digest
from brain._values.span import DONE, Span
from brain._values.usage import Usage
from brain.models._choice import identity
from brain.models._recorded import as_data, as_reply, as_sample
from brain.stores import Store
from brain.stores._codec import dumps, loads
from brain.stores._database import Schema, database, reading

SCHEMA = Schema(
    "cache", 1, ("CREATE TABLE brain_replies (sample TEXT PRIMARY KEY, body TEXT NOT NULL)",)
)


class Cache:
    def __init__(self, place: str | os.PathLike[str] | Store) -> None:
        self._db = place._beside(SCHEMA) if isinstance(place, Store) else database(place, SCHEMA)

    def sample_for(self, frame: Frame, model: Model, request: Request) -> str:
        """The name of this call's reply: the nth equal request of a run is the nth sample."""
        repeat = frame.scope.variant.partition(".")[2].strip() or "0"  # of a task in a batch
        key, run = digest(as_data("", identity(model), request), repeat), frame.run
        with run.lock:
            if run.samples is None:
                run.samples = _samples_in(run.record.tree)
            number = next(n for n in range(len(run.samples) + 1) if f"{key} {n}" not in run.samples)
            run.samples.add(sample := f"{key} {number}")
        return sample

    def get(self, sample: str) -> Reply | None:
        """The reply, which costs nothing this time."""
        reply = self.original(sample)
        return reply and attrs.evolve(reply, usage=Usage())

    def original(self, sample: str) -> Reply | None:
        with using_store():
            rows = self._db.query("SELECT body FROM brain_replies WHERE sample = ?", sample)
            with reading("A cached reply", self._db.name):
                return as_reply(loads(rows[0][0])) if rows else None

    def put(self, sample: str, reply: Reply) -> None:
        sql = "INSERT INTO brain_replies VALUES (?, ?) ON CONFLICT DO NOTHING"
        with using_store():
            self._db.query(sql, sample, dumps(as_sample("", reply)))


def _samples_in(span: Span) -> set[Any]:
    """Those that earlier attempts at the run have used."""
    own = {(span.details or {}).get("sample")} if span.state == DONE and span.ok else set()
    return own.union(*map(_samples_in, span.entries))
