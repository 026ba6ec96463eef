"""Damaged bodies and event streams of the three wire formats. Each gives a reply or a ModelError.

The bytes are handed over where the HTTP client would give them, so no socket is opened.
"""

import contextlib
import json
import sys
from types import SimpleNamespace

import atheris
from harness import ROOT, damaged, fuzz

with atheris.instrument_imports(include=["brain.models"]):
    from brain.errors import ModelError
    from brain.models import Anthropic, Message, OpenAIChat, OpenAIResponses, Price, Request, _http

sys.path.append(str(ROOT))
from tests.stub_server import Say, Seen, rendered

SAY = Say("<think>Hm</think>It is é.", [("add", {"a": 1})])
ERROR = {"error": {"message": "No", "code": 429, "details": [{"retryDelay": "0s"}]}}
REASONING = {
    "completions": {
        "choices": [
            {"delta": {"reasoning_content": "a", "reasoning_details": [{"type": "reasoning.text"}]}}
        ]
    },
    "messages": {"type": "content_block_start", "index": 9, "content_block": {"type": "thinking"}},
    "responses": {"type": "response.output_item.done", "item": {"type": "reasoning", "id": "r"}},
}
PAGE = {"type": "url_citation", "url": "http://127.0.0.1/a", "title": "A", "cited_text": "It"}
PASSAGE = {"type": "page_location", "document_index": 0, "start_page_number": 1, "cited_text": "It"}
LOGPROBS = [{"token": "It", "logprob": -0.1, "top_logprobs": [{"token": "A", "logprob": -3}]}]
SAID = {"content": "It", "reasoning_content": "a", "annotations": [{"url_citation": PAGE}]}
CHOICE = {"logprobs": {"content": LOGPROBS}, "finish_reason": "stop"}
BLOCKS = [
    {"type": "thinking", "thinking": "a", "signature": "b"},
    {"type": "text", "text": "It", "citations": [PAGE, PASSAGE]},
]
PART = {"type": "output_text", "text": "It", "annotations": [PAGE], "logprobs": LOGPROBS}
ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "a"}]},
    {"type": "message", "role": "assistant", "content": [PART]},
]
# Replies with reasoning, citations and logprobs: the body, then the events of a stream.
RICH = {
    "completions": [{"choices": [{key: SAID, **CHOICE}]} for key in ("message", "delta")],
    "messages": [
        {"content": BLOCKS, "stop_reason": "end_turn"},
        *({"type": "content_block_start", "index": n, "content_block": BLOCKS[n]} for n in (0, 1)),
        {
            "type": "content_block_delta",
            "index": 1,
            "delta": {"type": "citations_delta", "citation": PAGE},
        },
        {"type": "message_stop"},
    ],
    "responses": [
        {"output": ITEMS},
        {"type": "response.reasoning_summary_text.delta", "delta": "a"},
        {"type": "response.output_text.delta", "delta": "It", "logprobs": LOGPROBS},
        {"type": "response.completed", "response": {"output": ITEMS}},
    ],
}
CLASSES = {"completions": OpenAIChat, "messages": Anthropic, "responses": OpenAIResponses}


def sample(api, stream):
    """The JSON texts of a sound reply."""
    body = rendered(
        SAY, Seen(f"/v1/{api}", {}, {"model": "m", "input": [], "stream": stream}, 0, 0)
    ).body
    if not stream:
        return [json.dumps(body)]
    lines = (body if isinstance(body, bytes) else b"".join(body)).decode().splitlines()
    return [json.dumps(REASONING[api]), *(line[6:] for line in lines if line.startswith("data: "))]


SAMPLES = [(api, stream, sample(api, stream)) for api in CLASSES for stream in (False, True)]
SAMPLES += [(api, stream, [json.dumps(ERROR)]) for api in CLASSES for stream in (False, True)]
for api, (whole, *events) in RICH.items():
    SAMPLES += [(api, False, [json.dumps(whole)]), (api, True, list(map(json.dumps, events)))]
MODELS = {
    api: cls("m", base_url="http://127.0.0.1/v1", api_key="key", max_retries=0, price=Price(1, 1))
    for api, cls in CLASSES.items()
}


def target(data):
    source = atheris.FuzzedDataProvider(data)
    api, stream, parts = source.PickValueInList(SAMPLES)
    parts = list(parts)
    for _ in range(source.ConsumeIntInRange(1, 3)):
        at = source.ConsumeIntInRange(0, len(parts) - 1)
        parts[at] = damaged(parts[at], source)
    body = "".join(f"data: {part}\n\n" if stream else part for part in parts).encode()
    size, status = source.ConsumeIntInRange(1, 255), source.PickValueInList([200] * 7 + [400])
    at = source.ConsumeIntInRange(0, len(body))
    body = body[:at] + source.ConsumeBytes(200 * source.ConsumeBool()) + body[at:]
    response = SimpleNamespace(
        status=status,
        headers={"content-type": "text/event-stream" if stream else "application/json"},
        chunks=lambda: (body[at : at + size] for at in range(0, len(body), size)),
    )
    _http.post = lambda *_: contextlib.nullcontext(response)
    shown, asked = [], [Message("user", "Add")]
    try:
        reply = MODELS[api].complete(Request(asked, on_token=shown.append if stream else None))
    except ModelError:
        reply = None
    assert all(isinstance(token, str) for token in shown), "a token is not text"
    if reply is not None:
        assert all(type(c.name) is type(c.id) is str for c in reply.tool_calls), "a call is odd"
        assert reply.usage.input_tokens >= 0 <= reply.usage.output_tokens, "a count is negative"
        assert reply.usage.usd is None or reply.usage.usd >= 0, "the cost is odd"
        assert isinstance(reply.reasoning, str), "the reasoning is not text"
        assert reply.confidence is None or 0 <= reply.confidence <= 1, "the confidence is odd"
        for cited in reply.sources:
            assert all(type(cited[key]) is str for key in ("id", "text", "source")), cited
        with contextlib.suppress(ModelError):  # what was accepted must be fit to send back
            MODELS[api].complete(Request([*asked, reply.message]))


if __name__ == "__main__":
    fuzz(target, [bytes(range(start, start + 32)) for start in range(100)])
