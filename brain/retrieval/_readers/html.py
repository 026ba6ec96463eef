"""Reading HTML: the text that a visitor reads, with its headings, tables and code."""

from __future__ import annotations

from html.parser import HTMLParser

from brain.retrieval._documents import tidy
from brain.retrieval._readers.outline import Outline

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav", "select", "rt"}
_BLOCKS = {
    *("p", "div", "section", "article", "aside", "main", "header", "footer", "blockquote", "hr"),
    *("ul", "ol", "dl", "figure", "figcaption", "details", "summary", "form", "address", "body"),
    *("pre", "title", "caption", *_HEADINGS),
}
_DEEPEST = 20
_NEW_LINE = {"br", "li", "dt", "dd"}


def read(text: str, outline: Outline) -> None:
    page = _Page(outline)
    end = text.rfind(">") + 1  # past it, the parser would seek the end of each "<" anew
    page.feed(text[:end] + text[end:].replace("<", "&lt;"))
    page.close()


class _Page(HTMLParser):
    def __init__(self, outline: Outline) -> None:
        super().__init__()
        self._outline = outline
        self._text: list[str] = []
        self._block = ""  # the element that the text so far is in
        self._unseen: list[str] = []
        self._rows: list[list[str]] = []
        self._in_cell = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _UNSEEN and len(self._unseen) < _DEEPEST:
            self._unseen.append(tag)
        elif tag in ("main", "article"):
            self._unseen.clear()  # a menu that was never closed must not hide the page
        if self._unseen:
            return
        if tag in _NEW_LINE:
            self._text.append("\n")
        elif tag in ("table", "tr", "td", "th"):
            self._end_block()
            self._in_cell = tag in ("td", "th")
            if tag == "tr" or not self._rows:
                self._rows.append([])
        elif tag in _HEADINGS or tag == "pre":  # in a table, these show that it is only layout
            self._end_table()
            self._block = tag
        elif tag in _BLOCKS:
            self._boundary(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag in self._unseen:
            while self._unseen.pop() != tag:
                pass
        elif self._unseen:
            return
        elif tag == "table":
            self._end_table()
        elif tag == self._block:
            self._end_block()
        elif tag in _BLOCKS:
            self._boundary("")

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self._text.append(data if self._block == "pre" else data.replace("\n", " "))

    def close(self) -> None:
        super().close()
        self._end_table()

    def _boundary(self, tag: str) -> None:
        if self._in_cell or self._block == "pre" or (self._block in _HEADINGS and tag != "p"):
            self._text.append("\n")
        else:
            self._end_block()
            self._block = tag

    def _end_block(self) -> None:
        text = tidy("".join(self._text))  # again, for what the entities brought
        if self._in_cell:
            self._rows[-1].append(text)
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

    def _end_table(self) -> None:
        self._end_block()
        self._outline.cells(self._rows)
        self._rows = []
