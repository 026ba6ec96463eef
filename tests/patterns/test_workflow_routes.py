"""A route without `to=` runs the branches that it chose, and no others."""

import enum
import functools
import random

import pytest

from brain.patterns import END, ConfigError, Runner, Workflow, ask_human
from tests.patterns.test_workflow_graph import course, declared


class Kind(enum.StrEnum):
    A = "do_a"
    B = "do_b"
    C = "do_c"


A, B, C = NAMES = ["do_a", "do_b", "do_c"]
TABLE = {"a": A, "b": B, "c": C}
ODD = [A, B]
STRICT = False


def decide(letter):
    return A if letter == "a" else B if letter == "b" else C


def guarded(input):
    try:
        return {"a": "do_a", "b": "do_b"}[input]
    except KeyError:
        return C


def searched(input):
    for letter in input:
        if letter == "a":
            return "do_a"
    if input == "b":
        return "do_b"
    return "do_c"


async def later(input):
    return decide(input)


def appended(input):
    names = [A] if input == "a" else []
    names.extend([TABLE[input]] if input != "a" else [])
    return names


def redirected(function):
    @functools.wraps(function)
    def wrapper(input):
        return C if input == "c" else function(input=input)

    return wrapper


# For the input "a", "b" or "c", `kind` is "do_a", "do_b" or "do_c", and each route chooses that.
SPELLED = {
    "literals": lambda input: "do_a" if input == "a" else "do_b" if input == "b" else "do_c",
    "enum": lambda input: Kind.A if input == "a" else Kind.B.value if input == "b" else Kind.C,
    "enum call": lambda kind: Kind(kind),
    "helper": lambda input: decide(input.lower()),
    "table": lambda input: TABLE[input.strip()],
    "inline table": lambda input: {"a": A, "b": B}.get(input, "do_c"),
    "table or default": lambda input: {"a": A, "b": B}.get(input) or "do_c",
    "f-string": lambda input: f"do_{input}",
    "in a tuple": lambda kind: kind if kind in ("do_a", "do_b") else "do_c",
    "not in a set": lambda kind: "do_c" if kind not in {"do_a", "do_b"} else kind,
    "lists": lambda input: [A] if input == "a" else ["do_b"] if input == "b" else (C,),
    "statements": searched,
    "async": later,
}
COMPUTED = {
    "the node's value": lambda kind: kind,
    "in a list": lambda kind: kind if kind in ODD else "do_c",
    "two literals and a value": lambda kind: A if kind == A else B if kind == B else kind.lower(),
    "handler": guarded,
    "sum": lambda input: "do_" + input,
    "comprehension": lambda kind: [name for name in NAMES if name == kind],
    "changed list": appended,
    "wrapped": redirected(lambda input: A if input == "a" else B),
    "partial": functools.partial(lambda prefix, /, input: prefix + input, "do_"),
}
ROUTES = SPELLED | COMPUTED


def node(name, parameters):
    """A function of these parameters, whose value shows all that it was given."""
    listed = ", ".join(parameters)
    return eval(f"lambda {listed}: {name!r} + str([{listed}])")


def random_flow(seed, style, to):
    rng = random.Random(seed)
    spelled, takes_kind = style in SPELLED, rng.random() < 0.5
    shapes = {"draft": ["input"], "profile": [rng.choice(["input", "draft"])], "tier": ["profile"]}
    ends = []
    for name in NAMES:
        takes_kind = rng.random() < 0.5 if spelled else takes_kind
        shapes[name] = ["kind"] if takes_kind else rng.sample(["input", "draft"], rng.randrange(3))
        shapes[name] += rng.sample(["profile", "tier"], rng.randrange(3))
        if rng.random() < 0.4:
            shapes[f"then_{name}"] = [name, "kind" if takes_kind else "draft"]
        ends.append(f"then_{name}" if f"then_{name}" in shapes else name)
    shapes["reply"] = ends + rng.sample(["draft", "kind"], rng.randrange(3))
    if spelled:
        shapes["extra"] = [rng.choice(["input", "draft"])]
        shapes["reply"].append("extra")
    functions = {name: node(name, parameters) for name, parameters in shapes.items()}
    functions["kind"] = lambda input, draft: "do_" + input
    flow = declared(**dict(rng.sample(sorted(functions.items()), len(functions))))
    flow.route(after="kind", to=to)(ROUTES[style])
    return flow


@pytest.mark.parametrize("style", ROUTES)
def test_any_route_runs_what_it_would_with_its_branches_listed(style):
    for seed in range(6):
        flow, listed = (random_flow(f"{style}{seed}", style, to) for to in (None, NAMES))
        letter = "abc"[seed % 3]
        result, expected = flow.run(letter), listed.run(letter)
        ran = course(result).replace("+", " ").split()
        assert result.value["reply"] == expected.value["reply"]
        assert (len(ran), set(ran) & set(NAMES)) == (len(set(ran)), {TABLE[letter]})
        assert result.value.items() <= expected.value.items()
        assert expected.value.keys() - result.value.keys() <= {"profile", "tier"}
        assert style in COMPUTED or course(result) == course(expected)


def editorial(route):
    flow = declared(
        draft=lambda input: input,
        review=lambda draft: draft,
        publish=lambda draft: 1,
        discard=lambda draft: 1,
    )
    flow.route(after="review")(route)
    return flow


@pytest.mark.parametrize(
    ("route", "ran"),
    [
        (lambda review: review, "draft review discard"),
        (
            lambda review: review if review in ("publish", "discard") else END,
            "draft review discard",
        ),
        (lambda review: review if review == "publish" else END, "draft review"),
        (lambda: "discard", "draft review discard"),
        (lambda: END, "draft review"),
        (
            lambda review: "publish" if STRICT else "discard" if review else END,
            "draft review discard",
        ),
    ],
)
def test_a_draft_is_not_published_unless_the_route_says_so(route, ran):
    result = editorial(route).run("discard")
    assert "publish" not in result.value
    assert course(result) == ran


def test_a_route_that_ends_the_run_publishes_nothing():
    flow = declared(draft=lambda input: input, review=lambda draft: draft, publish=lambda draft: 1)
    flow.route(after="review")(lambda review: review if review in ("publish",) else END)
    assert course(flow.run("no")) == "draft review"
    assert course(flow.run("publish")) == "draft review publish"


def test_a_chosen_node_gets_what_it_requires_and_its_siblings_stay_back():
    flow = declared(
        kind=lambda input: input.split(),
        profile=lambda input: "P",
        tier=lambda profile: profile + "T",
        a=lambda input, tier: tier,
        b=lambda input, profile: profile,
    )
    flow.route(after="kind")(lambda kind: kind)
    assert (course(flow.run("a")), flow.run("a").answer) == ("kind profile tier a", "PT")
    assert course(flow.run("a b")) == "kind profile tier+b a"
    assert course(flow.run("")) == "kind"


def test_a_node_chosen_along_with_one_that_leads_to_it_runs_once():
    flow = declared(kind=lambda input: input.split(), a=lambda kind: 1, b=lambda a=0: 1)
    flow.route(after="kind")(lambda kind: kind)
    assert course(flow.run("b a")) == "kind a b"


def test_in_a_loop_a_requirement_runs_again_only_if_it_is_out_of_date():
    flow = declared(
        draft=lambda draft=0: draft + 1,
        check=lambda draft: 1,
        rules=lambda: 1,
        size=lambda draft: draft,
        edit=lambda size, rules: size,
    )
    flow.route(after="check")(lambda input: input)
    flow.route(after="edit")(lambda edit: "draft" if edit < 2 else END)
    assert course(flow.run("edit")) == "draft check rules+size edit draft check size edit"


@pytest.mark.parametrize("to", [None, ["publish", "discard"]])
def test_the_branches_of_a_second_route_wait_for_it(to):
    flow = declared(
        kind=lambda input: input,
        draft=lambda kind: 1,
        other=lambda kind: 1,
        review=lambda draft, verdict: verdict,
        publish=lambda kind, draft: 1,
        discard=lambda input: 1,
    )
    flow.route(after="kind")(lambda kind: kind)
    flow.route(after="review", to=to)(lambda review: review)
    assert course(flow.run("draft", verdict="discard")) == "kind draft review discard"
    assert course(flow.run("draft", verdict="publish")) == "kind draft review publish"
    assert course(flow.run("other")) == "kind other"


def test_a_route_may_pass_on_what_its_node_spells_out():
    flow = declared(
        kind=lambda input: "a" if input else "b",
        a=lambda kind: 1,
        b=lambda input: 2,
        profile=lambda: 3,
        reply=lambda a, b, profile: [a, b, profile],
    )
    flow.route(after="kind")(lambda kind: kind)
    assert (flow.run("x").value["reply"], flow.run("").value["reply"]) == (
        [1, None, 3],
        [None, 2, 3],
    )


def test_a_join_of_a_branch_and_what_may_be_one_asks_for_the_branches():
    flow = declared(
        kind=lambda input: pytest.fail("ran") or input,
        a=lambda kind: 1,
        b=lambda input: 1,
        reply=lambda a, b: 1,
    )
    flow.route(after="kind")(lambda kind: kind)
    with pytest.raises(ConfigError, match=r"'reply' needs 'b'.*to=\["):
        flow.run("a")


def test_the_first_node_added_may_be_a_branch():
    flow = Workflow().add_node("refund", pytest.fail).add_node("tech", lambda state: {})
    flow.node(name="kind")(lambda input: input)
    flow.route(after="kind")(lambda kind: kind)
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
        flow.route(after="kind")(lambda: choices.pop())
        return Runner(flow, store=tmp_path / "runs.db")

    done = build(["b"]).resume(build(["a"]).run(""), "yes")
    assert (done.answer, course(done), calls) == ("Pyes", "kind profile a", ["profile"])


@pytest.mark.parametrize(("task", "sent"), [("yes", ["Dear Sir to ada"]), ("no", [])])
@pytest.mark.parametrize("to", [None, ["draft", END]])
def test_what_requires_a_branch_is_not_started_by_its_other_inputs(task, sent, to):
    flow, outbox = Workflow(), []
    flow.node(lambda input: input == "yes", name="check")
    flow.route(after="check", to=to)(lambda check: "draft" if check else END)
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
    flow.route(after="kind")(lambda kind: "billing" if kind == "billing" else "support")
    flow.node(lambda kind: kind, name="billing")
    flow.node(lambda kind: kind, name="support")
    flow.route(after="support")(lambda support: "faq" if support == "faq" else "escalate")
    flow.node(lambda support: support, name="faq")
    flow.node(lambda support: support, name="escalate")
    flow.node(lambda input: "Ada", name="who")
    flow.node(lambda billing, faq, escalate, who: f"{who}: {billing or faq or escalate}", name="z")
    assert flow.run(pick).answer == f"Ada: {pick}"


def from_a_local_table(input):
    table = {"a": "do_a", "b": "do_b"}
    return table[input]


@pytest.mark.parametrize(
    ("choose", "to", "skipped"),
    [
        (from_a_local_table, None, True),
        (lambda input: f"do_{input}", None, True),
        (lambda input: {"a": "do_a", "b": "do_b"}[input], None, False),
        (from_a_local_table, [A, B], False),
    ],
)
def test_a_guess_that_skips_a_node_asks_for_to(choose, to, skipped, caplog):
    flow = Workflow()
    flow.node(name="kind")(lambda input: input)
    flow.route(after="kind", to=to)(choose)
    for name in (A, B):
        flow.node(name=name)(lambda kind: kind)
    flow.node(name="do_audit")(lambda input: input)
    assert ("do_audit" not in flow.run("a").value) == skipped
    assert ("['do_audit'] did not run" in caplog.text and "to=" in caplog.text) == skipped
