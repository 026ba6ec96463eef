"""`store.erase`."""

import contextlib
import shutil
import sqlite3
import threading
from pathlib import Path

import pytest

from brain.errors import ConfigError
from brain.memory import Conversation
from brain.patterns import HITL, Agent, Attachment, Budget, Chat, PatternChain, Runner
from brain.stores import open_store
from brain.testing import ScriptedModel
from tests.parts import Do, echo_model
from tests.pictures import PDF
from tests.stores.raw import dump, sql
from tests.stores.sample import SAMPLES
from tests.work.parts import paid


def service(store, pattern, model=None):
    return Runner(
        Runner(pattern, budget=Budget(model_calls=999, key="company")),
        store=store,
        cache=store,
        model=model or echo_model(),
        tags=lambda user: {"user": user, "app": "shop"},
        budget=lambda user: Budget(model_calls=999, key=f"budget of {user}"),
    )


def use(store, user):
    """Leave all that a user can leave, each part with their name in it."""
    chat = service(store, Chat(Agent(), max_tokens=60))
    for n in range(6):
        file = Attachment(PDF + user.encode(), name=f"{user}.pdf")
        chat.run(
            [f"{user} says {n} " * 5, file] if n == 5 else f"{user} says {n} " * 5,
            context=user,
            conversation=f"chat of {user}",
        )
    chat.run(f"{user} again", context=user, history=[{"role": "user", "content": f"{user} once"}])
    waiting = service(store, PatternChain([HITL(), paid]))
    question = waiting.run(f"{user} orders", context=user, run_id=f"{user} 1").waiting_for
    waiting.answer(f"{user} 1", {question["id"]: "approve"}, by=user)
    waiting.send(f"{user} 1", "paid", Attachment(PDF + user.encode() * 2, name="paid.pdf"))
    waiting.start(f"{user} later", context=user)


def everything(store):
    files = [] if "://" in store else Path(store).parent.iterdir()
    return dump(store, every_table=True) + "".join(f.read_text("latin-1") for f in files)


@pytest.mark.parametrize("pruned", [False, True])
def test_nothing_is_left_of_that_user_and_all_of_the_others(store, pruned):
    use(store, "Bartholomew")
    opened = open_store(store)
    opened.prune(0 if pruned else 3600)
    before = dump(store, every_table=True)
    use(store, "Adalberta")
    opened.prune(0 if pruned else 3600)
    assert '"summaries"' in before and "Adalberta" in everything(store)
    assert opened.erase(tags={"user": "Adalberta", "app": "shop"}) == (2 if pruned else 9)
    assert "Adalberta" not in everything(store)
    calls = "SELECT model_calls FROM brain_spent ORDER BY name"
    [(own,), (shared,)] = sql(store, calls)
    assert shared == 2 * own
    sql(store, "UPDATE brain_spent SET model_calls = ?", own)
    sql(store, "UPDATE brain_spent SET tokens = (SELECT min(tokens) FROM brain_spent)")
    assert sorted(dump(store, every_table=True).split("\n")) == sorted(before.split("\n"))


def test_a_shared_conversation_loses_only_that_users_turns_and_their_summaries(store):
    model = ScriptedModel(
        lambda messages: "noted " + "Ada" * any("Ada" in m.text for m in messages[-1:])
    )
    chat = service(store, Chat(Agent(), max_tokens=40), model)
    for user in "Ada", *["Bob"] * 6:
        chat.run(f"I am {user}. " * 4, context=user, conversation="room")
    turns = "SELECT body FROM brain_turns"
    assert sum("Ada" in body for (body,) in sql(store, turns)) > 1
    chat.store.erase(tags={"user": "Ada"})
    assert [("Ada" in body, "Bob" in body) for (body,) in sql(store, turns)] == [(False, True)] * 6
    assert chat.run("And now?", context="Bob", conversation="room").ok


def test_a_reply_that_another_user_has_had_stays(store):
    runner = service(store, Agent(), model := echo_model())
    for user in "Ada", "Bob":
        runner.run("Opening hours?", context=user)
    runner.store.erase(tags={"user": "Ada"})
    runner.run("Opening hours?", context="Bob")
    assert len(model.calls) == 1
    runner.store.erase(tags={"user": "Bob"})
    assert "Opening" not in everything(store)


def test_a_run_in_progress_leaves_nothing_afterwards(store):
    model = ScriptedModel(
        lambda m: open_store(store).erase(tags={"user": "Adalberta"}) and m[-1].text
    )
    result = service(store, Chat(Agent()), model).run(
        "Adalberta", context="Adalberta", conversation="c"
    )
    assert result.stop_reason == "cancelled" and "Adalberta" not in everything(store)


def test_an_agents_memory_is_erased_too(store):
    memory = Conversation(store, id=lambda user: user)
    service(store, Do(Agent(memory=memory).run)).run("Hello", context="Adalberta")
    open_store(store).erase(tags={"user": "Adalberta"})
    assert "Adalberta" not in everything(store)


def test_no_tags_are_refused_and_other_tags_erase_nothing(tmp_path):
    store = open_store(shutil.copy(SAMPLES / "runs-2.db", tmp_path))
    with pytest.raises(ConfigError, match="every run would match"):
        store.erase(tags={})
    assert (store.erase(tags={"user": "nobody"}), len(store.runs())) == (0, 4)


def test_a_budget_that_an_earlier_release_began_is_not_reset(tmp_path):
    store = str(shutil.copy(SAMPLES / "runs-2.db", tmp_path))
    sql(store, "INSERT INTO brain_spent VALUES ('company', '', 7, 0, 0, 0)")
    service(store, Agent()).run("Hello", context="Ada")
    open_store(store).erase(tags={"user": "Ada"})
    assert sql(store, "SELECT name, model_calls FROM brain_spent") == [("company", 8)]


def test_erasing_waits_for_a_reader_that_holds_the_log(tmp_path):
    (runner := service(store := str(tmp_path / "runs.db"), Agent())).run("Adalberta", context="a")
    with contextlib.closing(sqlite3.connect(store, check_same_thread=False)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM brain_runs")
        threading.Timer(0.3, reader.rollback).start()
        runner.store.erase(tags={"user": "a"})
        assert "Adalberta" not in everything(store)
