"""The patterns, and all that is needed to run them and to write more."""

from typing import TYPE_CHECKING

from brain import _lazy
from brain._runtime.budget import Budget
from brain._runtime.events import Event
from brain._values.messages import Model, Request
from brain._values.span import Span
from brain._values.usage import Usage
from brain.authoring import (
    Attachment,
    BasePattern,
    Changed,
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
    changed,
    current_run,
    once,
    parallel_map,
    register,
    wait_for,
)
from brain.errors import ConfigError
from brain.patterns._registry import quick, resolve
from brain.tools import tool

if TYPE_CHECKING:
    from brain._runner import Runner
    from brain.authoring._settings import replace, settings
    from brain.patterns._agents.agent import Agent
    from brain.patterns._agents.code_agent import CodeAgent
    from brain.patterns._agents.context import Transcript, compact
    from brain.patterns._agents.rag import RAGAgent
    from brain.patterns._agents.react import ReActAgent
    from brain.patterns._agents.supervisor import Supervisor
    from brain.patterns._blackboard import Blackboard
    from brain.patterns._chat import Chat
    from brain.patterns._critique import Critique
    from brain.patterns._debate import Debate
    from brain.patterns._fallback import Fallback
    from brain.patterns._guard import Guard
    from brain.patterns._hitl import HITL
    from brain.patterns._loop import Loop
    from brain.patterns._map import Map
    from brain.patterns._parallel import Parallel
    from brain.patterns._plan_execute import PlanExecute
    from brain.patterns._race import Race
    from brain.patterns._reflexion import ReflexionAgent
    from brain.patterns._retry import Retry
    from brain.patterns._saga import Saga
    from brain.patterns._swarm import Swarm
    from brain.patterns._tree_of_thoughts import TreeOfThoughts
    from brain.patterns._vote import Vote
    from brain.patterns._workflow import Workflow
    from brain.patterns._workflow.nodes import END
    from brain.patterns.compose import ChainStepRecord, PatternChain, PatternRouter, classify
    from brain.retrieval import Index
else:  # a program pays only for what it uses
    __getattr__, __dir__ = _lazy(
        __name__,
        {
            "._agents.agent": "Agent",
            "._agents.context": "Transcript compact",
            "._agents.code_agent": "CodeAgent",
            "._agents.rag": "RAGAgent",
            "._agents.react": "ReActAgent",
            "._reflexion": "ReflexionAgent",
            "brain.authoring._settings": "replace settings",
            "brain._runner": "Runner",
            "._agents.supervisor": "Supervisor",
            "._workflow.nodes": "END",
            ".compose": "ChainStepRecord PatternChain PatternRouter classify",
            "brain.retrieval": "Index",
        },
    )

__all__ = [
    "END",
    "HITL",
    "Agent",
    "Attachment",
    "BasePattern",
    "Blackboard",
    "Budget",
    "ChainStepRecord",
    "Changed",
    "Chat",
    "Child",
    "CodeAgent",
    "ConfigError",
    "Critique",
    "Debate",
    "Event",
    "Fallback",
    "Guard",
    "Handover",
    "Index",
    "Loop",
    "Map",
    "Message",
    "Model",
    "Parallel",
    "PatternChain",
    "PatternResult",
    "PatternRouter",
    "PlanExecute",
    "Prompt",
    "RAGAgent",
    "Race",
    "ReActAgent",
    "ReflexionAgent",
    "Reply",
    "Request",
    "Retry",
    "Runner",
    "Saga",
    "Span",
    "Step",
    "StepLog",
    "Supervisor",
    "Swarm",
    "ToolCall",
    "Transcript",
    "TreeOfThoughts",
    "Usage",
    "Vote",
    "Workflow",
    "ask_human",
    "ask_model",
    "changed",
    "classify",
    "compact",
    "current_run",
    "once",
    "parallel_map",
    "quick",
    "register",
    "replace",
    "resolve",
    "settings",
    "tool",
    "wait_for",
]
