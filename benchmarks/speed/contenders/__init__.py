"""The same work, written for each library. A module has those of these functions that it can:

- `chain(steps)` gives `run(task) -> answer`.
- `tool_loop(url, turns)` gives `run(task) -> answer`, for an agent with the server's `add` tool.
- `stream(url)` gives `run(task) -> text`, joined from a stream's tokens. From `astream(url)`,
  `run` is async.
- `typed(url, cls)` gives `run(task) -> value`, where the value is of that pydantic class.
- `branches(functions)` gives `run(task) -> answers`, in order.
- `durable(steps, path)` is a context that gives `run`, and a function that reads the stored answer.
"""

import importlib

PEERS = {
    "langchain": "LangChain",
    "langgraph": "LangGraph",
    "pydantic_ai": "Pydantic AI",
    "openai_agents": "OpenAI Agents",
    "smolagents": "smolagents",
    "agno": "Agno",
}
# PocketFlow is 100 lines with no agent, model or trace, so it has a target of its own.
NAMES = {"ours": "ours", "bare": "bare", **PEERS, "pocketflow": "PocketFlow"}


def load(name):
    return importlib.import_module(f".{name}", __name__)
