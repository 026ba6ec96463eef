"""What mypy and pyright make of a user's code."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# Each line that is marked as a mistake must be reported, and no other.
PROGRAM = """
from dataclasses import dataclass
from typing import Any, Literal, assert_type

from brain.patterns import (
    HITL, Agent, Attachment, BasePattern, Debate, Guard, Loop, Map, PatternChain, PatternResult,
    PatternRouter, RAGAgent, ReActAgent, Retry, Runner, Vote, ask_model, replace,
    CodeAgent, Supervisor,
)

@dataclass
class Invoice:
    total: int

class Mine(BasePattern):
    def run(self, task: str, **kwargs: Any) -> PatternResult:
        return PatternResult(task)

class Polite(Agent):
    def run(self, task: str, **kwargs: Any) -> PatternResult:
        return super().run(task + ", please")

class Counter(BasePattern):
    def run(self, task: str, **kwargs: Any) -> PatternResult[int]:
        return PatternResult(task, value=task)  # mistake

def total(invoice: Invoice) -> int: return invoice.total
def size(invoice: Invoice) -> str: return "large"
def enough(invoice: Invoice, round: int) -> bool: return True
def parts(invoice: Invoice) -> list[Invoice]: return [invoice]
def added(totals: list[int]) -> int: return sum(totals)

agent = Agent(output=Invoice)
runner = Runner(Retry(Guard(HITL(agent))))
assert_type(agent.run("t").value, Invoice)
assert_type(Agent(output=list[Invoice]).run("t").value, list[Invoice])
assert_type(ReActAgent([total], output=Invoice).run("t").raise_for_error().value, Invoice)
assert_type(RAGAgent(size, output=Invoice).run("t").value, Invoice)
assert_type(RAGAgent(size).run("t").value, Any)
assert_type(runner.run("t").value, Invoice)
assert_type(runner.resume("id", "approve").value, Invoice)
assert_type(HITL(agent).resume(agent.run("t"), "approve").value, Invoice)
assert_type(replace(runner, {}).run("t").value, Invoice)
assert_type(ask_model("t", output=Invoice).value, Invoice)
assert_type(Retry(Counter()).run("t").value, int)
assert_type(Agent().run("t").value, Any)
assert_type(ask_model("t").value, Any)
assert_type(PatternResult("t").value, Any)
assert_type(Runner(Mine()).run("t").value, Any)
assert_type(Retry(total).run("t").value, Any)
assert_type(HITL().run("t").value, Any)
assert_type(Polite(output=Invoice).run("t").value, Any)
label: str = Agent(output=Literal["a", "b"]).run("t").value
either: Invoice | None = Agent(output=Invoice | None).run("t").value
data: dict[str, int] = ask_model("t", output={"type": "object"}).value
bare: PatternResult = agent.run(Invoice(1))
runner.run(["text", Attachment("a.png")])
PatternChain([agent, total, Map(total, parts, added)]).run(Invoice(1))
PatternRouter({"large": agent}, size).run([Invoice(1)])
Loop(agent, until=enough), Vote(agent, key=total, score=total), Debate([agent, agent], key=total)

async def later() -> None:
    assert_type((await runner.arun(Invoice(1))).value, Invoice)
    assert_type((await Mine().arun("t")).value, Any)
    print((await agent.arun("t")).value.totl)  # mistake

print(agent.run("t").value.totl)  # mistake
print(runner.resume("id").value.total + "1")  # mistake
print(ask_model("t", output=Invoice).value.totl)  # mistake
total(Agent(output=list[Invoice]).run("t").value)  # mistake
text: PatternResult[str] = runner.run("t")  # mistake
Retry(Invoice(1))  # mistake
Loop(agent, None, 3)  # mistake
Loop(agent, max_iteration=3)  # mistake
Loop(agent, name="again", model="local").body = [agent, "writer"]
Loop(agent).max_iterations = "3"  # mistake
Agent(output=3)  # mistake
assert_type(Supervisor({"a": agent}, output=Invoice, max_steps=2).run("t").value, Invoice)
assert_type(CodeAgent([total], output=Invoice).run("t").value, Invoice)
Loop(agent, until=total)  # mistake
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_values_have_their_types_and_each_mistake_is_caught(checker, tmp_path):
    pytest.importorskip(checker)
    program, config = tmp_path / "program.py", tmp_path / "pyrightconfig.json"
    program.write_text(PROGRAM)
    config.write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    options = {
        "mypy": ["--strict"],
        "pyright": ["--outputjson", "--pythonpath", sys.executable, "--project", config],
    }
    files = [program, ROOT / "examples/typed.py"]
    command = [sys.executable, "-m", checker, *options[checker], *files]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    if checker == "mypy":
        found = {(Path(f).name, int(n)) for f, n in re.findall(r"(?m)^(.+):(\d+): error", said)}
    else:  # asked for JSON, it does not look online for a newer release
        errors = [e for e in json.loads(said)["generalDiagnostics"] if e["severity"] == "error"]
        found = {(Path(e["file"]).name, e["range"]["start"]["line"] + 1) for e in errors}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {(program.name, n) for n, line in lines if line.endswith("# mistake")}, said
