"""The two simplest compositions: one after another, and one out of several."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import attrs

from brain.authoring import (
    BasePattern,
    Bookmark,
    Child,
    ChildLike,
    ChildrenLike,
    Converted,
    DeclaredPattern,
    Message,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    argument_for,
    ask_model,
    checks,
    current_run,
    declared,
    setting,
    to_text,
    warn,
)
from brain.errors import ConfigError, WrongTypeError
from brain.parsing import parse_choice
from brain.patterns._examples import Examples, as_examples, listed

__all__ = ["ChainStepRecord", "PatternChain", "PatternRouter", "RouteFn", "TransformFn", "classify"]

TransformFn = Callable[[PatternResult, int], str]
"""Gives the next task of a chain, from a step's result and its index."""

RouteFn = Callable[[Any], Any]
"""Gives the label of a task's route."""


@attrs.define
class ChainStepRecord:
    """One run of one child. `to_dict()` is its row in `chain_steps`, `loop_steps` and the like."""

    step_index: int
    pattern_name: str
    task: str
    answer: str
    iterations: int
    ok: bool
    error: str | None = None
    seconds: float = 0.0
    tokens: int = 0
    usd: float | None = 0.0

    def to_dict(self) -> dict[str, Any]:
        """A flat dict, with `pattern_name` as `pattern`."""
        return {name.removesuffix("_name"): value for name, value in attrs.asdict(self).items()}


def _pass_answer(result: PatternResult, step_index: int) -> str:
    return result.answer


def _transform(given: TransformFn | None) -> TransformFn:
    return checks.function("transform_fn", given, "result", "step_index") or _pass_answer


@declared
class PatternChain(DeclaredPattern):
    """Run patterns in order, each on the answer of the one before.

    Args:
        patterns: The steps.
        transform_fn: `f(result, step_index)` gives the next task. If it raises, the answer does,
            and the step's row has a `warning`. So redact in a step, which fails if it raises.
        stop_on_failure: If False, a failed step's answer goes on. A rejection always stops it.

    >>> PatternChain([str.strip, str.title]).run("  hello world ").answer
    'Hello World'
    """

    patterns: Converted[ChildrenLike, list[Any]] = setting(Child.listed)
    transform_fn: Converted[TransformFn | None, TransformFn] = setting(_transform, default=None)
    stop_on_failure: bool = True

    def settings_changed(self, names: Collection[str]) -> None:
        checks.at_least_one("PatternChain", "pattern", self.patterns)
        self._checked = list(self.patterns), Child.each(self.patterns)

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("chain_steps", **kwargs)
        steps.metadata["chain_length"] = len(self.patterns)
        run = steps.need if self.stop_on_failure else steps.attempt
        children, transform = self._children(), self.transform_fn
        failure: PatternResult | None = None
        result: PatternResult | None = None
        for index, given in enumerate(children):
            if (child := given.in_this_run()) is None:
                continue
            is_last = given is children[-1]
            if is_last and failure is None:
                current_run().answer_follows()
            result = run(child, task)
            if not result.ok:
                failure = failure or result
            if transform is _pass_answer or is_last:
                task = steps.hand_on(result)
            else:
                task = steps.hand_on(result, _transformed(steps, transform, result, index))
        result = result or PatternResult(task, value=current_run().value)
        if failure is not None:
            return attrs.evolve(steps.failed(failure), answer=result.answer, value=result.value)
        return steps.finish(result)

    def draw_flow(self, pen: Pen) -> Part:
        return pen.chain(*map(pen.child, self.patterns))

    def _children(self) -> list[Child]:
        """`patterns` is public, and may have been changed since it was checked."""
        given, children = self._checked
        same = len(given) == len(self.patterns) and all(map(operator.is_, given, self.patterns))
        return children if same else Child.each(self.patterns)


def _transformed(steps: StepLog, transform: TransformFn, result: PatternResult, index: int) -> str:
    task, error = steps.try_call(transform, result, index, role="transform_fn")
    if error is not None:
        warn("transform_fn raised, so the answer goes on", step=index, error=error)
        steps.remark(
            f"transform_fn raised {_named(error)}, so step {index}'s answer went on as it was."
        )
        return result.answer
    return checks.text("What transform_fn returns", task)


def _named(error: Exception) -> str:
    return f"{type(error).__name__} ({error})"


def _fits(route_fn: RouteFn, task: str) -> bool:
    """Whether the task can be given to `route_fn` as the type that its hint asks for."""
    try:
        argument_for(route_fn, task)
    except ValueError:
        return False
    return True


def _checked_routes(routes: Mapping[Any, ChildLike]) -> dict[Any, Any]:
    checks.instance("routes must be {label: child}", routes, Mapping)
    checks.at_least_one("PatternRouter", "route", routes)
    return dict(zip(routes, Child.listed(routes.values()), strict=True))


@declared
class PatternRouter(DeclaredPattern):
    """Send each task to one of several patterns.

    Args:
        routes: `{label: child}`.
        route_fn: Gives a task's label. `classify` makes one that asks a model.
        default: The label, or a child, to use when `route_fn` raises or gives an unknown one.
            A task that does not fit the hint of `route_fn` is a failure.

    >>> router = PatternRouter({"?": str.upper, ".": str.lower}, lambda task: task[-1])
    >>> router.run("Why?").answer
    'WHY?'
    """

    routes: Converted[Mapping[Any, ChildLike], dict[Any, Any]] = setting(_checked_routes)
    route_fn: RouteFn = setting(checks.function, "task")
    default: Any = None

    def settings_changed(self, names: Collection[str]) -> None:
        if self.route_fn is None:
            raise WrongTypeError("route_fn must be a function that gives a label, got None.")
        routes, label = self._routes()
        if self.default is not None and label not in list(routes):
            warn(f"default={label!r} is no route, so it is never used. Use one of {list(routes)}.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("router_steps", **kwargs)
        routes, default = self._routes()
        label, problem = steps.try_call(self.route_fn, task, role="route_fn")
        # A run of an earlier release may have taken the default route already, and goes on in it.
        if problem and not _fits(self.route_fn, task) and Bookmark().next_step is None:
            return steps.failed(problem, f"PatternRouter: {problem}")
        if problem is not None:
            warn("route_fn raised, so the default route is used", error=problem)
        if (problem or label not in list(routes)) and default is not None and default in routes:
            label = default
        steps.metadata.update(route=label, pattern=None, available_routes=list(self.routes))
        if label not in list(routes):
            error = f"PatternRouter: unknown route {label!r}. Available: {list(self.routes)}"
            why = "" if problem is None else f" (route_fn raised: {problem})"
            return steps.failed(problem or error, error + why)
        child = Child(routes[label])
        is_pattern = isinstance(child.target, BasePattern)
        steps.metadata["pattern"] = type(child.target).__name__ if is_pattern else child.name
        current_run().answer_follows()
        result = steps.run(child, task)
        if problem is not None:
            steps.remark(f"route_fn raised {_named(problem)}, so the default route was taken.")
        raised = f"PatternRouter: pattern {child.name} raised: {result.error}"
        own = steps.failed(result, raised) if steps.raised(result) else steps.pass_on(result)
        own.metadata["router_steps"][0]["route"] = label
        return own

    def draw_flow(self, pen: Pen) -> Part:
        choice, parts = pen.node("route", "decision"), []
        for label, child in self._routes()[0].items():
            parts.append(pen.child(child))
            mark = " (default)" if label is not None and label == self.default else ""
            pen.link(choice, parts[-1], f"{label}{mark}", dashed=True)
        return pen.merge(choice, parts)

    def _routes(self) -> tuple[dict[Any, Any], Any]:
        """The routes, with a default that is a child among them, and the default's label."""
        if isinstance(self.default, BasePattern) or callable(self.default):
            return {**self.routes, "default": self.routes.get("default", self.default)}, "default"
        return self.routes, self.default


CLASSIFY = """\
Choose the category that fits the request best.

Categories:
{options}

Request:
{task}

Reply with the name of one category and nothing else."""
_TASK_ALONE = Prompt("{task}", "task")


@attrs.frozen(repr=False)
class _Classifier:
    labels: dict[str, str]
    model: ModelLike | None
    prompt: Prompt
    examples: tuple[Any, ...] = attrs.field(default=(), converter=listed)
    shots: int = 4
    _examples: Examples = attrs.field(init=False)

    @_examples.default
    def _read_examples(self) -> Examples:
        examples, labels = Examples.read(self.examples), list(map(to_text, self.labels))
        for place, answer in enumerate(examples.answers):
            if answer not in labels:
                raise ConfigError(
                    f"The answer of examples[{place}] is {answer!r}, which is none of {labels}."
                )
        return examples

    def __call__(self, task: str) -> str:
        options = "\n".join(f"- {label}: {about}" for label, about in self.labels.items())
        shown = self._examples.nearest(task, self.shots)
        reply = ask_model(
            self._with_examples(options, task, shown)
            if shown
            else self.prompt.fill(options=options, task=task),
            model=self.model,
            output={"type": "string", "enum": list(self.labels)},
            lenient=True,
        )
        return parse_choice(reply.text, list(self.labels)) or reply.text.strip()[:80]

    def _with_examples(
        self, options: str, task: str, shown: list[tuple[str, str]]
    ) -> list[Message]:
        """As earlier turns, which a small model follows far better than a list in its prompt."""
        messages, prompt = [], self.prompt
        if prompt.template == CLASSIFY:  # the categories are then sent only once
            head = CLASSIFY.partition("\n\nRequest:")[0]
            messages, prompt = [Message("system", head.format(options=options))], _TASK_ALONE
        for asked, label in shown:
            messages.append(Message("user", str(prompt.fill(options=options, task=asked))))
            messages.append(Message("assistant", to_text({"value": label})))
        question = str(prompt.fill(options=options, task=task))
        try:
            run = current_run()
        except ConfigError:  # it is called on its own
            return [*messages, Message("user", question)]
        if run.in_chat:
            from brain.memory import EarlierTurns

            messages = [*as_examples(messages), *EarlierTurns(task, model=self.model).messages]
        return [*messages, Message("user", question, attachments=run.attachments_for(question))]

    def __repr__(self) -> str:
        from brain.authoring import call_text

        given = {"model": self.model, "prompt": self.prompt, "shots": self.shots}
        return call_text(classify, self.labels, **given, examples=list(self.examples) or None)


def classify(
    labels: Mapping[str, str],
    model: ModelLike | None = None,
    *,
    prompt: str = CLASSIFY,
    examples: Iterable[Any] | None = None,
    shots: int = 4,
) -> Callable[[str], str]:
    """A `route_fn` that asks a model to choose among `{label: description}`.

    It shows the `shots` nearest of `examples`, as `Agent` does. Their answers are labels.

    >>> from brain.testing import ScriptedModel
    >>> route = classify({"billing": "payments", "tech": "bugs"}, ScriptedModel(["Billing."]))
    >>> route("I was charged twice")
    'billing'
    """
    if not isinstance(labels, Mapping) or not labels:
        raise ConfigError(f"classify needs {{label: description}}, got {checks.describe(labels)}.")
    shots = checks.whole_number("shots", shots, 0)
    return _Classifier(dict(labels), model, Prompt(prompt, "options", "task"), examples, shots)
