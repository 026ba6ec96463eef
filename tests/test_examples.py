import subprocess
import sys
from pathlib import Path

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
