"""Telling what kind of image, PDF or audio some bytes are, and whether they are whole."""

from __future__ import annotations

import io
import re

MAX_PIXELS = 80_000_000
KINDS = "a PNG, JPEG, GIF or WebP image, a PDF, or WAV or MP3 audio"
TYPES = (
    *("image/png", "image/jpeg", "image/gif", "image/webp"),
    *("application/pdf", "audio/wav", "audio/mpeg"),
)
_SIGNATURES = (
    rb"\x89PNG\r\n",
    rb"\xff\xd8\xff",
    rb"GIF8[79]a",
    rb"RIFF....WEBP",
    rb"(\xef\xbb\xbf)?\s*%PDF-",
    rb"RIFF....WAVE",
    rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
)


def media_type_of(data: bytes) -> str:
    """Raises a `ValueError` whose text goes on from "The attachment ..."."""
    matches = (re.match(signature, data[:1024], re.DOTALL) for signature in _SIGNATURES)
    found = next((kind for kind, match in zip(TYPES, matches, strict=True) if match), None)
    if found is None:
        raise ValueError(f"is not {KINDS}. Convert it to one, or put its text in the task")
    if found.startswith("image/"):
        _check_image(data)
    elif not _is_whole(found, data):
        raise ValueError("is damaged: it ends too soon. Save or download it again")
    return found


def _is_whole(media_type: str, data: bytes) -> bool:
    if media_type == "application/pdf":
        return b"%%EOF" in data[-4096:].rstrip(b"\0")
    if media_type == "audio/wav":
        stated = int.from_bytes(data[4:8], "little")  # a recorder that streams states a vast one
        return b"data" in data and (stated <= len(data) or stated >= 0x7FFF0000)
    tag = sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1])) if data[0] == 73 else 0
    return len(data) > tag + 32


def _check_image(data: bytes) -> None:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data)) as image:
            if fits := image.width * image.height <= MAX_PIXELS:
                image.draft(None, (64, 64))  # a JPEG is then read through in an eighth of the time
                image.load()
    except Image.DecompressionBombError:
        fits = False
    except Exception:
        raise ValueError("is damaged: it cannot be decoded. Save or download it again") from None
    if not fits:
        raise ValueError(f"has over {MAX_PIXELS:,} pixels. Scale it down")
