"""However a random tree is interrupted, it ends alike, repeats no effect and keeps its budgets.

`--rounds N` tries N trees, and N / 10 points in each other test. `--seed` is the first tree's.
"""

import itertools
import os
import tempfile
from pathlib import Path

import attrs
import pytest

from brain.stores import open_store
from tests.simulation.interrupts import INTERRUPTS
from tests.simulation.play import Play
from tests.simulation.scenario import scenario_for
from tests.simulation.trees import KINDS
from tests.stores.raw import needs_signals

pytestmark = [needs_signals, pytest.mark.filterwarnings("ignore")]  # of forks, and lost Ctrl-Cs

ROUNDS, PER_TEST = 200, 50
OUTCOMES = {
    *("pause", "rejection", "call in doubt", "undo in doubt", "outage", "no store"),
    *("reuse", "undo", "cache hit", "compacted", "fork", "refused fork"),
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
    return missing & (features | OUTCOMES)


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
        runs, point = Play(scenario, folder, store), 0
        while cut in runs.interrupted([(cut, point)]):
            point += 1
        if (done := done + point) >= 2 * rounds:
            break
