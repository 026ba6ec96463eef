"""`start` and `work`, on threads."""

import os
import signal
import sys
import threading
import time

import pytest
from fastapi.testclient import TestClient

from brain import serving
from brain.errors import ConfigError
from brain.patterns import HITL, Agent, Budget, Changed, Chat, PatternChain, Runner, current_run
from brain.stores import open_store
from tests.parts import Ask, Calls, Do, boom, echo_model
from tests.stores.interrupts import touches_store, watching
from tests.stores.raw import needs_signals, sql, start
from tests.stores.victims import wait_for as until
from tests.work.apps import App, work
from tests.work.parts import info, paid, started, worked


def test_start_only_stores_a_run_and_a_known_id_starts_nothing(store):
    runner = Runner((calls := Calls()).step, store=store, tags={"shop": "a"})
    assert [runner.start("x", run_id="r") for _ in range(2)] == ["r", "r"]
    assert (info(runner).status, info(runner).tags, calls) == ("queued", {"shop": "a"}, [])
    with pytest.raises(ConfigError, match="already exists with another task"):
        runner.start("y", run_id="r")
    assert worked(runner).answer == "x!"
    runner.start("x", run_id="r")
    assert (runner.store.due(), calls) == ([], ["x"])


def test_any_text_can_be_a_task_an_id_and_a_name(store):
    odd = "it's '); -- 100% \\' ? {now} $1 \x00 \ud800 😀"
    runner = Runner(str, store=store, name=odd)
    assert runner.start(odd, run_id=odd) == odd and runner.store.due() == [odd]
    assert worked(runner, odd).answer == odd


def test_a_worker_takes_only_the_runs_of_its_name(store):
    loud, quiet = Runner(str.upper, store=store), Runner(str.lower, store=store)
    ids = [loud.start("Hi"), quiet.start("Hi")]
    assert (worked(loud, ids[0]).answer, loud.store.due()) == ("HI", ids[1:])


def test_keywords_go_to_the_pattern_and_must_be_storable(store):
    runner = Runner(Chat(Agent()), model=(model := echo_model()), store=store)
    for task in "one", "two":
        worked(runner, runner.start(task, conversation="c"))
    assert [message.text for message in model.calls[-1]] == ["one", "<one>", "two"]
    with pytest.raises(TypeError, match="cannot keep lock="):
        Runner(Do(str), store=store).start("x", lock=threading.Lock())


def test_no_more_runs_work_at_once_than_workers(store):
    busy, most = [], []

    def step(task):
        busy.append(1)
        most.append(len(busy))
        time.sleep(0.05)
        return str(busy.pop())

    runner = Runner(step, store=store)
    for n in range(12):
        runner.start(str(n))
    runner.work(workers=3, until_idle=True)
    assert (max(most), len(runner.store.runs("done"))) == (3, 12)


def test_two_workers_do_each_run_once(store):
    calls = Calls()
    runners = [Runner(PatternChain([calls.step] * 2), store=store) for _ in range(2)]
    for n in range(60):
        runners[0].start(str(n))
    threads = [threading.Thread(target=r.work, kwargs={"until_idle": True}) for r in runners]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    assert len(calls) == len(set(calls)) == 120


@needs_signals
def test_a_run_whose_context_is_lacking_waits_for_a_worker_that_can_make_it(store, tmp_path):
    runner = App(tmp_path).runner(store)
    runner.tags = lambda user: {"user": user}
    runner.start("x", run_id="r", context="ada")
    start(work, App(tmp_path), store, True).join()
    assert "was given a context" in info(runner).set_aside and runner.store.due() == []
    assert worked(runner, context=lambda run: run.tags["user"]).answer == "x for ada"


def test_a_context_that_cannot_be_made_now_is_tried_again(store, clock):
    runner = Runner(lambda task: current_run().context, store=store)
    runner.start("x", run_id="r")
    assert "division by zero" in worked(runner, context=lambda run: 1 / 0).error
    clock.shift(61)
    assert runner.store.due() == ["r"]
    assert worked(runner, context=lambda run: "ada").answer == "ada"


def test_a_damaged_run_is_set_aside_and_the_others_go_on(store):
    runner = Runner(str.upper, store=store)
    runner.start("x", run_id="bad")
    sql(store, "UPDATE brain_entries SET body = '{'")
    runner.start("x", run_id="r")
    assert (worked(runner).answer, runner.store.due()) == ("X", [])


def test_a_run_that_its_budget_has_stopped_is_not_due(store):
    runner = started(Ask(2), store, model=echo_model(), budget=Budget(model_calls=1))
    assert (info(runner).status, runner.store.due()) == ("stopped", [])


def test_a_cancelled_run_is_never_begun(store):
    runner = Runner((calls := Calls()).step, store=store)
    runner.store.cancel(runner.start("x", run_id="r"))
    assert (worked(runner).stop_reason, calls) == ("cancelled", [])


def test_no_worker_takes_up_a_run_with_nothing_to_undo_while_it_is_cancelled(tmp_path):
    runner = Runner(HITL(), store=tmp_path / "runs.db")
    runner.run("x", run_id="r")
    other, due = open_store(tmp_path / "runs.db"), []
    with watching(lambda *event: touches_store(*event) and due.append(other.due())):
        runner.store.cancel("r")
    assert len(due) > 4 and not any(due)


def test_a_crashed_run_that_no_worker_had_still_needs_a_resume(store):
    with pytest.raises(SystemExit):
        (runner := Runner(Do(sys.exit), store=store)).run("x", run_id="r")
    runner.send("r", "paid", 1)
    assert (worked(runner).stop_reason, runner.store.due()) == ("running", [])


def test_a_step_that_keeps_exiting_fails_its_run_and_not_the_worker(store):
    runner = started(PatternChain([str.upper, Do(sys.exit)]), store)
    assert info(runner).status == "failed" and "died 4 times" in runner.store.load("r").error


def test_what_needs_a_store_says_so():
    runner = Runner(HITL())
    for use in runner.work, runner.check, lambda: runner.start("x"), lambda: runner.follow("r"):
        with pytest.raises(ConfigError, match="Give the Runner a store="):
            use()


@needs_signals
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_worker_that_is_told_to_stop_finishes_its_step_and_leaves_the_run_due(
    store, tmp_path, how
):
    app = App(tmp_path, pause_at="charge")
    (runner := app.runner(store)).start("x", run_id="r")
    worker = start(work, app, store)
    until(lambda: "charge" in app.names())
    os.kill(worker.pid, how)
    time.sleep(0.3)
    app.go()
    worker.join(30)
    assert (worker.exitcode == 0) == (how == signal.SIGTERM) and not worker.is_alive()
    assert (app.names(), info(runner).status) == (["first", "charge"], "queued")
    assert worked(runner).ok and app.names() == ["first", "charge", "last"]


@needs_signals
@pytest.mark.parametrize("pause_at", ["last", "charge"])
def test_the_next_worker_goes_on_with_a_dead_ones_run(store, tmp_path, pause_at):
    app = App(tmp_path, pause_at)
    (runner := app.runner(store)).start("x", run_id="r")
    worker = start(work, app, store)
    until(lambda: pause_at in app.names())
    assert runner.store.due() == []
    worker.kill()
    worker.join()
    app.go()
    assert runner.store.due() == ["r"]
    result = worked(runner)
    assert app.names().count("charge") == 1
    assert result.ok if pause_at == "last" else "outcome was not recorded" in result.error


@needs_signals
def test_a_run_that_keeps_killing_its_worker_is_failed_and_no_other_with_it(store, tmp_path):
    app = App(tmp_path, pause_at="first")
    runner = app.runner(store)
    for task in "deadly", "x":
        runner.start(task, run_id=task)
    for deaths in range(1, 3):  # the other run is in its first step at each of these
        worker = start(work, app, store, True)
        until(lambda n=deaths: len(app.calls()) == 2 * n)
        worker.kill()
        worker.join()
    app.go()
    for _ in range(3):
        start(work, app, store, True).join()
    assert [(run.id, run.status) for run in runner.store.runs()] == [
        ("deadly", "failed"),
        ("x", "done"),
    ]
    assert "died 4 times with no step finished" in runner.store.load("deadly").error
    assert runner.store.due() == []


@needs_signals
def test_a_worker_outlasts_a_restart_of_the_database(postgres, tmp_path):
    store, app = postgres.new_database(), App(tmp_path, pause_at="charge")
    (runner := app.runner(store)).start("x")
    worker = start(work_impatiently, app, store)
    try:
        until(lambda: "charge" in app.names())
        postgres.stop()
        try:
            time.sleep(1.5)
        finally:
            postgres.start()
        app.go()
        runner.start("y")
        until(lambda: len(open_store(store).runs("done")) == 2)
    finally:
        worker.kill()
    assert app.names().count("charge") == 2


def work_impatiently(app, store):
    """The outage lasts longer than one statement is tried for."""
    runner = app.runner(store)
    runner.store._tables.db.patience = 0.5
    runner.work()


def test_a_run_that_an_earlier_release_paused_is_given_to_a_worker(store):
    runner = Runner(PatternChain([HITL(), paid]), store=store)
    question = runner.run("x", run_id="r").waiting_for
    sql(store, "UPDATE brain_runs SET runner = ''")
    assert [id for id, _ in Runner(PatternChain([paid]), store=store).check()] == ["r"]
    assert Runner(str.upper, store=store).check() == []
    runner.answer("r", {question["id"]: "approve"})
    assert worked(runner).error == "Waiting for the event 'paid'."


def test_a_chain_with_no_name_does_not_take_another_chains_run(store):
    orders, refunds = (Runner(PatternChain([HITL(), step]), store=store) for step in (paid, boom))
    refunds.start("x", run_id="r")
    assert "a name= of its own" in worked(orders).error
    newer = Runner(PatternChain([str.upper, HITL(), Changed("c", paid, old=boom)]), store=store)
    assert worked(newer).waiting_for["draft"] == "X"


@pytest.mark.parametrize("name", [None, "app"])
def test_a_worker_goes_on_with_a_served_run(store, name):
    runner = Runner(PatternChain([paid]), store=store, name=name)
    with TestClient(
        serving.app(runner), base_url="http://localhost", client=("127.0.0.1", 1)
    ) as client:
        body = {"model": "brain", "messages": [{"role": "user", "content": "x"}]}
        client.post("/v1/chat/completions", json=body).raise_for_status()
    [run] = runner.store.runs()
    assert runner.check() == []
    runner.send(run.id, "paid", 1)
    assert worked(runner, run.id).answer == "x paid 1"
