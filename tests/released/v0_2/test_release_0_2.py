"""What release 0.2 stored opens and goes on as it did there, with no call made twice.

If one of these fails, mend the code. The samples are never made again.
"""

import json
import lzma

import pytest

from brain import patterns as p
from brain.memory import Conversation, SemanticMemory
from brain.retrieval import Index
from tests.released import make as first
from tests.released.v0_2 import alike_keys, handovers, make, trees, unfinished


def stored(kind):
    return json.loads((make.SAMPLES / f"{kind}.json").read_text())


RUNS, SERVED, BATCHES = stored("runs"), stored("served"), stored("batches")


# Runs. A sample's name ends with the number of questions that were answered before it was stored.


@pytest.mark.parametrize("sample", RUNS)
def test_an_unfinished_run_is_finished_by_its_stored_question_ids(sample):
    with make.opened("runs", sample):
        assert make.finish_run(sample, RUNS[sample]["questions"]) == RUNS[sample]["outcome"]


@pytest.mark.parametrize("sample", [sample for sample in RUNS if RUNS[sample]["questions"]])
def test_a_paused_run_that_is_started_again_waits_where_it_was(sample):
    case, questions = trees.CASES[sample.rpartition(" ")[0]], RUNS[sample]["questions"]
    with make.opened("runs", sample):
        with make.noted_calls() as calls:
            paused = make.start(case, make.runner_for(case.tree()))
        assert (calls, [question["id"] for question in paused.pending]) == ([], questions)
        assert make.finish_run(sample, questions) == RUNS[sample]["outcome"]


@pytest.mark.parametrize("name", SERVED)
def test_a_served_run_is_finished_through_the_review_route(name):
    run = SERVED[name]
    with make.opened("served", name), make.server(trees.SERVED[name]) as http:
        assert make.finish_served(http, run["id"], run["questions"]) == run["outcome"]


@pytest.mark.parametrize("name", [name for name in SERVED if trees.SERVED[name].key])
def test_a_request_under_the_same_key_finds_its_run(name):
    case, run = trees.SERVED[name], SERVED[name]
    with make.opened("served", name), make.server(case) as http:
        with make.noted_calls() as calls:
            reply = make.ask(http, case)
        assert (calls, reply["id"], reply["status"]) == ([], run["id"], "suspended")
        assert make.finish_served(http, run["id"], run["questions"]) == run["outcome"]
        with make.noted_calls() as calls:
            reply = make.ask(http, case)
        assert (calls, reply["choices"][0]["message"]["content"]) == ([], run["outcome"]["answer"])


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_that_is_run_again_does_only_what_is_left(name):
    if not (make.SAMPLES / f"{make.BATCHES}.tar.xz").exists():
        pytest.skip("this Python compiles the trees in a new way; make.py adds its batches")
    with make.opened(make.BATCHES, name):
        with make.noted_calls() as calls:
            finished, paused, repeat = make.batch(name)
        assert (calls, finished.answer) == ([], BATCHES[name]["finished"])
        assert (finished.suspended, paused.suspended, repeat.suspended) == (False, True, True)
        with make.noted_calls() as calls:
            make.finish_row(name, paused)
            result = make.batch(name)[1]
        assert first.outcome(result, calls) == BATCHES[name]["outcome"]


# Conversations


@pytest.fixture(params=make.CHAT_STORES)
def chats(request):
    """The file that has the conversations."""
    with make.opened("conversations", request.param):
        yield request.param


def next_turn(store, id, **settings):
    """What the model is sent when a plain chat goes on, which must take one call."""
    with make.noted_calls():
        result = make.chat(p.Agent(), store, **settings).run("#next", conversation=id)
    assert result.answer == "Noted #next+"
    [request] = trees.requests
    return request


def texts(messages):
    return [message.text for message in messages if message.role != "system"]


def test_a_conversation_gives_all_its_messages(chats):
    expected = stored("conversations")[chats]
    assert {id: make.messages(chats, id) for id in expected} == expected


def test_the_next_turn_is_sent_the_stored_summary_and_the_turns_after_it(chats):
    request = next_turn(chats, "summarised", max_tokens=200)
    summary = (  # of turns 3 to 5, and of an earlier summary of the others
        "#turn0++ #turn0+++ #turn1++ #turn1+++ #turn2++ #turn2+++ "
        "#turn3+ #turn3++ #turn4+ #turn4++ #turn5+ #turn5++"
    )
    assert make.told(request) == f"{summary} | #turn6 | #turn7 | #next"
    assert len(Conversation(chats, id="summarised").messages) == 2 * 9


@pytest.mark.parametrize("id", ["waiting", "rejected"])
def test_the_next_turn_is_sent_a_turn_that_has_no_answer(chats, id):
    earlier = [message["text"] for message in stored("conversations")[chats][id]]
    assert texts(next_turn(chats, id).messages) == [*earlier, "#next"]


def test_the_answer_of_a_waiting_turn_takes_its_place_once(chats):
    runner = make.chat(p.HITL(p.Agent()), chats)
    with make.noted_calls() as calls:
        assert runner.resume("run", "approve").answer == "Noted #rice+"
        assert runner.resume("run").answer == "Noted #rice+"
    assert calls == []
    expected = ["#tea", "Noted #tea+", "#rice", "Noted #rice+", "#milk", "Noted #milk+"]
    assert texts(Conversation(chats, id="waiting").messages) == expected
    assert texts(next_turn(chats, "waiting").messages) == [*expected, "#next"]


def test_the_next_turn_is_sent_the_picture(chats):
    sent = next_turn(chats, "picture").messages
    assert [each.data for message in sent for each in message.attachments] == [trees.PICTURE]


@pytest.mark.parametrize(("id", "asks"), [("untrusted", True), ("picture", False)])
def test_a_chat_that_read_untrusted_text_still_asks(chats, id, asks):
    result = make.chat(p.ReActAgent([trees.send_mail]), chats).run("#next", conversation=id)
    assert result.stop_reason == ("suspended" if asks else "done")


@pytest.mark.parametrize(("id", "asks"), [("untrusted agent", True), ("agent with tools", False)])
def test_an_agent_that_read_untrusted_text_still_asks(chats, id, asks):
    agent = p.ReActAgent([trees.send_mail], memory=Conversation(chats, id=id))
    assert make.runner_for(agent).run("#next").stop_reason == ("suspended" if asks else "done")


def test_a_swarm_goes_on_with_its_last_speaker(chats):
    result = make.chat(trees.swarm(p.Agent()), chats).run("#next", conversation="swarm")
    assert result.metadata["path"] == ["bank"]


@pytest.mark.parametrize("id", ["agent", "agent with tools"])
def test_an_agent_is_sent_its_memory_and_adds_to_it(chats, id):
    memory = Conversation(chats, id=id)
    earlier = memory.messages
    with make.noted_calls():
        make.runner_for(p.ReActAgent([trees.look_up], memory=memory)).run("#next")
    sent = trees.requests[0].messages
    assert texts(sent) == [*texts(earlier), "#next"]
    assert [c for m in sent for c in m.tool_calls] == [c for m in earlier for c in m.tool_calls]
    assert texts(memory.messages) == [*texts(sent), "", "All about #next", "Noted #next+"]


# Memories and the cache


@pytest.fixture
def memories():
    """A memory with a file of its own, and one that shares an index with documents."""
    with (
        make.opened("memories", "memories"),
        Index("index.db") as index,
        SemanticMemory("facts.db") as memory,
    ):
        yield {"facts.db": memory, "index.db": SemanticMemory(index)}


@pytest.mark.parametrize("file", ["facts.db", "index.db"])
def test_a_fact_is_found_in_its_namespace_alone(memories, file):
    found = {
        name: [hit.text for hit in memories[file].retrieve("tea", name)] for name in make.FACTS
    }
    assert found == {name: [text] for name, text in make.FACTS.items()}
    assert [hit.text for hit in memories[file].retrieve("tea")] == [make.FACTS["default"]]


@pytest.mark.parametrize("file", ["facts.db", "index.db"])
def test_a_fact_keeps_its_id(memories, file):
    memory, id = memories[file], stored("memories")["memories"][file]["ada"]
    assert memory.remember(make.FACTS["ada"], "ada") == id
    assert memory.forget(id)
    assert memory.retrieve("tea", "ada") == []


@pytest.mark.parametrize("namespace", ["default", "ada"])
def test_a_lesson_is_found_and_taught(memories, namespace):
    lessons = memories["facts.db"]
    [hit] = lessons.retrieve("capital", namespace)
    assert "Use one word." in hit.text
    agent = p.ReflexionAgent(evaluator=lambda answer: 1.0, lessons=lessons, namespace=namespace)
    with make.noted_calls():
        make.runner_for(agent).run("Capital of #italy?")
    assert make.told(trees.requests[0]) == f"#{namespace} #italy"


def test_documents_are_found_in_an_index_that_also_holds_facts():
    with make.opened("memories", "memories"), Index("index.db") as index:
        assert [hit.text for hit in index.search("kettles")] == [make.DOCUMENTS["returns"]]
        hits = index.search("kettles parcels", where={"team": "post"})
        assert [hit.text for hit in hits] == [make.DOCUMENTS["post"]]


@pytest.mark.parametrize("name", trees.CACHED)
def test_a_cached_request_makes_no_model_call(name):
    with make.opened("cache", "cache"), make.noted_calls() as calls:
        result = make.cached(name)
    assert (result.ok, result.answer) == (True, stored("cache")["cache"][name])
    assert calls == (["look_up"] if name == "tool loop" else [])


@pytest.mark.parametrize(
    ("run_id", "answer", "calls"),  # as 0.2 itself goes on with them
    [
        ("a check in a loop", "In 1815 [1].", 6),
        ("a check after a loop", "Anew.", 8),
        ("a worker in a chat", "Ada: 1815 [1].", 5),
    ],
)
def test_an_interrupted_run_gives_its_steps_what_it_gave_them(run_id, answer, calls, tmp_path):
    (tmp_path / "runs.db").write_bytes(lzma.decompress(handovers.SAMPLE.read_bytes()))
    tree = handovers.trees("Ada: 1815 [1].")[run_id]
    result = p.Runner(tree, store=tmp_path / "runs.db").resume(run_id)
    assert (result.error, result.answer, result.usage.model_calls) == (None, answer, calls)


@pytest.mark.parametrize("name", unfinished.trees())
def test_a_course_that_is_now_refused_goes_on_in_a_run_that_had_taken_it(name, tmp_path):
    (path := tmp_path / "runs.db").write_bytes(lzma.decompress(unfinished.SAMPLE.read_bytes()))
    runner = p.Runner(unfinished.trees()[name], store=path)
    result = runner.resume(name, "approve")
    while result.suspended:
        result = runner.resume(name, "approve")
    runner.store.close()
    assert (result.ok, result.answer) == (True, "Done")


def test_a_run_whose_record_merged_two_keys_goes_on(tmp_path):
    (path := tmp_path / "runs.db").write_bytes(lzma.decompress(alike_keys.SAMPLE.read_bytes()))
    runner = alike_keys.runner(path, paid := [])
    assert (runner.resume("r", "yes").answer, paid) == ("paid yes", [])
    assert runner.run("Go").pending[0]["draft"] == {"rows": {"1": "a", "1 (str)": "b"}}


def test_a_saga_that_is_cancelled_now_is_undone():
    with make.opened("runs", "Saga that fails 0"), make.noted_calls() as calls:
        runner = make.runner_for(trees.CASES["Saga that fails"].tree())
        [run] = runner.store.runs()
        runner.store.cancel(run.id)
        assert runner.store.prune(0) == 0 and runner.resume(run.id).stop_reason == "cancelled"
    assert calls == ["cancel car", "cancel flight", "cancel room"]
