"""The connection to a provider: its bytes, its time limits, and where the key may go."""

import asyncio
import gzip
import itertools
import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from brain.errors import ConfigError, ModelError, ServerError
from brain.models import Message, OpenAIChat, Request
from brain.patterns import Agent, Budget, Runner, ask_model
from tests.stub_server import SSE, Raw, Say, rendered

HELLO = [Message("user", "Hello")]
SILENCE = Raw(status=None, then="hang")


def drip(start, piece):
    yield start
    while True:
        time.sleep(0.01)
        yield piece


STALLS = {
    "silence": lambda _: SILENCE,
    "dripping headers": lambda _: Raw(drip(b"HTTP/1.1 200 OK\r\nX: ", b"x"), status=None),
    "dripping body": lambda _: Raw(drip(b" ", b" ")),
    "dripping until closed": lambda _: Raw(drip(b"HTTP/1.0 200 OK\r\n\r\n", b" "), status=None),
    "comments for ever": lambda _: Raw(drip(b"\n", b": wait\n\n"), content_type=SSE),
}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_stream_split_anywhere_keeps_its_text(serve, Format, newline):
    text = "one\u2028two\x85é 😀\u2029中\nend"

    def script(seen):
        body = b"\xef\xbb\xbf" + rendered(Say(text), seen).body.replace(b"\n", newline)
        return Raw((bytes([byte]) for byte in body), content_type=SSE)

    tokens = []
    reply = Format("m", base_url=serve(script).url).complete(Request(HELLO, on_token=tokens.append))
    assert reply.text == "".join(tokens) == text


def test_a_token_is_shown_before_the_next_is_sent(serve, Format):
    shown, in_time = threading.Event(), []

    def pieces(body):
        cut = body.index(b"\n\n", body.index(b"First")) + 2
        yield body[:cut]
        in_time.append(shown.wait(20))
        yield body[cut:]

    server = serve(lambda seen: Raw(pieces(rendered(Say("First second"), seen).body), 200, SSE))
    Format("m", base_url=server.url).complete(Request(HELLO, on_token=lambda _: shown.set()))
    assert in_time == [True]


def test_a_token_is_shown_before_its_http_chunk_has_ended(serve, Format):
    shown, in_time = threading.Event(), []

    def pieces(body):
        cut = body.index(b"\n\n", body.index(b"First")) + 2
        yield b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
        yield b"transfer-encoding: chunked\r\n\r\n%x\r\n%b" % (len(body), body[:cut])
        in_time.append(shown.wait(20))
        yield body[cut:] + b"\r\n0\r\n\r\n"

    server = serve(lambda seen: Raw(pieces(rendered(Say("First second"), seen).body), None))
    Format("m", base_url=server.url).complete(Request(HELLO, on_token=lambda _: shown.set()))
    assert in_time == [True]


def test_a_stream_that_is_left_open_after_its_end_is_not_waited_for(serve, Format):
    server = serve(lambda seen: Raw(rendered(Say("Done"), seen).body, 200, SSE, then="hang"))
    model = Format("m", base_url=server.url)
    assert model.complete(Request(HELLO, on_token=[].append)).text == "Done"


def test_netrc_does_not_replace_the_key(serve, Format, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password else")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server = serve()
    ask_model("Go", model=Format("m", base_url=server.url, api_key=" right\n"))
    headers = server.requests[0].headers
    sent = [headers[name] for name in ("authorization", "x-api-key") if name in headers]
    assert sent in (["Bearer right"], ["right"])


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_not_followed(serve, Format, status):
    elsewhere = serve()
    server = serve([Raw(status=status, headers={"Location": f"{elsewhere.url}/messages"})])
    with pytest.raises(ModelError, match="redirect"):
        ask_model("Go", model=Format("m", base_url=server.url, api_key="key"))
    assert (len(server.requests), elsewhere.requests) == (1, [])


@pytest.mark.parametrize("stall", STALLS)
def test_a_stalling_server_does_not_outlast_the_deadline(serve, stall):
    server = serve(STALLS[stall])
    model = OpenAIChat("m", base_url=server.url)
    assert (
        Runner(Agent(), model=model, budget=Budget(seconds=0.3)).run("Go").stop_reason == "deadline"
    )
    assert not server.requests or server.hung_up.wait(20)


@pytest.mark.parametrize("stall", STALLS)
def test_a_stalling_server_does_not_outlast_the_timeout(serve, stall):
    model = OpenAIChat("m", base_url=serve(STALLS[stall]).url, timeout=0.1, max_retries=0)
    with pytest.raises(ServerError, match="timed out"):
        model.complete(Request(HELLO))


def test_cancelling_a_run_hangs_up_on_a_silent_server(serve):
    arrived = threading.Event()
    server = serve(lambda _: arrived.set() or SILENCE)

    async def start_and_cancel():
        task = asyncio.create_task(Agent(model=OpenAIChat("m", base_url=server.url)).arun("Go"))
        assert await asyncio.to_thread(arrived.wait, 20)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(start_and_cancel())
    assert server.hung_up.wait(20) and len(server.requests) == 1


@pytest.mark.parametrize("raised", [KeyboardInterrupt(), ValueError("mine"), OSError("mine")])
def test_what_on_token_raises_passes_through_and_hangs_up(serve, raised):
    def on_token(_):
        raise raised

    server = serve(
        [Raw(b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n', 200, SSE, then="hang")]
    )
    with pytest.raises(type(raised)) as caught:
        OpenAIChat("m", base_url=server.url).complete(Request(HELLO, on_token=on_token))
    assert caught.value is raised and server.hung_up.wait(20)


@pytest.mark.parametrize(
    "answer",
    [
        lambda _: Raw(itertools.repeat(b" " * 10_000)),
        lambda _: Raw(itertools.repeat(b"data: " * 1000), content_type=SSE),
        lambda _: Raw(gzip.compress(b" " * 5_000_000), headers={"Content-Encoding": "gzip"}),
    ],
)
def test_an_endless_reply_is_refused(serve, answer):
    with pytest.raises(ModelError, match="max_reply_bytes"):
        ask_model("Go", model=OpenAIChat("m", base_url=serve(answer).url, max_reply_bytes=100_000))


@pytest.mark.parametrize("on_token", [None, [].append], ids=["whole", "streamed"])
def test_many_threads_reuse_their_connections_and_get_their_own_replies(serve, on_token):
    together = threading.Barrier(40)

    def script(seen):
        together.wait(60)
        return seen.body["messages"][0]["content"]

    server = serve(script)
    model = OpenAIChat("m", base_url=server.url)

    def ask(number):
        return model.complete(Request([Message("user", str(number))], on_token=on_token)).text

    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(ask, range(120))) == [str(number) for number in range(120)]
    assert len({seen.port for seen in server.requests}) < 60


def test_the_environments_proxy_is_used_but_not_for_loopback(serve, monkeypatch):
    proxy, direct = serve(["By proxy"]), serve(["Direct"])
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, "other.invalid")
    monkeypatch.setenv("http_proxy", proxy.origin)
    assert ask_model("Go", model=OpenAIChat("m", base_url="http://a.invalid/v1")).text == "By proxy"
    assert ask_model("Go", model=OpenAIChat("m", base_url=direct.url)).text == "Direct"
    assert [seen.path for seen in proxy.requests] == ["http://a.invalid/v1/chat/completions"]


def test_a_certificate_is_trusted_only_through_the_ca_bundle(serve, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    server = serve(["Safe", SILENCE], tls=tls)
    model = OpenAIChat("m", base_url=server.url)
    with pytest.raises(ServerError, match="not trusted"):
        ask_model("Go", model=model)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with pytest.raises(ConfigError, match="REQUESTS_CA_BUNDLE"):
        ask_model("Go", model=model)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    assert ask_model("Go", model=model).text == "Safe"
    assert (
        Runner(Agent(), model=model, budget=Budget(seconds=0.2)).run("Go").stop_reason == "deadline"
    )


def test_a_base_url_keeps_its_query_and_headers_are_sent(serve):
    server = serve()
    ask_model("Go", model=OpenAIChat("m", base_url=f"{server.url}/?v=1", headers={"X-Team": "a"}))
    assert server.requests[0].path == "/v1/chat/completions?v=1"
    assert '"x-team": "a"' in json.dumps(server.requests[0].headers)
