"""Making finished work unfinished again: for `Runner.fork`, and for `retry_failed`.

The rule: work that stays finished never depends on work that is to be done again.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from brain._runtime import result as outcome
from brain._runtime.ledger import Ledger, entry_of
from brain._runtime.record import Record
from brain._values.checks import wrong_type
from brain._values.span import ASIDES, DONE, HALTED, OPEN, RUNNING, Notes, Span
from brain._values.usage import NOTHING
from brain.errors import ConfigError


def rewound(old: Record, at: Span | int, run_id: str | None) -> Record:
    """A new record with all that had finished before `at`. It uses up the spans of `old`."""
    if not isinstance(at, Span) and type(at) is not int:
        raise wrong_type("at must be a span of the run's trace", at)
    path = _path_to(old.tree, at)
    if path is None:
        raise ConfigError(
            f"{at!r} is not a step of run {old.id!r}. Take one from store.load({old.id!r}).trace."
        )
    first = Ledger(old.tree)
    _cut(old.tree, path[1:], path[-1].start)
    _inherit_calls(old, first)
    new = Record(run_id, old.task, old.kwargs)
    new.tree, new.format, new.had_context = old.tree, old.format, old.had_context
    new.origin, new.batch_row = attrs.evolve(old.origin, first_run=old.name), old.batch_row
    for span in new.tree._everything():
        span.number = None
        if span._question and span._state == DONE and span.exception is None:
            new.decisions[span._question["id"]] = old.decisions[span._question["id"]]
    return new


def _inherit_calls(old: Record, first: Ledger) -> None:
    """Mark the calls that a fork keeps as the first run's. Refuse to build on one that it undid."""
    kept = Ledger(old.tree)
    for span in old.tree._everything():
        if span._notes.undo is None or (entry := entry_of(span)) is None:
            continue
        span._note(inherited=span._notes.inherited or old.id)
        if entry["id"] in first.undone and entry["id"] not in kept.undone:
            if kept.is_needed(kept.effects[entry["id"]]):
                raise ConfigError(
                    f"A fork there would keep a call of {span.name} that run {old.id!r} went on to "
                    f"undo. To make it again, fork at that call, with at={span.number}, or earlier."
                )
            span._note(undone=[entry["id"]])


def check_inherited(fork: Record, read: Callable[[str], Record | None]) -> None:
    """Refuse to go on with a fork that rests on a call which its maker has since undone."""
    if fork.is_over or fork.is_cancelled or not (fork.root and fork.root._notes.has_sagas):
        return
    own, ledgers = Ledger(fork.tree), dict[str, Ledger | None]()
    for span in fork.tree._everything():
        if not (maker := span._notes.inherited) or (entry := entry_of(span)) is None:
            continue
        if maker not in ledgers:
            ledgers[maker] = Ledger(first.tree) if (first := read(maker)) else None
        is_undone = (theirs := ledgers[maker]) and entry["id"] in theirs.undone
        if is_undone and entry["id"] not in own.undone and own.is_needed(own.effects[entry["id"]]):
            raise ConfigError(
                f"Run {fork.id!r} keeps a call of {span.name} that run {maker!r} has since undone, "
                "so it cannot go on. Cancel it, and fork that run at that call or earlier."
            )


def _path_to(span: Span, at: Span | int) -> list[Span] | None:
    if span.number == at or (isinstance(at, Span) and _is_same_step(span, at)):
        return [span]
    paths = (_path_to(entry, at) for entry in span._entries)
    return next(([span, *path] for path in paths if path), None)


def _is_same_step(span: Span, at: Span) -> bool:
    alike = (span.number, span.kind, span.task) == (at.number, at.kind, at.task)
    return alike and abs(span.start - at.start) < 1e-5


def _cut(span: Span, path: list[Span], moment: float) -> None:
    """Make `span` unfinished, as it was at `moment`. `path` leads from it to the step to cut at.

    Keep earlier siblings, and parallel work that had finished.
    """
    kept = []
    for entry in span._entries:
        if entry.kind == "undo" and entry.start + entry.seconds > moment:
            break  # half an undoing is no use, since a fork undoes none of the calls that it keeps
        if path and entry is path[0]:
            if len(path) > 1 or span.kind == "fork":
                _cut(entry, path[1:], moment)
                kept.append(entry)
            if span.kind == "fork":
                continue
            break
        in_order = path and span.kind != "fork" and not entry._any_order
        if entry._state == DONE and (in_order or entry.start + entry.seconds <= moment + 2e-6):
            kept.append(entry)
        elif entry.kind == "branch" or (entry._entries and entry.start <= moment):
            _cut(entry, [], moment)
            kept += [entry] if entry._entries or entry.kind == "branch" else []
    span._entries, span._state, span._tries, span._own_usage = kept, OPEN, 0, NOTHING
    span.ok, span.answer, span.error = False, "", None
    span._result = span._reply = span._question = span._returned = span.exception = None
    notes = span._notes
    span._notes = Notes(try_id=notes.try_id, owes_undo=notes.owes_undo, has_sagas=notes.has_sagas)
    span.seconds = max(0.0, moment - span.start)
    outcome.total(span)


def reopen_failures(span: Span, ledger: Ledger | None = None) -> list[Span]:
    """Mark as unfinished the failures that `span` ended on, and give the spans changed.

    A failure that later work was built on stays, since to try it again would undo that work too.
    So does a tool's failure that a model was told of, whether or not the model answered.
    """
    if span.kind == "run" and any(root._notes.has_sagas for root in span._entries):
        ledger = Ledger(span)
    changed: list[Span] = []
    last_kind = span._bookmark = None
    for entry in reversed(_steps_in(span)):
        if entry.kind == "undo":  # work that was undone is never gone on with
            failed, built_on = not entry.ok, True
        elif entry.kind == "choice":  # the last ones led to the failure, so they are made again
            built_on = any(map(_has_success, entry._entries))
            failed = last_kind is None
        else:
            last_kind = last_kind or entry.kind
            failed = _failed(entry) and entry.kind == last_kind
            built_on = not failed or _has_success(entry)
        if failed and not (ledger and _has_lost_a_call(entry, ledger)):
            changed += reopen_failures(entry, ledger)
            if entry.kind == "fork" or (entry._state == DONE and entry.kind != "branch"):
                # If an earlier failure now goes well, the run may never come to this one.
                is_optional = span.kind != "run" and not built_on
                entry._any_order = is_optional or entry.kind in ("choice", "undo")
                timed_out = entry._notes.timed_out  # it may have taken effect
                entry._state, entry.exception = RUNNING if timed_out else OPEN, None
                if entry.kind == "wait":  # it gets its whole time again
                    entry._note(wait=None)
                changed.append(entry)
        if built_on and span.kind not in ("fork", "undo"):
            break
    return changed


def _has_lost_a_call(work: Span, ledger: Ledger) -> bool:
    """Whether it is a try that rests on an effect which another try's Saga has undone."""
    own = work._notes.try_id
    for entry, effect in ledger.calls_in(work) if own else ():
        tries = [id for id, _ in entry["tries"]]
        if effect.id in ledger.undone and entry["call"] not in ledger.given_up:
            inner = tries[tries.index(own) + 1 :] if own in tries else ()
            if not any(map(ledger.is_abandoned, inner)):
                return True
    return False


def _steps_in(span: Span) -> list[Span]:
    return [entry for entry in span._entries if entry.kind not in ASIDES]


def _has_success(span: Span) -> bool:
    """Whether anything at or below it worked, may have, or was put to a person."""
    worked = span.ok and span.kind != "choice"
    own = worked or span.kind in ("human", "undo") or span._state in (RUNNING, HALTED)
    return own or any(_has_success(entry) for entry in _steps_in(span))


def _failed(span: Span) -> bool:
    if span.kind == "fork":
        return any(_failed(branch) for branch in span._entries)
    if span.kind == "branch":
        return any(map(_failed, _steps_in(span)[-1:]))
    if span._state == DONE and span.kind == "pattern" and span._result.stop_reason == "rejected":
        return any(each.kind == "undo" and not each.ok for each in span._everything())
    if span._state == DONE and span._notes.refused:
        return span._notes.refused != "rejected"
    return not span.ok
