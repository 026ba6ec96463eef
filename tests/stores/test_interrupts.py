"""Ctrl-C at any call loses no question. `tests/simulation` interrupts whole random trees."""

import contextlib

import pytest

from brain.patterns import HITL, PatternChain, Runner, Saga, current_run, tool
from tests.stores.interrupts import press_ctrl_c, takes_signals, watching
from tests.stores.raw import needs_signals

pytestmark = [needs_signals, pytest.mark.filterwarnings("ignore")]  # of lost Ctrl-Cs


def interrupted_runs(runner, counts):
    """Press Ctrl-C in a new run at each point that `counts`. Yields the point, which is its id."""
    with watching(counts) as counter:
        runner.run("x")
    for point in range(next(counter)):
        press = watching(counts, point, press_ctrl_c)
        with contextlib.suppress(KeyboardInterrupt), press:
            runner.run("x", run_id=str(point))
        yield point


def test_ctrl_c_at_every_call_of_a_run_that_asks_a_person(tmp_path):
    runner = Runner(PatternChain([str.title, HITL()]), store=tmp_path / "runs.db")
    runner.run("warm up")
    for point in interrupted_runs(runner, takes_signals):
        question = runner.run("x", run_id=str(point)).waiting_for
        assert runner.resume(str(point), answers={question["id"]: "approve"}).answer == "X"


def test_ctrl_c_as_a_step_is_being_stored_does_not_fail_that_step(tmp_path):
    def is_in_a_write(frame, event, argument):
        return takes_signals(frame, event, argument) and frame.f_code.co_name == "write"

    def nap(task):
        current_run().sleep(0.001)  # so that the store knows of the step before it ends
        return task.upper()

    runner = Runner(nap, store=tmp_path / "runs.db")
    for point in interrupted_runs(runner, is_in_a_write):
        assert str(runner.run("x", run_id=str(point))) == "X"


def test_ctrl_c_as_an_undoing_begins_leaves_it_to_the_resume():
    def is_beginning(frame, event, argument):
        return event == "call" and frame.f_code.co_name == "_carry_out"

    undone = []
    book = tool(lambda city: "room", name="book", undo=lambda room, city: undone.append(room))
    saga = Saga(PatternChain([book, HITL()]))
    paused = saga.run("Lisbon")
    with pytest.raises(KeyboardInterrupt), watching(is_beginning, 0, press_ctrl_c):
        saga.resume(paused, "reject")
    assert (saga.resume(paused).stop_reason, undone) == ("rejected", ["room"])
