"""An agent's conversation with its model during one run."""

from __future__ import annotations

import itertools
from typing import Any

import attrs

from brain.authoring import Message, Prompt, Reply, ask_model, current_run, to_text
from brain.errors import ContextOverflowError, OutputError
from brain.memory import Conversation

REPAIR = """\
That reply could not be used. {error}
Reply again, in full, and keep it short."""

MAX_REPAIRS = 2
_LEAST_KEPT = 500  # characters of a tool result; with less, it would be of no use


class Dialogue:
    """The instructions, the turns from memory, the task, and the turns since.

    A turn is a message together with all that answers it, so that dropping whole turns never parts
    a tool call from its result.
    """

    def __init__(
        self, instructions: str, task: str, repair_prompt: Prompt, memory: Conversation | None
    ) -> None:
        self._system = [Message("system", instructions)] if instructions else []
        self._memory = memory
        self._earlier = _turns(current_run().history) if memory is None else memory.recent_turns()
        self._task = Message("user", task, attachments=current_run().attachments)
        self._turns: list[list[Message]] = []
        self._messages = self._flattened()
        self._to_remember = [self._task]
        self._repair_prompt = repair_prompt
        self._repairs = 0
        self._sources: list[dict[str, Any]] = []

    def _flattened(self) -> list[Message]:
        turns = [self._system, *self._earlier, [self._task], *self._turns]
        return [message for turn in turns for message in turn]

    def add(self, *turn: Message, remember: bool = True) -> None:
        self._turns.append(list(turn))
        self._messages += turn
        self._to_remember += turn if remember else ()

    def conclude(self, reply: Reply) -> None:
        """The task is answered, so it becomes a turn of the memory."""
        if self._memory is not None:
            self._memory.add_turn([*self._to_remember, reply.message])

    def ask(self, *extra: Message, **options: Any) -> Reply:
        """The next reply. While the conversation is too long for the model, it is shortened."""
        while True:
            try:
                reply = ask_model([*self._messages, *extra] if extra else self._messages, **options)
            except ContextOverflowError:
                if not self._shorten():
                    raise
                self._messages = self._flattened()
            else:
                self._sources += [each for each in reply.sources if each not in self._sources]
                return reply

    def metadata(self, answer: Reply) -> dict[str, Any]:
        """The answer's confidence, and the web pages that any reply cited, where there are any."""
        found = {"confidence": answer.confidence, "sources": list(self._sources) or None}
        return {name: value for name, value in found.items() if value is not None}

    def repair(self, error: OutputError) -> bool:
        """Send an unusable reply back with its error. False once that was tried enough."""
        if self._repairs == MAX_REPAIRS:
            return False
        self._repairs += 1
        said = error.reply.text if error.reply else ""
        self.add(
            Message("assistant", said or "(no text)"),
            Message("user", str(self._repair_prompt.fill(error=str(error)))),
            remember=False,
        )
        return True

    def _shorten(self) -> bool:
        """Drop the older half of the turns, memory first; with one left, halve its results."""
        if self._earlier:
            del self._earlier[: (len(self._earlier) + 1) // 2]
            return True
        if len(self._turns) > 1:
            del self._turns[: len(self._turns) // 2]
            return True
        last = self._turns[0] if self._turns else []
        longest = max((len(m.text) for m in last if m.role == "tool"), default=0)
        last[:] = [
            attrs.evolve(m, text=cut(m.text, max(longest // 2, _LEAST_KEPT)))
            if m.role == "tool"
            else m
            for m in last
        ]
        return longest > 2 * _LEAST_KEPT


def _turns(history: tuple[Message, ...]) -> list[tuple[Message, ...]]:
    starts = [n for n, message in enumerate(history) if message.role == "user" or not n]
    return [history[a:b] for a, b in itertools.pairwise([*starts, len(history)])]


def cut(text: str, limit: int) -> str:
    """`text` without its middle if it is over `limit`, with a mark that says so."""
    if len(text) <= limit:
        return text
    tail = limit // 5
    mark = f"\n[... {len(text) - limit:,} characters cut: the result was too long ...]\n"
    return text[: limit - tail] + mark + text[len(text) - tail :]


def answer_of(reply: Reply, output: Any) -> str:
    """The text to pass on. For typed output that is the value, not the reply around it."""
    return reply.text if output is None else to_text(reply.value)
