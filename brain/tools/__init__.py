"""Tools: functions that a model may call."""

from brain.tools._tool import Tool, tool, toolbox

__all__ = ["Tool", "tool", "toolbox"]
