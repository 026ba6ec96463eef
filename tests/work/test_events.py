"""`wait_for` and `send`."""

import dataclasses
import threading
import time

import pytest

from brain.errors import ConfigError, UnknownRunError
from brain.patterns import (
    HITL,
    Attachment,
    Budget,
    Loop,
    Map,
    Parallel,
    PatternChain,
    Race,
    ReActAgent,
    Retry,
    Runner,
    Saga,
    current_run,
    tool,
    wait_for,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Ask, Calls, Do
from tests.pictures import PDF
from tests.work.parts import DAY, info, nap, paid, started, worked


@dataclasses.dataclass
class Payment:
    amount: int
    receipt: Attachment


def in_time(task):
    return wait_for("paid", timeout=DAY, default="late")


def test_a_run_waits_for_an_event_and_a_worker_goes_on_with_it(store):
    runner = started(paid, store)
    waiting = runner.store.load("r")
    assert (waiting.suspended, waiting.pending) == (True, [])
    assert (waiting.error, runner.store.due()) == ("Waiting for the event 'paid'.", [])
    runner.send("r", "paid", 40)
    assert runner.store.due() == ["r"]
    assert (worked(runner).answer, runner.store.due()) == ("x paid 40", [])
    assert [(e["event"], e["name"], e["value"]) for e in runner.store.audit("r")] == [
        ("sent", "paid", 40)
    ]


def test_events_that_come_early_are_each_taken_once_and_in_order(store):
    runner = Runner(Loop([paid, HITL()], max_iterations=3), store=store)
    runner.start("x", run_id="r")
    for name, value in ("paid", 1), ("other", 0), ("paid", 2), ("paid", 2):
        runner.send("r", name, value)
    while question := worked(runner).waiting_for:
        runner.answer("r", {question["id"]: "approve"})
    assert worked(runner).answer == "x paid 1 paid 2 paid 2"


def test_an_event_that_comes_while_the_run_works_is_kept(store):
    runner = Runner(PatternChain([lambda task: runner.send("r", "paid", 7) or task, paid]))
    runner.store = store
    assert runner.run("x", run_id="r").answer == "x paid 7"


def test_an_event_that_comes_as_the_run_is_pausing_wakes_it(store):
    def send(event):
        if event.kind == "paused":
            runner.send("r", "paid", 7)

    runner = Runner(paid, store=store, on_event=send)
    assert runner.run("x", run_id="r").suspended
    assert worked(runner).answer == "x paid 7"


def test_a_typed_value_comes_back_whole(store):
    got, payment = [], Payment(40, Attachment(PDF, name="receipt.pdf"))
    runner = started(Do(lambda task: got.append(wait_for("paid"))), store)
    runner.send("r", "paid", payment)
    assert worked(runner).ok and got == [payment]


def test_without_a_store_an_event_is_kept_for_a_resume():
    runner = Runner(paid)
    assert runner.run("x", run_id="r").suspended
    runner.send("r", "paid", 40)
    assert runner.resume("r").answer == "x paid 40"


def test_a_timeout_gives_the_default_on_time(store, clock):
    runner = started(in_time, store)
    clock.shift(DAY - 60)
    assert runner.store.due() == []
    clock.shift(60)
    assert worked(runner).answer == "late"


def test_with_no_default_a_timeout_raises_and_a_retry_waits_again(store, clock):
    runner = started(lambda task: wait_for("paid", timeout=DAY), store)
    clock.shift(DAY)
    assert isinstance(worked(runner).exception, TimeoutError)
    assert runner.resume("r", retry_failed=True).suspended
    runner.send("r", "paid", "at last")
    assert worked(runner).answer == "at last"


@pytest.mark.parametrize(("sent_after", "answer"), [(DAY / 2, "40"), (2 * DAY, "late paid 40")])
def test_what_came_first_counts_however_late_the_worker_is(store, clock, sent_after, answer):
    runner = started(Do(lambda t: paid(got) if (got := in_time(t)) == "late" else got), store)
    clock.shift(sent_after)
    runner.send("r", "paid", 40)
    clock.shift(3 * DAY)
    assert worked(runner).answer == answer


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("sent_after", "answer"), [(DAY / 2, "x paid 1"), (2 * DAY, "slept")])
def test_a_race_between_an_event_and_a_timer(store, clock, order, sent_after, answer):
    runner = started(Race([paid, nap][::order]), store)
    assert info(runner).status == "suspended"
    clock.shift(sent_after)
    runner.send("r", "paid", 1)
    clock.shift(3 * DAY)
    assert (worked(runner).answer, runner.store.due()) == (answer, [])


def test_a_timer_beats_a_rival_that_is_still_at_work(store):
    def slow(task):
        while True:
            current_run().sleep(0.05)

    runner = started(Race([slow, lambda task: current_run().sleep(1.2) or "too slow"]), store)
    assert runner.store.load("r").answer == "too slow"


def test_an_event_beats_a_rival_that_sleeps_in_its_thread(store):
    runner = Runner(Race([paid, nap]), store=store)
    threading.Timer(0.7, runner.send, ["r", "paid", 1]).start()
    assert runner.run("x", run_id="r").answer == "x paid 1"


def test_a_loser_leaves_its_event_for_a_later_wait(store):
    def taking(name):
        return name, lambda task: (task + wait_for(name), time.sleep(0.02))[0]

    runner = Runner(Loop(Race([taking("a"), taking("b")]), max_iterations=4), store=store)
    runner.start("x", run_id="r")
    for name, value in ("a", "1"), ("b", "2"), ("a", "3"), ("b", "4"):
        runner.send("r", name, value)
    assert sorted(worked(runner).answer) == [*"1234x"]


def test_another_try_gets_the_same_event(store):
    model = ScriptedModel([RuntimeError("down"), "shipped"])
    runner = started(Retry(PatternChain([paid, Ask()]), backoff=0), store, model=model)
    runner.send("r", "paid", 40)
    assert worked(runner).ok and [call[-1].text for call in model.calls] == ["x paid 40"] * 2


def test_each_branch_takes_one_event(store):
    runner = started(Map(paid, split=str.split), store, "a b c")
    for value in 1, 2, 3:
        assert not worked(runner).ok
        runner.send("r", "paid", value)
    assert sorted(row["answer"][-1] for row in worked(runner).metadata["map_steps"]) == [*"123"]


def test_an_agents_tool_may_wait(store):
    model = ScriptedModel([ToolCall("paid", {"task": "a"}), "Done."])
    runner = started(ReActAgent([paid], model=model), store)
    runner.send("r", "paid", 40)
    assert worked(runner).ok and model.calls[-1][-1].text == "a paid 40"


def test_a_saga_is_undone_when_its_wait_times_out(store, clock):
    undone = []
    book = tool(Calls().step, undo=lambda result, task: undone.append(result))
    runner = started(Saga(PatternChain([book, lambda t: wait_for("paid", timeout=DAY)])), store)
    assert undone == []
    clock.shift(DAY)
    assert not worked(runner).ok and undone == ["x!"]


def test_a_worker_undoes_a_cancelled_saga(store):
    undone = []
    book = tool(Calls().step, undo=lambda result, task: undone.append(result))
    runner = started(Saga(PatternChain([book, paid])), store)
    runner.store.cancel("r")
    assert (worked(runner).stop_reason, undone) == ("cancelled", ["x!"])
    assert (runner.store.due(), runner.store.prune(0)) == ([], 1)


def test_a_fork_keeps_the_events_that_were_taken_and_waits_for_its_own(store):
    runner = started(Loop(paid, max_iterations=2), store)
    for value in 1, 2:
        runner.send("r", "paid", value)
    second = worked(runner).children[0].children[1].trace
    assert runner.fork("r", second, "f").suspended
    runner.send("f", "paid", 3)
    assert worked(runner, "f").answer == "x paid 1 paid 3"


def test_an_event_that_cannot_be_kept_is_refused_and_the_run_still_waits(store):
    runner = started(Parallel([paid]), store)
    with pytest.raises(UnknownRunError, match="no run 'other'"):
        runner.send("other", "paid", 1)
    with pytest.raises(TypeError, match="cannot keep the event 'paid'"):
        runner.send("r", "paid", {"lock": threading.Lock()})
    with pytest.raises(ConfigError, match="name is empty"):
        runner.send("r", "", 1)
    assert runner.store.due() == runner.store.audit("r") == []
    runner.send("r", "paid", 1)
    assert worked(runner).ok
    with pytest.raises(ConfigError, match="is over, so it cannot take the event 'paid'"):
        runner.send("r", "paid", 2)


def test_a_run_takes_a_thousand_events_and_no_more(postgres):
    runner = started(Do(lambda t: sum(wait_for("n") for _ in range(1000))), postgres.new_database())
    for _ in range(1000):
        runner.send("r", "n", 1)
    with pytest.raises(ConfigError, match="1,000 events"):
        runner.send("r", "n", 1)
    assert worked(runner).answer == "1000"


def test_a_wrong_wait_is_explained():
    with pytest.raises(ConfigError, match="inside a pattern"):
        wait_for("paid")
    with pytest.raises(ConfigError, match="Give timeout= too"):
        Do(lambda task: wait_for("paid", default=0)).run("x")


def test_a_waiting_result_is_not_shown_as_a_failure():
    html = Runner(Parallel([tool(paid), str.upper])).run("x")._repr_html_()
    assert "bp-waiting" in html.partition("</style>")[2]
    assert "bp-failed" not in html.partition("</style>")[2]


def test_a_race_is_won_by_the_earlier_of_two_events_that_were_sent_before_it(store):
    race = Race([(name, lambda task, name=name: task + wait_for(name)) for name in "ab"])
    runner = Runner(Loop(race, max_iterations=6), store=store)
    runner.start("x", run_id="r")
    for value, name in enumerate("babbab"):
        runner.send("r", name, str(value))
    assert worked(runner).answer == "x012345"


def test_an_event_that_comes_during_a_resume_which_is_refused_wakes_the_run(store):
    class Sending(dict):
        def items(self):
            runner.send("r", "paid", 1)
            return [("no such question", "approve")]

    runner = started(paid, store)
    with pytest.raises(ConfigError, match="no open question"):
        runner.resume("r", answers=Sending(a=1))
    assert worked(runner).ok


def test_tries_that_fail_on_one_event_say_how_to_get_another(store):
    def code(**options):
        retry = Retry(paid, accept=lambda r: "good" in r.answer, backoff=0, **options)
        run_id = (runner := Runner(retry, store=store)).start("x")
        for value in "bad", "good":
            runner.send(run_id, "paid", value)
        return worked(runner, run_id)

    assert "pass repeat_tools=True" in code().error and code(repeat_tools=True).ok


def test_a_step_that_sends_to_a_finished_run_fails_as_any_other(store):
    (other := Runner(str.upper, store=store)).run("x", run_id="over")
    runner = started(lambda task: other.send("over", "paid"), store)
    assert info(runner).status == "failed" and "is over" in runner.store.load("r").error


@pytest.mark.parametrize("both", [PatternChain, Parallel])
@pytest.mark.parametrize(("signed_after", "is_late"), [(0.5, False), (1.5, True)])
def test_a_branch_that_waits_twice_must_have_both_in_time(
    store, clock, both, signed_after, is_late
):
    runner = started(Race([both([paid, lambda task: wait_for("signed")]), nap]), store)
    clock.shift(0.1 * DAY)
    runner.send("r", "paid", 1)
    clock.shift(signed_after * DAY)
    runner.send("r", "signed", "yes")
    clock.shift(DAY)
    assert (worked(runner).answer == "slept") == is_late


def slow(task):
    current_run().sleep(0.6)
    return "slow"


@pytest.mark.parametrize(
    "limited", [tool(paid, timeout=0.3), Runner(paid, budget=Budget(seconds=0.3))]
)
def test_a_slow_sibling_does_not_use_up_a_waits_own_time_limit(store, limited):
    runner = started(Parallel([limited, slow]), store)
    runner.send("r", "paid", 1)
    assert worked(runner).ok


def test_a_wait_in_a_tool_beats_a_rival_that_is_still_at_work(store):
    def endless(task):
        runner.send("r", "paid", 1)
        while True:
            current_run().sleep(0.05)

    runner = Runner(Race([tool(paid), PatternChain([slow, endless])]), store=store)
    assert runner.run("x", run_id="r").answer == "x paid 1"


def test_rivals_that_share_a_call_which_waits_both_pause(store):
    waiting = tool(paid)
    runner = started(Race([waiting, Parallel([waiting, str], max_workers=1)]), store)
    runner.send("r", "paid", 1)
    assert "x paid 1" in worked(runner).answer


def test_a_payload_with_the_time_is_sent_once(store):
    (other := Runner(paid, store=store)).run("x", run_id="other")
    runner = started(
        Do(lambda t: other.send("other", "news", {"at": time.time()}) or paid(t)), store
    )
    runner.send("r", "paid", 1)
    assert worked(runner).ok and len(runner.store.audit("other")) == 1
