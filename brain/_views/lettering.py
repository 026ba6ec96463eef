"""Text in SVG, held to a known width, since the font is the reader's and cannot be measured."""

from __future__ import annotations

import re
import unicodedata

from brain._views.markup import escape

_JOINED_EMOJI = re.compile("\u200d[\u2600-\U0001faff]|[\U0001f3fb-\U0001f3ff]")  # drawn as one
_EMS = {
    **dict.fromkeys("iljI .,:;'!|", 0.27),
    **dict.fromkeys("tfr()[]{}/\\-", 0.37),
    **dict.fromkeys("mwMW@%…↻жмфшщыюЖМФШЩЫЮ", 0.88),
}


def text_width(text: str, points: float) -> float:
    """About what a common sans-serif font needs, so that fitting it there is hardly seen."""
    letters = unicodedata.normalize("NFC", _JOINED_EMOJI.sub("", text))
    return sum(map(_ems, letters)) * points


def _ems(character: str) -> float:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):  # accents and joiners
        return 0
    if unicodedata.east_asian_width(character) in "WF":
        return 1.05
    if unicodedata.bidirectional(character) == "AL":  # Arabic letters run together
        return 0.46
    return _EMS.get(character, 0.69 if character.isupper() else 0.58)


def lettering(text: str, x: float, y: float, points: float, attributes: str = "") -> str:
    """One line, exactly `text_width` wide. Firefox would not fit a `tspan`, so it is a `text`."""
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" textLength="{text_width(text, points):.1f}" '
        f'lengthAdjust="spacingAndGlyphs" {attributes}>{escape(text)}</text>'
    )
