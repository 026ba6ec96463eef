"""Where turns are kept, and under whose name.

Turns are kept in memory or in a database, behind one protocol, `Turns`. Two rules hold here:

- Whatever outlives a run has a named owner. Where users might share a conversation or a memory by
  accident, `owner_name` refuses, so that one user's data never reaches another.
- An evaluation changes nothing that is kept. Each of its cases writes to a draft of its own.
"""

from __future__ import annotations

import bisect
import itertools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from brain._runtime.frame import Frame, current_frame, mark, marks
from brain._runtime.record import OwnerError
from brain._runtime.threads import resolved
from brain._values import checks
from brain._values.plain import digest
from brain._values.turn import KeptTurn

if TYPE_CHECKING:
    from brain.stores import Store

Change = Callable[[KeptTurn | None], KeptTurn | None]
Links = Iterable[tuple[str, str]]

NO_END = 2**63 - 1  # higher than any turn's number
FIRST_DRAFT = 2**62  # drafts are numbered from here, so that they come after all real turns
MAX_HISTORY_BYTES = 100_000_000  # for all the histories of one `InMemoryTurns`

_LOCK = threading.RLock()  # global, since an `InMemoryTurns` must be picklable
# For `turns_named`: each storage in memory, and the location of each database, by name.
_IN_MEMORY: weakref.WeakValueDictionary[str, Turns] = weakref.WeakValueDictionary()
_LOCATIONS: dict[str, str] = {}

Owner = str | Callable[[Any], str] | None
"""A name, a function of the run's context that gives one, or None if nobody is named."""

UNNAMED = "default"
_OWNER = "owner"  # the kind of mark that records an owner's digest, for `_check_same_owner`


class Turns(Protocol):
    """Storage for the turns of many conversations.

    A turn has a key, which is unique in its conversation, and a number, which is unique in the
    storage and is higher for a later turn. The turns of histories that callers pass as `history=`
    are all kept under the conversation None, and each has a link to the turn before it.
    """

    name: str  # the same for all objects that open the same database

    def get(self, conversation: str | None, keys: Iterable[str]) -> dict[str, KeptTurn]:
        """The turns that have these keys. A key that has none is left out."""

    def newest_first(self, conversation: str, below: int) -> Iterator[KeptTurn]:
        """The conversation's turns whose numbers are less than `below`."""

    def history(self, last: str) -> Iterator[KeptTurn]:
        """The turn of a history whose key is `last`, and then those before it."""

    def conversation_of(self, number: int) -> str | None:
        """The conversation that has the turn with this number. None for a turn of a history."""

    def update(
        self, conversation: str | None, changes: Mapping[str, Change], links: Links = ()
    ) -> dict[str, KeptTurn]:
        """Add or change turns atomically, and give them as they are kept afterwards.

        Args:
            conversation: Whose turns they are.
            changes: A function for each key. It gets the turn that has the key, or None, and gives
                the new turn, or None to change nothing. It may be called more than once.
            links: For histories, pairs of a turn or a run and the turn that comes before it.
        """

    def clear(self, conversation: str) -> None: ...


def turns_in(store: str | os.PathLike[str] | Store | None) -> Turns:
    """The turns in a store or a database, or for None a new storage in memory."""
    if store is None:
        return InMemoryTurns()
    from brain.stores._database import database
    from brain.stores._store import Store
    from brain.stores._turn_tables import SCHEMA, StoredTurns

    db = store._beside(SCHEMA) if isinstance(store, Store) else database(store, SCHEMA)
    turns = StoredTurns(db)
    _LOCATIONS[turns.name] = db.location
    return turns


def turns_named(frame: Frame, name: str) -> Turns | None:
    """The storage whose `name` this is, or None if this process has not opened it.

    A run's record refers to a storage by this name, and holds no path or URL.
    """
    store = frame.run.record.opened_by
    if store is not None and (own := turns_in(store)).name == name:
        return seen_from(frame, own)
    turns = turns_in(_LOCATIONS[name]) if name in _LOCATIONS else _IN_MEMORY.get(name)
    return turns and seen_from(frame, turns)


def seen_from(frame: Frame | None, turns: Turns) -> Turns:
    """The storage for a run to use: `turns`, or in a case of an evaluation a draft of it."""
    if frame is None or (row := frame.scope.batch_row) is None or not row.is_measured:
        return turns
    return row.drafts.setdefault(turns.name, _DraftTurns(turns))  # type: ignore[no-any-return]


def owner_name(what: str, keyword: str, given: Owner, *, may_be_shared: bool) -> str:
    """The name of the conversation or namespace that is meant in this run.

    Args:
        what: The thing that is owned, for an error.
        keyword: The argument in which the user names its owner, for an error.
        given: What the user gave for that.
        may_be_shared: Whether all the clients of a server may share a fixed name.
    """
    frame = current_frame()
    context = frame and frame.scope.context
    if callable(given):
        name = name_from(given, context, keyword)
        _check_same_owner(frame, name, what)  # type: ignore[arg-type]
        return name
    if frame is not None and not frame.run.record.is_before_owners:
        fix = f"Write {keyword}=lambda context: ..., to give each user their own"
        if given == "":
            raise OwnerError(f"{keyword}= is empty, so all who have none would share {what}.")
        if frame.run.record.origin.client and (given is None or not may_be_shared):
            raise OwnerError(f"All the clients of this server would share {what}. {fix}.")
        if given is None and context is not None:
            raise OwnerError(
                f"This run has a context, but {what} names no owner, so all users would share it. "
                f'{fix}, or a fixed {keyword}="..." if they are meant to share.'
            )
    return UNNAMED if given is None else checks.text(keyword, given)


def name_from(function: Callable[[Any], Any], context: Any, keyword: str) -> str:
    """The owner's name that a user's function gives for this context."""
    if context is None:
        raise OwnerError(
            f"{keyword}= is a function of the run's context, but here is none. "
            "Use Runner(pattern).run(task, context=...), or a server's context=."
        )
    try:
        name = resolved(function(context))
    except Exception as error:
        raise OwnerError(f"The function {keyword}= raised {type(error).__name__}.") from error
    if not (isinstance(name, str) and name):
        got = "an empty one" if name == "" else type(name).__name__
        raise OwnerError(f"What the function {keyword}= gives must be text, got {got}.")
    return name


def _check_same_owner(frame: Frame, name: str, what: str) -> None:
    """Keep a resume that was given another context from reaching another user's data.

    Under its first context, a run records each owner that it uses. Under another, it may use only
    those.
    """
    record = frame.run.record
    if not (record.has_other_context and frame.scope.context is record.context):
        mark(frame, _OWNER, digest(name))
    elif digest(name) not in marks(frame, _OWNER):
        raise OwnerError(
            f"Run {record.id!r} began with another context, so {what} could be another user's. "
            "Resume it with the context that it began with."
        )


class InMemoryTurns:
    """`Turns` in memory. Past `MAX_HISTORY_BYTES`, the least recently used histories go."""

    def __init__(self, first_number: int = 1) -> None:
        self._take_name()
        self._next, self._history_bytes = first_number, 0
        self._turns: dict[str | None, dict[str, KeptTurn]] = {}
        # Each conversation's numbers and keys, oldest first.
        self._order: dict[str | None, list[tuple[int, str]]] = {}
        self._conversations: dict[int, str] = {}
        self._earlier: OrderedDict[str, str] = OrderedDict()  # links, least recently used first

    def get(self, conversation: str | None, keys: Iterable[str]) -> dict[str, KeptTurn]:
        turns = self._turns.get(conversation, {})
        return {key: turn for key in keys if (turn := turns.get(key))}

    def newest_first(self, conversation: str, below: int) -> Iterator[KeptTurn]:
        turns, order = self._turns.get(conversation, {}), self._order.get(conversation, [])
        return (turns[order[n][1]] for n in reversed(range(bisect.bisect(order, (below,)))))

    def history(self, last: str) -> Iterator[KeptTurn]:
        while turn := self._turns.get(None, {}).get(last):
            yield turn
            last = self._earlier.get(last, "")

    def conversation_of(self, number: int) -> str | None:
        return self._conversations.get(number)

    def update(
        self, conversation: str | None, changes: Mapping[str, Change], links: Links = ()
    ) -> dict[str, KeptTurn]:
        with _LOCK:
            turns = self._turns.setdefault(conversation, {})
            for key, change in changes.items():
                if (new := change(old := turns.get(key))) is None:
                    continue
                number, self._next = old.number if old else self._next, self._next + 1
                messages = tuple(attrs.evolve(message)._from_memory() for message in new.messages)
                turns[key] = attrs.evolve(new, messages=messages, key=key, number=number)
                if conversation is None:
                    self._history_bytes += _size(new) - (_size(old) if old else 0)
                elif old is None:
                    self._order.setdefault(conversation, []).append((number, key))
                    self._conversations[number] = conversation
            kept = self.get(conversation, changes)
            self._link(links)
            return kept

    def clear(self, conversation: str) -> None:
        with _LOCK:
            self._turns.pop(conversation, None)
            for number, _ in self._order.pop(conversation, ()):
                del self._conversations[number]

    def _link(self, links: Links) -> None:
        """Add links, mark the history that they end in as just used, and drop old ones if need be.

        A history is marked from its newest turn to its oldest. So later turns are dropped before
        earlier ones, and what is left of a history has no gap.
        """
        turns, last = self._turns.get(None, {}), ""
        for name, last in links:
            if name in turns:
                self._earlier[name] = last
        used = [turn.key for turn in self.history(last)]
        for key in used:
            self._earlier.move_to_end(key)
        while self._history_bytes > MAX_HISTORY_BYTES and len(self._earlier) > len(used):
            self._history_bytes -= _size(turns.pop(self._earlier.popitem(last=False)[0]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_name()  # a copy is a separate storage

    def _take_name(self) -> None:
        self.name = os.urandom(8).hex()
        _IN_MEMORY[self.name] = self


def _size(turn: KeptTurn) -> int:
    """Roughly how many bytes a turn takes."""
    files = (len(each.data or "") for message in turn.messages for each in message.attachments)
    return 2000 + sum(len(message.text) for message in turn.messages) + sum(files)


class _DraftTurns:
    """`Turns` for one case of an evaluation: it reads the real ones, and writes only to itself."""

    def __init__(self, real: Turns) -> None:
        self.name, self._real, self._own = real.name, real, InMemoryTurns(FIRST_DRAFT)
        self._changed: dict[tuple[str | None, str], KeptTurn] = {}
        self._cleared: set[str | None] = set()

    def get(self, conversation: str | None, keys: Iterable[str]) -> dict[str, KeptTurn]:
        keys = list(keys)
        real = {} if conversation in self._cleared else self._real.get(conversation, keys)
        drafted = self._drafted(conversation, real.values())
        return {turn.key: turn for turn in drafted} | self._own.get(conversation, keys)

    def newest_first(self, conversation: str, below: int) -> Iterator[KeptTurn]:
        real = () if conversation in self._cleared else self._real.newest_first(conversation, below)
        own = self._own.newest_first(conversation, below)
        return itertools.chain(own, self._drafted(conversation, real))

    def history(self, last: str) -> Iterator[KeptTurn]:
        for turn in self._own.history(last):
            yield turn
            last = self._own._earlier[turn.key]
        yield from self._drafted(None, self._real.history(last))

    def conversation_of(self, number: int) -> str | None:
        return (self._own if number >= FIRST_DRAFT else self._real).conversation_of(number)

    def update(
        self, conversation: str | None, changes: Mapping[str, Change], links: Links = ()
    ) -> dict[str, KeptTurn]:
        found = self.get(conversation, changes).items()
        real = {key: turn for key, turn in found if turn.number < FIRST_DRAFT}
        for key, old in real.items():
            new = changes[key](old) or old
            self._changed[conversation, key] = attrs.evolve(new, key=key, number=old.number)
        self._own.update(conversation, {k: v for k, v in changes.items() if k not in real}, links)
        return self.get(conversation, changes)

    def clear(self, conversation: str) -> None:
        self._cleared.add(conversation)
        self._own.clear(conversation)

    def _drafted(self, conversation: str | None, turns: Iterable[KeptTurn]) -> Iterator[KeptTurn]:
        return (self._changed.get((conversation, turn.key), turn) for turn in turns)
