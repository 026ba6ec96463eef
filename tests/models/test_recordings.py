"""Real replies of real providers, served from loopback."""

import json

import attrs
import pytest

from brain import errors
from brain.models import Anthropic, Message, OpenAIChat, OpenAIResponses, Request
from tests.stub_server import Raw

FORMATS = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": Anthropic}
KINDS = {
    "auth": errors.AuthError,
    "quota": errors.QuotaError,
    "rate_limit": errors.RateLimitError,
    "context_overflow": errors.ContextOverflowError,
    "server": errors.ServerError,
    "bad_request": errors.ModelError,
    "not_found": errors.ModelError,
}
HELLO = [Message("user", "Hello")]


def whole(case):
    return Raw(case["body"], case["status"], case["content_type"])


def byte_by_byte(case):
    """Each byte is an HTTP chunk, so the client gets one per read however TCP groups them."""
    head = f"HTTP/1.1 {case['status']} X\r\nContent-Type: {case['content_type']}\r\n"
    head += "Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in case["body"].encode())
    return Raw([head.encode() + chunks + b"0\r\n\r\n"], status=None)


@pytest.mark.parametrize("file", ["wire.jsonl", "wire_features.jsonl"])
@pytest.mark.parametrize(("deliver", "watched"), [(whole, False), (byte_by_byte, True)])
def test_every_recording_gives_what_is_expected(
    shared_data, serve, quick_backoff, file, deliver, watched
):
    cases = {case["name"]: case for case in shared_data(file)}
    server = serve(lambda seen: deliver(cases[seen.body["model"]]))
    for name, case in cases.items():
        model = FORMATS[case["api"]](name, base_url=server.url, max_retries=1)
        tokens, expect = [], case["expect"]
        request = Request(HELLO, on_token=tokens.append if watched else None)
        server.requests.clear()
        if "error" in expect:
            with pytest.raises(errors.ModelError) as caught:
                model.complete(request)
            kind = errors.OutputError if "tool_use_failed" in case["body"] else None
            assert type(caught.value) is (kind or KINDS[expect["error"]]), name
            assert len(server.requests) == 1 + expect["retry"], name
            continue
        reply = model.complete(request)
        assert {
            "text": reply.text,
            "tool_calls": [{"name": c.name, "arguments": c.arguments} for c in reply.tool_calls],
            "input_tokens": reply.usage.input_tokens,
            "output_tokens": reply.usage.output_tokens,
        } == expect, name
        assert "".join(tokens) == (reply.text if watched else ""), name
        assert json.loads(json.dumps(reply.echo)) == reply.echo, name
        found = {
            **attrs.asdict(reply.usage),
            "reasoning": reply.reasoning,
            "logprobs": [list(pair) for pair in reply.logprobs],
            "citations": [s["metadata"].get("type", s["source"]) for s in reply.sources],
        }
        more = case.get("expect_more", {})
        assert {key: found[key] for key in more} == more, name


def test_every_recorded_signature_goes_back_to_its_vendor_and_no_other(shared_data, serve):
    other, checked = serve(), 0
    for case in shared_data("wire.jsonl"):
        signatures = _signatures(case) if "error" not in case["expect"] else []
        if not signatures:
            continue
        server, Format = serve([whole(case), "Fine."]), FORMATS[case["api"]]
        model = Format("m", base_url=server.url)
        again = Request([*HELLO, model.complete(Request(HELLO)).message, *HELLO])
        model.complete(again)
        Format("m", base_url=other.url).complete(again)
        assert any(s in json.dumps(server.requests[-1].body) for s in signatures), case["name"]
        assert not any(s in json.dumps(other.requests[-1].body) for s in signatures), case["name"]
        checked += 1
    assert checked >= 10


def _signatures(case):
    found = []

    def note(fields):
        keys = "signature", "thought_signature", "encrypted_content", "data"
        found.extend(
            fields[key] for key in keys if isinstance(fields.get(key), str) and fields[key]
        )
        return fields

    lines = [line[5:] for line in case["body"].split("\n") if line.startswith("data: {")]
    for text in lines or [case["body"]]:
        json.loads(text, object_hook=note)
    return found
