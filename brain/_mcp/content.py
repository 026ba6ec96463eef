"""What an MCP tool gave, as text and attachments for a model."""

from __future__ import annotations

import base64
import json
from typing import TYPE_CHECKING, Any

from brain._values.attachment import Attachment
from brain._values.depth import check_depth
from brain._values.task import Task
from brain.errors import ConfigError

if TYPE_CHECKING:
    from mcp import types


def result_text(result: types.CallToolResult) -> str:
    """The text, which has any images, PDFs and audio as `.attachments`. An error has none."""
    read = [_read(block, attach=not result.is_error) for block in result.content]
    parts = [text for text, _ in read]
    texts = [block.text for block in result.content if block.type == "text"]
    if (data := result.structured_content) is not None and not _repeats(texts, data):
        parts.append(json.dumps(data, ensure_ascii=False))
    text, files = "\n".join(filter(None, parts)), [file for _, file in read if file]
    if not files:
        return text
    mixed = Task(text)
    mixed.attachments = tuple(files)
    return mixed


def _repeats(texts: list[str], data: Any) -> bool:
    """Most servers give the same data as text too. SDKs wrap what is no object in `result`."""
    values = [_json_or_text(text) for text in texts]
    said = [*texts, *values, texts, values] if texts else []
    return any(data in (each, {"result": each}) for each in said)


def _json_or_text(text: str) -> Any:
    try:
        check_depth(text)
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _read(block: types.ContentBlock, *, attach: bool) -> tuple[str, Attachment | None]:
    if block.type == "text":
        return block.text, None
    if block.type == "resource_link":
        about = f": {block.description}" if block.description else ""
        return f"[link to {block.name} at {block.uri}{about}]", None
    if block.type != "resource":
        what, name, mime_type, data = str(block.type), None, block.mime_type or None, block.data
    elif hasattr(resource := block.resource, "text"):
        return f"[resource {resource.uri}]\n{resource.text}", None
    else:
        what, name = f"resource {resource.uri}", str(resource.uri).rpartition("/")[2][:200] or None
        mime_type, data = resource.mime_type, resource.blob
    file = _attachment(data, name) if attach else None
    size, fate = len(data.rstrip("=")) * 3 // 4, "attached" if file else "not shown"
    return f"[{what}: {mime_type or 'binary'}, {size} bytes, {fate}]", file


def _attachment(data: str, name: str | None) -> Attachment | None:
    try:
        return Attachment(base64.b64decode(data), name=name)
    except (ValueError, ConfigError):  # it is damaged, too large or of another type
        return None
