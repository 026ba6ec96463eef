"""Counting what a frame's calls cost, against every budget above it."""

from __future__ import annotations

import contextlib

from brain._runtime.frame import Frame, Scope
from brain._values.usage import Usage


def reserve(frame: Frame, call: Usage) -> None:
    """Count a call before it is made, or stop if a budget has no room for it."""
    for meter in frame.scope.meters:
        if meter.budget.key is not None:
            frame.check()
            settle, before = meter.hold(frame, call), frame.span._own_usage
            frame.to_settle += (lambda s=settle, b=before: s(frame.span._own_usage - b),)  # type: ignore[misc]
    with frame.run.lock, _shared_locks(frame.scope):
        frame.check()
        for meter in frame.scope.meters:
            if (refusal := meter.refusal(call)) is not None:
                raise meter.stop("budget", refusal)
        _spend(frame, call)


def charge(frame: Frame, cost: Usage) -> None:
    with frame.run.lock, _shared_locks(frame.scope):
        _spend(frame, cost)


def _spend(frame: Frame, cost: Usage) -> None:
    frame.span._own_usage += cost
    for meter in frame.scope.meters:
        meter.spent += cost


def _shared_locks(scope: Scope) -> contextlib.AbstractContextManager[object]:
    """Lock the meters that other runs add to as well, such as a batch's."""
    if not (locks := [m.shared_lock for m in scope.meters if m.shared_lock is not None]):
        return contextlib.nullcontext()
    with contextlib.ExitStack() as held:
        for lock in locks:
            held.enter_context(lock)
        return held.pop_all()
