"""`Progress`: a live tree of a run, in a terminal, a notebook or a log.

`_LiveTree` turns events into lines, and `Terminal` and `_Notebook` draw them. Text from a run may
hold escape codes, so none of it is written before it has passed through `printable`.
"""

from __future__ import annotations

import contextlib
import html
import importlib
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
from brain._values.plain import clip, visible
from brain._values.span import Span
from brain._views import in_notebook

_REDRAW_SECONDS = 0.1
_MOST_FINISHED = 4  # finished children shown below each row; earlier ones are only counted
_MOST_TEXT = 200  # characters kept of a row's text
_MARKS = {"running": "…", "ok": "✓", "failed": "✗", "waiting": "?", "note": "·"}
_ASCII_MARKS = {"running": ">", "ok": "+", "failed": "x", "waiting": "?", "note": "."}
_ANSI = {"running": "36", "ok": "32", "failed": "31", "waiting": "33", "note": "2"}
_CSS = {"running": "#3b82c4", "ok": "#2e9e5b", "failed": "#d9534f", "waiting": "#c98a12"}


class Progress:
    """Shows each run as a tree that grows, with the models' text as it arrives.

    At a terminal it redraws in place on stderr, and in a notebook in the cell's output. Anywhere
    else it writes one plain line for each piece of work that ends. Work that ended well is folded,
    and the way to a failure or a question stays open. A message from `Runner.steer` gets a row
    when an agent reads it.

    Args:
        file: Where to write, in place of stderr or the notebook's cell.

    >>> import sys
    >>> from brain.patterns import Runner
    >>> _ = Runner(str.upper, on_event=Progress(sys.stdout)).run("hi")  # doctest: +ELLIPSIS
    ✓ Runner/upper  ...s  HI
    ✓ Runner  ...s  HI
    """

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file
        self._tree = _LiveTree()
        self._lock = threading.Lock()
        self._screen: Terminal | _Notebook | None = None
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
        """Choose where to draw, and start redrawing. Without a screen, each end is logged."""
        stream = self._file or sys.stderr
        if self._file is None and in_notebook():
            self._screen = _Notebook()
        elif isinstance(stream, Terminal):
            self._screen = stream
        elif stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb":
            self._screen = Terminal(stream)
        else:
            self._screen = None
            return
        self._finished = threading.Event()
        threading.Thread(target=self._redraw, args=(self._finished,), daemon=True).start()

    def _redraw(self, finished: threading.Event) -> None:
        while not finished.wait(_REDRAW_SECONDS):
            with self._lock, contextlib.suppress(OSError, ValueError):  # the stream was closed
                if self._screen is not None and not finished.is_set():
                    lines = (line for root in self._tree.roots for line in root.lines())
                    self._screen.draw(lines, final=False)

    def _log(self, row: _Row, event: Event) -> None:
        if (stream := self._file or sys.stderr) is not None:
            line = row.line()
            parts = f"{_mark(line, stream)} {'/'.join(event.path)}", line.figures, line.text[:100]
            text = "  ".join(" ".join(part.split()) for part in parts if part)
            print(printable(text, stream), file=stream, flush=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Locks and files cannot be pickled, so a copy starts afresh, on its own stderr."""
        return Progress, ()


class _Line(NamedTuple):
    """One line of the tree. `figures` are its time, tokens and cost."""

    depth: int
    state: str  # running, ok, failed, waiting, or note
    name: str
    figures: str
    text: str


class _Row:
    """What is known of one span so far."""

    def __init__(self, span: Span, parent: _Row | None) -> None:
        self.span, self.parent = span, parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.state, self.text = "running", ""
        self.began = time.monotonic()
        self.children: dict[_Row, None] = {}  # used as an ordered set
        self.finished: deque[_Row] = deque()
        self.hidden = 0  # how many finished children were dropped

    def line(self) -> _Line:
        span = self.span
        seconds = time.monotonic() - self.began if self.state == "running" else span.seconds
        figures = [] if span.kind in ("human", "steering") else [f"{seconds:.1f}s"]
        if self.state != "running" and span.usage.tokens:
            figures.append(f"{span.usage.tokens:,} tokens")
        if self.state != "running" and span.usage.usd:
            figures.append(f"${span.usage.usd:.4f}")
        return _Line(self.depth, self.state, clip(span.name, 40), ", ".join(figures), self.text)

    def lines(self) -> Iterator[_Line]:
        yield self.line()
        # Below the top two levels, a row that has succeeded hides its children.
        if self.state != "ok" or self.depth < 2:
            if self.hidden:
                yield _Line(self.depth + 1, "note", f"{self.hidden:,} earlier", "", "")
            for child in self.children:
                yield from child.lines()


class _LiveTree:
    """The runs in progress. It keeps only what is running or shown, so its size is bounded."""

    def __init__(self) -> None:
        self.roots: dict[_Row, None] = {}
        self._running: dict[Span | None, _Row] = {}

    def update(self, event: Event) -> _Row | None:
        """Apply an event, and return the row that it ends, if any."""
        if event.span is None:
            return None
        row = self._running.get(event.span)
        if row is None and event.kind in ("start", "tool_call", "waiting", "steered"):
            parent = self._running.get(event.parent)
            row = self._running[event.span] = _Row(event.span, parent)
            (self.roots if parent is None else parent.children)[row] = None
            if event.kind == "waiting":
                return self._end(row, "waiting", event.span.task)
            if event.kind == "steered":
                return self._end(row, "ok", f"read: {event.data}")
            row.text = clip(event.span.task, _MOST_TEXT) if event.kind == "tool_call" else ""
        elif row is not None and event.kind == "token":
            row.text = (row.text + event.data)[-_MOST_TEXT:]
        elif row is not None and event.kind in ("end", "tool_result", "tool_waiting"):
            if row.span.ok:
                return self._end(row, "ok", row.span.answer)
            if any(child.state == "waiting" for child in row.children):
                return self._end(row, "waiting", "")
            if event.kind == "tool_waiting" or (event.result and event.result.suspended):
                return self._end(row, "waiting", row.span.error or "")
            return self._end(row, "failed", row.span.error or "")
        return None

    def _end(self, row: _Row, state: str, text: str) -> _Row:
        row.state, row.text = state, clip(text, _MOST_TEXT)
        del self._running[row.span]
        if (parent := row.parent) is None:
            del self.roots[row]
        elif state != "waiting":
            parent.finished.append(row)
            if len(parent.finished) > _MOST_FINISHED:
                # Drop the oldest success, so that failures stay in sight for longest.
                oldest = min(parent.finished, key=lambda each: each.state != "ok")
                parent.finished.remove(oldest)
                del parent.children[oldest]
                parent.hidden += 1
        return row


def _mark(line: _Line, stream: object) -> str:
    """The symbol for a line's state, in ASCII if the stream can encode no other."""
    return (_MARKS if printable("✓", stream) == "✓" else _ASCII_MARKS)[line.state]


def _at_most(lines: Iterable[_Line], count: int) -> list[_Line]:
    """The first `count` lines. If there are more, the last one says how many."""
    shown = list(lines)
    if len(shown) > count:
        shown[count - 1 :] = [_Line(1, "note", f"{len(shown) - count + 1:,} more", "", "")]
    return shown


def _excerpt(line: _Line, stream: object, width: int) -> str:
    """The row's text in `width` columns: its end while it is arriving, and else its start."""
    text = " ".join(printable(line.text, stream).split())
    return _cropped(text[::-1], width)[::-1] if line.state == "running" else _cropped(text, width)


class Terminal:
    """Draws each frame of the tree over the one before. A `final` frame stays on the screen.

    It can also stand in for stderr: what is written goes above the tree, and a prompt stays below.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._lock = stream, threading.RLock()
        self._frame: list[str] = []
        self._prompt: str | None = ""
        self._erase = ""  # the codes that remove the tree and the prompt
        self._is_mid_line = False  # then nothing is drawn, since it would erase that line
        if sys.platform == "win32":
            os.system("")  # makes an old console understand escape codes

    def _room(self) -> tuple[int, int]:
        """The columns and rows to use. A line that wrapped or scrolled off cannot be drawn over."""
        try:
            width, height = os.get_terminal_size(self._stream.fileno())
        except (OSError, ValueError):
            width, height = shutil.get_terminal_size()
        return (width or 80) - 1, max((height or 24) - 2, 2)

    def draw(self, lines: Iterable[_Line], *, final: bool) -> None:
        columns, rows = self._room()
        shown = [f"{self._text(line, columns)}\n" for line in _at_most(lines, rows)]
        with self._lock:
            self._frame = [] if final else shown
            if final:
                self.write_lines("".join(shown))
            else:
                self.write("")

    def _text(self, line: _Line, width: int) -> str:
        lead = " " * min(2 * line.depth, width // 2)
        name = _cropped(printable(line.name, self._stream), width - len(lead) - 2)
        room = width - len(lead) - 2 - cell_len(name)
        figures = f"  {line.figures}" if line.figures else ""
        rest = _cropped(f"{figures}  {_excerpt(line, self._stream, room - len(figures) - 2)}", room)
        mark = _mark(line, self._stream)
        if os.environ.get("NO_COLOR"):
            return f"{lead}{mark} {name}{rest.rstrip()}"
        return f"{lead}\x1b[{_ANSI[line.state]}m{mark}\x1b[0m {name}\x1b[2m{rest.rstrip()}\x1b[0m"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._lock:
            self._is_mid_line = not text.endswith("\n") if text else self._is_mid_line
            shown, erase = "", ""
            if self._prompt is not None and not self._is_mid_line:
                prompt = printable(self._prompt.expandtabs(1), self._stream)
                shown = "".join(self._frame) + _cropped(prompt[::-1], self._room()[0])[::-1]
                erase = f"\x1b[{len(self._frame)}F\x1b[J" if self._frame else "\r\x1b[J"
            self._stream.write(self._erase + text + shown)
            self._stream.flush()
            self._erase = shown and erase
        return len(text)

    def write_lines(self, text: str) -> None:
        """Write from the start of a line."""
        with self._lock:
            self.write("\n" * self._is_mid_line + text)

    def set_prompt(self, prompt: str | None) -> None:
        """Show another prompt. None also hides the tree, while someone else uses the terminal."""
        with self._lock:
            if prompt != self._prompt:
                self._is_mid_line &= self._prompt is not None  # their user has pressed Enter
                self._prompt = prompt
                self.write("\n" if prompt and self._is_mid_line else "")


class _Notebook:
    """Draws by updating one output of the current cell."""

    def __init__(self) -> None:
        self._display = importlib.import_module("IPython.display")
        self._handle: Any = self._display.display(self._bundle([]), raw=True, display_id=True)

    def draw(self, lines: Iterable[_Line], *, final: bool) -> None:
        self._handle.update(self._bundle(_at_most(lines, 40)), raw=True)

    def _bundle(self, lines: list[_Line]) -> dict[str, str]:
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


def printable(text: str, stream: object = None) -> str:
    """Escape control characters, which a terminal would obey, and what `stream` cannot encode."""
    return encodable_for(stream, visible(text))


def encodable_for(stream: object, text: str) -> str:
    """Replace each character that the stream cannot encode with an escape such as `\\u2713`."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _cropped(text: str, width: int) -> str:
    """As much of `text` as fits in so many columns."""
    return text if cell_len(text) <= width else set_cell_size(text, max(width, 0))
