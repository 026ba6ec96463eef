"""Damaged results of an MCP tool. Each that the SDK accepts gives text."""

import base64
import json

import atheris
from harness import damaged, fuzz
from mcp.types import CallToolResult

with atheris.instrument_imports(include=["brain._mcp.connection"]):
    from brain._mcp.connection import result_text

PDF = base64.b64encode(b"%PDF-1.4 %%EOF").decode()
BLOCKS = [
    {"type": "text", "text": '{"a": [1]}'},
    {"type": "image", "data": PDF, "mimeType": "image/png"},
    {"type": "resource_link", "name": "a", "uri": "memo://a", "description": "b"},
    {"type": "resource", "resource": {"uri": "memo://a", "text": "b"}},
    {"type": "resource", "resource": {"uri": "memo://a/b.pdf", "blob": PDF}},
]
SOUND = json.dumps({"content": BLOCKS, "structuredContent": {"a": [1]}, "isError": False})


def target(data):
    source = atheris.FuzzedDataProvider(data)
    try:
        result = CallToolResult.model_validate_json(damaged(damaged(SOUND, source), source))
    except ValueError:
        return
    assert isinstance(result_text(result), str)


if __name__ == "__main__":
    assert len(result_text(CallToolResult.model_validate_json(SOUND)).attachments) == 2
    fuzz(target, [bytes(range(start, start + 16)) for start in range(100)])
