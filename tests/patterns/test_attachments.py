"""Attachments reach the model calls below the pattern that was given them."""

import json
import logging
import threading
from pathlib import Path

import pytest

from brain import patterns as p
from brain.errors import ConfigError
from brain.memory import Conversation
from brain.patterns import (
    HITL,
    Agent,
    Attachment,
    Message,
    PatternChain,
    PatternResult,
    Runner,
    ask_model,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern
from tests.parts import Ask, Do, echo_model
from tests.pictures import image
from tests.stores.raw import sql

SHOT, OTHER = Attachment(image(), name="shot.png"), Attachment(image(seed=1))
TASK = ["What is wrong?", SHOT]


def seen(result):
    """For each model call, its attachments."""
    calls = (span for span in result.trace.walk() if span.kind == "model")
    return [[file for m in span.messages for file in m.attachments] for span in calls]


def run(pattern, task=TASK):
    return Runner(pattern, model=echo_model()).run(task).raise_for_error()


@pytest.mark.parametrize("name", sorted({*AGENTS, *COMBINATORS} - {"PatternChain"}))
def test_every_model_call_sees_them_also_after_a_stop(name, tmp_path):
    def runner(budget=None):
        pattern = every_pattern(name, Ask())
        return Runner(pattern, model=Obliging(), store=tmp_path / "runs.db", budget=budget)

    stopped = runner(p.Budget(model_calls=0)).run(TASK)
    calls = seen(runner().resume(stopped.run_id).raise_for_error())
    assert calls and all(files == [SHOT] for files in calls)


def test_a_pattern_sees_plain_text_and_can_ask_for_them(tmp_path):
    (path := tmp_path / "a.png").write_bytes(OTHER.data)
    look = Do(lambda task: (type(task), task, p.current_run().attachments))
    files = (SHOT, Attachment(path))
    assert look.run(["One", SHOT, "a.png", path]).answer == str((str, "One\n\na.png", files))


def test_in_a_chain_they_go_as_far_as_the_first_model_call():
    chain = PatternChain([str.strip, p.Loop(Agent(), max_iterations=2), Agent()])
    assert seen(run(chain)) == [[SHOT], [SHOT], []]
    assert seen(run(p.Critique(chain, Agent(), max_rounds=1, best_effort=True)))[-1] == [SHOT]


@pytest.mark.parametrize(("winner", "last"), [(str.strip, [SHOT]), (Agent(), [])])
def test_a_call_of_a_races_loser_does_not_keep_them_from_the_next_step(winner, last):
    has_asked = threading.Event()

    def loser(task):
        ask_model(task)
        has_asked.set()
        return PatternResult(ok=False)

    late = PatternChain([lambda task: has_asked.wait(30) and task, winner])
    assert seen(run(PatternChain([p.Race([Do(loser), late]), Agent()])))[-1] == last


def test_messages_are_sent_as_they_are_and_a_prompt_may_add_its_own():
    def body(task):
        ask_model([Message("user", task)])
        ask_model(["And this?", OTHER])
        return Agent().run(["Or this?", OTHER])

    assert seen(run(Do(body))) == [[], [SHOT, OTHER], [SHOT, OTHER]]


@pytest.mark.parametrize("make", [lambda task: ["Taken.", OTHER], tool(lambda task: OTHER)])
def test_a_step_may_give_one(make, store):
    chain = PatternChain([make, HITL(), str.strip, Agent(), Agent()])
    paused = Runner(chain, store=store).run("Take a picture")
    assert paused.waiting_for["attachments"] == [OTHER]
    done = Runner(chain, model=echo_model(), store=store).resume(paused.run_id, "approve")
    assert seen(done) == [[OTHER], []]


@pytest.mark.parametrize(("given", "text"), [(SHOT, "[shot.png]"), (["Here.", SHOT], "Here.")])
def test_a_tool_may_give_one(given, text, store):
    model = ScriptedModel([ToolCall("look"), ToolCall("pay"), "Done."])
    tools = {"look": lambda: given, "pay": tool(lambda: [Path("a.png")], approval=True)}
    paused = Runner(p.ReActAgent(tools), model=model, store=store).run("Go")
    Runner(p.ReActAgent(tools), model=model, store=store).resume(paused.run_id, "approve")
    results = [(m.text, m.attachments) for m in model.calls[2] if m.role == "tool"]
    assert results == [(text, (SHOT,)), ('["a.png"]', ())]


def test_a_reviewer_sees_what_the_draft_was_made_from(store):
    Runner(PatternChain([Agent(), HITL()]), model=echo_model(), store=store).run(TASK)
    [waiting] = open_store(store).runs()
    assert (waiting.task, waiting.pending[0]["attachments"]) == ("What is wrong?", [SHOT])
    assert "attachments" not in HITL().run("x").waiting_for


def test_a_run_id_with_another_attachment_is_another_task(store):
    Runner(HITL(), store=store).run(TASK, run_id="r")
    assert Runner(HITL(), store=store).run(TASK, run_id="r").suspended
    with pytest.raises(ConfigError, match="another task"):
        Runner(HITL(), store=store).run([TASK[0], OTHER], run_id="r")


def test_a_store_keeps_each_once_and_until_its_last_user_is_gone(store):
    def files():
        return sql(store, "SELECT count(*) FROM brain_files")[0][0]

    chat = Conversation(store)
    runner = Runner(Agent(memory=chat), model=echo_model(), store=store)
    runner.run(TASK, run_id="a")
    assert seen(runner.run([*TASK, OTHER], run_id="b")) == [[SHOT, SHOT, OTHER]] and files() == 2
    runner.store.delete("a")
    assert Conversation(store).messages[0].attachments == (SHOT,)
    chat.clear()
    assert seen(runner.store.load("b")) == [[SHOT, OTHER]] and files() == 2
    assert (runner.store.prune(0), files()) == (1, 0)


def test_a_large_image_in_a_long_run_is_stored_once(tmp_path):
    def size(task):
        replies = [ToolCall("note", {"text": str(turn)}) for turn in range(49)]
        agent = p.ReActAgent({"note": lambda text: text}, max_steps=50)
        runner = Runner(agent, model=ScriptedModel([*replies, "Done."]), store=tmp_path / "runs.db")
        assert runner.run(task).usage.model_calls == 50
        return sum(file.stat().st_size for file in tmp_path.iterdir())

    large = Attachment(image(size=(1300, 1300)))
    before = size("Look")
    assert 5e6 < len(large.data) < size(["Look", large]) - before < 6e6


def test_their_bytes_are_in_no_log_and_no_json(caplog):
    with caplog.at_level(logging.DEBUG, "brain"):
        result = Runner(PatternChain([Agent(), HITL()]), model=echo_model()).run(TASK)
    shown = json.dumps(result.to_dict()) + caplog.text + repr(result.pending) + result.explain()
    assert "shot.png" in shown and "PNG" not in shown and "iVBOR" not in shown and len(shown) < 9000


@pytest.mark.parametrize("answered_by", ["a cache", "a hook"])
def test_attachments_end_at_a_model_call_that_costs_nothing(answered_by, tmp_path):
    def counts(task):
        return str(len(p.current_run().attachments))

    hook = {"around_model": lambda request, proceed: p.Reply("A cat.")}
    options = {"cache": tmp_path / "cache.db"} if answered_by == "a cache" else hook
    runner = Runner(PatternChain([Agent(), counts]), model=ScriptedModel(["A cat."]), **options)
    task = ["What is this?", Attachment(image())]
    assert [runner.run(task).answer for _ in range(2)] == ["0", "0"]
