"""Orders that go on by themselves: a webhook, a payment callback, and an approval with a default.

uvicorn orders:app          # returns at once
brain work orders.py:orders # does the work; start as many as you like
"""

import os

from fastapi import FastAPI

from brain.patterns import BasePattern, PatternResult, Runner, ask_human, tool, wait_for

DAY = 24 * 60 * 60


@tool
def charge(order: str) -> str:
    """The payment provider calls /paid later."""
    print(f"Charged {order}", flush=True)
    return f"the invoice for {order}"


def nudge(question: dict) -> None:
    print(f"Order {question['run_id']} still needs a decision", flush=True)


class Order(BasePattern):
    def run(self, task, **kwargs):
        invoice = charge(task)
        payment = wait_for("paid", timeout=3 * DAY, default=None)
        if payment is None:
            return PatternResult(ok=False, error=f"Nobody has paid {invoice}.")
        timing = {"expires": 3 * DAY, "default": "approve", "remind": (DAY, nudge)}
        verdict = ask_human("Ship it?", [invoice, payment], choices=["approve", "hold"], **timing)
        return PatternResult("shipped" if verdict["decision"] == "approve" else "held")


orders = Runner(Order(), store=os.environ.get("ORDERS_STORE", "orders.db"), name="orders")
app = FastAPI()  # put your own authentication in front of these routes


@app.post("/orders/{id}", status_code=202)
def place(id: str) -> str:
    return orders.start(f"order {id}", run_id=id)


@app.post("/orders/{id}/paid", status_code=202)
def paid(id: str, payment: dict) -> None:
    orders.send(id, "paid", payment)


@app.post("/orders/{id}/decisions", status_code=202)
def decide(id: str, answers: dict[str, str], by: str) -> None:
    orders.answer(id, answers, by=by)
