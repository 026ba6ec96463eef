"""Write the sample index of the current format: `python tests/retrieval/samples/make.py`.

Run it once for each new format. A sample that is committed is never made again.
"""

import contextlib
import sqlite3
import tempfile
from pathlib import Path

from brain.retrieval import Index
from brain.retrieval._database import FORMAT


def topics(texts):
    groups = [("car", "automobile"), ("tea", "brew"), ("图书",)]
    return [[sum(word in text for word in group) for group in groups] for text in texts]


def make(path):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with Index("new.db", embedder=topics) as index:
            about = {"title": "Garage", "tags": ["a", "b"], "year": 2020}
            index.add(
                "# Parking\nThe car stays outside; see parkCar in C++.", id="car", metadata=about
            )
            index.add("图书馆周一关门。도서관은 닫습니다. ห้องสมุดปิด", id="library")
            index.add("Die Häuser sind alt. Книги. الكتاب. किताबें", id="houses")
            Path("guide.md").write_text("# Green\nSteep the tea briefly.", encoding="utf-8")
            index.add_files("guide.md")
        # A file's id is its absolute path, which must not be committed. VACUUM leaves no trace.
        with contextlib.closing(sqlite3.connect("new.db", isolation_level=None)) as db:
            query = "UPDATE documents SET id = ?, stamp = '' WHERE digest IS NOT NULL"
            db.execute(query, (b"/guide.md",))
            db.execute("VACUUM INTO ?", (str(path),))


if __name__ == "__main__":
    make(Path(__file__).resolve().with_name(f"index-{FORMAT}.db"))
