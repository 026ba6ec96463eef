"""An image, a PDF or audio that goes to a model with some text.

It is read and checked when it is made, so that a damaged file is refused before anything is paid.
"""

from __future__ import annotations

import io
import os
import re
import weakref
from typing import Any

from brain._values.secrets import masked
from brain.errors import ConfigError, WrongTypeError

MAX_BYTES = 50_000_000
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

_OTHER_NAMES = {"image/jpg": "image/jpeg", "audio/mp3": "audio/mpeg", "audio/x-wav": "audio/wav"}
_CAMERA_TAGS = {0x010F, 0x0213}  # in EXIF: the camera's maker, and how a JPEG samples its colours
_IN_MEMORY: weakref.WeakValueDictionary[str, Attachment] = weakref.WeakValueDictionary()


class Attachment:
    """An image, a PDF or audio. Put it in a list with the task: `run(["What is this?", it])`.

    It is read and checked when it is made, and its type is told from its content: PNG, JPEG, GIF,
    WebP, PDF, WAV or MP3. An image is decoded in full. A PDF or a WAV file is checked only for
    having been cut short. An image shows itself in a notebook cell.

    A PIL image is saved as it is at that moment, upright and without its EXIF data. To send a file
    unchanged, give its path. An image that came from a JPEG or a camera's file is sent as a JPEG of
    about that file's size, or at quality 85 once it is copied, resized, cropped, rotated or drawn
    on. Any other, and any with transparency, is sent as a PNG, with no loss.

    Args:
        source: A path, bytes, a PIL image, a matplotlib figure, or an `http(s)` URL. A URL is
            handed to the provider, and never fetched from here.
        media_type: Such as `"image/png"`. Needed only for a URL that does not end in its type.
            A PIL image is saved as the PNG or JPEG that this names. Give `"image/jpeg"` for a photo
            that does not say where it came from, as after `Image.fromarray`.
        name: What a model and a person know it as. By default the file's name.

    Attributes:
        data: Its bytes, or None for a URL.
        url: Its URL, or None.

    Raises:
        ConfigError: It is missing, empty, damaged, of another type, or over 50 MB or 80 million
            pixels.

    >>> Attachment("https://example.com/cat.png")
    <Attachment cat.png, image/png, by URL>
    """

    data: bytes | None
    url: str | None
    media_type: str
    name: str | None
    _digest: str

    def __init__(self, source: Any, media_type: str | None = None, name: str | None = None) -> None:
        if not all(isinstance(each, str | None) for each in (media_type, name)):
            raise WrongTypeError("An Attachment's media_type and name must be text.")
        given = media_type and _OTHER_NAMES.get(media_type.lower(), media_type.lower())
        is_url = isinstance(source, str) and re.match("(?i)https?://", source) is not None
        place = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
        path = re.split("[?#]", source)[0] if is_url else place or ""
        if name is None:
            name = os.path.basename(path)[:200] or None
        try:
            data = None if is_url else _read(source, given)
            found = _type_of_url(path, given) if data is None else media_type_of(data)
            if given not in (None, found):
                raise ValueError(f"is {found}, not {given}. Leave media_type out")
        except ValueError as error:
            what = "" if place is None else f" {masked(place)[:200]!r}"
            raise ConfigError(f"The attachment{what} {error}.") from None
        self._fill(source if data is None else data, found, name)

    @classmethod
    def _stored(cls, source: bytes | str, media_type: str, name: str | None) -> Attachment:
        """One that was checked before it was stored."""
        kinds = (source, bytes | str), (name, str | None)
        if media_type not in TYPES or not all(isinstance(*pair) for pair in kinds):
            raise TypeError("an attachment has a value of the wrong type")
        self = cls.__new__(cls)
        self._fill(source, media_type, name)
        return self

    def _fill(self, source: bytes | str, media_type: str, name: str | None) -> None:
        import hashlib

        data, url = (None, source) if isinstance(source, str) else (source, None)
        digest = hashlib.sha256(data or ascii(url).encode()).hexdigest()
        vars(self).update(data=data, url=url, media_type=media_type, name=name, _digest=digest)
        if data:  # a file that many tasks read, or many results load, is held once
            vars(self)["data"] = _IN_MEMORY.setdefault(digest, self).data

    def __reduce__(self) -> tuple[Any, ...]:
        return self._stored, (self.data or self.url, self.media_type, self.name)

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows of an image."""
        is_image = self.media_type.startswith("image/")
        return thumbnail(self.data, (480, 360), "png") if self.data and is_image else None

    def _as_plain(self) -> dict[str, Any]:
        """What stands for it in JSON, a log or a hash."""
        where = {"url": self.url} if self.data is None else {"bytes": len(self.data)}
        return {"name": self.name, "media_type": self.media_type, **where, "sha256": self._digest}

    def _key(self) -> tuple[object, ...]:
        return self._digest, self.media_type, self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attachment) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("An Attachment cannot be changed. Make a new one.")

    def __repr__(self) -> str:
        size = "by URL" if self.data is None else f"{len(self.data):,} bytes"
        name = f"{repr(self.name)[1:-1]}, " if self.name else ""
        return f"<Attachment {name}{self.media_type}, {size}>"


def _read(source: Any, media_type: str | None) -> bytes:
    if isinstance(source, str) and source.startswith("data:"):
        raise ValueError("is a data URL. Pass its bytes")
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(path := os.path.expanduser(source)):
            raise ValueError("is no file. Check its path")
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ValueError(f"cannot be read: {error.strerror}") from None
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    else:
        data = _encoded(source, media_type)
    if not data:
        raise ValueError("is empty")
    if len(data) > MAX_BYTES:
        raise ValueError(f"is over {MAX_BYTES // 10**6} MB. Scale it down or split it")
    return data


def _encoded(picture: Any, media_type: str | None) -> bytes:
    """A figure or a PIL image as a file. Never the file that it came from: it may be edited."""
    if hasattr(picture, "savefig"):
        picture.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()
    if not hasattr(picture, "getbands"):
        raise WrongTypeError(
            "An Attachment is made from a path, bytes, a URL, a PIL image or a matplotlib figure, "
            f"got {type(picture).__name__}."
        )
    from PIL import ImageOps

    upright: Any = ImageOps.exif_transpose(picture)
    wants_jpeg = media_type == "image/jpeg" if media_type else _is_photo(picture)
    if wants_jpeg and _fits_jpeg(upright):
        return _as_jpeg(upright, picture)
    is_plain = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    return _saved(upright if is_plain else upright.convert("RGBA"), "png")


def _is_photo(picture: Any) -> bool:
    """Whether it came from a JPEG or a camera, and has not been reduced to a few colours.

    A resized, cropped or rotated copy has no `format`, but keeps the `info` of its file.
    """
    marks = picture.info.keys()
    is_jpeg = picture.format in ("JPEG", "MPO") or marks & {"jfif", "adobe"}
    is_from_camera = "exif" in marks and _CAMERA_TAGS & picture.getexif().keys()
    if picture.format == "PNG" or picture.mode == "P" or not (is_jpeg or is_from_camera):
        return False
    return _fits_jpeg(picture) and picture.getcolors(16) is None


def _fits_jpeg(picture: Any) -> bool:
    """A JPEG has no transparency, 8 bits a channel, and at most 65,500 pixels a side."""
    if picture.mode.startswith(("I", "F")) or max(picture.size) > 65_500:
        return False
    return not picture.has_transparency_data or picture.convert("RGBA").getextrema()[3][0] == 255


def _as_jpeg(upright: Any, source: Any) -> bytes:
    from PIL import Image, ImageChops, JpegImagePlugin

    plain = upright.convert("L" if upright.mode == "L" else "RGB")
    profile = plain.info.get("icc_profile") if upright.mode != "CMYK" else None
    plain.info = {}  # no comment, place or other metadata is sent
    if tables := getattr(source, "quantization", None):
        # The file's own settings keep its size and its pixels, unless it was edited in place.
        sampling = JpegImagePlugin.get_sampling(source)
        data = _saved(plain, "jpeg", qtables=tables, subsampling=sampling, icc_profile=profile)
        errors = ImageChops.difference(plain, Image.open(io.BytesIO(data))).convert("L")
        if not any(errors.histogram()[16:]):  # no pixel is off by 16 levels of the 256
            return data
    # Colour at full resolution, so that thin lines and text that were drawn on it stay sharp.
    return _saved(plain, "jpeg", quality=85, subsampling=0, icc_profile=profile)


def _saved(picture: Any, kind: str, **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _type_of_url(path: str, given: str | None) -> str:
    """`path` is the URL without its query."""
    ending = path.rpartition(".")[2].lower()
    ending = {"jpg": "jpeg", "mp3": "mpeg"}.get(ending, ending)
    found = given or next((kind for kind in TYPES if kind.endswith(f"/{ending}")), None)
    if found is None:
        raise ValueError('does not say its type. Give one, such as media_type="image/png"')
    if found not in TYPES:
        raise ValueError(f"is {found}, and not {KINDS}")
    return found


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
    # An MP3 may open with an ID3 tag, whose length is written in four bytes of seven bits.
    length = data[9:5:-1] if data.startswith(b"ID3") else b""
    return len(data) > sum(byte << 7 * place for place, byte in enumerate(length)) + 32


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
        return _saved(small, kind)
    except Exception:
        return None
