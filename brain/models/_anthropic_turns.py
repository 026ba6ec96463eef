"""A conversation as the Messages API takes it.

Recent models sign their thinking together with all that came before it, and refuse it once any of
that has changed. So a turn's echo keeps a hash of the prompt that it answered, as `"after"`, and
its thinking is stale where the prompt before it no longer has that hash.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence

from brain._values.attachment import Attachment
from brain._values.messages import Message
from brain._values.plain import digest
from brain.models._attachments import as_base64, cannot_take, content_parts, kind_of
from brain.models._wire import Json, cut_up, echo_for, encode, sendable_arguments, sendable_id

_IDS = "[a-zA-Z0-9_-]+"
_LONG_SYSTEM = 1500  # characters. A prompt of under 512 tokens is never cached.


def turns_of(
    messages: Sequence[Message], head: Json, vendor: str, refused: Collection[str], *, hashed: bool
) -> tuple[list[Json], str]:
    """The turns that follow `head`, the system prompt and tools. If `hashed`, the hash of it all.

    Thinking is left out only if `hashed`, which a conversation with no echo can do without.
    Roles alternate, and a user's turn opens with the results of the calls before it.
    """
    turns: list[Json] = []
    so_far = hashlib.sha256(encode(head)) if hashed else None
    last_refused = _last_refused(messages, vendor, refused) if hashed else -1
    for index, message in enumerate(messages):
        blocks = [] if message.role == "system" else _blocks(message, vendor)
        if (
            so_far
            and message.echo
            and (
                index <= last_refused
                or (
                    "stale thinking" in refused
                    and echo_for(vendor, message, "after") != so_far.hexdigest()
                )
            )
        ):
            blocks = [block for block in blocks if not is_thinking(block)]
        if not blocks:
            continue
        role = "assistant" if message.role == "assistant" else "user"
        if so_far:
            so_far.update(encode([role, blocks]))
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": blocks})
            continue
        turns[-1]["content"] += blocks
        if message.role == "tool":
            turns[-1]["content"].sort(key=lambda block: block["type"] != "tool_result")
    return turns, so_far.hexdigest() if so_far else ""


def is_thinking(block: Json) -> bool:
    return block["type"] in ("thinking", "redacted_thinking")


def thinking_up_to(message: Message, vendor: str) -> str | None:
    """The name under which a model refuses the thinking of this turn and of all before it."""
    thinking = list(filter(is_thinking, echo_for(vendor, message, "blocks") or ()))
    return f"thinking up to {digest(thinking)}" if thinking else None


def _last_refused(messages: Sequence[Message], vendor: str, refused: Collection[str]) -> int:
    if not any(name.startswith("thinking up to") for name in refused):
        return -1
    places = (i for i, each in enumerate(messages) if thinking_up_to(each, vendor) in refused)
    return max(places, default=-1)


def loop_began_without_thinking(turns: list[Json]) -> bool:
    """As when another model began it. Thinking with a budget cannot start in mid-loop."""
    without = False
    for turn in reversed(turns):
        if turn["role"] == "assistant":
            without = not is_thinking(turn["content"][0])
        elif turn["content"][0]["type"] != "tool_result":
            break
    return without


def mark_for_cache(body: Json) -> None:
    """Mark the end of each part that is likely to be sent again. Writing a part costs extra."""
    ends = []
    if len(body.get("system", "")) >= _LONG_SYSTEM:
        body["system"] = [{"type": "text", "text": body["system"]}]
        ends.append(body["system"])
    elif "tools" in body:
        ends.append(body["tools"])
    turns = body["messages"]
    can_call = any("input_schema" in tool for tool in body.get("tools", ()))
    # A `tool_choice` ends a loop, and the cache of the turns does not hold across a change of it.
    if (can_call or len(turns) > 1) and "tool_choice" not in body:
        # The provider looks back only 20 blocks from a mark, so the last call's end has one too.
        ends += [turn["content"] for turn in turns if turn["role"] == "user"][-2:]
    for blocks in ends:
        blocks[-1] = {**blocks[-1], "cache_control": {"type": "ephemeral"}}


def _blocks(message: Message, vendor: str) -> list[Json]:
    files = message.attachments
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": sendable_id(message.tool_call_id, _IDS)}
        text = message.text or ("The tool failed." if message.is_error else "")
        content = content_parts(text, files, _attachment_block, "text") if files else text
        return [{**result, "content": content, "is_error": message.is_error}]
    if files:
        return content_parts(message.text, files, _attachment_block, "text")
    if message.role == "user":  # a blank text is refused
        return [{"type": "text", "text": message.text if message.text.strip() else "(empty)"}]
    outline = outline_of(message, vendor)
    texts = cut_up(message.text, [block["text"] for block in outline if block["type"] == "text"])
    if texts is None or sum(b["type"] == "tool_use" for b in outline) != len(message.tool_calls):
        # The turn has been edited. Its thinking is still wanted back.
        thinking = [block for block in outline if is_thinking(block)]
        outline, texts = [*thinking, *_plain_outline(message)], [message.text]
    next_text, next_call, blocks = iter(texts), iter(message.tool_calls), []
    for block in outline:
        if block["type"] == "text":
            block = {**block, "text": next(next_text)}
        elif block["type"] == "tool_use":
            call = next(next_call)
            use = {"id": sendable_id(call.id, _IDS), "name": call.name}
            block = {**block, **use, "input": sendable_arguments(call.arguments)}
        if block["type"] != "text" or block["text"].strip():
            blocks.append(block)
    return blocks


def _attachment_block(file: Attachment) -> Json:
    if (kind := kind_of(file)) == "audio":
        fix = "Put a transcript in the task, or use a model that takes audio."
        raise cannot_take("The Messages API", file, "audio", fix)
    if file.url:
        source = {"type": "url", "url": file.url}
    else:
        source = {"type": "base64", "media_type": file.media_type, "data": as_base64(file)}
    if kind == "image":
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **({"title": file.name} if file.name else {})}


def outline_of(message: Message, vendor: str) -> list[Json]:
    """A turn's blocks without what the turn holds anyway: a text is its length, a call a mark."""
    return echo_for(vendor, message, "blocks") or _plain_outline(message)


def _plain_outline(message: Message) -> list[Json]:
    calls = [{"type": "tool_use"} for _ in message.tool_calls]
    return [{"type": "text", "text": len(message.text)}, *calls]
