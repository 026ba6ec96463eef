import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import brain
from brain.cli import main
from brain.errors import ModelError
from brain.patterns import Index, PatternResult
from brain.testing import ScriptedModel

QUESTION = "How long do refunds take?"
GOOD = '{"score": 1, "feedback": ""}'


@pytest.fixture(autouse=True)
def docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BRAIN_DEBUG", raising=False)
    monkeypatch.setenv("BRAIN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "docs").mkdir()
    (tmp_path / "empty").mkdir()
    (tmp_path / "docs/faq.md").write_text("# Refunds\n\nRefunds take five days.", "utf-8")
    return tmp_path / "docs"


@pytest.fixture
def ask(monkeypatch):
    """Runs `brain ask` with a model that gives these replies."""

    def run(replies, *options, question=QUESTION, charset="utf-8", source=("--docs", "docs")):
        models = {"local:scripted": ScriptedModel(replies)}
        monkeypatch.setattr("brain.models._choice.named_model", models.__getitem__)
        arguments = ["ask", question, *source, "--model", "local:scripted", *options]
        return CliRunner(charset=charset).invoke(main, arguments, color=True)

    return run


def test_it_prints_the_answer_its_sources_and_the_usage(ask):
    done = ask(["Five days [1]."])
    assert (done.exit_code, done.stderr) == (0, "")
    assert done.stdout.startswith(
        "Five days [1].\n\nSources:\n  [1] docs/faq.md, Refunds (cited)\n\nUsage: 1 model call"
    )


def test_the_source_of_an_uncited_answer_is_pointed_out(ask, docs):
    (docs / "cards.md").write_text("Card refunds take a fortnight.")
    lines = ask(["A fortnight."]).stdout.splitlines()
    [marked] = [line for line in lines if "closest to the answer" in line]
    assert "cards.md" in marked


def test_a_wrong_citation_is_shown_beside_the_closest_passage(ask, docs):
    (docs / "a.md").write_text("首都的港口在上海。")
    (docs / "b.md").write_text("中国的首都是北京市。")
    marks = [ask([f"是北京市 [{n}]"], question="首都").stdout for n in (1, 2)]
    [wrong] = [text for text in marks if "closest" in text]
    assert "a.md (cited)" in wrong and "b.md (closest to the answer)" in wrong


def test_docs_may_be_given_twice(ask, docs):
    (docs.parent / "more.txt").write_text("Refunds need a receipt.")
    output = ask(["Five days."], "--docs", "more.txt").stdout
    assert "more.txt" in output and "faq.md" in output


def test_check_has_the_answer_scored(ask):
    assert "Usage: 2 model calls" in ask(["Five days [1].", GOOD], "--check").stdout


def test_a_citation_of_no_passage_is_warned_of(ask):
    assert "Warning: The answer cites [4], but no such" in ask(["Five days [4]."]).stdout


def found(ask, *options, **keywords):
    result = json.loads(ask(["Five days."], "--json", *options, **keywords).stdout)
    return sorted(source["source"] for source in result["metadata"]["sources"])


def test_an_unchanged_file_is_not_read_again(ask, docs, monkeypatch):
    ask(["Five days."])
    (docs / "new.md").write_text("Refunds need a receipt.")
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    assert found(ask) == ["docs/faq.md", "docs/new.md"]
    assert read == ["new.md"]


def test_only_what_these_paths_hold_now_is_found(ask, docs, monkeypatch):
    for name in ("docs/gone.md", "docs/spoilt.md", "empty/docs/other.md"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("Refunds need a receipt.")
    assert len(found(ask)) == 3 and len(found(ask, "--docs", "empty")) == 4
    (docs / "gone.md").unlink()
    (docs / "spoilt.md").write_bytes(bytes(range(9)) * 99)
    assert found(ask) == ["docs/faq.md"]
    monkeypatch.chdir("empty")
    assert found(ask) == ["docs/other.md"]


def test_a_cache_that_cannot_be_used_is_warned_of(ask):
    Path("cache").write_text("a file")
    done = ask(["Five days [1]."])
    assert done.exit_code == 0 and "faq.md" in done.stdout and "BRAIN_CACHE_DIR" in done.stderr


def test_a_saved_index_is_searched_with_a_filter_and_a_limit(ask):
    with Index("saved.db") as index:
        for id, year, place in [("a", 2024, "slide"), ("b", "2024", "sheet"), ("c", 2025, "page")]:
            index.add(f"Refunds, part {id}.", id=id, metadata={"year": year, place: 2})
    saved = {"source": ("--index", "saved.db")}
    assert found(ask, "--where", "year=2024", **saved) == ["a", "b"]
    assert found(ask, "--where", "year=2024", "--where", "slide=2", **saved) == ["a"]
    assert found(ask, "--where", "source=a", "--where", "source=c", **saved) == ["a", "c"]
    assert len(found(ask, "--top-k", "1", **saved)) == 1
    output = ask(["Five days."], **saved).stdout
    assert all(place in output for place in ("a, slide 2", "b, sheet 2", "c, page 2"))


def test_json_is_the_whole_result_and_nothing_else(ask):
    result = PatternResult.from_dict(json.loads(ask(["五天"], "--json").stdout))
    assert (result.answer, result.usage.model_calls) == ("五天", 1)
    assert result.metadata["sources"][0]["source"] == "docs/faq.md"


def test_a_question_with_no_hits_is_answered_as_such(ask):
    done = ask([], question="Zebras?")
    assert done.exit_code == 0 and "found nothing" in done.stdout and "Sources" not in done.stdout


def test_a_failed_run_exits_with_1_and_says_why_on_stderr(ask):
    done = ask([ModelError("It is \x1b[31mdown.")])
    assert (done.exit_code, done.stdout, done.stderr) == (1, "", "Error: It is \\x1b[31mdown.\n")


def test_a_failed_run_is_still_printed_as_json(ask):
    done = ask([ModelError("down")], "--json")
    assert done.exit_code == 1 and json.loads(done.stdout)["ok"] is False


def test_ctrl_c_exits_with_130(ask):
    done = ask([KeyboardInterrupt()])
    assert (done.exit_code, done.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize(
    "code", ["\x1b[2J", "\x1b]0;title\x07", "\x1b]8;;file:///x\x1b\\", "\x9b31m", "\r\x08", "\x1b"]
)
def test_a_pipe_gets_the_exact_answer_and_no_escape_code_of_a_document(ask, docs, code):
    (docs / "faq.md").write_text("# Re\x1b[31mfunds in €\n\nRefunds take five days.", "utf-8")
    output = ask([f"Five {code}days."]).stdout
    answer, _, rest = output.partition("\n")
    assert answer == f"Five {code}days." and rest.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("charset", "answer", "shown"),
    [
        ("cp1252", "café 五", "café \\u4e94"),
        ("ascii", "café", "caf\\xe9"),
        ("utf-8", "五 \ud800", "五 \\ud800"),
    ],
)
def test_text_that_stdout_cannot_encode_is_escaped(ask, charset, answer, shown):
    done = ask([answer], charset=charset)
    assert done.exit_code == 0 and done.stdout.startswith(shown)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([QUESTION], "--docs"),
        ([QUESTION, "--index", "missing.db"], "missing.db"),
        ([QUESTION, "--index", "docs/faq.md"], "not an index"),
        ([QUESTION, "--index", "docs/faq.md", "--docs", "docs"], "either"),
        ([QUESTION, "--docs", "docs", "--where", "team"], "NAME=VALUE"),
        ([QUESTION, "--docs", "docs", "--where", "team="], "NAME=VALUE"),
        ([QUESTION, "--docs", "docs", "--top-k", "0"], "--top-k"),
        ([" ", "--docs", "docs"], "QUESTION"),
        ([QUESTION, "--docs", ""], "--docs"),
        ([QUESTION, "--docs", "empty"], "No document could be read in empty"),
        ([QUESTION, "--docs", "docs", "--model", "local:./missing.gguf"], "missing.gguf"),
    ],
)
def test_wrong_usage_or_set_up_exits_with_2_and_names_the_cause(arguments, cause):
    done = CliRunner().invoke(main, ["ask", *arguments])
    assert (done.exit_code, done.stdout) == (2, "") and cause in done.stderr


def test_a_missing_folder_is_reported_without_a_traceback():
    command = [sys.executable, "-c", "from brain.cli import main; main()", "ask", "Why?"]
    done = subprocess.run([*command, "--docs", "nowhere"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: ") and "nowhere" in done.stderr


def test_version():
    assert brain.__version__ in CliRunner().invoke(main, ["--version"]).stdout
