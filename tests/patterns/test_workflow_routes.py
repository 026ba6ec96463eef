"""A route declares its branches, and runs those that it chose and no others."""

import enum
import functools
import random
import sys
from typing import Annotated, Literal

import pytest

from brain.patterns import END, ConfigError, Runner, Workflow, ask_human
from tests.patterns.test_workflow_graph import course, declared

NAMES = ["do_a", "do_b", "do_c"]


def says_text(input) -> str:
    return input


def says_too_little(input) -> Literal["a"] | str:
    return input


@pytest.mark.parametrize("choose", [lambda input: "a", says_text, says_too_little, len])
@pytest.mark.parametrize(
    ("add", "fix"),
    [
        (lambda flow, choose: flow.route(after="s")(choose), "@flow.route(after='s', to=["),
        (lambda flow, choose: flow.add_conditional_edge("s", choose), "edge('s', choose, ["),
        (lambda _, choose: Workflow(routes=[{"after": "s", "choose": choose}]), "choose, ["),
    ],
)
def test_a_route_that_declares_no_branches_is_refused_when_it_is_added(add, fix, choose):
    flow = Workflow()
    with pytest.raises(ConfigError, match="The route after 's' does not say") as refusal:
        add(flow, choose)
    assert fix in str(refusal.value)
    assert "-> Literal[" in str(refusal.value)
    assert flow.routes == []


def one_or_more(input) -> Literal["a"] | list[Literal["a", "b"]]:
    return input


def quoted(input: "OnlyForTypeCheckers") -> "Literal['a', 'b']":  # noqa: F821
    return input


async def awaitable(input, unused=None) -> Literal["a", "b", END]:
    return input


def noted(input) -> Annotated[Literal["a", "b"], "Where to go next."]:
    return input


class Chooser:
    def __call__(self, input) -> Literal["a", "b"]:
        return input


def fork():
    return declared(s=lambda: 1, a=lambda: 1, b=lambda: 1)


@pytest.mark.parametrize(
    "choose",
    [one_or_more, quoted, noted, awaitable, functools.partial(awaitable, unused=1), Chooser()],
)
def test_a_literal_return_hint_declares_the_branches(choose):
    flow = fork()
    flow.route(after="s")(choose)
    assert (course(flow.run("a")), course(flow.run("b"))) == ("s a", "s b")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the type statement")
def test_a_return_hint_may_be_an_alias_from_a_type_statement():
    flow, names = fork(), {"Literal": Literal}
    exec("type Next = Literal['a', 'b']\ndef choose(input) -> Next: return input", names)
    flow.route(after="s")(names["choose"])
    assert course(flow.run("b")) == "s b"


def test_a_return_hint_that_is_not_defined_yet_is_judged_before_anything_runs(monkeypatch):
    flow = fork()

    @flow.route(after="s")
    def choose(input) -> "Later":  # noqa: F821
        return input

    with pytest.raises(ConfigError, match=r"route after 's'.*to=.*Literal.*'Later' is not defined"):
        flow.run("b")
    monkeypatch.setitem(globals(), "Later", Literal["a", "b"])
    assert course(flow.run("b")) == "s b"


class Kind(enum.Enum):
    A = "a"
    B = "b"


@pytest.mark.parametrize(
    ("choice", "ran"), [(Kind.B, "s b"), ({"b", "a"}, "s a+b"), (("a", END), "s a"), ([], "s")]
)
def test_a_route_may_give_a_member_of_an_enum_or_any_number_of_names(choice, ran):
    flow = fork()
    flow.route(after="s", to=["a", "b"])(lambda: choice)
    assert course(flow.run()) == ran


def node(name, parameters):
    """A function of these parameters, whose value shows all that it was given."""
    listed = ", ".join(parameters)
    return eval(f"lambda {listed}: {name!r} + str([{listed}])")


@pytest.mark.parametrize("seed", range(60))
def test_in_any_graph_the_chosen_branch_and_all_that_is_no_branch_run_once(seed):
    rng = random.Random(seed)
    shapes = {"draft": ["input"], "profile": [rng.choice(["input", "draft"])], "tier": ["profile"]}
    ends = []
    for name in NAMES:
        takes_kind = rng.random() < 0.5
        shapes[name] = ["kind"] if takes_kind else rng.sample(["input", "draft"], rng.randrange(3))
        shapes[name] += rng.sample(["profile", "tier"], rng.randrange(3))
        if rng.random() < 0.4:
            shapes[f"then_{name}"] = [name, "kind" if takes_kind else "draft"]
        ends.append(f"then_{name}" if f"then_{name}" in shapes else name)
    shapes["extra"] = [rng.choice(["input", "draft"])]
    shapes["reply"] = [*ends, "extra", *rng.sample(["draft", "kind"], rng.randrange(3))]
    functions = {name: node(name, parameters) for name, parameters in shapes.items()}
    functions["kind"] = lambda input, draft: input
    flow = declared(**dict(rng.sample(sorted(functions.items()), len(functions))))
    flow.route(after="kind", to=NAMES)(lambda kind: kind)

    chosen = NAMES[seed % 3]
    result = flow.run(chosen)
    expected = [name for name in functions if "do_" not in name or chosen in name]
    assert sorted(course(result).replace("+", " ").split()) == sorted(expected)
    assert result.value["reply"].count("None") == 2


@pytest.mark.parametrize(
    ("verdict", "ran"),
    [
        ("publish", "draft review publish"),
        ("discard", "draft review discard"),
        (END, "draft review"),
    ],
)
def test_a_draft_is_not_published_unless_the_route_says_so(verdict, ran):
    flow = declared(
        draft=lambda input: input,
        review=lambda draft: draft,
        publish=lambda draft: 1,
        discard=lambda draft: 1,
    )
    flow.route(after="review", to=["publish", "discard"])(lambda review: review)
    assert course(flow.run(verdict)) == ran


def test_a_chosen_node_gets_what_it_requires_and_its_siblings_stay_back():
    flow = declared(
        kind=lambda input: input.split(),
        profile=lambda input: "P",
        tier=lambda profile: profile + "T",
        a=lambda input, tier: tier,
        b=lambda input, profile: profile,
    )
    flow.route(after="kind", to=["a", "b"])(lambda kind: kind)
    assert (course(flow.run("a")), flow.run("a").answer) == ("kind+profile tier a", "PT")
    assert course(flow.run("a b")) == "kind+profile tier+b a"
    assert course(flow.run("")) == "kind+profile tier"


def test_a_node_chosen_along_with_one_that_leads_to_it_runs_once():
    flow = declared(kind=lambda input: input.split(), a=lambda kind: 1, b=lambda a=0: 1)
    flow.route(after="kind", to=["a", "b"])(lambda kind: kind)
    assert course(flow.run("b a")) == "kind a b"


def test_in_a_loop_a_requirement_runs_again_only_if_it_is_out_of_date():
    flow = declared(
        draft=lambda draft=0: draft + 1,
        check=lambda draft: 1,
        rules=lambda: 1,
        size=lambda draft: draft,
        edit=lambda size, rules: size,
    )
    flow.route(after="check", to=["edit"])(lambda input: input)
    flow.route(after="edit", to=["draft"])(lambda edit: "draft" if edit < 2 else END)
    assert course(flow.run("edit")) == "draft+rules check+size edit draft check+size edit"


def test_the_branches_of_a_second_route_wait_for_it():
    flow = declared(
        kind=lambda input: input,
        draft=lambda kind: 1,
        other=lambda kind: 1,
        review=lambda draft, verdict: verdict,
        publish=lambda kind, draft: 1,
        discard=lambda input: 1,
    )
    flow.route(after="kind", to=["draft", "other"])(lambda kind: kind)
    flow.route(after="review", to=["publish", "discard"])(lambda review: review)
    assert course(flow.run("draft", verdict="discard")) == "kind draft review discard"
    assert course(flow.run("draft", verdict="publish")) == "kind draft review publish"
    assert course(flow.run("other")) == "kind other"


def test_a_join_gets_the_chosen_branch_and_a_node_that_is_no_branch():
    flow = declared(
        kind=lambda input: input,
        a=lambda kind: 1,
        b=lambda input: 2,
        profile=lambda: 3,
        reply=lambda a, b, profile: [a, b, profile],
    )
    flow.route(after="kind", to=["a", "b"])(lambda kind: kind)
    assert flow.run("a").value["reply"] == [1, None, 3]
    assert flow.run("b").value["reply"] == [None, 2, 3]


def test_the_first_node_added_may_be_a_branch():
    flow = Workflow().add_node("refund", pytest.fail).add_node("tech", lambda state: {})
    flow.node(name="kind")(lambda input: input)
    flow.route(after="kind", to=["refund", "tech"])(lambda kind: kind)
    assert course(flow.run("tech")) == "kind tech"


def test_a_resume_keeps_the_choice_and_what_it_required(tmp_path):
    calls = []

    def build(choices):
        flow = declared(
            kind=lambda: 1,
            profile=lambda: calls.append("profile") or "P",
            a=lambda profile: profile + ask_human("Go?"),
            b=lambda profile: calls.append("b"),
        )
        flow.route(after="kind", to=["a", "b"])(lambda: choices.pop())
        return Runner(flow, store=tmp_path / "runs.db")

    done = build(["b"]).resume(build(["a"]).run(""), "yes")
    assert (done.answer, course(done), calls) == ("Pyes", "kind+profile a", ["profile"])


@pytest.mark.parametrize(("task", "sent"), [("yes", ["Dear Sir to ada"]), ("no", [])])
def test_what_requires_a_branch_is_not_started_by_its_other_inputs(task, sent):
    flow, outbox = Workflow(), []
    flow.node(lambda input: input == "yes", name="check")
    flow.route(after="check", to=["draft", END])(lambda check: "draft" if check else END)
    flow.node(lambda check: "Dear Sir", name="draft")
    flow.node(lambda input: "ada", name="address")
    flow.node(lambda draft, address: outbox.append(f"{draft} to {address}"), name="send")
    flow.node(lambda send, address: outbox.append("logged"), name="log")
    flow.node(lambda address, draft="none": draft, name="output")
    result = flow.run(task)
    assert outbox == sent + ["logged"] * len(sent)
    assert result.answer == ("Dear Sir" if sent else "none")


@pytest.mark.parametrize("pick", ["billing", "faq", "escalate"])
def test_a_join_of_branches_at_several_depths_runs_after_any_of_them(pick):
    flow = Workflow()
    flow.node(lambda input: input, name="kind")
    flow.route(after="kind", to={True: "billing", False: "support"})(lambda kind: kind == "billing")
    flow.node(lambda kind: kind, name="billing")
    flow.node(lambda kind: kind, name="support")
    flow.route(after="support", to=["faq", "escalate"])(lambda support: support)
    flow.node(lambda support: support, name="faq")
    flow.node(lambda support: support, name="escalate")
    flow.node(lambda input: "Ada", name="who")
    flow.node(lambda billing, faq, escalate, who: f"{who}: {billing or faq or escalate}", name="z")
    assert flow.run(pick).answer == f"Ada: {pick}"


def test_a_node_that_no_route_lists_always_runs():
    flow = declared(kind=lambda input: input, do_a=lambda kind: 1, do_audit=lambda input: 1)
    flow.route(after="kind", to=["do_a"])(lambda input: f"do_{input}")
    assert course(flow.run("a")) == "kind+do_audit do_a"
