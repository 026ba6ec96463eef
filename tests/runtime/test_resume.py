"""Resuming within one process."""

import asyncio
import dataclasses
import random
import threading
from collections import defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from brain.authoring import PatternResult, StepLog
from brain.errors import ChangedCodeError, ConfigError, RunBusyError, UnknownRunError
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Changed,
    Debate,
    Parallel,
    PatternChain,
    ReActAgent,
    Runner,
    ask_human,
    ask_model,
    current_run,
    once,
    parallel_map,
    tool,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Ask, Calls, Do, boom, echo_model
from tests.stores.victims import wait_for


def test_finished_work_is_not_done_again():
    model, calls, rolls = echo_model(), Calls(), []

    def body(task):
        rolls.append(once(random.random))
        text = PatternChain([calls.step]).run(ask_model(task).text).answer
        return f"{text} {ask_human('Well?', text)}"

    runner = Runner(Do(body), model=model)
    result = runner.resume(runner.run("x"), "fine")
    assert (result.answer, len(model.calls), calls) == ("<x>! fine", 1, ["<x>"])
    assert rolls[0] == rolls[1]


def test_changing_a_value_does_not_change_the_record():
    def body(task):
        items, result = once(list), PatternChain([str.upper]).run(task)
        items.append(1)
        result.answer += "!"
        ask_human("Go on?")
        return f"{items} {result.answer}"

    pattern = Do(body)
    assert pattern.resume(pattern.run("x"), "yes").answer == "[1] X!"


@dataclasses.dataclass
class Order:
    items: list


@pytest.mark.parametrize(
    "source",
    ["once", "callback", "decision", "tool", "child", "step", "grandchild", "results", "metadata"],
)
@pytest.mark.parametrize(
    ("make", "items_of"),
    [
        (lambda: Order([]), lambda order: order.items),
        (lambda: ([], 2), lambda pair: pair[0]),
        (lambda: {"a": []}, lambda groups: groups["a"]),
        (lambda: defaultdict(list, a=[]), lambda groups: groups["a"]),
    ],
)
def test_changing_a_list_inside_a_value_does_not_change_the_record(source, make, items_of):
    def body(task):
        decision = ask_human("Which?")
        child = PatternChain([lambda task: PatternResult("made", value=make())])
        value = {
            "once": lambda: once(make),
            "callback": lambda: StepLog("steps").call(make),
            "decision": lambda: decision,
            "tool": lambda: tool(make, name="make")(),
            "child": lambda: child.run(task).value,
            "step": lambda: StepLog("steps").need(child, task).value,
            "grandchild": lambda: (
                PatternChain([child, str]).run(task).children[0].children[0].value
            ),
            "results": lambda: (
                (steps := StepLog("steps")).need(child, task) and steps.results[0].value
            ),
            "metadata": lambda: (
                Do(lambda _: PatternResult(metadata={"a": make()})).run(task).metadata["a"]
            ),
        }[source]()
        items_of(value).append(1)
        ask_human("Go on?")
        ask_human("Sure?")
        return str(items_of(value))

    pattern = Do(body)
    result = pattern.run("x")
    for decision in make(), "yes", "yes":
        result = pattern.resume(result, decision)
    assert result.answer == "[1]"


def test_once_may_give_a_container_that_cannot_be_copied():
    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError("It is frozen.")

    pattern = Do(lambda task: f"{once(Frozen, a=[1])} {ask_human('Go on?')}")
    assert pattern.resume(pattern.run("x"), "yes").answer == "{'a': [1]} yes"


def test_a_recorded_exception_is_raised_again():
    calls = Calls()

    def body(task):
        try:
            once(lambda: boom(calls.step(task)))
        except RuntimeError as error:
            return f"{error} {ask_human('Go on?')}"

    pattern = Do(body)
    assert (pattern.resume(pattern.run("x"), "yes").answer, calls) == ("boom yes", ["x"])


def test_resuming_twice_has_its_effect_once():
    calls = Calls()
    chain = PatternChain([HITL(), calls.step])
    paused = chain.run("x")
    assert chain.resume(paused, "approve") == chain.resume(paused, "approve")
    assert (calls, paused.suspended) == (["x"], True)
    with pytest.raises(ValueError, match="already decided"):
        chain.resume(paused, "reject")


def test_a_second_thread_cannot_resume_at_the_same_time():
    entered, leave = threading.Event(), threading.Event()
    chain = PatternChain([HITL(), Do(lambda task: (entered.set(), leave.wait(30)))])
    paused = chain.run("x")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(chain.resume, paused, "approve")
        entered.wait(30)
        with pytest.raises(RunBusyError):
            chain.resume(paused, "approve")
        leave.set()
    assert first.result().ok


def test_a_runner_finds_a_paused_run_by_its_id():
    runner = Runner(HITL())
    runner.run("x", run_id="ticket-7")
    assert runner.resume("ticket-7", "approve").answer == "x"
    with pytest.raises(UnknownRunError, match="ticket-8"):
        runner.resume("ticket-8", "approve")


def test_a_runner_can_take_over_a_run_but_not_be_left_out():
    chain = PatternChain([HITL(), Ask()])
    assert Runner(chain, model=echo_model()).resume(chain.run("x"), "approve").answer == "<x>"
    with pytest.raises(ConfigError, match="started by a Runner"):
        chain.resume(Runner(chain, budget=Budget(usd=1)).run("x"), "approve")


def test_context_and_idempotency_key_are_the_same_after_a_resume():
    seen = []

    def body(task):
        seen.append((current_run().idempotency_key, current_run().context))
        return ask_human("Go on?")

    runner = Runner(PatternChain([Do(body), Do(body)]))
    runner.resume(runner.run("x", context="ada"), "yes")
    assert seen[0] == seen[1] != seen[2]
    assert seen[2][1] == "ada"


def test_children_in_a_thread_pool_resume_in_any_order():
    model, order = echo_model(), list("abcdef")

    def body(task):
        with ThreadPoolExecutor(3) as pool:
            answers = sorted(result.answer for result in pool.map(Ask().run, order))
        order.reverse()
        return "".join(answers) + ask_human("Go on?")

    runner = Runner(Do(body), model=model)
    assert runner.resume(runner.run("x"), "!").answer == "<a><b><c><d><e><f>!"
    assert len(model.calls) == 6


def test_a_failure_stays_one_unless_it_is_retried():
    model, calls = ScriptedModel(["one", OSError("down"), "two"]), Calls()
    runner = Runner(PatternChain([calls.step, Ask(2)]), model=model)
    failed = runner.resume(runner.run("x"))
    assert (failed.ok, len(model.calls)) == (False, 2)
    done = runner.resume(failed, retry_failed=True)
    assert (done.answer, done.usage.model_calls, calls) == ("two", 3, ["x"])


def test_retrying_failures_runs_only_the_failed_branches():
    calls, model = Calls(), ScriptedModel([OSError("down"), "up"])
    runner = Runner(Parallel([Agent(), calls.step]), model=model)
    assert runner.resume(runner.run("x"), retry_failed=True).ok
    assert calls == ["x"]


def test_retrying_leaves_a_failure_that_the_model_was_already_told_of():
    calls = Calls()
    model = ScriptedModel([ToolCall("pay", {"task": "5"}), OSError("down"), "It failed."])
    runner = Runner(ReActAgent({"pay": lambda task: boom(calls.step(task))}), model=model)
    assert runner.resume(runner.run("x"), retry_failed=True).answer == "It failed."
    assert calls == ["5"]


def test_a_rejection_is_not_retried():
    runner = Runner(PatternChain([HITL(), str.upper]))
    rejected = runner.resume(runner.run("x"), "reject")
    assert runner.resume(rejected, retry_failed=True).stop_reason == "rejected"


def test_edited_prompts_do_not_strand_a_run():
    def build(words, model):
        debate = Debate([Agent(words), HITL(str.lower)], prompt=words + " {others}")
        return Runner(PatternChain([Do(lambda task: ask_model(words).text), debate]), model=model)

    model = ScriptedModel(["a", "b", "c"])
    first = build("Old", model)
    paused = first.resume(first.run("x"), "approve")
    assert build("New", model).resume(paused, "approve").answer == "c"
    assert len(model.calls) == 3


@pytest.mark.parametrize(
    ("changed", "where"),
    [
        (lambda pay: (once(pay, "first"), Ask().run("a")), "reaches once.step. .* has .*'Ask'"),
        (lambda pay: (Ask().run("b"), once(pay, "x")), "'Ask' with 'b' .* 'Ask' with 'a'"),
        (lambda pay: (Ask().run("a"), once(pay, "x")), "has the human step"),
        (lambda pay: parallel_map(lambda n: once(pay, n), "ab"), "parallel branches"),
        (lambda pay: Ask().run("a"), "ends before the human step"),
    ],
)
def test_another_course_stops_before_any_new_effect_and_says_where(changed, where):
    pay = Calls()

    def build(body):
        return Runner(PatternChain([Do(lambda t: body(pay.step)), pay.step]), model=echo_model())

    original = build(lambda pay: (Ask().run("a"), ask_human("Pay?")) and "paid")
    stopped = build(changed).resume(original.run("x"), "yes")
    assert (stopped.stop_reason, pay) == ("error", [])
    with pytest.raises(ChangedCodeError, match=f"In Runner > PatternChain > Do, .*{where}"):
        raise stopped.exception
    assert original.resume(stopped).answer == "paid!"


def test_once_may_change_a_list_that_it_is_given():
    ledger = []
    pattern = Do(lambda task: (once(list.append, ledger, 10), ask_human("Go on?")))
    assert pattern.resume(pattern.run("x"), "yes").ok and ledger == [10]


def test_a_removed_model_call_does_not_give_its_reply_to_the_next():
    def runner(*prompts):
        body = Do(lambda task: [ask_model(prompt).text for prompt in prompts][-1] + ask_human("?"))
        return Runner(body, model=echo_model())

    assert runner("draft").resume(runner("sort", "draft").run("x"), "!").answer == "<draft>!"


def test_a_sibling_that_gather_cancelled_at_a_pause_is_run_on_resume():
    naps = [3600]

    async def both(task):
        slow = Do(lambda task: (naps and current_run().sleep(naps.pop())) or "rested")
        late = Do(lambda task: wait_for(lambda: not naps) or ask_human("Go on?"))
        return " ".join(map(str, await asyncio.gather(late.arun(task), slow.arun(task))))

    runner = Runner(both)
    paused = runner.run("x")
    wait_for(lambda: all(span.error for span in paused.trace.walk()))
    assert runner.resume(paused, "yes").answer == "yes rested"


def test_running_a_waiting_id_again_goes_on_with_it():
    calls = Calls()
    runner = Runner(PatternChain([calls.step, HITL()]))
    assert runner.run("x", run_id="r").pending == runner.run("x", run_id="r").pending
    assert calls == ["x"]
    with pytest.raises(ConfigError, match="another task"):
        runner.run("y", run_id="r")


def test_an_approval_binds_to_bytes_and_not_to_addresses():
    class Order:
        def __init__(self):
            self.lines = [object()]

    def runner(data):
        send = tool(lambda data, order: "sent", name="send", approval=True)
        return Runner(Do(lambda task: send(data, Order())))

    assert runner(b"\0pay 9999").resume(runner(b"\0pay 0010").run("x"), "approve").suspended
    assert runner(b"\0pay 0010").resume(runner(b"\0pay 0010").run("x"), "approve").ok


def test_a_thread_that_has_lost_the_run_cannot_skip_an_approval():
    paid = Calls()

    def body(task):
        with ThreadPoolExecutor(1) as pool:
            return list(pool.map(tool(paid.step, approval=True), "a"))

    with pytest.raises(ConfigError, match="parallel_map"):
        Do(body).run("x")
    assert paid == []


@pytest.mark.parametrize("source", ["tool", "child"])
def test_a_record_that_holds_a_lock_is_the_same_object_after_a_resume(source):
    @dataclasses.dataclass
    class Job:
        lock: object = dataclasses.field(default_factory=threading.Lock)

    job, seen = Job(), []
    child = PatternChain([lambda task: PatternResult("made", value=job)])
    begin = tool(lambda: job, name="begin")

    def body(task):
        seen.append(begin() if source == "tool" else child.run(task).value)
        return ask_human("Go on?")

    pattern = Do(body)
    pattern.resume(pattern.run("x"), "yes")
    assert [each is job for each in seen] == [True, True]


def test_once_may_give_a_value_whose_parts_are_shared_many_times_over():
    def make():
        orders = [Order([])]
        for _ in range(100):
            orders.append(Order([orders[-1], orders[-1]]))
        return orders[-1]

    pattern = Do(lambda task: f"{len(once(make).items)} {ask_human('Go on?')}")
    assert pattern.resume(pattern.run("x"), "yes").answer == "2 yes"


@dataclasses.dataclass
class Row:
    status: str = "new"


@pytest.mark.parametrize("source", ["once", "tool", "callback", "child", "grandchild"])
def test_a_write_after_a_resume_reaches_the_original_record(source):
    rows = [Row(), Row(), Row()]
    child = PatternChain([lambda task: PatternResult("found", value=rows)])
    find = {
        "once": lambda: once(rows.copy),
        "tool": tool(lambda: rows, name="find"),
        "callback": lambda: StepLog("steps").call(rows.copy),
        "child": lambda: child.run("x").value,
        "grandchild": lambda: child.run("x").children[0].value,
    }[source]

    def body(task):
        for row in find():
            row.status += ask_human("What now?")
        return "done"

    pattern = Do(body)
    result = pattern.run("x")
    for decision in "abc":
        result = pattern.resume(result, decision)
    assert [row.status for row in rows] == ["newa", "newb", "newc"]


def test_a_constant_is_itself_after_a_resume():
    nothing = namedtuple("Found", "tags row")({"a"}, Row())
    pattern = Do(lambda task: f"{tool(lambda: nothing, name='f')() is nothing} {ask_human('?')}")
    assert pattern.resume(pattern.run("x"), "yes").answer == "True yes"


def test_results_and_need_give_one_record_before_and_after_a_resume():
    def body(task):
        steps = StepLog("steps")
        steps.need(lambda _: PatternResult("made", value=Order([])), task).value.items.append(1)
        seen.append([*steps.results[0].value.items])
        return ask_human("Go on?")

    seen, pattern = [], Do(body)
    pattern.resume(pattern.run("x"), "yes")
    assert seen == [[1], [1]]


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_inner_patterns_change_never_shows_in_its_children(is_stored, tmp_path):
    def inner(task):
        make = Do(lambda _: PatternResult("made", value=Order(["tea"])))
        make.run(task).value.items.append("milk")
        return "done"

    def outer(task):
        seen.append(Do(inner).run(task).children[0].value.items)
        return ask_human("Go on?")

    seen, runner = [], Runner(Do(outer), store=tmp_path / "runs.db" if is_stored else None)
    assert runner.resume(runner.run("x"), "yes").ok and seen == [["tea"], ["tea"]]


def test_a_record_in_both_the_value_and_the_metadata_stays_one():
    def body(task):
        row = Row()
        result = Do(lambda _: PatternResult(value=row, metadata={"row": row})).run(task)
        result.value.status += "!"
        return result.metadata["row"].status + ask_human("Go on?")

    pattern = Do(body)
    assert pattern.resume(pattern.run("x"), "?").answer == "new!?"


def test_a_record_beside_a_lock_is_not_changed_twice():
    def body(task):
        order, own = once(lambda: (Order([]), lock))
        order.items.append(own is lock)
        return ask_human("Go on?") + str(order.items)

    lock, pattern = threading.Lock(), Do(body)
    assert pattern.resume(pattern.run("x"), "").answer == "[True]"


def test_a_model_that_iterates_in_its_own_way_may_be_a_steps_value():
    class Numbers(pydantic.RootModel[list[int]]):
        def __iter__(self):
            return iter(self.root)

    pattern = Do(lambda task: f"{sum(once(Numbers, [1, 2]))}{ask_human('Go on?')}")
    assert pattern.resume(pattern.run("x"), "!").answer == "3!"


def test_a_step_that_was_dropped_gives_the_value_of_its_own_task():
    def passes_on(task):
        return StepLog("steps").need(Changed("no check", None, str), task).value.status

    pattern = Do(lambda task: " ".join(Do(passes_on).run(Row(each)).answer for each in "ab"))
    assert pattern.run("x").answer == "a b"


def test_a_childs_value_and_metadata_may_be_dicts_that_all_refer_to_each_other():
    nodes = [{} for _ in range(30)]
    for node in nodes:
        node.update(enumerate(nodes))

    def body(task):
        result = Do(lambda _: PatternResult(value=nodes, metadata={"nodes": nodes})).run(task)
        return ask_human("Go on?") + str(result.value[1][2] is result.value[2])

    pattern = Do(body)
    assert pattern.resume(pattern.run("x"), "").answer == "True"


def test_a_record_that_is_also_a_list_may_be_a_steps_value():
    @dataclasses.dataclass
    class Cart(list):
        owner: str = "ada"

    def make():
        (cart := Cart()).append(["tea"])
        return cart

    pattern = Do(lambda task: f"{once(make)[0]}{ask_human('Go on?')}")
    assert pattern.resume(pattern.run("x"), "!").answer == "['tea']!"
