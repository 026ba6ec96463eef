"""Plain text for formatting that changes what is meant: exponents, links, crossing out, numbers."""

from __future__ import annotations

import re

_PLAIN = "0123456789+-−–=()"
_UP, _DOWN = (str.maketrans(_PLAIN, to) for to in ("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾", "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎"))
_CLEAR_AS_IT_IS = re.compile(r"st|nd|rd|th|\W*|\[.*\]")  # 1st, a ® or a *, a reference
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408


def shifted(text: str, *, up: bool) -> str:
    """A superscript or subscript, such as `10⁻⁴`, `H₂O` or `x^(n+1)`."""
    core = text.strip()
    if not core.strip(_PLAIN):
        return text.translate(_UP if up else _DOWN)
    if _CLEAR_AS_IT_IS.fullmatch(core):
        return text
    return text.replace(core, ("^" if up else "_") + (core if len(core) == 1 else f"({core})"))


def struck(text: str) -> str:
    core = text.strip()
    return text.replace(core, f"~~{core}~~") if core else text


def linked(text: str, address: str) -> str:
    """With the address, unless the text shows it."""
    bare = re.sub(r"^(https?://|mailto:)", "", address).rstrip("/")
    return text if bare in text or not text.strip() else f"{text} ({address})"


def ordinal(number: int, style: str) -> str:
    """An item's number in a style such as "decimal", "lower_alpha" or "upper_roman"."""
    if style == "decimal" or not 0 < number < 4000:
        return str(number)
    text = ""
    if style.endswith("alpha"):
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for letters, value in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if style.startswith("upper") else text
