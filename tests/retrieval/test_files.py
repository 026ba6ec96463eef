import hashlib
import io
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from brain.errors import ConfigError
from brain.retrieval import Index

posix = pytest.mark.skipif(os.name == "nt", reason="needs links and pipes")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def sources(index, query="tea", **options):
    return sorted(hit.source for hit in index.search(query, 100, **options))


def test_a_folder_a_file_and_a_list_are_all_added(index):
    write({"d/a.md": "tea", "d/sub/b.txt": "tea", "c.odd": "tea", "e/README": "tea"})
    assert index.add_files("d").added == ["d/a.md", "d/sub/b.txt"]
    report = index.add_files([Path("c.odd"), "e", "d/a.md", "e/README"])
    assert (report.added, report.unchanged) == (["c.odd", "e/README"], ["d/a.md"])
    assert sources(index) == ["c.odd", "d/a.md", "d/sub/b.txt", "e/README"]


def test_a_missing_folder_is_an_error_before_anything_changes(index):
    write({"d/a.md": "tea", "b.md": "tea"})
    index.add_files("d")
    shutil.rmtree("d")
    with pytest.raises(ConfigError, match=r"no file or folder 'd'\. Check the path"):
        index.add_files(["b.md", "d"])
    assert sources(index) == ["d/a.md"]


def test_what_is_hidden_or_not_a_document_is_passed_over():
    hidden = [".git/a.md", ".env", "~$a.docx", "node_modules/a.js", "env/pyvenv.cfg", "env/a.py"]
    write({f".notes/{name}": "tea" for name in [*hidden, "a.md"]})
    with Index(".notes/index.db") as index:
        report = index.add_files(".notes")
    assert (report.added, report.unreadable) == ([".notes/a.md"], {})


def test_unreadable_files_are_named_and_the_rest_go_on(index, caplog):
    write({"d/a.pdf": "no", "d/b.docx": "no", "d/c.txt": "\0\1\2\3" * 9, "d/k.pem": "tea"})
    write({"d/n.ipynb": "{", "d/z.md": "tea"})
    report = index.add_files("d")
    assert report.added == sources(index) == ["d/z.md"]
    assert list(report.unreadable) == ["d/a.pdf", "d/b.docx", "d/c.txt", "d/k.pem", "d/n.ipynb"]
    assert report.unreadable["d/c.txt"] == "it is binary, not text"
    assert all(name in caplog.text for name in report.unreadable)


def test_a_file_over_the_limit_is_refused_by_name_of_the_limit(index):
    write({"a.txt": "tea " * 100})
    assert "max_bytes=399" in index.add_files("a.txt", max_bytes=399).unreadable["a.txt"]
    assert index.add_files("a.txt", max_bytes=400).added == ["a.txt"]


def test_adding_again_reads_only_what_changed_and_drops_what_is_gone(index, monkeypatch):
    write({"d/same.md": "tea", "d/edit.md": "tea", "d/sub/gone.md": "tea", "d2/other.md": "tea"})
    index.add_files(["d", "d2"])
    index.add("tea", id=Path("d/mine").resolve().as_posix(), metadata={"source": "mine"})
    write({"d/edit.md": "gin", "d/new.md": "tea"})
    shutil.rmtree("d/sub")
    shutil.rmtree("d2")
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    report = index.add_files("d")
    assert read == ["edit.md", "new.md"]
    assert (report.added, report.unchanged) == (["d/edit.md", "d/new.md"], ["d/same.md"])
    assert report.removed == ["d/sub/gone.md"]
    assert sources(index) == ["d/new.md", "d/same.md", "d2/other.md", "mine"]


def test_after_one_paragraph_changed_all_chunks_are_found_and_none_twice(index):
    paragraphs = [f"Topic{n} is tea. " + "It goes on. " * 50 + "End." for n in range(8)]
    write({"a.md": "\n\n".join(paragraphs)})
    index.add_files(".")
    paragraphs[3] = paragraphs[3].replace("Topic3", "Changed")
    write({"a.md": "\n\n".join(paragraphs)})
    index.add_files(Path.cwd())
    assert sorted(hit.text for hit in index.search("tea", 100)) == sorted(paragraphs)


def test_a_touched_file_is_unchanged_but_new_metadata_is_a_change(index):
    write({"a.md": "tea"})
    index.add_files(".")
    os.utime("a.md", (1, 1))
    assert index.add_files(".").unchanged == ["a.md"]
    assert index.add_files(".", metadata={"team": "x"}).added == ["a.md"]
    assert sources(index, where={"team": "x"}) == ["a.md"]


@pytest.mark.parametrize("given", [".", "a.md"])
@pytest.mark.parametrize("new", ["\0\1\2\3", "gin!", "much more gin"])
def test_a_file_replaced_by_one_that_cannot_be_read_is_dropped(index, given, new):
    write({"a.md": "tea!"})
    index.add_files(given)
    write({"a.md": new})
    report = index.add_files(given, max_bytes=3 if "gin" in new else 4)
    assert report.unreadable["a.md"].endswith("; its earlier text is dropped")
    assert (report.removed, len(index)) == (["a.md"], 0)


def test_an_unchanged_file_outlasts_a_lower_limit(index):
    write({"a.md": "tea"})
    index.add_files(".")
    os.utime("a.md", (1, 1))
    report = index.add_files(".", max_bytes=2)
    assert report.unreadable["a.md"].endswith("to read it; its earlier text is kept")
    assert (report.removed, sources(index)) == ([], ["a.md"])


@pytest.mark.parametrize(
    ("method", "text", "left"), [("open", "", 1), ("stat", "", 1), ("open", "green tea", 0)]
)
def test_a_file_that_is_out_of_reach_stays_unless_it_has_changed(
    index, monkeypatch, method, text, left
):
    def denied(path, *args, **options):
        if path.name == "a.md":
            raise PermissionError(13, "Permission denied")
        return allowed(path, *args, **options)

    write({"d/a.md": "tea"})
    index.add_files("d")
    write({"d/a.md": text} if text else {})
    os.chmod("d/a.md", 0o600)
    allowed = getattr(Path, method)
    monkeypatch.setattr(Path, method, denied)
    assert index.add_files("d", metadata={"a": 1}).unreadable["d/a.md"].startswith("Permission")
    assert len(index) == left


@posix
def test_a_file_whose_link_broke_is_dropped(index):
    write({"a.md": "tea", "d/b.md": "gin"})
    os.symlink("../a.md", "d/link.md")
    index.add_files("d")
    os.remove("a.md")
    report = index.add_files("d")
    assert report.unreadable["d/link.md"].endswith("is dropped")
    assert (report.removed, sources(index)) == (["d/link.md"], [])


def test_a_file_that_was_added_by_name_is_kept_up_to_date_with_its_folder(index):
    write({"a.odd": "gin"})
    index.add_files("a.odd")
    write({"a.odd": "green tea"})
    assert index.add_files(".").added == sources(index) == ["a.odd"]


def test_what_is_left_out_is_reported_each_time_with_one_warning(index, caplog):
    write({"a.eml": "Subject: Tea\nContent-Type: image/png; name=cup.png\n\nx"})
    first, second = index.add_files("."), index.add_files(".")
    os.utime("a.eml", (1, 1))
    assert first.partial == second.partial == index.add_files(".").partial
    assert "cup.png" in second.partial["a.eml"]
    assert caplog.text.count("Read only in part") == 1


@pytest.mark.parametrize("stop", ["os._exit(3)", "raise KeyboardInterrupt"])
def test_an_add_stopped_in_mid_write_leaves_every_file_whole(stop):
    write({f"d/{name}.md": "# A\nold\n# B\nold" for name in "abc"})
    with Index("i.db") as index:
        index.add_files("d")
    write({f"d/{name}.md": "# A\nnewer\n# B\nnewer" for name in "abc"})
    code = f"""if True:
        import os
        from brain.retrieval import Index, _documents
        write = _documents.write
        def stopping(db, document, *rest):
            write(db, document, *rest)
            if document.source == "d/b.md":
                {stop}
        _documents.write = stopping
        Index("i.db").add_files("d")
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode
    with Index("i.db") as index:
        assert sources(index, "newer") == ["d/a.md"] * 2
        assert sources(index, "old") == ["d/b.md"] * 2 + ["d/c.md"] * 2
        assert index.add_files("d").added == ["d/b.md", "d/c.md"]


@posix
def test_links_are_followed_once_and_pipes_are_not_opened(index):
    write({"d/sub/z.md": "tea", "shelf/b.md": "tea", "beside.md": "tea"})
    links = {"loop": ".", "up": "..", "a.md": "sub/z.md", "out": "../shelf", "self.md": "self.md"}
    for name, target in {**links, "broken.md": "nowhere"}.items():
        os.symlink(target, f"d/{name}")
    os.mkfifo("d/pipe.txt")
    report = index.add_files("d")
    assert sources(index) == ["d/out/b.md", "d/sub/z.md"]
    assert list(report.unreadable) == ["d/broken.md", "d/pipe.txt", "d/self.md"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_unicode_is_added_and_dropped(index):
    write({"caf\udce9.md": "tea"})
    assert index.add_files(".").added == sources(index) == ["caf\ufffd.md"]
    os.remove("caf\udce9.md")
    assert index.add_files(".").removed == ["caf\ufffd.md"]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_at_a_terminal(index, monkeypatch, terminal):
    write({"a.md": "tea"})
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    index.add_files(".")
    assert ("Indexing" in screen.getvalue()) == terminal


def test_files_keep_their_metadata_until_other_is_given(index):
    write({"d/hr/a.md": "tea", "d/hr/b.md": "---\ntitle: Old\n---\ntea", "d/c.md": "tea"})
    index.add_files("d/hr", metadata={"team": "hr"})
    write({"d/hr/b.md": "---\ntitle: New\n---\ntea"})
    assert index.add_files("d").unchanged == ["d/hr/a.md"]
    assert sources(index, where={"team": "hr"}) == ["d/hr/a.md", "d/hr/b.md"]
    assert sources(index, where={"title": "New"}) == ["d/hr/b.md"]
    assert index.add_files("d", metadata={}).added == ["d/hr/a.md", "d/hr/b.md"]
    assert all("team" not in hit.metadata for hit in index.search("tea"))


def test_a_title_that_was_given_outlasts_an_edit(index):
    write({"a.md": "tea"})
    index.add_files(".", metadata={"title": "Mine"})
    write({"a.md": "---\ntitle: Its own\n---\ngin"})
    index.add_files(".")
    assert index.search("gin")[0].metadata == {"title": "Mine"}


def test_metadata_may_be_a_function_of_the_path(index):
    write({"d/hr/a.md": "tea", "d/law/b.md": "tea"})
    for changed in (2, 0):
        report = index.add_files("d", metadata=lambda path: {"team": path.parts[1]})
        assert len(report.added) == changed
    assert sources(index, where={"team": "law"}) == ["d/law/b.md"]
    with pytest.raises(ZeroDivisionError):  # the caller's mistake, not a damaged file
        index.add_files("d", metadata=lambda path: 1 / 0)
    with pytest.raises(TypeError, match="metadata must be a dict"):
        index.add_files("d", metadata=lambda path: path.name)


def as_stored_by(release, texts):
    """Make i.db hold the files as that release stored them, with the texts that it read."""
    write(dict.fromkeys(texts, "tea"))
    read = {Path(name).suffix: lambda path: texts[path.name][1] for name in texts}
    with Index("i.db") as index:
        index.add_files(".", metadata={"team": "hr"}, read=read)
    write({name: content for name, (content, _) in texts.items()})
    given = b'{"team": "hr"}'
    settings = hashlib.sha256(given).hexdigest() + {"0.1": "", "0.2": " 3"}[release]
    with closing(sqlite3.connect("i.db")) as db, db:
        for file in map(Path, texts):
            status = file.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {settings}"
            hashed = (given if release == "0.1" else settings.encode()) + file.read_bytes()
            query = "UPDATE documents SET stamp = ?, digest = ? WHERE source = ?"
            db.execute(query, (stamp, hashlib.sha256(hashed).hexdigest(), file.name))


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_what_an_older_release_misread_is_read_again_or_dropped(release):
    misread = {"a.html": ("10<sup>-4</sup> tea", "10-4 tea"), "c.txt": ("%!PS tea", "%!PS tea")}
    as_stored_by(release, {**misread, "b.md": ("tea", "tea")})
    with Index("i.db") as index:
        assert sources(index) == ["a.html", "b.md", "c.txt"]
        report = index.add_files(".")
        assert (report.added, report.unchanged, report.removed) == (["a.html"], ["b.md"], ["c.txt"])
        assert {hit.text for hit in index.search("tea", where={"team": "hr"})} == {
            "10⁻⁴ tea",
            "tea",
        }
        assert index.add_files(".").added == []


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_an_upgrade_without_the_extra_keeps_the_unchanged_files(release, monkeypatch):
    as_stored_by(release, dict.fromkeys(["a.rtf", "b.rtf"], (r"{\rtf1 tea}", "tea")))
    os.utime("a.rtf", (1, 1))
    write({"b.rtf": r"{\rtf1 gin}"})
    monkeypatch.setitem(sys.modules, "anydoc", None)
    with Index("i.db") as index:
        report = index.add_files(".")
        assert "`docs` extra" in report.unreadable["a.rtf"]
        assert (report.removed, sources(index)) == (["b.rtf"], ["a.rtf"])


@pytest.mark.parametrize("error", ["OSError('no library')", "AttributeError('max_bytes')"])
def test_a_library_that_fails_to_load_keeps_the_unchanged_files(error, monkeypatch):
    as_stored_by("0.2", {"a.rtf": (r"{\rtf1 tea}", "tea")})
    write({"lib/anydoc.py": f"raise {error}"})
    monkeypatch.delitem(sys.modules, "anydoc", raising=False)
    monkeypatch.syspath_prepend(Path("lib").resolve())
    with Index("i.db") as index:
        assert index.add_files("a.rtf").unreadable["a.rtf"].endswith("is kept")
        assert sources(index) == ["a.rtf"]


@pytest.mark.parametrize("given", ["d", ".", ["d/a.md", "d/b.md"]])
def test_the_documents_of_a_project_that_has_moved_move_with_it(index, tmp_path, given):
    write({"old/d/a.md": "tea for five", "old/d/b.md": "green tea", "old/d/c.md": "black tea"})
    os.chdir("old")
    index.add_files(given, metadata={"team": "hr"})
    os.chdir(tmp_path)
    os.chdir(Path("old").rename("new"))
    write({"d/a.md": "tea for nine"})
    os.remove("d/c.md")
    assert index.add_files(given).added == ["d/a.md"]
    assert sorted(hit.text for hit in index.search("tea")) == ["green tea", "tea for nine"]
    assert sources(index, where={"team": "hr"}) == ["d/a.md", "d/b.md"]


@pytest.mark.parametrize(
    ("is_deleted", "others", "team"), [(False, "", "hr"), (True, "bc", "hr"), (True, "", "legal")]
)
def test_another_folder_of_the_same_name_is_no_move(index, tmp_path, is_deleted, others, team):
    write({f"one/d/{name}.md": "tea" for name in f"a{others}"} | {"two/d/a.md": "green tea"})
    os.chdir("one")
    index.add_files("d", metadata={"team": "hr"})
    os.chdir(tmp_path / "two")
    if is_deleted:
        shutil.rmtree(tmp_path / "one")
    index.add_files("d", metadata={"team": team})
    assert len(index) == len(others) + 2
