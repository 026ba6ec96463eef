"""What a run needs a person for. It is kept in the column `needs` of `brain_runs`.

| needs    | the run                                                                         |
|----------|---------------------------------------------------------------------------------|
| question | has an open question                                                            |
| outcome  | has an effect that began, and may or may not have happened                      |
| failure  | has failed, crashed or been set aside, or has ended early with effects standing |
| unsorted | has yet to be looked at: cancelled, released with no outcome, or of format 1-4  |

The rule: work that was begun is finished, undone or shown. A run's owner sets the column on leaving
the run, and `_queries.sort_out` does so where no owner could.
"""

from __future__ import annotations

from collections.abc import Container

from brain._runtime.ledger import Ledger, has_acted, outcome_questions, unknown_outcomes
from brain._runtime.record import Record
from brain._runtime.result import PatternResult, is_blocked, is_rejection
from brain._values.span import Span

NEEDS = QUESTION, OUTCOME, FAILURE = "question", "outcome", "failure"


def asks_for(run: Record, besides: Container[str] = ()) -> str:
    """What its open questions need a person for, or "" if it has none `besides` these."""
    waits = run.waits()
    ids = (wait._question["id"] for wait in waits if wait._question)
    left = {id for id in ids if id not in run.decisions and id not in besides}
    return OUTCOME if left & outcome_questions(waits) else QUESTION if left else ""


def needs_of(run: Record, status: str, result: PatternResult | None, is_stuck: bool = False) -> str:
    """What it needs once it is left with this status and result.

    `is_stuck` says that it waits for something which may never come, such as other code.
    """
    if status in ("suspended", "queued") and (asked := asks_for(run)):
        return asked
    if run.root and (status != "done" or run.root.usage.tool_calls) and calls_in_doubt(run):
        return OUTCOME
    return FAILURE if is_stuck or has_failed_undo(run) or _went_wrong(run, status, result) else ""


def calls_in_doubt(run: Record) -> list[Span]:
    """Its calls of unknown outcome that no reviewer has dismissed."""
    dismissed = {number for action in run.actions for number in action.get("calls", ())}
    return [call for call in unknown_outcomes(run.tree) if call.number not in dismissed]


def has_failed_undo(run: Record) -> bool:
    return bool(run.root and run.root._notes.has_sagas and Ledger(run.tree).not_undone)


def is_dismissed(run: Record) -> bool:
    return any(action["action"] == "dismiss" for action in run.actions)


def _went_wrong(run: Record, status: str, result: PatternResult | None) -> bool:
    """A run that was refused or stopped has only if it leaves something half done."""
    reason = result and result.stop_reason
    if status == "cancelled":
        return not is_dismissed(run) and has_acted(run.tree, surely=True)
    if status == "stopped" and reason != "cancelled":  # by a limit, and not by its own caller
        return bool(run.decisions) or has_acted(run.tree)
    if status == "stopped" or (status == "failed" and result and is_blocked(result)):
        return has_acted(run.tree, surely=True)
    if status == "failed" and reason == "rejected":
        return not _was_seen_whole(run) and has_acted(run.tree, surely=True)
    return status in ("failed", "running")


def _was_seen_whole(run: Record) -> bool:
    """Whether a person turned it down, and nothing else failed that they could not have known."""
    errors = (span.exception for span in run.tree._everything() if span.exception is not None)
    return all(map(is_rejection, errors)) and not any(d.has_expired for d in run.decisions.values())
