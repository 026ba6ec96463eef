"""However a random tree is interrupted, it ends alike, repeats no effect and keeps its budgets.

`--rounds N` tries N trees, and N / 10 points in each other test. `--seed` is the first tree's.
"""

import itertools
import os
import random
import tempfile
from pathlib import Path

import attrs
import pytest

from brain.stores import open_store
from tests.simulation.interrupts import INTERRUPTS
from tests.simulation.play import Play
from tests.simulation.scenario import scenario_for
from tests.simulation.trees import KINDS, Grower
from tests.stores.raw import needs_signals

pytestmark = [needs_signals, pytest.mark.filterwarnings("ignore")]  # of forks, and lost Ctrl-Cs

ROUNDS, PER_TEST = 200, 50
# What must occur in some run, and what a scenario needs for it to be worth a try.
OUTCOMES = {
    "pause": {"review"},
    "rejection": {"rejected_tool"},
    "outage": {"agent", "outage"},
    "no store": {"saga"},
    "reminder": {"ignored_review"},
    "reuse": {"retry"},
    "undo": {"saga", "failure"},
    "cache hit": {"runner cache", "shares_cache"},
    "compacted": {"compaction"},
    "steered": {"steer", "react_agent"},
    "fork": {"fork"},
    "refused fork": {"fork", "saga", "failure", "tool_call undo"},
}


def pytest_generate_tests(metafunc):
    """Many short tests, so that workers can share them."""
    if "seeds" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ["--seed", "--rounds"])
        every = range(first, first + (count or ROUNDS))
        parts = [every[start : start + PER_TEST] for start in range(0, len(every), PER_TEST)]
        metafunc.parametrize("seeds", parts, ids=lambda part: f"{part[0]}-{part[-1]}")


@pytest.fixture
def rounds(request):
    return max(1, (request.config.getoption("--rounds") or ROUNDS) // 10)


@pytest.fixture
def folder():
    """In memory where that is possible, since most of a store's time goes on waiting for a disk."""
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=in_memory) as name:
        yield Path(name)


@pytest.fixture
def sqlite(folder):
    with open_store(folder / "runs.db") as store:
        yield store


@pytest.fixture
def postgresql(postgres):
    with open_store(postgres.new_database()) as store:
        yield store


def play(seed, folder, store, test="random_trees"):
    try:
        runs = Play(scenario_for(seed), folder, store)
        return runs.interrupted(runs.cuts())
    except BaseException as error:
        error.add_note(
            f"To run it alone: pytest tests/simulation -k {test} --seed {seed} --rounds 1"
        )
        raise


def test_random_trees(seeds, folder, sqlite):
    for seed in seeds:
        play(seed, folder, sqlite)


def test_trees_in_postgresql(request, rounds, folder, postgresql):
    for seed in range(first := request.config.getoption("--seed"), first + rounds):
        play(seed, folder, postgresql, "trees_in_postgresql")


def test_every_feature_and_interrupt_occurs(folder, sqlite):
    options = {f"{name} {option}" for name, kind in KINDS.items() for option in kind.options}
    missing = {*KINDS, *options, *INTERRUPTS, *OUTCOMES}
    for seed in range(1_000_000, 1_020_000):
        if could_show(scenario_for(seed), missing):
            missing -= play(seed, folder, sqlite)
    assert not missing


def could_show(scenario, missing):
    nodes = list(scenario.tree.walk())
    features = {f"{node.kind} {option}" for node in nodes for option in node.options}
    features |= {node.kind for node in nodes} | {name for name, _ in scenario.interrupts}
    features |= {name for name in ("outage", "shares_cache", "fork") if getattr(scenario, name)}
    return any(OUTCOMES.get(name, {name}) <= features for name in missing)


def at_every_point(runs, cut):
    """Interrupt one run at its first point, another at its second, and so on."""
    for point in itertools.count():
        if cut not in (seen := runs.interrupted([(cut, point)])):
            return
        yield seen


def test_a_saga_is_undone_whichever_write_fails(folder, sqlite):
    g = Grower(random.Random(0), 0)
    book = g.node("tool_call", undo=1, approval=0, idempotent=0)
    tree = g.node("saga", g.chain(book, g.node("failure")))
    plain = {"stored": True, "outage": False, "retry_failed": False, "fork": None}
    runs = Play(attrs.evolve(scenario_for(0), tree=tree, **plain), folder, sqlite)
    assert {"call in doubt", "undo in doubt"} <= set().union(*at_every_point(runs, "failing_write"))


@pytest.mark.timeout(0)
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.parametrize("cut", ["ctrl_c_at_a_statement", "kill", "failing_write"])
def test_an_interrupt_at_every_statement_of_the_store(request, rounds, folder, database, cut):
    store, done = request.getfixturevalue(database), 0
    for seed in itertools.count(len(cut + database) * 100_000):
        scenario = scenario_for(seed)
        kinds = [node.kind for node in scenario.tree.walk()]
        if "react_agent" not in kinds or not 2 <= len(kinds) <= 3 or "rejected_tool" in kinds:
            continue
        outage = database == "sqlite" and done == 0
        scenario = attrs.evolve(scenario, stored=True, fork=None, outage=outage or scenario.outage)
        done += len(list(at_every_point(Play(scenario, folder, store), cut)))
        if done >= 2 * rounds:
            break
