"""Reads the user's compiled code to learn which names it uses, and which it changes as it runs.

A batch's fingerprint hashes the code and the values that it uses. It must leave out the values
that the code changes, such as counters, logs and caches, or each run would change the hash.

Compiled code is what really runs. Source text may be missing, as in a notebook or for a lambda,
or may have been edited since it was loaded.
"""

from __future__ import annotations

import collections
import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple

MUTATORS = frozenset(
    {
        *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "subtract"),
        *("pop", "popleft", "popitem", "remove", "discard", "clear"),
    }
)
_CONTAINERS = (list, dict, set, collections.deque)
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
Chain = tuple[str, ...]  # a variable and its attributes, such as `self.stats.calls`


class Reading(NamedTuple):
    """What `read` found in a function, including the functions that are nested in it."""

    digest: str
    globals: frozenset[str]
    attributes: frozenset[str]
    assigned: frozenset[Chain]  # by `a.b = ...`, or by `a = ...` after `global` or `nonlocal`
    filled: frozenset[Chain]  # by `a.b.append(...)`, `a.b[k] = ...` and the like


@functools.lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    """Hash a function's code, and list the names that it uses and changes.

    Comments, line numbers and the file's name make no difference to the hash.
    """
    found: dict[str, set[Any]] = {name: set() for name in Reading._fields[1:]}
    # The last chain loaded at each source position. `a.b[k] = v` begins where `a.b` does, so the
    # position tells which container is stored into, whatever was loaded for `k` in between.
    last_at: dict[tuple[Any, Any], Chain] = {}
    chain: Chain = ()
    before = ""
    for step in dis.get_instructions(code):
        does, name = step.opname, step.argval
        at = (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
        if does in ("LOAD_GLOBAL", "LOAD_NAME"):
            found["globals"].add(name)
        if any(load in does for load in _VARIABLES):
            chain = last_at[at] = (name[-1] if isinstance(name, tuple) else name,)
        elif does in ("LOAD_ATTR", "LOAD_METHOD"):
            found["attributes"].add(name)
            if chain and name in MUTATORS:
                found["filled"].add(chain)
            chain = last_at[at] = (*chain, name) if chain else ()
            if chain and before == "COPY":  # `a.b += 1`
                found["assigned"].add(chain)
        elif does not in ("EXTENDED_ARG", "COPY"):
            if does == "STORE_GLOBAL" or (does == "STORE_DEREF" and name in code.co_freevars):
                found["assigned"].add((name,))
            elif does == "STORE_ATTR" and chain:
                found["assigned"].add((*chain, name))
            elif does in ("STORE_SUBSCR", "DELETE_SUBSCR") and at[1] and last_at.get(at):
                found["filled"].add(last_at[at])
            chain = ()
        before = does
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for field, names in found.items():
                names |= getattr(read(inner), field)
    parts = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames
    digest = hashlib.sha256(ascii((parts, _constant(code.co_consts))).encode()).hexdigest()
    return Reading(digest, *map(frozenset, found.values()))


def _constant(value: object) -> str:
    """A constant of the code, as text that is the same in every process."""
    if isinstance(value, CodeType):
        return read(value).digest
    if isinstance(value, tuple):
        return ascii([_constant(item) for item in value])
    if isinstance(value, frozenset):  # whose order differs between processes
        return ascii(sorted(map(_constant, value)))
    return ascii(value)


class Changes:
    """The variables, attributes and containers that the user's code changes during a run.

    In doubt, a value is not listed and so stays in the fingerprint: to run a task again costs
    less than to reuse a wrong result.

    Attributes:
        called: The methods that a run may call. Changes made by other methods count as set-up.
        places: Variables and attributes that are assigned to, as `(id(owner), name)`.
        containers: Lists, dicts and sets that are filled, by their ids.
    """

    def __init__(self) -> None:
        self.called = {"run", "complete", "__call__"}
        self.places: dict[tuple[int, str], object] = {}
        self.containers: dict[int, object] = {}
        self._methods: set[tuple[type, Reading]] = set()

    def count(self) -> int:
        """How much is known so far. It only grows, so an equal count means that nothing is new."""
        return sum(map(len, vars(self).values()))

    def note(
        self, reading: Reading, variables: Mapping[str, tuple[object, Any]], cls: type | None
    ) -> None:
        """Record what one function changes.

        `variables` gives the owner and the value of each global or closure variable that it uses.
        `cls` is its class, if it is a method.
        """
        self.called |= reading.attributes
        if cls is not None:
            self._methods.add((cls, reading))
        self._follow(reading, variables)

    def note_instance(self, instance: object) -> None:
        """Record what the methods seen so far change on this object, through `self`."""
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
    """Read an attribute or a slot without running a property."""
    found = inspect.getattr_static(owner, name, None)
    return getattr(owner, name, None) if isinstance(found, types.MemberDescriptorType) else found
