"""What a reviewer is shown of a run: the conversation, what has been done, and what is asked.

Values go to the page as text, since JavaScript would round a long number in what is approved.
"""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

from brain._runtime.ledger import (
    Ledger,
    entry_of,
    may_have_acted,
    outcome_questions,
    unknown_outcomes,
)
from brain._runtime.record import Decision
from brain._values.messages import Message, as_message
from brain._values.plain import digest, to_plain
from brain._values.span import DONE, Span
from brain._values.turn import KeptTurn
from brain.memory._storage import turns_in
from brain.memory._timeline import KEPT, written_in
from brain.stores import Store
from brain.stores._run_tables import Row
from brain.stores._stored_run import StoredRun

_MOST_TURNS = 200
_MOST_DONE = 1000
_LONGEST_RESULT = 2000
Json = dict[str, Any]


def version_of(row: Row) -> str:
    """It changes whenever the run is left, is sent something, or has worked for some seconds."""
    return digest(row.status, row.updated, row.mail, row.needs, row.why, row.owner)


def run_view(store: Store, run_id: str) -> Json:
    written: dict[int | None, float] = {}  # when each span was last stored

    def note_times(entry: Json) -> None:
        written.update((span.number, entry["at"]) for span, _ in entry.get("spans", ()))

    run = StoredRun(store._tables, run_id).read(note_times)
    result, ledger, row = run.result(), Ledger(run.tree), run.row
    is_at_work = row.status == "running" and not row.needs
    outcomes = outcome_questions(run.waits())
    happened = [*_effects(run, ledger, written), *map(_decision, run.decisions.values())]
    happened += ({"kind": "action", **action} for action in run.actions)
    happened.sort(key=lambda each: each["at"])
    has_ended = row.status in ("done", "cancelled") or (run.is_over and bool(ledger.given_up))
    is_stuck = not (run.pending() or is_at_work) and (row.needs or row.status == "stopped")
    return {
        **to_plain(store._info_of(run)),
        "version": version_of(row),
        "now": time.time(),
        "needs": row.needs,
        "conversation": conversation_of(store, run),
        "happened": to_plain(happened[-_MOST_DONE:]),
        "left_out": max(0, len(happened) - _MOST_DONE),
        "pending": [_question(each, each["id"] in outcomes) for each in run.pending()],
        "answer": result.answer if result.ok else "",
        "error": result.error or "",
        "can_retry": bool(is_stuck and (ledger.not_undone or not has_ended)),
        "can_dismiss": bool(is_stuck and row.needs),
        "trace": result._repr_html_(),
    }


def conversation_of(store: Store, run: StoredRun) -> list[Json]:
    """The latest turns before a run, and its own message. A gap has the role `left_out`."""
    turns = list(itertools.islice(_earlier_turns(store, run), _MOST_TURNS + 1))
    found = [_message(Message("user"), role="left_out")] * (len(turns) > _MOST_TURNS)
    for turn in reversed(turns[:_MOST_TURNS]):
        shown = turn.seen_within()
        said = (m for m in (shown.messages if shown else turn.messages[:1]) if m.role != "tool")
        found += (_message(m, is_foreign=turn.is_foreign) for m in said if m.text or m.attachments)
    files = getattr(run.task, "attachments", ())
    return [*found, _message(Message("user", str.__str__(run.task), attachments=files))]


def _earlier_turns(store: Store, run: StoredRun) -> Iterable[KeptTurn]:
    """Newest first. Those of a conversation that is kept in another store are not found."""
    history = run.kwargs.get("history")
    if isinstance(history, list):
        given = (each for each in reversed(history) if isinstance(each, Message | dict))
        return (KeptTurn((as_message(each, "history"),), is_foreign=True) for each in given)
    if isinstance(history, dict) and KEPT in history:
        return turns_in(store).history(history[KEPT])
    for _, (storage, number) in written_in(run.tree._everything())[:1]:
        turns = turns_in(store)
        if storage == turns.name and (conversation := turns.conversation_of(number)):
            return turns.newest_first(conversation, number)
    return ()


def _message(message: Message, **more: Any) -> Json:
    files = to_plain(message.attachments)
    return {"role": message.role, "text": message.text, "files": files, **more}


def _effects(run: StoredRun, ledger: Ledger, written: dict[int | None, float]) -> Iterator[Json]:
    """The calls that were started, and the steps of plain code that have succeeded."""
    unknown = set(unknown_outcomes(run.tree))
    always = [d for d in run.decisions.values() if _choice(d) == "always" and "tool" in d.question]
    for span in run.tree._everything():
        if not may_have_acted(span):
            continue
        entry, at = entry_of(span), written[span.number]
        outcome = "done" if span.ok else "failed" if span._state == DONE else "paused"
        if entry is not None and entry["id"] in ledger.taken_back:
            outcome = "undone"
        elif entry is not None and entry["id"] in ledger.not_undone:
            outcome = "not undone"
        elif span in unknown:
            outcome = "under way" if run.row.owner and not run.row.needs else "unknown"
        allowed = [d.by for d in always if d.question["tool"] == span.name and d.at < at]
        was_asked = any(each.kind == "human" for each in span._entries)
        yield {
            "kind": "effect",
            "at": at,
            "name": span.name,
            "fields": _fields(_arguments(span)),
            "outcome": outcome,
            "starts": span._tries,
            "result": ((span.answer if span.ok else span.error) or "")[:_LONGEST_RESULT],
            **({"allowed_by": allowed[0]} if allowed and not was_asked else {}),
        }


def _arguments(call: Span) -> Any:
    return call.kind == "tool" and (call._notes.arguments or json.loads(call.task))


def _choice(decision: Decision) -> str:
    is_choice = "choices" in decision.question and isinstance(decision.answer, dict)
    return str(decision.answer.get("decision")) if is_choice else ""


def _decision(decision: Decision) -> Json:
    question, choice = decision.question, _choice(decision)
    given = {**decision.answer} if choice else {"text": decision.answer}
    given.pop("decision", None)
    return {
        "kind": "decision",
        "at": decision.at,
        "by": decision.by,
        "choice": choice,
        "has_expired": decision.at >= question.get("expires_at", float("inf")),
        "changes": _fields(given.pop("arguments", None)),
        "text": "\n".join(map(_as_text, given.values())),
        "question": _question(question),
    }


def _question(question: Json, is_outcome: bool = False) -> Json:
    draft, default = question["draft"], question.get("default")
    return {
        **{
            name: question.get(name) for name in ("id", "question", "choices", "tool", "expires_at")
        },
        "is_outcome": is_outcome,
        "draft": _as_text(draft),
        "fields": _fields(draft),
        "default": _as_text(default.get("decision") if isinstance(default, dict) else default),
        "files": to_plain(question.get("attachments", [])),
    }


def _fields(value: Any) -> list[Json]:
    """A mapping's items. Each value is its own text if `is_text`, and else JSON."""
    plain = to_plain(value)
    return [
        {
            "name": name,
            "is_text": (is_text := isinstance(v, str)),
            "value": v if is_text else _json(v),
        }
        for name, v in (plain.items() if isinstance(plain, dict) else ())
    ]


def _as_text(value: Any) -> str:
    return value or "" if isinstance(value, str | None) else _json(to_plain(value))


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
