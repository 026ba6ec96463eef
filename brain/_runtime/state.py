"""`current_run().state`: a dict whose changes are kept with the steps that made them.

A resume starts from an empty dict. Bodies that run again make their own changes again, and a
finished step that is replayed puts back what it had changed.

The rule: each change takes effect once, and belongs to the step that made it.

- The state's dicts, lists and sets are tracked: they report a change as it is made. A record cannot
  do that, nor can a plain list that the user still has a name for. Those are compared whenever a
  step that was given them starts a child or ends, and before another step is given them.
- A finished step may have built on a change of an unfinished one, as when both add to a count. Its
  span then has that change too. Each change has an id, so it is not made a second time.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from brain._runtime.past import is_about_its_parent
from brain._values.plain import ATOMS, detached, fields_of, is_array, set_field
from brain._values.span import DONE, Change, Span
from brain._values.tracked import ALL, END, TRACKED, Tracked, TrackedDict

# The containers inside a run's `state`: finding what has changed in one, and changing it back.
#
# Every container counts as a map from slots to items. A slot is a dict's key, a record's field, a
# set's member, or an id that stays with a list's item wherever that moves. A path of slots leads
# from the state to any item, and means the same in every attempt at the run.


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


# The state itself, which keeps each change with the step that made it.


_STORED_AT_ONCE = 256  # of one effect's changes. A store gets any more in batches
_NEVER_REPLAYED = ("fork", "branch")  # a resume enters these again, even if they had finished
_BRANCH = re.compile(r"(\w+)=(\d+)/")  # in an id: a fork, and the branch of it that made the change

Key = tuple[str, Path]  # a change's id and path, which together tell it from all others


class _Step:
    """What a running step has done with the state."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self.changes: list[Change] = []
        self.stored = 0  # how many of them the store has
        self.given: dict[Node, None] = {}  # the containers that it may change unseen
        self.left: dict[Node, None] = {}  # those that its branches had, when they ended
        self.position = -1  # how many of its entries it had reached at its last change
        self.counts: dict[Path, int] = {}  # of its changes since it reached that many

    def next_id(self, path: Path) -> str:
        frame, span = self.frame, self.frame.span
        position = len(span._entries) - (frame.past.count_unreached() if frame.past else 0)
        if span._tries:  # an effect that is tried again has one more question before it
            position -= sum(map(is_about_its_parent, span._entries))
        if position != self.position:
            self.position, self.counts = position, {}
        self.counts[path] = count = self.counts.get(path, 0) + 1
        return f"{self.prefix}.{position}.{count}"

    @functools.cached_property
    def branches(self) -> dict[str, str]:
        """For each fork above it, how ids name that fork, and the branch that it is in."""
        frames = [frame for frame in self.frame.upwards() if frame.span.kind == "branch"]
        return {frame.parent.place[:8]: frame.span.name for frame in frames}

    @functools.cached_property
    def prefix(self) -> str:
        """Of the ids of its changes."""
        branches = "".join(f"{fork}={branch}/" for fork, branch in self.branches.items())
        return f"{_branch_mark(self.frame.span)}{branches}{self.frame.place[:12]}"


class _BranchChanges:
    """The recorded changes that were made in branches.

    A resume goes through branches in any order, so one may need another's before it is replayed.
    """

    def __init__(self, tree: Span) -> None:
        self._by_path: dict[Path, list[Change]] = {}  # the latest first
        self._by_fork: dict[tuple[str, Path], dict[str, list[Change]]] = {}  # and then by branch
        for change in (change for span in tree._everything() for change in span._changes):
            if _BRANCH.search(change.id):
                self._by_path.setdefault(change.path, []).append(change)
        for changes in self._by_path.values():
            changes.sort(key=lambda change: -change.at)
        for change in _finished_changes(tree) if self._by_path else ():
            # It needs the containers that it is in, so their makers must not make them anew.
            around = (self._by_path.get(path, ()) for path in _prefixes(change.path[:-1]))
            needed = [change, *(each for found in around for each in found if each.at < change.at)]
            for (fork, branch), each in itertools.product(_BRANCH.findall(change.id), needed):
                for path in each.path, (*each.path[:-1], ALL):
                    of_fork = self._by_fork.setdefault((fork, path), {})
                    of_fork.setdefault(branch, []).append(each)

    def take_beside(self, step: _Step, path: Path) -> list[Change]:
        """The finished changes at `path` of the branches that run beside this step."""
        taken = []
        for fork, own in step.branches.items() if self._by_fork else ():
            of_fork = self._by_fork.get((fork, path), {})
            for branch in [branch for branch in of_fork if branch != own]:
                taken += of_fork.pop(branch)
        return taken

    def take_before(self, changes: list[Change]) -> list[Change]:
        """Those that `changes` are built on."""
        taken = []
        for path, at in _latest_by_prefix(changes).items() if self._by_path else ():
            found = self._by_path.get(path, [])
            while found and found[-1].at < at:
                taken.append(found.pop())
        return taken


class State:
    """The state of one attempt at a run.

    Args:
        frame: The first to ask for it.
        running: Gives the frame in progress, if there is one.
    """

    def __init__(self, frame: Any, running: Callable[[], Any]) -> None:
        self._replayed: list[Span] = frame.run.replayed
        self._last_frame, self._running, self._lock = frame, running, threading.RLock()
        self._storing = threading.Lock()
        self._data = TrackedDict()
        self._root = DictNode(self._data, None, None, self)
        self._steps: dict[Span, _Step] = {}
        self._made: dict[Key, Change] = {}  # the changes that have taken effect
        self._unsaved: dict[Path, dict[str, Change]] = {}  # those that no finished step has
        self._changed_at: dict[Path, float] = {}
        self._latest = 0.0  # the time of the latest change
        self._latest_in: dict[int, float] = {}  # and of the latest in each microsecond
        self._unsorted: set[DictNode] = set()
        self._recorded = _BranchChanges(frame.run.record.tree)

    def now(self, frame: Any) -> dict[Any, Any]:
        """The dict, with the changes of all that was replayed so far."""
        with self._lock:
            if not self._root.is_dropped:
                self._last_frame = frame
                self._restore(self._take_replayed())
        return self._data

    # Noticing changes.

    def use(self, container: Tracked, key: Any, work: Callable[[], Any], changes: bool) -> Any:
        """Read or change a tracked container, for the step in progress."""
        with self._lock:
            if not (nodes := [node for node in container._nodes if node.observer is self]):
                return work()
            # A thread that is in no run works for the step that last used the state.
            if (frame := self._running()) and frame.run is self._last_frame.run:
                self._last_frame = frame
            step = self._step(self._last_frame)
            for node in nodes:
                if isinstance(node, ListNode) and len(node.slots) != len(node.value):
                    self._look(node, ALL, node.user or step)
                if key is not ALL or not isinstance(node, DictNode):
                    self._catch_up(node, key, step)
                for child in node.children_at(key):
                    self._give(child, step)
            try:
                result = work()
            finally:
                for node in nodes if changes else ():
                    self._look(node, key, step)
                    node.has_reported = True
        if changes:
            self._write_through(step)
        elif hasattr(type(result), "_refuse"):  # a store could not keep it
            result._refuse()
        return result

    def _step(self, frame: Any) -> _Step:
        while frame.span._state == DONE:  # a thread has outlived it
            frame = frame.parent
        if (step := self._steps.get(frame.span)) is None:
            step = self._steps[frame.span] = _Step(frame)
        step.frame = frame
        return step

    def _give(self, node: Node, step: _Step) -> None:
        """`step` is about to get this container. What has changed in it so far is not its doing."""
        for each in node.exposed():
            if not isinstance(each.value, Tracked):
                self._look(each, ALL, each.user or step)
                each.track()
            if not isinstance(each.value, TrackedDict | None):
                self._catch_up(each, ALL, step)
                each.user, step.given[each] = step, None

    def check(self, frame: Any) -> None:
        """Look at the containers that this step, or one above it, may have changed unseen."""
        with self._lock:
            line = [step for each in frame.upwards() if (step := self._steps.get(each.span))]
            for node in _exposed(node for step in line for node in step.given):
                if node.user in line:
                    node.user = None
                if node.may_differ():
                    self._look(node, ALL, node.user or self._step(frame))
            if (own := self._steps.get(frame.span)) is None:
                return
            for node in (nodes := _exposed(own.given)):
                node.track()
            own.given = {node: None for node in nodes if node.is_named()}
        self._write_through(own)

    def _look(self, node: Node, key: Any, step: _Step) -> None:
        """Record whatever is new in a container as the doing of `step`."""
        if node.is_dropped:
            return
        if self._steps.get(step.frame.span) is not step:  # it has ended
            step = self._step(step.frame.parent)
        if isinstance(node, ArrayNode) and node.parent and node.has_changed():
            self._record(node.parent, node.slot, node.value, step)
            return
        for slot, item in node.differences(key, lambda: step.next_id((*node.path, END))):
            self._record(node, slot, item, step)
        if isinstance(node, ListNode) and node.is_unsorted:
            node.sort()

    def _record(self, node: Node, slot: Any, item: Any, step: _Step) -> None:
        path = (*node.path, slot)
        id = step.next_id(path)
        if made := self._made.get((id, path)):  # another step has built on it, and put it back
            step.changes.append(made)
            node.take_back(slot)
            return
        change = Change(self._time(step, path), id, path, [] if item is GONE else [copy_of(item)])
        step.changes.append(change)
        self._unsaved.setdefault(path, {})[id] = change
        self._count(node, change)
        node.see(slot, item)
        for each in node.untracked_at(slot):
            each.user, step.given[each] = step, None

    def _time(self, step: _Step, path: Path) -> float:
        """When a change counts as made. In a resume, that is before the recorded step to come."""
        pasts = (frame.past for frame in step.frame.upwards() if frame.past)
        coming = next(filter(None, (past.coming() for past in pasts)), None)
        at = coming.start if coming else max(step.frame.run.clock(), self._latest)
        at = max(at, *(self._changed_at.get(prefix, 0) for prefix in _prefixes(path)))
        return math.nextafter(max(at, self._latest_in.get(round(at * 1e6), 0)), math.inf)

    def _count(self, node: Node, change: Change) -> None:
        """Note that a change to `node` is taking effect."""
        at, slot, tick = change.at, change.path[-1], round(change.at * 1e6)
        self._made[change.id, change.path], self._changed_at[change.path] = change, at
        if change.item and slot not in node.seen:
            node.rank(slot, at)
            if isinstance(node, DictNode) and node.is_unsorted:
                self._unsorted.add(node)
        self._latest = max(self._latest, at)
        self._latest_in[tick] = max(self._latest_in.get(tick, 0), at)

    # Keeping changes.

    def _write_through(self, step: _Step) -> None:
        """Store an effect's changes at once: after a crash, a person may say that it was done."""
        frame = step.frame
        if frame.run.record.store is None or frame.ending or frame.halt or not frame.in_effect:
            return
        with self._lock:
            while frame.span.kind in _NEVER_REPLAYED:  # so the step above keeps its changes
                frame = frame.parent
            if (keeper := self._step(frame)) is not step:
                keeper.changes += step.changes
                step.changes = []
            new = len(keeper.changes) - keeper.stored
            if not new or (keeper.stored >= _STORED_AT_ONCE and new * 16 < keeper.stored):
                return
            self._save(keeper)
            self._add_basis(keeper.frame.span)
        keeper.frame.write(commit=True)

    def _save(self, step: _Step) -> None:
        """Put its changes on its span. Those of its last attempt stay if others built on them."""
        span, step.stored = step.frame.span, len(step.changes)
        _set_changes(span, [*filter(self._is_in_effect, span._changes), *step.changes])

    def _add_basis(self, span: Span) -> None:
        """Add to its changes the unsaved ones that they are built on."""
        basis: list[Change] = []
        for path, at in _latest_by_prefix(span._changes).items():
            basis += [each for each in self._unsaved.get(path, {}).values() if each.at < at]
        own = {(each.id, each.path) for each in span._changes}
        others = (each._replace(is_basis=True) for each in basis if (each.id, each.path) not in own)
        _set_changes(span, [*span._changes, *others])

    def _is_in_effect(self, change: Change) -> bool:
        """Whether this very change was put back, and not made anew."""
        return self._made.get((change.id, change.path)) is change

    def end(self, frame: Any) -> None:
        """A step has ended. If it may run again, its changes count only if its parent finishes."""
        span, own = frame.span, _Step(frame)
        is_final = span._state == DONE and span.kind not in _NEVER_REPLAYED
        with self._lock:
            for below in [span] if frame.helpers is None else span._everything():
                if step := self._steps.pop(below, None):
                    own.changes += step.changes
                    own.given |= step.given | step.left
            while span.kind == "fork" and self._unsorted:
                self._unsorted.pop().sort()
            if is_final and (own.changes or span._changes):
                self._save(own)
            if frame.parent.span.kind == "run":  # what the user still has of it is now plain data
                self._root.drop()
                self._steps, self._last_frame = {}, None
            elif own.given or (own.changes and not is_final):
                parent = self._step(frame.parent)
                parent.changes += [] if is_final else own.changes
                (parent.left if span.kind == "branch" else parent.given).update(own.given)

    def store(self, frame: Any, *, commit: bool) -> None:
        """Write a finished span that has changes. No later one need then carry those."""
        with self._storing:
            with self._lock:
                self._add_basis(frame.span)
            frame.write(commit=commit)
            with self._lock:
                for change in frame.span._changes:
                    self._unsaved.get(change.path, {}).pop(change.id, None)

    def progress(self, frame: Any) -> Callable[[], tuple[list[Change], int, dict[Path, int]]]:
        """For a bookmark: a function that gives what the body has changed up to now."""
        self.check(frame)
        with self._lock:
            step = self._step(frame)
            count, position, counts = len(step.changes), step.position, {**step.counts}
        return lambda: (step.changes[:count], position, counts)

    # Putting changes back.

    def skip(self, frame: Any, changes: list[Change], position: int = -1, counts: Any = ()) -> None:
        """The body will not make these changes again, so make them for it."""
        with self._lock:
            self._restore([*changes, *self._take_replayed()])
            step = self._step(frame)
            step.changes += changes
            step.position, step.counts = position, dict(counts)
            for change in changes:
                self._unsaved.setdefault(change.path, {})[change.id] = change

    def _take_replayed(self) -> list[Change]:
        """The changes of the spans that were replayed since this was last asked."""
        spans = [self._replayed.pop() for _ in self._replayed[:]]  # another thread may add one
        return [change for span in spans for change in _due_from(span)]

    def _catch_up(self, node: Node, key: Any, step: _Step) -> None:
        """Put back what other branches had done to a container, before this one works from it."""
        path = (*node.path, key if isinstance(node, DictNode) else ALL)
        if changes := self._recorded.take_beside(step, path):
            self._restore(changes)

    def _restore(self, changes: list[Change]) -> None:
        """Make recorded changes, and any earlier ones in other branches that they are built on."""
        due: dict[Key, Change] = {}
        while changes := [each for each in changes if (each.id, each.path) not in self._made]:
            for change in changes:  # its maker's own copy is from the maker's last attempt
                copies = change, due.get((change.id, change.path), change)
                due[change.id, change.path] = max(copies, key=lambda c: (not c.is_basis, c.at))
            changes = self._recorded.take_before(changes)
        for change in sorted(due.values(), key=lambda change: change.at):
            self._apply(change)

    def _apply(self, change: Change) -> None:
        self._made[change.id, change.path] = change
        node: Node | None = self._root
        for slot in change.path[:-1]:
            node = node and node.children.get(slot)
        later = (self._changed_at.get(path, 0) > change.at for path in _prefixes(change.path))
        if node is None or any(later):
            return
        self._count(node, change)
        old = node.children.get(slot := change.path[-1])
        if change.is_whole and old and change.item and old.refill(copy_of(change.item[0])):
            for step in self._steps.values():  # a body may have a name for it
                step.given |= {node.children[slot]: None} if old in step.given else {}
        else:
            node.put(slot, copy_of(change.item[0]) if change.item else GONE)
        for each in node.untracked_at(slot):
            each.track()


def _set_changes(span: Span, changes: list[Change]) -> None:
    span._changes = list({(each.id, each.path): each for each in changes}.values())
    span._note(changed=span._notes.changed + 1)


def _finished_changes(span: Span) -> list[Change]:
    return [c for each in span._everything() if each._state == DONE for c in each._changes]


def _due_from(span: Span) -> list[Change]:
    """The changes to put back now, of a finished span or of a fork's finished branches."""
    if span._state == DONE or span.kind != "fork":
        return _finished_changes(span)
    due = []
    for branch in span._entries:
        if all(entry._state == DONE for entry in branch._entries):
            changes, mark = _finished_changes(branch), _branch_mark(branch)
            # A branch's own function always runs again, and must see what it saw.
            due += [] if any(change.id.startswith(mark) for change in changes) else changes
    return due


def _branch_mark(span: Span) -> str:
    """Begins the id of a change that a branch's own function made."""
    return f"{span.name}:" if span.kind == "branch" else ""


def _exposed(nodes: Iterable[Node]) -> dict[Node, None]:
    return {each: None for node in nodes for each in node.exposed()}


def _prefixes(path: Path) -> list[Path]:
    return [path[: n + 1] for n in range(len(path))]


def _latest_by_prefix(changes: Iterable[Change]) -> dict[Path, float]:
    """For each slot that these changes are in or under, the time of the last of them."""
    latest: dict[Path, float] = {}
    for change in changes:
        for path in _prefixes(change.path):
            latest[path] = max(latest.get(path, 0), change.at)
    return latest
