"""Real clients at their defaults. Each is given only the server's address."""

import asyncio
import base64

import openai
import pytest

from brain.errors import ModelError
from brain.models import OpenAIChat
from brain.patterns import Agent, PatternChain, ReActAgent, Runner, tool
from brain.testing import ScriptedModel, ToolCall
from tests.pictures import image


@pytest.fixture
def model():
    return ScriptedModel(lambda messages: " | ".join(m.text for m in messages))


@pytest.fixture
def site(serve, model, monkeypatch):
    site = serve(Agent(model=model), token="client")
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "*"}
    for name, value in {**quiet, "OPENAI_BASE_URL": f"{site.url}/v1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OPENAI_API_KEY", "client")
    return site


def test_the_openai_sdk(site):
    client = openai.OpenAI(_strict_response_validation=True)
    first = client.responses.create(model="brain", input="a")
    assert (first.status, first.output_text, first.usage.output_tokens) == ("completed", "a", 1)
    with client.responses.stream(model="brain", input="b", previous_response_id=first.id) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == "a | a | b"
    assert len(deltas) > 1
    messages = [{"role": "user", "content": "c"}]
    with client.chat.completions.stream(model="brain", messages=messages) as stream:
        assert stream.get_final_completion().choices[0].message.content == "c"
    assert client.models.retrieve("my/model").id == "my/model"


def test_pydantic_ai(site, model):
    import pydantic_ai

    async def talk():
        agent = pydantic_ai.Agent("openai:brain", instructions="Be brief")
        first = await agent.run(["a", pydantic_ai.BinaryContent(image(), media_type="image/png")])
        async with agent.run_stream("b", message_history=first.all_messages()) as second:
            return first.output, await second.get_output()

    assert asyncio.run(talk()) == ("Be brief | a", "Be brief | a | Be brief | a | b")
    assert model.calls[-1][1].attachments[0].data == image()


def test_openai_agents(site):
    import agents

    @agents.function_tool
    def weather(city: str) -> str:
        raise AssertionError

    async def talk():
        agent = agents.Agent(name="helper", instructions="Be brief", tools=[weather])
        first = await agents.Runner.run(agent, "a")
        more = [*first.to_input_list(), {"role": "user", "content": "b"}]
        second = agents.Runner.run_streamed(agent, more)
        assert [event async for event in second.stream_events()]
        third = await agents.Runner.run(agent, "b", previous_response_id=first.last_response_id)
        return first.final_output, second.final_output, third.final_output

    assert asyncio.run(talk()) == ("Be brief | a", *["Be brief | a | Be brief | a | b"] * 2)


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}])
def test_langchain(site, options):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="brain", **options)
    first = chat.invoke([("system", "Be brief"), ("user", "a")])
    assert first.text == "Be brief | a"
    pieces = [piece.text for piece in chat.stream([("user", "a"), first, ("user", "b")])]
    assert "".join(pieces) == "a | Be brief | a | b"


def test_our_own_client(site):
    agent = Agent("Be brief", model="openai:brain")
    assert agent.run("a").answer == "".join(agent.stream_text("a")) == "Be brief | a"


def test_our_own_client_is_served_where_the_context_is_no_plain_data(serve):
    site = serve(str.upper, context=lambda request: object())
    assert Agent(model=OpenAIChat("m", base_url=f"{site.url}/v1")).run("a").answer == "A"


@pytest.mark.parametrize("model_name", ["openai:brain", None])
@pytest.mark.parametrize("way", ["run", "stream_text"])
def test_our_own_client_does_not_repeat_a_run_that_failed(serve, monkeypatch, model_name, way):
    calls = []

    def refund_and_fail(task):
        calls.append(task)
        raise RuntimeError

    site = serve(refund_and_fail)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{site.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    runner = Runner(Agent(model=model_name or OpenAIChat("m", base_url=f"{site.url}/v1")))
    result = runner.run("a") if way == "run" else list(runner.stream("a"))[-1].result
    assert isinstance(result.exception, ModelError)
    assert calls == ["a"]


def test_what_open_webui_sends(serve, model):
    site, tools = serve(Agent(model=model)), [{"type": "function", "function": {"name": "now"}}]
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
        {"role": "system", "content": "Be brief"},
    ]
    create = site.client().chat.completions.with_raw_response.create
    reply = create(model="brain", messages=messages, tools=tools, tool_choice="auto")
    assert reply.parse().choices[0].message.content == "Be brief | a | b | c"
    assert reply.headers["x-ignored-fields"] == "tool_calls, tools"
    for forced in ("required", tools[0]):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            create(model="brain", messages=messages, tools=tools, tool_choice=forced)


def test_what_the_vercel_sdk_sends(serve, model):
    """It refers to an earlier answer by its id, and retries any 500 twice."""
    site, data = serve(Agent(model=model)), base64.b64encode(image()).decode()
    parts = [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}]
    first = [{"role": "user", "content": [{"type": "input_text", "text": "a"}, *parts]}]
    [said] = site.send("/v1/responses", {"model": "brain", "input": first})[1]["output"]
    more = [{"type": "item_reference", "id": said["id"]}, {"role": "user", "content": "b"}]
    reply = site.send("/v1/responses", {"model": "brain", "input": first + more})[1]
    assert reply["output"][0]["content"][0]["text"] == "a | a | b"

    refunds, refund = [], tool(lambda: refunds.append(1), name="refund")
    failing = ReActAgent([refund], model=ScriptedModel([ToolCall("refund", {}), "Done."]))
    site = serve(PatternChain([failing, int]))
    assert [site.send("/v1/responses", {"input": "a"})[0] for _ in range(3)] == [500, 409, 409]
    assert refunds == [1]
