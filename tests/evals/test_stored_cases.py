"""Cases that are made of a store's runs."""

import base64
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import attrs
import pytest

from brain.errors import ConfigError, StoreError
from brain.evals import Case, evaluate, judge, load_cases, run_batch
from brain.memory import Conversation
from brain.patterns import (
    HITL,
    Agent,
    Attachment,
    Budget,
    Chat,
    PatternChain,
    ReActAgent,
    Runner,
    ask_human,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel, ToolCall
from tests.evals.parts import Logged
from tests.pictures import PDF, image
from tests.serving.servers import serve  # noqa: F401
from tests.stores.raw import dump, processes, sql
from tests.stores.sample import SAMPLES

ECHO = Agent(model=ScriptedModel(lambda messages: messages[-1].text + "!"))


@dataclass
class Order:
    number: int


def edit(text):
    return {"decision": "edit", "text": text}


def tasks(source):
    return [case.task for case in load_cases(source)]


def anything(answer, expected):
    return 1


def user_tags(context):
    return {"user": context["user"]}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "runs.db")


def test_each_run_is_a_case_oldest_first_with_its_facts(store):
    runner = Runner(HITL(str.upper), store=store, name="désk", tags=user_tags)
    for id, task in ("z", "one"), ("a", "two"), ("m", "one"):
        runner.run(task, run_id=id, context={"user": f"user {id}"})
    runner.resume("a", "approve")
    about = {"status": "suspended", "runner": "désk"}
    assert load_cases(store) == [
        Case("one", None, {**about, "run_id": "z", "tag_user": "user z"}),
        Case("two", "TWO", {**about, "run_id": "a", "status": "done", "tag_user": "user a"}),
        Case("one", None, {**about, "run_id": "m", "tag_user": "user m"}),
    ]


def test_a_store_is_given_in_any_form_and_a_runner_gives_only_its_own_runs(tmp_path):
    path = tmp_path / "traffic.csv"  # its content tells what it is
    upper, lower = Runner(str.upper, store=path), Runner(str.lower, store=path)
    upper.run("a"), lower.run("b"), upper.start("c")
    for source in path, str(path), f"sqlite:///{path}", open_store(path):
        assert tasks(source) == ["a", "b", "c"]
        assert len(evaluate(str.upper, source, anything).cases) == 3
    assert tasks(upper) == ["a", "c"]
    assert len(evaluate(str.upper, lower, anything).cases) == 1


def test_a_file_of_cases_may_be_named_like_a_store(path):
    Path(path).write_text("task\n" + "a\n" * 1000)
    assert tasks(path) == ["a"] * 1000


def test_reading_a_file_of_cases_leaves_the_files_beside_it(tmp_path):
    files = {tmp_path / f"cases{end}" for end in ("", "-journal", "-wal")}
    for file in files:
        file.write_text("task\n" + "a\n" * 1000)
    assert len(tasks(tmp_path / "cases")) == 1000
    assert set(tmp_path.iterdir()) == files


AS_A_READER = """
import os, sys
from brain.evals import load_cases
load_cases(sys.argv[1])  # imports the rest, which another user may be unable to read
if os.getuid() == 0:
    os.setuid(65534)
print(load_cases(sys.argv[2])[0].task)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize("folder_mode", [0o555, 0o777])
def test_a_read_only_store_is_read_and_nothing_is_left_beside_it(path, folder_mode):
    (runner := Runner(str.upper, store=path)).run("a")
    runner.store.close()
    with tempfile.TemporaryDirectory() as folder:  # only its owner may enter `tmp_path`
        (copy := Path(shutil.copy(path, Path(folder, "50% #1?.db")))).chmod(0o444)
        Path(folder).chmod(folder_mode)
        command = [sys.executable, "-c", AS_A_READER, path, copy]
        assert subprocess.check_output(command, text=True) == "a\n"
        assert list(Path(folder).iterdir()) == [copy]


def test_a_task_keeps_its_attachments_and_its_typed_value(store):
    def number(order: Order):
        return str(order.number)

    Runner(str.upper, store=store).run(given := ["Read this", Attachment(PDF, name="a.pdf")])
    (typed := Runner(number, store=store)).run(Order(7))
    first, second = tasks(store)
    assert (Case(first), Case(second)) == (Case(given), Case(Order(7)))
    assert evaluate(number, typed, anything).results[0].answer == "7"


def by_hand(task):
    choices = {"approve": None, "edit": "reply", "reject": None}
    said = ask_human("Send it?", task.upper(), choices=choices)
    return said.get("reply", task.upper())


def as_order(task) -> Order:
    return Order(1)


def approved_order(task) -> Order:
    ask_human("Right?", Order(1), choices=["approve"])
    return Order(1)


def label(task):
    return ask_human("Which?", task, choices=["spam", "ham"])["decision"]


REVISE = {"decision": "revise", "text": "Again."}
REVIEWS = {
    "unreviewed": (str.upper, [], None),
    "waiting": (HITL(str.upper), [], None),
    "approved": (HITL(str.upper), ["approve"], "HI"),
    "edited": (HITL(str.upper), [edit("Hello")], "Hello"),
    "rejected": (HITL(str.upper), ["reject"], None),
    "by a function": (HITL(str.upper, reviewer=lambda question: "approve"), [], "HI"),
    "at the end": (PatternChain([str.upper, HITL()]), [edit("Hello")], "Hello"),
    "changed later": (PatternChain([HITL(str.upper), str.title]), ["approve"], None),
    "passed on": (PatternChain([HITL(str.upper), str.strip]), ["approve"], "HI"),
    "rejected later": (HITL(HITL(str.upper)), ["approve", "reject"], None),
    "waiting again": (HITL(HITL(str.upper)), ["approve"], None),
    "edited later": (HITL(HITL(str.upper)), ["approve", edit("Hello")], "Hello"),
    "revised": (HITL(lambda task: task[-5:]), [REVISE, "approve"], "else."),
    "being revised": (HITL(lambda task: "same"), [REVISE], None),
    "typed": (HITL(as_order), ["approve"], '{"number": 1}'),
    "typed edit": (HITL(as_order), [edit("two"), edit('{"number":2}')], '{"number":2}'),
    "asked, approved": (by_hand, ["approve"], "HI"),
    "asked, edited": (by_hand, [{"decision": "edit", "reply": "Hello"}], "Hello"),
    "asked, rejection ignored": (by_hand, ["reject"], None),
    "overruled": (PatternChain([HITL(str.upper), by_hand]), ["approve", "reject"], None),
    "upheld": (PatternChain([by_hand, HITL()]), ["reject", "approve"], "HI"),
    "asked, typed": (approved_order, ["approve"], '{"number": 1}'),
    "asked for the answer": (lambda task: ask_human("What do we say?"), ["Hello"], "Hello"),
    "asked for a detail": (lambda task: f"To {ask_human('To whom?')}", ["Ada"], None),
    "asked for a label": (label, ["spam"], "spam"),
}


@pytest.mark.parametrize(("pattern", "decisions", "expected"), REVIEWS.values(), ids=REVIEWS)
def test_expected_is_the_final_answer_that_a_reviewer_approved_or_wrote(
    path, pattern, decisions, expected
):
    (runner := Runner(pattern, store=path)).run("hi", run_id="r")
    for decision in decisions:
        runner.resume("r", decision)
    assert load_cases(path)[0].expected == expected


@pytest.mark.parametrize("default", ["approve", edit("Hello")])
def test_the_default_of_an_expired_question_is_no_review(path, default):
    runner = Runner(HITL(str.upper, expires=0.01, default=default), store=path)
    runner.run("hi", run_id="r")
    time.sleep(0.02)
    assert runner.resume("r").ok
    assert load_cases(path)[0].expected is None


def test_the_approval_of_a_tool_is_no_review_of_the_answer(path):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    def reply(messages):  # the answer is the very draft that the person was shown
        return ToolCall("pay", {}) if messages[-1].role == "user" else str(asked["draft"])

    runner = Runner(ReActAgent([pay], model=ScriptedModel(reply)), store=path)
    asked = runner.run("Pay", run_id="r").waiting_for
    assert runner.resume("r", "approve").ok
    assert load_cases(path)[0].expected is None


def test_measurements_judges_and_forks_are_left_out_but_batches_are_not(store):
    runner = Runner(PatternChain([str.upper, str.title]), store=store)
    first = runner.run("a")
    runner.fork(first.run_id, at=first.trace.children[0].children[1])
    run_batch(runner, ["b"])
    grader = judge("Good?", model=ScriptedModel(lambda _: '{"reason": "", "score": 1}'))
    evaluate(runner, store, grader, store=store)
    assert len(runner.store.runs()) == 6  # the measurement took the answer to "b" from the batch
    assert tasks(store) == ["a", "b"]


def test_later_turns_are_left_out_with_one_warning(store, caplog):
    chat = Runner(Chat(ECHO), store=store)
    for task, id in ("a1", "ada"), ("b1", "bob"), ("a2", "ada"):
        chat.run(task, conversation=id)
    chat.start("a3", conversation="ada")
    first = chat.run("c1", history=[])
    chat.run("c2", history=first.metadata["turn"])
    remembering = Agent(model=ECHO.model, memory=Conversation(store, id="dee"))
    twice = Runner(PatternChain([remembering, remembering]), store=store)
    twice.run("d1"), twice.run("d2")
    with caplog.at_level(logging.WARNING):
        assert tasks(store) == ["a1", "b1", "c1", "d1"]
    [warning] = caplog.records
    assert "4 of the runs" in warning.getMessage()


def test_a_served_tree_gives_the_first_turns_of_each_protocol(store, serve):  # noqa: F811
    site = serve(runner := Runner(ECHO, store=store))
    system, answer = {"role": "system", "content": "Be brief."}, {"role": "assistant"}

    def user(content):
        return {"role": "user", "content": content}

    def over_ag_ui(*messages):
        messages = [{"id": str(n), **each} for n, each in enumerate(messages)]
        body = {"threadId": "t", "runId": "r", "messages": messages}
        assert site.send("/ag-ui", body)[0] == 200

    url = f"data:image/png;base64,{base64.b64encode(image()).decode()}"
    pictured = [{"type": "text", "text": "c3"}, {"type": "image_url", "image_url": {"url": url}}]
    site.chat("c1")
    site.chat([user("c1"), {**answer, "content": "c1!"}, user("later")])
    site.chat([user("from elsewhere"), {**answer, "content": "Yes?"}, system, user("later")])
    site.chat([system, user("c2")])
    site.chat([system, {**system, "content": "Be kind."}, user(pictured)])
    create = site.client().responses.create
    first = create(model="any", input="r1")
    create(model="any", input="later", previous_response_id=first.id)
    create(model="any", input="r2", instructions="Be brief.")
    over_ag_ui(user("g1"))
    over_ag_ui(user("g1"), {**answer, "content": "g1!"}, user("later"))
    over_ag_ui(system, user("g2"))
    found = tasks(runner)
    assert [task.replace("\n\n", " ") for task in found] == [
        *("c1", "Be brief. c2", "Be brief. Be kind. c3"),
        *("r1", "Be brief. r2", "g1", "Be brief. g2"),
    ]
    assert [file.data for file in found[2].attachments] == [image()]


def test_what_a_reviewer_wrote_on_the_server_is_expected(path, serve):  # noqa: F811
    site = serve(runner := Runner(HITL(ECHO), store=path))
    site.chat("hi")
    site.decide(runner.store.runs()[0].id, edit("Hello"))
    assert [(case.task, case.expected) for case in load_cases(path)] == [("hi", "Hello")]


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("runs-*.db")), ids=lambda path: path.stem)
def test_a_store_of_any_format_is_read_and_left_as_it_is(tmp_path, sample):
    cases = load_cases(copy := Path(shutil.copy(sample, tmp_path)))
    assert copy.read_bytes() == sample.read_bytes()
    assert list(tmp_path.iterdir()) == [copy]
    assert [case.metadata["run_id"] for case in cases] == [r.id for r in open_store(copy).runs()]


def test_no_table_is_created(store):
    with pytest.raises(ConfigError, match="has no runs to make cases of"):
        load_cases(store if "://" in store else f"sqlite:///{store}")
    if "://" in store:
        assert dump(store, every_table=True) == ""
    else:
        assert not Path(store).exists()
    Runner(Chat(ECHO), store=store).start("a", history=[])
    before = dump(store, every_table=True)
    assert tasks(store) == ["a"]
    assert dump(store, every_table=True) == before


@pytest.mark.skipif(sys.platform == "win32", reason="only POSIX locks end with any close")
def test_this_process_keeps_its_locks_on_the_store(path):
    (runner := Runner(str.upper, store=path)).run("a")
    load_cases(path)
    # Were the locks gone, that process would take itself for the last user and delete the log.
    reader = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); "
    reader += "db.execute('SELECT 1 FROM brain_runs').fetchall(); db.close()"
    subprocess.run([sys.executable, "-c", reader, path], check=True)
    assert Path(f"{runner.store._location}-wal").exists()


def test_what_cannot_give_cases_is_refused_with_the_fix(path, tmp_path):
    def refused(why, source, **options):
        with pytest.raises(ConfigError, match=why):
            load_cases(source, **options)

    refused("No such file", path)
    refused("has no runs of the Runner 'upper'", Runner(str.upper, store=path))
    refused("Give the Runner a store=", Runner(str.upper))
    assert list(tmp_path.iterdir()) == []
    sql(other := str(tmp_path / "other.db"), "CREATE TABLE notes (text)")
    refused("is not a store of brain-patterns.* Give the path of a store", other)
    refused("has no runs to make cases of.* Give the store", open_store(path))
    Runner(str.upper, store=path).run("a")
    refused("a store has none. Leave them out", path, task="question")
    refused("a store has none. Leave them out", path, expected="answer")


def test_no_error_has_a_password(postgres):
    url = postgres.new_database()
    url += f"{'&' if '?' in url else '?'}sslpassword=hunter2"
    for each in url, f"{url}&no_such_option=1", url.replace("postgresql", "postgresql+psycopg"):
        with pytest.raises((ConfigError, StoreError)) as caught:
            load_cases(each)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("in_processes", [False, True])
def test_erasing_a_user_removes_the_measurements_of_their_tasks(store, tmp_path, in_processes):
    model = Logged(tmp_path / "calls")
    runner = Runner(Agent(model=model), store=store, cache=store, tags=user_tags)
    for user in "ada", "bob":
        runner.run(f"secret-of-{user}", context={"user": user})
    cases = [attrs.evolve(case, expected="x") for case in load_cases(runner)]
    with ProcessPoolExecutor(1, processes()) as pool:
        executor = pool if in_processes else None
        assert evaluate(runner, cases, "exact", executor=executor).results[0].ok
        other = Agent("Be brief.", model=model)
        evaluate(other, cases, "exact", store=store, cache=store, executor=executor)
    assert runner.store.erase(tags={"user": "ada"}) == 3
    left = dump(store, every_table=True)
    assert "secret-of-ada" not in left
    assert len(runner.store.runs(tags={"user": "bob"})) == 3


def test_tagged_cases_are_measured_without_a_store_too(path):
    Runner(str.upper, store=path, tags={"user": "ada"}).run("a")
    [row] = evaluate(str.upper, path, anything).to_records()
    assert (row["answer"], row["tag_user"]) == ("A", "ada")


def test_an_earlier_batchs_prompt_files_do_not_make_a_measurement_run_again(path, tmp_path):
    (prompt := tmp_path / "prompt.txt").write_text("Be brief.")
    model = Logged(tmp_path / "calls")
    agent = Agent(lambda: prompt.read_text(), model=model)
    run_batch(agent, ["a"], store=path)
    prompt.write_text("Be kind.")
    for _ in range(2):
        evaluate(agent, path, anything, store=path)
    assert len(model.calls()) == 2


def test_a_runners_function_that_needs_a_context_is_explained(path):
    def measured(cases, **options):
        return evaluate(Runner(str.title, store=path, **options), cases, anything)

    Runner(str.upper, store=path).run("a")
    assert measured(path, tags=user_tags).mean == 1
    assert measured(["b"], budget=lambda context: Budget(usd=1)).mean == 1
    with pytest.raises(ConfigError, match=r"tags= is a function of the context.*Give a Runner"):
        measured(["c"], tags=user_tags)
    with pytest.raises(ConfigError, match=r"budget= is a function of the context.*Give a Runner"):
        measured(["d"], budget=lambda context: context.budget)


RECALLS = Agent(
    model=ScriptedModel(lambda sent: sent[-2].text if len(sent) > 1 else "unknown"),
    examples=[("Bond?", "007")],
)


def asks_the_agent(task):
    return RECALLS.run(task).answer


def test_a_judge_is_not_shown_what_a_step_kept_from_the_model(path):
    grader = ScriptedModel(lambda sent: '{"score": 1}')
    tree = PatternChain([lambda task: task.replace("4111", "[card]"), ECHO])
    Runner(tree, store=path).run("Refund card 4111")
    assert evaluate(tree, path, judge("Is it kind?", grader)).mean == 1
    [question] = (call[-1].text for call in grader.calls)
    assert "<task>\nRefund card [card]" in question and "4111" not in question


@pytest.mark.parametrize("agent", [RECALLS, asks_the_agent])
def test_a_measurement_does_not_reuse_a_batchs_run_that_saw_its_own_example(agent, path):
    cases = [("Bond?", "007")]
    assert run_batch(agent, ["Bond?"], store=path)[0].answer == "007"
    assert evaluate(agent, cases, "exact", store=path).mean == 0
    assert evaluate(agent, cases, "exact", store=path).mean == 0
    assert len(open_store(path).runs()) == 2
