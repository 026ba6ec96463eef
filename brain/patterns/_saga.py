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
    on; `metadata["undone"]` has a row for each. A pause, or a stop by a budget, undoes nothing.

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

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        steps = StepLog("saga_steps", **kwargs)
        result = steps.run(self.pattern, task)
        if result.ok or result.stop_reason in ("budget", "deadline"):  # such a run can go on
            return steps.pass_on(result)
        undone = steps.undo(result)
        errors = [result.error or result.stop_reason, *(r["error"] for r in undone if not r["ok"])]
        return attrs.evolve(steps.pass_on(result, undone=undone), error="; ".join(errors))

    def draw_flow(self, pen: Pen) -> Part:
        work = pen.child(self.pattern)
        pen.link(work.saying(""), pen.node("undo"), "failed", dashed=True)
        return work
