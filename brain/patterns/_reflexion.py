"""Reflexion: learning from a failed attempt in words (Shinn et al., 2023)."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from typing import Any

import attrs

from brain.authoring import (
    Child,
    ChildLike,
    Converted,
    DeclaredPattern,
    Handover,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    ask_model,
    checks,
    clip,
    current_run,
    declared,
    setting,
    warn,
)
from brain.errors import ConfigError
from brain.memory import SemanticMemory
from brain.parsing import parse_json, parse_score
from brain.patterns._agents.agent import Agent
from brain.patterns._agents.sources import Sources, as_well_supported, citing, numbered
from brain.retrieval import retrieve

EVALUATE = """\
{task}

Proposed answer:
{answer}

Score the answer from 0 (wrong) to 1 (right and complete). Reply as {"score": ...}."""

REFLECT = """\
{task}

This answer scored {score} out of 1:
{answer}

In one sentence: what is wrong with it, and what should the next attempt do differently?"""

RETRY = """\
{task}

An earlier attempt:
{answer}

Lessons from earlier attempts:
{lessons}

Give a better answer, and nothing else."""

RECALL = """\
{task}

Lessons from earlier tasks like this one:
{lessons}"""

SOURCED = """\
{passages}

The answer must come from the passages above alone, and cite them like [1].

Question: {task}"""

# No feedback is asked for here: a good answer needs none, and a small model rambles in it.
_VERDICT = {"type": "object", "properties": {"score": {"type": "number"}}, "required": ["score"]}
_THRESHOLD = float("0.8")  # an object of its own, which tells the default from a user's 0.8
_DRAFT = Child(("draft", lambda answer: answer))  # so that it is listed like any other attempt


def _child_or_agent(given: ChildLike | None) -> Child:
    return Child(Agent() if given is None else given)


@declared
class ReflexionAgent(DeclaredPattern):
    """Try, score, write a lesson, and try again with the lessons.

    It returns the best attempt, the earliest on a tie, and ends as `condition` at the threshold,
    as `max_iterations`, or as `done` when there is nothing to go on, such as no score. `metadata`
    has that attempt's `score` (None if it got none), all `scores`, and the `lessons`.

    Given an `evaluator` or a `threshold`, it is ok only as `condition`. With neither it only
    refines, and is ok once it has an attempt. Its `error` then tells of a judge or a later attempt
    that failed.

    After a step that has sources, such as a `RAGAgent`, the task is the first attempt: a draft
    answer to that step's question. A model's score is weak evidence, so where there are sources a
    revision must also be as well supported by them as the first attempt. The scores of an
    `evaluator` decide alone.

    Args:
        pattern: What makes the attempts. By default, one model call.
        evaluator: A function of the answer that gives a score from 0 to 1, `(score, feedback)`,
            or None for no score. Feedback is the lesson; without it, a model writes one. By
            default, a model gives both.
        threshold: The score that is good enough, from 0 to 1.
        max_iterations: The most attempts.
        best_effort: Makes reaching `max_iterations` with too low a score ok.
        repeat_tools: Whether each try makes its own tool calls, though another has made the same.
        lessons: A `SemanticMemory` that keeps each lesson. A later run starts with those whose
            words or tasks are closest to its own.
        namespace: Whose they are in that memory: a text, or a function of the run's context. A run
            that has a context, or is served, needs it.
        evaluate_prompt: Asks for the score, with `{task}` and `{answer}`.
        reflect_prompt: Asks for a lesson, with `{task}`, `{answer}` and `{score}`.
        retry_prompt: The task of each later attempt, with `{task}`, `{answer}` and `{lessons}`.
        recall_prompt: The first attempt's task if lessons are recalled, with `{task}`, `{lessons}`.
        sources_prompt: The `{task}` of the first three where there are sources, with `{passages}`
            and the question as `{task}`.

    >>> from brain.testing import ScriptedModel
    >>> def brief(answer):
    ...     return (1.0, "") if len(answer) < 10 else (0.0, "Use one word.")
    >>> model = ScriptedModel(["It is, of course, Paris.", "Paris"])
    >>> result = ReflexionAgent(evaluator=brief, model=model).run("Capital of France?")
    >>> result.answer, result.metadata["lessons"]
    ('Paris', ['Use one word.'])
    """

    pattern: Converted[ChildLike | None, Child] = setting(_child_or_agent, default=None)
    _: KW_ONLY
    evaluator: Callable[[Any], Any] | None = setting(checks.function, "answer", default=None)
    threshold: float = setting(checks.amount, default=_THRESHOLD)
    max_iterations: int = setting(checks.whole_number, default=3)
    best_effort: bool = False
    repeat_tools: bool = False
    lessons: SemanticMemory | None = None
    namespace: str | Callable[[Any], str] | None = setting(checks.owner, default=None)
    evaluate_prompt: Prompt = setting(Prompt, "task", "answer", default=EVALUATE)
    reflect_prompt: Prompt = setting(Prompt, "task", "answer", "score", default=REFLECT)
    retry_prompt: Prompt = setting(Prompt, "task", "answer", "lessons", default=RETRY)
    recall_prompt: Prompt = setting(Prompt, "task", "lessons", default=RECALL)
    sources_prompt: Prompt = setting(Prompt, "task", "passages", default=SOURCED)

    def settings_changed(self, names: Collection[str]) -> None:
        if (threshold := self.threshold) > 1:
            raise ConfigError(f"threshold must be from 0 to 1, as scores are, got {threshold}.")
        if "threshold" in names:
            self._has_threshold = threshold is not _THRESHOLD
        checks.instance("lessons must be a SemanticMemory", self.lessons, SemanticMemory | None)

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("reflexion_steps", **kwargs)
        steps.as_tries(self.pattern, repeat_tools=self.repeat_tools)
        tried = Attempts(task, current_run().handover, self.sources_prompt)
        steps.metadata.update(scores=tried.scores, lessons=tried.lessons)
        lookup = Handover(tried.question)  # a retriever must not search for the lessons
        if (recalled := self._recall(tried.question)) and not tried.from_draft:
            brief = self.recall_prompt.fill(task=task, lessons=_listed(recalled))
            result = steps.attempt(self.pattern, brief, round=1, handover=lookup)
        else:
            result = steps.attempt(_DRAFT if tried.from_draft else self.pattern, task, round=1)
        while result.ok:
            attempt = tried.add(result)
            if attempt.sources == [] and (tried.from_draft or self.evaluator is None):
                return self._end(steps, tried, "done")  # nothing was found: a retry would invent
            if (error := self._evaluate(steps, attempt, tried)) is not None:
                return self._unscored(steps, tried, error)
            if attempt.score is None:
                fault = f"The {'evaluator' if self.evaluator else 'judge'} gave no score."
                return self._end(steps, tried, "done", fault)
            reason = self._reason_to_stop(attempt, attempt.score, tried)
            if reason is None or (reason == "max_iterations" and self.lessons is not None):
                self._learn(attempt, tried)
            if reason is not None:
                return self._end(steps, tried, reason)
            lessons = _listed([*recalled, *tried.lessons])
            brief = self.retry_prompt.fill(task=tried.goal, answer=result.answer, lessons=lessons)
            result = steps.attempt(self.pattern, brief, round=len(tried) + 1, handover=lookup)
        if not tried:
            return steps.failed(result)
        return self._end(steps, tried, "error", steps.describe(result), result.exception)

    def draw_flow(self, pen: Pen) -> Part:
        attempt = pen.child(self.pattern)
        score = pen.node(f"score ≥ {self.threshold:g}?", "decision")
        scored, lesson = pen.chain(attempt, score), pen.node("reflect")
        pen.link(score, lesson, f"no (max {self.max_iterations})", dashed=True)
        pen.link(lesson, attempt, "lessons")
        return scored

    def _end(
        self,
        steps: StepLog,
        tried: Attempts,
        reason: str,
        fault: str | None = None,
        exception: BaseException | None = None,
    ) -> PatternResult:
        """The best attempt. `fault` says what went wrong, and is told also if the result is ok."""
        best, report = tried.best(), tried.report()
        is_condition = self._has_threshold or self.evaluator is not None
        excused = self.best_effort and reason == "max_iterations"
        if reason == "condition" or excused or not is_condition:
            result = steps.finish(best.result, reason, **report)
        else:
            got = "no score" if best.score is None else f"a score of {best.score:g}"
            why = f"No attempt reached threshold={self.threshold:g}: the best has {got}."
            result = steps.unfinished(best.result, reason, why, **report)
        return attrs.evolve(result, error=fault or result.error, exception=exception)

    def _unscored(self, steps: StepLog, tried: Attempts, error: Exception) -> PatternResult:
        """The best so far, where the user's evaluator raised or the judge is down."""
        why = f"{type(error).__name__}: {error}"
        if self.evaluator is not None:
            why = f"The evaluator raised {why}"
            return steps.failed(error, why, answer=tried.best().answer, **tried.report())
        why = f"The judge failed, so the answer is unchecked: {why}"
        return self._end(steps, tried, "error", why, error)

    def _evaluate(self, steps: StepLog, attempt: Attempt, tried: Attempts) -> Exception | None:
        """Score the attempt, or give the reason why that failed."""
        verdict, error = None, None
        if self.evaluator is not None:
            options: Any = {"role": "evaluator", "read": _own_verdict}
            verdict, error = steps.try_call(self.evaluator, attempt.answer, **options)
        elif attempt.sources and (same := tried.earlier_like(attempt)) is not None:
            # A second score for one answer would be noise, and a third try the same again.
            verdict, attempt.eligible, attempt.repeated = (same.score, ""), False, True
        else:
            task = tried.task_with(attempt.sources)
            prompt = self.evaluate_prompt.fill(task=task, answer=attempt.answer)
            text, error = _ask("The judge", prompt, _VERDICT)
            verdict, attempt.eligible = _model_verdict(text), tried.supports(attempt)
        attempt.score, attempt.feedback = verdict or (None, "")
        tried.scores[-1] = attempt.score
        return error

    def _reason_to_stop(self, attempt: Attempt, score: float, tried: Attempts) -> str | None:
        if score >= self.threshold:
            return "condition" if attempt.eligible else "done"
        if len(tried) == self.max_iterations:
            return "max_iterations"
        return "done" if attempt.repeated else None

    def _learn(self, attempt: Attempt, tried: Attempts) -> None:
        task, score = tried.task_with(attempt.sources), f"{attempt.score:g}"
        prompt = self.reflect_prompt.fill(task=task, answer=attempt.answer, score=score)
        lesson = attempt.feedback or _ask("The call for a lesson", prompt)[0]
        tried.lessons.append(lesson or f"That answer scored {score} out of 1.")
        if lesson and self.lessons is not None:
            # With its task, so that a like task finds it. Done again on a resume, it adds nothing.
            text = f"{lesson} (From: {clip(tried.question, 200)})"
            self.lessons.remember(text, self.namespace, from_answer=True)

    def _recall(self, question: str) -> list[str]:
        if (memory := self.lessons) is None:
            return []

        def lessons(query: str) -> object:
            return memory.retrieve(query, self.namespace)

        return [hit["text"] for hit in retrieve(lessons, question)]


def _listed(lessons: list[str]) -> str:
    return "\n".join(f"- {lesson}" for lesson in dict.fromkeys(lessons))


def _ask(what: str, prompt: str, output: Any = None) -> tuple[str, Exception | None]:
    """The reply, or why there is none: a call that fails here must not cost the answer in hand."""
    try:
        return ask_model(prompt, output=output, lenient=True).text.strip(), None
    except ConfigError:
        raise
    except Exception as error:
        warn(f"{what} failed", error=error)
        return "", error


def _model_verdict(text: str) -> tuple[float | None, str]:
    """The score, and any reasons that came with it, which save the call for a lesson."""
    try:
        feedback = str(parse_json(text)["feedback"] or "").strip()
    except (ValueError, KeyError, TypeError):
        gives_reasons = len(text.split()) > 4 and not text.startswith(("{", "```"))
        feedback = text if gives_reasons else ""
    return parse_score(text, default=None), feedback


def _own_verdict(verdict: Any) -> tuple[float | None, str]:
    is_pair = isinstance(verdict, tuple | list) and len(verdict) == 2
    score, feedback = verdict if is_pair else (verdict, "")
    if score is not None and not hasattr(score, "__float__"):
        verdicts = "a score from 0 to 1, (score, feedback) or None"
        raise checks.wrong_type(f"An evaluator must be a function that gives {verdicts}", verdict)
    return checks.score("evaluator", score), str(feedback or "")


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
        self.goal = self.task_with(self._handed)
        self.lessons: list[str] = []
        self.scores: list[float | None] = []

    def __len__(self) -> int:
        return len(self._all)

    def add(self, result: PatternResult) -> Attempt:
        own = result.metadata.get("sources")
        self._all.append(Attempt(result, own if isinstance(own, list) else self._handed))
        self.scores.append(None)
        return self._all[-1]

    def task_with(self, sources: Sources | None) -> str:
        """The task, with these passages if there are any."""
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

    def report(self) -> dict[str, Any]:
        best = self.best()
        report: dict[str, Any] = {"score": best.score}
        if best.sources is not None:
            report |= citing(best.result, self.question, best.sources)
            question = best.result.metadata.get("question", self.question)
            report.update(sources=best.sources, question=question)
        return report
