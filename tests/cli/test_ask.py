import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import brain
from brain.cli import main
from brain.errors import ModelError
from brain.patterns import PatternResult
from brain.testing import ScriptedModel

QUESTION = "How long do refunds take?"
GOOD = '{"score": 1, "feedback": ""}'


@pytest.fixture(autouse=True)
def docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BRAIN_DEBUG", raising=False)
    (tmp_path / "docs").mkdir()
    (tmp_path / "empty").mkdir()
    (tmp_path / "docs/faq.md").write_text("# Refunds\n\nRefunds take five days.", "utf-8")
    return tmp_path / "docs"


@pytest.fixture
def ask(monkeypatch):
    """Runs `brain ask` with a model that gives these replies."""

    def run(replies, *options, question=QUESTION, charset="utf-8"):
        models = {"local:scripted": ScriptedModel(replies)}
        monkeypatch.setattr("brain.models._names.named_model", models.__getitem__)
        arguments = ["ask", question, "--docs", "docs", "--model", "local:scripted", *options]
        return CliRunner(charset=charset).invoke(main, arguments, color=True)

    return run


def test_it_prints_the_answer_its_sources_and_the_usage(ask):
    done = ask(["Five days [1].", GOOD])
    assert (done.exit_code, done.stderr) == (0, "")
    assert done.stdout.startswith(
        "Five days [1].\n\nSources:\n  [1] docs/faq.md, Refunds (cited)\n\nUsage: 2 model calls"
    )


def test_the_source_of_an_uncited_answer_is_pointed_out(ask, docs):
    (docs / "cards.md").write_text("Card refunds take a fortnight.")
    lines = ask(["A fortnight.", GOOD]).stdout.splitlines()
    [marked] = [line for line in lines if "closest to the answer" in line]
    assert "cards.md" in marked


def test_docs_may_be_given_twice(ask, docs):
    (docs.parent / "more.txt").write_text("Refunds need a receipt.")
    output = ask(["Five days.", GOOD], "--docs", "more.txt").stdout
    assert "more.txt" in output and "faq.md" in output


def test_json_is_the_whole_result_and_nothing_else(ask):
    result = PatternResult.from_dict(json.loads(ask(["五天", GOOD], "--json").stdout))
    assert (result.answer, result.usage.model_calls) == ("五天", 2)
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
    output = ask([f"Five {code}days.", GOOD]).stdout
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
    done = ask([answer, GOOD], charset=charset)
    assert done.exit_code == 0 and done.stdout.startswith(shown)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([QUESTION], "--docs"),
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
