"""`Changed`: a child that new code has added, replaced or removed while runs were waiting."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from brain._runtime.current import changed
from brain._runtime.dispatch import result_of
from brain._runtime.frame import INHERIT
from brain._runtime.result import PatternResult
from brain._runtime.work import any_frame
from brain._values import checks
from brain._views.diagram import Part, Pen
from brain.authoring._child import Child, ChildLike
from brain.authoring._pattern import Converted, DeclaredPattern, declared, setting
from brain.errors import ConfigError
from brain.tools._names import tool_name
from brain.tools._tool import Tool


@declared
class Changed(DeclaredPattern):
    """A child that is `new` for a run that has not passed this place, and `old` for one that has.

    It leaves no step of its own in the trace. Once no run needs `old`, put `new` in its place.

    Args:
        name: A name for the change.
        new: The child from now on, or None if the step was removed.
        old: The child that was there, or None if the step was added.

    >>> from brain.patterns import PatternChain
    >>> PatternChain([str.strip, Changed("louder", str.upper, old=str.title)]).run(" hi ").answer
    'HI'
    """

    name: str = setting(checks.name)
    new: Converted[ChildLike | None, Child | None] = setting(Child, optional=True)
    old: Converted[ChildLike | None, Child | None] = setting(Child, default=None, optional=True)

    def settings_changed(self, names: Collection[str]) -> None:
        if self.new is None and self.old is None:
            raise ConfigError("Changed has no step at all. Give the new one, the old one or both.")
        if self.model is not None:
            raise ConfigError("Changed is no step, so it has no model. Give that to its child.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        caller = any_frame()
        return result_of(Child(self).span(caller, task, kwargs, INHERIT, None), caller)

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool[..., str]:
        """As for any pattern. It keeps the name of the child that it stands for."""
        return super().as_tool(name or tool_name(Child(self).name), description)

    def draw_flow(self, pen: Pen) -> Part:
        return pen.node(f"({self.name}: removed)") if self.new is None else pen.child(self.new)

    def _stands_for(self) -> Child | None:
        return self.new if changed(self.name) else self.old
