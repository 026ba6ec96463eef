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
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
Chain = tuple[str, ...]  # a variable and its attributes, such as `self.stats.calls`


class Reading(NamedTuple):
    """Each set covers the functions nested in the code too."""

    digest: str
    globals: frozenset[str]
    attributes: frozenset[str]
    assigned: frozenset[Chain]  # by `a.b = ...`, or by `a = ...` after `global` or `nonlocal`
    filled: frozenset[Chain]  # by `a.b.append(...)`, `a.b[k] = ...` and the like


@functools.lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    """Comments, line numbers and the file's name make no difference."""
    found: dict[str, set[Any]] = {name: set() for name in Reading._fields[1:]}
    last_at: dict[tuple[Any, Any], Chain] = {}  # `a.b[k]` begins where `a.b` does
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
    if isinstance(value, CodeType):
        return read(value).digest
    if isinstance(value, tuple):
        return ascii([_constant(item) for item in value])
    if isinstance(value, frozenset):  # whose order differs between processes
        return ascii(sorted(map(_constant, value)))
    return ascii(value)
