"""A pattern fed its own answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from brain.authoring import (
    BasePattern,
    Child,
    ChildLike,
    ChildrenLike,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    StepLog,
    checks,
)
from brain.errors import ConfigError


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
        until: Callable[[Any, int], object] | None = None,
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

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("loop_steps", **kwargs)
        for round in range(1, self.max_iterations + 1):
            for child in self.body:
                result = steps.need(child, task, round=round)
                task = result.answer
            role = f"Loop: in round {round}, until"
            if self.until and steps.holds(self.until, task, round, role=role, answer=task):
                return steps.finish(result, "condition")
        return steps.finish(result, "max_iterations")

    def draw_flow(self, pen: Pen) -> Part:
        body = pen.chain(*map(pen.child, self.body))
        return pen.repeat(body, "done?", f"again (max {self.max_iterations})")
