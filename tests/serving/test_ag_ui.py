import json

import pydantic
import pytest
from ag_ui.core import Event, RunAgentInput

from brain.patterns import (
    HITL,
    Agent,
    Parallel,
    PatternChain,
    RAGAgent,
    ReActAgent,
    Reply,
    ask_human,
    wait_for,
)
from brain.testing import ScriptedModel, ToolCall
from tests.serving.servers import until

EVENT = pydantic.TypeAdapter(Event)
REFUND = [{"id": "1", "role": "user", "content": "Refund hunter2"}]


def post(site, messages=REFUND, thread="t", headers={}, **more):  # noqa: B006
    given = RunAgentInput(thread_id=thread, run_id="r", messages=messages, **more)
    return site.send("/ag-ui", given.model_dump(mode="json", by_alias=True), **headers)


def run(site, *arguments, **options):
    """The events, which have only the fields of the protocol, in an order that it allows."""
    status, text = post(site, *arguments, **options)
    assert status == 200, text
    sent = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    events, active = [EVENT.validate_python(each) for each in sent], set()
    for event, data in zip(events, sent, strict=True):
        assert data.keys() <= {field.alias for field in type(event).model_fields.values()}
        kind, _, stage = data["type"].rpartition("_")
        what = kind, data.get("stepName") or data.get("toolCallId") or data.get("messageId")
        if stage not in ("RESULT", "SNAPSHOT") and kind != "RUN":
            assert (what in active) != stage.startswith("START"), data
            active ^= {what} if stage not in ("CONTENT", "ARGS") else set()
    assert sent[0]["type"] == "RUN_STARTED"
    assert sent[-1]["type"] == "RUN_ERROR" or (sent[-1]["type"] == "RUN_FINISHED" and not active)
    return events


def of(events, kind, field):
    return [getattr(event, field) for event in events if event.type == kind]


def said(events):
    return "".join(of(events, "TEXT_MESSAGE_CONTENT", "delta"))


def answering(events, payload=None, status="resolved"):
    ids = [interrupt.id for interrupt in events[-1].outcome.interrupts]
    return [{"interruptId": id, "status": status, "payload": payload} for id in ids]


def test_it_streams_the_answer_and_the_names_of_steps(serve):
    writer = Agent(model=ScriptedModel(lambda messages: f"{len(messages)} so far"), name="writer")
    site = serve(PatternChain([Parallel([str.strip, str.strip]), writer], name="desk"))
    events = run(site, [{"id": "1", "role": "user", "content": "Hi"}])
    assert of(events, "TEXT_MESSAGE_CONTENT", "delta") == ["1", " so", " far"]
    assert {"desk", "Parallel", "writer"} <= {*of(events, "STEP_STARTED", "step_name")}
    assert (events[-1].thread_id, events[-1].run_id, events[-1].outcome.type) == (
        "t",
        "r",
        "success",
    )


def test_the_tool_calls_that_a_client_sends_back_are_left_out(serve):
    site = serve(Agent(model=ScriptedModel(lambda messages: "|".join(m.text for m in messages))))
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"id": "1", "role": "user", "content": "a"},
        {"id": "2", "role": "assistant", "toolCalls": [call]},
        {"id": "3", "role": "tool", "toolCallId": "c", "content": ""},
        {"id": "4", "role": "assistant", "content": "b"},
        {"id": "5", "role": "user", "content": [{"type": "text", "text": "c"}]},
    ]
    assert said(run(site, messages)) == "a|b|c"


def test_by_default_only_a_reviewer_answers_and_the_client_sees_no_argument(serve, desk, paid):
    events = run(site := serve(desk()))
    assert of(events, "TOOL_CALL_START", "tool_call_name") == ["refund"]
    assert "hunter2" not in str(events)
    assert post(site, resume=answering(events, "approve"))[0] == 403
    look = answering(events, status="cancelled")
    assert run(site, resume=look)[-1].outcome == events[-1].outcome
    assert not paid
    site.decide(events[-1].metadata["run"], "approve")
    assert said(run(site, resume=look)).startswith("Refunded")
    assert len(paid) == 1


@pytest.mark.parametrize("payload", ["approve", True, {"approved": True}, {"decision": "approve"}])
def test_a_client_answers_where_the_app_allows_it(serve, desk, paid, payload):
    site = serve(desk(), client_may_answer=lambda question: question["tool"] == "refund")
    events, results = run(site), []
    assert events[-1].outcome.interrupts[0].message.startswith("Allow refund(")
    for _ in range(2):
        rest = run(site, resume=answering(events, payload))
        assert said(rest).startswith("Refunded")
        results += of(rest, "TOOL_CALL_RESULT", "tool_call_id")
    assert results == of(events, "TOOL_CALL_START", "tool_call_id")
    assert len(paid) == 1
    assert desk().store.audit(rest[-1].metadata["run"])[0]["by"] == "the client"


def test_it_can_allow_no_more_than_was_asked(serve, desk, paid):
    events = run(site := serve(desk(), client_may_answer=lambda question: True))
    edit = {"decision": "edit", "arguments": {"order": 1}}
    for payload in ("always", edit, {"approved": True, "editedArgs": {}}, None, "", 7):
        assert post(site, resume=answering(events, payload))[0] == 400
    assert "A person rejected" in said(run(site, resume=answering(events, None, "cancelled")))
    assert not paid


def test_nobody_answers_for_another_user_or_thread(serve, desk, paid):
    options = {"user": lambda request: request.headers["x-user"], "client_may_answer": bool}
    site, ada = serve(desk(), **options), {"x_user": "ada"}
    resume = answering(run(site, headers=ada), "approve")
    assert post(site, resume=resume, headers={"x_user": "bob"})[0] == 404
    assert post(site, resume=resume, headers=ada, thread="other")[0] == 404
    assert not paid


def test_an_open_question_takes_any_answer_and_the_next_is_asked(serve):
    site = serve(HITL(lambda task: ask_human("Which colour?")), client_may_answer=bool)
    second = run(site, resume=answering(run(site), "red"))
    assert second[-1].outcome.interrupts[0].metadata["draft"] == "red"
    assert said(run(site, resume=answering(second, {"decision": "edit", "text": "blue"}))) == "blue"


@pytest.mark.parametrize("text", ["And another", REFUND[0]["content"]])
def test_a_new_message_that_comes_with_an_answer_is_run_too(serve, desk, paid, text):
    site = serve(desk(), client_may_answer=bool)
    more = [
        {"id": "2", "role": "user", "content": text},
        {"id": "3", "role": "system", "content": "Hi"},
    ]
    events = run(site, REFUND + more, resume=answering(run(site), "approve"))
    assert text in events[-1].outcome.interrupts[0].message
    until(lambda: len(paid) == 1)


def test_a_thread_goes_on_though_its_waiting_run_is_gone(serve, desk):
    events, site = run(serve(desk())), serve(str.upper)
    assert post(site, resume=answering(events, "approve"))[0] == 404
    more = [*REFUND, {"id": "2", "role": "user", "content": "Hi"}]
    assert said(run(site, more, resume=answering(events, status="cancelled"))) == "HI"


def test_the_same_answer_again_goes_on_after_a_failure(serve):
    results = iter([0, 1])
    site = serve(
        PatternChain([HITL(), lambda task: str(1 // next(results))]), client_may_answer=bool
    )
    resume = answering(run(site), "approve")
    assert run(site, resume=resume)[-1].type == "RUN_ERROR"
    assert said(run(site, resume=resume)) == "1"


def test_calls_that_a_model_gave_one_id_are_told_apart(serve):
    def reply(messages):
        return "Done." if messages[-1].role == "tool" else ToolCall("look", {}, "call_0")

    agent = ReActAgent({"look": lambda: "Seen."}, model=ScriptedModel(reply))
    events = run(serve(Parallel([agent, agent])))
    assert len({*of(events, "TOOL_CALL_START", "tool_call_id")}) == 2


def test_a_wait_for_an_event_is_an_interrupt_too(serve):
    events = run(site := serve(lambda task: wait_for("paid")))
    assert events[-1].outcome.interrupts[0].reason == "waiting"
    assert run(site, resume=answering(events))[-1].outcome == events[-1].outcome


def test_a_failure_has_no_text_and_a_bad_body_gets_a_400(serve):
    site = serve(int)
    assert "could not answer" in (last := run(site)[-1]).message and "hunter2" not in str(last)
    ids = {"threadId": "t", "runId": "r"}
    odd = [{"role": "user", "content": {}}], [{"role": "user", "content": [{"type": "video"}]}], []
    for body in ({}, ids, *({**ids, "messages": messages} for messages in odd)):
        assert site.send("/ag-ui", body)[0] == 400
    assert site.send("/ag-ui", {**ids, "messages": []}, origin="http://other.example")[0] == 403


def test_a_snapshot_takes_back_the_repeats_that_were_cut_from_the_answer(serve):
    rambling = Reply("It is tea [1]. " + "Again and again. " * 30, cut_off=True)
    model = ScriptedModel([rambling, "It is tea [1]."])
    site = serve(RAGAgent(lambda query: ["Tea"], model=model))
    events = run(site)
    [(asked, answer)] = of(events, "MESSAGES_SNAPSHOT", "messages")
    assert (asked.id, asked.content) == ("1", "Refund hunter2")
    assert [answer.id] == of(events, "TEXT_MESSAGE_START", "message_id")
    assert answer.content == "It is tea [1]. Again and again."
    assert of(run(site, thread="other"), "MESSAGES_SNAPSHOT", "messages") == []
