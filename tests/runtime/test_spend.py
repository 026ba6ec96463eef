"""`current_run().spend` counts what another library's call cost."""

import asyncio
import contextlib
import math
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

from brain.authoring import parallel_map
from brain.errors import ConfigError, WrongTypeError
from brain.evals import run_batch
from brain.patterns import (
    Agent,
    Budget,
    Fallback,
    Loop,
    Parallel,
    PatternChain,
    ReActAgent,
    Retry,
    Runner,
    Saga,
    Usage,
    ask_human,
    changed,
    current_run,
    once,
    tool,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import boom
from tests.stores.raw import dump, needs_signals, processes, start

CALL = Usage(model_calls=1, input_tokens=7, output_tokens=3, usd=0.25)


def pay(task: str) -> str:
    current_run().spend(CALL)
    return task + "$"


async def pay_async(task: str) -> str:
    return pay(task)


def pay_in_thread(task):
    thread = threading.Thread(target=current_run().spend, args=(CALL,))
    thread.start()
    thread.join()
    return task


def pay_then_ask(task):
    reply = once(str.upper, task)
    current_run().spend(CALL)
    ask_human("Send it?", reply)
    return reply


PLACES = {
    "step": pay,
    "async step": pay_async,
    "tool": lambda task: tool(pay)(task),
    "async tool": lambda task: tool(pay_async).invoke({"task": task}),
    "timed tool": lambda task: tool(pay, timeout=60)(task),
    "branch": lambda task: parallel_map(lambda it: it and pay(it), [task, ""])[0],
    "thread": pay_in_thread,
    "once": lambda task: once(pay, task),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_spend_shows_in_every_result_above_and_in_the_store(place, store):
    runner = Runner(PatternChain([PLACES[place], str.strip]), store=store)
    result = runner.run("a")
    for each in result, runner.store.load(result.run_id), asyncio.run(runner.arun("a")):
        [chain] = each.children
        assert each.ok and each.usage == chain.usage == chain.children[0].usage
        assert (each.usage.usd, each.usage.tokens, each.usage.model_calls) == (0.25, 10, 1)
        assert "spend" not in {span.kind for span in each.trace.walk()}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("limit", [{"usd": 0.7}, {"tokens": 30}, {"model_calls": 3}], ids=str)
def test_a_loop_that_only_spends_stops_at_the_budget(place, limit):
    result = Runner(Loop(PLACES[place], max_iterations=9), budget=Budget(**limit)).run("a")
    assert (result.stop_reason, result.usage.usd) == ("budget", 0.75)


def test_a_run_with_nothing_more_to_do_ends_ok_over_its_budget():
    loop = Loop(pay, until=lambda text, round: text == "a$$", max_iterations=9)
    result = Runner(loop, budget=Budget(usd=0.3)).run("a")
    assert (result.ok, result.answer, result.usage.usd) == (True, "a$$", 0.5)


def test_a_limit_that_no_spend_draws_on_stops_no_plain_step():
    assert Runner(PatternChain([pay, pay]), budget=Budget(tool_calls=0)).run("a").ok


def test_a_resume_goes_on_only_under_a_larger_budget(store):
    def runner(usd):
        return Runner(PatternChain([pay, pay, pay]), budget=Budget(usd=usd), store=store)

    assert runner(0.2).run("a", run_id="r").stop_reason == "budget"
    again = runner(0.2).resume("r")
    assert (again.stop_reason, again.usage.usd) == ("budget", 0.25)
    done = runner(5).resume("r")
    assert (done.answer, done.usage.usd) == ("a$$$", 0.75)


def test_an_inner_budget_fails_only_its_own_part():
    inner = Runner(Loop(pay, max_iterations=9), budget=Budget(usd=0.5))
    result = Fallback([inner, pay]).run("a")
    assert (result.answer, result.usage.usd) == ("a$", 0.75)


def test_a_spend_is_counted_after_the_run_is_stopped():
    def step(task):
        try:
            Agent(model=ScriptedModel(["no"])).run(task)
        finally:
            pay(task)

    result = Runner(step, budget=Budget(model_calls=0)).run("a")
    assert (result.stop_reason, result.usage.usd) == ("budget", 0.25)


def test_a_tool_that_has_timed_out_is_counted_when_it_spends(store):
    given_up, paid = threading.Event(), threading.Event()

    def slow():
        given_up.wait()
        pay("")
        paid.set()

    def first(task):
        with contextlib.suppress(Exception):
            tool(slow, timeout=0.01)()
        return task

    def second(task):
        given_up.set()
        return str(paid.wait(60))

    runner = Runner(PatternChain([first, second]), store=store)
    result = runner.run("a")
    assert result.usage.usd == result.children[0].children[0].usage.usd == 0.25
    assert runner.store.load(result.run_id).usage.usd == 0.25


def test_a_saga_undoes_its_calls_over_budget():
    undone = []
    book = tool(pay, undo=lambda result, task: once(undone.append, task))

    def fail_after_booking(task):
        return boom(book(task))

    assert not Runner(Saga(fail_after_booking), budget=Budget(usd=0.1)).run("a").ok
    assert undone == ["a"]


def test_runs_share_a_budget_and_nested_runners_count_once(store):
    budget = Budget(usd=0.7, key="acme", per="month")
    runner = Runner(Runner(lambda task: tool(pay)(task), budget=budget), budget=budget, store=store)
    results = [runner.run("a") for _ in range(5)]
    assert [result.usage.usd for result in results] == [0.25, 0.25, 0.25, 0, 0]
    assert [result.stop_reason for result in results] == ["done"] * 3 + ["budget"] * 2


def test_a_batch_stops_at_its_total_also_when_called_again(store):
    def batch(usd):
        return run_batch(pay, list("abcde"), workers=1, total=Budget(usd=usd), store=store)

    first = batch(0.5)
    assert [result.stop_reason for result in first] == ["done"] * 2 + ["budget"] * 3
    assert (first.spent.usd, batch(0.5).spent.usd, batch(5).spent.usd) == (0.5, 0, 0.75)


@needs_signals
def test_a_batch_in_other_processes_stops_at_its_total():
    with ProcessPoolExecutor(1, processes()) as pool:
        results = run_batch(pay, list("abcd"), total=Budget(usd=0.5), executor=pool)
    assert (sum(result.ok for result in results), results.spent.usd) == (2, 0.5)


def test_a_body_that_runs_again_after_a_pause_counts_once(store):
    def twice(task):
        parallel_map(pay, "ab")
        return pay_then_ask(pay_then_ask(task))

    runner = Runner(twice, budget=Budget(usd=1, key="k"), store=store)
    assert runner.run("a", run_id="r").usage.usd == 0.75
    assert runner.resume("r", "approve").usage.usd == 1
    done = runner.resume("r", "approve")
    assert (done.ok, done.usage.usd) == (True, 1)


def test_another_amount_after_a_pause_counts_anew_and_disturbs_nothing():
    prices, is_new_code = [1, 2, 2], []

    def step(task):
        current_run().spend(Usage(usd=prices.pop(0)))
        ask_human("First?", task)
        ask_human("Second?", task)
        return str(is_new_code and changed("later"))

    runner = Runner(step)
    paused = runner.resume(runner.run("a"), "approve")
    is_new_code.append(True)
    done = runner.resume(paused, "approve")
    assert (done.answer, done.usage.usd) == ("True", 3)


@pytest.mark.parametrize("place", ["step", "tool", "once"])
def test_retry_failed_counts_a_call_that_is_made_again(place):
    def fail(task: str) -> str:
        return boom(pay(task))

    steps = {"step": fail, "tool": lambda t: tool(fail)(t), "once": lambda t: once(fail, t)}
    runner = Runner(steps[place])
    assert runner.resume(runner.run("a"), retry_failed=True).usage.usd == 0.5


def test_retry_failed_does_not_count_a_call_that_is_replayed():
    runner = Runner(lambda task: boom(pay(once(str.upper, task))))
    assert runner.resume(runner.run("a"), retry_failed=True).usage.usd == 0.25


def test_a_try_that_reuses_a_result_pays_nothing():
    assert Retry(lambda task: boom(once(pay, task)), backoff=0).run("a").usage.usd == 0.25
    assert Retry(lambda task: boom(pay(task)), attempts=3, backoff=0).run("a").usage.usd == 0.75


def test_a_fork_keeps_earlier_spends_and_pays_only_for_the_rest(store):
    budget = Budget(usd=1, key="k")
    runner = Runner(PatternChain([pay, pay]), budget=budget, store=store)
    first = runner.run("a")
    assert runner.fork(first, first.children[0].children[1].trace).usage.usd == 0.5
    assert runner.run("a").usage.usd == 0.25  # all that was left


def pay_and_die(task):
    pay(task)
    if os.environ.get("SPEND_TEST_DIES"):
        os.kill(os.getpid(), signal.SIGKILL)
    return task


def run_and_die(store):
    os.environ["SPEND_TEST_DIES"] = "1"
    Runner(pay_and_die, store=store).run("a", run_id="r")


@needs_signals
def test_a_spend_outlasts_a_kill_and_check_does_not_make_the_call_again(store, monkeypatch):
    start(run_and_die, store).join()
    runner, calls = Runner(pay_and_die, store=store), []
    assert runner.store.load("r").usage == runner.store.runs()[0].usage == CALL
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "pay", calls.append)
        assert runner.check() == calls == []
    assert runner.resume("r").usage == CALL + CALL


def test_check_writes_nothing(store):
    prices = [1, 2]

    def step(task):
        current_run().spend(Usage(usd=prices.pop()))
        return ask_human("Go?", task)

    runner = Runner(step, budget=Budget(usd=9, key="k"), store=store)
    runner.run("a")
    before = dump(store, every_table=True)
    assert runner.check() == prices == []
    assert dump(store, every_table=True) == before


def test_branches_lose_no_spend():
    result = Parallel([lambda task: "".join(pay("") for _ in range(50))] * 8).run("a")
    assert result.usage.model_calls == 400


def unpriced(task: str) -> str:
    current_run().spend(Usage(input_tokens=5))
    return task


def test_tokens_with_no_price_cannot_be_held_to_dollars():
    assert Runner(unpriced, budget=Budget(tokens=9)).run("a").usage.usd is None
    model = ScriptedModel([ToolCall("unpriced", {"task": "a"}), "done"], usd=0)
    for pattern in unpriced, ReActAgent([unpriced], model=model):
        with pytest.raises(ConfigError, match=r"spend\(\) was given a usage of unknown price"):
            Runner(pattern, budget=Budget(usd=1)).run("a")


@pytest.mark.parametrize(
    "usage",
    [
        0.5,
        {"usd": 1},
        Usage(usd=-1),
        Usage(usd=math.nan),
        Usage(usd=math.inf),
        Usage(usd="1"),
        Usage(input_tokens=-1),
        Usage(output_tokens=math.inf),
        Usage(model_calls=None),
        Usage(web_searches=10**30),
    ],
    ids=repr,
)
def test_what_is_no_cost_is_refused(usage):
    def step(task):
        with pytest.raises((ConfigError, WrongTypeError), match=r"spend\(\)"):
            current_run().spend(usage)
        return task

    assert Runner(step).run("a").raise_for_error().usage == Usage()
