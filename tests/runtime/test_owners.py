"""Only the run's own work, in its own process, goes on in it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from brain.errors import RunBusyError, StoreError
from brain.patterns import HITL, Agent, PatternChain, Runner, tool
from brain.stores import open_store
from tests.parts import Calls, Do, echo_model
from tests.stores.raw import dump, needs_signals


def test_two_threads_cannot_run_one_id_without_a_store():
    inside, go_on, calls = threading.Event(), threading.Event(), Calls()

    def pay(task):
        inside.set()
        go_on.wait()
        return calls.step(task)

    runner = Runner(tool(pay))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(runner.run, "x", run_id="r")
        inside.wait()
        try:
            with pytest.raises(RunBusyError):
                runner.run("x", run_id="r")
            with pytest.raises(RunBusyError):
                runner.resume("r")
        finally:
            go_on.set()
    assert (first.result().answer, calls) == ("x!", ["x"])


@pytest.mark.parametrize("stored", [False, True])
def test_work_that_a_body_does_not_wait_for_is_stopped(tmp_path, stored):
    inside, go_on, calls, futures = threading.Event(), threading.Event(), Calls(), []

    def slow(task):
        inside.set()
        go_on.wait()
        return task

    child = PatternChain([tool(slow), tool(calls.step)])

    def hasty(task):
        futures.extend(pool.submit(child.run, task) for _ in range(2))  # the second is queued
        inside.wait()
        return task

    with ThreadPoolExecutor(1) as pool:
        result = Runner(Do(hasty), store=tmp_path / "db" if stored else None).run("x")
        go_on.set()
    assert (result.ok, result.usage.tool_calls, calls) == (True, 1, [])
    assert [future.result().stop_reason for future in futures] == ["cancelled"] * 2


def test_work_that_was_stopped_by_a_pause_of_its_body_is_done_on_resume():
    inside, go_on, calls = threading.Event(), threading.Event(), Calls()
    child = PatternChain([lambda task: (inside.set(), go_on.wait(), task)[-1], tool(calls.step)])

    def body(task):
        future = pool.submit(child.run, task)
        inside.wait()
        HITL().run(task)
        return future.result().answer

    with ThreadPoolExecutor(1) as pool:
        paused = (pattern := Do(body)).run("x")
        go_on.set()
        pool.submit(int).result()
        assert calls == []
        assert (pattern.resume(paused, "approve").answer, calls) == ("x!", ["x"])


@needs_signals
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_forked_inside_a_stored_run_writes_nothing_to_it(store):
    parent, seen = os.getpid(), []

    def fork(task):
        if child := os.fork():
            before = dump(store).count("spans")
            seen.extend([os.waitpid(child, 0)[1], dump(store).count("spans") - before])
        else:
            assert Agent(model=echo_model()).run("own").answer == "<own>"
        return task

    status = 1
    try:
        result = Runner(PatternChain([fork, str.upper]), store=store).run("x")
    except StoreError as error:
        status = int("forked inside run" not in str(error))
    finally:
        if os.getpid() != parent:
            os._exit(status)
    assert seen == [0, 0] and "own" not in dump(store).replace("owner", "")
    assert open_store(store).load(result.run_id).answer == "X"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not hold to this limit")
def test_ten_thousand_branches_fit_a_limit_on_address_space():
    code = """
import resource, time
resource.setrlimit(resource.RLIMIT_AS, (4_096_000_000, 4_096_000_000))
from brain.patterns import Map

def work(part):
    time.sleep(0.3 if part == "9000" else 0.002)
    return str(len(bytes(1_000_000_000))) if part == "9000" else part

began = time.monotonic()
slow_at_first = lambda part: time.sleep(max(0, began + 1 - time.monotonic())) or work(part)
Map(slow_at_first, str.split).run(" ".join(map(str, range(10_000)))).raise_for_error()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
