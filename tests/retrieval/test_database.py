import multiprocessing
import os
import pickle
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from brain.errors import ConfigError
from brain.retrieval import Index


def execute(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)


def newer_index(path):
    Index(path).close()
    execute(path, "PRAGMA user_version = 99")


def test_a_file_keeps_its_documents_wherever_the_program_goes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Index("my index#%41.db") as index:
        monkeypatch.chdir(tmp_path.parent)
        pickle.loads(pickle.dumps(index)).add("Tea.", id="a")
    with Index(tmp_path / "my index#%41.db") as index:
        assert index.search("tea")[0].id == "a"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("My notes.\n" * 100), "not an index"),
        (lambda path: path.write_text("x"), "not an index"),
        (lambda path: execute(path, "CREATE TABLE mine (x)"), "not an index"),
        (newer_index, "format 99.*Upgrade"),
    ],
)
def test_another_file_is_refused_and_left_as_it_was(tmp_path, make, message):
    make(path := tmp_path / "file")
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=message):
        Index(path)
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["file"]


def test_a_file_that_was_cut_short_is_called_damaged(tmp_path):
    Index(path := tmp_path / "i.db").close()
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ConfigError, match="damaged"):
        Index(path)


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(ConfigError, match=r"does not exist\. Create it"):
        Index(tmp_path / "missing" / "i.db")
    with pytest.raises(ConfigError, match="add_files"):
        Index(tmp_path)


def test_a_copy_does_not_turn_a_missing_file_into_an_empty_index(tmp_path):
    with Index(tmp_path / "i.db") as index:
        saved = pickle.dumps(index)
    (tmp_path / "i.db").unlink()
    with pytest.raises(ConfigError, match="is not here"):
        pickle.loads(saved)


def test_a_closed_index_says_so(index):
    index.close()
    with pytest.raises(ConfigError, match="closed"):
        index.search("tea")


@pytest.mark.skipif(os.name == "nt" or os.geteuid() == 0, reason="needs file permissions to hold")
def test_an_index_in_a_read_only_folder_can_be_searched(tmp_path):
    with Index(tmp_path / "i.db") as index:
        index.add("Tea.")
    tmp_path.chmod(0o555)
    try:
        with Index(tmp_path / "i.db") as index:
            assert len(index.search("tea")) == 1
            with pytest.raises(ConfigError, match="permissions"):
                index.add("More.")
    finally:
        tmp_path.chmod(0o755)


@pytest.mark.parametrize("in_file", [False, True])
def test_threads_never_see_half_a_document(tmp_path, in_file):
    def work(n):
        index.add(f"# A\nshared {n}\n# B\nshared {n}", id="shared")
        index.add(f"own{n}")
        first, second = index.search("shared")
        return first.text == second.text and len(index.search(f"own{n}")) == 1

    with Index(tmp_path / "i.db" if in_file else None) as index, ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(200)))
        assert len(index) == 201


def test_processes_create_and_fill_one_file_at_once(tmp_path):
    code = """if True:
        import sys
        from brain.retrieval import Index
        Index().close()
        print(flush=True), sys.stdin.read()
        with Index(sys.argv[1]) as index:
            for n in range(40):
                assert index.search(index.add(f"{sys.argv[2]}x{n}", id=f"{sys.argv[2]}x{n}"))
    """
    command, pipe = [sys.executable, "-c", code, str(tmp_path / "i.db")], subprocess.PIPE
    children = [subprocess.Popen([*command, name], stdin=pipe, stdout=pipe) for name in "abcd"]
    for child in children:
        child.stdout.readline()
        child.stdout.close()
    for child in children:
        child.stdin.close()
    assert [child.wait() for child in children] == [0] * 4
    with Index(tmp_path / "i.db") as index:
        assert len(index) == 160


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_a_forked_child_can_write_after_its_parent_has_closed(tmp_path):
    def child():
        closed.wait()
        index.add("From the child.")

    context = multiprocessing.get_context("fork")
    closed = context.Event()
    with Index(tmp_path / "i.db") as index:
        index.add("Before.")
        (process := context.Process(target=child)).start()
        index.add("After.")
    closed.set()
    process.join()
    with Index(tmp_path / "i.db") as index:
        assert len(index) == 3
