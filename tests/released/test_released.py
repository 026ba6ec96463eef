"""What the first release stored goes on as it did there, with no call made twice.

If one of these fails, mend the code. The samples are never made again.
"""

import hashlib
import json
import lzma
from pathlib import Path

import pytest

from tests.released import make, trees

RUNS = json.loads((make.SAMPLES / "runs.json").read_text())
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


def test_the_trees_are_those_that_made_the_samples():
    """An edit would otherwise only skip the batches."""
    source = Path(trees.__file__).read_text("utf-8")
    assert hashlib.sha256(source.encode()).hexdigest()[:16] == "bd01afc118039efd"
