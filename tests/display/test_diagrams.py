"""Patterns drawn as Mermaid and DOT."""

import html
import re

import attrs
import pytest

from brain import patterns
from brain.patterns import END, Agent, BasePattern, Child, PatternChain, Workflow, tool
from tests.nestings import nesting

NAMES = [
    'say "hi"',
    "<script>alert(1)</script>",
    "**bold** _it_ `code` [link](x) ~~no~~",
    "two\nlines",
    "end",
    "# title #35; &amp;",
    "%%{init: {}}%% %% note",
    "a --> b | c; click n1",
    "back\\slash \\N\\",
    "$$x^2$$ fa:fa-car",
    "1. first",
    "- item",
    "direction LR",
    "style x:#f00;",
    "搜索 é 🙂",
]


def plain(label):
    return re.sub(r"#(\d+);", lambda found: chr(int(found[1])), label.replace("<br>", "\n"))


def read(pattern):
    """The frames, boxes and arrows of a flowchart, by label. Fails on any other line."""
    head, *lines = pattern.to_mermaid().split("\n")
    assert head == "flowchart TD"
    frames, boxes, arrows = [], {}, set()
    for line in map(str.strip, lines):
        if found := re.fullmatch(r'subgraph \w+ \["([^"]+)"\]', line):
            frames.append(plain(found[1]))
        elif found := re.fullmatch(r'(\w+)[\[({/]+"([^"]+)"[\])}/]+', line):
            boxes[found[1]] = plain(found[2])
        elif line != "end":
            a, label, b = re.fullmatch(r'(\w+) -\.?->(?:\|"([^"]+)"\|)? (\w+)', line).groups()
            arrows.add(f"{boxes[a]} >{plain(label or '')}> {boxes[b]}")
    return frames, list(boxes.values()), arrows


@tool(approval=True)
def pay(amount: int, to: str):
    raise AssertionError("drawing runs nothing")


a, b, c = Agent(name="a"), Agent(name="b"), Agent(name="c")
DRAWN = [
    (PatternChain([a, ("tidy", str.strip), "writer"]), "a >> tidy", "tidy >> writer"),
    (patterns.PatternRouter({1: a, "y": b}, len, "y"), "route >1> a", "route >y (default)> b"),
    (patterns.PatternRouter({"x": a}, len, c), "route >default> c"),
    (patterns.Parallel([a, b], c), "task >> a", "task >> b", "a >> c", "b >> c"),
    (patterns.Loop([a, b]), "a >> b", "done? >again (max 5)> a"),
    (patterns.Debate([a, b], c), "b >> agreed?", "agreed? >> c"),
    (patterns.HITL(a, question="OK?"), "a >> OK?", "OK? >revise> a"),
    (patterns.Runner(PatternChain([patterns.HITL(question="OK?"), a])), "OK? >approve> a"),
    (patterns.ReActAgent([pay, a]), "model >> pay (needs approval)", "model >> a"),
    (patterns.CodeAgent([pay, a]), "model's code >> pay (needs approval)", "model's code >> a"),
    (patterns.RAGAgent(str.split), "split >passages> model"),
    (patterns.ReflexionAgent(a), "reflect >lessons> a"),
    (patterns.PlanExecute(a, b, max_replans=1), "a >each step> b", "b >replan (max 1)> a"),
    (patterns.Critique(a, [b, c]), "a >> c", "approved? >revise (max 3)> a"),
    (patterns.Vote(a, n=5), "task >5 times> a", "a >> majority"),
    (patterns.Map(a, str.split, b), "split >each part> a", "a >> b"),
    (patterns.Fallback([a, b]), "a >else> b", "a >ok> answer"),
    (patterns.Retry(a), "ok? >retry (max 3)> a"),
    (patterns.Guard(a, before=str.isascii, after=bool), "isascii >> a", "a >> bool"),
    (patterns.Supervisor({"x": a, "team": {"y": b}}), "model >> x", "model >> y"),
    (patterns.Swarm([a, b], c), "c >> b", "a >> hand off?", "hand off? >> b"),
    (patterns.Blackboard([a, b], c), "board >> c", "c >> a", "a >> board"),
    (patterns.TreeOfThoughts(max), "max >3 thoughts> evaluator"),
    (patterns.Race([a, b]), "task >> a", "b >first> answer"),
    (patterns.Saga(a), "a >failed> undo"),
    (patterns.Chat(a), "conversation >> a"),
    (Workflow().add_node("x", a), "START >> x", "x >> END"),
]


@pytest.mark.parametrize("case", DRAWN, ids=lambda case: type(case[0]).__name__)
def test_a_built_in_pattern_shows_its_flow_in_a_frame(case):
    pattern, *expected = case
    frames, _, arrows = read(pattern)
    assert frames[0] == type(pattern).__name__
    assert arrows >= set(expected)


def test_every_built_in_pattern_is_among_those_cases():
    exported = [getattr(patterns, name) for name in patterns.__all__]
    classes = {cls for cls in exported if isinstance(cls, type) and issubclass(cls, BasePattern)}
    assert classes - {type(case[0]) for case in DRAWN} == {BasePattern, Agent, patterns.Changed}
    assert read(a) == ([], ["a"], set())
    assert read(patterns.PatternChain([patterns.Changed("x", a, old=str.upper)]))[1] == ["a"]


@pytest.mark.parametrize("seed", range(10))
def test_any_nesting_shows_each_leaf_once(seed):
    pattern, leaves = nesting(seed, lambda name: Agent(name=name))
    assert sorted(box for box in read(pattern)[1] if box.startswith("leaf")) == sorted(leaves)


def test_a_workflow_shows_its_edges_routes_and_nested_patterns():
    flow = Workflow().add_node("write", PatternChain([a, b])).add_edge("write", "check")
    flow.add_node("check", dict.copy).add_conditional_edge("check", len, {0: "write", 1: END})
    frames, _, arrows = read(flow)
    assert frames == ["Workflow", "write (PatternChain)"]
    assert arrows == {"START >> a", "a >> b", "b >> check", "check >0> a", "check >1> END"}
    assert (flow.to_dot().count("->"), flow.to_dot().count("subgraph cluster_")) == (5, 2)


def test_a_subclass_shows_what_its_attributes_hold():
    @attrs.frozen
    class Mine(BasePattern):
        shared = c
        first: object
        rest: dict

        @property
        def costly(self):
            raise AssertionError("drawing runs nothing")

        def run(self, task): ...

    rest = {"x": [("n", Child(str.strip)), {pay}], "text": "writer"}
    rest["cycle"] = rest
    assert read(Mine(PatternChain([a, b]), rest))[2] == {
        *("run >shared> c", "run >first> a", "a >> b"),
        *("run >rest: x> strip", "run >rest: x> pay (needs approval)"),
    }


def test_patterns_that_all_hold_each_other_are_each_opened_once():
    class Peer(BasePattern):
        def run(self, task): ...

    peers = [Peer(name=f"p{n}") for n in range(12)]
    for peer in peers:
        peer.peers = peers
    assert len(read(peers[0])[0]) == 12


def test_a_subclass_of_a_built_in_keeps_its_layout_if_it_has_the_parts():
    class Checked(PatternChain):
        def __init__(self, steps):
            self.checker = c
            if steps:
                super().__init__(steps)

    assert read(Checked([a, b]))[2] == {"a >> b", "a >checker> c"}
    assert read(Checked([])) == (["Checked"], ["run", "c"], {"run >checker> c"})


def named(name):
    flow = Workflow(name=name).add_node(name, dict.copy)
    return flow.add_conditional_edge(name, len, {name: END})


@pytest.mark.parametrize("name", NAMES)
def test_any_name_is_only_text_in_mermaid(name):
    flow = named(name)
    frames, _, arrows = read(flow)
    assert (frames, arrows) == (
        [f"{name} (Workflow)"],
        {f"START >> {name}", f"{name} >{name}> END"},
    )
    for label in re.findall('"(.*)"', flow.to_mermaid()):
        bare = re.sub(r"#\d+;|<br>", "x", label)
        assert not re.search(r"""["<>&#%*`$:;\\|\[~]|\b_|^- |^\d\. |direction\s""", bare)


@pytest.mark.parametrize("name", NAMES)
def test_any_name_is_only_text_in_dot(name):
    quoted = re.findall(r'label="((?:[^"\\\n]|\\["\\n])*)"[,;]', named(name).to_dot())
    labels = [re.sub(r"\\(.)", lambda m: m[1].replace("n", "\n"), each) for each in quoted]
    assert list(map(html.unescape, labels)) == [f"{name} (Workflow)", "START", name, "END", name]


def test_characters_that_no_format_holds_are_spelt_out():
    assert read(Agent(name="a\0\x1b\ud800"))[1] == [r"a\x00\x1b\ud800"]
