"""A stored batch gives new answers once a file behind its prompts is edited, and only then."""

import functools
import json
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from brain.evals import evaluate, run_batch
from brain.patterns import (
    Agent,
    PatternChain,
    ReActAgent,
    current_run,
)
from brain.testing import ScriptedModel, ToolCall

FRENCH, GERMAN = "Always answer in French.", "Always answer in German."


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompt.txt").write_text(FRENCH)


def echo(messages):
    return " ".join(message.text for message in messages)


def batch(pattern, tasks="abc", replies=echo, **options):
    """The answers, and the model calls that this call paid for."""
    results = run_batch(pattern, [*tasks], store="runs.db", model=ScriptedModel(replies), **options)
    assert [result.error for result in results] == [None] * len(results)
    return [result.answer for result in results], results.spent.model_calls


def read():
    return Path("prompt.txt").read_text()


def choose(task):
    current_run().state["file"] = "prompt.txt"
    return task


TREES = {
    "instructions": Agent(read),
    "with the time": ReActAgent([], instructions=lambda: f"It is {time.time()}. {read()}"),
    "with state": PatternChain(
        [choose, Agent(lambda: Path(current_run().state["file"]).read_text())]
    ),
}


@pytest.mark.parametrize("name", TREES)
def test_an_edit_gives_new_answers_once_and_undoing_it_gives_the_old_ones(name):
    first, _ = batch(TREES[name])
    assert batch(TREES[name]) == (first, 0)
    Path("prompt.txt").write_text(GERMAN)
    second, calls = batch(TREES[name])
    assert calls == 3 and all(GERMAN in answer for answer in second)
    assert batch(TREES[name]) == (second, 0)
    Path("prompt.txt").write_text(FRENCH)
    assert batch(TREES[name]) == (first, 0)


def test_any_file_that_instructions_read_counts_even_if_it_is_not_quoted():
    agent = Agent(lambda: f"Refund up to {json.loads(read())['most']}.")
    for most in 100, 200:
        Path("prompt.txt").write_text(json.dumps({"most": most}))
        assert batch(agent, "a") == ([f"Refund up to {most}. a"], 1)


def test_a_file_that_a_cache_reads_once_counts_for_every_task():
    cached = functools.cache(read)
    batch(Agent(cached))
    Path("prompt.txt").write_text(GERMAN)
    cached.cache_clear()
    assert batch(Agent(cached))[0] == [f"{GERMAN} {task}" for task in "abc"]


def test_only_the_task_whose_file_was_edited_runs_again_and_a_deleted_one_does_not():
    def note_name(task):
        return current_run().state.setdefault("file", task)

    tree = PatternChain([note_name, Agent(lambda: Path(current_run().state["file"]).read_text())])
    for name in "abc":
        Path(name).write_text(f"Letter {name}")
    batch(tree, workers=1)
    Path("a").write_text("Changed")
    Path("b").unlink()
    answers, calls = batch(tree)
    assert (answers[0], calls) == ("Changed a", 1)


def test_notes_that_the_agent_writes_restart_nothing():
    def note(text: str):
        Path("prompt.txt").write_text(f"The last task was {text}.")

    def replies(messages):
        last = messages[-1]
        return "Done" if last.role == "tool" else ToolCall("note", {"text": last.text})

    agent = ReActAgent([note], instructions=read)
    assert [batch(agent, replies=replies, workers=1)[1] for _ in range(2)] == [6, 0]


def test_an_edit_is_noticed_for_runs_in_other_processes():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        batch(Agent(read), "a", executor=pool)
        Path("prompt.txt").write_text(GERMAN)
        assert batch(Agent(read), "a", executor=pool) == ([f"{GERMAN} a"], 1)


def test_a_stored_evaluation_scores_the_edited_prompt():
    cases, options = [("a", f"{GERMAN} a")], {"store": "runs.db", "model": ScriptedModel(echo)}
    assert evaluate(Agent(read), cases, "exact", **options).mean == 0
    Path("prompt.txt").write_text(GERMAN)
    assert evaluate(Agent(read), cases, "exact", **options).mean == 1
