"""What a reviewer is shown of a run: the conversation, what has been done, and what is asked.

Values go to the page as text, since JavaScript would round a long number in what is approved.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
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
from brain.errors import ConfigError, StoreError, UnknownRunError
from brain.memory._storage import turns_in
from brain.memory._timeline import KEPT, written_in
from brain.serving._http import Json
from brain.serving._messages import message_of
from brain.stores import Store
from brain.stores._needs import OUTCOME, has_failed_undo
from brain.stores._references import runs_with_turn
from brain.stores._run_tables import Row
from brain.stores._stored_run import StoredRun, Visit

_MOST_TURNS = 200
_MOST_TURNS_WITH_CALLS = 20  # the latest turns, whose runs are read for what they did
_MOST_DONE = 1000
_LONGEST_RESULT = 2000
# How the approval of a tool, and `HITL`, ask again after an edit that does not fit.
_EDIT_REFUSED = re.compile(r"^The edit (was not used|does not fit)", re.MULTILINE)


def version_of(row: Row) -> str:
    """It changes whenever the run is left, is sent something, or has worked for some seconds."""
    return digest(row.status, row.updated, row.mail, row.needs, row.why, row.owner)


def can_go_on(run: StoredRun) -> bool:
    """Whether to try it again would do anything."""
    if not run.is_over or run.is_cancelled:
        return run.final is None
    if run.row.status == "done":
        return False
    is_given_up = run.result().stop_reason == "rejected" or Ledger(run.tree).given_up
    return has_failed_undo(run) or not is_given_up


class RunView:
    """One run, read for a reviewer. `visit` is called with each entry of its journal.

    Attributes:
        damage: Why it cannot be read, if it cannot. `run` then has only its row.
    """

    def __init__(self, store: Store, run_id: str, visit: Visit | None = None) -> None:
        self._store, self._tables, self.damage, self._visit = store, store._tables, "", visit
        self._began: dict[int | None, float] = {}  # when each effect was first stored
        try:
            self.run = StoredRun(self._tables, run_id).read(self._note_times)
        except UnknownRunError:
            raise
        except StoreError as error:
            self.run, self.damage = StoredRun(self._tables, run_id), str(error)
            self.run.row = self._tables.get(run_id)  # which raises if the store itself has failed
        self._is_at_work = self._tables.is_worked_on(self.run.row)

    def _note_times(self, entry: Json) -> None:
        if self._visit is not None:
            self._visit(entry)
        for span, _ in entry.get("spans", ()):
            if may_have_acted(span):
                self._began.setdefault(span.number, entry["at"])

    @functools.cached_property
    def _refused(self) -> dict[str, Json]:
        return _refused_edits(self.run)

    @property
    def _goes_on_by_itself(self) -> bool:
        """Whether it only waits for an event or a worker, and is listed for a call in doubt."""
        row = self.run.row
        is_waiting = row.status in ("suspended", "queued") and not (row.why or self.run.pending())
        return is_waiting and row.needs == OUTCOME

    @property
    def is_ended_by_dismissal(self) -> bool:
        has_ended = self.run.is_over or self.run.is_cancelled or self.damage
        return not (has_ended or self._goes_on_by_itself)

    def for_page(self, is_ours: bool) -> Json:
        """`is_ours` says whether this server has the code to go on with it."""
        run, result, row = self.run, self.run.result(), self.run.row
        happened = [*self._of_earlier_turns(), *self._happened()]
        outcomes, refused = outcome_questions(run.waits()), self._refused
        pending = [
            _question(each, each["id"] in outcomes) | {"refused_edit": refused.get(each["id"])}
            for each in run.pending()
        ]
        is_moving = self._is_at_work or self._goes_on_by_itself or pending
        is_stuck = (row.needs or row.status == "stopped") and not (is_moving or self.damage)
        return {
            **to_plain(self._store._info_of(run)),
            "version": version_of(row),
            "now": time.time(),
            "needs": row.needs,
            "conversation": self.conversation(),
            "happened": to_plain(happened[-_MOST_DONE:]),
            "left_out": max(0, len(happened) - _MOST_DONE),
            "pending": pending,
            "answer": result.answer if result.ok else "",
            "error": self.damage or result.error or "",
            "other_runner": "" if is_ours else row.runner,
            "can_retry": bool(is_stuck and is_ours and can_go_on(run)),
            "dismissal_cancels": self.is_ended_by_dismissal,
            "trace": result._repr_html_(),
        }

    def conversation(self) -> list[Json]:
        """The latest turns before the run, and its own message. A gap has the role `left_out`."""
        turns = self._earlier_turns
        found = [_message(Message("user"), role="left_out")] * (len(turns) > _MOST_TURNS)
        for turn in reversed(turns[:_MOST_TURNS]):
            messages = shown.messages if (shown := turn.seen_within()) else turn.messages[:1]
            said = (m for m in messages if m.role != "tool" and (m.text or m.attachments))
            found += (_message(message, is_foreign=turn.is_foreign) for message in said)
        return [*found, _message(message_of(self.run.task))]

    @functools.cached_property
    def _earlier_turns(self) -> list[KeptTurn]:
        """Newest first. Those of a conversation that is kept in another store are not found."""
        history, found = self.run.kwargs.get("history"), iter(list[KeptTurn]())
        if isinstance(history, list):
            found = (KeptTurn((as_message(m, "history"),), is_foreign=True) for m in history[::-1])
        elif isinstance(history, dict) and isinstance(history.get(KEPT), str):
            found = turns_in(self._store).history(history[KEPT])
        elif written := written_in(self.run.tree._everything()):
            turns, (storage, number) = turns_in(self._store), written[0][1]
            if storage == turns.name and (conversation := turns.conversation_of(number)):
                found = turns.newest_first(conversation, number)
        with contextlib.suppress(ConfigError):  # `history=` may be a keyword of the user's own
            return list(itertools.islice(found, _MOST_TURNS + 1))
        return []

    def _of_earlier_turns(self) -> Iterator[Json]:
        """What their runs did, so that a refund which is asked for twice is seen to be."""
        seen = {self.run.id}
        for turn in reversed(self._earlier_turns[:_MOST_TURNS_WITH_CALLS]):
            for id in runs_with_turn(self._tables.db.query, turn.key) if turn.key else ():
                with contextlib.suppress(UnknownRunError):
                    view = None if id in seen else RunView(self._store, id)
                    if view and turn.key in dict(written_in(view.run.tree._everything())):
                        seen.add(id)
                        done = (each for each in view._happened() if not each.get("is_step"))
                        yield from ({**each, "earlier_run": id} for each in done)

    def _happened(self) -> list[Json]:
        run = self.run
        unused = {each["question"]["id"] for each in self._refused.values()}
        found = [*self._effects(), *({"kind": "action", **action} for action in run.actions)]
        found += (_decision(d) | {"was_refused": id in unused} for id, d in run.decisions.items())
        return sorted(found, key=lambda each: each["at"])

    def _effects(self) -> Iterator[Json]:
        """The calls that were started, and the steps of plain code that have succeeded."""
        run = self.run
        ledger, unknown = Ledger(run.tree), set(unknown_outcomes(run.tree))
        always = [d for d in run.decisions.values() if _choice(d) == "always"]
        for span in filter(may_have_acted, run.tree._everything()):
            entry, at = entry_of(span), self._began[span.number]
            outcome = "done" if span.ok else "failed" if span._state == DONE else "paused"
            if entry is not None and entry["id"] in ledger.taken_back:
                outcome = "undone"
            elif entry is not None and entry["id"] in ledger.not_undone:
                outcome = "not undone"
            elif span in unknown:
                outcome = "under way" if self._is_at_work and span._state != DONE else "unknown"
            allowed = [d.by for d in always if d.question.get("tool") == span.name and d.at < at]
            was_asked = any(each.kind == "human" for each in span._entries)
            arguments = span.kind == "tool" and (span._notes.arguments or json.loads(span.task))
            yield {
                "kind": "effect",
                "at": at,
                "name": span.name,
                "is_step": span.kind == "pattern",
                "fields": _fields(arguments),
                "outcome": outcome,
                "starts": span._tries,
                "result": ((span.answer if span.ok else span.error) or "")[:_LONGEST_RESULT],
                **({"allowed_by": allowed[0]} if allowed and not was_asked else {}),
            }


def _refused_edits(run: StoredRun) -> dict[str, Json]:
    """The edits that did not fit, each by the id of the question that was then asked again."""
    found = {}
    for span in run.tree._everything() if run.decisions else ():
        for first, again in itertools.pairwise(_questions_in(span._entries)):
            edit = run.decisions.get(first["id"])
            if edit and _choice(edit) == "edit" and _EDIT_REFUSED.search(again["question"]):
                found[again["id"]] = _decision(edit)
    return found


def _questions_in(spans: Iterable[Span]) -> Iterator[Json]:
    return (span._question for span in spans if span._question and "choices" in span._question)


def _message(message: Message, **more: Any) -> Json:
    files = to_plain(message.attachments)
    return {"role": message.role, "text": message.text, "files": files, **more}


def _choice(decision: Decision) -> str:
    is_choice = "choices" in decision.question and isinstance(decision.answer, dict)
    return str(decision.answer.get("decision")) if is_choice else ""


def _decision(decision: Decision) -> Json:
    choice = _choice(decision)
    given = {**decision.answer} if choice else {"text": decision.answer}
    given.pop("decision", None)
    return {
        "kind": "decision",
        "at": decision.at,
        "by": decision.by,
        "choice": choice,
        "has_expired": decision.has_expired,
        "changes": _fields(given.pop("arguments", None)),
        "text": "\n".join(map(_as_text, given.values())),
        "question": _question(decision.question),
    }


def _question(question: Json, is_outcome: bool = False) -> Json:
    draft, default, choices = question["draft"], question.get("default"), question.get("choices")
    return {
        **{name: question.get(name) for name in ("id", "question", "tool", "expires_at")},
        "choices": choices and list(choices.items()),  # as an object, "100" would follow "50"
        "is_outcome": is_outcome,
        "draft": _as_text(draft),
        "fields": _fields(draft),
        "default": _as_text(default["decision"] if choices and default else default),
        "files": to_plain(question.get("attachments", [])),
    }


def _fields(value: Any) -> list[Json]:
    """A mapping's items. Each value is its own text if `is_text`, and else JSON."""
    plain = to_plain(value)
    items = plain.items() if isinstance(plain, dict) else ()
    return [
        {"name": k, "is_text": isinstance(v, str), "value": v if isinstance(v, str) else _json(v)}
        for k, v in items
    ]


def _as_text(value: Any) -> str:
    return value or "" if isinstance(value, str | None) else _json(to_plain(value))


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
