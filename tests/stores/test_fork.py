"""`runner.fork`: a new run that goes back to a step of an old one."""

import threading

import pytest

from brain.errors import ConfigError
from brain.patterns import (
    HITL,
    Agent,
    Fallback,
    Parallel,
    PatternChain,
    Race,
    Runner,
    Saga,
    current_run,
    tool,
)
from brain.testing import ScriptedModel
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern


def find(result, name):
    return next(span for span in result.trace.walk() if span.name == name)


@pytest.mark.parametrize("name", [*AGENTS, *COMBINATORS])
def test_a_fork_at_any_step_of_any_pattern_ends_alike_and_leaves_the_first_run_alone(
    name, tmp_path
):
    model = Obliging()
    tree = PatternChain([Agent(), every_pattern(name)])
    runner = Runner(tree, model=model, store=tmp_path / "runs.db")
    first = runner.run("x")
    before, spans = runner.store.load(first.run_id).to_dict(), list(first.trace.walk())
    for span in spans[1:][:: len(spans) // 8 + 1]:
        model.calls.clear()
        fork = runner.fork(first.run_id, at=span)
        assert (fork.ok, fork.answer) == (first.ok, first.answer)
        assert runner.store.load(fork.run_id).usage == fork.usage
        assert fork.usage.model_calls == first.usage.model_calls
        earlier = [s for s in spans if s.kind == "model" and s.start + s.seconds <= span.start]
        assert len(model.calls) == first.usage.model_calls - len(earlier)
    assert runner.store.load(first.run_id).to_dict() == before


def test_the_rest_is_done_by_the_new_pattern_with_the_earlier_state_and_decisions(tmp_path):
    log = []

    def step(name):
        def act(task):
            log.append(name)
            current_run().state[name] = True
            return task

        return tool(act, name=name)

    def runner(instructions):
        last = Agent(instructions, name="last", model=ScriptedModel(lambda m: m[0].text))
        show = "show", lambda task: f"{task} {list(current_run().state)} {current_run().context}"
        tree = PatternChain([step("a"), HITL(), last, step("b"), HITL(question="Again?"), show])
        return Runner(tree, store=tmp_path / "runs.db")

    old = runner("Old.")
    first = old.resume(old.resume(old.run("x", context="me"), "approve"), "approve")
    with pytest.raises(ConfigError, match="context="):
        runner("New.").fork(first, find(first, "last"))
    fork = runner("New.").fork(first.run_id, find(first, "last"), "second", context="me")
    assert (fork.run_id, fork.pending[0]["question"], log) == ("second", "Again?", list("abb"))
    assert runner("New.").resume("second", "approve").answer == "New. ['a', 'b'] me"
    assert [e["event"] for e in old.store.audit("second")].count("decision") == 2


def test_a_fork_at_a_question_asks_it_again_and_keeps_the_branches_that_had_finished(tmp_path):
    log = []
    pay = tool(lambda task: log.append(task) or task, name="pay")
    runner = Runner(PatternChain([Parallel([pay, pay]), HITL()]), store=tmp_path / "runs.db")
    first = runner.resume(runner.run("x"), "reject")
    fork = runner.fork(first, next(span for span in first.trace.walk() if span.kind == "human"))
    assert runner.resume(fork, "approve").ok and log == ["x", "x"]


def test_a_fork_after_a_race_whose_loser_had_a_question(store):
    asked = threading.Event()
    race = Race([HITL(), lambda task: asked.wait(10) and "won"])
    tree = PatternChain([race, str.upper])
    runner = Runner(tree, store=store, on_event=lambda e: e.kind == "waiting" and asked.set())
    first = runner.run("x")
    fork = runner.fork(first, find(first, "upper"))
    assert runner.fork(fork, find(fork, "upper")).answer == fork.answer == "WON"


def test_a_fork_inside_a_reviewer(tmp_path):
    judge = Agent(name="judge", model=ScriptedModel(["reject", "approve"]))
    runner = Runner(HITL(reviewer=lambda q: judge.run("?").answer), store=tmp_path / "runs.db")
    first = runner.run("x")
    assert (first.ok, runner.fork(first, find(first, "judge")).ok) == (False, True)


def hotel(rooms):
    def book(task):
        rooms.append(task)
        return task

    return tool(book, undo=lambda result, task: rooms.remove(task))


def test_a_fork_cannot_build_on_a_call_that_the_first_run_undid(tmp_path):
    tree = PatternChain([Saga(PatternChain([hotel(rooms := []), HITL()]))])
    runner = Runner(tree, store=tmp_path / "runs.db")
    first = runner.resume(runner.run("x"), "reject")
    with pytest.raises(ConfigError, match=r"went on to undo.*at=(\d+)") as refusal:
        runner.fork(first, find(first, "HITL"))
    assert rooms == [] and len(runner.store.runs()) == 1
    again = runner.fork(first, int(str(refusal.value).partition("at=")[2].partition(",")[0]))
    assert runner.resume(again, "approve").ok and rooms == ["x"]


@pytest.mark.parametrize("ending", ["reject", "cancel"])
def test_a_fork_undoes_only_its_own_calls(store, ending):
    book = hotel(rooms := [])
    runner = Runner(Saga(PatternChain([book, str.upper, book, HITL()])), store=store)
    first = runner.resume(runner.run("x"), "approve")
    fork = runner.fork(first, find(first, "upper"))
    assert rooms == ["x", "X", "X"]
    if ending == "cancel":
        runner.store.cancel(fork.run_id)
    assert not runner.resume(fork, "reject").ok and rooms == ["x", "X"]


def test_a_fork_may_keep_the_undone_call_of_a_failed_try(tmp_path):
    book = hotel(rooms := [])
    second = PatternChain([str.upper, book])
    tree = Saga(Fallback([PatternChain([book, lambda task: 1 / 0]), second]))
    runner = Runner(tree, store=tmp_path / "runs.db")
    first = runner.run("x")
    assert runner.fork(first, find(first, "upper")).ok and rooms == ["X", "X"]


def test_a_wrong_fork_is_refused_and_stores_nothing(tmp_path):
    runner = Runner(PatternChain([str.upper]), store=tmp_path / "runs.db")
    first, other = runner.run("x"), runner.run("y")
    with pytest.raises(ConfigError, match="is not a step of run"):
        runner.fork(first, find(other, "upper"))
    with pytest.raises(ConfigError, match="already"):
        runner.fork(first, find(first, "upper"), other.run_id)
    with pytest.raises(ConfigError, match="must be a span"):
        runner.fork(first, "upper")
    with pytest.raises(ConfigError, match="store="):
        Runner(str.upper).fork(first, first.trace)
    assert len(runner.store.runs()) == 2


def test_a_fork_inside_one_branch_goes_on_though_a_sibling_fanned_out_later(tmp_path):
    reached = threading.Event()
    first = PatternChain([str.strip, ("here", lambda task: reached.set() or task)])
    waits = "waits", lambda task: reached.wait(10) and task
    second = PatternChain([waits, Parallel([str.upper, str.lower])])
    runner = Runner(Parallel([first, second]), store=tmp_path / "runs.db")
    old = runner.run("x")
    new = runner.fork(old.run_id, at=find(old, "here"))
    assert (new.ok, new.answer) == (True, old.answer)
