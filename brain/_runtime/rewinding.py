"""A run's record as it stood when one of its spans began."""

from __future__ import annotations

import attrs

from brain._runtime import result as outcome
from brain._runtime.events import logger
from brain._runtime.record import Record
from brain._values.checks import describe
from brain._values.span import DONE, NO_NOTES, OPEN, Span
from brain._values.usage import NOTHING
from brain.errors import ConfigError, WrongTypeError


def rewound(old: Record, at: Span | int, run_id: str | None) -> Record:
    """A new record with all that had finished before `at`. It takes the spans of `old`."""
    if not isinstance(at, Span) and type(at) is not int:
        raise WrongTypeError(f"at must be a span of the run's trace, got {describe(at)}.")
    line = _line_to(old.tree, at)
    if line is None:
        raise ConfigError(
            f"{at!r} is not a step of run {old.id!r}. Take one from store.load({old.id!r}).trace."
        )
    undone = _undone(old.tree)
    _cut(old.tree, line[1:], line[-1].start)
    undone -= _undone(old.tree)
    new = Record(run_id, old.task, old.kwargs)
    new.tree, new.format, new.had_context = old.tree, old.format, old.had_context
    new.origin, new.batch_row = attrs.evolve(old.origin, first_run=old.name), old.batch_row
    for span in new.tree._everything():
        span.number = None
        if span._notes.undo and span._notes.undo["id"] in undone:
            logger().warning(
                "The fork keeps a call that the first run went on to undo. "
                "To make it again, fork at that call",
                tool=span.name,
            )
        if span._question and span._state == DONE and span.exception is None:
            new.decisions[span._question["id"]] = old.decisions[span._question["id"]]
    return new


def _undone(tree: Span) -> set[str]:
    return {id for span in tree._everything() for id in span._notes.undone}


def _line_to(span: Span, at: Span | int) -> list[Span] | None:
    if span.number == at or (isinstance(at, Span) and _is_copy(span, at)):
        return [span]
    lines = (_line_to(entry, at) for entry in span._entries)
    return next(([span, *line] for line in lines if line), None)


def _is_copy(span: Span, at: Span) -> bool:
    alike = (span.number, span.kind, span.task) == (at.number, at.kind, at.task)
    return alike and abs(span.start - at.start) < 1e-5


def _cut(span: Span, line: list[Span], moment: float) -> None:
    """Make `span` unfinished. Along `line` the order decides what stays, and beside it the time."""
    kept = []
    for entry in span._entries:
        if line and entry is line[0]:
            if len(line) > 1 or span.kind == "fork":
                _cut(entry, line[1:], moment)
                kept.append(entry)
            if span.kind == "fork":
                continue
            break
        in_order = line and span.kind != "fork" and not entry._any_order
        if entry._state == DONE and (in_order or entry.start + entry.seconds <= moment + 2e-6):
            kept.append(entry)
        elif entry._entries or entry.kind == "branch":
            _cut(entry, [], moment)
            kept += [entry] if entry._entries or entry.kind == "branch" else []
    span._entries, span._state, span._tries, span._own_usage = kept, OPEN, 0, NOTHING
    span.ok, span.answer, span.error = False, "", None
    span._result = span._reply = span._question = span._returned = span.exception = None
    span._notes = NO_NOTES
    span.seconds = max(0.0, moment - span.start)
    outcome.total(span)
