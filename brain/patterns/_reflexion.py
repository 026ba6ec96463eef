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
_UNSCORED = 0.5  # an attempt with no score ranks above one that is known to be poor, and no other
_DRAFT = Child(("draft", lambda answer: answer))  # so that it is listed like any other attempt


@attrs.define(eq=False)
class _Attempt:
    """One answer, and what its evaluation found.

    Attributes:
        task: What it answers, without lessons or passages.
        question: The same, in words that a retriever can search for.
        sources: Its own passages, or else those that were handed over. None if there are neither.
        is_supported: False if its sources bear it out less than they do the first attempt.
        is_repeat: Whether an earlier attempt gave the same answer.
    """

    result: PatternResult
    task: str
    question: str
    sources: Sources | None
    score: float | None = None
    feedback: str = ""
    is_supported: bool = True
    is_repeat: bool = False

    def metadata(self) -> dict[str, Any]:
        if self.sources is None:
            return {"score": self.score}
        cited = citing(self.result, self.question, self.sources)
        question = self.result.metadata.get("question", self.question)
        return {"score": self.score, **cited, "sources": self.sources, "question": question}


def _child_or_agent(given: ChildLike | None) -> Child:
    return Child(Agent() if given is None else given)


@declared
class ReflexionAgent(DeclaredPattern):
    """Try, score, write a lesson, and try again with the lessons.

    It returns the best attempt, the earliest on a tie. `metadata` has that attempt's `score` (None
    if it got none), all `scores`, and the `lessons`. It ends as `condition` at the threshold, or as
    `max_iterations`. It stops early if the judge or an attempt fails, or if there is nothing to go
    on: no score, no sources, or a revision that is repeated or unsupported.

    Given an `evaluator` or a `threshold`, it is ok only as `condition`, or with `best_effort` as
    `max_iterations`. An early stop is then an `error`.

    With neither it only refines, and is ok once it has an attempt. It then ends as `done` if there
    is nothing to go on, and as `error` if the judge or a later attempt failed, which its `error`
    tells of. A person's rejection ends it as `rejected`, which is never ok.

    After a step that has sources, such as a `RAGAgent`, the task is the first attempt: a draft
    answer to that step's question. A model's score is weak evidence, so where there are sources a
    revision must also be as well supported by them as the first attempt. It may have no more
    names and numbers that they lack, and its other words must mostly come from them. The scores of
    an `evaluator` decide alone.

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
        given = current_run().handover or Handover(task)
        is_draft = given.sources is not None
        goal = given.question if is_draft else task
        tried, scores, lessons = list[_Attempt](), list[float | None](), list[str]()
        steps.metadata.update(scores=scores, lessons=lessons)
        lookup = Handover(given.question)  # a retriever must not search for the lessons
        if (recalled := self._recall(given.question)) and not is_draft:
            brief = self.recall_prompt.fill(task=task, lessons=_listed(recalled))
            result = steps.attempt(self.pattern, brief, round=1, handover=lookup)
        else:
            result = steps.attempt(_DRAFT if is_draft else self.pattern, task, round=1)
        while result.ok:
            own = result.metadata.get("sources")
            sources = own if isinstance(own, list) else given.sources
            tried.append(attempt := _Attempt(result, goal, given.question, sources))
            scores.append(None)
            if sources == [] and (is_draft or self.evaluator is None):
                return self._end(steps, tried, "done")  # nothing was found: a retry would invent
            error = self._evaluate(steps, tried)
            scores[-1] = attempt.score
            if attempt.score is None:
                return self._unscored(steps, tried, error)
            if attempt.score >= self.threshold:
                is_accepted = attempt.is_supported and not attempt.is_repeat
                return self._end(steps, tried, "condition" if is_accepted else "done")
            if len(tried) == self.max_iterations:
                if self.lessons is not None:  # for later runs
                    self._learn(attempt, lessons)
                return self._end(steps, tried, "max_iterations")
            if attempt.is_repeat:
                return self._end(steps, tried, "done")
            self._learn(attempt, lessons)
            asked, learnt = self._with_passages(goal, given.sources), _listed(recalled + lessons)
            brief = self.retry_prompt.fill(task=asked, answer=result.answer, lessons=learnt)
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
        tried: list[_Attempt],
        reason: str,
        fault: str | None = None,
        exception: BaseException | None = None,
    ) -> PatternResult:
        """The best attempt. `fault` says what went wrong, and is told also if the result is ok."""
        best = _best(tried)
        has_condition = self._has_threshold or self.evaluator is not None
        is_excused = self.best_effort and reason == "max_iterations"
        is_ok = reason == "condition" or is_excused or not has_condition
        got = "no score" if best.score is None else f"a score of {best.score:g}"
        why = f"No attempt reached threshold={self.threshold:g}: the best has {got}."
        result = steps.unfinished(best.result, reason, why, is_ok, **best.metadata())
        return attrs.evolve(result, error=fault or result.error, exception=exception)

    def _unscored(
        self, steps: StepLog, tried: list[_Attempt], error: Exception | None
    ) -> PatternResult:
        """The best so far, where the evaluator or the judge gave no score, or raised `error`."""
        if error is None:
            fault = f"The {'evaluator' if self.evaluator else 'judge'} gave no score."
            return self._end(steps, tried, "done", fault)
        why = f"{type(error).__name__}: {error}"
        if self.evaluator is not None:
            best, why = _best(tried), f"The evaluator raised {why}"
            return steps.failed(error, why, answer=best.result.answer, **best.metadata())
        why = f"The judge failed, so the answer is unchecked: {why}"
        return self._end(steps, tried, "error", why, error)

    def _evaluate(self, steps: StepLog, tried: list[_Attempt]) -> Exception | None:
        """Score the newest attempt, or give the reason why that failed."""
        attempt, answer = tried[-1], tried[-1].result.answer
        same = next(each for each in tried if each.result.answer == answer)
        if (evaluator := self.evaluator) is not None:
            verdict, error = steps.try_call(evaluator, answer, role="evaluator", read=_own_verdict)
        elif attempt.sources and same is not attempt:
            # A second score for one answer would be noise, and a third try the same again.
            verdict, error, attempt.is_repeat = (same.score, ""), None, True
        else:
            task = self._with_passages(attempt.task, attempt.sources)
            prompt = self.evaluate_prompt.fill(task=task, answer=answer)
            text, error = _ask("The judge", prompt, _VERDICT)
            verdict = _model_verdict(text)
            if (sources := attempt.sources) and len(tried) > 1:
                draft = tried[0].result.answer
                attempt.is_supported = as_well_supported(answer, draft, attempt.question, sources)
        attempt.score, attempt.feedback = verdict or (None, "")
        return error

    def _learn(self, attempt: _Attempt, lessons: list[str]) -> None:
        """Add the attempt's lesson to `lessons`, and to the memory if there is one."""
        task, score = self._with_passages(attempt.task, attempt.sources), f"{attempt.score:g}"
        prompt = self.reflect_prompt.fill(task=task, answer=attempt.result.answer, score=score)
        lesson = attempt.feedback or _ask("The call for a lesson", prompt)[0]
        lessons.append(lesson or f"That answer scored {score} out of 1.")
        if lesson and self.lessons is not None:
            # With its task, so that a similar task finds it. A resume does not store it twice.
            text = f"{lesson} (From: {clip(attempt.question, 200)})"
            self.lessons.remember(text, self.namespace, from_answer=True)

    def _with_passages(self, task: str, sources: Sources | None) -> str:
        return self.sources_prompt.fill(task=task, passages=numbered(sources)) if sources else task

    def _recall(self, question: str) -> list[str]:
        if (memory := self.lessons) is None:
            return []

        def lessons(query: str) -> object:
            return memory.retrieve(query, self.namespace)

        return [hit["text"] for hit in retrieve(lessons, question)]


def _best(tried: list[_Attempt]) -> _Attempt:
    eligible = (each for each in tried if each.is_supported and not each.is_repeat)
    return max(eligible, key=lambda each: _UNSCORED if each.score is None else each.score)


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
