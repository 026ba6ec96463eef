import itertools
import os
import signal
import threading

import pytest

from brain.errors import ConfigError
from brain.patterns import (
    HITL,
    Budget,
    Fallback,
    Parallel,
    PatternChain,
    ReActAgent,
    Runner,
    Saga,
    current_run,
    tool,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import collect_garbage
from tests.stores.interrupts import touches_store, watching


def fail(task):
    raise ValueError("no seats")


def booker(log, name="book", **options):
    def book(city: str, nights: int = 2) -> dict:
        log.append(f"{name} {city}")
        return {"id": f"{name}-{city}"}

    def cancel(result, city, nights):
        log.append(f"cancel {result['id']} {nights}")

    return tool(book, name=name, **{"undo": cancel, **options})


def steps(book, *cities):
    return [(city, lambda task, city=city: str(book(city))) for city in cities]


def test_a_failure_undoes_each_call_newest_first_with_its_result_and_arguments():
    log = []
    model = ScriptedModel([ToolCall("book", {"city": "Rome", "nights": "5"}), "Booked."])
    book = booker(log)
    trip = PatternChain([*steps(book, "Oslo"), ReActAgent([book], model=model), fail])
    result = Saga(trip).run("x")
    assert log == ["book Oslo", "book Rome", "cancel book-Rome 5", "cancel book-Oslo 2"]
    assert not result.ok and "no seats" in result.error and result.usage.tool_calls == 4
    assert result.metadata["undone"][1] == {
        "tool": "book",
        "arguments": {"city": "Oslo"},
        "ok": True,
        "error": None,
    }


def test_success_a_pause_and_a_budget_undo_nothing_and_a_rejection_does():
    log = []
    trip = PatternChain([*steps(booker(log), "Oslo", "Rome"), HITL()])
    one = Budget(tool_calls=1)
    assert Runner(Saga(trip), budget=one).run("x").stop_reason == "budget"
    saga = Saga(trip)
    assert saga.resume(saga.run("x"), "approve").ok
    assert not [line for line in log if "cancel" in line]
    assert saga.resume(saga.run("x"), "reject").stop_reason == "rejected"
    assert log[-2:] == ["cancel book-Rome 2", "cancel book-Oslo 2"]


def test_an_undo_that_fails_is_named_and_the_rest_go_on():
    log = []
    stuck = booker(log, "fly", undo=lambda result, **arguments: fail(""))
    result = Saga(PatternChain([*steps(booker(log), "Oslo"), *steps(stuck, "Rome"), fail])).run("x")
    assert log[-1] == "cancel book-Oslo 2"
    assert "fly(city='Rome') could not be undone: ValueError: no seats" in result.error


def test_a_call_is_undone_once_by_nested_sagas_and_one_that_raised_never():
    log = []
    book = booker(log)
    inner = Saga(PatternChain([*steps(book, "Oslo"), fail]))
    kept = Saga(Parallel(steps(book, "Rome")))
    raises = tool(fail, undo=lambda result, task: log.append("wrong"))
    Saga(PatternChain([Fallback([inner, kept]), raises])).run("x")
    assert log == ["book Oslo", "cancel book-Oslo 2", "book Rome", "cancel book-Rome 2"]


def test_an_outer_saga_undoes_only_what_an_inner_one_had_no_time_for():
    log = []
    inner = Saga(PatternChain([*steps(booker(log), "Oslo", "Rome"), fail]))
    Saga(PatternChain([Fallback([Runner(inner, budget=Budget(tool_calls=3)), str]), fail])).run("x")
    assert log[2:] == ["cancel book-Rome 2", "cancel book-Oslo 2"]


def test_an_undo_is_not_itself_undone():
    log = []

    @tool(undo=lambda result, amount: move(-amount))
    def move(amount):
        log.append(amount)

    Saga(Saga(PatternChain([lambda task: str(move(5)), fail]))).run("x")
    assert log == [5, -5]


def test_an_undo_may_be_async_or_built_in():
    held = {"a": 1, "b": 2, "c": 3}

    async def free(result):
        del held[result]

    undos = {"a": free, "b": tool(free), "c": held.pop}
    takes = [tool(key.lower, name=key, undo=undo) for key, undo in undos.items()]
    Saga(PatternChain([lambda task: str([take() for take in takes]), fail])).run("x")
    assert held == {}


def test_an_undo_may_be_a_tool_that_needs_approval_and_gets_the_context_again(tmp_path):
    log = []

    @tool(approval=True)
    def refund(result, bank, amount):
        bank.append(-amount)

    @tool(undo=refund)
    def pay(bank, amount):
        bank.append(amount)

    work = PatternChain([lambda task: str(pay(current_run().context, 5)), fail])
    runner = Runner(Saga(work), store=tmp_path / "runs.db")
    paused = runner.run("x", context=log)
    assert "Allow refund(" in paused.pending[0]["question"] and log == [5]
    assert not runner.resume(paused, "approve").ok and log == [5, -5]


@pytest.mark.parametrize("decision", [{"decision": "done", "text": "room 7"}, "nothing"])
def test_a_call_that_timed_out_is_asked_about(decision):
    log, release = [], threading.Event()

    @tool(timeout=0.01, undo=lambda result, task: log.append(result))
    def slow(task):
        release.wait()

    saga = Saga(slow)
    paused = saga.run("x")
    release.set()
    assert "slow(task='x') was started" in paused.pending[0]["question"]
    assert not saga.resume(paused, decision).suspended
    assert log == ([] if decision == "nothing" else ["room 7"])


def test_methods_are_undone_on_their_own_object():
    class Hotel:
        def __init__(self):
            self.rooms = set()

        def free(self, result, task):
            self.rooms.remove(result)

        @tool(undo=free)
        def book(self, task):
            self.rooms.add(task + "!")
            return task + "!"

    a, b = Hotel(), Hotel()
    saga = Saga(PatternChain([lambda task: a.book(task), lambda task: b.book(task), HITL()]))
    paused = saga.run("x")
    assert (a.rooms, b.rooms) == ({"x!"}, {"x!!"})
    saga.resume(paused, "reject")
    assert a.rooms == b.rooms == set()


def test_a_method_whose_object_is_gone_must_be_named(store):
    class Inn:
        def free(self, result, task):
            self.freed = result

        @tool(undo=free)
        def book(self, task):
            return task

    def runner(inn, **options):
        trip = PatternChain([lambda task: inn.book(task), HITL()])
        return Runner(Saga(trip, **options), store=store)

    runner(Inn()).run("x", run_id="r")
    collect_garbage()  # as in another process
    with pytest.raises(ConfigError, match="tools="):
        runner(inn := Inn()).resume("r", "reject")
    runner(inn, tools=[inn.book]).resume("r")
    assert inn.freed == "x"


def test_of_two_tools_alike_none_is_guessed(tmp_path):
    def runner(book, **options):
        trip = PatternChain([*steps(book, "Oslo"), HITL()])
        return Runner(Saga(trip, **options), store=tmp_path / "runs.db")

    runner(booker([], "twin")).run("x", run_id="r")
    collect_garbage()  # the first tool is gone, as in another process
    mine, theirs = [], []
    book, _other = booker(mine, "twin"), booker(theirs, "twin")
    with pytest.raises(ConfigError, match=r"Saga\(\.\.\., tools=\[twin\]\)"):
        runner(book).resume("r", "reject")
    runner(book, tools=[book]).resume("r")
    assert (mine, theirs) == (["cancel twin-Oslo 2"], [])


def test_tools_of_one_factory_are_found_again_by_what_they_hold_or_by_name(tmp_path):
    def maker(bank):
        def pay(task):
            return task + bank

        return tool(pay, undo=lambda result, task: refunds.append(bank))

    def runner(*banks, **options):
        trip = PatternChain([*map(maker, banks), HITL()])
        return Runner(Saga(trip, **options), store=tmp_path / "runs.db")

    refunds = []
    runner("a", "b").run("x", run_id="two")
    runner("c", "c").run("x", run_id="twins")
    collect_garbage()  # as in another process
    runner("a", "b").resume("two", "reject")
    runner("c", "c", tools=[maker("c")]).resume("twins", "reject")
    assert refunds == ["b", "a", "c", "c"]


def test_an_undo_that_cannot_take_the_call_is_refused_at_once():
    with pytest.raises(ConfigError, match=r"undo\(result, city=\.\.\., nights=\.\.\.\)"):
        booker([], undo=lambda result: None)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It kills a forked process.")
@pytest.mark.filterwarnings("ignore:This process.*fork:DeprecationWarning")
def test_killed_at_every_point_each_effect_is_made_and_undone_once(tmp_path):
    def finish(log):
        def write(line):
            with log.open("a") as file:
                file.write(line + "\n")
            return line

        book = tool(lambda city: write(city), name="book", undo=lambda r, city: write(f"-{r}"))
        trip = PatternChain([*steps(book, "Oslo", "Rome"), fail])
        runner = Runner(Saga(trip, tools=[book]), store=tmp_path / "runs.db")
        result = runner.run("x", run_id=log.name)
        while result.suspended:
            [question] = result.pending
            line = "-" * question["question"].startswith("undo") + question["draft"]["city"]
            done = line in log.read_text().split()
            result = runner.resume(result, {"decision": "done", "text": line} if done else "retry")

    for point in itertools.count():
        (log := tmp_path / f"{point}.log").touch()
        if (child := os.fork()) == 0:
            with watching(touches_store, point, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                finish(log)
            os._exit(0)
        survived = os.waitpid(child, 0)[1] == 0
        finish(log)
        assert log.read_text().split() == ["Oslo", "Rome", "-Rome", "-Oslo"], point
        if survived:
            break
    assert point > 20
