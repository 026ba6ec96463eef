"""Telling Windows' code pages for Latin letters apart, by whose alphabet the accents fit."""

from __future__ import annotations

import re
from collections import Counter

_ALPHABETS = {
    "cp1252": "àâæçéèêëîïôœùûüÿ äöüßé áéíñóúü áâãàçéêíóôõú àèéìíòóùú åæøäöé áðéíóúýþæö àçéèíïóòúüë",
    "cp1250": "ąćęłńóśźż áčďéěíňóřšťúůýž áäčďéíĺľňóôŕšťúýž áéíóöőúüű čćđšž ăâîşţ",
    "cp1254": "çğıöşüâîûİ",
    "cp1257": "ąčęėįšųūž āčēģīķļņšūž",
}
# The bytes that are letters in one of those pages. Some are signs in Windows-1252, such as "£".
_ACCENT = re.compile(
    rb"[\x8a\x8c-\x8f\x9a\x9c-\x9f\xa5\xaa\xaf\xb3\xb9\xba\xbc\xbe\xc0-\xff]"
    rb"|\xa3(?=[a-z\xc0-\xff])|(?<=[A-Za-z])[\xa3\xbf]"
)
_FEWEST = 8


def other_latin_page(data: bytes) -> str | None:
    """The page in which one language explains the accents, where no Western language does."""
    accents = Counter(_ACCENT.findall(data))
    # A few foreign names in English text may fit any alphabet, and so may one word or sign.
    if accents.total() < max(_FEWEST, len(data) // 100) or len(accents) < 4:
        return None
    fits = {page: _best_fit(accents, page) for page in _ALPHABETS}
    best = max(fits, key=fits.__getitem__)
    return best if fits[best] >= 0.98 and fits[best] - fits["cp1252"] >= 0.05 else None


def _best_fit(accents: Counter[bytes], page: str) -> float:
    letters = [(byte.decode(page, "replace"), count) for byte, count in accents.items()]
    explained = (
        sum(count for letter, count in letters if letter in alphabet + alphabet.upper())
        for alphabet in _ALPHABETS[page].split()
    )
    return max(explained) / accents.total()
