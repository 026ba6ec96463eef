"""A run as its store has it."""

from __future__ import annotations

import functools
import re
from typing import Any, Self

import attrs

from brain._runtime import result as outcome
from brain._runtime.events import logger
from brain._runtime.record import Record
from brain._runtime.result import PatternResult
from brain._values.usage import NOTHING, as_row
from brain.errors import StoreError
from brain.stores._attachments import fetch
from brain.stores._codec import Codec, dumps
from brain.stores._entries import Entries
from brain.stores._reading import Visit, read_into, read_summary, reading
from brain.stores._tables import Row, Tables

CANCELLED = "The run was cancelled in its store."

Standing = tuple[str, int, str]  # a row's status, finished flag and summary


class StoredRun(Record):
    row: Row

    def __init__(self, tables: Tables, run_id: str | None) -> None:
        super().__init__(run_id, "", {})
        self.store = tables.db.location
        self.under_runner = True
        self._tables = tables
        self._warn = _Warner()
        self._entries = Entries(Codec(self._warn, self._warn.simplified))
        self._parents: dict[int, int] = {}

    def read(self, visit: Visit | None = None) -> Self:
        """Load the run as it stands now."""
        self.row, bodies = self._tables.snapshot(self.id)
        self.birth = self.row.created
        self._entries = Entries(Codec(self._warn, self._warn.simplified))
        self._entries.codec.fetch = functools.partial(fetch, self._tables.db.query)
        try:
            self._parents = read_into(self, self._entries, bodies, self._tables.db.name, visit)
        except StoreError:
            if self._tables.get(self.id).created != self.birth:  # deleted, with its attachments
                return self.read(visit)
            raise
        if self.is_cancelled:
            self.final = self.result()
        return self

    @property
    def is_cancelled(self) -> bool:
        return self.row.status == "cancelled" and bool(self.row.finished)

    def pending(self) -> list[dict[str, Any]]:
        return [] if self.is_cancelled else super().pending()

    def result(self) -> PatternResult:
        """The run as its journal has it."""
        if self.root is None:
            result = PatternResult(ok=False, error="It has not begun.", stop_reason="running")
            result.run_id = self.id
        else:
            result = outcome.copy(self.root.value)
        if self.is_cancelled:
            stop: Any = {"stop_reason": "cancelled", "error": CANCELLED}
            return attrs.evolve(result, answer="", ok=False, pending=[], **stop)
        if self.row.summary and not self.row.owner and not self.row.finished:
            with reading(f"Run {self.id!r}", self._tables.db.name):
                return attrs.evolve(result, **read_summary(self.row.summary)[1])
        return result

    def standing(self, result: PatternResult | None, error: BaseException | None) -> Standing:
        """How its row is to read after an attempt that ended with `result` or with `error`."""
        stop = {"stop_reason": result.stop_reason, "error": result.error} if result else {}
        if result is not None and result.ok:
            status = "done"
        elif self.pending():
            status = "suspended"
        elif result is not None and result.stop_reason == "cancelled":
            status = "cancelled"
        elif result is None and not isinstance(error, Exception):
            status = "running"  # Ctrl-C leaves it as a crash does
        else:
            status = "failed"
            stop = stop or {"stop_reason": "error", "error": str(error)}
        usage = as_row(self.root.usage if self.root else NOTHING)
        summary = dumps(
            {"usage": usage, "stop": {} if self.is_over or status == "suspended" else stop}
        )
        return status, int(self.is_over), summary


class _Warner:
    """Warns once of each value, though every pattern above it may pass the same one on."""

    def __init__(self) -> None:
        self._warned: dict[int, object] = {}

    def __call__(self, value: object, key: str, kept: str = "the repr") -> None:
        if id(value) not in self._warned:
            self._warned[id(value)] = value
            kind = type(value).__name__
            # Only an outermost key that is a name is logged: any other may be a user's text.
            where, bracket, inside = key.partition("[")
            name = re.match(r"(\.\.\.\]\[)?'[A-Za-z_]\w*'\]", inside)
            key = where + bracket + (name[0] if name else bracket and "...]")
            logger().warning(f"The store keeps only {kept} of {key}", key=key, type=kind)

    def simplified(self, value: object, key: str) -> None:
        self(value, key, "the data, and not the type,")
