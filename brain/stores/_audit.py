"""Who decided what, and which tools ran, read off a run's journal."""

from __future__ import annotations

import datetime
import json
from typing import Any

from brain._runtime.record import Decision
from brain._values.plain import to_plain
from brain._values.span import DONE, HALTED, RUNNING, Span


def moment(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC)


class Audit:
    """Collects the events of each entry that it is shown."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._calls: dict[int | None, tuple[int, dict[str, Any]]] = {}

    def __call__(self, entry: dict[str, Any]) -> None:
        self.events += [_decision(decision) for decision in entry["decisions"]]
        for span, _ in entry["spans"]:
            if span.kind == "tool" and span.state in (RUNNING, HALTED, DONE):
                self._tool(span, entry["at"])

    def _tool(self, span: Span, at: float) -> None:
        details = span.details or {}
        tries, event = self._calls.get(span.number, (0, {}))
        # A call that goes on after a pause is the same call. One that is tried again is another.
        same_try = event.get("outcome") == "unknown" and tries == span.tries
        if "refused" in details or not (same_try or event.get("outcome") == "paused"):
            event = {"event": "tool", "at": moment(at).isoformat(), "tool": span.name}
            self.events.append(event)
        self._calls[span.number] = span.tries, event
        event["arguments"] = details.get("arguments", json.loads(span.task))
        event["outcome"] = _outcome(span, details)


def _outcome(span: Span, details: dict[str, Any]) -> str:
    if span.state != DONE:
        return "paused" if span.state == HALTED else "unknown"
    if details.get("timed_out"):
        return "unknown"
    if span.ok:
        return "ran"
    return str(details.get("refused") or ("failed" if span.own.tool_calls else "invalid"))


def _decision(decision: Decision) -> dict[str, Any]:
    question = decision.question
    answer = decision.answer if "choices" in question else {"decision": decision.answer}
    event: dict[str, Any] = {
        "event": "decision",
        "at": moment(decision.at).isoformat(),
        "by": decision.by,
    }
    event |= {name: question[name] for name in ("id", "question", "draft")}
    if decision.at >= question.get("expires_at", float("inf")):
        event["expired"] = True
    return to_plain({**event, **answer, **event})  # type: ignore[no-any-return]
