"""A dict, a list and a set that tell an observer when they are read or changed.

`current_run().state` is made of these. A copy or a pickle of one is of the built-in type.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

ALL: Any = object()  # in place of a key: any item may be meant
END: Any = object()  # in place of a key: only the end of a list


class Observer(Protocol):
    def use(self, container: Tracked, key: Any, work: Callable[[], Any], changes: bool) -> Any:
        """Do `work`, which reads or changes `container` at `key`, and give its result."""


class Tracked:
    """What the three have in common.

    Attributes:
        _observer: None if it is in no run's state.
        _nodes: The observer's own record of each place where it is.
    """

    _plain: Any
    _observer: Observer | None = None
    _nodes: tuple[Any, ...] = ()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if isinstance(self, dict):
            return dict, (), None, None, iter(self.copy().items())
        items = self.copy()  # type: ignore[attr-defined]
        return (list, (), None, iter(items)) if isinstance(self, list) else (set, (items,))


def _observed(method: Any, key: Any, changes: bool) -> Any:
    """`method`, done through the observer. A `key` of None stands for its first argument."""

    @functools.wraps(method)
    def call(self: Tracked, /, *args: Any, **kwargs: Any) -> Any:
        if self._observer is None:
            return method(self, *args, **kwargs)
        if method.__name__ in ("extend", "update"):  # a generator's code must not run under a lock
            args = tuple(list(each) if hasattr(each, "__next__") else each for each in args)
        at = key if key is not None else args[0] if args else ALL
        return self._observer.use(self, at, lambda: method(self, *args, **kwargs), changes)

    return call


def _tracks(plain: type, *groups: tuple[str, Any, bool]) -> Callable[[type], Any]:
    def decorate(cls: Any) -> Any:
        cls._plain = plain
        for names, key, changes in groups:
            for name in names.split():
                setattr(cls, name, _observed(getattr(plain, name), key, changes))
        return cls

    return decorate


@_tracks(
    dict,
    ("__getitem__ __contains__ get", None, False),
    ("items values __or__ __ror__", ALL, False),
    ("__setitem__ __delitem__ pop", None, True),
    ("popitem clear", ALL, True),
)
class TrackedDict(Tracked, dict[Any, Any]):
    def __iter__(self) -> Any:  # with its own, `dict(self)` reads each item by `__getitem__`
        return dict.__iter__(self)

    def copy(self) -> dict[Any, Any]:
        return dict(list(self.items()))

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if self._observer is None:
            return dict.setdefault(self, key, default)
        if key not in self:
            add = functools.partial(dict.setdefault, self, key, default)
            self._observer.use(self, key, add, True)
            del add, default  # so that the observer can see whether the caller has a name for it
        return self.get(key)

    def update(self, /, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self


@_tracks(
    list,
    ("__getitem__", None, False),
    ("__iter__ __reversed__ __add__ __mul__ __rmul__ copy", ALL, False),
    ("append extend __iadd__", END, True),
    ("__setitem__ __delitem__ __imul__ insert pop remove clear sort reverse", ALL, True),
)
class TrackedList(Tracked, list[Any]):
    pass


@_tracks(
    set,
    ("add discard remove", None, True),
    ("pop clear update difference_update intersection_update", ALL, True),
    ("symmetric_difference_update __ior__ __iand__ __isub__ __ixor__", ALL, True),
)
class TrackedSet(Tracked, set[Any]):
    def __repr__(self) -> str:
        return repr(set(self))


TRACKED: dict[type, Any] = {dict: TrackedDict, list: TrackedList, set: TrackedSet}
