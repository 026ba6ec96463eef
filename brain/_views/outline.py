"""A run's tree for a reader: how each span ended, and which to show when there are too many."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import attrs

from brain._values.attachment import Attachment
from brain._values.span import DONE, Result, Span

Status = Literal["ok", "failed", "waiting", "stopped"]

DEEPEST = 16  # below this, spans are listed flat: a page has only so much width
REPEATS = 10  # how many spans of one name are kept at each end, when folding
_STOPS = ("budget", "deadline", "cancelled", "running")
_ALIKE = 200  # two errors that share this many characters count as the same


@attrs.define(eq=False, repr=False)
class Row:
    """A span in its place. It is a `cause` if its trouble began in it, and not further down."""

    span: Span
    parent: Row | None
    depth: int
    children: list[Row] = attrs.Factory(list)
    status: Status = "ok"
    question: dict[str, Any] | None = None
    cause: bool = False
    fatal: bool = False  # nothing above it recovered
    trouble_below: bool = False

    def walk(self) -> Iterator[Row]:
        stack = [self]
        while stack:
            yield (row := stack.pop())
            stack.extend(reversed(row.children))


def status_of(result: Result) -> Status:
    if result.ok:
        return "ok"
    if result.stop_reason == "suspended":
        return "waiting"
    return "stopped" if result.stop_reason in _STOPS else "failed"


def first_attachments(trace: Span) -> Sequence[Attachment]:
    """Those that came with the task."""
    return (trace.details or {}).get("attachments", ())  # type: ignore[no-any-return]


def outline(result: Result) -> list[Row]:
    """A row for each span, the root's first. Nothing here recurses, so any depth will do."""
    rows, stack = [], [Row(result.trace, None, 0, fatal=not result.trace.ok)]
    while stack:
        rows.append(row := stack.pop())
        row.children = [
            Row(span, row, row.depth + 1, fatal=row.fatal and not span.ok)
            for span in row.span.children
        ]
        stack.extend(reversed(row.children))
    _find_questions(rows, result.pending)
    for row in reversed(rows):
        _set_status(row, result)
    for row in rows:
        if row.depth == DEEPEST - 1:
            row.children = list(row.walk())[1:]
            for deep in row.children:
                deep.parent, deep.children, deep.trouble_below = row, [], False
    return rows


def _find_questions(rows: list[Row], pending: list[dict[str, Any]]) -> None:
    """Match open questions to rows by id, or by text for `from_dict`, whose spans have no id."""
    by_id = {question.get("id"): question for question in pending}
    by_words = defaultdict(list)
    for question in reversed(pending):
        by_words[question.get("question")].append(question)
    for row in rows:
        span = row.span
        if span.kind != "human" or span.ok:
            continue
        if isinstance(span.value, dict):
            row.question = by_id.get(span.value.get("id"))
        elif by_words[span.task]:
            row.question = by_words[span.task].pop()


def _set_status(row: Row, result: Result) -> None:
    span = row.span
    row.trouble_below = any(c.status != "ok" or c.trouble_below for c in row.children)
    if span.ok:
        return
    if row.question is not None or any(child.status == "waiting" for child in row.children):
        row.status, row.cause = "waiting", row.question is not None
        return
    if span.kind == "pattern" and span.value is not None:
        row.status = status_of(span.value)
    elif result.trace.value is not None:
        row.status = "failed" if span.state == DONE else "stopped"
    else:  # from `from_dict`, which keeps no states
        row.status = status_of(result) if span.error == result.error else "failed"
    error = str(span.error)[: _ALIKE * 10]
    row.cause = not any(c.status != "ok" and _error(c) in error for c in row.children)


def _error(row: Row) -> str:
    return str(row.span.error)[:_ALIKE]


def chosen(rows: list[Row], most: int) -> set[Row]:
    """The rows to show, with all above them. Failures and questions come before successes."""
    if len(rows) <= most:
        return set(rows)
    shown = {rows[0]}
    for row in by_urgency(rows):
        path, above = list[Row](), row
        while above not in shown:
            path.append(above)
            above = above.parent or rows[0]
        if len(shown) + len(path) > most:
            return shown
        shown.update(path)
    order = {row: number for number, row in enumerate(rows)}
    queue = [(0, 0, 0, 0)]
    while queue and len(shown) < most:
        rank, _, _, number = heapq.heappop(queue)
        shown.add(row := rows[number])
        last = len(row.children) - 1
        ranks = _repeat_ranks(row.children)
        for place, child in enumerate(row.children):
            if ranks[child] < REPEATS or child in shown:
                key = rank + min(ranks[child], REPEATS), child.depth, min(place, last - place)
                heapq.heappush(queue, (*key, order[child]))
    return shown


def by_urgency(rows: list[Row]) -> list[Row]:
    """What did not succeed: causes first, and one of each sort before the second of any."""
    seen = Counter[object]()
    keys = {}
    for row in rows:
        if row.status != "ok":
            sort = row.status, row.cause, row.fatal, _error(row)
            seen[sort] += 1
            seen[sort[:3]] += 1
            keys[row] = not row.cause, seen[sort], seen[sort[:3]], not row.fatal
    return sorted(keys, key=keys.__getitem__)


def _repeat_ranks(siblings: list[Row]) -> dict[Row, int]:
    """How far each is from the first or last of its name. The slowest counts as a first."""
    alike = defaultdict(list)
    for row in siblings:
        alike[row.span.kind, row.span.name].append(row)
    ranks = {}
    for repeats in alike.values():
        ranks.update({row: min(n, len(repeats) - 1 - n) for n, row in enumerate(repeats)})
        ranks[max(repeats, key=lambda row: row.span.seconds)] = 0
    return ranks
