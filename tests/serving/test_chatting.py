import asyncio
import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from fastapi import FastAPI, HTTPException

from brain.errors import ConfigError
from brain.memory import Conversation
from brain.patterns import (
    Agent,
    Budget,
    Chat,
    Guard,
    PatternChain,
    PatternRouter,
    RAGAgent,
    Reply,
    Runner,
    classify,
    current_run,
)
from brain.serving import app
from brain.testing import ScriptedModel
from tests.pictures import image
from tests.serving.servers import until


def said(reply):
    return reply.choices[0].message.content


def streamed(chunks):
    return [c.choices[0].delta.content for c in chunks if c.choices and c.choices[0].delta.content]


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def echo():
    return Agent(model=ScriptedModel(lambda messages: "|".join(m.text for m in messages)))


@pytest.mark.parametrize(
    "wrap",
    [lambda p: p, Chat, lambda p: Runner(Chat(p)), lambda p: PatternChain([Chat(p), str.strip])],
)
def test_each_request_sees_its_own_history_and_no_other(serve, wrap):
    site = serve(wrap(echo()))
    turns = [("system", "Be brief"), ("user", "a"), ("assistant", "b"), ("user", "c")]
    reply = site.chat([{"role": role, "content": text} for role, text in turns])
    assert said(reply) == "Be brief|a|b|c"
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (5, 7)
    assert said(site.chat("d")) == "d"


def test_a_tree_whose_agent_would_share_one_conversation_is_refused():
    with pytest.raises(ConfigError, match="all clients would share"):
        app(PatternChain([Agent(memory=Conversation())]))


def test_a_stream_has_only_the_answer_and_then_the_usage(serve):
    model = ScriptedModel(["orders", "It left today."])
    router = PatternRouter(
        {"orders": Agent(), "bills": Agent()}, classify({"orders": "Orders.", "bills": "Bills."})
    )
    site = serve(Runner(router, model=model), name="desk")
    chunks = list(site.chat("Where?", stream=True, stream_options={"include_usage": True}))
    assert streamed(chunks) == ["It", " left", " today."]
    assert chunks[-2].choices[0].finish_reason == "stop"
    assert chunks[-1].usage.completion_tokens == 4
    assert site.review(f"/runs/{chunks[0].id}")[1]["answer"] == "It left today."
    assert [each.id for each in site.client().models.list()] == ["desk"]


def test_a_stream_that_has_shown_more_than_the_answer_ends_as_cut_off(serve):
    rambling = Reply("It is tea [1]. " + "Again and again. " * 30, cut_off=True)
    site = serve(RAGAgent(lambda query: ["Tea"], model=ScriptedModel([rambling])))
    assert list(site.chat("What?", stream=True))[-1].choices[0].finish_reason == "length"


def test_images_reach_the_model_and_an_address_is_only_handed_on(serve):
    model = ScriptedModel(["A cat."])
    site, data = serve(Agent(model=model)), image()
    inline = picture(f"data:image/png;base64,{base64.b64encode(data).decode()}")
    address = f"{site.url}/no/such/picture"
    site.chat(
        [
            {"role": "user", "content": [inline]},
            {"role": "assistant", "content": "I see."},
            {"role": "user", "content": [{"type": "text", "text": "And this?"}, picture(address)]},
        ]
    )
    first, _, last = model.calls[0]
    assert first.attachments[0].data == data
    assert (last.text, last.attachments[0].url) == ("And this?", address)


def test_an_image_is_never_read_from_the_servers_disk(serve, tmp_path):
    (path := tmp_path / "own.png").write_bytes(image())
    site = serve(echo())
    for url in (str(path), path.as_uri(), "data:image/png;base64,!!", "data:;base64,AAAA"):
        with pytest.raises(openai.BadRequestError, match="image"):
            site.chat([picture(url)])


def test_a_field_is_honoured_refused_or_named_as_ignored(serve):
    site = serve(echo())
    tools = [{"type": "function", "function": {"name": "f"}}]
    refused = {"n": 2, "tool_choice": "required", "stop": "x", "conversation": "other"}
    for name, value in refused.items():
        with pytest.raises(openai.BadRequestError, match=f"'{name}'"):
            site.chat("Hi", extra_body={name: value})
    response = site.client().chat.completions.with_raw_response.create(
        model="m", messages=[{"role": "user", "content": "Hi"}], temperature=0, n=1, tools=tools
    )
    assert response.headers["x-ignored-fields"] == "temperature, tools"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("error", [RuntimeError, ConfigError])
def test_a_failure_is_not_retried_and_only_reviewers_have_its_text(serve, caplog, stream, error):
    calls = []

    def broken(task):
        calls.append(task)
        raise error("hunter2")

    with pytest.raises(openai.APIError, match="could not answer") as caught:
        list((site := serve(broken)).chat("Hi", stream=stream))
    assert "hunter2" not in f"{caught.value} {caught.value.body}"
    assert calls == ["Hi"]
    [run] = site.review("/runs")[1]["runs"]
    assert "hunter2" in site.review(f"/runs/{run['id']}")[1]["error"]
    assert run["id"] in caplog.text and error.__name__ in caplog.text
    assert "hunter2" not in caplog.text


def test_a_context_function_that_raises_is_logged_without_its_text(serve, caplog):
    async def tenant(request):
        return int((await request.json())["messages"][0]["content"])

    site = serve(echo(), context=tenant)
    with pytest.raises(openai.InternalServerError, match="could not answer"):
        site.chat("hunter2")
    site.send("/v1/models")  # by now the server has logged all that it will
    assert "ValueError" in caplog.text and "hunter2" not in caplog.text


def test_what_a_guard_withholds_is_not_sent(serve):
    site = serve(Guard(echo(), after=lambda result: "secret" not in result.answer))
    reply = site.chat("a secret")
    assert reply.choices[0].finish_reason == "content_filter"
    assert "secret" not in reply.to_json() + str(streamed(site.chat("a secret", stream=True)))


def test_each_tenant_has_its_budget(serve):
    site = serve(
        Runner(echo(), budget=lambda tenant: Budget(model_calls=1, key=tenant)),
        context=lambda request: request.headers["x-tenant"],
    )
    site.chat("Hi", extra_headers={"x-tenant": "a"})
    with pytest.raises(openai.RateLimitError, match="budget"):
        site.chat("Hi", extra_headers={"x-tenant": "a"})
    assert said(site.chat("Hi", extra_headers={"x-tenant": "b"})) == "Hi"


class Slow:
    """An effect, a wait until the run is cancelled or `go` is set, and another effect."""

    def __init__(self):
        self.done, self.go = [], threading.Event()

        def pay(task):
            self.done.append("pay")
            return task

        async def wait(task):
            while not self.go.is_set():
                await asyncio.sleep(0.01)
            return task

        def ship(task):
            self.done.append("ship")
            return "shipped"

        self.pattern = PatternChain([pay, wait, ship])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_run_and_frees_its_slot(serve, stream):
    site = serve((slow := Slow()).pattern, max_runs=1)
    with pytest.raises(Exception, match=r"(?i)timed out"):
        list(site.chat("Go", client=site.client(max_retries=0), stream=stream, timeout=0.3))
    until(lambda: site.review("/runs?status=stopped")[1]["runs"])
    assert "ship" not in slow.done
    slow.go.set()
    assert said(site.chat("Again")) == "shipped"


@pytest.mark.parametrize(
    "named", [{"extra_headers": {"Idempotency-Key": "k"}}, {"user": "ada"}, {}]
)
def test_the_clients_own_retry_repeats_no_effect(serve, named, store):
    site = serve(Runner((slow := Slow()).pattern, store=store))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(site.chat, "Go", timeout=0.7, **named)
        until(lambda: site.review("/runs?status=stopped")[1]["runs"])
        slow.go.set()
        if named:
            assert said(reply.result()) == "shipped"
        else:
            with pytest.raises(openai.ConflictError, match="Idempotency-Key"):
                reply.result()
    assert slow.done == (["pay", "ship"] if named else ["pay"])


def test_two_requests_with_one_key_at_once_share_a_run(serve):
    site = serve((slow := Slow()).pattern)
    with ThreadPoolExecutor() as pool:
        key = {"Idempotency-Key": "k"}
        replies = [pool.submit(site.chat, "Go", extra_headers=key) for _ in range(2)]
        until(lambda: slow.done)
        slow.go.set()
        assert len({reply.result().id for reply in replies}) == 1
    assert slow.done == ["pay", "ship"]


@pytest.mark.parametrize("by", ["context", "user"])
def test_two_users_who_send_the_same_never_share_a_run(serve, by):
    site = serve(lambda task: task, **{by: lambda request: request.headers["x-user"]})
    for headers in ({}, {"Idempotency-Key": "1"}, {"x-stainless-retry-count": "1"}):
        ids = {site.chat(str(headers), extra_headers={"x-user": u, **headers}).id for u in "ab"}
        assert len(ids) == 2
    assert len({site.chat("Hi", extra_headers={"x-user": "a"}).id for _ in range(2)}) == 2


def test_a_key_is_refused_where_its_owner_cannot_be_told(serve):
    site = serve(echo(), context=lambda request: object())
    with pytest.raises(openai.BadRequestError, match="user="):
        site.chat("Hi", extra_headers={"Idempotency-Key": "1"})


def test_runs_past_the_cap_are_refused_while_reviewers_are_served(serve):
    site = serve((slow := Slow()).pattern, max_runs=1)
    with site.chat("Go", stream=True) as first:
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError, match="max_runs=1"):
                site.chat("More", client=site.client(max_retries=0), stream=stream)
        assert len(site.review("/runs")[1]["runs"]) == 1
        slow.go.set()
        assert streamed(first) == ["shipped"]


def test_it_mounts_in_fastapi_under_a_prefix(serve):
    async def login(request):
        if "x-user" not in request.headers:
            raise HTTPException(401, "Log in.")
        return request.headers["x-user"]

    api = FastAPI()
    api.mount("/help", app(lambda task: f"{task}, {current_run().context}", context=login))
    site = serve(asgi=api)
    site.url += "/help"
    assert streamed(site.chat("Hi", extra_headers={"x-user": "ada"}, stream=True)) == ["Hi, ada"]
    with pytest.raises(openai.AuthenticationError, match="Log in"):
        site.chat("Hi")
