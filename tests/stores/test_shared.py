"""What runs share through their store: budgets, and tags to be found by."""

import datetime
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from brain.errors import ConfigError
from brain.patterns import HITL, Agent, Budget, Parallel, Reply, Runner, Usage, tool
from brain.stores import open_store
from brain.testing import ScriptedModel
from tests.parts import echo_model
from tests.stores.raw import needs_signals, processes, start
from tests.stores.victims import World


def spend(store, log, barrier):
    model = ScriptedModel(lambda messages: World(log).note("called") or "Hi")
    runner = Runner(Parallel([Agent()] * 2), model=model, store=store, budget=Budget(51, key="a"))
    barrier.wait()
    for _ in range(6):
        runner.run("x")


@needs_signals
def test_the_count_of_calls_is_exact_across_eight_processes(store, tmp_path):
    barrier = processes().Barrier(8)
    workers = [start(spend, store, tmp_path / "log", barrier) for _ in range(8)]
    assert [worker.join() or worker.exitcode for worker in workers] == [0] * 8
    assert World(tmp_path / "log").count("called") == 51


def die(store):
    model = ScriptedModel(lambda messages: os.kill(os.getpid(), signal.SIGKILL))
    Runner(Agent(), model=model, store=store, budget=Budget(1, key="a")).run("x")


@needs_signals
def test_what_a_killed_process_had_reserved_comes_free(store):
    start(die, store).join()
    runner = Runner(Agent(), model=echo_model(), store=store, budget=Budget(1, key="a"))
    assert [runner.run("x").stop_reason for _ in range(2)] == ["done", "budget"]


def test_twenty_requests_at_once_overshoot_by_one_call_at_most(store):
    def reply(messages):
        time.sleep(0.01)
        return Reply("Hi", usage=Usage(input_tokens=40, output_tokens=200))

    budget = Budget(tokens=500, key="acme", per="day")
    runner = Runner(Agent(), model=ScriptedModel(reply), store=store, budget=budget)
    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(runner.run, ["x"] * 20))
    assert sum(result.usage.tokens for result in results) == 720
    assert "'acme' of tokens=500 per day" in next(r.error for r in results if not r.ok)


def test_calls_that_plainly_fit_do_not_wait_for_each_other(store):
    together = threading.Barrier(4, timeout=60)
    model = ScriptedModel(lambda messages: str(together.wait()), usd=0.01)
    budget = Budget(usd=5, tokens=10**6, key="a")
    assert Runner(Parallel([Agent()] * 4), model=model, store=store, budget=budget).run("x").ok


def test_each_tenant_and_each_period_has_its_own(store, monkeypatch):
    runner = Runner(
        tool(lambda task: task),
        store=store,
        budget=lambda tenant: Budget(tool_calls=1, key=tenant, per="hour"),
        tags=lambda tenant: {"tenant": tenant},
    )
    monkeypatch.setattr(time, "gmtime", lambda *_: time.struct_time((2030, 1, 1, 9, 0, 0, 0, 1, 0)))
    results = [runner.run("x", context=tenant) for tenant in ("a", "b", "a")]
    assert [result.stop_reason for result in results] == ["done", "done", "budget"]
    monkeypatch.setattr(
        time, "gmtime", lambda *_: time.struct_time((2030, 1, 1, 10, 0, 0, 0, 1, 0))
    )
    assert runner.resume(results[2]).ok
    assert [run.tags for run in runner.store.runs(tags={"tenant": "a"})] == [{"tenant": "a"}] * 2


def test_a_call_that_another_budget_refuses_is_not_charged(store):
    shared = Runner(Agent(), model=echo_model(), budget=Budget(1, key="a"))
    assert not Runner(shared, store=store, budget=Budget(0)).run("x").ok
    assert Runner(shared, store=store).run("x").ok


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Runner(str, budget=Budget(1, key="a")).run("x"),
            "Give the outermost Runner a store",
        ),
        (lambda: Runner(str, tags={"a": "b"}).run("x"), "Give the outermost Runner a store"),
        (lambda: Runner(str, tags={"a": 1}), "tags must be"),
        (lambda: Budget(1, per="day"), "needs a key"),
        (lambda: Budget(1, key="a", per="week"), "is one of"),
    ],
)
def test_a_wrong_set_up_is_explained(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_runs_are_listed_by_tags_and_in_pages(store):
    for n in range(7):
        tags = {"parity": str(n % 2), "name": "O'Neil\0"}
        Runner(HITL() if n > 4 else str, store=store, tags=tags).run("x", run_id=str(n))

    def ids(*status, **options):
        return "".join(run.id for run in open_store(store).runs(*status, **options))

    assert (ids(limit=3), ids(limit=3, before="4"), ids(limit=3, before="1")) == ("456", "123", "0")
    assert ids("done", tags={"parity": "1", "name": "O'Neil\0"}) == "13"
    assert (ids("suspended", limit=1), ids(tags={"parity": "2"})) == ("6", "")
    assert ids(before=datetime.datetime(2000, 1, 1)) == "" and ids(
        before=datetime.datetime(2200, 1, 1)
    )
    open_store(store).delete("6")
    Runner(str, store=store).run("x", run_id="new")
    assert open_store(store).runs(limit=1)[0].tags == {}
