"""Using a real MCP server, over stdio and streamable HTTP."""

import asyncio
import contextlib
import copy
import pickle
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from brain.errors import ConfigError, ToolError
from brain.evals import run_batch
from brain.patterns import Budget, PatternChain, ReActAgent, Runner, ToolCall
from brain.testing import ScriptedModel
from brain.tools import MCP, Tool, tool, toolbox
from tests.tools.mcp_parts import alive, eventually

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]
HEADERS = {"Authorization": "Bearer open-sesame"}
LONG = "report." + "x" * 100


@contextlib.contextmanager
def http_server(*flags):
    with subprocess.Popen([*COMMAND, "http", *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with http_server() as url:
        yield url


@pytest.fixture(scope="module")
def stdio():
    with MCP(COMMAND) as server:
        yield server


@pytest.fixture(scope="module")
def http(url):
    with MCP(url, headers=HEADERS) as server:
        yield server


@pytest.fixture(params=["stdio", "http"])
def server(request):
    return request.getfixturevalue(request.param)


def call(server, name, **arguments):
    return toolbox(server.tools)[name].invoke(arguments)


def agent(tools, name, **arguments):
    """It makes one call, and answers with what it was told."""

    def reply(messages):
        return messages[-1].text if messages[-1].role == "tool" else ToolCall(name, arguments)

    return ReActAgent(tools, model=ScriptedModel(reply))


def test_an_agent_uses_a_servers_tools(server):
    result = agent(server.tools, "add", a="40", b=2).run("Add")
    assert (result.answer, result.usage.tool_calls) == ("42", 1)
    assert server.tools[0].description == "Does add."


def test_a_stored_batch_is_found_again_though_tools_have_gained_a_setting(server, tmp_path):
    add, store = server.tools[0], tmp_path / "runs.db"
    marks = dict.fromkeys(["approval", "idempotent", "untrusted"], False)  # all that 0.2 had
    as_before = Tool(
        add.function, name="add", description=add.description, schema=add.spec.parameters, **marks
    )
    results = [
        run_batch(agent([each], "add", a=40, b=2), ["Add"], store=store)[0]
        for each in (as_before, add)
    ]
    assert results[0].run_id == results[1].run_id


def test_a_failed_call_goes_to_the_model_as_text(server):
    assert agent(server.tools, "fail").run("Go").answer == "Error: The disk is full."


def test_every_page_is_listed_under_valid_names_that_lead_back(server):
    names = [each.name for each in server.tools]
    assert len(set(names)) == 17
    assert all(re.fullmatch(r"[\w-]{1,64}", name, re.A) for name in names)
    assert {each.name: each() for each in server.tools[-5:]} == {
        "fs_read": "fs.read",
        "fs_list_d18fe90f": "fs.list",
        "fs_list": "fs_list",
        f"report_{'x' * 48}_b9befae5": f"{LONG}1",
        f"report_{'x' * 48}_141dc7d9": f"{LONG}2",
    }


def test_other_content_becomes_readable_text(server):
    assert call(server, "data") == '{"city": "Köln"}'
    assert call(server, "media").splitlines() == [
        "[image: image/png, 5 bytes, not shown]",
        "[resource file:///note.txt]",
        "Buy milk",
        "[resource file:///a.pdf: application/pdf, 3 bytes, not shown]",
        "[link to log at file:///log]",
    ]


def test_a_large_text_arrives_intact(server):
    text = "é\u2028{x}\n" * 200_000
    assert call(server, "echo", text=text) == text


@pytest.mark.parametrize("way", ["stdio", "events", "json"])
def test_a_reply_over_the_limit_is_a_tool_error_that_names_it(way):
    if way == "stdio" and sys.platform == "win32":
        pytest.skip("a child process's messages are not capped on Windows")
    with contextlib.ExitStack() as stack:
        where = COMMAND if way == "stdio" else stack.enter_context(http_server(way))
        headers = None if way == "stdio" else HEADERS
        server = stack.enter_context(MCP(where, headers=headers, max_reply_bytes=100_000))
        for _ in range(3):
            assert len(call(server, "echo", text="x" * 90_000)) == 90_000
        with pytest.raises(ToolError, match="larger than max_reply_bytes=100000"):
            call(server, "echo", text="x" * 110_000)


def test_an_argument_that_cannot_be_sent_does_not_end_the_connection(server):
    assert call(server, "echo", text="a\ud83db") == "a\ufffdb"


def test_calls_come_from_any_thread_and_from_a_running_loop(server):
    async def main():
        return call(server, "add", a=1, b=1)

    with ThreadPoolExecutor(16) as pool:
        sums = list(pool.map(lambda n: call(server, "add", a=n, b=1), range(48)))
    assert sums == [str(n + 1) for n in range(48)]
    assert asyncio.run(main()) == "2"


def test_the_block_works_inside_a_running_loop(url):
    async def main():
        with MCP(url, headers=HEADERS) as server:
            return await server.pattern("echo").arun("hi")

    assert asyncio.run(main()).answer == "hi"


def test_two_copies_of_a_server_do_not_collide(stdio, http):
    box = ReActAgent([*stdio.tools, *http.tools]).tools
    assert len(box) == 34
    assert box["demo_pid"]() == call(stdio, "pid") != box["demo_2_pid"]() == call(http, "pid")
    assert [each() for each in list(box.values())[-2:]] == [f"{LONG}1", f"{LONG}2"]


def test_only_a_clashing_tool_of_a_server_is_renamed(stdio, url):
    def add(a, b): ...
    def demo_add(): ...

    with MCP(url, name="far away", headers=HEADERS) as far:
        box = toolbox([*stdio.tools[:2], far.tools[0], add, demo_add])
    assert list(box) == ["demo_2_add", "echo", "far_away_add", "add", "demo_add"]
    assert box["add"].function is add


def test_a_servers_hints_are_not_relied_on(stdio):
    assert not any(each.idempotent or each.approval for each in stdio.tools)


def test_named_tools_wait_for_approval_also_once_renamed(stdio, url):
    with MCP(url, name="far", headers=HEADERS, approval=["fs.read"], idempotent=["add"]) as far:
        assert [each.name for each in far.tools if each.approval] == ["fs_read"]
        assert [each.name for each in far.tools if each.idempotent] == ["add"]
        reader = agent([*far.tools, *stdio.tools], "far_fs_read")
        paused = reader.run("Read")
        assert (paused.suspended, paused.usage.tool_calls) == (True, 0)
        assert reader.resume(paused, "approve").answer == "fs.read"


def test_a_servers_result_can_be_untrusted(url):
    send = tool(lambda text: "sent", name="send", approval="untrusted")
    with MCP(url, headers=HEADERS, untrusted=["echo"]) as server:
        assert PatternChain([server.pattern("add", a=1), send]).run("2").answer == "sent"
        paused = PatternChain([server.pattern("echo"), send]).run("2")
    assert "untrusted text, from echo(" in paused.pending[0]["question"]


def test_a_misspelt_name_for_approval_is_refused(url):
    with pytest.raises(ConfigError, match="no tool 'ad'"), MCP(url, headers=HEADERS, approval="ad"):
        pass


def test_a_pattern_is_a_traced_tool_call(server):
    result = PatternChain([server.pattern("echo"), server.pattern("add", a=40)]).run("2")
    assert result.answer == "42"
    assert [span.name for span in result.trace.walk() if span.kind == "tool"] == ["echo", "add"]


def test_a_pattern_needs_one_parameter_for_its_task(stdio):
    with pytest.raises(ConfigError, match=r"has \['a', 'b'\]"):
        stdio.pattern("add")
    with pytest.raises(ConfigError, match=r"no tool 'sum'\. It has \['add'"):
        stdio.pattern("sum")


def test_a_patterns_call_can_be_denied_or_rejected(stdio):
    denied = Runner(stdio.pattern("echo"), permit=lambda *_: "deny").run("hi")
    assert not denied.ok and "denied" in denied.error
    asking = Runner(stdio.pattern("echo"), permit=lambda *_: "ask")
    assert asking.resume(asking.run("hi"), "reject").stop_reason == "rejected"


def test_a_stored_run_goes_on_with_a_new_connection_and_holds_no_header(url, tmp_path):
    def runner(server):
        steps = [agent(server.tools, "refuse"), server.pattern("echo")]
        return Runner(PatternChain(steps), store=tmp_path / "runs.db")

    with MCP(url, headers=HEADERS, approval=["echo"]) as server:
        assert runner(server).run("Go", run_id="r").suspended
    with MCP(url, headers=HEADERS) as server:
        done = runner(server).resume("r", "approve")
    assert done.answer == "Error: The MCP server 'demo' failed on refuse: Expired: ***."
    assert done.usage.tool_calls == 2
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"Expired" in stored and b"sesame" not in stored


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_deadline_ends_a_call_and_a_resume_asks_what_became_of_it(server, tmp_path, timeout):
    note = tmp_path / "note"
    hang = tool(toolbox(server.tools)["hang"], timeout=timeout)
    stopped = Runner(hang, budget=Budget(seconds=1)).run(str(note))
    assert stopped.stop_reason == "deadline"
    eventually(lambda: note.exists() and note.read_text() == "started\ncancelled\n")
    again = Runner(hang, budget=Budget(seconds=3)).resume(stopped)
    assert again.suspended and "outcome was not recorded" in again.waiting_for["question"]


def test_progress_is_an_event_and_closing_the_stream_cancels_the_call(server, tmp_path):
    note = tmp_path / "note"
    with contextlib.closing(server.pattern("hang").stream(str(note))) as events:
        progress = next(event for event in events if event.kind == "progress")
    assert progress.data == {"progress": 1, "total": 2, "message": "halfway"}
    eventually(lambda: "cancelled" in note.read_text())


def test_a_call_that_hangs_times_out_and_the_next_one_works(url, tmp_path):
    with MCP(url, headers=HEADERS, timeout=1) as server:
        result = server.pattern("hang").run(str(tmp_path / "note"))
        assert not result.ok and "timed out after 1 seconds on hang" in result.error
        assert call(server, "add", a=1, b=2) == "3"


def test_a_frozen_server_gives_a_tool_error_and_is_ended():
    with MCP(COMMAND, timeout=1, start_timeout=60) as server:
        pid = call(server, "pid")
        with pytest.raises(ToolError, match="timed out"):
            call(server, "freeze")
    assert not alive(pid)


def test_a_server_that_dies_gives_tool_errors_and_leaves_no_child():
    with MCP(COMMAND) as server:
        child = call(server, "spawn")
        with pytest.raises(ToolError, match="did not answer die") as death:
            call(server, "die")
        assert "Out of memory" in death.value.__notes__[0]
        assert agent(server.tools, "pid").run("Go").answer.startswith("Error: The MCP server")
        eventually(lambda: not alive(child))
        with pytest.raises(ToolError, match="The MCP server 'demo'"):
            call(server, "pid")


def test_an_http_server_that_dies_gives_tool_errors():
    with http_server() as url, MCP(url, headers=HEADERS) as server:
        for name in ("die", "pid"):
            with pytest.raises(ToolError, match="connection was lost"):
                call(server, name)
        with pytest.raises(ToolError, match="did not start"), MCP(url):
            pass


def test_a_command_gets_its_env_and_cwd_and_nothing_outlives_an_exception(tmp_path, monkeypatch):
    monkeypatch.setenv("KEPT", "private")
    with pytest.raises(KeyError), MCP(COMMAND, env={"GIVEN": "yes"}, cwd=tmp_path) as server:
        assert call(server, "where") == f"{tmp_path.name} yes None"
        pid, child = call(server, "pid"), call(server, "spawn")
        raise KeyError
    assert not alive(pid)
    eventually(lambda: not alive(child))


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_during_a_call_ends_the_server(tmp_path):
    note = tmp_path / "note"
    script = (
        "import sys; from brain.tools import MCP, toolbox\n"
        "with MCP(sys.argv[2:]) as server:\n"
        "    print(toolbox(server.tools)['pid'](), flush=True)\n"
        "    server.pattern('hang').run(sys.argv[1])"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, note, *COMMAND], **pipes) as user:
        pid = int(user.stdout.readline())
        eventually(note.exists)
        user.send_signal(signal.SIGINT)
        assert user.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
    assert not alive(pid)


def test_a_server_that_hangs_at_the_start_is_ended():
    code = "import os, sys, time; print(os.getpid(), file=sys.stderr); time.sleep(60)"
    silent = MCP([sys.executable, "-Sc", code], start_timeout=1)
    with pytest.raises(ToolError, match="did not answer within 1 seconds") as error, silent:
        pass
    assert not alive(int(str(error.value).split()[-1]))


def test_a_server_that_fails_at_the_start_is_quoted_without_its_secrets():
    code = "import os, sys; sys.exit('Bad token ' + os.environ['API_TOKEN'])"
    broken = MCP([sys.executable, "-c", code], env={"API_TOKEN": "open-sesame"})
    with pytest.raises(ToolError, match=r"(?s)status 1.*Bad token \*\*\*$"), broken:
        pass


def test_a_missing_program_or_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent' cannot be started"), MCP([tmp_path / "absent"]):
        pass
    with pytest.raises(ConfigError, match="is not a folder"), MCP(COMMAND, cwd=tmp_path / "no"):
        pass


def test_a_refusal_gives_the_status_and_no_secret(url):
    server = MCP(f"{url}?key=hush-hush", headers={"Authorization": "Bearer hush-hush"})
    with pytest.raises(ToolError, match=r"HTTP 401\. Check headers") as error, server:
        pass
    assert "hush" not in f"{error.value} {server!r} {vars(server)}"


def test_tools_work_only_inside_the_block_and_again_in_the_next(url):
    server = MCP(url, headers=HEADERS)
    with pytest.raises(ConfigError, match="not connected"):
        _ = server.tools
    with server:
        adder = copy.deepcopy(ReActAgent(server.tools)).tools["add"]
        with pytest.raises(ConfigError, match="open already"), server:
            pass
    with pytest.raises(ConfigError, match="not connected"):
        agent([adder], "add", a=1, b=2).run("Add")
    with server:
        assert adder(a=1, b=2) == "3"
    with pytest.raises(ConfigError, match="cannot be pickled"):
        pickle.dumps(adder)


def test_leaving_the_block_ends_a_call_in_another_thread(url, tmp_path):
    note = tmp_path / "note"
    with ThreadPoolExecutor() as pool, MCP(url, headers=HEADERS) as server:
        waiting = pool.submit(call, server, "hang", note=str(note))
        eventually(note.exists)
    assert isinstance(waiting.exception(), ToolError)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("python server.py", {}, "command as a list"),
        ([], {}, "empty"),
        (["python", 1], {}, "list of texts"),
        (["python"], {"headers": HEADERS}, "headers= is for a URL"),
        (["python"], {"env": {"PORT": 80}}, "must be text"),
        (["python"], {"approval": None}, "list of tool names"),
        ("http://127.0.0.1/mcp", {"cwd": "."}, "for a command"),
        ("http://127.0.0.1/mcp", {"headers": {"Key": "open\nsesame"}}, "one line"),
    ],
)
def test_a_wrong_set_up_is_refused_at_once(given, options, message):
    with pytest.raises(ConfigError, match=message) as error:
        MCP(given, **options)
    assert "sesame" not in str(error.value)


def test_the_sdk_is_loaded_on_first_use():
    code = (
        "import sys, brain.cli; from brain.tools import MCP; MCP(['server'])\n"
        "print({'mcp', 'anyio', 'asyncio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_call_of_unknown_outcome_is_not_tried_again_unasked(url, tmp_path):
    note = tmp_path / "note"
    with MCP(url, headers=HEADERS, timeout=1) as server:
        runner = Runner(server.pattern("hang"))
        again = runner.resume(runner.run(str(note)), retry_failed=True)
    assert "outcome was not recorded" in again.waiting_for["question"]
    assert note.read_text().count("started") == 1


def test_a_servers_tools_can_be_deferred():
    with MCP(COMMAND, defer=True) as server:
        wanted = server.tools[0].name
        model = ScriptedModel([ToolCall("search_tools", {"query": wanted}), "Done."])
        ReActAgent(server.tools, model=model).run("Go.")
    before, after = ([spec.name for spec in call.tools] for call in model.calls)
    assert before == ["search_tools"] and after[:2] == ["search_tools", wanted]
