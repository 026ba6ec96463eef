"""Sleeps, and questions that expire or remind."""

import contextlib
import datetime
import threading
import time

import pytest

from brain.errors import ConfigError
from brain.patterns import (
    HITL,
    Budget,
    Parallel,
    PatternChain,
    Runner,
    ask_human,
    current_run,
    tool,
)
from tests.parts import Ask, Calls, Do, echo_model
from tests.stores.victims import wait_for as until
from tests.work.parts import DAY, info, nap, paid, started, worked


def test_a_long_sleep_frees_the_worker_and_ends_on_time(store, clock):
    runner = started(PatternChain([nap, nap]), store)
    for _ in range(2):
        assert runner.store.load("r").error.startswith("Sleeping until 20")
        clock.shift(DAY - 60)
        assert runner.store.due() == [] and runner.resume("r").suspended
        clock.shift(60)
        worked(runner)
    assert runner.store.load("r").answer == "slept"


def test_a_sleep_until_a_time_is_not_confused_with_the_next(store, clock):
    noon = time.time() + DAY

    def body(task):
        current_run().sleep(max(0, noon - time.time()))
        return nap(task)

    runner = started(body, store)
    for days, is_done in (1.1, False), (0.9, False), (0.1, True):
        clock.shift(days * DAY)
        assert worked(runner).ok == is_done


def test_a_finished_sleep_is_not_slept_again(clock):
    pattern = Do(lambda task: current_run().sleep(0.2) or ask_human("Go?"))
    paused = pattern.run("x")
    clock.shift(-DAY)
    assert pattern.resume(paused, "yes").answer == "yes"


def test_a_tool_that_polls_is_not_run_again(store):
    calls = Calls()
    runner = started(tool(lambda task: (calls.step(task), current_run().sleep(1.1))[0]), store)
    assert (runner.store.load("r").answer, calls) == ("x!", ["x"])


def test_a_tool_may_sleep_for_a_day(store, clock):
    runner = started(tool(nap), store)
    clock.shift(DAY)
    assert worked(runner).answer == "slept"


def test_a_run_starts_at_its_time(store, clock):
    runner = Runner(str.upper, store=store)
    runner.start("x", run_id="r", at=datetime.datetime.now() + datetime.timedelta(days=1))
    runner.send("r", "early", 1)
    assert (worked(runner).stop_reason, info(runner).status) == ("queued", "queued")
    assert list(runner.follow("r")) == []
    clock.shift(DAY)
    assert worked(runner).answer == "X"
    for wrong in 60, time.time() * 1000:
        with pytest.raises(ConfigError, match="Unix time in seconds"):
            runner.start("x", at=wrong)


ASKING = {
    "ask_human": lambda **timing: Do(
        lambda t: ask_human("Go?", choices=["approve", "reject"], **timing)
    ),
    "HITL": lambda **timing: HITL(str.upper, **timing),
    "tool": lambda **timing: tool(Calls().step, approval=True, **timing),
}


@pytest.mark.parametrize("asking", ASKING.values(), ids=ASKING)
def test_a_question_reminds_once_and_then_takes_its_default(store, clock, asking):
    reminded = []
    pattern = asking(expires=3 * DAY, default="approve", remind=(DAY, reminded.append))
    runner = Runner(pattern, store=store)
    question = runner.run("x", run_id="r").waiting_for
    for count in 0, 1, 1, 1:
        clock.shift(0.7 * DAY)
        assert worked(runner).pending == runner.resume("r").pending == [question]
        assert reminded == [{**question, "run_id": "r"}] * count
    clock.shift(0.2 * DAY)
    assert worked(runner).ok and runner.store.audit("r")[0]["expired"]


def test_with_no_default_an_expired_question_is_rejected(store, clock):
    runner = started(HITL(expires=DAY), store)
    clock.shift(DAY)
    assert worked(runner).stop_reason == "rejected"


def test_an_answer_in_time_counts_though_the_worker_is_late(store, clock):
    reminded = []
    runner = started(HITL(expires=DAY, default="approve", remind=(9, reminded.append)), store)
    runner.answer("r", {info(runner).pending[0]["id"]: "reject"}, by="ada")
    assert (info(runner).status, info(runner).pending) == ("queued", [])
    clock.shift(2 * DAY)
    assert (worked(runner).stop_reason, reminded) == ("rejected", [])
    assert runner.store.audit("r")[0]["by"] == "ada"


def test_a_rejection_that_is_too_late_is_refused_and_not_swallowed(store, clock):
    runner = started(HITL(expires=DAY, default="approve"), store)
    clock.shift(DAY)
    with pytest.raises(ConfigError, match="has expired, so its default"):
        runner.answer("r", {info(runner).pending[0]["id"]: "reject"})


def test_a_reminder_that_raises_does_not_end_the_run(store, clock, caplog):
    mail = tool(Calls().step)
    runner = started(HITL(remind=(DAY, lambda question: mail("hello") + 1)), store)
    clock.shift(DAY)
    runner.answer("r", {worked(runner).waiting_for["id"]: "approve"})
    assert worked(runner).ok and "A reminder raised" in caplog.text


def test_a_question_can_be_answered_while_its_sibling_works(store):
    go = threading.Event()
    runner = Runner(Parallel([HITL(), lambda task: go.wait(30) and task]), store=store)
    runner.start("x", run_id="r")
    (worker := threading.Thread(target=worked, args=[runner])).start()
    until(lambda: info(runner).pending)
    runner.answer("r", {info(runner).pending[0]["id"]: "approve"})
    go.set()
    worker.join()
    assert runner.store.load("r").ok


def test_of_two_answers_the_first_counts(store):
    runner = started(PatternChain([HITL(), paid]), store)
    id = info(runner).pending[0]["id"]
    for _ in range(2):
        runner.answer("r", {id: "approve"})
    with pytest.raises(ConfigError, match="already decided"):
        runner.answer("r", {id: "reject"})
    with pytest.raises(ConfigError, match="no open question"):
        runner.answer("r", {"other": "approve"})
    with pytest.raises(TypeError, match="question_id"):
        runner.answer("r", "approve")


def test_an_answer_is_not_overruled_by_an_owner_that_had_not_seen_it(store):
    def answer_first(task):
        if ids:
            runner.answer("r", {ids.pop(): "reject"})
        return HITL(reviewer=reviewers.pop()).run(task)

    ids, reviewers = [], [lambda question: "approve", None]
    runner = Runner(Do(answer_first), store=store)
    ids.append(runner.run("x", run_id="r").waiting_for["id"])
    assert runner.resume("r").stop_reason == "rejected"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HITL(default="approve"), "needs expires="),
        (lambda: HITL(expires=1, default="revise"), "is one of"),
        (lambda: HITL(remind=print), r"\(seconds, function\)"),
        (lambda: tool(str.upper, approval=True, expires=1, default="yes"), "is not a decision"),
        (lambda: tool(str.upper, expires=1, remind=(2, print)), "would never be sent"),
    ],
)
def test_a_wrong_timing_is_refused_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_resume_that_is_cut_short_keeps_the_timer(store, clock):
    runner = started(HITL(expires=DAY, default="approve"), store)
    with contextlib.closing(runner.stream_resume("r")) as events:
        next(events)
    clock.shift(DAY)
    assert worked(runner).ok


def test_a_run_that_its_budget_stops_before_its_timer_does_not_keep_a_worker_busy(store, clock):
    pattern = Parallel([PatternChain([paid, Ask(2)]), HITL(expires=DAY)], max_workers=1)
    runner = started(pattern, store, model=echo_model(), budget=Budget(model_calls=1))
    runner.send("r", "paid", 1)
    worked(runner)
    clock.shift(DAY)
    assert runner.store.due() == ["r"]
    worked(runner)
    assert (runner.store.due(), info(runner).status) == ([], "stopped")


def test_timers_and_events_act_on_time_while_a_sibling_works(store):
    told = []

    def note(task):
        told.append(task)
        return task

    def busy(task):
        runner.send("r", "paid", 1)
        until(lambda: len(told) == 4)
        return task

    review = HITL(expires=0.6, default="approve", remind=(0.3, note))
    waits = review, paid, lambda task: current_run().sleep(1.1) or task
    runner = Runner(Parallel([*(PatternChain([each, note]) for each in waits), busy]), store=store)
    runner.start("x", run_id="r")
    assert worked(runner).ok


def test_a_long_sleep_in_a_hook_frees_the_worker(store, clock):
    def later(request, proceed):
        current_run().sleep(DAY)
        return proceed(request)

    runner = started(Ask(), store, model=echo_model(), around_model=later)
    clock.shift(DAY)
    assert worked(runner).answer == "<x>"


def test_ctrl_c_just_after_a_question_keeps_its_timer(store, clock):
    def interrupt(event):
        if event.kind == "end" and not event.span.ok:
            raise KeyboardInterrupt

    runner = Runner(HITL(expires=DAY, default="approve"), store=store, on_event=interrupt)
    with pytest.raises(KeyboardInterrupt):
        runner.run("x", run_id="r")
    runner.on_event = None
    clock.shift(DAY)
    assert worked(runner).ok
