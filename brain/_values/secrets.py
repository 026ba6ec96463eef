"""Telling a key or a password from other text, so that it is never shown."""

from __future__ import annotations

import re

_NAME = re.compile(r"(?i)(\w.?key|secret|token|passw(or)?d|pwd|authorization|credentials?|cookie)$")
_KEY = re.compile(r"sk-\S+|(?=\S*\d)\S{20,}")
_IN_URL = re.compile(
    r"(?i)(\w://[^:/@\s]*:(?!\d+/)|https?://(?=[^:/@\s]+@))\S+(?=@)"  # before the host
    r"|([?&][\w-]*(?:key|secret|token|password|sig)=|\b(?:password|pwd)=(?!\{))[^&;\s]+"
)


def is_secret(name: object, value: object) -> bool:
    """By the name that it goes under. A plain `key` is too often something else."""
    value = value.decode("latin-1") if isinstance(value, bytes) else value
    if not (isinstance(name, str) and isinstance(value, str) and value):
        return False
    if name.lower().endswith("key") and not re.search("(?i)api|secret|access|private", name):
        return bool(_KEY.fullmatch(value))
    return bool(_NAME.search(name))


def without_passwords(text: str) -> str:
    """`text` with stars for the passwords and keys in its URLs."""
    return _IN_URL.sub(lambda found: f"{found[1] or found[2]}***", text)
