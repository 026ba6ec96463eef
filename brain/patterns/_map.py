"""One pattern over the parts of a task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY
from typing import Any

from brain.authoring import (
    Child,
    ChildLike,
    Converted,
    DeclaredPattern,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    argument_for,
    as_task,
    awaited,
    checks,
    current_run,
    declared,
    gives_value,
    setting,
    to_text,
)
from brain.errors import WrongTypeError
from brain.patterns._children import OptionalChild

REDUCE = """\
These results come from the parts of one text, in order:

{answers}

Combine them into one."""


@declared
class Map(DeclaredPattern):
    """Split the task, run a pattern on every part side by side, and keep the order.

    Every part must be ok; finished parts are always kept in `children`. No part sees another's
    turns of a conversation.

    Args:
        pattern: What runs on each part.
        split: `f(task)` gives the parts: texts, or with a return hint any values.
        reduce: A function that gets the list of answers, or of values if its hint asks for those.
            Any other child gets `prompt`.
            What a function gives other than text is the `value`, and as text the answer.
            Without one the answers are joined by blank lines, and `value` lists any typed values.
        max_workers: How many parts run at once. By default all.
        prompt: The task of `reduce`, with `{answers}`. It may use `{task}`, which the default
            leaves out, since a task is often split for being too long.

    >>> Map(str.upper, str.split, "-".join).run("to and fro").answer
    'TO-AND-FRO'
    """

    pattern: Converted[ChildLike, Child] = setting(Child)
    split: Callable[[Any], Iterable[Any]] = setting(checks.function, "task")
    reduce: OptionalChild = setting(Child, default=None, optional=True)
    _: KW_ONLY
    max_workers: int | None = setting(checks.optional_cap, default=None)
    prompt: Prompt = setting(Prompt, "task", "answers", default=REDUCE)

    def settings_changed(self, names: Collection[str]) -> None:
        if self.split is None:
            raise WrongTypeError("split must be a function that gives the task's parts, got None.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("map_steps", **kwargs)
        parts = steps.call(self.split, task, role="Map: split", read=self._parts)
        jobs = [(self.pattern, as_task(part)) for part in parts]
        results = steps.need_all(jobs, max_workers=self.max_workers, apart=True)
        answers = [result.answer for result in results]
        if self.reduce is not None and self.reduce.is_function:
            return steps.finish(combined(steps, self.reduce, results))
        if self.reduce is not None and parts:  # with nothing to combine, a model would invent
            shown = "\n\n".join(f"## Part {n}\n{answer}" for n, answer in enumerate(answers, 1))
            current_run().answer_follows()
            return steps.finish(steps.need(self.reduce, self.prompt.fill(task=task, answers=shown)))
        value = values_of(results) if parts or not gives_value(self.split) else []
        return steps.finish(PatternResult("\n\n".join(answers), value=value))

    def _parts(self, given: Any) -> list[Any]:
        is_many = isinstance(given, Iterable) and not isinstance(given, str)
        return list(given) if is_many and gives_value(self.split) else checks.texts("split", given)

    def draw_flow(self, pen: Pen) -> Part:
        split = pen.node("split").saying("each part")
        return pen.chain(split, pen.child(self.pattern), pen.child(self.reduce, "combine"))


def values_of(results: list[PatternResult]) -> list[Any] | None:
    """Their values, if any has one. That of unfinished work is None."""
    values = [result.value if result.ok else None for result in results]
    return values if any(value is not None for value in values) else None


def combined(steps: StepLog, function: Child, results: list[PatternResult]) -> PatternResult:
    """Run a function as a step, on the list of answers or of values."""

    def step(_: str) -> Any:
        value = awaited(function.target(argument_for(function.target, results)))
        is_plain = value is None or isinstance(value, str | PatternResult)
        return value if is_plain else PatternResult(to_text(value, by_alias=True), value=value)

    task = "\n\n".join(result.answer for result in results)
    return steps.need(Child((function.name, step)), task)
