"""A human in the loop."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from typing import Any, Generic

import attrs

from brain.authoring import (
    Child,
    ChildLike,
    Converted,
    DeclaredPattern,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    Value,
    ask_human,
    checks,
    current_run,
    declared,
    setting,
)
from brain.errors import ConfigError
from brain.patterns._children import value_of_edit

REVISE = """\
{task}

Your last draft:
{draft}

The reviewer asks for these changes:
{feedback}

Write the new version, and nothing else."""

Reviewer = Callable[[dict[str, Any]], Any]
_OUTCOMES: Any = {"approve": "passed", "edit": "edited", "reject": "rejected"}


@declared
class HITL(DeclaredPattern, Generic[Value]):
    """A person reviews the child's answer, or the task itself if there is no child.

    The decision is one of:

    - `"approve"`, or `{"decision": "edit", "text": new_answer}`: ends as `approved`. If an edit
      does not fit the child's `output`, the person is told why and asked again.
    - `"reject"`, or `{"decision": "reject", "text": why}`: ends as `rejected`, with no answer.
    - `{"decision": "revise", "text": feedback}`: runs the child again, and asks again.

    Any other decision is a `ValueError`, and the run goes on waiting.

    An edit of a typed draft is read into `value`. Its type is the `output` or return hint of the
    step that made the draft. If that step is outside the `HITL`, it is the class of the draft's
    value.

    Args:
        pattern: The child whose answer is reviewed.
        question: What the person is asked.
        reviewer: `f(question_dict)` decides at once. Without one the run suspends.
        expires: Seconds after which an open question gets the `default`.
        default: An approval, an edit or a rejection. Without one it is a rejection.
        remind: `(seconds, f)`. If the question is still open then, `f(question_dict)` is called.
        max_revisions: After this many, `revise` is no longer on offer. After as many more
            tries at an edit that fits, the run fails.
        repeat_tools: Whether each draft makes its own tool calls, though another has made the same.
        prompt: The child's task for a revision, with `{task}`, `{draft}` and `{feedback}`.

    >>> review = HITL(str.title)
    >>> paused = review.run("dear sir")
    >>> paused.waiting_for["draft"]
    'Dear Sir'
    >>> review.resume(paused, {"decision": "edit", "text": "Hello"}).answer
    'Hello'
    """

    pattern: Converted[ChildLike[Value] | None, Child | None] = setting(
        Child, default=None, optional=True
    )
    _: KW_ONLY
    question: str = setting(checks.text, default="Do you approve this?")
    reviewer: Reviewer | None = setting(checks.function, "question", default=None)
    expires: float | None = setting(checks.amount, default=None, optional=True)
    default: str | dict[str, str] | None = None
    remind: tuple[float, Reviewer] | None = setting(checks.reminder, default=None, optional=True)
    max_revisions: int = setting(checks.whole_number, default=20)
    repeat_tools: bool = False
    prompt: Prompt = setting(Prompt, "task", "draft", "feedback", default=REVISE)

    def settings_changed(self, names: Collection[str]) -> None:
        decision = self.default.get("decision") if isinstance(self.default, dict) else self.default
        if self.default is not None and (self.expires is None or decision not in list(_OUTCOMES)):
            raise ConfigError(
                f"default= needs expires=, and is one of {list(_OUTCOMES)}, got {self.default!r}."
            )

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        steps = StepLog("hitl_steps", **kwargs)
        brief, feedback = task, list[str]()
        if self.pattern is not None:
            steps.hold_turns()
            steps.as_tries(self.pattern, repeat_tools=self.repeat_tools)
        while True:
            draft = PatternResult(task, value=current_run().value)
            if self.pattern is not None:
                draft = steps.run(self.pattern, brief, round=len(feedback) + 1)
                steps.metadata = dict(draft.metadata)
            if not draft.ok:
                return steps.failed(draft)
            steps.decide_on(draft.answer, "waiting")
            decision, value = self._decision(draft, revisions=len(feedback))
            if decision is None:
                steps.decide_on(draft.answer, "refused")
                return steps.failed(f"No edit fitted the draft's type: {value}")
            if decision["decision"] != "revise":
                return _decided(steps, draft, decision, value)
            feedback.append(decision["text"])
            brief = self.prompt.fill(task=task, draft=draft.answer, feedback="\n".join(feedback))

    def draw_flow(self, pen: Pen) -> Part:
        if self.pattern is None:
            return pen.node(self.question, "person").saying("approve")
        draft, person = pen.child(self.pattern), pen.node(self.question, "person")
        reviewed = pen.chain(draft, person)
        pen.link(person, draft, "revise", dashed=True)
        return reviewed.saying("approve")

    def _decision(self, draft: PatternResult, revisions: int) -> tuple[Any, Any]:
        """The decision and the value of an edit; or None and the reason, if no edit ever fits."""
        choices = {"approve": None, "edit": "text", "reject": None}
        if self.pattern is not None and revisions < self.max_revisions:
            choices["revise"] = "text"
        options: Any = {"choices": choices, "reviewer": self.reviewer, "expires": self.expires}
        options |= {"remind": self.remind} | ({"default": self.default} if self.default else {})
        question = self.question
        for _ in range(self.max_revisions + 1):
            decision = ask_human(question, draft.answer, **options)
            if decision["decision"] != "edit":
                return decision, None
            try:
                return decision, value_of_edit(self.pattern, draft, decision["text"])
            except ValueError as error:
                why = str(error)
            question = f"{self.question}\n\nThe edit does not fit the draft's type: {why}"
        return None, why


def _decided(steps: StepLog, draft: PatternResult, decision: Any, value: Any) -> PatternResult:
    """The result for an approval, a rejection, or an edit that has this value."""
    kind, text = decision["decision"], decision.get("text")
    steps.decide_on(draft.answer, _OUTCOMES[kind], text if kind == "edit" else None)
    if kind != "reject":
        result = attrs.evolve(steps.pass_on(draft, decision=kind), stop_reason="approved")
        return attrs.evolve(result, answer=text, value=value) if kind == "edit" else result
    steps.choose(None)
    result, why = steps.pass_on(draft, decision=kind), text or "A person rejected the draft."
    return attrs.evolve(result, answer="", value=None, ok=False, error=why, stop_reason="rejected")
