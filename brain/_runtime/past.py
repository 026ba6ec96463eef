"""Matching what a resumed `run` body does now against what it did before."""

from __future__ import annotations

from collections import deque

from brain._values.plain import clip
from brain._values.span import DONE, HALTED, OPEN, RUNNING, Span

# Marks a model call that changed code made ahead of recorded work. If that code then proves to
# have left the course, the earlier code must not get this reply for a call of its own.
_EARLY = "early"


class Diverged(Exception):
    """The body has left the recorded course."""


class Past:
    """The recorded entries of one span that this attempt has not reached yet.

    Most must come again in the same order. Loose ones need not: model calls, which match by
    their place so that prompts can be edited; branches; and work done in the user's own threads.
    """

    def __init__(self, entries: list[Span]) -> None:
        self._entries = entries
        self._ordered = deque(entry for entry in entries if not entry.loose)
        self._loose: dict[tuple[str, str], deque[Span]] = {}
        for entry in entries:
            if entry.loose:
                self._loose.setdefault(_group(entry), deque()).append(entry)

    def take(self, span: Span, by_place: bool, own_thread: bool) -> Span | None:
        """The recorded twin of `span`, or None if it is new work."""
        head = self._ordered[0] if self._ordered and not by_place else None
        alike = head is not None and (head.kind, head.name) == (span.kind, span.name)
        if head is not None and alike and _same_input(head, span):
            return self._ordered.popleft()
        group = self._loose.get(_group(span), deque())
        for entry in group:
            if _same_input(entry, span):
                group.remove(entry)
                return entry
        if by_place and own_thread:
            if (twin := next((each for each in group if each.basis != _EARLY), None)) is not None:
                group.remove(twin)
                return twin
            if span.kind == "model" and self._ordered:
                span.basis = _EARLY
        if head is None or not own_thread:
            return None
        if alike and not _has_work(head):  # another input, but nothing done yet to contradict
            return self._ordered.popleft()
        raise Diverged(f"it now reaches {_label(span)} where the record has {_label(head)}")

    def excuse(self) -> None:
        """What is left need not be reached."""
        while self._ordered:
            entry = self._ordered.popleft()
            self._loose.setdefault(_group(entry), deque()).append(entry)

    def check_all_reached(self, error: BaseException | None = None) -> None:
        if self._ordered:
            how = "ends" if error is None else f"raises {clip(repr(error))}"
            raise Diverged(f"it now {how} before {_label(self._ordered[0])}")
        for (kind, _), group in self._loose.items():
            if kind == "branch" and group and group[0].entries:
                raise Diverged(f"it now ends without {_label(group[0].entries[0])}")

    def unreached(self) -> list[Span]:
        left = {*self._ordered, *(entry for group in self._loose.values() for entry in group)}
        return [entry for entry in self._entries if entry in left] if left else []


def continued(span: Span, twin: Span) -> Span:
    """The recorded twin if it is finished, or else `span`, made to go on from it."""
    if twin.state == DONE and _replays(twin, span):
        return twin
    span.start, span.occurrence, span.number = twin.start, twin.occurrence, twin.number
    span.entries, span.own, span.usage = twin.entries, twin.own, twin.usage
    span.tries, span.details = twin.tries, twin.details
    if twin.state != DONE:
        span.state = twin.state
    if span.kind == "human":
        span.value = twin.value
    elif span.kind == "pattern" and span.basis is not None and span.basis == twin.basis:
        span.task = twin.task  # the template was edited, and the work below is for the old text
    return span


def _replays(twin: Span, span: Span) -> bool:
    """What branches gave is not recorded, and a question that has changed is asked again."""
    return twin.basis == span.basis if span.kind == "human" else span.kind not in ("fork", "branch")


def _group(span: Span) -> tuple[str, str]:
    return span.kind, "" if span.kind == "model" else span.name


def _same_input(entry: Span, span: Span) -> bool:
    if entry.basis is not None and span.basis is not None:
        return entry.basis == span.basis
    return entry.task == span.task


def _has_work(span: Span) -> bool:
    if span.kind == "human":
        return False
    if span.state != OPEN and span.kind not in ("fork", "branch"):
        return True
    return any(_has_work(entry) for entry in span.entries)


def _label(span: Span) -> str:
    if span.kind == "fork":
        return "a set of parallel branches"
    if span.kind == "once":
        return f"once({span.name}) with arguments that hash to {span.basis}"
    return f"the {span.kind} step {span.name!r} with {clip(span.task, 80)!r}"


def reopen_failures(span: Span) -> list[Span]:
    """Mark as unfinished the failures that `span` ended on, and give the spans changed.

    A failure that later work was built on stays, since undoing it would undo that work too. So
    does a tool's that was put to a model, whether or not the model answered.
    """
    changed = []
    for entry in reversed(span.entries):
        failed = _failed(entry) and entry.kind == span.entries[-1].kind
        built_on = not failed or _has_success(entry)
        if failed:
            changed += reopen_failures(entry)
            if entry.state == DONE and entry.kind not in ("fork", "branch"):
                timed_out = (entry.details or {}).get("timed_out")  # it may have taken effect
                entry.state, entry.exception = RUNNING if timed_out else OPEN, None
                entry.loose = span.kind != "run" and not built_on
                changed.append(entry)
        if built_on and span.kind != "fork":
            break
    return changed


def _has_success(span: Span) -> bool:
    """Whether anything at or below it worked, may have, or was put to a person."""
    own = span.ok or span.kind == "human" or span.state in (RUNNING, HALTED)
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
