import json

import pytest
from click.testing import CliRunner

from brain.cli import main
from brain.models import Reply
from brain.stores import open_store


@pytest.fixture
def brain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cases.csv").write_text("question;answer\n" + "a;A!\n" * 30)
    (tmp_path / "rivals.py").write_text(
        "def loud(task): return task\ndef wrong(task): return 'no'\ndef broken(task): 1 / 0"
    )

    def run(*arguments):
        usual = ["compare", "--cases", "cases.csv", "--scorer", "exact"]
        return CliRunner().invoke(main, [*usual, *arguments])

    return run


def test_it_prints_the_table_and_writes_the_page(brain, tmp_path):
    done = brain("rivals.py:wrong", "rivals.py:loud", "--html", "out.html")
    assert (done.exit_code, done.stderr) == (0, "")
    assert "Best on 30 cases: rivals.py:loud." in done.stdout
    assert "They disagree on 30 of 30 cases" in (tmp_path / "out.html").read_text(encoding="utf-8")


def test_json_has_only_the_first_cases_and_a_rerun_adds_no_runs(brain):
    for _ in range(2):
        done = brain("rivals.py:loud", "--json", "--limit", "3", "--store", "runs.db")
        assert len(json.loads(done.stdout)["reports"]["rivals.py:loud"]["runs"]) == 3
    assert len(open_store("runs.db").runs()) == 3


def test_names_run_on_the_given_model_and_within_the_given_dollars(brain, stubbed_providers):
    arguments = "writer", "writer > critic", "--model", "openai:gpt-6.1-terra", "--limit", "1"
    reports = json.loads(brain(*arguments, "--json").stdout)["reports"]
    assert [report["usage"]["model_calls"] for report in reports.values()] == [1, 2]
    assert "total of usd=0.0 is used up" in brain(*arguments, "--max-usd", "0").stdout


def test_fields_scores_the_json_objects_in_a_file(brain, tmp_path):
    (tmp_path / "records.csv").write_text(
        'task,expected\n"{""A"": 1, ""B"": 2}","{""A"": 1, ""B"": 3}"\n'
    )
    done = brain("rivals.py:loud", "--cases", "records.csv", "--scorer", "fields", "--json")
    [run] = json.loads(done.stdout)["reports"]["rivals.py:loud"]["runs"]
    assert (run["score"], run["reason"]) == (0.5, "B is '2', not '3'")


def test_retrieved_looks_in_the_sources(brain, tmp_path):
    (tmp_path / "finder.py").write_text(
        "from brain.retrieval import retrieve\n"
        "def find(task): return str(len(retrieve(lambda query: ['Say A.'], task)))"
    )
    done = brain("finder.py:find", "--scorer", "retrieved", "--limit", "1", "--json")
    assert json.loads(done.stdout)["reports"]["finder.py:find"]["mean"] == 1


def test_it_fails_if_every_run_did(brain):
    done = brain("rivals.py:broken")
    assert done.exit_code == 1
    assert "30 error, scored 0. division by zero" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cases", "none.csv"], "Cannot read cases from none.csv"),
        (["--scorer", "bleu"], "bleu"),
        (["--limit", "0"], "--limit"),
        (["--task", "text"], "no column 'text'"),
        (["--max-bytes", "9"], "max_bytes=9"),
        (["--html", "none/out.html"], "no folder"),
        (["--scheduler", "nothing://127.0.0.1:9"], "No Dask scheduler"),
        (["rivals.py:loud"], "given twice"),
        (["rivals.py:none"], "has no 'none'"),
    ],
)
def test_a_wrong_set_up_is_a_message_and_status_2(arguments, message, brain):
    done = brain("rivals.py:loud", *arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_judge_grades_with_its_own_model(brain, monkeypatch):
    replies = {"fair": '{"reason": "Fine.", "score": 1}', "mute": "Hmm."}
    monkeypatch.setattr(
        "brain.models._local.Local.complete", lambda self, request: Reply(replies[mood])
    )
    judged = ["compare", "rivals.py:loud", "--cases", "cases.csv", "--judge", "Good?"]
    judged += ["--judge-model", "local", "--limit", "1", "--json"]
    mood = "fair"
    done = CliRunner().invoke(main, [*judged, "--scorer", "exact"])
    [run] = json.loads(done.stdout)["reports"]["rivals.py:loud"]["runs"]
    assert (run["score_exact"], run["score_judge"], run["reason_judge"]) == (1, 1, "Fine.")
    mood = "mute"
    done = CliRunner().invoke(main, judged)
    assert (done.exit_code, json.loads(done.stdout)["best"]) == (1, None)
    assert CliRunner().invoke(main, judged[:4]).exit_code == 2
    assert brain("rivals.py:loud", "--judge-model", "local").exit_code == 2
