"""The ways to cut a run short. `INTERRUPTS` has a row for each.

Each is `f(trial, point)`. It takes the run on until that point, and says whether it got there.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal
import sqlite3
import sys
import threading
import traceback
from collections.abc import Callable

import attrs

from brain import patterns as p
from brain.errors import RunBusyError, StoreError, UnknownRunError
from tests.simulation.leaves import PRICE, STEERING, model_for
from tests.simulation.trees import Node, Site
from tests.simulation.trial import Trial, has_ended, wait_for_branches
from tests.stores.interrupts import press_ctrl_c, takes_signals, touches_store, watching
from tests.stores.raw import processes

INTERRUPTS = {}


@attrs.frozen
class Interrupt:
    """One way to cut a run short.

    Attributes:
        cut: The function.
        weight: How often it is picked.
        points: `f(calm)` is about how many points a run has, given its calm result.
        needs_store: Whether only a stored run can go on after it.
    """

    cut: Callable
    weight: float
    points: Callable
    needs_store: bool


def interrupt(weight, points, needs_store=True):
    def add(cut):
        INTERRUPTS[cut.__name__] = Interrupt(cut, weight, points, needs_store)
        return cut

    return add


def per_step(points):
    return lambda calm: points * len(list(calm.trace.walk()))


@interrupt(3, per_step(550), needs_store=False)
def ctrl_c_in_the_library(trial, point, counts=takes_signals):
    with contextlib.suppress(KeyboardInterrupt), watching(counts, point, press_ctrl_c) as count:
        trial.finish()
        return next(count) > point
    return True


@interrupt(2, per_step(5))
def ctrl_c_at_a_statement(trial, point):
    return ctrl_c_in_the_library(trial, point, touches_store)


@interrupt(1, per_step(700))
def real_ctrl_c(trial, microseconds):
    """A real SIGINT, wherever it happens to land."""
    target = threading.get_ident(), signal.SIGINT
    timer, finished = threading.Timer(microseconds / 1e6, signal.pthread_kill, target), False
    with contextlib.suppress(KeyboardInterrupt):
        timer.start()
        trial.finish()
        finished = True
        timer.cancel()
        timer.join()
    timer.join()
    return not finished


def _die_at(trial, point, go_on):
    with watching(touches_store, point, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        try:
            go_on(trial)
        except RunBusyError:  # a store that failed could not release it, and its owner lives
            if "failing_write" not in trial.seen:
                raise


@interrupt(2, per_step(5))
def kill(trial, point, go_on=Trial.finish):
    """A real SIGKILL. A fork is quickest, but the sandbox of a `CodeAgent` does not survive one."""
    has_sandbox = trial.scenario.tree.has("code_agent", "code_agent_with_a_pattern")
    context = processes() if has_sandbox else multiprocessing.get_context("fork")
    child = context.Process(target=_die_at, args=(trial, point, go_on), daemon=True)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL), "the process failed by itself"
    return child.exitcode != 0


@interrupt(6, per_step(5))
def failing_write(trial, point):
    def fail():
        # Each driver raises its own errors, and a cache is in SQLite beside either store.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if any(frame.f_globals.get("__name__", "").startswith("psycopg") for frame in frames):
            raise sys.modules["psycopg"].errors.DiskFull("could not extend file")
        raise sqlite3.OperationalError("database or disk is full")

    def writes(frame, event, argument):
        """The index of an agent's tools is in memory, so no disk can fail it."""
        names = (each.f_code.co_name for each, _ in traceback.walk_stack(frame))
        return touches_store(frame, event, argument) and "best_matches" not in names

    with contextlib.suppress(StoreError), watching(writes, point, fail) as count:
        trial.finish()
        return next(count) > point  # the run may have outlived it
    return True


class Closed(Exception):
    pass


@interrupt(3, per_step(2), needs_store=False)
def closed_stream(trial, point):
    """With no store and no earlier result, the run is lost."""
    count = itertools.count()

    def read(events):
        with contextlib.closing(events):
            for event in events:
                trial.trace = event.span if event.parent is None else trial.trace
                if event.result is None and next(count) == point:
                    raise Closed
        return event.result

    with contextlib.suppress(Closed):
        trial.finish(
            lambda runner, *given, **more: read(runner.stream(*given, **more)),
            lambda runner, *given, **more: read(runner.stream_resume(*given, **more)),
        )
        return False
    if trial.store is None and trial.held is None:
        wait_for_branches()
        # If it came to a pause first, its Runner still holds it by its id, and nothing is undone.
        trial.is_abandoned = "cancelled" in (trial.trace.error or "")
    return True


@interrupt(1, per_step(2))
def cancelled_task(trial, point):
    """As a server's shutdown cancels an `arun` or an `aresume`."""
    count = itertools.count()

    async def cancellable(work):
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        trial.listener = lambda _: next(count) == point and loop.call_soon_threadsafe(task.cancel)
        return await work

    try:
        trial.finish(
            lambda runner, *given, **more: asyncio.run(cancellable(runner.arun(*given, **more))),
            lambda runner, *given, **more: asyncio.run(cancellable(runner.aresume(*given, **more))),
        )
    except asyncio.CancelledError:
        return True
    finally:
        trial.listener = None
    return False


def _stopped_by(trial, budget):
    """Go on under this budget, and say whether it stopped the run."""
    trial.budget = budget
    result = trial.finish()
    wait_for_branches()
    trial.budget = None
    return result.stop_reason == "budget" and not has_ended(result)


def _with_room_for(trial, calls, limit, key=None, rival=contextlib.nullcontext):
    """Go on under a budget that has room for so many more model calls, and see that it holds."""
    if trial.outage:
        limit = "model_calls"  # a failed call has no price
    elif limit == "tokens" and trial.scenario.tree.has("compaction", "overspending"):
        limit = "usd"  # their tokens do not keep to any estimate
    before = len(trial.ledger.lines("asked"))
    most = calls + (0 if key else len(trial.ledger.lines("recorded")))
    budget = p.Budget(**{limit: most * (getattr(PRICE, limit) or 1)}, key=key)
    with rival(budget):
        is_stopped = _stopped_by(trial, budget)
    spent = len(trial.ledger.lines("asked")) - before
    assert spent <= calls + (limit != "model_calls"), f"{spent} calls, where {budget} left {calls}"
    # A call may be counted and never sent, if a crash or a race's end comes between.
    if is_stopped and trial.seen <= {"pause"} and not trial.scenario.tree.has("race"):
        assert before + spent >= most, f"{budget} refused a call after {before + spent}"
    return is_stopped


@interrupt(1.5, lambda calm: calm.usage.model_calls, needs_store=False)
def budget_of_model_calls(trial, point):
    return _with_room_for(trial, point, "model_calls")


@interrupt(1.5, lambda calm: calm.usage.tool_calls, needs_store=False)
def budget_of_tool_calls(trial, point):
    """A call that a crash left unfinished has been counted, so it may go on."""
    stored = trial.store.load(trial.run_id) if trial.store and trial.store.runs() else trial.held
    steps = stored.trace.walk() if stored and trial.seen - {"pause"} else ()
    room = point + sum(step.kind == "tool" and not step.ok for step in steps)
    before = len(trial.ledger.lines("ran"))
    is_stopped = _stopped_by(trial, p.Budget(tool_calls=point))
    assert len(trial.ledger.lines("ran")) - before <= room, f"over {point} tool calls were made"
    return is_stopped


@interrupt(1.5, lambda calm: calm.usage.model_calls, needs_store=False)
def budget_of_dollars(trial, point):
    return _with_room_for(trial, point + 1, "usd")


@interrupt(1, lambda calm: calm.usage.model_calls, needs_store=False)
def budget_of_tokens(trial, point):
    return _with_room_for(trial, point + 1, "tokens")


@interrupt(1.5, lambda calm: 2 * calm.usage.model_calls + 4)
def shared_budget(trial, point):
    """Another run spends from the same key meanwhile."""

    @contextlib.contextmanager
    def rival(budget):
        model = model_for(Site(trial, Node("agent", "rival", (), ())), lambda messages: "Yes.")
        runner = p.Runner(
            p.Map(p.Agent(), str.split), model=model, store=trial.store, budget=budget
        )
        thread = threading.Thread(target=lambda: runner.run("a b c", run_id="rival"))
        thread.start()
        try:
            yield
        finally:
            thread.join()
            trial.store.delete("rival")

    limit, key = ["usd", "model_calls"][point % 2], f"{trial.owner} {len(trial.ledger.lines())}"
    return _with_room_for(trial, point // 2 + 1, limit, key, rival)


def _by_workers(trial):
    """Take the run as far as it goes by `start`, `send`, `answer` and `work` alone."""
    runner = trial.runner()
    runner.start(trial.task, run_id=trial.run_id)
    for _ in range(200):
        runner.work(until_idle=True)
        [run] = trial.store.runs()
        assert not run.set_aside, run.set_aside
        if run.status != "suspended":
            return
        assert runner.check() == []
        if answers := trial.answers(result := trial.store.load(run.id)):
            runner.answer(run.id, answers)
        else:
            trial.wake(runner, result)
    raise AssertionError(f"No worker takes the run to its end: {result.error}")


@interrupt(3, per_step(2))
def stopped_worker(trial, point):
    """A real SIGTERM. It must leave no effect in doubt, and the run due."""
    count, stops, is_first = itertools.count(), [], not trial.store.runs()
    trial.listener = lambda _: (
        next(count) == point and stops.append(signal.raise_signal(signal.SIGTERM))
    )
    try:
        _by_workers(trial)
    finally:
        trial.listener = None
    if is_first:
        assert trial.store.runs()[0].status != "running" and "call in doubt" not in trial.seen
        assert trial.store.runs()[0].status != "queued" or trial.store.due()
    return bool(stops)


@interrupt(2, per_step(5))
def killed_worker(trial, point):
    return kill(trial, point, _by_workers)


@interrupt(4, per_step(1))
def steer(trial, point):
    """A user says something while the run works, once."""
    if "steer" in trial.seen or trial.scenario.tree.has("compaction"):  # it tells its prompt's size
        return False
    count = itertools.count()

    def send():
        trial.runner().steer(trial.run_id, STEERING)
        trial.ledger.write("sent", "steering", trial.run_id)

    trial.listener = lambda event: next(count) == point and send()
    try:
        trial.finish(resume=_until_a_pause(trial))
    except Closed:
        pass
    finally:
        trial.listener = None
    return bool(trial.ledger.lines("sent"))


def _until_a_pause(trial):
    """Resume as usual, but leave a run that has been steered to the next interrupt."""

    def resume(runner, *given, **more):
        if trial.ledger.lines("sent"):
            raise Closed
        return runner.resume(*given, **more)

    return resume


@interrupt(2, per_step(2))
def cancel(trial, point):
    """`store.cancel`, while the run works. At every third point, after a failing write."""
    count = itertools.count()

    def act():
        with contextlib.suppress(UnknownRunError):
            trial.store.cancel(trial.run_id)
            trial.is_abandoned = trial.store.runs()[0].status == "cancelled"

    if point % 3 == 0:
        failing_write(trial, 2 * point)
        wait_for_branches()
        act()
    else:
        trial.listener = lambda event: next(count) == point and act()
        trial.finish()
        trial.listener = None
    return trial.is_abandoned
