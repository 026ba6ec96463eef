"""The cache of replies behind `Runner(cache=...)`, which all runs and processes on a file share.

A run that repeats a request wants another answer, as in a vote. So the nth equal request of a run
has a reply of its own, called a sample, and the next run gets the same replies in the same order.
"""

from __future__ import annotations

import os
from typing import Any

from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame
from brain._values.messages import Model, Reply, Request
from brain._values.plain import digest
from brain._values.span import DONE, Span
from brain.models._choice import stand_in_label
from brain.models._identity import answering, identity
from brain.models._recorded import as_data, as_reply, as_sample
from brain.stores import Store
from brain.stores._codec import dumps, loads
from brain.stores._database import Schema, database, reading

SCHEMA = Schema(
    "cache", 1, ("CREATE TABLE brain_replies (sample TEXT PRIMARY KEY, body TEXT NOT NULL)",)
)


class Cache:
    """A table of replies, in a database of its own or beside a store's runs."""

    def __init__(self, place: str | os.PathLike[str] | Store) -> None:
        self._db = place._beside(SCHEMA) if isinstance(place, Store) else database(place, SCHEMA)

    def sample_for(self, frame: Frame, model: Model, request: Request) -> str:
        """The key of this call's reply: the request's hash, and the first number not yet used."""
        repeat = str(frame.scope.repeat)  # each repeat of a batch's row wants its own replies
        asked = as_data(stand_in_label(), identity(model), request)
        key, run = digest(asked, repeat), frame.run
        with run.lock:
            if run.samples is None:
                run.samples = _samples_in(run.record.tree)
            number = next(n for n in range(len(run.samples) + 1) if f"{key} {n}" not in run.samples)
            run.samples.add(sample := f"{key} {number}")
        return sample

    def original(self, sample: str) -> Reply | None:
        """The cached reply, with the usage of the call that made it, or None."""
        with using_store():
            rows = self._db.query("SELECT body FROM brain_replies WHERE sample = ?", sample)
            with reading("A cached reply", self._db.name):
                return as_reply(loads(rows[0][0])) if rows else None

    def note_use(self, frame: Frame, sample: str) -> None:
        frame.run.record.note_use(self._db.location, "reply", sample)

    def put(self, sample: str, reply: Reply) -> None:
        sql = "INSERT INTO brain_replies VALUES (?, ?) ON CONFLICT DO NOTHING"
        with using_store():
            self._db.query(sql, sample, dumps(as_sample("", reply)))

    def drop(self, sample: str) -> None:
        with using_store():
            self._db.query("DELETE FROM brain_replies WHERE sample = ?", sample)

    answering = staticmethod(answering)


def _samples_in(span: Span) -> set[Any]:
    """The samples that a resumed run used before it stopped."""
    own = {span._notes.sample} if span._state == DONE and span.ok else set()
    return own.union(*map(_samples_in, span._entries))
