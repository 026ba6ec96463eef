"""Tree of Thoughts: a beam search over partial solutions (Yao et al., 2023)."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from brain.authoring import (
    BasePattern,
    Child,
    Converted,
    DeclaredPattern,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    Prompt,
    Step,
    StepLog,
    ask_model,
    awaited,
    checks,
    declared,
    name_of,
    setting,
)
from brain.errors import WrongTypeError
from brain.parsing import parse_json, parse_plan, parse_score

PROPOSE = """\
Problem:
{task}

Steps so far:
{thoughts}

This is step {step} of {depth}, and the last must state the answer. Propose up to {breadth} \
different ways to take this one step, each in a sentence. Reply as {"thoughts": ["..."]}."""

EVALUATE = """\
Problem:
{task}

Steps so far:
{thoughts}

Score how likely these steps are to lead to the right answer, from 0 (they cannot) to 1 (surely). \
Reply as {"score": ...}."""

_THOUGHTS = {"thoughts": {"type": "array", "items": {"type": "string"}}}
_SCORE = {"score": {"type": "number"}}
_WHOLE_THOUGHTS = r'[^{]*\{\s*"thoughts"\s*:\s*\[(?:[\s,]*"(?:[^"\\]|\\.)*+")*'
_UNSCORED = 0.5  # a reply with no score beats a path known to be poor, and no other

Path = tuple[str, ...]
Function = Callable[[Any, Path], Any]
Role = Converted[Function | BasePattern | ModelLike | None, Child | Function]


def _role(name: str, given: Any, fields: dict[str, Any]) -> Child | Function:
    if isinstance(given, BasePattern | Child):
        return Child(given)
    if callable(given) and not hasattr(given, "complete"):
        return checks.function(name, given, "task", "thoughts")  # type: ignore[no-any-return]
    try:
        return Child((name, _Ask(fields, given)))
    except WrongTypeError:
        rule = f"{name} must be a model, a pattern or f(task, thoughts)"
        raise checks.wrong_type(rule, given) from None


@declared
class TreeOfThoughts(DeclaredPattern):
    """Propose next steps, score each path, keep the best few, and go a level deeper.

    Each level runs side by side. Duplicates are scored once, and ties keep proposal order. The
    answer is the best path, a thought to a line. `metadata["beam"]` lists the last beam's paths,
    best first, and `metadata["scores"]` their scores.

    It ends as `condition` once `solved` holds. If that never does it is not ok, and ends as
    `max_steps` at `depth`, or as `stuck` at a level with no proposals. With no `solved` it ends as
    `done` at either, if there was a first step.

    A solution comes first, whatever its score. If a model's reply has no score, the path ranks as
    0.5, and its entry in `scores` is None.

    Args:
        proposer: A model, a pattern, or `f(task, thoughts)` that gives a list of next thoughts.
            `thoughts` is the tuple so far. By default the enclosing model.
        evaluator: Likewise; a function gives a number, and higher is better.
        breadth: The most proposals for each path.
        beam: How many paths are kept at each level.
        depth: The most levels.
        solved: `f(task, thoughts)` says whether a path is a solution.
        best_effort: Makes reaching `depth` with no solution ok.
        max_workers: How many proposals or scores are asked for at once. By default all.
        propose_prompt: With `{task}`, `{thoughts}`, `{breadth}`, `{step}` and `{depth}`.
        evaluate_prompt: With `{task}` and `{thoughts}`.

    >>> search = TreeOfThoughts(
    ...     lambda task, thoughts: ["1", "3", "5"],
    ...     lambda task, thoughts: -abs(int(task) - sum(map(int, thoughts))),
    ...     depth=2,
    ... )
    >>> search.run("8").metadata["beam"]
    [['5', '3'], ['3', '5']]
    """

    proposer: Role = setting(_role, _THOUGHTS, default=None)
    evaluator: Role = setting(_role, _SCORE, default=None)
    _: KW_ONLY
    breadth: int = setting(checks.whole_number, default=3)
    beam: int = setting(checks.whole_number, default=2)
    depth: int = setting(checks.whole_number, default=3)
    solved: Function | None = setting(checks.function, "task", "thoughts", default=None)
    best_effort: bool = False
    max_workers: int | None = setting(checks.optional_cap, default=None)
    propose_prompt: Prompt = setting(
        Prompt, "task", "thoughts", "breadth", "step", "depth", default=PROPOSE
    )
    evaluate_prompt: Prompt = setting(Prompt, "task", "thoughts", default=EVALUATE)

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("tree_steps", **kwargs)
        steps.metadata.update(beam=[], scores=[])
        need_all = functools.partial(steps.need_all, max_workers=self.max_workers)
        beam: list[Path] = [()]
        for level in range(1, self.depth + 1):
            results = need_all((self._propose(task, path) for path in beam), round=level)
            grown = zip(beam, map(self._thoughts, results), strict=True)
            paths = [(*path, thought) for path, thoughts in grown for thought in thoughts]
            if not paths and level == 1:
                return steps.failed("No first step was proposed.", stop_reason="stuck")
            if not paths:
                break
            results = need_all((self._evaluate(task, path) for path in paths), round=level)
            scores = dict(zip(paths, map(self._score, results), strict=True))
            paths.sort(key=lambda path: -self._rank(scores[path]))
            solutions = [path for path in paths if self._solves(steps, task, path, paths[0])]
            beam = list(dict.fromkeys(solutions + paths))[: self.beam]
            steps.metadata.update(beam=list(map(list, beam)), scores=[scores[p] for p in beam])
            if solutions:
                return steps.finish("\n".join(beam[0]), "condition")
        best = "\n".join(beam[0])
        if self.solved is None:
            return steps.finish(best)
        if not paths:
            return steps.unfinished(best, "stuck", "The proposals ran out before solved held.")
        why = f"solved did not hold within depth={self.depth}."
        return steps.unfinished(best, "max_steps", why, self.best_effort)

    def draw_flow(self, pen: Pen) -> Part:
        def role(given: Any) -> Part:
            return pen.child(given) if isinstance(given, Child) else pen.node(name_of(given))

        level = pen.chain(
            role(self.proposer).saying(f"{self.breadth} thoughts"),
            role(self.evaluator).saying(f"best {self.beam}"),
        )
        return pen.repeat(level, "solved?", f"deeper (max {self.depth})")

    def _solves(self, steps: StepLog, task: str, path: Path, best: Path) -> bool:
        options: Any = {"role": "TreeOfThoughts: solved", "answer": "\n".join(best)}
        return self.solved is not None and steps.holds(self.solved, task, path, **options)

    def _propose(self, task: str, path: Path) -> tuple[Child, str]:
        if isinstance(proposer := self.proposer, Child):
            sizes = {"breadth": self.breadth, "step": len(path) + 1, "depth": self.depth}
            fields = {name: str(size) for name, size in sizes.items()}
            return proposer, self.propose_prompt.fill(task=task, thoughts=_shown(path), **fields)

        def step(_: str) -> PatternResult:
            thoughts = checks.texts("proposer", awaited(proposer(task, path)))
            return PatternResult("\n".join(thoughts), value=thoughts)

        return Child(("proposer", step)), _shown(path)

    def _evaluate(self, task: str, path: Path) -> tuple[Child, str]:
        if isinstance(evaluator := self.evaluator, Child):
            return evaluator, self.evaluate_prompt.fill(task=task, thoughts=_shown(path))

        def step(_: str) -> str:
            score = checks.score("evaluator", awaited(evaluator(task, path)))
            return "" if score is None else repr(score)

        return Child(("evaluator", step)), _shown(path)

    def _thoughts(self, result: PatternResult) -> list[str]:
        found = _read_thoughts(result.answer) if isinstance(self.proposer, Child) else result.value
        return list(dict.fromkeys(found))[: self.breadth]

    def _score(self, result: PatternResult) -> float | None:
        if isinstance(self.evaluator, Child):
            return parse_score(result.answer, default=None)
        return float(result.answer) if result.answer else None

    def _rank(self, score: float | None) -> float:
        unscored = _UNSCORED if isinstance(self.evaluator, Child) else -math.inf
        return unscored if score is None else score


class _Ask(BasePattern):
    """Asks for a JSON object, and takes whatever comes, since prose can be read too."""

    def __init__(self, fields: dict[str, Any], model: ModelLike | None) -> None:
        super().__init__(model=model)
        self.schema = {"type": "object", "properties": fields, "required": list(fields)}

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        reply = ask_model(task, output=self.schema, lenient=True)
        text = _whole_part(reply.text) if reply.cut_off else reply.text
        return PatternResult(text, [Step(0, text=text)], 1)


def _whole_part(reply: str) -> str:
    """A reply that hit the token limit, without the thought that it was in the middle of."""
    if listed := re.match(_WHOLE_THOUGHTS, reply):
        return listed[0] + "]}"
    return reply if reply.rstrip().endswith("}") else reply.rpartition("\n")[0]


def _shown(path: Path) -> str:
    return "\n".join(f"{n}. {thought}" for n, thought in enumerate(path, 1)) or "(none yet)"


def _read_thoughts(reply: str) -> list[str]:
    """The proposals in JSON, in a list, or else one to a line."""
    found = None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        found = parse_json(reply)["thoughts"]
    if isinstance(found, str):
        found = [found]
    if not isinstance(found, list) or not all(isinstance(each, str) for each in found):
        is_json = reply.lstrip().startswith(("{", "[", "```"))
        found = parse_plan(reply) or ([] if is_json else reply.splitlines())
    return [thought.strip() for thought in found if thought.strip()]
