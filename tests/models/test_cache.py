"""What `cache=` keeps, and whose replies it takes for whose."""

import contextlib
import dataclasses
import json
import re
import sqlite3
import threading

import numpy
import pandas
import pytest

from brain.evals import run_batch
from brain.models import OpenAIChat, Recorded
from brain.patterns import (
    HITL,
    Agent,
    Attachment,
    Parallel,
    PatternChain,
    ReActAgent,
    Reply,
    Retry,
    Runner,
    Usage,
    ask_model,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Do
from tests.pictures import image

UNUSABLE = [Reply("4", cut_off=True), "four or so", " "]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache.db"


@pytest.fixture
def answer(cache):
    return lambda model: Runner(Agent(), model=model, cache=cache).run("x").answer


def number(task):
    return str(ask_model(task, output=int).value)


@pytest.mark.parametrize("bad", UNUSABLE)
def test_an_unusable_reply_is_not_kept(cache, bad):
    runner = Runner(Do(number), model=(model := ScriptedModel([bad, "42"])), cache=cache)
    results = [Runner(Retry(runner, attempts=1)).run("x") for _ in range(3)]
    assert ([result.answer for result in results], len(model.calls)) == (["", "42", "42"], 2)


@pytest.mark.parametrize("bad", UNUSABLE)
def test_after_a_retry_the_good_reply_comes_first(cache, bad):
    model = ScriptedModel([bad, "42"])
    runner = Runner(Retry(Do(number), backoff=0), model=model, cache=cache)
    assert runner.run("x").answer == "42"
    again = runner.run("x")
    assert (again.answer, again.usage.model_calls, len(again.children[0].children)) == ("42", 0, 1)


@pytest.mark.parametrize("bad", UNUSABLE)
def test_retry_failed_asks_again(cache, tmp_path, bad):
    runner = Runner(Do(number), model=ScriptedModel([bad, "42"]), cache=cache)
    options = {"store": tmp_path / "runs.db", "retry_failed": True}
    assert [run_batch(runner, ["x"], **options)[0].answer for _ in range(2)] == ["", "42"]


def test_retry_failed_asks_again_for_an_empty_text(cache):
    def text(task):
        return ask_model(task).text[0]

    runner = Runner(Retry(Do(text), attempts=1), model=ScriptedModel(["", "Hi"]), cache=cache)
    assert runner.resume(runner.run("x"), retry_failed=True).answer == "H"


def test_a_repair_is_kept_and_the_reply_that_needed_it_is_not(cache):
    model = ScriptedModel(["many", "42", "many", "7"])
    runner = Runner(Agent(output=int), model=model, cache=cache)
    results = [runner.run("x") for _ in range(4)]
    assert [(r.value, r.usage.model_calls) for r in results] == [(42, 2), (42, 1), (7, 1), (7, 0)]


@pytest.mark.parametrize("kept", [{"cut_off": True}, {"text": "many"}, {"text": ""}])
def test_an_unusable_reply_in_an_older_cache_is_replaced(cache, kept):
    runner = Runner(Do(number), model=ScriptedModel(["1", "2"]), cache=cache)
    runner.run("x")
    with contextlib.closing(sqlite3.connect(cache)) as db, db:
        db.execute("UPDATE brain_replies SET body = ?", [json.dumps({"text": "1"} | kept)])
    assert [runner.run("x").answer for _ in range(2)] == ["2", "2"]


class Client:
    def __init__(self, url, api_key):
        self._url, self._headers = url, {"Authorization": api_key}


class Own:
    def __init__(self, word, api_key="one"):
        self.client, self.api_key = Client(word, api_key), api_key
        self.count, self.log, self.lock = 0, [], threading.Lock()

    def complete(self, request):
        with self.lock:
            self.count += 1
            self.log.append(request)
        return Reply(self.client._url)


@dataclasses.dataclass(slots=True)
class Wrapping:
    inner: object

    def complete(self, request):
        return self.inner.complete(request) if isinstance(self.inner, Own) else self.inner()


class Extended(ScriptedModel):
    def __init__(self, word):
        super().__init__(lambda messages: word)


@pytest.mark.parametrize(
    "make",
    [
        Own,
        Extended,
        lambda word: [Own(word), Own("other")],
        lambda word: Wrapping(Own(word)),
        lambda word: Wrapping(lambda: Reply(word)),
    ],
)
def test_two_objects_of_one_class_get_their_own_replies(cache, make):
    results = [Runner(Agent(), model=make(word), cache=cache).run("x") for word in "abab"]
    assert "".join(f"{r.answer}{r.usage.model_calls}" for r in results) == "a1b1a0b0"


def test_a_recording_is_known_by_the_model_in_it(answer, tmp_path):
    assert [answer(Recorded(Own(word), tmp_path / word)) for word in "ab"] == ["a", "b"]


def test_a_models_own_counters_and_its_key_change_nothing(cache):
    first, second = Own("a"), Own("a", api_key="two")
    for model in first, first, second:
        Runner(Parallel([Agent(), Agent("Be brief."), Agent()]), model=model, cache=cache).run("x")
    assert (first.count, second.count) == (3, 0)


def test_a_setting_that_is_changed_later_counts(answer):
    model = Own("a")
    for word in "aba":
        model.client._url = word
        assert answer(model) == word
    assert model.count == 2


def test_plain_data_is_hashed_again_only_when_it_has_changed(answer, monkeypatch):
    class Table:
        def complete(self, request):
            return Reply(self.rows[500]["answer"])

    model, read = Table(), []
    model.rows = [{"answer": "a"} for _ in range(1000)]
    assert answer(model) == "a"
    model.rows[500]["answer"] = "b"
    assert answer(model) == "b"
    monkeypatch.setattr("brain.models._cache._parts", lambda *given: read.append(given))
    assert (answer(model), read) == ("b", [])


@pytest.mark.parametrize("table", [numpy.array, pandas.Series, pandas.DataFrame])
def test_models_that_differ_inside_an_array_get_their_own_replies(answer, table):
    class Lookup:
        def __init__(self, middle):
            self.rows = table([0] * 2000 + [middle] + [0] * 2000)

        def complete(self, request):
            return Reply(str(numpy.asarray(self.rows).sum()))

    assert [answer(Lookup(middle)) for middle in (1, 2)] == ["1", "2"]


def test_a_base_url_variable_counts_and_a_key_does_not(answer, serve, monkeypatch):
    servers = {word: serve([word]) for word in "ab"}
    model = OpenAIChat("m")
    for key, word in enumerate("abab"):
        monkeypatch.setenv("OPENAI_BASE_URL", servers[word].url)
        monkeypatch.setenv("OPENAI_API_KEY", f"sk-made-up-{key}")
        assert answer(model) == word
    assert [len(server.requests) for server in servers.values()] == [1, 1]


@pytest.mark.parametrize(
    ("settings", "sample"),
    [
        ({}, "86c29b065f25ba0ffe125191 0"),
        ({"base_url": "http://127.0.0.1:9/v1", "temperature": 0.5}, "45c0aa31466c8673207e3dcb 0"),
    ],
)
def test_what_0_2_kept_for_a_hosted_model_still_serves(answer, cache, settings, sample):
    answer(ScriptedModel(["Kept"]))
    with contextlib.closing(sqlite3.connect(cache)) as db, db:
        db.execute("UPDATE brain_replies SET sample = ?", [sample])
    assert answer(OpenAIChat("m", **settings)) == "Kept"


def test_a_hit_passes_a_picture_on_no_further_than_a_call_does(cache):
    first, second = ScriptedModel(["A cat"]), ScriptedModel(["a", "b"], name="second")
    chain = PatternChain([Runner(Agent(model=first), cache=cache), Agent(model=second)])
    assert [chain.run(["What?", Attachment(image())]).answer for _ in range(2)] == ["a", "b"]
    assert [call[-1].attachments for call in second.calls] == [(), ()]


def test_a_model_that_holds_parts_many_times_over_is_read_once(tmp_path):
    class Own:
        def __init__(self, leaf):
            self.parts = [leaf]
            for _ in range(60):  # as a tree, this would never be read to its end
                self.parts = [self.parts, self.parts]

        def complete(self, request):
            return Reply("Hi")

    def is_cached(leaf):
        result = Runner(Agent(), model=Own(leaf), cache=tmp_path / "cache.db").run("x")
        return result.usage.model_calls == 0

    assert [is_cached(leaf) for leaf in "aab"] == [False, True, False]


def test_an_agent_that_compacts_takes_the_same_course_on_a_hit(tmp_path):
    class Dense:
        def complete(self, request):
            pages = re.findall(r"Page (\d+)", request.messages[-1].text)
            page, size = int(pages[0] if pages else 0), sum(len(m.text) for m in request.messages)
            calls = [] if page == 5 else [ToolCall("read", {"page": page + 1})]
            return Reply(str(size), calls, usage=Usage(input_tokens=size * 3 // 8))

    def read(page: int):
        return f"Page {page}. " + "all quiet " * 400

    agent = ReActAgent([read], context_tokens=8000, model=Dense())
    runner = Runner(PatternChain([agent, HITL()]), cache=tmp_path / "c", store=tmp_path / "r")
    first, second = (runner.resume(runner.run("x"), "approve") for _ in range(2))
    assert (second.answer, second.usage.model_calls) == (first.answer, 0)
