"""Draft, review and revise (Madaan et al., 2023, "Self-Refine")."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from brain.authoring import (
    BasePattern,
    Child,
    ChildLike,
    ChildrenLike,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    checks,
)
from brain.errors import ConfigError
from brain.parsing import parse_approval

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
        approved: Callable[[Any], object] | None = None,
        quorum: int | None = None,
        review_prompt: str = REVIEW,
        revise_prompt: str = REVISE,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.generator = Child(generator)
        self.critic = self.critics = Child.one_or_more(critic)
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

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("critique_steps", **kwargs)
        brief, draft = task, PatternResult()
        for round in range(1, self.max_rounds + 1):
            draft = steps.need(self.generator, brief, round=round, answer=draft.answer or None)
            case = self.review_prompt.fill(task=task, draft=draft.answer)
            jobs = [(critic, case) for critic in self.critics]
            results = steps.need_all(jobs, at_least=self.quorum, round=round, answer=draft.answer)
            reviews = [result.answer for result in results if result.ok]
            feedback = [text for text in reviews if not self._approves(steps, text, draft.answer)]
            if len(reviews) - len(feedback) >= self.quorum:
                return steps.finish(draft, "approved", feedback=feedback)
            notes = "\n\n".join(feedback)
            brief = self.revise_prompt.fill(task=task, draft=draft.answer, feedback=notes)
        return steps.finish(draft, "max_rounds", feedback=feedback)

    def draw_flow(self, pen: Pen) -> Part:
        draft, critics = pen.child(self.generator), list(map(pen.child, self.critics))
        verdict = pen.node("approved?", "decision")
        reviewed = pen.fan(draft, critics, verdict)
        pen.link(verdict, draft, f"revise (max {self.max_rounds})", dashed=True)
        return reviewed

    def _approves(self, steps: StepLog, review: str, draft: str) -> bool:
        return steps.holds(self.approved, review, role="Critique: approved", answer=draft)
