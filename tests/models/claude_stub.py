"""A script for `StubServer` that keeps Anthropic's rules, answers 400 as it does, and bills so.

The rules are from Anthropic's pages on thinking, preserved thinking, structured outputs and prompt
caching, and from public reports of its errors. A token is four characters.
"""

import dataclasses
import hashlib
import json

from tests.stub_server import SSE, Raw, Say, plausible, rendered, sse


class Refused(Exception):
    pass


def need(condition, words):
    if not condition:
        raise Refused(words)


def hashed(blocks):
    return hashlib.sha256(json.dumps(blocks, sort_keys=True).encode()).hexdigest()


def properties_in(schema):
    """Each property at any depth, and whether it is required."""
    for name, part in schema.get("properties", {}).items():
        yield part, name in schema.get("required", ())
        yield from properties_in(part)
    for part in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
        yield from properties_in(part)


class Claude:
    """`thinking` lists the types that it takes. With "adaptive" it thinks unasked, and binds."""

    def __init__(self, script=plausible, *, thinking=("adaptive",), most=128_000, window=10**6):
        self.script, self.thinking, self.most, self.window = script, thinking, most, window
        self.account, self.refusals, self.cache = "first", [], set()

    def __call__(self, seen):
        body = seen.body
        system = body.get("system", [])
        system = [{"type": "text", "text": system}] if isinstance(system, str) else system
        placed = [("tools", tool) for tool in body.get("tools", ())]
        placed += [("system", block) for block in system]
        placed += [(t["role"], block) for t in body["messages"] for block in t["content"]]
        marks = [i + 1 for i, (_, block) in enumerate(placed) if "cache_control" in block]
        prompt = [(at, {k: v for k, v in b.items() if k != "cache_control"}) for at, b in placed]
        try:
            need(len(marks) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
            self.check_settings(body)
            self.check_schemas(body)
            self.check_turns(body, prompt)
        except Refused as error:
            self.refusals.append(str(error))
            said = {"type": "invalid_request_error", "message": str(error)}
            return Raw({"type": "error", "error": said}, 400)
        return self.answer(seen, prompt, marks)

    def check_settings(self, body):
        asked, thinking = body["max_tokens"], body.get("thinking", {})
        need(asked <= self.most, f"max_tokens: {asked} > {self.most}, which is the maximum allowed")
        kind, adaptive = thinking.get("type"), "adaptive" in self.thinking
        need(adaptive or kind != "adaptive", "adaptive thinking is not supported on this model")
        use = f'Use "thinking.type.{self.thinking[-1]}" and "output_config.effort".'
        need(
            kind in (None, *self.thinking),
            f'"thinking.type.{kind}" is not supported for this model. {use}',
        )
        need(kind != "enabled" or 1024 <= thinking["budget_tokens"] < asked, "Bad budget_tokens")
        has_effort = "effort" in body.get("output_config", {})
        need(adaptive or not has_effort, "This model does not support the effort parameter.")
        if adaptive or kind == "enabled":
            need("temperature" not in body, "`temperature` is deprecated for this model.")

    def check_schemas(self, body):
        for schema in (t["input_schema"] for t in body.get("tools", ()) if "type" not in t):
            words = "input_schema does not support oneOf, allOf, or anyOf at the top level"
            need(not schema.keys() & {"anyOf", "oneOf", "allOf"}, words)
            need(schema.get("type") == "object", "input_schema.type: Field required")
        found = list(
            properties_in(body.get("output_config", {}).get("format", {}).get("schema", {}))
        )
        unions = sum("anyOf" in part or isinstance(part.get("type"), list) for part, _ in found)
        need(unions <= 16, "Schemas contains too many parameters with union types")
        need(
            sum(not required for _, required in found) <= 24,
            "Schemas contains too many optional parameters",
        )

    def check_turns(self, body, prompt):
        size = len(json.dumps(prompt)) // 4
        need(size <= self.window, f"prompt is too long: {size} tokens > {self.window} maximum")
        calls, opening = [], None
        for turn in body["messages"]:
            blocks = turn["content"]
            results = [block.get("tool_use_id") for block in blocks[: len(calls)]]
            need(results == calls, "`tool_use` ids were found without `tool_result` blocks")
            if turn["role"] == "assistant":
                opening = opening or blocks[0]["type"]
            elif not calls:
                opening = None
            calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if body.get("thinking", {}).get("type") == "enabled":
            need(opening in (None, "thinking"), f"Expected `thinking`, but found `{opening}`.")
        for index, (_, block) in enumerate(prompt):
            if block.get("type") == "thinking":
                account, before = block["signature"].split()
                words = "messages.1.content.0: Invalid `signature` in `thinking` block."
                need(account == self.account, words)
                fits = "adaptive" not in self.thinking or before == hashed(prompt[:index])
                need(fits, f"{words} The block is bound to a different conversation.")

    def bill(self, body, prompt, marks):
        def size(end):
            return len(json.dumps(prompt[:end])) // 4

        def key(end):
            in_turns = prompt[end - 1][0] in ("user", "assistant")
            return hashed(
                [prompt[:end], in_turns and [body.get("tool_choice"), body.get("thinking")]]
            )

        marks = [mark for mark in marks if size(mark) >= 512]
        near = [end for mark in marks for end in range(max(1, mark - 19), mark + 1)]
        read = next((size(end) for end in sorted(near, reverse=True) if key(end) in self.cache), 0)
        written = size(marks[-1]) - read if marks else 0
        self.cache.update(map(key, marks))
        return {
            "input_tokens": size(None) - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": 50,
        }

    def answer(self, seen, prompt, marks):
        body = seen.body
        callable_tools = [tool for tool in body.get("tools", ()) if "input_schema" in tool]
        whole = dataclasses.replace(seen, body={**body, "stream": False, "tools": callable_tools})
        say = self.script(whole)
        reply = rendered(Say(say) if isinstance(say, str) else say, whole).body
        reply["usage"] = self.bill(body, prompt, marks)
        if body.get("thinking", {"type": self.thinking[0]})["type"] in ("adaptive", "enabled"):
            signature = f"{self.account} {hashed(prompt)}"
            reply["content"].insert(
                0, {"type": "thinking", "thinking": "Hm.", "signature": signature}
            )
        if not body.get("stream"):
            return Raw(reply)
        events = [{"type": "message_start", "message": {"usage": reply["usage"]}}]
        for index, block in enumerate(reply["content"]):
            kind = block["type"]
            start = block if kind == "tool_use" else {**block, kind: ""}
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            if kind != "tool_use":
                delta = {"type": f"{kind}_delta", kind: block[kind]}
                events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "message_delta", "delta": {"stop_reason": reply["stop_reason"]}})
        return Raw(sse(*events, {"type": "message_stop"}), content_type=SSE)
