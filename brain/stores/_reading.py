"""Putting a run's tree together from its journal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from brain._runtime import outcome
from brain._runtime.record import Record
from brain._values.result import PatternResult
from brain._values.span import DONE, Span
from brain.errors import StoreError
from brain.stores._entries import Entries, finish_result

Visit = Callable[[dict[str, Any]], None]


@contextlib.contextmanager
def reading(what: str, store: str) -> Iterator[None]:
    """Whatever is wrong with the stored data, the error is one that says where it is."""
    try:
        yield
    except Exception as error:
        raise StoreError(
            f"{what} in the store {store} is damaged ({error!r:.200}). "
            "Restore the store from a backup, or delete that from it."
        ) from error


def read_into(
    record: Record, entries: Entries, bodies: list[str], store: str, visit: Visit | None = None
) -> dict[int, int]:
    """Fill `record` from the entries, showing each to `visit`. Gives each span's parent."""
    spans: dict[int, Span] = {0: record.tree}
    parents: dict[int, int] = {}
    with reading(f"Run {record.id!r}", store):
        first = entries.read(bodies[0])
        record.task, record.kwargs = first["task"], first["kwargs"]
        for body in bodies[1:]:
            entry = entries.read(body)
            for span, parent in entry["spans"]:
                spans[span.number], parents[span.number] = span, parent
            Record.decide(record, entry["decisions"])
            if visit is not None:
                visit(entry)
        # Numbers rise in the order that spans were first written, so a parent's is the lower.
        for number in sorted(parents):
            if not parents[number] < number:
                raise ValueError(f"span {number} comes before its parent")
            spans[parents[number]].entries.append(spans[number])
        for number in sorted(parents, reverse=True):
            _settle(spans[number], record)
    return parents


def _settle(span: Span, record: Record) -> None:
    if span.kind == "fork":
        span.entries.sort(key=lambda branch: int(branch.name))
    outcome.total(span)
    if span.state != DONE:  # a crash may have left it with no end
        ends = [entry.start + entry.seconds - span.start for entry in span.entries]
        span.seconds = max([span.seconds, *ends])
    if span.kind != "pattern":
        return
    if span.state == DONE:
        raised = span.exception
        result = (
            finish_result(span) if raised is None else PatternResult(ok=False, exception=raised)
        )
        result.error = span.error
        outcome.conclude(span, result, record.id)
        return
    pending = outcome.open_questions(span, record.decisions)
    why = outcome.waiting_text(pending) if pending else span.error or "It has not finished."
    reason = "suspended" if pending else "running"
    outcome.conclude(span, PatternResult(ok=False, error=why, stop_reason=reason), record.id)
    span.value.pending = pending
