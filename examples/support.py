"""A support service: a router, documents, screenshots, approved refunds and a budget per tenant.

    brain serve examples/support.py:support --context examples/support.py:tenant

Chat with any OpenAI client at http://127.0.0.1:8000/v1, with a header such as `X-Tenant: acme`,
and approve refunds at the printed link. The model is BRAIN_MODEL, or else the embedded one.
"""

from starlette.requests import Request

from brain.patterns import (
    Agent,
    Budget,
    Chat,
    Index,
    PatternRouter,
    RAGAgent,
    ReActAgent,
    Runner,
    classify,
    current_run,
    tool,
)

handbook = Index()
handbook.add("Orders ship within two working days.")
handbook.add("You can return an item for 30 days.")


@tool(approval=True)
def refund(order: str, amount: float) -> str:
    """Pay a customer back for an order."""
    run = current_run()
    with open("payments.log", "a", encoding="utf-8") as log:  # a payment service takes the key
        print(run.idempotency_key, repr(run.context), repr(order), amount, file=log)
    return f"Refunded {amount:.2f} for order {order}."


def tenant(request: Request) -> str:
    """Whose run this is. A real service would look it up from a login, and not trust a header."""
    if request.state.run is not None:  # a stored run goes on, in another process
        return request.state.run.tags["tenant"]
    return request.headers.get("x-tenant", "public")


desks = {
    "questions": RAGAgent(handbook),
    "refunds": ReActAgent([refund], instructions="Refund broken orders. Ask for what you lack."),
    "errors": Agent("Say what the customer's screenshot shows, and how to fix it."),
}
labels = {
    "questions": "A question about shipping or returns.",
    "refunds": "The customer wants money back.",
    "errors": "Something fails on the website.",
}
support = Runner(
    Chat(PatternRouter(desks, classify(labels))),
    store="runs.db",
    budget=lambda tenant: Budget(tokens=200_000, key=tenant or "public", per="day"),
    tags=lambda tenant: {"tenant": tenant or "public"},
)
