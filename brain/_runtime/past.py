"""Matching what a resumed `run` body does now against what it did before.

A resume runs the body again from its top. Each step that it asks for is looked up here: a finished
one gives its recorded outcome, and an unfinished one goes on.

The rule: recorded work is never done twice, and never given to a step that it was not made for. If
the body takes another course than the record, the run stops.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from brain._values.plain import clip
from brain._values.span import ASIDES, DONE, HOOKED, OPEN, Span

# The `_match_key` of a model call that changed code made before it had reached all recorded steps.
# If that code is then refused, and the earlier code resumes the run, it must not get this reply.
_EARLY = "early"

# These kinds may be recorded long after the steps beside them, so their place says nothing.
_LATE = ("change", "spend")

# The choice in which earlier turns are summarised. The summary is stored, so a resume may skip it.
SUMMARISING = "summarise earlier turns"


class Diverged(Exception):
    """The body has left the recorded course."""


class Position(NamedTuple):
    """Where a body paused, so that a resume in this process can skip what came before.

    Attributes:
        made_by: The pattern and its attributes. If any has changed, the position is of no use.
        state: What the body gave to `Bookmark.at`.
        places: The places of the span's entries that are still to be reached.
        changes: What the body had done to the run's `state`, if anything.
        counts: This and the rest are the attributes of `Frame`, as they stood there.
    """

    made_by: list[object]
    state: Any
    places: list[int]
    changes: Any
    counts: dict[str, int]
    counted: dict[object, int]
    conversation: Any
    at_end: Any

    @staticmethod
    def identify(pattern: object) -> list[object]:
        return [pattern, *getattr(pattern, "__dict__", {}).values()]

    def is_for(self, pattern: object) -> bool:
        return list(map(id, self.made_by)) == list(map(id, self.identify(pattern)))


class Past:
    """The recorded entries of one span that this attempt has not reached yet.

    Most must come again in the same order. Some may come in any order, or not at all: model calls,
    which match by their place so that prompts can be edited; branches; choices; and work done in
    the user's own threads.

    No entry is ever taken out of the span, so an interrupt at any point leaves the record whole.

    Args:
        entries: The span's own list.
        places: The places in it of those that are still to be reached.
    """

    def __init__(self, entries: list[Span], places: Iterable[int]) -> None:
        self._entries = entries
        self._places = {entries[place]: place for place in places}
        self._ordered = deque(entry for entry in self._places if not entry._any_order)
        self._unordered: dict[tuple[str, str], deque[Span]] = {}
        for entry in self._places:
            if entry._any_order:
                self._unordered.setdefault(_group(entry), deque()).append(entry)
        self.reached: list[int] = []  # places, in the order that they were reached
        self.had_steps = has_steps(entries)

    def resume(self, span: Span, by_place: bool, own_thread: bool) -> Span | None:
        """The recorded span if it is finished, or `span` in its place. None if it is new work."""
        if (earlier := self._take(span, by_place, own_thread)) is None:
            return None
        self.reached.append(place := self._places.pop(earlier))
        self._entries[place] = span = _continued(span, earlier)
        return span

    def _take(self, span: Span, by_place: bool, own_thread: bool) -> Span | None:
        """The recorded entry that `span` matches: the next in order, or else any that may move."""
        any_order = by_place or span.kind == "choice"
        head = self._ordered[0] if self._ordered and not any_order else None
        alike = head is not None and (_kind(head), head.name) == (_kind(span), span.name)
        if head is not None and alike and _same_input(head, span):
            return self._ordered.popleft()
        group = self._unordered.get(_group(span), deque())
        for entry in group:
            if _same_input(entry, span):
                group.remove(entry)
                return entry
        if by_place and own_thread:
            first = next((each for each in group if each._match_key != _EARLY), None)
            if first is not None:
                group.remove(first)
                return first
            if _kind(span) == "model" and self._ordered:
                span._match_key = _EARLY
        if head is None or not own_thread:
            return None
        if alike and not _has_work(head):  # another input, but nothing done yet to contradict
            return self._ordered.popleft()
        raise Diverged(f"it now reaches {_label(span)} where the record has {_label(head)}")

    def unreached(self) -> list[int]:
        return list(self._places.values())

    def count_unreached(self) -> int:
        return len(self._places)

    def coming(self) -> Span | None:
        """The recorded entry that followed the one last reached, if it is still to come."""
        return next((entry for entry in self._after_last() if entry.kind not in ASIDES), None)

    def goes_on(self) -> bool:
        """Whether the record has anything beyond the point that the body has come to."""
        return bool(self._ordered) or any(entry.kind not in _LATE for entry in self._after_last())

    def has_steps_to_come(self) -> bool:
        """Whether the record has work that the body must yet reach."""
        return bool(self._ordered)

    def sleeps_here(self) -> list[Span]:
        """The sleeps between the last step reached and the next, or else any unfinished."""
        entries = (e for e in self._after_last("choice") if e.kind not in (*_LATE, "choice"))
        here = list(itertools.takewhile(lambda entry: entry.kind == "timer", entries))
        if here or self._ordered:
            return here
        return [e for e in self._places if e.kind == "timer" and e._state != DONE]

    def steering(self) -> list[Span]:
        """The readings of a user's messages that are still to come."""
        return list(self._unordered.get(("steering", "steering"), ()))

    def _after_last(self, but_for: str = "") -> Iterator[Span]:
        """The entries that are still to come, after the last step that was reached."""
        reached = ((n, self._entries[n]) for n in reversed(self.reached))
        late = *_LATE, but_for
        steps = (n for n, e in reached if e.kind not in late and not is_about_its_parent(e))
        last = next(steps, -1)
        return (entry for entry, place in self._places.items() if place > last)

    def is_untouched(self) -> bool:
        return not self.reached and len(self._places) == len(self._entries)

    def skipped(self) -> list[Span]:
        """The entries that a `Position` stands for."""
        return [entry for entry in self._entries if entry not in self._places]

    def first_unreached(self) -> Span | None:
        steps = (e for e in self._places if not (e.kind == "choice" and e.name == SUMMARISING))
        return next((step for step in steps if step.kind not in ASIDES), None)

    def make_rest_optional(self) -> None:
        while self._ordered:
            entry = self._ordered.popleft()
            self._unordered.setdefault(_group(entry), deque()).append(entry)

    def check_all_reached(self, error: BaseException | None = None) -> None:
        if self._ordered:
            how = "ends" if error is None else f"raises {clip(repr(error))}"
            raise Diverged(f"it now {how} before {_label(self._ordered[0])}")
        for entry in (e for b in self._places if b.kind == "branch" for e in b._entries):
            if entry._state == DONE or not entry._any_order:  # else `retry_failed` made it optional
                raise Diverged(f"it now ends without {_label(entry)}")


def is_about_its_parent(span: Span) -> bool:
    """Whether it is a question that a call's body does not ask: may it run, or has it run?"""
    return span.kind == "human" and span._any_order


def has_steps(entries: Iterable[Span]) -> bool:
    """Whether a body with these entries has anything to replay, and is not only plain code."""
    return any(entry.kind != "spend" and not is_about_its_parent(entry) for entry in entries)


def _continued(span: Span, earlier: Span) -> Span:
    """The span to go on with: `earlier` if that is finished, or else `span` with its progress.

    `earlier` is not changed, since the result of the earlier attempt still shows it.
    """
    # What branches gave is not recorded, and a question that has changed is asked again.
    is_asked_anew = span.kind == "human" and earlier._match_key != span._match_key
    if earlier._state == DONE and span.kind not in ("fork", "branch") and not is_asked_anew:
        return earlier
    span.start, span._occurrence, span.number = earlier.start, earlier._occurrence, earlier.number
    span._entries, span.seconds = [*earlier._entries], earlier.seconds
    span._own_usage, span.usage = earlier._own_usage, earlier.usage
    span._tries, span._bookmark, span._is_resumed = earlier._tries, earlier._bookmark, True
    span._notes, span._changes = earlier._notes, earlier._changes
    if earlier._entries or earlier._tries:  # a call that has begun goes on with or without hooks
        span.kind = earlier.kind
    if earlier._state != DONE:
        span._state = earlier._state
    has_same_fields = span._match_key is not None and span._match_key == earlier._match_key
    if span.kind == "human":
        span._question = earlier._question
    elif span.kind == "pattern" and has_same_fields:
        span.task = earlier.task  # the template was edited, and the work below is for the old text
    return span


def _group(span: Span) -> tuple[str, str]:
    return _kind(span), "" if _kind(span) == "model" else span.name


def _kind(span: Span) -> str:
    """Its kind, with or without hooks, since those may be added or removed while a run waits."""
    return HOOKED.get(span.kind, span.kind)


def _same_input(entry: Span, span: Span) -> bool:
    if entry._match_key is not None and span._match_key is not None:
        return entry._match_key == span._match_key
    return entry.task == span.task


def _has_work(span: Span) -> bool:
    """Whether anything at or below it has been done that another input would contradict."""
    if span.kind in ("human", *ASIDES) or (span.kind == "wait" and span._state != DONE):
        return False
    if span._state != OPEN and span.kind not in ("fork", "branch", "choice"):
        return True
    return any(_has_work(entry) for entry in span._entries)


def _label(span: Span) -> str:
    """What an error calls a step."""
    return {
        "fork": "a set of parallel branches",
        "timer": "a sleep",
        "wait": f"wait_for({span.name!r})",
        "once": f"once({span.name}) with arguments that hash to {span._match_key}",
    }.get(span.kind, f"the {span.kind} step {span.name!r} with {clip(span.task, 80)!r}")
