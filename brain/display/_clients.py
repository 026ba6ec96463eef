"""What the client of a served run is told when there is no answer, over HTTP or MCP.

A run's own error or question may hold anything, so the client gets a fixed text in its place.
"""

from __future__ import annotations

from typing import NamedTuple

from brain._runtime.events import logger
from brain._values import turn
from brain.patterns import PatternResult


class Failure(NamedTuple):
    status: int  # of HTTP
    code: str
    message: str


NOTES = {
    "suspended": turn.NOTES[turn.WAITING],
    "rejected": turn.NOTES[turn.REJECTED],
    "blocked": turn.NOTES[turn.FAILED],
}
_FAULT = Failure(500, "error", "The server could not answer.")
_FAILURES = {
    "budget": Failure(429, "insufficient_quota", "The budget for this request is used up."),
    "deadline": Failure(504, "deadline", "The time for this request is used up."),
    "cancelled": Failure(409, "cancelled", "The run was cancelled."),
}


def status_of(result: PatternResult) -> str:
    if result.ok:
        return "done"
    is_refused = result.stop_reason == "error" and result.exception is None
    return "blocked" if is_refused and result.metadata.get("violations") else result.stop_reason


def report_failed(result: PatternResult) -> Failure:
    """Log a failed run, and give what its client is told."""
    about = {"stop_reason": result.stop_reason, "error": result.exception}
    logger().warning("A served run failed", run_id=result.run_id, **about)
    return _naming(result.run_id, _FAILURES.get(result.stop_reason, _FAULT))


def report_raised(error: BaseException, run_id: str | None) -> Failure:
    """Likewise for an exception, which may come before there is a run."""
    logger().error("A served run raised", run_id=run_id, error=error)
    return _naming(run_id, _FAULT)


def _naming(run_id: str | None, failure: Failure) -> Failure:
    message = f"{failure.message} The run is {run_id}." if run_id else failure.message
    return failure._replace(message=message)
