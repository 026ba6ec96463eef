"""Damaged chat requests, answers and queries, sent to the app in process. None gives status 500."""

import base64
import io
import json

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
DECISIONS = ["approve", True, *({"decision": word, "text": "a"} for word in ("edit", "reject"))]
served = app(HITL(Agent(model=ScriptedModel(lambda messages: "A dot."))))
HEADERS = {"content-type": "application/json"}
client = TestClient(served, "http://127.0.0.1", headers=HEADERS, client=("127.0.0.1", 1))


def chat(source):
    body = damaged(json.dumps({**CHAT, "stream": source.ConsumeBool()}), source).encode()
    body = spliced(body, source) if source.ConsumeIntInRange(0, 9) == 9 else body
    return client.post("/v1/chat/completions", content=body)


def answer(source):
    run = "/runs/" + client.post("/v1/chat/completions", json={"messages": [HELLO]}).json()["id"]
    [question] = client.get(run).json()["pending"]
    body = {"answers": {question["id"]: source.PickValueInList(DECISIONS)}, "by": "ada"}
    response = client.post(f"{run}/answers?view", content=damaged(json.dumps(body), source))
    assert client.get(run).status_code == 200, "the run can no longer be read"
    return response


def query(source):
    name = source.PickValueInList(["status", "before", "limit", "tag.a", "tag."])
    return client.get("/runs", params={name: source.ConsumeUnicodeNoSurrogates(40)})


def target(data):
    source = atheris.FuzzedDataProvider(data)
    response = source.PickValueInList([chat, chat, answer, query])(source)
    assert response.status_code < 500 and '"server_error"' not in response.text, response.text


if __name__ == "__main__":
    with client:
        fuzz(target, [bytes(range(start, start + 16)) for start in range(100)])
