"""How deep JSON may nest, checked on its text.

Decoders recurse, so deep input must not reach them: it ends in a RecursionError there or in
whatever walks the value later, and in a crash where the recursion limit has been raised.
"""

from __future__ import annotations

import itertools
import os

from brain.errors import ConfigError


def _setting() -> int:
    """One for the whole process, as is the recursion limit that it has to stay within."""
    given = os.environ.get("BRAIN_MAX_JSON_DEPTH", "").strip() or "200"
    if not given.isdecimal() or not int(given):
        raise ConfigError(f"BRAIN_MAX_JSON_DEPTH must be a whole number above 0, got {given!r}.")
    return int(given)


MAX_DEPTH = _setting()

_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHER = bytes(set(range(256)) - set(b'[{]}"'))


def is_deeper(source: str | bytes, limit: int) -> bool:
    """Whether the brackets outside its strings nest more than `limit` deep."""
    if len(source) <= limit:
        return False
    data = source.encode(errors="replace") if isinstance(source, str) else source
    if data.count(b"[") + data.count(b"{") <= limit:
        return False
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_STEPS, _OTHER)
    steps = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return max(itertools.accumulate(memoryview(steps).cast("b")), default=0) > limit


class TooDeepError(ValueError):
    """Its message is a clause, for the error of whoever was reading the JSON."""


def check_depth(source: str | bytes) -> None:
    if is_deeper(source, MAX_DEPTH):
        raise TooDeepError(
            f"the JSON is nested more than {MAX_DEPTH} levels deep; BRAIN_MAX_JSON_DEPTH sets that"
        )
