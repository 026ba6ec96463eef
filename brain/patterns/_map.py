"""One pattern over the parts of a task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from brain.authoring import (
    BasePattern,
    Child,
    ChildLike,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    awaited,
    checks,
    to_text,
)
from brain.errors import WrongTypeError

REDUCE = """\
These results come from the parts of one text, in order:

{answers}

Combine them into one."""


class Map(BasePattern):
    """Split the task, run a pattern on every part side by side, and keep the order.

    Every part must be ok; finished parts are always kept in `children`.

    Args:
        pattern: What runs on each part.
        split: `f(task)` gives the parts, as texts.
        reduce: A function that gets the list of answers, or any other child, which gets `prompt`.
            What a function gives other than text is the `value`, and as text the answer.
            Without one the answers are joined by blank lines, and `value` lists any typed values.
        max_workers: How many parts run at once. By default all.
        prompt: The task of `reduce`, with `{answers}`. It may use `{task}`, which the default
            leaves out, since a task is often split for being too long.

    >>> Map(str.upper, str.split, "-".join).run("to and fro").answer
    'TO-AND-FRO'
    """

    def __init__(
        self,
        pattern: ChildLike,
        split: Callable[[str], Iterable[str]],
        reduce: ChildLike | None = None,
        *,
        max_workers: int | None = None,
        prompt: str = REDUCE,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.pattern = Child(pattern)
        if split is None:
            raise WrongTypeError("split must be a function that gives the task's parts, got None.")
        self.split = checks.function("split", split, "task")
        self.reduce = None if reduce is None else Child(reduce)
        self.max_workers = checks.optional_cap("max_workers", max_workers)
        self.prompt = Prompt(prompt, "task", "answers")

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        steps = StepLog("map_steps", **kwargs)
        read = functools.partial(checks.texts, "split")
        parts = steps.call(self.split, task, role="Map: split", read=read)
        results = steps.need_all(((self.pattern, p) for p in parts), max_workers=self.max_workers)
        answers = [result.answer for result in results]
        if self.reduce is not None and self.reduce.is_function:
            reduce = self.reduce.target
            step = Child((self.reduce.name, lambda _: _reduced(awaited(reduce(answers)))))
            return steps.finish(steps.need(step, "\n\n".join(answers)))
        if self.reduce is not None and parts:  # with nothing to combine, a model would invent
            shown = "\n\n".join(f"## Part {n}\n{answer}" for n, answer in enumerate(answers, 1))
            return steps.finish(steps.need(self.reduce, self.prompt.fill(task=task, answers=shown)))
        values = [result.value for result in results]
        typed = any(value is not None for value in values)
        return steps.finish(PatternResult("\n\n".join(answers), value=values if typed else None))

    def draw_flow(self, pen: Pen) -> Part:
        split = pen.node("split").saying("each part")
        return pen.chain(split, pen.child(self.pattern), pen.child(self.reduce, "combine"))


def _reduced(value: Any) -> Any:
    if value is None or isinstance(value, str | PatternResult):
        return value
    return PatternResult(to_text(value), value=value)
