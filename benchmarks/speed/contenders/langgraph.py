"""LangGraph, with LangChain's `create_agent` for the tool loop."""

import contextlib
import operator
import sqlite3
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from ..server import KEY, MODEL, add


class Text(TypedDict):
    text: str


class Answers(Text):
    answers: Annotated[list, operator.add]


def _sequence(steps):
    def node(step):
        return lambda state: {"text": step(state["text"])}

    nodes = [(f"step{number}", node(step)) for number, step in enumerate(steps)]
    return StateGraph(Text).add_sequence(nodes).add_edge(START, "step0")


def chain(steps):
    graph, config = _sequence(steps).compile(), {"recursion_limit": len(steps) + 1}
    return lambda task: graph.invoke({"text": task}, config)["text"]


def _agent(url, **settings):
    # Imported here, so that the other workloads do not collect garbage among these modules.
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, use_responses_api=False)
    return create_agent(model, **settings)


def tool_loop(url, turns):
    agent, config = _agent(url, tools=[add]), {"recursion_limit": 2 * turns + 1}
    return lambda task: agent.invoke({"messages": [("user", task)]}, config)["messages"][-1].content


def branches(functions):
    def fan_out(state):
        return [Send("branch", (function, state["text"])) for function in functions]

    def branch(work):
        function, text = work
        return {"answers": [function(text)]}

    graph = StateGraph(Answers).add_node(branch).add_conditional_edges(START, fan_out).compile()
    config = {"max_concurrency": len(functions)}
    return lambda task: graph.invoke({"text": task}, config)["answers"]


@contextlib.contextmanager
def durable(steps, path):
    with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as db:
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
        saver = SqliteSaver(db)
        saver.setup()
        graph = _sequence(steps).compile(checkpointer=saver)
        config = {"configurable": {"thread_id": "run"}, "recursion_limit": len(steps) + 1}
        yield (
            lambda task: graph.invoke({"text": task}, config, durability="sync")["text"],
            lambda: graph.get_state(config).values["text"],
        )


def stream(url):
    agent = _agent(url)

    def run(task):
        pieces = agent.stream({"messages": [("user", task)]}, stream_mode="messages")
        return "".join(message.content for message, _ in pieces)

    return run


def astream(url):
    agent = _agent(url)

    async def run(task):
        pieces = agent.astream({"messages": [("user", task)]}, stream_mode="messages")
        return "".join([message.content async for message, _ in pieces])

    return run


def typed(url, cls):
    from langchain.agents.structured_output import ProviderStrategy

    agent = _agent(url, response_format=ProviderStrategy(cls))
    return lambda task: agent.invoke({"messages": [("user", task)]})["structured_response"]
