import pytest

from brain.patterns import ReActAgent, Runner, current_run, tool
from brain.testing import ScriptedModel, ToolCall
from tests.browser import chromium  # noqa: F401
from tests.serving.servers import serve  # noqa: F401


@pytest.fixture
def paid():
    return []


@pytest.fixture
def desk(tmp_path, paid):
    """Makes Runners on one store, whose refund needs approval."""

    @tool(approval=True)
    def refund(order: int, note: str) -> str:
        paid.append((order, current_run().context))
        return f"Refunded {order}."

    def reply(messages):
        last = messages[-1]
        call = ToolCall("refund", {"order": 2**60 + 1, "note": last.text})
        return last.text if last.role == "tool" else call

    agent = ReActAgent([refund], model=ScriptedModel(reply))
    return lambda **options: Runner(agent, **{"store": tmp_path / "runs.db", **options})


@pytest.fixture
def page(chromium):  # noqa: F811
    """It fails its test by a script's error, a breach of the policy, or a request elsewhere."""
    page, faults = chromium.new_page(viewport={"width": 1280, "height": 800}), []
    page.set_default_timeout(15_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
    page.route(
        lambda url: not url.startswith("http://127.0.0.1:"),
        lambda route: (faults.append(route.request.url), route.abort()),
    )
    yield page
    ran = page.evaluate("window.ran")
    page.close()
    assert not faults
    assert not ran
