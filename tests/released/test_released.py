"""What the first release stored goes on as it did there, with no call made twice.

If one of these fails, mend the code. The samples are never made again.
"""

import hashlib
import json
import lzma
from functools import partial
from pathlib import Path

import attrs
import pytest

from brain.models import Message, OpenAIChat
from brain.patterns import Agent
from brain.testing import ScriptedModel
from tests.released import make, run_ids, trees

RUNS = json.loads((make.SAMPLES / "runs.json").read_text())
RUN_IDS = json.loads((make.SAMPLES / "run_ids.json").read_text())
BATCHES = json.loads((make.SAMPLES / "batches.json").read_text())


def unpacked(sample, folder):
    (folder / "runs.db").write_bytes(lzma.decompress(sample.read_bytes()))
    return folder / "runs.db"


@pytest.mark.parametrize("run_id", RUNS)
def test_a_paused_run_is_finished_by_its_stored_question_ids(run_id, tmp_path):
    store, stored = unpacked(make.SAMPLES / "runs.db.xz", tmp_path), RUNS[run_id]
    name, _, number = run_id.rpartition(" ")
    runner, answered = make.runner_for(name, store, run_id), int(number)
    with make.noted_calls() as calls:
        answers = {stored["questions"][0]: make.decision(name, answered)}
        result = make.answer(name, runner, runner.resume(run_id, answers=answers), answered + 1)
    assert make.outcome(result, calls) == stored["outcome"]
    assert make.turns(store, run_id) == stored["turns"]


@pytest.mark.parametrize("run_id", RUNS)
def test_a_paused_run_that_is_started_again_waits_where_it_was(run_id, tmp_path):
    store, stored = unpacked(make.SAMPLES / "runs.db.xz", tmp_path), RUNS[run_id]
    name, _, number = run_id.rpartition(" ")
    runner = make.runner_for(name, store, run_id)
    with make.noted_calls() as calls:
        paused = runner.run("rice", run_id=run_id)
    assert (calls, len(paused.pending)) == ([], len(stored["questions"]))
    with make.noted_calls() as calls:
        result = make.answer(name, runner, paused, int(number))
    assert make.outcome(result, calls) == stored["outcome"]


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_that_is_run_again_does_only_what_is_left(name, tmp_path):
    if not make.batches_file().exists():
        pytest.skip("this Python compiles the trees in a new way; make.py adds its batches")
    store = unpacked(make.batches_file(), tmp_path)
    with make.noted_calls() as calls:
        finished, paused, repeat = make.batch(name, store)
    assert (calls, finished.answer) == ([], BATCHES[name]["finished"])
    assert (finished.suspended, paused.suspended, repeat.suspended) == (False, True, True)
    with make.noted_calls() as calls:
        make.answer(name, make.runner_for(name, store, name), paused)
        result = make.batch(name, store)[1]
    assert make.outcome(result, calls) == BATCHES[name]["outcome"]


@pytest.mark.parametrize("name", RUN_IDS)
def test_a_batch_gives_the_run_ids_of_the_release(name, tmp_path):
    assert run_ids.run_id(run_ids.TREES[name](), tmp_path) == RUN_IDS[name]


def test_a_setting_that_a_model_gains_counts_only_where_it_is_given(tmp_path):
    def init(self, name, *, effort=None):
        OpenAIChat.__init__(self, name)
        self.effort, self._cache = effort, {}

    later = type("OpenAIChat", (OpenAIChat,), {"__init__": init, "__module__": "brain.models"})
    plain, given = (run_ids.hosted(later, **more) for more in ({}, {"effort": "high"}))
    assert run_ids.run_id(plain, tmp_path) == RUN_IDS["OpenAIChat plain"]
    assert run_ids.run_id(given, tmp_path) != RUN_IDS["OpenAIChat plain"]


def test_a_field_that_a_message_gains_counts_only_where_it_is_set(tmp_path):
    fields = {"files": attrs.field(factory=list)}
    later = attrs.make_class("Message", fields, bases=(Message,), frozen=True)
    later.__module__ = "brain.models"
    messages = [later("user", "Hi"), later("user", "Hi", files=["a"])]
    trees = [Agent(model=ScriptedModel(partial(max, [message]))) for message in messages]
    assert [run_ids.run_id(tree, tmp_path) == RUN_IDS["Message"] for tree in trees] == [True, False]


def test_the_trees_are_those_that_made_the_samples():
    """An edit would otherwise only skip the batches."""
    source = Path(trees.__file__).read_text("utf-8")
    assert hashlib.sha256(source.encode()).hexdigest()[:16] == "bd01afc118039efd"
