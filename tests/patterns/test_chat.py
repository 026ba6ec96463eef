"""A conversation around any tree."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from brain import patterns as p
from brain.errors import ConfigError, ModelError
from brain.patterns import HITL, Agent, Chat, Message, Runner, current_run
from brain.testing import ScriptedModel
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern
from tests.parts import Ask, Do, boom, echo_model
from tests.stores.raw import dump


def texts(messages):
    return [message.text for message in messages]


def seeing(task):
    return " | ".join(texts(current_run().history))


@pytest.mark.parametrize("name", [*AGENTS, *COMBINATORS])
def test_every_model_call_sees_the_earlier_turns_of_its_own_user(name, tmp_path):
    chat = Chat(every_pattern(name, Ask()))
    runner = Runner(chat, model=Obliging(), store=tmp_path / "runs.db")
    first = runner.run("@ada", conversation="ada")
    runner.run("@bob", conversation="bob")
    second = runner.run("Again", conversation="ada")
    calls = [span.messages for span in second.trace.walk() if span.kind == "model"]
    assert calls and all("@ada" in str(call) and "@bob" not in str(call) for call in calls)
    turns = ["@ada", first.answer, "Again", second.answer]
    assert texts(chat.conversation("ada").messages) == turns


def test_the_store_is_its_own_else_the_runners_else_memory(store, tmp_path):
    Runner(Chat(str.upper), store=store).run("a")
    Runner(Chat(str.upper, store=tmp_path / "own.db"), store=store).run("b")
    Runner(chat := Chat(str.upper), store=store)
    assert texts(chat.conversation().messages) == ["a", "A"]
    assert texts(Chat(str, store=tmp_path / "own.db").conversation().messages) == ["b", "B"]
    assert Chat(str).conversation().messages == []


def test_a_caller_may_keep_the_history():
    chat, history = Chat(seeing), [{"role": "user", "content": "a"}, Message("assistant", "b")]
    history += chat.run("c", history=history).metadata["turn"]
    assert chat.run("d", history=history).answer == "a | b | c | a | b"
    assert chat.conversation().messages == []
    for wrong in ({"history": "a"}, {"history": [1]}, {"history": [], "conversation": "a"}):
        with pytest.raises(ConfigError, match="history"):
            chat.run("x", **wrong)


def test_a_turn_that_waits_keeps_its_place(store):
    def runner():
        routes = {"refund": HITL(lambda task: "a draft"), "see": seeing}
        return Runner(Chat(p.PatternRouter(routes, str)), store=store)

    paused = runner().run("refund", conversation="u")
    waiting = runner().run("see", conversation="u").answer
    assert waiting == "refund | (This request is waiting for a person to decide.)"
    runner().resume(paused.run_id, {"decision": "edit", "text": "Refunded."})
    assert texts(runner().pattern.conversation("u").messages) == [
        "refund",
        "Refunded.",
        "see",
        waiting,
    ]


def test_a_resumed_turn_sees_neither_itself_nor_later_ones():
    chat = Chat(p.PatternChain([HITL(), seeing]))
    chat.resume(chat.run("a"), "approve")
    second = chat.run("b")
    chat.run("c")
    assert chat.resume(second, "approve").answer == "a | "


def test_no_draft_or_withheld_answer_becomes_a_turn():
    for failing in (p.Guard(lambda task: "secret", after=lambda result: False), boom):
        (chat := Chat(failing)).run("x")
        assert chat.conversation().messages == []
    chat = Chat(HITL(lambda task: "secret"))
    chat.resume(chat.run("x"), "reject")
    assert texts(chat.conversation().messages) == ["x", "(A person turned this request down.)"]


def test_messages_at_once_lose_none(store):
    together = threading.Barrier(8)
    chat = Chat(lambda task: (together.wait(), task.upper())[1])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(Runner(chat, store=store).run, "aabbcdef"))
    said = texts(chat.conversation().messages)
    assert sorted(zip(said[::2], said[1::2], strict=True)) == [(c, c.upper()) for c in "aabbcdef"]


def test_a_runs_record_does_not_repeat_the_conversation(store):
    runner = Runner(Chat(Agent()), model=ScriptedModel(["Noted.", "Yes."]), store=store)
    runner.run("A secret", run_id="first")
    runner.run("Remember?")
    runner.store.delete("first")
    assert "A secret" not in dump(store)


def test_a_swarm_goes_on_with_the_agent_that_spoke_last(store):
    def runner():
        swarm = p.Swarm(
            {"desk": lambda task: "One moment.\nHANDOFF: bank", "bank": HITL(str.upper)}
        )
        return Runner(Chat(swarm), store=store)

    paths = []
    for user in ("ada", "ada", "bob"):
        done = runner().resume(runner().run("Hello", conversation=user).run_id, "approve")
        paths.append(done.metadata["path"])
    assert paths == [["desk", "bank"], ["bank"], ["desk", "bank"]]


@pytest.mark.parametrize("reply", ["Hello.\nHANDOFF: b", "HANDOFF: b\nHello.", "Hello. HANDOFF: b"])
@pytest.mark.parametrize("other", ["Done.", "Back.\n**HANDOFF:** a", "HANDOFF: nobody"])
def test_a_handoff_line_never_reaches_the_user(reply, other):
    swarm = p.Swarm({"a": Agent(model=ScriptedModel(lambda m: reply)), "b": lambda task: other})
    assert "HANDOFF" not in "".join(Chat(swarm).stream_text("Hi"))


@pytest.mark.parametrize(
    ("rewritten", "query"),
    [
        ("How long is the kettle's warranty?", "How long is the kettle's warranty?"),
        ("Two years.", "Tell me of the kettle. How long is its warranty?"),
        ("How long is its warranty?", "Tell me of the kettle. How long is its warranty?"),
    ],
)
def test_a_follow_up_is_searched_for_as_it_is_meant(rewritten, query):
    queries, model = [], ScriptedModel(["It boils.", rewritten, "Two years."])
    chat = Chat(p.RAGAgent(lambda query: queries.append(query) or ["A passage."]), model=model)
    chat.run("Tell me of the kettle.")
    assert "".join(chat.stream_text("How long is its warranty?")) == "Two years."
    assert queries == ["Tell me of the kettle.", query]


def test_old_turns_are_sent_as_a_summary_which_is_seldom_made(store):
    model = ScriptedModel(lambda messages: f"summary {len(model.calls)}")
    for turn in range(30):
        chat = Chat(
            lambda task: seeing(task)[:60].ljust(60), store=store, max_tokens=300, model=model
        )
        answer = chat.run(f"turn {turn}").answer
    assert answer.startswith(f"(A summary of our conversation so far: summary {len(model.calls)})")
    assert 2 <= len(model.calls) <= 6 and "summary 1" in model.calls[1][0].text
    summarised = " ".join(call[0].text for call in model.calls)
    assert all(summarised.count(f"user: turn {n}\n") == 1 for n in range(15))
    assert len(chat.conversation().messages) == 60
    chat.conversation().clear()
    assert chat.run("anew").answer.strip() == ""


def test_a_summary_that_fails_loses_no_turn(caplog):
    model = ScriptedModel([ModelError("down"), "The gist."])
    chat = Chat(Do(lambda task: "b" * 200), max_tokens=150, model=model)
    assert all(chat.run(f"turn {n}").ok for n in range(5)) and "summary failed" in caplog.text
    assert "turn 0" in model.calls[1][0].text


def test_a_classifier_sees_the_turns_and_its_tokens_are_not_shown():
    model = ScriptedModel(["orders", "It has left.", "orders", "On Monday."])
    router = p.PatternRouter({"orders": Agent()}, p.classify({"orders": "Orders."}))
    support = Runner(Chat(router), model=model)
    assert list(support.stream_text("Where is it?")) == ["It", " has", " left."]
    assert list(support.stream_text("When?")) == ["On", " Monday."]
    assert texts(model.calls[2])[:2] == ["Where is it?", "It has left."]


def test_a_chat_inside_a_chat_has_the_outer_ones_turns():
    outer = Chat(inner := Chat(Agent()), model=echo_model())
    outer.run("a", conversation="ada")
    assert inner.conversation().messages == []


def test_an_unknown_role_in_history_is_refused_in_plain_words():
    with pytest.raises(ConfigError, match=r"A role in history is user, assistant.*'human'"):
        Chat(lambda task: task).run("Hi", history=[{"role": "human", "content": "Hello"}])
