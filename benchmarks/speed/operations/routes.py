"""The routes of a served pattern. `interfaces` times those that begin a run."""

import hashlib
import json
import uuid
from pathlib import Path

from brain.patterns import HITL, Attachment, PatternChain

from ..interfaces import chat, response
from ..sampling import check
from ..site import served
from .cases import Change, agent, case, has_status, stored, tree, waiting


@case("Chat Completions with a history", "earlier turns", 2, 500)
def history(turns):
    messages = []
    with served(stored(0)) as send:

        def ask():
            messages.append({"role": "user", "content": f"Turn {len(messages)}"})
            reply = json.loads(send("/v1/chat/completions", chat("") | {"messages": messages}))
            messages.append({"role": "assistant", "content": "Yes [1]."})
            return reply["choices"][0]["message"]["content"] == "Yes [1]."

        for _ in range(turns):
            ask()
        yield ask


def page(path, sign, make):
    def work(size):
        with served(make(size)) as send:
            yield lambda: sign in send(path)

    return work


def one_among(runs):
    """Waiting runs, of which a search finds only the one that it reads last."""
    waiting(0).run("The oldest")
    return waiting(runs - 1)


def one_run(calls):
    return stored(1, tree(calls))


for name, path, sign, make, *sizes in [
    ("/", "/", "<script>", waiting, "waiting runs", 10, 1000),
    ("/v1/models", "/v1/models", '"id": "brain"', waiting, "waiting runs", 10, 1000),
    ("/v1/models/ID", "/v1/models/a", '"id": "a"', waiting, "waiting runs", 10, 1000),
    ("/runs", "/runs", "Task", waiting, "waiting runs", 10, 1000),
    # More runs than the server keeps descriptions of, so that the figure is not only its cache's.
    ("/runs?search", "/runs?search=oldest", "The oldest", one_among, "waiting runs", 10, 2000),
    ("/runs/ID", "/runs/0", "Yes", one_run, "calls", 4, 1000),
    ("/runs/ID?view", "/runs/0?view=", '"answer": "## Agent', one_run, "calls", 4, 1000),
]:
    case(f"`GET {name}`", *sizes)(page(path, sign, make))


@case("`GET /files/SHA256`", "kB", 1, 10_000)
def file(kilobytes):
    text = "%PDF-1.4\n".ljust(1000 * kilobytes, "x") + "\n%%EOF"
    runner, data = stored(0, lambda task: "Read."), text.encode()
    runner.run(["Read this.", Attachment(data, name="a.pdf")])
    path = f"/files/{hashlib.sha256(data).hexdigest()}"
    with served(runner) as send:
        yield lambda: send(path) == text


def ends_in_question(calls):
    return stored(0, PatternChain([tree(calls), HITL(agent())]))


@case("`POST /runs/ID/answers`", "calls", 4, 1000)
def answer(calls):
    runner = ends_in_question(calls)
    with served(runner) as send:

        def approve(run):
            body = {"answers": {run.pending[0]["id"]: "approve"}}
            return '"status": "done"' in send(f"/runs/{run.run_id}/answers", body)

        yield Change(
            lambda: runner.run("Go"), approve, lambda run: has_status(runner, run.run_id, "done")
        )


def fail_in_outage(text):
    if Path("outage").exists():
        raise ConnectionError("The service is down.")
    return text


@case("the same, to retry a failed run", "calls", 4, 1000)
def retry(calls):
    runner = stored(0, PatternChain([tree(calls), fail_in_outage]))

    def fail():
        Path("outage").touch()
        id = runner.run("Go").run_id
        Path("outage").unlink()
        check(has_status(runner, id, "failed"), True)
        return id

    with served(runner) as send:
        yield Change(
            fail,
            lambda id: '"status": "done"' in send(f"/runs/{id}/answers", {"retry_failed": True}),
            lambda id: has_status(runner, id, "done"),
        )


@case("`POST /runs/ID/dismiss`", "calls", 4, 1000)
def dismiss(calls):
    runner = ends_in_question(calls)
    with served(runner) as send:
        yield Change(
            lambda: runner.run("Go").run_id,
            lambda id: '"action": "dismiss"' in send(f"/runs/{id}/dismiss", {"by": "a"}),
            lambda id: has_status(runner, id, "cancelled"),
        )


def retrieve(query, sign):
    def work(calls):
        with served(stored(0, tree(calls))) as send:
            id = json.loads(send("/v1/responses", response("Go")))["id"]
            yield lambda: sign in send(f"/v1/responses/{id}{query}")

    return work


case("`GET /v1/responses/ID`", "calls", 4, 1000)(retrieve("", '"text": "## Agent'))
case("`GET /v1/responses/ID?stream`", "calls", 4, 1000)(
    retrieve("?stream=true", "response.completed")
)


@case("`POST /v1/responses/ID/cancel`", "calls", 4, 1000)
def cancel(calls):
    runner = ends_in_question(calls)
    with served(runner) as send:

        def begin():
            id = json.loads(send("/v1/responses", response(str(uuid.uuid4()))))["id"]
            check(has_status(runner, id, "suspended"), True)
            return id

        yield Change(
            begin,
            lambda id: '"status": "cancelled"' in send(f"/v1/responses/{id}/cancel", {}),
            lambda id: has_status(runner, id, "cancelled"),
        )
