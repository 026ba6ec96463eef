"""`Keyboard`: what a user types while a run works goes to `Runner.steer`.

The terminal's own echo is turned off, and the line is drawn below the progress tree instead.

The rule: each key belongs either to the agent or to a question. The terminal is lent to a question
only between two lines, and what is left over from an answer is never sent.
"""

from __future__ import annotations

import atexit
import codecs
import contextlib
import contextvars
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from brain._runtime.events import Event
from brain._runtime.frame import Frame, current_frame
from brain.display._progress import Terminal, printable
from brain.errors import BrainError
from brain.patterns import Runner

if sys.platform != "win32":
    import termios

_HINT = "Type to steer the agent, and send with Enter."
_POLL_SECONDS = 0.02
_KEY = re.compile(r"\x1b[\[O][0-?]*[@-~]|.", re.DOTALL)  # an arrow is several characters
_ERASERS = {"\x7f": r".$", "\b": r".$", "\x17": r"\S*\s*$", "\x15": r".*"}  # also Ctrl-W and Ctrl-U
_FLAGS = 3  # where a terminal's settings have ECHO and ICANON


class Keyboard:
    """A listener that reads the terminal, from the first event of a run until `listening` ends."""

    tokens = False

    def __init__(self, runner: Runner, *, quiet: bool) -> None:
        self._screen = Terminal(sys.stderr)
        self.unread: list[str] = []
        self._runner, self._hint = runner, "" if quiet else _HINT
        self._fd = os.open(os.ttyname(0), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        self._decode = codecs.getincrementaldecoder(sys.stdin.encoding)("replace").decode
        self._lock = threading.RLock()
        self._run_id = self._typed = ""
        self._is_over = self._was_lent = False
        self._askers: dict[int, Frame | None] = {}  # the threads that the terminal is lent to
        self._usual: Any = None  # the terminal's settings as we found them
        self._ours: Any = ()

    @classmethod
    def if_at_terminal(cls, runner: Runner, *, quiet: bool) -> Keyboard | None:
        if sys.platform != "win32" and sys.stdin.isatty() and sys.stderr.isatty():
            with contextlib.suppress(OSError):  # after `su`, the terminal is another user's
                has_answers = select.select([0], [], [], 0)[0]  # typed ahead, for its questions
                if os.environ.get("TERM") != "dumb" and _settings() and not has_answers:
                    return cls(runner, quiet=quiet)
        return None

    def __call__(self, event: Event) -> None:
        self._run_id = self._run_id or event.run_id
        self._askers.pop(threading.get_ident(), None)  # it works again, so it has its answer
        if event.kind == "steered":
            with contextlib.suppress(ValueError):  # it came from elsewhere, or was read before
                self.unread.remove(event.data)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        sys.addaudithook(self._notice_question)
        for number in signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, self._on_signal)
        self._runner.on_event = [self, *self._runner.on_event]
        output: Any = self._screen
        try:
            threading.Thread(target=self._listen, daemon=True).start()
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                yield
        finally:
            self._close()
            atexit.register(self._close)  # or a line typed from now on would go to the shell

    def lend(self) -> None:
        """Let this thread ask a question, once the user has ended the line that they are on."""
        while not self._is_over:
            with self._lock:
                self._poll("A question waits. First end this line: ")
                if not (self._typed and _settings()):
                    self._askers[threading.get_ident()], self._was_lent = current_frame(), True
                    self._restore()
                    self._screen.set_prompt(None)
                    return
            time.sleep(_POLL_SECONDS)

    def _notice_question(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this before `input` reads, and before `getpass` opens the terminal."""
        if event == "builtins.input" or (event == "open" and arguments[0] == "/dev/tty"):
            self.lend()

    def _listen(self) -> None:
        while not self._is_over:
            select.select([self._fd], [], [], _POLL_SECONDS)
            time.sleep(_POLL_SECONDS)  # another program that waits for these keys gets them first
            with self._lock:
                if not self._is_over:
                    self._poll()

    def _poll(self, lead: str = "> ") -> None:
        """Act on the keys that have come, unless the terminal is lent."""
        if not self._run_id or any(not (f and f.closed) for f in [*self._askers.values()]):
            return
        is_ours = self._take()
        if self._was_lent and is_ours:
            self._was_lent = False
            self._screen.set_prompt("")
            self._drop("it came with an answer")
        for key in self._keys():
            if key == "\n":
                line, self._typed = self._typed.strip(), ""
                contextvars.Context().run(self._send, line)  # not as a step of the run
            elif key in _ERASERS:
                self._typed = re.sub(_ERASERS[key], "", self._typed, count=1)
            elif key >= " " or key == "\t":
                self._typed += key
        prompt = lead + self._typed if self._typed else self._hint and f"{self._hint} > "
        self._screen.set_prompt(prompt if is_ours else "")

    def _keys(self) -> list[str]:
        data = b""
        with contextlib.suppress(OSError):  # there are no more
            while _settings() == self._ours and (more := os.read(self._fd, 4096)):
                data += more
        return _KEY.findall(self._decode(data))

    def _send(self, line: str) -> None:
        if line:
            self.unread.append(line)
            try:
                self._runner.steer(self._run_id, line)
                self._say(f"Sent: {line}")
            except BrainError as error:
                self.unread.remove(line)
                self._say(f"Not sent: {line}\n  {error}")

    def _drop(self, why: str) -> None:
        text, self._typed = self._typed + "".join(self._keys()), ""
        for line in filter(None, (line.strip("\0 ") for line in text.splitlines())):
            self._say(f"Not sent, as {why}: {line}")

    def _say(self, text: str) -> None:
        self._screen.write_lines(printable(text, self._screen) + "\n")

    def _take(self) -> bool:
        """Have keys come one by one, with no echo. An editor or a pager keeps its own settings."""
        by_line = termios.ECHO | termios.ICANON
        if (found := _settings()) and found[_FLAGS] & by_line == by_line:
            self._usual, self._ours = found, [*found[:-1], [*found[-1]]]
            self._ours[_FLAGS] &= ~by_line
            self._ours[-1][termios.VMIN], self._ours[-1][termios.VTIME] = 1, 0
            termios.tcsetattr(0, termios.TCSANOW, self._ours)
        return bool(_settings() == self._ours)

    def _restore(self) -> None:
        if _settings() == self._ours:
            termios.tcsetattr(0, termios.TCSANOW, self._usual)

    def _on_signal(self, number: int, _frame: object) -> None:
        """Restore the terminal, and let the signal end or stop the process as usual."""
        with self._lock:
            self._restore()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, self._on_signal)

    def _close(self) -> None:
        self._is_over = True
        with self._lock:
            try:
                self._take()
                self._screen.set_prompt(None)
                self._drop("the run has stopped")
            finally:
                self._restore()


def _settings() -> list[Any] | None:
    """The terminal's settings, or None if it is gone or this process is in its background."""
    with contextlib.suppress(OSError):  # it does not control this process, so has no background
        if os.tcgetpgrp(0) != os.getpgrp():
            return None
    with contextlib.suppress(termios.error):
        return termios.tcgetattr(0)
    return None
