"""A pattern's diagram, measured in a real browser."""
# ruff: noqa: F811

import random
import re

import pytest

from brain.authoring._showing import diagram_of as structure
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

# Unlike a plot, a box grows with its text, so it must also hold a font with very tall lines.
BOX_FONTS = FONTS | {
    "very tall": "<style>.bp-flow * { font-family: 'Noto Serif Tibetan' !important }</style>"
}

# For each diagram: its faults, its boxes, and its arrows and notes as a reader would follow them.
# An arrow's end is all the boxes of a member, and the one that stands alone at its top or bottom.
MEASURE = r"""flows => flows.map(flow => {
  const all = (selector, root = flow) => [...root.querySelectorAll(selector)], faults = [];
  all("details").forEach(each => each.open = true);
  const place = each => each.getBoundingClientRect();
  const within = (a, b) => a.left > b.left - 1 && a.right < b.right + 1
    && a.top > b.top - 1 && a.bottom < b.bottom + 1;
  const meet = (a, b) => a.left < b.right - .5 && b.left < a.right - .5
    && a.top < b.bottom - .5 && b.top < a.bottom - .5;
  for (const text of all(".bp-text, .bp-label, .bp-jump")) {
    const letters = document.createRange();
    letters.selectNodeContents(text);
    if (!within(place(letters), place(text.closest(".bp-box, .bp-heading, .bp-arrow"))))
      faults.push("text spills");
  }
  const solid = all(".bp-box, .bp-arrow, .bp-heading").map(place);
  solid.forEach((a, n) => solid.slice(n + 1).some(b => meet(a, b)) && faults.push("overlap"));
  if (solid.some(each => each.left < place(flow).left)) faults.push("off the picture");
  for (const frame of all(".bp-frame").map(place))
    if (solid.some(b => meet(b, frame) && !within(b, frame))) faults.push("across a frame");

  const boxes = all(".bp-box"), name = each => each.querySelector(".bp-text").textContent;
  const alone = (cell, row) => {
    if (boxes.includes(cell.lastChild)) return boxes.indexOf(cell.lastChild);
    const cells = all(":scope > .bp-level", cell.lastChild).at(row).children;
    return cells.length == 1 ? alone(cells[0], row) : null;
  };
  const end = (cell, row) => [all(".bp-box", cell).map(b => boxes.indexOf(b)), alone(cell, row)];
  const called = text => {
    const cells = all(".bp-cell").filter(cell => name(cell) == text);
    if (cells.length != 1) faults.push(`${cells.length} boxes are called ${text}`);
    return cells[0];
  };
  const dashed = each => each.classList.contains("bp-optional");
  const arrows = all(".bp-arrow").flatMap(arrow => {
    const [, label, from] = arrow.textContent.match(/^(.*?) ?(?:\(from (.*)\))?$/);
    const cell = arrow.parentNode, rows = all(":scope > .bp-level", cell.parentNode.parentNode);
    const above = rows[rows.indexOf(cell.parentNode) - 1].children;
    return [...(from?.split(", ").map(called) ?? above)].map(source => {
      if (place(source).bottom > place(arrow).top + 1) faults.push("an arrow does not lead down");
      return [end(source, -1), end(cell, 0), label, dashed(arrow)];
    });
  });
  const notes = all(".bp-jump").map(note => {
    const [, label, to] = note.textContent.match(/^(.*?) ?(?:↻|→ (.*))$/);
    const source = boxes.indexOf(note.parentNode);
    return [source, to ? alone(called(to), 0) : source, label, dashed(note)];
  });
  return {faults, arrows, notes, labels: boxes.map(name)};
})"""


def matchings(diagram, labels, edges):
    """Each way to match the diagram's nodes to the boxes, by their labels and their edges."""
    nodes = list(diagram.root.nodes())

    def match(ids):
        known = [e for e in diagram.edges if e.source in ids and e.target in ids]
        if all((ids[e.source], ids[e.target], e.label, e.dashed) in edges for e in known):
            if len(ids) == len(nodes):
                yield ids
                return
            node = nodes[len(ids)]
            for box, label in enumerate(labels):
                if label == node.label and box not in ids.values():
                    yield from match({**ids, node.id: box})

    return match({})


def assert_well_drawn(tab, patterns, font="own"):
    show(tab, *patterns, host=BOX_FONTS[font])
    measured = tab.eval_on_selector_all(".bp-flow", MEASURE)
    for pattern, drawn in zip(patterns, measured, strict=True):
        assert drawn["faults"] == [], pattern.to_mermaid()
        diagram, notes = structure(pattern), set(map(tuple, drawn["notes"]))
        labels = [re.sub(r" #\d+$", "", label) for label in drawn["labels"]]
        assert sorted(labels) == sorted(node.label for node in diagram.root.nodes())
        edges = set(notes)
        for (sources, last), (targets, first), *look in drawn["arrows"]:
            # An arrow between frames joins the nearest boxes, unless a note says which it joins.
            if not any(a in sources and b in targets and rest == look for a, b, *rest in notes):
                edges.add((last, first, *look))
        assert len(edges) == len(set(diagram.edges)), pattern.to_mermaid()
        assert any(matchings(diagram, labels, edges)), pattern.to_mermaid()


@pytest.mark.parametrize("font", BOX_FONTS)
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


def uneven():
    flow = Workflow()
    for name in ("plan", "search", "read", "count", "write"):
        flow.add_node(name, Agent())
    flow.set_entry("plan")
    flow.route(after="plan", to={"words": "search", "numbers": "count"})(lambda input: "words")
    for source, target in (("search", "read"), ("read", "write"), ("count", "write")):
        flow.add_edge(source, target)
    flow.route(after="write", to={"thin": "plan", "good": END})(lambda input: "good")
    return flow


def test_an_arrow_from_one_of_several_branches_says_which(tab):
    assert_well_drawn(tab, [uneven()])
    assert tab.locator(".bp-cell .bp-cell", has_text="(from search)").inner_text().endswith("read")


def test_a_node_that_leads_to_itself_says_so(tab):
    flow = Workflow()
    flow.add_node("draft", Agent())
    flow.set_entry("draft")
    flow.route(after="draft", to={"bad": "draft", "good": END})(lambda input: "good")
    show(tab, flow)
    assert tab.locator(".bp-box", has_text="draft").inner_text() == "draft\nbad ↻"


def test_an_unfinished_workflow_says_what_it_lacks(tab):
    show(tab, Workflow())
    assert "cannot be drawn yet. This Workflow has no nodes." in tab.inner_text(".bp")


def test_a_chain_runs_downwards_and_branches_stand_side_by_side(tab):
    show(tab, PatternChain([Agent(name="first"), Parallel([Agent(name="a"), Agent(name="b")])]))
    first, a, b = (tab.get_by_text(n, exact=True).bounding_box() for n in ("first", "a", "b"))
    assert first["y"] < a["y"] == b["y"]
    assert a["x"] < b["x"]


def test_a_big_inner_group_opens_at_a_click(tab):
    steps = PatternChain([Agent(name=f"step {n}") for n in range(40)], name="steps")
    show(tab, Loop(steps))
    assert not tab.get_by_text("step 39").is_visible()
    tab.click("summary:has-text('steps')")
    assert tab.get_by_text("step 39").is_visible()


@pytest.mark.parametrize("font", BOX_FONTS)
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
    assert {"Mine", "writer", "scribe"} <= set(
        tab.locator(".bp-text, .bp-label").all_text_contents()
    )


@pytest.mark.parametrize(
    ("text", "shown"), [*((t, t) for t in HOSTILE), (UNFIT, UNFIT_AS_SHOWN)], ids=range(5)
)
def test_any_name_or_label_shows_as_text(tab, text, shown):
    shown = shown.replace(r"\x85", " ")  # a line break, and a label is one line
    show(tab, PatternRouter({text: Agent(name=text)}, str, name=text))
    assert shown in tab.locator(".bp-box").all_text_contents()
    assert tab.get_attribute(".bp-flow", "aria-label") == f"Diagram of {shown}"
    for place in (".bp-heading", ".bp-label"):
        assert tab.text_content(place).startswith(shown[:8])
    assert tags(tab) == {"style", "div", "span", "details", "summary"}


def test_its_text_takes_the_host_s_colour(tab):
    show(tab, Agent(), host="<style>body { color: rgb(230, 230, 230) }</style>")
    assert (
        tab.eval_on_selector(".bp-box .bp-text", "e => getComputedStyle(e).color")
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


def test_a_pattern_with_too_many_arrows_stays_small_and_says_so(tab):
    flow, names = Workflow(), [f"{n} " + '"' * 300 for n in range(60)]
    for name in names:
        flow.add_node(name, Agent())
    flow.set_entry(names[0])
    for name in names:
        flow.route(after=name, to=[*names, END])(lambda input: END)
    assert len(flow._repr_html_().encode()) < 2_000_000
    show(tab, flow)
    assert "arrows left out" in tab.inner_text(".bp-omitted")
