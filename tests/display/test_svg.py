"""A pattern's diagram, measured in a real browser."""
# ruff: noqa: F811

import random

import pytest

from brain.authoring._drawing import diagram_of as structure
from brain.patterns import (
    END,
    Agent,
    BasePattern,
    Loop,
    Parallel,
    PatternChain,
    PatternRouter,
    Workflow,
)
from tests.browser import FONTS, HOSTILE, UNFIT, UNFIT_AS_SHOWN, chromium, show, tab, tags  # noqa: F401
from tests.catalogue import AGENTS, COMBINATORS, every_pattern

# For each picture: its faults, and its arrows as the numbers of the boxes that they join.
MEASURE = """pictures => pictures.map(svg => {
  const all = selector => [...svg.querySelectorAll(selector)], faults = [];
  const inside = (p, b, slack) => p.x > b.x - slack && p.x < b.x + b.width + slack
    && p.y > b.y - slack && p.y < b.y + b.height + slack;
  const within = (a, b) => inside(a, b, 1) && inside({x: a.x + a.width, y: a.y + a.height}, b, 1);
  const meet = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width
    && a.y < b.y + b.height && b.y < a.y + a.height;
  const boxes = all(".bp-box").map(each => each.getBBox());
  const solid = [...boxes, ...all(".bp-label, .bp-heading").map(each => each.getBBox())];
  if (!within(svg.getBBox(), svg.viewBox.baseVal)) faults.push("something is off the picture");
  for (const text of all(".bp-box ~ text"))
    if (!within(text.getBBox(), text.parentNode.querySelector(".bp-box").getBBox()))
      faults.push("text spills");
  solid.forEach((a, n) => solid.slice(n + 1).some(b => meet(a, b)) && faults.push("overlap"));
  for (const frame of all(".bp-frame").map(each => each.getBBox()))
    if (solid.some(b => meet(b, frame) && !within(b, frame))) faults.push("across a frame");
  const arrows = all(".bp-arrow").map(path => {
    const length = path.getTotalLength();
    for (let at = 0; at < length; at += 12) {
      const point = path.getPointAtLength(at);
      if (solid.some(b => inside(point, b, -4))) faults.push("an arrow runs through something");
    }
    const ends = [0, length].map(at => path.getPointAtLength(at));
    const joined = ends.map(end => boxes.findIndex(b => inside(end, b, 1)));
    const twoTips = path.nextSibling.nextSibling?.classList.contains("bp-tip");
    return twoTips ? [joined, [...joined].reverse()] : [joined];
  });
  return {faults, arrows: arrows.flat(), labels: all("title").map(each => each.textContent)};
})"""


def assert_well_drawn(tab, patterns, font="own"):
    show(tab, *patterns, host=FONTS[font])
    for pattern, drawn in zip(patterns, tab.eval_on_selector_all("svg", MEASURE), strict=True):
        diagram = structure(pattern)
        nodes = list(diagram.root.nodes())
        numbers = {node.id: number for number, node in enumerate(nodes)}
        edges = {(numbers[e.source], numbers[e.target]) for e in diagram.edges}
        assert drawn["faults"] == [], pattern.to_mermaid()
        assert drawn["labels"] == [node.label for node in nodes]
        assert set(map(tuple, drawn["arrows"])) == {(a, b) for a, b in edges if a != b}


@pytest.mark.parametrize("font", FONTS)
def test_every_pattern_is_drawn_with_its_arrows_and_nothing_overlaps(tab, font):
    assert_well_drawn(tab, [every_pattern(name) for name in [*AGENTS, *COMBINATORS]], font)


def test_patterns_in_patterns_are_well_drawn(tab):
    choose = random.Random(1).choice
    inner = [every_pattern(choose([*COMBINATORS]), every_pattern(name)) for name in COMBINATORS]
    assert_well_drawn(tab, [*map(every_pattern, COMBINATORS, inner)])


def tangle(seed):
    chance, flow = random.Random(seed), Workflow()
    names = [f"node {n}" for n in range(chance.randint(2, 7))]
    for name in names:
        flow.add_node(name, Loop(Agent()) if chance.random() < 0.2 else Agent())
    flow.set_entry(names[0])
    for name, following in zip(names, [*names[1:], END], strict=True):
        targets = [following, *chance.sample(names, 2)]
        flow.route(after=name, to=dict(zip(["on", "or", "or else"], targets, strict=True)))(
            lambda input: "on"
        )
    return flow


def test_graphs_with_cycles_are_well_drawn(tab):
    assert_well_drawn(tab, [tangle(seed) for seed in range(8)])


def test_a_node_that_leads_to_itself_says_so(tab):
    flow = Workflow()
    flow.add_node("draft", Agent())
    flow.set_entry("draft")
    flow.route(after="draft", to={"bad": "draft", "good": END})(lambda input: "good")
    show(tab, flow)
    assert tab.locator("g", has_text="draft").locator("text").all_text_contents() == [
        "draft",
        "↻ bad",
    ]


def test_an_unfinished_workflow_says_what_it_lacks(tab):
    show(tab, Workflow())
    assert "cannot be drawn yet. This Workflow has no nodes." in tab.inner_text(".bp")


def test_a_long_chain_runs_downwards_to_fit(tab):
    show(tab, *(PatternChain([Agent(name=f"step {n}") for n in range(k)]) for k in (3, 20)))
    short, long = (svg.bounding_box() for svg in tab.locator("svg").all())
    assert short["width"] > short["height"]
    assert long["width"] < long["height"]


@pytest.mark.parametrize("font", FONTS)
def test_wide_and_long_names_stay_in_their_boxes(tab, font):
    names = ["W" * 60, "mmm " * 20 + "m", "検索して要約する" * 4, "ПРОВЕРКА ЖАЛОБЫ"]
    names += ["i" * 40, "مراجعة الشكوى", "cafe\u0301 👩\u200d💻"]
    loops = Parallel([Loop(Agent(name=name), name=name) for name in names])
    assert_well_drawn(tab, [loops, PatternRouter(dict.fromkeys(names, "writer"), str)], font)


def test_a_pattern_of_your_own_shows_its_parts_without_running(tab):
    class Mine(BasePattern):
        def __init__(self):
            self.writer, self.itself = Agent(name="scribe"), self

        def run(self, task):
            raise AssertionError

    show(tab, Mine())
    assert {"Mine", "writer", "scribe"} <= set(tab.locator("text").all_text_contents())


@pytest.mark.parametrize(
    ("text", "shown"), [*((t, t) for t in HOSTILE), (UNFIT, UNFIT_AS_SHOWN)], ids=range(5)
)
def test_any_name_or_label_shows_as_text(tab, text, shown):
    shown = shown.replace(r"\x85", " ")  # a line break, and a label is one line
    show(tab, PatternRouter({text: Agent(name=text)}, str, name=text))
    assert shown in tab.locator("title").all_text_contents()
    assert tab.get_attribute("svg", "aria-label") == f"Diagram of {shown}"
    for place in (".bp-heading", ".bp-label"):
        assert tab.text_content(place).startswith(shown[:8])
    assert tags(tab) == {"style", "svg", "g", "title", "rect", "polygon", "path", "text"}


def test_its_text_takes_the_host_s_colour(tab):
    show(tab, Agent(), host="<style>body { color: rgb(230, 230, 230) }</style>")
    assert (
        tab.eval_on_selector(".bp-box ~ text", "e => getComputedStyle(e).fill")
        == "rgb(230, 230, 230)"
    )


def nested(depth, width):
    return Parallel([nested(depth - 1, width) for _ in range(width)]) if depth else Agent()


@pytest.mark.parametrize(("depth", "width"), [(1, 5_000), (7, 3), (2, 60)])
def test_a_huge_pattern_is_abridged_and_says_so(tab, depth, width):
    pattern = nested(depth, width)
    show(tab, pattern)
    assert len(tab.content().encode()) < 2_000_000
    assert "parts left out" in tab.inner_text(".bp-omitted")
    assert 3 < tab.locator(".bp-box").count() < 300
