"""A batch with no `workers` finds its provider's limit. `benchmarks/batch_limits.py` times it."""

import threading
import time
from contextlib import contextmanager

import pytest

from brain._runtime import threads
from brain.authoring import BasePattern, PatternResult, ask_model, current_run
from brain.evals import run_batch
from brain.models import OpenAIChat, Price, Usage
from brain.patterns import Agent, Budget, Loop, Parallel, PatternChain, Race, Runner
from brain.testing import ScriptedModel
from tests.evals.parts import numbered
from tests.stub_server import Raw, StubServer

REFUSAL = Raw({"error": {"message": "Slow down."}}, 429, headers={"retry-after-ms": "20"})


class Crowd:
    """Counts the threads that are inside at once."""

    def __init__(self):
        self.now = self.most = 0
        self._lock = threading.Lock()

    def __getstate__(self):
        return {}

    @contextmanager
    def joined(self):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
        try:
            yield self.now
        finally:
            with self._lock:
                self.now -= 1

    def stay(self, seconds, reply):
        with self.joined():
            time.sleep(seconds)
        return reply


@contextmanager
def provider(script, **options):
    with StubServer(script) as server:
        yield OpenAIChat("m", base_url=server.url, api_key="k", **options), server


class Plain(BasePattern):
    def run(self, task):
        return PatternResult(ask_model(task).text)


@pytest.mark.parametrize(
    ("pattern", "calls"),
    [(Agent(), 1), (Plain(), 1), (Parallel([Agent(), Plain()]), 2), (Race([Agent()] * 2), 2)],
)
def test_it_widens_while_calls_only_wait(pattern, calls):
    calling = Crowd()
    with provider(lambda seen: calling.stay(0.4, "Yes.")) as (model, _):
        assert all(result.ok for result in run_batch(pattern, numbered(100), model=model))
    assert calling.most > 8 * calls


def test_workers_is_a_fixed_width():
    calling = Crowd()
    with provider(lambda seen: calling.stay(0.05, "Yes.")) as (model, _):
        run_batch(Agent(), numbered(60), model=model, workers=8)
    assert calling.most <= 8


def test_no_more_than_eight_tasks_run_the_users_code_at_once():
    calling, working = Crowd(), Crowd()

    def step(text):
        return working.stay(0.02, text)

    runner = Runner(PatternChain([step, Agent(), step, Plain(), step]), on_event=step)
    with provider(lambda seen: calling.stay(0.8, "Yes.")) as (model, _):
        assert all(result.ok for result in run_batch(runner, numbered(50), model=model))
    assert working.most <= 8 < calling.most


def test_a_model_of_the_users_own_is_their_code():
    calling = Crowd()
    run_batch(Agent(), numbered(80), model=ScriptedModel(lambda sent: calling.stay(0.05, "Yes.")))
    assert calling.most <= 8


@pytest.mark.parametrize("inner", [Agent(), Parallel([Agent()] * 2)])
def test_a_lock_that_is_held_through_a_call_stops_nothing(monkeypatch, inner):
    monkeypatch.setattr(threads, "_STUCK", 0.3)
    connections = threading.Semaphore(10)

    def step(task):
        with connections:
            return inner.run(task).answer

    with provider(lambda seen: Crowd().stay(0.1, "Yes.")) as (model, _):
        assert all(result.ok for result in run_batch(step, numbered(100), model=model))


def test_stopping_lets_no_more_tasks_into_the_users_code():
    working, until = Crowd(), time.monotonic() + 2.5

    def step(task):
        text = ask_model(task).text
        return working.stay(max(0, until - time.monotonic()) * (int(task[1:]) >= 8), text)

    with provider(lambda seen: Crowd().stay(0.2, "Yes.")) as (model, server):
        run_batch(step, numbered(200), model=model, total=Budget(seconds=2))
    assert working.most <= 8 < len(server.requests) - 8


def test_a_total_holds_though_the_long_replies_come_last():
    def script(seen):
        is_long = int(seen.body["messages"][-1]["content"][1:]) >= 60
        choices = [{"message": {"content": "Yes."}, "finish_reason": "stop"}]
        usage = {"prompt_tokens": 10, "completion_tokens": 4000 if is_long else 5}
        return Crowd().stay(0.5 if is_long else 0.05, Raw({"choices": choices, "usage": usage}))

    with provider(script, price=Price(1, 5)) as (model, _):
        results = run_batch(Agent(), numbered(300), model=model, total=Budget(usd=0.5))
    assert 0.5 <= results.usage.usd < 0.5 + 8 * 0.02


@pytest.mark.parametrize("status", [429, 503, 529])
def test_a_refusal_that_widening_brings_about_costs_no_retry_and_no_failing_over(status):
    calling = Crowd()

    def script(seen):
        with calling.joined() as now:
            return Raw(REFUSAL.body, status) if now > 12 else Crowd().stay(0.1, "Yes.")

    with provider(script, max_retries=0) as (model, server), provider([]) as (other, spare):
        results = run_batch(Agent(), numbered(150), model=[model, other])
    assert all(result.ok for result in results)
    assert 150 < len(server.requests) < 150 * 1.4
    assert spare.requests == []


def test_a_call_from_before_the_widening_may_be_the_one_that_is_refused_for_it():
    calling, is_crowded = Crowd(), threading.Event()

    def script(seen):
        if seen.body["messages"][-1]["content"] == "t0" and not is_crowded.is_set():
            is_crowded.wait(20)  # as if the request had been slow to arrive
            return REFUSAL
        with calling.joined() as now:
            if now > 12:
                is_crowded.set()
            return Crowd().stay(0.2, "Yes.")

    with provider(script, max_retries=0) as (model, server):
        assert all(result.ok for result in run_batch(Agent(), numbered(100), model=model))
    assert len(server.requests) == 101


@pytest.mark.parametrize("most", [2, 20])
def test_it_narrows_to_a_limit_and_loses_no_task(most):
    calling = Crowd()

    def script(seen):
        with calling.joined() as now:
            return REFUSAL if now > most else Crowd().stay(0.005 * most, "Yes.")

    with provider(script) as (model, server):
        assert all(result.ok for result in run_batch(Agent(), numbered(300), model=model))
    assert len(server.requests) < 300 * 1.25


def test_a_server_that_only_queues_is_given_no_more_than_it_answers_in_time():
    calling, one_at_a_time = Crowd(), threading.Lock()

    def script(seen):
        with calling.joined(), one_at_a_time:
            return Crowd().stay(0.02, "Yes.")

    with provider(script, timeout=4) as (model, server):
        assert all(result.ok for result in run_batch(Agent(), numbered(200), model=model))
    assert len(server.requests) == 200
    assert calling.most * 0.02 < 4 / 2


def test_a_quick_provider_does_not_flood_a_slow_one():
    calling, one_at_a_time = Crowd(), threading.Lock()

    def script(seen):
        with calling.joined(), one_at_a_time:
            return Crowd().stay(0.02, "Yes.")

    with (
        provider(lambda seen: Crowd().stay(0.1, "Yes.")) as (quick, _),
        provider(script, timeout=3) as (slow, _),
    ):
        pattern = PatternChain([Agent(model=quick), Agent(model=slow)])
        assert all(result.ok for result in run_batch(pattern, numbered(120)))
    assert calling.most * 0.02 < 3 / 2


def test_a_wait_for_its_turn_uses_none_of_a_tasks_own_seconds():
    first_eight = threading.Barrier(8)

    def script(seen):
        if int(seen.body["messages"][-1]["content"][1:]) >= 8:
            return "Yes."
        first_eight.wait()
        return Raw(REFUSAL.body, 429, headers={"retry-after": "3"})

    with provider(script) as (model, server):
        results = run_batch(Agent(), numbered(12), model=model, budget=Budget(seconds=2))
    assert [result.stop_reason for result in results] == ["deadline"] * 8 + ["done"] * 4
    assert len(server.requests) == 12


def test_a_total_is_not_spread_over_tasks_that_it_cannot_finish():
    with provider(lambda seen: Crowd().stay(0.05, "Yes.")) as (model, server):
        total = Budget(model_calls=200)
        results = run_batch(
            Loop(Agent(), max_iterations=2), numbered(300), model=model, total=total
        )
    assert len(server.requests) == 200
    assert sum(result.ok for result in results) >= 100 - 8


def test_calls_that_wait_for_a_budget_keep_no_others_from_ending():
    with provider(lambda seen: Crowd().stay(0.05, "Yes."), price=Price(1000, 2000)) as (model, _):
        results = run_batch(Agent(), numbered(200), model=model, total=Budget(usd=2))
    assert 2 <= results.usage.usd < 2.1


def test_the_bar_projects_the_whole_cost(capsys):
    model = ScriptedModel(lambda sent: Crowd().stay(0.15, "Yes."), usd=0.25)
    run_batch(Agent(), numbered(4), model=model, workers=1, progress=True)
    assert "$0.5000 of about $1.0000" in capsys.readouterr().err


def test_the_projection_does_not_go_by_the_tasks_that_end_first(capsys):
    def step(task):
        current_run().spend(Usage(usd=1.0 if task == "t0" else 0.25))
        return Crowd().stay({"t0": 0.8, "t1": 0.2, "t2": 1.4}[task], task)

    run_batch(step, numbered(3), progress=True)
    shown = capsys.readouterr().err
    assert "of about $1.8750" in shown and "of about $0.7500" not in shown


def test_a_batch_that_its_total_stopped_says_what_finishing_would_cost():
    model = ScriptedModel(lambda sent: "Yes.", usd=0.25)
    twice = Loop(Agent(), max_iterations=2)
    results = run_batch(twice, numbered(10), model=model, total=Budget(usd=1.25), workers=1)
    assert "Finishing the 8 tasks left would cost about $3.7500 more" in results[-1].error


def test_a_batch_takes_a_cache(tmp_path):
    model = ScriptedModel(lambda sent: "Yes.", usd=0.25)
    run_batch(Agent(), ["a", "b"], model=model, cache=tmp_path / "cache.db")
    results = run_batch(Agent(), ["a", "b", "c"], model=model, cache=tmp_path / "cache.db")
    assert (len(model.calls), results.spent.usd) == (3, 0.25)
    assert results.to_frame()["cached"].tolist() == [True, True, False]
