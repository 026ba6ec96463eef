"""What a run would have taken on its own: with no cache, and with no other runs to wait for."""

from __future__ import annotations

from collections.abc import Iterable

from brain._values.span import Span
from brain._values.usage import Usage, from_row, summed


def saved(trace: Span) -> Usage:
    """What its cached replies cost when they were made."""
    rows = (span.details.get("saved") for span in trace.walk() if span.details)
    return summed([from_row(row) for row in rows if row])


def seconds(trace: Span) -> float:
    """Its time, less that in which it did nothing but wait in a model's queue."""
    calls = [
        (span.start, (span.details or {}).get("queued", 0), span.start + span.seconds)
        for span in trace.walk()
        if not span.children
    ]
    busy = _covered((start, end) for start, _, end in calls)
    working = _covered((start + queued, end) for start, queued, end in calls)
    return max(0.0, trace.seconds - (busy - working))


def _covered(periods: Iterable[tuple[float, float]]) -> float:
    """Their length together, with overlaps counted once."""
    total = reached = 0.0
    for start, end in sorted(periods):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
