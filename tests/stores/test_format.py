import contextlib
import datetime
import shutil
import sqlite3
import stat
import sys

import pytest
from starlette.testclient import TestClient

from brain.errors import ConfigError, StoreError, StoreFormatError
from brain.patterns import HITL, Runner
from brain.serving import app
from brain.stores import open_store
from tests.stores.raw import dump, sql
from tests.stores.sample import RECEIPT, SAMPLES, Refund, background, runners


@pytest.fixture(params=sorted(SAMPLES.glob("runs-*.db")), ids=lambda path: path.stem)
def sample(request, store, tmp_path):
    """A released sample, as a file or copied row by row into PostgreSQL."""
    copy = str(shutil.copy(request.param, tmp_path / "sample.db"))
    if not store.startswith("postgresql"):
        return copy
    open_store(store).close()
    if sql(copy, "SELECT version FROM brain_formats WHERE name = 'runs'") < [(5,)]:
        sql(store, "ALTER TABLE brain_runs DROP needs; UPDATE brain_formats SET version = 4")
    for (table,) in sql(copy, "SELECT name FROM sqlite_master WHERE type = 'table'"):
        if table == "brain_formats":
            continue
        for row in sql(copy, f"SELECT * FROM {table}"):
            marks = ", ".join("?" * len(row))
            sql(store, f"INSERT INTO {table} OVERRIDING SYSTEM VALUE VALUES ({marks})", *row)
    return store


def test_a_released_store_opens_whole(sample):
    store = open_store(sample)
    assert [(run.id, run.status, run.usage.usd) for run in store.runs()[-4:]] == [
        ("done", "done", 1.0),
        ("waiting", "suspended", 0.5),
        ("stopped", "stopped", 0.5),
        ("crashed", "running", 0.0),
    ]
    done = store.load("done")
    first, stamped, *_ = done.children[0].children
    assert (done.value, stamped.answer[-12:]) == (Refund(5), "2026-12-01 😀")
    assert first.children[0].metadata["sources"][0]["text"] == "Refunds take 3 days."
    assert repr(first.children[1].exception) == "KeyError('order')"
    assert [e.get("by") or e["outcome"] for e in store.audit("done")] == ["admin", "ran"] * 2


def test_the_unfinished_runs_of_a_released_store_go_on(sample):
    paid = []
    made = runners(sample, paid)
    [question] = open_store(sample).load("waiting").pending
    assert made["waiting"].resume("waiting", answers={question["id"]: "approve"}).value == Refund(5)
    assert made["crashed"].resume("crashed").suspended
    assert made["crashed"].resume("crashed", "retry").answer == "paid"
    assert made["stopped"].resume("stopped").usage.model_calls == 5
    assert paid == [50, 7]


def test_a_worker_goes_on_with_the_runs_of_a_released_store(sample):
    runner = runners(sample, paid := [])["waiting"]
    runner.answer("waiting", {open_store(sample).load("waiting").waiting_for["id"]: "approve"})
    runner.work(until_idle=True)
    assert (runner.store.load("waiting").value, paid) == (Refund(5), [50])
    assert runner.store.load("crashed").stop_reason == "running"


def test_the_reviewers_inbox_has_what_a_released_store_needs_a_person_for(sample):
    served = app(Runner(str, store=sample), reviewer_token="boss")
    http = TestClient(served, "http://localhost", headers={"Authorization": "Bearer boss"})
    listed = http.get("/runs?needs=any&order=oldest").json()
    needs = {run["id"]: run["needs"] for run in listed["runs"]}
    assert needs == {"waiting": "question", "crashed": "outcome"}
    assert listed["counts"] == {"question": 1, "outcome": 1, "failure": 0}


def test_a_store_of_format_5_has_what_reviewers_did(tmp_path):
    store = open_store(shutil.copy(SAMPLES / "runs-5.db", tmp_path))
    [action] = store.audit("dismissed")
    assert (action["action"], action["by"], action["text"]) == ("dismiss", "admin", "By hand.")


@pytest.mark.parametrize("version", [4, 5])
def test_a_store_since_format_4_has_its_queue_and_inbox(tmp_path, clock, version):
    clock.move_to(datetime.datetime(2028, 1, 1))  # after it was made, whatever this machine says
    orders = background(shutil.copy(SAMPLES / f"runs-{version}.db", tmp_path))
    assert orders.store.due() == ["woken", "queued"]
    orders.work(until_idle=True)
    assert orders.store.load("woken").answer == "x 1 Refund(amount=2)"
    assert orders.store.load("queued").suspended
    assert orders.store.erase(tags={"user": "ada"}) == 2


def test_postgresql_of_format_3_gains_the_queue_with_its_first_write(postgres):
    runner = Runner(HITL(), store=(store := postgres.new_database()))
    question = runner.run("x", run_id="r").waiting_for
    columns = "runner", "aside", "why", "mail", "crashes", "steps", "due", "needs"
    sql(store, f"ALTER TABLE brain_runs {', '.join(f'DROP {name}' for name in columns)}")
    sql(store, "DROP TABLE brain_inbox, brain_uses; UPDATE brain_formats SET version = 3")
    runner.store = open_store(store)
    assert (runner.store.due(), runner.check(), runner.store.runs()[0].pending) == (
        [],
        [],
        [question],
    )
    assert sql(store, "SELECT version FROM brain_formats") == [(3,)]
    runner.answer("r", {question["id"]: "approve"})
    runner.work(until_idle=True)
    assert runner.store.load("r").ok


def test_a_store_of_format_2_has_its_attachments(tmp_path):
    store = open_store(shutil.copy(SAMPLES / "runs-2.db", tmp_path))
    assert store.load("waiting").waiting_for["attachments"] == [RECEIPT]


def test_a_store_of_format_1_is_upgraded_by_a_write_and_not_by_a_read(tmp_path):
    store = str(shutil.copy(SAMPLES / "runs-1.db", tmp_path))
    before = open_store(store).load("done").to_dict()
    assert sql(store, "SELECT * FROM brain_formats") == [("runs", 1)]
    Runner(str.upper, store=store).run(["x", RECEIPT])
    assert sql(store, "SELECT * FROM brain_formats") == [("runs", 5)]
    assert open_store(store).load("done").to_dict() == before


def test_a_newer_format_is_refused_with_nothing_written(store):
    Runner(str.upper, store=store).run("x")
    sql(store, "UPDATE brain_formats SET version = version + 1")
    before = dump(store)
    for use in (lambda: open_store(store), lambda: Runner(str.upper, store=store).run("x")):
        with pytest.raises(StoreFormatError, match=r"version 6.*Upgrade"):
            use()
    assert dump(store) == before


def another_database(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE runs (id)")


@pytest.mark.parametrize(
    "make", [another_database, lambda p: p.write_text("my notes"), lambda p: p.write_text("\n")]
)
def test_a_file_that_is_no_store_is_refused_and_left_alone(tmp_path, make):
    make(path := tmp_path / "other.db")
    before = path.read_bytes()
    with pytest.raises(StoreFormatError, match=r"other\.db is not a store"):
        Runner(str.upper, store=path).run("x")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_a_new_file_is_its_owners_alone(tmp_path):
    runner = Runner(str.upper, store=f"sqlite:///{tmp_path}/runs.db")
    runner.run("x")
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600] * 3


def test_a_wrong_place_is_explained(tmp_path):
    for place, message in [
        ("mysql://host/db", "is no store. Give the path"),
        (tmp_path, "not a store"),
        (tmp_path / "missing" / "runs.db", "Create that first"),
        (3, "a path or a URL"),
    ]:
        with pytest.raises(ConfigError, match=message):
            open_store(place)


def test_a_wrong_database_is_named_without_its_password(postgres):
    with pytest.raises(StoreError, match="/nowhere") as caught:
        open_store(postgres.new_database().replace("/postgres?", "/nowhere?"))
    assert postgres.password not in str(caught.value)
