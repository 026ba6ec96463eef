"""Steering: what a user tells a run while it works, and which agents read it.

A message is an event with no name, so it is sent and stored as any other. Each reading of one is a
span, whose note `steering` has:

    id          that of the event
    nth         how often the agent had looked for messages before
    replies     how many replies its model had given before
    path        the place of each step from the outermost down to the agent
    is_taken    whether later agents are not to read it
    is_refused  whether it failed a `Guard`'s check, after which no agent reads it

The rule: a resume reads each message at the turn at which it was first read. One that no model has
replied to by the end of the run is named in the result.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from brain._runtime.events import emit
from brain._runtime.frame import Frame
from brain._runtime.record import STEERING, Record
from brain._runtime.result import PatternResult
from brain._runtime.work import Work
from brain._values.span import DONE, Span, is_race

Note = dict[str, Any]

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
    # A call that is on record, or away in a batch, was made without any message that came since.
    has_reply = coming and (coming._state == DONE or coming._entries or coming._notes.prompt)
    if not has_reply and len(due) == len(recorded) and _is_outermost(frame):
        record.read_inbox()
        due += _new_messages(frame, {"nth": nth, "is_taken": take})
    spans = [_read(frame, text, note) for text, note in due]
    return [span.task for span in spans if span.ok]


def _is_outermost(frame: Frame) -> bool:
    """Whether it is inside no other agent, and no tool, check or other callback."""
    return frame.span.kind == "pattern" and all(
        (above.span.kind in ("pattern", "fork", "branch") or is_race(above.span))
        and _LOOKS not in (above.counted or ())
        for above in frame.parent.upwards()
    )


def _new_messages(frame: Frame, note: Note) -> list[tuple[str, Note]]:
    if not (events := list(frame.run.record.events.get(STEERING, ()))):
        return []
    line = frame.line()
    note |= {"path": [above.place for above in line], "replies": _replies(frame.span)}
    with frame.run.lock:
        new = [e for e in events if _is_new(_readings(frame).get(e.id, {}), note["path"], line)]
    return [(event.value(), {**note, "id": event.id}) for event in new]


def _is_new(readings: dict[str, tuple[Note, Span]], path: list[str], line: list[Frame]) -> bool:
    """Whether the agent at the end of `line` is to read a message that has had these readings.

    It is not if another has taken it, unless that one has failed, or this one is in a branch or a
    try that the other is not in.
    """

    def is_beside(other: Note) -> bool:
        pairs = zip(line, path, other["path"], strict=False)
        own = next((above.span for above, mine, theirs in pairs if mine != theirs), None)
        return own is not None and (own.kind == "branch" or bool(own._notes.try_id))

    return path[-1] not in readings and not any(
        note.get("is_refused") or (note["is_taken"] and not (_has_failed(agent) or is_beside(note)))
        for note, agent in readings.values()
    )


def _has_failed(agent: Span) -> bool:
    result = agent._result
    return bool(result) and not result.ok and result.stop_reason not in ("suspended", "running")


def _replies(agent: Span) -> int:
    return sum(entry._reply is not None for entry in agent._entries)


def _readings(frame: Frame) -> dict[str, dict[str, tuple[Note, Span]]]:
    """Each reading's note and agent, by the message's id and then by the agent's place."""
    if frame.run.steering is None:
        frame.run.steering = {}
        for span, agent in _spans_in(frame.run.record.tree):
            note = _note_of(span)
            frame.run.steering.setdefault(note["id"], {})[note["path"][-1]] = note, agent
    return frame.run.steering


def _spans_in(tree: Span) -> Iterator[tuple[Span, Span]]:
    """The span of each reading, and of its agent."""
    return ((s, agent) for agent in tree._everything() for s in agent._entries if _note_of(s))


def _read(parent: Frame, text: str, note: Note) -> Span:
    """Record one reading. It fails if the message does not pass the checks of a `Guard` above."""
    span = parent.next("steering", "steering", text, note["id"], by_place=True)
    if span._state != DONE:
        with Work(parent, span) as frame:
            span._note(steering=note)
            checks = (passes for above in frame.line() for _, passes in above.screens)
            span.ok = all(passes(text, False) for passes in checks)
            if not span.ok:
                span.error = "A Guard refused it."
                span._note(steering=note | {"is_refused": True})
        if span.ok:
            emit(frame, "steered", text)
    with parent.run.lock:
        _readings(parent).setdefault(note["id"], {})[note["path"][-1]] = _note_of(span), parent.span
    return span


def _note_of(span: Span) -> Note:
    return span._notes.steering or {}


def with_unread(result: PatternResult, record: Record) -> PatternResult:
    """The result of a run, which if that is over now names the messages that no agent read."""
    events = record.events.get(STEERING, [])
    if events and (record.is_over or record.is_cancelled):
        notes = ((_note_of(span), agent) for span, agent in _spans_in(record.tree) if span.ok)
        read = {n["id"] for n, agent in notes if agent.ok or _replies(agent) > n["replies"]}
        if unread := [event.value() for event in events if event.id not in read]:
            given = result.metadata.get("warnings")
            warnings = [*given] if isinstance(given, list) else []
            new = (f"No agent read this message: {text}" for text in unread)
            warnings += [warning for warning in new if warning not in warnings]
            result.metadata = result.metadata | {"unread_steering": unread, "warnings": warnings}
    return result
