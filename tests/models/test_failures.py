"""Errors, retries, pacing and failing over."""

import email.utils
import logging
import random
import socket
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from brain import errors
from brain.models import Anthropic, Message, OpenAIChat, OpenAIResponses, Price, Request, _failures
from brain.patterns import Agent, Budget, Parallel, PatternChain, Runner, ask_model
from brain.testing import ScriptedModel
from tests.stub_server import SSE, Raw, Say, rendered, sse

HELLO = [Message("user", "Hello")]
DROP = Raw(status=None)

pytestmark = pytest.mark.usefixtures("quick_backoff")


def error(status, headers=None, message="It went wrong.", **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers=headers or {})


@pytest.fixture
def waits(monkeypatch):
    """The sleeps of the retry policy, which pass on a clock of their own."""
    slept = []

    class Clock:
        time, sleep = staticmethod(time.time), staticmethod(slept.append)
        monotonic = staticmethod(lambda: sum(slept) + 1e-6 * len(slept))

    monkeypatch.setattr(_failures, "time", Clock)
    return slept


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (error(401), errors.AuthError),
        (error(403, {"x-should-retry": "true"}), errors.AuthError),
        (Raw([{"error": {"message": "API key not valid."}}], 400), errors.AuthError),
        (error(402), errors.QuotaError),
        (error(429, code="insufficient_quota"), errors.QuotaError),
        (error(429, type="project_spend_limit_exceeded"), errors.QuotaError),
        (error(429, details={"error_code": "enforced_spend_limit_reached"}), errors.QuotaError),
        (error(200, code="credit_balance_exhausted"), errors.QuotaError),
        (error(429, message="Request too large for gpt"), errors.RateLimitError),
        (error(429, {"Retry-After": "3600"}), errors.RateLimitError),
        (error(413), errors.ContextOverflowError),
        (error(400, type="exceed_context_size_error"), errors.ContextOverflowError),
        (error(400, message="exceeds the maximum number of tokens"), errors.ContextOverflowError),
        (error(400, code="content_filter"), errors.RefusalError),
        (error(500, {"x-should-retry": "false"}), errors.ServerError),
        (Raw("<html>Welcome</html>", content_type="text/html"), errors.ServerError),
        (error(404), errors.ModelError),
    ],
)
def test_a_hopeless_error_is_typed_and_not_retried(serve, Format, answer, kind):
    server = serve([answer, "Too late."])
    with pytest.raises(errors.ModelError) as caught:
        ask_model("Go", model=Format("m", base_url=server.url))
    assert type(caught.value) is kind and len(server.requests) == 1


@pytest.mark.parametrize(
    "answer",
    [
        *(error(status) for status in (408, 409, 429, 500, 529)),
        error(429, message="You exceeded your quota, check your billing details."),
        error(400, {"x-should-retry": "true"}),
        error(200, code=502),
        Raw("<html>Bad gateway</html>", 502, "text/html"),
        Raw(b'{"choices": [', then="drop"),
        Raw(b": waiting\n\n", content_type=SSE),
        DROP,
    ],
)
def test_a_passing_failure_in_the_middle_of_a_run_is_waited_out(serve, Format, answer):
    server = serve(["One.", answer, "Two."])
    result = Runner(PatternChain([Agent(), Agent()]), model=Format("m", base_url=server.url)).run(
        "Go"
    )
    assert (result.answer, result.usage.model_calls, len(server.requests)) == ("Two.", 2, 3)


def test_retries_back_off_with_jitter_and_end_with_the_providers_words(serve, waits):
    server = serve([error(503, message="Down for repairs.")])
    with pytest.raises(errors.ServerError, match="Down for repairs") as caught:
        OpenAIChat("m", base_url=server.url, max_retries=5).complete(Request(HELLO))
    assert (len(server.requests), len(waits), caught.value.status) == (6, 5, 503)
    assert all(0.001 * 2**n <= wait < 0.002 * 2**n for n, wait in enumerate(waits))


@pytest.mark.parametrize(
    "asked",
    [
        {"headers": {"Retry-After": "40.0"}},
        {"headers": {"retry-after-ms": "40000", "Retry-After": "1"}},
        {"details": [{"@type": "RetryInfo", "retryDelay": "40s"}]},
        None,
    ],
)
def test_the_wait_that_a_provider_asks_for_is_kept(serve, waits, asked):
    asked = asked or {"headers": {"Retry-After": email.utils.formatdate(time.time() + 40)}}
    model = OpenAIChat("m", base_url=serve([error(429, **asked), "Fine."]).url)
    assert model.complete(Request(HELLO)).text == "Fine."
    assert 30 < sum(waits) <= 40


@pytest.mark.parametrize("nonsense", ["soon", "nan", "-5", ""])
def test_a_senseless_retry_after_is_ignored(serve, nonsense):
    model = OpenAIChat("m", base_url=serve([error(429, {"Retry-After": nonsense}), "Fine."]).url)
    assert ask_model("Go", model=model).text == "Fine."


def test_a_429_holds_back_the_other_calls_of_that_model(serve, waits):
    server = serve([error(429, {"Retry-After": "30"}), "Fine."])
    model = OpenAIChat("m", base_url=server.url, max_retries=0)
    with pytest.raises(errors.RateLimitError):
        model.complete(Request(HELLO))
    assert waits == []
    assert ThreadPoolExecutor(1).submit(model.complete, Request(HELLO)).result().text == "Fine."
    assert 30 <= sum(waits) < 31


def test_requests_per_minute_spaces_out_all_threads(serve):
    server = serve()
    model, start = OpenAIChat("m", base_url=server.url, requests_per_minute=3000), time.monotonic()
    assert Parallel([Agent(model=model)] * 8).run("Go").ok
    arrivals = sorted(seen.time - start for seen in server.requests)
    assert all(arrival >= 0.02 * n for n, arrival in enumerate(arrivals))


def test_a_retry_never_sleeps_past_the_deadline(serve):
    server = serve([error(429, {"Retry-After": "100"}), "Too late."])
    model = OpenAIChat("m", base_url=server.url)
    result = Runner(Agent(), model=model, budget=Budget(seconds=0.3)).run("Go")
    assert result.stop_reason == "deadline" and len(server.requests) <= 1


def test_200_parallel_calls_survive_a_server_that_fails_30_in_100(serve, Format):
    dice = random.Random(4)
    server = serve(
        lambda _: dice.choice([error(429), error(500), DROP]) if dice.random() < 0.3 else "Fine."
    )
    agent = Agent(model=Format("m", base_url=server.url))
    result = Parallel([agent] * 200, max_workers=200).run("Go")
    assert [child.answer for child in result.children] == ["Fine."] * 200
    assert len(server.requests) > 240


def test_a_server_that_is_not_running_is_given_up_on_soon(waits):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        model = OpenAIChat("m", base_url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
        with pytest.raises(errors.ServerError, match="that the server is running"):
            model.complete(Request(HELLO))
    assert len(waits) == 2


def half_a_stream(then):
    def script(seen):
        body = rendered(Say("Half of it"), seen).body
        return Raw(
            body[: body.index(b'" of"')].rpartition(b"\n\n")[0] + b"\n\n", 200, SSE, then=then
        )

    return script


@pytest.mark.parametrize("then", ["end", "drop"])
def test_a_stream_that_breaks_after_text_was_shown_fails_for_good(serve, Format, then):
    server, spare = serve(half_a_stream(then)), ScriptedModel(["Again"])
    events = list(Agent(model=[Format("m", base_url=server.url), spare]).stream("Go"))
    assert [event.data for event in events if event.kind == "token"] == ["Half"]
    assert isinstance(events[-1].result.exception, errors.ServerError)
    assert (events[-1].result.answer, len(server.requests), spare.calls) == ("", 1, [])


def test_a_list_fails_over_in_order_without_long_waits(serve, Format):
    servers = [serve([a]) for a in (error(500), error(429, {"Retry-After": "100"}), "Third", "No")]
    models = [Format("m", base_url=server.url) for server in servers]
    assert [ask_model("Go", model=models).text for _ in range(2)] == ["Third", "Third"]
    assert [len(server.requests) for server in servers] == [6, 1, 2, 0]


def test_when_every_model_fails_the_error_names_each():
    first = ScriptedModel([errors.AuthError("bad key")], name="a")
    second = ScriptedModel([errors.QuotaError("no credit", 402)], name="b")
    with pytest.raises(errors.QuotaError, match=r"\[a\] bad key \[b\] no credit"):
        ask_model("Go", model=[first, second])


def test_the_key_is_in_no_error_or_log_even_if_the_provider_repeats_it(serve, Format, caplog):
    key = "sk-" + "secret" * 4
    server = serve([error(500, message=f"Oops {key}"), error(401, message=f"Bad key: {key}.")])
    with caplog.at_level(logging.DEBUG), pytest.raises(errors.AuthError, match="Bad key") as caught:
        ask_model("Go", model=Format("m", base_url=server.url, api_key=key))
    assert "retrying" in caplog.text and caught.value.__context__ is None
    assert key not in caplog.text + "".join(traceback.format_exception(caught.value))


REFUSED = Raw(
    {
        "choices": [{"message": {"refusal": "No."}}],
        "output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}],
        "stop_reason": "refusal",
        "usage": dict.fromkeys(("prompt_tokens", "input_tokens"), 1000),
    }
)


def test_a_refusal_counts_against_the_budget(serve, Format):
    server = serve([REFUSED])
    model = Format("m", base_url=server.url, price=Price(1, 1))
    agents = Parallel([Agent()] * 5, max_workers=1)
    result = Runner(agents, model=model, budget=Budget(tokens=1500)).run("Go")
    assert (result.stop_reason, len(server.requests)) == ("budget", 2)
    assert (result.usage.tokens, result.usage.usd) == (2000, 0.002)


def test_a_refusal_counts_although_another_model_stands_in(serve):
    refusing = OpenAIChat("m", base_url=serve([REFUSED]).url)
    result = Agent(model=[refusing, ScriptedModel(["Yes"])]).run("Go")
    assert (result.answer, result.usage.input_tokens) == ("Yes", 1001)
    assert Agent(model=[refusing, refusing]).run("Go").usage.tokens == 2000


@pytest.mark.parametrize("budget", [Budget(tokens=10), Budget(usd=10e-6)])
def test_a_server_that_reports_no_usage_is_held_to_a_cap_by_an_estimate(serve, budget):
    server = serve([Raw({"choices": [{"message": {"content": "Hi there, how are you?"}}]})])
    agent = Agent(model=OpenAIChat("m", base_url=server.url, price=Price(1, 1)))
    result = Runner(Parallel([agent] * 5), budget=budget).run("Go")
    assert (result.stop_reason, len(server.requests)) == ("budget", 1)
    assert result.usage.usd == pytest.approx(result.usage.tokens / 1e6) and result.usage.tokens > 9


def test_the_retries_of_a_call_share_an_idempotency_key_that_no_other_call_has(serve, Format):
    server = serve([error(500), DROP, "One.", "Two."])
    model = Format("m", base_url=server.url)
    assert [model.complete(Request(HELLO)).text for _ in range(2)] == ["One.", "Two."]
    first, second, third, other = (seen.headers.get("idempotency-key") for seen in server.requests)
    if Format is Anthropic:
        assert first is other is None
    else:
        assert first == second == third != other


def test_an_idempotency_key_that_is_given_is_the_one_sent(serve):
    server = serve()
    ask_model("Hi", model=OpenAIChat("m", base_url=server.url, headers={"Idempotency-Key": "mine"}))
    assert server.requests[0].headers["idempotency-key"] == "mine"


def test_an_error_may_name_the_idempotency_key(serve):
    server = serve(lambda seen: error(400, message=f"{seen.headers['idempotency-key']} is used."))
    with pytest.raises(errors.ModelError) as caught:
        ask_model("Hi", model=OpenAIChat("m", base_url=server.url))
    assert server.requests[0].headers["idempotency-key"] in str(caught.value)


@pytest.mark.parametrize("Format", [OpenAIChat, OpenAIResponses])
@pytest.mark.parametrize(("advice", "requests"), [({"should_retry": False}, 1), ({}, 3)])
def test_an_error_in_a_stream_can_forbid_a_retry(serve, Format, advice, requests):
    event = {"error": {"message": "It failed.", "type": "server_error", "code": "error", **advice}}
    if Format is OpenAIResponses:
        event = {"type": "response.failed", "response": event}
    server = serve([Raw(sse(event), content_type=SSE)])
    with pytest.raises(errors.ServerError, match="It failed"):
        Format("m", base_url=server.url, max_retries=2).complete(Request(HELLO, on_token=print))
    assert len(server.requests) == requests
