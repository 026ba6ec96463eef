"""The attempts of one Reflexion run, and which of them is best."""

from __future__ import annotations

from typing import Any

import attrs

from brain.authoring import Handover, PatternResult, Prompt, StepLog
from brain.patterns._sources import Sources, as_well_supported, citing, numbered

_UNSCORED = 0.5  # with no evidence, it beats an attempt known to be poor and no other


@attrs.define(eq=False)
class Attempt:
    result: PatternResult
    sources: Sources | None
    score: float | None = None
    feedback: str = ""
    eligible: bool = True
    repeated: bool = False

    @property
    def answer(self) -> str:
        return self.result.answer


class Attempts:
    """Attempts in order, with their lessons.

    Attributes:
        from_draft: Whether the task is the first attempt, handed over with its sources.
        question: What was asked, in words that a retriever can search for.
        goal: The task, for a later attempt.
    """

    def __init__(self, task: str, handover: Handover | None, sources_prompt: Prompt) -> None:
        given = handover or Handover(task)
        self._handed, self._prompt = given.sources, sources_prompt
        self._all: list[Attempt] = []
        self.from_draft = given.sources is not None
        self.question = given.question
        self._task = self.question if self.from_draft else task
        self.goal = self._with(self._handed)
        self.lessons: list[str] = []
        self.scores: list[float | None] = []

    def __len__(self) -> int:
        return len(self._all)

    def add(self, result: PatternResult) -> Attempt:
        own = result.metadata.get("sources")
        self._all.append(Attempt(result, own if isinstance(own, list) else self._handed))
        self.scores.append(None)
        return self._all[-1]

    def task_of(self, attempt: Attempt) -> str:
        """The task with this attempt's sources, for whoever judges it."""
        return self._with(attempt.sources)

    def _with(self, sources: Sources | None) -> str:
        if not sources:
            return self._task
        return self._prompt.fill(task=self._task, passages=numbered(sources))

    def earlier_like(self, attempt: Attempt) -> Attempt | None:
        first = next(each for each in self._all if each.answer == attempt.answer)
        return None if first is attempt else first

    def supports(self, attempt: Attempt) -> bool:
        """Whether its sources, if any, allow it to replace the first attempt."""
        first = self._all[0]
        if attempt is first or not attempt.sources:
            return True
        return as_well_supported(attempt.answer, first.answer, self.question, attempt.sources)

    def best(self) -> Attempt:
        eligible = (each for each in self._all if each.eligible)
        return max(eligible, key=lambda each: _UNSCORED if each.score is None else each.score)

    def finish(self, steps: StepLog, stop_reason: str) -> PatternResult:
        return steps.finish(self.best().result, stop_reason, **self._report())

    def unscored(self, steps: StepLog, error: Exception, own: bool) -> PatternResult:
        """The user's `own` evaluator raised, or the judge is down. The best answer so far stays."""
        why = f"{type(error).__name__}: {error}"
        if own:
            why = f"The evaluator raised {why}"
            return steps.failed(error, why, answer=self.best().answer, **self._report())
        why = f"The judge failed, so the answer is unchecked: {why}"
        return attrs.evolve(self.finish(steps, "error"), error=why, exception=error)

    def _report(self) -> dict[str, Any]:
        best = self.best()
        report: dict[str, Any] = {"score": best.score}
        if best.sources is not None:
            report |= citing(best.result, self.question, best.sources)
            question = best.result.metadata.get("question", self.question)
            report.update(sources=best.sources, question=question)
        return report
