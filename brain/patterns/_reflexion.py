"""Reflexion: learning from a failed attempt in words (Shinn et al., 2023)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from brain._values import checks
from brain.errors import ConfigError
from brain.parsing import parse_json, parse_score
from brain.patterns._agent import Agent
from brain.patterns._author import (
    BasePattern,
    Child,
    ChildLike,
    ModelLike,
    PatternResult,
    Prompt,
    StepLog,
    ask_model,
    current_run,
)
from brain.patterns._rag import numbered

EVALUATE = """\
{task}

Proposed answer:
{answer}

Score the answer from 0 (wrong) to 1 (right and complete), and say in one sentence what to do \
better. Reply as {"score": ..., "feedback": "..."}."""

REFLECT = """\
{task}

This answer scored {score} out of 1:
{answer}

In one sentence, what should the next attempt do differently?"""

RETRY = """\
{task}

An earlier attempt:
{answer}

Lessons from earlier attempts:
{lessons}

Give a better answer, and nothing else."""

SOURCED = """\
{passages}

Answer from the passages above alone.

Question: {task}"""

_VERDICT = {
    "type": "object",
    "properties": {"score": {"type": "number"}, "feedback": {"type": "string"}},
    "required": ["score", "feedback"],
}
_UNSCORED = 0.5  # with no evidence, it beats an attempt known to be poor and no other


class ReflexionAgent(BasePattern):
    """Try, score, write a lesson, and try again with the lessons. Returns the best attempt.

    >>> result = ReflexionAgent(str.upper, evaluator=lambda answer: 1.0).run("hello")
    >>> result.answer, result.metadata["score"]
    ('HELLO', 1.0)
    """

    def __init__(
        self,
        pattern: ChildLike | None = None,
        *,
        evaluator: Callable[[str], Any] | None = None,
        threshold: float = 0.8,
        max_iterations: int = 3,
        evaluate_prompt: str = EVALUATE,
        reflect_prompt: str = REFLECT,
        retry_prompt: str = RETRY,
        sources_prompt: str = SOURCED,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.pattern = Child(Agent() if pattern is None else pattern)
        self.evaluator = checks.function("evaluator", evaluator)
        self.threshold = threshold
        self.max_iterations = checks.whole_number("max_iterations", max_iterations)
        self.evaluate_prompt = Prompt(evaluate_prompt, "task", "answer")
        self.reflect_prompt = Prompt(reflect_prompt, "task", "answer", "score")
        self.retry_prompt = Prompt(retry_prompt, "task", "answer", "lessons")
        self.sources_prompt = Prompt(sources_prompt, "task", "passages")

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        steps = StepLog("reflexion_steps", **kwargs)
        given, draft = current_run().handover, None
        if given and given.sources is not None:
            steps.metadata.update(sources=given.sources, question=given.question)
            if not given.sources:
                return steps.finish(task)
            draft = PatternResult(task)
            task = self.sources_prompt.fill(task=given.question, passages=numbered(given.sources))
        attempts: list[tuple[PatternResult, float | None]] = []
        lessons: list[str] = []
        brief, reason = task, "max_iterations"
        for round in range(1, self.max_iterations + 1):
            result = draft if draft and round == 1 else steps.run(self.pattern, brief, round=round)
            if not result.ok:
                if not attempts or result.stop_reason == "rejected":
                    return steps.failed(result)
                reason = "error"
                break
            score, feedback = self._evaluate(task, result.answer)
            attempts.append((result, score))
            if score is None or score >= self.threshold:
                reason = "done" if score is None else "condition"
                break
            if round < self.max_iterations:
                lessons.append(feedback or self._reflect(task, result.answer, score))
                listed = "\n".join(f"- {lesson}" for lesson in lessons)
                brief = self.retry_prompt.fill(task=task, answer=result.answer, lessons=listed)
        best, score = max(attempts, key=lambda pair: _UNSCORED if pair[1] is None else pair[1])
        scores = [score for _, score in attempts]
        return steps.finish(best, reason, score=score, scores=scores, lessons=lessons)

    def _evaluate(self, task: str, answer: str) -> tuple[float | None, str]:
        if self.evaluator is not None:
            verdict = self.evaluator(answer)
            score, feedback = verdict if isinstance(verdict, tuple) else (verdict, "")
            return None if score is None else float(score), feedback
        prompt = self.evaluate_prompt.fill(task=task, answer=answer)
        try:
            text = ask_model(prompt, output=_VERDICT, lenient=True).text
        except ConfigError:
            raise
        except Exception:
            return None, ""
        try:
            feedback = str(parse_json(text)["feedback"])
        except (ValueError, KeyError, TypeError):
            feedback = ""
        return parse_score(text, default=None), feedback

    def _reflect(self, task: str, answer: str, score: float) -> str:
        prompt = self.reflect_prompt.fill(task=task, answer=answer, score=f"{score:g}")
        return ask_model(prompt, lenient=True).text.strip()
