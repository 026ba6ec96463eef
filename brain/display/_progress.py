"""A live tree of the run, in a terminal, a notebook or a log.

The state of runs in progress, built from their events, as lines of text.

Fitting text to a terminal: to its encoding, and to its width.
"""

from __future__ import annotations

import contextlib
import html
import importlib
import itertools
import os
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from rich.cells import cell_len, set_cell_size

from brain._runtime.events import Event
from brain._values.notebook import in_notebook
from brain._values.plain import clip, visible
from brain._values.span import Span

_EVERY = 0.1  # seconds between redraws
_MARKS = {"running": "…", "ok": "✓", "failed": "✗", "waiting": "?", "note": "·"}
_ASCII_MARKS = {"running": ">", "ok": "+", "failed": "x", "waiting": "?", "note": "."}
_ANSI = {"running": "36", "ok": "32", "failed": "31", "waiting": "33", "note": "2"}
_CSS = {"running": "#3b82c4", "ok": "#2e9e5b", "failed": "#d9534f", "waiting": "#c98a12"}


class Progress:
    """Shows each run as a tree that grows, with the models' text as it arrives.

    At a terminal it redraws in place on stderr, and in a notebook in the cell's output. Anywhere
    else it writes one plain line for each piece of work that ends.

    Args:
        file: Where to write, in place of those.

    >>> import sys
    >>> from brain.patterns import Runner
    >>> _ = Runner(str.upper, on_event=Progress(sys.stdout)).run("hi")  # doctest: +ELLIPSIS
    ✓ Runner/upper  ...s  HI
    ✓ Runner  ...s  HI
    """

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file
        self._tree = LiveTree()
        self._lock = threading.Lock()
        self._screen: _Terminal | _Notebook | None = None
        self._finished = threading.Event()

    def __call__(self, event: Event) -> None:
        with self._lock:
            was_idle = not self._tree.roots
            ended = self._tree.update(event)
            if was_idle and self._tree.roots:
                self._begin()
            if ended is None:
                return
            if self._screen is None:
                self._log(ended, event)
            elif ended.parent is None:
                self._screen.draw(ended.lines(), final=True)
            if not self._tree.roots:
                self._finished.set()

    def _begin(self) -> None:
        stream = self._file or sys.stderr
        if self._file is None and in_notebook():
            self._screen = _Notebook()
        elif stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb":
            self._screen = _Terminal(stream)
        else:
            self._screen = None
            return
        self._finished = threading.Event()
        threading.Thread(target=self._redraw, args=(self._finished,), daemon=True).start()

    def _redraw(self, finished: threading.Event) -> None:
        while not finished.wait(_EVERY):
            with self._lock, contextlib.suppress(OSError, ValueError):  # the stream was closed
                if self._screen is not None and not finished.is_set():
                    lines = (line for root in self._tree.roots for line in root.lines())
                    self._screen.draw(lines, final=False)

    def _log(self, row: Row, event: Event) -> None:
        if (stream := self._file or sys.stderr) is not None:
            line = row.line()
            parts = f"{_mark(line, stream)} {'/'.join(event.path)}", line.figures, line.text[:100]
            text = "  ".join(" ".join(part.split()) for part in parts if part)
            print(printable(text, stream), file=stream, flush=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, ()


def _mark(line: Line, stream: object) -> str:
    return (_MARKS if printable("✓", stream) == "✓" else _ASCII_MARKS)[line.state]


def _at_most(lines: Iterable[Line], count: int) -> list[Line]:
    lines = iter(lines)
    shown = list(itertools.islice(lines, count))
    if more := sum(1 for _ in lines):
        shown[-1] = Line(1, "note", f"{more + 1:,} more", "", "")
    return shown


def _excerpt(line: Line, stream: object, width: int) -> str:
    """The row's text in `width` columns: its end while it is arriving, and else its start."""
    text = " ".join(printable(line.text, stream).split())
    return fitted(text[::-1], width)[::-1] if line.state == "running" else fitted(text, width)


class _Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._height = 0
        if sys.platform == "win32":
            os.system("")  # makes an old console understand escape codes

    def draw(self, lines: Iterable[Line], *, final: bool) -> None:
        try:
            width, height = os.get_terminal_size(self._stream.fileno())
        except (OSError, ValueError):
            width, height = shutil.get_terminal_size()
        # A line that wrapped or scrolled off could not be drawn over.
        shown = [
            self._text(x, (width or 80) - 1) for x in _at_most(lines, max((height or 24) - 2, 2))
        ]
        back = f"\x1b[{self._height}F\x1b[J" if self._height else ""
        self._stream.write(back + "".join(f"{text}\n" for text in shown))
        self._stream.flush()
        self._height = 0 if final else len(shown)

    def _text(self, line: Line, width: int) -> str:
        lead = " " * min(2 * line.depth, width // 2)
        name = fitted(printable(line.name, self._stream), width - len(lead) - 2)
        room = width - len(lead) - 2 - cell_len(name)
        figures = f"  {line.figures}" if line.figures else ""
        rest = fitted(f"{figures}  {_excerpt(line, self._stream, room - len(figures) - 2)}", room)
        mark = _mark(line, self._stream)
        if os.environ.get("NO_COLOR"):
            return f"{lead}{mark} {name}{rest.rstrip()}"
        return f"{lead}\x1b[{_ANSI[line.state]}m{mark}\x1b[0m {name}\x1b[2m{rest.rstrip()}\x1b[0m"


class _Notebook:
    def __init__(self) -> None:
        self._display = importlib.import_module("IPython.display")
        self._handle: Any = self._display.display(self._bundle([]), raw=True, display_id=True)

    def draw(self, lines: Iterable[Line], *, final: bool) -> None:
        self._handle.update(self._bundle(_at_most(lines, 40)), raw=True)

    def _bundle(self, lines: list[Line]) -> dict[str, str]:
        rich, plain = [], []
        for line in lines:
            lead, mark, name = "  " * line.depth, _MARKS[line.state], printable(line.name)
            rest = f"  {line.figures}  {_excerpt(line, None, 80)}"
            colour = _CSS.get(line.state, "inherit")
            plain.append(f"{lead}{mark} {name}{rest}")
            rich.append(
                f'{lead}<span style="color:{colour}">{mark}</span> {html.escape(name)}'
                f'<span style="opacity:.65">{html.escape(rest)}</span>'
            )
        body = "\n".join(rich)
        return {
            "text/html": f'<pre style="line-height:1.5">{body}</pre>',
            "text/plain": "\n".join(plain),
        }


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


def printable(text: str, stream: object = None) -> str:
    """`text` with nothing that a terminal would obey, or that the stream cannot encode."""
    return encodable_for(stream, visible(text))


def encodable_for(stream: object, text: str) -> str:
    """What the stream cannot encode is written as `\\uXXXX`."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def fitted(text: str, width: int) -> str:
    """As much of `text` as fits in so many columns."""
    return text if cell_len(text) <= width else set_cell_size(text, max(width, 0))
