"""Any text as harmless HTML, the colours that all views share, and the file around a view.

Markdown that a stranger may have written, as HTML that runs nothing and loads nothing.

Text in SVG, held to a known width, since the font is the reader's and cannot be measured.
"""

from __future__ import annotations

import functools
import html
import re
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from brain._values.plain import clip, visible

# Every colour is mixed with the host's text colour, so one sheet serves any theme. The doubled
# class outweighs the host's rules, and `all: revert` undoes those that still match.
BASE_STYLE = """
.bp.bp, .bp.bp :where(div, span, pre, details, summary) { all: revert; box-sizing: border-box }
.bp.bp {
  --bp-soft: color-mix(in srgb, currentColor 70%, transparent);
  --bp-rule: color-mix(in srgb, currentColor 14%, transparent);
  --bp-wash: color-mix(in srgb, currentColor 4.5%, transparent);
  --bp-green: #1fa463; --bp-red: #f0484e; --bp-amber: #d98a06; --bp-blue: #4285f4;
  --bp-teal: #12a5a5; --bp-violet: #9a6cf0; --bp-grey: #8a909c;
  --bp-mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace;
  font: 13px/1.5 Inter, system-ui, -apple-system, "Segoe UI", sans-serif;
  color: inherit; text-align: left; direction: ltr; white-space: normal;
  width: 100%; max-width: 1100px; overflow-x: auto;
}
"""

_PAGE_STYLE = """
:root { color-scheme: light dark; color: #1d2129; background: #fff }
@media (prefers-color-scheme: dark) { :root { color: #e3e5e9; background: #15171b } }
body { max-width: 1100px; margin: 0 auto; padding: 24px; --bp-height: none }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def escape(text: str) -> str:
    """`text` for an element or a quoted attribute."""
    return html.escape(visible(text))


def line(text: str, limit: int = 140) -> str:
    """The start of `text`, on one line and escaped."""
    return escape(clip(text, limit))


def view(body: str, style: str) -> str:
    """A fragment for any host page. Each selector of `style` must start with `.bp.bp`."""
    sheet = " ".join((BASE_STYLE + style).split())
    # The other two classes keep MathJax 2 and 3 from reading "$5 or $6" as a formula.
    return f'<div class="bp tex2jax_ignore mathjax_ignore"><style>{sheet}</style>{body}</div>'


def page(title: str, fragment: str) -> str:
    """A whole file, in the theme that its reader prefers."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{line(title)}</title><style>{_PAGE_STYLE}</style></head>"
        f"<body>{fragment}</body></html>\n"
    )


def size(markup: str) -> int:
    """In bytes."""
    return len(markup.encode())


if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


def markdown_to_html(text: str, prose: Callable[[str], str] = html.escape) -> str:
    """`prose` gives the HTML of each run of text outside code."""
    # Again afterwards, since a link's text may be decoded from its address.
    return visible(_markdown_parser().render(visible(text), {"prose": prose}))


@functools.cache
def _markdown_parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("js-default", {"html": False, "breaks": True})
    # With references, a line `[1]: address` would vanish and make each citation a link to there.
    parser.disable(["reference", "entity"])
    parser.validateLink = lambda url: bool(_SAFE_LINK.match(url))  # type: ignore[method-assign]
    rules = {
        "text": _render_text,
        "image": _render_image,
        "link_open": _render_link,
        "fence": _render_code,
    }
    for name, rule in rules.items():
        parser.add_render_rule(name, rule)
    return parser


def _render_text(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    return str(env["prose"](tokens[at].content))


def _render_image(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    return html.escape(f"![{tokens[at].content}]({tokens[at].attrs['src']})")


def _render_link(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    url = html.escape(tokens[at].attrs["href"])
    return f'<a href="{url}" title="{url}" target="_blank" rel="noopener noreferrer">'


def _render_code(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """Without its language as a class, by which a host may run or draw it."""
    return f"<pre><code>{html.escape(tokens[at].content)}</code></pre>"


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
