"""Markdown that a stranger may have written, as HTML that runs nothing and loads nothing."""

from __future__ import annotations

import functools
import html
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from brain._values.plain import visible

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


def to_html(text: str, prose: Callable[[str], str] = html.escape) -> str:
    """`prose` gives the HTML of each run of text outside code."""
    # Again afterwards, since a link's text may be decoded from its address.
    return visible(_parser().render(visible(text), {"prose": prose}))


@functools.cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("js-default", {"html": False, "breaks": True})
    # With references, a line `[1]: address` would vanish and make each citation a link to there.
    parser.disable(["reference", "entity"])
    parser.validateLink = lambda url: bool(_SAFE_LINK.match(url))  # type: ignore[method-assign]
    rules = {"text": _text, "image": _image, "link_open": _link, "fence": _code}
    for name, rule in rules.items():
        parser.add_render_rule(name, rule)
    return parser


def _text(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    return str(env["prose"](tokens[at].content))


def _image(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    return html.escape(f"![{tokens[at].content}]({tokens[at].attrs['src']})")


def _link(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    url = html.escape(tokens[at].attrs["href"])
    return f'<a href="{url}" title="{url}" target="_blank" rel="noopener noreferrer">'


def _code(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """Without its language as a class, by which a host may run or draw it."""
    return f"<pre><code>{html.escape(tokens[at].content)}</code></pre>"
