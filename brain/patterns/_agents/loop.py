"""The one loop that every agent runs: ask the model, act on its reply, and repeat.

An agent supplies its step, in a subclass of `AgentLoop`: how it asks, and what it does with a reply
that calls for an action. The loop counts the turns, passes on what the user says meanwhile, sends
unusable replies back, and makes the result. The messages, and keeping them within the model's
context, are the `Dialogue`'s job.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Generic

from brain.authoring import (
    Bookmark,
    DeclaredPattern,
    Message,
    OutputType,
    PatternResult,
    Reply,
    Step,
    Value,
    checks,
    current_run,
    declared,
    setting,
    to_text,
)
from brain.errors import OutputError, PatternError
from brain.memory import Conversation
from brain.patterns._agents.dialogue import MAX_REPAIRS, Dialogue, Instructions


class Stuck(Exception):
    """Raised by `act` when the agent is going round in circles."""


class AgentLoop:
    """One run of an agent. As it stands it takes no action, so it asks until a reply is usable.

    Attributes:
        dialogue: The messages so far.
        output: The type of the answer, or None for text.
        steps: What the result lists as its steps.
        turn: The number of the turn in progress, from 0.
    """

    bookmark: Bookmark
    acts = False  # one that cannot act reads the user's steering, but leaves it for a later agent

    def __init__(self, dialogue: Dialogue, output: Any, max_turns: int = MAX_REPAIRS + 1) -> None:
        self.dialogue, self.output, self.max_turns = dialogue, output, max_turns
        self.steps: list[Step] = []
        self.turn = 0
        self._reply: Reply | None = None  # this turn's, kept while its action waits for a person

    def run(self) -> PatternResult:
        while self.turn < self.max_turns:
            try:
                if self._reply is None:
                    self.tell(current_run().steering(take=self.acts))
                    self._reply = self.ask()
                if not self.calls_for_action(reply := self._reply):
                    if not self.is_overtaken(reply):
                        return self.answered(reply)
                elif not self.is_last_turn:
                    with self.bookmark.at(self):
                        self.act(reply)
            except Exception as error:
                if not (isinstance(error, OutputError) and self.repair(error)):
                    return self.failed(error)
            self.turn, self._reply = self.turn + 1, None
        why = f"No answer came in max_steps={self.max_turns}."
        return PatternResult("", self.steps, self.turn, False, why, stop_reason="max_steps")

    @property
    def is_last_turn(self) -> bool:
        return self.turn == self.max_turns - 1

    def tell(self, messages: list[str]) -> None:
        """Pass on what the user has said since the last turn."""
        for text in messages:
            self.dialogue.steer(text)
            self.steps.append(Step(self.turn, text=f"(The user says: {text})"))

    def is_overtaken(self, answer: Reply) -> bool:
        """Whether the user spoke while the model wrote this answer. It then gets another turn."""
        if not (self.acts and (messages := current_run().steering())):
            return False
        draft = Message("assistant", answer.text or "(no text)", echo=answer.echo)
        self.dialogue.add(draft, remember=False)  # no check or reviewer has seen it
        self.steps.append(Step(self.turn, text=answer.text))
        self.tell(messages)
        self.max_turns += 1
        return True

    def ask(self) -> Reply:
        """The model's next reply. Raises `OutputError` if that is unusable."""
        reply = self.dialogue.ask(output=self.output)
        if not reply.text.strip():
            raise OutputError("The reply was empty.", reply)
        return reply

    def calls_for_action(self, reply: Reply) -> bool:
        """False if the reply is the answer."""
        return False

    def act(self, reply: Reply) -> None:
        """Do what the reply asks for. Change nothing on `self` until no pause can come any more."""
        raise NotImplementedError

    def repair(self, error: OutputError) -> bool:
        """Send an unusable reply back. False if the agent gives up instead."""
        said = error.reply.text if error.reply else ""
        self.steps.append(Step(self.turn, observation=str(error), text=said))
        return self.output is not None and self.dialogue.repair(error)

    def answered(self, reply: Reply) -> PatternResult:
        """The result for a reply that is the answer. A typed one's text is the value's JSON."""
        self.dialogue.conclude(reply)
        answer = reply.text
        if self.output is not None:
            answer = "null" if reply.value is None else to_text(reply.value, by_alias=True)
        steps, metadata = [*self.steps, Step(self.turn, text=answer)], self.dialogue.metadata(reply)
        return PatternResult(answer, steps, self.turn + 1, metadata=metadata, value=reply.value)

    def failed(self, error: Exception) -> PatternResult:
        return PatternResult.from_error(error, steps=self.steps, iterations=len(self.steps))


class ActingLoop(AgentLoop):
    """The loop of an agent that has tools, any of which may wait for a person."""

    acts = True
    sent_back: frozenset[int] = frozenset()  # the turns whose reply may or may not have been a call

    @staticmethod
    def go_on(begin: Callable[[], AgentLoop]) -> PatternResult:
        """Run the loop that paused in this process, if there is one, and else a new one."""
        bookmark = Bookmark()
        loop: AgentLoop = bookmark.state or begin()
        loop.bookmark = bookmark
        return loop.run()

    def can_ask_again(self) -> bool:
        """Whether such a reply can be sent back. If the model repeats it, it is the answer."""
        has_room = not self.is_last_turn and self.dialogue.can_repair
        return has_room and self.turn - 1 not in self.sent_back

    def repair(self, error: OutputError) -> bool:
        if goes_on := self.dialogue.repair(error):
            self.steps.append(Step(self.turn, observation=str(error), text="(an unusable reply)"))
        return goes_on

    def failed(self, error: Exception) -> PatternResult:
        if isinstance(error, Stuck | PatternError):  # a tool raises the latter for a rejection
            reason, turns = "stuck" if isinstance(error, Stuck) else "rejected", self.turn + 1
            return PatternResult("", self.steps, turns, False, str(error), stop_reason=reason)
        return PatternResult.from_error(error, steps=self.steps, iterations=self.turn + 1)


@declared
class ActingAgent(DeclaredPattern, Generic[Value]):
    """The settings of every agent that acts. `ReActAgent` describes them."""

    _: KW_ONLY
    instructions: Instructions = setting(checks.instructions, default="")
    max_steps: int = setting(checks.whole_number, default=8)
    output: OutputType[Value] = setting(checks.output, default=None)
    memory: Conversation | None = setting(checks.memory, default=None)
