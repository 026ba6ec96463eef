"""Serving a pattern to other programs: `brain serve` over HTTP, and `brain mcp` over stdio.

The web app itself is `brain.serving`. The MCP server is small enough to be here.
"""

from __future__ import annotations

import base64
import contextlib
import inspect
import itertools
import json
import os
import secrets
import sys
import uuid
from typing import TYPE_CHECKING, Any, TextIO
from urllib.parse import quote

import click
from click import argument, option

import brain
from brain._runtime.events import Answer
from brain._runtime.threads import in_thread
from brain._values.checks import import_extra, is_loopback
from brain._values.plain import encodable, to_plain
from brain._values.task import with_attachments
from brain.authoring._keywords import users_of
from brain.authoring._settings import patterns_in
from brain.cli._target import as_runner, count_option, load_object, load_target, model_option
from brain.cli._terminal import show
from brain.display._clients import note_for, report_failed, report_raised
from brain.errors import ToolError
from brain.patterns import Attachment, BasePattern, Chat, PatternResult, Runner
from brain.stores import open_store
from brain.tools import Tool
from brain.tools._names import tool_name

if TYPE_CHECKING:
    from mcp import types

_SETTINGS = "BRAIN_SERVE_SETTINGS"  # the environment variable that takes the options to workers
# A link cannot point at "every address", so the one that is printed names loopback.
_LINK_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@click.command(short_help="Serve a pattern as an OpenAI model, with a page for reviewers.")
@argument("target")
@option("--store", metavar="PATH_OR_URL", help="Where runs are kept.")
@model_option
@option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
@count_option("--workers", "Processes, which share the store.", default=1)
@option("--token", envvar="BRAIN_TOKEN", show_envvar=True, help="For chat clients.")
@option("--reviewer-token", envvar="BRAIN_REVIEWER_TOKEN", show_envvar=True, help="For reviewers.")
@option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name it is known by.")
@option("--context", metavar="FILE:FUNCTION", help="Makes a run's context from a request.")
@option("--user", metavar="FILE:FUNCTION", help="Names the user of a request.")
@count_option("--max-runs", "At once, in each worker.")
@count_option("--max-body-bytes", "The largest request.")
def serve(host: str, port: int, workers: int, **settings: Any) -> None:
    """Serve TARGET, which is as for `brain run`.

    With no reviewer token it makes a new one, and prints a link that has it. With no store, runs
    go in a temporary one that grows until the server stops.

    \b
    Examples:
      brain serve app.py:support --store runs.db
      BRAIN_TOKEN=... BRAIN_REVIEWER_TOKEN=... brain serve app.py:support --store runs.db \\
          --host 0.0.0.0 --allow-host support.example.com --workers 4
    """
    uvicorn = import_extra("uvicorn", "serve")

    if not is_loopback(host) and settings["token"] is None:
        raise click.UsageError(f"To listen on {host}, set BRAIN_TOKEN.")
    fragment = ""
    if settings["reviewer_token"] is None:  # only a token that is made here is printed
        settings["reviewer_token"] = secrets.token_urlsafe(32)
        fragment = f"#token={settings['reviewer_token']}"
    # Built here even if workers build their own, so that a wrong set-up is reported only once.
    served, has_store = _web_app(**settings)
    if workers > 1 and not has_store:
        raise click.UsageError("Several workers need a --store to share.")
    if not has_store:
        show("There is no --store, so runs are lost when the server stops.", err=True)
    name = _LINK_HOSTS.get(host, host)
    address = f"http://{f'[{name}]' if ':' in name else name}:{port}"
    show(f"Chat at {address}/v1, review at {address}/{fragment}", err=True)
    if workers > 1:
        os.environ[_SETTINGS], served = json.dumps(settings), f"{__name__}:worker_app"
    uvicorn.run(
        served, factory=workers > 1, host=host, port=port, workers=workers, log_level="warning"
    )


def worker_app() -> Any:
    """Build the app in a worker process. uvicorn finds this function by its name."""
    # The variable is removed, so that a program which a tool starts does not inherit the tokens.
    return _web_app(**json.loads(os.environ.pop(_SETTINGS)))[0]


def _web_app(target: str, store: str | None, model: str | None, **options: Any) -> tuple[Any, bool]:
    """The app, and whether it has a store."""
    from brain.serving import app

    runner = as_runner(load_target(target), model)
    if store is not None:
        runner.store = open_store(store)
    given = {name: value for name, value in options.items() if value is not None}
    given |= {name: load_object(given[name]) for name in ("context", "user") if name in given}
    return app(runner, name=target.rpartition(":")[2], **given), runner.store is not None


@click.command(short_help="Serve a pattern to MCP clients.")
@argument("target")
@model_option
@option("--name", help="The tool's name. By default the pattern's, or else TARGET's.")
@option("--description", help="What clients are told of the tool.")
def mcp(target: str, model: str | None, name: str | None, description: str | None) -> None:
    """Serve TARGET over stdio, as one tool whose argument is `task`.

    TARGET is module:object, file.py:object, a registered name, or an expression such as
    "writer <-> critic".
    """
    import_extra("mcp", "mcp")
    output = _take_stdout()  # before the import, which may print
    pattern = load_target(target)
    tool = _as_tool(pattern, target, name, description)
    service = _McpServer(pattern if model is None else as_runner(pattern, model), tool)
    import anyio

    # In a thread, because Ctrl-C could not interrupt the SDK while it reads stdin.
    in_thread(lambda: anyio.run(service.serve, output))


def _take_stdout() -> TextIO:
    """Keep stdout for the protocol. What Python, C or a child process prints goes to stderr."""
    output = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace", newline="\n")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return output


def _as_tool(
    pattern: BasePattern, target: str, name: str | None, description: str | None
) -> Tool[..., str]:
    """The tool that clients see. A Runner is named and described by the pattern inside it."""
    inner: Any = pattern
    own = getattr(inner, "name", None)
    while isinstance(inner, Runner):
        inner = inner.pattern
        own = own or getattr(inner, "name", None)
    name = name or tool_name(own if isinstance(own, str) else target.rpartition(":")[2])
    if isinstance(inner, BasePattern):
        return inner.as_tool(name, description)
    about = inspect.getdoc(inner) if inspect.isroutine(inner) else getattr(inner, "description", "")
    return pattern.as_tool(name, description or about or f"Hand a task to {name}.")


class _McpServer:
    """An MCP server with one tool, each call of which runs the pattern."""

    def __init__(self, pattern: BasePattern, tool: Tool[..., str]) -> None:
        self.pattern, self.tool = pattern, tool
        # A stdio server has one client, so all its calls are one conversation.
        has_chat = any(isinstance(each, Chat) for each in patterns_in(pattern))
        # The keyword would not reach a Chat that is only used as a tool.
        has_chat = has_chat and bool(users_of(pattern, "conversation"))
        self._keywords = {"conversation": f"mcp-{uuid.uuid4().hex}"} if has_chat else {}

    async def serve(self, output: TextIO) -> None:
        import anyio
        from mcp.server import Server
        from mcp.server.stdio import stdio_server

        server = Server(
            self.tool.name,
            version=brain.__version__,
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        async with stdio_server(stdout=anyio.wrap_file(output)) as (read, write):
            await server.run(read, write, server.create_initialization_options())

    async def _list(self, context: Any, params: Any) -> types.ListToolsResult:
        from mcp import types

        tool = self.tool
        listed = types.Tool(name=tool.name, description=tool.description, input_schema=tool.schema)
        return types.ListToolsResult(tools=[listed])

    async def _call(
        self, context: Any, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        """Run the pattern. A client's cancellation closes the stream, which cancels the run."""
        try:
            if params.name != self.tool.name:
                raise ToolError(f"There is no tool {params.name!r}, only {self.tool.name!r}.")
            task = self.tool.parameters.check(params.arguments or {})["task"]
        except ToolError as error:
            return _reply(str(error), failed=True)
        answer, count, run_id = Answer(), itertools.count(1), None
        try:
            events: Any = self.pattern.astream(task, **self._keywords)
            async with contextlib.aclosing(events):
                async for event in events:
                    # An event that adds nothing to the answer only shows that the run is alive.
                    run_id, piece = event.run_id, encodable(answer.piece(event))
                    await context.session.report_progress(next(count), message=piece or None)
            result: PatternResult = event.result
            if result.ok:
                return _reply(result.answer, value=result.value)
        except (Exception, SystemExit) as error:
            return _reply(report_raised(error, run_id).message, failed=True)
        return _reply(self._explanation(result), failed=True)

    def _explanation(self, result: PatternResult) -> str:
        """What the client is told of a run that gave no answer."""
        note = note_for(result) or report_failed(result).message
        if not result.suspended:
            return note
        if getattr(self.pattern, "store", None) is None:
            return f"{note}\nThe run cannot go on: it is not served by a Runner with a store."
        return f"{note}\nIt is stored, and can be resumed as run {result.run_id}."


def _reply(text: str, *, failed: bool = False, value: Any = None) -> types.CallToolResult:
    """A tool result: the text, and from `value` any attachments or structured data."""
    from mcp import types

    mixed = with_attachments(value)
    files = () if mixed is None else mixed.attachments
    data = None if isinstance(value, Attachment) else to_plain(value)
    return types.CallToolResult(
        content=[types.TextContent(type="text", text=encodable(text)), *map(_content_block, files)],
        structured_content=data if isinstance(data, dict) else None,
        is_error=failed,
    )


def _content_block(file: Attachment) -> types.ContentBlock:
    from mcp import types

    name, kind = encodable(file.name or "attachment"), file.media_type
    if file.url:
        return types.ResourceLink(name=name, uri=file.url, mime_type=kind)
    data = base64.b64encode(file.data or b"").decode()
    if kind.startswith("image/"):
        return types.ImageContent(data=data, mime_type=kind)
    if kind.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=kind)
    uri = f"attachment:///{quote(name)}"
    return types.EmbeddedResource(
        resource=types.BlobResourceContents(uri=uri, mime_type=kind, blob=data)
    )
