import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from brain.cli import main
from brain.stores import open_store
from tests.pictures import PDF, image
from tests.stores.raw import needs_signals
from tests.stores.victims import wait_for

APP = """
import os, pathlib, time
from brain.patterns import *

def noisy(task):
    print("chatter")
    return task.upper()

def broken(task):
    raise RuntimeError("it \\x1b[2Jbroke")

@tool(approval=True)
def pay(amount: int):
    return f"paid {amount}"

def branch(task):
    pathlib.Path("started", current_run().idempotency_key).touch()
    while not os.path.exists("go"):
        time.sleep(0.05)
    return task

review = PatternChain([noisy, HITL(question="Send?")])
own = Runner(review, store="own.db")
both = Parallel([HITL(), HITL()])

@tool
def mail(text: str):
    with open("sent", "a") as file:
        file.write(text + "\\n")
    return text

def send(task):
    return mail(task)

loud = PatternChain([send, str.upper, send])
soft = PatternChain([send, str.lower, send])
wide = Parallel([branch] * 50)
"""
BRAIN = [sys.executable, "-c", "from brain.cli import main; main()"]


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("shop.py").write_text(APP)
    yield
    sys.modules.pop("shop", None)


def brain(line, **options):
    return CliRunner().invoke(main, shlex.split(line), color=True, **options)


@pytest.mark.parametrize("target", ["shop:noisy", "shop.py:noisy"])
def test_the_answer_alone_goes_to_stdout(target):
    done = brain(f"run {target} hi")
    assert (done.exit_code, done.stdout) == (0, "HI\n")
    assert "chatter" in done.stderr and "✓ noisy" in done.stderr and "\x1b" not in done.stderr
    assert brain(f"run {target} hi --quiet").stderr == "chatter\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_with_no_task_it_reads_stdin(encoding):
    assert brain("run shop:noisy", input="é\r\n  b\n".encode(encoding)).stdout == "É\n  B\n"


def test_names_and_expressions_run_on_the_model_given_within_the_cap(stubbed_providers):
    done = brain("run 'researcher > writer' tea --model groq:small --json --html run.html")
    assert json.loads(done.stdout)["usage"]["model_calls"] == 2
    assert {request.body["model"] for request in stubbed_providers.requests} == {"small"}
    assert "researcher" in Path("run.html").read_text("utf-8")
    capped = brain("run 'researcher > writer' tea --max-calls 1")
    assert (capped.exit_code, capped.stdout) == (1, "") and "model_calls=1" in capped.stderr


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("run shop:broken x", 1, r"Error: it \x1b[2Jbroke"),
        ("run shop:review x", 3, "run it with --store"),
        ("run shop:nothing x", 2, "has no 'nothing'"),
        ("run writter x", 2, "'writer'"),
        ("run shop:noisy", 2, "There is no task"),
        ("run shop:noisy x --html no/run.html", 2, "no folder"),
        ("run shop:noisy x --store shop.py", 2, "not a store"),
        ("runs list --store typo.db", 2, "no store at typo.db"),
    ],
)
def test_each_ending_has_its_status_and_a_message(line, code, message):
    done = brain(line)
    assert (done.exit_code, done.stdout) == (code, "")
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not Path("typo.db").exists()


def test_a_paused_run_is_listed_shown_resumed_and_deleted():
    assert brain("run shop:review hi --store runs.db --run-id t7").exit_code == 3
    store = "--store runs.db"
    assert brain(f"runs list {store}").stdout.startswith("t7\tsuspended\t")
    assert json.loads(brain(f"runs list {store} --json").stdout)[0]["pending"][0]["draft"] == "HI"
    assert "Send?\n  | HI" in brain(f"runs show t7 {store}").stdout
    assert brain(f"runs resume t7 shop:review {store} --decision maybe").exit_code == 2
    done = brain(f"runs resume t7 shop:review {store} --decision edit --text Hello --by ops")
    assert (done.exit_code, done.stdout) == (0, "Hello\n")
    assert open_store("runs.db").audit("t7")[0]["by"] == "ops"
    assert json.loads(brain(f"runs show t7 {store} --json").stdout)["answer"] == "Hello"
    assert [brain(f"runs delete t7 {store}").exit_code for _ in range(2)] == [0, 2]


@pytest.mark.parametrize("start", ["shop:own", "shop:both --store 'my runs.db'"])
def test_the_printed_command_goes_on_with_the_run(start):
    done = brain(f"run {start} hi")
    while done.exit_code == 3:
        done = brain(done.stderr.rpartition("To go on: brain ")[2])
    assert done.exit_code == 0 and "hi" in done.stdout.lower()


def test_a_pause_tells_how_to_write_each_decision():
    assert "| edit --text TEXT |" in brain("run shop:own hi").stderr
    edit = """{"decision": "edit", "arguments": ...}"""
    assert f"reject | '{edit}' | always" in brain("run shop:pay 5 --store runs.db").stderr


def test_the_catalogue_lists_names_and_classes():
    lines = brain("patterns").stdout.splitlines()
    assert {"writer", "react", "Debate", "Workflow"} <= {line.split("\t")[0] for line in lines}


@needs_signals
def test_at_a_terminal_a_pause_asks_there_and_then():
    import pty

    ours, theirs = pty.openpty()
    command = [*BRAIN, "run", "shop:pay", "500"]
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE) as process:
        os.close(theirs)
        shown = b""
        for prompt, typed in [
            ("leave it open", "what"),
            ("Type one", "e"),
            ("JSON", '{"amount": 5}'),
        ]:
            while prompt.encode() not in shown:
                shown += os.read(ours, 1000)
            os.write(ours, f"{typed}\n".encode())
        assert process.stdout.read() == b"paid 5\n"
    os.close(ours)
    assert b"Allow pay(amount=500)?" in shown and process.returncode == 0


@needs_signals
def test_ctrl_c_leaves_a_wide_fan_out_at_once_and_the_run_resumes():
    os.mkdir("started")
    command = [*BRAIN, "run", "shop:wide", "x", "--store", "runs.db", "--run-id", "r"]

    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=interruptible) as process:
        wait_for(lambda: len(os.listdir("started")) == 50)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130  # while every branch is still waiting
        assert b"Traceback" not in process.stderr.read()
    Path("go").touch()
    assert brain("runs resume r shop:wide --store runs.db").stdout.count("## branch") == 50


def test_an_error_names_its_type_and_the_commands_own_options():
    assert "(RuntimeError)" in brain("run shop:broken x").stderr
    brain("run shop:both x --store runs.db --run-id r")
    assert (
        "--question ID"
        in brain("runs resume r shop:both --store runs.db --decision approve").stderr
    )
    assert "brain runs list" in brain("runs show gone --store runs.db").stderr


def test_attachments_are_named_wherever_a_run_is_shown():
    Path("a.png").write_bytes(image())
    Path("b.pdf").write_bytes(PDF)
    ran = brain("run shop:review hi --attach a.png --attach b.pdf --store s.db --run-id r --json")
    [question] = json.loads(ran.stdout)["pending"]
    assert [set(file) for file in question["attachments"]] == [
        {"name", "media_type", "bytes", "sha256"}
    ] * 2
    assert "b.pdf, application/pdf" in ran.stderr
    assert json.loads(brain("runs show r --store s.db --json").stdout)["pending"] == [question]
    assert json.loads(brain("runs list --store s.db --json").stdout)[0]["task"] == "hi"
    assert json.loads(
        brain("runs resume r shop:review --store s.db --decision approve --json").stdout
    )["ok"]
    assert "given <Attachment a.png" in brain("runs show r --store s.db").stdout


def test_a_bad_attachment_stops_the_command_before_the_run():
    Path("a.png").write_bytes(image()[:200])
    ran = brain("run shop:noisy hi --attach a.png")
    assert ran.exit_code == 2
    assert "'a.png' is damaged" in ran.stderr
    assert "chatter" not in ran.stderr


def test_a_fork_starts_from_a_listed_step_and_diff_shows_where_it_parts():
    brain("run shop:loud Tea --store runs.db --run-id a")
    listed = brain("runs fork a shop:soft --store runs.db")
    assert listed.exit_code == 2 and "makes the later effects again" in listed.stderr
    number = next(line.split()[0] for line in listed.stdout.splitlines() if "upper" in line)
    forked = brain(f"runs fork a shop:soft --store runs.db --at {number} --new-id b")
    assert (forked.exit_code, forked.stdout) == (0, "tea\n")
    assert "makes the later effects again" in forked.stderr and "new run is b" in forked.stderr
    assert Path("sent").read_text() == "Tea\nTEA\ntea\n"
    assert brain("runs diff a b --store runs.db").stdout.startswith("The runs part at upper.")
    assert brain("runs diff a a --store runs.db").stdout.startswith("The runs are alike.")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fork a shop:loud --at 99", "has no step 99"),
        ("fork a shop:loud --at 1 --new-id a", "'a' already"),
        ("fork z shop:loud --at 1", "'z'"),
        ("diff a z", "'z'"),
    ],
)
def test_a_wrong_fork_or_diff_runs_nothing(line, message):
    brain("run shop:loud Tea --store runs.db --run-id a")
    done = brain(f"runs {line} --store runs.db")
    assert done.exit_code in (1, 2) and message in done.stderr
    assert Path("sent").read_text() == "Tea\nTEA\n"


def test_the_printed_command_keeps_the_model_and_the_limit():
    Path("later.py").write_text(
        "from brain.patterns import *\nreply = PatternChain([HITL(str.upper), Agent()])"
    )
    paused = brain("run later.py:reply hi --store runs.db --model ollama:m --max-calls 0")
    command = paused.stderr.rpartition("To go on: brain ")[2]
    assert "--model ollama:m" in command
    assert "budget" in brain(command).stderr.lower()
