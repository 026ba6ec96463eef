"""`MCP`: a server's tools, as tools and as patterns, for the length of a `with` block."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from brain._mcp import Address, Path
from brain._runtime.result import PatternResult
from brain._values import checks
from brain._values.plain import encodable, to_plain, to_text
from brain._values.secrets import masked
from brain._values.span import Step
from brain.authoring import BasePattern
from brain.errors import ConfigError, ToolError, WrongTypeError
from brain.tools._names import Remote, Server, valid_names
from brain.tools._tool import Tool

if TYPE_CHECKING:
    from mcp import types

    from brain._mcp.connection import Connection


class MCP:
    """The tools of an MCP server, for the length of a `with` block. Any thread may call them.

    **Results.** A model gets the text and any text resources, and structured content as JSON unless
    the text repeats it. Images, audio and PDFs are attachments. Other content is only described.

    **Names** are the server's, unless providers would refuse them: `fs.read` becomes `fs_read`, and
    one that is too long, or would then clash, ends in a hash. If an agent has `read` from the
    server `docs` and from elsewhere, the first becomes `docs_read`, and your own function keeps its
    name. That of a second server named `docs` is `docs_2_read`. The same list of tools gives the
    same names in every process.

    **Starting.** A missing program or `cwd`, or a marked tool that the server lacks, is a
    `ConfigError`, as is using a tool outside the block. A server that exits, refuses or stays
    silent is a `ToolError`, with its last ten lines of stderr or the HTTP status.

    **Sessions.** If an HTTP server has forgotten the session, the refused call is sent once more in
    a new one, without what the server kept for the old. A call that may have run is never resent.

    **Ending.** Leaving the block, also by an exception or Ctrl-C, closes the server's stdin, gives
    it two seconds, and then ends it and the processes that it started. On Linux and macOS, a daemon
    that has left the server's process group is out of reach.

    Args:
        command_or_url: A command to start, as a list, or the URL of a streamable HTTP server.
        name: The prefix for tools whose names clash with others. By default the server's own name.
        env: Variables for the command. It inherits only a few, such as `PATH` and `HOME`.
        cwd: The folder to start the command in.
        headers: HTTP headers for the URL, such as `Authorization`. No repr shows them, and errors
            mask their values.
        timeout: Seconds to wait for each call, or None for no limit.
        start_timeout: Seconds to wait for the tool list. By default `timeout`, but at least 30.
        approval: True, or the names of the tools, for calls that a person must approve.
        idempotent: True, or the names of the tools, for calls that are safe to repeat when a
            crash has hidden their outcome. What the server says of its tools is not relied on.
        untrusted: True, or the names of the tools, for results that may hold a stranger's text.
        defer: True, or the names of the tools, for those that an agent's model must first find by
            a search.
        max_reply_bytes: A larger reply is a tool error, and ends a server that is a command.

    >>> import sys
    >>> brain = [sys.executable, "-c", "from brain.cli import main; main()"]
    >>> with MCP([*brain, "mcp", "string:capwords"]) as server:
    ...     server.pattern("capwords").run("good morning").answer
    'Good Morning'
    """

    def __init__(
        self,
        command_or_url: str | Sequence[Path],
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 120,
        start_timeout: float | None = None,
        approval: bool | Iterable[str] = False,
        idempotent: bool | Iterable[str] = False,
        untrusted: bool | Iterable[str] = False,
        defer: bool | Iterable[str] = False,
        max_reply_bytes: int = 64 * 2**20,
    ) -> None:
        self._address = Address(command_or_url, env, cwd, headers)
        self._given_name = None if name is None else checks.text("name", name)
        self.name = name or repr(self._address)
        self._timeout = None if timeout is None else checks.amount("timeout", timeout)
        if start_timeout is None:
            start_timeout = 120 if timeout is None else max(timeout, 30)
        self._start_timeout = checks.amount("start_timeout", start_timeout)
        self._max_bytes = checks.whole_number("max_reply_bytes", max_reply_bytes)
        marks = {"approval": approval, "idempotent": idempotent, "untrusted": untrusted}
        marks["defer"] = defer
        self._marks = {mark: _all_or_names(mark, given) for mark, given in marks.items()}
        self._in_use = threading.Lock()
        self._connection: Connection | None = None
        self._tools: dict[str, Tool[..., str]] = {}  # by the server's names for them

    @property
    def tools(self) -> list[Tool[..., str]]:
        """The tools that the server listed when the block began."""
        self._open()
        return list(self._tools.values())

    def pattern(self, tool_name: str, /, **arguments: Any) -> BasePattern:
        """One of the tools as a pattern, whose task is the one argument that is not given here."""
        self._open()
        return RemotePattern(self._tools[self._find(tool_name)], arguments)

    def __enter__(self) -> Self:
        checks.import_extra("mcp", "mcp")
        module = checks.import_extra("brain._mcp.connection", "mcp")
        if not self._in_use.acquire(blocking=False):
            raise ConfigError(f"{self!r} is open already. Share its tools, or make another MCP.")
        try:
            connection = module.Connection(self._address, self._given_name, self._max_bytes)
            self._connection = connection
            connection.open(self._start_timeout)
            self.name = connection.name
            self._make_tools(connection.listed)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        connection, self._connection = self._connection, None
        try:
            if connection is not None:
                connection.close()
        finally:
            self._in_use.release()

    def _make_tools(self, listed: list[types.Tool]) -> None:
        self._names = valid_names([each.name for each in listed])
        marked = {
            mark: set(self._names) if names is True else {self._find(name) for name in names}
            for mark, names in self._marks.items()
        }
        self._tools = {
            each.name: Tool(
                RemoteFunction(self, each.name, self._call),
                name=self._names[each.name],
                description=each.description or each.title or "",
                approval=each.name in marked["approval"],
                idempotent=each.name in marked["idempotent"],
                untrusted=each.name in marked["untrusted"],
                schema=_schema(each.input_schema),
                # Only if it is set, since an argument that is given counts in a stored batch's id.
                **dict[str, Any]({"defer": True} if each.name in marked["defer"] else {}),
            )
            for each in listed
        }

    def _find(self, name: str) -> str:
        """The server's name for a tool, given that name or the one that models see."""
        for theirs, ours in self._names.items():
            if name in (theirs, ours):
                return theirs
        raise ConfigError(
            f"The MCP server {self.name!r} has no tool {name!r}. It has {list(self._names)}."
        )

    def _call(self, tool: str, arguments: dict[str, Any]) -> str:
        return self._open().call(tool, arguments, self._timeout)

    def _open(self) -> Connection:
        """The connection, or a `ConfigError` outside the `with` block."""
        if (connection := self._connection) is None:
            raise ConfigError(
                f"The MCP server {self.name!r} is not connected. Use its tools inside "
                "`with MCP(...) as server:`."
            )
        return connection

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of an agent uses the same server

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError(f"{self!r} cannot be pickled. Connect anew in the other process.")

    def __repr__(self) -> str:
        return f"<MCP {self.name!r}>"


def _all_or_names(what: str, given: bool | Iterable[str]) -> Any:
    """An argument that marks tools, as True for all of them or a list of names."""
    if isinstance(given, bool):
        return given or []
    checks.instance(f"{what} must be True, False or a list of tool names", given, Iterable)
    return [given] if isinstance(given, str) else list(given)


def _schema(given: dict[str, Any]) -> dict[str, Any]:
    """Providers want `properties` even where there are none, and some servers write null."""
    parts = {key: value for key, value in given.items() if value is not None}
    return {"type": "object", "properties": {}, **parts}


class RemoteFunction(Remote):
    """Calls a tool by the server's own name for it, whatever a model knows it as."""

    def __init__(self, server: Server, name: str, call: Callable[[str, Any], str]) -> None:
        self.server, self.__name__, self._call = server, name, call

    def _told_apart_by(self) -> list[Any]:
        """What tells this tool from another of its name, in any process."""
        address = self.server._address  # type: ignore[attr-defined]
        settings = [address.url, *address.command, address.cwd, *address.env.values()]
        return [self.__name__, masked(repr(settings), address.secrets())]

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
