"""brain-patterns with its defaults, so with tracing on."""

import contextlib

from brain.models import OpenAIChat
from brain.patterns import Agent, Parallel, PatternChain, PatternRouter, ReActAgent, Retry, Runner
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


def _nested(url):
    """A chat service's tree: the model call is five patterns down."""
    agent = Agent(model=OpenAIChat(MODEL, base_url=url, api_key=KEY))
    router = PatternRouter({"chat": Retry(agent)}, lambda task: "chat")
    return Runner(PatternChain([str.strip, router]))


def stream(url):
    tree = _nested(url)
    return lambda task: "".join(e.data for e in tree.stream(task) if e.kind == "token")


def astream(url):
    tree = _nested(url)

    async def run(task):
        return "".join([e.data async for e in tree.astream(task) if e.kind == "token"])

    return run


def typed(url, cls):
    agent = Agent(model=OpenAIChat(MODEL, base_url=url, api_key=KEY), output=cls)
    return lambda task: agent.run(task).value
