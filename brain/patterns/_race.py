"""The first good answer of several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from brain.authoring import (
    BasePattern,
    Child,
    ChildrenLike,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    StepLog,
    checks,
)
from brain.errors import ConfigError


class Race(BasePattern):
    """Run patterns all at once, and pass on the first result that is ok and accepted.

    The others are cancelled: they start no further call, and what they spent is counted. One that
    waits for a person can still be beaten. A rejection ends the race.

    Args:
        patterns: The children.
        accept: `f(result)` says whether an ok result is good enough.

    >>> Race([str.lower, str.upper], lambda result: result.answer.isupper()).run("Hi").answer
    'HI'
    """

    def __init__(
        self,
        patterns: ChildrenLike,
        accept: Callable[[PatternResult], object] | None = None,
        *,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.patterns = Child.each(patterns)
        if not self.patterns:
            raise ConfigError("Race needs at least one pattern, but the list is empty.")
        self.accept = checks.function("accept", accept, "result")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("race_steps", **kwargs)
        if (winner := steps.race([(c, task) for c in self.patterns], self.accept)) is not None:
            return steps.pass_on(winner, winner=winner.trace.name)
        reasons = [
            f"Step {index} ({each.trace.name}) was not accepted"
            if each.ok
            else steps.describe(each)
            for index, each in enumerate(steps.results)
        ]
        return steps.failed(steps.results, "; ".join(reasons))

    def draw_flow(self, pen: Pen) -> Part:
        start, parts = pen.start(), list(map(pen.child, self.patterns))
        for part in parts:
            pen.link(start, part)
        return pen.merge(start, parts, "first")
