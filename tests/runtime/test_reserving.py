"""Every kind of budget sets a call's likely cost aside, so that calls in flight cannot pass it."""

import contextlib
import os
import pickle
import random
import signal
import sqlite3
import threading
import time

import pytest

from brain._runtime import spending
from brain.errors import ConfigError, ModelError
from brain.evals import run_batch
from brain.models import Recorded
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Map,
    Parallel,
    PatternChain,
    Race,
    Reply,
    Runner,
    Usage,
    ask_model,
)
from brain.testing import ScriptedModel
from tests.parts import Ask, Do, echo_model
from tests.stores.raw import needs_signals, start


class Own:
    """A user's model, which tells its cost only in its reply. `during` runs inside each call."""

    def __init__(self, usd=0.01, written=5, during=lambda: time.sleep(0.01)):
        self.usd, self.written, self.during, self.calls = usd, written, during, []

    def complete(self, request):
        self.calls.append(request)
        self.during()
        return Reply("Hi", usage=Usage(input_tokens=5, output_tokens=self.written, usd=self.usd))


def scripted(usd=0.01, during=lambda: time.sleep(0.01)):
    return ScriptedModel(lambda messages: (during(), "Hi")[1], usd=usd)


def many(count, model=None):
    return Map(Agent(model=model), split=lambda task: [task] * count, reduce="".join)


@pytest.fixture(params=["plain", "key", "total"])
def under(request, tmp_path):
    """Runs a pattern under limits, which are a run's own, shared through a store, or a batch's."""

    def run(pattern, **limits):
        if request.param == "total":
            return run_batch(pattern, ["x"], total=Budget(**limits))[0]
        if request.param == "plain":
            return Runner(pattern, budget=Budget(**limits)).run("x")
        return Runner(pattern, budget=Budget(**limits, key="a"), store=tmp_path / "db").run("x")

    return run


@pytest.mark.parametrize("make", [scripted, Own])
def test_a_map_of_200_keeps_to_five_cents(under, make):
    result = under(many(200, model := make()), usd=0.05)
    assert (result.stop_reason, len(model.calls)) == ("budget", 5)
    assert result.usage.usd == pytest.approx(0.05)


@pytest.mark.parametrize("make", [scripted, Own])
def test_a_total_holds_at_eight_workers(make):
    results = run_batch(Agent(), ["x"] * 40, model=make(0.08), total=Budget(usd=0.5), workers=8)
    assert results.usage.usd == pytest.approx(0.56)


@pytest.mark.parametrize("make", [scripted, Own])
def test_a_cheap_models_call_says_nothing_of_a_dear_ones(under, make):
    dear = make()
    under(PatternChain([Agent(model=make(0.0001)), many(50, dear)]), usd=0.05)
    assert len(dear.calls) == 5


def test_short_answers_to_a_classifier_say_nothing_of_a_writers(under):
    def reply(messages):
        time.sleep(0.01)
        return "yes" if messages[0].text == "Classify." else "word " * 1500

    model = ScriptedModel(reply)
    chain = PatternChain([*[Agent("Classify.")] * 10, many(50)], model=model)
    assert 6000 <= under(chain, tokens=6000).usage.tokens < 6000 + 1510


def test_a_long_prompt_and_max_tokens_are_set_aside(under):
    writer = Own(written=20_000)
    writer.max_tokens = 20_000
    assert under(many(30, writer), tokens=50_000).usage.model_calls == 3
    reader = PatternChain([lambda task: "word " * 30_000, many(30, scripted())])
    assert under(reader, tokens=150_000).usage.tokens < 150_000 + 30_010


def test_a_model_is_expected_to_cost_what_it_did_before(under):
    dear = Own(usd=2)
    assert under(PatternChain([Agent(model=dear), many(30, dear)]), usd=7).usage.usd == 8


def test_in_a_list_of_models_the_dearest_is_expected(under):
    down, dear = ScriptedModel(lambda messages: ModelError("down"), usd=0.0001), scripted(0.5)
    assert under(many(30, [down, dear]), usd=2).usage.usd == 2


@pytest.mark.parametrize("make", [scripted, Own])
def test_a_roomy_budget_lets_the_very_first_calls_run_together(under, make):
    model = make(during=threading.Barrier(16, timeout=30).wait)
    assert under(many(16, model), usd=5, tokens=100_000, model_calls=16).ok


@pytest.mark.parametrize("make", [scripted, Own])
def test_a_roomy_budget_leaves_a_race_to_the_quicker(under, make):
    began, over = threading.Event(), threading.Event()
    slow = Agent(model=make(during=lambda: (began.set(), over.wait(30))))
    quick = PatternChain([Do(lambda task: began.wait(30)), Agent(model=make())], name="quick")
    result = under(Race([slow, quick]), usd=1, tokens=10_000)
    over.set()
    assert result.metadata["winner"] == "quick"


def test_no_call_is_refused_on_an_estimate(under):
    model = Own(usd=0.001)
    model.max_tokens = 100_000
    assert under(many(10, model), usd=0.01, tokens=100).ok


def test_a_count_is_used_to_the_last_call_beside_a_limit_that_makes_calls_wait(under):
    inner = Runner(many(20, model := scripted()), budget=Budget(model_calls=4))
    under(inner, tokens=1000)
    assert len(model.calls) == 4


def test_calls_inside_a_model_wait_for_each_other_and_not_for_the_call_around_them(under):
    inner = scripted()
    outer = ScriptedModel(lambda messages: ask_model("inner", model=inner).text, usd=0)
    assert under(many(30, outer), usd=0.05).stop_reason == "budget"
    assert len(inner.calls) == 5


def test_waiting_for_a_budget_and_for_max_concurrency_is_no_deadlock(under):
    outer = ScriptedModel(lambda messages: ask_model("inner", model=scripted()).text)
    assert under(Runner(many(8, outer), max_concurrency=2), tokens=500).ok


def test_a_branch_that_pauses_holds_nothing_back(under):
    result = under(Parallel([HITL(Agent()), many(5)], model=(model := scripted())), tokens=500)
    assert (result.suspended, len(model.calls)) == (True, 6)


def test_a_deadline_ends_a_wait(under):
    began, over = threading.Event(), threading.Event()
    stuck = Agent(model=Own(during=lambda: (began.set(), over.wait(30))))
    late = Runner(Agent(model=(never := Own())), budget=Budget(seconds=0.05))
    ends = []
    waiting = Do(lambda task: (began.wait(30), ends.append(late.run(task)), over.set()))
    result = under(Parallel([stuck, waiting]), usd=0.05)
    assert (ends[0].stop_reason, never.calls) == ("deadline", [])
    assert result.usage.model_calls == 1


def test_a_loser_that_never_returns_is_not_waited_for_for_ever(under, monkeypatch):
    monkeypatch.setattr(spending, "LEFT_BEHIND", 0.05)
    began, over, returned = threading.Event(), threading.Event(), []
    stuck = Agent(model=Own(during=lambda: (began.set(), returned.append(over.wait(30)))))
    chain = PatternChain([Race([stuck, Do(lambda task: began.wait(30))]), Agent(model=Own())])
    assert under(chain, usd=0.05).ok and not returned
    over.set()


@pytest.mark.parametrize(("usd", "reason", "calls"), [(0.01, "done", 2), (0.05, "budget", 1)])
def test_a_stream_that_is_not_read_holds_no_other_run_back(store, monkeypatch, usd, reason, calls):
    monkeypatch.setattr(spending, "LEFT_BEHIND", 0.05)
    budget = Budget(model_calls=2, usd=0.05, key="a")
    runner = Runner(Agent(), model=(model := Own(usd)), store=store, budget=budget)
    events = runner.stream("x")
    next(event for event in events if event.span.kind == "model")
    assert runner.run("x").ok
    assert (list(events)[-1].result.stop_reason, len(model.calls)) == (reason, calls)


def test_the_calls_of_losers_count_though_their_runs_are_over(store):
    over, together = threading.Event(), threading.Barrier(2, timeout=30)
    slow = Own(during=lambda: (together.wait(), over.wait(30)))
    quick = Own(during=together.wait)
    race = Race([Agent(model=slow), Agent(model=quick)])
    runner = Runner(race, store=store, budget=Budget(model_calls=6, key="a"))
    reasons = [runner.run("x").stop_reason for _ in range(5)]
    over.set()
    assert (reasons, len(slow.calls + quick.calls)) == (["done"] * 3 + ["budget"] * 2, 6)


@pytest.mark.parametrize(("outer", "inner"), [(4, 4), (4, 9), (9, 4)])
@pytest.mark.parametrize("limit", ["model_calls", "usd"])
def test_nested_runners_with_one_key_count_once_and_keep_both_limits(store, limit, outer, inner):
    nested = Runner(many(12, model := scripted(1)), budget=Budget(**{limit: inner}, key="a"))
    Runner(nested, store=store, budget=Budget(**{limit: outer}, key="a")).run("x")
    assert len(model.calls) == 4
    Runner(many(12, model), store=store, budget=Budget(**{limit: 6}, key="a")).run("x")
    assert len(model.calls) == 6


def killed_in_its_third_call(store, budget):
    def reply(messages):
        return os.kill(os.getpid(), signal.SIGKILL) if len(model.calls) == 3 else "Hi"

    model = ScriptedModel(reply, usd=1)
    Runner(Ask(9), model=model, store=store, budget=budget).run("x", run_id="r")


@needs_signals
@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize("limit", [{"usd": 3}, {"model_calls": 3}])
def test_calls_that_finished_before_a_kill_still_count(store, key, limit):
    budget, model = Budget(**limit, key=key), echo_model(usd=1)
    start(killed_in_its_third_call, store, budget).join()
    result = Runner(Ask(9), model=model, store=store, budget=budget).resume("r")
    assert (result.stop_reason, result.usage.usd, len(model.calls)) == ("budget", 3, 1)


def test_the_sums_of_an_older_store_stand_and_its_reservations_go(tmp_path):
    model, path = echo_model(), tmp_path / "db"
    runner = Runner(Ask(9), model=model, store=path, budget=Budget(5, key="a"))
    Runner(str, store=path).run("x")
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("INSERT INTO brain_spent VALUES ('a', '', 3, 0, 30, 0)")
        db.execute("INSERT INTO brain_held VALUES ('0af3', 'a', '', 1, 1, 'host 1 - 00')")
    assert (runner.run("x").stop_reason, len(model.calls)) == ("budget", 2)


@pytest.mark.parametrize("seed", range(8))
def test_no_tree_passes_a_limit_by_more_than_one_call(under, seed):
    rng = random.Random(seed)
    models = [scripted(0.03), scripted(0.001), Own(0.02)]

    def tree(depth):
        if not depth:
            return Agent(model=rng.choice([*models, models[:2]]))
        children = [tree(depth - 1) for _ in range(rng.randint(2, 4))]
        return rng.choice([Parallel, Parallel, PatternChain, Race])(children)

    limit = rng.uniform(0.02, 0.2)
    under(tree(3), usd=limit)
    assert 0 < sum(model.usd * len(model.calls) for model in models) < limit + 0.03


class Unpriced:
    def __init__(self):
        self.calls = []

    def complete(self, request):
        self.calls.append(request)
        return Reply("Hi", usage=Usage(input_tokens=5_000_000) + Usage(output_tokens=5_000_000))


def test_a_model_that_states_no_price_is_not_free(under, tmp_path):
    for model in Unpriced(), [Unpriced(), Unpriced()], Recorded(Unpriced(), tmp_path / "r.json"):
        assert Agent(model=model).run("x").usage.usd is None
    with pytest.raises(ConfigError, match="price of the model 'Unpriced' is unknown"):
        under(many(20, model := Unpriced()), usd=0.05)
    assert len(model.calls) == 1


def test_a_price_of_nothing_is_a_price_also_when_pickled_or_replayed(tmp_path):
    def usd(usage):
        model = pickle.loads(pickle.dumps(ScriptedModel([Reply("Hi", usage=usage)])))
        return ask_model("x", model=model).usage.usd

    assert (usd(Usage(input_tokens=1, usd=0.0)), usd(Usage(input_tokens=1))) == (0, None)
    for mode in "auto", "replay":
        assert Agent(model=Recorded(Own(0.0), tmp_path / "r.json", mode)).run("x").usage.usd == 0
    assert (Usage() + Usage(usd=2)).usd == 2 and Usage().usd == 0


def test_a_model_that_can_price_tokens_need_not_state_usd():
    model = Unpriced()
    model.usd_for = lambda usage: usage.tokens / 1e6
    assert Runner(Agent(), model=model, budget=Budget(usd=50)).run("x").usage.usd == 10


def test_a_model_that_counts_no_tokens_is_held_to_tokens(under):
    model = ScriptedModel(lambda messages: Reply("A reply of some length."))
    assert (under(many(9, model), tokens=10).stop_reason, len(model.calls)) == ("budget", 1)
