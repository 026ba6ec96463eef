"""A cascade from cheap to costly (Chen et al., 2023, "FrugalGPT")."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from brain._values import checks
from brain.errors import ConfigError
from brain.patterns._author import (
    BasePattern,
    Child,
    ChildrenLike,
    ModelLike,
    PatternResult,
    StepLog,
)
from brain.patterns._callbacks import holds, raised

Accept = Callable[[PatternResult], object]


class Fallback(BasePattern):
    """Try patterns in order, and pass on the first result that is ok and accepted.

    A pause, a person's rejection or a stop of the enclosing budget passes through. If none
    succeeds, the result is the last one's, not ok, and its error has every reason.

    Args:
        patterns: The children, the cheapest first.
        accept: `f(result)` says whether an ok result is good enough.

    >>> Fallback([str.lower, str.upper], lambda result: result.answer.isupper()).run("Hi").answer
    'HI'
    """

    def __init__(
        self,
        patterns: ChildrenLike,
        accept: Accept | None = None,
        *,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.patterns = Child.each(patterns)
        if not self.patterns:
            raise ConfigError("Fallback needs at least one pattern, but the list is empty.")
        self.accept = checks.function("accept", accept, "result")

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        steps = StepLog("fallback_steps", **kwargs)
        return first_accepted(steps, (steps.run(c, task) for c in self.patterns), self.accept)


def first_accepted(
    steps: StepLog, tries: Iterable[PatternResult], accept: Accept | None
) -> PatternResult:
    """Take results from `tries` until one will do, or is a rejection."""
    reasons = []
    for index, result in enumerate(tries):
        if result.stop_reason == "rejected" and not result.ok:
            return steps.pass_on(result)
        try:
            if result.ok and (accept is None or holds("accept", accept, result)):
                return steps.pass_on(result)
        except Exception as error:
            failure = raised(steps, "accept", error, result.answer)
            return attrs.evolve(failure, metadata=result.metadata | failure.metadata)
        refused = f"Step {index} ({result.trace.name}) was not accepted"
        reasons.append(refused if result.ok else steps.describe(result))
    reason = "error" if result.ok else result.stop_reason
    return attrs.evolve(
        steps.pass_on(result), ok=False, error="; ".join(reasons), stop_reason=reason
    )
