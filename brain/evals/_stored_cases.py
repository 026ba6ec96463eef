"""Cases from a store: the tasks that were really asked, and the answers that reviewers gave.

The rule: the store is only read. Nothing is created, and an older format stays as it is.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from brain._runtime.events import logger
from brain._runtime.record import Decision
from brain._values.messages import Message
from brain._values.plain import to_text
from brain._values.span import DONE
from brain._values.task import as_task, with_tags
from brain.errors import ConfigError, UnknownRunError
from brain.memory._timeline import KEPT
from brain.patterns import Runner
from brain.stores import Store, _run_tables, _turn_tables
from brain.stores._database import Database, database, from_key, is_sqlite_file
from brain.stores._store import LEASE
from brain.stores._stored_run import StoredRun

Parts = tuple[str, str | None, dict[str, str]]  # a case's task, right answer and metadata
_REFUSALS = "reject", "revise"


def is_store(source: object) -> bool:
    """Whether it is a `Store`, a `Runner`, a URL or the path of an SQLite file."""
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        return bool(re.match(r"[\w+]+://", path)) or is_sqlite_file(os.path.expanduser(path))
    return isinstance(source, Store | Runner)


def read_store(source: Any) -> list[Parts]:
    """The parts of a case for each run that a user asked for, oldest first."""
    runner = source if isinstance(source, Runner) else None
    place = source if runner is None else runner._store_for("load_cases")
    location = place._location if isinstance(place, Store) else place
    db, turns = (database(location, each.SCHEMA) for each in (_run_tables, _turn_tables))
    db.only_reads = turns.only_reads = True
    cases, later_turns = list[Parts](), 0
    with contextlib.closing(db), contextlib.closing(turns):
        for run, tags in _users_runs(db, runner) if db.exists() else ():
            if (task := _whole_task(run, turns)) is None:
                later_turns += 1
                continue
            about = {"run_id": run.id, "status": run.row.status, "runner": from_key(run.row.runner)}
            about |= {f"tag_{name}": value for name, value in sorted(tags.items())}
            cases.append((with_tags(task, tags), _reviewed_answer(run), about))
    if later_turns:
        logger().warning(
            f"{later_turns} of the runs in {db.name} were left out: a later turn of a conversation "
            "means nothing without the earlier ones"
        )
    if not cases:
        whose = "" if runner is None else f" of the Runner {runner._run_name!r}"
        raise ConfigError(
            f"The store {db.name} has no runs{whose} to make cases of. Measurements, forks and "
            "later turns of conversations do not count. Give the store that your Runner writes to."
        )
    return cases


def _users_runs(db: Database, runner: Any) -> Iterator[tuple[StoredRun, dict[str, str]]]:
    """Each run with its tags, apart from other Runners' runs, measurements and forks."""
    tables = _run_tables.Tables(db, LEASE)
    rows = [row for row, _ in tables.listed(None, {}, None, None, oldest_first=True)]
    rows = [row for row in rows if runner is None or from_key(row.runner) in ("", runner._run_name)]
    tags = tables.tags(rows)
    for row in rows:
        with contextlib.suppress(UnknownRunError):  # it was deleted meanwhile
            run = StoredRun(tables, row.id).read()
            # A run of an earlier release bears no name, so it goes by that of its pattern.
            is_wanted = runner is None or row.runner or runner._has_pattern_of(run)
            is_measured = run.batch_row and run.batch_row.is_measured
            if is_wanted and not (is_measured or run.origin.first_run):
                yield run, tags[row.key]


def _whole_task(run: StoredRun, turns: Database) -> str | None:
    """The run's task, after any system prompt that its client sent. None for a later turn."""
    opening, history = list[Message](), run.kwargs.get("history")
    if isinstance(history, dict) and KEPT in history:
        kept = _turn_tables.StoredTurns(turns)
        has_turns = turns.exists() and kept.get(None, [history[KEPT]])
        for turn in kept.history(history[KEPT]) if has_turns else ():  # the newest is first
            # A server keeps a client's system prompt as a message of the user's with no answer.
            if not turn.is_foreign or any(message.role != "user" for message in turn.messages):
                return None
            opening[:0] = turn.messages
    elif history or _follows_other_runs(run):
        return None
    if not opening:
        return run.task
    files = [file for each in (*opening, run.task) for file in getattr(each, "attachments", ())]
    return as_task("\n\n".join([*(message.text for message in opening), run.task]), files or None)


def _follows_other_runs(run: StoredRun) -> bool:
    """Whether a conversation that it took part in already had a turn from another run."""
    notes = [span._notes for span in run.tree._everything()]
    # `began` has one more than the number of the conversation's last turn, or 0 if it had none.
    ends = {end for note in notes for end in note.began.values()}
    if not ends:  # a queued run, or one of an earlier release, does not say which turn it is
        return run.kwargs.get("conversation") is not None
    after_own_turns = {number + 1 for note in notes for _, number in note.turns.values()}
    return bool(ends - after_own_turns - {0})


def _reviewed_answer(run: StoredRun) -> str | None:
    """The run's final answer, if the last reviewer to decide on that text approved or wrote it."""
    if run.row.status != "done" or run.root is None:
        return None
    # A tool's approval is a question with another name.
    asked = (span for span in run.tree._everything() if span.name == "question")
    made = (run.decisions.get(s._question["id"]) for s in asked if s._question and s._state == DONE)
    for decision in sorted(filter(None, made), key=lambda each: each.at, reverse=True):
        if decision.has_expired:
            continue
        if (given := _answer_in(decision)) is not None and to_text(given) == run.root.answer:
            return str.__str__(run.root.answer) or None
        is_refusal = _choice_in(decision) in _REFUSALS
        if is_refusal and to_text(decision.question["draft"]) == run.root.answer:
            break
    return None


def _choice_in(decision: Decision) -> Any:
    said = decision.answer
    return said.get("decision", said) if isinstance(said, dict) else said


def _answer_in(decision: Decision) -> Any:
    """The draft that was approved, the text of an edit, or else what the reviewer answered."""
    said, question, choice = decision.answer, decision.question, _choice_in(decision)
    if choice == "approve":
        return question["draft"]
    if choice == "edit" and isinstance(said, dict):
        return said.get(question.get("choices", {}).get("edit") or "text")
    return None if choice in _REFUSALS else choice
