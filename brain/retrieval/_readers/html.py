"""Reads HTML: the text that a visitor sees, with its headings, lists, tables and code."""

from __future__ import annotations

import math
import re
from html.parser import HTMLParser

from brain.retrieval._readers import Outline, linked, ordinal, repeated, shifted, struck, tidy
from brain.retrieval._readers.headers import header_rows

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_NOT_PROSE = {"svg", "nav", "select", "rt", "del", "annotation"}
_INVISIBLE = {"script", "style", "template", "noscript", *_NOT_PROSE}
_BLOCKS = {
    *("p", "div", "section", "article", "aside", "main", "header", "footer", "blockquote", "hr"),
    *("ul", "ol", "dl", "figure", "figcaption", "details", "summary", "form", "address", "body"),
    *("pre", "title", "caption", *_HEADINGS),
}
_DEEPEST = 20  # nested elements beyond this are not tracked, so that reading stays fast
_NEW_LINE = {"br", "li", "dd"}
_STRUCK = {"s", "strike"}
_FORMULAS = {"mfrac": "({})/({})", "msup": "{}^({})", "msub": "{}_({})", "msubsup": "{}_({})^({})"}
_INLINE = {"a", "sup", "sub", "msqrt", "mrow", "mi", "mn", "mo", "mtext", *_FORMULAS}
_ADDRESS = re.compile(r"https?://|mailto:")
_MARKED_SECTION = re.compile(r"<!\[(?!CDATA\[)")
_COMMENT_END = re.compile(r"--!?\s*+>")
_COUNTING = {"a": "lower_alpha", "A": "upper_alpha", "i": "lower_roman", "I": "upper_roman"}


def read_html(text: str, outline: Outline) -> None:
    page = _Page(outline)
    text = _MARKED_SECTION.sub("<!_", text)  # a comment to a browser, but the parser may raise
    # Escape each `<!--` and `<` that is never closed. For each of them the parser would search the
    # rest of the text for its end, which takes quadratic time.
    end = max((found.end() for found in _COMMENT_END.finditer(text)), default=0)
    text = text[:end] + text[end:].replace("<!--", "&lt;!--")
    end = text.rfind(">") + 1
    page.feed(text[:end] + text[end:].replace("<", "&lt;"))
    page.close()
    page.end_table()


class _Page(HTMLParser):
    """Gathers text until its block ends, and then adds it to the outline."""

    def __init__(self, outline: Outline) -> None:
        super().__init__()
        self._outline = outline
        self._text: list[str] = []
        self._block = ""  # the element that the text so far is in
        self._invisible: list[str] = []  # the open elements whose text is skipped
        self._table = _Table(outline)
        self._in_cell = False
        self._inline: list[tuple[str, int, str]] = []  # a tag, where its text starts, its address
        self._spans: list[str] = []  # for each open `<span>`, the tag that its style stands for
        self._struck = 0
        self._lists: list[tuple[str, int]] = []  # each open list's numbering style and next number
        self._item_number = ""  # held back until the item's text comes

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _INVISIBLE and len(self._invisible) < _DEEPEST:
            self._invisible.append(tag)
        elif tag in ("main", "article"):
            self._invisible.clear()  # a menu that was never closed must not hide the page
        if self._invisible:
            return
        given = {name: value or "" for name, value in attrs}
        self._number_items(tag, given)
        if tag == "span":
            self._spans.append(tag := _styled_as(given.get("style", "")))
        if tag in ("b", "strong") and not "".join(self._text[:9]).strip():
            self._table.is_bold = True
        elif tag in ("thead", "tbody"):
            self._table.in_head = tag == "thead"
        elif tag in _NEW_LINE:
            self._text.append("\n")
        elif tag in _INLINE:
            if len(self._inline) < _DEEPEST:
                self._inline.append((tag, len(self._text), given.get("href", "")))
        elif tag in _STRUCK:
            self._struck += 1
        elif tag == "dt":  # a term starts a paragraph, so that it stays with its definition
            self._boundary("")
        elif tag in ("table", "tr", "td", "th"):
            self._end_block()
            self._in_cell = tag in ("td", "th")
            if tag == "tr":
                self._table.start_row()
            elif self._in_cell:
                spans = (_number(given.get(name), 1) for name in ("rowspan", "colspan"))
                self._table.start_cell(*spans, is_header=tag == "th")
        elif tag in _HEADINGS or tag == "pre":  # in a table, these show that it is only layout
            self.end_table()
            self._block = tag
        elif tag in _BLOCKS:
            self._boundary(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag == "span" and self._spans and not self._invisible:
            tag = self._spans.pop()
        if tag in ("ol", "ul") and not self._invisible:
            del self._lists[-1:]
            self._item_number = ""
        if tag in self._invisible:
            while self._invisible.pop() != tag:
                pass
        elif self._invisible:
            return
        elif tag == "table":
            self.end_table()
        elif tag in ("thead", "tbody", "tfoot"):
            self._end_block()
            self._table.end_group()
        elif tag in _INLINE:
            self._end_inline(tag)
        elif tag in _STRUCK:
            self._struck = max(0, self._struck - 1)
        elif tag == self._block:
            self._end_block()
        elif tag in _BLOCKS:
            self._boundary("")

    def handle_data(self, data: str) -> None:
        if self._invisible:
            return
        text = data if self._block == "pre" else data.replace("\n", " ")
        text = struck(text) if self._struck else text
        if text.strip():
            text, self._item_number = self._item_number + text, ""
        self._text.append(text)

    def _number_items(self, tag: str, given: dict[str, str]) -> None:
        """Keep count of the items of ordered lists."""
        if tag in ("ol", "ul"):
            style = _COUNTING.get(given.get("type", ""), "decimal") if tag == "ol" else ""
            self._lists.append((style, _number(given.get("start"), 1)))
        elif tag == "li" and self._lists:
            style, number = self._lists.pop()
            number = _number(given.get("value"), number)
            self._item_number = style and f"{ordinal(number, style)}. "
            self._lists.append((style, number + 1))

    def _end_inline(self, tag: str) -> None:
        """Rewrite the text of a link, an exponent or a formula so that its meaning shows."""
        if not self._inline or self._inline[-1][0] != tag:
            return
        _, start, address = self._inline.pop()
        text = "".join(pieces := self._text[start:])
        parts = [piece.strip() for piece in pieces if piece.strip()]
        if tag in ("sup", "sub"):
            text = shifted(text, up=tag == "sup")
        elif _ADDRESS.match(address) and self._block not in ("pre", *_HEADINGS):
            text = linked(text, address)
        elif tag == "msqrt":
            text = f"√({text.strip()})"
        elif tag in _FORMULAS and len(parts) == _FORMULAS[tag].count("{}"):
            text = _FORMULAS[tag].format(*parts)
        self._text[start:] = [text]

    def _boundary(self, tag: str) -> None:
        """Start a new block. Inside a cell, a heading or `<pre>`, only start a new line."""
        if self._in_cell or self._block == "pre" or (self._block in _HEADINGS and tag != "p"):
            self._text.append("\n")
        else:
            self._end_block()
            self._block = tag

    def _end_block(self) -> None:
        text = tidy("".join(self._text))  # again, for what the entities brought
        if self._in_cell:
            self._table.end_cell(text)
        elif self._block == "title":
            self._outline.title = self._outline.title or " ".join(text.split())
        elif self._block == "pre":
            self._outline.code(text)
        elif self._block in _HEADINGS:
            self._outline.heading(_HEADINGS[self._block], text.rstrip().removesuffix("¶"))
        else:
            lines = (" ".join(line.split()) for line in text.split("\n"))
            self._outline.paragraph("\n".join(filter(None, lines)))
        self._text, self._block, self._in_cell = [], "", False
        self._inline.clear()

    def end_table(self) -> None:
        """End the current block, and the table if one is open."""
        self._end_block()
        self._table.finish()
        self._table = _Table(self._outline)


def _styled_as(style: str) -> str:
    """The tag that means what a span's style does. Editors write such spans in place of tags."""
    if shift := re.search(r"vertical-align\s*:\s*(sup|sub)", style := style.lower()):
        return shift[1]
    return "s" if "line-through" in style else "span"


def _number(text: str | None, default: int) -> int:
    match = re.match(r"\s*(\d{1,9})", text or "")
    return int(match[1]) if match else default


_WIDEST = 1000  # the most columns that a cell may span, as in browsers


class _Table:
    """A table as a grid, so that the cells after a merged one stay in their columns."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._rows: list[list[str]] = []
        self._above: dict[int, tuple[float, str]] = {}  # by column: a cell's last row, and its text
        self._spans = 1, 1
        self._bold: list[set[int]] = []  # for each row, the columns of its `<th>` and bold cells
        self._is_header = self.is_bold = self.in_head = False
        self._first_data_row = math.inf

    def start_row(self) -> None:
        self._end_row()
        self._rows.append([])
        self._bold.append(set())

    def start_cell(self, rows: int, columns: int, *, is_header: bool) -> None:
        if not self._rows:
            self.start_row()
        self._spans = rows, min(max(columns, 1), _WIDEST)
        self._is_header = self.is_bold = is_header or self.in_head

    def end_cell(self, text: str) -> None:
        row, (rows, columns) = self._rows[-1], self._spans
        while len(row) in self._above:
            self._repeat(self._above[len(row)][1])
        last = len(self._rows) + rows - 1 if rows else math.inf  # 0 means to the group's end
        if rows != 1:
            self._above |= {len(row) + n: (last, repeated(text)) for n in range(columns)}
        if self.is_bold:
            self._bold[-1].add(len(row))
        if text.strip() and not self._is_header:
            self._first_data_row = min(self._first_data_row, len(self._rows) - 1)
        row.append(text)
        for _ in range(columns - 1):
            self._repeat(repeated(text))

    def end_group(self) -> None:
        """End a `thead`, `tbody` or `tfoot`, which no cell spans beyond."""
        self._end_row()
        self._above, self.in_head = {}, False

    def finish(self) -> None:
        self._end_row()
        marked = int(min(self._first_data_row, len(self._rows)))  # the rows of `<th>` alone
        if not any(len(set(row)) > 1 for row in self._rows[:marked]):  # at most a title
            marked = max(marked, header_rows(self._rows, self._bold))
        self._outline.cells(self._rows, marked)

    def _end_row(self) -> None:
        """Fill the rest of the row from the cells above that span into it."""
        if self._above:
            for column in range(len(self._rows[-1]), max(self._above) + 1):
                self._repeat(self._above.get(column, (0, ""))[1])
            self._above = {k: v for k, v in self._above.items() if v[0] > len(self._rows)}

    def _repeat(self, text: str) -> None:
        self._outline.count_unpacked(len(text) + 3)  # with the bar between cells
        self._rows[-1].append(text)
