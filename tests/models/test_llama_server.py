"""All three formats against a real llama-server, which runs the embedded model's weights."""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import Literal

import pytest
import requests

from brain.errors import AuthError, ContextOverflowError
from brain.models import OpenAIChat
from brain.models._local_weights import FALLBACK, find_weights
from brain.patterns import ReActAgent, ask_model

pytestmark = pytest.mark.local

TEMPLATE = Path(__file__).with_name("tools_template.jinja")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    if not program or not os.path.exists(program):
        reason = "llama-server is neither on PATH nor at the path in LLAMA_SERVER"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program, "-m", str(find_weights(FALLBACK)[1]), "--host", "127.0.0.1"]
    command += ["--port", str(port), "-c", "1024", "-np", "1", "-t", "1", "--api-key", "test-key"]
    command += ["--jinja", "--chat-template-file", str(TEMPLATE), "--no-warmup"]
    log = tmp_path_factory.mktemp("llama") / "log"
    with log.open("wb") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as process:
        try:
            while not _is_ready(port):
                assert process.poll() is None, log.read_text(errors="replace")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_ready(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/health", proxies={"http": ""}, timeout=5).ok
    except requests.RequestException:
        return False


@pytest.fixture
def model(server, Format):
    return Format("smol", base_url=server, api_key="test-key", temperature=0, max_tokens=40)


def weather(city: str) -> str:
    """The weather in a city."""
    return {"Oslo": "sleet"}[city]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_answers_from_the_tools_result(model, streamed):
    agent, task = (
        ReActAgent([weather], prompt="{instructions}", model=model),
        "What is the weather in Oslo?",
    )
    events = list(agent.stream(task)) if streamed else []
    result = events[-1].result if streamed else agent.run(task)
    assert (result.steps[0].action, result.steps[0].action_input) == ("weather", {"city": "Oslo"})
    assert "sleet" in result.answer.lower() and result.usage.input_tokens > 100
    assert not streamed or sum(event.kind == "token" for event in events) > 3


def test_the_server_enforces_our_schema(server):
    model = OpenAIChat("smol", base_url=server, api_key="test-key", temperature=0, max_tokens=40)
    question = "Is the sky blue or green?"
    reply = ask_model(question, model=model, output=Literal["blue", "green"])
    assert json.loads(reply.text) == {"value": "blue"}


def test_an_overflow_and_a_bad_key_are_told_apart(server, model, Format):
    with pytest.raises(ContextOverflowError):
        ask_model("word " * 2000, model=model)
    with pytest.raises(AuthError):
        ask_model("Hello", model=Format("smol", base_url=server, api_key="wrong-key"))
