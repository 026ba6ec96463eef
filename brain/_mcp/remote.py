"""An MCP server's tool as a function, and as a pattern."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from brain._runtime.result import PatternResult
from brain._values.plain import encodable, to_plain, to_text
from brain._values.span import Step
from brain.authoring import BasePattern
from brain.errors import ConfigError, ToolError
from brain.tools._names import Remote, Server
from brain.tools._tool import Tool


class RemoteFunction(Remote):
    """Calls a tool by the server's own name for it, whatever a model knows it as."""

    def __init__(self, server: Server, name: str, call: Callable[[str, Any], str]) -> None:
        self.server, self.__name__, self._call = server, name, call

    def __call__(self, /, **arguments: Any) -> str:
        text = json.dumps(to_plain(arguments, to_text), ensure_ascii=False)
        # Half of a surrogate pair would stop the SDK's writer, and with it the connection.
        return self._call(self.__name__, json.loads(encodable(text)))


class RemotePattern(BasePattern):
    """Hand the task to a tool of an MCP server."""

    def __init__(self, tool: Tool[..., str], arguments: dict[str, Any]) -> None:
        super().__init__(name=tool.name)
        self.tool, self.instructions = tool, tool.description
        try:
            self.arguments = tool.parameters.check(arguments, partial=True)
        except ToolError as error:
            raise ConfigError(str(error)) from None
        free = [name for name in tool.parameters.names if name not in arguments]
        needed = [name for name in tool.parameters.required if name not in arguments]
        candidates = needed or (["task"] if "task" in free else free)
        if len(candidates) != 1:
            raise ConfigError(
                f"A pattern needs one parameter for its task, and {tool.name} has {candidates}. "
                f"Give the others by keyword: pattern({tool.name!r}, name=value)."
            )
        [self.parameter] = candidates

    def run(self, task: str, **kwargs: Any) -> PatternResult:
        try:
            answer = self.tool.invoke({**self.arguments, self.parameter: task})
        except ToolError as error:
            return PatternResult.from_error(error)
        files = getattr(answer, "attachments", ())
        value = [str(answer), *files] if files else None
        return PatternResult(answer, [Step(0, text=str(answer))], 1, value=value)
