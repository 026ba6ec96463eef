"""The views on a phone and in a narrow pane, in a real browser."""
# ruff: noqa: F811

import itertools

import pytest

from brain.evals import compare, diff, tune
from brain.patterns import HITL, Agent, Parallel, PatternChain, PatternRouter
from brain.testing import ScriptedModel
from tests.browser import chromium, show, tab  # noqa: F401
from tests.display.test_answers import ANSWER, reader
from tests.display.test_html import adder, broken

CASES = [(str(number), "yes") for number in range(40)]
LONG = "a_long_name_" * 5
WIDE_TABLE = "\n\n" + "| heading " * 12 + "\n" + "|---" * 12 + "\n" + "| 1,234.50 " * 12

# What sticks out of the view, or scrolls sideways and is not a table in an answer.
FAULTS = """view => {
  view.querySelectorAll("details").forEach(each => each.open = true);
  const edge = view.getBoundingClientRect().right + 1;
  return [view, ...view.querySelectorAll("*")].filter(each => {
    if (each.closest(".bp-prose table")) return false;
    if (each.getBoundingClientRect().right > edge) return true;
    return getComputedStyle(each).overflowX == "auto" && each.scrollWidth > each.clientWidth;
  }).map(each => each.outerHTML.slice(0, 80));
}"""


def solver(right, usd):
    script = ScriptedModel(lambda m: "yes" if int(m[-1].text) < right else "no", usd=usd)
    return Agent(model=script)


def nested(last, depth=8):
    return PatternChain([nested(last, depth - 1)], name=LONG) if depth else last


def comparison():
    how = {"plain": (20, 0.0001), "good": (34, 0.004), "top": (35, 0.05), LONG: (30, 0.06)}
    return compare({name: solver(*each) for name, each in how.items()}, CASES, "contains")


def tuning():
    cheap = ScriptedModel(lambda messages: "yes", usd=0.001)
    return tune(solver(40, 0.01), CASES, "exact", models=[cheap], tolerance=0.3)


def diagram():
    routes = {
        f"questions about {each}": Agent(name=f"expert on {each}")
        for each in ("bills", "refunds", "parcels")
    }
    return PatternChain([str.strip, PatternRouter(routes, str.lower)])


VIEWS = {
    "answer": lambda: reader(ANSWER + WIDE_TABLE).run("Sales?"),
    "trace": lambda: Parallel([adder(), nested(broken), HITL(adder())]).run("20 + 22?"),
    "comparison": comparison,
    "tuning": tuning,
    "diff": lambda: diff(nested(str.upper).run(LONG), nested(str.lower).run(LONG)),
    "diagram": diagram,
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_fits_a_narrow_pane_of_a_wide_page(tab, name):
    show(tab, VIEWS[name](), host="<style>body { width: 320px }</style>")
    assert tab.eval_on_selector(".bp", FAULTS) == []


@pytest.mark.parametrize("name", ["answer", "trace", "comparison", "tuning"])
def test_a_saved_page_fits_a_phone(tab, tmp_path, name):
    VIEWS[name]().save_html(tmp_path / "page.html")
    tab.set_viewport_size({"width": 360, "height": 740})
    tab.goto((tmp_path / "page.html").as_uri())
    assert tab.eval_on_selector(".bp", FAULTS) == []
    assert tab.evaluate("document.documentElement.scrollWidth") == 360


def test_a_narrow_plot_s_words_are_legible_apart_and_on_the_picture(tab):
    show(tab, comparison(), host="<style>body { width: 320px }</style>")
    edges = """all => all.map(each => each.getBoundingClientRect())
        .map(box => [box.left, box.top, box.right, box.bottom])"""
    [(start, _, end, _)] = tab.eval_on_selector_all("svg:visible", edges)
    boxes = tab.eval_on_selector_all("text:visible", edges)
    assert all(
        start <= left and right <= end and bottom - top > 11 for left, top, right, bottom in boxes
    )
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_a_view_has_a_width_in_a_host_that_shrinks_to_fit(tab):
    show(tab, adder().run("20 + 22?"), host="<style>body { width: fit-content }</style>")
    assert tab.locator(".bp-card").bounding_box()["width"] >= 280
