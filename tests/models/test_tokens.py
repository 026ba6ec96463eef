"""`api_key=` as a function, and the headers that carry a key."""

import copy
import functools
import itertools
import os
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import pytest

from brain._fingerprint import fingerprint
from brain.errors import AuthError, ConfigError
from brain.evals import run_batch
from brain.models import Anthropic, OpenAIChat, ProviderEmbedder
from brain.models._cache import identity
from brain.patterns import Agent, RAGAgent, Runner, ask_model
from brain.retrieval import Index
from brain.stores import open_store
from tests.stores.raw import processes
from tests.stub_server import Raw

TOKEN = "made-up-token"


def token_of_this_process():
    return f"{TOKEN}-{os.getpid()}"


def numbered_tokens():
    numbers = itertools.count(1)
    return lambda: f"{TOKEN}-{next(numbers)}"


@dataclass
class Holder:
    last: str = TOKEN

    def __call__(self):
        return self.last


def key_headers(seen):
    names = "authorization", "api-key", "x-api-key"
    return {name: seen.headers[name] for name in names if name in seen.headers}


@pytest.mark.parametrize("provider", [None, "azure", "anthropic"])
def test_each_attempt_sends_a_new_bearer_token(serve, Format, quick_backoff, provider):
    server = serve([Raw(status=503), "Hello"])
    model = Format("m", base_url=server.url, provider=provider, api_key=numbered_tokens())
    assert [ask_model("Go", model=model).text for _ in "ab"] == ["Hello", "Hello"]
    sent = [key_headers(seen) for seen in server.requests]
    assert sent == [{"authorization": f"Bearer {TOKEN}-{n}"} for n in (1, 2, 3)]


def test_azure_gets_a_fixed_key_in_the_headers_that_each_format_needs(serve, Format):
    server = serve()
    ask_model("Go", model=Format("m", base_url=server.url, provider="azure", api_key="k"))
    also = {"x-api-key": "k"} if Format is Anthropic else {}
    assert key_headers(server.requests[0]) == {"api-key": "k", **also}


def test_no_error_holds_a_token_of_any_attempt(serve, Format, quick_backoff):
    server = serve([Raw(status=503), Raw(f"Neither {TOKEN}-1 nor {TOKEN}-2 is valid", 401)])
    with pytest.raises(AuthError, match=r"Neither .* must renew a token") as caught:
        ask_model("Go", model=Format("m", base_url=server.url, api_key=numbered_tokens()))
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_a_function_that_raises_fails_the_call_with_its_reason(serve):
    def signed_out():
        raise ValueError("Sign in again at https://example.com/?client_secret=" + TOKEN)

    server = serve()
    model = OpenAIChat("m", base_url=server.url, api_key=signed_out)
    with pytest.raises(AuthError, match="api_key= raised ValueError: Sign in again") as caught:
        ask_model("Go", model=model)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))
    assert not server.requests
    assert Agent(model=[model, OpenAIChat("m", base_url=server.url)]).run("Go").ok


@pytest.mark.parametrize("given", [None, " ", TOKEN.encode(), (TOKEN, 3600), f"{TOKEN}\nx"])
def test_a_function_must_give_one_line_of_text(serve, given):
    server = serve()
    with pytest.raises(ConfigError, match="api_key") as caught:
        Agent(model=OpenAIChat("m", base_url=server.url, api_key=lambda: given)).run("Go")
    assert TOKEN not in str(caught.value)
    assert not server.requests


@pytest.mark.parametrize(
    "function", [lambda: TOKEN, functools.partial(str, TOKEN), TOKEN.strip, Holder()]
)
def test_a_token_is_in_no_text_pickle_or_store(serve, tmp_path, function):
    server = serve()
    index = Index(embedder=ProviderEmbedder("openai:e", base_url=server.url, api_key=function))
    index.add("The tower is tall.")
    model = OpenAIChat("m", base_url=server.url, api_key=function)
    agent = RAGAgent(index, model=model)
    store = open_store(tmp_path / "runs.db")  # kept open, so that its files stay to be read
    for twin in agent, copy.deepcopy(agent), pickle.loads(pickle.dumps(agent)):
        Runner(twin, store=store).run("How tall is the tower?")
        assert TOKEN not in f"{twin} {twin!r} {vars(model)} {pickle.dumps(twin)}"
    assert {seen.api for seen in server.requests} == {"embeddings", "completions"}
    assert {seen.headers["authorization"] for seen in server.requests} == {f"Bearer {TOKEN}"}
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.glob("runs.db*"))


def test_batches_and_caches_do_not_depend_on_the_function():
    def marks(key):
        model = OpenAIChat("m", api_key=key)
        index = Index(embedder=ProviderEmbedder("openai:e", api_key=key))
        return identity(model), fingerprint(RAGAgent(index, model=model))

    assert marks("text") == marks(numbered_tokens()) == marks(Holder("other")) == marks(None)


def test_an_index_knows_an_embedder_by_the_name_of_its_model(serve, tmp_path, monkeypatch):
    server, path = serve(), tmp_path / "index.db"
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "k")
    Index(path, embedder="azure:e").add("The tower is tall.", id="tower")
    index = Index(path, embedder=ProviderEmbedder("azure:e", api_key=lambda: TOKEN))
    assert index.search("tower")[0].id == "tower"
    assert key_headers(server.requests[-1]) == {"authorization": f"Bearer {TOKEN}"}
    with pytest.raises(ConfigError, match="azure:e"):
        Index(path, embedder=ProviderEmbedder("azure:other", api_key=lambda: TOKEN))


def test_an_embedder_sends_no_providers_key_to_another_server(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", TOKEN)
    server = serve()
    ProviderEmbedder("openai:e", base_url=server.url)(["a"])
    assert key_headers(server.requests[0]) == {}


@pytest.mark.parametrize("nameless", [lambda: TOKEN, Holder().__call__])
def test_another_process_imports_the_function_or_says_that_it_cannot(serve, nameless):
    server = serve()
    models = [
        OpenAIChat("m", base_url=server.url, api_key=function)
        for function in (token_of_this_process, nameless)
    ]
    code = "import os, pickle, sys; from brain.patterns import ask_model; print(os.getpid())\n"
    code += "for model in pickle.load(sys.stdin.buffer): ask_model('Go', model=model)"
    worker = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps(models),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    sent = [seen.headers["authorization"] for seen in server.requests]
    assert sent == [f"Bearer {TOKEN}-{int(worker.stdout)}"]
    assert b"Define it at the top of a module" in worker.stderr


def test_the_workers_of_a_batch_get_their_own_tokens(serve):
    server = serve()
    model = OpenAIChat("m", base_url=server.url, api_key=token_of_this_process)
    with ProcessPoolExecutor(1, mp_context=processes()) as pool:
        assert run_batch(Agent(), ["a"], model=model, executor=pool)[0].ok
        theirs = pool.submit(token_of_this_process).result()
    assert key_headers(server.requests[0]) == {"authorization": f"Bearer {theirs}"}
