"""A conversation around any tree."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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
def test_all_but_a_workers_model_calls_see_the_earlier_turns_of_its_own_user(name, tmp_path):
    chat = Chat(every_pattern(name, Ask()))
    runner = Runner(chat, model=Obliging(), store=tmp_path / "runs.db")
    first = runner.run("@ada", conversation="ada")
    runner.run("@bob", conversation="bob")
    second = runner.run("Again", conversation="ada")
    spans = list(second.trace.walk())
    in_tools = {inner for span in spans if span.kind == "tool" for inner in span.walk()}
    calls = [span for span in spans if span.kind == "model"]
    assert calls and not any("@bob" in str(call.messages) for call in calls)
    assert all(("@ada" in str(call.messages)) != (call in in_tools) for call in calls)
    turns = ["@ada", first.answer, "Again", second.answer]
    assert texts(chat.conversation("ada").messages) == turns


def test_the_store_is_its_own_else_the_runners_else_memory(store, tmp_path):
    Runner(Chat(str.upper), store=store).run("a", conversation="u")
    Runner(Chat(str.upper, store=tmp_path / "own.db"), store=store).run("b", conversation="u")
    Runner(chat := Chat(str.upper), store=store)
    assert texts(chat.conversation("u").messages) == ["a", "A"]
    assert texts(Chat(str, store=tmp_path / "own.db").conversation("u").messages) == ["b", "B"]
    assert Chat(str).conversation("u").messages == []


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
    chat.resume(chat.run("a", conversation="u"), "approve")
    second = chat.run("b", conversation="u")
    chat.run("c", conversation="u")
    assert chat.resume(second, "approve").answer == "a | "


def test_no_draft_or_withheld_answer_becomes_a_turn():
    for failing in (p.Guard(lambda task: "secret", after=lambda result: False), boom):
        (chat := Chat(failing)).run("x", conversation="u")
        assert chat.conversation("u").messages == []
    chat = Chat(HITL(lambda task: "secret"))
    chat.resume(chat.run("x", conversation="u"), "reject")
    assert texts(chat.conversation("u").messages) == ["x", "(A person turned this request down.)"]


def test_messages_at_once_lose_none(store):
    together = threading.Barrier(8)
    chat = Chat(lambda task: (together.wait(), task.upper())[1])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(Runner(chat, store=store).run, conversation="u"), "aabbcdef"))
    said = texts(chat.conversation("u").messages)
    assert sorted(zip(said[::2], said[1::2], strict=True)) == [(c, c.upper()) for c in "aabbcdef"]


def test_a_runs_record_does_not_repeat_the_conversation(store):
    runner = Runner(Chat(Agent()), model=ScriptedModel(["Noted.", "Yes."]), store=store)
    runner.run("A secret", run_id="first", conversation="u")
    runner.run("Remember?", conversation="u")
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
    assert "HANDOFF" not in Chat(swarm).run("Hi", history=[]).answer
    if "nobody" not in other:
        swarm.best_effort = True
        assert "HANDOFF" not in "".join(Chat(swarm).stream_text("Hi", history=[]))


MEANT = "How long is the kettle's warranty?"


@pytest.mark.parametrize(
    ("rewritten", "query"),
    [
        ("How long is the kettle's warranty?", "How long is the kettle's warranty?"),
        ("Two years.", "Tell me of the kettle. How long is its warranty?"),
        ("How long is its warranty?", "Tell me of the kettle. How long is its warranty?"),
        ("", "Tell me of the kettle. How long is its warranty?"),
        ("User: How long is its warranty?", "Tell me of the kettle. How long is its warranty?"),
        ("The kettle: how long is its warranty?", "The kettle: how long is its warranty?"),
        ('How long is the "kettle" warranty?', 'How long is the "kettle" warranty?'),
        (
            "Has the kettle a warranty?\nHow long is it?",
            "Has the kettle a warranty? How long is it?",
        ),
        *(
            (form.format(MEANT), MEANT)
            for form in [
                "User: How long is its warranty?\n\nRewritten question: {}",
                "User: How long is its warranty? Rewritten question: {}",
                "user: Tell me of the kettle.\nassistant: It boils.\nuser: {}",
                "User: {}\nAssistant: The warranty is two years long.",
                'Sure! Here is the rewritten question:\n\n"{}"\n\nWould you like more?',
                "Here is a question about the kettle's warranty:\n1. {}",
                "**Question:** “{}”",
                "Umformulierte Frage: '{}'",
                "```\n{}\n```",
                "**{}**\nThis names the kettle, whose warranty is meant.",
            ]
        ),
    ],
)
def test_a_follow_up_is_searched_for_as_it_is_meant(rewritten, query):
    queries, model = [], ScriptedModel(["It boils.", rewritten, "Two years."])
    chat = Chat(p.RAGAgent(lambda query: queries.append(query) or ["A passage."]), model=model)
    chat.run("Tell me of the kettle.", conversation="u")
    assert "".join(chat.stream_text("How long is its warranty?", conversation="u")) == "Two years."
    assert queries == ["Tell me of the kettle.", query]


@pytest.mark.parametrize(
    ("task", "question", "remark"),
    [
        ("How do I fix it?", "KeyError: how do I fix it?", ""),
        ("How do I sort one?", "In std::vector, how do I sort?", ""),
        ("What is it for in gcc?", "--force: what is it for in gcc?", ""),
        ("Is it longer than 'Macbeth'?", "'Hamlet' is longer than 'Macbeth'", ""),
        ("What does it cost?", "What does the Pro plan cost?", ""),
        ("List its parts.", "List the parts of the plan.", "\nShall I list anything else?"),
    ],
)
def test_a_good_rewriting_of_a_follow_up_is_left_whole(task, question, remark):
    model = ScriptedModel(["You may ask: What does the Pro plan cost?", question + remark, "So."])
    chat = Chat(p.RAGAgent(lambda query: ["A passage."]), model=model)
    chat.run("Tell me of the plans.", conversation="u")
    assert chat.run(task, conversation="u").metadata["question"] == question


@pytest.mark.parametrize("form", ["{}", "user: {}\n\nAnswer: It costs $20."])
def test_the_question_before_does_not_pass_for_a_follow_up(form):
    first, second = "What does the Pro plan cost?", "What about the Team plan?"
    model = ScriptedModel(["It costs $20.", form.format(first), "$50."])
    chat = Chat(p.RAGAgent(lambda query: ["A passage."]), model=model)
    chat.run(first, conversation="u")
    assert chat.run(second, conversation="u").metadata["question"] == f"{first} {second}"


def test_a_follow_up_that_was_searched_for_with_its_label_goes_on(tmp_path, monkeypatch):
    labelled, queries = f"Question: {MEANT}", []
    model = ScriptedModel(["It boils.", labelled, KeyboardInterrupt(), "Two years."])
    rag = p.RAGAgent(lambda query: queries.append(query) or ["A passage."])
    runner = Runner(Chat(rag), model=model, store=tmp_path / "runs.db")
    runner.run("Tell me of the kettle.", conversation="u")
    with monkeypatch.context() as earlier_release, pytest.raises(KeyboardInterrupt):
        earlier_release.setattr("brain.patterns._agents.rag.bare_question", lambda text, *_: text)
        runner.run("How long is its warranty?", conversation="u", run_id="r")
    assert (runner.resume("r").answer, queries[1:]) == ("Two years.", [labelled])


def test_old_turns_are_sent_as_a_summary_which_is_seldom_made(store):
    model = ScriptedModel(lambda messages: f"summary {len(model.calls)}")
    for turn in range(30):
        chat = Chat(
            lambda task: seeing(task)[:60].ljust(60), store=store, max_tokens=300, model=model
        )
        answer = chat.run(f"turn {turn}", conversation="u").answer
    assert answer.startswith(f"(A summary of our conversation so far: summary {len(model.calls)})")
    assert 2 <= len(model.calls) <= 6 and "summary 1" in model.calls[1][0].text
    summarised = " ".join(call[0].text for call in model.calls)
    assert all(summarised.count(f"user: turn {n}\n") == 1 for n in range(15))
    assert len(chat.conversation("u").messages) == 60
    chat.conversation("u").clear()
    assert chat.run("anew", conversation="u").answer.strip() == ""


def test_a_summary_that_fails_loses_no_turn(caplog):
    model = ScriptedModel([ModelError("down"), "The gist."])
    chat = Chat(Do(lambda task: seeing(task)[:0] + "b" * 200), max_tokens=150, model=model)
    assert (
        all(chat.run(f"turn {n}", conversation="u").ok for n in range(5))
        and "summary failed" in caplog.text
    )
    assert "turn 0" in model.calls[1][0].text


def test_a_classifier_sees_the_turns_and_its_tokens_are_not_shown():
    model = ScriptedModel(["orders", "It has left.", "orders", "On Monday."])
    router = p.PatternRouter({"orders": Agent()}, p.classify({"orders": "Orders."}))
    support = Runner(Chat(router), model=model)
    assert list(support.stream_text("Where is it?", conversation="u")) == ["It", " has", " left."]
    assert list(support.stream_text("When?", conversation="u")) == ["On", " Monday."]
    assert texts(model.calls[2])[:2] == ["Where is it?", "It has left."]


def test_a_chat_inside_a_chat_has_the_outer_ones_turns():
    outer = Chat(inner := Chat(Agent()), model=echo_model())
    outer.run("a", conversation="ada")
    assert inner.conversation().messages == []


def test_an_unknown_role_in_history_is_refused_in_plain_words():
    with pytest.raises(ConfigError, match=r"A role in history is user, assistant.*'human'"):
        Chat(lambda task: task).run("Hi", history=[{"role": "human", "content": "Hello"}])
