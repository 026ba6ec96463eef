"""How deep JSON may nest, checked on its text.

Decoders recurse, so deep input must not reach them: it ends in a RecursionError there or in
whatever walks the value later, and in a crash where the recursion limit has been raised.
"""

from __future__ import annotations

import itertools

MAX_DEPTH = 200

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


def check_depth(source: str | bytes, limit: int = MAX_DEPTH) -> None:
    if is_deeper(source, limit):
        raise ValueError(f"the JSON is nested more than {limit} levels deep")
