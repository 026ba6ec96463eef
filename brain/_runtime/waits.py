"""What comes to a run from outside: an event, a time, or a user's message.

A wait is a span whose note `wait` has:

    until    when it ends by itself, as a Unix time, or None
    seconds  how long it was to last
    nth      for a sleep, how many its body had called before
    tries    `[id, whether it shares its calls]` for each try around it
    place    where it is in the run
    took     the id of the event that it has taken
    call     for a model call in a provider's batch, its id: see `models/_deferred.py`

The rule: what happened first counts, however late the run is resumed. An event that was sent after
a wait had timed out is left for a later wait.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from brain._runtime.budget import Pause
from brain._runtime.effects import replay
from brain._runtime.events import emit
from brain._runtime.frame import Frame, current_frame
from brain._runtime.ledger import rival_tries
from brain._runtime.past import Past
from brain._runtime.people import NO_DEFAULT
from brain._runtime.record import STEERING, Record, Sent
from brain._runtime.result import PatternResult, open_waits, waiting_text
from brain._runtime.threads import GRACE, Lingering
from brain._runtime.work import Work
from brain._values import checks
from brain._values.plain import snapshot, to_text
from brain._values.span import DONE, HALTED, Span, is_race
from brain.errors import ConfigError

_LONG = 1.0  # seconds from which a sleep gives up a worker's thread
# After a pause, a tool's body runs again from its top. So a tool that only polls keeps its thread.
_LONG_IN_AN_EFFECT = 600.0
_CALLS = ("model", "retrieval", "human")  # a resume makes these again as a whole


def wait_for(name: str, *, timeout: float | None = None, default: Any = NO_DEFAULT) -> Any:
    """Suspend the run until `runner.send(run_id, name, value)`, and return that value.

    An event that was sent early is kept. Each is taken once, in the order that they were sent. The
    plain code before it runs again, also in a tool, so put side effects there in `once`.

    While it waits, the run's result is `suspended`, with nothing in `pending`. Of an event and a
    timer in a `Race`, the earlier wins. A branch that waits goes on at once though its siblings
    still work, as does a question under a worker. Under `max_workers`, `max_threads` or a time
    limit of its own, it goes on only once they have finished or paused too, and so may lose a
    `Race`.

    Args:
        name: The event's name.
        timeout: The most seconds to wait, counted from when the run first came here.
        default: What to return after the timeout.

    Raises:
        TimeoutError: The time is up, and there is no default.
    """
    parent = current_frame()
    if parent is None or not parent.in_run:
        raise ConfigError("wait_for() suspends a run, so call it inside a pattern's run().")
    if timeout is None and default is not NO_DEFAULT:
        raise ConfigError("default= is what wait_for() gives after a timeout. Give timeout= too.")
    seconds = math.inf if timeout is None else checks.amount("timeout", timeout)
    span = parent.next("wait", checks.name("An event's name", name), "")
    if span._state != DONE:
        with Work(parent, span) as frame:
            until = _begin(frame, seconds)
            frame.run.record.read_inbox()
            _let_earlier_events_lead(frame)
            _wait(frame, until, lambda: _take_event(frame, until))
            if not has_event(span) and default is NO_DEFAULT:
                raise TimeoutError(f"No event {name!r} came within {seconds:g} seconds.")
            span.answer, span.ok = to_text(span._returned) if has_event(span) else "", True
        if has_event(span):
            emit(frame, "received", received_data(span))
    value = replay(parent, span)
    return value if has_event(span) or default is NO_DEFAULT else default


def sleep(parent: Frame, seconds: float) -> None:
    """Wait in the run's name. A resume waits only for what is left."""
    if not parent.in_run or any(above.span.kind in _CALLS for above in parent.upwards()):
        return parent.sleep(seconds)
    nth = parent.count("sleep")
    with parent.run.lock:
        earlier = parent.past and _recorded_sleep(parent.past, nth, seconds)
        has_passed = parent.past is not None and parent.past.has_steps_to_come()
        last = parent.span._entries[-1:]
        name = f"sleep {len(parent.span._entries)}"
    if not earlier and (seconds <= 0 or has_passed):
        return parent.sleep(min(seconds, _LONG))
    # Code that lacks a change must not pass over a sleep which that has added.
    is_added = any(each.kind == "change" and each._returned for each in last)
    may_be_left_out = earlier._any_order if earlier else not is_added
    span = parent.next("timer", earlier.name if earlier else name, "", by_place=may_be_left_out)
    if span._state == DONE:
        return None
    with Work(parent, span) as frame:
        until = _begin(frame, seconds, nth=nth)
        left = until - time.time()
        is_long = left > (_LONG_IN_AN_EFFECT if frame.in_effect else _LONG)
        if is_long and (span._state == HALTED or frame.run.record.frees_threads):
            _wait(frame, until, lambda: False)
        elif left > 0:
            frame.write(commit=left > _LONG)
            frame.sleep(left)
        elif span._state == HALTED:
            Lingering(frame).wait_for_turn(until)
        span.ok = True
    return None


def _recorded_sleep(past: Past, nth: int, seconds: float) -> Span | None:
    """Of the sleeps on record at this point: one as long, or else this one by count, or the first.

    The length may differ for the same sleep, as it does for one until a certain time.
    """
    notes = {span: span._notes.wait or {} for span in past.sleeps_here()}
    as_long = (span for span, note in notes.items() if note.get("seconds") == seconds)
    by_count = (span for span, note in notes.items() if note.get("nth") == nth)
    return next(itertools.chain(as_long, by_count, notes if seconds > 0 else ()), None)


def _begin(frame: Frame, seconds: float, **more: int) -> float:
    """Note when the wait ends, unless an earlier attempt has, and give that time."""
    span = frame.span
    if span._notes.wait is None:
        until = None if seconds == math.inf else time.time() + seconds
        tries = [[each.id, each.shares] for each in frame.scope.tries]
        note = {"until": until, "seconds": until and seconds, "tries": tries, "place": frame.place}
        span._note(wait=note | more)
    return _end_of(span)


def _end_of(wait: Span) -> float:
    until = (wait._notes.wait or {}).get("until")
    return math.inf if until is None else float(until)


def has_event(wait: Span) -> bool:
    """Whether the wait has taken an event."""
    return "took" in (wait._notes.wait or ())


def _wait(frame: Frame, until: float, has_come: Callable[[], bool]) -> None:
    """Return once it has come or the time is up, or else pause."""
    span, lingering = frame.span, Lingering(frame)
    while True:
        if is_late := time.time() >= until:  # so that all that was sent in time is seen
            frame.run.record.read_inbox()
        if has_come() or is_late:
            return lingering.end()
        span._state = HALTED
        if not lingering.goes_on(until):
            frame.run.record.wakes[span] = until
            emit(frame, "paused", paused_data(span))
            raise Pause(waiting_text([], [span]))


def _let_earlier_events_lead(frame: Frame) -> None:
    """In a race, give a rival a moment to win with what came before this wait's own event."""
    span = frame.span
    if not any(is_race(above.span) for above in frame.upwards()):
        return
    with frame.run.lock:
        names = [name for name in [*frame.run.record.events] if name != STEERING]
        firsts = {name: _next_event(frame, span, name) for name in names}
    own, lingering, give_up = firsts.get(span.name), Lingering(frame), time.monotonic() + GRACE
    lingering.wait_for_turn(min(own.at if own else math.inf, _end_of(span)))
    if own and any(event and event.at < own.at for event in firsts.values()):
        while lingering.others_work() and time.monotonic() < give_up:
            frame.sleep(0.002)


def paused_data(wait: Span) -> dict[str, Any]:
    """The data of a `paused` event."""
    until = (wait._notes.wait or {}).get("until")
    return {"name": wait.name if wait.kind == "wait" else None, "until": until}


def received_data(wait: Span) -> dict[str, Any]:
    """The data of a `received` event."""
    return {"name": wait.name, "value": snapshot(wait._returned)}


def _take_event(frame: Frame, until: float) -> bool:
    span, run = frame.span, frame.run
    with run.lock:
        frame.check(in_flight=True)  # a branch that has lost its race takes nothing
        event = _next_event(frame, span, span.name)
        if event is None or event.at > until:
            return False
        span._note(wait=(note := {**(span._notes.wait or {}), "took": event.id}))
        _takers(frame).setdefault(event.id, {})[note["place"]] = note["tries"]
    span._returned = event.value()
    return True


def _next_event(frame: Frame, wait: Span, name: str) -> Sent | None:
    """The first event that no other wait has taken, but for one in another try of the same task."""
    takers, note = _takers(frame), wait._notes.wait or {}
    for event in frame.run.record.events.get(name, ()):
        others = (tries for at, tries in takers.get(event.id, {}).items() if at != note["place"])
        if all(rival_tries(tries, note["tries"]) for tries in others):
            return event
    return None


def _takers(frame: Frame) -> dict[str, dict[str, Any]]:
    """For each event that was taken, the tries around each wait that has it, by its place."""
    run = frame.run
    if run.takers is None:
        run.takers, spans = {}, list(run.record.tree._everything())
        given_back = {place for span in spans for place in span._notes.given_back}
        for note in (span._notes.wait or {} for span in spans if has_event(span)):
            if note["place"] not in given_back:
                run.takers.setdefault(note["took"], {})[note["place"]] = note["tries"]
    return run.takers


def woken_at(frame: Frame, branch: Span) -> float:
    """When the first thing happened that a paused branch waits for. Infinity if none has."""
    times, decisions = [math.inf], frame.run.record.decisions
    with frame.run.lock:
        for span in open_waits(branch):
            if question := span._question:
                times.append(question.get("expires_at", math.inf))
                times += [decisions[question["id"]].at] if question["id"] in decisions else []
            elif span._notes.wait:
                event = _next_event(frame, span, span.name) if span.kind == "wait" else None
                times += [_end_of(span), event.at if event else math.inf]
    return min(times) if min(times) <= time.time() else math.inf


def give_back_events(race: Frame, losers: list[Span]) -> None:
    """Leave for later waits the events that a race's losers took and had not yet acted on."""
    with race.run.lock:
        notes = [span._notes.wait or {} for each in losers for span in _unused_events(each)]
        if notes:
            race.span._note(given_back=[note["place"] for note in notes])
        for note in notes:
            _takers(race).get(note["took"], {}).pop(note["place"], None)


def _unused_events(loser: Span) -> Iterator[Span]:
    """A loser that has failed by itself keeps its events, or it would fail on them for ever."""
    spans = list(loser._everything())
    result = next((span._result for span in spans if span.kind == "pattern"), None)
    if result is None or result.ok or result.stop_reason in ("cancelled", "suspended"):
        for place, span in enumerate(spans):
            if has_event(span) and not any(later._tries for later in spans[place:]):
                yield span


# Steering: what a user tells a run while it works, and which agents read it.
#
# A message is an event with no name, so it is sent and stored as any other. Each reading of one is
# a span, whose note `steering` has:
#
#     id          that of the event
#     nth         how often the agent had looked for messages before
#     replies     how many replies its model had given before
#     path        the place of each step from the outermost down to the agent
#     is_taken    whether later agents are not to read it
#     is_refused  whether it failed a `Guard`'s check, after which no agent reads it
#
# The rule: a resume reads each message at the turn at which it was first read. One that no model
# has replied to by the end of the run is named in the result.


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
