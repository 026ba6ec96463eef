"""A run's trace as rows for a reader: how each span ended, and which to show if there are many.

The rule for choosing is that failures and open questions are shown before any success.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import attrs

from brain._values.span import DONE, HALTED, Result, Span

Status = Literal["ok", "failed", "waiting", "stopped"]

DEEPEST = 16  # deeper spans are not indented any further, since a page has only so much width
_MOST_REPEATS = 10  # of many siblings with one name, only so many are shown at each end
_STOPS = ("budget", "deadline", "cancelled", "running")
_ALIKE = 200  # two errors count as the same if this many of their first characters are


@attrs.define(eq=False, repr=False)
class Row:
    """A span with its place in the tree, and how it ended.

    Attributes:
        question: The open question that this span asked, if any.
        cause: Whether a failure, stop or wait began in this span, and not in one of its children.
        fatal: Whether this span and all its ancestors are not ok, so that nothing recovered.
        trouble_below: Whether any descendant is not ok.
    """

    span: Span
    parent: Row | None
    depth: int
    children: list[Row] = attrs.Factory(list)
    status: Status = "ok"
    question: dict[str, Any] | None = None
    cause: bool = False
    fatal: bool = False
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


def outline(result: Result) -> list[Row]:
    """A row for each span, parents first. It uses no recursion, as a trace may be very deep."""
    root = Row(result.trace, None, 0, fatal=not result.trace.ok)
    for row in root.walk():  # it reads a row's children only after they are set here
        row.children = [
            Row(span, row, row.depth + 1, fatal=row.fatal and not span.ok)
            for span in row.span.children
        ]
    rows = list(root.walk())
    _find_questions(rows, result.pending)
    for row in reversed(rows):
        _set_status(row, result)
    for row in rows:
        if row.depth == DEEPEST - 1:  # all its descendants become its children
            row.children = list(row.walk())[1:]
            for deep in row.children:
                deep.parent, deep.children, deep.trouble_below = row, [], False
    return rows


def _find_questions(rows: list[Row], pending: list[dict[str, Any]]) -> None:
    """Give each open question to the row that asked it.

    They are matched by id. The spans of a result made by `from_dict` have none, so there they are
    matched by the question's text.
    """
    by_id = {question.get("id"): question for question in pending}
    by_text = defaultdict(list)
    for question in reversed(pending):
        by_text[question.get("question")].append(question)
    for row in rows:
        span = row.span
        if span.kind != "human" or span.ok:
            continue
        if span._question is not None:
            row.question = by_id.get(span._question.get("id"))
        elif by_text[span.task]:
            row.question = by_text[span.task].pop()


def _set_status(row: Row, result: Result) -> None:
    """Set a row's `status`, `cause` and `trouble_below`. Its children's must be set already."""
    span = row.span
    row.trouble_below = any(c.status != "ok" or c.trouble_below for c in row.children)
    if span.ok:
        return
    is_here = row.question is not None or (result.stop_reason == "suspended" and _has_paused(row))
    if is_here or any(child.status == "waiting" for child in row.children):
        row.status, row.cause = "waiting", is_here
        return
    if span._result is not None:
        row.status = status_of(span._result)
    elif result.trace._result is not None:
        row.status = "failed" if span._state == DONE else "stopped"
    else:  # the result was made by `from_dict`, which does not restore a span's `state`
        row.status = status_of(result) if span.error == result.error else "failed"
    # A span whose error quotes that of a child has only passed it on.
    error = str(span.error)[: _ALIKE * 10]
    row.cause = not any(c.status != "ok" and _error_start(c) in error for c in row.children)


def _has_paused(row: Row) -> bool:
    """Whether it waits for an event or sleeps, and no finished step above it has left it so."""
    waits = (each for each in (row.span, *row.span._entries) if each.kind in ("wait", "timer"))
    is_paused, above = any(each._state == HALTED for each in waits), row.parent
    while is_paused and above is not None:
        is_paused, above = above.span._state != DONE, above.parent
    return is_paused


def _error_start(row: Row) -> str:
    return str(row.span.error)[:_ALIKE]


def rows_to_show(rows: list[Row], most: int) -> set[Row]:
    """Choose at most `most` rows to show. A chosen row's ancestors are always chosen too.

    Rows that are not ok come first. Any room that is left goes to the rows nearest the root, and
    among repeated siblings to the first and last ones.
    """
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
    # Each item is (repeat rank, depth, distance from either end of its siblings, index in `rows`).
    queue = [(0, 0, 0, 0)]
    while queue and len(shown) < most:
        rank, _, _, number = heapq.heappop(queue)
        shown.add(row := rows[number])
        last = len(row.children) - 1
        ranks = _repeat_ranks(row.children)
        for place, child in enumerate(row.children):
            if ranks[child] < _MOST_REPEATS or child in shown:
                key = rank + min(ranks[child], _MOST_REPEATS), child.depth, min(place, last - place)
                heapq.heappush(queue, (*key, order[child]))
    return shown


def by_urgency(rows: list[Row]) -> list[Row]:
    """The rows that are not ok, the most informative first.

    Causes come before the rows that only passed a failure on. One row of each kind of failure comes
    before a second of any, so that a thousand equal errors cannot hide a different one.
    """
    seen = Counter[object]()
    keys = {}
    for row in rows:
        if row.status != "ok":
            outcome = row.status, row.cause, row.fatal
            kind = outcome, _error_start(row)
            seen.update([kind, outcome])
            keys[row] = not row.cause, seen[kind], seen[outcome], not row.fatal
    return sorted(keys, key=keys.__getitem__)


def _repeat_ranks(siblings: list[Row]) -> dict[Row, int]:
    """Each row's distance from the first or last sibling of the same name. Lower is shown sooner.

    The slowest of each name gets 0, since a reader is likely to look for it.
    """
    alike = defaultdict(list)
    for row in siblings:
        alike[row.span.kind, row.span.name].append(row)
    ranks = {}
    for repeats in alike.values():
        ranks.update({row: min(n, len(repeats) - 1 - n) for n, row in enumerate(repeats)})
        ranks[max(repeats, key=lambda row: row.span.seconds)] = 0
    return ranks
