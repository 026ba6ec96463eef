"""Plan first, then execute (Wang et al., 2023, "Plan-and-Solve")."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Any

import attrs

from brain.authoring import (
    BasePattern,
    Child,
    ChildLike,
    Converted,
    DeclaredPattern,
    Handover,
    Part,
    PatternResult,
    Pen,
    Prompt,
    Step,
    StepLog,
    Tools,
    ask_model,
    checks,
    current_run,
    declared,
    setting,
)
from brain.errors import ConfigError, CutOffError
from brain.parsing import parse_json, parse_plan
from brain.patterns._agents.agent import Agent
from brain.patterns._agents.react import ReActAgent
from brain.tools import Tool, toolbox

_TASK_KEYS = ("task", "step", "description", "text")
_NEEDS_KEYS = ("needs", "depends_on", "dependencies", "deps", "after")

SCHEMA = {
    "type": "object",
    "properties": {
        "steps": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {
                    "task": {"type": "string"},
                    "needs": {"type": "array", "items": {"type": "integer"}},
                },
                "required": ["task", "needs"],
            },
        }
    },
    "required": ["steps"],
}


PLAN = """\
Break this task into as few steps as it needs, {max_steps} at most. Do not solve it.
{tools}
Task:
{task}
{progress}
Reply as {"steps": [{"task": "...", "needs": []}]}. Each step's "task" must make sense by itself. \
Its "needs" are the numbers, from 1, of the earlier steps whose results it uses."""

STEP = """\
{step}

Do only that. It is one step of this task:
{task}
{results}"""

ANSWER = """\
Task:
{task}
{results}
Answer the task from these results."""

PlanParser = Callable[[Any], Iterable[Any]]
_POINTS_BACK = re.compile(r"\b(its?|th(at|is|ose|ese|eir|em)|his|her|result|step \d+)\b", re.I)


@attrs.define(eq=False)
class _Step:
    """A step of a plan.

    Attributes:
        needs: The earlier steps whose results it is given.
        wave: The length of its longest chain of needs. Steps of one wave run side by side.
        result: None until it has run.
    """

    task: str
    needs: list[_Step]
    wave: int
    result: Any = None


Steps = list[_Step]


def _planner(given: ChildLike | None) -> Child:
    return Child(_Planner(name="planner") if given is None else given)


def _executor(tools: Tools) -> BasePattern:
    return ReActAgent(tools, name="executor") if tools else Agent(name="executor")


def _synthesizer(given: ChildLike | None) -> Child:
    return Child(Agent(name="answer") if given is None else given)


@declared
class PlanExecute(DeclaredPattern):
    """Make a plan, run each step with the results that it needs, then answer.

    Steps that need nothing of each other run side by side. With an empty plan the task is done in
    one step. `metadata["plan"]` lists the steps. A plan that is too long, or was cut off, fails
    before any of it is done.

    In a plan that is written as a plain list, each step needs all those before it. A failed step
    fails the run, unless `max_replans` or `stop_on_error` says otherwise.

    Args:
        planner: A child that gives the plan as a list in text or JSON. A pattern gets the planning
            prompt, and a function the task alone. By default a model.
        executor: The child that does each step. By default a `ReActAgent` with `tools`.
        tools: Tools for the default executor.
        plan_parser: `f(text)` gives the steps: texts, or dicts of `task` and `needs`.
        stop_on_error: If False, the other steps go on after a failed one, and the synthesizer is
            told of it. The result is ok if any worked, and its `error` names the one that did not.
        max_steps: The most steps, over all plans.
        max_replans: How often a failed step may lead to a new plan for what is left.
        synthesizer: The child that answers from the results. By default a model.
        plan_prompt: With `{task}`, `{max_steps}`, `{tools}` and `{progress}`.
        step_prompt: With `{step}`, `{task}` and `{results}`.
        answer_prompt: With `{task}` and `{results}`.

    >>> from brain.testing import ScriptedModel
    >>> model = ScriptedModel(["- Find the capital\\n- Find its river", "Paris", "Seine", "Seine"])
    >>> PlanExecute(model=model).run("Which river is in France's capital?").metadata["plan"]
    ['Find the capital', 'Find its river']
    """

    planner: Converted[ChildLike | None, Child] = setting(_planner, default=None)
    executor: Converted[ChildLike | None, Child] = setting(Child, default=None, optional=True)
    _: KW_ONLY
    tools: Converted[Tools, dict[str, Tool[..., Any]]] = setting(toolbox, default=())
    plan_parser: PlanParser | None = setting(checks.function, "text", default=None)
    stop_on_error: bool = True
    max_steps: int = setting(checks.whole_number, default=10)
    max_replans: int = setting(checks.whole_number, 0, default=0)
    synthesizer: Converted[ChildLike | None, Child] = setting(_synthesizer, default=None)
    plan_prompt: Prompt = setting(Prompt, "task", "max_steps", "tools", "progress", default=PLAN)
    step_prompt: Prompt = setting(Prompt, "step", "task", "results", default=STEP)
    answer_prompt: Prompt = setting(Prompt, "task", "results", default=ANSWER)

    def settings_changed(self, names: Collection[str]) -> None:
        if "executor" in names:
            self._makes_executor = self.executor is None
        if self.tools and not self._makes_executor:
            raise ConfigError("tools= is for the default executor. Give them to your own instead.")
        if self._makes_executor and ("executor" in names or "tools" in names):
            old = self.executor and self.executor.target
            if old and str(old) != str(_executor(getattr(old, "tools", {}))):
                raise ConfigError(
                    "New tools need a new executor, and this one has changes of its own. "
                    'Use replace(pattern, {"tools": ...}), which keeps them.'
                )
            vars(self)["executor"] = Child(_executor(self.tools))

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("plan_steps", **kwargs)
        done: Steps = []
        failure: PatternResult | None = None
        for round in range(1, self.max_replans + 2):
            planned = steps.need(self.planner, self._plan_task(task, done), round=round)
            parser, role = self.plan_parser or read_plan, "PlanExecute: plan_parser"
            items = steps.call(parser, planned.answer, role=role, read=_listed)
            plan, left_out = _linked(items, self.max_steps - len(done))
            if done and not plan:
                break  # nothing is to make up for the failure
            tasks = [step.task for step in _worked(done) + plan]
            steps.metadata.update(plan=tasks or [task], steps_left_out=left_out)
            flaw = self._flaw(planned.answer, plan, left_out)
            if flaw and not (refusal := steps.unfinished("", *flaw)).ok:
                return refusal  # it is ok only in a run that 0.2 began, whose plan stands
            if not plan:
                return steps.finish(steps.need(self.executor, task, round=round))
            stop = self.stop_on_error or round <= self.max_replans
            failure = self._execute(steps, task, plan, _worked(done), round, stop)
            done += [step for step in plan if step.result is not None]
            if failure is None or len(done) >= self.max_steps:
                break
        if failure and (self.stop_on_error or not _worked(done)):
            return steps.failed(failure)
        steps.metadata.update(_sources(task, done))
        brief = self.answer_prompt.fill(task=task, results=_show("The results of its steps", done))
        current_run().answer_follows()
        result = steps.need(self.synthesizer, brief, round=round)
        result = steps.finish(result, "max_steps" if left_out else "done")
        return attrs.evolve(result, error=steps.describe(failure) if failure else result.error)

    def draw_flow(self, pen: Pen) -> Part:
        planner, executor = pen.child(self.planner), pen.child(self.executor)
        if self.max_replans:
            pen.link(executor, planner, f"replan (max {self.max_replans})", dashed=True)
        return pen.chain(planner.saying("each step"), executor, pen.child(self.synthesizer))

    def _flaw(self, text: str, plan: Steps, left_out: int) -> tuple[str, str] | None:
        """The stop reason and the error for a plan that cannot be done in full."""
        if left_out:
            return "max_steps", (
                f"The plan has {len(plan) + left_out} steps, but max_steps={self.max_steps} leaves "
                f"room for {len(plan)}, so none of them was run. Raise max_steps."
            )
        if not plan and self.plan_parser is None and _is_broken_json(text):
            return "error", "The plan's JSON is cut off or broken, so none of it was run."
        return None

    def _plan_task(self, task: str, done: Steps) -> str:
        progress = _show("An earlier plan failed. Plan only what is left after this", done)
        if not isinstance(self.planner.target, BasePattern):
            return task + progress
        shown = [f"- {t.name}: {t.description}\n" for t in self.tools.values() if not t.defer]
        tools = "".join(shown) + "- more, which they search for\n" * (len(shown) < len(self.tools))
        settings = {
            "max_steps": str(self.max_steps - len(done)),
            "tools": tools and f"\nThe steps can use these tools:\n{tools}",
        }
        return self.plan_prompt.fill(settings, task=task, progress=progress)

    def _execute(
        self, steps: StepLog, task: str, plan: Steps, earlier: Steps, round: int, stop: bool
    ) -> PatternResult | None:
        """Run the plan wave by wave. Give the first failure, which with `stop` ends the plan."""
        failure = None
        for wave in range(max(step.wave for step in plan) + 1):
            ready = [step for step in plan if step.wave == wave]
            jobs = [self._job(task, step.task, earlier + step.needs) for step in ready]
            results = steps.need_all(jobs, at_least=0, round=round)
            for step, result in zip(ready, results, strict=True):
                step.result = result
            failure = failure or steps.worst(results)
            if failure and stop:
                break
        return failure

    def _job(self, task: str, step: str, needed: Steps) -> tuple[Child, str, Handover]:
        """A retriever should search for the step, not for the whole brief around it."""
        brief = self.step_prompt.fill(step=step, task=task, results=_show("Known so far", needed))
        if needed and _POINTS_BACK.search(step):  # "Find its river" needs the answer before it
            step = f"{step} {needed[-1].result.answer[:200]}"
        return self.executor, brief, Handover(step)


class _Planner(BasePattern):
    """Asks for the plan as JSON, and takes whatever comes, since a list in prose will do too."""

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        reply = ask_model(task, output=SCHEMA, lenient=True)
        if reply.cut_off:
            raise CutOffError("The plan was cut off at the token limit. Raise max_tokens.", reply)
        return PatternResult(reply.text, [Step(0, text=reply.text)], 1)


def _is_broken_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return bool(re.match(r'\s*(```\w*\s*)?[\[{][\s{]*"', text))
    return False


def _listed(items: Any) -> Any:
    return list(items) if isinstance(items, Iterator) else items


def _worked(done: Steps) -> Steps:
    return [step for step in done if step.result.ok]


def _show(title: str, done: Steps) -> str:
    text = f"\n{title}:\n" if done else ""
    for step in done:
        outcome = step.result.answer if step.result.ok else f"This step failed: {step.result.error}"
        text += f"- {step.task}\n  {outcome}\n"
    return text


def _sources(task: str, done: Steps) -> dict[str, Any]:
    sources: list[Any] = []
    for step in done:
        sources += [each for each in step.result.metadata.get("sources", ()) if each not in sources]
    return {"sources": sources, "question": task} if sources else {}


def read_plan(text: str) -> list[Any]:
    """A reply's steps: as dicts where it is JSON that has dependencies, else as texts."""
    with contextlib.suppress(ValueError):
        data = parse_json(text)
        items: Any = data.get("steps", data.get("plan")) if isinstance(data, dict) else data
        are_steps = isinstance(items, list) and all(map(_task, items))
        if are_steps and any(_needs(item) is not None for item in items):
            return list(items)
    return parse_plan(text)


def _linked(items: Iterable[Any], limit: int) -> tuple[Steps, int]:
    """The first `limit` steps with what each needs, and how many more steps there were.

    A step that does not say what it needs gets every earlier result. It names earlier steps by
    their `id`, or else by number from 1. What is not an earlier step is ignored, so no plan can
    wait for itself.
    """
    checks.iterable("plan_parser must give a list of steps", items)
    usable = [item for item in items if _task(item)]
    first = 0 if any(0 in (_needs(item) or ()) for item in usable) else 1
    by_id: dict[str, _Step] = {}
    plan: Steps = []
    for number, item in enumerate(usable[:limit], first):
        wanted = _needs(item)
        named = {by_id.get(str(each)) for each in wanted or ()}
        needs = [step for step in plan if wanted is None or step in named]
        plan.append(_Step(_task(item), needs, max((step.wave + 1 for step in needs), default=0)))
        by_id[str(item.get("id", number) if isinstance(item, Mapping) else number)] = plan[-1]
    return plan, len(usable) - len(plan)


def _task(item: Any) -> str:
    options = [item.get(key) for key in _TASK_KEYS] if isinstance(item, Mapping) else [item]
    return next((option.strip() for option in options if isinstance(option, str)), "")


def _needs(item: Any) -> list[Any] | None:
    for key in _NEEDS_KEYS if isinstance(item, Mapping) else ():
        if key in item:
            return list(item[key]) if isinstance(item[key], list | tuple) else [item[key]]
    return None
