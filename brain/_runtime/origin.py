"""Who began a run, and how. That decides whose stored data the run may read and write."""

from __future__ import annotations

import re
import types
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import attrs

from brain._values.plain import digest, fields_of, state_of, to_plain

_MOST_VALUES, _MOST_PARTS = 1000, 200  # that are read of a context, and of one thing in it
_OTHER = "not plain data"
# The names of numbers that say who is meant. Any other may be a counter, which a run changes.
_OF_AN_OWNER = (
    r"(?i)(id|pk|user|tenant|account|customer|client|owner|member|org|organi[sz]ation|company|team"
    r"|workspace|project)(_?(no|number))?$"
)


@attrs.frozen
class Origin:
    """A store keeps it with the run, and a fork inherits it.

    Attributes:
        keywords: A digest of the keywords of `run`, if there were any.
        context: A digest of the context, if there was one.
        client: In a served run, a digest of what tells its sender from others.
        is_named: Whether that has the name of a user.
        is_personal: Whether the context is plain data too, so that the sender is surely one person.
        first_run: In a fork, the `Record.name` of the run that it comes from.
    """

    keywords: str = ""
    context: str = ""
    client: str = ""
    is_named: bool = False
    is_personal: bool = False
    first_run: str = ""


@attrs.frozen
class BatchRow:
    """Marks work as one row of a batch, or one item of a `Map`. It sees no other row's turns.

    Attributes:
        batch: Names all the rows together.
        is_measured: Whether it is a case of a measurement, which changes no stored memory.
        drafts: What such a case has written instead, by the memory that it was meant for.
        starts: For all cases together, the number below which each conversation's turns are read.
    """

    batch: str
    is_measured: bool = False
    drafts: dict[object, Any] = attrs.field(factory=dict, eq=False)
    starts: dict[object, int] = attrs.field(factory=dict, eq=False)


class Identity(NamedTuple):
    """What tells one user's context from another's.

    Attributes:
        digest: Of its plain data, and of the texts and ids that its other objects hold.
        is_sure: Whether it is all plain data, so that equal digests mean equal contexts.
        is_blank: Whether it is only objects with nothing in them to tell them by.
    """

    digest: str
    is_sure: bool
    is_blank: bool


def identity_of(context: Any, *, by_all_numbers: bool = False) -> Identity:
    """A context may be large, circular or in use, so only its outermost values are read.

    With `by_all_numbers`, an object's other whole numbers count too, though they may be counters.
    """
    found, seen, is_sure, is_blank = list[object](), set[int](), True, True
    todo = deque([(context, False)])  # and whether it is inside an object that is no plain data
    while todo and len(found) < _MOST_VALUES:
        value, is_inside = todo.popleft()
        parts, is_plain = _parts(value)
        if parts is None:
            found.append(to_plain(value))
            is_blank &= value is None
        elif id(value) not in seen:
            seen.add(id(value))
            if is_inside := is_inside or not is_plain:
                parts = [(name, v) for name, v in parts if _may_tell(name, v, by_all_numbers)]
            is_sure &= is_plain and len(parts) < _MOST_PARTS
            found.append([name for name, _ in parts] if is_plain else type(value).__name__)
            todo += ((part, is_inside) for _, part in parts)
    return Identity(digest(found), is_sure and not todo, is_blank and not is_sure)


def _parts(value: Any) -> tuple[list[tuple[str, Any]] | None, bool]:
    """What a value holds, by name, or None if it is a single one. And whether it is plain data."""
    if isinstance(value, list | tuple | deque):
        return [(str(n), part) for n, part in enumerate(list(islice(value, _MOST_PARTS)))], True
    if isinstance(value, set | frozenset):
        return [("", part) for part in sorted(value, key=repr)[:_MOST_PARTS]], True
    fields = value if isinstance(value, Mapping) else fields_of(value)
    if fields is None and to_plain(value, lambda _: _OTHER) is not _OTHER:
        return None, True
    is_code = callable(value) or isinstance(value, types.ModuleType)
    named = fields if fields is not None else {} if is_code else state_of(value)
    pairs = list(islice(named.items(), _MOST_PARTS))  # at one go, since a thread may change it
    return sorted(((str(k), v) for k, v in pairs), key=lambda pair: pair[0]), fields is not None


def _may_tell(name: str, value: Any, by_all_numbers: bool) -> bool:
    if isinstance(value, bool | float | list | set | deque | bytes | None):
        return False
    if isinstance(value, int):
        return by_all_numbers or bool(re.search(_OF_AN_OWNER, name))
    return isinstance(value, str) or not name.startswith("_")
