"""The run id that a batch gives each kind of model, memory and tool. It has no code of a user's,
so it is the same on every Python.

This prints `samples/run_ids.json`, on the `brain` of the first release (see make.py):

    PYTHONPATH=release:. python -P tests/released/run_ids.py
"""

import json
import string
import tempfile
from functools import partial
from pathlib import Path

from brain import models as m
from brain import patterns as p
from brain.evals import run_batch
from brain.memory import Conversation, SemanticMemory
from brain.retrieval import Index
from brain.testing import ScriptedModel
from brain.tools import Tool


def hosted(cls, **settings):
    return p.Agent(model=cls("some-model", **settings))


def index(**settings):
    made = Index(**settings)
    if not settings:
        made.add("Rice takes ten minutes.", metadata={"title": "Rice"})
    return made


def capitals(**settings):
    return Tool(string.capwords, description="Capitalise.", **settings)


SETTINGS = {
    "plain": {},
    "price": {"price": m.Price(1, 2)},
    "temperature": {"temperature": 0.5},
    "base_url": {"base_url": "http://localhost:8000/v1", "api_key": "unused"},
    "extra": {"extra": {"top_p": 0.9}},
    "limits": {"max_tokens": 99, "timeout": 5, "max_retries": 1, "requests_per_minute": 60},
    "headers": {"headers": {"X-Team": "a"}, "max_reply_bytes": 9999},
}
REPLY = m.Reply("Hi", [m.ToolCall("f", {"a": 1}, "id")], usage=m.Usage(input_tokens=1))
TREES = {
    **{
        f"{cls.__name__} {name}": partial(hosted, cls, **settings)
        for cls in (m.Anthropic, m.OpenAIChat, m.OpenAIResponses)
        for name, settings in SETTINGS.items()
    },
    **{
        f"the name {name}": partial(p.PatternChain, [name])
        for name in ("react", "reflexion", "researcher", "writer", "critic")
    },
    "provider": lambda: hosted(m.OpenAIChat, provider="ollama"),
    "named model": lambda: p.Agent(model="ollama:llama3.2"),
    "list of models": lambda: p.Agent(model=[m.Anthropic("a"), "ollama:llama3.2"]),
    "Local": lambda: p.Agent(model=m.Local()),
    "Local with settings": lambda: p.Agent(
        model=m.Local(temperature=0.5, seed=1, max_tokens=9, context_size=512, threads=1)
    ),
    "Recorded": lambda: p.Agent(model=m.Recorded(m.Anthropic("a"), "none.jsonl", "replay")),
    "ScriptedModel": lambda: p.Agent(model=ScriptedModel(["Hi", REPLY], usd=0.1, name="s")),
    "Message": lambda: p.Agent(model=ScriptedModel(partial(max, [m.Message("user", "Hi")]))),
    "Index": lambda: p.RAGAgent(index()),
    "Index with embedder": lambda: p.RAGAgent(index(embedder=sorted)),
    "Index as tool": lambda: p.ReActAgent([index().as_tool()]),
    "Conversation": lambda: p.Agent(memory=Conversation()),
    "Conversation with settings": lambda: p.Agent(memory=Conversation(id="a", max_tokens=99)),
    "SemanticMemory": lambda: p.ReflexionAgent(lessons=SemanticMemory(embedder=sorted)),
    "SemanticMemory as tools": lambda: p.ReActAgent(SemanticMemory().as_tools()),
    "Tool": lambda: p.ReActAgent([capitals()]),
    "Tool with settings": lambda: p.ReActAgent(
        [capitals(name="caps", timeout=5, approval=True, idempotent=True)]
    ),
    "as_tool": lambda: p.ReActAgent([p.Agent("Add.").as_tool(name="add", description="Adds.")]),
    "classify": lambda: p.PatternRouter(
        {"a": p.Agent(), "b": "writer"}, p.classify({"a": "Sums", "b": "Prose"})
    ),
    "Budget": lambda: p.Runner(p.Agent(), budget=p.Budget(model_calls=3, usd=1)),
    "quick": lambda: p.quick("researcher > writer"),
}


def run_id(tree, folder):
    """The first choice answers, so the tree itself is never run."""
    [result] = run_batch(p.Fallback([str.upper, tree]), ["rice"], store=Path(folder, "runs.db"))
    assert result.answer == "RICE", result
    return result.run_id


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ids = {name: run_id(build(), folder) for name, build in TREES.items()}
    print(json.dumps(ids, indent=0))
