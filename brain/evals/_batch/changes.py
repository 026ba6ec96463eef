"""What the user's code changes as it runs: counters, logs and caches, which are no settings."""

from __future__ import annotations

import collections
import inspect
import types
from collections.abc import Mapping
from typing import Any

from brain.evals._batch.bytecode import Reading

_CONTAINERS = (list, dict, set, collections.deque)


class Changes:
    """It errs towards a setting: to run a task again costs less than to reuse a wrong result.

    Attributes:
        called: The methods that a run may call. What any other changes is set-up.
        places: Variables and attributes that are assigned to, as `(id(owner), name)`.
        containers: Lists, dicts and sets that are filled, by their ids.
    """

    def __init__(self) -> None:
        self.called = {"run", "complete", "__call__"}
        self.places: dict[tuple[int, str], object] = {}
        self.containers: dict[int, object] = {}
        self._methods: set[tuple[type, Reading]] = set()

    def count(self) -> int:
        return sum(map(len, vars(self).values()))

    def note(
        self, reading: Reading, variables: Mapping[str, tuple[object, Any]], cls: type | None
    ) -> None:
        """Take in a function, with the owner and value of each variable, and any class it is of."""
        self.called |= reading.attributes
        if cls is not None:
            self._methods.add((cls, reading))
        self._follow(reading, variables)

    def note_instance(self, instance: object) -> None:
        for cls, reading in self._methods:
            if cls in type(instance).__mro__:
                self._follow(reading, {"self": (None, instance)})

    def _follow(self, reading: Reading, variables: Mapping[str, tuple[object, Any]]) -> None:
        for chain in reading.assigned | reading.filled:
            if chain[0] not in variables:
                continue
            owner, value = variables[chain[0]]
            for name in chain[1:]:
                owner, value = value, _attribute(value, name)
            if chain in reading.assigned:
                self.places[id(owner), chain[-1]] = owner
            elif isinstance(value, _CONTAINERS):
                self.containers[id(value)] = value


def _attribute(owner: object, name: str) -> object:
    """No property is run."""
    found = inspect.getattr_static(owner, name, None)
    return getattr(owner, name, None) if isinstance(found, types.MemberDescriptorType) else found
