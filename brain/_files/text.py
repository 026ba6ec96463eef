"""Turning a file's bytes into text."""

import re


class UnreadableError(Exception):
    """Why a file cannot be read, in words for its owner."""


def decode(data: bytes) -> str:
    """The text, in whichever encoding it was saved."""
    import chardet  # slow to import

    # Without the code pages of DOS and old Macs, for which a short Windows file is often taken.
    eras = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    plain = data.replace(b"\x1b[", b"")  # a log in colour would pass for binary
    found = chardet.detect(plain, encoding_era=eras, max_bytes=len(data) + 1, prefer_superset=True)
    if found["encoding"] is None:
        raise UnreadableError("it is binary, not text")
    return data.decode(found["encoding"], "replace")


def unfenced(text: str) -> str:
    """Without the Markdown fence around data that was pasted from a chat."""
    is_fenced = text.lstrip().startswith("```") and text.rstrip().endswith("```")
    return re.sub("```.*", "", text.rstrip()[:-3], count=1) if is_fenced else text
