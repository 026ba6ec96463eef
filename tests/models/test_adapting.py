"""What hosted models share: learning from a 400, their windows, and the price of extras."""

import pytest

from brain.errors import ModelError
from brain.evals import run_batch
from brain.models import Anthropic, Message, Price, Request
from brain.patterns import Agent
from tests.stub_server import Raw

HELLO = [Message("user", "Hello")]


def refusal(words):
    return Raw({"error": {"message": words}}, 400)


def schema(name):
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


def test_a_refused_temperature_is_dropped_once_with_a_warning(serve, Format, caplog):
    server = serve([refusal("Unsupported parameter: 'temperature'"), "Hi"])
    model = Format("new", base_url=server.url, temperature=0)
    assert [model.complete(Request(HELLO)).text for _ in range(2)] == ["Hi", "Hi"]
    assert ["temperature" in seen.body for seen in server.requests] == [True, False, False]
    assert caplog.text.count("setting='temperature'") == 1


def test_a_setting_is_kept_if_going_without_it_does_not_help(serve, Format):
    server = serve([refusal("No tool named temperature")] * 2 + ["Hi"])
    model = Format("new", base_url=server.url, temperature=0)
    with pytest.raises(ModelError):
        model.complete(Request(HELLO))
    model.complete(Request(HELLO))
    assert server.requests[-1].body["temperature"] == 0


@pytest.mark.parametrize(
    ("words", "others_enforced"),
    [("The compiled grammar is too large", True), ("It does not support json_schema", False)],
)
def test_a_refused_schema_goes_in_the_prompt(serve, Format, words, others_enforced):
    server = serve([refusal(words), "{}"])
    model = Format("new", base_url=server.url)
    for name in "city", "city", "dish":
        model.complete(Request(HELLO, output=schema(name)))
    bodies = [str(seen.body) for seen in server.requests]
    assert ["json_schema" in body for body in bodies] == [True, False, False, others_enforced]
    assert "city" in bodies[2]


def test_learning_does_not_lose_a_stored_batch(serve, tmp_path):
    server = serve([refusal("Unsupported parameter: 'temperature'"), "Hi"])
    agent = Agent(model=Anthropic("new", base_url=server.url, temperature=0))
    for _ in range(2):
        run_batch(agent, ["Hello"], store=tmp_path / "runs.db")
    assert len(server.requests) == 2


def test_the_window_is_the_listed_one_or_the_users():
    unknown = Anthropic("not-out-yet")
    assert (Anthropic("claude-haiku-4-5").context_window, unknown.context_window) == (200_000, None)
    unknown.context_window = 9000
    assert unknown.context_window == 9000


@pytest.mark.parametrize("scale", [1, 20])
@pytest.mark.parametrize(
    ("price", "micro_usd", "search"),
    [
        (None, 1000 + 200 + 1250 + 4000 + 500, 0.01),
        (Price(2, 10, 0.5), 2000 + 1000 + 2500 + 8000 + 1000, 0.01),
        (Price(2, 10, cache_write=5, web_search=0.5), 2000 + 4000 + 5000 + 16000 + 1000, 0.5),
    ],
)
def test_cache_reads_writes_and_searches_are_priced(serve, price, micro_usd, search, scale):
    usage = {
        "input_tokens": 1000 * scale,
        "cache_read_input_tokens": 2000 * scale,
        "cache_creation_input_tokens": 3000 * scale,
        "cache_creation": {"ephemeral_1h_input_tokens": 2000 * scale},
        "output_tokens": 100 * scale,
        "server_tool_use": {"web_search_requests": 3},
    }
    server = serve([Raw({"content": [], "usage": usage})])
    reply = Anthropic("claude-haiku-4-5", base_url=server.url, price=price).complete(Request(HELLO))
    assert reply.usage.usd == pytest.approx(micro_usd * scale / 1e6 + 3 * search)
