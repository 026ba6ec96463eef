import threading

import pytest

from brain.patterns import (
    HITL,
    Agent,
    BasePattern,
    Budget,
    Loop,
    PatternChain,
    Race,
    Reply,
    Runner,
    StepLog,
    Usage,
    ask_human,
    current_run,
    tool,
)
from brain.testing import ScriptedModel
from tests.stores.raw import sql


def after(event, answer="won"):
    return "winner", lambda task: event.wait(10) and answer


def until_cancelled():
    try:
        current_run().sleep(10)
    except BaseException:  # as a call that cannot be interrupted, it goes on to its end
        return


def test_a_loser_starts_no_further_call_and_its_usage_counts(tmp_path):
    began, calls = threading.Event(), []

    class Slow:
        def complete(self, request):
            calls.append(began.set())
            until_cancelled()
            return Reply("late", usage=Usage(input_tokens=7))

    race = Race([Loop(Agent(model=Slow())), after(began)])
    runner = Runner(race, store=tmp_path / "runs.db")
    for result in runner.run("x", run_id="r"), runner.store.load("r"):
        assert (result.answer, result.metadata["winner"], len(calls)) == ("won", "winner", 1)
        assert (result.usage.model_calls, result.usage.input_tokens) == (1, 7)
        assert [each.stop_reason for each in result.children[0].children] == ["cancelled", "done"]


def test_a_loser_that_will_not_stop_is_left_behind_and_its_call_is_counted():
    began, release = threading.Event(), threading.Event()
    stuck = Agent(model=ScriptedModel(lambda messages: began.set() or str(release.wait(10))))
    result = Race([stuck, after(began)]).run("x")
    assert (result.answer, result.usage.model_calls, release.is_set()) == ("won", 1, False)
    release.set()


def test_an_effect_under_way_is_seen_to_its_end():
    began, log = threading.Event(), []

    @tool
    def pay(task):
        began.set()
        threading.Event().wait(0.7)
        log.append("paid")

    assert Race([pay, after(began)]).run("x").answer == "won" and log == ["paid"]


def test_failures_and_unaccepted_answers_do_not_win_and_are_all_named():
    def fail(task):
        raise ValueError("down")

    result = Race([fail, str.lower], lambda result: result.answer.isupper()).run("Hi")
    assert not result.ok
    assert result.error == "Step 0 (fail) raised: down; Step 1 (lower) was not accepted"
    assert "accept raised ValueError" in Race([str.lower], fail).run("Hi").error


@pytest.mark.parametrize("stored", [False, True])
def test_a_resume_has_the_same_winner_and_a_losers_question_is_dropped(stored, tmp_path):
    asked, wins = threading.Event(), []

    class Mine(BasePattern):
        def run(self, task, **kwargs):
            steps = StepLog("mine")
            winner = steps.race([(HITL(), task), (after(asked), task)])
            wins.append(winner.answer)
            ask_human("Fine?")
            return steps.finish(winner)

    def listen(event):
        event.kind == "waiting" and asked.set()

    runner = Runner(Mine(), on_event=listen, store=tmp_path / "runs.db" if stored else None)
    paused = runner.run("x")
    assert [question["question"] for question in paused.pending] == ["Fine?"]
    assert runner.resume(paused, "yes").answer == "won" and wins == ["won", "won"]


def test_with_no_winner_it_waits_for_a_person_whose_rejection_ends_it():
    race = Race([PatternChain([HITL(), str.upper]), str.lower], lambda r: r.answer.isupper())
    assert race.resume(race.run("Hi"), "approve").answer == "HI"
    assert race.resume(race.run("Hi"), "reject").stop_reason == "rejected"


def test_a_spent_budget_stops_it_and_a_larger_one_goes_on():
    race = Race([Loop(Agent(), max_iterations=3)] * 2, model=ScriptedModel(lambda m: "a"))
    stopped = Runner(race, budget=Budget(model_calls=2)).run("x")
    assert (stopped.stop_reason, stopped.usage.model_calls) == ("budget", 2)
    assert Runner(race).resume(stopped).answer == "a"


def test_the_winner_is_the_same_when_a_crash_kept_an_earlier_branch_out_of_the_record(tmp_path):
    class Crash(BaseException):
        pass

    crashes, has_lost = [Crash], threading.Event()

    def good(task):
        has_lost.wait()
        while crashes:
            raise crashes.pop()
        return "good"

    def accept(result):
        has_lost.set()
        return result.answer == "good"

    store = str(tmp_path / "runs.db")
    runner = Runner(Race([good, lambda task: "bad"], accept), store=store)
    with pytest.raises(Crash):
        runner.run("x", run_id="r")
    sql(store, """DELETE FROM brain_entries WHERE body LIKE '%"good"%'""")
    assert runner.resume("r").answer == "good"


def test_a_loser_that_is_in_an_idempotent_tool_is_waited_for():
    has_begun, landed = threading.Event(), []

    @tool(idempotent=True)
    def slow(task):
        has_begun.set()
        threading.Event().wait(0.8)  # longer than a race waits for other work
        landed.append(task)

    assert Race([slow, lambda task: has_begun.wait() and task]).run("x").ok and landed == ["x"]
