"""Measures a page's characters, and cuts its lines into spans: text that no wide gap divides.

Lengths are in points, with `y` growing down the page as the text is read, whichever way it is
turned. A `page` is PDFium's text page, except in `join_syllables`.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, groupby, islice, pairwise, repeat
from operator import itemgetter
from statistics import median_high
from typing import Any

import attrs
import pypdfium2.raw as pdfium

from brain.retrieval._readers import shifted

SYLLABIC = re.compile("[\u0900-\u109f\u1780-\u17ff]")  # the scripts of South and South-East Asia
_TWO_CJK = re.compile(r"[\u3001-\u9fff]\s{0,2}[\u3001-\u9fff]")
_HALVES = re.compile("[\ud800-\udbff][\udc00-\udfff]")

# Where a token starts and ends in the page's text, then its left, right, baseline and height.
Token = tuple[int, int, float, float, float, float]
_HEIGHT = itemgetter(5)

_RTL = "\u0590-\u065f\u066d-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"  # Hebrew and Arabic
_RTL_LETTER = re.compile(f"[{_RTL}]")
_RTL_RUN = re.compile(rf"[{_RTL}](?:\W*[{_RTL}])*")
# Within those: words of another script with what lies between them, or a number.
_LTR_RUN = re.compile(
    rf"(?:[^\W\d{_RTL}](?:[^{_RTL}]*[^\W{_RTL}])?|\d(?:[^\s{_RTL}]*[^\W{_RTL}])?)%?"
)
_OPENS, _CLOSES = re.compile(r"(?<!\S)\)(?=\w)"), re.compile(r"(?<=\S)\((?!\w)")
# What is measured as one: a word, but each digit and sign alone, since it may be an exponent or
# belong to the next cell. Where text has to be put in order, each character is.
_TOKEN, _CHARACTER = re.compile(r"[^\s\d+\-−–\x02$€£¥₹]+|\S"), re.compile(r"\S")
# A blank to fill in, a rule, or a row of dots.
_FILLER = re.compile(r"____+|[-=]{20,}|\. ?\. ?\. ?\. ?\.(?: ?\.)*")
_BEFORE_CJK = re.compile(r"\r\n(?=[\u3001-\u9fff])")
_EXPONENT = re.compile(r"[-+−–]?\d+(?:,\d+)*|[-+−–]")
_THOUSANDS = re.compile(r"(?<![.,]\d\s)(?<![.,]\d\d\s)\d{3}(?!\d)")
_AT_A_FIGURE = re.compile(r"\w\d|\d\w", re.ASCII)
# A bullet, an item's number or a currency sign, which belongs to what follows across any gap.
_PREFIX = re.compile(r"[•◦▪●■‣∙\uf000-\uf0ff$€£¥₹]|\(?(?:\d{1,2}|[a-z]|[ivx]+)[.)]")
# The least gap between two cells, as a share of a line's height, of which a space is about 0.25:
# in general, where a space was typed, and where OCR has placed the words.
_CELL_GAP, _TYPED_GAP, _OCR_GAP = 0.4, 0.75, 1.1
_OVERLAP = -0.2  # more than an italic letter leans over the next


@attrs.define
class Span:
    """Text on the baseline `y`. `size` is its height, and `start` PDFium's index of its start."""

    text: str
    left: float
    right: float
    y: float
    size: float
    start: int = -1
    depth: float = 0  # how far below `y` its last line is, if it is a cell of several lines


def spans_by_direction(page: Any, characters: str) -> dict[int, list[Span]]:
    """A text page's spans in the order they were drawn, by the angle of their text."""
    text = _FILLER.sub(lambda filler: " " * len(filler[0]), characters)
    if _is_vertical(page, text):  # PDFium has it in order, but may give each character a line
        return {0: [Span(_BEFORE_CJK.sub("", text).strip(), 0, 0, 0, 1, 0)]}
    found: dict[int, list[Span]] = {}
    has_rtl = _RTL_LETTER.search(text)
    lines = list(_lines_of(page, (_CHARACTER if has_rtl else _TOKEN).finditer(text)))
    limit_at = _space_limit(page, text, (line for _, line in lines))
    for angle, line in lines:
        spans = found.setdefault(angle, [])
        if has_rtl and _RTL_LETTER.search(text, line[0][0], line[-1][1]):
            spans += _right_to_left_spans(line, text)
        else:
            spans += _spans(line, text, limit_at)
    return found


def is_right_to_left(text: str) -> bool:
    return not text.isascii() and 2 * len(_RTL_LETTER.findall(text)) > sum(map(str.isalpha, text))


def _space_limit(page: Any, text: str, lines: Iterable[list[Token]]) -> Callable[[int], float]:
    """Gives the widest gap that the space at an index may be, and still not divide two cells.

    PDFium adds a space where the drawing jumps ahead. If the other spaces were typed, that divides
    cells however close they are. But TeX and browsers type none.
    """
    if is_from_ocr(page):
        return lambda at: _OCR_GAP
    is_added = functools.partial(pdfium.FPDFText_IsGenerated, page)
    pairs = (pair for line in lines for pair in pairwise(line))
    spaces = (
        a[1]
        for a, b in pairs
        if a[1] < b[0] and b[2] - a[3] < _CELL_GAP * b[5] and (text[a[0]] + text[b[0]]).isalpha()
    )
    sample = [is_added(space) for space in islice(spaces, 40)]
    added = 0 if 2 * sum(sample) <= len(sample) else _CELL_GAP

    def limit_at(at: int) -> float:
        is_wide = text[at] == "\u3000"  # as wide as a Chinese character
        return added if is_added(at) else _OCR_GAP if is_wide else _TYPED_GAP

    return limit_at


def _spans(line: list[Token], text: str, limit_at: Callable[[int], float]) -> Iterator[Span]:
    """Cut a line at its wide gaps, and mark exponents, so that 10⁶ is not read as 106.

    The line is first cut wherever its text does not plainly run on. Each piece then joins the span
    before it or starts a new one. `gap` and `rise` are shares of the line's height.
    """
    cuts = _cuts(line, text, limit_at)
    edges, height = [0, *cuts, len(line)], max(map(_HEIGHT, line))
    space = _widest_space(line, text, height) if any(cuts.values()) else 0
    pieces = (_piece(line, first, last, text, height) for first, last in pairwise(edges))
    span = next(pieces)
    baseline = span.y
    for at, piece in zip(cuts, pieces, strict=True):
        gap, rise = (piece.left - span.right) / height, (baseline - piece.y) / height
        size, (begin, end, x0, x1, _, size_before) = _HEIGHT(line[at]), line[at - 1]
        letter = (x1 - x0) / (end - begin) / height  # a typewriter's space is as wide as that
        widest = max(space, min(1.1 * letter, 0.7)) + 0.3 * (span.text[-1] in ".,:;!?")
        is_apart = gap > (cuts[at] and max(cuts[at], widest))
        is_over = gap < _OVERLAP and abs(rise) < 0.1 and piece.left > span.left + height
        is_clipped = is_over and _AT_A_FIGURE.fullmatch(span.text[-1] + piece.text[0])
        is_shifted = rise > 0.2 or (rise < -0.1 and size < 0.9 * size_before)
        is_lower = rise < -0.2 and size > size_before
        if unicodedata.category(piece.text[0])[0] == "M":  # a vowel sign or an accent
            span.text += piece.text
        elif piece.text in "$€£¥₹" and piece.right <= span.left + 1 and abs(rise) < 0.1:
            # Excel draws the currency after the amount, though it stands before it.
            span.text, span.left = f"{piece.text} {span.text}", piece.left
        elif gap < -1 or is_clipped or (is_apart and not _PREFIX.fullmatch(span.text)):
            # A new span. A figure that overflows its narrow cell ends where the next one starts.
            span.right = piece.left - 0.1 if is_clipped else span.right
            yield span
            # The lines of a scan slope, so a span keeps the baseline of the one before it.
            baseline, piece.y = piece.y, span.y if abs(rise) < 0.3 else piece.y
            span = piece
        elif is_shifted and gap < 0.15 and _EXPONENT.fullmatch(piece.text):
            span.text += shifted(piece.text, up=rise > 0)
        elif is_lower and span.text.isdigit() and piece.text[0].isdigit():
            # The span so far is a footnote's mark before a figure.
            span.text = shifted(span.text, up=True) + piece.text
            span.y = baseline = piece.y
        else:  # more of the same span, which may have started with a footnote's mark
            span.y, baseline = piece.y if len(span.text) < 3 else span.y, piece.y
            span.text += f" {piece.text}" if gap > 0.1 else piece.text
        span.right = max(span.right, piece.right)
    yield span


def _piece(line: list[Token], first: int, last: int, text: str, height: float) -> Span:
    """The tokens between two cuts, as a span."""
    (start, _, left, _, y, _), (_, end, _, right, _, _) = line[first], line[last - 1]
    words = " ".join(text[start:end].split()).replace("\x02", "-")
    return Span(words, left, max(left, right), y, height, start)


def _cuts(line: list[Token], text: str, limit_at: Callable[[int], float]) -> dict[int, float]:
    """The tokens that do not plainly follow the one before, each with its space's limit."""
    cuts = {}
    before, end, _, right, baseline, _ = line[0]
    has_syllables = bool(SYLLABIC.search(text, before, line[-1][1]))
    for at, (start, next_end, left, next_right, y, size) in enumerate(line[1:], 1):
        gap, limit, is_doubtful = (left - right) / size, _CELL_GAP, False
        if end < start:
            is_digit = text[before].isdigit()
            # A narrow gap counts only beside a number, and not if it sets the thousands apart.
            is_edge = not _THOUSANDS.match(text, start) if is_digit else text[start].isdigit()
            if gap > 0.3 or (is_edge and gap > 0.06):
                is_typewritten = is_edge and is_digit and text[start].isdigit() and gap > 0.5
                limit = 0 if is_typewritten else limit_at(end)
            # PDFium may put a space, or the end of a line, where there is no gap.
            is_doubtful = start - end > 1 or (has_syllables and bool(SYLLABIC.match(text, start)))
        if is_doubtful or not (_OVERLAP < gap < limit and -0.01 < y - baseline < 0.01):
            cuts[at] = limit
        before, end, right, baseline = start, next_end, next_right, y
    return cuts


def _widest_space(line: list[Token], text: str, height: float) -> float:
    """The widest gap that is still a space. Those of a justified line are wide, and all alike."""
    gaps = [b[2] - a[3] for a, b in pairwise(line) if a[1] < b[0] and text[b[0]].islower()]
    if len(gaps) < 2:
        return _CELL_GAP
    least, usual = min(gaps) / height, median_high(gaps) / height
    is_even = usual < 1.2 * least + 0.05 and least < 1.5
    return max(_CELL_GAP, min(2.2 * least, least + 0.7)) if is_even else _CELL_GAP


def _right_to_left_spans(line: list[Token], text: str) -> Iterator[Span]:
    """The spans of a line with Hebrew or Arabic, whose letters PDFium may give in either order."""
    words = accumulate((a[1] < b[0] for a, b in pairwise(line)), initial=0)
    seen, tokens, last = "", [], 0
    is_broken = "\n" in text[line[0][0] : line[-1][1]]
    for token, word in sorted(zip(line, words, strict=True), key=lambda pair: pair[0][3]):
        letters = text[token[0] : token[1]]
        # A line's end leaves it to the gap whether there is a space. PDFium misplaces brackets.
        is_doubtful = is_broken or letters in "()" or seen[-1:] in "()"
        seen += ("\r\n" if is_doubtful else " " * (word != last)) + letters
        tokens.append((len(seen) - len(letters), len(seen), *token[2:]))
        last = word
    for span in _spans(tokens, seen, lambda at: _CELL_GAP):
        if is_right_to_left(span.text):
            span.text = _LTR_RUN.sub(lambda run: run[0][::-1], span.text)[::-1]
            span.text = _CLOSES.sub(")", _OPENS.sub("(", span.text))  # they may have been mirrored
        else:
            span.text = _RTL_RUN.sub(lambda run: run[0][::-1], span.text)
        span.start = line[0][0]
        yield span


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


def _is_vertical(page: Any, text: str) -> bool:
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
    count = pdfium.FPDFPageObj_CountMarks(glyphs)
    marks = (pdfium.FPDFPageObj_GetMark(glyphs, number) for number in range(count))
    found = (m for m in marks if pdfium.FPDFPageObjMark_GetParamValueType(m, b"ActualText"))
    return next((ctypes.cast(mark, ctypes.c_void_p).value for mark in found), None)


def _unchecked(function: Any) -> Any:
    """A function of PDFium whose arguments are not converted, which makes a call much faster."""
    fast = ctypes.cast(function, ctypes.PYFUNCTYPE(ctypes.c_int))
    fast.argtypes = None  # type: ignore[assignment]
    return fast


_GET_ORIGIN = _unchecked(pdfium.FPDFText_GetCharOrigin)
_GET_BOX = _unchecked(pdfium.FPDFText_GetLooseCharBox)


def _lines_of(page: Any, tokens: Iterator[re.Match[str]]) -> Iterator[tuple[int, list[Token]]]:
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
