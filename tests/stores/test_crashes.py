"""Real processes, really killed."""

import datetime
import itertools
import os
import random
import signal
import threading
import time
import uuid

import pytest

from brain.errors import RunBusyError, StoreError
from brain.patterns import Parallel, PatternChain, Runner, once, tool
from brain.stores import open_store
from tests.parts import Calls, Do
from tests.stores import victims
from tests.stores.raw import dump, needs_signals, processes, sql, start
from tests.stores.victims import World, wait_for

pytestmark = needs_signals


def killed_at_each_moment(victim, store, folder):
    for fatal in itertools.count():
        process = start(victim, folder / f"{fatal}.log", fatal, store)
        process.join()
        if process.exitcode == 0:
            return
        assert process.exitcode == -signal.SIGKILL
        yield str(fatal), World(folder / f"{fatal}.log")


def truthful(world, question):
    """What a person who has looked into it answers."""
    if "approve" in question["choices"]:
        return "approve"
    what = question["draft"]["what"] if question["draft"] else "mail"
    return {"decision": "done", "text": f"did {what}"} if world.count(f"effect {what}") else "retry"


def see_through(runner, result, world):
    asked = []
    while result.suspended:
        answers = {question["id"]: truthful(world, question) for question in result.pending}
        asked += answers.values()
        result = runner.resume(result.run_id, answers=answers)
    return result, asked


def summary(result):
    rows = [{**row, "seconds": 0} for row in result.metadata["chain_steps"]]
    return result.answer, rows, result.usage, result.steps


def test_a_nested_run_killed_at_any_boundary_ends_as_an_undisturbed_one(store, tmp_path):
    calm = victims.nested(World(tmp_path / "calm.log"), store).run("Plan a trip", tone="dry")
    asked, kills = [], 0
    for run_id, world in killed_at_each_moment(victims.run_nested, store, tmp_path):
        finished = [line for line in world.log.read_text().splitlines() if "'finished" in line]
        runner = victims.nested(world, store)
        result, answers = see_through(runner, runner.resume(run_id), world)
        assert summary(result) == summary(calm)
        assert [world.count(f"effect {what}") for what in ("hotel", "train", "mail")] == [1, 1, 1]
        for line in finished:
            assert world.log.read_text().splitlines().count(line.replace("finished", "called")) <= 1
        asked, kills = asked + answers, kills + 1
    assert kills > 50 and "retry" in asked and {"decision": "done", "text": "did mail"} in asked
    assert {run.status for run in open_store(store).runs()} == {"done"}


def test_a_refund_is_never_paid_twice_unasked(store, tmp_path):
    outcomes = set()
    for run_id, world in killed_at_each_moment(victims.run_refund, store, tmp_path):
        runner = victims.refund(world, store)
        result = runner.run("Order 7", run_id=run_id)
        if result.suspended and "approve" in result.waiting_for["choices"]:
            result = runner.resume(run_id, "approve")
        outcomes.add((result.stop_reason, world.count("effect refund")))
        assert see_through(runner, result, world)[0].answer == "did refund"
        assert world.count("effect refund") == 1
    assert outcomes == {("done", 1), ("suspended", 0), ("suspended", 1)}


def test_code_killed_at_any_boundary_has_its_variables_and_repeats_no_call(tmp_path):
    store, kills = str(tmp_path / "runs.db"), 0
    for run_id, world in killed_at_each_moment(victims.run_coding, store, tmp_path):
        runner, kills = victims.coding(world, store), kills + 1
        result, _ = see_through(runner, runner.run("Plan a trip", run_id=run_id), world)
        assert result.answer == "Output:\ndid hotel, did train"
        assert [world.count(f"effect {what}") for what in ("hotel", "train")] == [1, 1]
    assert kills > 15


def test_a_second_crash_in_one_effect_asks_again(store, tmp_path):
    class Crash(BaseException):
        pass

    def crash(task):
        raise Crash

    runner = Runner(tool(crash), store=store)
    with pytest.raises(Crash):
        runner.run("x", run_id="r")
    first = runner.resume("r").waiting_for
    with pytest.raises(Crash):
        runner.resume("r", "retry")
    second = runner.resume("r", answers={first["id"]: "retry"}).waiting_for
    assert second["id"] != first["id"] and "crash(task='x')" in second["question"]
    events = open_store(store).audit("r")
    assert [event.get("outcome", "decision") for event in events] == [
        "unknown",
        "decision",
        "unknown",
    ]


@pytest.mark.parametrize("fn", [time.time, random.random, uuid.uuid4, datetime.datetime.now])
def test_nobody_is_asked_whether_a_clock_or_a_die_took_effect(tmp_path, fn):
    store = str(tmp_path / "runs.db")
    runner = Runner(Do(lambda task: once(fn)), store=store)
    runner.run("x", run_id="r")
    # As if the process had died just before the value was recorded.
    [(position,)] = sql(
        store, """SELECT min(position) FROM brain_entries WHERE body LIKE '%"value"%'"""
    )
    sql(store, "DELETE FROM brain_entries WHERE position >= ?", position)
    sql(store, "UPDATE brain_runs SET finished = 0")
    assert runner.resume("r").ok


def test_an_idempotent_tool_just_runs_again_with_the_same_key(store, tmp_path):
    start(victims.run_keyed, tmp_path / "log", store).join()
    world = World(tmp_path / "log")
    result = victims.keyed(world, store).resume("r")
    assert world.count(result.answer.replace("did", "effect")) == 2


def test_of_eight_processes_that_resume_one_run_one_works(store, tmp_path):
    world, barrier = World(tmp_path / "log"), processes().Barrier(8)
    victims.gated(world, store, None).run("pay", run_id="r")
    for process in [start(victims.race, world.log, store, barrier) for _ in range(8)]:
        process.join()
    assert [world.count(line) for line in ("busy", "did pay", "effect pay")] == [7, 1, 1]


def test_an_owner_frozen_past_its_lease_can_write_nothing(store, tmp_path):
    world = World(tmp_path / "log")
    runner = victims.gated(world, store, lambda: True)
    runner.run("pay", run_id="r")
    owner = start(victims.hold_on, world.log, store, 1.5)
    wait_for(lambda: world.count("holding"))
    os.kill(owner.pid, signal.SIGSTOP)
    try:
        with pytest.raises(RunBusyError, match=f"process {owner.pid}"):
            runner.resume("r")
        wait_for(lambda: took_over(runner))
        before = dump(store)
    finally:
        world.note("go")
        os.kill(owner.pid, signal.SIGCONT)
    owner.join()
    assert (world.count("lost"), world.count("effect pay"), dump(store)) == (1, 1, before)


def took_over(runner):
    try:
        return runner.resume("r").ok
    except RunBusyError:
        return False


def test_a_live_owner_keeps_its_lease_through_a_long_step(store, tmp_path):
    world = World(tmp_path / "log")
    runner = victims.gated(world, store, lambda: True)
    runner.run("pay", run_id="r")
    owner = start(victims.hold_on, world.log, store, 1.5)
    wait_for(lambda: world.count("holding"))
    [(first_end,)] = sql(store, "SELECT lease_end FROM brain_runs")
    wait_for(lambda: sql(store, "SELECT updated FROM brain_runs")[0][0] > first_end)
    assert not took_over(runner)
    os.kill(owner.pid, signal.SIGKILL)
    owner.join()
    assert took_over(runner)


def test_eight_processes_share_a_new_store(store):
    barrier = processes().Barrier(8)
    workers = [start(victims.fifty_runs, store, barrier) for _ in range(8)]
    assert [worker.join() or worker.exitcode for worker in workers] == [0] * 8
    assert len(open_store(store).runs("done")) == 400


def test_a_full_disk_ends_the_run_and_it_resumes_afterwards(tmp_path):
    store = str(tmp_path / "runs.db")
    start(victims.fill_the_disk, tmp_path / "log", store).join()
    assert f"The store {os.path.realpath(store)} failed" in (tmp_path / "log").read_text()
    result = victims.filling(store).resume("r")
    assert all(span.ok for span in result.trace.walk()) and "9" * 40_000 in result.answer


def test_a_restart_of_postgres_is_ridden_out(postgres):
    def restart(task):
        postgres.stop()
        threading.Timer(0.2, postgres.start).start()
        return task

    url, calls = postgres.new_database(), Calls()
    result = Runner(PatternChain([calls.step, restart, calls.step]), store=url).run("x")
    assert (open_store(url).load(result.run_id).answer, calls) == ("x!!", ["x", "x!"])


def test_postgres_staying_down_is_no_childs_failure(postgres, monkeypatch):
    monkeypatch.setattr("brain.stores._database.Postgres.patience", 0.2)
    url, calls, outages = postgres.new_database(), Calls(), [postgres.stop]

    def outage(task):
        while outages:
            outages.pop()()
        return task

    chain = PatternChain(
        [calls.step, Parallel([outage], min_ok=1), calls.step], stop_on_failure=False
    )
    runner = Runner(chain, store=url)
    try:
        with pytest.raises(StoreError, match=r"The store postgresql://brain:\*\*\*@127") as caught:
            runner.run("x", run_id="r")
    finally:
        postgres.start()
    assert postgres.password not in str(caught.value) and calls == ["x"]
    assert runner.resume("r").ok and len(calls) == 2
