"""A random tree of patterns with effects, and the ways in which its run can be cut short."""

import contextlib
import itertools
import os
import random
import signal
import sqlite3
import sys
import threading
import time

import attrs

from brain.errors import ModelError, StoreError, UnknownRunError
from brain.memory import Conversation
from brain.patterns import HITL, Agent, PatternChain, Runner, current_run, once, tool
from tests.catalogue import AGENTS, COMBINATORS, Obliging
from tests.nestings import Twice
from tests.parts import Do


class WriteOnly(Conversation):
    """Stores turns and sends none, so that a call costs the same whichever branch ran first."""

    def recent_turns(self):
        return []


class Trial:
    """One run of the tree for `seed`. With `outage`, the model fails until the run has."""

    def __init__(self, seed, store, log, outage=False):
        self.seed, self.store, self.log, self.outage = seed, store, log, outage
        self.run_id, self.last = log.name, None
        log.write_text("")
        self.runner = Runner(self._tree(), model=self, store=store, on_event=self._hear)

    def _tree(self):
        rng = random.Random(self.seed)

        def build(levels):
            if levels:
                return rng.choice([*COMBINATORS.values(), Twice])(build(levels - 1))
            pay = rng.choice([tool(self.pay), tool(self.pay, approval=True), self.pay_once])
            effect = Do(lambda task: pay(current_run().idempotency_key))
            memory = WriteOnly(self.store, id=self.run_id)
            other = rng.choice([*AGENTS.values(), HITL, lambda: Agent(memory=memory)])()
            return PatternChain(rng.sample([effect, other], 2))

        return build(rng.choice([1, 1, 2]))

    def note(self, *words):
        with self.log.open("a") as file:
            file.write(" ".join(words) + "\n")

    def lines(self, kind):
        return [line for line in self.log.read_text().splitlines() if line.startswith(kind)]

    def pay(self, key):
        self.note("paid", key)
        return "paid"

    def pay_once(self, key):
        def pay():
            return self.pay(key)

        pay.__name__ = key  # which the question of its outcome then shows
        return once(pay)

    def complete(self, request):
        key = current_run().idempotency_key
        self.note("model called", key)
        if self.outage:
            raise ModelError("The model is down.")
        return attrs.evolve(Obliging().complete(request), echo={"key": key})

    def _hear(self, event):
        if event.kind == "end" and event.span.kind == "model" and event.span.ok:
            self.note("model finished", event.span._reply.echo["key"])

    def _answer(self, question):
        """What a person who has looked into it says."""
        if "approve" in question["choices"]:
            return "approve"
        paid = any(line.split()[1] in question["question"] for line in self.lines("paid"))
        return {"decision": "done", "text": "paid"} if paid else "retry"

    def finish(self, retry_failed=False):
        """Take the run to its end, from wherever it is."""
        try:
            result = self.runner.resume(self.last or self.run_id, retry_failed=retry_failed)
        except UnknownRunError:
            result = self.runner.run("x", run_id=self.run_id)
        while result.suspended or (self.outage and not result.ok):
            self.last = result if self.store is None else None
            answers = {question["id"]: self._answer(question) for question in result.pending}
            self.outage = self.outage and result.suspended
            result = self.runner.resume(result, answers=answers, retry_failed=not answers)
        return result


def wait_for_branches():
    """Not by `join`: a thread whose `join` was interrupted passes for finished."""
    while any(thread.name == "brain" and thread.ident for thread in threading.enumerate()):
        time.sleep(0.001)


@contextlib.contextmanager
def watching(counts, number=None, act=None):
    """Call `act` at the `number`th profiler event that `counts`. Yields a count of those."""
    counter = itertools.count()

    def profile(frame, event, argument):
        if counts(frame, event, argument) and next(counter) == number:
            act()

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield counter
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def touches_store(frame, event, argument):
    """Just before and just after each statement."""
    if event in ("c_call", "c_return"):
        return getattr(argument, "__qualname__", "") == "Connection.execute"
    return frame.f_code.co_qualname == "Connection.execute" and event in ("call", "return")


def takes_signals(frame, event, argument):
    """Where Python looks for a signal: as a function begins, and after a built-in has returned."""
    in_library = frame.f_globals.get("__name__", "").startswith(("brain.", "contextlib"))
    is_main = threading.current_thread() is threading.main_thread()
    return event in ("call", "c_return") and in_library and is_main


def press_ctrl_c():
    raise KeyboardInterrupt


def by_ctrl_c(trial, counts, number):
    with contextlib.suppress(KeyboardInterrupt), watching(counts, number, press_ctrl_c):
        trial.finish()


def by_failing_write(trial, counts, number):
    def fail():
        if trial.store.startswith("postgresql://"):
            raise sys.modules["psycopg"].errors.DiskFull("could not extend file")
        raise sqlite3.OperationalError("database or disk is full")

    with contextlib.suppress(StoreError), watching(counts, number, fail):
        trial.finish()


def by_kill(trial, counts, number):
    if (child := os.fork()) == 0:
        try:
            with watching(counts, number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                trial.finish()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def by_timer(trial, seconds):
    """A real SIGINT, wherever it happens to land. Says whether the run was still going."""
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    finished = False
    with contextlib.suppress(KeyboardInterrupt):
        timer.start()
        trial.finish()
        finished = True
        timer.cancel()
        timer.join()
    timer.join()
    return not finished
