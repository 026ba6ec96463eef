"""One run of a tree, with the person who answers its questions."""

import contextlib
import itertools
import re
import sys
import threading
import time

import time_machine

from brain import patterns as p
from brain.errors import UnknownRunError
from tests.simulation.leaves import DAY, PICTURE
from tests.simulation.ledger import Ledger
from tests.simulation.trees import Site

_NUMBERS = itertools.count()
MOVED_CLOCK = contextlib.ExitStack()  # closing it puts the clock back


@contextlib.contextmanager
def uninterrupted():
    """An interrupt is for the run, and would be wasted on the test's own work."""
    watcher = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watcher)


def move_clock(seconds):
    later = time.time() + seconds
    MOVED_CLOCK.close()
    MOVED_CLOCK.enter_context(time_machine.travel(later))


class WithState(p.BasePattern):
    """Adds the run's last state to its child's result."""

    def __init__(self, child):
        self.child = p.Child(child)

    def run(self, task, **kwargs):
        steps = p.StepLog(None, **kwargs)
        result = steps.run(self.child, task)
        state = {k: v for k, v in p.current_run().state.items() if Site.LOSER not in k}
        state["log"] = sorted(key for key in state.get("log", ()) if Site.LOSER not in key)
        return steps.pass_on(result, final_state=state)


def has_ended(result):
    """Whether the tree came to its end, well or not. If it did not, the run can go on."""
    return "final_state" in result.metadata


class Trial:
    """One run of a scenario's tree. A calm one has no store, no outage and no pause.

    Attributes:
        owner: What its conversations and budget keys are named after. A fork keeps it.
        root: The folder that its agents work in.
        outage: Whether the models are down. They are until the run has failed.
        budget: That of its next attempts.
        held: With no store, the last result from which it can go on.
        last: What `finish` last gave.
        is_abandoned: Whether it was cancelled or lost, so that only undos are left.
        seen: What has happened to it, by name.
    """

    def __init__(self, scenario, folder, store=None, calm=False):
        self.scenario, self.store, self.pauses = scenario, store, not calm
        self.is_queued = scenario.queued and store is not None
        self.run_id = self.owner = f"run{next(_NUMBERS)}"
        self.ledger = Ledger(folder / ("calm" if calm else "ledger"))
        self.root = folder / self.owner
        self.root.mkdir()
        self.cache = folder / f"cache{scenario.seed}.db" if scenario.shares_cache else None
        self.cache = self.cache or folder / f"cache{self.owner}.db"
        self.outage = scenario.outage and not calm
        self.reviewer = self._decide if calm else None
        self.task = ["n0=task", PICTURE] if scenario.picture else "n0=task"
        self.budget = self.held = self.last = self.trace = self.listener = self._pattern = None
        self.retry_failed, self.is_abandoned, self.seen = False, False, set()

    def __getstate__(self):
        """Another process builds its own patterns."""
        return vars(self) | dict.fromkeys(["_pattern", "last", "trace"])

    def runner(self):
        with uninterrupted():
            if self._pattern is None or (self.store and self.scenario.rebuilds):
                self._pattern = WithState(Site(self, self.scenario.tree).build())
            settings = {"store": self.store, "budget": self.budget, "on_event": self.hear}
            return p.Runner(self._pattern, **settings)

    def hear(self, event):
        if event.kind == "end" and event.span.kind == "model" and event.span.ok:
            what = "cached" if event.span.cached else "recorded"
            self.ledger.write(what, event.span.name, event.run_id)
        if self.listener:
            self.listener(event)

    def finish(self, start=lambda runner, *a, **k: runner.run(*a, **k), resume=p.Runner.resume):
        """Take the run to its end, from wherever it is."""
        runner = self.runner()
        try:
            result = resume(runner, self.held or self.run_id, retry_failed=self.retry_failed)
        except UnknownRunError:
            if self.is_queued:
                result = resume(runner, runner.start(self.task, run_id=self.run_id))
            else:
                result = start(runner, self.task, run_id=self.run_id)
        for _ in range(200):
            must_retry = self.outage and not result.ok and has_ended(result)
            if self.store is None and (must_retry or not has_ended(result)):
                self.held = result
            if not (result.suspended or must_retry):
                self.last = result
                return result
            answers = self.answers(result)
            if result.suspended and not answers and not self.is_abandoned:
                self.wake(runner, result)
            self.outage = self.outage and result.suspended
            retry = not result.suspended
            result = resume(self.runner(), result, answers=answers, retry_failed=retry)
        raise AssertionError(f"The run never stops asking: {result.pending}")

    def wake(self, runner, result):
        """Send an event that the run waits for, or else let two days pass."""
        self.seen.add("pause")
        if name := re.search(r"'(n\d+=sent)'", " ".join(open_events(result.trace))):
            runner.send(result, name[1], name[1])
        else:
            with uninterrupted():
                move_clock(2 * DAY)

    def answers(self, result):
        pending = [question for question in result.pending if "default" not in question]
        pending = pending[-1:] if self.scenario.one_by_one else pending
        return {question["id"]: self._decide(question, result) for question in pending}

    def _decide(self, question, result=None):
        choices, id = question["choices"], question["id"]
        self.seen.add("pause")
        if "done" in choices:
            return self._look_into(question, result)
        if question.get("tool", "").startswith("reject"):
            self.seen.add("rejection")
            return "reject"
        if "tool" in question:
            self.ledger.write("approved", question["tool"], self.run_id, "", id)
        return {"decision": "revise", "text": "Try harder."} if "revise" in choices else "approve"

    def _look_into(self, question, result):
        """A call in doubt is done if the ledger has a line for it that the run knows nothing of."""
        undo, name = re.search(r"(undo_)?(\w*n\d+|\w+(?=\([^n]))", question["question"]).groups()
        known = " ".join(span.answer for span in result.trace.walk()) + " "
        # A loser that was told "done" may be cancelled first. Its undoing then asks again.
        other = "retry" if "retry" in question["choices"] else "nothing"
        found = {line.key: line.receipt for line in self.ledger.lines(f"done or {other}")}
        if question["id"] not in found:
            lines = self.ledger.lines("undone" if undo else "made")
            texts = [x.receipt + " is undone" * bool(undo) for x in lines if x.name == name]
            mine = [x.run == self.run_id for x in lines if x.name == name]
            news = (t for t in itertools.compress(texts, mine) if f"{t} " not in known)
            found[question["id"]] = next((t for t in news if t not in found.values()), "")
            told = found[question["id"]], question["id"]
            self.ledger.write(f"done or {other}", name, self.run_id, *told)
        self.seen.add(f"{'undo' if undo else 'call'} in doubt")
        return {"decision": "done", "text": text} if (text := found[question["id"]]) else other


def open_events(span):
    """What the run waits for, leaving out the waits of work that has been given up."""
    waits = (span.error or "Waiting").startswith(("Waiting", "Sleeping", "It was left"))
    if span.kind == "wait" and not span.ok:
        yield repr(span.name)
    elif not span.ok and (waits or span.kind == "tool"):  # a tool keeps the error of its last stop
        for child in span.children:
            yield from open_events(child)


def wait_for_branches():
    """Not by `join`: a thread whose `join` was interrupted passes for finished."""
    while any(thread.name == "brain" and thread.ident for thread in threading.enumerate()):
        time.sleep(0.0005)
