"""Tools that plan a change before they make it, as those of `files` do.

The plan is stored in the call's note `undo`, where another tool has its result. That note then also
has `target`, which names the thing that is changed, and `at`, which orders the run's changes.

The rule: a plan is stored before anything is changed, and is safe to carry out again. So after a
crash the call goes on, or is undone, and nobody has to say how far it had come.
"""

from __future__ import annotations

from typing import Any

from brain._runtime.frame import Frame, current_frame
from brain._runtime.ledger import ledger_of, plan_of

Plan = dict[str, Any]


class Planned:
    """The function of such a tool. Its undo is given the plan."""

    def is_due_again(self, plan: Plan) -> bool:
        """Whether an equal call must be made anew, though another try has carried out this plan."""
        raise NotImplementedError

    def as_reused(self, plan: Plan, result: str) -> str:
        """What such a call gives if it is not made anew. `result` is what the first one gave."""
        raise NotImplementedError

    def plans_so_far(self) -> list[Plan]:
        """The plan of an earlier start of this call, and the run's later plans for its target."""
        if (frame := self._own_frame()) is None or plan_of(frame.span) is None:
            return []
        ledger = ledger_of(frame)
        with frame.run.lock:
            calls = [frame.span, *ledger.later_changes(frame.span)]
        return [plan_of(call) for call in calls]

    def plans_of_run(self) -> list[tuple[str, Plan]]:
        """All of the run's plans so far, each after its target."""
        if (frame := self._own_frame()) is None:
            return []
        ledger = ledger_of(frame)
        with frame.run.lock:
            return list(ledger.plans())

    def keep(self, target: str, plan: Plan) -> Plan:
        """Store a plan. Hold a lock on the target from making the plan until it is carried out."""
        if (frame := self._own_frame()) is not None:
            ledger, span = ledger_of(frame), frame.span
            with frame.run.lock:
                # A crash sets the clock back.
                at = max(frame.run.clock(), ledger.last_change + 1e-6)
                span._note(
                    undo={**(span._notes.undo or {}), "result": plan, "target": target, "at": at}
                )
                ledger.add(span)
            frame.write(commit=True)
        return plan

    def _own_frame(self) -> Frame | None:
        """The call's frame, if this is being called as a tool that has an undo."""
        if (frame := current_frame()) is None or (undo := frame.span._notes.undo) is None:
            return None
        tool = frame.run.record.undoable.get(undo["object"])
        return frame if getattr(tool, "function", None) is self else None


def note_read(target: str) -> None:
    """Note that this call has read a target.

    If the call is in the try that wins, a Saga keeps the other tries' changes to that target.
    """
    if (frame := current_frame()) is not None and (entry := frame.span._notes.effect):
        ledger = ledger_of(frame)
        with frame.run.lock:
            at = max(frame.run.clock(), ledger.last_change + 1e-7)
            frame.span._note(effect={**entry, "read": [target, at]})
            ledger.add(frame.span)


def planner_of(tool: Any) -> Planned | None:
    """A tool's function, if its plans are stored."""
    return tool.function if tool.undo is not None and isinstance(tool.function, Planned) else None
