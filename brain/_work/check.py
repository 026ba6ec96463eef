"""Trying today's code against the records of unfinished runs, as far as they go.

The rule: only bodies that a resume would enter again are entered. No step starts, and nothing is
written, since the record is not the store's own and memories are drafts.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from brain._runtime.dispatch import Resumption, go_on
from brain._runtime.frame import Frame
from brain._runtime.record import BatchRow
from brain._values.plain import error_text
from brain._values.secrets import masked
from brain._values.span import Span
from brain._work.worker import Context, context_of
from brain.errors import ChangedCodeError, UnknownRunError
from brain.stores._stored_run import StoredRun


class Stranded(NamedTuple):
    """A run that this code cannot go on with, and why."""

    id: str
    why: str


def stranded(runner: Any, context: Context | None) -> Iterator[Stranded]:
    tables = runner.store._tables
    for row in tables.unfinished(runner._run_name):
        run, lacks_context = StoredRun(tables, row.id), False
        try:
            if not _is_to_try(run.read(), runner):
                continue
            run.is_dry, run.may_start = True, _is_on_record
            run.batch_row = BatchRow(run.batch_row.batch if run.batch_row else "", is_measured=True)
            (own := runner._runner_of(run))._adopt(run, context_of(runner.store, run, context))
            lacks_context = run.had_context and run.context is None
            run.had_context &= not lacks_context  # its bodies may well do without
            if isinstance(cause := go_on(own, run, Resumption()).exception, ChangedCodeError):
                raise cause
        except UnknownRunError:
            continue  # it was deleted meanwhile
        except Exception as error:
            hint = " It had a context, and check() was given no context=." * lacks_context
            yield Stranded(row.id, masked(error_text(error)) + hint)


def _is_to_try(run: StoredRun, runner: Any) -> bool:
    """A run of an earlier release bears no name, so it goes by that of its pattern."""
    if run.root is None or run.is_over or run.final is not None:
        return False
    return bool(run.row.runner or runner._has_pattern_of(run))


def _is_on_record(parent: Frame, span: Span) -> bool:
    """Whether there is recorded work inside, and entering the span does nothing but replay that."""
    if span.kind == "tool":  # as a rule, a pattern that an agent has called
        return not span._tries and any(entry.kind == "pattern" for entry in span._entries)
    if span.kind == "human":  # only so far as to see that its decision still fits
        return span._is_resumed
    has_steps = any(entry.kind != "spend" for entry in span._entries)  # else it would pay again
    return span.kind == "change" or (span.kind in ("pattern", "choice") and has_steps)
