"""What the other processes in the tests of workers run. Each notes its calls in a file."""

import os
import signal
import time
from pathlib import Path

from brain.patterns import PatternChain, Runner, current_run, tool


class App:
    """Three steps, of which the second is an effect. It waits in `pause_at` until `go`."""

    def __init__(self, folder, pause_at=None):
        self.folder, self.pause_at = Path(folder), pause_at

    def runner(self, store):
        steps = [self.first, tool(self.charge), self.last]
        return Runner(PatternChain(steps), store=store, name="app")

    def calls(self, task=None):
        log = self.folder / "log"
        lines = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
        return [(name, int(pid)) for name, of, pid in lines if task in (None, of)]

    def names(self, task=None):
        return [name for name, _ in self.calls(task)]

    def go(self):
        (self.folder / "go").touch()

    def _step(self, name, task):
        with (self.folder / "log").open("a") as log:
            log.write(f"{name} {task} {os.getpid()}\n")
        while name == self.pause_at and not (self.folder / "go").exists():
            time.sleep(0.01)
        return task

    def first(self, task):
        self._step("first", task)
        if task == "deadly":
            os.kill(os.getpid(), signal.SIGKILL)
        return task

    def charge(self, task):
        return self._step("charge", task)

    def last(self, task):
        return f"{self._step('last', task)} for {current_run().context}"


def work(app, store, until_idle=False):
    app.runner(store).work(until_idle=until_idle)


def owner_of(run):
    return run.id.upper()
