"""Several patterns on one task at once."""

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
    Prompt,
    StepLog,
    checks,
    current_run,
    declared,
    setting,
    takes_value,
)
from brain.errors import ConfigError
from brain.patterns._children import OptionalChild, present
from brain.patterns._map import combined, values_of

SYNTHESIZE = """\
Request:
{task}

Answers, each written without sight of the others:

{answers}

Combine them into one answer to the request. Where they disagree, keep what is best supported."""


@declared
class Parallel(DeclaredPattern):
    """Give one task to every branch at once, and combine the answers.

    Args:
        branches: A list, or `{name: child}`.
        synthesizer: Gets the request and every answer. A function whose hint is a list gets
            the branches' values. Without one, the answer is each answer under a `## name` line, and
            `value` lists any typed values.
        max_workers: How many branches run at once. By default all.
        min_ok: How many must be ok. By default all. A person's rejection of any one is final.
        prompt: The synthesizer's task, with `{task}` and `{answers}`.

    >>> Parallel({"loud": str.upper, "quiet": str.lower}).run("Hi").answer
    '## loud\\nHI\\n\\n## quiet\\nhi'
    """

    branches: Converted[ChildrenLike, list[Child]] = setting(Child.each)
    synthesizer: OptionalChild = setting(Child, default=None, optional=True)
    _: KW_ONLY
    max_workers: int | None = setting(checks.optional_cap, default=None)
    min_ok: int | None = setting(checks.optional_cap, default=None)
    prompt: Prompt = setting(Prompt, "task", "answers", default=SYNTHESIZE)

    def settings_changed(self, names: Collection[str]) -> None:
        count = checks.at_least_one("Parallel", "branch", self.branches)
        if self.min_ok and self.min_ok > count:
            raise ConfigError(f"min_ok is {self.min_ok}, but there are only {count} branches.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("parallel_steps", **kwargs)
        branches = list(present(self.branches))
        results = steps.run_all(((b, task) for b in branches), max_workers=self.max_workers)
        sections = [
            f"## {branch.name}\n{result.answer}"
            for branch, result in zip(branches, results, strict=True)
            if result.ok
        ]
        if len(sections) < min(self.min_ok or len(branches), len(branches)):
            return steps.failed(results)
        if (worst := steps.worst(results)) and worst.stop_reason == "rejected":
            # This is ok only in a run that 0.2 began, where the others could outvote a rejection.
            refusal = steps.unfinished("", "rejected", steps.describe(worst))
            if not refusal.ok:
                return refusal
        answers = "\n\n".join(sections)
        if self.synthesizer is None:
            return steps.finish(PatternResult(answers, value=values_of(results)))
        if self.synthesizer.is_function and takes_value(self.synthesizer.target):
            return steps.finish(combined(steps, self.synthesizer, [r for r in results if r.ok]))
        brief = self.prompt.fill(task=task, answers=answers)
        current_run().answer_follows()
        return steps.finish(steps.need(self.synthesizer, brief))

    def draw_flow(self, pen: Pen) -> Part:
        start, branches = pen.start(), list(map(pen.child, self.branches))
        return pen.fan(start, branches, pen.child(self.synthesizer, "combine"))
