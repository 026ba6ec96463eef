"""A change to `current_run().state` belongs to the step that made it, and takes effect once."""

import collections
import copy
import dataclasses
import heapq
import json
import os
import pickle
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from brain.authoring import Bookmark
from brain.patterns import (
    HITL,
    BasePattern,
    Loop,
    Map,
    Parallel,
    PatternChain,
    PatternResult,
    Race,
    Runner,
    ask_human,
    current_run,
    once,
    parallel_map,
    tool,
)
from tests.parts import Do
from tests.stores.raw import dump, needs_signals, sql, start


@pytest.fixture(params=["memory", "store"])
def store(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "store" else None


def state():
    return current_run().state


def show(task):
    return PatternResult(value=copy.deepcopy(state()))


def answered(runner, result):
    while result.suspended:
        result = runner.resume(result, answers={result.pending[0]["id"]: "approve"})
    return result.raise_for_error()


def final(steps, store):
    """The state after these steps. It must be the same when all of them are replayed."""
    runner = Runner(PatternChain([*steps, ("before", show), HITL(), show]), store=store)
    result = answered(runner, runner.run("x"))
    assert repr(result.value) == repr(result.children[0].children[-3].value)
    return result.value


@dataclasses.dataclass
class Tally:
    n: int = 0
    names: list = dataclasses.field(default_factory=list)


def count(name):
    state()["it"] = state().get("it", 0) + 1


def highest(name):
    state()["it"] = max(state().get("it", 0), {"a": 5, "b": 7, "c": 6}[name])


def concatenate(name):
    state()["it"] = state().get("it", "") + name


def append(name):
    state().setdefault("it", []).append(name)


def take(name):
    state().setdefault("it", [1, 2, 3, 4]).pop(0)


def nest(name):
    state().setdefault("it", {}).setdefault("rows", [{"n": 0}])[0]["n"] += 1


def add(name):
    state().setdefault("it", set()).add(ord(name) % 8)


def in_record(name):
    tally = state().setdefault("it", Tally())
    tally.n += 1
    tally.names.append(name)


def in_counter(name):
    state().setdefault("it", collections.Counter())["n"] += 1


def in_deque(name):
    state().setdefault("it", collections.deque(maxlen=5)).append(name)


CHANGES = {
    count: 3,
    highest: 7,
    concatenate: "abc",
    append: ["a", "b", "c"],
    take: [4],
    nest: {"rows": [{"n": 3}]},
    add: {1, 2, 3},
    in_record: Tally(3, ["a", "b", "c"]),
    in_counter: {"n": 3},
    in_deque: collections.deque("abc"),
}


def in_turn(change, afterwards):
    """Branches that make the change as a, b, c, and that all have before any goes on."""
    made = {name: threading.Event() for name in "abc"}

    def branch(name, before):
        def step(task):
            assert not before or made[before].wait(10)
            with lock:
                change(name)
            made[name].set()
            assert made["c"].wait(10)
            afterwards(name)
            return name

        return name, step

    lock = threading.Lock()
    return Parallel([branch("a", ""), branch("b", "a"), branch("c", "b")])


@pytest.mark.parametrize("pausing", ["a", "b", "ac"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_branch_that_changes_a_shared_value_and_pauses_counts_once(store, change, pausing):
    got = final([in_turn(change, lambda name: name in pausing and ask_human(name))], store)["it"]
    if isinstance(got, Tally):
        got.names.sort()
    assert (sorted(got) if change in (append, in_deque) else got) == (
        list("abc") if change is in_deque else CHANGES[change]
    )


def killed_tree(change, store):
    saved = threading.Event()

    def afterwards(name):
        if name != "b":
            saved.wait(10)
            os.kill(os.getpid(), signal.SIGKILL)

    def listen(event):
        if event.kind == "end" and event.span.name == "b":
            saved.set()

    tree = PatternChain([in_turn(change, afterwards), show])
    return Runner(tree, store=store, on_event=listen)


def run_until_killed(change, store):
    killed_tree(change, store).run("x", run_id="r")


@needs_signals
@pytest.mark.parametrize("change", [count, nest])
def test_branches_that_are_killed_after_a_change_count_once(tmp_path, change):
    start(run_until_killed, change, tmp_path / "db").join()
    again = [(name, lambda task, name=name: change(name) or name) for name in "abc"]
    tree = PatternChain([Parallel(again, max_workers=1), show])
    assert Runner(tree, store=tmp_path / "db").resume("r").value == {"it": CHANGES[change]}


def test_appends_through_names_that_were_taken_earlier_are_each_branchs_own(store):
    together, waited = threading.Barrier(3), set()

    def branch(name):
        def step(task):
            log = state()["log"]
            for _ in range(2):
                name in waited or together.wait(10)
                log.append(name)
            name in waited or together.wait(10)
            waited.add(name)
            return name if name == "b" else ask_human(name)

        return name, step

    begin = "begin", lambda task: state().update(log=[]) or task
    assert sorted(final([begin, Parallel(map(branch, "abc"))], store)["log"]) == list("aabbcc")


def test_a_body_changes_values_between_its_children_through_names_of_its_own(store):
    def child(task):
        state()["tally"].names.append("child")
        state()["rows"].append(Tally())
        state()["n"] += 1

    def body(task):
        tally = state()["tally"] = Tally()
        rows = state()["rows"] = []
        state()["n"] = 0
        for turn in range(2):
            tally.n += 1
            tally.names.append("body")
            parallel_map(lambda _: state().update(n=state()["n"] + 10), [1])
            once(child, f"{tally} {rows} {state()['n']}")
            rows[-1].n = turn + 5
            ask_human("Go on?")
        return task

    expected = {"tally": Tally(2, ["body", "child"] * 2), "rows": [Tally(5), Tally(6)], "n": 22}
    assert final([body], store) == expected


def test_changes_that_no_method_reports_are_kept(store):
    kept = []

    def begin(task):
        state().update(heap=[5, 7], table=pd.DataFrame({"n": [1]}), outside=kept, pair=([], 1))
        return task

    def change(task):
        heapq.heapreplace(state()["heap"], 9)
        state()["table"]["m"] = 2
        state()["pair"][0].append(1)
        kept.append("later")
        own = state()
        ThreadPoolExecutor().submit(own.update, thread=1).result()
        return task

    got = final([begin, change], store)
    assert got.pop("table").to_dict("list") == {"n": [1], "m": [2]}
    assert got == {"heap": [7, 9], "outside": ["later"], "pair": ([1], 1), "thread": 1}


def test_it_is_a_dict_and_its_copies_are_plain():
    def step(task):
        state()["a"] = {"b": [1], "c": "d"}
        own = state()
        assert isinstance(own, dict) and isinstance(own["a"]["b"], list)
        assert own == json.loads(json.dumps(own)) == {"a": {"b": [1], "c": "d"}}
        for other in copy.deepcopy(own), pickle.loads(pickle.dumps(own)):
            assert (type(other), type(other["a"]["b"]), other) == (dict, list, own)
        return repr(own)

    assert Runner(step).run("x").answer == "{'a': {'b': [1], 'c': 'd'}}"


@pytest.mark.parametrize("change", [count, nest, append])
@pytest.mark.parametrize("b_pauses", [False, True])
def test_a_failed_branch_that_is_tried_again_counts_once(store, change, b_pauses):
    failed = []

    def afterwards(name):
        if name == "a" and not failed:
            failed.append(name)
            raise OSError("down")

    branches = [(n, lambda task, n=n: change(n) or afterwards(n) or n) for n in "abc"]
    if b_pauses:
        branches[1] = "b", PatternChain([branches[1], HITL()])
    tree = PatternChain([Parallel(branches, max_workers=1, min_ok=3), HITL(), show])
    runner = Runner(tree, store=store)
    got = answered(runner, runner.resume(runner.run("x"), retry_failed=True)).value["it"]
    assert (sorted(got) if change is append else got) == CHANGES[change]


def test_what_only_a_failed_try_changed_is_gone_once_it_is_tried_again(store):
    failed = []

    def flaky(task):
        if not failed:
            failed.append(state().setdefault("error", "down"))
            raise OSError("down")
        return task

    runner = Runner(PatternChain([Parallel([flaky, str], min_ok=2), HITL(), show]), store=store)
    assert answered(runner, runner.resume(runner.run("x"), retry_failed=True)).value == {}


def test_a_list_that_one_branch_made_and_anothers_child_kept_is_made_once(store):
    attempts, made = [], threading.Event()

    def maker(task):
        ask_human("Go on?")
        if len(attempts) == 3:
            assert made.wait(10)
        append("maker")
        made.set()
        return ask_human("Again?")

    def user(task):
        if len(attempts) == 2:
            assert made.wait(10)
        if len(attempts) > 1:
            append("user")
            made.set()
        ask_human("Go on?")
        once(append, "child")
        return ask_human("Again?")

    def body(task):
        attempts.append(made.clear())
        return parallel_map(lambda branch: branch(task), [maker, user])[0]

    runner = Runner(PatternChain([body, show]), store=store)
    result = runner.run("x")
    while result.suspended:
        result = runner.resume(result, answers={each["id"]: "yes" for each in result.pending})
    assert sorted(result.value["it"]) == ["child", "maker", "user"]


def test_a_fork_inside_a_branch_counts_each_change_once(tmp_path):
    def slow(task):
        count("a")
        begun.set()
        assert ended.wait(10)
        return once(str, "late")

    def quick(task):
        assert begun.wait(10)
        return count("b") or task

    begun, ended = threading.Event(), threading.Event()
    other = PatternChain([quick, ("last", lambda task: ended.set() or count("c") or task)])
    runner = Runner(PatternChain([Parallel([slow, other]), show]), store=tmp_path / "db")
    first = runner.run("x")
    at = next(span for span in first.trace.walk() if span.name == "last")
    assert first.value == runner.fork(first.run_id, at=at).value == {"it": 3}


def test_what_the_loser_of_a_race_changed_stays(store):
    begun = threading.Event()

    def loser(task):
        append("loser")
        begun.set()
        current_run().sleep(10)

    def winner(task):
        assert begun.wait(10)
        return append("winner") or task

    assert final([Race([loser, winner])], store) == {"it": ["loser", "winner"]}


def test_a_body_that_goes_on_from_a_bookmark_has_its_earlier_changes(store):
    class Turns(BasePattern):
        def run(self, task, **kwargs):
            bookmark = Bookmark()
            for turn in range(bookmark.state or 0, 3):
                with bookmark.at(turn):
                    append(turn)
                    once(append, "child")
                    ask_human("Go on?")
            return PatternResult(task)

    assert final([Turns()], store) == {"it": [0, "child", 1, "child", 2, "child"]}


def test_a_hooks_changes_count_once(store):
    def hook(call, proceed):
        append("before")
        text = proceed(call)
        append("after")
        return text

    inner = Runner(tool(lambda task: append("tool"), name="t", approval=True), around_tool=hook)
    assert final([inner], store) == {"it": ["before", "tool", "after"]}


def paying(store, is_fatal=False):
    @tool
    def pay(task: str):
        append("first")
        once(append, "inner")
        for _ in range(3):
            state().update(paid=state().get("paid", 0) + 1)
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return "paid"

    return Runner(PatternChain([pay, HITL(), show]), store=store)


def pay_until_killed(store):
    paying(store, True).run("x", run_id="r")


@needs_signals
@pytest.mark.parametrize("said", [{"decision": "done", "text": "paid"}, "retry"])
def test_a_killed_tools_changes_are_there_once_whatever_a_person_says(tmp_path, said):
    start(pay_until_killed, tmp_path / "db").join()
    runner = paying(tmp_path / "db")
    result = answered(runner, runner.resume(runner.resume("r"), said))
    assert result.value == {"it": ["first", "inner"], "paid": 3}


def paying_side_by_side(store, is_fatal=False):
    counted, saved = threading.Event(), threading.Event()

    @tool
    def pay(task: str):
        nest("pay")
        counted.set()
        if is_fatal and saved.wait(10):
            os.kill(os.getpid(), signal.SIGKILL)

    other = PatternChain(
        [("counts", lambda t: (counted.wait(10) and nest("")) or t), lambda t: saved.set() or t]
    )
    return Runner(PatternChain([Parallel([pay, other]), HITL(), show]), store=store)


def pay_side_by_side_until_killed(store):
    paying_side_by_side(store, True).run("x", run_id="r")


@needs_signals
@pytest.mark.parametrize("said", [{"decision": "done", "text": "paid"}, "retry"])
def test_a_killed_tools_change_that_a_sibling_built_on_counts_once(tmp_path, said):
    start(pay_side_by_side_until_killed, tmp_path / "db").join()
    runner = paying_side_by_side(tmp_path / "db")
    result = answered(runner, runner.resume(runner.resume("r"), said))
    assert result.value == {"it": {"rows": [{"n": 2}]}}


@pytest.mark.parametrize("kind", ["keys", "appends", "appends in one tool"])
def test_a_store_grows_with_the_changes_and_not_with_their_square(tmp_path, kind):
    def stored(n):
        tree = {
            "keys": Map(lambda item: state().update({item: [item]}) or item, split=str.split),
            "appends": Loop(lambda task: append({"n": 1}) or task[:1], max_iterations=n),
            "appends in one tool": tool(lambda task: len(list(map(append, range(n)))), name="t"),
        }[kind]
        path = str(tmp_path / f"{n}.db")
        Runner(tree, store=path).run(" ".join(map(str, range(n)))).raise_for_error()
        return len(dump(path))

    assert stored(200) < 11 * stored(20)


def random_change(rng, name):
    """A change whose effect does not depend on the order of branches."""
    kind = rng.randrange(5)

    def change():
        with LOCK:
            if kind == 0:
                state()["n"] = state().get("n", 0) + 1
            elif kind == 1:
                state().setdefault("log", []).append(name)
            elif kind == 2:
                by = state().setdefault("by", {})
                by[name[:2]] = by.get(name[:2], 0) + 1
            elif kind == 3:
                state().setdefault("tally", Tally()).n += 1
            else:
                state().setdefault("rows", [{"names": []}])[0]["names"].append(name)

    return change


LOCK = threading.Lock()


def random_tree(rng, name, depth, ask):
    parts = []
    for n in range(rng.randrange(1, 5)):
        own, kind = f"{name}{n}", rng.randrange(6 if depth else 3)
        if kind < 2:
            parts.append(random_change(rng, own))
        elif kind == 2:
            parts.append(lambda own=own: ask(own))
        else:
            trees = [random_tree(rng, f"{own}{c}", depth - 1, ask) for c in "abc"[: kind - 2]]
            work = rng.choice([lambda tree: tree("x"), lambda tree: Do(tree).run("x")])
            workers = rng.choice([1, None])
            parts.append(lambda a=(work, trees, workers): parallel_map(*a))
            if kind == 3:
                parts[-1] = lambda tree=trees[0]: Do(tree).run("x").raise_for_error()

    def body(task):
        for part in parts:
            part()
        return task

    return body


def in_order(value):
    if isinstance(value, dict):
        return {key: in_order(item) for key, item in value.items()}
    return sorted(map(in_order, value), key=repr) if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_end_with_the_state_that_they_have_without_pauses(store, seed):
    plain, pausing = (random_tree(random.Random(seed), "", 3, ask) for ask in (str, ask_human))
    assert in_order(final([pausing], store)) == in_order(final([plain], None))


@pytest.mark.parametrize("seed", [111, 158, 220])
def test_random_trees_end_alike_wherever_they_are_killed(tmp_path, seed):
    def runner(store):
        tree = random_tree(random.Random(seed), "", 3, lambda name: once(random.random))
        return Runner(PatternChain([tree, HITL(), show]), store=store)

    whole = runner(str(tmp_path / "whole.db"))
    whole.run("x", run_id="r")
    whole.store.close()
    [(last,)] = sql(str(tmp_path / "whole.db"), "SELECT max(position) FROM brain_entries")
    ends = []
    for kept in last, *range(0, last, last // 10 + 1):
        store = str(shutil.copy(tmp_path / "whole.db", tmp_path / f"{kept}.db"))
        sql(store, "DELETE FROM brain_entries WHERE position > ?", kept)
        ends.append(in_order(answered(runner(store), runner(store).resume("r")).value))
    assert ends == [ends[0]] * len(ends)
