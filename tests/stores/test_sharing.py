"""One database under forks, Ctrl-C, and deletes beside other work."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import signal
import sqlite3
import sys
import threading

import pytest

from brain.errors import BrainError, StoreError, UnknownRunError
from brain.evals import run_batch
from brain.memory import Conversation
from brain.patterns import HITL, Agent, PatternChain, Runner
from brain.retrieval import Index
from brain.stores import open_store
from tests.parts import Do, echo_model
from tests.stores.raw import forked, needs_fork, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


class Runs:
    def __init__(self, place):
        self.store = open_store(place)
        self.close = self.store.close

    def add(self, name):
        assert Runner(Do(str.upper), store=self.store).run(name, run_id=name).ok

    def names(self):
        return {run.id for run in self.store.runs()}


class Turns:
    def __init__(self, place):
        self.place, self.memory = place, Conversation(place, id="c")

    def add(self, name):
        assert Agent(model=echo_model(), memory=self.memory).run(name).ok

    def names(self):
        return {message.text for message in self.memory.messages if message.role == "user"}

    def close(self):
        self.memory = Conversation(self.place, id="c")


class Documents:
    def __init__(self, place):
        self.index = Index(place)
        self.close = self.index.close

    def add(self, name):
        self.index.add("tea", id=name)

    def names(self):
        return {hit.id for hit in self.index.search("tea", 100)}


@pytest.fixture(params=[Runs, Turns, Documents])
def kind(request):
    return request.param


@contextlib.contextmanager
def at_point(number, action, only=lambda frame, function: True):
    """Do `action` at the nth place where Python could run a signal handler. Says if it did."""
    places, reached = itertools.count(), []

    def profile(frame, event, function):
        if event in ("call", "c_return") and only(frame, function) and next(places) == number:
            reached.append(True)
            action()

    sys.setprofile(profile)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def in_thread(work):
    done = []
    (thread := threading.Thread(target=lambda: done.append(work()), daemon=True)).start()
    thread.join(30)
    assert done, "it failed, or waits for a lock"
    return done[0]


def statement(frame, function):
    return getattr(function, "__name__", "") == "execute"


@needs_fork
def test_a_child_loses_nothing_when_its_parent_closes(kind, tmp_path):
    def child():
        data.add("early")
        turns.wait(30), turns.wait(30)
        data.add("late")

    place, turns = tmp_path / "data.db", multiprocessing.get_context("fork").Barrier(2)
    data, twin = kind(place), kind(place)
    data.add("before"), twin.names()
    with forked(child):
        turns.wait(30)
        data.close(), twin.close()
        turns.wait(30)
    assert kind(place).names() == {"before", "early", "late"}


@needs_fork
def test_a_daemon_goes_on_after_the_process_that_forked_it_has_gone(store):
    def daemonize():
        runs.add("middle")
        if os.fork() == 0:
            try:
                runs.add("early")
                turns.wait(30), turns.wait(30)
                runs.add("late")
                turns.wait(30)
            finally:
                os._exit(0)

    runs, turns = Runs(store), multiprocessing.get_context("fork").Barrier(2)
    if (middle := os.fork()) == 0:
        try:
            daemonize()
        finally:
            os._exit(0)
    os.waitpid(middle, 0), turns.wait(30)
    runs.close()
    turns.wait(30), turns.wait(30)
    assert runs.names() == {"middle", "early", "late"}


@needs_fork
@pytest.mark.parametrize(
    "kind, file", [(Runs, "a.db"), (Turns, "a.db"), (Documents, "a.db"), (Documents, None)]
)
def test_a_fork_while_another_thread_writes(kind, file, tmp_path):
    def write():
        while not done.is_set():
            data.add(f"thread {next(numbers)}")

    data, done, numbers = kind(file and tmp_path / file), threading.Event(), itertools.count()
    (writer := threading.Thread(target=write)).start()
    try:
        for number in range(10):
            with forked(lambda: data.add(f"child {number}")):  # noqa: B023
                pass
        assert writer.is_alive()
    finally:
        done.set(), writer.join()


def refused_in_child(fork, work):
    if (child := fork()) == 0:
        try:
            work()
        except BrainError as error:
            os._exit(0 if "Close it before the fork" in str(error) else 2)
        finally:
            os._exit(1)
    return {0: True, 1: False}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


@needs_fork
@pytest.mark.parametrize("kind", [Runs, Documents])
def test_a_file_left_open_by_a_fork_in_c_is_refused(kind, tmp_path):
    fork, place = ctypes.PyDLL(None).fork, tmp_path / "data.db"
    data = kind(place)
    assert refused_in_child(fork, lambda: data.add("same object"))
    assert refused_in_child(fork, lambda: kind(place).add("same file"))
    data.add("parent")
    data.close()
    assert not refused_in_child(fork, lambda: kind(place).add("child"))
    assert kind(place).names() == {"parent", "child"}


@needs_fork
def test_postgres_is_safe_after_a_fork_in_c(postgres):
    runs = Runs(postgres.new_database())
    assert not refused_in_child(ctypes.PyDLL(None).fork, lambda: (runs.add("child"), runs.close()))
    assert runs.names() == {"child"}


@needs_fork
def test_a_fork_in_the_middle_of_a_write_leaves_the_write_to_the_parent(tmp_path):
    def handler(*_):
        refused.append(refused_in_child(os.fork, lambda: data.add("child")))

    data, refused = Documents(tmp_path / "data.db"), []
    data.add("first")
    before = signal.signal(signal.SIGUSR1, handler)
    with at_point(3, lambda: signal.raise_signal(signal.SIGUSR1), statement):
        data.add("parent")
    signal.signal(signal.SIGUSR1, before)
    assert refused == [True] and data.names() == {"first", "parent"}


def interrupts(work, only=lambda frame, function: True):
    """Interrupt `work` at each point in turn. The error is kept meanwhile, as a notebook does."""

    def ctrl_c():
        raise KeyboardInterrupt

    for number in itertools.count():
        try:
            with at_point(number, ctrl_c, only) as reached:
                work()
        except KeyboardInterrupt:
            yield
        if not reached:
            assert number > 10
            return


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_leaves_a_store_usable(store):
    def work():
        runs.close()
        runs.store.delete("victim")

    def ours(frame, function):
        return frame.f_globals["__name__"].startswith("brain.")

    runs, other = Runs(store), Runs(store)
    runs.add("victim")
    for _ in interrupts(work, ours):
        in_thread(lambda: other.store.prune(0))
        in_thread(lambda: runs.add("victim"))
    assert sql(store, "SELECT count(*) FROM brain_entries") == [(0,)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("file", ["index.db", None])
def test_ctrl_c_anywhere_leaves_an_index_whole(file, tmp_path):
    index = Index(file and tmp_path / file)
    index.add("tea", id="a")
    for _ in interrupts(lambda: (index.add("tea", id="a"), index.search("tea"))):
        assert len(in_thread(lambda: index.search("tea"))) == 1
        if file:
            assert sql(str(tmp_path / file), "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]


@pytest.mark.parametrize("move", ["delete", "cancel", "load", "audit", "runs", "resume"])
def test_a_run_that_takes_a_deleted_ones_place_is_not_mistaken_for_it(store, move):
    def swap():
        with contextlib.suppress(UnknownRunError):
            other.store.delete("old")
        other.resume(other.run("new", run_id="new"), "approve")

    def between_statements(frame, function):
        return function is None and frame.f_code.co_name in ("query", "change", "transaction")

    runner, other = (Runner(PatternChain([HITL(), HITL()]), store=store) for _ in range(2))
    moves = {"runs": lambda _: runner.store.runs(), "resume": runner.resume}
    for number in itertools.count():
        runner.run("old", run_id="old")
        seen = None
        unknown = contextlib.suppress(UnknownRunError)
        with at_point(number, swap, between_statements) as reached, unknown:
            seen = (moves.get(move) or getattr(runner.store, move))("old")
        if not reached:
            break
        for run in seen if move == "runs" else []:
            assert [question["draft"] for question in run.pending] == [run.id]
        assert move != "audit" or not seen
        if move in ("load", "resume") and seen:
            assert "new" not in [question["draft"] for question in seen.pending]
        assert [(run.id, run.status) for run in other.store.runs()] == [("new", "suspended")]
        other.store.delete("new")
    assert number > 0


def test_no_statement_needs_what_sqlite_gained_in_3_35(tmp_path, monkeypatch):
    def connect(*arguments, **options):
        (db := real(*arguments, **options)).set_trace_callback(sent.append)
        return db

    real, sent = sqlite3.connect, []
    monkeypatch.setattr(sqlite3, "connect", connect)
    run_batch(Do(str.upper), ["a", "a"], store=tmp_path / "runs.db")
    assert open_store(tmp_path / "runs.db").prune(0) == 2
    assert sent and not [s for s in sent if "RETURNING" in s or "CONFLICT DO UPDATE" in s]


def test_an_older_sqlite_is_told_the_version_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 24, 0))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.25"):
        open_store(tmp_path / "runs.db")
    with pytest.raises(BrainError, match=r"needs SQLite 3\.25"):
        Index()
