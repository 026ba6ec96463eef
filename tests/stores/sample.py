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


def write(path):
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
