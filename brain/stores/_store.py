"""`Store`, the public way to list, load, audit, cancel and delete stored runs."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from brain._files import Closable
from brain._runtime.ledger import rewound
from brain._runtime.record import STEERING, Decision, Record
from brain._runtime.result import PatternResult
from brain._values import checks
from brain._values.plain import digest, to_plain
from brain._values.recipe import Remembered
from brain._values.span import DONE, HALTED, RUNNING, Span
from brain._values.usage import Usage
from brain.errors import ConfigError, StoreError, UnknownRunError
from brain.stores._database import Database, Query, Rows, Schema, database, from_key, key, select_in
from brain.stores._entries import task_in
from brain.stores._journal import CONTEXTS, Journal
from brain.stores._references import release_files, release_histories
from brain.stores._run_tables import NOT_UNDONE, REQUESTS, SCHEMA, Row, Tables
from brain.stores._stored_run import StoredRun, read_summary
from brain.stores._turn_tables import erase_turns

LEASE = 20.0
STATUSES = ("queued", "running", "suspended", "stopped", "done", "failed", "cancelled")


@dataclasses.dataclass(frozen=True, slots=True)  # pandas makes columns of a dataclass's fields
class RunInfo:
    """One run in a store.

    Attributes:
        id: Its id.
        status: One of these.

            - `queued`: it waits for a worker.
            - `running`: it is being worked on, or its process died. Then resume it, unless a
              worker had it.
            - `suspended`: it waits for a person, an event or a time, or was set aside.
            - `stopped`: by a budget, a closed stream or a cancelled `arun`. It can be resumed.
            - `done`: it ended ok.
            - `failed`: it ended with an error, a rejection or at a cap. So is a run at which four
              workers died with no step finished, though `resume` can go on with that. After two
              deaths it runs alone, so that no other run is blamed.
            - `cancelled`: by `Store.cancel`, which is final.
        task: What it was asked.
        created: When it began, in UTC.
        updated: When it last moved.
        usage: What it has cost.
        pending: Its open questions. An expired one is listed until a worker or a resume sees it.
        tags: Those that its Runners gave it.
        stop_reason: That of its result so far.
        set_aside: Why a worker could not go on with it, if one could not. `resume` may try it at
            any time. When a worker does depends on the cause.

            - The code does not fit its record, or it was queued by another unnamed Runner whose
              steps this one lacks: once a worker has other code. That goes by a hash of settings,
              functions and the values that they read, but not of the environment.
            - A wrong set-up, such as a missing key or context: once another worker starts.
            - The worker's `context=` raised, or the run is damaged: after a minute.
    """

    id: str
    status: str
    task: str
    created: datetime.datetime
    updated: datetime.datetime
    usage: Usage
    pending: list[dict[str, Any]]
    tags: dict[str, str] = dataclasses.field(default_factory=dict)
    stop_reason: str = "running"
    set_aside: str = ""


class Store(Remembered, Closable):
    """The runs in one SQLite file or PostgreSQL database. Get one from `open_store`.

    Its methods are safe while runs are in progress. A run that is deleted meanwhile is left out
    of `runs`, and is an `UnknownRunError` to `load`, `audit` and a resume.

    A stored value comes back as follows. The value of a `once` or a tool does so on the first
    attempt too, so that a resume sees the same.

    - JSON data, tuples, sets, bytes, dates and times, decimals, UUIDs, paths, enums, `Counter`,
      `deque`, `OrderedDict`, a `defaultdict` of a built-in type, and records such as
      `time.struct_time` keep their type.
    - An attrs, dataclass, msgspec or pydantic value keeps its type if its class is loaded, and is
      otherwise a dict.
    - A numpy array and a pandas `DataFrame` or `Series` keep their type, if the library is
      imported before the run is loaded.
    - Your subclass of a built-in container, text, number, date, UUID or path keeps its type. If it
      holds other objects, those and its secrets become stand-ins; if it then has no methods of its
      own, it is the built-in type.
    - Such a subclass with native code, declared fields or a `__del__` is the built-in type, with a
      warning. If it changes how that type behaves, it is a stand-in.
    - An exception has its class, or the nearest base that is loaded, with its message and simple
      attributes. So read an object such as an HTTP response inside the `once` or tool.
    - Anything else, or data nested over 100 deep, is a stand-in that prints as its repr, with a
      logged warning. Code that uses it after a resume gets a `ConfigError` that names it, and the
      run stays open. `once` refuses such a value.
    """

    def __init__(self, path_or_url: str | os.PathLike[str], lease: float = LEASE) -> None:
        self._tables = Tables(database(path_or_url, SCHEMA), checks.above_zero("lease", lease))
        self._others: dict[str, Database] = {}

    def runs(
        self,
        status: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
        limit: int | None = None,
        before: str | RunInfo | datetime.datetime | None = None,
    ) -> list[RunInfo]:
        """The runs, oldest first.

        Args:
            status: Only those that have it.
            tags: Only those that have all of these.
            limit: Only the newest so many.
            before: Only those that began before this run, or this time. So the page before `page`
                is `runs(limit=50, before=page[0])`.
        """
        check_status(status)
        before = before.id if isinstance(before, RunInfo) else before
        bound = before if isinstance(before, datetime.datetime | None) else self._row(before)
        wanted, found = checks.tags({} if tags is None else tags), []
        listed = self._tables.listed(status, wanted, checks.optional_cap("limit", limit), bound)
        their_tags = self._tables.tags([row for row, _ in listed])
        for row, first_entry in reversed(listed):
            with contextlib.suppress(UnknownRunError):  # it was deleted meanwhile
                found.append(self._info(row, first_entry, their_tags[row.key]))
        return [run for run in found if status in (None, run.status)]

    def _info(self, row: Row, first_entry: str, tags: dict[str, str]) -> RunInfo:
        """A run that has ended is described from its row's summary, without reading its journal."""
        with self._tables.reading(row.id):
            if row.status not in ("queued", "running", "suspended") and row.summary:
                usage, _, reason = read_summary(row.summary)
                if reason is not None:
                    so_far = PatternResult(stop_reason=reason, usage=usage)
                    return info_of(row, task_in(first_entry), so_far, tags)
        run = self._stored_run(row.id)
        with self._tables.reading(row.id):
            return info_of(run.row, run.task, run.result(), tags)

    def _info_of(self, run: StoredRun) -> RunInfo:
        return info_of(run.row, run.task, run.result(), self._tables.tags([run.row])[run.row.key])

    def to_frame(self, *, since: datetime.datetime | datetime.timedelta | None = None) -> Any:
        """A pandas DataFrame with a row for each model call, oldest first. Its costs add up.

        Its columns are:

        - `run_id`, and `time`, which is when the call was stored, in UTC;
        - `step`, the pattern or tool that made the call, and `path`, the names that lead to it;
        - `model`, the one that answered. It is empty for a cost from `current_run().spend`;
        - `ok`, whether the reply was usable. A failed call has what it was billed. Asking again is
          a new row, but a model's own retries and failovers count in the same one;
        - `cached`, whether a cache had the reply. Such a row has no usage;
        - the fields of `Usage`. An unknown price leaves `usd` empty, which pandas' `sum` skips.

        A fork has only the calls that it made itself. Deleted runs are missing, and so is the cost
        of a call that was in flight when its process died or its run ended.

        Args:
            since: Only the calls from this time on, or in this much time up to now.
        """
        from brain.stores._queries import calls_frame

        return calls_frame(self._tables, since)

    def due(self) -> list[str]:
        """The ids of the runs that a worker would take now, those due longest first.

        A queue of your own can hand each to `Runner.resume`, and may do so more than once.
        """
        return self._tables.all_due()

    def load(self, run_id: str) -> PatternResult:
        """A run's result so far, with its trace. The pattern's code is not needed.

        A run that is neither over nor waiting has the stop reason `queued` or `running`.
        """
        return self._stored_run(checks.text("run_id", run_id)).result()

    def audit(self, run_id: str) -> list[dict[str, Any]]:
        """The decisions, events and tool calls of a run, in order, as JSON data.

        Each has `event` and `at`. A `"decision"` has `by`, the question's `id`, `question` and
        `draft`, and `decision` with any `text` or `arguments`; `expired` marks one that came too
        late and did not count. A `"tool"` has `tool`, `arguments` and an
        `outcome`: `ran`, `reused`, `failed`, `denied`, `rejected`, `invalid`, `paused` or
        `unknown`. A `"sent"` has the event's `name` and `value`, even if the run never took it,
        and a `"steering"` has its `text`.
        An `"action"` is a reviewer's `retry` or `dismiss`, with `by` and any `text`, or
        `undelivered` if a served run lost its client.
        """
        StoredRun(self._tables, checks.text("run_id", run_id)).read(audit := Audit())
        return audit.events

    def cancel(self, run_id: str) -> None:
        """End an unfinished run for good. Its owner, if it has one, starts no more side effects.

        A run in progress learns of it at its next write, or within a second.
        If a `Saga` in it has calls to undo, the next `resume` or worker does that.
        """
        # No worker takes it while we look for calls to undo. If we die, one does in 5 seconds.
        self._tables.cancel(row := self._row(run_id), due := time.time() + 5)
        with contextlib.suppress(StoreError):  # it is cancelled, and a resume can look again
            if (run := self._read(run_id)) and run.final is not None:
                self._tables.close_cancelled(row)
            else:
                self._tables.bring_forward(row, due)

    def delete(self, run_id: str) -> None:
        """Remove a run and all that was kept of it. An unfinished one is cancelled by this.

        None of its calls is undone. For a `Saga` to undo them, use `cancel`.
        """
        _delete(self._tables, self._row(run_id))

    def erase(self, *, tags: Mapping[str, str]) -> int:
        """Delete the runs that have all these tags, and all that they left here. Gives how many.

        The runs go whether finished or not, with their events, decisions and attachments. So do
        their turns, the summaries that cover those, their cached replies and their budget keys,
        even if the runs were pruned before. What another user's run has used too is kept.

        It does not reach:

        - a cache, conversation or `SemanticMemory` in another file, or a backup;
        - turns that were added outside a run, or a provider's batch that is under way;
        - a queued run by the tags of an inner Runner, or by tags made from a context that `start`
          was not given;
        - of runs that 0.2 stored, the budget keys, the turns other than a `Chat`'s, and anything
          of a run that is gone. Use `Conversation.clear` for those turns.

        It undoes no unfinished `Saga`, so `cancel` such a run first.
        """
        if not checks.tags(tags):
            raise ConfigError(
                "tags= is empty, which every run would match. Say whose runs to erase."
            )
        return _erase(self._tables, tags)

    def prune(self, older_than: float | datetime.timedelta) -> int:
        """Delete the runs that ended longer ago than this, or this many seconds. Gives how many.

        It leaves runs that are queued, running, suspended or stopped, that have calls to undo, or
        that have a call of unknown outcome which no reviewer has dismissed.
        """
        if isinstance(older_than, datetime.timedelta):
            older_than = older_than.total_seconds()
        return _prune(self._tables, float(checks.amount("older_than", older_than)))

    def close(self) -> None:
        """Close the connection. The next use opens it again."""
        for each in (self._tables.db, *self._others.values()):
            each.close()

    def _beside(self, schema: Schema) -> Database:
        """The same database, opened for the tables of another kind of data."""
        if schema.name not in self._others:
            self._others[schema.name] = database(self._location, schema)
        return self._others[schema.name]

    def _row(self, run_id: str) -> Row:
        return self._tables.get(checks.text("run_id", run_id))

    def _rewound(self, run_id: str, at: Span | int, new_id: str | None) -> Record:
        """The start of a fork: a copy of a run that is cut at `at`. It is not stored yet."""
        if new_id is not None and self._tables.find(new_id):
            raise ConfigError(f"There is a run {new_id!r} already. Resume it, or give another id.")
        old = self._stored_run(run_id)
        new = rewound(old, at, new_id)
        new.context, new.has_other_context = CONTEXTS.get(old) or (None, False)
        return new

    def _stored_run(self, run_id: str, runner: str = "") -> StoredRun:
        return StoredRun(self._tables, run_id, runner).read()

    def _read(self, run_id: str) -> StoredRun | None:
        with contextlib.suppress(UnknownRunError):
            return self._stored_run(run_id)
        return None

    def _is_before_owners(self, run_id: str) -> bool:
        """Whether this run exists, and was begun in format 1 or 2."""
        return (run := self._read(run_id)) is not None and run.is_before_owners

    def _journal(self, run_id: str | None, runner: str = "") -> Journal:
        return Journal(self._tables, run_id, runner)

    def _send(self, run_id: str, name: str, value: Any, runner: str = "") -> None:
        StoredRun(self._tables, run_id, runner).send(name, value)

    @property
    def _location(self) -> str:
        return self._tables.db.location

    @property
    def _name(self) -> str:
        return self._tables.db.name

    def __repr__(self) -> str:
        return f"<Store {self._name}>"


def open_store(path_or_url: str | os.PathLike[str] | Store, *, lease: float = LEASE) -> Store:
    """Open the store at a path, `sqlite:///path` or `postgresql://...`, creating it if need be.

    PostgreSQL needs the `postgres` extra. A new SQLite file is readable by its owner only.

    A busy file is waited for up to 60 seconds, and a lost PostgreSQL connection up to 15. After
    that the run ends with a `StoreError`, as it does if the store of a `Conversation` or a
    `SemanticMemory` fails. A worker waits for the database to return, but a longer outage counts
    against its runs as its death would.

    Every later release opens a store. An older one is read as it is, and upgraded by the first
    write. Its runs go on by the rules under which they began.

    A process that uses a store, a stored `Conversation` or an `Index` may fork, as gunicorn and
    `multiprocessing` do. The fork waits for statements in progress, and each side then opens its
    own connection. A fork by C code, or by a signal handler in the middle of a statement, cannot
    wait, so the child refuses an SQLite file that was open. Close the file before such a fork, or
    first use it afterwards (`lazy-apps` in uWSGI). A process that is forked inside a stored run
    cannot write to that run.

    Args:
        path_or_url: Where it is.
        lease: Seconds of silence after which the owner of a run on another machine counts as dead.
            On the same machine, a death is seen at once. An owner that wakes later goes on if
            nobody took over, and work that it had in flight may finish even if somebody did.

    Raises:
        StoreFormatError: It is of a newer format, or not a store. Nothing was written.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, open_store(f"{folder}/runs.db") as store:
    ...     store.runs()
    []
    """
    store = path_or_url if isinstance(path_or_url, Store) else Store(path_or_url, lease)
    store._tables.db.query("SELECT 1")
    return store


def check_status(status: str | None) -> None:
    if status is not None and status not in STATUSES:
        raise ConfigError(f"There is no status {status!r}. Use one of {', '.join(STATUSES)}.")


def info_of(row: Row, task: str, result: PatternResult, tags: dict[str, str]) -> RunInfo:
    """What is listed of a run: its row, with the facts that the row does not have."""
    times = _moment(row.created), _moment(row.updated)
    usage, pending, reason = result.usage, result.pending, result.stop_reason
    why = "" if row.owner else from_key(row.why)
    return RunInfo(row.id, row.status, str.__str__(task), *times, usage, pending, tags, reason, why)


def _moment(seconds: float) -> datetime.datetime:
    """A stored Unix time as a `datetime` in UTC."""
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC)


class Audit:
    """Collects the events of `Store.audit`, from each entry of a journal or inbox in order."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        # By span number: how often the tool call was started, and its latest event.
        self._calls: dict[int | None, tuple[int, dict[str, Any]]] = {}

    def __call__(self, entry: dict[str, Any]) -> None:
        self.events += map(_decision, entry.get("decisions", ()))
        for kind in entry.keys() & ("sent", "action"):
            at = _moment(entry[kind]["at"]).isoformat()
            event = {"event": kind, **entry[kind]}
            if event.get("name") == STEERING:
                event = {"event": "steering", "text": event["value"]}
            self.events.append(to_plain({**event, "at": at}))
        for span, _ in entry.get("spans", ()):
            if span.kind == "tool" and span._state in (RUNNING, HALTED, DONE):
                self._tool(span, entry["at"])

    def _tool(self, span: Span, at: float) -> None:
        tries, event = self._calls.get(span.number, (0, {}))
        # A call that goes on after a pause is the same call. One that is tried again is another.
        same_try = event.get("outcome") == "unknown" and tries == span._tries
        if span._notes.refused or not (same_try or event.get("outcome") == "paused"):
            event = {"event": "tool", "at": _moment(at).isoformat(), "tool": span.name}
            self.events.append(event)
        self._calls[span.number] = span._tries, event
        edited = span._notes.arguments
        event["arguments"] = json.loads(span.task) if edited is None else edited
        event["outcome"] = _outcome(span)


def _outcome(span: Span) -> str:
    if span._state != DONE:
        return "paused" if span._state == HALTED else "unknown"
    if span._notes.timed_out:
        return "unknown"
    if span.ok:
        return "reused" if span.reused else "ran"
    return span._notes.refused or ("failed" if span._own_usage.tool_calls else "invalid")


def _decision(decision: Decision) -> dict[str, Any]:
    question = decision.question
    answer = decision.answer if "choices" in question else {"decision": decision.answer}
    at = _moment(decision.at).isoformat()
    event: dict[str, Any] = {"event": "decision", "at": at, "by": decision.by}
    event |= {name: question[name] for name in ("id", "question", "draft")}
    if decision.has_expired:
        event["expired"] = True
    # The event's own fields come first, and an answer cannot overwrite them.
    return to_plain({**event, **answer, **event})  # type: ignore[no-any-return]


# Deleting runs, and erasing a user: their runs, and what those left in the store.
#
# A turn, a cached reply or a shared budget outlives the run that used it, so `brain_uses` says
# which runs used each. When a run is deleted or pruned, those rows pass to a number below zero that
# stands for all the runs with its tags, and `brain_tags` keeps the digests of the tags under that
# number.
#
# The rule: what another user's run has also used stays.


_PATIENCE = 10.0  # seconds for which SQLite's log may be in use


def _delete(tables: Tables, row: Row) -> None:
    _delete_where(tables, "id = ?", row.key)


def _prune(tables: Tables, seconds: float) -> int:
    """Delete the runs that ended so long ago, unless a person has yet to see to them."""
    over = "owner = '' AND finished = 1 AND status <> 'stopped' AND updated <= {now} - ?"
    settled = f"needs <> 'outcome' AND replace(summary, '{NOT_UNDONE}', '') = summary"
    return _delete_where(tables, f"{over} AND {settled}", seconds)


def _delete_where(tables: Tables, condition: str, value: object) -> int:
    sql = f"SELECT number, id FROM brain_runs WHERE {condition} ORDER BY number {{take}}"
    tables.db.upgrade()
    count = tables.db.transaction(lambda query: _delete_runs(query, query(sql, value)))
    tables.db.compact()
    return count


def _delete_runs(query: Query, runs: Rows) -> int:
    """In a transaction that has locked them, delete the runs with these numbers and keys."""
    for number, _ in runs:
        _pass_uses_on(query, number)
        query("DELETE FROM brain_runs WHERE number = ?", number)
        for table in ("brain_entries", "brain_tags", "brain_inbox"):
            query(f"DELETE FROM {table} WHERE run = ?", number)
    if query("SELECT 1 FROM brain_formats WHERE name = ?", REQUESTS):
        select_in(query, "DELETE FROM brain_requests WHERE run", [run for _, run in runs])
    release_histories(query, [run for _, run in runs])
    for number, _ in runs:  # last, to take locks in the same order as a writer
        release_files(query, f"run {number}")
    return len(runs)


def _pass_uses_on(query: Query, number: int) -> None:
    """So that `erase` still finds what a run has left, once the run itself is gone."""
    if not query("SELECT 1 FROM brain_uses WHERE run = ? LIMIT 1", number):
        return
    tags = query("SELECT name, value FROM brain_tags WHERE run = ?", number)
    digests = sorted(digest(*tag) for tag in tags)
    heir = -1 - int(digest(digests)[:15], 16)
    for each in digests:
        query("INSERT INTO brain_tags VALUES (?, ?, '') ON CONFLICT DO NOTHING", heir, each)
    sql = "INSERT INTO brain_uses SELECT ?, kind, name FROM brain_uses WHERE run = ?"
    query(f"{sql} ON CONFLICT DO NOTHING", heir, number)
    query("DELETE FROM brain_uses WHERE run = ?", number)


def _erase(tables: Tables, tags: Mapping[str, str]) -> int:
    """Delete the runs that have all these tags, and what only they used. Gives how many runs."""
    pairs = [(key(name), key(value)) for name, value in tags.items()]
    tables.db.upgrade()
    runs = (row for row, _ in tables.listed(None, tags, None, None))
    of_old_runs = {use for row in runs for use in _uses_on_record(tables, row.id)}

    def work(query: Query) -> int:
        numbers = _tagged(query, pairs)
        uses = set(of_old_runs)
        locked = "SELECT number, id FROM brain_runs WHERE number = ? {take}"
        gone = [row for number in numbers for row in query(locked, number)]
        for number in (*numbers, *_tagged(query, [(digest(*pair), "") for pair in pairs])):
            uses.update(query("SELECT kind, name FROM brain_uses WHERE run = ?", number))
            query("DELETE FROM brain_uses WHERE run = ?", number)
            query("DELETE FROM brain_tags WHERE run = ?", number)
        sql = "SELECT 1 FROM brain_uses WHERE kind = ? AND name = ? LIMIT 1"
        own = sorted(use for use in uses if not query(sql, *use))
        kinds = {kind for (kind,) in query("SELECT name FROM brain_formats")}
        if "conversations" in kinds:
            erase_turns(query, [name for kind, name in own if kind == "turn"])
        for kind, name in own:
            if kind == "budget":
                query("DELETE FROM brain_spent WHERE name = ?", name)
                query("DELETE FROM brain_held WHERE name = ?", name)
            elif kind == "reply" and "cache" in kinds:
                query("DELETE FROM brain_replies WHERE sample = ?", name)
        return _delete_runs(query, gone)

    count, give_up = tables.db.transaction(work), time.monotonic() + _PATIENCE
    while not tables.db.compact():
        if time.monotonic() > give_up:
            raise StoreError(
                f"The runs are erased, but {tables.db.name}-wal still has their text, since "
                "another connection is in the middle of reading. End that, and call erase again."
            )
        time.sleep(0.01)
    return count


def _tagged(query: Query, pairs: list[tuple[str, str]]) -> list[int]:
    sql = "SELECT run FROM brain_tags WHERE name = ? AND value = ?"
    return sorted(set.intersection(*({run for (run,) in query(sql, *pair)} for pair in pairs)))


def _uses_on_record(tables: Tables, run_id: str) -> Iterator[tuple[str, str]]:
    """A run from before format 4 has no rows of uses, but its journal names turns and replies."""
    with contextlib.suppress(StoreError, UnknownRunError):  # a damaged run must be erased too
        if (run := StoredRun(tables, run_id).read()).format < 4:
            for span in run.tree._everything():
                yield from (("turn", key(turn)) for turn in span._notes.turns)
                if span._notes.sample:
                    yield "reply", span._notes.sample
                if isinstance(span._returned, uuid.UUID):  # the key of a chat's turn in format 2
                    yield "turn", span._returned.hex
