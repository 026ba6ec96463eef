"""A run's record, kept in a store as it grows, by the one process that owns the run."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import attrs

from brain._runtime import outcome
from brain._runtime.budget import Meter
from brain._runtime.halts import Stop
from brain._runtime.log import logger
from brain._runtime.record import Decision, Record
from brain._values.result import PatternResult
from brain._values.span import DONE, Span
from brain._values.usage import NOTHING
from brain.errors import RunBusyError, StoreError, WrongTypeError
from brain.stores import _owner
from brain.stores._codec import Codec, dumps
from brain.stores._entries import Entries
from brain.stores._reading import Visit, read_into, read_summary, reading
from brain.stores._tables import Row, Tables

CANCELLED = "The run was cancelled in its store."
_WATCH = 1.0  # seconds between looks at whether the run is still ours
_BURST = 32  # entries, after which SQLite's log is worth folding into its file


class Journal(Record):
    """Finished work is committed before anything sees it. If that fails, the whole run stops."""

    row: Row

    def __init__(self, tables: Tables, run_id: str | None) -> None:
        super().__init__(run_id, "", {})
        self.store = tables.db.location
        self.under_runner = True
        self._tables = tables
        self._warn = _Warner()
        self._entries = Entries(Codec(self._warn))
        self._parents: dict[int, int] = {}
        self._kept: dict[int | None, object] = {}  # how each unfinished span stands in the store
        self._commits = 0
        self._unwritten: dict[Span, None] = {}
        self._lock = threading.RLock()
        self._owner_name = ""
        self._meter = Meter()
        self._lost: Stop | None = None
        self._outcome: tuple[str, int, str] | None = None

    def read(self, row: Row, visit: Visit | None = None) -> Journal:
        """Load the run as it stands now, which may be later than `row`."""
        row, bodies = self._tables.snapshot(row.id)
        if self._owner_name not in ("", row.owner) and (row.owner or not row.finished):
            raise self._tables.busy(row)  # someone has reopened it, or made it anew
        self.row, self.birth, self._entries = row, row.created, Entries(Codec(self._warn))
        self._parents = read_into(self, self._entries, bodies, self._tables.db.name, visit)
        self._kept = {span.number: _standing(span) for span in _all(self.tree)}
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

    @contextlib.contextmanager
    def opened(
        self, start: tuple[str, dict[str, Any]] | None = None, *, reopen: bool = False
    ) -> Iterator[None]:
        """Own the run and load it. With a task and kwargs to `start`, it is made if it is new."""
        owner = self._owner_name = _owner.new_owner()
        done = threading.Event()
        try:
            row = self._tables.find(self.id) if start else self._tables.get(self.id)
            if row is None and start is not None:
                self.task, self.kwargs = start
                row = self._tables.create(self.id, owner, self._entries.first(*start))
            assert row is not None
            is_new = row.owner == owner
            if not is_new and (not row.finished or row.owner or reopen):
                row = self._tables.claim(row, owner)
            self.row, self.birth = row, row.created
            try:
                if row.owner == owner:
                    threading.Thread(target=self._watch, args=(done,), daemon=True).start()
                if not is_new:
                    self.read(row)
                if not is_new and start is not None:
                    self.check_task(start[0])
                    self.kwargs |= start[1]
                yield
            finally:
                done.set()
                self._release()
        finally:
            _owner.retire(owner)

    def _watch(self, done: threading.Event) -> None:
        """Keep the lease, and stop the run soon after it is cancelled or taken over."""
        renew_every = self._tables.lease / 3
        renewed = time.monotonic()
        while not done.wait(min(_WATCH, renew_every)):
            with contextlib.suppress(StoreError):  # the run's own next write will tell
                if time.monotonic() - renewed >= renew_every:
                    renewed = time.monotonic()
                    self._tables.renew(self.row, self._owner_name)
                row = self._tables.find(self.id)
                if (row is None or row.owner != self._owner_name) and not done.is_set():
                    self._lose(row)
                    return

    def _lose(self, row: Row | None) -> Stop:
        if row is None or (row.status == "cancelled" and row.finished):
            return self._fail("cancelled", CANCELLED)
        error = RunBusyError(
            f"Run {self.id!r} was taken over by another owner after this one's lease lapsed. "
            "Nothing more was written from here."
        )
        return self._fail("error", str(error), error)

    def _fail(self, reason: str, message: str, cause: Exception | None = None) -> Stop:
        stop = self._meter.stop(reason, message, cause)
        self._lost = self._lost or Stop(self._meter, reason, message, cause)
        return stop

    def _release(self) -> None:
        with self._lock:
            lost, self._lost = self._lost, Stop(self._meter, "cancelled", "The run is over.")
        if self.row.owner != self._owner_name:
            return
        if lost is not None and lost.cause is not None:
            if isinstance(lost.cause, StoreError):
                with contextlib.suppress(StoreError):
                    self._tables.release(self.row, self._owner_name, ("running", 0, ""), False)
            raise lost.cause from None
        if self._outcome is None and self.row.finished and self.root and self.root.state != DONE:
            self._outcome = "running", 0, ""  # its failures were reopened by an owner that died
        self._tables.release(self.row, self._owner_name, self._outcome)
        if self._commits > _BURST:
            self._tables.db.compact()

    def begin(self, meter: Meter) -> None:
        self._meter = meter
        if self._lost is not None:
            raise self._fail(self._lost.reason, str(self._lost), self._lost.cause)

    def decide(self, decisions: list[Decision]) -> None:
        if decisions:
            self._commit(decisions)
        super().decide(decisions)

    def write(self, line: list[Span], *, commit: bool) -> None:
        with self._lock:
            parent = 0
            for span in line:
                if span.number is None:
                    span.number = len(self._parents) + 1
                    self._parents[span.number] = parent
                # A resume enters every unfinished span again, and most it leaves as they were.
                standing = _standing(span)
                if standing != self._kept.get(span.number) or len(line) == 1:
                    self._kept[span.number] = standing
                    self._unwritten[span] = None
                parent = span.number
            if commit:
                self._commit([])

    def rewrite(self, spans: list[Span]) -> None:
        self._unwritten |= dict.fromkeys(spans)
        self._kept |= {span.number: _standing(span) for span in spans}
        if spans:
            self._commit([])

    def _commit(self, decisions: list[Decision]) -> None:
        with self._lock:
            if self._lost is not None:
                raise self._lost.again()
            spans = [(span, self._parents[span.number or 0]) for span in self._unwritten]
            self._unwritten = {}
            position, self._commits = self._entries.count, self._commits + 1
            try:
                body = self._entries.later(spans, decisions)
                if not self._tables.append(self.row, self._owner_name, position, body):
                    raise self._lose(self._tables.find(self.id))
            except Exception as error:
                what = (
                    error
                    if isinstance(error, StoreError)
                    else f"The store {self._tables.db.name} could not take a value: {error!r}"
                )
                message = (
                    f"{what}. Run {self.id!r} is kept up to its last finished step; resume it."
                )
                raise self._fail("error", message, StoreError(message)) from None
            except BaseException:
                # Later entries would refer to the texts of this one, which may not be there.
                self._fail("cancelled", "The run was interrupted.")
                raise

    def storable(self, value: Any, where: str, *, strict: bool = False) -> Any:
        def refuse(part: object, key: str) -> None:
            raise WrongTypeError(
                f"A store cannot keep {key}, of type {type(part).__name__}. Use JSON data, or an "
                "attrs, dataclass, msgspec or pydantic value made of it."
            )

        codec = Codec(refuse if strict else self._warn)
        return codec.decode(codec.encode(value, where))

    def end(self, result: PatternResult | None, error: BaseException | None) -> None:
        root = self.root
        finished = root is not None and root.state == DONE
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
        usage = attrs.astuple(root.usage if root else NOTHING)
        summary = dumps({"usage": usage, "stop": {} if finished or status == "suspended" else stop})
        self._outcome = status, int(finished), summary
        if self._unwritten:
            with contextlib.suppress(Stop):  # `_release` raises what lies behind it
                self._commit([])


def _standing(span: Span) -> object:
    """What a resume reads of a span, beside the outcome that it gets when it is DONE."""
    if span.kind in ("fork", "branch"):
        return ()
    return span.state, span.task, span.basis, span.loose, span.tries, span.own, span.details


def _all(span: Span) -> Iterator[Span]:
    stack = list(span.entries)
    while stack:
        yield (span := stack.pop())
        stack += span.entries


class _Warner:
    """Warns once of each value, though every pattern above it may pass the same one on."""

    def __init__(self) -> None:
        self._warned: dict[int, object] = {}

    def __call__(self, value: object, key: str) -> None:
        if id(value) not in self._warned:
            self._warned[id(value)] = value
            kind = type(value).__name__
            logger().warning(f"The store keeps only the repr of {key}", key=key, type=kind)
