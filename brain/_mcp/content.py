"""What an MCP tool gave, as text for a model."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mcp import types


def result_text(result: types.CallToolResult) -> str:
    parts = [_text(block) for block in result.content]
    # A server that gives both repeats its structured content in the text.
    has_text = any(block.type == "text" and block.text.strip() for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.insert(0, json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(part for part in parts if part)


def _text(block: types.ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        about = f": {block.description}" if block.description else ""
        return f"[link to {block.name} at {block.uri}{about}]"
    if block.type != "resource":
        return _binary(block.type, block.mime_type, block.data)
    resource = block.resource
    if hasattr(resource, "text"):
        return f"[resource {resource.uri}]\n{resource.text}"
    return _binary(f"resource {resource.uri}", resource.mime_type, resource.blob)


def _binary(what: str, mime_type: str | None, base64: str) -> str:
    size = len(base64.rstrip("=")) * 3 // 4
    return f"[{what}: {mime_type or 'binary'}, {size} bytes, not shown]"
