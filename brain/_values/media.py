"""The bytes of an image, a PDF or audio: their type, whether they are whole, and a thumbnail."""

from __future__ import annotations

import io
import re
from typing import Any

MAX_PIXELS = 80_000_000
KINDS = "a PNG, JPEG, GIF or WebP image, a PDF, or WAV or MP3 audio"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "application/pdf": rb"(?!PK\x03\x04).*%PDF-\d",  # readers allow junk before the header
}
TYPES = tuple(_SIGNATURES)
_REFUSED = {
    "a HEIC image. Convert it to JPEG": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "an AVIF image. Convert it to JPEG": rb"....ftypavi[fs]",
    "a TIFF image. Convert it to PNG": rb"II\*\0|MM\0\*",
    "M4A audio. Convert it to MP3": rb"....ftypM4A",
}


def media_type_of(data: bytes) -> str:
    """Raises a `ValueError` whose text goes on from "The attachment ..."."""
    if refused := _first_match(_REFUSED, data):
        raise ValueError(f"is {refused} first")
    if (found := _first_match(_SIGNATURES, data)) is None:
        raise ValueError(f"is not {KINDS}. Convert it to one, or put its text in the task")
    if found.startswith("image/"):
        _check_image(data)
    elif not _is_whole(found, data):
        raise ValueError("is damaged: it ends too soon. Save or download it again")
    return found


def _first_match(signatures: dict[str, bytes], data: bytes) -> str | None:
    start = data[:1030]
    return next((key for key, sign in signatures.items() if re.match(sign, start, re.DOTALL)), None)


def _is_whole(media_type: str, data: bytes) -> bool:
    if media_type == "application/pdf":
        # Junk may follow the end mark. An object may not: then the mark is not the file's last.
        _, mark, rest = data.rpartition(b"%%EOF")
        return bool(mark) and not re.search(rb"\d\s+obj\b", rest)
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


def thumbnail(data: bytes, size: tuple[int, int], kind: str) -> bytes | None:
    """An image's first frame, upright and within `size`. None if it cannot be decoded."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data)) as image:
            image.draft(None, size)
            small: Any = ImageOps.exif_transpose(image)
        if small.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            small = small.point(lambda level: level / 256)
        small = small.convert("RGBA")
        small.thumbnail(size)
        small.info = {}
        small.save(file := io.BytesIO(), kind)
    except Exception:
        return None
    return file.getvalue()
