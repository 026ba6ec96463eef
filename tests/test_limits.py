"""The limits of docs/reference/limits.md, tried from beyond them with little memory and time."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytest.importorskip("resource", reason="caps on a process need Unix")

ROOT = Path(__file__).resolve().parent.parent
PRELUDE = """
import resource, sys
if sys.platform == "linux":  # macOS has the cap on memory, but does not keep it
    resource.setrlimit(resource.RLIMIT_AS, ({megabytes} * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

def refusal(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind as error:
        return str(error)
    raise AssertionError("it was not refused")

DEEP = "[" * 1_000_000 + "]" * 1_000_000
"""
refusal = DEEP = None  # the capped process defines them


def capped(megabytes=512, **variables):
    """Run the test's body in a new process, in an empty folder."""

    def decorate(body):
        def test(tmp_path):
            source = textwrap.dedent(inspect.getsource(body).partition("():\n")[2])
            done = subprocess.run(
                [sys.executable, "-c", PRELUDE.format(megabytes=megabytes) + source],
                cwd=tmp_path,
                env={**os.environ, "PYTHONPATH": str(ROOT), "MALLOC_ARENA_MAX": "1", **variables},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr[-3000:]

        return test

    return decorate


@capped()
def test_endless_nesting_is_refused():
    from brain.errors import ConfigError
    from brain.patterns import BasePattern, Runner

    class Endless(BasePattern):
        def run(self, task, **kwargs):
            return Endless().run(task)

    said = refusal(ConfigError, Endless().run, "Go")
    assert "more than 64 deep" in said and "max_depth" in said, said
    assert "more than 80 deep" in refusal(ConfigError, Runner(Endless(), max_depth=80).run, "Go")


@capped(megabytes=1024)
def test_branches_beyond_max_threads_wait_their_turn():
    import threading

    from brain.patterns import Runner, parallel_map

    threading.stack_size(256 * 1024)
    for given, most in (None, 1024), (8, 8):
        full, workers = threading.Event(), set()

        def branch(item, full=full, workers=workers, most=most):
            workers.add(threading.get_ident())
            if len(workers) >= most:
                full.set()
            return full.wait(60)

        fan_out = Runner(lambda _: str(sum(parallel_map(branch, range(1500)))), max_threads=given)
        assert fan_out.run("Go").answer == "1500"
        assert len(workers) == most, len(workers)


@capped()
def test_an_endless_or_compressed_reply_is_refused():
    import gzip
    import itertools

    from brain.errors import ModelError
    from brain.models import Message, OpenAIChat, Request
    from tests.stub_server import SSE, Raw, StubServer

    gigabyte = gzip.compress(b" " * 2**20) * 1024
    script = [
        Raw(itertools.repeat(b"x" * 2**20)),
        Raw(itertools.repeat(b"x" * 2**16), content_type=SSE),
        Raw(gigabyte, headers={"Content-Encoding": "gzip"}),
    ]
    with StubServer(script) as server:
        for options in {}, {"max_reply_bytes": 2**20}, {"max_reply_bytes": 2**22}:
            model = OpenAIChat("m", base_url=server.url, **options)
            said = refusal(ModelError, model.complete, Request([Message("user", "Hi")]))
            assert f"max_reply_bytes={options.get('max_reply_bytes', 64 * 2**20)}" in said, said


@capped(megabytes=1400)
def test_a_vast_tool_result_is_cut_without_a_copy_and_an_endless_one_is_refused():
    from brain.patterns import ReActAgent
    from brain.testing import ScriptedModel, ToolCall

    def vast() -> str:
        return "x" * 10**9

    def endless() -> object:
        while True:
            yield {"page": bytes(10**6).hex()}

    model = ScriptedModel([ToolCall("vast"), ToolCall("endless"), "Done."])
    assert ReActAgent([vast, endless], model=model).run("Go").answer == "Done."
    cut, refused = (call[-1].text for call in model.calls[1:])
    assert len(cut) < 50_100 and "999,950,000 characters cut" in cut
    assert "endless yielded over 50,000,000 characters" in refused, refused


@capped(megabytes=1024)
def test_a_vast_or_packed_document_is_reported():
    import importlib.util
    import zipfile

    from brain.retrieval import Index

    with open("vast.txt", "wb") as file:
        file.truncate(4 * 10**9)
    with zipfile.ZipFile("packed.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * 5_000_000)
    assert "max_bytes=50_000_000" in str(Index().add_files("vast.txt").unreadable)
    if importlib.util.find_spec("anydoc"):
        report = Index().add_files("packed.docx", max_bytes=100_000)
        assert "unpacks to at least 5,000,000" in str(report.unreadable), report


@capped(megabytes=1024)
def test_a_vast_packed_or_deep_file_of_cases_is_refused():
    import importlib.util
    import os
    import zipfile
    from pathlib import Path

    from brain.errors import ConfigError
    from brain.evals import load_cases

    with open("vast.csv", "wb") as file:
        file.truncate(4 * 10**9)
    assert "max_bytes=50,000,000" in refusal(ConfigError, load_cases, "vast.csv")
    os.remove("vast.csv")
    Path("deep.jsonl").write_text(f'{{"task": "a", "expected": {DEEP}}}')
    assert "nested" in refusal(ConfigError, load_cases, "deep.jsonl")
    with zipfile.ZipFile("packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", b" " * 5_000_000)
    if importlib.util.find_spec("openpyxl"):
        said = refusal(ConfigError, load_cases, "packed.xlsx", max_bytes=100_000)
        assert "max_bytes=100,000" in said, said


@capped()
def test_deep_json_is_refused_even_where_the_recursion_limit_is_no_guard():
    import json
    import sqlite3
    from pathlib import Path

    from brain.errors import ConfigError, ModelError, StoreError
    from brain.memory import Conversation
    from brain.models import Message, OpenAIChat, Recorded, Request
    from brain.parsing import parse_json
    from brain.patterns import ReActAgent, Runner
    from brain.stores import open_store
    from tests.stub_server import SSE, Raw, StubServer

    sys.setrecursionlimit(10**7)
    assert "200 levels deep (max_depth)" in refusal(ValueError, parse_json, DEEP)
    Path("replies.json").write_text(DEEP)
    assert "200 levels" in refusal(ConfigError, Recorded, None, "replies.json")

    def look(rows: list) -> str:
        raise AssertionError("it ran")

    call = {"id": "1", "function": {"name": "look", "arguments": f'{{"rows": {DEEP}}}'}}
    script = [Raw(DEEP), Raw(f"data: {DEEP}\n\n", content_type=SSE)]
    script += [Raw(json.dumps({"choices": [{"message": {"tool_calls": [call]}}]})), "Done."]
    with StubServer(script) as server:
        model = OpenAIChat("m", base_url=server.url, max_retries=0)
        for _ in "body", "stream":
            said = refusal(ModelError, model.complete, Request([Message("user", "Hi")]))
            assert "200 levels" in said, said
        chat = Conversation("runs.db")
        agent = ReActAgent([look], model=model, memory=chat)
        result = Runner(agent, store="runs.db").run("Go", run_id="r")
    assert "must be one complete JSON object" in result.steps[0].observation, result

    with sqlite3.connect("runs.db") as db:
        db.execute("UPDATE brain_entries SET body = ? WHERE position = 0", [DEEP])
        db.execute("UPDATE brain_turns SET body = ?", [DEEP])
    store = open_store("runs.db")
    assert "levels deep" in refusal(StoreError, store.load, "r")
    assert "levels deep" in refusal(StoreError, store.runs)
    assert "levels deep" in refusal(StoreError, chat.recent_turns)


@capped(BRAIN_MAX_JSON_DEPTH="250")
def test_one_variable_sets_the_depth_for_every_reader_of_json():
    import json
    from pathlib import Path

    from brain.errors import BrainError
    from brain.evals import load_cases
    from brain.models import Message, OpenAIChat, Request
    from brain.parsing import parse_json
    from brain.retrieval import Index
    from brain.tools import tool
    from tests.stub_server import Raw, StubServer

    sys.setrecursionlimit(10**7)

    @tool
    def look(rows: list) -> str:
        return "seen"

    def reply(text):
        with StubServer([Raw(text)]) as server:
            model = OpenAIChat("m", base_url=server.url, max_retries=0)
            return model.complete(Request([Message("user", "Hi")]))

    def saved(name, text):
        Path(name).write_text(text)
        return name

    def document(name, text):
        if unreadable := Index().add_files(saved(name, text)).unreadable:
            raise ValueError(unreadable[name])

    readers = [
        parse_json,
        lambda deep: look.invoke(f'{{"rows": {deep}}}'),
        lambda deep: look.invoke({"rows": deep}),
        lambda deep: reply(f'{{"choices": [{{"message": {{"content": "Hi"}}}}], "x": {deep}}}'),
        lambda deep: load_cases(saved("cases.jsonl", f'{{"task": "a", "x": {deep}}}')),
        lambda deep: document("a.json", deep),
        lambda deep: document("a.jsonl", f"{json.dumps({'a': 1})}\n{deep}"),
        lambda deep: document("a.ipynb", f'{{"cells": [], "metadata": {deep}}}'),
    ]
    for number, read in enumerate(readers):
        read("[" * 240 + "]" * 240)
        for deep in "[" * 260 + "]" * 260, DEEP:
            said = refusal((ValueError, BrainError), read, deep)
            assert "more than 250 levels deep" in said, (number, said)


@capped()
def test_the_parsers_stop_at_their_caps():
    from brain.parsing import parse_approval, parse_json, parse_plan, parse_score
    from brain.patterns import ReActAgent
    from brain.testing import ScriptedModel

    assert "over 10,000 bracketed values" in refusal(ValueError, parse_json, "{} " * 3_000_000)
    assert "4300 digits" in refusal(ValueError, parse_json, f"[{'9' * 100_000}]")
    assert parse_plan("- a\n" * 250_001) == []
    assert parse_approval("Fine. " * 40_000 + "\nAPPROVED") is False
    assert parse_score("word " * 2_000_000 + "\nScore: 7") == 0.7

    def total(numbers: list[int]) -> int:
        return sum(numbers)

    model = ScriptedModel([f"Action: total(numbers=[{'1,' * 2_000_000}])", "Done."])
    result = ReActAgent([total], model=model).run("Add")
    assert "must be one complete JSON object" in result.steps[0].observation


@capped()
def test_texts_that_repeat_an_opening_take_time_in_step_with_their_length():
    from pathlib import Path

    from brain.patterns import RAGAgent
    from brain.retrieval import Index
    from brain.testing import ScriptedModel

    files = {
        "a.html": "Tea" + "<!--a>" * 100_000,
        "a.mbox": "Subject: Tea\n\nFrom a " + "00:00" * 150_000,
        "a.eml": "Subject: " + "a " * 400_000 + "\n\nTea",
        "b.eml": "Content-Type: text/plain" + ";" * 100_000 + "\n\nTea",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    report = Index().add_files(list(files))
    assert report.unreadable == {"b.eml": "its Content-Type header has over 5,000 characters"}
    model = ScriptedModel(['{"' + '\\"' * 200_000])
    assert RAGAgent(lambda query: ["Tea"], model=model).run("Tea?").ok
