"""A Saga leaves no call standing of work that was given up, for whatever reason."""

import asyncio
import itertools
import threading

import pytest

from brain.errors import ConfigError
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Critique,
    Fallback,
    Guard,
    PatternChain,
    Race,
    Retry,
    Runner,
    Saga,
    Vote,
    Workflow,
    current_run,
    once,
    tool,
)
from brain.testing import ScriptedModel
from tests.parts import boom
from tests.stores.victims import wait_for


class Hotel:
    def __init__(self, **options):
        self.rooms, self.log = [], []
        self.book = tool(self._book, name="book", **{"undo": self.free, **options})

    def _book(self, city):
        self.rooms.append(city)
        self.log.append(city)
        return city

    def free(self, result, city):
        self.rooms.remove(city)
        self.log.append(f"-{city}")

    def trip(self, *steps):
        """A chain in which each text stands for a booking."""
        return PatternChain([self._step(s) if isinstance(s, str) else s for s in steps])

    def _step(self, city):
        return lambda task: self.book(city)


def for_ever(task):
    current_run().sleep(60)


def after(condition):
    return lambda task: wait_for(condition) or task


def test_success_undoes_failed_tries_but_for_what_the_winner_reused():
    hotel = Hotel()
    tries = [hotel.trip("Oslo", "Rome", boom), hotel.trip("Bern"), hotel.trip("Rome", "Nice")]
    result = Saga(Fallback(tries, lambda result: result.answer == "Nice")).run("x")
    assert (result.ok, result.error, hotel.rooms) == (True, None, ["Rome", "Nice"])
    assert [row["arguments"]["city"] for row in result.metadata["undone"]] == ["Bern", "Oslo"]


@pytest.mark.parametrize("options", [{}, {"idempotent": True}])
@pytest.mark.parametrize("repeat_tools", [False, True])
def test_a_call_that_each_try_makes_stands_once(options, repeat_tools):
    standing, keys = set(), []

    def book(task):
        keys.append(current_run().idempotency_key)
        standing.add(keys[-1])
        return keys[-1]

    work = PatternChain([tool(book, undo=lambda key, task: standing.remove(key), **options), str])
    verdicts = iter([False, True])
    tries = Retry(work, accept=lambda _: next(verdicts), backoff=0, repeat_tools=repeat_tools)
    assert {Saga(tries).run("x").answer} == standing


def test_the_losers_of_a_vote_are_undone_and_rounds_of_revision_stand():
    hotel = Hotel()
    assert Saga(Vote([hotel.trip("a"), hotel.trip("bb"), hotel.trip("c")], score=len)).run("x").ok
    assert hotel.rooms == ["bb"]
    cities = iter(["Oslo", "Rome"])
    drafts = Critique(lambda _: hotel.book(next(cities)), str, approved=lambda text: "Rome" in text)
    assert Saga(drafts).run("x").ok and hotel.rooms == ["bb", "Oslo", "Rome"]


def test_what_was_done_inside_a_reused_call_stands():
    hotel = Hotel()
    arrange = tool(lambda task: hotel.book("Oslo"), name="arrange")
    assert Saga(Fallback([PatternChain([arrange, boom]), arrange])).run("x").ok
    assert hotel.log == ["Oslo"]


def test_a_call_that_was_undone_is_made_again_and_so_is_one_around_it():
    hotel = Hotel()
    arrange = tool(lambda task: hotel.book("Oslo"), name="arrange")
    assert Fallback([Saga(PatternChain([arrange, boom])), arrange]).run("x").ok
    assert hotel.log == ["Oslo", "-Oslo", "Oslo"]


@pytest.mark.parametrize("around", [True, False])
def test_the_loser_of_a_race_is_undone(around):
    hotel = Hotel()
    slow, fast = (
        hotel.trip("Oslo", "Rome", for_ever),
        hotel.trip(after(lambda: hotel.log[1:]), "Rome"),
    )
    tree = Saga(Race([slow, fast])) if around else Race([Saga(slow), fast])
    result = tree.run("x")
    assert result.ok and hotel.log == ["Oslo", "Rome", "-Oslo"]
    assert len(result.metadata["undone"]) == 1


def test_a_saga_that_succeeds_and_is_not_accepted_is_undone():
    hotel = Hotel()
    tries = [Saga(hotel.trip("Oslo")), Saga(hotel.trip("Rome"))]
    assert Fallback(tries, lambda result: result.answer == "Rome").run("x").ok
    assert hotel.rooms == ["Rome"]


def test_a_failing_saga_leaves_a_call_that_a_parallel_try_has_reused():
    hotel, has_reused, has_failed = Hotel(), threading.Event(), threading.Event()
    first = Saga(hotel.trip("Oslo", after(has_reused.is_set), boom))
    second = hotel.trip(
        after(lambda: hotel.rooms),
        "Oslo",
        lambda _: has_reused.set() or "",
        after(has_failed.is_set),
    )

    def hear(event):
        if event.kind == "end" and event.path[-1] == "Saga":
            has_failed.set()

    assert Runner(Race([first, second]), on_event=hear).run("x").ok and hotel.log == ["Oslo"]


def test_a_parallel_try_books_again_only_after_the_undo():
    undoing, hotel = threading.Event(), Hotel()

    def free(result, city):
        undoing.set()
        threading.Event().wait(0.1)
        hotel.free(result, city)

    hotel.book = tool(hotel.book, undo=free)
    assert Race([Saga(hotel.trip("a", boom)), hotel.trip(after(undoing.is_set), "a")]).run("x").ok
    assert hotel.log == ["a", "-a", "a"]


def test_a_try_that_gives_a_reused_call_up_can_take_it_again():
    hotel, seats = Hotel(), itertools.cycle([boom, str])
    trip = Saga(hotel.trip("Oslo", lambda task: next(seats)(task)))
    review = HITL(Retry(trip, backoff=0, repeat_tools=True))
    paused = review.resume(review.run("x"), {"decision": "revise", "text": "Again"})
    assert review.resume(paused, "approve").ok and hotel.log == ["Oslo", "-Oslo", "Oslo"]


@pytest.mark.parametrize("tree", [HITL, lambda saga: Vote([saga, HITL()], agree=2)])
def test_a_saga_that_is_a_rejected_try_is_undone(tree):
    pattern = tree(Saga((hotel := Hotel()).trip("Oslo")))
    assert pattern.resume(pattern.run("x"), "reject").stop_reason == "rejected"
    assert hotel.log == ["Oslo", "-Oslo"]


def test_a_race_lets_an_undoing_finish():
    undoing, hotel = threading.Event(), Hotel()

    def free(result, city):
        undoing.set()
        threading.Event().wait(0.4)  # in all, longer than a race waits for other work
        hotel.free(result, city)

    hotel.book = tool(hotel.book, undo=free)
    assert Race([Saga(hotel.trip("a", "b", "c", boom)), after(undoing.is_set)]).run("x").ok
    assert hotel.log == ["a", "b", "c", "-c", "-b", "-a"]


def test_the_undo_of_a_loser_may_wait_for_a_person(store):
    hotel = Hotel()
    hotel.book = tool(hotel.book, undo=tool(hotel.free, approval=True))
    tree = Race([Saga(hotel.trip("Oslo", for_ever)), after(lambda: hotel.rooms)])
    runner = Runner(tree, store=store)
    paused = runner.run("x")
    assert "Allow free(" in paused.waiting_for["question"] and hotel.rooms == ["Oslo"]
    assert runner.resume(paused, "approve").answer == "x" and hotel.log == ["Oslo", "-Oslo"]


@pytest.mark.parametrize("inside", [True, False])
def test_an_inner_budget_undoes_for_good(store, inside):
    def runner(calls):
        trip, budget = hotel.trip("Oslo", "Rome"), Budget(tool_calls=calls)
        tree = Saga(Runner(trip, budget=budget)) if inside else Runner(Saga(trip), budget=budget)
        return Runner(tree, store=store)

    hotel = Hotel()
    result = runner(1).run("x")
    assert result.stop_reason == "budget" and "undone" in result.error
    assert not runner(9).resume(result, retry_failed=True).ok
    assert hotel.log == ["Oslo", "-Oslo"] and runner(1).store.runs()[0].status == "failed"


def test_a_spent_budget_does_not_stop_an_undoing():
    hotel = Hotel()
    Runner(Saga(hotel.trip("Oslo", "Rome", boom)), budget=Budget(tool_calls=2)).run("x")
    assert hotel.rooms == [] and len(hotel.log) == 4


def test_a_saga_in_a_node_that_times_out_is_undone():
    hotel = Hotel()
    flow = Workflow().add_node("trip", Saga(hotel.trip("Oslo", for_ever)), timeout=1)
    assert "timed out" in flow.run("x").error and hotel.log == ["Oslo", "-Oslo"]


def test_a_cancelled_run_is_kept_until_a_resume_has_undone_it(store):
    hotel = Hotel()
    tree = PatternChain([Saga(hotel.trip("Bern")), Saga(hotel.trip("Oslo", HITL(), "Rome"))])
    runner = Runner(tree, store=store)
    runner.run("x", run_id="r")
    runner.store.cancel("r")
    runner.store.cancel("r")
    [run] = runner.store.runs("cancelled")
    assert run.pending == [] and runner.store.prune(0) == 0
    for _ in range(2):
        result = runner.resume("r", "approve")
        assert (result.stop_reason, result.pending) == ("cancelled", [])
        assert hotel.log == ["Bern", "Oslo", "-Oslo"]
    assert runner.store.runs()[0].status == "cancelled" and runner.store.prune(0) == 1


def test_a_call_that_was_under_way_at_the_cancellation_is_asked_about(store):
    freed = []

    @tool(undo=lambda result, task: freed.append(result))
    def book(task):
        return runner.store.cancel("r") or "room 7"

    runner = Runner(Saga(book), store=store)
    assert runner.run("x", run_id="r").stop_reason == "cancelled"
    paused = runner.resume("r")
    assert paused.suspended and runner.store.runs("suspended")[0].pending == paused.pending
    assert runner.store.prune(0) == 0
    assert runner.resume("r", {"decision": "done", "text": "room 7"}).stop_reason == "cancelled"
    assert freed == ["room 7"] and runner.store.prune(0) == 1


def test_a_cancelled_run_whose_undo_fails_is_kept_and_can_try_again(store):
    hotel = Hotel()
    runner = Runner(Saga(hotel.trip("Oslo", HITL())), store=store)
    runner.run("x", run_id="r")
    runner.store.cancel("r")
    hotel.rooms.clear()
    assert "could not be undone" in runner.resume("r").error
    assert "could not be undone" in runner.store.load("r").error and runner.store.prune(0) == 0
    hotel.rooms.append("Oslo")
    assert "could not" not in runner.resume("r", retry_failed=True).error
    assert hotel.rooms == [] and runner.store.prune(0) == 1


def close_the_stream(pattern):
    for event in pattern.stream("x"):
        if event.path[-1] == "for_ever":
            break


def cancel_the_task(pattern):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(pattern.arun("x"), 1))


@pytest.mark.parametrize("leave", [close_the_stream, cancel_the_task])
def test_a_caller_who_leaves_undoes_it_unless_a_store_can_go_on(tmp_path, leave):
    hotel = Hotel()
    saga = Saga(hotel.trip("Oslo", for_ever))
    leave(saga)
    wait_for(lambda: hotel.log == ["Oslo", "-Oslo"])
    leave(runner := Runner(saga, store=tmp_path / "runs.db"))
    wait_for(lambda: runner.store.runs("stopped"))
    assert hotel.rooms == ["Oslo"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ConfigError])
def test_with_no_store_an_exception_that_ends_the_run_undoes_it(error):
    def interrupt(task):
        raise error("stop")

    hotel = Hotel()
    with pytest.raises(error):
        PatternChain([Saga(hotel.trip("Oslo", interrupt))]).run("x")
    assert hotel.log == ["Oslo", "-Oslo"]


@pytest.mark.parametrize("in_this_process", [True, False])
def test_a_call_is_undone_under_its_own_context(store, monkeypatch, in_this_process):
    seen = []
    book = tool(
        lambda task: task, name="book", undo=lambda _, task: seen.append(current_run().context)
    )
    inner = Runner(book)
    trip = PatternChain([lambda task: inner.run(task, context="inner"), HITL()])
    runner = Runner(Saga(trip), store=store)
    paused = runner.run("x", context="outer")
    if not in_this_process:
        monkeypatch.setattr("brain.stores._journal._INNER_CONTEXTS._values", {})
    result = runner.resume(paused, "reject")
    if not in_this_process:
        assert seen == [] and "with that context=" in result.error
        runner.resume(paused, context="inner", retry_failed=True)
    assert seen == ["inner"]


def test_what_a_tool_did_inside_goes_with_its_undo():
    hotel, seats = Hotel(), iter([boom, str])
    book = tool(lambda city: once(hotel._book, city), name="book", undo=hotel.free)
    trip = Saga(PatternChain([book, lambda task: next(seats)(task)]))
    assert Retry(trip, backoff=0).run("Oslo").ok and hotel.log == ["Oslo", "-Oslo", "Oslo"]
    tries = [PatternChain([book, boom]), lambda city: once(hotel._book, city)]
    assert Saga(Fallback(tries)).run("Rome").ok and hotel.rooms == ["Oslo", "Rome"]


@pytest.mark.parametrize("wrap", [Runner, Retry, lambda saga: lambda task: saga.run(task)])
def test_a_saga_inside_a_losing_try_is_undone(wrap):
    hotel = Hotel()
    tries = [wrap(Saga(hotel.trip(city))) for city in ("Oslo", "Rome")]
    assert Fallback(tries, lambda result: result.answer == "Rome").run("x").ok
    assert hotel.rooms == ["Rome"]


def test_a_finished_saga_stands_where_every_try_fails_later():
    hotel = Hotel()
    assert not Retry(PatternChain([Saga(hotel.trip("Oslo")), boom]), backoff=0).run("x").ok
    assert hotel.log == ["Oslo"]


def test_a_saga_whose_draft_waits_for_review_is_undone_by_a_cancellation(store):
    runner = Runner(HITL(Saga((hotel := Hotel()).trip("Oslo"))), store=store)
    runner.store.cancel(runner.run("x").run_id)
    runner.resume(runner.store.runs()[0].id)
    assert hotel.log == ["Oslo", "-Oslo"]


def test_an_undo_that_failed_in_a_lost_try_is_told_and_keeps_the_run(store):
    hotel = Hotel(undo=lambda result, city: boom(city))
    tree = Fallback([Saga(hotel.trip("Oslo", boom)), str])
    runner = Runner(PatternChain([tree, str]), store=store)
    result = runner.run("x")
    assert result.ok and result.error.count("book(city='Oslo') could not be undone") == 1
    assert runner.store.prune(0) == 0
    withheld = Guard(tree, after=lambda result: False).run("x").error
    assert "could not be undone" in withheld and "Oslo" not in withheld


def test_a_fork_stops_once_its_first_run_has_undone_a_call_that_it_keeps(store):
    runner = Runner(Saga((hotel := Hotel()).trip("Oslo", HITL())), store=store)
    first = runner.run("x")
    fork = runner.fork(first, next(span for span in first.trace.walk() if span.name == "HITL"))
    runner.resume(first, "reject")
    with pytest.raises(ConfigError, match="has since undone"):
        runner.resume(fork, "approve")
    runner.store.cancel(fork.run_id)
    assert runner.resume(fork).stop_reason == "cancelled" and hotel.log == ["Oslo", "-Oslo"]


def test_a_try_whose_call_a_rivals_saga_has_undone_is_not_tried_again(store):
    log, model = [], ScriptedModel([RuntimeError("down"), "Booked."])
    book = tool(
        lambda task: log.append("book") or "room 7", undo=lambda *_, task: log.append("undo")
    )

    def fail_last(task):
        current_run().sleep(0.2)
        raise RuntimeError("full")

    rivals = [PatternChain([book, Agent(model=model)]), Saga(PatternChain([book, fail_last]))]
    runner = Runner(Race(rivals), store=store)
    assert not runner.run("x", run_id="r").ok and log == ["book", "undo"]
    assert not runner.resume("r", retry_failed=True).ok
