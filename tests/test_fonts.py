"""The browser draws with the tests' fonts, and not with the machine's."""
# ruff: noqa: F811

import pytest

from tests.browser import chromium, tab  # noqa: F401


@pytest.mark.parametrize(
    ("asked", "text", "used"),
    [
        ("system-ui", "a", "Noto Sans"),
        ("sans-serif", "a", "Noto Sans"),
        ("serif", "a", "Noto Serif"),
        ("monospace", "a", "Noto Sans Mono"),
        ("DejaVu Sans", "a", "DejaVu Sans"),
        ("Liberation Sans", "a", "Liberation Sans"),
        ("Noto Serif Tibetan", "ཀ", "Noto Serif Tibetan"),
        ("system-ui", "検", "Noto Sans CJK JP"),
        ("system-ui", "👩", "Noto Color Emoji"),
        ("DejaVu Serif, system-ui", "a", "Noto Sans"),  # most machines have it, but the tests don't
    ],
)
def test_each_family_is_drawn_in_a_known_font(tab, asked, text, used):
    tab.set_content(f'<p style="font-family: {asked}">{text}</p>')
    tools = tab.context.new_cdp_session(tab)
    tools.send("DOM.enable")
    tools.send("CSS.enable")
    root = tools.send("DOM.getDocument")["root"]["nodeId"]
    paragraph = tools.send("DOM.querySelector", {"nodeId": root, "selector": "p"})
    fonts = tools.send("CSS.getPlatformFontsForNode", paragraph)["fonts"]
    assert [font["familyName"] for font in fonts] == [used]
