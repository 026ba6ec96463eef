"""Steering: what a user tells a run while it works, and which agents read it.

A message is an event with no name, so it is sent and stored as any other. Each reading of one is a
span, whose note `steering` has:

    id        that of the event
    nth       how often the agent had looked for messages before
    reader    the agent's place in the run
    is_taken  whether later agents are not to read it
    tries     `[id, True]` for each try around the agent
    branches  the same for each parallel branch around it

The rule: a resume reads each message at the turn at which it was first read. One that no agent has
read by the end of the run is named in the result.
"""

from __future__ import annotations

from typing import Any

from brain._runtime.events import emit
from brain._runtime.frame import Frame
from brain._runtime.ledger import rival_tries
from brain._runtime.record import STEERING, Record
from brain._runtime.result import PatternResult
from brain._runtime.work import Work
from brain._values.span import DONE, Span

_LOOKS = "steering"  # what a frame counts each time that it looks for messages


def read_steering(frame: Frame, take: bool) -> list[str]:
    """The messages that this pattern has yet to read. Only an outermost agent gets any."""
    nth, record = frame.count(_LOOKS), frame.run.record
    if not (frame.span._is_resumed or record.events or record.store):
        return []
    with frame.run.lock:
        past = frame.recorded()
        recorded = past.steering() if past else []
        coming = past and past.first_unreached()
    due = [(span.task, note) for span in recorded if (note := _note_of(span))["nth"] <= nth]
    # A reply that is on record was made without any message that has come since.
    has_reply = coming and (coming._state == DONE or coming._entries)
    if not has_reply and len(due) == len(recorded) and _is_outermost(frame):
        record.read_inbox()
        due += _new_messages(frame, {"nth": nth, "is_taken": take})
    spans = [_read(frame, text, note) for text, note in due]
    return [span.task for span in spans if span.ok]


def _is_outermost(frame: Frame) -> bool:
    """Whether it is inside no other agent, and no tool, check or other callback."""
    return frame.span.kind == "pattern" and all(
        above.span.kind in ("pattern", "fork", "branch") and _LOOKS not in (above.counted or ())
        for above in frame.parent.upwards()
    )


def _new_messages(frame: Frame, note: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    if not (events := list(frame.run.record.events.get(STEERING, ()))):
        return []
    branches = (above for above in frame.line() if above.span.kind == "branch")
    note["reader"], note["tries"] = frame.place, [[each.id, True] for each in frame.scope.tries]
    note["branches"] = [[f"{each.parent.place} {each.span.name}", True] for each in branches]
    with frame.run.lock:
        new = [event for event in events if _is_new(_readings(frame).get(event.id, {}), note)]
    return [(event.value(), {**note, "id": event.id}) for event in new]


def _is_new(readings: dict[str, dict[str, Any]], own: dict[str, Any]) -> bool:
    """Whether nobody has taken the message, other than in another try or a parallel branch."""
    return own["reader"] not in readings and all(
        any(rival_tries(other[sides], own[sides]) for sides in ("branches", "tries"))
        for other in readings.values()
        if other["is_taken"]
    )


def _readings(frame: Frame) -> dict[str, dict[str, dict[str, Any]]]:
    """The notes of each message's readings, by its id and then by the reader."""
    if frame.run.steering is None:
        frame.run.steering = {}
        for note in filter(None, map(_note_of, frame.run.record.tree._everything())):
            frame.run.steering.setdefault(note["id"], {})[note["reader"]] = note
    return frame.run.steering


def _read(parent: Frame, text: str, note: dict[str, Any]) -> Span:
    """Record one reading. It fails if the message does not pass the checks of a `Guard` above."""
    span = parent.next("steering", "steering", text, note["id"], by_place=True)
    if span._state == DONE:
        return span
    with Work(parent, span) as frame:
        span._note(steering=note)
        with frame.run.lock:
            _readings(frame).setdefault(note["id"], {})[note["reader"]] = note
        checks = (passes for above in frame.line() for _, passes in above.screens)
        span.ok = all(passes(text, False) for passes in checks)
        span.error = None if span.ok else "A Guard refused it."
    if span.ok:
        emit(frame, "steered", text)
    return span


def _note_of(span: Span) -> dict[str, Any]:
    return span._notes.steering or {}


def with_unread(result: PatternResult, record: Record) -> PatternResult:
    """The result of a run, which if that is over now names the messages that no agent read."""
    events = record.events.get(STEERING, [])
    if events and (record.is_over or record.is_cancelled):
        read = {_note_of(span).get("id") for span in record.tree._everything() if span.ok}
        if unread := [event.value() for event in events if event.id not in read]:
            given = result.metadata.get("warnings")
            warnings = [*given] if isinstance(given, list) else []
            new = (f"No agent read this message: {text}" for text in unread)
            warnings += [warning for warning in new if warning not in warnings]
            result.metadata = result.metadata | {"unread_steering": unread, "warnings": warnings}
    return result
