"""Telling a key or a password from other text, so that it is never shown."""

from __future__ import annotations

import re

_NAME = r"(?i)(\w.?key|secret|token|passw(or)?d|pwd|authorization|credentials?|cookie)$"
_KEY = r"sk-\S+|(?=\S*\d)\S{20,}"
_IN_URL = (
    r"(?i)(\w://[^:/@\s]*:(?!\d+/)|https?://(?=[^:/@\s]+@))\S+(?=@)"  # before the host
    r"|([?&][\w-]*(?:key|secret|token|password|sig)=|\b(?:password|pwd)=(?!\{))[^&;\s]+"
)


def is_secret(name: object, value: object) -> bool:
    """By the name that it goes under. A plain `key` is too often something else."""
    value = value.decode("latin-1") if isinstance(value, bytes) else value
    if not (isinstance(name, str) and isinstance(value, str) and value):
        return False
    if name.lower().endswith("key") and not re.search("(?i)api|secret|access|private", name):
        return bool(re.fullmatch(_KEY, value))
    return bool(re.search(_NAME, name))


def without_passwords(text: str) -> str:
    """`text` with stars for the passwords and keys in its URLs."""
    return re.sub(_IN_URL, lambda found: f"{found[1] or found[2]}***", text)
