"""What the three wire formats send, and what they make of replies that no recording has."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
import pytest

from brain.errors import CutOffError, ModelError, RefusalError, ServerError
from brain.models import Anthropic, Message, OpenAIChat, OpenAIResponses, Request, ToolCall
from brain.models._providers import PROVIDERS
from brain.patterns import Agent, ReActAgent, ask_model
from tests.models.sdk_types import check_request
from tests.stub_server import SSE, Raw, Say, sse

HELLO = [Message("user", "Hello")]


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@dataclass
class Stop:
    city: str
    nights: Annotated[int, msgspec.Meta(ge=1)] = 2


@dataclass
class Trip:
    kind: Literal["work", "leisure"]
    stops: list[Stop]
    note: str | None = "none given"
    tags: list[str] = field(default_factory=list)


@dataclass
class Tree:
    label: str
    children: list["Tree"] = field(default_factory=list)


class Scores(TypedDict):
    by_name: dict[str, int]
    winner: NotRequired[str]


def chat_body(finish="stop", **message):
    return Raw({"choices": [{"message": message, "finish_reason": finish}]})


def chat_stream(*deltas):
    return Raw(sse(*({"choices": [{"delta": d}]} for d in deltas), "[DONE]"), content_type=SSE)


def objects_in(schema):
    if isinstance(schema, dict):
        if schema.get("type") == "object":
            yield schema
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from objects_in(part)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_typed_tool_loop_sends_what_the_official_sdks_describe(serve, Format, streamed):
    calls = [("add", {"a": 1, "b": 2}), ("add", {"a": "many"})]
    server = serve([Say("Adding.", calls), '{"kind": "work", "stops": [{"city": "Rome"}]}'])
    model = Format("m", base_url=server.url, max_tokens=50)
    agent = ReActAgent([add], instructions="Be exact.", output=Trip, max_steps=2, model=model)
    result = list(agent.stream("Plan"))[-1].result if streamed else agent.run("Plan")
    assert result.value == Trip("work", [Stop("Rome")])
    assert result.usage.tokens == 30
    first, last = server.requests
    for seen in first, last:
        check_request(seen)
        assert seen.body.get("stream", False) is streamed
        assert "leisure" in json.dumps(seen.body)
    assert "tool_choice" not in first.body
    assert last.body["tool_choice"] in ("none", {"type": "none"})


def test_the_check_against_the_sdks_notices_a_wrong_request(serve, Format):
    server = serve()
    Format("m", base_url=server.url, extra={"max_tokenz": 1}).complete(Request(HELLO))
    with pytest.raises(ValueError, match="max_tokenz"):
        check_request(server.requests[0])


def test_sampling_settings_are_sent_only_when_given(serve, Format):
    server = serve()
    ReActAgent([add], model=Format("m", base_url=server.url)).run("Go")
    unasked = {"temperature", "top_p", "top_k", "seed", "stop", "stop_sequences"}
    assert not any(unasked & seen.body.keys() for seen in server.requests)
    ask_model("Go", model=Format("m", base_url=server.url, temperature=0, extra={"top_p": 0.5}))
    assert server.requests[-1].body.items() >= {"temperature": 0, "top_p": 0.5}.items()


def test_extra_adds_to_our_fields_and_none_removes_one(serve):
    server = serve()
    extra = {"text": {"verbosity": "low"}, "include": None, "tools": [{"type": "web_search"}]}
    model = OpenAIResponses("m", base_url=server.url, extra=extra)
    ask_model("Go", model=model, tools=[add], output=int)
    body = server.requests[0].body
    assert body["text"].keys() == {"format", "verbosity"} and "include" not in body
    assert [tool["type"] for tool in body["tools"]] == ["function", "web_search"]


@pytest.mark.parametrize("prefix", PROVIDERS)
@pytest.mark.parametrize("tools", [[], [add]], ids=["alone", "with tools"])
def test_typed_output_works_under_every_prefix(serve, monkeypatch, prefix, tools):
    server = serve()
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    result = ReActAgent(tools, output=Trip, model=f"{prefix}:m").run("Plan").raise_for_error()
    assert (type(result.value), result.usage.tool_calls) == (Trip, len(tools))
    for seen in server.requests:
        check_request(seen)


@pytest.mark.parametrize("Format", [OpenAIChat, OpenAIResponses])
@pytest.mark.parametrize("output", [Trip, Tree, list[Stop]])
def test_a_strict_schema_closes_every_object_and_requires_every_property(serve, Format, output):
    server = serve()
    ask_model("Go", model=Format("m", base_url=server.url), output=output)
    body = server.requests[0].body
    sent = body["text"]["format"] if "text" in body else body["response_format"]["json_schema"]
    assert sent["strict"] is True and sent["schema"]["type"] == "object"
    for part in objects_in(sent["schema"]):
        assert part["additionalProperties"] is False
        assert part["required"] == list(part["properties"])


def test_a_null_forced_into_an_optional_field_gives_its_default(serve, Format):
    said = {"kind": "work", "stops": [{"city": "Rome", "nights": None}], "note": None, "tags": None}
    model = Format("m", base_url=serve([json.dumps(said)]).url)
    assert ask_model("Go", model=model, output=Trip).value == Trip("work", [Stop("Rome")], None)


def test_a_mapping_in_the_output_is_not_closed_into_an_empty_one(serve, Format):
    server = serve(['{"by_name": {"a": 1}}'])
    reply = ask_model("Go", model=Format("m", base_url=server.url), output=Scores)
    sent = json.dumps(server.requests[0].body)
    assert reply.value == {"by_name": {"a": 1}}
    assert "by_name" in sent and '"strict": true' not in sent and "output_config" not in sent


def test_anthropic_gets_number_limits_as_descriptions(serve):
    server = serve()
    ask_model("Go", model=Anthropic("m", base_url=server.url), output=Stop)
    schema = server.requests[0].body["output_config"]["format"]["schema"]
    assert "minimum" not in schema["properties"]["nights"]
    assert "minimum: 1" in schema["properties"]["nights"]["description"]
    assert schema["additionalProperties"] is False


def test_providers_get_only_fields_that_they_know(serve):
    server = serve()

    def sent(provider):
        model = OpenAIChat("m", provider=provider, base_url=server.url, api_key="k", max_tokens=9)
        history = [*HELLO, Message("assistant", "", [ToolCall("add", {}, "toolu_01/long")])]
        history.append(Message("tool", "2", tool_call_id="toolu_01/long"))
        schema = {"type": "object", "properties": {}}
        model.complete(Request(history, output=schema, on_token=[].append))
        return server.requests[-1].body

    assert sent("openai")["max_completion_tokens"] == sent("groq")["max_tokens"] == 9
    assert sent("deepseek")["response_format"] == {"type": "json_object"}
    assert "JSON" in sent("deepseek")["messages"][0]["content"]
    mistral = sent("mistral")
    call, result = mistral["messages"][1:]
    assert "stream_options" not in mistral and "stream_options" in sent("xai")
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    assert result["tool_call_id"].isalnum() and len(result["tool_call_id"]) == 9


def test_anthropic_gets_alternating_turns_with_the_results_first(serve):
    server = serve()
    calls = [ToolCall("add", {"a": 1}, "a"), ToolCall("add", "{broken", "b")]
    history = [Message("system", "Be brief."), *HELLO, Message("assistant", "\n", calls)]
    history += [Message("tool", "2", tool_call_id="a"), Message("user", "Hurry.")]
    history += [Message("tool", "", tool_call_id="b", is_error=True), Message("assistant", "")]
    Anthropic("m", base_url=server.url).complete(Request(history))
    [seen] = server.requests
    check_request(seen)
    assert seen.body["system"] == "Be brief."
    assert [[block["type"] for block in turn["content"]] for turn in seen.body["messages"]] == [
        ["text"],
        ["tool_use", "tool_use"],
        ["tool_result", "tool_result", "text"],
    ]


def test_responses_items_go_back_unchanged_but_are_stored_without_the_text(serve):
    said = [{"type": "output_text", "text": "I will look.", "annotations": []}]
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
        {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
        | {"phase": "commentary", "content": said},
        {
            "type": "function_call",
            "id": "fc",
            "call_id": "c",
            "name": "add",
            "arguments": '{"a":1}',
        },
    ]
    server = serve([Raw({"status": "completed", "output": items}), "Done."])
    model = OpenAIResponses("m", base_url=server.url)
    reply = model.complete(Request(HELLO))
    model.complete(Request([*HELLO, reply.message, Message("tool", "2", tool_call_id="c")]))
    assert server.requests[1].body["input"][1:4] == items
    assert server.requests[1].body["store"] is False
    assert "I will look" not in json.dumps(reply.echo)
    check_request(server.requests[1])


def test_commentary_is_not_part_of_a_typed_answer(serve):
    def item(phase, text):
        return {
            "type": "message",
            "phase": phase,
            "content": [{"type": "output_text", "text": text}],
        }

    output = [item("commentary", '{"value": 0}'), item("final_answer", '{"value": 7}')]
    model = OpenAIResponses("m", base_url=serve([Raw({"output": output})]).url)
    assert ask_model("Go", model=model, output=int).value == 7


def test_a_paused_turn_is_sent_back_until_it_is_whole(serve):
    blocks = [{"type": "text", "text": "Searching. "}, {"type": "server_tool_use", "id": "s"}]
    usage = {"input_tokens": 3, "output_tokens": 1}
    server = serve(
        [Raw({"content": blocks, "stop_reason": "pause_turn", "usage": usage}), "Found."]
    )
    reply = Anthropic("m", base_url=server.url).complete(Request(HELLO))
    assert (reply.text, reply.usage.tokens) == ("Searching. Found.", 19)
    assert server.requests[1].body["messages"][-1] == {"role": "assistant", "content": blocks}


@pytest.mark.parametrize(
    ("pauses", "end", "is_ok", "tokens"),
    [(10, "Found.", True, 55), (11, "Found.", False, 44), (2, Raw({"error": {}}, 400), False, 8)],
)
def test_every_part_of_a_paused_turn_is_counted(serve, pauses, end, is_ok, tokens):
    blocks, usage = (
        [{"type": "server_tool_use", "id": "s"}],
        {"input_tokens": 3, "output_tokens": 1},
    )
    paused = Raw({"content": blocks, "stop_reason": "pause_turn", "usage": usage})
    model = Anthropic("m", base_url=serve([*[paused] * pauses, end]).url, max_tokens=100)
    result = Agent(model=model).run("Go")
    assert (result.ok, result.usage.tokens) == (is_ok, tokens)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_cut_off_inside_arguments_runs_no_tool(serve, Format, streamed):
    model = Format("m", base_url=serve([Say(calls=[("add", '{"a": 1')], cut_off=True)]).url)
    assert model.complete(Request(HELLO, on_token=[].append if streamed else None)).cut_off
    result = ReActAgent([add], model=model).run("Go")
    assert isinstance(result.exception, CutOffError) and result.usage.tool_calls == 0


@pytest.mark.parametrize(("given", "read"), [("", {}), ('{"a": ', '{"a": '), ("[1]", "[1]")])
def test_arguments_that_are_not_an_object_stay_as_written(serve, Format, given, read):
    model = Format("m", base_url=serve([Say(calls=[("add", given)])]).url)
    assert model.complete(Request(HELLO, on_token=[].append)).tool_calls[0].arguments == read


@pytest.mark.parametrize(
    ("Format", "answer"),
    [
        (OpenAIChat, chat_body(refusal="No.")),
        (OpenAIChat, chat_body("content_filter", content="Half")),
        (OpenAIResponses, Raw({"output": [{"type": "message", "content": [{"type": "refusal"}]}]})),
        (OpenAIResponses, Raw({"output": [], "incomplete_details": {"reason": "content_filter"}})),
        (Anthropic, Raw({"content": [], "stop_reason": "refusal"})),
    ],
)
def test_a_refusal_is_an_error_and_is_not_retried(serve, Format, answer):
    server = serve([answer])
    with pytest.raises(RefusalError):
        ask_model("Go", model=Format("m", base_url=server.url))
    assert len(server.requests) == 1


def test_a_reply_that_broke_its_schema_is_discarded(serve):
    blocks = [{"type": "text", "text": "{}"}]
    server = serve([Raw({"content": blocks, "stop_reason": "schema_enforcement_failed"})])
    with pytest.raises(ModelError, match="schema"):
        ask_model("Go", model=Anthropic("m", base_url=server.url))


@pytest.mark.parametrize(
    "body",
    ["", "null", "[]", "{}", '{"choices": 3, "output": 3, "content": 3}', "[" * 100_000, b"\xff\0"],
    ids=range(7),
)
def test_a_malformed_reply_is_a_server_error(serve, Format, body):
    with pytest.raises(ServerError, match="not in the expected format"):
        ask_model("Go", model=Format("m", base_url=serve([Raw(body)]).url, max_retries=0))


@pytest.mark.parametrize("ids", [("a", "b"), ("", "")])
def test_streamed_calls_that_share_an_index_stay_apart(serve, ids):
    def part(id=None, **function):
        return {"tool_calls": [{"index": 0, "id": id, "function": function}]}

    start, rest = part(ids[0], name="add", arguments='{"a"'), part(arguments=": 1}")
    server = serve([chat_stream(start, rest, part(ids[1], name="add", arguments='{"a": 2}'))])
    reply = ask_model("Go", model=OpenAIChat("m", base_url=server.url))
    assert [call.arguments for call in reply.tool_calls] == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ("\n<think>a </b> c</think>\n\nHi <think>", "Hi <think>"),
        ("<think>never closed", ""),
        (" <thing>", " <thing>"),
        ("<th", "<th"),
    ],
)
def test_an_opening_think_block_is_never_shown(serve, said, text):
    server, tokens = serve([chat_stream(*({"content": letter} for letter in said))]), []
    reply = OpenAIChat("m", base_url=server.url).complete(Request(HELLO, on_token=tokens.append))
    assert reply.text == "".join(tokens) == text


def test_a_lone_surrogate_in_a_prompt_is_replaced(serve, Format):
    server = serve()
    assert Agent(model=Format("m", base_url=server.url)).run("a\ud800b {x} 😀").ok
    assert "a\ufffdb {x} 😀" in json.dumps(server.requests[0].body, ensure_ascii=False)
