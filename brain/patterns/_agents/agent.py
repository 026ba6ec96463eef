"""One model call."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY
from typing import Any, Generic

from brain.authoring import (
    Converted,
    DeclaredPattern,
    OutputType,
    PatternResult,
    Prompt,
    Value,
    checks,
    declared,
    setting,
)
from brain.memory import Conversation
from brain.patterns._agents.dialogue import REPAIR, Dialogue, Instructions
from brain.patterns._agents.loop import AgentLoop
from brain.patterns._examples import Examples, listed


@declared
class Agent(DeclaredPattern, Generic[Value]):
    """Ask a model once. A reply that is empty or cut off is a failure.

    `metadata` has `"confidence"` if the model has `logprobs=True`, and `"sources"` if it cites the
    web.

    Args:
        instructions: The system prompt, or a function that gives it before each model call.
        output: A type for `result.value`: attrs, dataclass, TypedDict, pydantic, `list[...]` or
            `Literal`. A reply that does not fit goes back with its error, twice at most.
        memory: A `Conversation`, whose earlier turns the model sees.
        examples: Solved tasks: `Case`s, `(task, answer)` pairs, or dicts with `task` and
            `expected`. Those nearest to the task by their words, in any language, are shown as
            earlier turns, with typed values as JSON. Of a case's several right answers, the first
            is shown. In a measurement, one with the case's own task is left out.
        shots: How many examples are shown.
        repair_prompt: Goes back with an unusable reply, with `{error}`.

    >>> from brain.testing import ScriptedModel
    >>> agent = Agent("List primes.", output=list[int], model=ScriptedModel(["[2, 3, 5]"]))
    >>> agent.run("The first three").value
    [2, 3, 5]
    """

    instructions: Instructions = setting(checks.instructions, default="")
    _: KW_ONLY
    output: OutputType[Value] = setting(checks.output, default=None)
    memory: Conversation | None = setting(checks.memory, default=None)
    examples: Converted[Iterable[Any] | None, tuple[Any, ...]] = setting(listed, default=None)
    shots: int = setting(checks.whole_number, 0, default=4)
    repair_prompt: Prompt = setting(Prompt, "error", default=REPAIR)

    def settings_changed(self, names: Collection[str]) -> None:
        self._examples = Examples.read(self.examples, self.output)

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        dialogue = Dialogue(self.instructions, task, self.repair_prompt, self.memory, policy=None)
        if shown := self._examples.nearest(task, self.shots):
            dialogue.show(shown)
        dialogue.is_streamed = self.output is None
        return AgentLoop(dialogue, self.output).run()
