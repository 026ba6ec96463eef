"""Tools: functions that a model may call."""

from brain.tools._mcp.server import MCP
from brain.tools._tool import Tool, tool, toolbox

__all__ = ["MCP", "Tool", "tool", "toolbox"]
