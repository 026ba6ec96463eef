"""A document's metadata: checking it, and filtering on it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from brain._values import checks
from brain.errors import ConfigError, WrongTypeError


def checked(metadata: Mapping[str, Any] | None, name: str = "metadata") -> dict[str, Any]:
    """A copy of it, as it will come back from the index."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise WrongTypeError(f"{name} must be a dict, got {checks.describe(metadata)}.")
    copy = {}
    for key, value in metadata.items():
        checks.text(f"Each key of {name}", key)
        try:
            copy[key] = json.loads(json.dumps(value, default=_plain))
        except (TypeError, ValueError, RecursionError):
            raise WrongTypeError(
                f"{name}[{key!r}] is {checks.describe(value)}, which JSON cannot hold."
                " Use text, a number, a boolean, None, or a list or dict of those."
            ) from None
    return copy


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if hasattr(value, "isoformat"):  # dates and times
        return value.isoformat()
    if hasattr(value, "tolist"):  # numpy's numbers, as a DataFrame gives them
        return value.tolist()
    raise TypeError


def labels(metadata: Mapping[str, Any]) -> set[bytes]:
    """A hash for each name and value; a list has one for each of its items."""
    return {label for name, value in metadata.items() for label in _labels(name, value)}


def _labels(name: str, value: Any) -> Iterator[bytes]:
    for each in value if isinstance(value, list) else [value]:
        same = int(each) if isinstance(each, float) and each.is_integer() else each
        yield hashlib.sha256(json.dumps([name, same], sort_keys=True).encode()).digest()[:16]


class Filter:
    """A `where`, as SQL. Labels are written into it, since there may be more than can be bound."""

    def __init__(self, where: Mapping[str, Any] | None) -> None:
        self._conditions = []
        for name, value in checked(where, "where").items():
            if name.startswith("$") or (
                isinstance(value, dict) and any(key.startswith("$") for key in value)
            ):
                raise ConfigError(
                    f"where has no operators, got {{{name!r}: {value!r}}}. Give each name a value,"
                    " or a list of values of which one must match."
                )
            wanted = ", ".join(f"x'{label.hex()}'" for label in _labels(name, value))
            self._conditions.append(f"label IN ({wanted})")

    def __bool__(self) -> bool:
        return bool(self._conditions)

    def allows(self, passage: str) -> str:
        """A condition on the column that holds a passage's key."""
        tests = (
            f"{passage} IN (SELECT passage FROM labels WHERE {condition} AND passage > 0 UNION ALL"
            f" SELECT key FROM labels JOIN passages USING (document)"
            f" WHERE {condition} AND passage = 0)"
            for condition in self._conditions
        )
        return " AND ".join(tests) or "1"

    def documents(self) -> str:
        """A query for the keys of the documents that match, or have a passage that does."""
        whole = " INTERSECT ".join(
            f"SELECT document FROM labels WHERE {condition} AND passage = 0"
            for condition in self._conditions
        )
        return f"{whole} UNION SELECT document FROM passages WHERE {self.allows('passages.key')}"
