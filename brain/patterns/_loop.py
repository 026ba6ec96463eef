"""A pattern fed its own answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from brain._values import checks
from brain.errors import ConfigError
from brain.patterns._author import (
    BasePattern,
    Child,
    ChildLike,
    ChildrenLike,
    ModelLike,
    PatternResult,
    StepLog,
)
from brain.patterns._callbacks import holds, raised


class Loop(BasePattern):
    """Feed a pattern its own answer until a condition holds.

    Args:
        body: A child, or a list of them that runs in order each round.
        until: `f(text, round)`, asked after each round. Rounds count from 1.
        max_iterations: The most rounds. Reaching it is ok, with that as the stop reason.

    >>> result = Loop(lambda text: text + "!", lambda text, round: len(text) > 4).run("Hi")
    >>> result.answer, result.stop_reason
    ('Hi!!!', 'condition')
    """

    def __init__(
        self,
        body: ChildLike | ChildrenLike,
        until: Callable[[str, int], object] | None = None,
        *,
        max_iterations: int = 5,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.body = Child.one_or_more(body)
        if not self.body:
            raise ConfigError("Loop needs a body, but the list is empty.")
        self.until = checks.function("until", until, "text", "round")
        self.max_iterations = checks.whole_number("max_iterations", max_iterations)

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        steps = StepLog("loop_steps", **kwargs)
        for round in range(1, self.max_iterations + 1):
            for child in self.body:
                result = steps.run(child, task, round=round)
                if not result.ok:
                    return steps.failed(result)
                task = result.answer
            try:
                if self.until and holds("until", self.until, task, round):
                    return steps.finish(result, "condition")
            except Exception as error:
                return raised(steps, f"Loop: in round {round}, until", error, task)
        return steps.finish(result, "max_iterations")
