"""The containers inside a run's `state`: finding what has changed in one, and changing it back.

Every container counts as a map from slots to items. A slot is a dict's key, a record's field, a
set's member, or an id that stays with a list's item wherever that moves. A path of slots leads from
the state to any item, and means the same in every attempt at the run.
"""

from __future__ import annotations

import bisect
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from brain._values.plain import ATOMS, detached, fields_of, is_array, set_field
from brain._values.tracked import ALL, END, TRACKED, Tracked

GONE: Any = object()  # in place of an item that is not there
Path = tuple[Any, ...]

_MAX_DEPTH = 100


def copy_of(value: Any) -> Any:
    """A copy that later changes to `value` do not reach. One that is too deep to copy is shared."""
    try:
        return value.copy() if is_array(value) else detached(value)
    except RecursionError:
        return value


class Node:
    """One container at one path. This class is for a record or a tuple.

    Attributes:
        seen: Its items by slot, as they were when it was last looked at.
        children: The nodes of those that are containers themselves.
        user: The step that was last given it, until that step next starts or ends anything.
        ranks: When each slot was added, which gives their order.
    """

    user: Any = None
    is_dropped = is_unsorted = has_reported = False
    _last_rank = 0.0

    def __init__(self, value: Any, parent: Node | None, slot: Any, observer: Any) -> None:
        self.value, self.parent, self.slot, self.observer = value, parent, slot, observer
        self.path: Path = () if parent is None else (*parent.path, slot)
        self.seen: dict[Any, Any] = {}
        self.children: dict[Any, Node] = {}
        self.ranks: dict[Any, float] = {}
        if isinstance(value, Tracked):
            value._observer, value._nodes = observer, (*value._nodes, self)
        items = self.items()
        for rank, (each, item) in enumerate(items.items(), -len(items)):
            self.ranks[each] = rank
            self.see(each, item)

    def items(self) -> dict[Any, Any]:
        if isinstance(self.value, tuple):
            return dict(enumerate(self.value))
        return fields_of(self.value) or {}

    def differences(self, key: Any, new_slot: Callable[[], Any]) -> list[tuple[Any, Any]]:
        """The slots that differ from `seen`, with their items. Only `key` need be looked at."""
        now = self.items()
        gone = [(slot, GONE) for slot in self.seen if slot not in now]
        return gone + [pair for pair in now.items() if self.seen.get(pair[0], GONE) is not pair[1]]

    def write(self, slot: Any, item: Any) -> None:
        """Change the container, and tell no observer."""
        if item is not GONE and not isinstance(self.value, tuple):
            set_field(self.value, slot, item)

    def put(self, slot: Any, item: Any) -> None:
        """Make a change that is on record."""
        self.write(slot, item)
        self.see(slot, item)

    def take_back(self, slot: Any) -> None:
        """Undo a change that has not been seen."""
        self.write(slot, self.seen.get(slot, GONE))

    def refill(self, new: Any) -> bool:
        """Give it the items of `new` in place, if that is a dict, list or set as it is."""
        old = self.value
        is_alike = getattr(old, "_plain", type(old)) is type(new)
        if not (self.parent and is_alike and isinstance(old, list | dict | set)):
            return False
        self.parent.see(self.slot, GONE)
        old.clear()
        (old.extend if isinstance(old, list) else old.update)(new)
        self.parent.see(self.slot, old)
        return True

    def rank(self, slot: Any, at: float) -> None:
        self.ranks[slot] = at
        self.is_unsorted |= at < self._last_rank
        self._last_rank = max(self._last_rank, at)

    def may_differ(self) -> bool:
        """Whether it may have changed without saying so."""
        return not isinstance(self.value, Tracked)

    def see(self, slot: Any, item: Any) -> None:
        """Take note of what is in a slot now."""
        if (old := self.children.pop(slot, None)) is not None:
            old.drop()
        if item is GONE:
            self.seen.pop(slot, None)
            return
        self.seen[slot] = item
        if (kind := _kind_of(item)) and len(self.path) < _MAX_DEPTH and not self._is_inside(item):
            self.children[slot] = kind(item, self, slot, self.observer)

    def _is_inside(self, value: Any) -> bool:
        return self.value is value or (self.parent is not None and self.parent._is_inside(value))

    def drop(self) -> None:
        """It is no longer in the state."""
        self.is_dropped = True
        if isinstance(self.value, Tracked):
            others = tuple(node for node in self.value._nodes if node is not self)
            self.value._nodes, self.value._observer = others, others[0].observer if others else None
        for child in self.children.values():
            child.drop()
        self.value, self.seen, self.children, self.user, self.observer = None, {}, {}, None, None

    def children_at(self, key: Any) -> list[Node]:
        """Those that reading `key` gives to the reader."""
        return list(self.children.values())

    def untracked_at(self, slot: Any) -> list[Node]:
        """The nodes in a slot, at any depth, whose changes nobody is told of."""
        if (child := self.children.get(slot)) is None:
            return []
        own = [] if isinstance(child.value, Tracked) else [child]
        return own + [node for inner in child.children for node in child.untracked_at(inner)]

    def exposed(self) -> list[Node]:
        """This node, and those that whoever has it can reach without an observer being told."""
        inside = () if isinstance(self.value, Tracked) else self.children.values()
        own = [] if self.is_dropped else [self]
        return own + [node for child in inside for node in child.exposed()]

    def is_named(self) -> bool:
        """Whether anything outside the state refers to it, and so may change it unseen."""
        return not self.is_dropped and _references(self) > _OWN_REFERENCES

    def track(self) -> None:
        """Swap a plain dict, list or set for a tracked one, unless the user has a name for it."""
        kind, parent = TRACKED.get(type(self.value)), self.parent
        if kind and parent and not isinstance(parent.value, tuple) and not self.is_named():
            self.value = parent.seen[self.slot] = kind(self.value)
            self.value._observer, self.value._nodes = self.observer, (self,)
            parent.write(self.slot, self.value)


class DictNode(Node):
    def items(self) -> dict[Any, Any]:
        own = dict if isinstance(self.value, Tracked) else type(self.value)
        return dict(list(own.items(self.value)))

    def differences(self, key: Any, new_slot: Callable[[], Any]) -> list[tuple[Any, Any]]:
        if key is ALL:
            return super().differences(key, new_slot)
        item = dict.get(self.value, key, GONE)
        # A flag that is set to what it was has been set all the same: that setter may not finish.
        is_same = item is self.seen.get(key, GONE) and type(item) not in ATOMS
        return [] if is_same else [(key, item)]

    def write(self, slot: Any, item: Any) -> None:
        own = dict if isinstance(self.value, Tracked) else type(self.value)
        if item is not GONE:
            own.__setitem__(self.value, slot, item)
        elif dict.__contains__(self.value, slot):
            own.__delitem__(self.value, slot)

    def children_at(self, key: Any) -> list[Node]:
        if key is ALL:
            return super().children_at(key)
        return [self.children[key]] if key in self.children else []

    def sort(self) -> None:
        """Put the keys in the order that they were first added."""
        self.is_unsorted = False
        for slot in sorted(self.seen, key=self.ranks.__getitem__):
            if (item := dict.get(self.value, slot, GONE)) is not GONE:
                self.write(slot, GONE)
                self.write(slot, item)


class SetNode(Node):
    def items(self) -> dict[Any, Any]:
        return dict.fromkeys(self.value, True)

    def differences(self, key: Any, new_slot: Callable[[], Any]) -> list[tuple[Any, Any]]:
        if key is ALL or isinstance(key, set):
            return super().differences(key, new_slot)
        return [(key, key in self.value or GONE)]

    def write(self, slot: Any, item: Any) -> None:
        (set.discard if item is GONE else set.add)(self.value, slot)


class ListNode(Node):
    """Its items are in the order of their ranks, so branches may put theirs back in any order."""

    _has_one_new = False  # the last look at it found one item appended, and nothing else

    def __init__(self, value: Any, parent: Node | None, slot: Any, observer: Any) -> None:
        self.slots: list[Any] = list(range(len(value)))
        self._type: Any = list if isinstance(value, list) else deque
        super().__init__(value, parent, slot, observer)

    def items(self) -> dict[Any, Any]:
        return dict(zip(self.slots, self._type.__iter__(self.value), strict=False))

    def differences(self, key: Any, new_slot: Callable[[], Any]) -> list[tuple[Any, Any]]:
        """Also brings `slots` up to date."""
        gone, kept, new = self._compare(key)
        added = [new_slot() for _ in new]
        self.slots += added
        self._has_one_new = key is END and len(added) == 1
        return [*((slot, GONE) for slot in gone), *kept, *zip(added, new, strict=True)]

    def _compare(self, key: Any) -> tuple[list[Any], list[tuple[Any, Any]], list[Any]]:
        """The slots that were removed, those that have another item, and the items at the end."""
        if key is END:
            return [], [], list.__getitem__(self.value, slice(len(self.slots), None))
        now = list(self._type.__iter__(self.value))
        old = list(map(self.seen.__getitem__, self.slots))
        differ = itertools.compress(itertools.count(), map(operator.is_not, old, now))
        first, fewer = next(differ, min(len(old), len(now))), max(0, len(old) - len(now))
        if not fewer and len(old) - 1 > first and all(map(operator.is_, old[1:], now)):
            first, fewer = 0, 1  # a window has moved on
        gone = self.slots[first : first + fewer]
        del self.slots[first : first + fewer]
        pairs = zip(self.slots[first:], now[first:], strict=False)
        return gone, [p for p in pairs if self.seen[p[0]] is not p[1]], now[len(self.slots) :]

    def _index(self, slot: Any) -> int:
        start = bisect.bisect_left(self.slots, self.ranks[slot], key=self.ranks.__getitem__)
        return self.slots.index(slot, start)

    def write(self, slot: Any, item: Any) -> None:
        self._type.__setitem__(self.value, self._index(slot), item)

    def put(self, slot: Any, item: Any) -> None:
        if slot in self.seen:
            self._type.__delitem__(self.value, index := self._index(slot))
            del self.slots[index]
        if item is not GONE:
            if len(self.slots) == getattr(self.value, "maxlen", None):
                self.put(self.slots[0], GONE)
            self._insert(slot, item)
        self.see(slot, item)

    def _insert(self, slot: Any, item: Any) -> None:
        index = bisect.bisect_right(self.slots, self.ranks[slot], key=self.ranks.__getitem__)
        self._type.insert(self.value, index, item)
        self.slots.insert(index, slot)
        self.is_unsorted = False

    def take_back(self, slot: Any) -> None:
        self.is_unsorted = True

    def sort(self) -> None:
        """Make it hold just what was seen, in the order of the ranks."""
        if self._has_one_new and len(self.slots) == len(self.seen):  # only that is out of place
            self._insert(self.slots.pop(), list.pop(self.value))
            return
        self.slots, self.is_unsorted = sorted(self.seen, key=self.ranks.__getitem__), False
        items = list(map(self.seen.__getitem__, self.slots))
        if self._type is list:
            list.__setitem__(self.value, slice(None), items)
        else:
            self.value.clear()
            self.value.extend(items)

    def may_differ(self) -> bool:
        """`heapq` changes even a tracked list without a word."""
        has_reported, self.has_reported = self.has_reported, False
        return not has_reported or len(self.value) != len(self.slots)

    def children_at(self, key: Any) -> list[Node]:
        if type(key) is int and -len(self.slots) <= key < len(self.slots):
            return [self.children[self.slots[key]]] if self.slots[key] in self.children else []
        return [] if key is END else super().children_at(key)


class ArrayNode(Node):
    """A table, an array or a `bytearray`. It has no slots, so a change to it replaces it whole."""

    def items(self) -> dict[Any, Any]:
        self._copy = self.value.copy()
        return {}

    def has_changed(self) -> bool:
        old, new = self._copy, self.value
        if isinstance(old, bytearray):
            return bool(old != new)
        if hasattr(old, "equals"):
            return not old.equals(new)
        return bool(old.shape != new.shape or old.tobytes() != new.tobytes())


def _kind_of(value: Any) -> type[Node] | None:
    if type(value) in ATOMS or hasattr(type(value), "_is_shared"):
        return None
    for types, kind in (dict, DictNode), ((list, deque), ListNode), (set, SetNode):
        if isinstance(value, types):
            return kind
    if isinstance(value, bytearray) or is_array(value):
        return ArrayNode
    if isinstance(value, tuple):
        return Node if any(map(_kind_of, value)) else None
    return Node if fields_of(value) else None


def _references(node: Node) -> int:
    return sys.getrefcount(node.value)


# How many references a container has that only the state refers to.
_PROBE = DictNode({"probe": []}, None, None, None)
_OWN_REFERENCES = _references(_PROBE.children["probe"])
