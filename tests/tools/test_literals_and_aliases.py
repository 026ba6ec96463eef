"""A `Literal` of any JSON values, and pydantic classes whose keys differ from their fields."""

import dataclasses
import enum
import json
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import AliasChoices, AliasGenerator, AliasPath, BaseModel, Field, RootModel
from pydantic.alias_generators import to_camel, to_pascal
from typing_extensions import TypedDict

from brain.errors import ToolError
from brain.evals import Case, evaluate
from brain.patterns import HITL, Agent, CodeAgent, PatternChain, ReActAgent, Runner, tool
from brain.testing import ScriptedModel
from tests.tools.test_types import Account, as_parameter, everywhere, record, taking

Score = Literal[0.0, 0.5, 1.0]
Side = enum.Enum("Side", {"LEFT": "left"})


@everywhere
@pytest.mark.parametrize(
    ("hint", "data", "value"),
    [
        (Score, 0.5, 0.5),
        (Score, 0, 0.0),
        (Score, "1", 1.0),
        (Score | None, None, None),
        (Score | Literal["n/a"], "n/a", "n/a"),
        (Annotated[Score, "How good"], 1, 1.0),
        (list[Score], [1, 0.5], [1.0, 0.5]),
        (Literal[True, False], False, False),
        (Literal[True, "maybe"], "true", True),
        (Literal[1, True, 0.5, "a", None], True, True),
        (Literal[True, 1, 0.5], 1, 1),
        (Literal[1, "a"], 1, 1),
        (Literal[Side.LEFT, 0.5], "left", Side.LEFT),
    ],
)
def test_a_literal_of_any_json_values(read, hint, data, value):
    assert repr(read(hint, data)) == repr(value)


@everywhere
@pytest.mark.parametrize("library", ["attrs", "dataclass", "msgspec", "pydantic", "TypedDict"])
def test_a_literal_of_floats_as_a_field(read, library):
    cls = record(library, "Grade", score=Score, other=Score | None)
    assert read(cls, {"score": 1, "other": None}) == cls(score=1.0, other=None)


@pytest.mark.parametrize("data", [0.7, True, "high", [0.5], None])
def test_what_is_no_option_is_refused(data):
    with pytest.raises(ToolError, match=r"one of \[0.0, 0.5, 1.0\]"):
        as_parameter(Score, data)


@pytest.mark.parametrize("reply", ["0.5", '{"value": 0.5}', "Score: 0.5", "**0.5**"])
def test_a_model_names_a_float_option(reply):
    assert Agent(output=Score, model=ScriptedModel([reply])).run("Grade").value == 0.5
    assert tool(taking(Score, [])).schema["properties"]["given"] == {"enum": [0.0, 0.5, 1.0]}


class Person(BaseModel, frozen=True):
    full_name: str = Field(validation_alias="fullName", serialization_alias="shown")
    age: int = Field(3, validation_alias=AliasChoices("years", "old"))
    city: str = Field("", validation_alias=AliasPath("homes", 1, "city"))
    nick: str = Field("", serialization_alias="nickName")


@dataclasses.dataclass
class Room:
    room_head: Person


class Floor(TypedDict):
    floor_head: Person


@pydantic.dataclasses.dataclass
class Desk:
    desk_id: int = Field(validation_alias="id")


class Team(BaseModel, alias_generator=to_camel):
    all_members: list[Person]
    by_role: dict[str, Person | None]
    on_call: frozenset[Person]
    the_desk: Desk
    the_room: Room
    the_floor: Floor


class Split(BaseModel, alias_generator=AliasGenerator(None, to_camel, to_pascal)):
    first_name: str


class ByName(BaseModel, validate_by_alias=False, validate_by_name=True):
    first_name: str = Field(alias="firstName")


ADA = Person(fullName="Ada", years=36, homes=[None, {"city": "London"}], nick="A")
TEAM = Team(
    allMembers=[ADA],
    byRole={"lead": ADA, "aide": None},
    onCall={ADA},
    theDesk=Desk(id=1),
    theRoom=Room(ADA),
    theFloor={"floorHead": ADA},
)
ALIASED = [ADA, TEAM, Account(fullName="Ada"), Split(firstName="A"), ByName(first_name="A")]
ALIASED += [RootModel[list[Person]]([ADA])]


def giving(value):
    def give(task):
        return value

    give.__annotations__ = {"return": type(value)}
    return give


@pytest.mark.parametrize("value", ALIASED)
def test_a_class_reads_the_answer_of_a_step(value):
    answer = PatternChain([giving(value)]).run("Go").answer
    assert type(value).model_validate_json(answer) == value
    assert as_parameter(type(value), json.loads(answer)) == value


def test_a_task_keeps_the_names_that_stored_runs_have():
    assert "full_name" in json.loads(PatternChain([str]).run(ADA).answer)


def test_a_value_with_aliases_reaches_its_step_after_a_resume(store):
    got = []
    runner = Runner(PatternChain([giving(ADA), HITL(), taking(Person, got)]), store=store)
    runner.resume(runner.run("Go").run_id, "approve").raise_for_error()
    assert got == [ADA]


@pytest.mark.parametrize("agent", [Agent, ReActAgent, CodeAgent])
@pytest.mark.parametrize("value", ALIASED)
def test_a_class_reads_the_answer_of_an_agent(agent, value):
    model = ScriptedModel([PatternChain([giving(value)]).run("Go").answer])
    result = agent(output=type(value), model=model).run("Go")
    assert type(value).model_validate_json(result.answer) == result.value == value


def test_an_answer_with_aliases_is_scored_against_its_value():
    assert evaluate(PatternChain([giving(ADA)]), [Case("Go", ADA)], "exact").mean == 1
