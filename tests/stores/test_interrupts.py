"""Wherever a run is cut short, it resumes, loses nothing and repeats no effect.

`--rounds N` makes each test try N interrupts.
"""

import contextlib
import itertools
import random
import time

import pytest

from brain.errors import ChangedCodeError
from brain.patterns import HITL, PatternChain, Runner
from brain.stores import open_store
from tests.stores import interrupts
from tests.stores.interrupts import Trial, takes_signals, touches_store, watching
from tests.stores.raw import needs_signals

pytestmark = [needs_signals, pytest.mark.filterwarnings("ignore")]  # of forks, and lost Ctrl-Cs


@pytest.fixture
def trials(tmp_path):
    numbers = itertools.count()
    return lambda seed, store, outage: Trial(seed, store, tmp_path / f"r{next(numbers)}", outage)


@pytest.fixture
def rounds(request):
    return request.config.getoption("--rounds") or 60


def check(trial, calm, retry_failed):
    interrupts.wait_for_branches()
    had_outage = calm is None
    result = trial.finish(retry_failed)
    paid, model = trial.lines("paid"), trial.lines("model")
    assert len(paid) == len(set(paid))
    for place, line in enumerate(model):
        if "finished" in line:
            assert line.replace("finished", "called") not in model[place:]
    assert not isinstance(result.exception, ChangedCodeError), result.error
    if not had_outage:  # else the retry may take another course
        assert (result.answer, result.ok, len(paid)) == calm
    if trial.store is not None:
        assert trial.runner.store.load(trial.run_id).answer == result.answer
        [listed] = trial.runner.store.runs()
        assert (listed.status, listed.pending) == ("done" if result.ok else "failed", [])
        trial.runner.store.delete(trial.run_id)


def undisturbed(trial, counts=lambda *event: False):
    """How a trial ends, unless it has an outage, and its number of points to interrupt."""
    outage = trial.outage
    with watching(counts) as counter:
        result = trial.finish()
    assert result.ok or outage
    if trial.store is not None:
        trial.runner.store.delete(trial.run_id)
    return None if outage else (result.answer, True, len(trial.lines("paid"))), next(counter)


@pytest.mark.parametrize(
    "cut", [interrupts.by_ctrl_c, interrupts.by_kill, interrupts.by_failing_write]
)
def test_an_interrupt_at_every_statement_of_the_store(store, trials, rounds, cut):
    done = 0
    open_store(store).close()
    for seed in itertools.count(len(cut.__name__) * 1000 + store.startswith("postgres") * 500):
        calm, points = undisturbed(trials(seed, store, seed % 3 == 0), touches_store)
        for point in range(points):
            trial = trials(seed, store, seed % 3 == 0)
            cut(trial, touches_store, point)
            check(trial, calm, retry_failed=point % 4 < 2)
        if (done := done + points) >= rounds:
            break


@pytest.mark.parametrize("stored", [True, False])
def test_ctrl_c_at_any_call_inside_the_library(tmp_path, trials, rounds, stored):
    store = str(tmp_path / "runs.db") if stored else None
    for seed in range(max(rounds // 10, 22)):
        rng, outage = random.Random(seed), seed % 3 == 0
        calm, points = undisturbed(trials(seed, store, outage), takes_signals)
        for point in rng.sample(range(points), 10 if rounds > 60 else 3):
            trial = trials(seed, store, outage)
            interrupts.by_ctrl_c(trial, takes_signals, point)
            if stored or trial.last:  # without a store, only a result holds a run
                check(trial, calm, retry_failed=rng.random() < 0.5)


def test_a_real_ctrl_c_at_a_random_moment(store, trials, rounds):
    landed = 0
    for seed in itertools.count():
        rng, outage, began = random.Random(seed), seed % 3 == 0, time.perf_counter()
        calm, _ = undisturbed(trials(seed, store, outage))
        seconds = time.perf_counter() - began
        for _ in range(10):
            trial = trials(seed, store, outage)
            landed += interrupts.by_timer(trial, rng.random() * seconds / 2)
            check(trial, calm, retry_failed=rng.random() < 0.5)
        if landed >= rounds:
            break


def test_ctrl_c_at_every_call_of_a_run_that_asks_a_person(tmp_path):
    runner = Runner(PatternChain([str.title, HITL()]), store=tmp_path / "runs.db")
    runner.run("warm up")
    with watching(takes_signals) as counter:
        runner.run("x")
    for point in range(next(counter)):
        press = watching(takes_signals, point, interrupts.press_ctrl_c)
        with contextlib.suppress(KeyboardInterrupt), press:
            runner.run("x", run_id=str(point))
        question = runner.run("x", run_id=str(point)).waiting_for
        assert runner.resume(str(point), answers={question["id"]: "approve"}).answer == "X"
