import _thread
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from brain.errors import ConfigError, ServerError
from brain.evals import iter_batch, run_batch
from brain.patterns import HITL, Agent, Budget, PatternChain, PatternRouter, Runner, Vote
from brain.stores import open_store
from brain.testing import ScriptedModel
from tests.evals.parts import Logged, batch_of_forty, numbered, twice
from tests.parts import collect_garbage
from tests.stores.raw import needs_signals, sql, start


def echo(**options):
    return ScriptedModel(lambda messages: messages[-1].text + "!", **options)


def answers(results):
    return [result.answer for result in results]


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "runs.db")


def test_results_are_in_task_order_whichever_finishes_first():
    second_is_done = threading.Event()

    def step(task):
        assert second_is_done.wait(30) if task == "a" else second_is_done.set() is None
        return task.upper()

    assert answers(run_batch(step, iter("ab"))) == ["A", "B"]


@pytest.mark.parametrize("pool", [None, ThreadPoolExecutor(9)])
def test_workers_is_how_many_tasks_are_in_flight(pool):
    three, inside, counts = threading.Barrier(3), set(), []

    def step(task):
        inside.add(task)
        three.wait(30)
        counts.append(len(inside))
        inside.remove(task)
        return task

    assert all(result.ok for result in run_batch(step, numbered(12), workers=3, executor=pool))
    assert max(counts) == 3


def test_a_large_executor_is_kept_busy():
    all_there = threading.Barrier(20)
    with ThreadPoolExecutor(20) as pool:
        results = run_batch(lambda task: str(all_there.wait(30)), numbered(20), executor=pool)
    assert all(result.ok for result in results)


def test_a_failure_or_a_pause_stops_no_other_task():
    routes = {"ask": HITL(), "fail": lambda task: str(1 / 0), "fine": str.upper}
    results = run_batch(PatternRouter(routes, str), ["ask", "fail", "fine"])
    assert [result.stop_reason for result in results] == ["suspended", "error", "done"]


def test_a_paused_task_is_resumed_by_its_run_id_and_then_counts_as_done(store):
    pattern, model = HITL(Agent()), echo()
    first, _ = run_batch(pattern, ["a", "b"], model=model, store=store)
    assert Runner(pattern, model=model, store=store).resume(first.run_id, "approve").answer == "a!"
    again = run_batch(pattern, ["a", "b"], model=model, store=store)
    assert [result.stop_reason for result in again] == ["approved", "suspended"]
    assert len(model.calls) == 2


def test_a_paused_task_is_resumed_from_its_result_without_a_store():
    [paused] = run_batch(HITL(str.upper), ["a"])
    assert Runner(HITL(str.upper)).resume(paused, "approve").answer == "A"


def test_a_runner_keeps_its_own_settings_and_can_resume_its_tasks(file):
    events = []
    runner = Runner(HITL(Agent()), model=echo(), store=file, on_event=events.append)
    [paused] = run_batch(runner, ["a"], model=ScriptedModel([]), budget=Budget(model_calls=1))
    assert runner.resume(paused.run_id, "approve").answer == "a!"
    assert events
    assert runner.budget is None
    with pytest.raises(ConfigError, match="only one of them"):
        run_batch(runner, ["a"], store=file + "2")


@pytest.mark.parametrize(("own", "given"), [(1, 5), (5, 1)])
def test_the_stricter_of_two_budgets_holds_for_each_task(own, given):
    runner = Runner(twice(), model=echo(), budget=Budget(model_calls=own))
    results = run_batch(runner, ["a", "b"], budget=Budget(model_calls=given))
    assert [(r.stop_reason, r.usage.model_calls) for r in results] == [("budget", 1)] * 2


def test_equal_tasks_are_separate_runs(file):
    model = ScriptedModel(["1", "2", "3"])
    for _ in range(2):
        assert sorted(answers(run_batch(Agent(), ["a"] * 3, model=model, store=file))) == [*"123"]


def test_a_list_that_was_extended_and_reordered_costs_only_its_new_tasks(store):
    model = echo()
    run_batch(Agent(), ["a", "b"], model=model, store=store)
    results = run_batch(Agent(), ["c", "b", "a", "a"], model=model, store=store)
    assert answers(results) == ["c!", "b!", "a!", "a!"]
    assert sorted(call[-1].text for call in model.calls) == [*"aabc"]


def test_another_batch_id_or_pattern_reuses_nothing(file):
    model = echo()
    for _ in range(2):
        run_batch(Agent(), ["a"], model=model, store=file)
        run_batch(Agent(), ["a"], model=model, store=file, batch_id="night")
        run_batch(Agent("Be brief."), ["a"], model=model, store=file)
    assert len(model.calls) == 3


def test_another_default_model_reuses_nothing(file, stubbed_providers, monkeypatch):
    [first] = run_batch(Agent(), ["a"], store=file)
    monkeypatch.setenv("BRAIN_MODEL", "openai:gpt-5")
    assert run_batch(Agent(), ["a"], store=file)[0].run_id != first.run_id


def test_a_stored_failure_is_tried_again_only_when_asked(store):
    model = ScriptedModel(["a1", ServerError("down"), ServerError("down"), "a2", ServerError("x")])
    options = {"model": model, "store": store, "workers": 1}
    assert [run_batch(twice(), ["a"], **options)[0].ok for _ in range(2)] == [False, False]
    assert not run_batch(twice(), ["a"], retry_failed=True, **options)[0].ok
    assert answers(run_batch(twice(), ["a", "b"], retry_failed=True, **options)) == ["a2", ""]
    assert len(model.calls) == 5


@needs_signals
def test_a_batch_killed_half_way_repeats_only_the_call_in_flight(store, tmp_path):
    model = Logged(tmp_path / "log", hang=["t20!"])
    process = start(batch_of_forty, model, store)
    model.kill_at("t20!")
    process.join()
    assert answers(batch_of_forty(model, store)) == [f"{task}!!" for task in numbered(40)]
    asked = [text for _, text in model.calls()]
    assert (len(asked), asked.count("t20!")) == (81, 2)


def test_a_run_owned_on_another_machine_is_taken_over_when_its_lease_lapses(file):
    options = {"model": echo(), "store": file}
    run_batch(twice(), ["a"], budget=Budget(model_calls=1), **options)
    lapses = time.time() + 0.4
    sql(file, "UPDATE brain_runs SET owner = 'elsewhere 1 - x', lease_end = ?", lapses)
    assert answers(run_batch(twice(), ["a"], **options)) == ["a!!"]


def test_a_wrong_set_up_is_raised_once_and_ends_the_batch():
    begun = []
    pattern = PatternChain([lambda task: begun.append(task) or task, Agent()])
    with pytest.raises(ConfigError, match="needs a server"):
        run_batch(pattern, numbered(1000), model="openai-compatible:x")
    assert len(begun) <= 8


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ("one text", {}, "list of texts"),
        (["a", 2], {}, "item 1 of the batch must be text"),
        (["a"], {"workers": 0}, "at least 1"),
        (["a"], {"total": 5}, "total must be a Budget"),
        (["a"], {"executor": "dask"}, "Executor or a Dask Client"),
    ],
)
def test_bad_arguments_are_refused_before_any_task_runs(tasks, options, message):
    model = echo()
    with pytest.raises(ConfigError, match=message):
        run_batch(Agent(), tasks, model=model, **options)
    assert not model.calls


def test_a_misspelt_option_is_refused_at_the_call():
    with pytest.raises(TypeError, match="no option worker="):
        iter_batch(str.upper, ["a"], worker=2)


def test_ctrl_c_does_not_wait_for_the_tasks_and_they_start_nothing_more():
    free, model, threads = threading.Event(), echo(), []

    def stuck(task):
        threads.append(threading.current_thread())
        _thread.interrupt_main()
        free.wait()
        return task

    with pytest.raises(KeyboardInterrupt):
        run_batch(PatternChain([stuck, Agent()]), numbered(9), model=model, workers=1)
    free.set()
    threads[0].join()
    assert (len(threads), model.calls) == (1, [])


def test_iter_batch_reads_an_endless_stream_only_as_there_is_room():
    counter = itertools.count()
    results = iter_batch(str.upper, (f"t{n}" for n in counter), workers=4)
    for result in itertools.islice(results, 20):
        assert result.answer == f"T{result.metadata['batch_index']}" == result.trace.task.upper()
    results.close()
    assert next(counter) <= 24


def test_iter_batch_holds_nothing_of_finished_tasks(file):
    for store in (None, file):
        results = iter_batch(str.upper, map(str, itertools.count()), store=store, workers=2)
        traces = [weakref.ref(result.trace) for result in itertools.islice(results, 40)]
        collect_garbage()
        assert sum(trace() is not None for trace in traces) <= 4
        results.close()


def test_a_batch_inside_a_run_is_under_its_budget():
    def many(task):
        return " ".join(answers(run_batch(Agent(), task.split())))

    assert Runner(many, model=echo()).run("a b c").usage.model_calls == 3
    stopped = Runner(many, model=echo(), budget=Budget(model_calls=2)).run("a b c")
    assert (stopped.stop_reason, stopped.usage.model_calls) == ("budget", 2)


def test_the_bar_shows_done_failed_and_spend_but_not_in_a_pipe(capsys):
    def run(**options):
        model = ScriptedModel(["a", "b", ServerError("down")], usd=0.25)
        run_batch(Agent(), [*"abc"], model=model, **options)
        return capsys.readouterr()

    assert run() == ("", "")
    assert "3/3 done, 1 failed, $0.5000" in run(progress=True).err


@pytest.mark.parametrize("limit", [0, 1, 37, 200])
def test_total_calls_are_exact_under_fan_out(limit):
    model, total = echo(), Budget(model_calls=limit)
    pattern = Vote(twice(), n=3, score=len)
    results = run_batch(pattern, numbered(50), model=model, total=total, workers=32)
    assert len(model.calls) == sum(result.usage.model_calls for result in results) == limit
    assert {result.stop_reason for result in results if not result.ok} == {"budget"}
    assert f"total of model_calls={limit} is used up" in results[-1].error


def test_a_total_that_just_suffices_stops_nothing():
    pattern = PatternChain([Agent(), str.upper])
    results = run_batch(pattern, numbered(20), model=echo(), total=Budget(model_calls=20))
    assert all(result.ok for result in results)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_total_counts_stored_runs_and_a_larger_one_finishes_the_batch(store, as_stream):
    model, tasks = echo(), numbered(20)
    for limit in (15, 15, 21, 40):
        tasks.reverse()
        given = iter(tasks) if as_stream else tasks
        total = Budget(model_calls=limit)
        results = list(iter_batch(twice(), given, model=model, store=store, total=total))
        assert len(model.calls) == limit
    assert all(result.ok for result in results)
    assert len(open_store(store).runs("done")) == 20


def test_stored_runs_of_other_tasks_do_not_count_towards_a_total(file):
    options = {"model": echo(), "store": file, "total": Budget(model_calls=1)}
    assert answers(run_batch(Agent(), ["a"], **options) + run_batch(Agent(), ["b"], **options)) == [
        "a!",
        "b!",
    ]


def test_total_dollars_need_a_price_and_stop_when_spent():
    options = {"total": Budget(usd=1), "workers": 1}
    assert sum(r.ok for r in run_batch(Agent(), numbered(9), model=echo(usd=0.25), **options)) == 4
    with pytest.raises(ConfigError, match="price"):
        run_batch(Agent(), ["a"], model=echo(), **options)


def test_total_seconds_end_the_rest_as_deadline():
    results = run_batch(Agent(), ["a", "b"], model=echo(), total=Budget(seconds=0))
    assert [result.stop_reason for result in results] == ["deadline"] * 2


def test_a_step_that_gives_no_text_for_one_task_fails_that_task_alone():
    pattern = PatternChain([Agent(), lambda text: None if text == "b!" else text])
    results = run_batch(pattern, list("abc"), model=echo())
    assert answers(results) == ["a!", "", "c!"]
    failed = results[1]
    assert (failed.trace.task, failed.usage.model_calls) == ("b", 1)
    assert "must return text" in failed.error


def test_a_batch_inside_a_run_takes_that_runs_model(monkeypatch):
    monkeypatch.setenv("BRAIN_MODEL", "openai-compatible:x")
    outer = Runner(lambda task: run_batch(Agent(), [task])[0].answer, model=echo())
    assert outer.run("a").answer == "a!"
