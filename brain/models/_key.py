"""A key given in code. It stays in this process: out of pickles, reprs and messages."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable
from typing import Any

_HERE: weakref.WeakValueDictionary[bytes, Key] = weakref.WeakValueDictionary()


class Key:
    """A pickle holds only a ticket for this process, and the variable that had the same value."""

    def __init__(self, value: str | None, variable: str | None = None) -> None:
        # A function, so that neither `vars` nor a debugger prints the value.
        self._reveal: Callable[[], str | None] = lambda: value
        self._variable = variable or _variable_holding(value)
        self._ticket = os.urandom(16)
        _HERE[self._ticket] = self

    def value(self) -> str | None:
        """None in another process, unless its environment has the key too."""
        value = self._reveal()
        return os.environ.get(self._variable) if value is None and self._variable else value

    def __repr__(self) -> str:
        return "Key(...)"

    def __reduce__(self) -> tuple[Any, ...]:
        return _claim, (self._ticket, self._variable)


def _claim(ticket: bytes, variable: str | None) -> Key:
    return _HERE.get(ticket) or Key(None, variable)


def _variable_holding(value: str | None) -> str | None:
    names = (name for name in os.environ if re.search("KEY|TOKEN|SECRET", name))
    return next((name for name in names if os.environ.get(name) == value), None) if value else None
