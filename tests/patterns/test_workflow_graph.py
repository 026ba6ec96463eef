"""Which nodes of a workflow run, and when."""

import random
from typing import Literal

import pytest

from brain.patterns import END, ConfigError, Workflow


def graph(edges, **options):
    """A workflow from text such as "a>b b>c". Each node counts its runs under its name."""
    pairs = [edge.split(">") for edge in edges.split()]
    flow = Workflow(**options)
    for name in dict.fromkeys(name for pair in pairs for name in pair):
        flow.add_node(name, lambda state, name=name: {name: state.get(name, 0) + 1})
    for pair in pairs:
        if len(pair) == 2:
            flow.add_edge(*pair)
    return flow


def declared(**functions):
    flow = Workflow()
    for name, function in functions.items():
        flow.node(name=name)(function)
    return flow


def course(result):
    """The nodes that ran, with "+" between those of one step."""
    steps = {}
    for row in result.raise_for_error().metadata["workflow_steps"]:
        steps.setdefault(row["round"], []).append(row["pattern"])
    return " ".join("+".join(names) for names in steps.values())


def test_a_join_runs_once_after_branches_of_different_lengths():
    flow = graph("s>a s>b b>c c>d a>j d>j")
    assert course(flow.run()) == "s a+b c d j"
    assert flow.dry_run() == [["s"], ["a", "b"], ["c"], ["d"], ["j"]]


@pytest.mark.parametrize(
    ("pick", "ran"), [("a", "s a j"), ("b", "s b c j"), (["b", "a"], "s a+b c j"), (END, "s")]
)
def test_a_join_runs_once_after_the_branches_that_were_taken(pick, ran):
    flow = graph("s a b>c a>j c>j").add_conditional_edge("s", lambda s: s["pick"], ["a", "b"])
    assert course(flow.run(pick=pick)) == ran


def test_a_join_in_a_cycle_runs_once_a_lap():
    flow = graph("s>a s>b b>c a>j c>j")
    flow.add_conditional_edge("j", lambda state: state["j"] < 2, {True: "s", False: END})
    assert course(flow.run()) == "s a+b c j s a+b c j"


def test_a_join_waits_for_a_branch_that_loops_even_inside_another_loop():
    flow = graph("s>a s>head body>head a>j")
    flow.add_conditional_edge("head", lambda s: "body" if s["head"] % 2 else "j", ["body", "j"])
    flow.add_conditional_edge("j", lambda state: "s" if state["j"] < 2 else END, ["s"])
    assert course(flow.run()) == "s a+head body head j s a+head body head j"


def test_the_head_of_a_loop_joins_the_branches_that_return_to_it():
    flow = graph("s a>s b>c c>s")
    flow.add_conditional_edge("s", lambda state: ["a", "b"] if state["s"] < 2 else END, ["a", "b"])
    assert course(flow.run()) == "s a+b c s"


def test_a_side_branch_of_a_loop_runs_on_every_lap():
    flow = graph("s>x s>y x>log y>log s>b b>c")
    flow.add_conditional_edge("c", lambda state: "s" if state["c"] < 3 else END, ["s"])
    assert flow.run().value["log"] == 3


def test_a_loop_that_is_also_fed_from_outside_still_joins():
    flow = graph("s>fetch fetch>a s>draft draft>a draft>b b>c a>j c>j")
    flow.add_conditional_edge("j", lambda state: "draft" if state["j"] < 2 else END, ["draft"])
    assert course(flow.run()) == "s fetch+draft a+b c j draft a+b c j"


def test_a_join_on_a_loop_waits_for_the_loop_to_begin():
    flow = graph("s>a s>x x>y y>draft draft>a")
    flow.add_conditional_edge("a", lambda state: "draft" if state["a"] < 2 else END, ["draft"])
    assert course(flow.run()) == "s x y draft a draft a"


def test_an_endless_cycle_ends_as_max_steps_with_its_work():
    result = graph("a>b b>a", max_steps=5).run(stop_reason="approved")
    assert (result.ok, result.stop_reason, result.answer) == (False, "max_steps", "3")
    assert graph("a>b", max_steps=2).run().stop_reason == "done"


@pytest.mark.parametrize("seed", range(40))
def test_in_any_acyclic_graph_each_node_reached_runs_once_after_its_sources(seed):
    rng = random.Random(seed)
    names = [f"n{i}" for i in range(12)]
    flow = graph(" ".join(rng.sample(names, 12))).set_entry("n0")
    edges = {(rng.choice(names[:i]), names[i]) for i in range(1, 12) for _ in range(2)}
    taken = {"n0"}
    for name in names:
        targets = picked = sorted(b for a, b in edges if a == name)
        if rng.random() < 0.5:
            picked = [target for target in targets if rng.random() < 0.6]
            flow.add_conditional_edge(name, lambda state, picked=picked: picked, targets)
        else:
            for target in targets:
                flow.add_edge(name, target)
        taken.update(picked if name in taken else ())
    rows = flow.run().metadata["workflow_steps"]
    step = {row["pattern"]: row["round"] for row in rows}
    assert sorted(row["pattern"] for row in rows) == sorted(taken)
    assert all(step[a] < step[b] for a, b in edges if a in taken and b in taken)


@pytest.mark.parametrize("seed", range(60))
def test_any_graph_with_cycles_has_levels_and_runs_to_its_end_or_cap(seed):
    rng = random.Random(seed)
    edges = [f"n{rng.randrange(i)}>n{i}" for i in range(1, 8)]
    edges += [f"n{rng.randrange(8)}>n{rng.randrange(8)}" for _ in range(6)]
    flow = graph(" ".join(edges), max_steps=12).set_entry("n0")
    assert sorted(name for level in flow.dry_run() for name in level) == [f"n{i}" for i in range(8)]
    assert flow.run().stop_reason in ("done", "max_steps")


def annotated(kind) -> Literal["bill", "tech"]:
    return kind


@pytest.mark.parametrize("branch", [lambda kind: 1, lambda input: 1, lambda: 1])
@pytest.mark.parametrize(
    ("route", "to"),
    [
        (lambda kind: kind, ["bill", "tech"]),
        (lambda kind: kind == "bill", {True: "bill", False: "tech"}),
        (annotated, None),
    ],
)
def test_the_branches_not_chosen_do_not_run_and_reach_the_join_as_none(route, to, branch):
    flow = declared(
        kind=lambda input: input, bill=branch, tech=branch, reply=lambda bill, tech: [bill, tech]
    )
    flow.route(after="kind", to=to)(route)
    assert course(flow.run("bill")) == "kind bill reply"
    assert flow.run("tech").value["reply"] == [None, 1]


def test_another_dependency_does_not_start_a_branch_or_its_sequel():
    flow = declared(
        user=lambda: 1,
        kind=lambda user: 1,
        slow=lambda user: 1,
        slower=lambda slow: 1,
        bill=lambda kind, slower: slower,
        refund=lambda user, bill: 1,
        tech=lambda kind: 1,
        reply=lambda kind, refund=0, tech=0: 1,
    )
    flow.route(after="kind", to=["bill", "tech"])(lambda input: input)
    assert course(flow.run("tech")) == "user kind+slow slower+tech reply"
    assert course(flow.run("bill")) == "user kind+slow slower bill refund reply"


def test_what_every_branch_needs_is_not_taken_for_a_branch():
    flow = declared(
        kind=lambda input: input, user=lambda: 1, a=lambda kind, user: 1, b=lambda kind, user: 1
    )
    flow.route(after="kind", to=["a", "b"])(lambda kind: kind)
    assert course(flow.run("b")) == "kind+user b"


def test_a_route_may_skip_ahead_to_the_join():
    flow = declared(a=lambda: 1, extra=lambda a: 2, last=lambda a, extra=0: a + extra)
    flow.route(after="a", to=["extra", "last"])(lambda input: "extra" if input else "last")
    assert (course(flow.run("")), course(flow.run("x"))) == ("a last", "a extra last")


def test_a_route_loops_back_and_a_default_reads_the_lap_before():
    flow = declared(
        draft=lambda input, review="": input + review,
        review=lambda draft: draft + "!",
        publish=lambda draft, review: draft,
    )
    flow.route(after="review", to=["publish", "draft"])(
        lambda review: "publish" if len(review) > 3 else "draft"
    )
    result = flow.run("a")
    assert (course(result), result.answer) == ("draft review draft review publish", "aa!")
    assert flow.dry_run() == [["draft"], ["review"], ["publish"]]


def test_a_node_may_read_its_own_last_value():
    flow = declared(count=lambda count=0: count + 1)
    flow.route(after="count", to=["count"])(lambda count: "count" if count < 3 else END)
    assert flow.run().answer == "3"


def test_a_route_waits_for_the_nodes_that_it_reads():
    flow = declared(s=lambda: 1, a=lambda s: 1, b=lambda s: 1, c=lambda b: 7, z=lambda a: 1)
    flow.route(after="a", to=["z"])(lambda c: "z" if c == 7 else END)
    assert course(flow.run()) == "s b c a z"


def test_a_route_may_lead_into_a_cycle_or_to_an_entry():
    flow = graph("s a>b b>a", max_steps=4, best_effort=True)
    flow.add_conditional_edge("s", lambda s: s["input"], ["a"])
    assert course(flow.run("a")) == "s a b a"
    flow = graph("s t").set_entry("s", "t").add_conditional_edge("s", lambda s: s["input"], ["t"])
    assert course(flow.run("t")) == "s+t t"


def test_both_styles_mix():
    flow = graph("load").add_edge("double", "save").add_node("save", lambda s: {"x": s["double"]})
    flow.node(name="double")(lambda load: load * 2)
    assert (course(flow.run()), flow.run().answer) == ("load double save", "2")


@pytest.mark.parametrize("choose", [lambda s: "nowhere", lambda s: None, lambda s: 1 / 0])
@pytest.mark.parametrize("mapping", [["b"], {"on": "b"}])
def test_a_bad_choice_fails_the_run_and_names_the_route(choose, mapping):
    result = graph("a b").add_conditional_edge("a", choose, mapping).run()
    assert result.error.startswith("The route after 'a' failed")


def test_choosing_a_node_that_is_no_declared_branch_fails_the_run():
    flow = declared(kind=lambda input: input, bill=lambda kind: 1, tech=lambda input: 1)
    flow.route(after="kind", to=["bill"])(lambda kind: kind)
    assert "'tech'. Return one of ['bill']" in flow.run("tech").error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda flow: flow.add_edge("a", "x"), "unknown node 'x'"),
        (lambda flow: flow.add_edge("x", "a"), "unknown node 'x'"),
        (lambda flow: flow.set_entry("x"), "unknown node 'x'"),
        (lambda flow: flow.route(after="x", to=[END])(lambda: END), "unknown node 'x'"),
        (lambda flow: flow.add_conditional_edge("a", len, {1: "x"}), "unknown node 'x'"),
        (lambda flow: flow.add_node("x", len), r"\['x'\] are unreachable"),
        (
            lambda flow: [flow.node(name="x")(lambda y: 1), flow.node(name="y")(lambda x: 1)],
            r"\['x', 'y'\] are unreachable",
        ),
    ],
)
def test_an_unknown_or_unreachable_node_is_refused_before_anything_runs(change, message):
    flow = Workflow().add_node("a", pytest.fail)
    assert flow.dry_run() == [["a"]]
    change(flow)
    with pytest.raises(ConfigError, match=message):
        flow.run()
