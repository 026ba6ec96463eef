"""What stands in for a value that a store could not keep.

Most such values are never needed again, so a run that has one is stored, shown and resumed as any
other. Code that does use it gets an error, which leaves the run where it was.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from brain._runtime.frame import current_frame
from brain.errors import ConfigError

_FIX = (
    "Pass on data that a store keeps, such as a path or an id, or give the object as the "
    "Runner's context=."
)
_SEEN_THROUGH = (str, bytes, int, float, list, tuple, set, frozenset, Mapping, BaseException, type)


class Unkept:
    """Outside a run it prints as the value did, and equals that text. It can do nothing else.

    Args:
        text: The value's repr.
        where: Where the value was.
        name: The stored name of its class.
        cls: That class, if it is loaded.
        stored: For a value that is kept, but whose library is not loaded: its kind and its parts.
    """

    _is_shared = True  # `detached` leaves it as it is

    def __init__(self, text: str, where: str, name: str, cls: Any, stored: Any = None) -> None:
        self._parts, self._cls, self._stored = [text, where, name], cls, stored

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that it reaches the code that has a hint or a test for its class, and fails there."""
        return Unkept if self._cls is None or issubclass(self._cls, _SEEN_THROUGH) else self._cls

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        _, where, name = self._parts
        module, _, kind = name.partition(":")
        if self._stored is not None:
            raise ConfigError(
                f"The store has {where}, of type {kind}, but loading imports nothing. Import "
                f"{module.partition('.')[0]} before the run is resumed or loaded."
            )
        why = "is nested too deeply, or holds itself" if kind in ("list", "dict") else "is not data"
        raise ConfigError(
            f"The store kept only the repr of {where}, of type {kind}, since it {why}. {_FIX}"
        )

    def __repr__(self) -> str:
        return self._parts[0]

    def __str__(self) -> str:
        return self._refuse() if current_frame() else repr(self)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: object) -> bool:
        return self is other or str(self) == other

    def __hash__(self) -> int:
        return hash(repr(self))

    def __bool__(self) -> bool:
        return bool(str(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # libraries look for such names on any object
            raise AttributeError(name)
        self._refuse()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Unkept, (*self._parts, None, self._stored)


_USES = "len iter contains getitem setitem delitem call enter exit int float lt le gt ge neg"
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or"
for _name in (*_USES.split(), *_OPERATORS.split(), *(f"r{each}" for each in _OPERATORS.split())):
    setattr(Unkept, f"__{_name}__", Unkept._refuse)


class Fields(dict[str, Any]):
    """The fields of a record whose class is not loaded, or has changed too much to hold them."""

    _class_name = ""

    @classmethod
    def of(cls, class_name: str, fields: dict[str, Any]) -> Fields:
        made = cls(fields)
        made._class_name = class_name
        return made

    def __getattr__(self, name: str) -> Any:
        if name not in self or name.startswith("_") or not current_frame():
            raise AttributeError(name)
        raise ConfigError(
            f"A stored {self._class_name} came back as a dict, so it has no .{name}. Import its "
            "class before the run is resumed, and give any field that it has gained a default."
        )
