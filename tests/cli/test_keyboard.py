"""Typing to a run, with a real process at a real pseudo-terminal."""

import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stores.victims import wait_for

termios = pytest.importorskip("termios")

APP = """
import os, threading, time
from getpass import getpass
from brain.patterns import *

def until(name):
    while not os.path.exists(name):
        time.sleep(0.01)

@tool
def hold():
    until("go")
    print("one\\ntwo")
    return "held"

@tool(approval=True)
def pay():
    open("paid", "w").close()
    until("on")
    return "paid"

class Model:
    "Calls each tool in turn, and then repeats what the user has said."
    def __init__(self, *tools):
        self.tools = tools
    def complete(self, request):
        done = sum(message.role == "tool" for message in request.messages)
        if done < len(self.tools):
            return Reply("", tool_calls=[ToolCall(self.tools[done].name, {})])
        return Reply("|".join(m.text for m in request.messages[1:] if m.role == "user"))

def agent_with(*tools):
    return ReActAgent(tools=tools, model=Model(*tools), name="helper")

agent, payer = agent_with(hold), agent_with(hold, pay)

def plain(task):
    until("go")
    return task

def lingering(task):
    threading.Thread(target=until, args=["go"], daemon=False).start()
    return task

def asks(task, input=input):
    until("go")
    return f"{input('Name? ')} {getpass('Secret? ')}"

def then(task):
    until("on")
    return task

asker = PatternChain([asks, then])
"""
# The process takes the terminal as its own, as under a shell, so that Ctrl-C and /dev/tty work.
START = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(2, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
if "IN_BACKGROUND" in os.environ:
    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    os.setpgid(0, 0)
from brain.cli import main
main()
"""
HINT = "Type to steer"


class Session:
    def __init__(self, *arguments):
        self.ours, self.theirs = os.openpty()
        self.settings, self.output = termios.tcgetattr(self.theirs), b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", START, *arguments],
            stdin=self.theirs,
            stderr=self.theirs,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def screen(self):
        """What a person would see now."""
        while select.select([self.ours], [], [], 0)[0]:
            self.output += os.read(self.ours, 65536)
        text = re.sub(r"\x1b\[\d+m", "", self.output.decode(errors="replace"))
        lines = [""]
        for up, erase, plain in re.findall(r"(?:\x1b\[(\d+)F|\r)(\x1b\[J)|(\r\n|.)", text):
            if erase:
                lines[-1 - int(up or 0) :] = [""]
            elif plain == "\r\n":
                lines.append("")
            else:
                lines[-1] += plain
        return "\n".join(lines)

    def type(self, keys, *, after):
        self.see(after)
        os.write(self.ours, keys.encode())

    def see(self, text):
        wait_for(lambda: text in self.screen() or self.process.poll() is not None)
        assert self.process.returncode is None or text in self.screen()

    def end(self, status=0):
        """The answer. The terminal must be as it was, with nothing left for a shell to read."""
        wait_for(lambda: [self.screen()] and self.process.poll() is not None)
        assert self.process.returncode == status, self.screen()
        assert termios.tcgetattr(self.theirs) == self.settings
        assert not select.select([self.theirs], [], [], 0)[0]
        return self.process.stdout.read().decode()


@pytest.fixture
def brain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PYTHONUTF8", "1")
    Path("app.py").write_text(APP)
    sessions = []

    def start(line):
        sessions.append(Session(*line.split()))
        return sessions[-1]

    yield start
    for each in sessions:
        each.process.kill()
        each.process.communicate()
        os.close(each.ours)
        os.close(each.theirs)


@pytest.mark.parametrize("store", ["", "--store runs.db"])
def test_a_line_is_edited_sent_and_read_and_the_tree_is_drawn_once(brain, store):
    user = brain(f"run app:agent hi {store}")
    user.type("no\x15thé 漢字\x7f\x04\x1b[D oops\x17", after=HINT)
    user.type("now\n", after="> thé 漢 ")
    user.type("half", after="Sent: thé 漢 now")
    user.see("> half")
    Path("go").touch()
    assert "thé 漢 now" in user.end()
    screen = user.screen()
    assert screen.startswith("Sent: thé 漢 now\none\ntwo\n✓ Runner") and screen.count("Runner") == 1
    assert "steering  read: thé 漢 now" in screen and "No agent" not in screen
    assert screen.endswith("\nNot sent, as the run has stopped: half\n")


def test_each_pasted_line_is_sent_after_a_task_that_was_typed(brain):
    user = brain("run app:agent")
    user.type("hi\n\x04", after="Type the task")
    user.type("first\r\rsecond\r", after=HINT)
    user.see("Sent: first\nSent: second")
    Path("go").touch()
    assert re.search("first.*second", user.end(), re.DOTALL)


def test_quiet_shows_only_what_was_typed_and_an_unread_line_is_named(brain):
    user = brain("run app:plain hi --quiet")
    wait_for(lambda: termios.tcgetattr(user.theirs) != user.settings)
    user.type("hello\n", after="")
    user.see("Sent")
    Path("go").touch()
    assert user.end() == "hi\n"
    assert user.screen() == "Sent: hello\nNo agent has read: hello\n"


def test_a_line_after_the_end_is_not_left_for_the_shell(brain):
    user = brain("run app:lingering hi")
    assert user.process.stdout.readline() == b"hi\n"
    user.type("ls\n", after="")
    user.see("ls\n")
    Path("go").touch()
    user.end()
    assert "Not sent, as the run has stopped: ls" in user.screen()


@pytest.mark.parametrize(("half", "rest"), [("a", ""), ("always", " ask"), ("plan ", "a")])
def test_steering_is_no_answer_and_an_answer_is_no_steering(brain, half, rest):
    user = brain("run app:payer hi")
    user.type(half, after=HINT)
    user.see(f"> {half}")
    Path("go").touch()
    user.type(f"{rest}\n", after=f"First end this line: {half}")
    user.see("leave it open")
    assert not Path("paid").exists()
    user.type("approve\nextra\n", after="leave it open")
    user.type("later\n", after="Not sent, as it came with an answer: extra")
    user.see("Sent: later")
    Path("on").touch()
    answer = user.end()
    assert half + rest in answer and "later" in answer and Path("paid").exists()
    assert "approve" not in answer and "extra" not in answer


def test_a_resumed_run_is_steered_too(brain):
    Path("go").touch()
    user = brain("run app:payer hi --store runs.db --run-id r")
    user.type("\n", after="leave it open")
    user.end(3)
    user = brain("runs resume r app:payer --store runs.db --decision approve")
    user.type("later\n", after=HINT)
    user.see("Sent: later")
    Path("on").touch()
    assert "later" in user.end()


def test_a_pattern_may_call_input_and_getpass(brain):
    user = brain("run app:asker hi")
    user.type("y", after=HINT)
    user.see("> y")
    Path("go").touch()
    user.type("\n", after="First end this line: y")
    user.type("Adx\x7fa\n", after="Name? ")
    user.type("swordfish\n", after="Secret? ")
    user.type("more\n", after=HINT)
    user.see("Sent: more")
    Path("on").touch()
    assert user.end() == "Ada swordfish\n"
    assert "Name? Ad" in user.screen() and "Secret? \nSent: more" in user.screen()


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGTERM"])
def test_the_terminal_is_restored_when_the_command_is_stopped(brain, ending):
    user = brain("run app:plain hi")
    user.type("hello\nhalf", after=HINT)
    user.see("> half")
    if ending == "SIGTERM":
        user.process.terminate()
        user.end(-signal.SIGTERM)
    else:
        user.type("\x03", after="")
        user.end(130)
        assert "stopped: half\nNo agent has read: hello\nInterrupted." in user.screen()


def test_in_the_background_the_terminal_is_left_alone(brain, monkeypatch):
    monkeypatch.setenv("IN_BACKGROUND", "1")
    user = brain("run app:plain hi")
    user.type("ls\n", after="plain")
    assert os.read(user.theirs, 100) == b"ls\n"
    Path("go").touch()
    assert user.end() == "hi\n" and HINT.encode() not in user.output
