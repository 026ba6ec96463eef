"""All that a pattern's author needs. The built-in patterns take the runtime from here alone."""

from typing import TYPE_CHECKING

from brain import _lazy
from brain._runtime.branches import parallel_map
from brain._runtime.current import Bookmark, changed, current_run
from brain._runtime.effects import once
from brain._runtime.events import warn
from brain._runtime.people import ask_human
from brain._runtime.result import PatternResult
from brain._runtime.threads import resolved as awaited
from brain._runtime.threads import within
from brain._runtime.waits import wait_for
from brain._values.attachment import Attachment
from brain._values.checks import hint_of, name_of, without_partial
from brain._values.messages import Message, ModelLike, OutputType, Reply, ToolCall, Value
from brain._values.plain import clip, detached, to_text
from brain._values.span import Step
from brain._values.task import Handover, Prompt, as_task
from brain._views.diagram import Part, Pen
from brain.authoring import checks
from brain.authoring._changed import Changed
from brain.authoring._child import (
    Child,
    ChildLike,
    ChildrenLike,
    argument_for,
    gives_value,
    parse_as,
    register,
    takes_value,
)
from brain.authoring._pattern import BasePattern, Converted, DeclaredPattern, declared, setting
from brain.authoring._steplog import StepLog
from brain.models._ask import ask_model
from brain.models._choice import model_limits
from brain.tools._names import valid_names as tool_names
from brain.tools._tool import Tools, removed_tool

if TYPE_CHECKING:
    from brain.authoring._showing import call_text
else:  # a program pays only for what it uses
    __getattr__, __dir__ = _lazy(__name__, {"._showing": "call_text"})

__all__ = [
    "Attachment",
    "BasePattern",
    "Bookmark",
    "Changed",
    "Child",
    "ChildLike",
    "ChildrenLike",
    "Converted",
    "DeclaredPattern",
    "Handover",
    "Message",
    "ModelLike",
    "OutputType",
    "Part",
    "PatternResult",
    "Pen",
    "Prompt",
    "Reply",
    "Step",
    "StepLog",
    "ToolCall",
    "Tools",
    "Value",
    "argument_for",
    "as_task",
    "ask_human",
    "ask_model",
    "awaited",
    "call_text",
    "changed",
    "checks",
    "clip",
    "current_run",
    "declared",
    "detached",
    "gives_value",
    "hint_of",
    "model_limits",
    "name_of",
    "once",
    "parallel_map",
    "parse_as",
    "register",
    "removed_tool",
    "setting",
    "takes_value",
    "to_text",
    "tool_names",
    "wait_for",
    "warn",
    "within",
    "without_partial",
]
