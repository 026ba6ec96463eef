"""Model names, keys, prices and embeddings."""

import copy
import os
import pickle
import subprocess
import sys

import genai_prices
import pytest

from brain.authoring import model_limits
from brain.errors import AuthError, ConfigError, ServerError
from brain.models import Anthropic, OpenAIChat, OpenAIResponses, Price
from brain.models._choice import named_model
from brain.models._embeddings import ProviderEmbedder
from brain.patterns import Agent, Budget, Runner, ask_model
from brain.testing import ScriptedModel
from tests.models.sdk_types import check_request
from tests.stub_server import Raw

KEY = "sk-" + "secret" * 4


def python(code, given=b"", **variables):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, input=given, env=os.environ | variables, capture_output=True)
    return (done.stdout + done.stderr).decode().strip()


@pytest.mark.parametrize(
    ("prefix", "url_variable", "suffix", "path", "header"),
    [
        ("openai", "OPENAI_BASE_URL", "/v1/", "/v1/responses", "authorization"),
        ("anthropic", "ANTHROPIC_BASE_URL", "", "/v1/messages", "x-api-key"),
        ("anthropic", "ANTHROPIC_BASE_URL", "/v1", "/v1/messages", "x-api-key"),
        ("groq", "GROQ_BASE_URL", "", "/openai/v1/chat/completions", "authorization"),
        ("ollama", "OLLAMA_BASE_URL", "", "/v1/chat/completions", "authorization"),
        ("deepseek", "DEEPSEEK_BASE_URL", "", "/chat/completions", "authorization"),
        ("azure", "AZURE_OPENAI_ENDPOINT", "/", "/openai/v1/responses", "api-key"),
    ],
)
def test_a_prefix_finds_its_address_and_key(
    serve, monkeypatch, prefix, url_variable, suffix, path, header
):
    server = serve()
    monkeypatch.setenv(url_variable, server.origin + suffix)
    monkeypatch.setenv(f"{prefix.replace('azure', 'azure_openai').upper()}_API_KEY", KEY)
    ask_model("Go", model=f"{prefix}:team/model:7b")
    [seen] = server.requests
    assert (seen.path, seen.body["model"]) == (path, "team/model:7b")
    assert seen.headers[header].removeprefix("Bearer ") == KEY


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("antropic:claude", '"anthropic:NAME"'),
        ("gpt-5-mini", "has no provider"),
        ("", "has no provider"),
        ("openai:", "names no model"),
        ("openai:gpt-5-mini", "Set OPENAI_API_KEY"),
        ("azure:mine", "Set AZURE_OPENAI_ENDPOINT"),
        ("openai-compatible:m", "Set OPENAI_COMPATIBLE_BASE_URL"),
        (["ollama:m", "groq:m"], "Set GROQ_API_KEY"),
    ],
)
def test_a_wrong_name_or_a_missing_key_says_how_to_fix_it(name, advice):
    with pytest.raises(ConfigError, match=advice):
        Agent(model=name).run("Go")


@pytest.mark.parametrize(
    "wrong",
    [
        {"base_url": "localhost:8000"},
        {"base_url": "http://host:port"},
        {"base_url": f"https://me:{KEY}@host/v1"},
        {"api_key": KEY.encode()},
        {"headers": {"Authorization": KEY}},
        {"headers": {"X": "a\nb"}},
        {"timeout": 0},
        {"max_retries": -1},
        {"max_tokens": 0},
        {"temperature": "hot"},
        {"requests_per_minute": 0},
        {"extra": {"a": object()}},
        {"price": 3},
        {"provider": "nobody"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_refused_at_construction(wrong):
    with pytest.raises(ConfigError) as caught:
        OpenAIChat("m", **wrong)
    assert KEY not in str(caught.value)


def test_a_key_with_a_stray_character_is_refused_without_being_shown(serve):
    with pytest.raises(ConfigError, match="stray character") as caught:
        ask_model("Go", model=OpenAIChat("m", base_url=serve().url, api_key=f"{KEY}\nx"))
    assert KEY not in str(caught.value)


def test_a_name_gives_one_object_for_each_account(monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "one")
    first = named_model("groq:m")
    assert named_model("groq:m") is first
    monkeypatch.setenv("GROQ_API_KEY", "two")
    assert named_model("groq:m") is not first


def test_a_providers_key_is_not_sent_to_another_server(serve, Format, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    server = serve([Raw(status=401)])
    with pytest.raises(AuthError, match="pass api_key="):
        ask_model("Go", model=Format("m", base_url=server.url))
    assert KEY not in str(server.requests[0].headers)


def test_copies_work_but_no_pickle_or_repr_holds_the_key(serve, Format):
    server = serve()
    model = Format("m", base_url=server.url, api_key=KEY, requests_per_minute=60_000)
    ask_model("Go", model=model)
    assert KEY not in f"{pickle.dumps(model)} {model!r} {vars(model)} {vars(model._endpoint)}"
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        ask_model("Go", model=twin)
        assert KEY in str(server.requests[-1].headers)


def test_a_copy_takes_back_the_reasoning_that_the_original_was_given(serve):
    server = serve([Raw({"choices": [{"message": {"content": "a", "reasoning_content": "why"}}]})])
    model = OpenAIChat("m", base_url=server.url)
    ask_model([ask_model("Go", model=model).message], model=pickle.loads(pickle.dumps(model)))
    assert server.requests[1].body["messages"][1]["reasoning_content"] == "why"


def test_another_process_uses_its_own_key(serve, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", KEY)
    server = serve()
    lost = OpenAIChat("m", provider="groq", base_url=server.url, api_key="only-here")
    models = [OpenAIChat("m", base_url=server.url, api_key=os.environ["TEAM_KEY"]), lost]
    code = "import pickle, sys; from brain.patterns import ask_model\n"
    code += "for model in pickle.load(sys.stdin.buffer): ask_model('Go', model=model)"
    said = python(code, pickle.dumps(models), TEAM_KEY="theirs")
    assert [seen.headers["authorization"] for seen in server.requests] == ["Bearer theirs"]
    assert "does not travel to other processes: set GROQ_API_KEY" in said


def test_making_models_loads_nothing_heavy():
    code = "import sys; from brain.models import *; Anthropic('m'), Local()\n"
    code += (
        "print(*{'requests', 'tenacity', 'genai_prices', 'numpy', 'xllamacpp'} & {*sys.modules})"
    )
    assert python(code) == ""


def test_a_listed_model_is_priced_with_its_cache_rates(serve):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    usage |= {"cache_read_input_tokens": 10_000, "cache_creation_input_tokens": 2000}
    server = serve([Raw({"content": [], "usage": usage})])
    used = ask_model("Go", model=Anthropic("claude-haiku-4-5", base_url=server.url)).usage
    assert (used.input_tokens, used.cached_tokens) == (13_000, 10_000)
    assert used.usd == pytest.approx((1000 * 1 + 10_000 * 0.1 + 2000 * 1.25 + 100 * 5) / 1e6)


@pytest.mark.parametrize(
    ("Format", "read", "said"),
    [(OpenAIChat, "prompt", "completion"), (OpenAIResponses, "input", "output")],
)
def test_a_users_price_counts_cached_and_reasoning_tokens(serve, Format, read, said):
    usage = {f"{read}_tokens": 100, f"{read}_tokens_details": {"cached_tokens": 60}}
    usage |= {f"{said}_tokens": 10, f"{said}_tokens_details": {"reasoning_tokens": 7}}
    server = serve([Raw({"choices": [{"message": {}}], "output": [], "usage": usage})])
    used = ask_model(
        "Go", model=Format("m", base_url=server.url, price=Price(2, 10, cached=1))
    ).usage
    assert (used.cached_tokens, used.reasoning_tokens) == (60, 7)
    assert used.usd == pytest.approx((40 * 2 + 60 * 1 + 10 * 10) / 1e6)


@pytest.mark.parametrize("tokens", [7, 29_000, 250_000])
@pytest.mark.parametrize("name", ["gemini-2.5-pro", "gemini-2.5-flash"])
def test_a_price_follows_the_lists_tiers(serve, name, tokens):
    usage = {"prompt_tokens": tokens, "completion_tokens": 9}
    server = serve([Raw({"choices": [{"message": {}}], "usage": usage})])
    model = OpenAIChat(name, provider="gemini", base_url=server.url, api_key="k")
    listed = genai_prices.calc_price(genai_prices.Usage(input_tokens=tokens, output_tokens=9), name)
    assert ask_model("Go", model=model).usage.usd == pytest.approx(float(listed.total_price))


def test_a_dollar_budget_refuses_an_unknown_price_before_any_call(serve):
    server = serve()
    known, unknown = (OpenAIChat(name, base_url=server.url) for name in ("gpt-5-mini", "mine"))
    for model in unknown, [known, unknown]:
        with pytest.raises(ConfigError, match="price"):
            Runner(Agent(), model=model, budget=Budget(usd=1)).run("Go")
    assert server.requests == []
    assert Runner(Agent(), model=known, budget=Budget(usd=1)).run("Go").usage.usd > 0
    assert named_model("ollama:m").priced and not named_model("ollama:m:120b-cloud").priced


def test_a_reply_without_token_counts_is_not_taken_to_be_free(serve):
    server = serve([Raw({"choices": [{"message": {"content": "Hi"}}]})])
    assert ask_model("Go", model=OpenAIChat("gpt-5-mini", base_url=server.url)).usage.usd is None


def test_an_embedder_pickles_and_keeps_the_order_across_batches(serve, monkeypatch):
    def backwards(seen):
        rows = [{"index": i, "embedding": [len(t)]} for i, t in enumerate(seen.body["input"])]
        return Raw({"data": rows[::-1]})

    embed = pickle.loads(pickle.dumps(ProviderEmbedder("openai:text-embedding-3-small")))
    server = serve(backwards)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert embed(["x" * n for n in range(1, 201)]) == [[float(n)] for n in range(1, 201)]
    assert embed([]) == [] and len(server.requests) == 3
    check_request(server.requests[0])


def test_too_few_vectors_are_an_error(serve, monkeypatch, quick_backoff):
    monkeypatch.setenv("OLLAMA_BASE_URL", serve([Raw({"data": []})]).url)
    with pytest.raises(ServerError, match="0 vectors for 1 texts"):
        ProviderEmbedder("ollama:m")(["a"])


def test_a_model_of_your_own_has_its_own_limits_whatever_it_holds():
    model = ScriptedModel([])
    model._models, model.context_window = {"small": None}, 4000
    assert model_limits(model) == (4000, None)
