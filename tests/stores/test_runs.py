"""Stored runs, and looking after them."""

import asyncio
import datetime
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from brain.errors import ChangedCodeError, ConfigError, UnknownRunError
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Debate,
    Parallel,
    PatternChain,
    PlanExecute,
    ReActAgent,
    Runner,
    ask_human,
    current_run,
    once,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Ask, Calls, Do, boom, echo_model
from tests.stores.raw import dump, sql
from tests.stores.victims import wait_for


def test_a_known_id_goes_on_or_gives_its_result_but_refuses_another_task(store):
    model = echo_model()
    runner = Runner(PatternChain([Ask(), HITL()]), model=model, store=store)
    assert runner.run("x", run_id="r").pending == runner.run("x", run_id="r").pending
    done = runner.resume("r", "approve")
    assert (runner.run("x", run_id="r"), len(model.calls)) == (done, 1)
    with pytest.raises(ConfigError, match="another task"):
        runner.run("y", run_id="r")


def test_a_loaded_run_equals_the_one_that_ran(store):
    model = ScriptedModel([ToolCall("step", {"task": "a"}), "b", "c"], usd=0.5)
    pattern = PatternChain([ReActAgent([Calls().step]), Parallel([Agent("Go."), boom], min_ok=1)])
    result = Runner(pattern, model=model, store=store).run("x")
    loaded = open_store(store).load(result.run_id)

    def untimed(result):
        return [{**row, "start": 0, "seconds": 0} for row in result.to_records()]

    assert (loaded, loaded.children, untimed(loaded)) == (result, result.children, untimed(result))
    assert [s.messages for s in loaded.trace.walk()] == [s.messages for s in result.trace.walk()]
    error = loaded.children[0].children[1].children[1].exception
    assert isinstance(error, RuntimeError) and "in boom" in error.__notes__[0]


@pytest.fixture
def filled(store):
    """A store with a run of each kind, named after it."""
    options = {"model": echo_model(), "store": store}
    Runner(Ask(), **options).run("a", run_id="done")
    Runner(boom, **options).run("b", run_id="failed")
    Runner(HITL(Ask()), **options).run("c", run_id="suspended")
    Runner(Ask(2), budget=Budget(model_calls=1), **options).run("d", run_id="stopped")
    return open_store(store)


def test_runs_are_listed_with_their_status(filled):
    runs = filled.runs()
    assert [(run.id, run.status, run.task, run.usage.model_calls) for run in runs] == [
        ("done", "done", "a", 1),
        ("failed", "failed", "b", 0),
        ("suspended", "suspended", "c", 1),
        ("stopped", "stopped", "d", 1),
    ]
    assert filled.runs("suspended")[0].pending[0]["draft"] == "<c>"
    reasons = ["done", "error", "suspended", "budget"]
    assert [filled.load(run.id).stop_reason for run in runs] == reasons
    assert [run.stop_reason for run in runs] == reasons
    assert [[run.id for run in filled.runs(run.status)] for run in runs] == [[r.id] for r in runs]
    age = datetime.datetime.now(datetime.UTC) - runs[0].created
    assert abs(age) < datetime.timedelta(minutes=5) and runs[0].created <= runs[0].updated
    with pytest.raises(ConfigError, match="running, suspended"):
        filled.runs("paused")


def test_prune_leaves_young_and_unfinished_runs(filled):
    assert filled.prune(older_than=datetime.timedelta(hours=1)) == 0
    assert filled.prune(older_than=0) == 2
    assert [run.id for run in filled.runs()] == ["suspended", "stopped"]


def test_delete_removes_all_of_one_run(filled, store):
    filled.delete("suspended")
    assert "<c>" not in dump(store) and filled.load("done").ok
    for action in (filled.load, filled.audit, filled.cancel, Runner(str, store=store).resume):
        with pytest.raises(UnknownRunError, match="no run 'suspended'"):
            action("suspended")


def test_a_cancelled_run_never_goes_on(store):
    calls = Calls()
    runner = Runner(PatternChain([HITL(), calls.step]), store=store)
    runner.run("x", run_id="r")
    open_store(store).cancel("r")
    for result in (runner.resume("r", "approve", retry_failed=True), runner.run("x", run_id="r")):
        assert (result.stop_reason, result.pending, calls) == ("cancelled", [], [])
    assert [(run.status, run.pending) for run in open_store(store).runs()] == [("cancelled", [])]


def test_cancel_leaves_a_finished_run_as_it_is(filled):
    filled.cancel("done")
    assert filled.load("done").ok


@pytest.mark.parametrize("seconds", [0, 3600])
def test_cancel_reaches_a_run_in_progress(store, seconds):
    calls = Calls()

    def step(task):
        assert [run.status for run in open_store(store).runs()] == ["running"]
        open_store(store).cancel("r")
        current_run().sleep(seconds)
        return task

    result = Runner(PatternChain([step, tool(calls.step)]), store=store).run("x", run_id="r")
    assert (result.stop_reason, calls) == ("cancelled", [])


def test_work_is_committed_before_the_next_step_sees_it(store):
    def peek(task):
        return open_store(store).load("r").children[0].children[0].answer

    assert Runner(PatternChain([str.upper, peek]), store=store).run("x", run_id="r").answer == "X"


def test_the_audit_tells_who_decided_what_and_which_tools_ran(store):
    runner = Runner(PatternChain([HITL(), tool(Calls().step, approval=True)]), store=store)
    runner.run("draft", run_id="r")
    runner.resume("r", {"decision": "edit", "text": "better"}, by="ada")
    runner.resume("r", {"decision": "edit", "arguments": {"task": "best"}}, by="bob")
    first, second, ran = open_store(store).audit("r")
    wanted = {"by": "ada", "draft": "draft", "decision": "edit", "text": "better"}
    assert first.items() >= wanted.items()
    assert (second["by"], second["draft"]) == ("bob", {"task": "better"})
    assert (ran["tool"], ran["arguments"], ran["outcome"]) == ("step", {"task": "best"}, "ran")
    assert datetime.datetime.fromisoformat(first["at"]).tzinfo is datetime.UTC


def test_the_budget_covers_all_resumes(store):
    def runner(calls):
        chain = PatternChain([Ask(2), HITL(), Ask(2)])
        return Runner(chain, model=model, store=store, budget=Budget(model_calls=calls))

    model = echo_model()
    runner(3).run("x", run_id="r")
    assert (runner(3).resume("r", "approve").stop_reason, len(model.calls)) == ("budget", 3)
    assert (runner(4).resume("r").usage.model_calls, len(model.calls)) == (4, 4)


def test_a_recorded_failure_stays_one_unless_it_is_retried(store):
    model = ScriptedModel(["one", OSError("down"), "two"])
    runner = Runner(Parallel([Ask(2)]), model=model, store=store)
    failed = runner.run("x", run_id="r")
    assert (runner.resume("r"), len(model.calls)) == (failed, 2)
    assert runner.resume("r", retry_failed=True).ok
    assert [(run.status, run.usage.model_calls) for run in open_store(store).runs()] == [
        ("done", 3)
    ]


def test_an_edited_prompt_goes_on_and_another_course_stops(store):
    def runner(words, first=str.upper):
        debate = Debate([Agent(words), HITL(str.lower)], prompt=words + " {others}")
        return Runner(PatternChain([first, debate]), model=model, store=store)

    model = ScriptedModel(["a", "b"])
    runner("Old").run("x", run_id="r")
    runner("Old").resume("r", "approve")
    stopped = runner("Old", str.title).resume("r")
    assert isinstance(stopped.exception, ChangedCodeError) and "'title'" in stopped.error
    assert open_store(store).runs()[0].status == "suspended"
    assert runner("New").resume("r", "approve").answer == "b"


def test_a_wrong_set_up_is_not_recorded_as_a_failure(store):
    with pytest.raises(ConfigError):
        Runner(
            PatternChain([str.upper, Agent()]), model="openai-compatible:unset", store=store
        ).run("x", run_id="r")
    mended = Runner(PatternChain([str.upper, Agent()]), model=echo_model(), store=store)
    assert mended.resume("r").answer == "<X>"


def test_kwargs_are_stored_and_context_is_not(store):
    class Probe(Do):
        def run(self, task, **kwargs):
            self.body.append((kwargs, current_run().context))
            return HITL().run(task)

    seen = []
    Runner(Probe(seen), store=store).run("x", run_id="r", context="secret", size=(1, 2))
    Runner(Probe(seen), store=store).resume("r", "approve", context="again")
    assert seen == [({"size": (1, 2)}, "secret"), ({"size": (1, 2)}, "again")]
    assert "secret" not in dump(store)


def test_an_inner_runner_may_name_the_same_store_and_no_other(store, tmp_path):
    assert Runner(Runner(str.upper, store=store), store=store).run("x").ok
    other = Runner(str.upper, store=tmp_path / "other.db")
    for outer in (Runner(other, store=store), PatternChain([other])):
        with pytest.raises(ConfigError, match="names another"):
            outer.run("x")
    assert not (tmp_path / "other.db").exists()


def test_one_runner_serves_many_threads_and_pickles(store):
    runner = Runner(Parallel([str.upper, HITL()]), store=store)
    with ThreadPoolExecutor(16) as pool:
        paused = list(pool.map(runner.run, map(str, range(32))))
        copy = pickle.loads(pickle.dumps(runner))
        done = list(pool.map(lambda result: copy.resume(result, "approve"), paused))
    assert [result.answer.split()[-1] for result in done] == list(map(str, range(32)))


def test_a_closed_stream_leaves_a_run_that_resumes(store):
    model = echo_model()
    runner = Runner(Ask(3), model=model, store=store)
    for event in runner.stream("x", run_id="r"):
        if event.kind == "token":
            break
    wait_for(lambda: open_store(store).runs("stopped"))
    assert runner.store.runs()[0].stop_reason == "cancelled" and runner.store.prune(0) == 0
    assert runner.resume("r").answer == "<<<x>>>"


def test_a_cancelled_arun_is_kept_so_that_its_request_can_come_again(store):
    charges, may_end = [], threading.Event()

    async def ship(task):
        await asyncio.sleep(0 if may_end.is_set() else 60)
        return "shipped"

    charge = tool(lambda task: str(charges.append(task)), name="charge")
    runner = Runner(PatternChain([charge, ship]), store=store)

    async def shut_down():
        request = asyncio.create_task(runner.arun("order", run_id="r"))
        await asyncio.to_thread(wait_for, lambda: charges)
        request.cancel()
        await asyncio.to_thread(wait_for, lambda: runner.store.runs("stopped"))

    asyncio.run(shut_down())
    may_end.set()
    assert runner.store.prune(0) == 0
    assert runner.run("order", run_id="r").answer == "shipped" and charges == ["order"]


def test_a_run_that_ended_on_an_inner_budget_is_kept_until_it_is_cancelled(store):
    inner = Runner(Ask(2), budget=Budget(model_calls=1))
    runner = Runner(PatternChain([inner]), model=echo_model(), store=store)
    runner.run("x", run_id="r")
    assert [(run.status, run.stop_reason) for run in runner.store.runs()] == [("stopped", "budget")]
    assert runner.store.prune(0) == 0
    runner.store.cancel("r")
    assert runner.store.runs("cancelled")[0].stop_reason == "cancelled"
    assert runner.store.prune(0) == 1


@pytest.mark.parametrize("status", ["cancelled", "failed"])
def test_a_run_that_an_earlier_release_stopped_is_listed_and_kept_as_stopped(filled, store, status):
    sql(store, "UPDATE brain_runs SET status = ? WHERE id = 'stopped'", status)
    assert [(run.id, run.status) for run in filled.runs("stopped")] == [("stopped", "stopped")]
    assert "stopped" not in [run.id for run in filled.runs(status)]
    filled.prune(0)
    assert filled.load("stopped").stop_reason == "budget"


@pytest.mark.parametrize("under_runner", [True, False])
def test_aresume_runs_an_approved_async_tool_on_the_callers_loop(under_runner):
    @tool(approval=True)
    async def refund(task):
        return str(id(asyncio.get_running_loop()))

    async def review():
        pattern = Runner(refund) if under_runner else PatternChain([refund])
        done = await pattern.aresume(await pattern.arun("x"), "approve", by="ada")
        assert done.answer == str(id(asyncio.get_running_loop()))
        with pytest.raises(ConfigError, match="not a decision"):
            await pattern.aresume(await pattern.arun("x"), "maybe")

    asyncio.run(review())


def test_retrying_leaves_a_failure_that_a_fallback_has_built_on(store):
    effects, card_works = [], []

    @tool
    def card(task):
        return effects.append("card") if card_works else boom(task)

    bank = PatternChain([tool(lambda task: effects.append("bank"), name="bank"), HITL(), boom])
    first = PatternChain([card])
    runner = Runner(Do(lambda t: r if (r := first.run(t)).ok else bank.run(t)), store=store)
    runner.run("x", run_id="r")
    card_works.append(True)
    assert runner.resume("r", retry_failed=True).suspended
    assert not runner.resume("r", "approve").ok
    assert "boom" in runner.resume("r", retry_failed=True).error and effects == ["bank"]


def test_retrying_gives_each_of_several_equal_calls_its_own_result(store):
    outcomes = iter([1, 2, None, 4])
    take = tool(lambda: next(outcomes) + 0, name="take")
    runner = Runner(Do(lambda task: [take(), take(), take()]), store=store)
    assert runner.resume(runner.run("x"), retry_failed=True).answer == "[1, 2, 4]"


def test_retrying_a_tool_that_timed_out_asks_first(store):
    go_on, calls = threading.Event(), Calls()
    slow = tool(lambda task: (calls.step(task), go_on.wait(30)), name="slow", timeout=0.05)
    runner = Runner(slow, store=store)
    runner.run("x", run_id="r")
    go_on.set()
    assert open_store(store).audit("r")[0]["outcome"] == "unknown"
    assert runner.resume("r", retry_failed=True).suspended
    assert runner.resume("r", {"decision": "done", "text": "sent"}).answer == "sent"
    assert calls == ["x"]


def test_a_tool_that_a_budget_stopped_midway_is_not_run_again_unasked(store):
    paid = Calls()

    @tool
    def refund(task):
        return Ask().run(once(paid.step, "inner") and paid.step(task)).answer

    Runner(refund, model=echo_model(), store=store, budget=Budget(model_calls=0)).run(
        "x", run_id="r"
    )
    larger = Runner(refund, model=echo_model(), store=store)
    assert larger.resume("r").suspended
    assert larger.resume("r", {"decision": "done", "text": "paid"}).answer == "paid"
    assert paid == ["inner", "x"]


def test_a_body_that_now_raises_short_of_its_record_can_be_mended(store):
    runner = Runner(Do(lambda task: current_run().context.upper() + ask_human("Go?")), store=store)
    runner.run("x", run_id="r", context="a")
    assert "raises AttributeError" in runner.resume("r", "!", context=7).error
    assert runner.resume("r", context="a").answer == "A!"


def test_a_missing_branch_is_noticed_before_any_branch_goes_on(store):
    paid = Calls()
    branches = [PatternChain([HITL(), tool(paid.step)]), str.upper]
    Runner(Parallel(branches), store=store).run("x", run_id="r")
    stopped = Runner(Parallel(branches[:1]), store=store).resume("r", "approve")
    assert (type(stopped.exception), paid) == (ChangedCodeError, [])


def test_a_tools_docstring_may_change_under_a_paused_plan(store):
    def runner(description):
        pay = tool(Calls().step, approval=True, description=description)
        return Runner(PlanExecute(tools=[pay]), model=model, store=store)

    model = ScriptedModel(["- Pay", ToolCall("step", {"task": "a"}), "Paid", "Done"])
    runner("Old").run("x", run_id="r")
    assert runner("New").resume("r", "approve").answer == "Done"


def test_the_context_given_to_a_tool_is_not_stored(store):
    look = tool(lambda user, query: query, name="look", approval=True)
    runner = Runner(Do(lambda task: look(current_run().context, task)), store=store)
    user = {"key": "sk-secret"}
    assert runner.resume(runner.run("x", context=user), "approve", context=user).answer == "x"
    assert "sk-secret" not in dump(store)


def test_a_stream_left_at_a_question_leaves_a_run_that_waits(store):
    nap = Do(lambda task: current_run().sleep(3600))
    for event in Runner(Parallel([HITL(), nap]), store=store).stream("x"):
        if event.kind == "waiting":
            break
    wait_for(lambda: open_store(store).runs("suspended"))
    assert open_store(store).prune(0) == 0


def test_answering_questions_one_by_one_does_not_write_the_others_again(tmp_path):
    def size(count):
        runner = Runner(Parallel([HITL()] * count), store=tmp_path / f"{count}.db")
        for question in runner.run("x", run_id="r").pending:
            runner.resume("r", answers={question["id"]: "approve"})
        return len(dump(str(tmp_path / f"{count}.db")))

    assert size(24) < 4.5 * size(6)
