"""Which recorded failures `retry_failed` tries again."""

from __future__ import annotations

from brain._values.span import DONE, HALTED, OPEN, RUNNING, Span


def reopen_failures(span: Span) -> list[Span]:
    """Mark as unfinished the failures that `span` ended on, and give the spans changed.

    A failure that later work was built on stays, since undoing it would undo that work too. So
    does a tool's that was put to a model, whether or not the model answered.
    """
    changed: list[Span] = []
    last_kind = span.bookmark = None
    for entry in reversed(span.entries):
        if entry.kind == "choice":  # the last ones led to the failure, so they are made again
            built_on = any(map(_has_success, entry.entries))
            failed = last_kind is None
        else:
            last_kind = last_kind or entry.kind
            failed = _failed(entry) and entry.kind == last_kind
            built_on = not failed or _has_success(entry)
        if failed:
            changed += reopen_failures(entry)
            if entry.kind == "fork" or (entry.state == DONE and entry.kind != "branch"):
                # If an earlier failure now goes well, the run may never come to this one.
                entry.loose = entry.kind == "choice" or (span.kind != "run" and not built_on)
                timed_out = (entry.details or {}).get("timed_out")  # it may have taken effect
                entry.state, entry.exception = RUNNING if timed_out else OPEN, None
                changed.append(entry)
        if built_on and span.kind != "fork":
            break
    return changed


def _has_success(span: Span) -> bool:
    """Whether anything at or below it worked, may have, or was put to a person."""
    worked = span.ok and span.kind != "choice"
    own = worked or span.kind == "human" or span.state in (RUNNING, HALTED)
    return own or any(_has_success(entry) for entry in span.entries)


def _failed(span: Span) -> bool:
    if span.kind == "fork":
        return any(_failed(branch) for branch in span.entries)
    if span.kind == "branch":
        return bool(span.entries) and _failed(span.entries[-1])
    if span.state == DONE and span.kind == "pattern" and span.value.stop_reason == "rejected":
        return False
    if span.state == DONE and span.details and "refused" in span.details:
        return bool(span.details["refused"] != "rejected")
    return not span.ok
