"""Headless Chromium. A test module imports the fixtures `chromium` and `tab`."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.fonts import write_fontconfig

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

HOSTILE = [
    "<script>window.ran = 1</script>",
    "</pre></summary></details></svg></style><img src=x onerror='window.ran = 1'>",
    '" onmouseover="window.ran = 1" \' &amp; <!--',
    "**bold** [link](page) ![image](x.png) `code` $x^2$ \\(y\\)",
]
UNFIT = "a\0b\ud800c\x1b[31md\u202ee\x85f"
UNFIT_AS_SHOWN = r"a\x00b\ud800c\x1b[31md\u202ee\x85f"

# A reader may have any font. Spaced letters stand for one that is wider than all that are here.
FONTS = {
    name: f"<style>svg text, .bp-flow * {{ {rule} !important }}</style>"
    for name, rule in {
        "own": "font-style: normal",
        "serif": "font-family: serif",
        "monospace": "font-family: monospace",
        "DejaVu": "font-family: 'DejaVu Sans'",
        "Liberation": "font-family: 'Liberation Sans'",
        "very wide": "letter-spacing: .5em",
    }.items()
}


# Not for the session: while Playwright is open, `asyncio.run` fails in this thread.
@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    env = {**os.environ, "FONTCONFIG_FILE": str(write_fontconfig(tmp_path_factory.mktemp("fonts")))}
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET, env=env)


@pytest.fixture
def tab(chromium):
    """A page that fails its test by asking for anything but a saved file, or by running script."""
    page, requests = chromium.new_page(viewport={"width": 1100, "height": 800}), []

    def refuse(route):
        if route.request.is_navigation_request() and route.request.url.startswith("file:"):
            return route.continue_()
        requests.append(route.request.url)
        return route.abort()

    page.route("**/*", refuse)
    page.set_default_timeout(15_000)
    yield page
    ran = page.evaluate("window.ran")
    page.close()
    assert not requests
    assert not ran


def show(tab, *things, host=""):
    """As a notebook does: inside a page of the host's, with no policy that blocks anything."""
    views = "".join(thing._repr_html_() for thing in things)
    tab.set_content(f'<!doctype html>{host}<div class="jp-RenderedHTMLCommon">{views}</div>')


def tags(tab):
    return set(tab.eval_on_selector_all(".bp *", "all => all.map(each => each.localName)"))
