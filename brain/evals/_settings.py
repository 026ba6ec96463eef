"""Which parts of an object of this library, or of another, decide what a pattern answers."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from typing import Any

from brain._values.plain import is_subclass
from brain.stores._classes import state_of

_CREDENTIALS = re.compile(r"(?<=//)[^/]*@|\?.*")
_ADDRESS = re.compile(r" at 0x\w+")


def of_ours(value: object) -> dict[str, Any]:
    """All attributes, but for logs, connections, and settings that change no answer."""
    for cls in type(value).__mro__:
        if cls.__module__.startswith("brain.") and (pick := _OURS.get(cls.__name__)):
            return pick(value)
    return state_of(value)


def _without(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {k: v for k, v in state_of(value).items() if k not in names}


def _only(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {k: v for k, v in state_of(value).items() if k in names}


def _index(index: Any) -> dict[str, Any]:
    collection, content = index._collection, hashlib.sha256()

    def read(db: Any) -> None:
        for row in db.execute(
            "SELECT d.id, d.source, d.metadata, p.text, p.metadata FROM documents d "
            "JOIN passages p ON p.document = d.key ORDER BY d.id, p.key"
        ):
            content.update(ascii(row).encode())

    collection.database.read(read)
    own = _without("_collection")(index)
    return {**own, "content": content.hexdigest(), "embedder": collection.embedder.given}


_OURS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Address": lambda it: {"where": it.command or _CREDENTIALS.sub("", it.url)},
    "Conversation": _without("_turns"),
    "Endpoint": lambda it: {"url": _CREDENTIALS.sub("", it._base_url or "")},
    "Index": _index,
    "Key": _only(),
    "MCP": _only("_address"),
    "Provider": _only("prefix"),
    "Recorded": _only("model"),
    "Runner": _without("store", "on_event", "max_concurrency", "_unfinished"),
    "ScriptedModel": _without("calls"),
    "SemanticMemory": _without("_index"),
    "Setup": _without("threads"),
    "Store": _only(),
    "Tool": _only("function", "spec", "timeout", "approval", "idempotent"),
    "Workflow": _without("_built"),
}

_TOLD_BY_REPR = {"datetime", "decimal", "fractions", "operator", "uuid", "zoneinfo"}


def of_standard(value: Any) -> object:
    """The standard library's values count. Its locks, queues, files and clocks do not."""
    cls = type(value)
    if cls.__module__ in _TOLD_BY_REPR or cls in (range, slice, complex):
        return _ADDRESS.sub("", repr(value))
    if isinstance(value, re.Pattern):
        return value.pattern, int(value.flags)
    if is_subclass(cls, "pathlib", "PurePath"):
        return str(value)
    if is_subclass(cls, "string", "Template") or is_subclass(cls, "argparse", "Namespace"):
        return vars(value)
    if isinstance(value, property):
        return value.fget
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if cls.__module__ == "functools":  # partial, lru_cache, cached_property
        return [getattr(value, name, None) for name in ("func", "args", "keywords", "__wrapped__")]
    return None


def of_installed(value: Any) -> object:
    """The data of an array or a table, and otherwise the public attributes."""
    cls = type(value)
    if is_subclass(cls, "numpy", "ndarray") or is_subclass(cls, "numpy", "generic"):
        return value.tolist() if value.dtype.hasobject else (value.shape, value.tobytes())
    if is_subclass(cls, "pandas", "DataFrame") or is_subclass(cls, "pandas", "Series"):
        return value.to_csv()
    return {name: part for name, part in state_of(value).items() if not name.startswith("_")}
