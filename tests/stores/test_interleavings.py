"""Random work on one store by several actors at once, checked against what should be there.

Each actor has runs of its own, whose every state a dict predicts. All of them also fight over two
shared runs, which must stay whole. The seed fixes who does what, and the system decides when.
For a longer search, pass `--rounds N`.
"""

import collections
import contextlib
import functools
import os
import random
import threading
import traceback

import pytest

from brain.errors import ConfigError, RunBusyError, UnknownRunError
from brain.patterns import Runner, ask_human, current_run, once
from brain.stores import open_store
from tests.parts import Do
from tests.stores.raw import forked, needs_fork, sql

pytestmark = [pytest.mark.timeout(0), pytest.mark.filterwarnings("ignore:.*multi-threaded")]

SHARED = ["shared-a", "shared-b"]
MOVES = ["run", "run", "run", "resume", "resume", "retry", "read", "list", "cancel", "delete"]
OVER = ("done", "failed", "cancelled")
# What a move makes of a run's status. Any other pair leaves it as it is.
MODEL = {
    ("run", None): "suspended",
    ("resume", "suspended"): "failed",
    ("retry", "failed"): "done",
    ("cancel", "suspended"): "cancelled",
    **{("delete", status): None for status in ("suspended", *OVER)},
}


class World:
    """A run reserves, asks a person and pays. Then it fails, unless it is being retried."""

    def __init__(self, place, folder):
        self.log = folder / "log"
        self.store = open_store(place)
        self.runner = Runner(Do(self.order), store=self.store)

    def order(self, task):
        ticket = once(lambda: self.note("reserve", os.urandom(8).hex()))
        ask_human(f"Pay for {task}?", task)
        once(lambda: self.note("pay", ticket))
        return once(self.deliver, task)

    def deliver(self, task):
        if current_run().context != "retry":
            raise ConnectionError("the courier is down")
        return task

    def note(self, what, text):
        with self.log.open("a") as log:
            log.write(f"{what} {text!r}\n")
        return text

    def move(self, move, name):
        """Whatever comes back must be about the run that was named."""
        if move == "run":
            result = self.runner.run(name, run_id=name, context="first")
        elif move == "resume":
            answers = {each["id"]: "approve" for each in self.store.load(name).pending}
            result = self.runner.resume(name, answers=answers or None, context="first")
        elif move == "retry":
            result = self.runner.resume(name, retry_failed=True, context="retry")
        elif move == "read":
            assert {event["draft"] for event in self.store.audit(name)} <= {name}
            result = self.store.load(name)
        elif move == "list":
            return self.listing()
        else:
            return getattr(self.store, move)(name)
        assert result.answer == name or not result.ok
        assert all(question["draft"] == name for question in result.pending)
        assert result.stop_reason != "cancelled" or name in SHARED or self.cancelled(name)
        return result

    def cancelled(self, name):
        return f"cancel {name!r}\n" in self.log.read_text()

    def listing(self):
        runs = self.store.runs()
        for run in runs:
            assert run.task == run.id and all(each["draft"] == run.id for each in run.pending)
            assert run.status != "suspended" or run.pending
        return {run.id: run.status for run in runs}

    def act(self, actor, seed, pruning):
        rng, model = random.Random(f"{seed} {actor}"), {}
        try:
            for _ in range(8):
                move = rng.choice(MOVES + ["prune"] * 2 * pruning + ["close"])
                if move == "prune":
                    self.store.prune(0)
                elif move == "close":
                    self.store.close()
                elif rng.random() < 0.5:
                    self.fight(move, rng.choice(SHARED))
                else:
                    self.follow(model, move if model else "run", f"own-{actor}", pruning)
            for name, status in model.items():
                self.note("expect", f"{name} {status}")
        except BaseException:
            self.note("error", traceback.format_exc())

    def fight(self, move, name):
        try:
            self.move(move, name)
        except RunBusyError:
            pass
        except UnknownRunError:
            assert move != "run"
        except (ConfigError, ValueError) as error:  # another actor answered first
            assert move == "resume", error

    def follow(self, model, move, name, pruning):
        before = model.get(name)
        prunable = pruning and before in OVER
        if move == "cancel" and before == "suspended":
            self.note("cancel", name)
        try:
            result = self.move(move, name)
        except UnknownRunError:
            assert before is None or prunable, f"{name} was {before}, and is lost"
            before = None
            model[name] = None
        else:
            if prunable and move == "run" and result.suspended:
                before = None
            model[name] = MODEL.get((move, before), before)
        assert agrees(self.listing().get(name), model[name], pruning), (move, before)

    def check(self, pruning):
        listed = self.listing()
        assert "running" not in listed.values(), "a run is stranded"
        for name in [name for name, status in listed.items() if status == "suspended"]:
            assert "courier" in self.move("resume", name).error
        lines = self.log.read_text().splitlines()
        assert not [line for line in lines if line.startswith("error")]
        effects = collections.Counter(line for line in lines if line.startswith(("reserve", "pay")))
        assert set(effects.values()) <= {1}, "an effect was repeated"
        for line in lines:
            if line.startswith("expect"):
                name, status = line.split("'")[1].split()
                assert agrees(listed.get(name), None if status == "None" else status, pruning)
        assert self.store.prune(0) == len(listed)


def agrees(found, expected, pruning):
    return found == expected or (pruning and found is None and expected in OVER)


@contextlib.contextmanager
def threaded(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    yield
    thread.join(120)
    assert not thread.is_alive()


@pytest.mark.parametrize("other", [threaded, pytest.param(forked, marks=needs_fork)])
def test_nothing_is_lost_stranded_or_repeated(store, tmp_path, request, other):
    world = World(store, tmp_path)
    for seed in range(request.config.getoption("--rounds", None) or 10):
        print("seed", seed)
        world.log.write_text("")
        pruning = seed % 3 == 0
        with contextlib.ExitStack() as actors:
            for actor, start in enumerate([threaded, other, other]):
                actors.enter_context(start(functools.partial(world.act, actor, seed, pruning)))
        world.check(pruning)
    assert sql(store, "SELECT count(*) FROM brain_entries") == [(0,)]
