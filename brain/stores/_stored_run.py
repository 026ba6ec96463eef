"""Reading a run back from its store. It needs neither the run's code nor ownership of the run."""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import attrs

from brain._runtime import result as outcome
from brain._runtime.events import logger
from brain._runtime.ledger import Ledger
from brain._runtime.record import CANCELLED, Decision, Record, Sent
from brain._runtime.result import PatternResult
from brain._runtime.waits import with_unread
from brain._values.span import DONE, Span
from brain._values.usage import NOTHING, Usage, as_row, from_row
from brain.errors import ConfigError, StoreError, WrongTypeError
from brain.stores import _inbox
from brain.stores._codec import Codec, dumps, loads
from brain.stores._database import from_key
from brain.stores._entries import (
    Entries,
    check_result,
    check_usage,
    expect,
    finish_result,
    read_decision,
)
from brain.stores._inbox import Letter
from brain.stores._needs import asks_for, has_failed_undo, needs_of
from brain.stores._old_formats import mark_old_sagas
from brain.stores._run_tables import NOT_UNDONE, UNDO_DUE, Row, Standing, Tables

_STOPS = ("budget", "deadline", "cancelled")  # the stop reasons of a run that can go on

Visit = Callable[[dict[str, Any]], None]


class StoredRun(Record):
    """A run's record, rebuilt from its row, its journal and its inbox.

    Anyone may add to the inbox. `Journal` adds the writing that only the run's owner may do.
    """

    row: Row
    _owner_name = ""

    def __init__(self, tables: Tables, run_id: str | None, runner: str = "") -> None:
        super().__init__(run_id, "", {})
        self.store = tables.db.location
        self.under_runner = True
        self._tables = tables
        self._warn = functools.partial(_warn_once, {})
        self._entries = Entries(Codec(self._warn))
        self._runner = runner  # the name of the Runner that has opened it
        self._last_letter = 0  # the position up to which its inbox has been read
        self._lock = threading.RLock()

    def read(
        self, visit: Visit | None = None, snapshot: tuple[Row, list[str]] | None = None
    ) -> Self:
        """Load the run as it stands. `visit` is called with each entry of its journal."""
        self.row, bodies = snapshot or self._tables.snapshot(self.id)
        self.birth = self.row.created
        self._entries = Entries(Codec(self._warn, self._tables.read_file))
        self.events, self.actions, self._last_letter = {}, [], 0
        try:
            letters = _inbox.letters(self._tables, self.row, 0) if self.row.mail else []
            with self._tables.reading(self.id):
                self._read_entries(bodies, deque(letters), visit)
                self._build_tree()
        except StoreError:
            if self._tables.get(self.id).created != self.birth:  # replaced while we were reading it
                return self.read(visit)
            raise
        if self.is_cancelled and not (self.row.finished == UNDO_DUE and self._has_undo_due()):
            self.final = self.result()
        return self

    def _read_entries(self, bodies: list[str], letters: deque[Letter], visit: Visit | None) -> None:
        """Read the journal and the inbox, in the order in which they were written."""
        first = self._entries.read(bodies[0])
        self._entries.read_header(first, self)
        for entry in itertools.chain([first], map(self._entries.read, bodies[1:])):
            Record.decide(self, entry["decisions"])
            if visit is not None:
                visit(entry)
            while letters and letters[0].entries <= self._entries.count:
                self._take_in(letter := letters.popleft())
                if visit is not None and letter.kind == "decision":
                    visit({"decisions": [self.decisions[letter.id]]})
                elif visit is not None:
                    visit({"sent" if letter.kind == "event" else "action": letter.read()})
        self.had_context = self._entries.had_context

    def _build_tree(self) -> None:
        spans: dict[Any, Span] = {0: self.tree, **self._entries.spans}
        # Numbers rise in the order that spans were first written, so a parent's is the lower.
        parents: list[tuple[Any, int]] = sorted(self._entries.parents.items())
        for number, parent in parents:
            if not parent < number:
                raise ValueError(f"span {number} comes before its parent")
            spans[parent]._entries.append(spans[number])
        for number, _ in reversed(parents):
            _complete(spans[number], self)
        if any(span.kind != "pattern" for span in self.tree._entries):
            raise ValueError("its outermost span is not a pattern")
        if self.is_before_owners:
            mark_old_sagas(self.tree)

    def read_inbox(self) -> None:
        with self._lock:
            for letter in _inbox.letters(self._tables, self.row, self._last_letter):
                with self._tables.reading(self.id):
                    self._take_in(letter)

    def _take_in(self, letter: Letter) -> None:
        if letter.kind == "event":
            name, at = map(letter.read().get, ("name", "at"))
            sent = Sent(letter.id, float(at or 0), lambda: letter.read()["value"])
            self.events.setdefault(str(name), []).append(sent)
        elif letter.kind == "action":
            self.actions.append(letter.read())
        elif letter.id in self._entries.questions and letter.id not in self.decisions:
            fields = {**letter.read(), "question": self._entries.questions[letter.id]}
            fields.pop("expired", None)
            Record.decide(self, [read_decision(fields)])
        self._last_letter = letter.position

    def send(self, name: str, value: Any) -> None:
        value = self.storable(value, f"the event {name!r}", strict=True)
        event = {os.urandom(8).hex(): {"name": name, "at": time.time(), "value": value}}
        refusal = _inbox.post(self._tables, self.id, "event", event, runner=self._runner)
        if refusal == _inbox.NOT_OWNED:
            raise self._tables.unknown(self.id)
        if refusal is not None:
            raise self._is_full(name) if refusal == _inbox.FULL else self._has_ended(name)

    def decide(self, decisions: list[Decision]) -> None:
        if not decisions:
            return
        made = {
            d.question["id"]: {"answer": d.answer, "by": d.by, "at": d.at, "expired": d.has_expired}
            for d in decisions
        }
        needs = asks_for(self, besides=made)
        sender: Any = {"owner": self._owner_name, "runner": self._runner, "needs": needs}
        with self._lock:
            refusal = _inbox.post(self._tables, self.id, "decision", made, **sender)
            if refusal is None:
                super().decide(decisions)
                self.row = self.row._replace(mail=self.row.mail + len(made))
            elif refusal == _inbox.TAKEN:
                self.read_inbox()
            else:
                raise self._refused_decision()

    def note_action(
        self, action: str, by: str | None = None, needs: str | None = None, **more: Any
    ) -> None:
        """Record what was done with the run from outside, and any change in what it `needs`."""
        made = {os.urandom(8).hex(): {"action": action, "by": by, "at": time.time(), **more}}
        _inbox.post(self._tables, self.id, "action", made, needs=needs)

    def needs(self, status: str, result: PatternResult | None) -> str:
        """What it needs a person for, once it is left with this status and result."""
        is_aside = result is None or bool(self.row.why and not self.row.owner)
        owes_undo = status == "cancelled" and self._has_undo_due()
        return needs_of(self, status, result, owes_undo or (status == "suspended" and is_aside))

    def _refused_decision(self) -> BaseException:
        return ConfigError(f"Run {self.id!r} has ended meanwhile, so the decision was not kept.")

    def storable(self, value: Any, where: str, *, strict: bool = False) -> Any:
        def refuse(part: object, key: str, is_lost: bool) -> None:
            if not is_lost:
                return self._warn(part, key, is_lost)
            raise WrongTypeError(
                f"A store cannot keep {key}, of type {type(part).__name__}. Use JSON data, or an "
                "attrs, dataclass, msgspec or pydantic value made of it."
            )

        codec = Codec(refuse if strict else self._warn)
        return codec.decode(codec.encode(value, where))

    @property
    def is_cancelled(self) -> bool:
        return self.row.is_cancelled

    def _has_undo_due(self) -> bool:
        """Whether, if it never goes on, one of its Sagas leaves a call standing."""
        if self.last_undoing is not None:  # an undo that has failed is kept for a person to see
            return not self.last_undoing.ok
        if self.root is None or self.is_over or not self.root._notes.has_sagas:
            return False
        ledger = Ledger(self.tree)
        return bool(ledger.to_undo(ledger.abandoned_sagas(self.tree)))

    def result(self) -> PatternResult:
        """The run's result so far. Its row says why an unfinished run stopped."""
        if self.root is None:
            result = PatternResult(ok=False, error="It has not begun.", stop_reason="running")
            result.run_id = self.id
        else:
            result = with_unread(outcome.copy(self.root._result), self)
        if self.row.why and not self.row.owner:
            why = from_key(self.row.why)
            return attrs.evolve(result, ok=False, error=why, stop_reason="suspended")
        if self.row.status == "queued" and not self.is_cancelled:
            why = "It waits for a worker."
            return attrs.evolve(result, ok=False, error=why, stop_reason="queued")
        if self.is_cancelled:
            rows = (self.last_undoing and self.last_undoing._returned) or ()
            why = " ".join([CANCELLED, *(row["error"] for row in rows if not row["ok"])])
            stop: Any = {"stop_reason": "cancelled", "error": why, "pending": self.pending()}
            if stop["pending"]:
                stop |= {"stop_reason": "suspended", "error": outcome.waiting_text(stop["pending"])}
            return attrs.evolve(result, answer="", ok=False, **stop)
        if self.row.summary and not self.row.owner and not self.row.finished:
            with self._tables.reading(self.id):
                return attrs.evolve(result, **read_summary(self.row.summary)[1])
        return result

    def standing(self, result: PatternResult | None, error: BaseException | None) -> Standing:
        """What its row should say after an attempt that ended with `result` or with `error`."""
        stop = {"stop_reason": result.stop_reason, "error": result.error} if result else {}
        is_waiting, due = self._what_it_waits_for(result)
        if self.is_cancelled:
            finished = UNDO_DUE if self._has_undo_due() else 1
            status = "suspended" if is_waiting else "cancelled"
            return Standing(status, finished, "", due, needs=self.needs(status, result))
        if result is not None and result.ok:
            status = "done"
        elif is_waiting:
            status = "suspended"
        elif result is not None and result.stop_reason in _STOPS and self._can_go_on():
            status = "stopped"
        elif result is None and not isinstance(error, Exception):
            status = "running"  # Ctrl-C leaves it as a crash does
        else:
            status = "failed"
            stop = stop or {"stop_reason": "error", "error": str(error)}
        summary: Any = {"usage": as_row(self.root.usage if self.root else NOTHING)}
        summary["stop"] = {} if self.is_over or status == "suspended" else stop
        if has_failed_undo(self):
            summary[NOT_UNDONE] = True
        summary["reason"] = stop.get("stop_reason")
        due, needs = math.inf if self.is_over else due, self.needs(status, result)
        return Standing(status, int(self.is_over), dumps(summary), due, needs=needs)

    def _what_it_waits_for(self, result: PatternResult | None) -> tuple[bool, float | None]:
        """Whether the run is left waiting, and the `due` of its `Standing`."""
        waits = self.waits()
        if result is not None and result.suspended:
            return True, min((self.wakes.get(span, math.inf) for span in waits), default=math.inf)
        # The attempt was cut short, and may not have come to them. A limit that has stopped it
        # would stop the next too, so a time that has passed is then no reason for one.
        passed = time.time() if result and result.stop_reason in ("budget", "deadline") else 0
        asked = any(question.get("expires_at", math.inf) > passed for question in self.pending())
        if not (asked or any(map(_is_still_waiting, waits))):
            return False, None if result is None else math.inf
        times = [when for when in map(_next_time, waits) if when > passed]
        return True, min([*times, (result is None and self.row.due) or math.inf])

    def _can_go_on(self) -> bool:
        """One that ended on an inner Runner's budget does so with `retry_failed`, unless undone."""
        return not (self.is_over and Ledger(self.tree).given_up)


def _next_time(wait: Span) -> float:
    """When a wait that an attempt may not have come to must next be looked at."""
    question, note = wait._question or {}, wait._notes.wait or {}
    reminder = question.get("remind_at", 0)
    times = note.get("until"), question.get("expires_at"), reminder > time.time() and reminder
    return float(min(filter(None, times), default=math.inf))


def _is_still_waiting(wait: Span) -> bool:
    is_asleep = wait.kind == "timer" and _next_time(wait) > time.time()
    return is_asleep or wait.kind in ("wait", "model")


def read_summary(text: str) -> tuple[Usage, dict[str, Any], str | None]:
    """From a row's summary: the run's usage, why it stopped if it is not over, and its stop reason.

    0.2 and earlier did not keep the last of these.
    """
    summary = loads(text)
    usage, stop = from_row(summary["usage"]), summary["stop"]
    check_usage(usage)
    expect(str, stop.get("stop_reason", ""), (reason := summary.get("reason")) or "")
    return usage, {name: stop[name] for name in ("stop_reason", "error") if name in stop}, reason


def _complete(span: Span, record: Record) -> None:
    """Work out what is not stored of a span, such as its total usage, after its children's."""
    if span.kind == "fork":
        span._entries.sort(key=lambda branch: int(branch.name))
    if span.kind == "human" and span._state == DONE and span.exception is None:
        expect(Decision, record.decisions[(span._question or {})["id"]])
    outcome.total(span)
    if span._state != DONE:  # a crash may have left it with no end
        ends = [entry.start + entry.seconds - span.start for entry in span._entries]
        span.seconds = max([span.seconds, *ends])
    if span.kind != "pattern":
        return
    if span._state == DONE:
        if span.exception is None:
            result = finish_result(span)
        else:
            result = PatternResult(ok=False, exception=span.exception)
        result.error = span.error
        check_result(result)
        outcome.conclude(span, result, record.id)
        return
    pending = outcome.open_questions(span, record.decisions)
    waits = [each for each in outcome.open_waits(span) if each.kind != "human"]
    why, reason = span.error or "It has not finished.", "running"
    if pending or waits:
        why, reason = outcome.waiting_text(pending, waits), "suspended"
    outcome.conclude(span, PatternResult(ok=False, error=why, stop_reason=reason), record.id)
    span._result.pending = pending


def _warn_once(warned: dict[int, object], value: object, key: str, is_lost: bool) -> None:
    """Warn of a value that cannot be kept whole: once, though many patterns may pass it on.

    `warned` has the values by id, and holds them so that no id is used again.
    """
    if id(value) not in warned:
        warned[id(value)] = value
        kept = "the repr" if is_lost else "the data, and not the whole,"
        # Only an outermost key that is a name is logged: any other may be a user's text.
        where, bracket, inside = key.partition("[")
        name = re.match(r"(\.\.\.\]\[)?'[A-Za-z_]\w*'\]", inside)
        key = where + bracket + (name[0] if name else bracket and "...]")
        kind = type(value).__name__
        logger().warning(f"The store keeps only {kept} of {key}", key=key, type=kind)
