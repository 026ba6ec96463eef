"""`current_run().state`: a dict whose changes are kept with the steps that made them.

A resume starts from an empty dict. Bodies that run again make their own changes again, and a
finished step that is replayed puts back what it had changed.

The rule: each place in the run sees what it saw the first time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from brain._values.plain import detached
from brain._values.recipe import same
from brain._values.span import Span


class State:
    """A span's changes are in its notes: when, the pairs that were set, the keys removed."""

    def __init__(self, replayed: list[Span], clock: Callable[[], float]) -> None:
        self._data: dict[Any, Any] = {}
        self._kept: dict[Any, Any] = {}  # a copy of the data as the record has it
        self._changed_at: dict[Any, float] = {}  # branches are replayed in any order
        self._replayed, self._clock, self._lock = replayed, clock, threading.Lock()

    def now(self) -> dict[Any, Any]:
        """The dict, with the changes of all that was replayed so far."""
        with self._lock:
            spans = [s for _ in self._replayed[:] for s in self._replayed.pop()._everything()]
            changes = [span._notes.state for span in spans if span._notes.state]
            for change in sorted(changes, key=lambda change: change[0]):
                self._restore(*change)
        return self._data

    def _restore(self, at: float, pairs: list[list[Any]], removed: list[Any]) -> None:
        for key, value in (*pairs, *((key, self) for key in removed)):
            if at <= self._changed_at.get(key, 0):
                continue
            self._changed_at[key], old = at, self._data.get(key, self)
            if value is self:  # `self` stands for no value
                self._data.pop(key, None)
                self._kept.pop(key, None)
                continue
            self._kept[key] = value
            if same(old, value):
                continue
            if type(old) is type(value) and isinstance(old, list | dict | set):
                old.clear()  # in place, since a body may have a name for it
                (old.extend if isinstance(old, list) else old.update)(detached(value))
            else:
                self._data[key] = detached(value)

    def keep_with(self, span: Span) -> None:
        """Save unsaved state changes on this span, which has just finished."""
        data, pairs = self.now(), []
        with self._lock:
            for key, value in data.copy().items():
                try:
                    if not same(value, self._kept.get(key, self)):
                        self._kept[key] = detached(value)
                        pairs.append([key, self._kept[key]])
                except RuntimeError:  # another branch is changing it, and will keep it
                    pass
            removed, at = [key for key in self._kept if key not in data], self._clock()
            for key in removed:
                del self._kept[key]
            self._changed_at |= dict.fromkeys([*removed, *(key for key, _ in pairs)], at)
        if pairs or removed:
            span._note(state=[at, pairs, removed])
