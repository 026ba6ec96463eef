"""What a function's compiled code says: its instructions, the names it uses, and those it changes.

Compiled code is what really runs. Source text may be missing, as in a notebook or for a lambda,
or may have been edited since it was loaded.
"""

from __future__ import annotations

import dis
import functools
import hashlib
from types import CodeType
from typing import Any, NamedTuple

MUTATORS = frozenset(
    {
        *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "subtract"),
        *("pop", "popleft", "popitem", "remove", "discard", "clear"),
    }
)
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Reading(NamedTuple):
    """Each set covers the functions nested in the code too."""

    digest: str
    globals: frozenset[str]
    attributes: frozenset[str]
    rebound: frozenset[str]  # variables, by `global` or `nonlocal`
    assigned: frozenset[str]  # attributes
    filled: frozenset[str]  # variables or attributes, by `x.append(...)`, `x[k] = ...` and the like


@functools.lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    """Comments, line numbers and the file's name make no difference."""
    found: dict[str, set[str]] = {name: set() for name in Reading._fields[1:]}
    last_at: dict[tuple[Any, Any], str] = {}  # `a.b[k]` begins where `a.b` does
    before = ""
    for step in dis.get_instructions(code):
        does, name = step.opname, step.argval
        at = (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
        if does in ("LOAD_GLOBAL", "LOAD_NAME"):
            found["globals"].add(name)
        elif does in _ATTRIBUTES:
            found["attributes"].add(name)
            if name in MUTATORS and before:
                found["filled"].add(before)
        elif does == "STORE_GLOBAL" or (does == "STORE_DEREF" and name in code.co_freevars):
            found["rebound"].add(name)
        elif does == "STORE_ATTR":
            found["assigned"].add(name)
        elif does in ("STORE_SUBSCR", "DELETE_SUBSCR") and at[1] is not None and at in last_at:
            found["filled"].add(last_at[at])
        if does in _VARIABLES + _ATTRIBUTES:
            before = last_at[at] = name
        elif does != "EXTENDED_ARG":
            before = ""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for field, names in found.items():
                names |= getattr(read(inner), field)
    parts = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames
    digest = hashlib.sha256(ascii((parts, _constant(code.co_consts))).encode()).hexdigest()
    return Reading(digest, *map(frozenset, found.values()))


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return read(value).digest
    if isinstance(value, tuple):
        return ascii([_constant(item) for item in value])
    if isinstance(value, frozenset):  # whose order differs between processes
        return ascii(sorted(map(_constant, value)))
    return ascii(value)
