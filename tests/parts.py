"""Small patterns, written as a user would write them, that many tests build on."""

import gc
import threading
import time

from brain.patterns import BasePattern, PatternResult, ask_model
from brain.testing import ScriptedModel


def collect_garbage():
    """`gc.collect()` alone does nothing while another thread is collecting."""
    is_mine, me = [], threading.get_ident()

    def notice(phase, info):
        if threading.get_ident() == me and info["generation"] == 2:
            is_mine.append(True)

    gc.callbacks.append(notice)
    while not is_mine:
        gc.collect()
        time.sleep(0.001)
    gc.callbacks.remove(notice)


def echo_model(**options):
    return ScriptedModel(lambda messages: f"<{messages[-1].text}>", **options)


class Ask(BasePattern):
    """Makes `times` model calls, each on the reply before."""

    def __init__(self, times=1, name=None):
        self.times, self.name = times, name

    def run(self, task, **kwargs):
        for _ in range(self.times):
            task = ask_model(task).text
        return PatternResult(answer=task, iterations=self.times)


class Do(BasePattern):
    """A pattern whose `run` is the given function."""

    def __init__(self, body, name=None):
        self.body, self.name = body, name

    def run(self, task, **kwargs):
        answer = self.body(task)
        return answer if isinstance(answer, PatternResult) else PatternResult(answer=str(answer))


def boom(task):
    raise RuntimeError("boom")


def decline(task):
    return PatternResult(answer="half", ok=False, error="no luck")


class Calls(list):
    """A function step that notes each task that it gets, and adds a mark to it."""

    __name__ = "calls"

    def __init__(self, mark="!"):
        self.mark = mark

    def step(self, task):
        self.append(task)
        return task + self.mark


def in_turn(*replies):
    """A model that gives these replies in each run. It keeps no count, so a resume can use it."""
    return ScriptedModel(lambda messages: replies[sum(m.role == "assistant" for m in messages)])


def contents(root):
    """All that is in a folder, by its path: a file's mode and bytes, or a link's target."""

    def content(path):
        if path.is_symlink():
            return path.readlink()
        return path.stat().st_mode, path.is_file() and path.read_bytes()

    return {path.relative_to(root).as_posix(): content(path) for path in root.rglob("*")}
