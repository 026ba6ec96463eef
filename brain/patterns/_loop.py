"""A pattern fed its own answer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from typing import Any

from brain.authoring import (
    Child,
    ChildLike,
    ChildrenLike,
    Converted,
    DeclaredPattern,
    Part,
    PatternResult,
    Pen,
    StepLog,
    checks,
    current_run,
    declared,
    setting,
)
from brain.errors import ConfigError
from brain.patterns._children import present

Until = Callable[[Any, int], object]


@declared
class Loop(DeclaredPattern):
    """Feed a pattern its own answer until a condition holds.

    Args:
        body: A child, or a list of them that runs in order each round.
        until: `f(text, round)`, asked after each round. Rounds count from 1.
        max_iterations: The most rounds. Reaching it is not ok if `until` never held.
        best_effort: Makes that ok.

    >>> result = Loop(lambda text: text + "!", lambda text, round: len(text) > 4).run("Hi")
    >>> result.answer, result.stop_reason
    ('Hi!!!', 'condition')
    """

    body: Converted[ChildLike | ChildrenLike, list[Child]] = setting(Child.one_or_more)
    until: Until | None = setting(checks.function, "text", "round", default=None)
    _: KW_ONLY
    max_iterations: int = setting(checks.whole_number, default=5)
    best_effort: bool = False

    def settings_changed(self, names: Collection[str]) -> None:
        if not self.body:
            raise ConfigError("Loop needs a body, but the list is empty.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("loop_steps", **kwargs)
        result = PatternResult(task, value=current_run().value)
        for round in range(1, self.max_iterations + 1):
            for child in present(self.body):
                result = steps.need(child, task, round=round)
                task = steps.hand_on(result, keep=True)
            if self.until:
                role = f"Loop: in round {round}, until"
                if steps.holds(self.until, task, round, role=role, answer=task):
                    return steps.finish(result, "condition")
        why = f"until did not hold within max_iterations={self.max_iterations}."
        return steps.unfinished(result, "max_iterations", why, self.best_effort or not self.until)

    def draw_flow(self, pen: Pen) -> Part:
        body = pen.chain(*map(pen.child, self.body))
        return pen.repeat(body, "done?", f"again (max {self.max_iterations})")
