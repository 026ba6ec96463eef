"""Writing a run to its store as it goes.

Two rules hold. Finished work is committed before anything else sees it, and if that fails the whole
run stops. And only the run's one owner writes: it renews a lease while it works, and stops if the
run is cancelled or taken over.
"""

from __future__ import annotations

import _thread
import contextlib
import math
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from brain._runtime.budget import Meter, Stop
from brain._runtime.record import CANCELLED, Decision, Record
from brain._runtime.result import PatternResult
from brain._runtime.waits import with_unread
from brain._values.span import DONE, Span
from brain.errors import ChangedCodeError, RunBusyError, StoreError, UnknownRunError
from brain.stores._codec import Codec
from brain.stores._database import T
from brain.stores._entries import Entries
from brain.stores._following import AnswerKeeper
from brain.stores._needs import QUESTION, asks_for
from brain.stores._run_tables import LEAVE, Row, Standing, Tables, new_owner, retire_owner, soon
from brain.stores._stored_run import StoredRun

_WATCH = 1.0  # seconds between checks that we still own the run
_BURST = 32  # after this many entries, SQLite's write-ahead log is merged into its file
_UNFINISHED = Standing("running", 0, "")  # of a run that is left to be resumed
# What a journal takes over from a new run's `Record`, and what `_TREES` keeps of a paused run.
_OF_RECORD = ("task", "kwargs", "format", "origin", "batch_row", "had_context", "tree", "decisions")
_OF_INBOX = ("_last_letter", "events", "actions")
_CACHED = (*_OF_RECORD, *_OF_INBOX, "_entries", "_stored_states")


class Journal(StoredRun):
    """The record of a stored run, for one attempt at it. Use it through `opened`."""

    def __init__(self, tables: Tables, run_id: str | None, runner: str = "") -> None:
        super().__init__(tables, run_id, runner)
        self._stored_states: dict[int | None, object] = {}  # each `_resumable_state`, by number
        self._commits = 0
        self._unwritten: dict[Span, None] = {}  # an ordered set of the queued spans
        self._decided: list[Decision] = []  # the queued decisions
        self._emitted: list[list[Any]] = []  # the queued events
        self._due: Row | None = None  # under a worker, the row that it found due
        self._leaving = threading.Event()
        self._has_begun = self._was_waiting = self._was_left = self._is_gone = False
        self._meter = Meter()
        self._lost: Stop | None = None  # why nothing more may be written
        self._outcome: Standing | None = None
        self._closed = self._interrupted = False
        self._pid = os.getpid()

    def enqueue(self, start: Record, due: float | None, tags: Mapping[str, str]) -> None:
        """Store a new run for a worker. One that is there already must have begun as this does."""
        first, files = self._first_entry(start)
        due = soon() if due is None else due
        self.row, is_same = self._tables.create(self.id, "", first, files, self._runner, due, tags)
        if not is_same:
            StoredRun(self._tables, self.id).read().check_same(start)
        self.birth = self.row.created
        self.use_context(start.context)

    def for_worker(self, due: Row, leaving: threading.Event) -> None:
        """Have `opened` take the run only if it is still due, and pause once `leaving` is set."""
        self.has_worker, self._due = True, due
        self.leave_when(leaving)

    def leave_when(self, leaving: threading.Event) -> None:
        """Once this is set, pause at the next step, and leave the run to a worker."""
        self._leaving, self.may_start = leaving, self._may_start

    def _may_start(self, parent: Any, span: Span) -> bool:
        if must_leave := self._leaving.is_set() and not parent.in_effect:
            self._was_left = True
        return not must_leave

    def fail_if_deadly(self, most: int) -> bool:
        """If the last worker died, count that. Fail the run if so many have, at the same step."""
        if not (self._due and self._due.owner):
            return False
        steps = sum(span._state == DONE for span in self.tree._everything())
        if self._tables.count_crash(self.row, steps) < most or self.is_over:
            return False
        path = " > ".join(filter(None, _unfinished_names(self.tree)))
        where = f", in {path}" if path else ""
        why = (
            f"Its worker died {most} times with no step finished{where}. "
            "Mend what ends the process there, and resume the run."
        )
        standing = self.standing(PatternResult(ok=False, error=why), None)
        needs = self.needs("failed", None)
        self._outcome = standing._replace(status="failed", due=math.inf, needs=needs)
        return True

    def opened(
        self, work: Callable[[Record], T], *, start: Record | None = None, reopen: bool = False
    ) -> T:
        """Take ownership of the run, load it, call `work` with it, and give it up again.

        This is not a context manager, since Ctrl-C can come between `__enter__` and the body.

        Args:
            work: The attempt.
            start: What to create the run from, if it does not exist.
            reopen: Take ownership even of a finished run, to retry its failures.
        """
        owner = self._owner_name = new_owner()
        done: queue.SimpleQueue[None] = queue.SimpleQueue()

        def leave() -> None:
            done.put(None)
            retire_owner(owner)

        try:
            try:
                while not self._acquire(start, reopen):
                    pass
                if self.row.owner == owner:  # no `Thread`, since Ctrl-C can break its start()
                    _thread.start_new_thread(self._watch, (done,))
                return work(self)
            except BaseException as error:
                self._interrupted = not isinstance(error, Exception | Stop)
                raise
            finally:
                self._release()
        except KeyboardInterrupt:
            self._interrupted = True
            self._release()  # again, in case Ctrl-C interrupted the first try
            raise
        finally:
            try:
                leave()
            finally:
                leave()  # again, in case Ctrl-C interrupted the first call

    def attempted(self, work: Callable[[Record], PatternResult], **options: Any) -> PatternResult:
        """`opened`, for a caller who waits for the result."""
        result = self.opened(work, **options)
        if self.is_over:  # it is released, so no message can come after these
            with contextlib.suppress(StoreError, Stop):
                self.read_inbox()
        return with_unread(result, self)

    def _acquire(self, start: Record | None, reopen: bool) -> bool:
        """Create the run, or claim and load it. False if it was deleted meanwhile: try again."""
        if self._due is not None:
            self.row, bodies = self._tables.claim_if_due(self._due, self._owner_name)
            if self.row.owner != self._owner_name:
                raise self._tables.busy(self.row)
            self._load(bodies)
            return True
        row = self._tables.find(self.id) if start else self._tables.get(self.id)
        if row is None and start is not None:
            first, files = self._first_entry(start)
            due = soon() if start.origin.client else None  # as in `begin`
            new = self.id, self._owner_name, first, files, self._runner, due
            row, _ = self._tables.create(*new, rivals=start.rivals)
        assert row is not None
        self.row, self.birth = row, row.created
        self._was_waiting = row.status in ("suspended", "queued")
        try:
            if row.owner != self._owner_name:
                if row.finished != 1 or row.owner or reopen:
                    self.row = self._tables.claim(row, self._owner_name, self._runner)
                self._load()
        except UnknownRunError:
            if start is None:
                raise
            return False
        return True

    def _first_entry(self, start: Record) -> tuple[str, dict[str, bytes]]:
        """Take over a new run's record. A fork's spans go in this entry, so no crash loses them."""
        self.context, self.has_other_context = start.context, start.has_other_context
        self._entries = Entries(Codec(self._warn))
        vars(self).update({name: getattr(start, name) for name in _OF_RECORD})
        self._decided = list(self.decisions.values())
        lines = [[span] for span in self.tree._entries]
        while lines:
            self._queue(line := lines.pop())
            lines += [[*line, span] for span in reversed(line[-1]._entries)]
        return self._next_entry()

    def _load(self, bodies: list[str] | None = None) -> None:
        """Read the journal, unless this process still has the tree and nobody has added to it."""
        self.birth = self.row.created
        kept = _TREES.take(self) if self.row.owner == self._owner_name else None
        if kept is not None and kept["_entries"].count == self._tables.length(self.row):
            vars(self).update(kept)
            if self.row.mail:
                self.read_inbox()
        else:
            row = self.read(snapshot=(self.row, bodies) if bodies else None).row
            if row.owner != self._owner_name and (row.owner or row.finished != 1):
                raise self._tables.busy(row)  # someone has reopened it, or made it anew
            self._stored_states = {s.number: _resumable_state(s) for s in self.tree._everything()}
        self.context, self.has_other_context = CONTEXTS.get(self) or (None, False)
        self.inner_contexts = _INNER_CONTEXTS.get(self) or {}

    def use_context(self, context: Any) -> None:
        super().use_context(context)
        if self.context is not None:
            CONTEXTS.put(self, (self.context, self.has_other_context))

    def keep_context(self, whose: str, context: Any) -> None:
        super().keep_context(whose, context)
        _INNER_CONTEXTS.put(self, self.inner_contexts)

    def _watch(self, done: queue.SimpleQueue[None]) -> None:
        """In a thread, renew the lease, and stop the run if it is cancelled or taken over.

        It also commits what is queued, so that others see a question while its siblings work.
        """
        renew_every = self._tables.lease / 3
        renewed = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return done.get(timeout=min(_WATCH, renew_every))
            with contextlib.suppress(StoreError, Stop):  # the run's next write will report it
                if time.monotonic() - renewed >= renew_every:
                    renewed = time.monotonic()
                    self._tables.renew(self.row, self._owner_name)
                row = self._tables.find(self.id)
                if (row is None or row.owner != self._owner_name) and not self._closed:
                    self._lose(row)
                    return None
                if row is not None and row.why == LEAVE:
                    self._leaving.set()
                with self._lock:
                    if (self._unwritten or self._emitted) and not self._closed:
                        self.write()

    def _lose(self, row: Row | None) -> Stop:
        """Stop the run, since its row is gone, is cancelled or has another owner."""
        self._is_gone = row is None
        if row is None or (row.is_cancelled and not self.is_cancelled):
            return self._fail("cancelled", CANCELLED)
        error = RunBusyError(
            f"Run {self.id!r} was taken over by another owner after this one's lease lapsed. "
            "Nothing more was written from here."
        )
        return self._fail("error", str(error), error)

    def _fail(self, reason: str, message: str, cause: Exception | None = None) -> Stop:
        """Stop the run and all further writes. Gives the `Stop` to raise."""
        stop = self._meter.stop(reason, message, cause)
        self._lost = self._lost or Stop(self._meter, reason, message, cause)
        return stop

    def _release(self) -> None:
        """Give up ownership, and put in the run's row how the attempt ended."""
        if self._pid != os.getpid():
            raise self._forked()
        with self._lock:
            self._closed, lost = True, self._lost
        if self._interrupted:  # a worker leaves it as a crash does, so that it is counted as one
            return None if self.has_worker else self._release_as_stored()
        if not hasattr(self, "row") or self.row.owner != self._owner_name:
            return None
        if lost is not None and lost.cause is not None:
            if isinstance(lost.cause, StoreError):
                with contextlib.suppress(StoreError):
                    left = None if self.is_cancelled else _UNFINISHED
                    self._tables.release(self.row, self._owner_name, left, False)
            raise lost.cause from None
        if self.final is not None:
            self._outcome = self.standing(self.final, None)
        if self._outcome is None and self.row.finished == 1 and self.root and not self.is_over:
            self._outcome = _UNFINISHED  # its failures were reopened by an owner that died
        if self._outcome is None and self.row.needs and self.row.needs != QUESTION:
            self._tables.change_owned(self.row, self._owner_name, "needs", "unsorted")
        self._tables.release(self.row, self._owner_name, self._outcome)
        status = self._outcome and self._outcome.status
        if status == "done":
            CONTEXTS.take(self)
            _INNER_CONTEXTS.take(self)
        elif status == "suspended" and self.bookmarked and lost is None:
            _TREES.put(self, {name: getattr(self, name) for name in _CACHED})
        if self._commits > _BURST or self._entries.codec.files:
            self._tables.db.compact()
        return None

    def _release_as_stored(self) -> None:
        """Release after Ctrl-C. Memory may be half updated, so the store gives the status."""
        with contextlib.suppress(StoreError, UnknownRunError):  # then it is left as by a crash
            if (row := self._tables.find(self.id)) and row.owner == self._owner_name:
                run = StoredRun(self._tables, self.id).read()
                standing = run.standing(run.result() if run.is_over else None, KeyboardInterrupt())
                self._tables.release(row, self._owner_name, standing)

    def _forked(self) -> StoreError:
        return StoreError(
            f"This process was forked inside run {self.id!r}, which only its parent can go on "
            "with. Nothing was written from here. Fork before the run starts, or resume it."
        )

    def begin(self, meter: Meter) -> None:
        self._meter, self._has_begun = meter, True
        if self._lost is not None:
            raise self._fail(self._lost.reason, str(self._lost), self._lost.cause)
        # A served run is due while anyone works on it, so a worker takes over from a dead server.
        if self.origin.client and (self.row.due or math.inf) > time.time():
            self._set("due", soon())
        if self.origin.client and self._due and self._due.owner and not self.origin.is_queued:
            with self._stopping_on_failure():
                self.note_action("undelivered")  # its server died under its client
        if self.row.needs:  # whatever had gone wrong is being dealt with
            self._set("needs", asks_for(self))

    def _set(self, column: str, value: object) -> None:
        with self._stopping_on_failure():
            self._tables.change_owned(self.row, self._owner_name, column, value)

    @property
    def listeners(self) -> tuple[Callable[[Any], object], ...]:  # type: ignore[override]
        return (AnswerKeeper(self),) if self.origin.is_background else ()

    def decide(self, decisions: list[Decision]) -> None:
        with self._lock, self._stopping_on_failure():
            if all(each.question["id"] in self._entries.questions for each in decisions):
                super().decide(decisions)
            else:  # no other process can have seen the question, so none has decided it
                self._decided += decisions
                self.write()
                Record.decide(self, decisions)

    def _refused_decision(self) -> Stop:
        return self._lose(self._tables.find(self.id))

    def read_inbox(self) -> None:
        with self._stopping_on_failure() if self._has_begun else contextlib.nullcontext():
            super().read_inbox()

    def keep_event(self, line: list[Span], kind: str, data: Any) -> None:
        with self._lock:
            self.write(line, commit=False)
            self._emitted.append([line[-1].number, kind, data])

    def note_use(self, database: object, kind: str, name: str) -> None:
        """A run that has been deleted is stopped here, so that it leaves nothing after `erase`."""
        if database != self.store:
            return
        needs_row = kind != "history"  # a history is found by its links
        with self._stopping_on_failure():
            if self._is_gone or (needs_row and not self._tables.note_use(self.row, kind, name)):
                raise self._lose(None)

    def tag(self, tags: dict[str, str]) -> None:
        self._tables.tag(self.row, self._owner_name, tags)

    def rewrite(self, spans: list[Span]) -> None:
        self._unwritten |= dict.fromkeys(spans)
        self._stored_states |= {span.number: _resumable_state(span) for span in spans}
        if spans:
            self.write()

    def write(self, line: Sequence[Span] = (), *, commit: bool = True) -> None:
        """Queue the spans of `line`, a path down from the root, and commit all that is queued."""
        if self._pid != os.getpid():  # before the lock, which a thread of the parent may hold
            raise self._fail("error", str(self._forked()), self._forked())
        with self._lock:
            try:
                self._queue(line)
                if commit:
                    self._commit()
            except Stop:
                raise
            except Exception as error:
                raise self._failure(error) from None
            except BaseException:
                # Later entries would refer to the texts of this one, which may not be there.
                self._fail("cancelled", "The run was interrupted.")
                raise

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> Stop:
        what = f"The store {self._tables.db.name} could not take a value: {error!r}"
        message = (
            f"{error if isinstance(error, StoreError) else what}. "
            f"Run {self.id!r} is kept up to its last finished step; resume it."
        )
        return self._fail("error", message, StoreError(message))

    def _queue(self, line: Sequence[Span]) -> None:
        """Number any new spans of `line`, and queue those that differ from what is stored."""
        parents, parent = self._entries.parents, 0
        for span in line:
            if span.number is None:
                span.number = len(parents) + 1
                parents[span.number] = parent
            parent = span.number
            # A resume enters every unfinished span again. Write only those that changed.
            state = _resumable_state(span)
            if state != self._stored_states.get(span.number) or len(line) == 1:
                self._stored_states[span.number] = state
                self._unwritten[span] = None

    def _commit(self) -> None:
        if self._lost is not None:
            raise self._lost.again()
        if self._closed:
            raise Stop(self._meter, "cancelled", "The run is over.")
        position, self._commits = self._entries.count, self._commits + 1
        has_asked = any(span._question and span._state != DONE for span in self._unwritten)
        body, files = self._next_entry()
        if not self._tables.append(self.row, self._owner_name, position, body, files):
            raise self._lose(self._tables.find(self.id))
        if has_asked and self._outcome is None:  # its other branches may work on for long
            self._set("needs", asks_for(self))

    def _next_entry(self) -> tuple[str, dict[str, bytes]]:
        """An entry with all the queued spans, and the attachments that are new in it."""
        queued = list(self._unwritten), self._decided, self._emitted
        self._unwritten, self._decided, self._emitted = {}, [], []
        return self._entries.write(self, *queued), self._entries.codec.new_files()

    def end(self, result: PatternResult | None, error: BaseException | None) -> None:
        self._outcome = self.standing(result, error)
        is_refused = result and isinstance(result.exception, ChangedCodeError) and not self.is_over
        if result and is_refused and self._was_waiting:  # it goes on waiting, for other code
            waiting = Standing("suspended", self.row.finished, self.row.summary, due=soon())
            needs = self.needs("suspended", None)
            self._outcome = waiting._replace(why=str(result.error), needs=needs)
        elif is_refused or (self.has_worker and result is None):
            self._outcome = None  # it stands as it did
        elif result is not None and self._is_left_to_worker(result):
            needs = asks_for(self)
            self._outcome = self._outcome._replace(status="queued", due=soon(), needs=needs)
        elif self.origin.client and self._outcome.status == "failed":
            self._outcome = self._outcome._replace(due=math.inf)  # `begin` had made it due
        if self._unwritten or self._emitted:
            with contextlib.suppress(Stop):  # `_release` raises its cause
                self.write()

    def _is_left_to_worker(self, result: PatternResult) -> bool:
        """Whether it paused because its worker is stopping, or is served and has lost its client.

        The second kind goes on only if it had waited, as for an approval, or has calls to undo.
        """
        if self._was_left and result.suspended:
            return True
        is_left = result.stop_reason == "cancelled" and not (self.is_over or self.is_cancelled)
        if not (self.origin.client and is_left) or self.has_worker:
            return False
        return self._was_waiting or self.origin.is_queued or self._has_undo_due()


def _unfinished_names(span: Span) -> list[str]:
    """The names on the way down from `span` to the last step that was begun and never finished."""
    unfinished = [entry for entry in span._entries if entry._state != DONE]
    return [unfinished[-1].name, *_unfinished_names(unfinished[-1])] if unfinished else []


def _resumable_state(span: Span) -> object:
    """What a resume reads of an unfinished span. The span is written again when this changes."""
    if span.kind in ("fork", "branch"):
        return span._any_order
    matched_by = span.kind, span.task, span._match_key, span._any_order
    return span._state, matched_by, span._tries, span._own_usage, span._notes, span._question


class _Recent:
    """Values that this process keeps for stored runs that may go on.

    Only the newest are kept, since another process may finish a run without our knowing.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: OrderedDict[tuple[object, ...], Any] = OrderedDict()

    def put(self, record: Record, value: Any) -> None:
        self._values[_key(record)] = value
        with contextlib.suppress(KeyError):  # other threads take values meanwhile
            self._values.move_to_end(_key(record))
            while len(self._values) > self._most:
                self._values.popitem(last=False)

    def get(self, record: Record) -> Any:
        return self._values.get(_key(record))

    def take(self, record: Record) -> Any:
        return self._values.pop(_key(record), None)


def _key(record: Record) -> tuple[object, ...]:
    return os.getpid(), record.store, record.id, record.birth


CONTEXTS = _Recent(1024)  # no store keeps a context, but a resume in this process gets it back
_INNER_CONTEXTS = _Recent(1024)  # those of inner Runners, by their digests
_TREES = _Recent(16)  # of runs that paused at a bookmark, to save reading their journals again
