"""Undoing the effects of work that failed (Garcia-Molina and Salem, 1987, "Sagas")."""

from __future__ import annotations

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
    StepLog,
    Tools,
    Value,
    declared,
    setting,
)
from brain.tools import Tool, toolbox


@declared
class Saga(DeclaredPattern, Generic[Value]):
    """If the child fails or is rejected, undo each tool call that it made, newest first.

    A tool says how, as `@tool(undo=f)`. An undo that fails is named in the error, and the rest go
    on; `metadata["undone"]` has a row for each. If the child succeeds, only the calls of its failed
    tries and its losers are undone. Nothing is undone while the run can still be resumed.

    Every call is also undone if the child uses up a budget of its own, or if the Saga is given up.
    That happens when it loses a `Race`, is in a try that loses or is rejected, times out, or is
    stopped by an inner Runner's budget. With no store, it also happens on a closed stream, Ctrl-C
    or a `ConfigError`, since nothing is left to resume. After `store.cancel` the next `resume`
    undoes the calls, and until then the run is not pruned.

    - Rounds of revision stand, and so does a loser's call that the winner reused.
    - A call that raised is not undone. If nobody knows whether one took effect, after a timeout or
      a crash, a person is asked.
    - An agent whose tool call is rejected goes on, and may end well. Then nothing is undone.
    - A failed undo is named even in a result that is ok. The run is then not pruned, and if it
      failed, `retry_failed=True` tries the undo again.
    - `retry_failed` does not redo work that was undone. Use `Retry(Saga(...))`, or a new run.
    - An undo runs under the context of its call, so another process must be given the context
      of an inner Runner too, as the error says.
    - A fork undoes only its own calls. One that would build on a call that the first run has undone
      is refused.

    Args:
        pattern: The work.
        tools: Tools that plain functions below call, where a resume in another process could not
            tell which they are: those that a function makes, or that are methods.

    >>> from brain.patterns import Guard, tool
    >>> @tool(undo=lambda result, task: print("cancelled", result))
    ... def book(task: str) -> str:
    ...     return "room 7"
    >>> Saga(Guard(book, after=lambda answer: "suite" in answer)).run("A suite").ok
    cancelled room 7
    False
    """

    pattern: Converted[ChildLike[Value], Child] = setting(Child)
    _: KW_ONLY
    tools: Converted[Tools, dict[str, Tool[..., Any]]] = setting(toolbox, default=())
    _undoes = True  # so its tools are the first in which an undo is looked for

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        steps = StepLog("saga_steps", **kwargs)
        steps.undo_if_abandoned()
        result = steps.run(self.pattern, task)
        undone = steps.undo(result, abandoned_only=result.ok)
        if result.ok and not undone:
            return steps.pass_on(result)
        errors = [result.error or (None if result.ok else result.stop_reason)]
        if undone and result.stop_reason in ("budget", "deadline"):
            errors = [f"{str(errors[0]).partition(' Resume ')[0]} Its calls were undone."]
        errors += [row["error"] for row in undone]
        error = "; ".join(filter(None, errors)) or None
        return attrs.evolve(steps.pass_on(result, undone=undone), error=error)

    def draw_flow(self, pen: Pen) -> Part:
        work = pen.child(self.pattern)
        pen.link(work.saying(""), pen.node("undo"), "failed", dashed=True)
        return work
