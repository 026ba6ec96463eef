"""Telling whether a call in one try equals a call in another, by digests that the ledger keeps.

Calls are equal if they have the same name, context and arguments. Two kinds of argument may differ
all the same: a try's own task, to which feedback may be added, and an output, such as a list that
the call itself appends to.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from typing import Any

from brain._runtime.deliveries import attachments_at
from brain._runtime.frame import Frame
from brain._runtime.ledger import join, ledger_of, set_of
from brain._runtime.record import identity_of
from brain._runtime.sources import source_of
from brain._values.plain import digest, to_plain, to_text
from brain._values.task import attachments_beside

Parts = dict[str, Any]  # what a call is given, by name


class CallKeys:
    """The keys of one call.

    Args:
        frame: The call's.
        name: That of its function.
        parts: Gives its arguments, as they are then.
    """

    def __init__(self, frame: Frame, name: str, parts: Callable[[], Parts]) -> None:
        self._frame, self._parts, self._ledger = frame, parts, ledger_of(frame)
        # What a tool with an undo does inside is undone with it, so it is that call's alone.
        around = (above.span._notes for above in frame.parent.upwards())
        owner = next((notes.effect["id"] for notes in around if notes.undo and notes.effect), "")
        files: list[Any] = []  # those that an earlier step has made for the calling step
        if (task := frame.parent.given) is not None and task.attachments:
            above = attachments_at(frame.parent.parent, every=True)
            files = [each for each in attachments_beside(task) if each not in above]
        first_set = set_of(frame.scope.tries[0].id)
        self._name = digest(first_set, owner, name, own_context(frame), *files)
        # Another try's call may be changing one of them now, so take it as that call was given it.
        given, in_use = parts(), self._ledger.in_use
        self._before = {n: in_use.get(id(part)) or [_as_data(part)] for n, part in given.items()}
        self._held = {id(part): part for part in given.values() if id(part) not in in_use}
        in_use |= {id(part): self._before[n] for n, part in given.items() if id(part) in self._held}

    def all(self) -> list[str]:
        """A key without each set of outputs that such a call has had, and one with every part."""
        return [*map(self._key, self._ledger.outputs.get(self._name, ())), self._key(())]

    def as_written(self, arguments: object) -> str:
        """A key for a model's own arguments, since checking them may have made a new id."""
        return digest(self._name, self._for_goal(_as_data(arguments)))

    def after_call(self) -> dict[str, Any]:
        """What to add to the call's entry in the ledger, if it has changed any of its arguments."""
        now = self._parts()
        outputs = [n for n, before in self._before.items() if [_as_data(now.get(n))] != before]
        if not outputs:
            return {}
        keys = [*(self._frame.span._notes.effect or {})["keys"], self._key(outputs)]
        return {"outputs": {self._name: outputs}, "keys": keys}

    def close(self) -> None:
        for held in self._held:
            self._ledger.in_use.pop(held, None)

    def _key(self, outputs: Collection[str]) -> str:
        parts = {name: part for name, part in self._before.items() if name not in outputs}
        return digest(self._name, json.dumps(self._for_goal(parts), sort_keys=True))

    def _for_goal(self, part: Any) -> Any:
        """With the task that all the tries are for, in place of a try's own."""
        if isinstance(part, list):
            return list(map(self._for_goal, part))
        if isinstance(part, dict):
            return {name: self._for_goal(item) for name, item in part.items()}
        for each in reversed(self._frame.scope.tries):
            part = each.goal if part == each.task else part
        return part


def _as_data(value: object) -> Any:
    """A secret counts by its text, of which only a digest is kept."""
    if type(value) in (str, int):  # the usual argument, which must not pay for the rest
        return value
    try:
        return to_plain(
            value, lambda part: to_text(getattr(part, "get_secret_value", lambda: part)())
        )
    except RuntimeError:  # another branch is adding to it, so it is an output
        return type(value).__name__


def own_context(frame: Frame) -> str:
    """A digest of the context that an inner Runner was given. Empty if it is the run's own."""
    context = frame.scope.context
    return "" if context is frame.run.record.context else identity_of(context).digest


def idempotency_key(frame: Frame) -> str:
    """The same for all the calls that stand for one effect, and after a resume."""
    span = frame.span
    if frame.scope.tries and frame.count("idempotency_key") == 0:
        if span.kind == "pattern":
            keys = CallKeys(frame, span.name, lambda: {"task": span.task})
            join(frame, keys.all(), source_of(frame.function or frame.pattern))
            keys.close()
        frame.write(commit=True)  # before the key is used, so that a resume gives the same
    entry = span._notes.effect
    return digest(frame.run.id, frame.place if entry is None else entry["id"])
