"""Replies that are sound JSON with values of the wrong kind, as fuzzing makes them."""

import json

import pytest

from brain.errors import ConfigError, ServerError
from brain.models import Anthropic, Message, OpenAIChat, OpenAIResponses, Recorded, Request
from brain.patterns import ReActAgent
from brain.testing import ScriptedModel, ToolCall
from tests.stub_server import SSE, Raw, StubServer, sse


def complete(cls, answer):
    with StubServer([answer]) as server:
        model = cls("m", base_url=server.url, api_key="key", max_retries=0)
        return model.complete(Request([Message("user", "Hi")]))


def chat(message, **usage):
    return {"choices": [{"message": message}], "usage": usage}


@pytest.mark.parametrize(
    ("cls", "body"),
    [
        (OpenAIChat, chat({"tool_calls": [{"function": {"name": ["add"]}}]})),
        (OpenAIChat, chat({"content": "a"}, prompt_tokens=-5)),
        (OpenAIChat, chat({"content": "a"}, completion_tokens=10**400)),
        (OpenAIChat, chat({"content": "a", "annotations": [{"url_citation": {"url": 1}}]})),
        (Anthropic, {"content": [{"type": "text", "citations": [{"cited_text": ["a"]}]}]}),
        (Anthropic, {"content": [{"type": 7}]}),
        (Anthropic, {"content": [{"type": "tool_use", "name": {}}]}),
        (Anthropic, {"content": [], "usage": {"output_tokens": -1}}),
        (OpenAIResponses, {"output": [{"type": "function_call", "name": None}]}),
        (OpenAIResponses, {"output": [], "usage": {"input_tokens": -1}}),
    ],
)
def test_a_value_of_the_wrong_kind_is_a_server_error(cls, body):
    with pytest.raises(ServerError, match="not in the expected format"):
        complete(cls, Raw(body))


def test_a_numeric_call_id_becomes_text():
    body = chat({"tool_calls": [{"id": 7, "function": {"name": "add"}}]})
    assert complete(OpenAIChat, Raw(body)).tool_calls[0].id == "7"


@pytest.mark.parametrize("cost", [-1, float("nan")])
def test_a_cost_that_would_defeat_a_budget_is_unknown(cost):
    assert complete(OpenAIChat, Raw(chat({"content": "a"}, cost=cost))).usage.usd is None


def test_a_stream_that_repeats_a_tools_name_is_not_read_again_at_each_piece(monkeypatch):
    from brain.models import _openai_chat

    reads, read = [], _openai_chat.read_arguments
    monkeypatch.setattr(_openai_chat, "read_arguments", lambda t: reads.append(t) or read(t))
    calls = [
        {"function": {"name": "save", "arguments": p}} for p in ['{"a": "', *["{}"] * 500, '"}']
    ]
    events = [{"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls]
    reply = complete(OpenAIChat, Raw(sse(*events, "[DONE]"), content_type=SSE))
    assert [call.arguments for call in reply.tool_calls] == [{"a": "{}" * 500}]
    assert len(reads) <= 100


@pytest.mark.parametrize("value", ["1j", "...", "9" * 400 + "+1j", "0x" + "f" * 5000])
def test_a_written_call_with_a_value_that_json_lacks_can_be_sent_back(value):
    def double(number: int) -> int:
        return 2 * number

    with StubServer([f"Action: double(number={value})", "Done."]) as server:
        result = ReActAgent([double], model=OpenAIChat("m", base_url=server.url)).run("Go")
    assert result.answer == "Done."
    assert "Bad arguments" in result.steps[0].observation


def test_deep_json_as_the_text_of_an_argument_is_a_bad_argument():
    def count(rows: list) -> int:
        return len(rows)

    model = ScriptedModel([ToolCall("count", {"rows": "[" * 5000}), "Done."])
    assert "Bad arguments" in ReActAgent([count], model=model).run("Go").steps[0].observation


@pytest.mark.parametrize(
    "part",
    [
        {"usage": {"input_tokens": []}},
        {"tool_calls": [{"name": "a", "id": {}}]},
        {"place": 1},
        {"usage": {"usd": {}}},
        {"usage": {"usd": 10**400}},
    ],
)
def test_a_recording_with_a_value_of_the_wrong_kind_is_damaged(tmp_path, part):
    calls = [{"request": {}, "replies": [{"text": "a", **part}]}]
    recording = {"format": "brain-patterns recording", "version": 1, "calls": calls}
    (path := tmp_path / "replies.json").write_text(json.dumps(recording))
    with pytest.raises(ConfigError, match="damaged"):
        Recorded(None, path)
