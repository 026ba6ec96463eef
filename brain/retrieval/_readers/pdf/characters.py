"""Gets a page's characters from PDFium, and measures where they are drawn.

Lengths are in points, with `y` growing down the page as the text is read, whichever way it is
turned. A `page` is PDFium's text page, except in `join_syllables`.
"""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Iterator
from itertools import groupby, islice, repeat
from typing import Any

import pypdfium2.raw as pdfium

SYLLABIC = re.compile("[\u0900-\u109f\u1780-\u17ff]")  # the scripts of South and South-East Asia
_TWO_CJK = re.compile(r"[\u3001-\u9fff]\s{0,2}[\u3001-\u9fff]")
_HALVES = re.compile("[\ud800-\udbff][\udc00-\udfff]")
# Where a token starts and ends in the page's text, then its left, right, baseline and height.
Token = tuple[int, int, float, float, float, float]


def turned(angle: int, x: float, y: float) -> tuple[float, float]:
    """A point of the page, as seen when reading text that is turned by this many degrees."""
    if not angle:
        return x, -y
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    return x * cos + y * sin, x * sin - y * cos


def is_from_ocr(page: Any) -> bool:
    """Whether a text page is invisible, as the text that OCR lays over a scan is."""
    middle = pdfium.FPDFText_CountChars(page) // 2
    drawn = map(pdfium.FPDFText_GetTextObject, repeat(page), range(middle, middle + 3))
    modes = map(pdfium.FPDFTextObj_GetTextRenderMode, drawn)
    return pdfium.FPDF_TEXTRENDERMODE_INVISIBLE in modes


def is_vertical(page: Any, text: str) -> bool:
    """Whether it is Chinese or Japanese that runs down the page."""
    pairs = list(islice(_TWO_CJK.finditer(text), 0, 200, 10))
    down = 0
    for pair in pairs:
        x0, y0, x1, y1 = (ctypes.c_double() for _ in range(4))
        pdfium.FPDFText_GetCharOrigin(page, pair.start(), x0, y0)
        pdfium.FPDFText_GetCharOrigin(page, pair.end() - 1, x1, y1)
        is_upright = _direction_and_size(page, pair.start())[0] == 0
        down += is_upright and y0.value - y1.value > 4 * abs(x0.value - x1.value)
    return down > 0.7 * len(pairs)


def characters(page: Any) -> str:
    """The page's characters, each at the index by which PDFium knows it."""
    count = pdfium.FPDFText_CountChars(page)
    buffer = (ctypes.c_ushort * (2 * count + 1))()
    length = pdfium.FPDFText_GetText(page, 0, count, buffer) - 1
    text = bytes(buffer)[: 2 * length].decode("utf-16-le", "surrogatepass")
    if len(text) != count:  # it has left some out, or joined the halves of a character
        codes = map(pdfium.FPDFText_GetUnicode, repeat(page), range(count))
        text = "".join([chr(code) if 0 < code <= 0x10FFFF else " " for code in codes])
        text = _HALVES.sub(_whole_character, text)
    return text.replace("\ufffe", "\x02")  # both stand for a hyphen at the end of a line


def _whole_character(halves: re.Match[str]) -> str:
    """A character such as an emoji, and a byte order mark to keep the indexes, which is dropped."""
    return halves[0].encode("utf-16", "surrogatepass").decode("utf-16") + "\ufeff"


def join_syllables(page: Any) -> None:
    """Stretch the first glyph of each syllable over the others, and hide those.

    A browser draws a syllable of Hindi or Thai as several glyphs with one `ActualText`. PDFium
    measures only the first, and so puts a space after it or gives the text twice.
    """
    glyphs = page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT])
    for mark, group in groupby(glyphs, _actual_text_mark):
        first, *others = group
        if mark and others:
            left, right = first.get_matrix().e, first.get_bounds()[2]
            scale = (max(each.get_bounds()[2] for each in others) - left) / (right - left or 1)
            if scale > 1:
                pdfium.FPDFPageObj_Transform(first, scale, 0, 0, 1, left - scale * left, 0)
            for each in others:
                pdfium.FPDFPageObj_SetIsActive(each, False)


def _actual_text_mark(glyphs: Any) -> int | None:
    marks = map(
        pdfium.FPDFPageObj_GetMark, repeat(glyphs), range(pdfium.FPDFPageObj_CountMarks(glyphs))
    )
    found = (m for m in marks if pdfium.FPDFPageObjMark_GetParamValueType(m, b"ActualText"))
    return next((ctypes.cast(mark, ctypes.c_void_p).value for mark in found), None)


def _unchecked(function: Any) -> Any:
    """A function of PDFium whose arguments are not converted, which makes a call much faster."""
    fast = ctypes.cast(function, ctypes.PYFUNCTYPE(ctypes.c_int))
    fast.argtypes = None  # type: ignore[assignment]
    return fast


_GET_ORIGIN = _unchecked(pdfium.FPDFText_GetCharOrigin)
_GET_BOX = _unchecked(pdfium.FPDFText_GetLooseCharBox)


def lines_of(page: Any, tokens: Iterator[re.Match[str]]) -> Iterator[tuple[int, list[Token]]]:
    """Each line's direction and tokens. A token goes from its origin to its last letter's box."""
    origin, box = (ctypes.c_double * 2)(), (ctypes.c_float * 4)()
    handle, x_at, box_at = map(ctypes.byref, (page.contents, origin, box))
    y_at = ctypes.byref(origin, ctypes.sizeof(ctypes.c_double))
    point, edges = memoryview(origin).cast("B").cast("d"), memoryview(box).cast("B").cast("f")
    line: list[Token] = []
    angle, last_y, size = 0, math.inf, 0.0
    for match in tokens:
        start, end = match.span()
        _GET_ORIGIN(handle, start, x_at, y_at)
        _GET_BOX(handle, end - 1, box_at)
        left, y, right = point[0], -point[1], edges[2]
        if y != last_y or angle or abs(left - line[-1][3]) > size:  # a new line, or a new cell
            now, own = _direction_and_size(page, start)
            height = edges[1] - edges[3]
            if now:  # the box is upright on the page, so only its middle is of use
                left, y = turned(now, *point)
                middle = turned(now, (edges[0] + edges[2]) / 2, (edges[1] + edges[3]) / 2)[0]
                _GET_ORIGIN(handle, end - 1, x_at, y_at)
                right = 2 * middle - turned(now, *point)[0]
            own = own if own > height / 3 else height or 1  # a bitmap font may state no true size
            if line and (now != angle or abs(y - last_y) > 0.6 * max(own, size)):
                yield angle, line
                line = []
            angle, last_y, size = now, y, own
        line.append((start, end, left, right, y, size))
    if line:
        yield angle, line


def _direction_and_size(page: Any, index: int) -> tuple[int, float]:
    """A character's angle in degrees, and the usual height of a line in its font's size."""
    pdfium.FPDFText_GetMatrix(page, index, matrix := pdfium.FS_MATRIX())
    size = pdfium.FPDFText_GetFontSize(page, index)
    angle = math.degrees(math.atan2(size * matrix.b, size * matrix.a))
    square = 90 * round(angle / 90)  # a scan is never quite straight
    height = 1.15 * abs(size) * math.hypot(matrix.c, matrix.d)
    return (square if abs(angle - square) < 6 else round(angle)) % 360, height
