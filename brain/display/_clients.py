"""What the client of a served run is told when there is no answer, over HTTP or MCP.

A run's own error or question may hold private data. So the client gets a fixed text in its place,
and the failure goes to the server's log.
"""

from __future__ import annotations

from typing import NamedTuple

from brain._runtime.events import logger
from brain._runtime.result import is_blocked
from brain._values import turn
from brain.patterns import PatternResult


class Failure(NamedTuple):
    """An error that is safe to send to a client. `status` is an HTTP status code."""

    status: int
    code: str
    message: str


# By `status_of`: the outcomes that are no fault of the server, and what is sent as their answer.
_NOTES = {
    "suspended": turn.NOTES[turn.WAITING],
    "rejected": turn.NOTES[turn.REJECTED],
    "blocked": turn.NOTES[turn.FAILED],
}
_SERVER_ERROR = Failure(500, "error", "The server could not answer.")
_FAILURES = {
    "budget": Failure(429, "insufficient_quota", "The budget for this request is used up."),
    "deadline": Failure(504, "deadline", "The time for this request is used up."),
    "cancelled": Failure(409, "cancelled", "The run was cancelled."),
}


def status_of(result: PatternResult) -> str:
    """`done` if the run is ok, `blocked` if a guard refused it, and otherwise its stop reason."""
    return "done" if result.ok else "blocked" if is_blocked(result) else result.stop_reason


def note_for(result: PatternResult) -> str | None:
    """What is sent in place of an answer, if the run waits or was rejected or blocked."""
    if result.suspended and not result.pending:
        return turn.NOTES[turn.PAUSED]
    return _NOTES.get(status_of(result))


def failure_of(result: PatternResult) -> Failure:
    """What the client of a failed run is told."""
    return _with_run_id(result.run_id, _FAILURES.get(result.stop_reason, _SERVER_ERROR))


def report_failed(result: PatternResult) -> Failure:
    """Log a failed run, and return what its client is told."""
    about = {"stop_reason": result.stop_reason, "error": result.exception}
    logger().warning("A served run failed", run_id=result.run_id, **about)
    return failure_of(result)


def report_raised(error: BaseException, run_id: str | None) -> Failure:
    """Log an exception, and return what the client is told. There may be no run yet."""
    logger().error("A served run raised", run_id=run_id, error=error)
    return _with_run_id(run_id, _SERVER_ERROR)


def _with_run_id(run_id: str | None, failure: Failure) -> Failure:
    message = f"{failure.message} The run is {run_id}." if run_id else failure.message
    return failure._replace(message=message)
