"""Text as safe markup (HTML or SVG), and the frame that all HTML views share.

Any text may come from a model or a stranger. So the markup that is made here runs no script and
loads nothing from the network, whatever the text holds.
"""

from __future__ import annotations

import html
import re
import unicodedata

from brain._values.plain import clip, count, visible
from brain._values.table import Columns

# A view may be shown inside a host page, such as a notebook. Every colour is mixed with the host's
# text colour, so one stylesheet serves any theme. The doubled class is more specific than the
# host's rules, and `all: revert` undoes those that still match. A view is a container, since
# its pane may be narrow on a wide screen. A container's content gives it no width, so it has an
# intrinsic one for a host that shrinks to fit.
_BASE_STYLE = """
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
  container: bp / inline-size; contain-intrinsic-inline-size: 280px;
}
"""

_PAGE_STYLE = """
:root { color-scheme: light dark; color: #1d2129; background: #fff }
@media (prefers-color-scheme: dark) { :root { color: #e3e5e9; background: #15171b } }
body { max-width: 1100px; margin: 0 auto; padding: min(24px, 3vw); --bp-height: none }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def escape(text: str) -> str:
    """Escape text for an element or a quoted attribute, and show its control characters."""
    return html.escape(visible(text))


def line(text: str, limit: int = 140) -> str:
    """The start of `text`, on one line and escaped."""
    return escape(clip(text, limit))


def view(body: str, style: str) -> str:
    """Wrap `body` and its stylesheet as a fragment that can be put in any page.

    Each selector of `style` must start with `.bp.bp`, so that it cannot affect the host page.
    """
    sheet = " ".join((_BASE_STYLE + style).split())
    # The other two classes keep MathJax 2 and 3 from reading "$5 or $6" as a formula.
    return f'<div class="bp tex2jax_ignore mathjax_ignore"><style>{sheet}</style>{body}</div>'


def page(title: str, fragment: str) -> str:
    """A complete HTML file around a view, light or dark as the reader's browser prefers."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{line(title)}</title><style>{_PAGE_STYLE}</style></head>"
        f"<body>{fragment}</body></html>\n"
    )


def size(markup: str) -> int:
    """The length of the markup in bytes."""
    return len(markup.encode())


# Joined emoji and skin tones take no room, since they merge with the emoji before them.
_JOINED_EMOJI = re.compile("\u200d[\u2600-\U0001faff]|[\U0001f3fb-\U0001f3ff]")
# The widths, in ems, of characters that are much narrower or wider than most.
_EMS = {
    **dict.fromkeys("iljI .,:;'!|", 0.27),
    **dict.fromkeys("tfr()[]{}/\\-", 0.37),
    **dict.fromkeys("mwMW@%…↻жмфшщыюЖМФШЩЫЮ", 0.88),
}


def text_width(text: str, points: float) -> float:
    """Estimate how wide a text is in a common sans-serif font.

    It cannot be measured, since the reader's browser chooses the font.
    """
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
    """One line of SVG text, which the browser stretches or squeezes to exactly `text_width`.

    It is a whole `text` element, because Firefox does not stretch a `tspan`.
    """
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" textLength="{text_width(text, points):.1f}" '
        f'lengthAdjust="spacingAndGlyphs" {attributes}>{escape(text)}</text>'
    )


# The first rows of a table, as a notebook shows them.


ROWS, _COLUMNS = 10, 20  # the most that are shown

_STYLE = """
.bp.bp :where(table, thead, tbody, tr, th, td) { all: revert }
.bp.bp table { margin: 8px 0; border-collapse: collapse; font: inherit; color: inherit }
.bp.bp :is(th, td) { padding: 5px 10px; text-align: left; white-space: nowrap;
  border-bottom: 1px solid var(--bp-rule); unicode-bidi: isolate }
.bp.bp :is(th, .table-note) { color: var(--bp-soft); font-weight: 400 }
"""


def table_html(summary: str, first_rows: Columns, length: int) -> str:
    """The lines of `summary`, above the start of a table that has `length` rows in all."""
    shown = dict(list(first_rows.items())[:_COLUMNS])
    head = "".join(f"<th>{line(str(name), 40)}</th>" for name in shown)
    rows = (
        "".join(f"<td>{'' if cell is None else line(str(cell), 60)}</td>" for cell in row)
        for row in zip(*shown.values(), strict=True)
    )
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    hidden = {"more row": length - ROWS, "more column": len(first_rows) - _COLUMNS}
    rest = " and ".join(count(number, what) for what, number in hidden.items() if number > 0)
    return view(
        "".join(f"<div>{escape(text)}</div>" for text in summary.splitlines())
        + f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        + f'<div class="table-note">{rest}: to_frame() has them all.</div>' * bool(rest),
        _STYLE,
    )
