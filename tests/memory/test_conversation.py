import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from brain.authoring import BasePattern, Bookmark, PatternResult
from brain.errors import ConfigError, StoreFormatError
from brain.memory import Conversation, SemanticMemory
from brain.patterns import HITL, Agent, Message, PatternChain, ReActAgent, Runner, ask_human
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.memory.sample import HISTORY, SAMPLES, TURN, WITH_FILE, desk
from tests.parts import Calls, Do, echo_model
from tests.stores.raw import dump, sql


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def place(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return tmp_path / "chat.db" if request.param == "sqlite" else None


def texts(messages):
    return [message.text for message in messages]


def test_an_agent_sees_earlier_turns_with_their_tool_calls(place):
    chat = Conversation(place)
    model = ScriptedModel([ToolCall("step", {"task": "a\0\ud800"}), "first", "second"])
    agent = ReActAgent([Calls().step], memory=chat, model=model)
    agent.run("one")
    agent.run("two")
    assert model.calls[2][1:] == chat.messages[:-1]
    assert texts(chat.messages) == ["one", "", "a\0\ud800!", "first", "two", "second"]
    assert chat.messages[1].tool_calls[0].id == chat.messages[2].tool_call_id
    assert pickle.loads(pickle.dumps(chat)).messages == chat.messages
    chat.clear()
    assert chat.messages == []


def test_only_the_newest_whole_turns_that_fit_are_sent(place):
    chat, model = Conversation(place, max_tokens=70), echo_model()
    for task in ("old", "long " * 80, "new " * 10, "newer"):
        Agent(memory=chat, model=model).run(task)
    assert texts(model.calls[-1]) == ["new " * 10, f"<{'new ' * 10}>", "newer"]
    assert len(chat.messages) == 8


def test_the_same_exchange_twice_is_two_turns(place):
    chat = Conversation(place)
    agent = Agent(memory=chat, model=ScriptedModel(lambda messages: "yes"))
    PatternChain([agent, agent]).run("yes")
    for _ in range(2):
        Runner(agent).run("yes", run_id="chat")
    assert len(chat.messages) == 8


def test_failures_and_repairs_are_not_remembered():
    chat = Conversation()
    agent = Agent(output=int, memory=chat, model=ScriptedModel([OSError(), "many", "3"]))
    assert [agent.run(task).ok for task in "ab"] == [False, True]
    assert texts(chat.messages) == ["b", "3"]


def test_a_resumed_run_does_not_add_its_turn_twice(store):
    def runner():
        chat = Conversation(open_store(store))

        def note(task):
            chat.add_turn([Message("user", "noted")])
            return ask_human("Go on?")

        chain = PatternChain([Agent(memory=chat), HITL(), Do(note)])
        return Runner(chain, model=echo_model(), store=store)

    runner().run("x", run_id="r")
    runner().resume("r", "approve")
    assert runner().resume("r", "yes").ok
    assert texts(Conversation(store).messages) == ["x", "<x>", "noted"]


def test_two_threads_with_two_ids_in_one_store_see_only_their_own(store):
    def talk(name):
        model = echo_model()
        for n in range(10):
            Agent(memory=Conversation(store, id=name), model=model).run(f"{name}{n}")
        return texts(model.calls[-1])

    with ThreadPoolExecutor(2) as pool:
        for name, sent in zip("ab", pool.map(talk, "ab"), strict=True):
            assert sent[::2] == [f"{name}{n}" for n in range(10)]
    Conversation(store, id="a").clear()
    assert len(Conversation(store, id="b").messages) == 20


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("conversations-*.db")), ids=lambda p: p.stem)
def test_a_released_file_opens_whole(sample, tmp_path):
    copy = shutil.copy(sample, tmp_path)
    assert Conversation(copy, id="ada").messages == TURN
    assert texts(Conversation(copy, id="bob", max_tokens=50).recent_turns()[0]) == ["Hi", "Hello"]


def test_a_newer_format_is_refused(store):
    Conversation(store).add_turn(TURN)
    sql(store, "UPDATE brain_formats SET version = version + 1")
    with pytest.raises(StoreFormatError, match="Upgrade"):
        Agent(memory=Conversation(store), model=echo_model()).run("x")


def test_the_wrong_kind_of_memory_is_explained():
    with pytest.raises(ConfigError, match="as_tools"):
        Agent(memory=SemanticMemory())


def test_stored_runs_do_not_each_keep_the_conversation_again(store):
    chat = Conversation(store)
    runner = Runner(Agent(memory=chat), model=echo_model(), store=store)
    results = [runner.run(f"the distinct text of turn {n}.") for n in range(5)]
    assert dump(store).count('"the distinct text of turn 0."') == 1
    assert len(results[-1].trace.children[0].children[0].messages) == 9
    stored = open_store(store).load(results[-1].run_id).trace.children[0].children[0]
    assert stored.messages[0].text == "(8 messages from the agent's memory)"


def test_a_turn_that_is_too_large_is_sent_without_its_tool_calls(place):
    model = ScriptedModel(["Hello", ToolCall("read"), "It is long.", "Yes", "Bye"])
    chat = Conversation(place, max_tokens=70)
    agent = ReActAgent({"read": lambda: "page " * 200}, memory=chat, model=model)
    for task in ("Hi", "Read it.", "Sure?", "Thanks"):
        agent.run(task)
    assert texts(model.calls[3][1:]) == ["Hi", "Hello", "Read it.", "It is long.", "Sure?"]
    assert texts(model.calls[4][1:-2]) == texts(model.calls[3][1:])


def test_the_last_question_and_answer_are_sent_whatever_their_size(place):
    agent = Agent(memory=Conversation(place, max_tokens=1), model=echo_model())
    for task in "abc":
        agent.run(task)
    assert texts(agent.model.calls[-1]) == ["b", "<b>", "c"]


def test_a_long_conversation_is_read_whole_and_in_order(place):
    chat = Conversation(place)
    for n in range(205):
        chat.add_turn([Message("user", str(n))])
    assert texts(chat.messages) == [str(n) for n in range(205)]


@pytest.mark.parametrize("stored", [False, True])
def test_equal_turns_of_one_run_are_each_added_once_across_pauses(place, store, stored):
    chat = Conversation(place)

    class Nag(BasePattern):
        def run(self, task, **kwargs):
            bookmark = Bookmark()
            for n in range(bookmark.state or 0, 3):
                with bookmark.at(n):
                    chat.add_turn([Message("user", "Well?")])
                    ask_human("Again?")
            return PatternResult("done")

    runner = Runner(Nag(), store=store if stored else None)
    result = runner.run("x")
    for added in (1, 2, 3):
        assert len(chat.messages) == added
        result = runner.resume(result, "yes")
    assert result.ok and len(chat.messages) == 3


def test_format_2_has_attachments_and_format_1_gains_them_with_a_write(tmp_path):
    first, second = (shutil.copy(SAMPLES / f"conversations-{n}.db", tmp_path) for n in (1, 2))
    assert Conversation(second, id="eve").messages == WITH_FILE
    assert Conversation(first, id="ada").messages == TURN
    assert sql(str(first), "SELECT version FROM brain_formats") == [(1,)]
    Conversation(first, id="ada").add_turn(WITH_FILE)
    assert Conversation(first, id="ada").messages == TURN + WITH_FILE
    assert sql(str(first), "SELECT version FROM brain_formats") == [(3,)]


def test_format_3_has_what_each_step_was_given_and_the_histories(tmp_path):
    sent = []
    runner = desk(shutil.copy(SAMPLES / "conversations-3.db", tmp_path), sent)
    runner.run("Next", conversation="zoe")
    runner.resume("waiting", "Go", context="zoe")
    runner.run("Again", history=HISTORY, context="zoe")
    assert "The gist." in sent[0][0] and "Order 7 is on card [card]" in sent[0]
    assert sent[1:] == [["Card [card]", "Noted.", last] for last in ("Go", "Again")]
