"""Damaged requests to every route, sent to the app in process. None gives status 500."""

import base64
import io
import json
import os
import re
from urllib.parse import quote

import atheris
from harness import damaged, fuzz, spliced
from PIL import Image
from starlette.testclient import TestClient

with atheris.instrument_imports(include=["brain.serving"]):
    from brain.patterns import HITL, Agent
    from brain.serving import app
    from brain.testing import ScriptedModel

Image.new("L", (1, 1)).save(PNG := io.BytesIO(), "png")
URLS = (
    f"data:image/png;base64,{base64.b64encode(PNG.getvalue()).decode()}",
    "http://127.0.0.1/a.png",
)
PARTS = [{"type": "image_url", "image_url": {"url": url}} for url in URLS]
HELLO = {"role": "user", "content": "Hello"}
CHAT = {
    "model": "brain",
    "messages": [
        {"role": "system", "content": "Be brief."},
        HELLO,
        {"role": "assistant", "content": "Hello", "tool_calls": None},
        {"role": "user", "content": [{"type": "text", "text": "What is it?"}, *PARTS]},
    ],
    "stream": True,
    "stream_options": {"include_usage": True},
    "user": "ada",
    "temperature": 0,
    "response_format": {"type": "text"},
}
INPUT = [{"type": "input_image", "image_url": url} for url in URLS]
RESPONSE = {
    "model": "brain",
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
        {"type": "reasoning", "id": "rs_1"},
        {"role": "user", "content": [{"type": "input_text", "text": "What is it?"}, *INPUT]},
    ],
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
}
PICTURE = {"type": "image", "source": {"type": "data", "value": URLS[0].partition(",")[2]}}
DECISIONS = ["approve", True, *({"decision": word, "text": "a"} for word in ("edit", "reject"))]
pattern = HITL(Agent(model=ScriptedModel(lambda messages: "A dot.")))
served = app(pattern, reviewer_token="boss", client_may_answer=bool)
HEADERS = {"content-type": "application/json", "authorization": "Bearer boss"}
client = TestClient(served, "http://127.0.0.1", headers=HEADERS, client=("127.0.0.1", 1))


def post(path, body):
    """With a new key, since an equal request would be refused while the first one waits."""
    return client.post(path, content=body, headers={"idempotency-key": os.urandom(8).hex()})


def spoilt(body, source):
    text = damaged(json.dumps(body), source).encode()
    return spliced(text, source) if source.ConsumeIntInRange(0, 9) == 9 else text


def chat(source):
    return post("/v1/chat/completions", spoilt({**CHAT, "stream": source.ConsumeBool()}, source))


def respond(source):
    first = post("/v1/responses", json.dumps({"input": "Hello"})).json()
    body = {**RESPONSE, "previous_response_id": first["id"], "stream": source.ConsumeBool()}
    body["input"] = [{"type": "item_reference", "id": first["output"][0]["id"]}, *body["input"]]
    body["background"] = not body["stream"]
    text = spoilt(body, source)
    if re.search(rb'"stream":\s*true', text):  # in the background it would stay open, as this waits
        text = text.replace(b'"background"', b'"store"')
    return post("/v1/responses", text)


def retrieve(source):
    id = post("/v1/responses", json.dumps({"input": "Hello"})).json()["id"]
    text = source.ConsumeUnicodeNoSurrogates(20)
    if source.ConsumeBool():
        return client.post(f"/v1/responses/{id}{quote(text)}/cancel")
    return client.get(f"/v1/responses/{id}", params={"stream": "true", "starting_after": text})


def ag_ui(source):
    body = {"threadId": "t", "runId": "r", "messages": [{"role": "user", "content": [PICTURE]}]}
    last = json.loads(post("/ag-ui", json.dumps(body)).text.rpartition("data: ")[2])
    answer = {"status": "resolved", "payload": source.PickValueInList(DECISIONS)}
    resume = [{"interruptId": last["outcome"]["interrupts"][0]["id"], **answer}]
    return post("/ag-ui", spoilt({**body, "resume": resume * source.ConsumeBool()}, source))


def answer(source):
    run = "/runs/" + post("/v1/chat/completions", json.dumps({"messages": [HELLO]})).json()["id"]
    [question] = client.get(run).json()["pending"]
    answers = {
        "answers": {question["id"]: source.PickValueInList(DECISIONS)},
        "retry_failed": False,
    }
    action, body = source.PickValueInList([("answers", answers), ("dismiss", {"text": "a"})])
    response = post(f"{run}/{action}?view", spoilt({**body, "by": "ada"}, source))
    for path in (run, f"{run}?view", "/runs?limit=1"):
        assert client.get(path).status_code == 200, "the run can no longer be read"
    return response


def query(source):
    names = ["status", "needs", "order", "before", "after", "limit", "tag.a", "tag.", "search"]
    name, text = source.PickValueInList(names), source.ConsumeUnicodeNoSurrogates(40)
    if source.ConsumeIntInRange(0, 9) == 9:
        return client.get(f"/files/{quote(text)}")
    return client.get("/runs", params={"tag.none": "a", name: text})


def target(data):
    source = atheris.FuzzedDataProvider(data)
    response = source.PickValueInList([chat, respond, retrieve, ag_ui, answer, query])(source)
    has_failed = '"server_error"' in response.text or "RUN_ERROR" in response.text
    assert response.status_code < 500 and not has_failed, response.text


if __name__ == "__main__":
    with client:
        fuzz(target, [bytes(range(start, start + 16)) for start in range(100)])
