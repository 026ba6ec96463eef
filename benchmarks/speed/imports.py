"""A new process that imports the agent or graph class, from its start to its exit."""

import subprocess
import sys

from . import report
from .sampling import interleaved, seconds

STATEMENTS = {
    "ours": "from brain.patterns import ReActAgent",
    "bare": "import attrs, requests, tenacity",
    "langchain": "from langchain.agents import create_agent",
    "langgraph": "from langgraph.graph import StateGraph",
    "pydantic_ai": "from pydantic_ai import Agent",
    "openai_agents": "from agents import Agent",
    "smolagents": "from smolagents import ToolCallingAgent",
    "agno": "from agno.agent import Agent",
    "pocketflow": "from pocketflow import Flow",
}


def samples(name):
    while True:
        yield {"ms": 1e3 * seconds(subprocess.call, [sys.executable, "-c", STATEMENTS[name]], 0)}


def rows(options):
    ms = interleaved(samples, list(STATEMENTS), 1 if options.quick else 7)["ms"]
    return [report.row("import in a new process, ms", ms, ("peer", "ours", "≥", 7))]
