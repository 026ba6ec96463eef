"""`brain mcp`, called by the official client, and the targets that it takes."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from brain.cli._target import as_runner, load_target
from brain.errors import ConfigError
from brain.patterns import PatternChain, ReActAgent
from brain.testing import ScriptedModel
from brain.tools import MCP
from tests.tools.mcp_parts import BRAIN, eventually

SAME_CODE = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}  # the SDK passes on few variables
APP = '''
import os
import sys
from pathlib import Path

from brain.patterns import *
from brain.testing import ScriptedModel

print("importing")


class Desk(BasePattern):
    """Answers at the desk."""

    def run(self, task, **kwargs):
        print("working", end="", flush=True)
        os.write(1, b"from C")
        match task:
            case "fail":
                return PatternResult(ok=False, error="no data")
            case "raise":
                raise KeyError("lost")
            case "exit":
                sys.exit(4)
            case "typed":
                return PatternResult("one \\ud83d", value={"n": 1})
            case "ask":
                return HITL(question="Send it?").run(task)
            case "wait":
                try:
                    Path("waiting").touch()
                    current_run().sleep(60)
                finally:
                    Path("unwound").touch()
        return Agent(name="poet", model=ScriptedModel(["Roses are red"])).run(task)


desk = Desk()
plain = Agent()
stored = Runner(HITL(Agent()), store="runs.db")
number = 3


def think(task):
    current_run().emit("note", "hunter2")
    return Agent(model=ScriptedModel(["The draft has hunter2"])).run(task).answer


says = Agent(model=ScriptedModel(lambda messages: messages[-1].text))
guarded = Guard(says, after=lambda result: "hunter2" in result.answer and "It has hunter2")
drafting = PatternChain([think, lambda draft: "Roses", says])
chat = Chat(Agent(model=ScriptedModel(lambda m: f"{len(m)} so far")), store="chats.db")
inside = PatternChain([str.strip, chat])


def shout(task):
    return task.upper()


def make():
    return Loop(shout)
'''


@pytest.fixture
def app(tmp_path, monkeypatch):
    (tmp_path / "desk_app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("desk_app", None)


def talk(use, target="desk", **options):
    async def main():
        args = [*BRAIN[1:], "mcp", f"desk_app:{target}"]
        server = StdioServerParameters(command=BRAIN[0], args=args, env=SAME_CODE)
        with open("log", "w") as log:
            async with Client(stdio_client(server, log), **options) as client:
                return await use(client)

    return asyncio.run(main())


def ask(target, *tasks):
    """The text of each result, and all the text that came as progress."""
    heard = []

    async def hear(progress, total, message):
        heard.append(message or "")

    async def use(client):
        results = [await client.call_tool(target, {"task": task}, None, hear) for task in tasks]
        return [result.content[0].text for result in results]

    return talk(use, target), "".join(heard)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_client_calls_a_pattern_hears_progress_and_cancels(app, mode, caplog):
    async def use(client):
        [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.description) == ("desk", "Answers at the desk.")
        assert tool.input_schema["required"] == ["task"]
        heard = []

        async def hear(progress, total, message):
            heard.append((progress, message))

        result = await client.call_tool("desk", {"task": "A poem"}, progress_callback=hear)
        assert (result.is_error, result.content[0].text) == (False, "Roses are red")
        assert heard[:2] == [(1, None), (2, None)]

        waiting = asyncio.create_task(client.call_tool("desk", {"task": "wait"}, None, hear))
        await asyncio.to_thread(eventually, (app / "waiting").exists)
        waiting.cancel()
        await asyncio.to_thread(eventually, (app / "unwound").exists)
        typed = await client.call_tool("desk", {"task": "typed"})
        assert (typed.content[0].text, typed.structured_content) == ("one \ufffd", {"n": 1})

    talk(use, mode=mode)
    assert "Failed to parse" not in caplog.text


def test_a_run_without_an_answer_is_an_error_result_without_its_text(app):
    async def use(client):
        for name, arguments, why in [
            ("desk", {"task": "fail"}, "could not answer. The run is"),
            ("desk", {"task": "raise"}, "could not answer. The run is"),
            ("desk", {"task": "exit"}, "could not answer"),
            ("desk", {"task": "ask"}, "waiting for a person"),
            ("desk", {}, "'task' is missing"),
            ("other", {"task": "hi"}, "There is no tool 'other'"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and why in result.content[0].text
            assert not any(text in str(result) for text in ("no data", "lost", "Send it?"))

    talk(use)
    log = (app / "log").read_text()
    assert "stop_reason='error'" in log and "KeyError in desk_app, line" in log
    assert "no data" not in log and "lost" not in log


def test_what_a_guard_withholds_is_not_sent(app):
    assert ask("guarded", "It is hunter2") == (["(This request was blocked.)"], "")


def test_progress_has_only_the_tokens_of_the_answer(app):
    assert ask("drafting", "A poem") == (["Roses"], "Roses")


@pytest.mark.parametrize("target", ["chat", "inside"])
def test_each_server_has_one_conversation_of_its_own(app, target):
    assert ask(target, "Hi", "Hi")[0] == ["1 so far", "3 so far"]
    assert ask(target, "Hi")[0] == ["1 so far"]


def test_a_suspended_run_on_the_given_model_can_be_resumed_from_its_store(app, stubbed_providers):
    command = [
        *BRAIN,
        "mcp",
        "desk_app.py:stored",
        "--model",
        "openai:gpt-6.1-terra",
        "--name",
        "ask",
    ]
    with MCP(command, env=stubbed_providers.environment() | SAME_CODE) as server:
        result = server.pattern("ask").run("Hello")
    assert not result.ok and "waiting for a person" in result.error
    done = load_target("desk_app:stored").resume(result.error.split()[-1].rstrip("."), "approve")
    assert done.ok and done.usage.model_calls == 1


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_ends_the_server_and_stdout_holds_only_the_protocol(app):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*BRAIN, "mcp", "desk_app:desk"], text=True, **pipes) as server:
        print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline())["id"] == 1
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 130
        assert (server.stdout.read(), server.stderr.read()) == ("", "importing\nInterrupted.\n")


@pytest.mark.parametrize(
    ("target", "answer"),
    [
        ("desk_app:desk", "Roses are red"),
        ("desk_app.py:Desk", "Roses are red"),
        ("desk_app:shout", "HI"),
        ("./desk_app.py:make", "HI"),
    ],
)
def test_a_target_is_a_pattern_a_class_a_function_or_a_factory(app, target, answer):
    assert load_target(target).run("hi").answer == answer


def test_a_target_may_be_a_name_or_an_expression():
    assert isinstance(load_target("react"), ReActAgent)
    assert isinstance(load_target("react > reflexion"), PatternChain)


def test_a_file_imports_its_neighbours_and_replaces_no_module(app):
    (app / "deep").mkdir()
    (app / "deep" / "desk_neighbour.py").write_text("def step(task): return task * 2")
    (app / "deep" / "json.py").write_text("from desk_neighbour import step")
    assert load_target(f"{app / 'deep' / 'json.py'}:step").run("a").answer == "aa"
    assert sys.modules["json"] is json


def test_the_given_model_serves_a_pattern_and_leaves_a_runner_unchanged(app):
    model = ScriptedModel(["one", "two"])
    assert as_runner(load_target("desk_app:plain"), model).run("Hi").answer == "one"
    stored = load_target("desk_app:stored")
    assert as_runner(stored, model).run("Hi").waiting_for["draft"] == "two"
    assert stored.model is None


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("desk_app:nope", "has no 'nope'. Its patterns are: .*desk, .*plain, .*stored"),
        ("desk_app:number", "is int 3, not a pattern"),
        ("desk_app:Loop", "needs arguments"),
        ("desk_app.py", "names no pattern"),
        ("desk_app:", "names no pattern"),
        ("absent.deeper:x", "no module 'absent.deeper'"),
        ("absent.py:x", "no file"),
        ("desk_broken:x", r"raised ModuleNotFoundError.*'absent'.*desk_broken.py, line 2"),
        ("reakt", "react"),
    ],
)
def test_a_wrong_target_says_what_is_wrong(app, target, message):
    (app / "desk_broken.py").write_text("\nimport absent")
    with pytest.raises(ConfigError, match=message):
        load_target(target)
