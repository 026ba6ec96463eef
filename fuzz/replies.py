"""Any text as a model's reply, through the five parsers and the readers of calls and code."""

import contextlib
import json

import atheris
from harness import ROOT, fuzz

with atheris.instrument_imports(include=["brain.parsing", "brain.patterns"]):
    from brain.parsing import parse_approval, parse_choice, parse_json, parse_plan, parse_score
    from brain.patterns import ReActAgent
    from brain.patterns._agents.code_agent import _BLOCK
    from brain.testing import ScriptedModel

OPTIONS = ["billing", "tech", "tech_support", "c++", "1", "a", "no"]
ACTIONS = [
    'Thought: add\nAction: add\nAction Input: {"a": 1, "b": 2}\nObservation: 3',
    "Action: add(a=1, b={2: [(3,), -4j, b'x', ...]})",
    '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>',
    '```json\n{"function": {"name": "add", "arguments": "{}"}}\n```\nFinal Answer: 3',
    "First:\n  ````python\r\n  print('```')\r\n  ````\nThen:\n```py\nadd(1)",
]


def add(a: int, b: list | dict | None = None) -> int:
    return a


def target(data):
    text = data.decode(errors="surrogateescape")
    with contextlib.suppress(ValueError):
        parse_json(text)
    assert 0 <= parse_score(text) <= 1
    assert parse_choice(text, OPTIONS) in (*OPTIONS, None)
    assert all(isinstance(step, str) and step for step in parse_plan(text))
    assert parse_approval(text) in (True, False)
    assert "```" in text or not _BLOCK.search(text), "prose would be run"
    result = ReActAgent([add], model=ScriptedModel([text, "Done."])).run("Add")
    assert result.ok, result.error


if __name__ == "__main__":
    rows = (ROOT / "tests/parsing/replies.jsonl").read_bytes().splitlines()
    fuzz(target, [*ACTIONS, *(json.loads(row)["text"] for row in rows)])
