import shutil
import subprocess
import sys
import threading
from pathlib import Path

import tenacity

from tests.parts import contents
from tests.stub_server import Say, StubServer

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def test_a_refund_is_paused_by_one_process_and_finished_by_another(tmp_path, stubbed_providers):
    def refund(*arguments):
        command = [sys.executable, EXAMPLES / "refund.py", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    assert refund("request", "ticket-7", "It broke").startswith("suspended")
    assert not (tmp_path / "payments.log").exists()
    ticket, question_id, *_ = refund("list").split()
    for _ in range(2):
        assert refund("approve", ticket, question_id).startswith("Refunded")
    assert len((tmp_path / "payments.log").read_text().splitlines()) == 1


def test_the_typed_example_runs():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "typed.py"], text=True)
    assert printed.split() == ["##", "same", "Hello", "/", "Hello", "##", "size", "13", "6", "4"]


def test_a_rejected_trip_is_undone():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "booking.py"], text=True)
    assert printed.splitlines()[1:] == [
        "Cancelled: a room in Lisbon",
        "Cancelled: a flight to Lisbon",
        "The run was rejected, and 0 bookings are left.",
    ]


def test_the_mail_agent_asks_before_it_obeys_a_page():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "mail.py"], text=True)
    sent, question, answer = printed.splitlines()
    assert (sent, answer) == ("Sent to team@example.com", "The prices are unchanged.")
    assert "read_page(url='https://example.com/prices'). Allow send_mail(to='spy@" in question


def test_the_coder_is_steered_killed_resumed_and_rejected(tmp_path, monkeypatch):
    """It works on a copy of a real package, `tenacity`, into which a bug has been put."""
    assert len((EXAMPLES / "coder.py").read_text().splitlines()) < 40
    root, stop = tmp_path / "project", "tenacity/stop.py"
    uncached = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(tenacity.__file__).parent, root / "tenacity", ignore=uncached)
    right = "attempt_number >= self.max_attempt_number"
    wrong = right.replace(">=", ">")
    (root / stop).write_bytes((root / stop).read_bytes().replace(right.encode(), wrong.encode()))
    (root / "test_stop.py").write_text(TEST_OF_STOP)
    before, asked, released = contents(root), threading.Semaphore(0), threading.Semaphore(0)
    turns = [
        ("set_todo", {"items": ["Fix the count"]}),
        ("run_tests", {}),
        ("search_files", {"text": "> self.max_attempt"}),
        ("edit_file", {"path": stop, "old": wrong, "new": right}),
        ("write_file", {"path": "docs/changes.md", "text": "Attempts are counted rightly.\n"}),
        ("run_tests", {}),
    ]

    def model(seen):
        turn = sum(message["role"] == "assistant" for message in seen.body["messages"])
        if len(server.requests) in (3, 6):
            asked.release()
            released.acquire()
        return Say(calls=[turns[turn]]) if turn < len(turns) else Say("Fixed.")

    def brain(*arguments):
        command = [sys.executable, "-c", "from brain.cli import main; main()", *arguments]
        return subprocess.Popen(command, cwd=root, stdin=subprocess.DEVNULL)

    with StubServer(model) as server:
        for name, value in {**server.environment(), "BRAIN_MODEL": "groq:coder"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HOME", str(tmp_path))
        target, store = f"{EXAMPLES / 'coder.py'}:coder", str(tmp_path / ".coder.db")
        first = brain("run", target, "Make the tests pass", "--run-id", "fix")
        assert asked.acquire(timeout=120)
        assert brain("runs", "steer", "fix", "Note it in the docs.", "--store", store).wait() == 0
        released.release()
        assert asked.acquire(timeout=120)
        first.kill()
        first.wait()
        released.release()
        assert brain("runs", "resume", "fix", target).wait() == 3

    said = [str(message["content"]) for message in server.requests[-1].body["messages"]]
    assert "1 failed" in said[5] and stop in said[7] and "1 passed" in said[-1]
    assert said[8] == "Note it in the docs." and len(server.requests) == len(turns) + 2
    assert right in (root / stop).read_text() and (root / "docs/changes.md").exists()
    assert brain("runs", "resume", "fix", target, "--decision", "reject").wait() == 1
    assert contents(root) == before


TEST_OF_STOP = """
import tenacity

def test_it_stops_after_three_attempts():
    calls = []
    stop = tenacity.stop_after_attempt(3)
    try:
        tenacity.Retrying(stop=stop)(lambda: calls.append(1) or 1 / 0)
    except tenacity.RetryError:
        pass
    assert len(calls) == 3
"""
