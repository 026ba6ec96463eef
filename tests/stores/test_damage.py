"""Stored records that are sound JSON with values of the wrong kind, as fuzzing makes them."""

import json

import pytest

from brain.errors import StoreError
from brain.memory import Conversation
from brain.patterns import HITL, Agent, Attachment, ReActAgent, Runner, tool
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.stores.raw import sql

KIND, NAME, OCCURRENCE, TASK, STATE, ANSWER, MORE = 2, 3, 4, 5, 8, 10, 11


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "runs.db")


@pytest.fixture
def paused(path):
    runner = Runner(HITL(Agent()), model=ScriptedModel(["Draft"]), store=path)
    assert runner.run("Write", run_id="r").suspended
    return runner


@pytest.mark.parametrize(
    ("kind", "column", "value"),
    [
        ("model", KIND, []),
        ("model", TASK, 7),
        ("model", STATE, "gone"),
        ("model", ANSWER, None),
        ("model", MORE, {"own": [1, 0, {}]}),
        ("model", MORE, {"raised": 7}),
        ("pattern", NAME, {}),
        ("pattern", OCCURRENCE, "x"),
        ("pattern", MORE, {"iterations": []}),
        ("pattern", MORE, {"metadata": 7}),
        ("pattern", MORE, {"steps": [[{}, "a"]]}),
        ("model", MORE, {"own": [1, 0, 1, 1, 10**400]}),
        ("human", MORE, {"value": {"id": "a", "question": 7}}),
        ("human", MORE, {"value": {"id": "a", "question": "?", "choices": {"approve": []}}}),
    ],
)
def test_a_span_with_a_wrong_value_is_damage(path, paused, kind, column, value):
    for position, body in sql(path, "SELECT position, body FROM brain_entries"):
        entry = json.loads(body)
        for row in entry.get("spans", ()):
            if row[KIND] == kind:
                row[column] = value
        sql(path, "UPDATE brain_entries SET body=? WHERE position=?", json.dumps(entry), position)
    with open_store(path) as store, pytest.raises(StoreError, match="is damaged"):
        store.load("r")
    with pytest.raises(StoreError, match="is damaged"):
        paused.resume("r", "approve")


def test_a_span_that_is_its_own_parent_is_damage_and_hangs_no_follower(path, paused):
    sql(path, "UPDATE brain_entries SET body = replace(body, '[[1,0,', '[[1,1,')")
    with pytest.raises(StoreError, match="is damaged"):
        list(paused.follow("r"))


def test_a_question_that_lost_its_choices_is_still_decided(path, paused):
    sql(path, "UPDATE brain_entries SET body = replace(body, '\"choices\"', '\"lost\"')")
    with open_store(path) as store:
        assert "choices" not in store.load("r").waiting_for
    assert paused.resume("r", "approve").answer == "Draft"


@pytest.mark.parametrize("summary", ["{", "{}", '{"usage": [], "stop": true}'])
def test_a_wrong_summary_is_damage(path, paused, summary):
    sql(path, "UPDATE brain_runs SET summary = ?", summary)
    with open_store(path) as store:
        for read in store.runs, lambda: store.load("r"):
            with pytest.raises(StoreError, match="is damaged"):
                read()


def test_a_turn_whose_text_is_not_text_is_damage(path):
    chat = Conversation(path)
    Agent(memory=chat, model=ScriptedModel(["Hello"])).run("Hi")
    sql(path, "UPDATE brain_turns SET body = ?", '{"messages": [["user", 7]], "texts": []}')
    with pytest.raises(StoreError, match="is damaged"):
        chat.recent_turns()


def test_a_turn_whose_untrusted_source_is_not_text_is_damage(path):
    chat = Conversation(path)
    read = tool(lambda: "A page", name="read", untrusted=True)
    model = ScriptedModel([[ToolCall("read", {})], "Hello"])
    ReActAgent([read], memory=chat, model=model).run("Hi")
    sql(path, "UPDATE brain_turns SET body = replace(body, ?, ?)", 'trusted":[', 'trusted":[{},')
    with pytest.raises(StoreError, match="is damaged"):
        chat.recent_turns()


@pytest.mark.parametrize("text", ['"application/pdf"', '"a.pdf"'])
def test_an_attachment_with_a_wrong_value_is_damage(path, text):
    file = Attachment(b"%PDF-1.4 %%EOF", name="a.pdf")
    Runner(Agent(), model=ScriptedModel(["Empty"]), store=path).run(["Read", file], run_id="r")
    sql(path, "UPDATE brain_entries SET body = replace(body, ?, '1.5')", text)
    with open_store(path) as store, pytest.raises(StoreError, match="is damaged"):
        store.load("r")
