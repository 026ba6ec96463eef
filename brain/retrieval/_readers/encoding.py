"""Turning a file's bytes into text, however it was saved."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress

from brain.retrieval._documents import tidy
from brain.retrieval._readers.alphabets import other_latin_page
from brain.retrieval._readers.outline import UnreadableError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# What UTF-8 decodes to, but for a lone odd letter: Windows-1252 makes one by chance, as of "ß“".
_DECODED = re.compile("[\x80-\u017f\u2000-\u2bff\U0001f000-\U0001faff]|[\u0180-\ud7ff]{2,}")
_HIGH = re.compile(rb"[\x80-\xff]")
# What Western text seldom has: three such bytes in a row, or a symbol inside a word.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{3,}|(?<=[a-z])(?<!\dm)(?<!\d m)[\xb1\xb3\xb6\xb9\xbc\xbe\xbf](?=[a-z])"
)
_FILLER = re.compile(rb"[\xa0\x85\x95-\x97]+")  # spaces, dots, bullets and dashes do come in rows
_SAMPLE = 100_000


def decode(data: bytes, declared: str | None = None) -> str:
    """`declared` is what the file says of itself. Files are saved anew, so UTF-8 comes first."""
    if wide := _wide_encoding(data):
        text = data.decode(wide, "replace")
    else:
        _refuse_binary(data[:_SAMPLE].rstrip(b"\0").decode("latin-1"))
        text = _narrow(data.removeprefix(codecs.BOM_UTF8), declared)
    _refuse_binary(text[:_SAMPLE].rstrip("\0"))
    text = tidy(text.rstrip("\0\x1a")).replace("\xa0", " ")
    return "\n".join(line.rstrip(" ") for line in text.split("\n"))


def decode_as_is(data: bytes) -> str:
    """The text in whichever encoding it has, with nothing tidied or refused."""
    wide = _wide_encoding(data)
    return (
        data.decode(wide, "replace") if wide else _narrow(data.removeprefix(codecs.BOM_UTF8), None)
    )


def _refuse_binary(sample: str) -> None:
    if len(_CONTROL.findall(sample)) > max(1, len(sample) // 50):
        raise UnreadableError("it is binary, not text")


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero half of each space, digit and Latin letter.
    even, odd = data[:_SAMPLE:2].count(0), data[1:_SAMPLE:2].count(0)
    if max(even, odd) > max(1, min(len(data), _SAMPLE) // 40, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _narrow(data: bytes, declared: str | None) -> str:
    with suppress(UnicodeDecodeError):
        return data.decode("utf-8")
    if declared:
        with suppress(LookupError, UnicodeError):
            name = codecs.lookup(declared).name
            if not name.startswith("utf"):
                return data.decode("cp1252" if name == "iso8859-1" else name)
    mixed = data.decode("utf-8", "surrogateescape")
    if sum(map(len, _DECODED.findall(mixed))) >= len(_STRAY_BYTE.findall(mixed)):
        # UTF-8 with a paste in it
        return _STRAY_BYTE.sub(lambda stray: _western(bytes([ord(stray[0]) & 0xFF])), mixed)
    if page := other_latin_page(data[:_SAMPLE]):
        return data.decode(page, "replace")
    # Detectors often take Windows-1252 for a neighbour, so ask one only where it cannot be that.
    sample = _FILLER.sub(b" ", data[:_SAMPLE])
    if 5 * sum(map(len, _NOT_WESTERN.findall(sample))) <= len(_HIGH.findall(sample)):
        return _western(data)
    from charset_normalizer import from_bytes

    guess = from_bytes(data).best()
    if guess is None:
        raise UnreadableError("its encoding is unknown; save it as UTF-8")
    return str(guess)


def _western(data: bytes) -> str:
    return data.decode("cp1252", "replace")
