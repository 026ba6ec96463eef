"""`brain work`, and `brain runs start`, `send`, `steer`, `check` and `erase`."""

import sys

import pytest
from click.testing import CliRunner

from brain.cli import main
from brain.stores import open_store

APP = """
from brain.patterns import *

def paid(task):
    return f"{task}: {wait_for('paid')!r} from {current_run().context['user']}"

def context_of(run):
    return {"user": run.tags["user"]}

tags = lambda context: {"user": context["user"]}
orders = Runner(paid, store="runs.db", name="orders", tags=tags)
other = Runner(str.upper, store="runs.db", name="orders", tags=tags)
"""
ADA, CONTEXT_OF = ("--context", '{"user": "ada"}'), ("--context", "shop.py:context_of")
STORE = "--store", "runs.db"


@pytest.fixture
def brain(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def call(*arguments, exits=0):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == exits, result.output
        return result.output

    yield call
    sys.modules.pop("shop", None)


@pytest.mark.parametrize(
    ("value", "seen"), [('{"a": 1}', "{'a': 1}"), ("-5", "-5"), ("007", "'007'")]
)
def test_a_run_is_started_worked_on_woken_and_erased(brain, value, seen):
    assert brain("runs", "start", "shop.py:orders", "Order", "--run-id", "7", *ADA) == "7\n"
    brain("work", "shop.py:orders", "--until-idle", *CONTEXT_OF)
    assert "Waiting for the event 'paid'" in brain("runs", "show", "7", *STORE)
    brain("runs", "send", "7", "paid", value, *STORE)
    brain("work", "shop.py:orders", "--until-idle", *CONTEXT_OF)
    assert open_store("runs.db").load("7").answer == f"Order: {seen} from ada"
    assert brain("runs", "erase", "--tag", "user=ada", *STORE) == "Erased 1 run.\n"


def test_commands_that_resume_take_a_context(brain):
    assert "stored as run 7" in brain("run", "shop.py:orders", "x", "--run-id", "7", *ADA, exits=3)
    brain("runs", "send", "7", "paid", "1", *STORE)
    bob = "--context", '{"user": "bob"}'
    assert "from bob" in brain("runs", "resume", "7", "shop.py:orders", "-q", *bob)
    fork = "runs", "fork", "7", "shop.py:orders", "--at", "2", "--new-id", "8"
    brain(*fork, *STORE, *CONTEXT_OF, exits=3)
    assert [run.tags for run in open_store("runs.db").runs()] == [{"user": "ada"}] * 2


def test_check_fails_if_a_run_would_be_stranded(brain):
    assert "There is no store" in brain("runs", "check", "shop.py:orders", exits=2)
    brain("run", "shop.py:orders", "x", "--run-id", "7", *ADA, exits=3)
    assert "fits every" in brain("runs", "check", "shop.py:orders", *CONTEXT_OF)
    assert brain("runs", "check", "shop.py:other", exits=1).startswith("7\tThe code has changed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["work", "writer"], "Give --store"),
        (["work", "shop.py:orders", "--store", "rnus.db"], "no store at rnus.db"),
        (["runs", "start", "shop.py:orders", "x", "--at", "noon"], "is no time"),
        (["runs", "start", "shop.py:orders", "x", *CONTEXT_OF], "as JSON"),
        (["runs", "send", "9", "paid", *STORE], "no run '9'"),
        (["runs", "send", "9", "paid", "{a: 1}", *STORE], "not JSON"),
        (["runs", "erase", "--tag", "ada", *STORE], "NAME=VALUE"),
    ],
)
def test_wrong_usage_is_explained(brain, arguments, message):
    open_store("runs.db")
    assert message in brain(*arguments, exits=2)


def test_a_stored_run_is_steered_until_it_is_over(brain):
    brain("runs", "start", "shop.py:other", "Order", "--run-id", "7", *ADA)
    brain("runs", "steer", "7", "By air", *STORE)
    assert "TEXT is empty" in brain("runs", "steer", "7", " ", *STORE, exits=2)
    assert "'8'" in brain("runs", "steer", "8", "By air", *STORE, exits=2)
    assert "No agent has read: By air" in brain("runs", "resume", "7", "shop.py:other", *ADA)
    assert "is over" in brain("runs", "steer", "7", "By sea", *STORE, exits=2)


def test_a_run_is_listed_as_set_aside_and_can_be_cancelled(brain):
    brain("run", "shop.py:orders", "x", "--run-id", "7", *ADA, exits=3)
    brain("runs", "send", "7", "paid", "1", *STORE)
    brain("work", "shop.py:other", "--until-idle", *CONTEXT_OF)
    assert "set aside" in brain("runs", "list", *STORE)
    assert brain("runs", "cancel", "7", *STORE) == "Cancelled 7.\n"
    assert [run.status for run in open_store("runs.db").runs()] == ["cancelled"]
    assert "set aside" not in brain("runs", "list", *STORE)
    brain("runs", "cancel", "8", *STORE, exits=2)
    brain("run", "shop.py:other", "x", "--run-id", "8", *ADA)
    assert "already ended as done" in brain("runs", "cancel", "8", *STORE, exits=2)
