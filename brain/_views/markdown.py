"""An answer's Markdown as HTML that runs no script and loads nothing, whoever wrote it.

Markdown is narrowed to what people mean by it, since an answer may as well be plain text.
CommonMark reads `2*3*4` as italics and `- 5` as a list, and drops the marks. Here a mark in doubt
is text: a stray asterisk costs the reader less than a lost one.
"""

from __future__ import annotations

import functools
import html
import itertools
import re
from collections.abc import Callable
from typing import Any

from markdown_it import MarkdownIt, rules_block
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis, strikethrough

from brain._values.plain import visible

BlockRule = Callable[[StateBlock, int, int, bool], bool]

# Thai, Chinese, Japanese and Korean, in which bold text has no spaces around it.
_UNSPACED = "\u0e00-\u0e7f\u3000-\u9fff\uac00-\ud7af\uff00-\uffef"
_OPENS = re.compile(
    rf"""
    (?: (?<! [^\W_{_UNSPACED}] | [)\]}}\\] ) | (?= \*+[{_UNSPACED}] ) )  # not in 2**3
    \*{{2,3}} (?= [^\s*)\]}},;] ) (?! /(?:[^\s*]*/)?\* )                 # nor in **/*.py
    | (?<! [^\W_] | [!#$%&)+,./:;<=>?@\\\]^|}}] )                        # not in 2*3 or dir/*a
    (?: \* | _ | ~~ ) (?= [^\W_] | ["'(\[$`] | [^\s!-~] | \*\* )         # nor in *.py or __init__
    """,
    re.VERBOSE,
)
_CLOSES = re.compile(
    rf"""
    (?<= [^\s(\[{{\\] )
    (?: \*{{2,3}} (?! \* | [^\W_{_UNSPACED}] )
      | (?<= [:{_UNSPACED}] ) \*{{2,3}} (?! \* )
      | (?<= [\w%.!?] ) \*\* (?= [^\W\d]{{2}} | s\b )                    # **A**rtificial
      | (?: \*(?!\*) | _(?!_) | ~~(?!~) ) (?! [^\W_] | [($\\] | [.)]\w ) # not in *a*.py or (int*)p
    )
    """,
    re.VERBOSE,
)
_MARKS = re.compile(r"\*+|_+|~+")
# A mark between quotes, a backtick that is escaped or an apostrophe, and the `<` of an address.
_TEXT = re.compile(r"""(?<=")[*_~]+(?=")|(?<=')[*_~]+(?=')|(?<=[A-Za-z\\])`(?!`)|<(?=[\w.+-]+@)""")

_BULLET = re.compile(r"^[ \t>]*[-+*] ", re.MULTILINE)
_SIGNED_NUMBER = re.compile(r"[-+*] +[$€£]?\.?\d")
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


def to_html(text: str, prose: Callable[[str], str]) -> str:
    """Render untrusted Markdown. Raw HTML and images are shown as their source text.

    `prose` turns each run of text outside code into HTML, and must escape it.
    """
    # `visible` is applied twice, since the parser may decode control characters out of a URL.
    return visible(_parser().render(visible(text), {"prose": prose}))


class _Renderer(RendererHTML):
    """Each method gives the HTML for the token of its name, which is `tokens[idx]`."""

    def text(self, tokens: Any, idx: int, options: Any, env: Any) -> str:
        return str(env["prose"](tokens[idx].content))

    def image(self, tokens: Any, idx: int, options: Any, env: Any) -> str:
        return html.escape(f"![{tokens[idx].content}]({tokens[idx].attrs['src']})")

    def link_open(self, tokens: Any, idx: int, options: Any, env: Any) -> str:
        url = html.escape(tokens[idx].attrs["href"])
        return f'<a href="{url}" title="{url}" target="_blank" rel="noopener noreferrer">'

    def fence(self, tokens: Any, idx: int, options: Any, env: Any) -> str:
        """Leave out the language's class: a host page may run or draw a block that has one."""
        code, after_fence = tokens[idx].content, tokens[idx].info.strip()
        if not re.fullmatch(r"[\w+#.-]*", after_fence):  # it is more than a language's name
            code = f"{after_fence}\n{code}"
        return f"<pre><code>{html.escape(code)}</code></pre>"

    def list_item_open(self, tokens: Any, idx: int, options: Any, env: Any) -> str:
        """Give an item the number that it was written with, where a browser would count."""
        number, mark = tokens[idx].info, tokens[idx].markup
        return f"<li style=\"list-style-type: '{number}{mark} '\">" if number else "<li>"


@functools.cache
def _parser() -> MarkdownIt:
    """A parser that keeps every character which is not clearly Markdown."""
    parser = MarkdownIt("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
    parser.validateLink = lambda url: bool(_SAFE_LINK.match(url))  # type: ignore[method-assign]
    # With references on, a line `[1]: url` would vanish, and turn each citation `[1]` into a link.
    # Escapes would drop the backslashes from paths, patterns and formulas.
    parser.disable(["reference", "entity", "escape"])
    parser.inline.ruler.before("backticks", "marks", _marks)
    ruler = parser.block.ruler
    for name, usual, narrowed in [
        ("table", rules_block.table, _table),
        ("fence", rules_block.fence, _fence),
        ("list", rules_block.list_block, _list),
        ("hr", rules_block.hr, _rule),
        ("heading", rules_block.heading, _heading),
        ("lheading", rules_block.lheading, _underlined_heading),
        ("blockquote", rules_block.blockquote, _quote),
    ]:
        ends = [b for b in ("paragraph", "blockquote", "list") if usual in ruler.getRules(b)]
        ruler.at(name, narrowed, {"alt": ends})
    return parser


def _marks(state: StateInline, silent: bool) -> bool:
    """Read a run of `*`, `_` or `~`, which is emphasis only at the edge of a word."""
    here = state.src, state.pos, state.posMax
    text = _TEXT.match(*here)
    if not (run := text or _MARKS.match(*here)):
        return False
    opens, closes = (
        bool((found := place.match(*here)) and found[0] == run[0]) for place in (_OPENS, _CLOSES)
    )
    if silent or text or not (opens or closes):
        state.pending += "" if silent else run[0]
        state.pos = run.end()
        return True
    first = len(state.delimiters)
    (strikethrough if run[0] == "~~" else emphasis).tokenize(state, silent)
    for delimiter in state.delimiters[first:]:
        delimiter.open, delimiter.close = opens, closes
    return True


def _line(state: StateBlock, number: int) -> str:
    """A line without its indent, or the marks of the lists and quotes that it is in."""
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _only_at(start_of_line: str, rule: BlockRule) -> BlockRule:
    """The rule, for only the lines that start with this pattern."""
    pattern = re.compile(start_of_line)
    return lambda state, start, end, silent: bool(
        pattern.match(_line(state, start)) and rule(state, start, end, silent)
    )


_heading = _only_at(r"#+\s(?!of )(?!.*\s#$)", rules_block.heading)  # not "# of days" or "# Press #"
_quote = _only_at(r">+ +(?![$€£]?\d(?!\d*[.)] ))(?<!>>> )\S", rules_block.blockquote)  # not "> 5"
# Not "2024. ", a bare mark, or a crontab's "* * *".
_list_of_any_length = _only_at(r"(?!\* +\*(?: |$))(?:[-+*]|\d{1,3}[.)])\s", rules_block.list_block)


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A list, unless it is the only bullet and stands before a number, as in `- 5`."""
    is_sign = _SIGNED_NUMBER.match(_line(state, start)) and not any(
        itertools.islice(_BULLET.finditer(state.src), 1, None)
    )
    return not is_sign and _list_of_any_length(state, start, end, silent)


def _rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A horizontal rule, unless it is all that the text has, or a blank to fill in."""
    line = _line(state, start)
    is_rule = re.fullmatch(r"-{3,}|\*\*\*", line) and line != state.src.strip()
    return bool(is_rule) and rules_block.hr(state, start, end, silent)


def _fence(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A block of code. Tildes are also an ornament, so they need a second line of them."""
    closed = not _line(state, start).startswith("~") or "~~~" in state.src[state.eMarks[start] :]
    return closed and start + 1 < end and rules_block.fence(state, start, end, silent)


def _underlined_heading(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """One line with a letter in it over a row of `=` or `-`, which the line under a sum is not."""
    is_underlined = start + 1 < end and re.fullmatch("={3,}|-{3,}", _line(state, start + 1))
    is_title = is_underlined and any(map(str.isalpha, _line(state, start)))
    return bool(is_title) and rules_block.lheading(state, start, end, silent)


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A table. In a row with more cells than the header, the last cell takes the rest."""
    first = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    cells = [token for token in state.tokens[first:] if token.type == "inline"]
    for lines, group in itertools.groupby(cells, lambda cell: cell.map or [start]):
        *others, last = group
        row = re.sub(r"^\||(?<!\\)\|$", "", _line(state, lines[0]))
        rest = "|".join(_CELL_BORDER.split(row)[len(others) :])
        last.content = rest.strip().replace("\\|", "|")
    return True
