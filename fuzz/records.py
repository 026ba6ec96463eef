"""Damaged runs, conversations and recordings. Each is read, or refused with its own error."""

import contextlib
import datetime
import decimal
import sqlite3

import atheris
from harness import damaged, fuzz, scratch

with atheris.instrument_imports(include=["brain.stores", "brain.memory", "brain.models"]):
    from brain.authoring import current_run
    from brain.errors import BrainError, ConfigError, StoreError
    from brain.memory import Conversation
    from brain.models import Recorded
    from brain.patterns import (
        HITL,
        Attachment,
        Parallel,
        PatternChain,
        ReActAgent,
        Runner,
        Saga,
        once,
        tool,
    )
    from brain.stores import open_store
    from brain.testing import ScriptedModel, ToolCall

FOLDER = scratch()
TASK = ["Add", Attachment(b"%PDF-1.4 %%EOF", name="a.pdf")]


@tool(untrusted=True, undo=lambda result, a: None)
def add(a: int) -> int:
    return 1 // a


def values():
    return {(1, 2): {b"x"}, "on": datetime.date(2020, 1, 1), "sum": decimal.Decimal(1)}


def note(task):
    current_run().state.setdefault("notes", []).append(1)
    return str(len(once(values)))


def script(messages):
    calls = [ToolCall("add", {"a": 1}), ToolCall("add", {"a": 0})]
    return "The sum is one, or else it is undefined." if messages[-1].role == "tool" else calls


def agent(**options):
    return ReActAgent([add], **{"model": ScriptedModel(script), **options})


store = open_store(FOLDER / "runs.db")
asks = [HITL(note), HITL(agent())]
runner = Runner(Saga(PatternChain([Parallel([agent(), note]), *asks])), store=store)
runner.run(TASK, run_id="r")
runner.resume("r", "approve")
chat = Conversation(store)
agent(memory=chat).run(TASK)
agent(model=Recorded(ScriptedModel(script), FOLDER / "replies.json")).run("Add")

RECORDING = (FOLDER / "replies.json").read_text()
db = sqlite3.connect(FOLDER / "runs.db")
db.execute("PRAGMA synchronous = OFF")
TABLES = ("brain_runs", "brain_entries", "brain_turns", "brain_files", "brain_file_users")
SOUND = {table: db.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES}


def damage(table, column, source):
    """Put the store back as it was, but for one text."""
    with db:
        for name, rows in SOUND.items():
            db.execute(f"DELETE FROM {name}")
            db.executemany(f"INSERT INTO {name} VALUES ({','.join('?' * len(rows[0]))})", rows)
        texts = db.execute(f"SELECT rowid, {column} FROM {table}").fetchall()
        row, text = source.PickValueInList(texts)
        db.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (damaged(text, source), row))


def check_result(result):
    if result.exception is not None and not isinstance(result.exception, BrainError):
        raise result.exception
    result.to_dict(), str(result), str(result.usage), result._repr_html_()


def run(source):
    place = [("brain_entries", "body")] * 9 + [("brain_runs", "summary")]
    damage(*source.PickValueInList(place), source)
    with contextlib.suppress(StoreError):
        [str(info.usage) for info in store.runs()]
    with contextlib.suppress(StoreError):
        store.audit("r")
    with contextlib.suppress(StoreError):
        check_result(store.load("r"))
    with contextlib.suppress(BrainError):  # sound data that differs is a ChangedCodeError
        check_result(runner.fork("r", source.ConsumeIntInRange(1, 12)))
    with contextlib.suppress(BrainError):  # a rejection has the calls undone
        check_result(runner.resume("r", source.PickValueInList(["approve", "reject"])))


def conversation(source):
    damage("brain_turns", "body", source)
    with contextlib.suppress(StoreError):
        assert all(isinstance(message.text, str) for message in chat.messages), "not text"
        check_result(agent(memory=chat).run("Add"))


def recording(source):
    (FOLDER / "replies.json").write_bytes(damaged(RECORDING, source).encode())
    with contextlib.suppress(ConfigError):
        check_result(
            agent(model=Recorded(ScriptedModel(script), FOLDER / "replies.json")).run("Add")
        )


def target(data):
    source = atheris.FuzzedDataProvider(data)
    source.PickValueInList([run, run, run, conversation, recording])(source)


if __name__ == "__main__":
    fuzz(target, [bytes(range(start, start + 16)) for start in range(100)])
