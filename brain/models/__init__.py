"""Models, and the values that they take and give."""

from brain._values.messages import Message, Model, Reply, Request, ToolCall, ToolSpec
from brain._values.usage import Usage

__all__ = ["Message", "Model", "Reply", "Request", "ToolCall", "ToolSpec", "Usage"]
