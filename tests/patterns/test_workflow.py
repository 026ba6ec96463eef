"""A workflow's nodes, state and results."""

import asyncio
import collections
import dataclasses
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest

from brain.patterns import (
    END,
    HITL,
    Agent,
    ConfigError,
    PatternChain,
    PatternResult,
    Runner,
    Workflow,
    tool,
)
from tests.parts import Do, boom, echo_model


def single(step, **options):
    return Workflow(**options).add_node("only", step)


def fork(left, right, **options):
    return (
        Workflow(**options)
        .add_node("left", left)
        .add_node("right", right)
        .set_entry("left", "right")
    )


def test_parameters_are_read_from_the_state_and_values_stored_by_name():
    flow = Workflow()

    @flow.node
    def total(words, /, bonus, scale=2):
        return (len(words) + bonus) * scale

    @flow.node
    async def words(input):
        await asyncio.sleep(0)
        return input.split()

    result = flow.run("a b", bonus=1)
    assert (result.answer, result.stop_reason) == ("6", "done")
    assert result.value == {"input": "a b", "bonus": 1, "words": ["a", "b"], "total": 6}
    assert [row["pattern"] for row in result.metadata["workflow_steps"]] == ["words", "total"]
    assert [span.name for span in result.trace.children] == ["words", "total"]
    assert total([], 1) == 2


def test_a_pattern_reads_its_input_key_and_never_gets_the_state_as_kwargs():
    class Spy(Do):
        def run(self, task, **kwargs):
            return PatternResult(f"{task} {kwargs}")

    flow = Workflow().add_node("spy", Spy(None), input="data")
    assert flow.run(data={"a": 1}).value["spy"] == '{"a": 1} {}'


def test_output_is_the_answer_and_the_state_may_name_the_stop_reason():
    flow = single(lambda state: {"output": 0, "stop_reason": "approved"})
    result = flow.add_node("more", lambda state: {"x": 1}).add_edge("only", "more").run()
    assert (result.answer, result.ok, result.stop_reason) == ("0", True, "approved")


@pytest.mark.parametrize(("given", "reason"), [("rejected", "rejected"), ("suspended", "error")])
def test_a_stop_reason_that_means_no_answer_is_not_ok(given, reason):
    result = single(lambda state: {"stop_reason": given}).run()
    assert (result.ok, result.stop_reason) == (False, reason)


def test_keys_may_be_called_self_or_task():
    flow = single(lambda state: {"task": state["self"] + "!"}).add_edge("only", "both")
    flow.node(name="both")(lambda self, task, **rest: [self, task, rest])
    assert flow.run("x", self="me").value["both"] == ["me", "me!", {"input": "x"}]


def test_a_missing_key_names_the_node_and_the_key():
    flow = Workflow()
    flow.node(name="greet")(lambda user: user)
    assert "'greet' reads 'user'" in flow.run().error
    assert "'ask' reads 'user'" in Workflow().add_node("ask", Agent(), input="user").run().error


def test_ready_nodes_run_side_by_side_each_on_its_own_view():
    @dataclasses.dataclass(frozen=True)
    class Cart:
        items: list

    barrier = threading.Barrier(2, timeout=10)

    def meddle(mark):
        def node(state):
            lists = [state["a"], state["b"][0], state["c"]["k"], state["d"].items]
            for each in lists:
                each.append(mark)
            barrier.wait()
            return {mark: lists}

        return node

    start = {"a": [], "b": ([],), "c": collections.defaultdict(list), "d": Cart([])}
    state = fork(meddle("l"), meddle("r")).run(**start).value
    assert (state["l"], state["r"]) == ([["l"]] * 4, [["r"]] * 4)
    assert start == {"a": [], "b": ([],), "c": {}, "d": Cart([])} == {k: state[k] for k in start}


def test_a_dataframe_stays_the_same_object():
    frame = pytest.importorskip("pandas").DataFrame({"x": [1, 2]})
    result = single(lambda state: {"output": state["table"]}).run(table=frame)
    assert result.value["output"] is frame
    assert result.answer.split() == ["x", "1", "2"]


def test_two_writes_to_one_key_name_both_nodes():
    result = fork(lambda state: {"x": 1}, lambda state: {"x": 2}).run()
    assert not result.ok
    assert "'left' and 'right' both wrote 'x'" in result.error
    assert result.value == {"input": ""}


@pytest.mark.parametrize(
    ("reducer", "start", "left", "right", "merged"),
    [
        ("append", {}, [1], 2, [[1], 2]),
        ("extend", {"x": [0]}, [1], (2,), [0, 1, 2]),
        ("merge_dict", {}, {"a": 1, "b": 1}, {"b": 2}, {"a": 1, "b": 2}),
        ("add", {"x": 10}, 1, 2, 13),
        ("last", {}, 1, 2, 2),
        (max, {}, 5, 2, 5),
    ],
)
def test_reducers_merge_in_the_order_that_nodes_were_added(reducer, start, left, right, merged):
    right_is_done = threading.Event()
    flow = fork(
        lambda state: right_is_done.wait(10) and {"x": left},
        lambda state: right_is_done.set() or {"x": right},
        reducers={"x": reducer},
    )
    assert flow.run(**start).value["x"] == merged


def test_extend_refuses_to_spell_out_a_text():
    result = single(lambda state: {"x": "abc"}, reducers={"x": "extend"}).run()
    assert "reducer for 'x' failed on 'only'" in result.error


@pytest.mark.parametrize(
    "invariant",
    [lambda s: s["n"] < 2, lambda s: "too big" if s["n"] > 1 else None, lambda s: 1 / (2 - s["n"])],
)
def test_invariants_are_checked_after_each_step(invariant):
    flow = single(lambda state: {"n": state["n"] + 1}, invariants=[invariant])
    result = flow.add_edge("only", "only").run(n=0)
    assert (result.ok, result.value["n"]) == (False, 2)
    assert "invariant <lambda> failed after 'only'" in result.error


def test_a_failure_names_its_node_and_ends_the_run():
    flow = fork(lambda state: {}, boom).add_node("next", pytest.fail).add_edge("left", "next")
    result = flow.run()
    assert result.error == "Step 1 (right) raised: boom"
    assert isinstance(result.exception, RuntimeError)


@pytest.mark.parametrize("wrap", [lambda function: function, Do])
def test_a_node_that_overruns_its_timeout_fails(wrap):
    release = threading.Event()
    flow = Workflow().add_node("slow", wrap(lambda _: release.wait(10) and {}), timeout=0.02)
    result = flow.run()
    release.set()
    assert "'slow' timed out after 0.02 seconds" in result.error
    assert Workflow().add_node("quick", Do(str.upper), timeout=10).run("a").value["quick"] == "A"


@tool(approval=True)
def pay(amount):
    return "paid"


@pytest.mark.parametrize(
    "step",
    [
        HITL(),
        pay,
        lambda state: {"x": pay("1")},
        lambda state: HITL().run("a"),
        lambda state: {"x": HITL().run("a").raise_for_error().answer},
    ],
)
def test_a_rejection_in_a_node_is_final(step):
    chain = PatternChain([fork(boom, step), pytest.fail], stop_on_failure=False)
    assert chain.resume(chain.run("a"), "reject").stop_reason == "rejected"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Workflow(max_steps=0), "max_steps"),
        (lambda: Workflow(reducers={"x": "sum"}), "reducer for 'x'"),
        (lambda: Workflow(invariants=[3]), "invariant must be a function"),
        (lambda: Workflow().run(), "no nodes"),
        (lambda: single(dict.copy).add_node("only", boom), "already a node"),
        (lambda: Workflow().add_node(END, boom), "cannot be named"),
        (lambda: Workflow().add_node("a", boom, timeout=-1), "timeout"),
        (lambda: Workflow().add_node("a", boom, input="x"), "input= is for a pattern"),
        (lambda: Workflow().node(Agent()), "add_node"),
        (lambda: single(lambda a, b: {}), "state as its one argument"),
        (lambda: single(Agent), "is a class"),
        (lambda: single(lambda state: "text").run(), "dict of updates"),
    ],
)
def test_a_wrong_set_up_says_what_is_wrong(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


class Doubled(TypedDict):
    input: str


def double(input):
    return input * 2


def test_one_typed_workflow_pickles_and_serves_many_threads():
    flow = Workflow[Doubled]().add_node("ask", Agent(), input="double").add_edge("double", "ask")
    flow.node(double)
    flow.dry_run()
    runner = Runner(pickle.loads(pickle.dumps(flow)), model=echo_model())
    with ThreadPoolExecutor(16) as pool:
        answers = [result.answer for result in pool.map(runner.run, map(str, range(64)))]
    assert answers == [f"<{n}{n}>" for n in range(64)]
