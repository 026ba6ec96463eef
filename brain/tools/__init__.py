"""Tools: functions that a model may call."""

from typing import TYPE_CHECKING

from brain import _lazy
from brain.tools._tool import Tool, tool, toolbox

if TYPE_CHECKING:
    from brain._mcp.server import MCP
    from brain.tools._files import files
    from brain.tools._skills import skills
    from brain.tools._todo import todo
else:
    __getattr__, __dir__ = _lazy(__name__, {"brain._mcp.server": "MCP"})

__all__ = ["MCP", "Tool", "files", "skills", "todo", "tool", "toolbox"]
