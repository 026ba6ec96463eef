"""The command's dealings with the terminal: printing, asking questions, and what a user types.

What a model or a document wrote may hold escape codes. It is printed through this module, which
shows them as text so that the terminal does not obey them.
"""

from __future__ import annotations

import atexit
import codecs
import contextlib
import contextvars
import json
import os
import re
import select
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from brain._runtime.events import Event
from brain._runtime.frame import Frame, current_frame
from brain._values.plain import to_text, visible
from brain.display._progress import Terminal, encodable_for, printable
from brain.errors import BrainError
from brain.patterns import PatternResult, Runner
from brain.stores import Store


def show(text: str = "", *, err: bool = False) -> None:
    """Print a line, with its control characters escaped."""
    click.echo(printable(text, sys.stderr if err else sys.stdout), err=err)


def show_json(data: Any) -> None:
    show(json.dumps(data, indent=2))


def show_answer(answer: str) -> None:
    """Print an answer. Control characters are escaped at a terminal, but kept in a file or pipe."""
    if sys.stdout.isatty():
        show(answer)
    else:
        click.echo(encodable_for(sys.stdout, answer), color=True)  # or click strips escape codes


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table at a terminal. In a pipe, a line of tab-separated cells for each row."""
    cleaned = [[" ".join(printable(cell, sys.stdout).split()) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        for row in cleaned:
            click.echo("\t".join(row))
        return
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in header), box=None, pad_edge=False)
    for row in cleaned:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)


def _question_text(question: dict[str, Any]) -> str:
    """A question with its draft and attachments. One about a tool call already quotes the call."""
    shown_in_question = question["draft"] is None or "tool" in question
    draft = "" if shown_in_question else visible(to_text(question["draft"]))
    lines = [question["question"], *(f"  | {line}" for line in draft.splitlines())]
    return "\n".join([*lines, *(f"  {file!r}" for file in question.get("attachments", ()))])


def list_questions(pending: list[dict[str, Any]]) -> str:
    return "\n".join(f"[{question['id']}] {_question_text(question)}" for question in pending)


def describe_questions(result: PatternResult, given: list[str], store: Store | None) -> str:
    """What a suspended run waits for, and the command that answers its first question.

    `given` is the target, and the options that a store does not keep.
    """
    if not result.pending:
        where = "" if store is None else f" It is stored as run {result.run_id}."
        return f"{result.error}{where or ' To go on later, run it with --store.'}"
    told = f"The run waits for a person.\n{list_questions(result.pending)}\n"
    if store is None:
        return f"{told}To answer later, run it with --store; to answer at once, at a terminal."
    first = result.pending[0]
    choices = first.get("choices") or {"YOUR_ANSWER": None}
    decision, *others = choices
    if others:
        forms = " | ".join(_as_argument(*choice) for choice in choices.items())
        told += f"The decisions: {forms}\n"
    command = ["brain", "runs", "resume", result.run_id, *given, "--store", store._name]
    command += ["--question", first["id"], "--decision", decision]
    return f"{told}To go on: {shlex.join(command)}"


def _as_argument(decision: str, field: str | None) -> str:
    """What to write after `--decision` for a choice. `field` is what else it needs, if anything."""
    if field in (None, "text"):
        return shlex.quote(visible(decision)) + (" --text TEXT" if field else "")
    return shlex.quote(f'{{"decision": {json.dumps(decision)}, {json.dumps(field)}: ...}}')


def ask_at_terminal(pending: list[dict[str, Any]]) -> dict[str, Any]:
    """Ask each question, and return the decisions by its id. An empty reply leaves it open."""
    answers = {}
    for question in pending:
        show(f"\n{_question_text(question)}", err=True)
        if (decision := _ask_decision(question.get("choices"))) is not None:
            answers[question["id"]] = decision
    return answers


def _ask_decision(choices: dict[str, str | None] | None) -> Any:
    """Prompt for free text, or for one of `choices`, which any unambiguous prefix selects."""
    if choices is None:
        return _ask_line("Your answer (or Enter to leave it open)") or None
    while typed := _ask_line(f"{', '.join(choices)} (or Enter to leave it open)"):
        typed = "approve" if typed == "a" and {"approve", "always"} <= set(choices) else typed
        matches = [c for c in choices if c == typed] or [c for c in choices if c.startswith(typed)]
        if len(matches) == 1:
            field = choices[matches[0]]
            return {"decision": matches[0], **({field: _ask_field(field)} if field else {})}
        show(f"Type one of: {', '.join(choices)}.", err=True)
    return None


def _ask_field(name: str) -> Any:
    """Prompt for what goes with a decision, such as an edited text or new arguments."""
    if name != "arguments":
        return click.prompt(visible(name.capitalize()), err=True)
    while True:
        with contextlib.suppress(ValueError):
            if isinstance(given := json.loads(_ask_line("The arguments to change, as JSON")), dict):
                return given
        show('Type a JSON object, such as {"amount": 5}.', err=True)


def _ask_line(prompt: str) -> str:
    return str(click.prompt(visible(prompt), default="", show_default=False, err=True)).strip()


# `Keyboard`: what a user types while a run works goes to `Runner.steer`.
#
# The terminal's own echo is turned off, and the line is drawn below the progress tree instead.
#
# The rule: each key belongs either to the agent or to a question. The terminal is lent to a
# question only between two lines, and what is left over from an answer is never sent.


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
