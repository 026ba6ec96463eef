"""No log line holds a task, an answer or a model's text."""

import dataclasses
import logging

import pytest

from brain import patterns as p
from brain.errors import ModelError
from brain.testing import ScriptedModel, ToolCall

TASK = "My card is hunter2"


def quoting(*given):
    raise ValueError(given)


def by_amount(amount: int):
    return "a"


@dataclasses.dataclass
class Gatherer:
    events: list

    def __call__(self, event):
        self.events.append(event)
        raise ValueError(event)


def calling(permit):
    model = ScriptedModel([ToolCall("pay", {"text": TASK}), "Done"])

    def pay(text: str): ...

    return p.Runner(p.ReActAgent([pay], model=model), permit=permit)


def unstorable(task):
    return p.PatternResult(task, metadata={task: object(), "by_word": {"hunter2": object()}})


WARNED_OF = {
    "route_fn": lambda: p.PatternRouter({"a": str.upper}, quoting, "a"),
    "transform_fn": lambda: p.PatternChain([str.strip, str.strip], transform_fn=quoting),
    "a listener": lambda: p.Runner(str.strip, on_event=Gatherer([])),
    "a permit that raises": lambda: calling(quoting),
    "a permit's verdict": lambda: calling(lambda name, arguments: arguments),
    "a judge": lambda: p.ReflexionAgent(model=ScriptedModel(["Paris", ModelError(TASK)])),
    "a call that is mentioned": lambda: p.ReActAgent(
        [by_amount], model=ScriptedModel(["- Action: hunter2\n- Action Input: {}"])
    ),
    "a value that cannot be stored": lambda: p.Runner(unstorable, store="runs.db"),
}


@pytest.mark.parametrize("name", WARNED_OF)
def test_a_warning_quotes_no_text(name, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG, "brain")
    WARNED_OF[name]().run(TASK)
    assert "WARNING" in caplog.text
    assert "hunter2" not in str([vars(record) for record in caplog.records])


def test_a_task_that_does_not_fit_a_hint_is_not_logged(caplog):
    caplog.set_level(logging.DEBUG, "brain")
    assert not p.PatternRouter({"a": str.upper}, by_amount, "a").run(TASK).ok
    assert caplog.records and "hunter2" not in str([vars(record) for record in caplog.records])


def test_an_exception_is_logged_by_its_type_and_origin(caplog):
    WARNED_OF["route_fn"]().run(TASK)
    assert f"ValueError in {__name__}, line " in caplog.text
