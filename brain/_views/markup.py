"""Any text as harmless HTML, the colours that all views share, and the file around a view."""

from __future__ import annotations

import html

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
