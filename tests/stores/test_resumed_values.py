"""A resume gives code the value that it had, or an error that names it. Never a look-alike."""

import collections
import datetime
import decimal
import fractions
import os
import pathlib
import subprocess
import sys
import threading
import time
import types
import uuid
import zoneinfo
from contextlib import closing
from sqlite3 import connect

import attrs
import numpy as np
import pandas as pd
import pytest

from brain.errors import ConfigError, ModelError
from brain.patterns import (
    HITL,
    Map,
    PatternChain,
    PatternResult,
    ReActAgent,
    Reply,
    Runner,
    Saga,
    Usage,
    Workflow,
    ask_human,
    ask_model,
    current_run,
    once,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Do
from tests.stores.raw import sql
from tests.stores.test_values import through


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "runs.db")


def resumed(pattern, store, **keywords):
    runner = Runner(pattern, store=store)
    return runner.resume(runner.run("x", run_id="r", **keywords), "approve")


DAYS = pd.date_range("2026-03-28", periods=3, tz="Europe/Zurich", name="day")
TABLE = pd.DataFrame(
    {
        "n": [1, 2, 2**62],
        "x": np.array([0.1, np.nan, np.inf], "float32"),
        "text": ["a", None, "@0"],
        "mixed": [{"a": 1}, pd.NA, DAYS[0]],
        "maybe": pd.array([1, None, 3], "Int64"),
        "kind": pd.Categorical(["b", "a", None], ["b", "a"], ordered=True),
        "band": pd.cut([1, 5, 9], 2),
        "at": DAYS,
        "utc": DAYS.tz_convert("UTC"),
        "month": pd.period_range("2026-01", periods=3, freq="M"),
        "wait": pd.to_timedelta([1, None, 3], "ns"),
    }
)


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.set_index(DAYS),
        TABLE.set_index(["text", "n"]),
        TABLE[["n", "n"]].iloc[::-2],
        TABLE.groupby("kind").agg({"n": ["min", "max"]}),
        TABLE.iloc[:0],
        TABLE[[]],
        pd.DataFrame(),
    ],
)
def test_a_table_comes_back_exactly(store, table):
    for seen in through(store, table):
        pd.testing.assert_frame_equal(seen, table, check_exact=True, check_index_type=True)


def test_columns_and_arrays_come_back_exactly(store):
    arrays = [np.eye(2).T, np.array(["a", "bc"]), np.array([[1], "a"], object), np.zeros((0, 2))]
    for column, *seen in through(store, [TABLE["kind"], *arrays, np.array(1)]):
        pd.testing.assert_series_equal(column, TABLE["kind"])
        assert list(map(repr, seen)) == list(map(repr, [*arrays, np.array(1)]))
        assert seen[0].flags.writeable


class Cents(int):
    pass


class Basket(list):
    def __init__(self, owner):
        self.owner = owner


def test_containers_and_numbers_keep_their_types(store):
    values = [
        *(collections.OrderedDict(a=1), collections.deque([1], 2), collections.defaultdict(None)),
        *(bytearray(b"a"), 1j, fractions.Fraction(-1, 3), range(3), Cents(5), Basket("ada")),
        *(pd.Timestamp(1), pd.NaT, np.datetime64(1, "ns")),
    ]
    for seen in through(store, values):
        assert [(type(each), repr(each)) for each in seen] == [(type(v), repr(v)) for v in values]
        assert seen[8].owner == "ada"


class AnyCase(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.names = {name.lower(): name for name in items}

    def get(self, name):
        return super().get(self.names.get(name.lower()))


class Stock(collections.OrderedDict):
    def get(self, name):
        return super().get(name, 0)


class Votes(collections.Counter):
    def __missing__(self, name):
        return -1


class Shelves(collections.defaultdict):
    def get(self, name):
        return self[name]


class Euros(decimal.Decimal):
    def __str__(self):
        return f"{self:.2f} EUR"


class Hex(bytes):
    def __str__(self):
        return self.hex()


class Prices(dict):
    """It holds a client, which no store keeps, and must not store its key either."""

    def __init__(self, **items):
        super().__init__(items)
        self.client = types.SimpleNamespace(rate=2, key="k-first-secret")
        self.api_key, self.options = "k-second-secret", {"api_key": "k-third-secret"}
        self.fallback = 9

    def get(self, name):
        return super().get(name, self.fallback)

    def converted(self, name):
        return self[name] * self.client.rate


def paused_with(store, value, use):
    def work(task):
        kept = PatternChain([lambda task: PatternResult(value=value)]).run(task).value
        ask_human("Go on?")
        return str(use(kept))

    runner = Runner(Do(work), store=store)
    assert runner.run("x", run_id="r").stop_reason == "suspended"
    return Runner(Do(work), store=store)


@pytest.mark.parametrize(
    ("value", "use", "answer"),
    [
        (AnyCase(Total=5), lambda kept: kept.get("TOTAL"), "5"),
        (Stock(tea=1), lambda kept: (kept.get("tea"), kept.get("rum")), "(1, 0)"),
        (Votes(yes=2), lambda kept: (kept["yes"], kept["no"]), "(2, -1)"),
        (Shelves(list, tea=[1]), lambda kept: (kept.get("tea"), kept.get("rum")), "([1], [])"),
        (Euros("1.5"), str, "1.50 EUR"),
        (Hex(b"a"), str, "61"),
        (Prices(tea=1), lambda kept: (kept.get("tea"), kept.get("rum")), "(1, 9)"),
    ],
)
def test_a_subclass_behaves_after_a_resume_as_it_did_before(store, value, use, answer):
    assert paused_with(store, value, use).resume("r", "approve").answer == answer


@pytest.mark.parametrize(
    ("base", "text"),
    [(uuid.UUID, "0" * 32), (type(pathlib.Path()), "a.txt"), (decimal.Decimal, "1")],
)
def test_a_value_that_prints_in_its_own_way_is_stored_by_what_it_is(store, base, text):
    value = type("Labelled", (base,), {"__str__": lambda self: "a label"})(text)
    for seen in through(store, value):
        assert base.__str__(seen) == str(base(text))


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (datetime.date, (2027, 1, 2)),
        (datetime.datetime, (2027, 1, 2, 9, 30, 0, 0, zoneinfo.ZoneInfo("Europe/Paris"))),
        (datetime.time, (9, 30)),
        (datetime.timedelta, (1, 30)),
        (uuid.UUID, ("1" * 32,)),
        (type(pathlib.Path()), ("a", "b.txt")),
        (type(pathlib.PurePath()), ("a", "b.txt")),
        (fractions.Fraction, (1, 3)),
        (complex, (1, 2)),
        (bytearray, (b"ab",)),
    ],
)
def test_a_subclass_of_a_single_value_keeps_its_methods_and_attributes(store, base, arguments):
    cls = type(f"Labelled{base.__name__}", (base,), {"label": lambda self: f"{self.owner}'s"})
    value = cls(*arguments)
    vars(value)["owner"] = "ada"
    for seen in through(store, value):
        assert (type(seen), seen.label(), seen) == (cls, "ada's", base(*arguments))
        assert getattr(seen, "tzinfo", None) == getattr(value, "tzinfo", None)


def test_a_named_tuple_of_the_standard_library_keeps_all_its_fields(store):
    moment, status = time.gmtime(0), os.stat(__file__)
    for seen, seen_status, version in through(store, [moment, status, sys.version_info]):
        assert (seen, seen.tm_year, seen.tm_zone) == (moment, 1970, moment.tm_zone)
        assert (seen_status, seen_status.st_mtime_ns) == (status, status.st_mtime_ns)
        assert version == sys.version_info


class Closing:
    def __del__(self):
        pass


class Lower(Closing, dict):
    def get(self, name, default=None):
        return super().get(name.lower(), default)


class Zeros(Closing, dict):
    def __missing__(self, name):
        return 0


class Masked(Closing, str):
    def __str__(self):
        return "***"


class FiscalDate(Closing, datetime.date):
    year = property(lambda self: 2028)


@pytest.mark.parametrize("value", [Lower(a=1), Zeros(), Masked("a"), FiscalDate(2027, 7, 1)])
def test_a_subclass_that_cannot_be_rebuilt_is_not_replaced_by_one_that_acts_otherwise(store, value):
    with pytest.raises(ConfigError, match=f"cannot keep .* of type {type(value).__name__}"):
        through(store, value)


def test_a_subclass_that_cannot_be_rebuilt_but_acts_as_its_base_comes_back_as_that(store):
    for seen in through(store, type("Held", (Closing, dict), {})(a=1)):
        assert (type(seen), seen) == (dict, {"a": 1})


def test_the_times_of_pandas_keep_their_types(store):
    import pandas

    for seen in through(store, [pandas.Timestamp("2027-01-02"), pandas.Timedelta(days=1)]):
        assert seen == [datetime.datetime(2027, 1, 2), datetime.timedelta(1)]
        assert list(map(type, seen)) == [pandas.Timestamp, pandas.Timedelta]


def test_what_a_subclass_holds_beside_its_data_is_not_stored_and_using_it_is_an_error(tmp_path):
    runner = paused_with(tmp_path / "db", Prices(tea=1), lambda kept: kept.converted("tea"))
    with pytest.raises(ConfigError, match="client"):
        runner.resume("r", "approve")
    assert not any(b"-secret" in file.read_bytes() for file in tmp_path.iterdir())


def flow_of(make, use):
    flow = Workflow()
    flow.add_node("make", lambda state: {"it": make()})
    flow.add_node("ask", lambda state: {"said": ask_human("Go on?")})
    flow.add_node("use", lambda state: {"output": str(use(state["it"]))})
    flow.add_edge("make", "ask")
    flow.add_edge("ask", "use")
    return flow


def test_a_table_passes_between_nodes_across_a_pause(store):
    assert resumed(flow_of(lambda: TABLE, len), store).answer == "3"


class Client:
    def fetch(self):
        return "rows"


def uses(client: Client) -> str:
    return client.fetch()


def makes(task) -> Client:
    return Client()


def in_state(value, use):
    put = "put", lambda task: current_run().state.update(it=value) or task
    return PatternChain([put, HITL(), ("use", lambda task: str(use(current_run().state["it"])))])


def nested(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


def from_tool(task):
    client = tool(makes)(task)
    return ask_human(client.fetch())


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (flow_of(Client, lambda client: f"{client}"), r"make's value\['it'\], of type Client"),
        (flow_of(lambda: np.zeros(1, "i4,i4"), len), r"make's value\['it'\], of type ndarray"),
        (PatternChain([makes, HITL(), uses]), "makes's value, of type Client"),
        (in_state(Client(), type), r"state\['it'\], of type Client"),
        (in_state(nested(150), type), r"state\['it'\], of type list.*too deep"),
        (in_state(nested(5000), type), r"state\['it'\], of type list.*too deep"),
        (in_state(collections.defaultdict(lambda: 1), lambda d: d["a"]), "the default of"),
        (Do(from_tool), "the result of makes, of type Client"),
    ],
)
def test_using_what_was_not_kept_is_an_error_that_leaves_the_run_open(store, pattern, name):
    with pytest.raises(ConfigError, match=name):
        resumed(pattern, store)
    assert open_store(store).load("r")._repr_html_()
    assert open_store(store).prune(0) == 0
    assert resumed(pattern, None).ok


def test_a_field_of_a_record_whose_class_is_gone_is_an_error_that_names_it(store):
    def body(task):
        order = once(Order, 1)
        return ask_human("Go on?") + str(order.n)

    runner = Runner(Do(body), store=store)
    runner.run("x", run_id="r")
    sql(store, "UPDATE brain_entries SET body = replace(body, ':Order', ':Gone')")
    with pytest.raises(ConfigError, match="Gone"):
        runner.resume("r", "yes")
    sql(store, "UPDATE brain_entries SET body = replace(body, ':Gone', ':Order')")
    assert runner.resume("r").answer == "yes1"


def test_a_keyword_that_was_not_kept_is_named_and_can_be_given_again(store):
    class Uses(Do):
        def run(self, task, client):
            return PatternResult(ask_human("Go on?") + client.fetch())

    with pytest.raises(ConfigError, match=r"kwargs\['client'\]"):
        resumed(Uses(str), store, client=Client())
    again = Runner(Uses(str), store=store).run("x", run_id="r", client=Client())
    assert again.answer == "approverows"


def test_an_undo_gets_a_table_and_is_refused_what_was_not_kept(store):
    undone = []

    def saga(result):
        book = tool(
            lambda task: result, name="book", undo=lambda got, task: undone.append(len(got))
        )
        return Saga(PatternChain([book, HITL(), ("fail", lambda task: 1 / 0)]))

    assert not resumed(saga(TABLE), store).ok and undone == [3]
    with pytest.raises(ConfigError, match="of type Client"):
        resumed(saga(Client()), store + "2")


def test_what_was_not_kept_does_no_harm_unless_it_is_used(store):
    def item(task) -> Client:
        return ask_human("Go on?") and Client() if task == "b" else Client()

    patterns = [
        flow_of(Client, lambda client: "unused"),
        PatternChain([makes, HITL(), str.upper]),
        PatternChain([lambda task: current_run().state.update(it=Client()) or task, HITL()]),
        Map(item, split=lambda task: ["a", "b"]),
    ]
    for n, pattern in enumerate(patterns):
        assert resumed(pattern, f"{store}{n}").ok
        loaded = open_store(f"{store}{n}").load("r")
        assert loaded.ok and loaded._repr_html_() and loaded.to_dict()


def test_loading_a_table_does_not_import_pandas(store):
    Runner(lambda task: PatternResult(value=TABLE[["n"]]), store=store).run("x", run_id="r")
    code = (
        "import sys; from brain.stores import open_store\n"
        f"table = open_store({store!r}).load('r').value\n"
        "print('pandas' in sys.modules, table); len(table)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == f"False {TABLE[['n']]}\n" and "Import pandas before" in done.stderr


class Down:
    def complete(self, request):
        raise ModelError("down", usage=Usage(input_tokens=9))


SAID = Reply("a", [ToolCall("t", {"n": 1})], usage=Usage(input_tokens=5, output_tokens=2, usd=0.5))


def twice(request, proceed):
    return proceed(request) and proceed(request)


@pytest.mark.parametrize(
    "hook",
    [
        None,
        twice,
        lambda request, proceed: proceed(request),
        lambda request, proceed: Reply("made up", value=(1, 2)),
        lambda request, proceed: attrs.evolve(proceed(request), usage=Usage(1, 0, 7), model="m"),
    ],
)
@pytest.mark.parametrize("kind", ["plain", "cached", "listed", "counted"])
def test_a_replayed_reply_equals_the_first(tmp_path, store, hook, kind):
    seen = []

    def body(task):
        seen.append(attrs.asdict(ask_model(task)))
        return ask_human("Go on?")

    said = attrs.evolve(SAID, usage=Usage(1, 0, 5)) if kind == "counted" else SAID
    model = ScriptedModel(lambda messages: said)
    settings = {"around_model": hook} if hook else {}
    settings |= {"cache": tmp_path / "cache.db"} if kind == "cached" else {}
    model = [Down(), model] if kind == "listed" else model
    runner = Runner(Do(body), model=model, store=store, **settings)
    for _ in range(2):
        runner.resume(runner.run("x"), "yes")
    assert seen[0] == seen[1] and seen[2] == seen[3]


def test_an_agent_that_compacts_under_a_hook_sends_the_same_prompts_after_a_resume(store):
    def prompts(approval):
        def reply(messages):
            sent.append([message.text for message in messages])
            usage = Usage(input_tokens=sum(len(message.text) for message in messages))
            if "Summar" in messages[0].text + messages[-1].text:
                return Reply("So far, pages were read.", usage=usage)
            turns.append(n := len(turns))
            return Reply("done", [ToolCall("read", {"n": n}, f"c{n}")] * (n < 12), usage=usage)

        sent, turns, places = [], [], []
        read = tool(lambda n: f"page {n} " * 100, name="read", approval=approval)
        model = ScriptedModel(reply)

        def runner():
            """In a copy of the store, so that this process has nothing of the run in memory."""
            places.append(f"{store}-{approval}-{len(places)}")
            if len(places) > 1:
                with closing(connect(places[-2])) as old, closing(connect(places[-1])) as new:
                    old.backup(new)
            agent = ReActAgent([read], max_steps=20, context_tokens=4000)
            return Runner(agent, model=model, store=places[-1], around_model=lambda r, go: go(r))

        result = runner().run("x")
        while result.suspended:
            result = runner().resume(result.run_id, "approve")
        assert result.ok and "page 0 page" not in str(sent[-1])
        return sent

    assert prompts(approval=True) == prompts(approval=False)


@attrs.frozen
class Order:
    n: int


@pytest.mark.parametrize(
    "names", ["pydantic pydantic.main pydantic.fields pydantic_core", "numpy pandas"]
)
def test_a_library_that_another_thread_is_importing_does_no_harm(store, monkeypatch, names):
    def order(task) -> Order:
        current_run().state["lock"] = threading.Lock()
        return Order(tool(lambda n=1: n, name="one")())

    for name in names.split():  # as each is at the first line of its import
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert resumed(HITL(order), store).value == Order(1)


def test_a_table_that_waits_for_review_is_explained():
    table = pd.DataFrame({"amount": [1, 2]})
    assert "draft: amount 1 2" in Do(lambda task: ask_human("Right?", table)).run("x").explain()
