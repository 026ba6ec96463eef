"""Multi-agent debate (Du et al., 2023)."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import KW_ONLY
from typing import Any

from brain.authoring import (
    Child,
    ChildrenLike,
    Converted,
    DeclaredPattern,
    Handover,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    checks,
    current_run,
    declared,
    setting,
)
from brain.errors import ConfigError
from brain.patterns._children import OptionalChild, present

REVISE = """\
Question:
{task}

Your answer so far:
{own}

The other debaters' answers:

{others}

Check their reasoning against yours. Change your mind only where they are right. \
Give your answer again, and end with a line "Answer: " and the answer in a few words."""

JUDGE = """\
Question:
{task}

The debaters' final answers:

{answers}

Weigh their reasons, not their number, and give the best answer to the question."""

# A quoted "answer" is one field of a record, whose other fields count too.
_CONCLUSION = re.compile(r"""^\W{0,4}(?:final )?answer(?!["'])\W{0,3}:(.+)$""", re.I | re.M)


def conclusion(answer: str) -> str:
    """The last `Answer:` line, or else the whole text, without case, spacing or a full stop."""
    text = (_CONCLUSION.findall(answer) or [answer])[-1]
    return " ".join(text.casefold().split()).strip("*`\"' ").rstrip(".!。")


def countable(key: Hashable) -> Hashable:
    """A key that cannot be counted, such as a list, is the failure of the function that gave it."""
    hash(key)
    return key


@declared
class Debate(DeclaredPattern):
    """Debaters answer apart, then see each other's answers and revise.

    It ends as `condition` once all agree, and else as `max_rounds`.

    Args:
        debaters: Two or more children.
        judge: Gets the question and the final answers, and decides. Without one the majority
            wins, and a tie goes to the earliest debater.
        rounds: The most rounds, the first one included.
        key: Answers agree if this gives the same for them. By default it reads the last
            `Answer:` line, or else the whole text, ignoring case.
        prompt: A later round's task, with `{task}`, `{own}` and `{others}`.
        judge_prompt: The judge's task, with `{task}` and `{answers}`.

    >>> Debate([lambda task: "4", lambda task: "5", lambda task: "5"]).run("2 + 3?").answer
    '5'
    """

    debaters: Converted[ChildrenLike, list[Child]] = setting(Child.each)
    judge: OptionalChild = setting(Child, default=None, optional=True)
    _: KW_ONLY
    rounds: int = setting(checks.whole_number, default=2)
    key: Callable[[Any], Hashable] | None = setting(checks.function, "answer", default=None)
    prompt: Prompt = setting(Prompt, "task", "own", "others", default=REVISE)
    judge_prompt: Prompt = setting(Prompt, "task", "answers", default=JUDGE)

    def settings_changed(self, names: Collection[str]) -> None:
        if len(self.debaters) < 2:
            raise ConfigError(f"Debate needs at least 2 debaters, got {len(self.debaters)}.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("debate_steps", **kwargs)
        key = self.key or conclusion
        debaters = list(present(self.debaters))
        jobs: list[Any] = [(debater, task) for debater in debaters]
        for round in range(1, self.rounds + 1):
            results = steps.need_all(jobs, round=round)
            keys = [steps.call(key, r.answer, role="Debate: key", read=countable) for r in results]
            if agreed := len(set(keys)) == 1:
                break
            jobs = []
            for debater, own in zip(debaters, results, strict=True):
                others = _shown(debaters, results, skip=own)
                brief = self.prompt.fill(task=task, own=own.answer, others=others)
                jobs.append((debater, brief, Handover(task)))
        if self.judge is None:
            winner = results[keys.index(Counter(keys).most_common(1)[0][0])]
        else:
            case = self.judge_prompt.fill(task=task, answers=_shown(debaters, results))
            current_run().answer_follows()
            winner = steps.need(self.judge, case, round=round)
        return steps.finish(winner, "condition" if agreed else "max_rounds", agreed=agreed)

    def draw_flow(self, pen: Pen) -> Part:
        start, debaters = pen.start(), list(map(pen.child, self.debaters))
        agreed = pen.node("agreed?", "decision")
        rounds = pen.fan(start, debaters, agreed)
        if self.rounds > 1:
            pen.link(agreed, start, f"revise (max {self.rounds})", dashed=True)
        return pen.chain(rounds, pen.child(self.judge, "majority"))


def _shown(debaters: list[Child], results: list[PatternResult], skip: object = None) -> str:
    return "\n\n".join(
        f"## Debater {index + 1} ({debaters[index].name})\n{result.answer}"
        for index, result in enumerate(results)
        if result is not skip
    )
