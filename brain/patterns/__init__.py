"""The patterns, and all that is needed to run them and to write more."""

from brain._runtime.budget import Budget
from brain._runtime.events import Event
from brain._values.messages import Model, Request
from brain._values.span import Span
from brain._values.usage import Usage
from brain.errors import ConfigError
from brain.patterns._agent import Agent
from brain.patterns._author import (
    BasePattern,
    Child,
    Handover,
    Message,
    PatternResult,
    Prompt,
    Reply,
    Step,
    StepLog,
    ToolCall,
    ask_human,
    ask_model,
    current_run,
    once,
    parallel_map,
)
from brain.patterns._debate import Debate
from brain.patterns._hitl import HITL
from brain.patterns._loop import Loop
from brain.patterns._parallel import Parallel
from brain.patterns._plan_execute import PlanExecute
from brain.patterns._rag import RAGAgent
from brain.patterns._react import ReActAgent
from brain.patterns._reflexion import ReflexionAgent
from brain.patterns._runner import Runner
from brain.patterns.compose import ChainStepRecord, PatternChain, PatternRouter, classify
from brain.retrieval import Index
from brain.tools import tool

__all__ = [
    "HITL",
    "Agent",
    "BasePattern",
    "Budget",
    "ChainStepRecord",
    "Child",
    "ConfigError",
    "Debate",
    "Event",
    "Handover",
    "Index",
    "Loop",
    "Message",
    "Model",
    "Parallel",
    "PatternChain",
    "PatternResult",
    "PatternRouter",
    "PlanExecute",
    "Prompt",
    "RAGAgent",
    "ReActAgent",
    "ReflexionAgent",
    "Reply",
    "Request",
    "Runner",
    "Span",
    "Step",
    "StepLog",
    "ToolCall",
    "Usage",
    "ask_human",
    "ask_model",
    "classify",
    "current_run",
    "once",
    "parallel_map",
    "tool",
]
