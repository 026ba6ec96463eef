"""Putting a run's tree together from its journal."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from brain._runtime import result as outcome
from brain._runtime.record import BatchRow, Decision, Origin, Record
from brain._runtime.result import PatternResult
from brain._values.attachment import Attachment
from brain._values.span import DONE, Span
from brain._values.task import Task
from brain._values.usage import Usage, from_row
from brain.errors import StoreError
from brain.stores._codec import loads
from brain.stores._entries import Entries, finish_result
from brain.stores._validation import check_decision, check_result, check_span, check_usage, expect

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


def read_summary(text: str) -> tuple[Usage, dict[str, Any]]:
    """What a run had cost when it was last let go, and how it had stopped."""
    summary = loads(text)
    usage, stop = from_row(summary["usage"]), summary["stop"]
    check_usage(usage)
    expect(str, stop.get("stop_reason", ""))
    return usage, {name: stop[name] for name in ("stop_reason", "error") if name in stop}


def read_into(
    record: Record, entries: Entries, bodies: list[str], store: str, visit: Visit | None = None
) -> dict[int, int]:
    """Fill `record` from the entries, showing each to `visit`. Gives each span's parent."""
    spans: dict[int, Span] = {0: record.tree}
    parents: dict[int, int] = {}
    with reading(f"Run {record.id!r}", store):
        first = entries.read(bodies[0])
        record.task, record.kwargs = first["task"], first["kwargs"]
        record.format = first["format"]
        expect(int, record.format)
        record.origin = Origin(**first["origin"])
        record.batch_row = first["row"] and BatchRow(*first["row"])
        if first["with"] is not None:
            record.task = task = Task(record.task)
            task.value, task.attachments = first["with"][0], tuple(first["with"][1])
            expect(Attachment, *task.attachments)
        expect(str, record.task, *record.kwargs.keys())
        for entry in itertools.chain([first], map(entries.read, bodies[1:])):
            for span, parent in entry["spans"]:
                check_span(span)
                spans[span.number], parents[span.number] = span, parent
            for decision in entry["decisions"]:
                check_decision(decision)
            Record.decide(record, entry["decisions"])
            if visit is not None:
                visit(entry)
        record.had_context = entries.had_context
        # Numbers rise in the order that spans were first written, so a parent's is the lower.
        for number in sorted(parents):
            if not parents[number] < number:
                raise ValueError(f"span {number} comes before its parent")
            spans[parents[number]].entries.append(spans[number])
        for number in sorted(parents, reverse=True):
            _settle(spans[number], record)
        if any(span.kind != "pattern" for span in record.tree.entries):
            raise ValueError("its outermost span is not a pattern")
    return parents


def _settle(span: Span, record: Record) -> None:
    if span.kind == "fork":
        span.entries.sort(key=lambda branch: int(branch.name))
    if span.kind == "human" and span.state == DONE and span.exception is None:
        expect(Decision, record.decisions[span.value["id"]])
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
        check_result(result)
        outcome.conclude(span, result, record.id)
        return
    pending = outcome.open_questions(span, record.decisions)
    why = outcome.waiting_text(pending) if pending else span.error or "It has not finished."
    reason = "suspended" if pending else "running"
    outcome.conclude(span, PatternResult(ok=False, error=why, stop_reason=reason), record.id)
    span.value.pending = pending
