"""Any template for a DataFrame, and damaged history and examples. A refusal is a ConfigError."""

import contextlib
import json

import atheris
import pandas as pd
from harness import damaged, fuzz

PARSERS = ["brain.evals._batch.run", "brain.patterns._chat", "brain.patterns._examples"]
with atheris.instrument_imports(include=PARSERS):
    from brain.errors import ConfigError
    from brain.evals._batch.run import tasks_in
    from brain.patterns import Agent, Chat
    from brain.testing import ScriptedModel

TABLE = pd.DataFrame([["Tea", 1.5, "{a}", 1], [None] * 4], columns=["a", 0, "b's", 0])
HISTORY = [{"role": role, "content": "Tea"} for role in ("user", "assistant")]
SOUND = json.dumps({"history": HISTORY, "examples": [["a", 1], {"task": "b", "expected": ["c"]}]})


def target(data):
    with contextlib.suppress(ConfigError):
        assert len(tasks_in(TABLE, data.decode(errors="surrogateescape"))) == len(TABLE)
    try:
        given = dict(json.loads(damaged(SOUND, atheris.FuzzedDataProvider(data))))
    except (ValueError, TypeError, RecursionError):
        return
    with contextlib.suppress(ConfigError):
        agent = Agent(examples=given.get("examples"), model=ScriptedModel(["Gin"]))
        result = Chat(agent).run("Tea?", history=given.get("history"))
        assert result.ok, result.error


if __name__ == "__main__":
    fuzz(target, ["Is {a} {b's}?", '{{a}} {"a": 1}', "{0} {c}"])
