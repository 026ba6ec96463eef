"""One pattern over the parts of a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from brain._values import checks
from brain._values.plain import to_text
from brain.errors import WrongTypeError
from brain.patterns._author import (
    BasePattern,
    Child,
    ChildLike,
    ModelLike,
    PatternResult,
    Prompt,
    StepLog,
)
from brain.patterns._callbacks import ask, call, is_function, raised, texts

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
        try:
            parts = ask("split", self.split, task, read=lambda parts: texts("split", parts))
        except Exception as error:
            return raised(steps, "Map: split", error)
        results = steps.run_all(((self.pattern, p) for p in parts), max_workers=self.max_workers)
        if (failure := steps.worst(results)) is not None:
            return steps.failed(failure)
        answers = [result.answer for result in results]
        if self.reduce is not None and is_function(self.reduce):
            reduce = self.reduce.target
            step = Child((self.reduce.name, lambda _: _reduced(call(reduce, answers))))
            result = steps.run(step, "\n\n".join(answers))
        elif self.reduce is not None and parts:  # with nothing to combine, a model would invent
            shown = "\n\n".join(f"## Part {n}\n{answer}" for n, answer in enumerate(answers, 1))
            result = steps.run(self.reduce, self.prompt.fill(task=task, answers=shown))
        else:
            values = [result.value for result in results]
            typed = any(value is not None for value in values)
            result = PatternResult("\n\n".join(answers), value=values if typed else None)
        return steps.finish(result) if result.ok else steps.failed(result)


def _reduced(value: Any) -> Any:
    if value is None or isinstance(value, str | PatternResult):
        return value
    return PatternResult(to_text(value), value=value)
