"""What a run had before it waited for a person, it has afterwards."""

import collections
import logging
import sqlite3

import pytest

from brain.errors import ConfigError, StoreError
from brain.memory import Conversation, SemanticMemory
from brain.patterns import (
    HITL,
    Agent,
    PatternChain,
    PatternResult,
    ReActAgent,
    ReflexionAgent,
    Retry,
    Runner,
    current_run,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Calls, Do, echo_model
from tests.stores.interrupts import watching
from tests.stores.raw import needs_signals, start


@tool(approval=True)
def greet(task):
    return f"{task}, {current_run().context['user']}"


@tool(approval=True)
def pay(amount: int):
    return "paid"


def begin_greeting(store):
    Runner(greet, store=store).run("Hello", run_id="r", context={"user": "admin"})


def test_the_process_that_was_given_a_context_keeps_it(store):
    begin_greeting(store)
    assert Runner(greet, store=store).resume("r", "approve").answer == "Hello, admin"


@needs_signals
def test_another_process_must_give_the_context_again(store):
    start(begin_greeting, store).join()
    runner = Runner(greet, store=store)
    for go_on in (lambda: runner.resume("r", "approve"), lambda: runner.run("Hello", run_id="r")):
        with pytest.raises(ConfigError, match="was given a context"):
            go_on()
    assert open_store(store).audit("r") == [] and len(open_store(store).runs("suspended")) == 1
    assert runner.resume("r", "approve", context={"user": "ada"}).answer == "Hello, ada"
    assert runner.resume("r").answer == "Hello, ada"


@pytest.mark.parametrize("caller", [ReActAgent([pay]), Do(lambda task: pay(250))])
def test_an_argument_that_equals_the_context_is_shown(caller):
    model = ScriptedModel([ToolCall("pay", {"amount": 250})])
    question = Runner(caller, model=model).run("x", context=250).waiting_for
    assert (question["question"], question["draft"]) == ("Allow pay(amount=250)?", {"amount": 250})


def test_a_persons_edit_is_what_the_model_the_conversation_and_the_result_tell(store):
    model, chat = ScriptedModel([ToolCall("pay", {"amount": 500}), "Done."]), Conversation()

    def runner():
        return Runner(ReActAgent([pay], memory=chat), model=model, store=store)

    edit = {"decision": "edit", "arguments": {"amount": 50}}
    done = runner().resume(runner().run("Settle it"), edit)
    for told in (repr(model.calls[1]), repr(chat.messages), done.explain()):
        assert "50" in told and "500" not in told and "A person changed" in told


def test_an_edit_of_a_step_is_explained_and_stays_out_of_its_answer():
    chain = PatternChain([pay])
    done = chain.resume(chain.run("500"), {"decision": "edit", "arguments": {"amount": 50}})
    assert (done.answer, done.steps[0].action_input) == ("paid", {"amount": 50})
    assert 'edited by a person: pay({"amount": 50})' in done.explain()


def test_two_runs_that_ask_the_same_have_different_question_ids(store):
    runner = Runner(HITL(), store=store)
    first, second = (runner.run("x", run_id=name).waiting_for["id"] for name in "ab")
    runner.store.delete("a")
    assert len({first, second, runner.run("x", run_id="a").waiting_for["id"]}) == 3
    with pytest.raises(ConfigError, match="no open question"):
        runner.resume("b", answers={first: "approve"})


class Tally(dict):
    pass


class Linked(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.source = object()


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        (collections.defaultdict(list, a=[1]), True),
        (collections.OrderedDict(a=1), True),
        (Tally(a=1), True),
        (type("Name", (str,), {})("ada"), True),
        (Linked(a=1), False),
    ],
)
def test_a_value_keeps_its_type_or_a_warning_names_it(tmp_path, caplog, value, kept):
    runner = Runner(lambda task: PatternResult(value={"tally": value}), store=tmp_path / "db")
    with caplog.at_level(logging.WARNING):
        stored = runner.store.load(runner.run("x").run_id).value["tally"]
    assert (stored, type(stored) is type(value), "'tally'" in caplog.text) == (
        value,
        kept,
        not kept,
    )
    assert type(value) is not collections.defaultdict or stored["new"] == []


@pytest.mark.parametrize("kind", ["conversation", "lessons"])
def test_a_memory_that_cannot_be_written_is_no_childs_failure(tmp_path, kind):
    calls = Calls()
    if kind == "conversation":
        agent, method = Agent(memory=Conversation(tmp_path / "memory.db")), "update"
    else:
        lessons, method = SemanticMemory(tmp_path / "memory.db"), "remember"
        agent = ReflexionAgent(
            evaluator=lambda answer: (0, "No."), lessons=lessons, best_effort=True
        )

    def writes_memory(frame, event, argument):
        is_statement = event == "c_call" and argument.__qualname__ == "Connection.execute"
        while is_statement and frame and frame.f_code.co_name != method:
            frame = frame.f_back
        return is_statement and frame is not None

    def fill_the_disk():
        error = sqlite3.OperationalError("database or disk is full")
        error.sqlite_errorcode = sqlite3.SQLITE_FULL
        raise error

    chain = Retry(PatternChain([tool(calls.step), agent]), backoff=0)
    runner = Runner(chain, model=echo_model(), store=tmp_path / "runs.db")
    with pytest.raises(StoreError, match="full"), watching(writes_memory, 0, fill_the_disk):
        runner.run("x", run_id="r")
    assert (runner.resume("r").ok, calls) == (True, ["x"])
