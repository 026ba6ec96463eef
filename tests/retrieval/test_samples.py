import runpy
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from brain.retrieval import Index

SAMPLES = Path(__file__).with_name("samples")
SCRIPT = runpy.run_path(str(SAMPLES / "make.py"))


@pytest.mark.parametrize("version", range(1, SCRIPT["FORMAT"] + 1))
def test_an_index_of_every_format_can_be_searched_and_changed(tmp_path, version):
    path = shutil.copy(SAMPLES / f"index-{version}.db", tmp_path)
    with Index(path, embedder=SCRIPT["topics"]) as index:
        (hit,) = index.search("automobile", where={"tags": "a", "year": 2020})
        assert (hit.id, hit.metadata["heading"]) == ("car", "Parking")
        assert index.search("steeping")[0].source == "guide.md"
        assert [index.search(query)[0].id for query in ("周一", "Haus")] == ["library", "houses"]
        index.add("A bicycle.", id="car")
        assert (len(index), index.search("automobile")) == (4, [])


def test_what_is_stored_does_not_change_without_a_new_format(tmp_path):
    def stored(path):
        tables = ("settings", "passages", "labels", "vectors", "words")
        with closing(sqlite3.connect(path)) as db:
            columns = [
                db.execute(f"PRAGMA table_info({t})").fetchall() for t in (*tables, "documents")
            ]
            return columns, [db.execute(f"SELECT * FROM {table}").fetchall() for table in tables]

    SCRIPT["make"](tmp_path / "now.db")
    sample = shutil.copy(SAMPLES / f"index-{SCRIPT['FORMAT']}.db", tmp_path)
    assert stored(tmp_path / "now.db") == stored(sample)
