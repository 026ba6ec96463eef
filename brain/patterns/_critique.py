"""Draft, review and revise (Madaan et al., 2023, "Self-Refine")."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from typing import Any

from brain.authoring import (
    Child,
    ChildLike,
    ChildrenLike,
    Converted,
    DeclaredPattern,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    checks,
    declared,
    setting,
)
from brain.errors import ConfigError
from brain.parsing import parse_approval
from brain.patterns._children import present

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


@declared
class Critique(DeclaredPattern):
    """A generator drafts, critics review, and the generator revises until they approve.

    It returns the last draft, and ends as `approved`, or as `max_rounds`, which is not ok.
    `metadata["feedback"]` lists the objections to that draft.

    If a revision fails, or too few critics reply to make the quorum, the result is not ok and keeps
    the last draft as its answer.

    Args:
        generator: Writes each draft.
        critic: A child, or a list of them that reviews side by side.
        max_rounds: The most drafts. Each is reviewed.
        best_effort: Makes a last draft that was not approved ok.
        repeat_tools: Whether each draft makes its own tool calls, though another has made the same.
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

    generator: Converted[ChildLike, Child] = setting(Child)
    critic: Converted[ChildLike | ChildrenLike, list[Child]] = setting(Child.one_or_more)
    _: KW_ONLY
    max_rounds: int = setting(checks.whole_number, default=3)
    best_effort: bool = False
    repeat_tools: bool = False
    approved: Callable[[Any], object] | None = setting(checks.function, "review", default=None)
    quorum: int | None = setting(checks.optional_cap, default=None)
    review_prompt: Prompt = setting(Prompt, "task", "draft", default=REVIEW)
    revise_prompt: Prompt = setting(Prompt, "task", "draft", "feedback", default=REVISE)

    def settings_changed(self, names: Collection[str]) -> None:
        count = checks.at_least_one("Critique", "critic", self.critic)
        if self.quorum and self.quorum > count:
            raise ConfigError(f"quorum is {self.quorum}, but there are only {count} critics.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("critique_steps", **kwargs)
        steps.as_tries(self.generator, repeat_tools=self.repeat_tools)
        brief, draft = task, PatternResult()
        for round in range(1, self.max_rounds + 1):
            draft = steps.need(self.generator, brief, round=round, answer=draft.answer or None)
            case = self.review_prompt.fill(task=task, draft=draft.answer)
            if not (jobs := [(critic, case) for critic in present(self.critic)]):
                return steps.failed("There was no critic to ask.", answer=draft.answer)
            quorum = min(self.quorum or len(jobs), len(jobs))
            results = steps.need_all(jobs, at_least=quorum, round=round, answer=draft.answer)
            reviews = [result.answer for result in results if result.ok]
            feedback = [text for text in reviews if not self._approves(steps, text, draft.answer)]
            if len(reviews) - len(feedback) >= quorum:
                return steps.finish(draft, "approved", feedback=feedback)
            notes = "\n\n".join(feedback)
            brief = self.revise_prompt.fill(task=task, draft=draft.answer, feedback=notes)
        why = f"No draft was approved within max_rounds={self.max_rounds}."
        return steps.unfinished(draft, "max_rounds", why, self.best_effort, feedback=feedback)

    def draw_flow(self, pen: Pen) -> Part:
        draft, critics = pen.child(self.generator), list(map(pen.child, self.critic))
        verdict = pen.node("approved?", "decision")
        reviewed = pen.fan(draft, critics, verdict)
        pen.link(verdict, draft, f"revise (max {self.max_rounds})", dashed=True)
        return reviewed

    def _approves(self, steps: StepLog, review: str, draft: str) -> bool:
        approved = self.approved or parse_approval
        return steps.holds(approved, review, role="Critique: approved", answer=draft)
