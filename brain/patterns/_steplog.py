"""Running a combinator's children, and keeping their records."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from brain._runtime import outcome
from brain._runtime.branches import parallel_map
from brain._runtime.current import Handover
from brain._runtime.frame import INHERIT, current_frame
from brain._values.result import PatternResult, Step
from brain._values.span import DONE, Span
from brain.errors import ConfigError
from brain.patterns._children import Child, ChildLike

Entry = tuple[Span, int | None]  # a child's finished span, and its round
Job = tuple[Child | ChildLike, str] | tuple[Child | ChildLike, str, Handover]


@attrs.define
class ChainStepRecord:
    """One run of one child. `to_dict()` is its row in `chain_steps`, `loop_steps` and the like."""

    step_index: int
    pattern_name: str
    task: str
    answer: str
    iterations: int
    ok: bool
    error: str | None = None
    seconds: float = 0.0
    tokens: int = 0
    usd: float | None = 0.0

    def to_dict(self) -> dict[str, Any]:
        """A flat dict, with `pattern_name` as `pattern`."""
        return {name.removesuffix("_name"): value for name, value in attrs.asdict(self).items()}


class StepLog:
    """Runs children for one call of a combinator's `run`, and builds its result.

    A child's exception comes back as a failed result. The result lists each child's run in
    `metadata[key]`, and has all their steps and iterations. So does that of a run that was paused
    or stopped midway.

    Args:
        key: The name of the list in the metadata, such as `"loop_steps"`.
        **kwargs: These go on to each child pattern whose `run` takes them.

    Attributes:
        metadata: More for the result's metadata. Add to it at any time.
        results: The result of each child so far.
        withheld: While this is True, the pattern's result has no children or steps, and its rows
            have no texts, also if it is paused or stopped. Give `finish` or `failed` a text of
            your own, and the children's work is then only in the trace.

    >>> from brain.patterns import BasePattern
    >>> class Twice(BasePattern):
    ...     def run(self, task, **kwargs):
    ...         steps = StepLog("twice_steps", **kwargs)
    ...         for round in (1, 2):
    ...             result = steps.run(lambda text: text + "!", task, round=round)
    ...             if not result.ok:
    ...                 return steps.failed(result)
    ...             task = result.answer
    ...         return steps.finish(task)
    >>> [row["answer"] for row in Twice().run("Hi").metadata["twice_steps"]]
    ['Hi!', 'Hi!!']
    """

    def __init__(self, key: str | None, /, **kwargs: Any) -> None:
        frame = current_frame()
        if frame is None:
            raise ConfigError("A StepLog belongs to one run. Make it inside the pattern's run().")
        frame.progress = self._so_far
        self._key, self._kwargs = key, kwargs
        self._span, self._from_trace = frame.span, False
        self._log: list[Entry] = []
        self.metadata: dict[str, Any] = {}

    @property
    def results(self) -> list[PatternResult]:
        return [outcome.copy(span.value) for span, _ in self._entries()]

    @property
    def withheld(self) -> bool:
        return self._span._withheld

    @withheld.setter
    def withheld(self, withheld: bool) -> None:
        # On the span, since that is what a store keeps and what `children` is filled from.
        others = {k: v for k, v in (self._span.details or {}).items() if k != "withheld"}
        self._span.details = {**others, "withheld": True} if withheld else others or None

    def include_tools(self) -> None:
        """List every child of this run, those that it calls as tools too, in the trace's order."""
        self._from_trace = True

    def _entries(self) -> list[Entry]:
        if not self._from_trace:
            return self._log
        rounds = dict(self._log)
        done = (span for span in self._span.patterns() if span.state == DONE)
        return [(span, rounds.get(span)) for span in done]

    def run(
        self,
        child: Child | ChildLike,
        task: str,
        /,
        *,
        round: int | None = None,
        handover: Handover | None = INHERIT,
        **kwargs: Any,
    ) -> PatternResult:
        """Run one child. `round` goes in its record, and `handover` to its `current_run()`."""
        span = self._run(child, task, handover, kwargs)
        self._log.append((span, round))
        return outcome.copy(span.value)

    def run_all(
        self,
        jobs: Iterable[Job],
        *,
        round: int | None = None,
        max_workers: int | None = None,
    ) -> list[PatternResult]:
        """Run each `(child, task)`, or `(child, task, handover)`, side by side, keeping order."""
        numbered = list(enumerate(jobs))
        finished = {}

        def run_job(job: tuple[int, Any]) -> PatternResult:
            index, (child, task, *handover) = job
            finished[index] = self._run(child, task, handover[0] if handover else INHERIT, {})
            return outcome.copy(finished[index].value)

        try:
            return parallel_map(run_job, numbered, max_workers)
        finally:
            self._log += [(span, round) for _, span in sorted(finished.copy().items())]

    def _run(self, child: Any, task: str, handover: Any, kwargs: dict[str, Any]) -> Span:
        frame = current_frame()
        if frame is None:
            raise ConfigError("This thread is not in the run. Start it with parallel_map().")
        child = child if type(child) is Child else Child(child)
        span: Span = child.span(
            frame, task, self._kwargs | kwargs if kwargs else self._kwargs, handover
        )
        return span

    @staticmethod
    def raised(result: PatternResult) -> bool:
        """Whether a child's result stands for an exception from its `run`."""
        return result.trace.exception is not None

    @staticmethod
    def worst(results: Iterable[PatternResult]) -> PatternResult | None:
        """The first rejection, since that is final; else the first failure; else None."""
        failures = (result for result in results if not result.ok)
        return min(failures, key=lambda result: result.stop_reason != "rejected", default=None)

    def finish(
        self, answer: str | PatternResult, stop_reason: str = "done", **metadata: Any
    ) -> PatternResult:
        """An ok result. Given a child's result, it has that one's answer, value and sources."""
        result = self._result(metadata)
        result.stop_reason = stop_reason
        if isinstance(answer, PatternResult):
            result.answer, result.value = answer.answer, answer.value
            result.metadata = {**sources_of(answer), **result.metadata}
        else:
            result.answer = answer
        return result

    def failed(
        self,
        cause: PatternResult | str | Exception,
        error: str | None = None,
        *,
        answer: str | None = None,
        stop_reason: str | None = None,
        **metadata: Any,
    ) -> PatternResult:
        """A result that is not ok, because of a child's result, a message or an exception.

        After a child it says `Step 0 (Name) failed: ...`, and has that child's answer and stop
        reason, so a rejection stays one. `error`, `answer` and `stop_reason` replace those.
        """
        if isinstance(cause, Exception):
            cause = PatternResult.from_error(cause)
        elif isinstance(cause, str):
            cause = PatternResult(ok=False, error=cause)
        result = self._result(metadata)
        result.ok, result.error = False, error or self.describe(cause)
        result.answer = cause.answer if answer is None else answer
        result.exception = cause.exception
        result.stop_reason = stop_reason or ("error" if cause.ok else cause.stop_reason)
        return result

    def describe(self, result: PatternResult) -> str:
        """Which step a failed result is of, and why it failed."""
        why = result.error or result.stop_reason
        entries = self._entries()
        for index in reversed(range(len(entries))):
            if (span := entries[index][0]) is result.trace:
                return (
                    f"Step {index} ({span.name}) {'raised' if span.exception else 'failed'}: {why}"
                )
        return why

    def pass_on(self, child: PatternResult, **metadata: Any) -> PatternResult:
        """A child's result as this pattern's own, ok or not, with that child's metadata too."""
        own = self._result(metadata)
        return attrs.evolve(
            child,
            steps=own.steps,
            iterations=own.iterations,
            metadata={**child.metadata, **own.metadata},
        )

    def _so_far(self) -> PatternResult:
        return self._result({})

    def _result(self, metadata: dict[str, Any]) -> PatternResult:
        steps, rows, before = [], [], 0
        withheld = self.withheld
        for index, (span, round) in enumerate(self._entries()):
            result, usage = span.value, span.usage
            for s in () if withheld else result.steps:
                steps.append(
                    Step(
                        s.index + before, s.thought, s.action, s.action_input, s.observation, s.text
                    )
                )
            before += result.iterations
            row = {  # a ChainStepRecord's dict: to make the record first would slow a step by 5%
                "step_index": index,
                "pattern": span.name,
                "task": span.task,
                "answer": span.answer,
                "iterations": result.iterations,
                "ok": span.ok,
                "error": span.error,
                "seconds": span.seconds,
                "tokens": usage.input_tokens + usage.output_tokens,
                "usd": usage.usd,
            }
            if withheld:
                row.update(task="", answer="", error=None)
            if round is not None:
                row["round"] = round
            rows.append(row)
        listed = {} if self._key is None else {self._key: rows}
        return PatternResult("", steps, before, metadata={**self.metadata, **listed, **metadata})


def sources_of(result: PatternResult) -> dict[str, Any]:
    """A result's `sources`, the `question` that they were found for, and which it `cited`."""
    if "sources" not in result.metadata:
        return {}
    question = result.metadata.get("question")
    return {
        "sources": result.metadata["sources"],
        "question": question if isinstance(question, str) else result.trace.task,
        **({"cited": result.metadata["cited"]} if "cited" in result.metadata else {}),
    }
