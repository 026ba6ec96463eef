"""One model call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Generic, overload

from brain.authoring import (
    BasePattern,
    ModelLike,
    PatternResult,
    Prompt,
    Step,
    Value,
    checks,
    current_run,
)
from brain.errors import OutputError
from brain.memory import Conversation
from brain.patterns._agents.dialogue import REPAIR, Dialogue, Instructions, answer_of
from brain.patterns._agents.examples import Examples, listed


class Agent(BasePattern, Generic[Value]):
    """Ask a model once.

    `metadata` has `"confidence"` if the model has `logprobs=True`, and `"sources"` if it cites the
    web.

    Args:
        instructions: The system prompt, or a function that gives it before each model call.
        output: A type for `result.value`: attrs, dataclass, TypedDict, pydantic, `list[...]` or
            `Literal`. A reply that does not fit goes back with its error, twice at most.
        memory: A `Conversation`, whose earlier turns the model sees.
        examples: Solved tasks: `Case`s, `(task, answer)` pairs, or dicts with `task` and
            `expected`. Those nearest to the task, by their words, are shown as earlier turns.
        shots: How many examples are shown.
        repair_prompt: Goes back with an unusable reply, with `{error}`.

    >>> from brain.testing import ScriptedModel
    >>> agent = Agent("List primes.", output=list[int], model=ScriptedModel(["[2, 3, 5]"]))
    >>> agent.run("The first three").value
    [2, 3, 5]
    """

    @overload
    def __init__(
        self,
        instructions: Instructions = ...,
        *,
        output: type[Value],
        memory: Conversation | None = ...,
        examples: Iterable[Any] | None = ...,
        shots: int = ...,
        repair_prompt: str = ...,
        name: str | None = ...,
        model: ModelLike | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        instructions: Instructions = ...,
        *,
        output: Any = ...,
        memory: Conversation | None = ...,
        examples: Iterable[Any] | None = ...,
        shots: int = ...,
        repair_prompt: str = ...,
        name: str | None = ...,
        model: ModelLike | None = ...,
    ) -> None: ...
    def __init__(
        self,
        instructions: Instructions = "",
        *,
        output: Any = None,
        memory: Conversation | None = None,
        examples: Iterable[Any] | None = None,
        shots: int = 4,
        repair_prompt: str = REPAIR,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.instructions = checks.instructions(instructions)
        self.output = checks.output(output)
        self.memory = checks.memory(memory)
        self.examples = listed(examples)
        self.shots = checks.whole_number("shots", shots, 0)
        self._examples = Examples.read(self.examples, output)
        self.repair_prompt = Prompt(repair_prompt, "error")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        dialogue = Dialogue(self.instructions, task, self.repair_prompt, self.memory, policy=None)
        if shown := self._examples.nearest(task, self.shots):
            dialogue.show(shown)
        steps: list[Step] = []
        if self.output is None:
            current_run().answer_follows()
        while True:
            try:
                reply = dialogue.ask(output=self.output)
            except OutputError as error:
                said = error.reply.text if error.reply else ""
                steps.append(Step(len(steps), observation=str(error), text=said))
                if self.output is None or not dialogue.repair(error):
                    return PatternResult.from_error(error, steps=steps, iterations=len(steps))
            except Exception as error:
                return PatternResult.from_error(error, steps=steps, iterations=len(steps))
            else:
                dialogue.conclude(reply)
                answer = answer_of(reply, self.output)
                steps.append(Step(len(steps), text=answer))
                metadata = dialogue.metadata(reply)
                return PatternResult(
                    answer, steps, len(steps), metadata=metadata, value=reply.value
                )
