"""A refund that one process drafts and pauses, and another finishes once a person has decided.

    python examples/refund.py request ticket-7 "My kettle arrived broken"
    python examples/refund.py list
    python examples/refund.py approve ticket-7 QUESTION_ID

The draft is written by the model in BRAIN_MODEL, or else by the embedded one.
"""

import getpass
import sys

from brain.patterns import HITL, Agent, PatternChain, Runner, current_run, tool
from brain.stores import open_store

STORE = "refunds.db"


@tool
def send_refund(message: str) -> str:
    """Pay the customer back. A real payment service would be given the key."""
    with open("payments.log", "a", encoding="utf-8") as log:
        print(current_run().idempotency_key, repr(message), file=log)
    return f"Refunded, with the message: {message}"


draft = Agent("You work in support. In one sentence, tell the customer that they get a refund.")
refunds = Runner(PatternChain([HITL(draft, question="Refund?"), send_refund]), store=STORE)

match sys.argv[1:]:
    case ["request", ticket, complaint]:
        print(refunds.run(complaint, run_id=ticket))
    case ["list"]:
        for run in open_store(STORE).runs("suspended"):
            for question in run.pending:
                print(run.id, question["id"], question["question"], repr(question["draft"]))
    case ["approve" | "reject" | "retry" as decision, ticket, question_id]:
        print(refunds.resume(ticket, answers={question_id: decision}, by=getpass.getuser()))
    case _:
        sys.exit(__doc__)
