"""Summaries, late answers, forks, interruptions and the histories that callers keep."""

import asyncio
import contextlib
import multiprocessing
import os
import re
import signal
import threading
import time

import pytest

from brain import patterns as p
from brain.errors import ConfigError, ContextOverflowError
from brain.memory import Conversation
from brain.patterns import HITL, Agent, Budget, Chat, Message, Reply, Runner, ToolCall
from brain.stores import open_store
from brain.testing import ScriptedModel
from tests.parts import Ask, boom
from tests.pictures import PDF
from tests.stores.raw import dump, needs_signals, sql, start

FILL = " and so on" * 8


def texts(messages):
    return [message.text for message in messages]


def is_summary(messages):
    return "Summarise this conversation" in messages[-1].text


def marked(messages):
    return " ".join(dict.fromkeys(re.findall(r"#\w+", " ".join(texts(messages)))))


def model(window=None):
    """Its summary keeps every #word, and it refuses more than `window` characters."""

    def reply(messages):
        if window and len("".join(texts(messages))) > window:
            raise ContextOverflowError("too long")
        return marked(messages) or "None." if is_summary(messages) else "Noted."

    return ScriptedModel(reply)


def fill(runner, count=10):
    return [runner.run(f"more{FILL}", conversation="u") for _ in range(count)]


@pytest.mark.parametrize("stored", [False, True])
def test_a_kept_history_costs_what_a_conversation_does(store, stored):
    runners = [
        Runner(Chat(Agent(), max_tokens=200), model=model(), store=store if stored else None)
        for _ in "ab"
    ]
    history = []
    for n in range(40):
        runners[0].run(f"#{n}{FILL}", conversation="u")
        history += runners[1].run(f"#{n}{FILL}", history=history).metadata["turn"]
    assert runners[0].model.calls == runners[1].model.calls
    assert 40 < len(runners[1].model.calls) < 52
    if stored:
        turns = str(sql(store, "SELECT body FROM brain_turns"))
        assert [each.count(f'"#0{FILL}"') for each in (dump(store), turns)] == [2, 2]


def test_a_history_is_recognised_only_under_its_own_context():
    runner = Runner(Chat(p.PatternChain([str.upper, Agent()])), model=model())
    turn = runner.run("#a", history=[], context="ada").metadata["turn"]
    runner.run("#b", history=turn, context="bob"), runner.run("#c", history=turn, context="ada")
    assert list(map(marked, runner.model.calls)) == ["#A", "#B", "#A #C"]


def test_a_history_outlasts_a_pause_and_goes_with_the_last_run_that_had_it(store):
    def runner():
        return Runner(
            Chat(p.PatternRouter({"#": Agent()}, lambda t: p.ask_human("Who?"))),
            model=sees,
            store=store,
        )

    sees, history = model(), [Message("user", "#old", attachments=[p.Attachment(PDF)])]
    for id in ("first", "second"):
        runner().run(f"#{id}", history=history, run_id=id)
        history += runner().resume(id, "#").metadata["turn"]
    runner().run("#third", history=history, run_id="third")
    assert open_store(store).prune(0) == 2
    runner().resume("third", "#")
    assert marked(sees.calls[-1]) == "#old #first #second #third"
    open_store(store).delete("third")
    for table in ("brain_turns", "brain_links", "brain_files"):
        assert sql(store, f"SELECT * FROM {table}") == []


def test_memory_holds_only_the_latest_histories(monkeypatch):
    monkeypatch.setattr("brain.memory._storage.MAX_HISTORY_BYTES", 10_000)
    chat = Chat(p.PatternChain([str, Agent()]), model=model())
    turns = [chat.run(f"#{n}", history=[]).metadata["turn"] for n in range(20)]
    chat.run("#a", history=turns[-1]), chat.run("#b", history=turns[0])
    assert list(map(marked, chat.model.calls[-2:])) == ["#19 #a", "#b"]


def reviewed(store):
    routes = {"#": HITL(lambda task: "#answer"), "m": Agent()}
    chat = Chat(p.PatternRouter(routes, lambda task: task[0]), max_tokens=100)
    return Runner(chat, model=model(), store=store)


def test_the_answer_of_a_turn_that_was_summarised_while_it_waited_is_shown(store):
    runner = reviewed(store)
    paused = runner.run("#ask", conversation="u")
    fill(runner)
    assert "#ask" in runner.model.calls[-1][0].text
    runner.resume(paused, "approve")
    fill(runner, 1)
    assert "#answer" in marked(runner.model.calls[-1])
    fill(runner)
    assert "#answer" in runner.model.calls[-1][0].text


def test_so_is_that_of_a_fork(store):
    runner = reviewed(store)
    first = runner.resume(runner.run("#ask", conversation="u"), "approve")
    fill(runner)
    fork = runner.fork(first, at=next(s for s in first.trace.walk() if s.name == "HITL"))
    assert texts(runner.pattern.conversation("u").messages[:2]) == ["#ask", "#answer"]
    runner.resume(fork, {"decision": "edit", "text": "#better"})
    fill(runner, 1)
    assert "#better" in marked(runner.model.calls[-1])


def test_a_stopped_turn_that_is_resumed_after_later_ones_loses_none(store):
    chat, sees = Chat(Agent(), max_tokens=100), model()

    def runner(**options):
        return Runner(chat, model=sees, store=store, **options)

    for n in range(12):
        budget = Budget(model_calls=0) if n == 3 else None
        runner(budget=budget).run(f"#{n}{FILL}", conversation="u", run_id=str(n))
    runner().resume("3")
    assert marked(sees.calls[-1]) == "#0 #1 #2 #3"
    runner().run("#12", conversation="u")
    assert set(marked(sees.calls[-1]).split()) == {f"#{n}" for n in range(13)}


@pytest.mark.parametrize("bad", [Reply("Half of", cut_off=True), " "])
def test_a_summary_that_is_cut_off_has_failed(bad):
    writer = ScriptedModel([bad, *["The gist."] * 9])
    chat = Chat(agent := Agent(model=model()), max_tokens=100, model=writer)
    chat.run("#first", conversation="u")
    fill(chat, 6)
    assert "Half of" not in str(agent.model.calls) and "left out" in str(agent.model.calls)
    assert "#first" in writer.calls[1][0].text and "left out" not in str(agent.model.calls[-1])


def test_a_summary_names_the_files_of_its_turns():
    chat = Chat(Agent(), max_tokens=100, model=model())
    chat.run(["See", p.Attachment(PDF, name="lease.pdf")], conversation="u")
    fill(chat)
    assert "lease.pdf" in next(filter(is_summary, chat.model.calls))[0].text
    assert "lease.pdf" in chat.model.calls[-1][0].text


READERS = {
    "Agent": lambda: Chat(Agent()),
    "ReActAgent": lambda: Chat(p.ReActAgent([])),
    "RAGAgent": lambda: Chat(p.RAGAgent(lambda query: ["A passage."], preamble=[])),
    "ask_model": lambda: Chat(Ask()),
    "memory": lambda: Chat(Agent(memory=Conversation())),
}


@pytest.mark.parametrize("name", READERS)
def test_turns_that_overflow_the_window_are_summarised(name):
    runner = Runner(READERS[name](), model=model(window=1200))
    runner.run("#peanuts", conversation="u")
    assert all(result.ok for result in fill(runner, 40))
    assert marked(runner.model.calls[-1]) == "#peanuts"
    assert sum(map(is_summary, runner.model.calls)) < 12


def test_so_are_those_that_outgrow_a_window_that_is_known():
    runner = Runner(Chat(p.ReActAgent([], context_tokens=1000)), model=model())
    runner.run("#peanuts", conversation="u")
    fill(runner, 60)
    assert marked(runner.model.calls[-1]) == "#peanuts" and len(runner.model.calls[-1]) < 60


def test_a_resume_after_an_overflow_repeats_no_call(store):
    def reply(messages):
        if len(messages) > 6:
            raise ContextOverflowError("too long")
        return ToolCall("pay") if messages[-1].text == "pay" else "Done."

    def runner():
        pay = p.tool(lambda: "Paid.", name="pay", approval=True)
        return Runner(Chat(p.ReActAgent([pay])), model=sees, store=store)

    sees = ScriptedModel(reply)
    fill(runner(), 3)
    paused = runner().run("pay", conversation="u")
    assert any(map(is_summary, sees.calls))
    sees.calls.clear()
    assert runner().resume(paused.run_id, "approve").answer == "Done."
    assert [call[-1].text for call in sees.calls if not is_summary(call)][-1] == "Paid."
    assert "pay" not in [call[-1].text for call in sees.calls]


@pytest.mark.parametrize("last", [boom, HITL(), p.Guard(str, before=lambda task: False)])
def test_a_fork_that_gives_no_answer_leaves_the_first_runs_turn(store, last):
    def runner(last):
        return Runner(Chat(p.PatternChain([str.upper, ("last", last)])), store=store)

    first = runner(str).run("a", conversation="u")
    assert not runner(last).fork(first, at=[*first.trace.walk()][-1]).ok
    assert texts(Conversation(store, id="u").messages) == ["a", "A"]


def test_so_does_one_whose_answer_is_withheld(store):
    def runner(answer):
        agent = Agent(memory=Conversation(store), model=ScriptedModel([answer]))
        return Runner(p.Guard(agent, after=lambda result: result.answer == "Good"), store=store)

    first = runner("Good").run("a")
    assert not runner("Bad").fork(first, at=[*first.trace.walk()][-1]).ok
    assert texts(Conversation(store).messages) == ["a", "Good"]


@pytest.mark.parametrize("at", [1, 2])
def test_a_fork_of_an_agent_with_a_memory_sees_only_earlier_turns(store, at):
    runner = Runner(Agent(memory=Conversation(store)), model=model(), store=store)
    results = [runner.run(f"#{n}") for n in range(3)]
    runner.fork(results[1], at=[*results[1].trace.walk()][at])
    assert marked(runner.model.calls[-1]) == "#0 #1"
    assert len(Conversation(store).messages) == 6


@pytest.mark.parametrize("kind", ["chat", "memory", "redacted"])
def test_a_stream_that_is_closed_keeps_its_message_and_the_work_so_far(kind):
    sees = ScriptedModel(lambda m: ToolCall("look") if m[-1].text == "#find" else "Done.")
    memory = Conversation() if kind == "memory" else None
    agent = p.ReActAgent({"look": lambda: "#found"}, memory=memory, model=sees)
    pattern = Chat(p.PatternChain([str, agent]) if kind == "redacted" else agent)
    with contextlib.closing(pattern.stream("#find", conversation="u")) as events:
        next(e for e in events if e.kind == "start" and "#found" in str(e.data))
    pattern.run("#next", conversation="u")
    assert marked(sees.calls[-1]) == "#find #found #next"
    assert "interrupted" in sees.calls[-1][2].text


def test_a_copy_of_a_chat_shares_its_conversations():
    chat = Chat(Agent(), model=model())
    chat.run("#a", conversation="u")
    copy = p.replace(Runner(chat), {"pattern.max_tokens": 500})
    copy.run("#b", conversation="u")
    chat.max_tokens = 900
    chat.run("#c", conversation="u")
    assert marked(chat.model.calls[-1]) == "#a #b #c"


CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
ASKS = {"role": "assistant", "content": None, "tool_calls": [CALL]}
TELLS = {"role": "tool", "tool_call_id": "c1", "content": "2"}


def test_a_history_keeps_its_tool_calls(store):
    runner = Runner(Chat(Agent()), model=model(), store=store)
    runner.run("And?", history=[{"role": "user", "content": "Add"}, ASKS, TELLS])
    _, asks, tells, _ = runner.model.calls[0]
    assert (asks.tool_calls, tells.tool_call_id) == ((ToolCall("add", {"a": 1}, "c1"),), "c1")


@pytest.mark.parametrize(
    "history",
    [[ASKS], [TELLS], [ASKS, {"role": "tool", "content": "2"}], [{**ASKS, "tool_calls": ["add"]}]],
)
def test_one_whose_calls_and_results_do_not_pair_is_refused(history):
    with pytest.raises(ConfigError, match="history"):
        Chat(str).run("And?", history=history)


def test_examples_in_a_chat_are_marked_as_such():
    examples, sees = [("Cancel my order", "a")], ScriptedModel(lambda messages: "a")
    router = p.PatternRouter(
        {"a": Agent(examples=examples)}, p.classify({"a": "A"}, examples=examples)
    )
    Chat(p.Parallel([router, p.RAGAgent(lambda query: ["A passage."])]), model=sees).run(
        "#Hi", history=[]
    )
    asked = [
        m.text for call in sees.calls for m in call if m.role == "user" and "#Hi" not in m.text
    ]
    assert len(asked) > 2 and all(text.startswith("(An example") for text in asked)
    Agent(examples=examples, model=sees).run("Hi")
    assert sees.calls[-1][0].text == "Cancel my order"


def test_an_async_stream_has_kept_its_message_by_the_time_it_is_closed():
    def slow_to_stop(task):
        try:
            return Agent(model=model()).run(task)
        finally:
            time.sleep(0.05)

    async def main():
        async with contextlib.aclosing(chat.astream("#first", conversation="u")) as events:
            async for event in events:
                if event.path[-1] == "Agent":
                    break
        return chat.conversation("u").messages

    chat = Chat(slow_to_stop)
    assert marked(asyncio.run(main())) == "#first"


def dies_in_a_child(task):
    p.once(str, task)
    if multiprocessing.parent_process():
        os.kill(os.getpid(), signal.SIGKILL)
    return task


def mortal_chat(store, sees):
    rag = p.RAGAgent(lambda query: ["A passage."], preamble=[], model=sees)
    return Runner(Chat(p.Parallel([dies_in_a_child, rag], max_workers=1)), store=store)


def take_a_turn_and_die(store):
    mortal_chat(store, model()).run("#killed", conversation="u", run_id="r")


@needs_signals
def test_a_turn_whose_process_was_killed_is_resumed_with_the_turns_before_it(store):
    (process := start(take_a_turn_and_die, store)).join()
    assert process.exitcode == -signal.SIGKILL
    runner = mortal_chat(store, sees := model())
    runner.run("#later", conversation="u")
    assert runner.resume("r").ok and marked(sees.calls[-1]) == "#killed"


def test_a_history_is_whole_though_its_runs_are_deleted_meanwhile(store):
    runner, history, is_over = (
        Runner(Chat(Agent()), model=model(), store=store),
        [],
        threading.Event(),
    )

    def prune():
        while not is_over.wait(0.001):
            open_store(runner.store).prune(0)

    (thread := threading.Thread(target=prune)).start()
    try:
        for n in range(30):
            history += runner.run(f"#{n}", history=history).metadata["turn"]
    finally:
        is_over.set()
        thread.join()
    assert list(map(len, runner.model.calls)) == list(range(1, 60, 2))
