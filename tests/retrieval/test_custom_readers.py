import functools
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from brain.errors import ConfigError, RejectedError
from brain.patterns import Agent, Budget, Runner, wait_for
from brain.retrieval import Index, _files
from brain.testing import ScriptedModel
from tests.retrieval.test_readers import pdf

CALLS = []


@pytest.fixture(autouse=True)
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.PNG").write_text("tea")
    CALLS.clear()


def ocr(path, ending=""):
    CALLS.append(path.name)
    return [f"---\ntitle: Menu\n---\n# A > B\n## C > D\n{path.read_text()}{ending}", ""]


def broken(path):
    raise FileNotFoundError(2, "No such file or directory", "tesseract")


def texts(index):
    return [hit.text for hit in index.passages("a.PNG")]


@pytest.mark.parametrize(
    "result",
    [
        ["# Menu\nTea", " \f", "Gin\f"],
        iter(["# Menu\r\nTea", "", "Gin"]),
        "# Menu\nTea\f\fGin",
        b"# Menu\nTea\n\f\fGin\n\f",
    ],
)
def test_pages_are_numbered_and_empty_ones_named(index, result):
    report = index.add_files(".", read={".Png": lambda path: result})
    assert report.partial == {"a.PNG": "page 2 has no text"}
    assert [(hit.text, hit.metadata) for hit in index.passages("a.PNG")] == [
        ("Tea", {"page": 1, "heading": "Menu"}),
        ("Gin", {"page": 3, "heading": "Menu"}),
    ]


@pytest.mark.parametrize(
    ("result", "metadata"), [("Tea", {}), (io.StringIO("Tea\n\n"), {}), (pdf("Tea"), {"page": 1})]
)
def test_one_text_has_no_pages_and_a_pdf_is_read(index, result, metadata):
    index.add_files(".", read={".png": lambda path: result})
    assert [(hit.text, hit.metadata) for hit in index.search("tea")] == [("Tea", metadata)]


def test_any_suffix_may_be_given_and_the_longest_wins(index):
    for name in ("b.md.gz", "c.gz", "d.odd", "e.md"):
        Path(name).write_text("tea")
    read = {".gz": lambda path: "short", ".md.gz": lambda path: "long", ".odd": Path.read_text}
    assert list(index.add_files(".", read=read).unreadable) == ["a.PNG"]
    found = [index.passages(name)[0].text for name in ("b.md.gz", "c.gz", "d.odd", "e.md")]
    assert found == ["long", "short", "tea", "tea"]


async def later(path):
    return "tea"


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (ocr, "must be a dict of functions"),
        ({"png": ocr}, "with its dot"),
        ({"*.png": ocr}, "with its dot"),
        ({(".png", ".jpg"): ocr}, "one suffix"),
        ({".png": None}, "must be a function"),
        ({".png": lambda: ""}, r"is called as read\['.png'\]\(path\)"),
        ({".png": later}, "is async"),
        ({".png": ocr, ".PNG": broken}, "twice"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(index, read, message):
    with pytest.raises(ConfigError, match=message):
        index.add_files([], read=read)


def failing_program(path):
    command = [sys.executable, "-c", "import sys; sys.exit('no ' + 'language')"]
    return subprocess.run(command, capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (broken, "broken failed: FileNotFoundError: [Errno 2] No such file or directory: 'tess"),
        (failing_program, "exit status 1. no language"),
        (lambda path: (1 / 0 for _ in "a"), "ZeroDivisionError"),
        (lambda path: None, "it gave None, not text"),
        (lambda path: {1: "tea"}, "it gave dict"),
        (lambda path: ["tea", None], "it gave None for page 2"),
        (lambda path: [" ", ""], "it gave no text"),
        (lambda path: b"", "it gave no text"),
        (lambda path: "tea " * 30, "max_bytes=100"),
        (lambda path: iter(str, None), "max_bytes=100"),
    ],
)
def test_a_failure_is_reported_with_its_cause_and_the_rest_go_on(index, function, reason):
    Path("b.md").write_text("tea")
    report = index.add_files(".", read={".png": function}, max_bytes=100)
    assert reason in report.unreadable["a.PNG"]
    assert (report.added, len(index)) == (["b.md"], 1)


def test_a_file_over_the_limit_is_not_given_to_the_function(index):
    assert index.add_files(".", read={".png": ocr}, max_bytes=2).unreadable
    assert CALLS == []


@pytest.mark.parametrize("again", [{".png": ocr}, None])
def test_an_unchanged_file_is_read_once(index, monkeypatch, again):
    index.add_files(".", read={".png": ocr})
    (before,) = index.search("tea")
    os.utime("a.PNG", (1, 1))
    monkeypatch.setattr(_files, "_READERS_VERSION", 99)
    assert index.add_files(".", read=again).unchanged == ["a.PNG"]
    report = index.add_files(".", read=again, metadata={"team": "hr"})
    assert (report.added, list(report.partial), CALLS) == (["a.PNG"],) * 3
    (after,) = index.search("tea", where={"team": "hr"})
    assert (after.text, after.metadata) == ("tea", {**before.metadata, "team": "hr"})


def test_a_new_process_does_not_read_it_again():
    Path("add.py").write_text("""if True:
        import functools
        from brain.retrieval import Index
        def ocr(path, languages, also=print):
            return "tea" if path.suffix in {".PNG", ".a", ".b"} else [x for x in languages]
        read = {".png": functools.partial(ocr, languages={"eng", "deu", "fra"})}
        print(Index("i.db").add_files("a.PNG", read=read).added)
    """)
    env = {**os.environ, "PYTHONPATH": str(Path(_files.__file__).parents[2])}
    printed = [subprocess.check_output([sys.executable, "add.py"], env=env) for _ in range(2)]
    assert [each.strip() for each in printed] == [b"['a.PNG']", b"[]"]


def giving(text):
    return lambda path: text


class Scanner:
    def __init__(self, languages):
        self.languages, self.calls, self.reports = languages, 0, []

    def __call__(self, path):
        self.calls += 1
        self.last = path
        return ocr(path, str(self.languages))


def holding(languages):
    return lambda path: str(languages)


def test_what_a_reader_changes_itself_is_no_setting(index):
    calls, cache, count, scanner = [], {}, 0, Scanner(["eng"])
    for _ in range(3):

        def counted(path, seen=[]):  # noqa: B006
            nonlocal count
            count += 1
            calls.append(path)
            seen.append(path)
            return cache.setdefault(path.name, ocr(path))

        index.add_files(".", read={".png": counted})
    assert CALLS == ["a.PNG"]
    for _ in range(3):
        scanner.reports.append(index.add_files(".", read={".png": scanner}))
    index.add_files(".", read={".png": Scanner(["eng"])})
    assert CALLS == ["a.PNG"] * 2
    scanner.languages.append("deu")
    assert index.add_files(".", read={".png": scanner}).added == ["a.PNG"]


@pytest.mark.parametrize("options", [{"read": {".png": broken}}, {"max_bytes": 1}])
def test_text_that_is_kept_after_a_failure_gets_the_new_metadata(index, options):
    index.add_files(".", read={".png": ocr}, metadata={"tenant": "a"})
    assert index.add_files(".", metadata={"tenant": "b"}, **options).unreadable
    assert index.search("tea", where={"tenant": "a"}) == []
    assert index.search("tea", where={"tenant": "b"})[0].metadata["title"] == "Menu"
    index.add_files(".", read={".png": ocr}, metadata={"tenant": "a"})
    assert (len(index.search("tea", where={"tenant": "a"})), CALLS) == (1, ["a.PNG"])


def test_a_file_that_is_deleted_from_the_index_meanwhile_is_read_again(index):
    def deleting(path):
        index.delete(where={"source": "a.PNG"})
        return {"team": "hr"}

    index.add_files(".", read={".png": ocr})
    index.add_files(".", read={".png": ocr}, metadata=deleting)
    assert texts(index) == ["tea"]


def test_a_failure_that_a_resume_reads_from_the_store_still_keeps_the_text(index):
    def add(task):
        return index.add_files(".", read={".png": broken}).unreadable["a.PNG"] + wait_for("go")

    index.add_files(".", read={".png": ocr})
    paused = Runner(add, store="runs.db").run("add")
    runner = Runner(add, store="runs.db")
    runner.send(paused.run_id, "go", "!")
    assert runner.resume(paused.run_id).answer.endswith("is kept!")
    assert texts(index) == ["tea"]


def edited(body):
    exec(f"def read(path): return {body}", space := {"__name__": "edited"})
    return space["read"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda path: "a" + path.stem, lambda path: path.stem + "b"),
        (lambda path: path.stem + path.suffix, lambda path: path.stem[path.suffix == "" :]),
        (lambda path: ["a", "b", "c"], lambda path: ["a", "b", "d"]),
        (giving("tea"), giving("gin")),
        (holding(["eng"]), holding(["deu"])),
        (Scanner({"dpi": 100}), Scanner({"dpi": 300})),
        (Scanner(("eng",)).__call__, Scanner(("deu",)).__call__),
        (edited("'tea'"), edited("'gin'")),
        (functools.partial(ocr, ending=["a"]), functools.partial(ocr, ending=["b"])),
    ],
)
def test_another_function_reads_it_again(index, first, second):
    assert index.add_files(".", read={".png": first}).added == ["a.PNG"]
    assert index.add_files(".", read={".png": second}).added == ["a.PNG"]


def test_a_function_takes_over_from_our_reader_until_the_file_changes(index):
    Path("b.md").write_text("tea")
    index.add_files("b.md")
    for read in ({".md": giving("gin")}, None):
        index.add_files("b.md", read=read)
        assert index.passages("b.md")[0].text == "gin"
    Path("b.md").write_text("rum")
    assert index.add_files("b.md").added == ["b.md"]
    assert index.passages("b.md")[0].text == "rum"


@pytest.mark.parametrize("read", [{".png": broken}, None])
def test_the_text_stays_after_a_failure_only_while_the_file_is_the_same(index, read):
    index.add_files(".", read={".png": ocr})
    assert index.add_files(".", read={".png": broken}).unreadable["a.PNG"].endswith("is kept")
    assert texts(index) == ["tea"]
    Path("a.PNG").write_text("gin")
    assert (index.add_files(".", read=read).removed, len(index)) == (["a.PNG"], 0)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RejectedError])
def test_an_interrupt_or_a_rejection_is_not_taken_for_a_failure(index, stop):
    def interrupted(path):
        raise stop

    with pytest.raises(stop):
        index.add_files(".", read={".png": interrupted})


def transcribe(path):
    return Agent("Transcribe.").run(path.name).answer


def test_a_budget_stops_the_run_that_adds(index):
    Path("b.png").write_text("gin")
    result = Runner(
        lambda task: str(index.add_files(".", read={".png": transcribe})),
        model=ScriptedModel(["Tea", "Gin"]),
        budget=Budget(model_calls=1),
    ).run("add")
    assert (result.ok, result.stop_reason, len(index)) == (False, "budget", 1)


@pytest.mark.parametrize("store", ["runs.db", None])
@pytest.mark.parametrize("file", ["i.db", None])
def test_a_run_that_paused_in_the_function_gives_each_file_its_own_reply(store, file):
    def checked(path):
        if path.stem == "a0":
            raise ValueError("blurred")
        return transcribe(path) + (wait_for("checked") if path.stem == "b" else "")

    def add(task):
        with Index(file) as index:
            report = index.add_files(["a.PNG", "a0.png", "b.png"], read={".png": checked})
            found = [index.passages(name)[0].text for name in ("a.PNG", "b.png")]
            return " ".join([*found, *report.unreadable.values()])

    Path("a0.png").write_text("rum")
    Path("b.png").write_text("gin")
    runner = Runner(add, model=ScriptedModel(["Tea", "Gin"]), store=store)
    paused = runner.run("add")
    assert paused.stop_reason == "suspended"
    runner.send(paused, "checked", "!")
    assert runner.resume(paused).answer == "Tea Gin! checked failed: ValueError: blurred"
