"""A real MCP server on the official SDK: over stdio, or with `http` on a loopback port."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

LONG = "report." + "x" * 100
TOOLS = {
    "add": {"a": "integer", "b": "integer"},
    "echo": {"text": "string"},
    "hang": {"note": "string"},
    **{name: {} for name in ("fail", "die", "pid", "spawn", "freeze", "media", "data", "where")},
    **{name: {} for name in ("refuse", "fs.read", "fs.list", "fs_list", f"{LONG}1", f"{LONG}2")},
}
HINTS = types.ToolAnnotations(read_only_hint=True, idempotent_hint=True)


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(
            name=name,
            description=f"Does {name}.",
            annotations=HINTS,
            input_schema={
                "type": "object",
                "properties": {key: {"type": kind} for key, kind in parameters.items()},
                "required": list(parameters),
            },
        )
        for name, parameters in TOOLS.items()
    ]
    more = str(start + 5) if start + 5 < len(tools) else None
    return types.ListToolsResult(tools=tools[start : start + 5], next_cursor=more)


def said(text, **fields):
    return types.CallToolResult(content=[types.TextContent(text=str(text))], **fields)


def media():
    note = types.TextResourceContents(uri="file:///note.txt", text="Buy milk")
    blob = types.BlobResourceContents(uri="file:///a.pdf", mime_type="application/pdf", blob="AAAA")
    return [
        types.ImageContent(data="aGVsbG8=", mime_type="image/png"),
        types.EmbeddedResource(resource=note),
        types.EmbeddedResource(resource=blob),
        types.ResourceLink(name="log", uri="file:///log"),
    ]


async def call_tool(context, params):
    given = params.arguments
    match params.name:
        case "add":
            total = given["a"] + given["b"]
            return said(total, structured_content={"result": total})
        case "echo":
            return said(given["text"])
        case "hang":
            with Path(given["note"]).open("a") as note:
                print("started", file=note, flush=True)
                try:
                    await context.session.report_progress(1, 2, "halfway")
                    await anyio.sleep_forever()
                finally:
                    print("cancelled", file=note)
        case "fail":
            return said("The disk is full.", is_error=True)
        case "refuse":
            raise MCPError(-32000, f"Expired: {context.request.headers['authorization']}")
        case "die":
            print("Out of memory", file=sys.stderr, flush=True)
            os._exit(3)
        case "pid":
            return said(os.getpid())
        case "spawn":
            return said(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)
        case "freeze":
            time.sleep(60)
        case "media":
            return types.CallToolResult(content=media())
        case "data":
            return types.CallToolResult(content=[], structured_content={"city": "Köln"})
        case "where":
            return said(f"{Path.cwd().name} {os.environ.get('GIVEN')} {os.environ.get('KEPT')}")
    return said(params.name)


server = Server("demo", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


def over_http():
    import uvicorn
    from starlette.responses import Response

    inner = server.streamable_http_app(json_response="json" in sys.argv)

    async def app(scope, receive, send):
        known = (b"authorization", b"Bearer open-sesame") in scope.get("headers", ())
        allowed = known or scope["type"] != "http"
        await (inner if allowed else Response(status_code=401))(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    over_http() if "http" in sys.argv else anyio.run(over_stdio)
