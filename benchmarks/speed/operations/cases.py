"""The table of cases, and the patterns and stores that they share.

A case sets up work of a given size, and yields a function that does it and says whether it went
well. If the work uses up its input, as cancelling a run does, the case yields a `Change`.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from brain.patterns import HITL, Agent, Parallel, PatternChain, Runner
from brain.testing import ScriptedModel

CASES = {}


class Change(NamedTuple):
    """Work that needs a new target for each round. Only `do` is timed.

    Attributes:
        prepare: Makes the target, such as a waiting run.
        do: Works on the target, and says whether that went well.
        is_made: Says whether the store shows the change to the target.
    """

    prepare: Callable
    do: Callable
    is_made: Callable

    @classmethod
    def of_nothing(cls, work):
        """Work that can be repeated as it is."""
        return cls(lambda: None, lambda _: work(), lambda _: True)


def case(name, unit, small, large):
    def add(function):
        CASES[name] = contextlib.contextmanager(function), unit, small, large
        return function

    return add


def agent(usd=0.002):
    return Agent(model=ScriptedModel(lambda messages: "Yes [1].", usd=usd, name=f"at {usd}"))


def tree(calls):
    return PatternChain([Parallel([agent(), agent()]) for _ in range(calls // 2)])


def labelled(count):
    return [(f"Is {number} a number?", "Yes [1].") for number in range(count)]


def stored(runs, pattern=None):
    runner = Runner(pattern or agent(), store="runs.db", tags={"user": "a"})
    for number in range(runs):
        runner.run(f"Task {number}", run_id=str(number))
    return runner


def waiting(runs):
    return stored(runs, HITL(agent()))


def has_status(runner, id, status):
    return id in {run.id for run in runner.store.runs(status)}
