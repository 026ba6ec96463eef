"""The runs in the sample stores. `python -m tests.stores.sample VERSION` writes a new sample.

A sample is never written again: every later version must open it as it is.
"""

import dataclasses
import datetime
import sys
from pathlib import Path

from brain.patterns import (
    HITL,
    Agent,
    Attachment,
    Budget,
    Loop,
    Parallel,
    PatternChain,
    RAGAgent,
    ReActAgent,
    Runner,
    once,
    tool,
    wait_for,
)
from brain.testing import ScriptedModel, ToolCall
from tests.pictures import PDF

SAMPLES = Path(__file__).parent / "samples"
RECEIPT = Attachment(PDF, name="receipt.pdf")  # since format 2


@dataclasses.dataclass
class Refund:
    amount: int


class Crash(BaseException):
    pass


def reply(messages):
    if "tools" in messages[0].text and messages[-1].role == "user":
        return [ToolCall("pay", {"amount": 5}), ToolCall("pay", {"amount": 50})]
    return '{"amount": 5}'


def stamp(task):
    return f"{task} {once(datetime.date, 2026, 12, 1)} 😀"


def broken(task):
    raise KeyError("order")


def runners(store, paid, crash=False):
    """A Runner for each run in the sample, by its id."""

    def pay(amount: int):
        if crash and amount == 7:
            raise Crash
        paid.append(amount)
        return "paid"

    def permit(name, arguments):
        return "ask" if arguments["amount"] > 10 else "allow"

    first = Parallel([RAGAgent(lambda query: ["Refunds take 3 days."]), broken], min_ok=1)
    whole = PatternChain([first, stamp, HITL(), ReActAgent([pay]), Agent(output=Refund)])
    options = {"model": ScriptedModel(reply, usd=0.25), "store": store, "permit": permit}
    return {
        "done": Runner(whole, **options),
        "waiting": Runner(whole, **options),
        "crashed": Runner(tool(pay), **options),
        "stopped": Runner(
            Loop(Agent(), lambda text, round: False),
            budget=Budget(model_calls=2 if crash else 5),
            **options,
        ),
    }


def pay_later(task):
    return f"{task} {wait_for('paid', timeout=1e10)}"


def background(store):
    """The Runner of the runs `queued` and `woken`, which are in samples since format 4."""
    tree = PatternChain([pay_later, HITL(), pay_later])
    return Runner(tree, store=store, name="orders", tags={"user": "ada"})


def dismiss_a_failure(path):
    """The run `dismissed`, which is in samples since format 5."""
    from starlette.testclient import TestClient

    from brain.serving import app

    (failing := Runner(int, store=path)).run("x", run_id="dismissed")
    http = TestClient(app(failing, reviewer_token="boss"), "http://localhost")
    body, headers = {"by": "admin", "text": "By hand."}, {"Authorization": "Bearer boss"}
    http.post("/runs/dismissed/dismiss", json=body, headers=headers).raise_for_status()
    failing.store.close()


def write(path):
    orders = background(path)
    orders.send(orders.start("x", run_id="woken"), "paid", 1)
    orders.work(until_idle=True)
    orders.answer("woken", {orders.store.load("woken").waiting_for["id"]: "approve"}, by="admin")
    orders.send("woken", "paid", Refund(2))
    orders.start("y", run_id="queued")
    orders.store.close()
    dismiss_a_failure(path)
    made = runners(path, [], crash=True)
    for run_id in ("done", "waiting"):
        made[run_id].run(["Refund order 7, please", RECEIPT], run_id=run_id)
        made[run_id].resume(run_id, "approve", by="admin")
    made["done"].resume("done", "approve", by="admin")
    made["stopped"].run("Go", run_id="stopped")
    try:
        made["crashed"].run("7", run_id="crashed")
    except Crash:
        return


if __name__ == "__main__":
    from tests.stores.sample import write as imported_write

    target = SAMPLES / f"runs-{sys.argv[1]}.db"
    assert not target.exists(), "a released sample must stay as it is"
    imported_write(target)
