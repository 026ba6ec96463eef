"""What a store does with the values in a run."""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import os
import pathlib
import random
import subprocess
import sys
import uuid
import zoneinfo

import attrs
import msgspec
import numpy as np
import pydantic
import pytest

from brain.errors import AuthError, ConfigError, StoreError
from brain.models import OpenAIChat
from brain.patterns import (
    HITL,
    Agent,
    Loop,
    PatternChain,
    PatternResult,
    ReActAgent,
    Runner,
    ask_human,
    once,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Do
from tests.stores.raw import dump, sql


class Colour(enum.Enum):
    RED = "red"


@attrs.frozen(cache_hash=True)
class Point:
    _x: int = attrs.field(converter=lambda x: x + 1)


@dataclasses.dataclass
class Box:
    items: list

    def __post_init__(self):
        self.size = len(self.items)


class Wire(msgspec.Struct, frozen=True):
    at: Point
    tags: list = []


class Form(pydantic.BaseModel):
    colour: Colour
    when: datetime.date


Pair = collections.namedtuple("Pair", "left right")
TRAPS = []


@dataclasses.dataclass
class Trap:
    items: list

    def __post_init__(self):
        TRAPS.append(self)


class StructTrap(msgspec.Struct, frozen=True):
    items: list

    def __post_init__(self):
        TRAPS.append(self)


class Picky(Exception):
    def __init__(self, code, *, headers):
        super().__init__(f"code {code}")
        self.code, self.headers = code, headers


def through(store, value):
    """The value as the first attempt and a resume each get it from `once`."""
    seen = []

    def body(task):
        seen.append(once(lambda: value))
        return ask_human("Go on?")

    paused = Runner(Do(body), store=store).run("x")
    Runner(Do(body), store=store).resume(paused, "yes")
    return seen


def test_values_come_back_as_their_types(store):
    @dataclasses.dataclass(slots=True)
    class Local:
        n: int

    values = [
        *(None, True, 2**200, -0.5, float("inf"), b"\0\xff", "@0", "@", ""),
        *((1, [2]), {1, 2}, frozenset({Point(1)}), {1: "a", (2,): "b"}, {"$": "object"}),
        [{"a": n, "$": None} for n in range(3)],
        *(datetime.datetime.now(datetime.UTC), datetime.timedelta(1.5), datetime.time(1)),
        *(decimal.Decimal("1.10"), uuid.uuid4(), pathlib.Path("a/b"), Colour.RED, Pair(1, 2)),
        *(Box([Point(1)]), Wire(Point(2)), Form(colour="red", when="2026-01-02"), Local(1)),
        PatternChain([str.upper]).run("nested"),
    ]
    for seen in through(store, values):
        assert seen == values
        assert list(map(type, seen)) == list(map(type, values))
        assert seen[-5].size == 1


def test_a_counter_and_a_time_zone_keep_their_behaviour(store):
    noon = datetime.datetime(2026, 3, 28, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Zurich"))
    for counter, moment in through(store, [collections.Counter("aab"), noon]):
        assert counter.most_common(1) == [("a", 2)]
        assert (moment + datetime.timedelta(1)).isoformat() == "2026-03-29T12:00:00+02:00"


def test_the_first_attempt_sees_what_a_resume_will(store):
    assert list(map(type, through(store, np.float32(0.5)))) == [float, float]


@pytest.mark.parametrize(
    "text",
    ["a\0b", "\ud800 x \udfff", chr(0xD83D) + chr(0xDE00), "😀\u2028'\"\\ %s ?", "é" * 5_000_000],
    ids=["nul", "surrogates", "pair", "emoji", "10MB"],
)
def test_any_text_survives(store, text):
    run_id, short = text[:50], text[:50]

    def runner():
        model = ScriptedModel([ToolCall("echo", {"text": text}), text])
        agent = ReActAgent({"echo": lambda text: text}, name=short, max_result_chars=10**7)
        noted = Do(lambda task: PatternResult(task, metadata={short: short}))
        return Runner(PatternChain([agent, HITL(noted)]), model=model, store=store)

    assert runner().run(text, run_id=run_id).waiting_for["draft"] == text
    [info] = open_store(store).runs()
    assert (info.id, info.task, info.pending[0]["draft"]) == (run_id, text, text)
    done = runner().resume(run_id, "approve", by=short)
    assert (done.answer, done.steps[0].observation) == (text, text)
    assert done.children[0].children[1].metadata[short] == short
    assert len(dump(store)) < 20_000 + 1.01 * len(text)


def test_once_refuses_what_cannot_be_stored(store):
    with pytest.raises(ConfigError, match=r"once\(<lambda>\)\['lock'\], of type object"):
        through(store, {"lock": object()})


def test_another_object_in_a_result_is_kept_as_its_repr_with_one_warning(store, caplog):
    client = object()
    pattern = HITL(Do(lambda task: PatternResult(task, metadata={"client": client})))
    for runner, expected in (Runner(pattern), client), (Runner(pattern, store=store), repr(client)):
        assert runner.resume(runner.run("x"), "approve").metadata["client"] == expected
    assert ["['client']" in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.txt"),
        Picky(7, headers={"Authorization": "Bearer sk-123"}),
        AuthError("bad key", 401),
        json.JSONDecodeError("bad", "{", 0),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        subprocess.CalledProcessError(1, ["ls", "-l"]),
        subprocess.CalledProcessError(1, [pathlib.Path("ls")]),
        ExceptionGroup("both", [ValueError()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_recorded_exception_reads_and_is_caught_the_same(store, error):
    seen = []

    def fail(task):
        raise error

    def body(task):
        try:
            tool(fail)(task)
        except Exception as caught:
            seen.append(caught)
        return ask_human("Go on?")

    paused = Runner(Do(body), store=store).run("x")
    Runner(Do(body), store=store).resume(paused, "yes")
    assert str(seen[1]) == str(error) and "sk-123" not in dump(store)
    assert isinstance(error, ExceptionGroup) or isinstance(seen[1], type(error))


@pytest.mark.parametrize(
    "name",
    [
        "antigravity:Box",
        "os:system",
        "subprocess:Popen",
        f"{__name__}:Trap",
        f"{__name__}:StructTrap",
        "x",
        ":",
    ],
)
def test_an_edited_record_imports_and_runs_nothing(store, name):
    def body(task):
        return PatternResult(value=Box(["echo"]), exception=Picky(1, headers={}))

    Runner(Do(body), store=store).run("x", run_id="r")
    for original in ("Box", "Picky"):
        edit = "UPDATE brain_entries SET body = replace(body, ?, ?)"
        sql(store, edit, f"{__name__}:{original}", name)
    result = open_store(store).load("r")
    assert "antigravity" not in sys.modules and TRAPS == []
    assert (result.value.items if "Trap" in name else result.value["items"]) == ["echo"]
    assert str(result.exception) == "code 1"


def test_a_damaged_record_is_an_error_that_names_it(store):
    Runner(str.upper, store=store).run("x", run_id="r")
    sql(store, "UPDATE brain_entries SET body = '{\"spans\": [[1]]}' WHERE position = 1")
    with pytest.raises(StoreError, match=r"Run 'r' in the store .* is damaged"):
        open_store(store).load("r")
    open_store(store).delete("r")


def test_no_key_or_header_is_stored(store, stubbed_providers):
    model = OpenAIChat("m", base_url=os.environ["OPENAI_BASE_URL"], api_key="sk-very-secret")
    telling = Do(lambda task: PatternResult(task, metadata={"model": model}))
    assert Runner(PatternChain([Agent(), telling]), model=model, store=store).run("x").ok
    assert "very-secret" not in dump(store) and "Bearer" not in dump(store)


@pytest.mark.parametrize("approval", [False, True])
def test_a_long_conversation_is_stored_at_the_size_of_its_text(tmp_path, approval):
    rng, turns = random.Random(1), 60 if approval else 200
    pages = [rng.randbytes(1000 if approval else 400).hex() for _ in range(turns)]

    @tool(approval=approval)
    def read(page: int):
        return pages[page]

    model = ScriptedModel([*(ToolCall("read", {"page": n}) for n in range(turns)), "done"])
    runner = Runner(ReActAgent([read], max_steps=999), model=model, store=tmp_path / "runs.db")
    result = runner.run("x")
    while result.suspended:
        result = runner.resume(result, "approve")
    assert result.answer == "done"
    if approval:
        runner.store.close()  # folds the log of the short attempts into the file
    files = [file for file in tmp_path.iterdir() if not file.name.endswith("-shm")]  # no data
    assert sum(file.stat().st_size for file in files) < 2.9 * sum(map(len, pages))
    assert len(runner.store.load(result.run_id).trace.children[0].children[-1].messages) > 2 * turns


def test_an_agents_typed_answer_is_a_dict_where_its_class_is_gone(store):
    model = ScriptedModel(['{"items": [1]}'])
    Runner(Agent(output=Box), model=model, store=store).run("x", run_id="r")
    assert open_store(store).load("r").value == Box([1])
    sql(store, "UPDATE brain_entries SET body = replace(body, ':Box', ':Gone')")
    assert open_store(store).load("r").value["items"] == [1]


def test_a_recorded_validation_error_is_caught_the_same(store):
    def body(task):
        try:
            return once(lambda: pydantic.TypeAdapter(int).validate_python(task))
        except pydantic.ValidationError as error:
            return ask_human(f"Mend this: {error}")

    runner = Runner(Do(body), store=store)
    assert runner.resume(runner.run("x"), "7").answer == "7"


def test_a_pattern_among_the_metadata_is_kept_as_its_name_and_not_taken_apart(tmp_path):
    from_loop = Do(lambda task: PatternResult("x", metadata={"by": Loop(str.upper)}))
    Runner(from_loop, store=tmp_path / "runs.db").run("x", run_id="r")
    assert open_store(tmp_path / "runs.db").load("r").metadata["by"] == "<Loop>"
