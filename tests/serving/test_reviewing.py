import contextlib
import json
import threading
import time

import pytest
from starlette.testclient import TestClient

from brain.errors import ConfigError, ToolError
from brain.patterns import (
    HITL,
    Agent,
    BasePattern,
    Budget,
    Chat,
    Guard,
    Parallel,
    PatternChain,
    Runner,
    ask_human,
    tool,
    wait_for,
)
from brain.serving import app
from tests.serving.servers import until
from tests.stores.raw import sql

HI = {"messages": [{"role": "user", "content": "Hi"}]}
CHAT = "/v1/chat/completions"


def test_a_run_that_waits_says_so_and_its_key_later_gives_the_answer(serve, desk, paid, store):
    site, key = serve(desk(store=store)), {"Idempotency-Key": "k"}
    reply = site.chat("Refund", extra_headers=key)
    assert reply.status == "suspended"
    assert "waiting for a person" in reply.choices[0].message.content
    assert [run["id"] for run in site.review("/runs?status=suspended")[1]["runs"]] == [reply.id]
    assert site.decide(reply.id, "maybe")[0] == 400
    status, run = site.decide(reply.id, "approve")
    assert (status, run["status"], run["pending"]) == (200, "done", [])
    assert site.chat("Refund", extra_headers=key).choices[0].message.content == run["answer"]
    *_, text, last = site.chat("Refund", extra_headers=key, stream=True)
    assert (text.choices[0].delta.content, last.status) == (run["answer"], "done")
    assert len(paid) == 1
    assert desk(store=store).store.audit(reply.id)[0]["by"] == "ada"


def test_a_rejection_is_final(serve, desk, paid):
    site = serve(desk())
    run_id = site.chat("Refund").id
    [question] = site.review(f"/runs/{run_id}")[1]["pending"]
    site.decide(run_id, "reject")
    assert (
        site.review(f"/runs/{run_id}/answers", {"answers": {question["id"]: "approve"}})[0] == 400
    )
    assert not paid


def test_a_run_that_another_program_began_can_be_answered(serve, desk, paid):
    desk().run("Refund", run_id="ticket/7")
    assert serve(desk()).decide("ticket%2F7", "approve")[1]["status"] == "done"
    assert len(paid) == 1


def test_runs_come_in_pages_newest_first(serve, desk):
    for number in range(5):
        desk(tags={"odd": str(number % 2)}).run("Refund", run_id=str(number))
    site = serve(desk())
    for query, ids in {"limit=2": "43", "limit=2&before=3": "21", "tag.odd=1": "31"}.items():
        assert "".join(run["id"] for run in site.review(f"/runs?{query}")[1]["runs"]) == ids


def test_runs_are_listed_by_what_they_need_with_counts(serve, store):
    def work(task):
        if task == "crashes":
            tool(crash)()
        if task == "times out":
            with contextlib.suppress(ToolError):
                tool(lambda: time.sleep(0.2), name="slow", timeout=0.01)()
        return {"asks": ask_human, "fails": int, "waits": wait_for}.get(task, str)(task)

    def crash():
        raise KeyboardInterrupt

    tree = Guard(work, before=lambda task: task != "is blocked")
    for task in ("asks", "fails", "waits", "crashes", "times out", "is blocked", "ends"):
        with contextlib.suppress(KeyboardInterrupt):
            Runner(tree, store=store, tags={"s": task[-1]}).run(task, run_id=task)
    site = serve(Runner(tree, store=store))
    for query, ids in {
        "needs=any&order=oldest": ["asks", "fails", "crashes", "times out"],
        "needs=any&order=oldest&after=fails&limit=1": ["crashes"],
        "needs=outcome": ["times out", "crashes"],
        "needs=failure": ["fails"],
        "search=OUT+time": ["times out"],
        "search=%25": [],
    }.items():
        assert [run["id"] for run in site.review(f"/runs?{query}")[1]["runs"]] == ids
    assert site.review("/runs")[1]["counts"] == {"question": 1, "outcome": 2, "failure": 1}
    assert site.review("/runs?tag.s=t")[1]["counts"] == {"question": 0, "outcome": 1, "failure": 0}
    assert site.review("/runs/ends/dismiss", {})[0] == 409
    assert Runner(tree, store=store).store.prune(older_than=0) == 3  # all but the call in doubt
    Runner(tree, store=store).run("fails", run_id="fails")
    for id in ("fails", "crashes", "times%20out"):
        assert site.review(f"/runs/{id}/dismiss", {"by": "ada"})[1]["audit"][-1]["by"] == "ada"
    assert site.review("/runs")[1]["counts"] == {"question": 1, "outcome": 0, "failure": 0}


def test_a_search_finds_each_question_among_more_runs_than_a_page_holds(serve, tmp_path):
    runner = Runner(lambda task: ask_human(f"Refund no{task}?"), store=tmp_path / "runs.db")
    for number in range(520):
        runner.run(str(number), run_id=str(number))
    site = serve(runner)

    def found(words):
        return [run["id"] for run in site.review(f"/runs?search={words}")[1]["runs"]]

    assert found("no0?") == found("no0?") == ["0"]
    runner.resume("0", "yes")
    assert (found("no0?"), found("no519?")) == ([], ["519"])


def pay(task):
    return task


def pay_and_fail(task):
    return int(tool(pay)(task))


def time_out(task):
    with contextlib.suppress(ToolError):
        tool(lambda: time.sleep(0.2), name="slow", timeout=0.01)()
    return task


@pytest.mark.parametrize(
    ("tree", "decision", "needs"),
    [
        (PatternChain([tool(pay), HITL()]), "reject", ""),
        (PatternChain([tool(pay), HITL(expires=0)]), None, "failure"),
        (PatternChain([pay, HITL(expires=0)]), None, ""),
        (Parallel([pay_and_fail, HITL()], min_ok=1), "reject", "failure"),
        (Guard(tool(pay), after=lambda answer: False), None, "failure"),
        (
            PatternChain([HITL(), Runner(tool(pay), budget=Budget(tool_calls=0))]),
            "approve",
            "failure",
        ),
        (PatternChain([time_out, lambda task: wait_for("settled")]), None, "outcome"),
    ],
)
def test_work_that_is_left_half_done_is_listed_unless_a_person_saw_it(serve, tree, decision, needs):
    (site := serve(tree)).send(CHAT, HI)
    [run] = site.review("/runs")[1]["runs"]
    if decision:
        site.decide(run["id"], decision)
    assert site.review(f"/runs/{run['id']}")[1]["needs"] == needs


def test_a_call_in_doubt_is_dismissed_for_good_while_its_run_goes_on(serve, store):
    runner = Runner(PatternChain([time_out, lambda task: wait_for("settled")]), store=store)
    id = (site := serve(runner)).chat("Hi").id
    assert site.review(f"/runs/{id}/dismiss", {})[1]["status"] == "suspended"
    runner.send(id, "settled", "Yes")
    until(lambda: runner.store.load(id).ok)
    assert site.review("/runs?needs=any")[1]["runs"] == []


def test_a_crash_in_an_approved_payment_of_another_runner_is_listed(serve, store):
    def crash(task):
        raise KeyboardInterrupt

    other = Runner(tool(crash, approval=True), store=store)
    other.run("Hi", run_id="r")
    (site := serve(Runner(str, store=store))).decide("r", "approve")
    with pytest.raises(KeyboardInterrupt):
        other.resume("r")
    assert site.review("/runs?needs=outcome")[1]["runs"][0]["id"] == "r"
    assert site.review("/runs/r?view")[1]["can_retry"] is False


def test_an_answer_that_came_too_late_is_not_listed_as_the_decision(serve, store, clock):
    other = Runner(HITL(expires=60), store=store)
    other.run("Hi", run_id="r")
    clock.shift(61)
    (site := serve(Runner(str, store=store))).decide("r", "approve")
    assert site.review("/runs")[1]["runs"][0]["decisions"] == [{"decision": "expired", "by": None}]


def test_a_damaged_run_and_one_with_a_history_of_its_own_open(serve, tmp_path):
    class Own(BasePattern):
        def run(self, task, history):
            return ask_human("Go on?")

    runner = Runner(Own(), store=(store := str(tmp_path / "runs.db")))
    for id in ("own", "damaged"):
        runner.run("Hi", history=[{"order": 7}], run_id=id)
    sql(store, "UPDATE brain_entries SET body = '{' WHERE run = 2")
    site = serve(runner)
    assert len(site.review("/runs/own?view")[1]["conversation"]) == 1
    assert "is damaged" in site.review("/runs/damaged?view")[1]["error"]
    assert site.review("/runs/damaged/dismiss", {})[0] == 200
    assert [run["id"] for run in site.review("/runs?needs=any")[1]["runs"]] == ["own"]


def test_a_question_is_listed_and_decided_while_another_branch_works(serve):
    go = threading.Event()
    site = serve(Parallel([HITL(), lambda task: str(go.wait(30))]))
    id = site.client().responses.create(model="m", input="Go", background=True).id
    [run] = until(lambda: site.review("/runs?needs=question")[1]["runs"])
    body = {"answers": {run["pending"][0]["id"]: "approve"}}
    assert site.review(f"/runs/{id}/answers?view", body)[1]["pending"] == []
    go.set()
    until(lambda: site.review(f"/runs/{id}")[1]["status"] == "done")


def test_the_run_of_another_runner_is_left_to_its_own_worker(serve, store):
    other = Runner(HITL(), store=store, name="other")
    other.run("Hi", run_id="asks"), other.start("Hi", run_id="queued")
    site = serve(Runner(str.upper, store=store))
    assert site.decide("asks", "approve")[1]["status"] == "queued"
    assert site.review("/runs/queued/answers", {"answers": {}})[0] == 409
    other.work(until_idle=True)
    assert other.store.load("asks").answer == "Hi"


def test_a_run_has_the_conversation_that_came_before_it(serve, store):
    runner = Runner(Chat(str.upper), store=store)
    for text in "abc":
        runner.run(text, conversation="ada", run_id=text)
    said = serve(runner).review("/runs/b")[1]["conversation"]
    assert [message["text"] for message in said] == ["a", "A", "b"]


def test_each_token_opens_only_its_own_routes(serve, desk, paid):
    site = serve(desk(), token="client", reviewer_token="boss")
    run_id = site.send(CHAT, HI, "client")[1]["id"]
    [question] = site.send(f"/runs/{run_id}", token="boss")[1]["pending"]
    answers = {"answers": {question["id"]: "approve"}}
    for token in (None, "client", "bos", "bossy", "b\xf6ss"):
        for path in ("/", "/runs", f"/runs/{run_id}", "/runs/unknown", "/files/0"):
            status, body = site.send(path, token=token)
            assert (status, run_id in str(body)) == (401, False)
        for action in ("answers", "dismiss"):
            assert site.send(f"/runs/{run_id}/{action}", answers, token)[0] == 401
    for token in (None, "boss"):
        for path in (CHAT, "/v1/responses", "/v1/responses/1/cancel", "/ag-ui"):
            assert site.send(path, HI, token)[0] == 401
        for path in ("/v1/models", "/v1/models/1", "/v1/responses/1"):
            assert site.send(path, token=token)[0] == 401
    assert not paid


@pytest.mark.parametrize("token", [None, "client"])
def test_reviewing_is_closed_without_a_reviewer_token(serve, desk, paid, token):
    site = serve(desk(), token=token, reviewer_token=None)
    run_id = site.send(CHAT, HI, token)[1]["id"]
    [question] = desk().store.runs()[0].pending
    answers = {"answers": {question["id"]: "approve"}}
    asked = {"/": None, "/runs": None, f"/runs/{run_id}": None, f"/runs/{run_id}/answers": answers}
    for path, body in asked.items():
        status, data = site.send(path, body, token)
        assert (status, "reviewer_token" in data["error"]["message"]) == (403, True)
    assert not paid


@pytest.mark.parametrize("tokens", [{"token": ""}, {"token": "a", "reviewer_token": "a"}])
def test_unsafe_tokens_are_refused(tokens):
    with pytest.raises(ConfigError, match="token"):
        app(Agent(), **tokens)


def test_without_a_token_only_loopback_is_served():
    served = app(Agent())
    for address, status in {"192.0.2.1": 403, "::ffff:127.0.0.1": 200}.items():
        client = TestClient(served, "http://localhost", client=(address, 1))  # opens no socket
        assert client.get("/v1/models").status_code == status


def test_another_origin_or_host_cannot_decide(serve, desk, paid):
    site = serve(desk(), hosts=["Desk.example"])
    run_id = site.chat("Refund").id
    for headers, status in [
        ({"origin": "http://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"host": "other.example", "origin": "http://other.example"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"content_type": "text/plain"}, 415),
    ]:
        assert site.decide(run_id, "approve", **headers)[0] == status
        assert site.send(CHAT, HI, **headers)[0] == status
    assert not paid
    own = {"host": "desk.example", "origin": "https://desk.example"}
    assert site.decide(run_id, "approve", **own)[0] == 200


def test_bad_input_gets_a_clear_4xx_and_changes_nothing(serve, desk):
    site = serve(desk(), max_body_bytes=300_000)
    answers = f"/runs/{site.chat('Refund').id}/answers"
    many = {"messages": [{"role": "user", "content": ""}] * 10_001}
    cases = [
        (CHAT, iter([b" " * 300_001]), 413, "max_body_bytes"),
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": []}, 400, "must end"),
        (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, 400, "role"),
        (CHAT, {"messages": [{"role": "user", "content": " "}]}, 400, "empty"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, 400, "file"),
        (CHAT, json.dumps(many, separators=",:"), 400, "10,000"),
        (answers, {"answers": []}, 400, "answers"),
        (answers, {"decision": "approve"}, 400, 'Send {"answers": {"ID"'),
        (answers, {"answers": {"x": "approve"}}, 400, "no open question"),
        (answers, {}, 400, "neither"),
        (answers, {"answers": {}, "by": " "}, 400, "by is empty"),
        ("/files/%00", None, 404, "no such file"),
        ("/runs?needs=x", None, 400, "needs must"),
        ("/runs?order=oldest&before=x", None, 400, "order is"),
        ("/runs/none/answers", {"answers": {}}, 404, "no run"),
        ("/runs/%00%ff", None, 404, "no run"),
        ("/runs?before=none", None, 404, "no run"),
        ("/runs?status=x", None, 400, "no status"),
        ("/runs?limit=0", None, 400, "limit"),
        ("/runs?limt=1", None, 400, "takes"),
    ]
    broken = [b"", b"{", b"[]", b'{"by": "\xff"}', b'{"answers": {"a":' + b"[" * 100_000]
    cases += [
        (path, body, 400, "not valid")
        for path in (CHAT, answers, "/v1/responses", "/ag-ui")
        for body in broken
    ]
    for path, body, status, words in cases:
        got, data = site.review(path, body)
        assert (got, words in data["error"]["message"]) == (status, True), (path, data)
    assert site.send(CHAT, b"", content_length=str(10**12))[0] == 413
    assert [run["status"] for run in site.review("/runs")[1]["runs"]] == ["suspended"]
