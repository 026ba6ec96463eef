"""All that a pattern's author needs. The built-in patterns take the runtime from here alone."""

from brain._runtime.bookmark import Bookmark
from brain._runtime.branches import parallel_map
from brain._runtime.current import Handover, current_run
from brain._runtime.effects import once
from brain._runtime.pattern import BasePattern
from brain._runtime.people import ask_human
from brain._values.messages import Message, ModelLike, Reply, ToolCall
from brain._values.prompt import Prompt
from brain._values.result import PatternResult, Step
from brain.models._ask import ask_model
from brain.patterns._children import Child, ChildLike, ChildrenLike
from brain.patterns._steplog import StepLog

__all__ = [
    "BasePattern",
    "Bookmark",
    "Child",
    "ChildLike",
    "ChildrenLike",
    "Handover",
    "Message",
    "ModelLike",
    "PatternResult",
    "Prompt",
    "Reply",
    "Step",
    "StepLog",
    "ToolCall",
    "ask_human",
    "ask_model",
    "current_run",
    "once",
    "parallel_map",
]
