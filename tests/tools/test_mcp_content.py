"""Attachments and structured content, from `brain mcp` to `MCP`."""

from pathlib import Path

import pytest

from brain.patterns import HITL, Agent, Attachment, PatternChain, ReActAgent, Runner, ToolCall
from brain.testing import ScriptedModel
from brain.tools import MCP
from tests.pictures import PDF, image, wav
from tests.tools.mcp_parts import BRAIN

FILES = (Attachment(image()), Attachment(wav()), Attachment(PDF, name="a.pdf"))
APP = """
from pathlib import Path

from brain.patterns import Attachment, PatternResult


def desk(task):
    if task != "files":
        return PatternResult(task, value={"rows": [1, 2]})
    files = [Attachment(Path(name).read_bytes()) for name in "01"]
    link = Attachment("https://example.com/b.png")
    return ["Here", *files, Attachment("2", name="a.pdf"), link]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    (folder / "app.py").write_text(APP)
    for number, file in enumerate(FILES):
        (folder / str(number)).write_bytes(file.data)
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}  # this checkout, whichever is installed
    with MCP([*BRAIN, "mcp", "app.py:desk"], cwd=folder, env=env) as server:
        yield server


def test_an_agent_sees_the_images_audio_and_pdfs_of_a_tool(server):
    model = ScriptedModel([ToolCall("desk", {"task": "files"}), "Seen."])
    ReActAgent(server.tools, model=model).run("Look")
    told = model.calls[-1][-1]
    assert told.attachments == FILES
    assert told.text.count("attached]") == 3
    assert "[link to b.png at https://example.com/b.png]" in told.text


@pytest.mark.parametrize("called", ["as a pattern", "by invoke"])
def test_they_reach_the_next_step_across_a_pause(server, tmp_path, called):
    model = ScriptedModel(["Seen."])
    first = (
        server.pattern("desk")
        if called == "as a pattern"
        else lambda t: server.tools[0].invoke({"task": t})
    )
    runner = Runner(PatternChain([first, HITL(), Agent(model=model)]), store=tmp_path / "runs.db")
    paused = runner.run("files")
    assert runner.resume(paused.run_id, "approve").answer == "Seen."
    assert model.calls[0][-1].attachments == FILES


def test_structured_content_goes_beside_a_summary_but_is_not_said_twice(server):
    [desk] = server.tools
    assert desk(task="Two rows.") == 'Two rows.\n{"rows": [1, 2]}'
    assert desk(task='{ "rows": [1,2] }') == '{ "rows": [1,2] }'
