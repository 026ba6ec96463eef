"""The state of runs in progress, built from their events, as lines of text."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from brain._runtime.events import Event
from brain._values.plain import clip
from brain._values.span import Span

_KEPT = 4  # finished children shown below each row; earlier ones are only counted
_TAIL = 200  # characters kept of a row's text


class Line(NamedTuple):
    depth: int
    state: str  # running, ok, failed, waiting, or note
    name: str
    figures: str
    text: str


class Row:
    def __init__(self, span: Span, parent: Row | None) -> None:
        self.span, self.parent = span, parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.state, self.text = "running", ""
        self.began = time.monotonic()
        self.children: dict[Row, None] = {}
        self.finished: deque[Row] = deque()
        self.folded = 0

    def line(self) -> Line:
        span = self.span
        seconds = time.monotonic() - self.began if self.state == "running" else span.seconds
        figures = [] if span.kind == "human" else [f"{seconds:.1f}s"]
        if self.state != "running" and span.usage.tokens:
            figures.append(f"{span.usage.tokens:,} tokens")
        if self.state != "running" and span.usage.usd:
            figures.append(f"${span.usage.usd:.4f}")
        return Line(self.depth, self.state, clip(span.name, 40), ", ".join(figures), self.text)

    def lines(self) -> Iterator[Line]:
        yield self.line()
        # Below the top two levels, a row that has succeeded hides its children.
        if self.state != "ok" or self.depth < 2:
            if self.folded:
                yield Line(self.depth + 1, "note", f"{self.folded:,} earlier", "", "")
            for child in self.children:
                yield from child.lines()


class LiveTree:
    """Holds only what is running or still shown, so it does not grow with the run."""

    def __init__(self) -> None:
        self.roots: dict[Row, None] = {}
        self._running: dict[Span | None, Row] = {}

    def update(self, event: Event) -> Row | None:
        """Take in an event. Gives the row that it has ended, if any."""
        if event.span is None:
            return None
        row = self._running.get(event.span)
        if row is None and event.kind in ("start", "tool_call", "waiting"):
            parent = self._running.get(event.parent)
            row = self._running[event.span] = Row(event.span, parent)
            (self.roots if parent is None else parent.children)[row] = None
            if event.kind == "waiting":
                return self._end(row, "waiting", event.span.task)
            row.text = clip(event.span.task, _TAIL) if event.kind == "tool_call" else ""
        elif row is not None and event.kind == "token":
            row.text = (row.text + event.data)[-_TAIL:]
        elif row is not None and event.kind in ("end", "tool_result"):
            if row.span.ok:
                return self._end(row, "ok", row.span.answer)
            if any(child.state == "waiting" for child in row.children):
                return self._end(row, "waiting", "")
            return self._end(row, "failed", row.span.error or "")
        return None

    def _end(self, row: Row, state: str, text: str) -> Row:
        row.state, row.text = state, clip(text, _TAIL)
        del self._running[row.span]
        if (parent := row.parent) is None:
            del self.roots[row]
        elif state != "waiting":
            parent.finished.append(row)
            if len(parent.finished) > _KEPT:
                oldest = min(parent.finished, key=lambda each: each.state != "ok")
                parent.finished.remove(oldest)
                del parent.children[oldest]
                parent.folded += 1
        return row
