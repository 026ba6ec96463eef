"""The first good answer of several."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import KW_ONLY
from typing import Any

from brain.authoring import (
    Child,
    ChildrenLike,
    Converted,
    DeclaredPattern,
    Part,
    PatternResult,
    Pen,
    StepLog,
    checks,
    declared,
    setting,
)
from brain.patterns._children import present
from brain.patterns._fallback import NOTHING_TO_TRY, Accept, why_not


@declared
class Race(DeclaredPattern):
    """Run patterns all at once, and pass on the first result that is ok and accepted.

    The others are cancelled: they start no further call, and what they spent is counted. One that
    waits for a person can still be beaten. A rejection ends the race.

    A loser's tool that is under way is seen to its end. Other work that cannot be interrupted is
    left behind after half a second: its call is counted, but not its tokens. `metadata["winner"]`
    names the winner, and a resume has the same one.

    Args:
        patterns: The children.
        accept: `f(result)` says whether an ok result is good enough.
        repeat_tools: Whether each try makes its own tool calls, though another has made the same.

    >>> Race([str.lower, str.upper], lambda result: result.answer.isupper()).run("Hi").answer
    'HI'
    """

    patterns: Converted[ChildrenLike, list[Child]] = setting(Child.each)
    accept: Accept | None = setting(checks.function, "result", default=None)
    _: KW_ONLY
    repeat_tools: bool = False

    def settings_changed(self, names: Collection[str]) -> None:
        checks.at_least_one("Race", "pattern", self.patterns)

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("race_steps", **kwargs)
        if not (rivals := list(present(self.patterns))):
            return steps.failed(NOTHING_TO_TRY)
        steps.as_tries(*rivals, repeat_tools=self.repeat_tools)
        if (winner := steps.race([(child, task) for child in rivals], self.accept)) is not None:
            return steps.pass_on(winner, winner=winner.trace.name)
        reasons = [why_not(steps, index, each) for index, each in enumerate(steps.results)]
        return steps.failed(steps.results, "; ".join(reasons))

    def draw_flow(self, pen: Pen) -> Part:
        start, parts = pen.start(), list(map(pen.child, self.patterns))
        for part in parts:
            pen.link(start, part)
        return pen.merge(start, parts, "first")
