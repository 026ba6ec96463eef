"""The two simplest compositions: one after another, and one out of several."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from brain._runtime.log import logger
from brain._values import checks
from brain._values.result import is_rejection
from brain.errors import ConfigError, PatternError, RejectedError, WrongTypeError
from brain.parsing import parse_choice
from brain.patterns._author import (
    BasePattern,
    Child,
    ChildLike,
    ChildrenLike,
    Handover,
    ModelLike,
    PatternResult,
    Prompt,
    StepLog,
    ask_model,
    current_run,
)
from brain.patterns._callbacks import ask
from brain.patterns._steplog import ChainStepRecord, sources_of

__all__ = ["ChainStepRecord", "PatternChain", "PatternRouter", "classify"]


def _pass_answer(result: PatternResult, step_index: int) -> str:
    return result.answer


class PatternChain(BasePattern):
    """Run patterns in order, each on the answer of the one before.

    Args:
        patterns: The steps.
        transform_fn: `f(result, step_index)` gives the next task. If it raises, the answer does.
        stop_on_failure: If False, a failed step's answer goes on. A rejection always stops it.

    >>> PatternChain([str.strip, str.title]).run("  hello world ").answer
    'Hello World'
    """

    def __init__(
        self,
        patterns: ChildrenLike,
        transform_fn: Callable[[PatternResult, int], str] | None = None,
        stop_on_failure: bool = True,
        *,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.patterns = Child.listed(patterns)
        if not self.patterns:
            raise ConfigError("PatternChain needs at least one pattern, but the list is empty.")
        self.transform_fn = (
            checks.function("transform_fn", transform_fn, "result", "step_index") or _pass_answer
        )
        self.stop_on_failure = stop_on_failure
        self._checked = list(self.patterns), Child.each(self.patterns)

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        steps = StepLog("chain_steps", **kwargs)
        steps.metadata["chain_length"] = len(self.patterns)
        handover = current_run().handover
        failure: PatternResult | None = None
        plain = self.transform_fn is _pass_answer
        for index, child in enumerate(self._children()):
            result = steps.run(child, task, handover=handover)
            if sources := sources_of(result):
                steps.metadata.pop("cited", None)  # it was of the earlier sources
                steps.metadata.update(sources)
            if not result.ok and (self.stop_on_failure or result.stop_reason == "rejected"):
                return steps.failed(result)
            if failure is None and not result.ok:
                failure = result
            if plain:
                task = result.answer
                handover = Handover(sources["question"], sources["sources"]) if sources else None
            elif index + 1 < len(self.patterns):
                try:
                    task, handover = self._transform(result, index), None
                except (PatternError, RejectedError) as rejection:
                    return steps.failed(rejection, stop_reason="rejected")
        if failure is not None:
            return attrs.evolve(steps.failed(failure), answer=result.answer, value=result.value)
        return steps.finish(result)

    def _children(self) -> list[Child]:
        """`patterns` is public, and may have been changed since it was checked."""
        given, children = self._checked
        same = len(given) == len(self.patterns) and all(map(operator.is_, given, self.patterns))
        return children if same else Child.each(self.patterns)

    def _transform(self, result: PatternResult, index: int) -> str:
        try:
            task = ask("transform_fn", self.transform_fn, result, index)
        except Exception as error:
            if is_rejection(error):
                raise
            logger().warning("transform_fn raised, so the answer goes on", step=index, error=error)
            return result.answer
        return checks.text("What transform_fn returns", task)


class PatternRouter(BasePattern):
    """Send each task to one of several patterns.

    Args:
        routes: `{label: child}`.
        route_fn: Gives a task's label. `classify` makes one that asks a model.
        default: The label, or a child, to use when `route_fn` raises or gives an unknown one.

    >>> router = PatternRouter({"?": str.upper, ".": str.lower}, lambda task: task[-1])
    >>> router.run("Why?").answer
    'WHY?'
    """

    def __init__(
        self,
        routes: Mapping[Any, ChildLike],
        route_fn: Callable[[str], Any],
        default: Any = None,
        *,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        if not isinstance(routes, Mapping):
            raise WrongTypeError(f"routes must be {{label: child}}, got {checks.describe(routes)}.")
        if not routes:
            raise ConfigError("PatternRouter needs at least one route, but routes is empty.")
        if route_fn is None:
            raise WrongTypeError("route_fn must be a function that gives a label, got None.")
        self.routes = dict(zip(routes, Child.listed(routes.values()), strict=True))
        self.route_fn = checks.function("route_fn", route_fn, "task")
        self.default = default

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        steps = StepLog("router_steps", **kwargs)
        label, problem = self._label(task)
        if problem is not None and is_rejection(problem):
            return steps.failed(problem, stop_reason="rejected")
        routes = dict(self.routes)
        if isinstance(self.default, BasePattern) or callable(self.default):
            routes.setdefault(fallback := "default", self.default)
        else:
            fallback = self.default
        if problem is not None or label not in list(routes):
            label = fallback if fallback is not None and fallback in routes else label
        steps.metadata.update(route=label, pattern=None, available_routes=list(self.routes))
        if label not in list(routes):
            error = f"PatternRouter: unknown route {label!r}. Available: {list(self.routes)}"
            why = "" if problem is None else f" (route_fn raised: {problem})"
            return steps.failed(problem or error, error + why)
        child = Child(routes[label])
        is_pattern = isinstance(child.target, BasePattern)
        steps.metadata["pattern"] = type(child.target).__name__ if is_pattern else child.name
        result = steps.run(child, task)
        if steps.raised(result):
            return steps.failed(
                result, f"PatternRouter: pattern {child.name} raised: {result.error}"
            )
        return steps.pass_on(result)

    def _label(self, task: str) -> tuple[Any, Exception | None]:
        try:
            return ask("route_fn", self.route_fn, task), None
        except ConfigError:
            raise
        except Exception as error:
            if not is_rejection(error):
                logger().warning("route_fn raised, so the default route is used", error=error)
            return None, error


CLASSIFY = """\
Choose the category that fits the request best.

Categories:
{options}

Request:
{task}

Reply with the name of one category and nothing else."""


@attrs.frozen
class _Classifier:
    labels: dict[str, str]
    model: ModelLike | None
    prompt: Prompt

    def __call__(self, task: str) -> str:
        options = "\n".join(f"- {label}: {about}" for label, about in self.labels.items())
        reply = ask_model(
            self.prompt.fill(options=options, task=task),
            model=self.model,
            output={"type": "string", "enum": list(self.labels)},
            lenient=True,
        )
        return parse_choice(reply.text, list(self.labels)) or reply.text.strip()[:80]


def classify(
    labels: Mapping[str, str], model: ModelLike | None = None, *, prompt: str = CLASSIFY
) -> Callable[[str], str]:
    """A `route_fn` that asks a model to choose among `{label: description}`.

    >>> from brain.testing import ScriptedModel
    >>> route = classify({"billing": "payments", "tech": "bugs"}, ScriptedModel(["Billing."]))
    >>> route("I was charged twice")
    'billing'
    """
    if not isinstance(labels, Mapping) or not labels:
        raise ConfigError(f"classify needs {{label: description}}, got {checks.describe(labels)}.")
    return _Classifier(dict(labels), model, Prompt(prompt, "options", "task"))
