import json
import pickle
import threading
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor

import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster

from brain._fingerprint import fingerprint
from brain.cli import main
from brain.errors import ConfigError
from brain.evals import compare, evaluate, judge, run_batch
from brain.models import OpenAIChat
from brain.patterns import HITL, Agent, Attachment, Budget, Index, Parallel, RAGAgent, Runner
from brain.testing import ScriptedModel
from tests.evals.parts import (
    Awkward,
    Cat,
    Dog,
    Logged,
    Meeting,
    Paid,
    Seeing,
    awkward,
    numbered,
    twice,
)
from tests.pictures import image
from tests.stores.raw import needs_signals, processes

pytestmark = needs_signals


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, mp_context=processes()) as pool:
        yield pool


@pytest.fixture(scope="module")
def client():
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", **quiet) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["pool", "client"])
def executor(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def model(tmp_path):
    return Logged(tmp_path / "log")


def test_equal_tasks_stay_separate_and_results_come_back_whole(executor, model):
    results = run_batch(twice(), ["a", "a", "b"], model=model, executor=executor)
    assert [result.answer for result in results] == ["a!!", "a!!", "b!!"]
    assert len(model.calls()) == 6
    sent = [span.messages[-1].text for span in results[2].trace.walk() if span.kind == "model"]
    assert sent == ["b", "b!"]


def test_what_pickle_cannot_carry_costs_no_result(executor):
    raised, locked, fine = run_batch(awkward, ["raise", "lock", "fine"], executor=executor)
    assert isinstance(raised.exception, Awkward)
    assert (str(raised.exception), raised.exception.code) == ("7: no luck", 7)
    assert (locked.answer, fine.answer) == ("lock", "fine")
    assert "lock object" in locked.metadata["lock"]


def test_a_wrong_set_up_on_a_worker_is_raised_here(executor):
    with pytest.raises(ConfigError, match="needs a server"):
        run_batch(Agent(), numbered(50), model="openai-compatible:x", executor=executor)


def test_a_pattern_that_cannot_travel_is_refused(pool):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent to another process"):
        run_batch(lambda task: str(lock.locked()), ["a"], executor=pool)


def test_a_task_paused_on_a_worker_is_resumed_here(pool, model, tmp_path):
    options = {"model": model, "store": tmp_path / "runs.db"}
    [paused] = run_batch(HITL(Agent()), ["a"], executor=pool, **options)
    assert Runner(HITL(Agent()), **options).resume(paused.run_id, "approve").answer == "a!"


def test_a_key_is_not_in_what_is_sent(pool, monkeypatch, stubbed_providers):
    sent, submit = [], pool.submit
    monkeypatch.setattr(pool, "submit", lambda *call: sent.append(call) or submit(*call))
    model = OpenAIChat("m", base_url="http://127.0.0.1:9/v1", api_key="sk-made-up-for-this")
    run_batch(Runner(str.upper, model=model), ["a"], executor=pool)
    assert b"127.0.0.1:9" in pickle.dumps(sent)
    assert b"sk-made-up" not in pickle.dumps(sent)


def test_a_worker_finds_the_same_fingerprint(client):
    index, marks = Index(), {"x", "y", "z"}
    index.add("The tower was completed in 1889.")
    model = ScriptedModel(lambda messages: min(marks))
    pattern = Runner(RAGAgent(index), model=model)
    assert client.submit(fingerprint, pattern).result() == fingerprint(pattern)


def test_a_total_is_exact_across_processes_with_a_store(executor, model, tmp_path):
    options = {"model": model, "store": tmp_path / "runs.db", "executor": executor}
    for limit in (7, 7, 24):
        results = run_batch(twice(), numbered(12), total=Budget(model_calls=limit), **options)
        assert len(model.calls()) == limit
        assert {result.stop_reason for result in results if not result.ok} <= {"budget"}
    assert all(result.ok for result in results)


class Elsewhere(Executor):
    """An executor of which it is not known where its workers are."""

    def __init__(self, pool):
        self.submit = pool.submit


@pytest.mark.parametrize("budget", [None, Budget(model_calls=3)])
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_total_is_exact_across_processes_without_a_store(
    pool, model, budget, is_elsewhere, caplog
):
    total, executor = Budget(model_calls=9), Elsewhere(pool) if is_elsewhere else pool
    results = run_batch(
        twice(), numbered(9), model=model, budget=budget, total=total, executor=executor
    )
    assert (len(model.calls()), sum(result.ok for result in results)) == (9, 4)
    assert ("one at a time" in caplog.text) == (is_elsewhere and budget is None)


@pytest.mark.parametrize("is_stored", [False, True])
def test_total_dollars_are_passed_by_one_call_at_most(executor, is_stored, tmp_path):
    model, store = Paid(tmp_path / "log"), tmp_path / "runs.db" if is_stored else None
    options = {"model": model, "store": store, "executor": executor, "total": Budget(usd=0.5)}
    results = run_batch(Parallel([Agent()] * 3), numbered(12), **options)
    assert (len(model.calls()), results.spent.usd) == (7, pytest.approx(0.56))


@pytest.mark.parametrize("is_stored", [False, True])
def test_under_a_roomy_total_processes_work_side_by_side(executor, is_stored, tmp_path):
    model, store = Meeting(tmp_path / "log"), tmp_path / "runs.db" if is_stored else None
    options = {"model": model, "store": store, "executor": executor, "total": Budget(usd=50)}
    assert all(result.ok for result in run_batch(Agent(), ["a", "b"], **options))


def test_a_comparison_and_its_judge_run_on_workers(client):
    grader = judge("Is it loud?", ScriptedModel(lambda m: "1" if "A\n" in m[-1].text else "0"))
    patterns = {"quiet": str.lower, "loud": lambda task: task.upper()}
    table = compare(patterns, ["a", "ba"], grader, executor=client)
    assert [report.mean for report in table.reports.values()] == [0, 1]


def test_the_command_sends_a_local_file_to_the_cluster(client, tmp_path):
    (tmp_path / "cases.csv").write_text("task,expected\na,a!\n")
    (tmp_path / "only_here.py").write_text(
        "from brain.patterns import PatternChain, tool\n"
        "@tool\ndef shout(text): return text + '!'\n"
        "chain = PatternChain([shout])"
    )
    target, address = f"{tmp_path}/only_here.py:chain", client.scheduler.address
    options = ["--cases", tmp_path / "cases.csv", "--scorer", "exact", "--scheduler", address]
    done = CliRunner().invoke(main, ["compare", target, "--json", *map(str, options)])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["reports"][target]["runs"][0]["answer"] == "a!"


def test_500_tasks_outlive_a_worker_and_repeat_only_its_calls_in_flight(client, postgres, tmp_path):
    model, tasks = Logged(tmp_path / "log", hang=["t250!"]), numbered(500)
    victim = []
    killer = threading.Thread(
        target=lambda: (victim.append(str(model.wait_for("t250!"))), model.kill_at("t250!"))
    )
    killer.start()
    results = run_batch(twice(), tasks, model=model, store=postgres.new_database(), executor=client)
    killer.join()
    assert [result.answer for result in results] == [f"{task}!!" for task in tasks]
    asked = Counter(text for _, text in model.calls())
    repeated = {text for text, times in asked.items() if times > 1}
    assert (len(asked), asked["t250"], asked["t250!"]) == (1000, 1, 2)
    assert asked.total() <= 1002  # it had two threads
    assert repeated <= {text for pid, text in model.calls() if pid == victim[0]}


@pytest.mark.parametrize("where", [None, "pool", "client"])
def test_pictures_and_values_tell_stored_runs_apart(where, request, tmp_path):
    small, large = Attachment(image()), Attachment(image(size=(64, 64)))
    tasks = ["Size?", ["Size?", small], ["Size?", large], Cat("Tom"), Dog("Tom")]
    model = Seeing(tmp_path / "log")
    options = {"model": model, "store": tmp_path / "runs.db"}
    options["executor"] = where and request.getfixturevalue(where)
    first = run_batch(Agent(), tasks, **options)
    again = run_batch(Agent(), tasks[::-1], **options)[::-1]
    assert [int(result.answer) for result in again] == [0, len(small.data), len(large.data), 0, 0]
    assert [result.run_id for result in again] == [result.run_id for result in first]
    assert len(model.calls()) == 5
    [call] = (span for span in again[1].trace.walk() if span.kind == "model")
    assert call.messages[-1].attachments[0].data is small.data


@pytest.mark.parametrize("where", [None, "pool", "client"])
def test_a_judge_sees_the_picture_of_each_form_of_case(where, request, tmp_path):
    (path := tmp_path / "a.png").write_bytes(image())
    cases = [(["Q", path], "A"), {"task": ["Q", path]}, ["Q", Attachment(path)], Cat("Tom"), "Q"]
    model = ScriptedModel(lambda sent: json.dumps({"score": len(sent[-1].attachments)}))
    executor = where and request.getfixturevalue(where)
    report = evaluate(str.upper, cases, judge("Right?", model), executor=executor)
    assert report.scores == [1, 1, 1, 0, 0]
    assert report.to_records()[0]["attachments"] == "a.png"
    with pytest.raises(ConfigError, match=r"is a Case\. Pass its \.task"):
        run_batch(str.upper, report.cases)


def test_a_value_reaches_a_worker_as_its_own_class(executor):
    def kind(pet: Cat | Dog) -> str:
        return type(pet).__name__

    table = compare(
        {"kind": kind}, [(Cat("Tom"), "Cat"), (Dog("Tom"), "Dog")], "exact", executor=executor
    )
    assert table.reports["kind"].scores == [1, 1]
