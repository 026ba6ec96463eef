import dataclasses
import enum
from typing import Literal, TypedDict

import attrs
import pydantic
import pytest

from brain.errors import CutOffError
from brain.patterns import Agent, Reply
from brain.testing import ScriptedModel


@attrs.define
class AttrsCity:
    name: str
    size: int


@dataclasses.dataclass
class DataCity:
    name: str
    size: int


class DictCity(TypedDict):
    name: str
    size: int


class ModelCity(pydantic.BaseModel):
    name: str
    size: int


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


CITY = '{"name": "Bern", "size": "3"}'


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        *(
            (cls, f"Sure!\n```json\n{CITY}\n```", cls(name="Bern", size=3))
            for cls in (AttrsCity, DataCity, DictCity, ModelCity)
        ),
        (list[ModelCity], f"[{CITY}]", [ModelCity(name="Bern", size=3)]),
        (list[int], '{"value": [1, 2]}', [1, 2]),
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (Literal["yes", "no"], "Yes.", "yes"),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (Mood, '"sad"', Mood.SAD),
        (int, "42", 42),
        (bool, "true", True),
        (str, "See [1].", "See [1]."),
    ],
)
def test_output_comes_back_as_its_type(output, reply, value):
    model = ScriptedModel([reply])
    assert Agent(output=output, model=model).run("x").value == value
    assert model.calls[0].output["type"] == "object"


def test_a_typed_answer_is_passed_on_without_its_wrapping():
    agent = Agent(output=Literal["a", "b"], model=ScriptedModel(['{"value": "b"}']))
    assert agent.run("x").answer == "b"


def test_an_invalid_reply_goes_back_with_its_error_twice_at_most():
    model = ScriptedModel(['{"name": "Bern"}', "Hm.", CITY])
    assert Agent(output=DataCity, model=model).run("x").value == DataCity("Bern", 3)
    assert "size" in model.calls[1][-1].text
    result = Agent(output=DataCity, model=ScriptedModel(lambda messages: "Hm.")).run("x")
    assert (result.ok, result.usage.model_calls) == (False, 3)


def test_a_models_failure_is_a_failed_result():
    result = Agent(model=ScriptedModel([OSError("down")])).run("x")
    assert (result.ok, result.error, type(result.exception)) == (False, "down", OSError)


def test_half_a_reply_is_no_answer():
    result = Agent(model=ScriptedModel([Reply("The answer is not", cut_off=True)])).run("x")
    assert (result.ok, type(result.exception)) == (False, CutOffError)
    assert result.steps[0].text == "The answer is not"
