"""Draft, review and revise (Madaan et al., 2023, "Self-Refine")."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from brain._values import checks
from brain.errors import ConfigError
from brain.parsing import parse_approval
from brain.patterns._author import (
    BasePattern,
    Child,
    ChildLike,
    ChildrenLike,
    ModelLike,
    PatternResult,
    Prompt,
    StepLog,
)
from brain.patterns._callbacks import holds, raised

REVIEW = """\
Request:
{task}

Draft:
{draft}

Review the draft against the request. If it needs no change, reply with the one word APPROVED. \
If it does, say what must change, and do not use that word."""

REVISE = """\
{task}

Your last draft:
{draft}

Feedback on it:
{feedback}

Write the new version, and nothing else."""


class Critique(BasePattern):
    """A generator drafts, critics review, and the generator revises until they approve.

    It returns the last draft, and ends as `approved` or `max_rounds`. `metadata["feedback"]` lists
    the objections to that draft.

    Args:
        generator: Writes each draft.
        critic: A child, or a list of them that reviews side by side.
        max_rounds: The most drafts. Each is reviewed.
        approved: `f(review)` says whether a critic's text approves. By default `parse_approval`.
        quorum: How many critics must approve. By default all.
        review_prompt: A critic's task, with `{task}` and `{draft}`.
        revise_prompt: The generator's later tasks, with `{task}`, `{draft}` and `{feedback}`.

    >>> from brain.testing import ScriptedModel
    >>> model = ScriptedModel(["Hi", "Too curt.", "Good morning", "APPROVED"])
    >>> result = Critique("writer", "critic", model=model).run("Greet a customer.")
    >>> result.answer, result.stop_reason
    ('Good morning', 'approved')
    """

    def __init__(
        self,
        generator: ChildLike,
        critic: ChildLike | ChildrenLike,
        *,
        max_rounds: int = 3,
        approved: Callable[[str], object] | None = None,
        quorum: int | None = None,
        review_prompt: str = REVIEW,
        revise_prompt: str = REVISE,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.generator = Child(generator)
        self.critics = Child.one_or_more(critic)
        count = len(self.critics)
        if not count:
            raise ConfigError("Critique needs at least one critic, but the list is empty.")
        self.max_rounds = checks.whole_number("max_rounds", max_rounds)
        self.approved = checks.function("approved", approved, "review") or parse_approval
        self.quorum = checks.optional_cap("quorum", quorum) or count
        if self.quorum > count:
            raise ConfigError(f"quorum is {quorum}, but there are only {count} critics.")
        self.review_prompt = Prompt(review_prompt, "task", "draft")
        self.revise_prompt = Prompt(revise_prompt, "task", "draft", "feedback")

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        steps = StepLog("critique_steps", **kwargs)
        brief, draft = task, PatternResult()
        for round in range(1, self.max_rounds + 1):
            if not (result := steps.run(self.generator, brief, round=round)).ok:
                return _failed(steps, result, draft.answer or result.answer)
            draft = result
            case = self.review_prompt.fill(task=task, draft=draft.answer)
            results = steps.run_all(((critic, case) for critic in self.critics), round=round)
            reviews = [result.answer for result in results if result.ok]
            failure = steps.worst(results)
            if failure and (failure.stop_reason == "rejected" or len(reviews) < self.quorum):
                return _failed(steps, failure, draft.answer)
            try:
                feedback = [text for text in reviews if not holds("approved", self.approved, text)]
            except Exception as error:
                return raised(steps, "Critique: approved", error, draft.answer)
            if len(reviews) - len(feedback) >= self.quorum:
                return steps.finish(draft, "approved", feedback=feedback)
            notes = "\n\n".join(feedback)
            brief = self.revise_prompt.fill(task=task, draft=draft.answer, feedback=notes)
        return steps.finish(draft, "max_rounds", feedback=feedback)


def _failed(steps: StepLog, cause: PatternResult, draft: str) -> PatternResult:
    """The draft in hand is kept, unless a person has turned the work down."""
    return steps.failed(cause, answer="" if cause.stop_reason == "rejected" else draft)
