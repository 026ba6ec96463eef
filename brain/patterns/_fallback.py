"""A cascade from cheap to costly (Chen et al., 2023, "FrugalGPT")."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY
from typing import Any

import attrs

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

NOTHING_TO_TRY = "There was no step to try."

Accept = Callable[[PatternResult], object]


@declared
class Fallback(DeclaredPattern):
    """Try patterns in order, and pass on the first result that is ok and accepted.

    A pause, a person's rejection or a stop of the enclosing budget passes through. If none
    succeeds, the result is the last one's, not ok, and its error has every reason.

    An `accept` that raises ends the pattern, as a failure that keeps the answer.

    Args:
        patterns: The children, the cheapest first.
        accept: `f(result)` says whether an ok result is good enough.
        repeat_tools: Whether each try makes its own tool calls, though another has made the same.

    >>> Fallback([str.lower, str.upper], lambda result: result.answer.isupper()).run("Hi").answer
    'HI'
    """

    patterns: Converted[ChildrenLike, list[Child]] = setting(Child.each)
    accept: Accept | None = setting(checks.function, "result", default=None)
    _: KW_ONLY
    repeat_tools: bool = False

    def settings_changed(self, names: Collection[str]) -> None:
        checks.at_least_one("Fallback", "pattern", self.patterns)

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("fallback_steps", **kwargs)
        steps.as_tries(*self.patterns, repeat_tools=self.repeat_tools)
        tries = (steps.run(child, task) for child in present(self.patterns))
        return first_accepted(steps, tries, self.accept)

    def draw_flow(self, pen: Pen) -> Part:
        parts = list(map(pen.child, self.patterns))
        for failed, following in itertools.pairwise(parts):
            pen.link(failed.saying(""), following, "else", dashed=True)
        return pen.merge(parts[0], parts, "ok")


def first_accepted(
    steps: StepLog, tries: Iterable[PatternResult], accept: Accept | None
) -> PatternResult:
    """Take results from `tries` until one will do."""
    reasons, result = [], PatternResult(ok=False)
    for index, result in enumerate(tries):
        steps.metadata = {**result.metadata}
        is_rejected = result.stop_reason == "rejected" and not result.ok
        if is_rejected or (result.ok and (accept is None or steps.accepts(accept, result))):
            steps.choose(result if result.ok else None)
            return steps.pass_on(result)  # as it is, since this pattern adds nothing to a result
        reasons.append(why_not(steps, index, result))
    steps.choose(None)
    spans = list(result.trace.walk())
    if any(span.reused for span in spans):
        reasons.append("A tool that must run in each try, as in polling, needs idempotent=True")
    if len(reasons) > 1 and any(span.kind == "wait" and span.answer for span in spans):
        reasons.append("Tries share their events. For a new one in each, pass repeat_tools=True")
    error = "; ".join(reasons) or NOTHING_TO_TRY
    reason = "error" if result.ok else result.stop_reason
    return attrs.evolve(steps.pass_on(result), ok=False, error=error, stop_reason=reason)


def why_not(steps: StepLog, index: int, result: PatternResult) -> str:
    """Why a child's result was not taken: it failed, or `accept` turned it down."""
    refused = f"Step {index} ({result.trace.name}) was not accepted"
    return refused if result.ok else steps.describe(result)
