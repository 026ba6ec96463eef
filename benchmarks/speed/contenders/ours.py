"""brain-patterns with its defaults, so with tracing on."""

import contextlib

from brain.models import OpenAIChat
from brain.patterns import Parallel, PatternChain, ReActAgent, Runner
from brain.stores import open_store

from ..server import KEY, MODEL, add


def chain(steps):
    pattern = PatternChain(steps)
    return lambda task: pattern.run(task).answer


def tool_loop(url, turns):
    model = OpenAIChat(MODEL, base_url=url, api_key=KEY)
    agent = ReActAgent([add], model=model, max_steps=turns + 1)
    return lambda task: agent.run(task).answer


def branches(functions):
    pattern = Parallel(functions)
    return lambda task: [child.answer for child in pattern.run(task).children]


@contextlib.contextmanager
def durable(steps, path):
    with open_store(path) as store:  # always WAL with synchronous=FULL
        runner = Runner(PatternChain(steps), store=store)
        yield lambda task: runner.run(task, run_id="run").answer, lambda: store.load("run").answer
